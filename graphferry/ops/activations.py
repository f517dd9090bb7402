"""The non-linear functions of neural networks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import TensorType, Value, composite, primitive
from graphferry.graph.dtypes import Array
from graphferry.graph.traits import ABSOLUTE
from graphferry.ops.elementwise import unary
from graphferry.ops.rules import Sample, floats, ints, normalize_axis, require, sample

sigmoid = unary(
    "sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda g, y, x: g * y * (1 - y), accuracy=ABSOLUTE
)
softplus = unary(
    "softplus", lambda x: np.logaddexp(x, 0), lambda g, y, x: g * sigmoid(x), "f", accuracy=ABSOLUTE
)


def _shifted(x: Array, axis: int) -> Array:
    return x - x.max(normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf)


def _axis_types(x: Value, axis: int) -> TensorType:
    require(x, "f")
    if x.rank is not None:
        normalize_axis(axis, x.rank)
    return x.tensor


def _axis_samples() -> list[Any]:
    return [sample(floats(2, 3)), sample(floats(3, 2), axis=0), sample(floats(2, 0))]


@primitive(
    "softmax",
    types=_axis_types,
    grad=lambda g, y, x, axis: y * (g - ops.reduce_sum(g * y, axis, keepdims=True)),
    samples=_axis_samples,
    widens=True,
    along="axis",
)
def softmax(x: Array, /, axis: int = -1) -> Array:
    powers = _shifted(x, axis)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis, keepdims=True)
    return powers


@primitive(
    "log_softmax",
    types=_axis_types,
    grad=lambda g, y, x, axis: g - ops.exp(y) * ops.reduce_sum(g, axis, keepdims=True),
    samples=_axis_samples,
    widens=True,
    along="axis",
    accuracy=ABSOLUTE,
)
def log_softmax(x: Array, /, axis: int = -1) -> Array:
    shifted = _shifted(x, axis)
    # The peak's own term, 1, is left to log1p: in the sum it would swallow the tiny ones.
    is_peak = shifted == 0
    others = (np.exp(shifted) - is_peak).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (is_peak.sum(axis, x.dtype, keepdims=True) - 1))


def _samples(**attrs: float) -> Callable[[], list[Sample]]:
    """A call with the default attributes, and one with `attrs`."""
    return lambda: [sample(floats(2, 3)), sample(floats(3, 4), **attrs)]


@composite(
    "relu",
    grad=lambda g, y, x: ops.select(x > 0, g, 0),
    samples=lambda: [sample(floats(2, 3)), sample(ints(4))],
)
def relu(x: Value, /) -> Value:
    return ops.maximum(x, 0)


@composite(
    "relu6",
    grad=lambda g, y, x: ops.select((x > 0) & (x < 6), g, 0),
    samples=lambda: [sample(floats(3, 4, high=9)), sample(ints(6, high=10))],
)
def relu6(x: Value, /) -> Value:
    return ops.clip(x, 0, 6)


@composite("leakyrelu", samples=_samples(alpha=1.5))
def leaky_relu(x: Value, /, alpha: float = 0.01) -> Value:
    return ops.select(x > 0, x, x * alpha)


@composite("elu", samples=_samples(alpha=0.5))
def elu(x: Value, /, alpha: float = 1.0) -> Value:
    # The minimum keeps the unused side finite, and with it the gradient.
    return ops.select(x > 0, x, alpha * ops.expm1(ops.minimum(x, 0)))


@composite("selu", samples=_samples(alpha=0.5, scale=2.0))
def selu(
    x: Value, /, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805
) -> Value:
    return scale * elu(x, alpha)


@composite("softsign", samples=lambda: [sample(floats(2, 3))])
def softsign(x: Value, /) -> Value:
    return x / (1 + abs(x))


@composite("hard_sigmoid", samples=_samples(alpha=0.75, beta=0.25))
def hard_sigmoid(x: Value, /, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.cast(ops.clip(ops.widened(x) * alpha + beta, 0, 1), x.dtype)


@composite("hard_swish", samples=lambda: [sample(floats(3, 4, low=-5, high=5))])
def hard_swish(x: Value, /) -> Value:
    """`x * relu6(x + 3) / 6`."""
    return x * hard_sigmoid(x, 1 / 6, 0.5)


@composite("silu", samples=lambda: [sample(floats(2, 3))])
def silu(x: Value, /) -> Value:
    """`x * sigmoid(x)`, which is also called swish."""
    return x * sigmoid(x)


@composite("thresholded_relu", samples=_samples(alpha=-0.5))
def thresholded_relu(x: Value, /, alpha: float = 1.0) -> Value:
    return ops.select(x > alpha, x, 0)
