"""Arithmetic, comparisons and casts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    as_dtype,
    is_complex,
    is_float,
    is_integer,
)
from graphferry.mappings.keras.operations.operands import (
    binary,
    converted,
    counting,
    floating,
    operation,
    operations,
    promoted,
    tensor,
    unary,
)


def truth(x: Value) -> Value:
    return ops.cast(x, BOOL)


def _sign_bit(x: Value) -> Value:
    return (x < 0) | (ops.reciprocal(x) < 0) if is_float(x.dtype) else x < 0


def _truncated(x: Value) -> Value:
    return ops.select(x < 0, ops.ceil(x), ops.floor(x)) if is_float(x.dtype) else x


def _sinc(x: Value) -> Value:
    angle = ops.select(is_zero := ops.equal(x, 0), 1, x * math.pi)
    return ops.select(is_zero, 1, ops.sin(angle) / angle)


def _hypot(a: Value, b: Value) -> Value:
    scale = ops.maximum(abs(a), abs(b))
    length = scale * ops.sqrt(sum(ops.square(ops.divide_no_nan(x, scale)) for x in (a, b)))
    return ops.select(ops.is_inf(a) | ops.is_inf(b), math.inf, length)


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = ops.select(ops.equal(a, b), 0, abs(a - b))
    return ops.maximum(a, b) + ops.log1p(ops.exp(-gap))


def _floor_divide(a: Value, b: Value) -> Value:
    """As in NumPy, where `1 // 0.1` is 9."""
    if not is_float(a.dtype):
        return ops.floor_div(a, b)
    return ops.select(ops.equal(b, 0), a / b, ops.rint((a - ops.floor_mod(a, b)) / b))


def _gcd(a: Value, b: Value) -> Value:
    def step(a: Value, b: Value) -> list[Value]:
        is_done = ops.equal(b, 0)
        return [ops.select(is_done, a, b), ops.floor_mod(a, ops.select(is_done, 1, b))]

    zeros = ops.zeros_like(a + b)
    start = [abs(a) + zeros, abs(b) + zeros]
    return ops.while_loop(lambda a, b: ops.reduce_any(ops.not_equal(b, 0)), step, start)[0]


def _skipping_nan(pick: Any) -> Any:
    return lambda a, b: ops.select(is_nan(a), b, ops.select(is_nan(b), a, pick(a, b)))


def is_nan(x: Value) -> Value:
    return ops.is_nan(floating(x))


operations(
    {
        "Arccos": ops.acos,
        "Arccosh": ops.acosh,
        "Arcsin": ops.asin,
        "Arcsinh": ops.asinh,
        "Arctan": ops.atan,
        "Arctanh": ops.atanh,
        "Angle": lambda x: (
            ops.angle(x) if is_complex(x.dtype) else ops.cast(x < 0, x.dtype) * math.pi
        ),
        "Cbrt": lambda x: ops.sign(x) * abs(x) ** (1 / 3),
        "Ceil": ops.ceil,
        "Cos": ops.cos,
        "Cosh": ops.cosh,
        "Deg2rad": lambda x: x * (math.pi / 180),
        "Erf": ops.erf,
        "Erfc": ops.erfc,
        "Erfinv": ops.erfinv,
        "Exp": ops.exp,
        "Exp2": lambda x: 2**x,
        "Expm1": ops.expm1,
        "Fabs": ops.abs,
        "Floor": ops.floor,
        "I0": lambda x: ops.bessel_i0e(x) * ops.exp(abs(x)),
        "Isfinite": ops.is_finite,
        "Isinf": ops.is_inf,
        "Isnan": ops.is_nan,
        "Isneginf": lambda x: ops.equal(x, -math.inf),
        "Isposinf": lambda x: ops.equal(x, math.inf),
        "Lgamma": ops.lgamma,
        "Log": ops.log,
        "Log10": lambda x: ops.log(x) / math.log(10),
        "Log1p": ops.log1p,
        "Log2": lambda x: ops.log(x) / math.log(2),
        "Rad2deg": lambda x: x * (180 / math.pi),
        "Reciprocal": ops.reciprocal,
        "Rsqrt": ops.rsqrt,
        "Sin": ops.sin,
        "Sinc": _sinc,
        "Sinh": ops.sinh,
        "Sqrt": ops.sqrt,
        "Tan": ops.tan,
        "Tanh": ops.tanh,
    },
    unary(floating),
)
operations(
    {
        "Absolute Abs": lambda x: x if x.dtype == BOOL else abs(x),
        "BitwiseInvert BitwiseNot": lambda x: ~x if x.dtype == BOOL else ops.bitwise_not(x),
        "Conjugate Conj": lambda x: ops.conj(x) if is_complex(x.dtype) else x,
        "Copy": lambda x: x,
        "Imag": lambda x: ops.imag(x) if is_complex(x.dtype) else ops.zeros_like(x),
        "Isreal": lambda x: (
            ops.equal(ops.imag(x), 0) if is_complex(x.dtype) else ops.full_like(x, True, BOOL)
        ),
        "LogicalNot": lambda x: ~truth(x),
        "Negative": ops.neg,
        "Real": lambda x: ops.real(x) if is_complex(x.dtype) else x,
        "Sign": ops.sign,
        "Signbit": lambda x: _sign_bit(counting(x)),
        "Square": lambda x: ops.square(counting(x)),
        "StopGradient": ops.stop_gradient,
        "Trunc": _truncated,
        "ViewAsComplex": lambda x: ops.complex_from_parts(x[..., 0], x[..., 1]),
        "ViewAsReal": lambda x: ops.stack([ops.real(x), ops.imag(x)], -1),
    },
    unary(),
)
operations(
    {
        "Add": ops.add,
        "BitwiseAnd": lambda a, b: a & b if a.dtype == BOOL else ops.bitwise_and(a, b),
        "BitwiseLeftShift LeftShift": ops.left_shift,
        "BitwiseOr": lambda a, b: a | b if a.dtype == BOOL else ops.bitwise_or(a, b),
        "BitwiseRightShift RightShift": ops.right_shift,
        "BitwiseXor": lambda a, b: (
            ops.not_equal(a, b) if a.dtype == BOOL else ops.bitwise_xor(a, b)
        ),
        "Equal": ops.equal,
        "Fmax": _skipping_nan(ops.maximum),
        "Fmin": _skipping_nan(ops.minimum),
        "Maximum": lambda a, b: a | b if a.dtype == BOOL else ops.maximum(a, b),
        "Minimum": lambda a, b: a & b if a.dtype == BOOL else ops.minimum(a, b),
        "Multiply": lambda a, b: a & b if a.dtype == BOOL else a * b,
        "NotEqual": ops.not_equal,
        "Power": ops.pow,
        "Subtract": ops.subtract,
    },
    binary(),
)
operations(
    {
        "FloorDivide": _floor_divide,
        "Fmod": ops.truncate_mod,
        "Gcd": _gcd,
        "Greater": ops.greater,
        "GreaterEqual": ops.greater_equal,
        "Lcm": lambda a, b: abs(a) // ops.maximum(_gcd(a, b), 1) * abs(b),
        "Less": ops.less,
        "LessEqual": ops.less_equal,
        "Mod": ops.floor_mod,
    },
    binary(counting),
)
operations(
    {
        "Arctan2": ops.atan2,
        "Copysign": lambda a, b: ops.select(_sign_bit(b), -abs(a), abs(a)),
        "Divide TrueDivide": ops.divide,
        "DivideNoNan": ops.divide_no_nan,
        "FloatPower": ops.pow,
        "Gammainc": ops.igamma,
        "Heaviside": lambda x, half: ops.select(ops.equal(x, 0), half, ops.relu(ops.sign(x))),
        "Hypot": _hypot,
        "Ldexp": lambda x, n: ops.select(ops.equal(x, 0) | ops.is_inf(x), x, x * 2**n),
        "Logaddexp": _log_add_exp,
        "Logaddexp2": lambda a, b: _log_add_exp(a * math.log(2), b * math.log(2)) / math.log(2),
        "Polar": lambda size, angle: ops.complex_from_parts(
            size * ops.cos(angle), size * ops.sin(angle)
        ),
    },
    binary(floating),
)
operations(
    {"LogicalAnd": ops.boolean_and, "LogicalOr": ops.boolean_or, "LogicalXor": ops.boolean_xor},
    binary(truth),
)


@operation("Cast", "Array", "ConvertToTensor", ignores=["sparse", "ragged"])
def cast(x: Value, dtype: str | None = None) -> Value:
    return converted(x, dtype)


@operation("SaturateCast")
def saturate_cast(x: Value, dtype: str) -> Value:
    target = as_dtype(dtype)
    if is_integer(target) and is_integer(x.dtype):
        ours, theirs = np.iinfo(x.dtype), np.iinfo(target)
        return ops.cast(ops.clip(x, max(ours.min, theirs.min), min(ours.max, theirs.max)), target)
    if is_float(target) and target.itemsize < (x := floating(x)).dtype.itemsize:
        x = ops.clip(x, lowest := ops.lowest_finite(target), -lowest)
    return ops.saturating_cast(x, target) if is_integer(target) else ops.cast(x, target)


@operation("View")
def view(x: Value, dtype: str | None = None) -> Value:
    target = as_dtype(dtype or x.dtype)
    if target.itemsize == x.dtype.itemsize:
        return ops.bitcast(x, target)
    *outer, last = ops.shape_of(x)
    count = last * x.dtype.itemsize // target.itemsize
    if target.itemsize > x.dtype.itemsize:
        x = ops.reshape(x, [*outer, count, target.itemsize // x.dtype.itemsize])
    return ops.reshape(ops.bitcast(x, target), [*outer, count])


@operation("Clip")
def clip(x: Value, x_min: Any, x_max: Any) -> Value:
    x = counting(x)
    return ops.clip(x, tensor(x_min, x.dtype), tensor(x_max, x.dtype))


@operation("Round")
def round_to(x: Value, decimals: int = 0) -> Value:
    if not is_float(x.dtype):
        return x if decimals >= 0 else ops.cast(round_to(ops.cast(x, FLOAT32), decimals), x.dtype)
    return ops.rint(x * 10.0**decimals) / 10.0**decimals if decimals else ops.rint(x)


@operation("NanToNum")
def nan_to_num(
    x: Value, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not is_float(x.dtype):
        return x
    lowest = ops.lowest_finite(x.dtype)
    y = ops.select(ops.equal(x, math.inf), -lowest if posinf is None else posinf, x)
    y = ops.select(ops.equal(x, -math.inf), lowest if neginf is None else neginf, y)
    return ops.select(ops.is_nan(x), nan, y)


@operation("Isclose")
def is_close(
    x1: Value, x2: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    a, b = promoted(x1, x2)
    if not is_float(a.dtype):
        return ops.equal(a, b)
    is_near = (abs(a - b) <= atol + rtol * abs(b)) & ops.is_finite(a) & ops.is_finite(b)
    is_same = is_near | ops.equal(a, b)
    return is_same | (ops.is_nan(a) & ops.is_nan(b)) if equal_nan else is_same


@operation("AllClose")
def all_close(
    x1: Value, x2: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    return ops.reduce_all(is_close(x1, x2, rtol, atol, equal_nan))


@operation("Where", "Nonzero")
def where(condition: Value, x1: Any = None, x2: Any = None) -> Any:
    if x1 is None and x2 is None:
        places = ops.cast(ops.nonzero(truth(condition)), INT32)
        return [places[:, axis] for axis in range(condition.ndim)]
    return ops.select(truth(condition), *promoted(x1, x2))


@operation("Select")
def select(condlist: Sequence[Value], choicelist: Sequence[Any], default: Any = 0) -> Value:
    otherwise, *choices = promoted(default, *choicelist)
    pairs = reversed([*zip(condlist, choices, strict=True)])
    return reduce(lambda rest, pair: ops.select(truth(pair[0]), pair[1], rest), pairs, otherwise)
