"""Turning the bytes of an image file into pixels."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import FLOAT32, Array, DType, as_array
from graphferry.graph.traits import Within
from graphferry.limits import check_limit
from graphferry.ops.rules import DISCRETE, require, sample

_UINT8: DType = np.dtype(np.uint8)
_UINT16: DType = np.dtype(np.uint16)
_ONE_PIXEL_GIF = b"GIF87a\1\0\1\0\x80\0\0\1\2\3\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def _unsupported(form: str) -> GraphFerryError:
    return GraphFerryError(f"{form} is not supported; save the image as an 8-bit RGB PNG")


def _check_size(height: int, width: int, frames: int = 1) -> None:
    # Decoding holds several copies of four channels each.
    check_limit("constant_bytes", 16 * frames * height * width, "the memory to decode the image")


def jpeg_pixels(
    data: bytes, channels: int, shrink: int, fast_dct: bool, smooth_chroma: bool
) -> Array:
    import simplejpeg

    height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    _check_size(height, width)
    if channels == 4 or space in ("CMYK", "YCCK"):
        raise _unsupported("a JPEG with 4 channels")
    if shrink > 1 and max(height, width) < 8:
        # The scale is asked for by the size that it gives, which is then ambiguous.
        raise _unsupported("shrinking a JPEG of under 8 pixels")
    pixels: Array = simplejpeg.decode_jpeg(
        data,
        "GRAY" if channels == 1 or (not channels and space == "Gray") else "RGB",
        fastdct=fast_dct,
        fastupsample=not smooth_chroma,
        min_height=-(-height // shrink),
        min_width=-(-width // shrink),
    )
    return pixels


def _png(image: Any, data: bytes, channels: int, wide: bool) -> Array:
    depth, color_type = data[24:26]
    has_palette, has_color, has_alpha = color_type == 3, color_type & 2, color_type & 4
    has_key = "transparency" in image.info
    channels = channels or (3 if has_color else 1) + bool(has_alpha or (has_palette and has_key))
    if has_key and channels == 4 and depth != 8 and not has_palette:
        raise _unsupported(f"a transparent colour in a {depth}-bit PNG")
    if depth == 16 and color_type == 0:
        grey = np.asarray(image, _UINT16)
        pixels = np.stack([grey, grey, grey, np.full_like(grey, 65535)], -1)
        pixels = pixels if wide else (pixels >> 8).astype(_UINT8)
    elif depth == 16 and (wide or (has_color and channels == 1)):
        raise _unsupported("reading all 16 bits of a PNG with several channels")
    else:
        pixels = np.array(image.convert("RGBA"))
        if depth < 8 and not has_key:
            # TensorFlow takes opaque to be the largest value of the file's own depth.
            pixels[..., 3] = 2**depth - 1
        if has_color and channels == 1:
            if image.info.keys() & {"gamma", "srgb", "icc_profile", "chromaticity"}:
                raise _unsupported("making grey of a PNG with a gamma or a colour profile")
            # ITU-R BT.601 luma, in libpng's fixed point.
            pixels = (pixels[..., :3] @ [[9797], [19234], [3737]] >> 15).astype(_UINT8)
        pixels = pixels.astype(_UINT16) * 257 if wide else pixels
    return pixels[..., [0, 3]] if channels == 2 else pixels[..., :channels]


def _gif(image: Any, channels: int, count: int) -> Array:
    if channels not in (0, 3):
        raise GraphFerryError(f"a GIF has 3 channels, not {channels}")
    if image.tile[0][1] != (0, 0, *image.size):
        raise _unsupported("a GIF whose first frame does not fill it")
    frames = []
    for frame in range(count):
        image.seek(frame)
        _check_size(image.height, image.width, count)
        if image.disposal_method > 1 and frame + 1 < count:
            raise _unsupported("a GIF that clears its frames")
        pixels = np.asarray(image.convert("RGBA"))
        frames.append(pixels[..., :3] * (pixels[..., 3:] > 0))
    return np.stack(frames)


def _bmp(image: Any, data: bytes, channels: int) -> Array:
    stored = {("L", 8): 1, ("RGB", 24): 3}.get((image.mode, data[28]))
    if stored is None or channels not in (0, stored) or image.info["compression"]:
        raise _unsupported("a BMP other than plain grey or 24-bit colour, read as it is stored,")
    return np.atleast_3d(np.asarray(image))


def _lossless(data: bytes, channels: int, wide: bool, animation: str) -> Array:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "GIF", "BMP")) as image:
            _check_size(image.height, image.width)
            if image.format == "PNG":
                return _png(image, data, channels, wide)
            if image.format == "BMP":
                return _bmp(image, data, channels)
            count = 1 if animation == "first" else getattr(image, "n_frames", 1)
            if count > 1 and animation == "refuse":
                raise GraphFerryError(f"expected a still image, got a GIF of {count} frames")
            frames = _gif(image, channels, count)
            return frames if animation == "stack" else frames[0]
    except UnidentifiedImageError:
        raise GraphFerryError("the bytes are not a JPEG, PNG, GIF or BMP image") from None
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise GraphFerryError(f"cannot decode the image: {error}") from error


def _decode_types(
    contents: Value, channels: int, dtype: DType, animation: str, shrink: int, **jpeg: bool
) -> TensorType:
    require(contents, "s")
    if channels not in (0, 1, 3, 4) or shrink not in (1, 2, 4, 8):
        raise GraphFerryError(f"cannot decode {channels} channels at 1/{shrink} of the size")
    if dtype not in (_UINT8, _UINT16, FLOAT32):
        raise GraphFerryError(f"cannot decode an image to {dtype}")
    return TensorType(dtype, None if animation == "stack" else (None, None, channels or None))


@primitive(
    "decode_image",
    types=_decode_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array(_ONE_PIXEL_GIF), channels=3)],
    domain={0: Within(being=["image"])},
)
def decode_image(
    contents: Array,
    /,
    channels: int = 0,
    dtype: DType = _UINT8,
    animation: str = "first",
    shrink: int = 1,
    fast_dct: bool = False,
    smooth_chroma: bool = True,
) -> Array:
    """The (height, width, channels) pixels of a JPEG, PNG, GIF or BMP. Floats run from 0 to 1.

    No `channels` means those of the file. For a GIF, `animation` is "first", "refuse" or "stack",
    which adds a leading axis of frames. The attributes after it apply to a JPEG.
    """
    if contents.ndim:
        raise GraphFerryError("an image is decoded from a scalar string")
    data = contents.item()
    if data.startswith(b"\xff\xd8\xff"):
        pixels = jpeg_pixels(data, channels, shrink, fast_dct, smooth_chroma)
    else:
        pixels = _lossless(data, channels, dtype != _UINT8, animation)
    if dtype == FLOAT32:
        return pixels.astype(FLOAT32) * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels if pixels.dtype == dtype else pixels.astype(dtype) * 256


def _stream_types(stream: Value, grey: bool) -> TensorType:
    if stream.dtype != _UINT8:
        raise GraphFerryError(f"an image stream holds uint8, not {stream.dtype}")
    return TensorType(_UINT8, (None, None, 1 if grey else 3))


@primitive(
    "decode_image_stream",
    types=_stream_types,
    grad=DISCRETE,
    samples=lambda: [sample(np.frombuffer(b"P6 1 1 255 abc", _UINT8), grey=True)],
    domain={0: Within(being=["image"])},
)
def decode_image_stream(stream: Array, /, grey: bool = False) -> Array:
    """The 8-bit RGB or grey pixels of a file's bytes, or no pixels if they cannot be decoded.

    It reads BMP, JPEG, JPEG 2000, TIFF, PNG, WebP and PNM.
    """
    from PIL import Image

    formats = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=formats) as image:
            _check_size(image.height, image.width)
            if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
                # Pillow would clip these to 255.
                levels = (np.asarray(image) >> 8).astype(_UINT8)
                return np.repeat(levels[..., None], 1 if grey else 3, -1)
            if image.mode in ("I", "F"):
                raise _unsupported("an image of 32-bit or floating-point samples")
            return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except Image.DecompressionBombError as error:
        raise GraphFerryError(f"cannot decode the image: {error}") from error
    except GraphFerryError:
        raise
    except (OSError, SyntaxError, EOFError, ValueError):
        return np.empty((0, 0, 1 if grey else 3), _UINT8)
