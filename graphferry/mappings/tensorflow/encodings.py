"""TensorFlow's ops that read and write the bytes of strings."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.schema import unicode_scripts
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, STRING, DType, is_complex
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice

_MALFORMED = 0xD800
"""A surrogate, which well-formed text never holds."""
_ENCODINGS = {
    codecs.lookup(name).name: name
    for name in (
        "UTF-8",
        "UTF-16-BE",
        "UTF-16-LE",
        "UTF-32-BE",
        "UTF-32-LE",
        "US-ASCII",
        "ISO-8859-1",
    )
}
_READS = f"The input must be in one of {', '.join(_ENCODINGS.values())}."

tensorflow_op.renames({"DecodeBase64": ops.decode_base64})


@tensorflow_op("SerializeTensor", op=ops.serialize_tensor)
def serialize_tensor(x: Value) -> Value:
    return ops.serialize_tensor(x)


@tensorflow_op("EncodeBase64", op=ops.encode_base64)
def encode_base64(x: Value, *, pad: bool) -> Value:
    return ops.encode_base64(x, pad)


@tensorflow_op("ParseTensor", op=ops.parse_tensor)
def parse_tensor(x: Value, *, out_type: DType) -> Value:
    return ops.parse_tensor(x, out_type)


@tensorflow_op("DecodeCompressed", op=ops.decompress)
def decompress(x: Value, *, compression_type: str) -> Value:
    format = choice(compression_type, {"": "", "ZLIB": "zlib", "GZIP": "gzip"}, "compression_type")
    return ops.decompress(x, format) if format else x


@tensorflow_op("DecodePaddedRaw")
def decode_padded(x: Value, length: Value, *, out_type: DType, little_endian: bool) -> Value:
    length, size = ops.cast(ops.scalar(length), INT64), out_type.itemsize
    message = f"the number of bytes must be a multiple of {size}, not"
    ops.check(ops.equal(length % size, 0), length, message=message)
    raw = ops.string_bytes(x, length)
    if size == 1:
        return ops.cast(raw, BOOL) if out_type == BOOL else ops.bitcast(raw, out_type)
    items = ops.concat(ops.shape_of(x), ops.integers([length // size]))
    if not little_endian:
        # The two parts of a complex number are reversed one by one.
        raw = ops.reshape(raw, [-1, size // 2 if is_complex(out_type) else size])[:, ::-1]
    return ops.reshape(ops.bitcast(ops.reshape(raw, [-1, size]), out_type), items)


@tensorflow_op("DecodeRaw")
def decode_raw(x: Value, *, out_type: DType, little_endian: bool) -> Value:
    lengths = ops.string_length(x)
    length = ops.maximum(ops.reduce_max(lengths), 0)
    ops.check(ops.equal(lengths, length), message="the strings must all have the same length")
    return decode_padded(x, length, out_type=out_type, little_endian=little_endian)


@tensorflow_op("DecodeCSV")
def decode_csv(
    records: Value,
    defaults: Sequence[Value],
    *,
    field_delim: str,
    use_quote_delim: bool,
    na_value: str,
    select_cols: Sequence[int],
) -> list[Value]:
    table = ops.split_csv(records, len(defaults), select_cols, field_delim, use_quote_delim)
    results = []
    for column, default in enumerate(defaults):
        text, count = ops.gather(table, column, -1), ops.size_of(default)
        is_given = ops.not_equal(text, "") & ops.not_equal(text, na_value)
        ops.check(count < 2, message=f"field {column} has several defaults")
        ops.check(is_given | (count > 0), message=f"field {column} is required, but is missing")
        if default.dtype != STRING:
            text = ops.string_to_number(ops.select(is_given, text, "0"), default.dtype)
        fill = ops.pad(ops.flatten(default), [[0, 1]], ops.zero(default.dtype))[0]
        results.append(ops.select(is_given, text, fill))
    return results


def _encoding(name: str) -> str:
    try:
        return _ENCODINGS[codecs.lookup(name).name]
    except (LookupError, ValueError):
        raise GraphFerryError(f"input_encoding={name!r} is not supported. {_READS}") from None


def _repaired(
    is_bad: Value, errors: str, replacement: int, counts: Value, codes: Value, *others: Value
) -> list[Value]:
    """The counts, the codes and what goes with them, once the bad ones are replaced or dropped."""
    if not choice(errors, {"strict": False, "replace": False, "ignore": True}, "errors"):
        return [counts, ops.select(is_bad, replacement, codes), *others]
    kept = ops.row_splits(ops.cast(~is_bad, INT64))
    counts = ops.row_lengths(ops.gather(kept, ops.row_splits(counts)))
    return [counts, *ops.compress_rows(~is_bad, codes, *others)]


@tensorflow_op("UnicodeDecodeWithOffsets", limits=_READS)
def decode_with_offsets(
    x: Value,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType,
) -> list[Value]:
    codes, offsets, counts = ops.unicode_decode(
        ops.flatten(x), _encoding(input_encoding), _MALFORMED
    )
    is_bad = ops.equal(codes, _MALFORMED)
    if errors == "strict":
        ops.check(~is_bad, message=f"the text is not valid {input_encoding}")
    if replace_control_characters:
        is_bad |= codes < 0x20
    counts, *rest = _repaired(is_bad, errors, replacement_char, counts, codes, offsets)
    return [ops.cast(ops.row_splits(counts), Tsplits), *rest]


@tensorflow_op("UnicodeDecode", limits=_READS)
def decode(
    x: Value,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType,
) -> list[Value]:
    return decode_with_offsets(
        x,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
        Tsplits=Tsplits,
    )[:2]


def _encoded(
    codes: Value, counts: Value, is_bad: Value, errors: str, replacement: int, encoding: str
) -> Value:
    if errors == "strict":
        ops.check(~is_bad, message="the text is not valid Unicode")
    counts, codes = _repaired(is_bad, errors, replacement, counts, codes)
    return ops.unicode_encode(codes, counts, encoding)


@tensorflow_op("UnicodeEncode")
def encode(
    codes: Value, splits: Value, *, errors: str, output_encoding: str, replacement_char: int
) -> Value:
    codes = ops.ensure_rank(codes, 1)
    counts = ops.segment_sizes(
        ops.checked_rows(splits, ops.size_of(codes)), ops.size_of(splits) - 1
    )
    is_bad = (codes < 0) | (codes > 0x10FFFF) | ((codes >= 0xD800) & (codes < 0xE000))
    return _encoded(codes, counts, is_bad, errors, replacement_char, output_encoding)


@tensorflow_op("UnicodeTranscode", limits=_READS)
def transcode(
    x: Value,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Value:
    codes, _, counts = ops.unicode_decode(ops.flatten(x), _encoding(input_encoding), _MALFORMED)
    is_bad = ops.equal(codes, _MALFORMED) | (codes < 0x20 * replace_control_characters)
    texts = _encoded(codes, counts, is_bad, errors, replacement_char, output_encoding)
    return ops.reshape(texts, ops.shape_of(x))


@tensorflow_op("UnicodeScript")
def script(codes: Value) -> Value:
    starts, scripts = (ops.constant(column, INT32) for column in unicode_scripts())
    return ops.gather(scripts, ops.searchsorted(starts, codes, right=True), wrap=False)
