"""TensorFlow's ops that decode, encode, recolour and draw on images."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import FLOAT32, DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice

_DECODING = (
    "These images are refused when they are met: WebP and JPEG XL; CMYK or truncated JPEG; 16-bit "
    "colour PNG at full depth; colour PNG with a gamma, read as grey; GIF that clears its frames; "
    "BMP other than grey or 24-bit."
)
_FAST_DCT = {"": True, "INTEGER_FAST": True, "INTEGER_ACCURATE": False}
_RECOVERY = ["try_recover_truncated", "acceptable_fraction"]
_DEFAULT_COLORS = [
    [1, 1, 0, 1],
    [0, 0, 1, 1],
    [1, 0, 0, 1],
    [0, 1, 0, 1],
    [0.5, 0, 0.5, 1],
    [0.5, 0.5, 0, 1],
    [0.5, 0, 0, 1],
    [0, 0, 0.5, 1],
    [0, 1, 1, 1],
    [1, 0, 1, 1],
]

tensorflow_op.renames({"RGBToHSV": ops.rgb_to_hsv, "HSVToRGB": ops.hsv_to_rgb})


def _adjustment(source_op: str, op: Op) -> None:
    @tensorflow_op(source_op, op=op)
    def adjust(images: Value, amount: Value) -> Value:
        return ops.cast(op(ops.cast(images, FLOAT32), ops.ensure_rank(amount, 0)), images.dtype)


_adjustment("AdjustContrastv2", ops.adjust_contrast)
_adjustment("AdjustHue", ops.adjust_hue)
_adjustment("AdjustSaturation", ops.adjust_saturation)


@tensorflow_op("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw_bounding_boxes(images: Value, boxes: Value, colors: Value | None = None) -> Value:
    images, boxes = ops.ensure_rank(images, 4), ops.ensure_shape(boxes, (None, None, 4))
    depth = ops.size_of(images, 3)
    paired = ops.equal(ops.size_of(images, 0), ops.size_of(boxes, 0))
    ops.check(paired, message="each image needs its own boxes")
    palette = ops.select(ops.equal(depth, 1), 1, ops.constant(_DEFAULT_COLORS, FLOAT32))[:, :depth]
    if colors is not None:
        colors = ops.ensure_rank(colors, 2)
        count = ops.size_of(colors, 0)
        joined = ops.concat(colors[:, :depth], palette)
        palette = joined[: ops.select(count > 0, count, len(_DEFAULT_COLORS))]
    return ops.draw_boxes(images, boxes, ops.cast(palette, images.dtype))


@tensorflow_op("DecodeImage", op=ops.decode_image, limits=_DECODING)
def decode_image(contents: Value, *, channels: int, dtype: DType, expand_animations: bool) -> Value:
    animation = "stack" if expand_animations else "first"
    return ops.decode_image(contents, channels, dtype, animation, fast_dct=True)


@tensorflow_op("DecodePng", limits=_DECODING)
def decode_png(contents: Value, *, channels: int, dtype: DType) -> Value:
    return ops.decode_image(contents, channels, dtype, "refuse", fast_dct=True)


@tensorflow_op("DecodeJpeg", ignores=_RECOVERY, limits=_DECODING)
def decode_jpeg(
    contents: Value, *, channels: int, ratio: int, fancy_upscaling: bool, dct_method: str
) -> Value:
    return ops.decode_image(
        contents,
        channels,
        animation="refuse",
        shrink=ratio,
        fast_dct=choice(dct_method, _FAST_DCT, "dct_method"),
        smooth_chroma=fancy_upscaling,
    )


@tensorflow_op("DecodeBmp", limits=_DECODING)
def decode_bmp(contents: Value, *, channels: int) -> Value:
    return ops.decode_image(contents, channels, fast_dct=True)


@tensorflow_op("DecodeGif", limits=_DECODING)
def decode_gif(contents: Value) -> Value:
    frames = ops.decode_image(contents, 3, animation="stack", fast_dct=True)
    return ops.reshape(frames, [-1, ops.size_of(frames, -3), ops.size_of(frames, -2), 3])


@tensorflow_op("ExtractJpegShape", op=ops.jpeg_shape)
def jpeg_shape(contents: Value, *, output_type: DType) -> Value:
    return ops.cast(ops.jpeg_shape(contents), output_type)


@tensorflow_op(
    "DecodeAndCropJpeg",
    op=ops.decode_jpeg_window,
    ignores=_RECOVERY,
    limits="The ratio must be 1. A CMYK or truncated JPEG is refused when it is met.",
)
def decode_and_crop_jpeg(
    contents: Value,
    window: Value,
    *,
    channels: int,
    ratio: int,
    fancy_upscaling: bool,
    dct_method: str,
) -> Value:
    choice(ratio, {1: None}, "ratio")
    fast = choice(dct_method, _FAST_DCT, "dct_method")
    return ops.decode_jpeg_window(contents, window, channels, fast, fancy_upscaling)


@tensorflow_op(
    "EncodePng",
    op=ops.encode_png,
    limits="Where Python has zlib-ng, the same pixels may give other bytes.",
)
def encode_png(images: Value, *, compression: int) -> Value:
    return ops.encode_png(images, compression)


@tensorflow_op("EncodeJpeg", op=ops.encode_jpeg)
def encode_jpeg(
    image: Value,
    *,
    format: str,
    quality: int,
    progressive: bool,
    optimize_size: bool,
    chroma_downsampling: bool,
    density_unit: str,
    x_density: int,
    y_density: int,
    xmp_metadata: str,
) -> Value:
    channels = choice(format, {"": None, "grayscale": 1, "rgb": 3}, "format")
    return ops.encode_jpeg(
        ops.ensure_shape(image, (None, None, channels)),
        quality,
        progressive=progressive,
        optimize=optimize_size,
        subsample=chroma_downsampling,
        density=(x_density, y_density),
        unit=density_unit,
        xmp=xmp_metadata,
    )


@tensorflow_op("EncodeJpegVariableQuality")
def encode_jpeg_at(image: Value, quality: Value) -> Value:
    return ops.encode_jpeg(image, ops.ensure_rank(quality, 0))
