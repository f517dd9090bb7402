"""Padding and picking elements, in terms of `gather`."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64
from graphferry.ops.rules import normalize_axis


@ops.gather_elements.define_decomposition
def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    rank = x.ndim if indices.rank is None else indices.rank
    x, indices = ops.ensure_rank(x, rank), ops.ensure_rank(indices, rank)
    axis = normalize_axis(axis, rank)
    others = [other for other in range(rank) if other != axis]
    larger = [a for a in others if x.dims[a] is None or x.dims[a] != indices.dims[a]]
    for other in larger:
        x = ops.slice_axis(x, other, 0, ops.size_of(indices, other))
    x, indices = ops.move_axis(x, axis, -1), ops.move_axis(indices, axis, -1)
    return ops.move_axis(ops.gather(x, indices, rank - 1, batch_dims=rank - 1), -1, axis)


def is_all_zero(x: Value) -> bool:
    return x.known is not None and not np.any(x.known)


def cropped(x: Value, cut: Value) -> Value:
    """`x` less `cut[axis]` elements at the two ends of each axis."""
    if is_all_zero(cut):
        return x
    stops = ops.select(cut[:, 1] > 0, -cut[:, 1], ops.END)
    axes = ops.arange(0, ops.size_of(cut, 0), 1)
    return ops.strided_slice(x, cut[:, 0], stops, ops.full_like(axes, 1), axes)


def _extended(x: Value, axis: int, added: Value, fill: Value, mode: str) -> Value:
    """`x` padded along one axis, by gathering."""
    size = ops.size_of(x, axis)
    at = ops.arange(-added[0], size + added[1], 1)
    if mode == "constant":
        shape = [1 if other == axis else ops.size_of(x, other) for other in range(x.ndim)]
        x = ops.concat(x, ops.broadcast_to(ops.reshape(fill, []), shape), axis=axis)
        at = ops.select(at < 0, size, ops.minimum(at, size))
    elif mode == "edge":
        at = ops.clip(at, 0, size - 1)
    elif mode == "wrap":
        at = at % ops.maximum(size, 1)
    else:
        repeats_edge = int(mode == "symmetric")
        period = ops.maximum(2 * (size - 1 + repeats_edge), 1)
        at = ops.minimum(at % period, period - repeats_edge - at % period)
    return ops.gather(x, at, axis, wrap=False)


@ops.pad.define_decomposition
def pad(x: Value, widths: Value, fill: Value, mode: str) -> Value:
    if x.rank == 0:
        return x
    widths = ops.ensure_shape(ops.cast(widths, INT64), (x.ndim, 2))
    added, cut = ops.maximum(widths, 0), ops.maximum(-widths, 0)
    x = x if mode == "constant" else cropped(x, cut)
    for axis in range(x.ndim):
        x = x if is_all_zero(added[axis]) else _extended(x, axis, added[axis], fill, mode)
    return cropped(x, cut) if mode == "constant" else x
