"""Ops that read or write elements by position."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, Integers
from graphferry.graph.labels import Capped
from graphferry.graph.op import as_value
from graphferry.graph.traits import Within
from graphferry.graph.types import format_shape, merge_shapes
from graphferry.ops.rules import DISCRETE, bools, floats, ints, normalize_axis, require, sample

END = 2**63 - 1
"""A slice bound past the last element of any axis; `-END` is before the first."""


def copied_grad(g: Value, x: Value, copy: Callable[[Value], Value]) -> Value:
    """The gradient of `copy(x)`, for any `copy` that only picks and repeats elements."""
    size, shape = ops.size_of(x), ops.shape_of(x)
    origins = ops.reshape(copy(ops.reshape(ops.arange(0, size, 1), shape)), [-1, 1])
    zeros = ops.broadcast_to(ops.constant(0, g.dtype), [size])
    return ops.reshape(scatter_nd(zeros, origins, ops.flatten(g), "add"), shape)


def _slice_types(
    x: Value, starts: Value, stops: Value, steps: Value, axes: Sequence[int]
) -> TensorType:
    if x.shape is None:
        return x.tensor
    sizes: list[Any] = list(x.tensor.labelled_shape or ())
    labels = [None] * len(axes) if stops.partial is None else stops.partial.labels.flat
    bounds = [value.entries() or (None,) * len(axes) for value in (starts, stops, steps)]
    for axis, label, start, stop, step in zip(axes, labels, *bounds, strict=True):
        size = x.shape[normalize_axis(axis, len(sizes))]
        known = size is not None and None not in (start, stop, step)
        sizes[axis] = len(range(size or 0)[start:stop:step]) if known else None
        if label and size and stop is None and (start, step) == (0, 1):
            sizes[axis] = Capped.of(label, size)
    return TensorType(x.dtype, sizes)


def _slice_grad(
    g: Value, y: Value, x: Value, starts: Value, stops: Value, steps: Value, axes: Sequence[int]
) -> tuple[Value, None, None, None]:
    def sliced(positions: Value) -> Value:
        return strided_slice(positions, starts, stops, steps, axes)

    if x.rank is not None and steps.entries() == (1,) * len(axes):
        widths: list[Any] = [[0, 0]] * x.ndim
        for position, axis in enumerate(axes):
            start, size = ops.cast(starts[position], INT64), ops.size_of(x, axis)
            first = ops.minimum(ops.maximum(ops.select(start < 0, start + size, start), 0), size)
            widths[axis] = [first, size - first - ops.size_of(g, axis)]
        return ops.pad(g, ops.integers(widths), ops.zero(g.dtype)), None, None, None
    return copied_grad(g, x, sliced), None, None, None


@primitive(
    "strided_slice",
    types=_slice_types,
    grad=_slice_grad,
    simplify=lambda x, starts, stops, steps, axes: None if axes else x,
    samples=lambda: [
        sample(floats(4, 5), [-1, 1], [-END, 9], [-2, 1], axes=(-1, 0)),
        sample(floats(4, 5), [-3, -9], [-1, 3], [1, 1], axes=(-1, 0)),
        sample(floats(4), [7], [2], [1], axes=(0,)),
    ],
    moves=(0,),
    domain={3: Within(1, 2, ["whole"])},
)
def strided_slice(
    x: Array, starts: Integers, stops: Integers, steps: Integers, /, axes: Sequence[int]
) -> Array:
    """`x[start:stop:step]` on each of `axes`, by Python's rules. `value[...]` is shorter."""
    key = [slice(None)] * x.ndim
    vectors = (vector.ravel().tolist() for vector in (starts, stops, steps))
    for axis, *bounds in zip(axes, *vectors, strict=True):
        key[normalize_axis(axis, x.ndim)] = slice(*bounds)
    return x[tuple(key)]


def slice_axis(x: Value, axis: int | Value, start: Any, stop: Any = None) -> Value:
    """`x[start:stop]` on one axis."""
    return _sliced(x, {axis: slice(start, stop)})


