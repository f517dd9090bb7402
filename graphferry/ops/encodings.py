"""Ops that read and write the bytes of strings: raw, base64, compressed, Unicode and CSV."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import INT32, INT64, STRING, Array, as_array
from graphferry.graph.traits import SIZE, Within
from graphferry.limits import check_limit
from graphferry.ops.rules import DISCRETE, require, sample
from graphferry.ops.strings import map_elements

_BASE64 = re.compile(rb"(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?")
_WINDOW_BITS = {"zlib": zlib.MAX_WBITS, "gzip": 16 + zlib.MAX_WBITS}
_UNICODE = ("UTF-8", "UTF-16-BE", "UTF-32-BE")
_READABLE = (*_UNICODE, "UTF-16-LE", "UTF-32-LE", "US-ASCII", "ISO-8859-1")


def _text_types(x: Value, **attrs: object) -> TensorType:
    require(x, "s")
    return x.tensor


def _bytes_types(x: Value, width: Value) -> TensorType:
    require(x, "s")
    require(width, "i")
    size = None if width.known is None else max(width.known.item(), 0)
    return TensorType("uint8", None if x.shape is None else (*x.shape, size))


@primitive(
    "string_bytes",
    types=_bytes_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array(["abc", "", "d"]), width) for width in (2, 0)],
    domain={1: SIZE},
)
def string_bytes(x: Array, width: Array, /) -> Array:
    """The first `width` bytes of each string, along a new last axis, padded with zeros."""
    if (size := width.item()) < 0:
        raise GraphFerryError(f"the number of bytes must not be negative, got {size}")
    check_limit("constant_bytes", x.size * size, "the bytes of the strings")
    joined = bytearray().join(text[:size].ljust(size, b"\0") for text in x.flat)
    return np.frombuffer(joined, np.uint8).reshape(*x.shape, size)


def string_from_bytes(x: Value) -> Value:
    """The strings whose bytes lie along the last axis of `x`."""
    alphabet = ops.constant(np.array([bytes([byte]) for byte in range(256)], STRING))
    return ops.reduce_join(ops.gather(alphabet, ops.cast(x, INT32), wrap=False))


@primitive(
    "encode_base64",
    types=_text_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array([b"\xff\xfe", b""]), pad=pad) for pad in (False, True)],
    elementwise=True,
)
def encode_base64(x: Array, /, pad: bool = False) -> Array:
    """Base64 in the alphabet for URLs, which has `-` and `_`."""
    return map_elements(lambda s: base64.urlsafe_b64encode(s).rstrip(b"" if pad else b"="), x)


@primitive(
    "decode_base64",
    types=_text_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array(["__4", "YQ==", ""]))],
    elementwise=True,
    domain={0: Within(being=["base64"])},
)
def decode_base64(x: Array, /) -> Array:
    """The inverse of `encode_base64`, with or without padding."""

    def decode(text: bytes) -> bytes:
        if not _BASE64.fullmatch(text):
            raise GraphFerryError(f"{text!r:.60} is not base64 with - and _ in place of + and /")
        return base64.urlsafe_b64decode(text + b"=" * (-len(text) % 4))

    return map_elements(decode, x)


def _decompress_types(x: Value, format: str) -> TensorType:
    if format not in _WINDOW_BITS:
        raise GraphFerryError(f"the format must be zlib or gzip, not {format!r}")
    return _text_types(x)


@primitive(
    "decompress",
    types=_decompress_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array([zlib.compress(b"abc")]), format="zlib")],
    elementwise=True,
)
def decompress(x: Array, /, format: str) -> Array:
    """The contents of each "zlib" or "gzip" stream. Those of gzip may have several members."""
    total = 0

    def inflate(data: bytes) -> Iterator[bytes]:
        nonlocal total
        while data:
            stream = zlib.decompressobj(_WINDOW_BITS[format])
            while not stream.eof:
                part = stream.decompress(data, 2**20)
                if not (part or stream.eof):
                    raise zlib.error("the stream is cut short")
                total += len(part)
                check_limit("constant_bytes", total, "the decompressed data")
                data = stream.unconsumed_tail
                yield part
            data = stream.unused_data if format == "gzip" else b""

    try:
        return map_elements(lambda data: b"".join(inflate(data)), x)
    except zlib.error as error:
        raise GraphFerryError(f"cannot decompress {format} data: {error}") from None


def _require_encoding(encoding: str, supported: Sequence[str]) -> None:
    if encoding not in supported:
        raise GraphFerryError(
            f"the encoding {encoding!r} is not supported (only {', '.join(supported)})"
        )


def _decode_types(x: Value, encoding: str, replacement: int) -> tuple[TensorType, ...]:
    require(x, "s")
    _require_encoding(encoding, _READABLE)
    if not 0 <= replacement <= 0x10FFFF:
        raise GraphFerryError(f"the replacement {replacement} is not a code point")
    return TensorType(INT32, [None]), TensorType(INT64, [None]), TensorType(INT64, x.shape)


def _characters(data: bytes, encoding: str, replacement: int) -> Iterator[tuple[int, int]]:
    """The code point and the offset of each character, and of each malformed sequence."""
    at = 0
    while at < len(data):
        try:
            text, end = data[at:].decode(encoding), None
        except UnicodeDecodeError as error:
            text, end = data[at : at + error.start].decode(encoding), at + error.end
        for character in text:
            yield ord(character), at
            at += len(character.encode(encoding))
        if end is not None:
            yield replacement, at
            at = end


@primitive(
    "unicode_decode",
    types=_decode_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array([["aÉ日".encode(), b""], [b"\xe2\x82b", b"c"]]))],
)
def unicode_decode(
    x: Array, /, encoding: str = "UTF-8", replacement: int = 0xFFFD
) -> tuple[Array, Array, Array]:
    """All the code points in one vector, their offsets in bytes, and how many each string gave.

    Each malformed sequence gives one `replacement`.
    """
    rows = [list(_characters(data, encoding, replacement)) for data in x.flat]
    codes, offsets = np.array([pair for row in rows for pair in row], INT64).reshape(-1, 2).T
    counts = np.fromiter(map(len, rows), INT64, x.size).reshape(x.shape)
    return codes.astype(INT32), offsets.copy(), counts


def _encode_types(codes: Value, counts: Value, encoding: str) -> TensorType:
    require(codes, "i")
    require(counts, "i")
    _require_encoding(encoding, _UNICODE)
    return TensorType(STRING, counts.shape)


@primitive(
    "unicode_encode",
    types=_encode_types,
    grad=DISCRETE,
    samples=lambda: [
        sample([97, 0x65E5, 0x1F600], [2, 0, 1]),
        sample([97], 1, encoding="UTF-32-BE"),
    ],
)
def unicode_encode(codes: Array, counts: Array, /, encoding: str = "UTF-8") -> Array:
    """A string for each of `counts`, made of that many of the code points."""
    if (counts < 0).any() or counts.sum() != codes.size:
        raise GraphFerryError(f"the counts must add up to the {codes.size} code points")
    stops = iter(counts.cumsum().tolist())

    def encode(count: int) -> bytes:
        stop = next(stops)
        return text[stop - count : stop].encode(encoding)

    try:
        text = "".join(map(chr, codes.ravel().tolist()))
        return map_elements(encode, counts)
    except (ValueError, OverflowError):
        raise GraphFerryError("a code point is out of range, or is a surrogate") from None


def _csv_types(
    x: Value, count: int, columns: Sequence[int], delimiter: str, quotes: bool
) -> TensorType:
    require(x, "s")
    if len(delimiter.encode(errors="surrogateescape")) != 1:
        raise GraphFerryError(f"the delimiter must be one byte, not {delimiter!r}")
    is_rising = list(columns) == sorted({column for column in columns if column >= 0})
    if count < 1 or not is_rising or len(columns) not in (0, count):
        raise GraphFerryError(f"cannot read {count} fields from the columns {list(columns)}")
    return TensorType(STRING, None if x.shape is None else (*x.shape, count))


@primitive(
    "split_csv",
    types=_csv_types,
    grad=DISCRETE,
    samples=lambda: [
        sample(as_array(['1,"a,""b",', ",,x"]), count=3),
        sample(as_array("a;b;c"), count=1, columns=(1,), delimiter=";", quotes=False),
    ],
)
def split_csv(
    x: Array, /, count: int, columns: Sequence[int] = (), delimiter: str = ",", quotes: bool = True
) -> Array:
    """The `count` fields of each record along a new last axis: all, or those in `columns`."""
    mark = delimiter.encode(errors="surrogateescape")
    escaped = re.escape(mark)
    body = rb'"((?:[^"]|"")*)"|([^"\r\n%s]*)' if quotes else rb"()([^\r\n%s]*)"
    field = re.compile(rb"[\r\n]*+(?:%s)(?:%s|\Z)" % (body % escaped, escaped))

    def split(record: bytes) -> list[bytes]:
        fields: list[bytes] = []
        at, needed = 0, columns[-1] + 1 if columns else len(record) + 1
        while record[at:].strip(b"\r\n") and len(fields) < needed:
            if not (match := field.match(record, at)):
                raise GraphFerryError(f"{record!r:.60} has a stray quote or line break")
            fields.append(match[2] or (match[1] or b"").replace(b'""', b'"'))
            at = match.end()
        fields += [b""] * record.endswith(mark)
        fields = [fields[i] for i in columns if i < len(fields)] if columns else fields
        if len(fields) != count:
            raise GraphFerryError(f"expected {count} fields, got {len(fields)} in {record!r:.60}")
        return fields

    return np.array([split(record) for record in x.flat], STRING).reshape(*x.shape, count)
