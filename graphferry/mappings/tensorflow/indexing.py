"""TensorFlow's ops that read, write or move elements by position."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Shape, Value
from graphferry.graph.dtypes import INT64, DType, highest, is_float, lowest
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.shapes import strided_slice

TENSOR_SCATTERS = {
    "ScatterNdNonAliasingAdd": "add",
    "TensorScatterAdd": "add",
    "TensorScatterMax": "max",
    "TensorScatterMin": "min",
    "TensorScatterUpdate": "update",
}

tensorflow_op.renames({"Where": ops.nonzero})


@tensorflow_op("Gather", ignores=["validate_indices"])
def gather(x: Value, indices: Value) -> Value:
    return ops.gather(x, indices, wrap=False)


@tensorflow_op("GatherV2", op=ops.gather)
def gather_v2(x: Value, indices: Value, axis: Value, *, batch_dims: int) -> Value:
    if batch_dims < 0:
        batch_dims += indices.ndim
    if batch_dims and axis.known is not None:
        position = axis.known.item()
        if not 0 < batch_dims <= (position + x.ndim if position < 0 else position):
            raise GraphFerryError(f"batch_dims={batch_dims} does not fit axis {position}")
    return ops.gather(x, indices, ops.scalar(axis), batch_dims, wrap=False)


def _ignores_bad_indices(policy: str) -> bool:
    options = {"": False, "DEFAULT": False, "ERROR": False, "IGNORE": True}
    return choice(policy, options, "bad_indices_policy")


def _inside(x: Value, indices: Value) -> Value:
    """The places in `indices` whose coordinates lie inside `x`."""
    indices, sizes = ops.cast(indices, INT64), ops.shape_of(x)[: ops.size_of(indices, -1)]
    return ops.nonzero(ops.reduce_all((indices >= 0) & (indices < sizes), -1))


@tensorflow_op("GatherNd", op=ops.gather_nd)
def gather_nd(x: Value, indices: Value, *, bad_indices_policy: str) -> Value:
    if not _ignores_bad_indices(bad_indices_policy):
        return ops.gather_nd(x, indices, wrap=False)
    places, sizes = _inside(x, indices), ops.shape_of(indices)
    shape = ops.concat(sizes[:-1], ops.shape_of(x)[sizes[-1] :])
    found = ops.gather_nd(x, ops.gather_nd(indices, places))
    return ops.scatter_nd(ops.broadcast_to(ops.zero(x.dtype), shape), places, found)


def identity_of(reduction: str, dtype: DType) -> Any:
    """The update that changes nothing."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    return lowest(dtype) if reduction == "max" else highest(dtype)


def _without_nan(updates: Value, reduction: str) -> Value:
    """In a scatter, an update that is NaN never replaces a running maximum or minimum."""
    if reduction not in ("max", "min") or not is_float(updates.dtype):
        return updates
    return ops.select(ops.is_nan(updates), identity_of(reduction, updates.dtype), updates)


def scatter(x: Value, indices: Value, updates: Value, reduction: str, policy: str = "") -> Value:
    """`ops.scatter_nd` under one of TensorFlow's policies for indices that are out of range."""
    if _ignores_bad_indices(policy):
        places = _inside(x, indices)
        indices, updates = ops.gather_nd(indices, places), ops.gather_nd(updates, places)
    return ops.scatter_nd(x, indices, _without_nan(updates, reduction), reduction, wrap=False)


def _tensor_scatter(reduction: str) -> Callable[..., Value]:
    def mapping(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str) -> Value:
        return scatter(x, indices, updates, reduction, bad_indices_policy)

    return mapping


for name, reduction in TENSOR_SCATTERS.items():
    tensorflow_op(name)(_tensor_scatter(reduction))


@tensorflow_op("TensorScatterSub")
def scatter_sub(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str) -> Value:
    return scatter(x, indices, -updates, "add", bad_indices_policy)


@tensorflow_op("ScatterNd")
def scatter_nd(indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str) -> Value:
    return scatter(empty(shape, dtype=updates.dtype), indices, updates, "add", bad_indices_policy)


