"""Ops on string tensors, whose elements are `bytes`. Text in attributes stands for its UTF-8."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.calls import Declaration
from graphferry.graph.dtypes import (
    BOOL,
    INT64,
    STRING,
    Array,
    DType,
    as_array,
    dtype_name,
    is_float,
    is_integer,
)
from graphferry.graph.traits import Within
from graphferry.graph.types import broadcast_shapes
from graphferry.limits import check_limit
from graphferry.ops.examples import parse_example as parse_example
from graphferry.ops.fingerprint import fingerprint64
from graphferry.ops.reductions import reduced_type
from graphferry.ops.rules import DISCRETE, floats, ints, listed, normalize_axis, require, sample

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb"[\x00-\xff][\x80-\xbf]*")
_FORMAT = re.compile(r"%([-+ 0#]?)(\d*)(?:\.(\d+))?([defgs])")
_INTEGER = re.compile(rb"\s*[-+]?\d+\s*")


def map_elements(function: Callable[[Any], Any], x: Array, dtype: DType = STRING) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def _texts() -> Array:
    return as_array([[" a b", ""], ["Éa,,b ", "12"]])


def _per_string(name: str, result: DType, **attrs: Any) -> Declaration:
    """Declare an op that turns each string into one `result`. `attrs` are those of its sample."""

    def types(x: Value, **attrs: Any) -> TensorType:
        require(x, "s")
        if "pattern" in attrs:
            _compiled(attrs["pattern"])
        return TensorType(result, x.shape)

    return primitive(
        name,
        types=types,
        grad=DISCRETE,
        samples=lambda: [sample(_texts(), **attrs)],
        elementwise=True,
    )


@_per_string("string_length", INT64, utf8=True)
def string_length(x: Array, /, utf8: bool = False) -> Array:
    """The number of bytes or, with `utf8`, of characters."""
    return map_elements(
        (lambda s: len(s.translate(None, _CONTINUATION_BYTES))) if utf8 else len, x, INT64
    )


@_per_string("string_lower", STRING, utf8=True)
def string_lower(x: Array, /, utf8: bool = False) -> Array:
    """Only ASCII letters change, unless `utf8`, which also replaces invalid bytes by U+FFFD."""
    return map_elements(
        (lambda s: s.decode(errors="replace").lower().encode()) if utf8 else bytes.lower, x
    )


@_per_string("string_upper", STRING)
def string_upper(x: Array, /, utf8: bool = False) -> Array:
    """See `string_lower`."""
    return map_elements(
        (lambda s: s.decode(errors="replace").upper().encode()) if utf8 else bytes.upper, x
    )


@_per_string("string_strip", STRING)
def string_strip(x: Array, /) -> Array:
    """Remove ASCII whitespace from both ends."""
    return map_elements(bytes.strip, x)


@_per_string("string_hash_bucket", INT64, buckets=7)
def string_hash_bucket(x: Array, /, buckets: int) -> Array:
    """FarmHash's Fingerprint64, modulo `buckets`."""
    if not 0 < buckets < 2**63:
        raise GraphFerryError(f"the number of buckets must be a positive int64, got {buckets}")
    return (fingerprint64(x.ravel().tolist()) % np.uint64(buckets)).astype(INT64).reshape(x.shape)


@lru_cache(maxsize=256)
def _compiled(pattern: str, longest: bool = False) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.longest_match = longest
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        raise GraphFerryError(f"invalid pattern {pattern!r}: {error}") from None


@_per_string("regex_full_match", BOOL, pattern=r"\d*")
def regex_full_match(x: Array, /, pattern: str) -> Array:
    """Whether the RE2 `pattern` matches the whole of each string."""
    regex = _compiled(pattern)
    return map_elements(lambda s: regex.fullmatch(s) is not None, x, BOOL)


