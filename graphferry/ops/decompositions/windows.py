"""Convolution and pooling in terms of gathers, products and reductions.

These copy each window, so a back end uses them only for the forms and dtypes that it lacks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT64, is_float
from graphferry.ops.pooling import averaged_counts, lowest_finite
from graphferry.ops.windows import Sweep, gather_windows, plan_sweeps, value_sweeps


def sizes_of(x: Value) -> list[Any]:
    """Each size, as an integer if it is known and as a value if not."""
    return [ops.size_of(x, axis) if n is None else n for axis, n in enumerate(x.dims)]


def is_empty(*shaped: Value | Sequence[Any]) -> bool:
    """Whether any of these tensors or shapes is known to hold nothing."""
    return any(0 in ((x.shape or ()) if isinstance(x, Value) else x) for x in shaped)


def entries_of(shape: Value, rank: int) -> list[Any]:
    """The sizes in the vector `shape`, in the form that `sizes_of` gives."""
    entries = shape.entries() or (None,) * rank
    return [ops.cast(shape[axis], INT64) if n is None else n for axis, n in enumerate(entries)]


def group_count(channels: Any, depth: Any, groups: int | None) -> Any:
    if groups is not None:
        return groups
    return channels // (max(depth, 1) if isinstance(depth, int) else ops.maximum(depth, 1))


def padded(x: Value, sweeps: Sequence[Sweep], fill: Any = 0, ceil_mode: bool = False) -> Value:
    """`x`, with as many unpadded windows as `sweeps` has."""
    ends = [[s.before, s.overhang if ceil_mode else s.after] for s in sweeps]
    return ops.pad(x, ops.integers([[0, 0], *ends, [0, 0]]), fill)


def ranked(result: TensorType, *tensors: Value) -> list[Value]:
    """The operands of a convolution, all of which have the rank of its `result`."""
    return [
        ops.ensure_rank(x, x.ndim if result.shape is None else len(result.shape)) for x in tensors
    ]


def _by_group(x: Value, rows: Any, width: Any, groups: Any, depth: Any) -> Value:
    """`x`, read as [rows, width, groups, depth], as a matrix [rows, width * depth] for each group."""
    grouped = ops.transpose(ops.reshape(x, [rows, width, groups, depth]), [2, 0, 1, 3])
    return ops.reshape(grouped, [groups, rows, width * depth])


@ops.conv.define_decomposition
def conv(x: Value, w: Value, groups: Any, **geometry: Any) -> Value:
    x, w = ranked(ops.conv.types(x, w, groups=groups, **geometry), x, w)
    *window, depth, outputs = sizes_of(w)
    leading = [sizes_of(x)[0], *(s.stops for s in value_sweeps(x, window, **geometry))]
    if is_empty(x, w, leading):
        return ops.broadcast_to(ops.zero(x.dtype), [*leading, outputs])
    groups, taps = group_count(sizes_of(x)[-1], depth, groups), math.prod(window)
    seen = _by_group(gather_windows(x, window, **geometry), math.prod(leading), taps, groups, depth)
    y = seen @ _by_group(w, taps * depth, 1, groups, outputs // groups)
    return ops.reshape(ops.transpose(y, [1, 0, 2]), [*leading, outputs])


@ops.conv_transpose.define_decomposition
def conv_transpose(y: Value, w: Value, shape: Value, groups: Any, **geometry: Any) -> Value:
    """Add what each tap of each window contributes, over the reach of the windows."""
    y, w = ranked(ops.conv_transpose.types(y, w, shape, groups=groups, **geometry), y, w)
    batch, *spatial, channels = sizes = entries_of(shape, y.ndim)
    if is_empty(y, w, sizes):
        return ops.broadcast_to(ops.zero(y.dtype), sizes)
    *window, depth, outputs = sizes_of(w)
    groups, sweeps = group_count(channels, depth, groups), plan_sweeps(spatial, window, **geometry)
    taps, stops = math.prod(window), math.prod(s.stops for s in sweeps)
    rows = _by_group(y, batch * stops, 1, groups, outputs // groups)
    parts = rows @ ops.matrix_transpose(_by_group(w, taps * depth, 1, groups, outputs // groups))
    parts = ops.transpose(ops.reshape(parts, [groups, batch, stops * taps, depth]), [2, 1, 0, 3])
    reach = [ops.maximum(s.reach, 0) for s in sweeps]
    size = math.prod(reach)
    places = ops.reshape(ops.arange(0, size, 1), [1, *reach, 1])
    steps = {"strides": [s.stride for s in sweeps], "dilations": [s.dilation for s in sweeps]}
    targets = ops.reshape(gather_windows(places, window, **steps), [stops * taps, 1])
    blank = ops.broadcast_to(ops.zero(y.dtype), [size, batch, groups, depth])
    summed = ops.move_axis(ops.scatter_nd(blank, targets, parts, "add", wrap=False), 1, 0)
    ends = [[-s.before, s.before + s.size - s.reach] for s in sweeps]
    spread = ops.reshape(summed, [batch, *reach, groups * depth])
    return ops.pad(spread, ops.integers([[0, 0], *ends, [0, 0]]), 0)


@ops.conv_filter_grad.define_decomposition
def conv_filter_grad(x: Value, y: Value, shape: Value, groups: Any, **geometry: Any) -> Value:
    x, y = ranked(ops.conv_filter_grad.types(x, y, shape, groups=groups, **geometry), x, y)
    *window, depth, outputs = sizes = entries_of(shape, x.ndim)
    if is_empty(x, y, sizes):
        return ops.broadcast_to(ops.zero(x.dtype), sizes)
    groups, rows = group_count(sizes_of(x)[-1], depth, groups), math.prod(sizes_of(y)[:-1])
    seen = _by_group(gather_windows(x, window, **geometry), rows, math.prod(window), groups, depth)
    w = ops.matrix_transpose(seen) @ _by_group(y, rows, 1, groups, outputs // groups)
    return ops.reshape(ops.transpose(w, [1, 0, 2]), sizes)


def _taps(window: Sequence[int]) -> range:
    """The axes that run within a window, in the result of `gather_windows`."""
    return range(len(window) + 1, 2 * len(window) + 1)


def peaks_without_nan(peaks: Callable[[Value], Value], x: Value, finite: bool) -> Value:
    """`max_pool` of floats, given a function that pools widened ones that hold no NaN."""
    wide = ops.widened(x)
    least = ops.widened(ops.constant(lowest_finite(x.dtype)))
    counts = wide >= least
    y = peaks(ops.select(counts, wide, least))
    if not finite:
        y = ops.select(peaks(ops.cast(counts, wide.dtype)) > 0, y, -np.inf)
    return ops.cast(y, x.dtype)


@ops.max_pool.define_decomposition
def max_pool(x: Value, window: Sequence[int], finite: bool, **geometry: Any) -> Value:
    x = ops.ensure_rank(x, len(window) + 2)

    def peaks(y: Value) -> Value:
        least = ops.cast(ops.constant(lowest_finite(x.dtype)), y.dtype)
        return ops.reduce_max(gather_windows(y, window, least, **geometry), _taps(window))

    return peaks_without_nan(peaks, x, finite) if is_float(x.dtype) else peaks(x)


@ops.avg_pool.define_decomposition
def avg_pool(x: Value, window: Sequence[int], count_include_pad: bool, **geometry: Any) -> Value:
    x, counts = ops.ensure_rank(x, len(window) + 2), ops.constant(1)
    for sweep in value_sweeps(x, window, **geometry):
        counts = counts[..., None] * averaged_counts(sweep, count_include_pad)
    sums = ops.reduce_sum(gather_windows(x, window, **geometry), _taps(window))
    return sums / ops.cast(counts, x.dtype)[..., None]
