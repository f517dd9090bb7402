"""Ops that rank, search and choose."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import Inexpressible
from graphferry.exporter.tflite.rules.elementwise import in_order
from graphferry.exporter.tflite.target import int32, node, require_kernel, to_tflite
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, is_float


@to_tflite(ops.top_k)
def top_k(x: Value, k: Value, axis: int, largest: bool) -> tuple[Value, Value]:
    keys = rows = x if axis == -1 else ops.move_axis(x, axis, -1)
    keys = in_order(keys)
    if not largest:
        keys = -keys if is_float(x.dtype) else ops.bitwise_not(keys)
    shape = keys.shape and (*keys.shape[:-1], *(ops.scalar(k).entries() or ()))
    result = [TensorType(dtype, shape) for dtype in (keys.dtype, INT32)]
    values, indices = node("TOPK_V2", keys, ops.scalar(int32(k)), result=result)
    if keys is not rows:
        values = ops.gather(rows, indices, -1, batch_dims=rows.ndim - 1, wrap=False)
    if axis != -1:
        values, indices = (ops.move_axis(y, -1, axis) for y in (values, indices))
    return values, ops.cast(indices, INT64)


@to_tflite(ops.unique)
def unique(x: Value, axis: int, ascending: bool) -> tuple[Value, ...]:
    """By sorting, as the core does. UNIQUE takes only vectors, and finds NaN equal to anything."""
    slices = ops.move_axis(int32(x) if x.dtype == BOOL else ops.widened(x), axis, 0)
    count, width = ops.size_of(slices, 0), ops.reduce_prod(ops.shape_of(slices)[1:])
    rows, numbers = ops.reshape(slices, [count, width]), ops.arange(0, count, 1)

    def sorted_by(column: Value, order: Value) -> Value:
        keys = _take(ops.gather(rows, column, 1, wrap=False), order)
        if not is_float(keys.dtype):
            return _take(order, ops.argsort(keys))
        by_size = ops.argsort(ops.select(ops.is_nan(keys), 0, keys))
        by_kind = ops.argsort(int32(ops.is_nan(_take(keys, by_size))))
        return _take(order, _take(by_size, by_kind))

    if x.rank == 1:
        order = sorted_by(ops.constant(0, INT64), numbers)
    else:
        (order,) = ops.repeat(width, lambda n, order: [sorted_by(width - 1 - n, order)], [numbers])
    differs = ops.not_equal(
        _take(rows, order), _take(rows, _take(order, ops.maximum(numbers - 1, 0)))
    )
    is_new = ops.reduce_any(differs, 1) | ops.equal(numbers, 0)
    starts = ops.flatten(ops.nonzero(is_new))
    first, counts = _take(order, starts), ops.concat(starts, count[None])[1:] - starts
    inverse = _take(ops.cumsum(ops.cast(is_new, INT64)) - 1, ops.argsort(order))
    if not ascending:
        seen = ops.argsort(first)
        first, counts, inverse = (
            _take(first, seen),
            _take(counts, seen),
            _take(ops.argsort(seen), inverse),
        )
    return ops.gather(x, first, axis, wrap=False), first, inverse, counts


def _take(x: Value, indices: Value) -> Value:
    return ops.gather(x, indices, wrap=False)


@to_tflite(ops.non_max_suppression)
def non_max_suppression(
    boxes: Value, scores: Value, limit: Value, *bounds: Value, pairwise: bool
) -> tuple[Value, ...]:
    """The operator takes one class of one image, and pads what it chooses up to the limit."""
    if pairwise:
        raise Inexpressible("TFLite suppresses only by intersection over union")
    require_kernel("NON_MAX_SUPPRESSION_V5", boxes.dtype)
    max_overlap, min_score, sigma = map(ops.scalar, bounds)
    most = int32(ops.clip(ops.cast(ops.scalar(limit), INT64), 0, ops.size_of(scores, 2)))
    # It drops a box whose overlap equals the threshold, which the core keeps.
    threshold = max_overlap + ops.maximum(max_overlap * 2.0**-23, 1e-30)
    threshold = ops.select(sigma > 0, 1, ops.minimum(threshold, 1))
    classes = ops.size_of(scores, 1)

    def chosen(number: Value) -> list[Value]:
        image, label = number / classes, number % classes
        corners = _take(_take(boxes, image), label % ops.size_of(boxes, 1))
        result = [
            TensorType(INT32, (None,)),
            TensorType(scores.dtype, (None,)),
            TensorType(INT32, ()),
        ]
        inputs = (corners, _take(_take(scores, image), label), most, threshold, min_score, sigma)
        picks, final, count = node("NON_MAX_SUPPRESSION_V5", *inputs, result=result)
        picks = ops.cast(picks[:count], INT64)
        columns = [ops.broadcast_to(n, ops.shape_of(picks)) for n in (image, label)]
        return [ops.stack([*columns, picks], 1), final[:count]]

    if scores.dims[:2] == (1, 1):
        return tuple(chosen(ops.constant(0, INT64)))
    nothing = [np.zeros((0, 3), INT64), np.zeros(0, scores.dtype)]
    return ops.repeat(
        ops.size_of(scores, 0) * classes,
        lambda number, *found: list(map(ops.concat, found, chosen(number))),
        nothing,
    )
