"""Batch normalisation."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import other_axes


@stablehlo_op("stablehlo.batch_norm_inference")
def batch_norm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    feature_index: int,
) -> Value:
    y = ops.batch_norm(ops.move_axis(x, feature_index, -1), mean, variance, scale, offset, epsilon)
    return ops.move_axis(y, -1, feature_index)


@stablehlo_op("stablehlo.batch_norm_training")
def batch_norm_training(
    x: Value, scale: Value, offset: Value, *, epsilon: float, feature_index: int
) -> list[Value]:
    moments = ops.moments(x, other_axes(x.ndim, [feature_index]))
    return [
        batch_norm(x, scale, offset, *moments, epsilon=epsilon, feature_index=feature_index),
        *moments,
    ]


@stablehlo_op("stablehlo.batch_norm_grad")
def batch_norm_grad(
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    g: Value,
    *,
    epsilon: float,
    feature_index: int,
) -> list[Value]:
    x, g = (ops.move_axis(each, feature_index, -1) for each in (x, g))
    axes, inverse_deviation = range(x.ndim - 1), ops.rsqrt(variance + epsilon)
    normalized = (x - mean) * inverse_deviation
    centred = g - ops.reduce_mean(g, axes) - normalized * ops.reduce_mean(g * normalized, axes)
    x_grad = ops.move_axis(scale * inverse_deviation * centred, -1, feature_index)
    return [x_grad, ops.reduce_sum(g * normalized, axes), ops.reduce_sum(g, axes)]
