"""Kernels that reduce along an axis: sums and extremes, softmax, and normalisations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.ops.rules import normalize_axes
from graphferry.runtime.native.code import Code, Number, Pointer, ceil_div
from graphferry.runtime.native.commands import Command, KernelCode, Lowering, lowers
from graphferry.runtime.native.scalar_forms import exp
from graphferry.runtime.schedule.steps import Step, View, product

_LONGEST_ROW = 2**16
"""The lanes of a vector add up a row in float32, which would drift over a longer one."""


def folded_row(
    code: Code,
    length: Number,
    combine: Callable[[Number, Number], Number],
    identity: float,
    term: Callable[[Number, Number | None], Number],
) -> Number:
    """`term(position, mask)` for each vector of a row, combined into a scalar."""
    total = code.variable(identity, FLOAT32, code.lanes)
    for at, mask in code.vectors(0, length):
        x = term(at, mask)
        total.set(combine(total.get(), x if mask is None else mask.select(x, identity)))
    return total.get().reduced(combine)


def softmax_row(
    code: Code, y: Pointer, length: Number, score: Callable[[Number, Number | None], Number]
) -> None:
    """The softmax of the vectors that `score(position, mask)` gives. It may read them from `y`."""

    def stored(at: Number, mask: Number | None, x: Number) -> Number:
        (y + at).store(x, mask)
        return x

    def power(at: Number, mask: Number | None) -> Number:
        return stored(at, mask, exp((y + at).load(code.lanes, mask) - most))

    def scored(at: Number, mask: Number | None) -> Number:
        return stored(at, mask, score(at, mask))

    most = folded_row(code, length, Number.larger, -math.inf, scored)
    factor = 1 / folded_row(code, length, operator.add, 0, power)
    for at, mask in code.vectors(0, length):
        stored(at, mask, (y + at).load(code.lanes, mask) * factor)


def softmax_kernel(code: KernelCode, x: Pointer, y: Pointer, rows: Number, length: Number) -> None:
    def score(at: Number, mask: Number | None) -> Number:
        return (x + row * length + at).load(code.lanes, mask)

    for row in code.range(*code.share(rows)):
        softmax_row(code, y + row * length, length, score)


@lowers(ops.softmax)
def softmax(lowering: Lowering, step: Step, x: View, y: View) -> Command | None:
    is_last_axis = step.attrs["axis"] % x.ndim == x.ndim - 1
    if x.dtype != FLOAT32 or not is_last_axis or x.shape[-1] > _LONGEST_ROW:
        return None
    args = lowering.contiguous(x), y, product(x.shape[:-1]), x.shape[-1]
    return Command(softmax_kernel, args, x.size // 4)


def norm_kernel(
    code: KernelCode,
    xs: Pointer,
    ys: Pointer,
    weights: Sequence[Pointer],
    rows: Number,
    length: Number,
    epsilon: Number,
) -> None:
    """With an offset among the weights it is a layer norm, and without one an RMS norm."""
    count, lanes = length.astype(FLOAT32), code.lanes

    def normalize(x: Pointer, y: Pointer) -> None:
        def centred(at: Number, mask: Number | None) -> Number:
            return (x + at).load(lanes, mask) - mean

        def squared(at: Number, mask: Number | None) -> Number:
            return (difference := centred(at, mask)) * difference

        mean: Any = 0
        mean = folded_row(code, length, operator.add, 0, centred) / count if weights[1:] else 0
        variance = folded_row(code, length, operator.add, 0, squared) / count
        factor = 1 / (variance + epsilon).apply("sqrt")
        for at, mask in code.vectors(0, length):
            scale, *offset = ((w + at).load(lanes, mask) for w in weights)
            (y + at).store(sum(offset, centred(at, mask) * factor * scale), mask)

    for row in code.range(*code.share(rows)):
        normalize(xs + row * length, ys + row * length)


@lowers(ops.layer_norm, ops.rms_norm)
def normalize(lowering: Lowering, step: Step, x: View, *others: View) -> Command | None:
    first = step.attrs["axes"][0]
    if x.dtype != FLOAT32 or (length := product(x.shape[first:])) > _LONGEST_ROW:
        return None
    weights = tuple(lowering.contiguous(w.broadcast(x.shape[first:])) for w in others[:-1])
    args = x, others[-1], weights, product(x.shape[:first]), length, float(step.attrs["epsilon"])
    return Command(norm_kernel, args, x.size // 6)


_COMBINATIONS: dict[str, tuple[Callable[[Number, Number], Number], float]] = {
    "sum": (operator.add, 0.0),
    "max": (Number.larger, -math.inf),
    "min": (Number.smaller, math.inf),
}


class _Total:
    """A sum, which is kept in float64, or an extreme, in which NaN wins."""

    def __init__(self, code: Code, kind: str) -> None:
        self._is_sum = kind == "sum"
        self._combine, self._identity = _COMBINATIONS[kind]
        dtype = FLOAT64 if self._is_sum else FLOAT32
        self._total = code.variable(self._identity, dtype, code.lanes)
        self._has_nan = code.variable(False, bool, code.lanes)

    def include(self, x: Number, mask: Number | None = None) -> None:
        x = x if mask is None else mask.select(x, self._identity)
        self._total.set(self._combine(self._total.get(), x.astype(FLOAT64) if self._is_sum else x))
        self._has_nan.set(self._has_nan.get() | (x != x))

    def result(self, across_lanes: bool) -> Number:
        total, has_nan = self._total.get(), self._has_nan.get()
        if across_lanes:
            total, has_nan = total.reduced(self._combine), has_nan.reduced(operator.or_)
        return total.astype(FLOAT32) if self._is_sum else has_nan.select(math.nan, total)


def reduce_rows_kernel(
    code: KernelCode, x: Pointer, y: Pointer, rows: Number, length: Number, *, kind: str
) -> None:
    for row in code.range(*code.share(rows)):
        total = _Total(code, kind)
        for at, mask in code.vectors(0, length):
            total.include((x + row * length + at).load(code.lanes, mask), mask)
        y[row] = total.result(across_lanes=True)


def reduce_columns_kernel(
    code: KernelCode, x: Pointer, y: Pointer, sizes: Sequence[Number], *, kind: str
) -> None:
    planes, length, width = sizes
    vectors = ceil_div(width, code.lanes)
    for unit in code.range(*code.share(planes * vectors)):
        plane, column = unit // vectors, unit % vectors * code.lanes
        total, mask = _Total(code, kind), code.mask(width - column)
        for row in code.range(0, length):
            total.include((x + (plane * length + row) * width + column).load(code.lanes, mask))
        (y + plane * width + column).store(total.result(across_lanes=False), mask)


_KINDS: dict[Any, str] = {ops.reduce_sum: "sum", ops.reduce_max: "max", ops.reduce_min: "min"}


@lowers(*_KINDS)
def reduction(lowering: Lowering, step: Step, x: View, y: View) -> Command | None:
    axes = sorted(normalize_axes(step.attrs["axes"], x.ndim))
    if x.dtype != FLOAT32 or not axes or axes[-1] - axes[0] >= len(axes):
        return None
    parts = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    sizes, settings = tuple(map(product, parts)), {"kind": _KINDS[step.kernel]}
    x, nanoseconds = lowering.contiguous(x), x.size // 16
    if sizes[-1] == 1:
        return Command(reduce_rows_kernel, (x, y, *sizes[:2]), nanoseconds, settings)
    return Command(reduce_columns_kernel, (x, y, sizes), nanoseconds, settings)
