"""TensorFlow's reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import INT64, DType, is_complex, is_float
from graphferry.mappings import tensorflow_op
from graphferry.ops.slices import as_real

REDUCTIONS = {
    "All": ops.reduce_all,
    "Any": ops.reduce_any,
    "Max": ops.reduce_max,
    "Mean": ops.reduce_mean,
    "Min": ops.reduce_min,
    "Prod": ops.reduce_prod,
}
ARG_REDUCTIONS = {"ArgMax": ops.argmax, "ArgMin": ops.argmin}
RUNNING_TOTALS = {
    "Cumsum": ops.cumsum,
    "Cumprod": ops.cumprod,
    "CumulativeLogsumexp": ops.cumlogsumexp,
}

# tf.math.count_nonzero is a Python function: graphs spell it NotEqual, Cast, Sum.
tensorflow_op.aliases["count_nonzero"] = ops.count_nonzero


def _axes(x: Value, axes: Value) -> Value | None:
    """`None` for range(rank(x)), which is how TensorFlow says "every axis" of an unknown rank."""
    if (counted := axes.made_by(ops.arange)) is None:
        return ops.flatten(axes)
    start, stop, step = counted.inputs
    for op in (ops.cast, ops.gather, ops.shape_of, ops.shape_of):
        if (node := stop.made_by(op)) is None:
            return axes
        stop = node.inputs[0]
    return None if stop is x and start.entries() == (0,) and step.entries() == (1,) else axes


def _reduction(op: Op) -> Callable[..., Value]:
    def mapping(x: Value, axes: Value, *, keep_dims: bool) -> Value:
        return op(x, _axes(x, axes), keep_dims)

    return mapping


@tensorflow_op("EuclideanNorm", op=ops.norm2)
def euclidean_norm(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    """In primitives, which can be exported even if the axes are only known at run time."""
    real = abs(x) if is_complex(x.dtype) else ops.widened(x)
    squares = ops.reduce_sum(real * real, _axes(x, axes), keep_dims)
    return ops.cast(ops.sqrt(as_real(squares)), x.dtype)


def _arg_reduction(op: Op) -> Callable[..., Value]:
    def mapping(x: Value, axis: Value, *, output_type: DType) -> Value:
        if is_float(x.dtype):
            # TensorFlow passes over NaN, where our ops stop at it.
            x = ops.select(ops.is_nan(x), -math.inf if op is ops.argmax else math.inf, x)
        return ops.cast(op(x, ops.scalar(axis)), output_type)

    return mapping


def _running_total(op: Op) -> Callable[..., Value]:
    def mapping(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
        return op(x, ops.scalar(axis), exclusive, reverse)

    return mapping


for table, make in (
    (REDUCTIONS, _reduction),
    (ARG_REDUCTIONS, _arg_reduction),
    (RUNNING_TOTALS, _running_total),
):
    for name, op in table.items():
        tensorflow_op(name, op=op)(make(op))


@tensorflow_op("Sum", op=ops.reduce_sum)
def reduce_sum(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    if (counted := _tested_for_zero(x)) is not None:
        return ops.count_nonzero(counted, _axes(x, axes), keep_dims)
    return ops.reduce_sum(x, _axes(x, axes), keep_dims)


def _tested_for_zero(x: Value) -> Value | None:
    """`y`, if `x` is `cast(y != 0, int64)`, or `cast(y, int64)` of a bool `y`."""
    cast = x.made_by(ops.cast)
    if cast is None or x.dtype != INT64 or cast.inputs[0].dtype != bool:
        return None
    test = cast.inputs[0].made_by(ops.not_equal)
    for tested, zero in (test.inputs, test.inputs[::-1]) if test else ():
        if zero.known is not None and zero.shape == () and not zero.setting().item():
            return tested
    return cast.inputs[0]
