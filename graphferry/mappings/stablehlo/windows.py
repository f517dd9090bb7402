"""Reductions over windows. The usual ones become pools and running totals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import INT64, is_float
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import (
    Ints,
    Sizes,
    entries_of,
    inverse,
    is_same,
    other_axes,
    product,
    regrouped,
    reshaped,
    sizes_of,
    spread,
)
from graphferry.mappings.stablehlo.functions import ELEMENTWISE_ONLY, ScalarFunction, shaped_like
from graphferry.mappings.stablehlo.indexing import ScatterAxes, general_scatter
from graphferry.mappings.stablehlo.reductions import (
    MONOIDS,
    MOST_UNROLLED,
    folded,
    general_reduce,
    identity_of,
    reduction_operands,
    with_initial,
)
from graphferry.mappings.stablehlo.site import Region, Site
from graphferry.ops.windows import gather_windows

_RUNNING: dict[Op | None, Op] = {ops.add: ops.cumsum, ops.multiply: ops.cumprod}


class Window(NamedTuple):
    """One axis of a window. Each field is an integer, or an int64 scalar value."""

    length: Any
    stride: Any = 1
    input_dilation: Any = 1
    dilation: Any = 1
    before: Any = 0
    after: Any = 0

    @property
    def is_poolable(self) -> bool:
        steps = self.length, self.stride, self.dilation
        return is_same(self.input_dilation, 1) and all(isinstance(n, int) for n in steps)


def windows_of(
    lengths: Sizes, strides: Sizes, input_dilations: Sizes, dilations: Sizes, padding: Any
) -> list[Window]:
    """Any setting but `lengths` may be empty. `padding` is a value, or rows of integers."""
    ones = [1] * len(lengths)
    if isinstance(padding, Value):
        widths = entries_of(ops.reshape(padding, [2 * len(ones)]))
    else:
        widths = [0, 0] * len(ones) if padding is None else np.ravel(padding).tolist()
    columns = (
        lengths,
        strides or ones,
        input_dilations or ones,
        dilations or ones,
        widths[::2],
        widths[1::2],
    )
    if any(isinstance(n, int) and n < 1 for column in columns[:4] for n in column):
        raise GraphFerryError("window sizes, strides and dilations must be at least 1")
    return [Window(*fields) for fields in zip(*columns, strict=True)]


def _running(
    xs: Sequence[Value], initial: Sequence[Value], axis: int, reverse: bool, combine: ScalarFunction
) -> list[Value]:
    """A running total, in steps that each double the number of elements that it covers."""
    if (op := combine.binary_op) in _RUNNING:
        return [with_initial(op, initial[0], _RUNNING[op](xs[0], axis, reverse=reverse))]
    size, span = sizes_of(xs[0])[axis], 1
    while span < size:
        lefts, rights = (
            [ops.slice_axis(x, axis, *cut) for x in xs] for cut in ((0, -span), (span,))
        )
        ys = [shaped_like(y, lefts[0]) for y in combine(*lefts, *rights)]
        done = [ops.slice_axis(x, axis, *((-span,) if reverse else (0, span))) for x in xs]
        pairs = zip(ys, done, strict=True) if reverse else zip(done, ys, strict=True)
        xs, span = [ops.concat(*pair, axis=axis) for pair in pairs], 2 * span
    return [shaped_like(y, xs[0]) for y in combine(*initial, *xs)]


def _pooled(x: Value, windows: Sequence[Window], op: Op | None) -> Value | None:
    """The sum, maximum or minimum of each window, as a layer on up to three spatial axes."""
    still = [axis for axis, window in enumerate(windows) if window == Window(1)]
    if op not in (ops.add, ops.maximum, ops.minimum) or not is_float(x.dtype) or 0 in x.dims:
        return None
    if not all(window.is_poolable for window in windows):
        return None
    # The first and the last axis that the window does not span serve as the batch and the channels.
    batch, channels = (
        [axis for axis in still[:1] if axis == 0],
        still[1:][-1:] if 0 in still else still[-1:],
    )
    spatial = other_axes(x.ndim, batch, channels)
    if not 1 <= len(spatial) <= 3 or (op is ops.add and None in [x.dims[a] for a in channels]):
        return None
    if not all(isinstance(n, int) and n >= 0 for w in windows for n in (w.before, w.after)):
        x = ops.pad(x, [[w.before, w.after] for w in windows], identity_of(op, x.dtype))
        windows = [window._replace(before=0, after=0) for window in windows]
    lengths, strides, _, dilations, *widths = zip(*(windows[axis] for axis in spatial), strict=True)
    geometry = strides, dilations, list(zip(*widths, strict=True))
    x = regrouped(x, [batch, *([axis] for axis in spatial), channels])
    if op is ops.add:
        ones = np.broadcast_to(np.ones((), x.dtype), (*lengths, 1, x.dims[-1] or 1))
        y = ops.conv(x, ones, *geometry, x.dims[-1])
    else:
        y = ops.max_pool(x if op is ops.maximum else -x, lengths, *geometry, finite=False)
        y = y if op is ops.maximum else -y
    y = ops.squeeze(y, [0] * (not batch) + [-1] * (not channels))
    return ops.transpose(y, inverse([*batch, *spatial, *channels]))


def general_reduce_window(
    xs: Sequence[Value], initial: Sequence[Value], windows: Sequence[Window], combine: Region
) -> list[Value]:
    """As in XLA, padding takes no part in a sum, whatever the initial value."""
    xs, fills = [ops.ensure_rank(x, len(windows)) for x in xs], initial
    moving = [axis for axis, window in enumerate(windows) if window != Window(1)]
    op = None
    if isinstance(combine, ScalarFunction):
        if len(moving) == 1 and (size := xs[0].dims[moving[0]]):
            window = windows[moving[0]]
            if window in (Window(size, before=size - 1), Window(size, after=size - 1)):
                return _running(xs, initial, moving[0], bool(window.after), combine)
        if (op := combine.binary_op) in MONOIDS:
            if (y := _pooled(xs[0], windows, op)) is not None:
                return [with_initial(op, initial[0], y)]
            fills = [identity_of(op, xs[0].dtype)]
    gaps, widths = [w.input_dilation - 1 for w in windows], [[w.before, w.after] for w in windows]
    if windows:
        xs = [
            ops.pad(spread(x, gaps, fill), widths, fill) for x, fill in zip(xs, fills, strict=True)
        ]
    lengths = [window.length for window in windows]
    if all(isinstance(n, int) for n in lengths) and math.prod(lengths) <= MOST_UNROLLED:
        taps = itertools.product(*map(range, lengths))
        return folded(initial, [[_tap(x, windows, tap) for x in xs] for tap in taps], combine)
    steps = {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows]}
    gathered = [gather_windows(x[None, ..., None], lengths, ops.zero(x.dtype), **steps) for x in xs]
    axes = range(len(windows), 2 * len(windows))
    return general_reduce([ops.squeeze(x, (0, -1)) for x in gathered], initial, axes, combine)


def _tap(x: Value, windows: Sequence[Window], offsets: Ints) -> Value:
    """The element at `offsets` of each window."""
    key = []
    for window, offset in zip(windows, offsets, strict=True):
        later = window.length - 1 - offset
        stop = -later * window.dilation if later else None
        part = slice(offset * window.dilation if offset else 0, stop, window.stride)
        key.append(slice(None) if is_same(window.stride, 1) and window.length == 1 else part)
    return x[tuple(key)]


@stablehlo_op("stablehlo.reduce_window", limits=ELEMENTWISE_ONLY)
def reduce_window(
    *operands: Value,
    window_dimensions: Ints,
    window_strides: Ints = (),
    base_dilations: Ints = (),
    window_dilations: Ints = (),
    padding: Any = None,
    site: Site,
) -> list[Value]:
    xs, initial, combine = reduction_operands(operands, site.regions[0], site)
    windows = windows_of(
        window_dimensions, window_strides, base_dilations, window_dilations, padding
    )
    return general_reduce_window(xs, initial, windows, combine)


@stablehlo_op("@stablehlo.dynamic_reduce_window", limits=ELEMENTWISE_ONLY)
def dynamic_reduce_window(*operands: Value, site: Site) -> list[Value]:
    *operands_, lengths, strides, input_dilations, dilations, padding = operands
    xs, initial, combine = reduction_operands(operands_, site.regions[0], site)
    settings = [entries_of(vector) for vector in (lengths, strides, input_dilations, dilations)]
    windows = windows_of(settings[0], settings[1], settings[2], settings[3], padding)
    general = partial(general_reduce_window, xs, initial, windows, combine)
    moving = [axis for axis, window in enumerate(windows) if window != Window(1)]
    if len(moving) != 1 or combine.binary_op not in _RUNNING:
        return general()
    # It is likely to be a running total along an open axis, but only a run can tell.
    (axis,), window = moving, windows[moving[0]]
    size, reverse = sizes_of(xs[0])[axis], is_same(window.before, 0)
    expected = Window(size, after=size - 1) if reverse else Window(size, before=size - 1)
    is_running = ops.reduce_all(ops.equal(ops.integers(window), ops.integers(expected)))
    return list(
        ops.cond(is_running, partial(_running, xs, initial, axis, reverse, combine), general)
    )


def general_select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    windows: Sequence[Window],
    select: Region,
    scatter: Region,
) -> Value:
    """Each element of `source` goes to the element of `x` that `select` picks from its window."""
    keeps, sizes = ScalarFunction(select, [x.dtype] * 2), sizes_of(x)

    def choose(a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        """Padding has the place -1, and is never picked."""
        is_kept = (j < 0) | ((i >= 0) & keeps(a, b)[0])
        return [ops.select(is_kept, a, b), ops.select(is_kept, i, j)]

    places = reshaped(ops.arange(0, count := product(sizes), 1), sizes)
    nothing = [ops.zero(x.dtype), ops.constant(-1, INT64)]
    picked = general_reduce_window([x, places], nothing, windows, choose)[1]
    axes = ScatterAxes((), [0], (), (), [0], picked.ndim)
    combine, start = (
        ScalarFunction(scatter, [initial.dtype] * 2),
        ops.broadcast_to(initial, [count]),
    )
    return reshaped(general_scatter([start], picked, [source], axes, combine)[0], sizes)


@stablehlo_op("stablehlo.select_and_scatter", limits=ELEMENTWISE_ONLY)
def select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    *,
    window_dimensions: Ints = (),
    window_strides: Ints = (),
    padding: Any = None,
    site: Site,
) -> Value:
    windows = windows_of(window_dimensions or [1] * x.ndim, window_strides, (), (), padding)
    source, initial = (ops.cast(each, site.result().dtype) for each in (source, initial))
    return general_select_and_scatter(x, source, initial, windows, *site.regions)
