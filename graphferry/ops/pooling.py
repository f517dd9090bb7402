"""The largest or the mean of each window, over tensors [batch, *spatial, channels].

With `ceil_mode`, a last window that runs off the padded end counts too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import TensorType, Value, composite, primitive
from graphferry.graph.dtypes import Array, DType, is_float, lowest
from graphferry.graph.traits import EXACT, IMAGE_AXES, SUMMED
from graphferry.ops.rules import Sample, floats, ints, require, sample
from graphferry.ops.windows import (
    Padding,
    Steps,
    Sweep,
    gather_windows,
    padded_array,
    plan_sweeps,
    swept_shape,
    value_sweeps,
)


def lowest_finite(dtype: DType) -> Any:
    """The maximum of nothing, in both frameworks' pooling."""
    if not is_float(dtype):
        return dtype.type(lowest(dtype))
    if dtype.isbuiltin == 1:
        return np.finfo(dtype).min
    import ml_dtypes

    return ml_dtypes.finfo(dtype).min


def _pool(combine: np.ufunc, x: Array, sweeps: Sequence[Sweep], fill: Any) -> Array:
    """One axis at a time, so that a k by k window costs 2k steps."""
    if not all(sweep.stops for sweep in sweeps):
        return np.empty((len(x), *(sweep.stops for sweep in sweeps), x.shape[-1]), x.dtype)
    x = padded_array(x, sweeps, fill)
    for axis, sweep in enumerate(sweeps, 1):
        span = (sweep.window - 1) * sweep.dilation + 1
        windows = np.lib.stride_tricks.sliding_window_view(x, span, axis)
        starts = slice(0, sweep.stops * sweep.stride, sweep.stride)
        windows = windows[(slice(None),) * axis + (starts, ..., slice(0, span, sweep.dilation))]
        if not 1 < sweep.window <= 16:
            x = combine.reduce(windows, -1)
            continue
        # NumPy reduces a short axis slowly.
        x = combine(windows[..., 0], windows[..., 1])
        for tap in range(2, sweep.window):
            combine(x, windows[..., tap], out=x)
    return x


def _floor(dtype: DType, finite: bool) -> Any:
    return lowest_finite(dtype) if finite else dtype.type(lowest(dtype))


def _pool_types(x: Value, kinds: str, **attrs: Any) -> TensorType:
    require(x, kinds)
    return TensorType(x.dtype, swept_shape(x, **attrs))


def _pool_samples(**attrs: Any) -> list[Sample]:
    return [
        sample(floats(2, 5, 4, 2), window=(3, 2), strides=(2, 1), padding="same_upper", **attrs),
        sample(floats(1, 7, 2), window=(2,), dilations=2, padding=((1, 0),), **attrs),
        sample(floats(1, 6, 2), window=(3,), strides=2, padding=((1, 1),), ceil_mode=True, **attrs),
        sample(floats(0, 4, 2), window=(2,), **attrs),
    ]


def _max_pool_grad(g: Value, y: Value, x: Value, **attrs: Any) -> Value:
    """The first of the largest elements of a window takes its whole gradient."""
    x = ops.ensure_rank(x, len(attrs["window"]) + 2)
    batch, channels = ops.size_of(x, 0), ops.size_of(x, -1)
    rows = [batch, ops.reduce_prod(ops.shape_of(y)[1:-1]), channels]
    winners = ops.reshape(max_pool_argmax(x, **attrs), rows)
    # One more place, for windows that hold only padding.
    places = ops.reduce_prod(ops.shape_of(x)[1:-1]) + 1
    zeros = ops.broadcast_to(ops.zero(g.dtype), [batch, places, channels])
    summed = ops.scatter_elements(zeros, winners, ops.reshape(g, rows), 1, "add")
    return ops.reshape(summed[:, :-1], ops.shape_of(x))


