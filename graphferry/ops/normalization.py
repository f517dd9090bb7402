"""Rescaling by statistics. Floats narrower than float32 are computed in float32."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value, composite
from graphferry.graph.traits import POSITIVE
from graphferry.ops.rules import Axes, floats, sample


def _in_precision_of(x: Value, *others: Value) -> list[Value]:
    wide = ops.widened(x)
    return [wide, *(ops.cast(value, wide.dtype) for value in others)]


@composite(
    "moments",
    samples=lambda: [
        sample(floats(2, 3, 2), axes=(0, -1)),
        sample(floats(2, 3), axes=1, keepdims=True),
        sample(floats(2, 3)),
    ],
)
def moments(x: Value, /, axes: Axes = None, keepdims: bool = False) -> tuple[Value, Value]:
    """The mean, and the variance without Bessel's correction."""
    wide = ops.widened(x)
    mean = ops.reduce_mean(wide, axes, keepdims=True)
    variance = ops.reduce_mean(ops.square(wide - mean), axes, keepdims)
    mean = mean if keepdims else ops.squeeze(mean, axes)
    return ops.cast(mean, x.dtype), ops.cast(variance, x.dtype)


@composite(
    "batchnorm",
    samples=lambda: [
        sample(
            floats(2, 2, 3), floats(3), floats(3, low=0.1), floats(3, seed=1), floats(3, seed=2)
        ),
        sample(floats(2, 3), floats(2, 1), floats(2, 1, low=0.1), floats(), floats(3), epsilon=0.1),
    ],
    domain={2: POSITIVE},
)
def batch_norm(
    x: Value, mean: Value, variance: Value, scale: Value, offset: Value, /, epsilon: float = 1e-5
) -> Value:
    """Normalise by the given statistics. They broadcast, so vectors apply to the last axis."""
    wide, mean, variance, scale, offset = _in_precision_of(x, mean, variance, scale, offset)
    return ops.cast((wide - mean) * (scale * ops.rsqrt(variance + epsilon)) + offset, x.dtype)


@composite(
    "layer_norm",
    samples=lambda: [
        sample(floats(2, 4), floats(4), floats(4, seed=1)),
        sample(floats(2, 2, 3), floats(2, 3), floats(3), axes=(1, 2), epsilon=0.1),
        sample(floats(3, 2), floats(2), floats(3, 1), axes=0),
    ],
)
def layer_norm(
    x: Value, scale: Value, offset: Value, /, axes: Axes = -1, epsilon: float = 1e-5
) -> Value:
    """Normalise by the mean and variance over `axes`."""
    wide, scale, offset = _in_precision_of(x, scale, offset)
    centred = wide - ops.reduce_mean(wide, axes, keepdims=True)
    variance = ops.reduce_mean(ops.square(centred), axes, keepdims=True)
    return ops.cast(centred * ops.rsqrt(variance + epsilon) * scale + offset, x.dtype)


@composite(
    "rms_norm",
    samples=lambda: [
        sample(floats(2, 4), floats(4)),
        sample(floats(3, 2, 2), floats(2), axes=(0, 2), epsilon=0.1),
    ],
)
def rms_norm(x: Value, scale: Value, /, axes: Axes = -1, epsilon: float = 1e-5) -> Value:
    """Normalise by the root of the mean square over `axes`."""
    wide, scale = _in_precision_of(x, scale)
    power = ops.reduce_mean(ops.square(wide), axes, keepdims=True)
    return ops.cast(wide * ops.rsqrt(power + epsilon) * scale, x.dtype)


@composite(
    "lrn",
    samples=lambda: [
        sample(floats(1, 2, 2, 5), size=3),
        sample(floats(2, 5), size=4, bias=2.0, alpha=0.3, beta=0.75),
    ],
)
def lrn(x: Value, /, size: int, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Value:
    """`x / (bias + alpha * s) ** beta`, where `s` sums the squares of `size` nearby channels.

    Channels are last. An even `size` reaches one further up than down.
    """
    wide = ops.widened(x)
    squares = ops.reshape(ops.square(wide), [-1, ops.size_of(x, -1), 1])
    means = ops.avg_pool(squares, [size], padding="same_upper", count_include_pad=True)
    divisor = (bias + alpha * size * ops.reshape(means, ops.shape_of(x))) ** beta
    return ops.cast(wide / divisor, x.dtype)
