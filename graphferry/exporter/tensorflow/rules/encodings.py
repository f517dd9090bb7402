"""Hashes, and the ops that read and write the bytes of strings and of image files."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.exporter.targets import Inexpressible
from graphferry.exporter.tensorflow.nodes import exports, node, renames
from graphferry.exporter.tensorflow.rules.shapes import scalar32
from graphferry.graph import TensorType, Value, constant
from graphferry.graph.dtypes import INT32, INT64, STRING, DType, as_dtype

renames({ops.decode_base64: "DecodeBase64"})


@exports(ops.string_fingerprint)
def fingerprint(x: Value) -> Value:
    result = TensorType("uint8", [None, 8])
    raw = node("Fingerprint", ops.flatten(x), constant("farmhash64"), result=result)
    return ops.reshape(ops.bitcast(raw, "uint64"), ops.shape_of(x))


@exports(ops.murmur_hash_bucket)
def murmur_hash_bucket(x: Value, buckets: int) -> Value:
    return node("StringToHashBucket", x, num_buckets=buckets)


@exports(ops.sip_hash_bucket)
def sip_hash_bucket(x: Value, buckets: int, key: Sequence[int]) -> Value:
    signed = [(word + 2**63) % 2**64 - 2**63 for word in key]
    return node("StringToHashBucketStrong", x, num_buckets=buckets, key=signed)


@exports(ops.string_bytes)
def string_bytes(x: Value, width: Value) -> Value:
    width = ops.scalar(ops.cast(width, INT64))
    ops.check(width >= 0, message="the number of bytes must not be negative")
    # TensorFlow cannot take no bytes.
    inputs = ops.flatten(x), scalar32(ops.maximum(width, 1))
    result = TensorType("uint8", [None, None])
    raw = node("DecodePaddedRaw", *inputs, out_type=as_dtype("uint8"), result=result)
    return ops.reshape(raw[:, :width], ops.concat(ops.shape_of(x), ops.integers([width])))


@exports(ops.encode_base64)
def encode_base64(x: Value, pad: bool) -> Value:
    return node("EncodeBase64", x, pad=pad)


@exports(ops.decompress)
def decompress(x: Value, format: str) -> Value:
    return node("DecodeCompressed", x, compression_type=format.upper())


@exports(ops.serialize_tensor)
def serialize_tensor(x: Value, packed: bool) -> Value:
    if not (packed and x.dtype == STRING):
        return node("SerializeTensor", x)
    # TensorFlow packs strings only as the values of a sparse tensor, which are a vector.
    count = ops.size_of(x := ops.ensure_rank(x, 1))
    inputs = ops.arange(0, count, 1)[:, None], x, ops.integers([count])
    parts: Value = node("SerializeSparse", *inputs, result=TensorType(STRING, [3]))
    return parts[1]


@exports(ops.parse_tensor)
def parse_tensor(x: Value, dtype: DType) -> Value:
    return node("ParseTensor", x, out_type=dtype)


@exports(ops.unicode_decode)
def unicode_decode(x: Value, encoding: str, replacement: int) -> tuple[Value, Value, Value]:
    splits, codes, offsets = node(
        "UnicodeDecodeWithOffsets",
        ops.flatten(x),
        input_encoding=encoding,
        replacement_char=replacement,
        result=[TensorType(dtype, [None]) for dtype in (INT64, INT32, INT64)],
    )
    return codes, offsets, ops.reshape(ops.row_lengths(splits), ops.shape_of(x))


@exports(ops.unicode_encode)
def unicode_encode(codes: Value, counts: Value, encoding: str) -> Value:
    splits = ops.row_splits(ops.cast(ops.flatten(counts), INT64))
    codes = ops.cast(ops.flatten(codes), INT32)
    texts = node("UnicodeEncode", codes, splits, errors="strict", output_encoding=encoding)
    return ops.reshape(texts, ops.shape_of(counts))


@exports(ops.split_csv)
def split_csv(x: Value, count: int, columns: Sequence[int], delimiter: str, quotes: bool) -> Value:
    fields = node(
        "DecodeCSV",
        x,
        [constant([""])] * count,
        field_delim=delimiter,
        use_quote_delim=quotes,
        select_cols=list(columns),
        result=[TensorType(STRING, x.shape)] * count,
    )
    return ops.stack([fields] if isinstance(fields, Value) else fields, -1)


@exports(ops.encode_png)
def encode_png(images: Value, level: int) -> Value:
    return node("EncodePng", images, compression=level)


@exports(ops.encode_jpeg)
def encode_jpeg(
    image: Value,
    quality: Value,
    progressive: bool,
    optimize: bool,
    subsample: bool,
    density: Sequence[int],
    unit: str,
    xmp: str,
) -> Value:
    if subsample and (*density, unit) == (300, 300, "in") and not (progressive or optimize or xmp):
        return node("EncodeJpegVariableQuality", image, scalar32(quality))
    if not quality.is_constant:
        raise Inexpressible("with these settings, TensorFlow needs a constant quality")
    return node(
        "EncodeJpeg",
        image,
        quality=int(quality.known.item()),
        progressive=progressive,
        optimize_size=optimize,
        chroma_downsampling=subsample,
        density_unit=unit,
        x_density=density[0],
        y_density=density[1],
        xmp_metadata=xmp,
    )


@exports(ops.jpeg_shape)
def jpeg_shape(contents: Value) -> Value:
    return node("ExtractJpegShape", contents, output_type=INT64)


@exports(ops.decode_jpeg_window)
def decode_jpeg_window(
    contents: Value, window: Value, channels: int, fast_dct: bool, smooth_chroma: bool
) -> Value:
    method = "INTEGER_FAST" if fast_dct else "INTEGER_ACCURATE"
    attrs = {"channels": channels, "fancy_upscaling": smooth_chroma, "dct_method": method}
    return node("DecodeAndCropJpeg", contents, ops.cast(window, INT32), **attrs)


@exports(ops.summarize)
def summarize(x: Value, edge_items: int) -> Value:
    return node("StringFormat", [x], template="%s", summarize=edge_items)
