"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import (
    OPS,
    Kind,
    NoGradient,
    Op,
    TensorType,
    Value,
    composite,
    primitive,
)
from graphferry.graph.calls import declares
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    Array,
    DType,
    Integers,
    highest,
    is_integer,
    lowest,
)
from graphferry.graph.traits import ABSOLUTE, EXACT, SUMMED
from graphferry.ops.rules import (
    DISCRETE,
    Axes,
    bools,
    floats,
    ints,
    listed,
    normalize_axes,
    normalize_axis,
    require,
    sample,
)
from graphferry.ops.slices import slice_axes


def reduced_type(x: Value, axes: Axes, keepdims: bool, dtype: DType) -> TensorType:
    if x.shape is None:
        return TensorType(dtype, () if axes is None and not keepdims else None)
    gone = normalize_axes(axes, len(x.shape))
    sizes = [1 if axis in gone else size for axis, size in enumerate(x.shape)]
    return TensorType(dtype, [n for axis, n in enumerate(sizes) if keepdims or axis not in gone])


def unreduce(y: Value, axes: Axes, keepdims: bool) -> Value:
    """A reduction's result, shaped so that it broadcasts against the input."""
    return y if keepdims or axes is None else ops.expand_dims(y, axes)


@declares(lambda x, /, axes=None, keepdims=False: x)
def _reduction(
    name: str,
    reduce: Callable[[Array, tuple[int, ...]], Array],
    grad: Callable[..., Value] | NoGradient,
    kinds: str,
    **declaration: Any,
) -> Op:
    """`reduce` keeps dimensions, and `grad(g, y, x, axes)` sees them kept."""

    def kernel(x: Array, /, axes: Axes = None, keepdims: bool = False) -> Array:
        gone = normalize_axes(axes, x.ndim)
        result = np.asarray(reduce(x, gone))
        return result if keepdims else result.squeeze(gone)

    def types(x: Value, axes: Axes, keepdims: bool) -> TensorType:
        require(x, kinds)
        return reduced_type(x, axes, keepdims, x.dtype)

    def kept_grad(g: Value, y: Value, x: Value, axes: Axes, keepdims: bool) -> Value:
        assert callable(grad)
        if x.rank is not None:
            axes = normalize_axes(axes, x.rank)
        return grad(unreduce(g, axes, keepdims), unreduce(y, axes, keepdims), x, axes)

    def simplify(x: Value, axes: Axes, keepdims: bool) -> Value | None:
        # As ND4J's ops, `any` and `all` also take numbers and its spellings of the axes.
        if kinds == "b" and (x.dtype != BOOL or slice_axes(x, axes) != axes):
            return OPS[name](ops.is_nonzero(x), slice_axes(x, axes), keepdims)
        return x if axes == () else None

    def samples() -> list[Any]:
        draw = bools if kinds == "b" else floats
        return [
            sample(draw(2, 3, 4), axes=(0, -1)),
            sample(draw(2, 3), axes=1, keepdims=True),
            sample(draw(2, 3)),
            sample(draw(2, 0), axes=0),
            *([sample(ints(2, 3), axes=0)] if "i" in kinds else []),
        ]

    return Op(
        name=name,
        kernel=kernel,
        types=types,
        grad=kept_grad if callable(grad) else grad,
        simplify=simplify,
        samples=samples,
        along="axes",
        reduces=True,
        widens=True,
        **declaration,
    )


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    # NumPy sums pairwise only along the fastest axis: elsewhere, a long float32 sum drifts.
    long = x.dtype == FLOAT32 and axes != (x.ndim - 1,) and x.size > 4096
    total = np.add.reduce(x, axes, np.float64 if long else x.dtype, keepdims=True)
    return total.astype(x.dtype, copy=False)


def _sum_grad(g: Value, y: Value, x: Value, axes: Axes = None) -> Value:
    return ops.broadcast_to(g, ops.shape_of(x))


def _extreme_grad(g: Value, y: Value, x: Value, axes: Axes) -> Value:
    ties = ops.cast(ops.equal(x, y), x.dtype)
    return g * ties / reduce_sum(ties, axes, keepdims=True)


def _prod_grad(g: Value, y: Value, x: Value, axes: Axes) -> Value:
    is_zero = ops.equal(x, 0)
    zeros, safe = ops.cast(is_zero, x.dtype), ops.select(is_zero, 1, x)
    other_zeros = reduce_sum(zeros, axes, keepdims=True) - zeros
    return ops.select(other_zeros > 0, 0, g * reduce_prod(safe, axes, keepdims=True) / safe)


