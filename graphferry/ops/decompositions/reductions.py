"""Softmax, and sums along axes, in terms of plainer reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64
from graphferry.ops.rules import Axes


@ops.softmax.define_decomposition
def softmax(x: Value, axis: int) -> Value:
    powers = ops.exp(x - ops.reduce_max(x, axis, keepdims=True))
    return powers / ops.reduce_sum(powers, axis, keepdims=True)


@ops.reduce_logsumexp.define_decomposition
def reduce_logsumexp(x: Value, axes: Axes, keepdims: bool) -> Value:
    peak = ops.reduce_max(x, axes, keepdims=True)
    peak = ops.select(ops.is_finite(peak), peak, 0)
    total = ops.log(ops.reduce_sum(ops.exp(x - peak), axes, keepdims))
    return total + ops.reshape(peak, ops.shape_of(total))


@ops.log_softmax.define_decomposition
def log_softmax(x: Value, axis: int) -> Value:
    """The peak's own term, 1, is left to log1p, so that results near zero keep their digits."""
    shifted = x - ops.reduce_max(x, axis, keepdims=True)
    is_peak = ops.equal(shifted, 0)
    others = ops.reduce_sum(ops.select(is_peak, 0, ops.exp(shifted)), axis, keepdims=True)
    ties = ops.reduce_sum(ops.cast(is_peak, x.dtype), axis, keepdims=True) - 1
    return shifted - ops.log1p(others + ties)


@ops.sum_to_shape.define_decomposition
def sum_to_shape(x: Value, shape: Value) -> Value:
    shape = ops.flatten(ops.cast(shape, INT64))
    sizes = ops.concat(ops.broadcast_to(1, [ops.rank_of(x) - ops.size_of(shape)]), shape)
    stretched = ops.flatten(ops.nonzero(ops.not_equal(sizes, ops.shape_of(x))))
    return ops.reshape(ops.reduce_sum(x, stretched, keepdims=True), shape)


def doubling_scan(
    combine: Callable[..., Value],
    identity: Any,
    x: Value,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Value:
    """A running total, in steps that each double the number of elements that it covers."""

    def delayed(y: Value, steps: Any) -> Value:
        start = ops.full_like(ops.slice_axis(y, axis, 0, steps), identity)
        moved = ops.concat(start, ops.slice_axis(y, axis, 0, -steps), axis=axis)
        return ops.ensure_shape(moved, x.shape)

    y = ops.reverse(x, [axis]) if reverse else x
    y, length = delayed(y, 1) if exclusive else y, ops.size_of(x, axis)
    y, _ = ops.while_loop(
        lambda y, span: span < length,
        lambda y, span: [combine(delayed(y, span), y), span * 2],
        [y, 1],
    )
    return ops.reverse(y, [axis]) if reverse else y


@ops.cumlogsumexp.define_decomposition
def cumlogsumexp(x: Value, **attrs: Any) -> Value:
    def log_add(a: Value, b: Value) -> Value:
        return ops.maximum(a, b) + ops.softplus(ops.select(ops.equal(a, b), 0, -abs(a - b)))

    return doubling_scan(log_add, -np.inf, x, **attrs)