def _sliced(x: Value, slices: dict[Any, slice]) -> Value:
    bounds: list[list[Any]] = [[], [], []]
    for part in slices.values():
        step = 1 if part.step is None else part.step
        first, last = part.start, part.stop
        if first is None or last is None:
            forward = step > 0
            ends: tuple[Any, Any]
            if isinstance(forward, Value):
                ends = ops.select(forward, 0, -1), ops.select(forward, END, -END)
            else:
                ends = (0, END) if forward else (-1, -END)
            first, last = (ends[0] if first is None else first), (ends[1] if last is None else last)
        for column, bound in zip(bounds, (first, last, step), strict=True):
            column.append(bound)
    return strided_slice(x, *bounds, tuple(slices))


def subscript(x: Value, key: Any) -> Value:
    """`x[key]`, for integers, slices, `None` and `...`. Integers and bounds may be values."""
    items = list(key) if isinstance(key, tuple) else [key]
    split = next((i for i, item in enumerate(items) if item is ...), len(items))
    head, tail = items[:split], items[split + 1 :]
    if any(item is ... for item in tail):
        raise GraphFerryError("a subscript can have only one ellipsis")

    # Axes after the ellipsis are counted from the end, so that the rank may be unknown.
    def placed(counts: Callable[[Any], bool]) -> list[tuple[int, Any]]:
        before, after = list(filter(counts, head)), list(filter(counts, tail))
        return [*enumerate(before), *enumerate(after, -len(after))]

    read = placed(lambda item: item is not None)
    if x.rank is not None and len(read) > x.rank:
        raise GraphFerryError(f"{len(read)} indices are too many for {x.type}")
    whole = slice(None)
    x = _sliced(x, {axis: item for axis, item in read if isinstance(item, slice) and item != whole})
    picks = [(axis, item) for axis, item in read if not isinstance(item, slice)]
    # NumPy would pair up several index arrays, where gathering one by one would cross them.
    has_new_axes = any(item is None for item in items)
    if (len(picks) > 1 or has_new_axes) and any(as_value(index).rank for _, index in picks):
        raise GraphFerryError("an array of indices can only be combined with slices; use gather_nd")
    for axis, index in sorted(picks, key=lambda pick: -builtins.abs(pick[0])):
        x = gather(x, index, axis)
    kept = placed(lambda item: item is None or isinstance(item, slice))
    return ops.expand_dims(x, [axis for axis, item in kept if item is None])


def split(x: Value, lengths: Sequence[Any], axis: int | Value = 0) -> tuple[Value, ...]:
    """Consecutive pieces of `x`; each length is an integer or an int64 scalar value."""
    pieces, start = [], 0
    for length in lengths:
        pieces.append(slice_axis(x, axis, start, start + length))
        start = start + length
    return tuple(pieces)


def reverse(x: Value, axes: Sequence[int]) -> Value:
    return _sliced(x, dict.fromkeys(axes, slice(None, None, -1)))


def _in_bounds(indices: Array, size: Any, wrap: bool) -> Array:
    indices = indices.astype(np.intp, copy=False)
    outside = (indices >= size) | (indices < (-size if wrap else 0))
    if outside.any():
        limit = np.broadcast_to(size, indices.shape)[outside][0]
        raise GraphFerryError(f"index {indices[outside][0]} is out of range for size {limit}")
    return indices


def _batch_index(shape: Sequence[int], rank: int) -> list[Array]:
    """Index arrays that walk the leading axes `shape` of a result of `rank`."""
    return [
        grid.reshape(grid.shape + (1,) * (rank - grid.ndim))
        for grid in np.indices(shape, sparse=True)
    ]


def _gathered_grad(g: Value, y: Value, x: Value, indices: Value, **attrs: Any) -> Any:
    """The gradient of whichever gather made `y`."""
    assert y.node is not None
    pick = y.node.op
    return copied_grad(g, x, lambda positions: pick(positions, indices, **attrs)), None


def _gather_grad(g: Value, y: Value, x: Value, indices: Value, **attrs: Any) -> Any:
    if attrs["axis"] or attrs["batch_dims"]:
        return _gathered_grad(g, y, x, indices, **attrs)
    # An embedding, or a loop that reads a row in each step, touches little of a large tensor.
    return lambda total: scatter_nd(total, ops.expand_dims(indices, [-1]), g, "add"), None


