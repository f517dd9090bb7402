"""ND4J's ops that test elements, and then mark, count or find those that pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Kind, Op, Value, composite
from graphferry.graph.dtypes import BOOL, INT64, dtype_name, finite_range, is_float
from graphferry.ops.rules import Axes, bools, floats, ints, require, sample
from graphferry.ops.slices import first_place, places, slice_axes


def is_nonzero(x: Value) -> Value:
    """A mask of the elements that are not zero, false or the empty string."""
    return x if x.dtype == BOOL else ops.not_equal(x, ops.zero(x.dtype))


def _count(mask: Value, axes: Axes, keepdims: bool) -> Value:
    return ops.reduce_sum(ops.cast(mask, INT64), slice_axes(mask, axes), keepdims)


def _reduction_samples() -> list[Any]:
    return [sample(ints(2, 3, low=0, high=2), axes=1), sample(floats(2, 0)), sample(floats(2, 3))]


@composite(
    "countNonZero",
    kind=Kind.REDUCE_LONG,
    number=0,
    samples=_reduction_samples,
    along="axes",
    reduces=True,
)
def count_nonzero(x: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
    """How many elements are not zero, or not empty strings. NaN counts, and -0.0 does not."""
    return _count(is_nonzero(x), axes, keepdims)


@composite("countZero", kind=Kind.REDUCE_LONG, number=1, samples=_reduction_samples)
def count_zero(x: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
    """How many elements are zero, or empty strings."""
    return _count(~is_nonzero(x), axes, keepdims)


def _float_test(test: Op, x: Value) -> Value:
    """`test` of floats; no integer is NaN or infinite."""
    require(x, "if")
    return test(x) if is_float(x.dtype) else ops.full_like(x, False, BOOL)


@composite("hasnan", kind=Kind.REDUCE_BOOL, number=4, samples=_reduction_samples)
def has_nan(x: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
    """Whether any element is NaN."""
    return ops.reduce_any(_float_test(ops.is_nan, x), slice_axes(x, axes), keepdims)


@composite("hasinf", kind=Kind.REDUCE_BOOL, number=5, samples=_reduction_samples)
def has_inf(x: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
    """Whether any element is infinite."""
    return ops.reduce_any(_float_test(ops.is_inf, x), slice_axes(x, axes), keepdims)


def _compared(compare: Callable[[Any, Any], Any], x: Value, bound: Any) -> Value:
    """For integers it is exact, even if their dtype cannot hold `bound`."""
    if is_float(x.dtype):
        return compare(x, bound)
    low, high = finite_range(x.dtype)
    if not low <= bound <= high:
        return ops.full_like(x, compare(low, bound), BOOL)
    rounded = math.ceil if compare in (operator.lt, operator.ge) else math.floor
    return compare(x, rounded(bound))


def _within(x: Value, low: Any, high: Any) -> Value:
    return _compared(operator.ge, x, low) & _compared(operator.le, x, high)


def _near(x: Value, value: float, eps: float, wanted: bool) -> Value:
    if is_float(x.dtype):
        gap = abs(ops.widened(x) - ops.widened(ops.constant(value, x.dtype)))
        return gap <= eps if wanted else gap > eps
    if math.isnan(value):
        return ops.full_like(x, False, BOOL)
    number: Any = Fraction if math.isfinite(value) else float
    near = _within(x, number(value) - number(eps), number(value) + number(eps))
    return near if wanted else ~near


def _is_finite(x: Value) -> Value:
    return ~(_float_test(ops.is_inf, x) | _float_test(ops.is_nan, x))


_lt, _gt, _le, _ge = operator.lt, operator.gt, operator.le, operator.ge
_CONDITIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "near": lambda x, c, eps: _near(x, c, eps, True),
    "not_near": lambda x, c, eps: _near(x, c, eps, False),
    "less": lambda x, c, eps: _compared(_lt, x, c),
    "greater": lambda x, c, eps: _compared(_gt, x, c),
    "less_equal": lambda x, c, eps: _compared(_le, x, c),
    "greater_equal": lambda x, c, eps: _compared(_ge, x, c),
    "abs_less": lambda x, c, eps: _compared(_lt, x, c) & _compared(_gt, x, -c),
    "abs_greater": lambda x, c, eps: _compared(_gt, x, c) | _compared(_lt, x, -c),
    "infinite": lambda x, c, eps: _float_test(ops.is_inf, x),
    "nan": lambda x, c, eps: _float_test(ops.is_nan, x),
    "equal": lambda x, c, eps: _within(x, c, c),
    "not_equal": lambda x, c, eps: ~_within(x, c, c),
    "abs_greater_equal": lambda x, c, eps: _compared(_ge, x, c) | _compared(_le, x, -c),
    "abs_less_equal": lambda x, c, eps: _within(x, -c, c),
    "finite": lambda x, c, eps: _is_finite(x),
    "not_finite": lambda x, c, eps: ~_is_finite(x),
}
"""In the order of ND4J's mode numbers."""


