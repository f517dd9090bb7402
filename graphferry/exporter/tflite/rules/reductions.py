"""Ops that combine the elements along axes."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.exporter.late_binding import add_late_binding
from graphferry.exporter.tflite.rules.elementwise import from_order, in_order
from graphferry.exporter.tflite.target import int32, int32_vector, most_axes, node, to_tflite
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, is_float, is_integer
from graphferry.ops.rules import Axes, listed, normalize_axes


def _reduce(op_type: str, x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    if isinstance(axes, Value):
        return node(op_type, x, int32_vector(axes), keep_dims=keepdims)
    result = ops.reduced_type(x, axes, keepdims, x.dtype)
    if x.rank is None:
        vector = ops.arange(0, ops.rank_of(x), 1) if axes is None else listed(axes)
        return node(op_type, x, int32(vector), keep_dims=keepdims, result=result)
    if not (gone := normalize_axes(axes, x.rank)):
        return x
    if x.rank <= (most_axes(op_type) or x.rank):
        return node(op_type, x, int32(gone), keep_dims=keepdims, result=result)
    kept, sizes = [axis for axis in range(x.rank) if axis not in gone], ops.shape_of(x)
    lengths = [ops.reduce_prod(ops.gather(sizes, np.array(part, INT64))) for part in (kept, gone)]
    y = _reduce(op_type, ops.reshape(ops.transpose(x, [*kept, *gone]), lengths), 1, False)
    return ops.expand_dims(ops.reshape(y, [sizes[axis] for axis in kept]), gone if keepdims else ())


def _extreme(op_type: str, x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    if is_float(x.dtype) and 0 in (x.shape or ()):
        # LiteRT's extreme of nothing is the most distant finite number.
        shape = ops.shape_of(ops.reduce_sum(x, axes, keepdims))
        return ops.broadcast_to(
            ops.constant(-np.inf if op_type == "REDUCE_MAX" else np.inf, x.dtype), shape
        )
    if is_integer(x.dtype) and x.dtype.kind == "u" and x.dtype.itemsize in (2, 4):
        # The extreme of nothing has to be that of the narrow dtype.
        y = _reduce(op_type, ops.cast(x, INT64), axes, keepdims)
        return ops.cast(ops.clip(y, 0, np.iinfo(x.dtype).max), x.dtype)
    return from_order(_reduce(op_type, in_order(x), axes, keepdims), x.dtype)


@to_tflite(ops.reduce_mean)
def reduce_mean(x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    if is_float(x.dtype):
        return _reduce("MEAN", x, axes, keepdims)
    return ops.reduce_mean.expand([x], {"axes": axes, "keepdims": keepdims})


@to_tflite(ops.reduce_logsumexp)
def reduce_logsumexp(x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    y = ops.reduce_logsumexp.expand([ops.widened(x)], {"axes": axes, "keepdims": keepdims})
    return ops.cast(y, x.dtype)


def _position(op_type: str, x: Value, axis: int, keepdims: bool) -> Value:
    if (x := in_order(x)).dtype == INT64:
        # There is no kernel for int64, so the extremes are marked.
        extreme = ops.reduce_max if op_type == "ARG_MAX" else ops.reduce_min
        marks = ops.equal(x, extreme(x, axis, keepdims=True))
        return ops.argmax(int32(marks), axis, keepdims)
    result = ops.reduced_type(x, axis, False, INT64)
    y = node(op_type, x, int32(axis), output_type="INT64", result=result)
    return ops.expand_dims(y, axis) if keepdims else y


@to_tflite(ops.cumsum)
def cumsum(x: Value, axis: int | Value, exclusive: bool, reverse: bool) -> Value:
    axis = ops.scalar(int32(axis))
    return node("CUMSUM", x, axis, exclusive=exclusive, reverse=reverse, result=x)


@to_tflite(ops.cumprod)
def cumprod(x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """In order, since another grouping of floats may overflow where this one does not."""
    rows = ops.move_axis(ops.widened(x), axis, 0)

    def step(state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        product = [state[0] * row[0]]
        return product, state if exclusive else product

    ones = ops.broadcast_to(ops.constant(1, rows.dtype), ops.shape_of(rows)[1:])
    (products,) = ops.scan(step, [ones], [rows], reverse)[1]
    return ops.cast(ops.move_axis(ops.reshape(products, ops.shape_of(rows)), 0, axis), x.dtype)


to_tflite.rows(
    _reduce,
    {
        ops.reduce_sum: "SUM",
        ops.reduce_prod: "REDUCE_PROD",
        ops.reduce_any: "REDUCE_ANY",
        ops.reduce_all: "REDUCE_ALL",
    },
)
to_tflite.rows(_extreme, {ops.reduce_max: "REDUCE_MAX", ops.reduce_min: "REDUCE_MIN"})
to_tflite.rows(_position, {ops.argmax: "ARG_MAX", ops.argmin: "ARG_MIN"})
add_late_binding(to_tflite, {ops.transpose: "perm"})