@primitive(
    "max_pool",
    types=lambda x, finite, **attrs: _pool_types(x, "if", **attrs),
    grad=_max_pool_grad,
    samples=lambda: [*_pool_samples(), sample(ints(1, 3, 2), window=(2,), padding="same_lower")],
    along=IMAGE_AXES,
    accuracy=EXACT,
)
def max_pool(
    x: Array,
    /,
    window: Sequence[int],
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    finite: bool = True,
) -> Array:
    """Padding and NaN never win. If `finite`, no result is below the lowest finite number."""
    sweeps = plan_sweeps(x.shape[1:-1], window, strides, dilations, padding, ceil_mode)
    floor = _floor(x.dtype, finite)
    return np.fmax(_pool(np.fmax, x, sweeps, floor), floor)


@composite("max_pool_argmax", samples=_pool_samples)
def max_pool_argmax(
    x: Value,
    /,
    window: Sequence[int],
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    finite: bool = True,
) -> Value:
    """Where `max_pool` first finds each result, as a row-major index into the spatial axes.

    A window that holds only padding gets the index one past the last.
    """
    geometry: dict[str, Any] = {
        "strides": strides,
        "dilations": dilations,
        "padding": padding,
        "ceil_mode": ceil_mode,
    }
    rank = len(window)
    x, taps = ops.ensure_rank(x, rank + 2), range(rank + 1, 2 * rank + 1)
    spatial = ops.shape_of(x)[1:-1]
    end = ops.reduce_prod(spatial)
    places = ops.reshape(ops.arange(0, end, 1), spatial)[None, ..., None]
    seen = gather_windows(x, window, **geometry)
    peaks = ops.expand_dims(max_pool(x, window, finite=finite, **geometry), taps)
    wins = ops.equal(seen, peaks) | ops.equal(peaks, _floor(x.dtype, finite))
    candidates = ops.select(wins, gather_windows(places, window, end, **geometry), end)
    return ops.reduce_min(candidates, taps)


def averaged_counts(sweep: Sweep, count_include_pad: bool) -> Any:
    """How many elements each window along one axis averages."""
    starts = ops.arange(0, sweep.stops, 1) * sweep.stride - sweep.before
    places = starts[:, None] + ops.arange(0, sweep.window, 1) * sweep.dilation
    if count_include_pad:
        return ops.count_nonzero(places < sweep.size + sweep.after, 1)
    return ops.count_nonzero((places >= 0) & (places < sweep.size), 1)


def _avg_pool_grad(
    g: Value, y: Value, x: Value, window: Sequence[int], count_include_pad: bool, **geometry: Any
) -> Value:
    sweeps, channels = value_sweeps(x, window, **geometry), ops.size_of(y, -1)
    for axis, sweep in enumerate(sweeps):
        counts = ops.cast(ops.maximum(averaged_counts(sweep, count_include_pad), 1), g.dtype)
        g = g / ops.expand_dims(counts, range(1, len(sweeps) - axis + 1))
    ones = ops.broadcast_to(ops.constant(1, g.dtype), [*window, 1, channels])
    shape = [ops.size_of(y, 0), *(sweep.reach for sweep in sweeps), channels]
    steps = geometry["strides"], geometry["dilations"]
    spread = ops.conv_transpose(g, ones, shape, *steps, groups=y.dims[-1] or None)
    ends = [[-s.before, s.before + s.size - s.reach] for s in sweeps]
    return ops.ensure_shape(ops.pad(spread, ops.integers([[0, 0], *ends, [0, 0]]), 0), x.shape)


@primitive(
    "avg_pool",
    types=lambda x, count_include_pad, **attrs: _pool_types(x, "f", **attrs),
    grad=_avg_pool_grad,
    samples=lambda: [*_pool_samples(), *_pool_samples(count_include_pad=True)],
    widens=True,
    along=IMAGE_AXES,
    accuracy=SUMMED,
)
def avg_pool(
    x: Array,
    /,
    window: Sequence[int],
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Array:
    """With `count_include_pad`, padding counts as zeros; what lies past it never counts."""
    sweeps = plan_sweeps(x.shape[1:-1], window, strides, dilations, padding, ceil_mode)
    counted = sweeps
    if count_include_pad:
        counted = [s._replace(size=s.before + s.size + s.after, before=0) for s in sweeps]
    ones = np.ones((1, *(sweep.size for sweep in counted), 1), x.dtype)
    return _pool(np.add, x, sweeps, 0) / _pool(np.add, ones, counted, 0)
