"""TensorFlow's string ops."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import BOOL, INT32, STRING, DType, is_complex, is_integer
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice

_UNITS = {"BYTE": False, "UTF8_CHAR": True}
_ENCODINGS = {"": False, "utf-8": True}

tensorflow_op.renames({"StringStrip": ops.string_strip})


@tensorflow_op("AsString", limits="Variants are refused.")
def as_string(
    x: Value, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> Value:
    is_whole = x.dtype == BOOL or is_integer(x.dtype)
    if (scientific and shortest) or (is_whole and (scientific or shortest or precision >= 0)):
        raise GraphFerryError(f"precision, scientific and shortest do not fit {x.type} together")
    if x.dtype == BOOL:
        return ops.select(x, "true", "false")
    if x.dtype == STRING and width <= 0:
        return x
    flag = "" if x.dtype.kind == "u" and fill in "+ " else fill
    kind = "g" if shortest else "e" if scientific else "f"
    kind = "s" if x.dtype == STRING else "d" if is_whole else kind
    format = f"%{flag}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{kind}"
    if is_complex(x.dtype):
        real, imaginary = (ops.as_string(part(x), format) for part in (ops.real, ops.imag))
        return "(" + real + "," + imaginary + ")"
    return ops.as_string(x, format)


@tensorflow_op("StringToNumber", op=ops.string_to_number)
def string_to_number(x: Value, *, out_type: DType) -> Value:
    return ops.string_to_number(x, out_type)


@tensorflow_op("ReduceJoin")
def reduce_join(x: Value, axes: Value, *, keep_dims: bool, separator: str) -> Value:
    return ops.reduce_join(x, ops.flatten(axes)[::-1], keep_dims, separator)


@tensorflow_op("StringJoin")
def string_join(parts: Sequence[Value], *, separator: str) -> Value:
    joined = parts[0] if parts else ops.zero(STRING)
    for part in parts[1:]:
        joined = (joined + separator if separator else joined) + part
    return joined


@tensorflow_op("StringLength")
def string_length(x: Value, *, unit: str) -> Value:
    return ops.cast(ops.string_length(x, choice(unit, _UNITS, "unit")), INT32)


def _recase(change: Op, x: Value, encoding: str) -> Value:
    utf8 = choice(encoding, _ENCODINGS, "encoding")
    # TensorFlow passes Unicode text on as a C string, which ends at the first NUL.
    return change(ops.regex_replace(x, r"\x00\C*", "") if utf8 else x, utf8)


@tensorflow_op("StringLower", op=ops.string_lower)
def string_lower(x: Value, *, encoding: str) -> Value:
    return _recase(ops.string_lower, x, encoding)


@tensorflow_op("StringUpper", op=ops.string_upper)
def string_upper(x: Value, *, encoding: str) -> Value:
    return _recase(ops.string_upper, x, encoding)


@tensorflow_op("Substr", op=ops.substring)
def substring(x: Value, start: Value, length: Value, *, unit: str) -> Value:
    utf8 = choice(unit, _UNITS, "unit")
    # A negative length takes all the remaining bytes, but no characters.
    return ops.substring(x, start, ops.maximum(length, 0) if utf8 else length, utf8)


@tensorflow_op("StringToHashBucketFast", op=ops.string_hash_bucket)
def hash_bucket(x: Value, *, num_buckets: int) -> Value:
    return ops.string_hash_bucket(x, num_buckets)


@tensorflow_op("StringToHashBucket", op=ops.murmur_hash_bucket)
def murmur_hash_bucket(x: Value, *, num_buckets: int) -> Value:
    return ops.murmur_hash_bucket(x, num_buckets)


@tensorflow_op("StringToHashBucketStrong", op=ops.sip_hash_bucket)
def sip_hash_bucket(x: Value, *, num_buckets: int, key: Sequence[int]) -> Value:
    return ops.sip_hash_bucket(x, num_buckets, key)


@tensorflow_op("StaticRegexFullMatch", op=ops.regex_full_match)
def static_full_match(x: Value, *, pattern: str) -> Value:
    return ops.regex_full_match(x, pattern)


@tensorflow_op(
    "StaticRegexReplace",
    op=ops.regex_replace,
    limits="A backslash in the rewrite must precede a digit or a backslash.",
)
def static_replace(x: Value, *, pattern: str, rewrite: str, replace_global: bool) -> Value:
    return ops.regex_replace(x, pattern, rewrite, replace_global)


def _text(x: Value, what: str) -> str:
    return ops.ensure_rank(x, 0).static(what).decode(errors="surrogateescape")


@tensorflow_op("RegexFullMatch", limits="The pattern must be constant.")
def full_match(x: Value, pattern: Value) -> Value:
    return ops.regex_full_match(x, _text(pattern, "the pattern"))


@tensorflow_op("RegexReplace", limits="The pattern and the rewrite must be constant.")
def replace(x: Value, pattern: Value, rewrite: Value, *, replace_global: bool) -> Value:
    texts = _text(pattern, "the pattern"), _text(rewrite, "the rewrite")
    return ops.regex_replace(x, *texts, replace_global)


def sparse_rows(values: Value, counts: Value) -> tuple[Value, Value, Value]:
    """The indices, values and shape of a sparse tensor whose rows hold `counts` of `values`."""
    slots = ops.leading_slots(counts)
    return ops.nonzero(slots), values, ops.shape_of(slots)


@tensorflow_op("StringSplit")
def split_at_any(x: Value, marks: Value, *, skip_empty: bool) -> tuple[Value, ...]:
    return sparse_rows(*ops.string_split_any(ops.ensure_rank(x, 1), marks, skip_empty))


@tensorflow_op("StringSplitV2")
def split(x: Value, separator: Value, *, maxsplit: int) -> tuple[Value, ...]:
    x = ops.ensure_rank(x, 1)
    if maxsplit == 0:
        return sparse_rows(x, ops.full_like(x, 1, "int64"))
    values, counts = ops.string_split(x, separator, maxsplit)
    if maxsplit > 0:
        # At whitespace, the rest after the last allowed cut is a piece even if it is empty.
        padded = counts + ops.cast(ops.equal(separator, "") & ops.equal(counts, maxsplit), "int64")
        added = ops.cumsum(padded - counts, 0, exclusive=True)
        at = ops.arange(0, ops.size_of(values), 1)
        at += ops.gather(added, ops.rows_and_columns(ops.row_splits(counts))[0])
        blank = ops.broadcast_to(ops.zero(STRING), [ops.reduce_sum(padded)])
        values, counts = ops.scatter_nd(blank, at[:, None], values), padded
    return sparse_rows(values, counts)
