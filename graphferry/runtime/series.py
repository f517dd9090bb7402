"""The polynomials by which both back ends compute GELU."""

from __future__ import annotations

import math

_ERF = (
    0.797884941,
    0.0363330844,
    -3.25947444e-05,
    -5.53063168e-05,
    3.96477313e-06,
    -1.32266276e-07,
    1.75627732e-09,
)
"""A minimax fit: erf(x / sqrt(2)) is tanh(x * p(x * x)) to within 6e-8, a float32's own rounding."""
_TANH = (math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715)


def gelu_series(approximate: bool) -> tuple[float, ...]:
    """The coefficients of `p`, lowest first, such that GELU is `x / (1 + exp(x * p(x * x)))`."""
    return tuple(-2 * c for c in (_TANH if approximate else _ERF))
