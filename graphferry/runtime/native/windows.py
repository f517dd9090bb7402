"""Depthwise convolutions and pooling, in which each channel of a window is combined on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph.dtypes import FLOAT32
from graphferry.ops.windows import Sweep, plan_sweeps
from graphferry.runtime.native.code import Number, Pointer
from graphferry.runtime.native.commands import Command, KernelCode, Lowering, lowers
from graphferry.runtime.schedule.steps import Step, View

_PIXELS = 4
"""Neighbouring results are computed together, since their windows overlap."""
_WIDEST_WINDOW = 32
"""The code for one row of a window is written out."""
_SINGLE_ROW = Sweep(size=1, window=1, stride=1, dilation=1, before=0, after=0, stops=1)


def window_kernel(
    code: KernelCode,
    x: Pointer,
    y: Pointer,
    layer: tuple[Any, ...],
    padding: Pointer,
    bounds: Sequence[Number],
    sizes: Sequence[Number],
    down: Sequence[Number],
    across: Sequence[Number],
    *,
    window: int,
    stride: int,
    dilation: int,
) -> None:
    """`layer` has the weights, the bias and any residual. Without it, the result is the maximum.

    `padding` is a vector of what lies outside the image. The settings are those of the last axis.
    """
    (images, channels), rows, columns = sizes, Sweep(*down), Sweep(*across)

    def pixels(line: Number, first: Number, count: int, is_inside: bool) -> None:
        image, top = line // rows.stops, line % rows.stops * rows.stride - rows.before
        left = first * stride - columns.before
        taps = sorted({i * stride + j * dilation for i in range(count) for j in range(window)})
        for channel, mask in code.vectors(0, channels):
            totals = [
                code.variable(0 if layer else -math.inf, FLOAT32, code.lanes) for _ in range(count)
            ]
            for i in code.range(0, rows.window):
                row = top + i * rows.dilation
                has_row = (row >= 0) & (row < rows.size)
                start = x + ((image * rows.size + row) * columns.size + left) * channels + channel
                start, step = has_row.select(start, padding), has_row.select(channels, 0)
                inputs = {}
                for tap in taps:
                    at = start + tap * step
                    if not is_inside:
                        at = ((left + tap >= 0) & (left + tap < columns.size)).select(at, padding)
                    inputs[tap] = at.load(code.lanes, mask)
                for j in range(window):
                    if layer:
                        weight = (layer[0] + (i * window + j) * channels + channel).load(
                            code.lanes, mask
                        )
                    for pixel, total in enumerate(totals):
                        term, so_far = inputs[pixel * stride + j * dilation], total.get()
                        total.set(term.times_plus(weight, so_far) if layer else so_far.larger(term))
            for pixel, total in enumerate(totals):
                at = (line * columns.stops + first + pixel) * channels + channel
                added = [layer[1] + channel, *(other + at for other in layer[2:])] if layer else []
                result = sum((other.load(code.lanes, mask) for other in added), total.get())
                (y + at).store(result.larger(bounds[0]).smaller(bounds[1]), mask)

    reach = (_PIXELS - 1) * stride + (window - 1) * dilation
    for line in code.range(*code.share(images * rows.stops)):
        if_few = columns.stops < _PIXELS
        for is_narrow in code.either(if_few):
            if is_narrow:
                for first in code.range(0, columns.stops):
                    pixels(line, first, 1, is_inside=False)
                continue
            for first in code.range(0, columns.stops, _PIXELS):
                # The last group overlaps the one before it, so that it is whole too.
                first = first.smaller(columns.stops - _PIXELS)
                left = first * stride - columns.before
                for is_inside in code.either((left >= 0) & (left + reach < columns.size)):
                    pixels(line, first, _PIXELS, is_inside)


def _command(
    lowering: Lowering,
    x: View,
    y: View,
    layer: tuple[View, ...],
    sweeps: Sequence[Sweep],
    bounds: tuple[float, float],
) -> Command | None:
    if x.dtype != FLOAT32 or len(sweeps) not in (1, 2) or sweeps[-1].window > _WIDEST_WINDOW:
        return None
    rows, columns = (_SINGLE_ROW, *sweeps)[-2:]
    padding = View.of(np.full(lowering.target.lanes, 0 if layer else -np.inf, FLOAT32))
    sizes = x.shape[0], x.shape[-1]
    args = lowering.contiguous(x), y, layer, padding, bounds, sizes, tuple(rows), tuple(columns)
    settings = {"window": columns.window, "stride": columns.stride, "dilation": columns.dilation}
    return Command(window_kernel, args, y.size * rows.window * columns.window // 32, settings)


def depthwise(
    lowering: Lowering,
    x: View,
    weights: View,
    bias: View,
    residual: tuple[View, ...],
    y: View,
    sweeps: Sequence[Sweep],
    bounds: tuple[float, float],
) -> Command | None:
    taps = lowering.derived(weights, "dense", lambda: np.ascontiguousarray(weights.known))
    return _command(lowering, x, y, (taps, bias, *residual), sweeps, bounds)


@lowers(ops.max_pool)
def max_pool(lowering: Lowering, step: Step, x: View, y: View) -> Command | None:
    attrs = dict(step.attrs)
    floor = float(np.finfo(FLOAT32).min) if attrs.pop("finite") else -math.inf
    return _command(lowering, x, y, (), plan_sweeps(x.shape[1:-1], **attrs), (floor, math.inf))
