"""Reductions, running totals, sorting and searching."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_float, is_integer
from graphferry.mappings.keras.operations.elementwise import is_nan, truth
from graphferry.mappings.keras.operations.operands import (
    Axes,
    along,
    converted,
    counting,
    floating,
    operation,
    operations,
    promoted,
    tensor,
)
from graphferry.mappings.keras.operations.raw import apply_op
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.ordering import bucketize, in_top_k

Reduction = Callable[[Value, Any, bool], Value]


def summable(x: Value) -> Value:
    if x.dtype == BOOL or (is_integer(x.dtype) and x.dtype.itemsize < 4):
        return ops.cast(x, np.dtype("uint32") if x.dtype.kind == "u" else INT32)
    return x


def _without_nan(x: Value, fill: float) -> Value:
    return ops.select(ops.is_nan(x), fill, x) if is_float(x.dtype) else x


def _variance(x: Value, axis: Axes, keepdims: bool) -> Value:
    return ops.moments(floating(x), axis, keepdims)[1]


def _nan_mean(x: Value, axis: Axes, keepdims: bool) -> Value:
    x = floating(x)
    count = ops.reduce_sum(ops.cast(~ops.is_nan(x), x.dtype), axis, keepdims)
    return ops.reduce_sum(_without_nan(x, 0), axis, keepdims) / count


def _nan_variance(x: Value, axis: Axes, keepdims: bool) -> Value:
    return _nan_mean(ops.square(floating(x) - _nan_mean(x, axis, True)), axis, keepdims)


def _position(op: Reduction, x: Value, axis: int | None, keepdims: bool) -> Value:
    y = ops.cast(op(*along(counting(x), axis), keepdims and axis is not None), INT32)
    return ops.reshape(y, [1] * x.ndim) if keepdims and axis is None else y


def _skipping_nan(reduce: Reduction, fill: float, if_all_nan: float) -> Reduction:
    def apply(x: Value, axis: Axes, keepdims: bool) -> Value:
        y = reduce(_without_nan(x, fill), axis, keepdims)
        is_empty = ops.reduce_all(is_nan(x), axis, keepdims)
        return ops.select(is_empty, if_all_nan, y) if is_float(x.dtype) else y

    return apply


def _reduction(reduce: Reduction) -> Callable[..., Value]:
    def apply(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
        return reduce(x, axis, keepdims)

    return apply


def quantile(
    x: Value,
    q: Value,
    axis: Axes = None,
    method: str = "linear",
    keepdims: bool = False,
    *,
    skips_nan: bool = False,
) -> Value:
    axes = ops.normalize_axes(axis, x.ndim)
    kept = [each for each in range(x.ndim) if each not in axes]
    sizes = [ops.size_of(x, each) for each in kept]
    rows = ops.transpose(floating(x), [*kept, *axes])
    rows = ops.reshape(rows, [*sizes, math.prod(ops.size_of(x, each) for each in axes)])
    count = ops.reduce_sum(ops.cast(~ops.is_nan(rows), INT64), -1, keepdims=True)
    ordered = sort(_without_nan(rows, math.inf))
    at = ops.cast(ops.maximum(count - 1, 0), FLOAT64) * ops.cast(ops.flatten(q), FLOAT64)
    low, high, nearest = (
        ops.gather_elements(ordered, ops.cast(whole(at), INT64), -1)
        for whole in (ops.floor, ops.ceil, ops.rint)
    )
    share = ops.cast(at - ops.floor(at), rows.dtype)
    linear = ops.select(share > 0, low * (1 - share) + high * share, low)
    methods = {"lower": low, "higher": high, "nearest": nearest, "midpoint": (low + high) / 2}
    y = choice(method, methods | {"linear": linear}, "method")
    y = ops.select(count < (1 if skips_nan else ops.size_of(rows, -1)), math.nan, y)
    y = ops.move_axis(ops.expand_dims(y, axes) if keepdims else y, -1, 0)
    return y if q.ndim else y[0]


def _quantiles(scale: int, skips_nan: bool) -> Callable[..., Value]:
    def apply(
        x: Value, q: Value, axis: Axes = None, method: str = "linear", keepdims: bool = False
    ) -> Value:
        return quantile(x, floating(q) / scale, axis, method, keepdims, skips_nan=skips_nan)

    return apply


def _median(x: Value, axis: Axes, keepdims: bool, skips_nan: bool = False) -> Value:
    return quantile(x, tensor(0.5), axis, "midpoint", keepdims, skips_nan=skips_nan)


operations(
    {
        "All": lambda x, *how: ops.reduce_all(truth(x), *how),
        "Any": lambda x, *how: ops.reduce_any(truth(x), *how),
        "Argmax": partial(_position, ops.argmax),
        "Argmin": partial(_position, ops.argmin),
        "CountNonzero": lambda x, *how: ops.reduce_sum(ops.cast(truth(x), INT32), *how),
        "Logsumexp": lambda x, *how: ops.reduce_logsumexp(floating(x), *how),
        "Mean": lambda x, *how: ops.reduce_mean(floating(x), *how),
        "Median": _median,
        "Nanargmax": _skipping_nan(partial(_position, ops.argmax), -math.inf, -1),
        "Nanargmin": _skipping_nan(partial(_position, ops.argmin), math.inf, -1),
        "Nanmax": _skipping_nan(ops.reduce_max, -math.inf, math.nan),
        "Nanmean": _nan_mean,
        "Nanmedian": partial(_median, skips_nan=True),
        "Nanmin": _skipping_nan(ops.reduce_min, math.inf, math.nan),
        "Nanprod": lambda x, *how: ops.reduce_prod(summable(_without_nan(x, 1)), *how),
        "Nanstd": lambda *args: ops.sqrt(_nan_variance(*args)),
        "Nansum": lambda x, *how: ops.reduce_sum(summable(_without_nan(x, 0)), *how),
        "Nanvar": _nan_variance,
        "Ptp": lambda *args: ops.reduce_max(*args) - ops.reduce_min(*args),
        "Std": lambda *args: ops.sqrt(_variance(*args)),
        "Sum": lambda x, *how: ops.reduce_sum(summable(x), *how),
        "Var": _variance,
    },
    _reduction,
)
# In a model, Keras drops the method of this one.
operation("Quantile", ignores=["method"])(_quantiles(1, False))
operation("Nanquantile")(_quantiles(1, True))
operation("Percentile")(_quantiles(100, False))
operation("Nanpercentile")(_quantiles(100, True))


def _extreme(functions: tuple[Reduction, Callable[..., Value]]) -> Callable[..., Value]:
    reduce, pick = functions

    def apply(x: Value, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Value:
        y = reduce(counting(x), axis, keepdims)
        return ops.cast(y if initial is None else pick(y, tensor(initial, y.dtype)), x.dtype)

    return apply


def _running(functions: tuple[Callable[..., Value], float | None]) -> Callable[..., Value]:
    total, for_nan = functions

    def apply(x: Value, axis: int | None = None, dtype: str | None = None) -> Value:
        x = x if for_nan is None else _without_nan(x, for_nan)
        return total(*along(counting(converted(x, dtype)), axis))

    return apply


operations(
    {"Max Amax": (ops.reduce_max, ops.maximum), "Min Amin": (ops.reduce_min, ops.minimum)}, _extreme
)
operations(
    {
        "Cumprod": (ops.cumprod, None),
        "Cumsum": (ops.cumsum, None),
        "Nancumprod": (ops.cumprod, 1),
        "Nancumsum": (ops.cumsum, 0),
    },
    _running,
)


@operation("Prod")
def prod(x: Value, axis: Axes = None, keepdims: bool = False, dtype: str | None = None) -> Value:
    """On TensorFlow, Keras takes a dtype only as a reason not to widen."""
    return ops.reduce_prod(x if dtype else summable(x), axis, keepdims)


@operation("Average")
def average(x: Value, weights: Value | None = None, axis: Axes = None) -> Value:
    if weights is None:
        return ops.reduce_mean(floating(x), axis)
    x, weights = map(floating, promoted(x, weights))
    if weights.ndim < x.ndim:
        axes = ops.normalize_axes(axis, x.ndim)
        weights = ops.expand_dims(weights, [each for each in range(x.ndim) if each not in axes])
    return ops.reduce_sum(x * weights, axis) / ops.reduce_sum(weights, axis)


@operation("Moments", ignores=["synchronized"])
def moments(x: Value, axes: Axes, keepdims: bool = False) -> Any:
    return ops.moments(floating(x), axes, keepdims)


@operation("Diff")
def diff(a: Value, n: int = 1, axis: int = -1) -> Value:
    for _ in range(n):
        later, earlier = ops.slice_axis(a, axis, 1), ops.slice_axis(a, axis, 0, -1)
        a = ops.not_equal(later, earlier) if a.dtype == BOOL else later - earlier
    return a


@operation("Trapezoid")
def trapezoid(y: Value, x: Value | None = None, dx: float = 1.0, axis: int = -1) -> Value:
    y = ops.move_axis(floating(y), axis, -1)
    if x is not None:
        x = ops.cast(ops.move_axis(x, axis, -1) if x.ndim > 1 else x, y.dtype)
    return ops.reduce_sum((y[..., 1:] + y[..., :-1]) / 2 * (dx if x is None else diff(x)), -1)


def _ascending(x: Value, axis: int | None) -> Sequence[Value]:
    x, axis = along(counting(x), axis)
    return ops.top_k(x, ops.size_of(x, axis), axis, largest=False)


@operation("Sort")
def sort(x: Value, axis: int | None = -1) -> Value:
    return ops.cast(_ascending(x, axis)[0], x.dtype)


@operation("Argsort")
def argsort(x: Value, axis: int | None = -1) -> Value:
    return ops.cast(_ascending(x, axis)[1], INT32)


@operation("TopK", ignores=["sorted", "is_stable"])
def top_k(x: Value, k: int) -> tuple[Value, Value]:
    values, indices = ops.top_k(x, k)
    return values, ops.cast(indices, INT32)


@operation("InTopK")
def is_in_top_k(targets: Value, predictions: Value, k: int) -> Value:
    rows = ops.reshape(predictions, [-1, ops.size_of(predictions, -1)])
    return ops.reshape(in_top_k(rows, ops.flatten(targets), k=k), ops.shape_of(targets))


@operation("SearchSorted")
def search_sorted(sorted_sequence: Value, values: Value, side: str = "left") -> Value:
    row, flat = promoted(ops.ensure_rank(sorted_sequence, 1), ops.flatten(values))
    found = ops.searchsorted(row, flat, choice(side, {"left": False, "right": True}, "side"))
    dtype = INT64 if row.shape == (None,) else INT32
    return ops.reshape(ops.cast(found, dtype), ops.shape_of(values))


@operation("Digitize", limits="The bins must be constant.")
def digitize(x: Value, bins: Value) -> Value:
    x = x if x.dtype.itemsize >= 4 else ops.cast(x, FLOAT32)
    return bucketize(x, boundaries=tuple(map(float, bins.static("the bins"))))


@operation("IsIn", ignores=["assume_unique"])
def is_in(x1: Value, x2: Value, invert: bool = False) -> Value:
    x, members = promoted(x1, ops.flatten(x2))
    found = ops.reduce_any(ops.equal(x[..., None], members), -1)
    return ~found if invert else found


def bin_totals(x: Value, weights: Value, count: Any) -> Value:
    """For each row of `x`, the sum of the weights of each value from 0 to `count - 1`."""
    rows = ops.size_of(x, 0) if x.ndim > 1 else 1
    x = ops.cast(x, INT64)
    ids = x + ops.arange(0, rows, 1)[:, None] * count if x.ndim > 1 else x
    is_inside = (x >= 0) & (x < count)
    zeros = ops.broadcast_to(ops.zero(weights.dtype), [rows * count])
    places, added = (ops.flatten(ops.select(is_inside, each, 0)) for each in (ids, weights))
    totals = ops.scatter_nd(zeros, places[:, None], added, "add")
    return ops.reshape(totals, [rows, count] if x.ndim > 1 else [count])


@operation("Bincount")
def bincount(
    x: Value, weights: Value | None = None, minlength: int = 0, sparse: bool = False
) -> Value:
    choice(sparse, {False: None}, "sparse")
    ops.check(x >= 0, message="the values to count must not be negative")
    count = ops.maximum(ops.cast(ops.reduce_max(x), INT64) + 1, minlength)
    return bin_totals(x, tensor(1) if weights is None else promoted(x, weights)[1], count)


def _segments(reduction: str) -> Callable[..., Value]:
    def apply(
        data: Value, segment_ids: Value, num_segments: int | None = None, sorted: bool = False
    ) -> Value:
        count = ops.segment_count(segment_ids) if num_segments is None else num_segments
        if sorted:
            return apply_op(f"Segment{reduction}", [data, segment_ids], {})
        return apply_op(f"UnsortedSegment{reduction}", [data, segment_ids, count], {})

    return apply


operations({f"Segment{name}": name for name in ("Max", "Min", "Prod", "Sum")}, _segments)
