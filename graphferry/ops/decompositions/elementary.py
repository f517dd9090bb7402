"""Arithmetic and elementary functions in terms of simpler ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import FLOAT32, DType, is_float
from graphferry.graph.op import F
from graphferry.ops.rules import require

_HUGE = 1e18
"""Beyond this, a float32 square may overflow, and adding one to it changes nothing."""


def for_reals(op: Op, least: DType = FLOAT32) -> Callable[[F], F]:
    """Make the decorated function `op`'s decomposition for floats, computed in `least` or wider.

    A back end that has no float64 passes the decomposition another `least`.
    """

    def define(function: F) -> F:
        @op.define_decomposition
        def decomposition(*inputs: Value, least: DType = least) -> Value:
            require(inputs[0], "f")
            own = inputs[0].dtype
            wide = least if own.itemsize < least.itemsize else own
            return ops.cast(function(*(ops.cast(x, wide) for x in inputs)), own)

        return function

    return define


@for_reals(ops.expm1)
def expm1(x: Value) -> Value:
    return ops.tanh(0.5 * x) * (ops.exp(x) + 1)


@for_reals(ops.log1p)
def log1p(x: Value) -> Value:
    # The quotient makes up for the rounding of the sum.
    total = 1 + x
    is_itself = ops.equal(total, 1) | ops.equal(x, math.inf)
    return ops.select(is_itself, x, ops.log(total) * (x / (total - 1)))


@for_reals(ops.softplus)
def softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))


def _polarity(x: Value) -> Value:
    """1 or -1, by the sign bit, which the reciprocal shows for a zero."""
    return ops.sign(x + 1 / x)


@for_reals(ops.atan2)
def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    # Two zeros, or two infinities, have no quotient.
    slope = ops.select(ops.equal(rise, run), ops.sign(rise), rise / run)
    angle = ops.atan(slope)
    return ops.select(_polarity(x) < 0, math.pi - angle, angle) * _polarity(y)


@for_reals(ops.tan)
def tan(x: Value) -> Value:
    return ops.sin(x) / ops.cos(x)


@for_reals(ops.asin)
def asin(x: Value) -> Value:
    return ops.atan(x / ops.sqrt((1 - x) * (1 + x)))


@for_reals(ops.acos)
def acos(x: Value) -> Value:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


@for_reals(ops.cosh)
def cosh(x: Value) -> Value:
    # In two halves, since exp overflows a little before cosh does.
    root = ops.exp(0.5 * abs(x))
    return 0.5 * root * root + 0.5 / root / root


@for_reals(ops.sinh)
def sinh(x: Value) -> Value:
    return ops.tanh(x) * ops.cosh(x)


@for_reals(ops.asinh)
def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = ops.log1p(size + x * x / (1 + ops.sqrt(1 + x * x)))
    return ops.sign(x) * ops.select(size > _HUGE, ops.log(size) + math.log(2), moderate)


@for_reals(ops.acosh)
def acosh(x: Value) -> Value:
    moderate = ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1))
    return ops.select(x > _HUGE, ops.log(x) + math.log(2), moderate)


@for_reals(ops.atanh)
def atanh(x: Value) -> Value:
    return 0.5 * (ops.log1p(x) - ops.log1p(-x))


@ops.not_equal.define_decomposition
def not_equal(a: Value, b: Value) -> Value:
    return ~ops.equal(a, b)


@ops.floor_div.define_decomposition
def floor_div(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return ops.floor(a / b)
    if a.dtype.kind == "u":
        return a / b
    return a / b - ops.cast(ops.not_equal(a % b, ops.truncate_mod(a, b)), a.dtype)


@ops.floor_mod.define_decomposition
def floor_mod(a: Value, b: Value) -> Value:
    rest = ops.truncate_mod(a, b)
    return (
        rest
        if a.dtype.kind == "u"
        else ops.select(ops.sign(rest) * ops.sign(b) < 0, rest + b, rest)
    )


@for_reals(ops.sigmoid)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + ops.exp(-x))
