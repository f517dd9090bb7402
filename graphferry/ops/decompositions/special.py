"""Special functions in terms of simpler ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, Array
from graphferry.ops.decompositions.elementary import for_reals

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B2, B4... for the asymptotic series, which are used from `_SHIFT` up."""
_SHIFT = 10
_CONVERGED = {FLOAT32: 5e-7, FLOAT64: 1e-15}
_NEARLY_NORMAL = {FLOAT32: 300, FLOAT64: 1e7}
"""From this shape on, the cube root of a gamma variable is normal to about 3e-5, or 1e-9."""
_TINY = {FLOAT32: 1e-30, FLOAT64: 1e-300}


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """The constant term comes first."""
    total: Any = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def _fitted(function: Callable[[Array], Array], x: Value, degree: int, middle: float) -> Value:
    """`function` on [0, inf], where it must be smooth, as a polynomial in a bounded variable."""
    series = np.polynomial.Chebyshev.interpolate(
        lambda t: function(middle * (1 + t) / (1 - t)), degree
    )
    coefficients = np.polynomial.chebyshev.cheb2poly(series.coef)
    return _polynomial(coefficients.tolist(), 1 - 2 * middle / (x + middle))


@for_reals(ops.erfc)
def erfc(x: Value) -> Value:
    from scipy.special import erfcx

    size, degree = abs(x), 22 if x.dtype == FLOAT64 else 9
    scaled = _fitted(lambda z: erfcx(z) * (1 + z), size, degree, 3.0)
    tail = scaled / (1 + size) * ops.exp(-(x * x))
    return ops.select(x < 0, 2 - tail, tail)


@for_reals(ops.erf)
def erf(x: Value) -> Value:
    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(12)
    ]
    far = ops.sign(x) * (1 - ops.erfc(abs(x)))
    return ops.select(abs(x) < 0.5, x * _polynomial(taylor, x * x), far)


@for_reals(ops.erfinv, FLOAT64)
def erfinv(x: Value) -> Value:
    """Winitzki's estimate (2008), refined by Halley's method."""
    size = abs(x)
    depth = -(ops.log1p(size) + ops.log1p(-size))
    centre = 2 / (math.pi * 0.147) - depth / 2
    guess = ops.sqrt(ops.sqrt(centre * centre + depth / 0.147) - centre)
    y = ops.select(size < 0.01, size * (math.sqrt(math.pi) / 2), guess)
    for _ in range(3):
        error = ops.select(size < 0.5, ops.erf(y) - size, 1 - size - ops.erfc(y))
        y = y - error / (2 / math.sqrt(math.pi) * ops.exp(-(y * y)) + y * error)
    return ops.sign(x) * ops.select(ops.equal(size, 1), math.inf, y)


@for_reals(ops.bessel_i0e, FLOAT64)
def bessel_i0e(x: Value) -> Value:
    from scipy.special import i0e

    return _fitted(lambda z: i0e(z) * np.sqrt(1 + z), abs(x), 32, 4.0) / ops.sqrt(1 + abs(x))


@for_reals(ops.bessel_i1e, FLOAT64)
def bessel_i1e(x: Value) -> Value:
    from scipy.special import i1e

    size = ops.minimum(abs(x), np.finfo(x.dtype).max)
    scaled = _fitted(lambda z: i1e(z) * (1 + z) ** 1.5 / z, size, 32, 4.0)
    return ops.sign(x) * scaled * (size / (1 + size)) / ops.sqrt(1 + abs(x))


def _is_pole(x: Value) -> Value:
    return (x <= 0) & ops.equal(x, ops.floor(x))


