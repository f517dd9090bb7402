"""ND4J's reductions of two tensors: distances and similarities between their slices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.graph import Kind, Op, Value, composite
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.ops.rules import Axes, floats, ints, require, sample
from graphferry.ops.slices import as_real, float_result, slice_axes

Measure = Callable[[Value, Value, Axes, bool], Value]


def _samples() -> list[Any]:
    return [
        sample(floats(2, 3, low=0.1), floats(2, 3, low=0.1, seed=1), axes=1, keepdims=True),
        sample(floats(2, 3, 2, low=0.1), floats(3, 1, low=0.1), axes=(0, -1)),
        sample(ints(2, 3, low=1), ints(2, 3, low=1, seed=1)),
    ]


def _distance(
    name: str, number: int, prepare: Callable[[Value], Value] = as_real
) -> Callable[[Measure], Op[..., Value]]:
    """Declare `measure(x, y, axes, keepdims)`, which sees prepared operands of one shape."""

    def declare(measure: Measure) -> Op[..., Value]:
        def function(x: Value, y: Value, /, axes: Axes = None, keepdims: bool = False) -> Value:
            a = ops.broadcast_to(prepare(x), ops.shape_of(y))
            b = ops.broadcast_to(prepare(y), ops.shape_of(x))
            return float_result(measure(a, b, slice_axes(a, axes), keepdims), x)

        function.__doc__ = measure.__doc__
        declared = composite(name, kind=Kind.REDUCE3, number=number, same="all", samples=_samples)
        return declared(function)

    return declare


@_distance("manhattan", 0)
def manhattan_distance(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of `|x - y|`."""
    return ops.norm1(x - y, axes, keepdims)


@_distance("euclidean", 1)
def euclidean_distance(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """The square root of the sum of `(x - y)²`. Between equal slices its gradient is zero."""
    return ops.norm2(x - y, axes, keepdims)


@_distance("cosinesimilarity", 2)
def cosine_similarity(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """The cosine of the angle between two slices; NaN if either is all zeros."""
    return dot(x, y, axes, keepdims) / ops.norm2(x, axes, keepdims) / ops.norm2(y, axes, keepdims)


@_distance("dot", 3)
def dot(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """The sum of `x * y` (unlike `numpy.dot`, never a matrix product)."""
    return ops.reduce_sum(x * y, axes, keepdims)


@_distance("cosinedistance", 5)
def cosine_distance(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """One minus `cosine_similarity`."""
    return 1 - cosine_similarity(x, y, axes, keepdims)


@_distance("jaccarddistance", 6)
def jaccard_distance(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """One minus the sum of `min(x, y)` over the sum of `max(x, y)`."""
    shared = ops.reduce_sum(ops.minimum(x, y), axes, keepdims)
    return 1 - shared / ops.reduce_sum(ops.maximum(x, y), axes, keepdims)


def _unrounded(x: Value) -> Value:
    require(x, "bif")
    return x


@_distance("hammingdistance", 7, _unrounded)
def hamming_distance(x: Value, y: Value, axes: Axes, keepdims: bool) -> Value:
    """The fraction of the pairs that are unequal."""
    unequal = ops.cast(ops.not_equal(x, y), FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    return ops.reduce_mean(unequal, axes, keepdims)
