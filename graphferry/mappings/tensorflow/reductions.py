"""TensorFlow's reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import INT64, DType, is_complex, is_float
from graphferry.mappings import tensorflow_op
from graphferry.ops.slices import as_real
from graphferry.passes.patterns import Call, Named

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

_RANK = Call(ops.cast, Call(ops.gather, Call(ops.shape_of, Call(ops.shape_of, "x")), "index"))
_EVERY_AXIS = Call(ops.arange, 0, _RANK, 1)
_ZERO = Named("zero").where(
    lambda x: x.known is not None and x.shape == () and not x.setting().item()
)
_FLAGS = Call(ops.not_equal, "x", _ZERO) | Named("x").where(lambda x: x.dtype == bool)
_NONZERO = Call(ops.cast, _FLAGS, dtype=INT64)


def _axes(x: Value, axes: Value) -> Value | None:
    """`None` for range(rank(x)), which is how TensorFlow says "every axis" of an unknown rank."""
    found = _EVERY_AXIS.first(axes)
    return None if found and found["x"] is x else ops.flatten(axes)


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
    if found := _NONZERO.first(x):
        return ops.count_nonzero(found["x"], _axes(x, axes), keep_dims)
    return ops.reduce_sum(x, _axes(x, axes), keep_dims)