def _logsumexp(x: Array, axes: tuple[int, ...]) -> Array:
    peak = np.max(x, axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.asarray(np.exp(x - peak)), axes)) + peak


reduce_sum = _reduction("reduce_sum", _sum, _sum_grad, "ifc", accuracy=SUMMED, modular=True)
reduce_prod = _reduction(
    "reduce_prod",
    lambda x, axes: np.prod(x, axes, x.dtype, keepdims=True),
    _prod_grad,
    "ifc",
    modular=True,
)
reduce_max = _reduction(
    "reduce_max",
    lambda x, axes: np.maximum.reduce(x, axes, keepdims=True, initial=lowest(x.dtype)),
    _extreme_grad,
    "if",
    accuracy=EXACT,
)
reduce_min = _reduction(
    "reduce_min",
    lambda x, axes: np.minimum.reduce(x, axes, keepdims=True, initial=highest(x.dtype)),
    _extreme_grad,
    "if",
    accuracy=EXACT,
)
reduce_logsumexp = _reduction(
    "reduce_logsumexp", _logsumexp, lambda g, y, x, axes: g * ops.exp(x - y), "f", accuracy=ABSOLUTE
)
reduce_any = _reduction(
    "any",
    lambda x, axes: np.logical_or.reduce(x, axes, keepdims=True),
    DISCRETE,
    "b",
    kind=Kind.REDUCE_BOOL,
    number=0,
)
reduce_all = _reduction(
    "all",
    lambda x, axes: np.logical_and.reduce(x, axes, keepdims=True),
    DISCRETE,
    "b",
    kind=Kind.REDUCE_BOOL,
    number=1,
)


def reduced_count(x: Value, axes: Axes) -> Value:
    """How many elements a reduction over `axes` combines into each result."""
    if axes is None:
        return ops.size_of(x)
    axes = listed(axes) if x.rank is None else normalize_axes(axes, x.rank)
    return reduce_prod(ops.gather(ops.shape_of(x), axes))


