"""Ops that rank, search and choose."""

from __future__ import annotations

from graphferry import ops
from graphferry.exporter.targets import only_if
from graphferry.exporter.tflite.rules.elementwise import in_order
from graphferry.exporter.tflite.rules.indexing import take
from graphferry.exporter.tflite.target import int32, node, to_tflite
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, STRING, is_float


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
        keys = take(ops.gather(rows, column, 1, wrap=False), order)
        if not is_float(keys.dtype):
            return take(order, ops.argsort(keys))
        by_size = ops.argsort(ops.select(ops.is_nan(keys), 0, keys))
        by_kind = ops.argsort(int32(ops.is_nan(take(keys, by_size))))
        return take(order, take(by_size, by_kind))

    if x.rank == 1:
        order = sorted_by(ops.constant(0, INT64), numbers)
    else:
        (order,) = ops.repeat(width, lambda n, order: [sorted_by(width - 1 - n, order)], [numbers])
    differs = ops.not_equal(take(rows, order), take(rows, take(order, ops.maximum(numbers - 1, 0))))
    is_new = ops.reduce_any(differs, 1) | ops.equal(numbers, 0)
    starts = ops.flatten(ops.nonzero(is_new))
    first, counts = take(order, starts), ops.concat(starts, count[None])[1:] - starts
    inverse = take(ops.cumsum(ops.cast(is_new, INT64)) - 1, ops.argsort(order))
    if not ascending:
        seen = ops.argsort(first)
        first, counts, inverse = (
            take(first, seen),
            take(counts, seen),
            take(ops.argsort(seen), inverse),
        )
    return ops.gather(x, first, axis, wrap=False), first, inverse, counts


@to_tflite(ops.find_sorted)
def find_sorted(keys: Value, queries: Value) -> Value:
    """LiteRT cannot order strings, but it can hash them and tell equal ones."""
    only_if(keys.dtype == STRING)
    if keys.is_constant and keys.known.size:
        return node("HASHTABLE_FIND", keys, queries, result=TensorType(INT64, queries.shape))
    places = ops.select(
        ops.equal(queries[..., None], keys), ops.arange(0, ops.size_of(keys), 1), -1
    )
    return ops.maximum(ops.reduce_max(places, -1), -1)
