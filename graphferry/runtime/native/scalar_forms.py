"""What each elementwise op does to one element, or to a vector of them.

Arithmetic gives the same bits as the op's kernel. The transcendental functions are within a few
units in the last place, and exact at zero, at the infinities and for NaN.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Op
from graphferry.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from graphferry.runtime.native.code import Number
from graphferry.runtime.series import gelu_series

_FLOATS = frozenset([FLOAT32, FLOAT64])
_SIGNED = frozenset(np.dtype(f"i{size}") for size in (1, 2, 4, 8))
_NUMBERS = _FLOATS | _SIGNED | {np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
DTYPES = _NUMBERS | {BOOL}

_ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to a whole number, which is then in the low bits of the sum."""
_LN2_HEAD = 0.693359375
"""It has so few bits that its product with an exponent is exact."""
_LOWEST_POWER, _HIGHEST_POWER = -103.98, 89.0


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """The coefficients come lowest first."""
    return reduce(lambda total, c: x.times_plus(total, c), reversed(coefficients))  # type: ignore[arg-type, return-value]


def _reduced_power(x: Number) -> tuple[Number, Number]:
    """An integer `n` and a float `q`, such that `exp(x)` is `2**n * (1 + q)`."""
    shifted = x.times_plus(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    r = whole.times_plus(_LN2_HEAD - math.log(2), whole.times_plus(-_LN2_HEAD, x))
    q = (r * r).times_plus(polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    return shifted.bits_as(INT32) - int(np.float32(_ROUNDER).view(INT32)), q


def _two_to(n: Number) -> Number:
    return ((n + 127) << 23).bits_as(FLOAT32)


def exp(x: Number) -> Number:
    n, q = _reduced_power(x.smaller(_HIGHEST_POWER).larger(_LOWEST_POWER))
    # In two factors, so that results near overflow and subnormal ones come out right.
    last = (x < _LOWEST_POWER).select(0, _two_to(n - (n >> 1)))
    return (q + 1) * _two_to(n >> 1) * last


def _tanh(x: Number) -> Number:
    n, q = _reduced_power(2 * x.apply("fabs").smaller(10))
    growth = _two_to(n).times_plus(q, _two_to(n) - 1)
    return (growth / (growth + 2)).apply("copysign", x)


def _gelu(x: Number, approximate: bool) -> Number:
    return x / (1 + exp(x * polynomial(x * x, gelu_series(approximate))))


def _cast(x: Number, dtype: DType) -> Number:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    wide = INT64 if dtype == INT64 else INT32
    # What NumPy gives out of range depends on the processor.
    with np.errstate(invalid="ignore"):
        nan, above, below = np.array([np.nan, np.inf, -np.inf], x.dtype).astype(wide).tolist()
    limit = 2.0 ** (8 * wide.itemsize - 1)
    y = (x >= -limit).select(x.astype(wide), below)
    y = y if nan == above == below else (x != x).select(nan, y)
    return (x >= limit).select(above, y).astype(dtype)


def _extreme(wins: Callable[[Any, Any], Number]) -> Callable[[Number, Number], Number]:
    """NaN wins. Of two zeros, the second does, as in NumPy's vector loops."""
    return lambda a, b: (wins(a, b) | (a != a)).select(a, b)


def _abs(x: Number) -> Number:
    return x.apply("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _intrinsic(name: str) -> Callable[[Number], Number]:
    return lambda x: x.apply(name)


_BOOLS, _SINGLE = frozenset([BOOL]), frozenset([FLOAT32])
SCALAR_FORMS: dict[Op, tuple[Callable[..., Number], frozenset[DType]]] = {
    ops.add: (operator.add, _NUMBERS),
    ops.subtract: (operator.sub, _NUMBERS),
    ops.multiply: (operator.mul, _NUMBERS),
    ops.divide: (operator.truediv, _FLOATS),
    ops.neg: (operator.neg, _FLOATS | _SIGNED),
    ops.abs: (_abs, _FLOATS | _SIGNED),
    ops.maximum: (_extreme(operator.gt), _NUMBERS),
    ops.minimum: (_extreme(operator.lt), _NUMBERS),
    ops.equal: (operator.eq, DTYPES),
    ops.not_equal: (operator.ne, DTYPES),
    ops.less: (operator.lt, _NUMBERS),
    ops.less_equal: (operator.le, _NUMBERS),
    ops.greater: (operator.gt, _NUMBERS),
    ops.greater_equal: (operator.ge, _NUMBERS),
    ops.boolean_and: (operator.and_, _BOOLS),
    ops.boolean_or: (operator.or_, _BOOLS),
    ops.boolean_xor: (operator.xor, _BOOLS),
    ops.boolean_not: (operator.invert, _BOOLS),
    ops.select: (Number.select, DTYPES),
    ops.cast: (_cast, DTYPES),
    ops.is_nan: (lambda x: x != x, _FLOATS),
    ops.is_inf: (lambda x: x.apply("fabs") == math.inf, _FLOATS),
    ops.sqrt: (_intrinsic("sqrt"), _FLOATS),
    ops.floor: (_intrinsic("floor"), _FLOATS),
    ops.ceil: (_intrinsic("ceil"), _FLOATS),
    ops.rint: (_intrinsic("rint"), _FLOATS),
    ops.exp: (exp, _SINGLE),
    ops.sigmoid: (lambda x: 1 / (1 + exp(-x)), _SINGLE),
    ops.tanh: (_tanh, _SINGLE),
    ops.gelu: (_gelu, _SINGLE),
}
"""For each op: its form, and the dtypes of the last input that it covers."""
COSTLY = (ops.exp, ops.sigmoid, ops.tanh, ops.gelu)


def has_scalar_form(op: Any, last_input: DType, result: DType) -> bool:
    if op is ops.cast and last_input.kind == "f" and result.kind == "u" and result.itemsize > 2:
        return False
    return op in SCALAR_FORMS and last_input in SCALAR_FORMS[op][1] and result in DTYPES
