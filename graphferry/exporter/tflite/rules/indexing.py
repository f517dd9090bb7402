"""Ops that read or write elements by position."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.exporter.shared_forms import gathered_rows, row_numbers
from graphferry.exporter.targets import MissingKernel, Site
from graphferry.exporter.tflite.rules.shapes import as_bits, by_position
from graphferry.exporter.tflite.target import has_kernel, int32, node, to_tflite
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import BOOL, FLOAT32, INT32, INT64, STRING, dtype_name, is_narrow_float
from graphferry.ops.rules import normalize_axis

_FAR = 2**30
"""A bound beyond any axis, which leaves LiteRT's int32 arithmetic some room."""
_COMBINERS = {
    "add": (ops.add, "UNSORTED_SEGMENT_SUM"),
    "mul": (ops.multiply, "UNSORTED_SEGMENT_PROD"),
    "min": (ops.minimum, "UNSORTED_SEGMENT_MIN"),
    "max": (ops.maximum, "UNSORTED_SEGMENT_MAX"),
}


@to_tflite(ops.strided_slice)
def strided_slice(
    x: Value, starts: Value, stops: Value, steps: Value, axes: Sequence[int] | Value, *, site: Site
) -> Value:
    bounds = [ops.flatten(ops.cast(vector, INT64)) for vector in (starts, stops, steps)]
    if x.rank is not None and not isinstance(axes, Value):
        axes = [normalize_axis(axis, x.rank) for axis in axes]
        if all(vector.is_constant for vector in bounds):
            rows = zip(*(vector.known.tolist() for vector in bounds), strict=True)
            return _fixed_slice(x, dict(zip(axes, rows, strict=True)), site)
        places = ops.constant([axes.index(n) + 1 if n in axes else 0 for n in range(x.rank)], INT64)
    else:
        rank, given = ops.rank_of(x), ops.cast(axes, INT64) if isinstance(axes, Value) else axes
        matches = ops.equal(ops.arange(0, rank, 1)[:, None], given % rank)
        places = ops.reduce_sum(
            ops.select(matches, ops.arange(1, ops.size_of(bounds[0]) + 1, 1), 0), 1
        )
    vectors = [
        ops.gather(ops.concat(int32([whole]), int32(ops.clip(v, -_FAR, _FAR))), places, wrap=False)
        for whole, v in zip((0, _FAR, 1), bounds, strict=True)
    ]
    return node("STRIDED_SLICE", x, *vectors, result=site.result)


def _fixed_slice(x: Value, bounds: dict[int, tuple[int, ...]], site: Site) -> Value:
    rows, end_mask = [], 0
    for axis, size in enumerate(x.dims):
        start, stop, step = (max(-_FAR, min(n, _FAR)) for n in bounds.get(axis, (0, _FAR, 1)))
        if size is not None:
            start, stop, step = slice(start, stop, step).indices(size)
            start, stop = (-_FAR if n < 0 else n for n in (start, stop))
        if step > 0 and stop == 0:
            start = stop = 1  # XNNPACK takes a stop of 0 to mean the end.
        if step > 0 and stop == _FAR:
            stop, end_mask = 0, end_mask | 1 << axis
        rows.append((start, stop, step))
    vectors = map(int32, zip(*rows, strict=True))
    return node("STRIDED_SLICE", x, *vectors, end_mask=end_mask, result=site.result)


def take(x: Value, indices: Value) -> Value:
    """The rows of `x` at positions that are known not to be negative."""
    return ops.gather(x, indices, wrap=False)


def _positions(indices: Value, sizes: Value, wrap: bool) -> Value:
    """`indices` as LiteRT takes them, which is never negative."""
    indices = indices if indices.dtype == INT32 else ops.cast(indices, INT64)
    if not wrap or (indices.is_constant and (indices.known >= 0).all()):
        return indices
    return ops.select(indices < 0, indices + ops.cast(sizes, indices.dtype), indices)