def _write_rows(x: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """Unlike any other index of TensorFlow's, these row numbers wrap around."""
    rows = ops.cast(rows, INT64) % ops.size_of(x, 0)
    return ops.scatter_nd(x, ops.expand_dims(rows, -1), updates, reduction)


@tensorflow_op("InplaceUpdate")
def inplace_update(x: Value, rows: Value, updates: Value) -> Value:
    return _write_rows(x, rows, updates, "update")


@tensorflow_op("InplaceAdd")
def inplace_add(x: Value, rows: Value, updates: Value) -> Value:
    return _write_rows(x, rows, updates, "add")


@tensorflow_op("InplaceSub")
def inplace_sub(x: Value, rows: Value, updates: Value) -> Value:
    return _write_rows(x, rows, -updates, "add")


@tensorflow_op("Empty", ignores=["init"])
def empty(shape: Value, *, dtype: DType) -> Value:
    return ops.broadcast_to(ops.zero(dtype), shape)


@tensorflow_op("ParallelConcat")
def parallel_concat(parts: list[Value], *, shape: Shape) -> Value:
    return ops.ensure_shape(ops.concat(*parts), shape)


@tensorflow_op("OneHot", op=ops.one_hot)
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    return ops.one_hot(indices, ops.scalar(depth), ops.scalar(on), ops.scalar(off), axis)


def _per_axis(x: Value, axes: Value, amounts: Value) -> Value:
    """For each axis of `x`, the total of the `amounts` given for it."""
    return ops.scatter_nd([0] * x.ndim, ops.reshape(axes, [-1, 1]), amounts, "add")


@tensorflow_op("ReverseV2")
def reverse(x: Value, axes: Value) -> Value:
    if x.rank is None:
        return ops.reverse(x, axes.static("the axes to reverse, in a tensor of unknown rank,"))
    times = _per_axis(x, axes, ops.full_like(axes, 1, INT64))
    ops.check(times <= 1, message="an axis is given more than once")
    if axes.known is not None:
        return ops.reverse(x, axes.known.tolist())
    return ops.ensure_shape(x[tuple(slice(None, None, step) for step in 1 - 2 * times)], x.shape)


@tensorflow_op("ReverseSequence", op=ops.reverse_sequence)
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    return ops.reverse_sequence(x, lengths, seq_dim, batch_dim)


@tensorflow_op("Roll")
def roll(x: Value, shifts: Value, axes: Value) -> Value:
    shifts = ops.flatten(ops.cast(shifts, INT64))
    if axes.known is None:
        shifts, axes = _per_axis(x, axes, shifts), ops.constant(list(range(x.ndim)))
    for axis, shift in zip(axes.known.flat, ops.reshape(shifts, [axes.known.size]), strict=True):
        x = ops.roll(x, shift, int(axis))
    return x


@tensorflow_op("BroadcastArgs")
def broadcast_args(first: Value, second: Value) -> Value:
    rank = ops.maximum(ops.size_of(first), ops.size_of(second))
    a, b = (ops.pad(sizes, [[rank - ops.size_of(sizes), 0]], 1) for sizes in (first, second))
    fits = ops.equal(a, b) | ops.equal(a, 1) | ops.equal(b, 1)
    ops.check(fits, first, second, message="the shapes do not broadcast:")
    return ops.select(ops.equal(a, 1), b, a)


@tensorflow_op("InvertPermutation")
def invert_permutation(x: Value) -> Value:
    inverse = ops.invert_permutation(x)
    ops.check(inverse >= 0, x, message="not a permutation:")
    return ops.cast(inverse, x.dtype)


@tensorflow_op("LinSpace")
def linspace(start: Value, stop: Value, count: Value) -> Value:
    ops.check(count > 0, message="the number of points must be positive")
    steps = ops.arange(0, count, 1)
    last = ops.maximum(count - 1, 1)
    step = (stop - start) / ops.cast(last, start.dtype)
    points = ops.select(steps < last, start + step * ops.cast(steps, start.dtype), stop)
    return ops.select(steps > 0, points, start)


@tensorflow_op("DynamicPartition")
def dynamic_partition(data: Value, partitions: Value, *, num_partitions: int) -> list[Value]:
    fits = (partitions >= 0) & (partitions < num_partitions)
    ops.check(fits, message="a partition number is out of range")
    data = _labelled_rows(data, partitions)
    numbers = ops.flatten(partitions)
    return [ops.gather_nd(data, ops.nonzero(ops.equal(numbers, n))) for n in range(num_partitions)]


def _labelled_rows(data: Value, labels: Value) -> Value:
    """`data` with one row for each of `labels`, whose shape its own must start with."""
    shape, rank = ops.shape_of(data), ops.rank_of(labels)
    fits = ops.equal(shape[:rank], ops.shape_of(labels))
    ops.check(fits, message="the shape of the data must start with that of its indices")
    if labels.rank == 1:
        return data
    return ops.reshape(data, ops.concat(ops.integers([ops.size_of(labels)]), shape[rank:]))


@tensorflow_op("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(indices: list[Value], data: list[Value]) -> Value:
    rows, ids = (
        ops.concat(*map(_labelled_rows, data, indices)),
        ops.concat(*map(ops.flatten, indices)),
    )
    blank = ops.filled_rows(ops.zero(rows.dtype), ops.segment_count(ids), rows, ids)
    return scatter(blank, ops.expand_dims(ids, -1), rows, "update")


@tensorflow_op("Reverse", limits="The axes must be constant.")
def reverse_flagged(x: Value, flags: Value) -> Value:
    chosen = flags.static("the axes to reverse")
    return ops.reverse(
        ops.ensure_rank(x, len(chosen)), [n for n, flag in enumerate(chosen) if flag]
    )


@tensorflow_op("UnravelIndex")
def unravel_index(positions: Value, sizes: Value) -> Value:
    wide, sizes = ops.cast(positions, INT64), ops.cast(ops.ensure_rank(sizes, 1), INT64)
    ops.check(sizes > 0, sizes, message="the sizes must be positive:")
    ops.check((wide >= 0) & (wide < ops.reduce_prod(sizes)), message="an index is out of range")
    return ops.cast(ops.move_axis(ops.unravel_positions(wide, sizes), -1, 0), positions.dtype)


@tensorflow_op("TensorStridedSliceUpdate")
def assign_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    update: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    places = strided_slice(
        ops.reshape(ops.arange(0, ops.size_of(x), 1), ops.shape_of(x)),
        *(begin, end, strides),
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    update = ops.reshape(ops.broadcast_to(update, ops.shape_of(places)), [ops.size_of(places)])
    flat = ops.scatter_nd(ops.flatten(x), ops.flatten(places)[:, None], update)
    return ops.reshape(flat, ops.shape_of(x))


def _require_same_axes(source: str, target: str) -> None:
    if len(source) not in (4, 5) or sorted(set(source)) != sorted(target):
        raise GraphFerryError(f"{source!r} and {target!r} are not two orders of 4 or 5 axes")


@tensorflow_op("DataFormatDimMap")
def map_axes(axes: Value, *, src_format: str, dst_format: str) -> Value:
    _require_same_axes(src_format, dst_format)
    table = ops.constant([*map(dst_format.index, src_format)], axes.dtype)
    return ops.gather(table, axes % len(src_format))


@tensorflow_op("DataFormatVecPermute", limits="The length of the vector must be known.")
def permute_sizes(x: Value, *, src_format: str, dst_format: str) -> Value:
    """A vector that is shorter by two holds only the spatial axes."""
    _require_same_axes(src_format, dst_format)
    count = ops.size_of(x, 0).static("the length of the vector")
    if count == len(src_format) - 2:
        src_format, dst_format = (re.sub("[NC]", "", text) for text in (src_format, dst_format))
    if count != len(src_format):
        raise GraphFerryError(f"{x.type} does not have an entry for each axis of {src_format}")
    return ops.gather(x, [*map(src_format.index, dst_format)])