@composite(
    "match_condition_transform",
    kind=Kind.TRANSFORM_BOOL,
    number=5,
    samples=lambda: [
        sample(x, condition=condition, value=1, eps=0.5)
        for x in (floats(2, 3), ints(2, 3))
        for condition in ("near", "abs_less", "not_finite")
    ],
)
def match_condition_transform(
    x: Value, /, condition: str | int, value: float = 0, eps: float = 1e-5
) -> Value:
    """A mask of the elements that meet `condition`: a name such as "less", or ND4J's mode number."""
    require(x, "if")
    names = list(_CONDITIONS)
    if type(condition) is int and 0 <= condition < len(names):
        condition = names[condition]
    if not isinstance(condition, str) or condition not in names:
        raise GraphFerryError(
            f"unknown condition {condition!r}; give a mode from 0 to {len(names) - 1}, "
            f"or one of {', '.join(names)}"
        )
    if not isinstance(value, int | float):
        raise GraphFerryError(f"the value must be a number, got {value!r}")
    if not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        raise GraphFerryError(f"eps must be a finite number of 0 or more, got {eps!r}")
    return _CONDITIONS[condition](x, value, eps)


Summary = Callable[[Value, Axes, bool], Value]


def _of_matches(name: str, kind: Kind, number: int) -> Callable[[Summary], Op[..., Value]]:
    """Declare `summary(mask, axes, keepdims)` of the elements that meet a condition."""

    def samples() -> list[Any]:
        return [
            sample(floats(2, 3, 2), condition="greater", axes=(0, -1)),
            sample(ints(2, 3), condition=7, value=1.5, axes=1, keepdims=True),
            sample(floats(2, 0), condition="nan"),
        ]

    def declare(summary: Summary) -> Op[..., Value]:
        def function(
            x: Value,
            /,
            condition: str | int,
            value: float = 0,
            axes: Axes = None,
            keepdims: bool = False,
            eps: float = 1e-5,
        ) -> Value:
            mask = match_condition_transform(x, condition, value, eps)
            return summary(mask, slice_axes(x, axes), keepdims)

        function.__doc__ = summary.__doc__
        return composite(name, kind=kind, number=number, samples=samples)(function)

    return declare


@_of_matches("match_condition", Kind.REDUCE_LONG, 2)
def match_condition(mask: Value, axes: Axes, keepdims: bool) -> Value:
    """How many elements meet `condition`, as for `match_condition_transform`."""
    return _count(mask, axes, keepdims)


@_of_matches("first_index", Kind.INDEXREDUCE, 4)
def first_index(mask: Value, axes: Axes, keepdims: bool) -> Value:
    """The index in each slice of the first element that meets `condition`, or -1."""
    return first_place(mask, axes, keepdims)


@_of_matches("last_index", Kind.INDEXREDUCE, 5)
def last_index(mask: Value, axes: Axes, keepdims: bool) -> Value:
    """The index in each slice of the last element that meets `condition`, or -1."""
    return ops.maximum(ops.reduce_max(ops.select(mask, places(mask, axes), -1), axes, keepdims), -1)


@composite("bool_not", kind=Kind.TRANSFORM_BOOL, number=7, samples=lambda: [sample(bools(2, 3))])
def bool_not(x: Value, /) -> Value:
    """The negation of a bool tensor. Pass `out=x` to negate in place."""
    if x.dtype != BOOL:
        raise GraphFerryError(f"bool_not: x must be bool, got {dtype_name(x.dtype)}")
    return ~x


def _pairwise(name: str, number: int) -> Callable[[Callable[..., Value]], Op[..., Value]]:
    def samples() -> list[Any]:
        return [sample(ints(2, 3, low=0, high=2), ints(3, low=0)), sample(bools(2, 1), bools(3))]

    return composite(name, kind=Kind.PAIRWISE_BOOL, number=number, same="all", samples=samples)


def _truth(x: Value, comparable: float) -> Value:
    return match_condition_transform(
        ops.cast(x, INT64) if x.dtype == BOOL else x, "not_equal", comparable
    )


@_pairwise("and", 7)
def pairwise_and(x: Value, y: Value, /, comparable: float = 0) -> Value:
    """Where both `x` and `y` differ from `comparable`."""
    return _truth(x, comparable) & _truth(y, comparable)


@_pairwise("or", 8)
def pairwise_or(x: Value, y: Value, /, comparable: float = 0) -> Value:
    """Where `x` or `y` differs from `comparable`."""
    return _truth(x, comparable) | _truth(y, comparable)


@_pairwise("xor", 9)
def pairwise_xor(x: Value, y: Value, /, comparable: float = 0) -> Value:
    """Where just one of `x` and `y` differs from `comparable`."""
    return ops.boolean_xor(_truth(x, comparable), _truth(y, comparable))


@_pairwise("not", 10)
def pairwise_not(x: Value, y: Value, /) -> Value:
    """Where `x` differs from `y`. To negate one tensor, use `bool_not`."""
    return ops.not_equal(x, y)
