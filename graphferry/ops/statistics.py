"""ND4J's reductions by magnitude: absolute extremes and where they lie, norms and entropies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.graph import Kind, Op, Value, composite
from graphferry.graph.dtypes import BOOL, INT64
from graphferry.ops.rules import Axes, bools, floats, ints, require, sample
from graphferry.ops.slices import as_real, first_place, float_result, places, slice_axes

Reduce = Callable[[Value, Axes, bool], Value]


def _reduction(
    name: str, kind: Kind, number: int, *, low: float = -2.0, **declaration: Any
) -> Callable[[Reduce], Op[..., Value]]:
    """Declare `reduce(x, axes, keepdims)`, which sees floats if `kind` is REDUCE_FLOAT."""

    def samples() -> list[Any]:
        return [
            sample(floats(2, 3, low=low, high=0.9), axes=1, keepdims=True),
            sample(floats(2, 3, 2, low=low, high=0.9), axes=(0, -1)),
            sample(ints(2, 3, low=0, high=2) if low > 0 else ints(2, 3)),
        ]

    def declare(reduce: Reduce) -> Op[..., Value]:
        def function(x: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
            require(x, "if")
            if kind is not Kind.REDUCE_FLOAT:
                return reduce(x, slice_axes(x, axes), keepdims)
            return float_result(reduce(as_real(x), slice_axes(x, axes), keepdims), x)

        function.__doc__ = reduce.__doc__
        return composite(name, kind=kind, number=number, samples=samples, **declaration)(function)

    return declare


@_reduction("asum", Kind.REDUCE_SAME, 4)
def asum(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of the absolute values, in the dtype of `x`."""
    return ops.reduce_sum(abs(x), axes, keepdims)


@_reduction("amax", Kind.REDUCE_SAME, 5)
def amax(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The largest absolute value (unlike `numpy.amax`), or 0 of nothing. Ties share its gradient."""
    return ops.maximum(ops.reduce_max(abs(x), axes, keepdims), 0)


@_reduction("amin", Kind.REDUCE_SAME, 6)
def amin(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The smallest absolute value (unlike `numpy.amin`). Ties share its gradient equally."""
    return ops.reduce_min(abs(x), axes, keepdims)


@_reduction("amean", Kind.REDUCE_FLOAT, 1)
def amean(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The mean of the absolute values."""
    return ops.reduce_mean(abs(x), axes, keepdims)


@_reduction("reduce_norm1", Kind.REDUCE_FLOAT, 2)
def norm1(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of the absolute values, as a float."""
    return asum(x, axes, keepdims)


def _norm2_grad(g: Value, y: Value, x: Value, axes: Axes, keepdims: bool) -> Value:
    axes = slice_axes(x, axes)
    if axes is not None and not keepdims:
        # Unlike expand_dims, a reduction takes an axis that is named twice.
        kept = ops.shape_of(ops.reduce_sum(x, axes, keepdims=True))
        g, y = ops.reshape(g, kept), ops.reshape(y, kept)
    return g * (x / ops.select(ops.equal(y, 0), 1, y))


@_reduction("reduce_norm2", Kind.REDUCE_FLOAT, 3, grad=_norm2_grad)
def norm2(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The square root of the sum of squares. Its gradient at a zero vector is zero."""
    return ops.sqrt(squared_norm(x, axes, keepdims))


@_reduction("reduce_normmax", Kind.REDUCE_FLOAT, 4)
def norm_max(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The largest absolute value, as a float."""
    return amax(x, axes, keepdims)


@_reduction("reduce_sqnorm", Kind.REDUCE_FLOAT, 7)
def squared_norm(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of squares."""
    return ops.reduce_sum(x * x, axes, keepdims)


@_reduction("entropy", Kind.REDUCE_FLOAT, 8, low=0.1)
def entropy(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of -x ln x. A zero adds nothing, and has a gradient of zero."""
    return 0 - ops.reduce_sum(x * ops.log(ops.select(ops.equal(x, 0), 1, x)), axes, keepdims)


@_reduction("logentropy", Kind.REDUCE_FLOAT, 9, low=0.1)
def log_entropy(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The natural logarithm of `entropy`."""
    return ops.log(entropy(x, axes, keepdims))


@_reduction("shannonentropy", Kind.REDUCE_FLOAT, 10)
def shannon_entropy(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of -x² ln x². The name is ND4J's: Shannon's entropy, in nats, is `entropy`."""
    return entropy(x * x, axes, keepdims)


def _is_extreme(x: Value, extreme: Op, axes: Axes) -> Value:
    # The extreme of a slice that has a NaN is NaN, which equals nothing.
    return ops.equal(x, extreme(x, axes, keepdims=True)) | ops.not_equal(x, x)


def _first_extreme(x: Value, largest: bool, axes: Axes, keepdims: bool) -> Value:
    if x.dtype.kind == "i":
        # -|x| always fits, where |x| wraps for the most negative integer.
        x, largest = ops.select(x > 0, -x, x), not largest
    else:
        x = abs(x)
    extreme = ops.reduce_max if largest else ops.reduce_min
    return first_place(_is_extreme(x, extreme, axes), axes, keepdims)


@_reduction("argamax", Kind.CUSTOM, 2)
def argamax(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The index in each slice of its first largest absolute value, or of its first NaN."""
    return _first_extreme(x, True, axes, keepdims)


@_reduction("argamin", Kind.CUSTOM, 3)
def argamin(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The index in each slice of its first smallest absolute value, or of its first NaN."""
    return _first_extreme(x, False, axes, keepdims)


@composite(
    "ismax",
    converts_out=True,
    samples=lambda: [
        sample(floats(2, 3, 2), axes=(0, -1)),
        sample(ints(2, 3)),
        sample(bools(2, 0)),
    ],
)
def ismax(x: Value, /, axes: Axes = None) -> Value:
    """A mask of the first maximum, or the first NaN, of each slice that `axes` jointly span."""
    require(x, "bif")
    axes = slice_axes(x, axes)
    is_peak = _is_extreme(ops.cast(x, INT64) if x.dtype == BOOL else x, ops.reduce_max, axes)
    return is_peak & ops.equal(places(x, axes), first_place(is_peak, axes, keepdims=True))