def _gather_types(x: Value, indices: Value, axis: int, batch_dims: int, wrap: bool) -> TensorType:
    require(indices, "i")
    if x.shape is None or indices.shape is None:
        return TensorType(x.dtype)
    axis = normalize_axis(axis, len(x.shape))
    batch = merge_shapes(x.shape[:batch_dims], indices.shape[:batch_dims]) or ()
    picked = indices.shape[batch_dims:]
    return TensorType(x.dtype, (*batch, *x.shape[batch_dims:axis], *picked, *x.shape[axis + 1 :]))


@primitive(
    "gather",
    types=_gather_types,
    grad=_gather_grad,
    samples=lambda: [
        sample(floats(3, 2), [[1, -1], [1, 0]]),
        sample(floats(3, 4), [[1, -1], [1, 0]], axis=1),
        sample(floats(2, 3, 4, 2), ints(2, 5, low=0, high=4), axis=2, batch_dims=1),
    ],
    moves=(0,),
)
def gather(
    x: Array, indices: Array, /, axis: int = 0, batch_dims: int = 0, wrap: bool = True
) -> Array:
    """Slices of `x` along `axis`. The first `batch_dims` axes of `x` and `indices` pair up.

    With `wrap`, negative indices count from the end; without, they are errors.
    """
    axis = normalize_axis(axis, x.ndim)
    if not batch_dims and wrap and x.size:
        return x.take(indices.astype(np.intp, copy=False), axis)
    indices = _in_bounds(indices, x.shape[axis], wrap)
    if not batch_dims:
        return x.take(indices, axis)
    batch = merge_shapes(x.shape[:batch_dims], indices.shape[:batch_dims])
    key = (*_batch_index(x.shape[: len(batch or ())], indices.ndim), indices)
    picked = np.moveaxis(x, axis, batch_dims)[key]
    between = range(indices.ndim, indices.ndim + axis - batch_dims)
    return np.moveaxis(picked, between, range(batch_dims, axis))


def _gather_nd_types(x: Value, indices: Value, batch_dims: int, wrap: bool) -> TensorType:
    require(indices, "i")
    if x.shape is None or not indices.shape or (depth := indices.shape[-1]) is None:
        return TensorType(x.dtype)
    return TensorType(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + depth :]))


def _coordinates(x: Array, indices: Array, batch_dims: int, wrap: bool) -> tuple[Array, ...]:
    sizes = x.shape[batch_dims : batch_dims + indices.shape[-1]]
    if len(sizes) < indices.shape[-1]:
        raise GraphFerryError(f"{indices.shape[-1]} coordinates are too many for rank {x.ndim}")
    return tuple(np.moveaxis(_in_bounds(indices, np.array(sizes, np.intp), wrap), -1, 0))


@primitive(
    "gather_nd",
    types=_gather_nd_types,
    grad=_gathered_grad,
    samples=lambda: [
        sample(floats(3, 4, 2), [[1, -1], [1, 0], [1, 0]]),
        sample(floats(2, 3, 4), ints(2, 5, 1, low=0, high=3), batch_dims=1),
        sample(floats(3), ints(2, 0)),
    ],
    moves=(0,),
)
def gather_nd(x: Array, indices: Array, /, batch_dims: int = 0, wrap: bool = True) -> Array:
    """Slices of `x` at the coordinates that lie along the last axis of `indices`."""
    merge_shapes(x.shape[:batch_dims], indices.shape[:batch_dims])
    batch = _batch_index(x.shape[:batch_dims], indices.ndim - 1)
    # The extra axis gives the result its leading shape even when there are no coordinates.
    anchor = np.zeros(indices.shape[:-1], np.intp)
    return x[None][(anchor, *batch, *_coordinates(x, indices, batch_dims, wrap))]


def _gather_elements_types(x: Value, indices: Value, axis: int) -> TensorType:
    require(indices, "i")
    return TensorType(x.dtype, indices.shape)


@primitive(
    "gather_elements",
    types=_gather_elements_types,
    grad=_gathered_grad,
    samples=lambda: [sample(floats(3, 4), ints(2, 5, low=-4, high=4), axis=1)],
    moves=(0,),
)
def gather_elements(x: Array, indices: Array, /, axis: int = 0) -> Array:
    """The element of `x` at each position of `indices`, with its `axis` coordinate replaced."""
    if x.ndim != indices.ndim:
        raise GraphFerryError(f"indices have rank {indices.ndim}, and the data has rank {x.ndim}")
    key = _batch_index(indices.shape, x.ndim)
    key[axis] = _in_bounds(indices, x.shape[axis], wrap=True)
    return x[tuple(key)]


_COMBINERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _scatter_types(
    x: Value, indices: Value, updates: Value, reduction: str, wrap: bool
) -> TensorType:
    if reduction != "update" and reduction not in _COMBINERS:
        raise GraphFerryError(f"unknown reduction {reduction!r}")
    merge_shapes(_gather_nd_types(x, indices, 0, wrap).shape, updates.shape)
    return x.tensor


def _scatter_grad(
    g: Value, y: Value, x: Value, indices: Value, updates: Value, reduction: str, wrap: bool
) -> Any:
    def at_targets(values: Value) -> Value:
        return gather_nd(values, indices)

    if reduction == "add":
        return g, None, at_targets(g)
    if reduction == "update":
        order = ops.reshape(ops.arange(0, ops.size_of(updates), 1), ops.shape_of(updates))
        writer = scatter_nd(ops.full_like(x, -1, INT64), indices, order)
        won = ops.equal(at_targets(writer), order)
        return ops.select(writer < 0, g, 0), None, ops.select(won, at_targets(g), 0)
    if reduction == "mul":
        product = scatter_nd(g, indices, updates, "mul")
        return product, None, NoGradient("the updates of a multiplying scatter may be zero")
    kept, won = (ops.cast(ops.equal(*pair), g.dtype) for pair in ((x, y), (updates, at_targets(y))))
    share = g / scatter_nd(kept, indices, won, "add")
    return kept * share, None, won * at_targets(share)


@primitive(
    "scatter_nd",
    types=_scatter_types,
    grad=_scatter_grad,
    samples=lambda: [
        sample(floats(4, 2), [[1], [-1], [1]], floats(3, 2), reduction=reduction)
        for reduction in ("update", "add", "max")
    ],
    same=(0, 2),
)
def scatter_nd(
    x: Array, indices: Array, updates: Array, /, reduction: str = "update", wrap: bool = True
) -> Array:
    """`x` with the slices that `gather_nd` would read replaced by, or combined with, `updates`.

    `reduction` is update, add, mul, min or max. Of several updates to one place, the last wins.
    """
    if x.dtype.hasobject and reduction == "mul":
        raise GraphFerryError("strings cannot be multiplied")
    depth = indices.shape[-1]
    if updates.shape != (*indices.shape[:-1], *x.shape[depth:]):
        shapes = [format_shape(array.shape) for array in (updates, indices, x)]
        raise GraphFerryError("updates {} do not fit indices {} into {}".format(*shapes))
    rows = np.zeros(indices.shape[:-1], np.intp)
    for size, coordinate in zip(x.shape, _coordinates(x, indices, 0, wrap), strict=False):
        rows = rows * size + coordinate % max(size, 1)
    table = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]).copy()
    rows, updates = rows.ravel(), updates.reshape(rows.size, *x.shape[depth:])
    if reduction == "update":
        table[rows] = updates
    else:
        _COMBINERS[reduction].at(table, rows, updates)
    return table.reshape(x.shape)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "update"
) -> Value:
    """`x` with the elements that `gather_elements` would read replaced, as by `scatter_nd`."""
    indices = ops.cast(as_value(indices), INT64)
    coordinates = []
    for other in range(indices.ndim):
        steps = ops.arange(0, ops.size_of(indices, other), 1)
        column = ops.expand_dims(steps, range(1, indices.ndim - other))
        coordinates.append(ops.broadcast_to(column, ops.shape_of(indices)))
    coordinates[axis] = indices
    return scatter_nd(x, ops.stack(coordinates, -1), updates, reduction)


@primitive(
    "nonzero",
    types=lambda x: TensorType(INT64, (None, x.rank)),
    grad=DISCRETE,
    samples=lambda: [sample(bools(2, 3)), sample(floats())],
    modular=True,
)
def nonzero(x: Array, /) -> Array:
    """The coordinates of the non-zero elements, one row each, in row-major order."""
    return np.argwhere(x).astype(INT64, copy=False)
