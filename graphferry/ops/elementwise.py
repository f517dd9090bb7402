"""Arithmetic, comparison and logic, element by element, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Kind, NoGradient, Op, TensorType, Value, composite, primitive
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    STRING,
    Array,
    DType,
    is_complex,
    is_float,
    is_integer,
    is_narrow_float,
    real_dtype,
    zeros,
)
from graphferry.graph.traits import ABSOLUTE, EXACT, NONZERO, POSITIVE, UNIT, Within
from graphferry.graph.types import broadcast_shapes
from graphferry.ops.rules import DISCRETE, bools, complexes, floats, ints, require, sample


def _elementwise(
    arity: int,
    name: str,
    compute: Callable[..., Any],
    grad: Callable[..., Any] | NoGradient,
    kinds: str | None = None,
    *,
    within: tuple[float, float] = (-2.0, 2.0),
    result: Callable[[DType], DType] = lambda dtype: dtype,
    **declaration: Any,
) -> Op[..., Value]:
    """Declare an op whose inputs share a dtype of `kinds`. Samples lie in its domain, or `within`."""
    kinds = kinds or ("fc" if arity == 1 else "ifc")

    def types(x: Value, other: Value | None = None) -> TensorType:
        require(x, kinds)
        shape = x.shape if other is None else broadcast_shapes(x.shape, other.shape)
        return TensorType(result(x.dtype), shape)

    def of_one(x: Array, /) -> Any:
        return _narrowed(compute(x), result(x.dtype))

    def of_two(a: Array, b: Array, /) -> Any:
        return _narrowed(compute(a, b), result(a.dtype))

    def samples() -> list[Any]:
        shapes = [(2, 3)] if arity == 1 else [(2, 1, 3), (4, 1)]
        domain = declaration.get("domain", {})
        by_input = [_operands(shape, i, domain.get(i), within) for i, shape in enumerate(shapes)]
        return [sample(*(operands[kind] for operands in by_input)) for kind in kinds]

    return Op(
        name=name,
        kernel=of_one if arity == 1 else of_two,
        types=types,
        grad=grad,
        samples=samples,
        same=() if arity == 1 else "all",
        elementwise=True,
        never_fails=True,
        widens=True,
        ufunc=compute if isinstance(compute, np.ufunc) else None,
        **declaration,
    )


unary, binary = partial(_elementwise, 1), partial(_elementwise, 2)


def _narrowed(y: Any, dtype: DType) -> Any:
    """NumPy computes most functions of 2-bit and 4-bit integers in a wider type."""
    return y.astype(dtype) if dtype.isbuiltin == 2 and is_integer(dtype) else y


def _operands(
    shape: tuple[int, ...], seed: int, domain: Within | None, within: tuple[float, float]
) -> dict[str, Array]:
    """A sample input of each kind."""
    if domain:
        # An open end is cut off, and the other is kept from the pole that lies beyond it.
        low = max(domain.low, 0) + 0.5
        within = (domain.low, domain.high) if domain.high < np.inf else (low, low + 1.5)
    real = floats(*shape, low=within[0], high=within[1], seed=seed)
    return {
        "f": real,
        "c": real + 1j * floats(*shape, seed=2),
        "i": ints(*shape, low=1, high=5, seed=seed),
        "b": bools(*shape, seed=seed),
        "s": np.full(shape, b"ab", STRING),
    }


def _to_bool(dtype: DType) -> DType:
    return BOOL


def _flat(g: Value, y: Value, *inputs: Value) -> tuple[None, ...]:
    """The gradient of a step function."""
    return (None,) * len(inputs)


def _division(
    name: str, divide: Callable[..., Any], grad: Callable[..., Any], **declaration: Any
) -> Op[..., Value]:
    """Declare a quotient or a remainder, which refuses to divide integers by zero."""

    def checked(a: Array, b: Array) -> Any:
        if is_integer(b.dtype) and a.size and not b.all():
            raise GraphFerryError("integer division by zero")
        return divide(a, b)

    return binary(name, checked, grad, domain={1: NONZERO}, **declaration)


_whole_division = partial(_division, kinds="if", discontinuous=True)
_extreme = partial(binary, kinds="if", commutative=True, accuracy=EXACT)


def _divide(a: Array, b: Array) -> Any:
    """Integers round toward zero, as in C."""
    return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


def _floor_divide(a: Array, b: Array) -> Any:
    # Not NumPy's float rule, by which 1 // 0.1 is 9: both frameworks round the quotient.
    return a // b if is_integer(a.dtype) else np.floor(a / b)


def _pow_grad(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    power = a ** select(equal(b, 0), 1, b - 1)
    return g * b * power, g * y * log(select(a > 0, a, 1))


def _chosen_grad(first_wins: Value, g: Value) -> tuple[Value, Value]:
    return select(first_wins, g, 0), select(first_wins, 0, g)


add = binary("add", np.add, lambda g, y, a, b: (g, g), "ifcs", commutative=True, modular=True)
subtract = binary("subtract", np.subtract, lambda g, y, a, b: (g, -g), modular=True)
multiply = binary(
    "multiply", np.multiply, lambda g, y, a, b: (g * b, g * a), commutative=True, modular=True
)
divide = _division("divide", _divide, lambda g, y, a, b: (g / b, -g * y / b))
floor_div = _whole_division("floordiv", _floor_divide, _flat)
floor_mod = _whole_division("floormod", np.mod, lambda g, y, a, b: (g, -g * (a // b)))
truncate_mod = _whole_division("fmod", np.fmod, lambda g, y, a, b: (g, g * rint((y - a) / b)))
pow = binary("pow", np.power, _pow_grad, within=(0.5, 2.0))
maximum = _extreme("maximum", np.maximum, lambda g, y, a, b: _chosen_grad(a >= b, g))
minimum = _extreme("minimum", np.minimum, lambda g, y, a, b: _chosen_grad(a <= b, g))
atan2 = binary(
    "atan2",
    np.arctan2,
    lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "f",
    discontinuous=True,
)

equal = binary(
    "equals", np.equal, DISCRETE, "bifcs", result=_to_bool, commutative=True, modular=True
)
not_equal = binary(
    "not_equals", np.not_equal, DISCRETE, "bifcs", result=_to_bool, commutative=True, modular=True
)
less = binary("less", np.less, DISCRETE, "if", result=_to_bool)
less_equal = binary("less_equal", np.less_equal, DISCRETE, "if", result=_to_bool)
greater = binary("greater", np.greater, DISCRETE, "if", result=_to_bool)
greater_equal = binary("greater_equal", np.greater_equal, DISCRETE, "if", result=_to_bool)
boolean_and = binary("boolean_and", np.logical_and, DISCRETE, "b")
boolean_or = binary("boolean_or", np.logical_or, DISCRETE, "b")
boolean_xor = binary("boolean_xor", np.logical_xor, DISCRETE, "b")
boolean_not = unary("boolean_not", np.logical_not, DISCRETE, "b")
is_inf = unary(
    "isinf", np.isinf, DISCRETE, "f", result=_to_bool, kind=Kind.TRANSFORM_BOOL, number=1
)
is_nan = unary(
    "isnan", np.isnan, DISCRETE, "f", result=_to_bool, kind=Kind.TRANSFORM_BOOL, number=2
)

neg = unary("neg", np.negative, lambda g, y, x: -g, "ifc", accuracy=EXACT, modular=True)
abs = unary("abs", np.abs, lambda g, y, x: g * sign(x), "ifc", result=real_dtype, accuracy=EXACT)
sign: Op[..., Value] = unary("sign", np.sign, _flat, "ifc", accuracy=EXACT, discontinuous=True)
floor = unary("floor", np.floor, _flat, "f", accuracy=EXACT, discontinuous=True)
ceil = unary("ceil", np.ceil, _flat, "f", accuracy=EXACT, discontinuous=True)
rint: Op[..., Value] = unary("rint", np.rint, _flat, "f", accuracy=EXACT, discontinuous=True)
sqrt = unary("sqrt", np.sqrt, lambda g, y, x: g * 0.5 / y, domain={0: POSITIVE})
exp: Op[..., Value] = unary("exp", np.exp, lambda g, y, x: g * y)
expm1 = unary("expm1", np.expm1, lambda g, y, x: g * (y + 1), accuracy=ABSOLUTE)
log = unary("log", np.log, lambda g, y, x: g / x, domain={0: POSITIVE})
log1p = unary(
    "log1p", np.log1p, lambda g, y, x: g / (1 + x), accuracy=ABSOLUTE, domain={0: POSITIVE}
)
sin = unary("sin", np.sin, lambda g, y, x: g * cos(x), accuracy=ABSOLUTE)
cos: Op[..., Value] = unary("cos", np.cos, lambda g, y, x: -g * sin(x), accuracy=ABSOLUTE)
tan = unary("tan", np.tan, lambda g, y, x: g * (1 + y * y), within=(-0.9, 0.9))
asin = unary(
    "asin", np.arcsin, lambda g, y, x: g / sqrt(1 - x * x), discontinuous=True, domain={0: UNIT}
)
acos = unary(
    "acos", np.arccos, lambda g, y, x: -g / sqrt(1 - x * x), discontinuous=True, domain={0: UNIT}
)
atan = unary("atan", np.arctan, lambda g, y, x: g / (1 + x * x))
sinh = unary("sinh", np.sinh, lambda g, y, x: g * cosh(x), accuracy=ABSOLUTE)
cosh: Op[..., Value] = unary("cosh", np.cosh, lambda g, y, x: g * sinh(x))
tanh = unary("tanh", np.tanh, lambda g, y, x: g * (1 - y * y), accuracy=ABSOLUTE)
asinh = unary("asinh", np.arcsinh, lambda g, y, x: g / sqrt(x * x + 1), accuracy=ABSOLUTE)
acosh = unary(
    "acosh",
    np.arccosh,
    lambda g, y, x: g / sqrt(x * x - 1),
    discontinuous=True,
    domain={0: Within(1.05)},
)
atanh = unary(
    "atanh",
    np.arctanh,
    lambda g, y, x: g / (1 - x * x),
    accuracy=ABSOLUTE,
    discontinuous=True,
    domain={0: UNIT},
)


def _cast_types(x: Value, dtype: DType) -> TensorType:
    if STRING in (x.dtype, dtype):
        raise GraphFerryError("cast does not convert to or from strings")
    return TensorType(dtype, x.shape)


def _cast_grad(g: Value, y: Value, x: Value, dtype: DType) -> Value:
    return cast(g, x.dtype)


@primitive(
    "cast",
    types=_cast_types,
    grad=_cast_grad,
    simplify=lambda x, dtype: x if x.dtype == dtype else None,
    samples=lambda: [sample(floats(3), dtype="int32"), sample(ints(3), dtype="float16")],
    elementwise=True,
    depends_on_width=True,
    never_fails=True,
)
def cast(x: Array, /, dtype: DType) -> Array:
    """Floats become integers by truncation, and complex numbers become real by their real part."""
    if is_complex(x.dtype) and not is_complex(dtype) and dtype != BOOL:
        x = x.real
    if x.dtype.isbuiltin == 2 and dtype.isbuiltin == 2:
        # Not every pair of the narrow extension types has a direct conversion.
        x = x.astype(np.int32 if is_integer(x.dtype) else np.float32)
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        # Values out of range then wrap, as in both frameworks.
        x = x.astype(np.int32)
    return x.astype(dtype)


def widened(x: Value) -> Value:
    """`x` as float32 if it is a narrower float, so that several steps round only once."""
    return cast(x, FLOAT32) if is_narrow_float(x.dtype) else x


def _select_types(condition: Value, a: Value, b: Value) -> TensorType:
    require(condition, "b")
    return TensorType(a.dtype, broadcast_shapes(condition.shape, a.shape, b.shape))


@primitive(
    "select",
    types=_select_types,
    grad=lambda g, y, condition, a, b: (None, *_chosen_grad(condition, g)),
    samples=lambda: [sample(bools(2, 3), floats(3), floats(2, 1))],
    same=(1, 2),
    elementwise=True,
    accuracy=EXACT,
    modular=True,
    never_fails=True,
)
def select(condition: Array, a: Array, b: Array, /) -> Array:
    """`a` where `condition` holds, and `b` elsewhere."""
    return np.where(condition, a, b)


@composite("square", samples=lambda: [sample(floats(2, 3)), sample(ints(3))])
def square(x: Value, /) -> Value:
    return x * x


@composite("reciprocal", samples=lambda: [sample(floats(2, 3))], domain={0: NONZERO})
def reciprocal(x: Value, /) -> Value:
    return 1 / x


@composite("rsqrt", samples=lambda: [sample(floats(2, 3, low=0.1))])
def rsqrt(x: Value, /) -> Value:
    return 1 / sqrt(x)


@composite(
    "squaredsubtract",
    same="all",
    samples=lambda: [
        sample(floats(2, 3), floats(3)),
        sample(ints(2, 1), ints(3)),
        sample(complexes(3), complexes(2, 1)),
    ],
)
def squared_difference(a: Value, b: Value, /) -> Value:
    """The squared magnitude of `a - b`."""
    return cast(square(abs(a - b)), a.dtype) if is_complex(a.dtype) else square(a - b)


@composite(
    "isfinite",
    kind=Kind.TRANSFORM_BOOL,
    number=3,
    samples=lambda: [sample(np.array([0, -1.5, np.inf, -np.inf, np.nan]))],
)
def is_finite(x: Value, /) -> Value:
    return ~(is_inf(x) | is_nan(x))


@composite(
    "clipbyvalue",
    same="all",
    samples=lambda: [
        sample(floats(2, 3), -1, 1),
        sample(floats(2, 3), floats(3), floats(2, 1)),
        sample(ints(4), -2, 3),
    ],
)
def clip(x: Value, low: Value, high: Value, /) -> Value:
    """Where `low` exceeds `high`, the result is `high`."""
    return minimum(maximum(x, low), high)


def full_like(x: Value, fill: Any, dtype: Any = None) -> Value:
    """A tensor of `x`'s shape and, unless `dtype` says otherwise, of its dtype."""
    scalar = ops.constant(fill, x.dtype if dtype is None else dtype)
    return ops.broadcast_to(scalar, ops.shape_of(x))


def zero(dtype: DType) -> Value:
    """The scalar zero, false or empty string."""
    return ops.constant(zeros((), dtype))


def zeros_like(x: Value) -> Value:
    return ops.broadcast_to(zero(x.dtype), ops.shape_of(x))