@_per_string("regex_replace", STRING, pattern="(a)|b*", rewrite=r"<\1\\>")
def regex_replace(x: Array, /, pattern: str, rewrite: str, every: bool = True) -> Array:
    r"""Replace every match, or the first, as RE2 does. `\0` to `\9` in `rewrite` are groups."""
    regex = _compiled(pattern)
    # Literal text, and what follows a backslash, by turns.
    pieces = re.split(rb"(?s)\\(.?)", rewrite.encode(errors="surrogateescape"))
    if not all(piece == b"\\" or piece.isdigit() for piece in pieces[1::2]):
        raise GraphFerryError(f"a backslash in {rewrite!r} must precede a digit or a backslash")
    groups = {at: int(piece) for at, piece in enumerate(pieces) if at % 2 and piece.isdigit()}
    if max(groups.values(), default=0) > regex.groups:
        return x

    # Not `regex.sub`, which has Python's rules for empty matches and for escapes.
    def replace(text: bytes) -> bytes:
        parts, at, last_end = [], 0, -1
        while at <= len(text) and (match := regex.search(text, at)):
            start, end = match.span()
            if start == end == last_end:
                character = _CHARACTER.match(text, at)
                skipped = character[0] if character else b""
                parts.append(skipped)
                at += len(skipped) or 1
                continue
            parts.append(text[at:start])
            parts += [match[groups[i]] or b"" if i in groups else p for i, p in enumerate(pieces)]
            at = last_end = end
            if not every:
                break
        return b"".join([*parts, text[at:]])

    return map_elements(replace, x)


def _substring_types(x: Value, start: Value, length: Value, utf8: bool) -> TensorType:
    require(x, "s")
    require(start, "i")
    return TensorType(STRING, broadcast_shapes(x.shape, start.shape, length.shape))


@primitive(
    "substring",
    types=_substring_types,
    grad=DISCRETE,
    samples=lambda: [sample(_texts(), 0, [2, -1], utf8=True)],
    same=(1, 2),
    elementwise=True,
)
def substring(x: Array, start: Array, length: Array, /, utf8: bool = False) -> Array:
    """Up to `length` bytes, or characters, from `start`. A negative length takes all the rest."""

    def cut(text: bytes, first: int, count: int) -> bytes:
        units = _CHARACTER.findall(text) if utf8 else text
        if abs(first) > len(units):
            raise GraphFerryError(f"position {first} is out of range for {text!r:.60}")
        kept = units[first:][: count if count >= 0 else None]
        return kept if isinstance(kept, bytes) else b"".join(kept)

    return np.asarray(np.frompyfunc(cut, 3, 1)(x, start, length), STRING)


def _join_types(x: Value, axes: int | Sequence[int], keepdims: bool, separator: str) -> TensorType:
    require(x, "s")
    return reduced_type(x, axes, keepdims, STRING)


@primitive(
    "reduce_join",
    types=_join_types,
    grad=DISCRETE,
    samples=lambda: [sample(_texts(), axes=(1, 0), separator="-"), sample(_texts(), keepdims=True)],
    along="axes",
)
def reduce_join(
    x: Array, /, axes: int | Sequence[int] = -1, keepdims: bool = False, separator: str = ""
) -> Array:
    """Join the strings along `axes`, of which the last varies fastest."""
    joined = [normalize_axis(axis, x.ndim) for axis in listed(axes)]
    if len(set(joined)) < len(joined):
        raise GraphFerryError(f"axes {joined} have a duplicate")
    kept = [axis for axis in range(x.ndim) if axis not in joined]
    shape = [x.shape[axis] for axis in kept]
    rows = x.transpose(kept + joined).reshape(
        math.prod(shape), math.prod(x.shape[a] for a in joined)
    )
    join = separator.encode(errors="surrogateescape").join
    result = np.fromiter(map(join, rows.tolist()), STRING, len(rows)).reshape(shape)
    return np.expand_dims(result, joined) if keepdims else result


def _split_types(x: Value, separator: Value, **attrs: Any) -> tuple[TensorType, TensorType]:
    require(x, "s")
    return TensorType(STRING, (None,)), TensorType(INT64, x.shape)


def _pieces(parts: list[list[bytes]], x: Array) -> tuple[Array, Array]:
    counts = np.fromiter(map(len, parts), INT64, x.size).reshape(x.shape)
    return np.array([piece for pieces in parts for piece in pieces], STRING), counts


