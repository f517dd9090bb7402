"""A tensor as text, for a model's own messages."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import FLOAT64, STRING, Array, as_array, is_float
from graphferry.ops.rules import DISCRETE, floats, ints, require, sample

_ESCAPES = {b"\n": b"n", b"\r": b"r", b"\t": b"t", b'"': b'"', b"'": b"'", b"\\": b"\\"}
_SPECIAL = re.compile(rb"""[\x00-\x1f\x7f"'\\]""")


def _element(x: Array) -> bytes:
    item: Any = x.item()
    if x.dtype == STRING:
        return b'"%s"' % _SPECIAL.sub(lambda c: b"\\" + _ESCAPES.get(c[0], b"%03o" % c[0][0]), item)
    if not is_float(x.dtype):
        return b"%d" % item
    # The usual number of digits if that gives the value back, and otherwise all that it may need.
    dtype, usual, most = (FLOAT64, 15, 17) if x.dtype == FLOAT64 else ("float32", 6, 9)
    short = b"%.*g" % (usual, item)
    return short if np.array(float(short), dtype).item() == item else b"%.*g" % (most, item)


def _nested(x: Array, edge: int, depth: int) -> bytes:
    if not x.ndim:
        return _element(x)
    gap = b" " if x.ndim == 1 else b"\n" * (x.ndim - 1) + b" " * (depth + 1)
    first = gap.join(_nested(x[i, ...], edge, depth + 1) for i in range(min(edge, len(x))))
    last = [_nested(x[i, ...], edge, depth + 1) for i in range(max(edge, len(x) - edge), len(x))]
    return b"[%s]" % gap.join([first, *[b"..."] * (len(x) > 2 * edge), *last])


def _types(x: Value, edge_items: int) -> TensorType:
    require(x, "bifs")
    return TensorType(STRING, ())


@primitive(
    "summarize",
    types=_types,
    grad=DISCRETE,
    samples=lambda: [sample(floats(2)), sample(ints(3, 1, 4), edge_items=1)],
    discontinuous=True,
    depends_on_width=True,
)
def summarize(x: Array, /, edge_items: int = 3) -> Array:
    """`x` in nested brackets, with only `edge_items` from each end of an axis, or all if negative."""
    if not (x.ndim or edge_items):
        return as_array("...")
    return as_array(_nested(x, x.size if edge_items < 0 else min(edge_items, x.size), 0))