@composite(
    "reduce_mean",
    samples=lambda: [
        sample(floats(2, 3, 4), axes=(0, -1)),
        sample(floats(2, 3), axes=1, keepdims=True),
        sample(floats(2, 3)),
        sample(floats(2, 0), axes=1),
        sample(ints(3, 4), axes=0),
    ],
    along="axes",
    reduces=True,
)
def reduce_mean(x: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
    """An integer mean rounds toward zero. The mean of nothing is NaN, or 0 for integers."""
    is_narrow_integer = is_integer(x.dtype) and x.dtype.itemsize < 8
    total = reduce_sum(ops.cast(x, INT64) if is_narrow_integer else ops.widened(x), axes, keepdims)
    if isinstance(axes, Value):  # An exporter passes axes that are only known at run time.
        count = ops.size_of(x) / ops.maximum(ops.size_of(total), 1)
    else:
        count = reduced_count(x, axes)
    count = ops.maximum(count, 1) if is_integer(x.dtype) else count
    return ops.cast(total / ops.cast(count, total.dtype), x.dtype)


@declares(lambda x, /, axis=0, keepdims=False: x)
def _arg_reduction(name: str, find: Callable[..., Array]) -> Op:
    def kernel(x: Array, /, axis: int | None = 0, keepdims: bool = False) -> Array:
        """The index of the first extreme along `axis`; a NaN counts as the extreme."""
        return np.asarray(find(x, axis, keepdims=keepdims), INT64)

    return Op(
        name=name,
        kernel=kernel,
        types=lambda x, axis, keepdims: reduced_type(x, axis, keepdims, INT64),
        grad=DISCRETE,
        samples=lambda: [sample(floats(2, 3), axis=-1), sample(ints(4), keepdims=True)],
        along="axis",
        widens=True,
    )


argmax = _arg_reduction("argmax", np.argmax)
argmin = _arg_reduction("argmin", np.argmin)


def _accumulate(
    combine: np.ufunc, identity: float, x: Array, axis: int, exclusive: bool, reverse: bool
) -> Array:
    x = np.moveaxis(x, normalize_axis(axis, x.ndim), 0)[:: -1 if reverse else 1]
    if exclusive:
        x = np.concatenate([np.full_like(x[:1], identity), x[:-1]])
    return np.moveaxis(combine.accumulate(x, 0, x.dtype)[:: -1 if reverse else 1], 0, axis)


@declares(lambda x, /, axis=0, exclusive=False, reverse=False: x)
def _running(
    name: str, combine: np.ufunc, identity: float, grad: Callable[..., Value], **traits: Any
) -> Op:
    def kernel(x: Array, /, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Array:
        """The running total along `axis`. With `exclusive`, an element is left out of its own."""
        return _accumulate(combine, identity, x, axis, exclusive, reverse)

    def types(x: Value, **attrs: Any) -> TensorType:
        require(x, "f" if combine is np.logaddexp else "bifc")
        return x.tensor

    return Op(
        name=name,
        kernel=kernel,
        types=types,
        grad=grad,
        samples=lambda: [
            sample(floats(2, 3), axis=-1),
            sample(floats(3, 2), exclusive=True, reverse=True),
        ],
        along="axis",
        widens=True,
        **traits,
    )


def _cumsum_grad(g: Value, y: Value, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    return cumsum(g, axis, exclusive, not reverse)


def _cumprod_grad(g: Value, y: Value, x: Value, **attrs: Any) -> Value:
    # Only the first zero along the axis has a gradient, found with that zero replaced by one.
    is_zero = ops.equal(x, 0)
    zeros_so_far = cumsum(ops.cast(is_zero, INT64), attrs["axis"], False, attrs["reverse"])
    is_first_zero = is_zero & ops.equal(zeros_so_far, 1)
    at_zero = _cumsum_grad(g * cumprod(ops.select(is_first_zero, 1, x), **attrs), y, x, **attrs)
    elsewhere = _cumsum_grad(g * y, y, x, **attrs) / ops.select(is_zero, 1, x)
    return ops.select(is_first_zero, at_zero, elsewhere)


def _cumlogsumexp_grad(
    g: Value, y: Value, x: Value, axis: int, exclusive: bool, reverse: bool
) -> Value:
    def one_sign(part: Value) -> Value:
        terms = ops.select((part > 0) & (y > -np.inf), ops.log(part) - y, -np.inf)
        return ops.exp(cumlogsumexp(terms, axis, exclusive, not reverse) + x)

    return one_sign(g) - one_sign(-g)


cumsum = _running("cumsum", np.add, 0, _cumsum_grad, accuracy=SUMMED, modular=True)
cumprod = _running("cumprod", np.multiply, 1, _cumprod_grad, modular=True)
cumlogsumexp = _running(
    "cumlogsumexp", np.logaddexp, -np.inf, _cumlogsumexp_grad, accuracy=ABSOLUTE
)


def unbroadcast(g: Value, x: Value) -> Value:
    """Sum `g` over the axes along which `x` was broadcast to it."""
    if g.shape is None or x.shape is None:
        return sum_to_shape(g, ops.shape_of(x))
    extra = len(g.shape) - len(x.shape)
    pairs = list(zip(x.shape, g.shape[extra:], strict=True))
    # An unknown size may turn out to be 1, and so to have been broadcast.
    if any(size is None and target != 1 for size, target in pairs):
        return ops.ensure_shape(sum_to_shape(g, ops.shape_of(x)), x.shape)
    stretched = [axis for axis, (size, target) in enumerate(pairs) if size == 1 and target != 1]
    return reduce_sum(reduce_sum(g, range(extra)), stretched, keepdims=True)


@primitive(
    "sum_to_shape",
    types=lambda x, shape: TensorType(x.dtype, shape.entries()),
    grad=lambda g, y, x, shape: (_sum_grad(g, y, x), None),
    samples=lambda: [sample(floats(2, 3, 4), [3, 1])],
    widens=True,
    accuracy=SUMMED,
)
def sum_to_shape(x: Array, shape: Integers, /) -> Array:
    """The sum that undoes broadcasting from `shape` to the shape of `x`."""
    shape = shape.ravel()
    sizes = [1] * (x.ndim - shape.size) + shape.tolist()
    if np.broadcast_shapes(sizes, x.shape) != x.shape:
        raise GraphFerryError(f"{shape.tolist()} does not broadcast to {list(x.shape)}")
    stretched = tuple(axis for axis, size in enumerate(sizes) if size != x.shape[axis])
    return (_sum(x, stretched) if stretched else x).reshape(shape.tolist())
