"""Ops that read or write elements by position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.rules.elementwise import refuse_narrow_floats
from graphferry.exporter.onnx.rules.shapes import int64_vector
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.shared_forms import gathered_rows, row_numbers
from graphferry.exporter.targets import MissingKernel
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, STRING
from graphferry.ops.rules import normalize_axis


@to_onnx(ops.strided_slice)
def strided_slice(
    x: Value, starts: Value, stops: Value, steps: Value, axes: Sequence[int] | Value
) -> Value:
    starts, stops, steps, axes = map(int64_vector, (starts, stops, steps, axes))
    is_forward = steps.known is not None and (steps.known > 0).all()
    is_from_end = starts.known is not None and (starts.known == -1).all()
    if not is_forward and not (is_from_end and stops.known is not None and (stops.known < 0).all()):
        # Going backward, ONNX moves a start that is before the first element onto it, and
        # onnxruntime takes the greatest stop to mean "all the way".
        sizes = ops.gather(ops.shape_of(x), axes)
        stops = ops.select((steps < 0) & (starts < -sizes), sizes, ops.minimum(stops, sizes))
    return node("Slice", x, starts, stops, axes, steps)


def _index(indices: Value) -> Value:
    return indices if indices.dtype == INT32 else ops.cast(indices, INT64)


@to_onnx(ops.gather)
def gather(x: Value, indices: Value, axis: int, batch_dims: int, wrap: bool) -> Value:
    if x.dtype == STRING and x.rank != 1:
        # onnxruntime copies only the first string of each slice, so they are picked one by one.
        places = ops.reshape(ops.arange(0, ops.size_of(x), 1), ops.shape_of(x))
        places = ops.gather(ops.ensure_shape(places, x.shape), indices, axis, batch_dims)
        return ops.gather(ops.flatten(x), places)
    if not batch_dims:
        return node("Gather", x, _index(indices), axis=axis)
    axis, rank = normalize_axis(axis, x.ndim), indices.ndim
    picked = ops.gather_nd(ops.move_axis(x, axis, batch_dims), indices[..., None], batch_dims)
    between = range(rank, rank + axis - batch_dims)
    order = [*range(batch_dims), *between, *range(batch_dims, rank)]
    return ops.transpose(picked, [*order, *range(len(order), picked.ndim)])


@to_onnx(ops.gather_nd)
def gather_nd(x: Value, indices: Value, batch_dims: int, wrap: bool) -> Value:
    indices = ops.cast(indices, INT64)
    if indices.shape and indices.shape[-1] and not batch_dims and x.dtype != STRING:
        return node("GatherND", x, indices)
    # GatherND wants at least one coordinate, and in onnxruntime a batch that is not empty.
    return gathered_rows(x, indices, batch_dims)


@to_onnx(ops.gather_elements)
def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return node("GatherElements", x, _index(indices), axis=axis)


@to_onnx(ops.scatter_nd)
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str, wrap: bool) -> Value:
    shape, depth = ops.shape_of(x), ops.size_of(indices, -1)
    rows, count = row_numbers(ops.cast(indices, INT64), shape[:depth])
    rows, width = ops.flatten(rows), ops.reduce_prod(shape[depth:])
    table, updates = (
        ops.reshape(x, [count, width]),
        ops.reshape(updates, [ops.size_of(rows), width]),
    )
    if reduction == "update":
        return ops.reshape(_replaced(table, rows, updates), shape)
    if x.dtype in (BOOL, STRING):
        raise MissingKernel("ONNX combines only numbers in a scatter")
    refuse_narrow_floats(x)
    # Not ScatterND, in which onnxruntime's threads race over duplicate indices.
    rows = ops.broadcast_to(rows[:, None], ops.shape_of(updates))
    return ops.reshape(_combined(table, rows, updates, reduction), shape)


def _combined(x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    return node("ScatterElements", x, indices, updates, reduction=reduction, result=x)


def _replaced(table: Value, rows: Value, updates: Value) -> Value:
    may_repeat = rows.known is None or len(np.unique(rows.known)) < rows.known.size
    if may_repeat and rows.shape != (1,):
        # ONNX leaves open which of several updates wins, so each becomes a copy of the last.
        order = ops.arange(0, ops.size_of(rows), 1)
        unwritten = ops.broadcast_to(0, [ops.size_of(table, 0)])
        updates = ops.gather(updates, ops.gather(_combined(unwritten, rows, order, "max"), rows))
    return node("ScatterND", table, rows[:, None], updates, result=table)


@to_onnx(ops.nonzero)
def nonzero(x: Value) -> Value:
    marks = ops.is_nonzero(x)
    if x.rank:
        return ops.transpose(
            node("NonZero", marks, result=TensorType(INT64, (x.rank, None))), (1, 0)
        )
    # Runtimes disagree about a scalar, so it gets an axis whose coordinate is then dropped.
    return ops.transpose(node("NonZero", marks[None], result=INT64), (1, 0))[:, 1:]
