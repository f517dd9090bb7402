"""Special functions, and products and quotients in which a zero wins over NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import NoGradient, Op, TensorType, Value, composite, primitive
from graphferry.graph.dtypes import Array
from graphferry.graph.traits import ABSOLUTE, FRACTION, ITERATIVE, POSITIVE, SIZE, UNIT, Within
from graphferry.graph.types import broadcast_shapes
from graphferry.ops.elementwise import binary, unary
from graphferry.ops.rules import floats, require, sample

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NO_CLOSED_FORM = NoGradient("its derivative in a parameter has no closed form")


def _scipy(name: str) -> Callable[..., Array]:
    def run(*inputs: Array) -> Array:
        from scipy import special

        return np.asarray(getattr(special, name)(*inputs), inputs[0].dtype)

    return run


def _is_pole(x: Array) -> Any:
    return (x <= 0) & (x == np.floor(x))


def _lgamma(x: Array) -> Array:
    return np.where(np.isinf(x), np.inf, _scipy("gammaln")(x))


def _digamma(x: Array) -> Array:
    return np.where(x == 0, -np.inf, np.where(_is_pole(x), np.nan, _scipy("psi")(x)))


def _zeta(x: Array, q: Array) -> Array:
    # At a pole, the limits from the two sides agree only for an even power.
    return np.where(_is_pole(q) & (x != 1) & (x % 2 != 0), np.nan, _scipy("zeta")(x, q))


def _polygamma(n: Array, x: Array) -> Array:
    order = n.astype(np.float64) + 1
    higher = (-1) ** order * _scipy("gamma")(order) * _zeta(order, x.astype(np.float64))
    result = np.where(n == 0, _digamma(x), higher.astype(x.dtype))
    return np.where((n < 0) | (n != np.floor(n)) | ((n == 0) & (x == 0)), np.nan, result)


def _igamma(a: Array, x: Array) -> Array:
    return np.where(x == 0, 0, np.where(a > 0, _scipy("gammainc")(a, x), np.nan))


def _igammac(a: Array, x: Array) -> Array:
    return np.where(a > 0, _scipy("gammaincc")(a, x), np.nan)


def _gamma_density(a: Value, x: Value) -> Value:
    return ops.exp(xlogy(a - 1, x) - x - lgamma(a))


def _i1e_grad(g: Value, y: Value, x: Value) -> Value:
    at_zero = ops.equal(x, 0)
    slope = bessel_i0e(x) - y * (ops.sign(x) + 1 / ops.select(at_zero, 1, x))
    return g * ops.select(at_zero, 0.5, slope)


erf = unary(
    "erf", _scipy("erf"), lambda g, y, x: g * _ERF_SLOPE * ops.exp(-x * x), "f", accuracy=ABSOLUTE
)
erfc = unary(
    "erfc",
    _scipy("erfc"),
    lambda g, y, x: g * -_ERF_SLOPE * ops.exp(-x * x),
    "f",
    accuracy=ABSOLUTE,
)
erfinv = unary(
    "erfinv",
    _scipy("erfinv"),
    lambda g, y, x: g * ops.exp(y * y) / _ERF_SLOPE,
    "f",
    accuracy=ITERATIVE,
    domain={0: UNIT},
)
_GAMMA: dict[str, Any] = {"kinds": "f", "accuracy": ABSOLUTE | ITERATIVE}
_gamma = partial(unary, **_GAMMA, domain={0: POSITIVE})
_incomplete_gamma = partial(binary, **_GAMMA, domain={0: POSITIVE, 1: POSITIVE})
lgamma = _gamma("lgamma", _lgamma, lambda g, y, x: g * digamma(x))
digamma: Op[..., Value] = _gamma("digamma", _digamma, lambda g, y, x: g * polygamma(1, x))
igamma = _incomplete_gamma(
    "igamma", _igamma, lambda g, y, a, x: (_NO_CLOSED_FORM, g * _gamma_density(a, x))
)
igammac = _incomplete_gamma(
    "igammac", _igammac, lambda g, y, a, x: (_NO_CLOSED_FORM, -g * _gamma_density(a, x))
)
polygamma: Op[..., Value] = binary(
    "polygamma",
    _polygamma,
    lambda g, y, n, x: (NoGradient("its order is a whole number"), g * polygamma(n + 1, x)),
    "f",
    accuracy=ITERATIVE,
    domain={0: SIZE, 1: POSITIVE},
)
polygamma.samples = lambda: [sample(np.arange(3.0), floats(2, 3, low=0.5))]
zeta: Op[..., Value] = binary(
    "zeta",
    _zeta,
    lambda g, y, x, q: (_NO_CLOSED_FORM, -g * x * zeta(x + 1, q)),
    "f",
    accuracy=ITERATIVE,
    domain={0: Within(1.05), 1: POSITIVE},
)
bessel_i1e = unary("bessel_i1e", _scipy("i1e"), _i1e_grad, "f")
bessel_i0e = unary(
    "bessel_i0e", _scipy("i0e"), lambda g, y, x: g * (bessel_i1e(x) - ops.sign(x) * y), "f"
)


def _betainc_types(a: Value, b: Value, x: Value) -> TensorType:
    require(x, "f")
    return TensorType(x.dtype, broadcast_shapes(a.shape, b.shape, x.shape))


def _betainc_grad(g: Value, y: Value, a: Value, b: Value, x: Value) -> tuple[Any, ...]:
    log_beta = lgamma(a) + lgamma(b) - lgamma(a + b)
    density = ops.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - log_beta)
    return _NO_CLOSED_FORM, _NO_CLOSED_FORM, g * density


@primitive(
    "betainc",
    types=_betainc_types,
    grad=_betainc_grad,
    samples=lambda: [sample(floats(3, low=1), floats(low=1), floats(2, 3, low=0.1, high=0.9))],
    same="all",
    elementwise=True,
    widens=True,
    accuracy=ABSOLUTE | ITERATIVE,
    never_fails=True,
    domain={0: POSITIVE, 1: POSITIVE, 2: FRACTION},
)
def betainc(a: Array, b: Array, x: Array, /) -> Array:
    """The regularised incomplete beta function."""
    inside = np.where((x == 0) | (x == 1), x, _scipy("betainc")(a, b, x))
    # A zero parameter puts all of the distribution at one end.
    inside = np.where(a == 0, 1, np.where(b == 0, 0, inside))
    return np.where((a < 0) | (b < 0) | (a + b == 0) | (x < 0) | (x > 1), np.nan, inside)


@composite("gelu", samples=lambda: [sample(floats(4)), sample(floats(4), approximate=True)])
def gelu(x: Value, /, approximate: bool = False) -> Value:
    """`x` times the normal distribution function of `x`, or with `approximate` its tanh form."""
    if approximate:
        return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _pair_samples() -> list[Any]:
    return [sample(floats(2, 3), floats(3, low=0.5))]


@composite("divide_no_nan", same="all", samples=_pair_samples)
def divide_no_nan(a: Value, b: Value, /) -> Value:
    """`a / b`, and zero where `b` is."""
    is_zero = ops.equal(b, 0)
    # The inner choice keeps the gradient finite.
    return ops.select(is_zero, 0, a / ops.select(is_zero, 1, b))


@composite("multiply_no_nan", same="all", samples=_pair_samples)
def multiply_no_nan(a: Value, b: Value, /) -> Value:
    """`a * b`, and zero where `b` is."""
    return ops.select(ops.equal(b, 0) & ops.not_equal(a * b, 0), 0, a * b)


def _unless_zero(x: Value, y: Value, function: Callable[[Value], Value]) -> Value:
    """`function(y)`, with a harmless `y` where a zero `x` must hide a result that is not zero."""
    hidden = ops.equal(x, 0) & ops.not_equal(function(y), 0)
    return function(ops.select(hidden, 1, y))


@composite("xdivy", same="all", samples=_pair_samples)
def xdivy(x: Value, y: Value, /) -> Value:
    """`x / y`, and zero where `x` is."""
    return _unless_zero(x, y, lambda y: x / y)


@composite("xlogy", same="all", samples=_pair_samples, domain={1: POSITIVE})
def xlogy(x: Value, y: Value, /) -> Value:
    """`x * log(y)`, and zero where `x` is."""
    return _unless_zero(x, y, lambda y: x * ops.log(y))


@composite("xlog1py", same="all", samples=_pair_samples, domain={1: POSITIVE})
def xlog1py(x: Value, y: Value, /) -> Value:
    """`x * log1p(y)`, and zero where `x` is."""
    return _unless_zero(x, y, lambda y: x * ops.log1p(y))
