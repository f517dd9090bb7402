"""Ops that sort elements into numbered groups."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import INT64
from graphferry.graph.traits import SIZE, Within
from graphferry.ops.rules import floats, normalize_axis, sample


@composite(
    "onehot",
    same=(2, 3),
    samples=lambda: [sample([2, -1], 3, floats(), floats(seed=1), axis=0)],
    domain={1: SIZE},
)
def one_hot(indices: Value, depth: Value, on: Value, off: Value, /, axis: int = -1) -> Value:
    """A new `axis` of length `depth`: `on` at each index that is in range, and `off` elsewhere."""
    ops.check(depth >= 0, message="the depth must not be negative")
    if axis >= 0:
        axis = normalize_axis(axis, indices.ndim + 1) - indices.ndim - 1
    classes = ops.expand_dims(ops.arange(0, ops.cast(depth, INT64), 1), range(1, -axis))
    return ops.select(ops.equal(ops.expand_dims(ops.cast(indices, INT64), axis), classes), on, off)


def filled_rows(fill: Value, count: Value, data: Value, ids: Value) -> Value:
    """`count` rows of `fill`, each shaped like the slice of `data` that one of `ids` labels."""
    row_shape = ops.shape_of(data)[ops.rank_of(ids) :]
    return ops.broadcast_to(fill, ops.concat(ops.integers([count]), row_shape))


@composite(
    "segment_reduce",
    same=(0, 3),
    samples=lambda: [sample(floats(4, 2), [2, -1, 0, 2], 3, floats(), reduction="max")],
    domain={1: Within(0, 2, ["whole", "sorted"]), 2: Within(3, 5)},
)
def segment_reduce(
    data: Value, ids: Value, count: Value, initial: Value, /, reduction: str = "add"
) -> Value:
    """`count` rows, each combining `initial` and the slices of `data` that `ids` assigns to it.

    Slices with a negative id are left out. `reduction` is one of those of `scatter_nd`.
    """
    ids, count = ops.cast(ids, INT64), ops.cast(count, INT64)
    ops.check(count >= 0, message="the number of segments must not be negative")
    ops.check(ids < count, message="a segment id is out of range")
    # An extra first row takes what is left out.
    rows = ops.expand_dims(ops.maximum(ids, -1) + 1, -1)
    return ops.scatter_nd(filled_rows(initial, count + 1, data, ids), rows, data, reduction)[1:]


def reduce_by_column(
    data: Value, columns: Value, width: int, initial: Any, reduction: str = "add"
) -> Value:
    """`segment_reduce` within each row of a matrix, into `width` columns."""
    rows = ops.size_of(data, 0)
    ids = ops.select(columns < 0, -1, ops.arange(0, rows, 1)[:, None] * width + columns)
    return ops.reshape(segment_reduce(data, ids, rows * width, initial, reduction), [rows, width])


def segment_sizes(ids: Value, count: Value) -> Value:
    """How often each number below `count` occurs in `ids`."""
    return segment_reduce(ops.full_like(ids, 1, INT64), ids, count, 0)


def segment_count(ids: Value) -> Value:
    """One more than the largest of `ids`, or zero if there are none."""
    return ops.maximum(ops.reduce_max(ops.cast(ids, INT64)), -1) + 1
