"""Ops that read or write elements by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.tensorflow.nodes import exports, limit_rank, node
from graphferry.exporter.tensorflow.rules.shapes import scalar32, vector
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT32, INT64, is_float
from graphferry.ops.decompositions.windows import entries_of
from graphferry.ops.rules import normalize_axis

_MOST_COORDINATES = 7
_BEYOND_ANY_SIZE = 2**60
_SCATTERS = {"update": "Update", "add": "Add", "min": "Min", "max": "Max"}


@exports(ops.nonzero)
def nonzero(x: Value) -> Value:
    mask = ops.is_nonzero(x)
    if x.rank:
        return node("Where", mask)
    # The kernel takes no scalars.
    return node("Where", mask[None], result=TensorType(INT64, [None, None]))[:, 1:]


@exports(ops.strided_slice)
def strided_slice(x: Value, starts: Value, stops: Value, steps: Value, axes: Any) -> Value:
    limit_rank(x.rank, 8)
    bounds = [vector(bound) for bound in (starts, stops, steps)]
    if isinstance(axes, Value) or (x.rank is None and min(axes) < 0):
        count = ops.rank_of(x)
        places = (vector(axes) % count)[:, None]
    else:
        axes = axes if x.rank is None else [normalize_axis(axis, x.rank) for axis in axes]
        return _masked_slice(x, axes, bounds)
    whole = [ops.broadcast_to(bound, [count]) for bound in (0, ops.END, 1)]
    full = [ops.scatter_nd(a, places, b, wrap=False) for a, b in zip(whole, bounds, strict=True)]
    return node("StridedSlice", x, *full)


def _masked_slice(x: Value, axes: Sequence[int], bounds: Sequence[Value]) -> Value:
    """Open ends are masks, since the TFLite converter would cut a huge bound to its low 32 bits."""
    columns = [entries_of(ops.ensure_shape(bound, (len(axes),)), len(axes)) for bound in bounds]
    given = dict(zip(axes, zip(*columns, strict=True), strict=True))
    rows = [
        list(given.get(axis, (-ops.END, ops.END, 1))) for axis in range(max(axes, default=0) + 1)
    ]
    masks = {"begin_mask": 0, "end_mask": 0}
    for axis, row in enumerate(rows):
        for side, mask in enumerate(masks):
            if isinstance(row[side], int) and isinstance(row[2], int):
                outward = row[side] if (row[2] > 0) == side else -row[side]
                if outward >= _BEYOND_ANY_SIZE:
                    row[side], masks[mask] = 0, masks[mask] | 1 << axis
    return node("StridedSlice", x, *map(ops.integers, zip(*rows, strict=True)), **masks)


def _indices(indices: Value, sizes: Any, wrap: bool) -> Value:
    """`indices` as TensorFlow takes them: it never counts from the end. `sizes()` gives the ends."""
    if (
        not wrap
        or indices.dtype.kind == "u"
        or (indices.is_constant and (indices.known >= 0).all())
    ):
        return indices if indices.dtype == INT32 else ops.cast(indices, INT64)
    indices = ops.cast(indices, INT64)
    return ops.select(indices < 0, indices + sizes(), indices)


def _coordinates(x: Value, indices: Value, batch_dims: int, wrap: bool) -> Value:
    def sizes() -> Value:
        return ops.shape_of(x)[batch_dims : batch_dims + ops.size_of(indices, -1)]

    limit_rank(batch_dims + ((indices.shape and indices.shape[-1]) or 0), _MOST_COORDINATES)
    return _indices(indices, sizes, wrap)


def _grid(shape: Value, rank: int, axis: int) -> Value:
    """A tensor of `shape` in which each element is its own position along `axis`."""
    steps = ops.expand_dims(ops.arange(0, shape[axis], 1), range(1, rank - axis))
    return ops.broadcast_to(steps, shape)


@exports(ops.gather)
def gather(x: Value, indices: Value, axis: Any, batch_dims: int, wrap: bool) -> Value:
    if batch_dims and not isinstance(axis, Value) and axis < 0:
        axis = normalize_axis(axis, x.ndim)
    indices = _indices(indices, lambda: ops.gather(ops.shape_of(x), axis), wrap)
    return node("GatherV2", x, indices, scalar32(axis), batch_dims=batch_dims)


@exports(ops.gather_nd)
def gather_nd(x: Value, indices: Value, batch_dims: int, wrap: bool) -> Value:
    indices = _coordinates(x, indices, batch_dims, wrap)
    if batch_dims:
        shape = ops.shape_of(indices)[:-1]
        batch = [_grid(shape, indices.ndim - 1, axis)[..., None] for axis in range(batch_dims)]
        indices = ops.concat(*batch, ops.cast(indices, INT64), axis=-1)
    return node("GatherNd", x, indices)


@exports(ops.scatter_nd)
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str, wrap: bool) -> Value:
    if indices.shape and indices.shape[-1] == 0:
        first = ops.broadcast_to(0, ops.concat(ops.shape_of(indices)[:-1], vector([1])))
        return ops.scatter_nd(x[None], first, updates, reduction)[0]
    indices = _coordinates(x, indices, 0, wrap)
    if indices.rank in (1, None):
        indices, updates = indices[None], updates[None]
    if reduction == "mul":
        leading = ops.shape_of(x)[: ops.size_of(indices, -1)]
        steps = ops.cumprod(leading, exclusive=True, reverse=True)
        rows = ops.reduce_sum(ops.cast(indices, INT64) * steps, -1)
        factors = node("UnsortedSegmentProd", updates, rows, ops.reduce_prod(leading))
        return x * ops.reshape(factors, ops.shape_of(x))
    depth = indices.shape and indices.shape[-1]
    if x.shape is None or not all(x.shape[depth or 0 :]):
        # The kernel rejects indices that come with empty slices.
        count = ops.select(ops.size_of(updates) > 0, ops.size_of(indices, 0), 0)
        indices, updates = (ops.slice_axis(part, 0, 0, count) for part in (indices, updates))
    y = node(f"TensorScatter{_SCATTERS[reduction]}", x, indices, updates, result=x)
    if reduction in ("min", "max") and is_float(x.dtype):
        # TensorFlow may let a number win over NaN.
        old, new = (ops.cast(ops.is_nan(part), INT32) for part in (x, updates))
        return ops.select(ops.scatter_nd(old, indices, new, "max", wrap=False) > 0, np.nan, y)
    return y
