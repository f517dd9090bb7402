"""Slices at computed places, gathers and scatters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import BOOL, INT32, INT64
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import (
    Ints,
    Sizes,
    entries_of,
    inverse,
    is_same,
    other_axes,
    positions,
    product,
    reshaped,
    sizes_of,
)
from graphferry.mappings.stablehlo.functions import ELEMENTWISE_ONLY, ScalarFunction, shaped_like
from graphferry.mappings.stablehlo.site import Site

_SCATTERS: dict[Op | None, str] = {
    ops.add: "add",
    ops.subtract: "add",
    ops.multiply: "mul",
    ops.maximum: "max",
    ops.minimum: "min",
    ops.boolean_or: "max",
    ops.boolean_and: "min",
}


class GatherAxes(NamedTuple):
    offset_dims: Ints = ()
    collapsed_slice_dims: Ints = ()
    operand_batching_dims: Ints = ()
    start_indices_batching_dims: Ints = ()
    start_index_map: Ints = ()
    index_vector_dim: int = 0


class ScatterAxes(NamedTuple):
    update_window_dims: Ints = ()
    inserted_window_dims: Ints = ()
    input_batching_dims: Ints = ()
    scatter_indices_batching_dims: Ints = ()
    scattered_dims_to_operand_dims: Ints = ()
    index_vector_dim: int = 0


def _signed(index: Value) -> Value:
    if index.dtype == np.uint64:
        index = ops.minimum(index, 2**62)
    return ops.cast(index, INT64)


def _room(size: Any, length: Any) -> Any:
    """The last place at which a slice of `length` can start."""
    room = size - length
    fits = ops.constant(min(room, length) >= 0) if isinstance(room, int) else room >= 0
    ops.check(fits, length, message="an axis cannot hold a slice of length")
    return room


def _clamped(start: Value, room: Any) -> Value:
    """XLA moves a slice that would reach outside its tensor back in."""
    if start.dtype == INT32 and isinstance(room, int) and room < 2**31:
        return ops.clip(start, 0, room)
    return ops.clip(_signed(start), 0, room)


def _coordinates(starts: Sequence[Value], window: Sizes) -> Value:
    """Those of each element of each window, as [*batch, *window, coordinates].

    Each of `starts` broadcasts to the batch. A length of None in `window` adds no axis.
    """
    lengths = [length for length in window if length is not None]
    columns, axis = [], 0
    for start, length in zip(starts, window, strict=True):
        column = ops.expand_dims(_signed(start), range(-len(lengths), 0))
        if length is not None:
            column = (
                column if is_same(length, 1) else column + positions(length, axis, len(lengths))
            )
            axis += 1
        columns.append(column)
    if len(columns) > 1:
        # The sum has the shape that all of them broadcast to.
        shape = ops.shape_of(sum(columns[1:], columns[0]))
        columns = [ops.broadcast_to(column, shape) for column in columns]
    return ops.stack(columns, -1)


def slice_at(x: Value, starts: Sequence[Value], lengths: Sizes) -> Value:
    for axis, (size, start, length) in enumerate(zip(sizes_of(x), starts, lengths, strict=True)):
        if is_same(room := _room(size, length), 0):
            continue
        start = _clamped(start, room)
        if start.known is not None or not isinstance(length, int):
            x = ops.slice_axis(x, axis, _signed(start), _signed(start) + length)
        else:
            # Unlike a slice, a gather has a shape that is known.
            x = ops.gather(x, start + np.arange(length, dtype=start.dtype), axis)
    return x


def updated_at(x: Value, update: Value, starts: Sequence[Value]) -> Value:
    lengths = sizes_of(update := ops.ensure_rank(update, len(starts)))
    rooms = [_room(*pair) for pair in zip(sizes_of(x), lengths, strict=True)]
    # Scatter along the leading axes, as far as the last one that the update does not fill.
    depth = max((axis + 1 for axis, room in enumerate(rooms) if not is_same(room, 0)), default=0)
    if not depth:
        return update
    starts = [_clamped(*pair) for pair in zip(starts[:depth], rooms, strict=False)]
    return ops.scatter_nd(x, _coordinates(starts, lengths[:depth]), update)


@stablehlo_op("stablehlo.dynamic_slice")
def dynamic_slice(x: Value, *starts: Value, slice_sizes: Ints) -> Value:
    return slice_at(x, starts, slice_sizes)


@stablehlo_op("stablehlo.dynamic_update_slice")
def dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    return updated_at(x, update, starts)


def _starts(indices: Value, vector_axis: int, depth: int, batching_axes: Ints) -> list[Value]:
    """Each coordinate of the starts of a gather or a scatter, as a tensor that broadcasts to the batch.

    Each of `batching_axes` adds a coordinate: the start's own position on that axis.
    """
    made = indices.made_by(ops.expand_dims)
    if vector_axis == indices.ndim:
        columns = [indices]
    elif depth == 1 and made and made.attrs["axes"] == (vector_axis,):
        columns = [made.inputs[0]]
    elif depth == 1:
        columns = [ops.squeeze(indices, vector_axis)]
    else:
        columns = [ops.gather(indices, at, vector_axis) for at in range(depth)]
    sizes, rank = sizes_of(indices), indices.ndim - (vector_axis < indices.ndim)
    own = [positions(sizes[axis], axis - (axis > vector_axis), rank) for axis in batching_axes]
    return [*columns, *own]


def _batch_of(indices: Value, vector_axis: int) -> list[Any]:
    return [size for axis, size in enumerate(sizes_of(indices)) if axis != vector_axis]


def general_gather(x: Value, indices: Value, lengths: Sizes, n: GatherAxes) -> Value:
    indexed, batch = (
        [*n.start_index_map, *n.operand_batching_dims],
        _batch_of(indices, n.index_vector_dim),
    )
    whole, sizes = other_axes(x.ndim, indexed), sizes_of(x)
    kept = other_axes(x.ndim, n.collapsed_slice_dims, n.operand_batching_dims)
    if len(n.offset_dims) != len(kept):
        raise GraphFerryError(f"offset_dims must place {len(kept)} axes")
    depth = len(n.start_index_map)
    starts = _starts(indices, n.index_vector_dim, depth, n.start_indices_batching_dims)
    for at, axis in enumerate(n.start_index_map):
        starts[at] = _clamped(starts[at], _room(sizes[axis], lengths[axis]))
    for axis in whole:
        if not is_same(_room(sizes[axis], lengths[axis]), 0):
            x = ops.slice_axis(x, axis, 0, lengths[axis])
    window = [lengths[axis] if axis in kept else None for axis in indexed]
    # `labels` names each axis of `y`: by the axis of `x` that it comes from, or as one of the batch.
    batch_labels = list(range(x.ndim, x.ndim + len(batch)))
    picked = [*batch_labels, *(axis for axis in indexed if axis in kept)]
    if depth == len(indexed) == 1:
        (axis,), (places,) = indexed, starts
        if window[0] is not None:
            places = _signed(places)[..., None] + ops.arange(0, window[0], 1)
        y, labels = ops.gather(x, places, axis), [*whole[:axis], *picked, *whole[axis:]]
    else:
        x, labels = ops.transpose(x, [*indexed, *whole]), [*picked, *whole]
        if not depth:
            # An axis of length 1 gives the batch a coordinate that spans it.
            x, starts, window = x[None], [ops.broadcast_to(0, batch), *starts], [None, *window]
        y = ops.gather_nd(x, _coordinates(starts, window))
    y = ops.squeeze(y, [labels.index(axis) for axis in whole if axis not in kept])
    labels = [label for label in labels if label in kept or label in batch_labels]
    places_of = dict(
        zip(
            [*kept, *batch_labels],
            [*n.offset_dims, *other_axes(y.ndim, n.offset_dims)],
            strict=True,
        )
    )
    return ops.transpose(y, inverse([places_of[label] for label in labels]))


@stablehlo_op("stablehlo.gather", ignores=["indices_are_sorted"])
def gather(
    x: Value, indices: Value, *, dimension_numbers: Mapping[str, Any], slice_sizes: Ints
) -> Value:
    return general_gather(x, indices, slice_sizes, GatherAxes(**dimension_numbers))


@stablehlo_op("stablehlo.dynamic_gather", ignores=["indices_are_sorted"])
def dynamic_gather(
    x: Value, indices: Value, sizes: Value, *, dimension_numbers: Mapping[str, Any]
) -> Value:
    return general_gather(x, indices, entries_of(sizes, x.ndim), GatherAxes(**dimension_numbers))


@stablehlo_op("stablehlo.torch_index_select")
def index_select(x: Value, indices: Value, *, dim: int, batch_dims: int) -> Value:
    return ops.gather(x, _clamped(indices, sizes_of(x)[dim] - 1), dim, batch_dims)


def _combined(
    xs: Sequence[Value],
    places: Value,
    updates: Sequence[Value],
    combine: ScalarFunction,
    is_unique: bool,
) -> Sequence[Value]:
    """`xs`, with the slices at `places` combined with `updates`, one after another."""
    if combine.graph.outputs == combine.arguments[len(xs) :]:
        return [ops.scatter_nd(x, places, new) for x, new in zip(xs, updates, strict=True)]
    if (op := combine.binary_op) in _SCATTERS:
        (x,), (new,) = xs, updates
        dtype, new = INT32 if x.dtype == BOOL else x.dtype, -new if op is ops.subtract else new
        y = ops.scatter_nd(ops.cast(x, dtype), places, ops.cast(new, dtype), _SCATTERS[op])
        return [ops.cast(y, x.dtype)]

    def update(xs: Sequence[Value], places: Value, updates: Sequence[Value]) -> list[Value]:
        ys = combine(*(ops.gather_nd(x, places) for x in xs), *updates)
        pairs = zip(xs, ys, strict=True)
        return [ops.scatter_nd(x, places, shaped_like(y, updates[0])) for x, y in pairs]

    if is_unique:
        return update(xs, places, updates)
    *leading, depth = sizes_of(places)
    places = reshaped(places, [count := product(leading), depth])
    rows = [reshaped(new, [count, *sizes_of(new)[len(leading) :]]) for new in updates]

    def step(at: Value, *xs: Value) -> list[Value]:
        return [at + 1, *update(xs, places[at], [row[at] for row in rows])]

    return ops.while_loop(lambda at, *xs: at < count, step, [0, *xs])[1:]


def general_scatter(
    xs: Sequence[Value],
    indices: Value,
    updates: Sequence[Value],
    n: ScatterAxes,
    combine: ScalarFunction,
    is_unique: bool = False,
) -> list[Value]:
    """A window that reaches outside the tensor is skipped as a whole."""
    mapped, batch = n.scattered_dims_to_operand_dims, _batch_of(indices, n.index_vector_dim)
    starts = _starts(indices, n.index_vector_dim, len(mapped), n.scatter_indices_batching_dims)
    # The updates become [*batch, *window], with an axis of the window for each axis of the tensor.
    order = [*other_axes(updates[0].ndim, n.update_window_dims), *n.update_window_dims]
    inserted = [len(batch) + axis for axis in (*n.inserted_window_dims, *n.input_batching_dims)]
    updates = [ops.expand_dims(ops.transpose(new, order), inserted) for new in updates]
    window, sizes = sizes_of(updates[0])[len(batch) :], sizes_of(xs[0])
    if len(window) != len(sizes):
        raise GraphFerryError(f"the window has {len(window)} axes, and the tensor {len(sizes)}")
    if 0 in sizes or 0 in updates[0].dims:
        return list(xs)
    indexed = [*mapped, *n.input_batching_dims]
    # An axis without an index starts at zero, and needs coordinates unless the window fills it.
    partial = [a for a in other_axes(len(sizes), indexed) if not is_same(window[a], sizes[a])]
    indexed, starts = (
        [*indexed, *partial],
        [*map(_signed, starts), *[ops.constant(0, INT64)] * len(partial)],
    )
    order = [*indexed, *other_axes(len(sizes), indexed)]
    xs = [ops.transpose(x, order) for x in xs]
    updates = [
        ops.transpose(new, [*range(len(batch)), *(len(batch) + axis for axis in order)])
        for new in updates
    ]
    window, sizes = ([each[axis] for axis in indexed] for each in (window, sizes))
    if not mapped:
        # An axis of length 1 gives the batch a coordinate that spans it.
        xs, updates = [x[None] for x in xs], [ops.expand_dims(new, len(batch)) for new in updates]
        starts, window, sizes = [ops.broadcast_to(0, batch), *starts], [1, *window], [1, *sizes]
    is_inside = ops.constant(True)
    for start, length, size in zip(starts[: len(mapped)], window, sizes, strict=False):
        is_inside &= (start >= 0) & (start <= size - length)
    may_miss = is_inside.known is None or not is_inside.known.all()
    if may_miss:
        # Skipped windows go to spare rows, which are then cut off, so that all shapes stay known.
        spare = [[0, window[0]], *[[0, 0]] * (xs[0].ndim - 1)]
        xs = [ops.pad(x, spare, ops.zero(x.dtype)) for x in xs]
        for at in range(len(mapped)):
            starts[at] = ops.select(is_inside, starts[at], 0 if at else sizes[0])
    ys = _combined(xs, _coordinates(starts, window), updates, combine, is_unique)
    ys = [y[: sizes[0]] if may_miss else y if mapped else y[0] for y in ys]
    return [ops.transpose(y, inverse(order)) for y in ys]


@stablehlo_op("stablehlo.scatter", ignores=["indices_are_sorted"], limits=ELEMENTWISE_ONLY)
def scatter(
    *operands: Value,
    scatter_dimension_numbers: Mapping[str, Any],
    unique_indices: bool = False,
    site: Site,
) -> list[Value]:
    count = len(operands) // 2
    dtypes = [site.result(position).dtype for position in range(count)] * 2
    tensors = list(map(ops.cast, (*operands[:count], *operands[count + 1 :]), dtypes))
    axes, combine = (
        ScatterAxes(**scatter_dimension_numbers),
        ScalarFunction(site.regions[0], dtypes),
    )
    return general_scatter(
        tensors[:count], operands[count], tensors[count:], axes, combine, unique_indices
    )