@primitive(
    "string_split",
    types=_split_types,
    grad=DISCRETE,
    samples=lambda: [sample(_texts(), as_array("")), sample(_texts(), as_array(","), limit=1)],
    same="all",
)
def string_split(x: Array, separator: Array, /, limit: int = -1) -> tuple[Array, Array]:
    """All the pieces in one vector, and how many each string gave. Splits as `bytes.split` does.

    An empty separator stands for runs of whitespace. `limit` is the most cuts in one string.
    """
    mark = separator.item() or None
    return _pieces([text.split(mark, limit) for text in x.flat], x)


@primitive(
    "string_split_any",
    types=_split_types,
    grad=DISCRETE,
    samples=lambda: [sample(_texts(), as_array(marks)) for marks in ("", ", ")],
    same="all",
)
def string_split_any(x: Array, marks: Array, /, skip_empty: bool = True) -> tuple[Array, Array]:
    """Like `string_split`, at each byte that is in `marks` or, if there are none, at every byte.

    An empty string has no pieces.
    """
    if not marks.item():
        return _pieces([re.findall(b"(?s).", text) for text in x.flat], x)
    split = re.compile(b"[%s]" % re.escape(marks.item())).split
    parts = [split(text) if text else [] for text in x.flat]
    return _pieces([list(filter(None, pieces)) for pieces in parts] if skip_empty else parts, x)


def leading_slots(counts: Value) -> Value:
    """A mask with one more axis than `counts`, whose rows start with that many true values."""
    width = ops.maximum(ops.reduce_max(counts), 0)
    return ops.arange(0, width, 1) < ops.expand_dims(counts, -1)


def _format_parts(format: str) -> tuple[str, int, str]:
    match = _FORMAT.fullmatch(format)
    if match is None:
        raise GraphFerryError(f"the format {format!r} is not supported")
    flag, width, precision, conversion = match.groups("")
    check_limit("folded_bytes", int(width or 0) + int(precision or 0), "the width of a format")
    return flag, int(width or 0), conversion


def _format_types(x: Value, format: str) -> TensorType:
    require(x, {"s": "s", "d": "i"}.get(_format_parts(format)[2], "f"))
    return TensorType(STRING, x.shape)


@primitive(
    "as_string",
    types=_format_types,
    grad=DISCRETE,
    samples=lambda: [sample(floats(2, 3), format="%08.2e"), sample(ints(), format="%d")],
    widens=True,
    elementwise=True,
)
def as_string(x: Array, /, format: str) -> Array:
    """Write each element as C's printf would, by one conversion of the kind d, e, f, g or s."""
    flag, width, _ = _format_parts(format)
    template = format.encode()

    def write(item: Any) -> bytes:
        if not isinstance(item, float) or math.isfinite(item):
            return template % item
        # Unlike C, Python drops the sign of NaN, and pads these words with zeros.
        sign = "-" if math.copysign(1, item) < 0 else flag if flag in "+ " else ""
        word = f"{sign}{abs(item)}".encode()
        return word.ljust(width) if flag == "-" else word.rjust(width)

    return map_elements(write, x)


def _number_types(x: Value, dtype: DType) -> TensorType:
    require(x, "s")
    if not (is_float(dtype) or is_integer(dtype)):
        raise GraphFerryError(f"cannot read strings as {dtype_name(dtype)}")
    return TensorType(dtype, x.shape)


@primitive(
    "string_to_number",
    types=_number_types,
    grad=NoGradient("its input is text"),
    samples=lambda: [sample(as_array([" 12", "-3"]), dtype=d) for d in ("int32", "float32")],
    elementwise=True,
    domain={0: Within(being=["number"])},
)
def string_to_number(x: Array, /, dtype: DType) -> Array:
    """Read decimal integers, or decimal and hexadecimal floats. Anything else is an error."""

    def read(text: bytes) -> Any:
        try:
            if is_integer(dtype) and _INTEGER.fullmatch(text):
                return dtype.type(int(text))
            if is_float(dtype) and b"_" not in text:
                return float.fromhex(text.decode()) if b"x" in text.lower() else float(text)
        except (ValueError, OverflowError):
            pass
        raise GraphFerryError(f"cannot read {text!r:.60} as {dtype_name(dtype)}")

    return map_elements(read, x, dtype)