@for_reals(ops.lgamma, FLOAT64)
def lgamma(x: Value) -> Value:
    size = abs(x)
    small = ops.minimum(size, _SHIFT)
    rising = math.prod((small + k for k in range(1, _SHIFT)), start=small)
    z = ops.select(size < _SHIFT, size + _SHIFT, size)
    stirling = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    y = (z - 0.5) * (ops.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    y = y + _polynomial(stirling, 1 / (z * z)) / z - ops.select(size < _SHIFT, ops.log(rising), 0)
    y = ops.select(ops.equal(size, 1) | ops.equal(size, 2), 0, y)
    sine = abs(ops.sin(math.pi * (x - ops.rint(x))))
    reflected = math.log(math.pi) - ops.log(size) - ops.log(sine) - y
    return ops.select(_is_pole(x), math.inf, ops.select(x < 0, reflected, y))


@for_reals(ops.digamma, FLOAT64)
def digamma(x: Value) -> Value:
    start = ops.select(x < 0, 1 - x, x)
    z = start + _SHIFT
    series = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    y = ops.log(z) - 0.5 / z - _polynomial(series, 1 / (z * z))
    for k in range(_SHIFT):
        y = y - 1 / (start + k)
    y = ops.select(x < 0, y - math.pi / ops.tan(math.pi * (x - ops.rint(x))), y)
    return ops.select(ops.equal(x, 0), -math.inf, ops.select(_is_pole(x), math.nan, y))


@for_reals(ops.zeta, FLOAT64)
def zeta(s: Value, q: Value) -> Value:
    """The first terms one by one, and the rest by the Euler-Maclaurin formula."""
    is_summed = (s > 1) & ~_is_pole(q) & ((q > 0) | ops.equal(s, ops.floor(s)))
    is_summed = is_summed & ((s < math.inf) | (q <= 1) | ops.is_inf(q))
    start = ops.select(is_summed, q, 1)
    total, z, _ = ops.while_loop(
        lambda total, z, count: (count < _SHIFT) | ops.reduce_any(z < 2 * _SHIFT),
        lambda total, z, count: [total + z**-s, z + 1, count + 1],
        [ops.zeros_like(start), start, 0],
    )
    power = z**-s
    term, corrections = power * s / z, 0.5 * power
    for k, b in enumerate(_BERNOULLI, 1):
        corrections = corrections + b / math.factorial(2 * k) * term
        term = term * ((s + (2 * k - 1)) / z) * ((s + 2 * k) / z)
    total = total + z ** (1 - s) / (s - 1) + ops.select(ops.equal(power, 0), 0, corrections)
    is_infinite = ops.equal(s, 1) | ((s > 1) & _is_pole(q) & ops.equal(s % 2, 0))
    return ops.select(is_infinite, math.inf, ops.select(is_summed, total, math.nan))


@for_reals(ops.polygamma, FLOAT64)
def polygamma(n: Value, x: Value) -> Value:
    size = ops.exp(ops.lgamma(n + 1)) * ops.zeta(n + 1, x)
    higher = ops.select(ops.equal(n % 2, 0), -size, size)
    is_first = ops.equal(n, 0)
    is_undefined = (n < 0) | ops.not_equal(n, ops.floor(n)) | (is_first & ops.equal(x, 0))
    return ops.select(is_undefined, math.nan, ops.select(is_first, ops.digamma(x), higher))


def _continued_fraction(first: Value, terms: Callable[[Value], tuple[Value, Value]]) -> Value:
    """`first + a1 / (b1 + a2 / (b2 + ...))` by Lentz's method, where `terms(n)` is `an, bn`."""

    def nonzero(x: Value) -> Value:
        return ops.select(ops.equal(x, 0), _TINY[x.dtype], x)

    def step(value: Value, c: Value, d: Value, is_open: Value, n: Value) -> list[Value]:
        a, b = terms(n)
        c, d = nonzero(b + a / c), nonzero(b + a / d)
        value = ops.select(is_open, value * (c / d), value)
        return [value, c, d, is_open & (abs(c / d - 1) > _CONVERGED[c.dtype]), n + 1]

    start = [first, first, ops.full_like(first, math.inf), ops.full_like(first, True, bool)]
    return ops.while_loop(
        lambda *state: ops.reduce_any(state[3]), step, [*start, ops.constant(1, first.dtype)]
    )[0]


def _gamma_tails(shape: Value, point: Value) -> tuple[Value, Value]:
    """The mass of a gamma distribution below `point`, and above it."""
    is_ordinary = (
        (shape > 0) & (shape < _NEARLY_NORMAL[shape.dtype]) & (point >= 0) & (point < math.inf)
    )
    a, x = ops.select(is_ordinary, shape, 1), ops.select(is_ordinary, point, 1)
    is_low = x < a + 1
    low, high = ops.select(is_low, x, 0), ops.select(is_low, 2 * a + 100, x)
    series, _, _ = ops.while_loop(
        lambda total, term, divisor: ops.reduce_any(term > _CONVERGED[x.dtype] * total),
        lambda total, term, divisor: [total + (term := term * low / divisor), term, divisor + 1],
        [1 / a, 1 / a, a + 1],
    )
    fraction = _continued_fraction(high + 1 - a, lambda n: (n * (a - n), high + 2 * n + 1 - a))
    tail = ops.exp(a * ops.log(x) - x - ops.lgamma(a)) * ops.select(is_low, series, 1 / fraction)
    # Wilson and Hilferty's form, which also has the right limits at infinity.
    root = ops.exp(ops.log(point / shape) / 3)
    z = (root - 1 + 1 / (9 * shape)) * ops.sqrt(4.5 * shape)
    return (
        ops.select(is_ordinary, ops.select(is_low, tail, 1 - tail), 0.5 * ops.erfc(-z)),
        ops.select(is_ordinary, ops.select(is_low, 1 - tail, tail), 0.5 * ops.erfc(z)),
    )


def _where_defined(a: Value, x: Value, tail: Value) -> Value:
    return ops.select((a > 0) & (x >= 0), tail, math.nan)


@for_reals(ops.igamma, FLOAT64)
def igamma(a: Value, x: Value) -> Value:
    return ops.select(ops.equal(x, 0), 0, _where_defined(a, x, _gamma_tails(a, x)[0]))


@for_reals(ops.igammac, FLOAT64)
def igammac(a: Value, x: Value) -> Value:
    return _where_defined(a, x, _gamma_tails(a, x)[1])


@for_reals(ops.betainc, FLOAT64)
def betainc(a: Value, b: Value, x: Value) -> Value:
    """The continued fraction converges quickly below the mean; above it, the tails swap."""
    is_ordinary = (a > 0) & (b > 0) & (a + b < math.inf) & (x > 0) & (x < 1)
    is_swapped = x > (a + 1) / (a + b + 2)
    p, q, z = (
        ops.select(is_ordinary, ops.select(is_swapped, swapped, plain), spare)
        for swapped, plain, spare in ((b, a, 1), (a, b, 1), (1 - x, x, 0.5))
    )

    def terms(n: Value) -> tuple[Value, Value]:
        # Two terms at once, since one alone can be negligible long before the end.
        def odd(m: Value) -> Value:
            return -(p + m) * (p + q + m) * z / ((p + 2 * m) * (p + 2 * m + 1))

        even = n * (q - n) * z / ((p + 2 * n - 1) * (p + 2 * n))
        return -odd(n - 1) * even, 1 + even + odd(n)

    fraction = _continued_fraction(1 - (p + q) * z / (p + 1), terms)
    log_beta = ops.lgamma(p) + ops.lgamma(q) - ops.lgamma(p + q)
    tail = ops.exp(p * ops.log(z) + q * ops.log1p(-z) - log_beta) / (p * fraction)
    limit = ops.select(ops.is_nan(a - b + x), math.nan, ops.cast(a < b, x.dtype))
    limit = ops.select(ops.equal(x, 0) | ops.equal(x, 1), x, limit)
    y = ops.select(is_ordinary, ops.select(is_swapped, 1 - tail, tail), limit)
    y = ops.select(ops.equal(a, 0), 1, ops.select(ops.equal(b, 0), 0, y))
    return ops.select((a < 0) | (b < 0) | ops.equal(a + b, 0) | (x < 0) | (x > 1), math.nan, y)
