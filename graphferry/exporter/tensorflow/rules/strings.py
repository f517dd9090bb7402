"""Ops on strings."""

from __future__ import annotations

import re
from typing import Any

from graphferry import ops
from graphferry.exporter.targets import Inexpressible
from graphferry.exporter.tensorflow.nodes import exports, node, renames
from graphferry.exporter.tensorflow.rules.elementwise import stretched
from graphferry.exporter.tensorflow.rules.shapes import positions, vector
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT32, INT64, STRING, DType, is_float
from graphferry.ops.rules import listed

_UNITS = {False: "BYTE", True: "UTF8_CHAR"}
_FORMAT = re.compile(r"%([-+ 0#]?)(\d*)(?:\.(\d+))?([defgs])")

renames({ops.string_strip: "StringStrip", ops.regex_full_match: "StaticRegexFullMatch"})


@exports(ops.string_length)
def string_length(x: Value, utf8: bool) -> Value:
    return ops.cast(node("StringLength", x, unit=_UNITS[utf8]), INT64)


def _recase(op_type: str, x: Value, utf8: bool) -> Value:
    if utf8:
        is_whole = ~ops.regex_full_match(x, r"\C*\x00\C*")
        ops.check(is_whole, message="TensorFlow cannot change the case of text that holds a NUL")
    return node(op_type, x, encoding="utf-8" if utf8 else "")


exports.rows(_recase, {ops.string_lower: "StringLower", ops.string_upper: "StringUpper"})


@exports(ops.string_hash_bucket)
def hash_bucket(x: Value, buckets: int) -> Value:
    return node("StringToHashBucketFast", x, num_buckets=buckets)


@exports(ops.regex_replace)
def replace(x: Value, pattern: str, rewrite: str, every: bool) -> Value:
    return node("StaticRegexReplace", x, pattern=pattern, rewrite=rewrite, replace_global=every)


@exports(ops.substring)
def substring(x: Value, start: Value, length: Value, utf8: bool) -> Value:
    start, length = ops.cast(start, INT64), ops.cast(length, INT64)
    length = ops.select(length < 0, 2**31 - 1, length)
    if not start.rank == length.rank == 0:
        x, start, length = stretched(x, start, length)
        # TensorFlow wants to know just as much of the shape of one as of the other.
        both = ops.stack([start, length])
        start, length = both[0], both[1]
    return node("Substr", x, start, length, unit=_UNITS[utf8])


@exports(ops.reduce_join)
def reduce_join(x: Value, axes: Any, keepdims: bool, separator: str) -> Value:
    order = ops.cast(vector(axes if isinstance(axes, Value) else listed(axes))[::-1], INT32)
    return node("ReduceJoin", x, order, keep_dims=keepdims, separator=separator)


def _split(op_type: str, x: Value, separator: Value, **attrs: Any) -> tuple[Value, Value]:
    """The pieces, and the position of the string that each came from."""
    result = [TensorType(INT64, [None, 2]), TensorType(STRING, [None]), INT64]
    places, pieces, _ = node(op_type, ops.flatten(x), separator, result=result, **attrs)
    return pieces, places[:, 0]


def _counted(x: Value, pieces: Value, owners: Value) -> tuple[Value, Value]:
    return pieces, ops.reshape(ops.segment_sizes(owners, ops.size_of(x)), ops.shape_of(x))


@exports(ops.string_split)
def split(x: Value, separator: Value, limit: int) -> tuple[Value, Value]:
    if limit == 0:
        raise Inexpressible("StringSplitV2 has no limit of 0")
    separator = ops.reshape(separator, [])
    pieces, owners = _split("StringSplitV2", x, separator, maxsplit=limit)
    if limit > 0:
        # At whitespace, TensorFlow keeps the rest after the last cut even if it is empty.
        kept = positions(ops.not_equal(pieces, "") | ops.not_equal(separator, ""))
        pieces, owners = (ops.gather(part, kept, wrap=False) for part in (pieces, owners))
    return _counted(x, pieces, owners)


@exports(ops.string_split_any)
def split_at_any(x: Value, marks: Value, skip_empty: bool) -> tuple[Value, Value]:
    return _counted(x, *_split("StringSplit", x, ops.reshape(marks, []), skip_empty=skip_empty))


@exports(ops.as_string)
def as_string(x: Value, format: str) -> Value:
    match = _FORMAT.fullmatch(format)
    if not match or x.dtype.kind == "b" or is_float(x.dtype) != (match[4] in "efg"):
        raise Inexpressible(f"AsString cannot write {x.type} as {format!r}")
    flag, width, precision, kind = match.groups()
    if (precision and kind in "ds") or (x.dtype.kind == "u" and flag in ("+", " ")):
        raise Inexpressible(f"AsString has no format {format!r}")
    attrs = {"width": int(width or -1), "precision": int(precision or -1), "fill": flag}
    return node("AsString", ops.widened(x), scientific=kind == "e", shortest=kind == "g", **attrs)


@exports(ops.string_to_number)
def string_to_number(x: Value, dtype: DType) -> Value:
    return node("StringToNumber", x, out_type=dtype)