@to_tflite(ops.gather)
def gather(
    x: Value, indices: Value, axis: int, batch_dims: int, wrap: bool, *, site: Site
) -> Value:
    if as_bits("GATHER", x.dtype):
        return ops.bitcast(
            ops.gather(ops.bitcast(x, INT64), indices, axis, batch_dims, wrap), x.dtype
        )
    if x.dtype == STRING and x.rank != 1:
        # LiteRT copies only the first string of each slice.
        return by_position(x, lambda places: ops.gather(places, indices, axis, batch_dims, wrap))
    indices = _positions(indices, ops.size_of(x, axis), wrap)
    is_row = x.dtype == FLOAT32 and indices.is_constant and indices.rank == 0 and x.shape
    if is_row and 0 <= (at := int(indices.known)) < (x.dims[axis] or 0):
        # Delegates take slices, but no GATHER.
        return ops.squeeze(ops.slice_axis(x, axis, at, at + 1), axis)
    if x.rank is not None:
        axis = normalize_axis(axis, x.rank)
    return node("GATHER", x, indices, axis=axis, batch_dims=batch_dims, result=site.result)


@to_tflite(ops.gather_nd)
def gather_nd(x: Value, indices: Value, batch_dims: int, wrap: bool, *, site: Site) -> Value:
    shape, depth = ops.shape_of(x), batch_dims + ops.size_of(indices, -1)
    is_plain = indices.shape and indices.shape[-1] and x.shape and 0 not in x.shape
    if is_plain and not batch_dims and has_kernel("GATHER_ND", x.dtype):
        return node("GATHER_ND", x, _positions(indices, shape[:depth], wrap), result=site.result)
    return gathered_rows(x, indices, batch_dims)


@to_tflite(ops.scatter_nd)
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str, wrap: bool) -> Value:
    if reduction != "update" and (x.dtype in (BOOL, STRING) or is_narrow_float(x.dtype)):
        raise MissingKernel(f"LiteRT has no scatter that combines {dtype_name(x.dtype)}")
    shape, depth = ops.shape_of(x), ops.size_of(indices, -1)
    rows, count = row_numbers(ops.cast(indices, INT64), shape[:depth])
    rows, width = ops.flatten(int32(rows)), ops.reduce_prod(shape[depth:])
    table = ops.reshape(x, [count, width])
    updates = ops.reshape(updates, [ops.size_of(rows), width])
    return ops.reshape(_scattered(table, rows, updates, reduction), shape)


def _scattered(table: Value, rows: Value, updates: Value, reduction: str) -> Value:
    count = ops.size_of(table, 0)
    if reduction == "update" and rows.shape == (1,) and table.dims[0]:
        return with_rows(table, rows[0], updates)
    # For each row of the table, the number of its last update. It is negative if there is none.
    last = _by_segment(
        "UNSORTED_SEGMENT_MAX", int32(ops.arange(0, ops.size_of(rows), 1)), rows, count
    )
    if reduction == "update":
        sources = ops.select(last < 0, ops.arange(0, count, 1), count + ops.cast(last, INT64))
        return ops.gather(ops.concat(table, updates), sources, wrap=False)
    if reduction == "add" and table.dtype == INT64:
        sizes = int32(ops.shape_of(table))
        return table + node("SCATTER_ND", rows[:, None], updates, sizes, result=table)
    combine, op_type = _COMBINERS[reduction]
    if has_kernel(op_type, table.dtype):
        combined = combine(table, _by_segment(op_type, updates, rows, count))
        return (
            combined
            if reduction in ("add", "mul")
            else ops.select(last[:, None] < 0, table, combined)
        )

    def step(number: Value, table: Value) -> list[Value]:
        row, update = (ops.gather(x, number[None], wrap=False) for x in (rows, updates))
        return [
            _scattered(table, row, combine(ops.gather(table, row, wrap=False), update), "update")
        ]

    return ops.repeat(ops.size_of(rows), step, [table])[0]


def _by_segment(op_type: str, data: Value, ids: Value, count: Value) -> Value:
    result = TensorType(data.dtype, (*(count.entries() or ()), *data.dims[1:]))
    return node(op_type, data, ids, int32(count)[None], result=result)


def with_rows(x: Value, first: Value, rows: Value) -> Value:
    """`x` with `rows` in place of its own, from the position `first` on."""
    starts = ops.concat(int32(first)[None], int32([0] * (x.ndim - 1)))
    return node("DYNAMIC_UPDATE_SLICE", x, rows, starts, result=x)


@to_tflite(ops.nonzero)
def nonzero(x: Value, *, site: Site) -> Value:
    marks = ops.is_nonzero(x)
    if x.rank:
        return node("WHERE", marks, result=site.result)
    # WHERE takes no scalar, so it gets an axis whose coordinate is then dropped.
    columns = None if x.rank is None else 1
    return node("WHERE", marks[None], result=TensorType(INT64, (None, columns)))[:, 1:]
