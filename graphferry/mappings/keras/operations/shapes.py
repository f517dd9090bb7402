"""Reshaping, joining, indexing and making tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT64, as_dtype, is_integer
from graphferry.limits import check_limit
from graphferry.mappings.keras.operations.operands import (
    Axes,
    Ints,
    along,
    converted,
    operation,
    operations,
    promoted,
    tensor,
    unary,
)
from graphferry.mappings.keras.operations.reductions import summable
from graphferry.mappings.table import choice


def listed(items: Ints) -> list[int]:
    return [items] if isinstance(items, int) else list(items)


operations(
    {
        "Fliplr": lambda x: ops.reverse(x, [1]),
        "Flipud": lambda x: ops.reverse(x, [0]),
        "Ravel": ops.flatten,
    },
    unary(),
)


@operation("Reshape")
def reshape(x: Value, newshape: Ints) -> Value:
    return ops.reshape(x, listed(newshape))


@operation("BroadcastTo")
def broadcast_to(x: Value, shape: Ints) -> Value:
    return ops.broadcast_to(x, listed(shape))


@operation("ExpandDims")
def expand_dims(x: Value, axis: Ints) -> Value:
    return ops.expand_dims(x, axis)


@operation("Squeeze")
def squeeze(x: Value, axis: Axes = None) -> Value:
    return ops.squeeze(x, axis)


@operation("Transpose")
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, [ops.normalize_axis(a, x.ndim) for a in axes or range(x.ndim)[::-1]])


@operation("Moveaxis")
def move_axes(x: Value, source: Ints, destination: Ints) -> Value:
    # An array with no elements shows where NumPy puts each axis.
    return ops.transpose(x, np.moveaxis(np.empty(range(x.ndim), []), source, destination).shape)


@operation("Swapaxes")
def swap_axes(x: Value, axis1: int, axis2: int) -> Value:
    return ops.transpose(x, np.empty(range(x.ndim), []).swapaxes(axis1, axis2).shape)


@operation("Flip")
def flip(x: Value, axis: Axes = None) -> Value:
    return ops.reverse(x, ops.normalize_axes(axis, x.ndim))


@operation("Rot90")
def rotate(array: Value, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Value:
    for _ in range(k % 4):
        array = swap_axes(flip(array, axes[1]), *axes)
    return array


@operation("Roll")
def roll(x: Value, shift: Ints, axis: Axes = None) -> Value:
    if axis is None:
        return ops.reshape(roll(ops.flatten(x), shift, 0), ops.shape_of(x))
    for steps, each in np.broadcast(shift, axis):
        x = ops.roll(x, int(steps), int(each))
    return x


@operation("Tile")
def tile(x: Value, repeats: Ints) -> Value:
    counts = [1] * (x.ndim - len(listed(repeats))) + listed(repeats)
    return ops.tile(ops.expand_dims(x, range(len(counts) - x.ndim)), counts)


@operation("Repeat")
def repeat(x: Value, repeats: Value, axis: int | None = None) -> Value:
    x, axis = along(x, axis)
    size, repeats = ops.size_of(x, axis), ops.cast(ops.flatten(repeats), INT64)
    if repeats.shape == (1,):
        sources = ops.arange(0, size * repeats[0], 1) // ops.maximum(repeats[0], 1)
    else:
        ends = ops.cumsum(repeats)
        sources = ops.searchsorted(ends, ops.arange(0, ends[-1], 1), right=True)
    return ops.gather(x, sources, axis)


@operation("Pad")
def pad(x: Value, constant_values: Any = None, *, pad_width: Any, mode: str = "constant") -> Value:
    widths = np.broadcast_to(tensor(pad_width).static("the widths"), (x.ndim, 2))
    choice(mode, dict.fromkeys(["constant", "reflect", "symmetric"]), "mode")
    fill = ops.zero(x.dtype) if constant_values is None else tensor(constant_values, x.dtype)
    return ops.pad(x, widths, fill, mode)


@operation("Concatenate")
def concatenate(xs: Sequence[Value], axis: int = 0) -> Value:
    return ops.concat(*promoted(*xs), axis=axis)


@operation("Stack")
def stack(x: Sequence[Value], axis: int = 0) -> Value:
    return ops.stack(promoted(*x), axis)


@operation("Append")
def append(x1: Value, x2: Value, axis: int | None = None) -> Value:
    return concatenate([along(x, axis)[0] for x in (x1, x2)], axis or 0)


def _stacking(layout: tuple[int, dict[int, list[int]]]) -> Callable[..., Value]:
    """`layout` is the axis to join along, and the axes to add to a part of each small rank."""
    axis, new_axes = layout

    def apply(xs: Sequence[Value]) -> Value:
        parts = [ops.expand_dims(x, new_axes.get(x.ndim, [])) for x in xs]
        return concatenate(parts, min(axis, parts[0].ndim - 1))

    return apply


operations(
    {
        "ColumnStack": (1, {0: [0, 1], 1: [1]}),
        "Dstack": (2, {0: [0, 1, 2], 1: [0, 2], 2: [2]}),
        "Hstack": (1, {0: [0]}),
        "Vstack": (0, {}),
    },
    _stacking,
)


@operation("ArraySplit")
def array_split(x: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    cuts = tensor(indices_or_sections).static("the places to split at")
    if isinstance(cuts, int):
        check_limit("node_outputs", cuts, "the number of parts")
        size = ops.size_of(x, axis)
        cuts = [size // cuts * n + ops.minimum(size % cuts, n) for n in range(1, cuts)]
    return [ops.slice_axis(x, axis, *ends) for ends in pairwise([0, *cuts, None])]


@operation("Split")
def split(x: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if isinstance(indices_or_sections, int):
        is_even = ops.equal(ops.size_of(x, axis) % indices_or_sections, 0)
        ops.check(is_even, message="the axis does not split into equal parts")
    return array_split(x, indices_or_sections, axis)


def _splitting(axis: int) -> Callable[..., list[Value]]:
    def apply(x: Value, indices_or_sections: Any) -> list[Value]:
        return split(x, indices_or_sections, min(axis, x.ndim - 1))

    return apply


operations({"Vsplit": 0, "Hsplit": 1, "Dsplit": 2}, _splitting)


@operation("Unstack")
def unstack(x: Value, num: int | None = None, axis: int = 0) -> list[Value]:
    count = ops.size_of(x, axis).static("the number of parts") if num is None else num
    check_limit("node_outputs", count, "the number of parts")
    return [ops.gather(x, position, axis) for position in range(count)]


@operation("GetItem")
def get_item(x: Value, key: Any) -> Value:
    items = [
        item if item is None or item is ... or isinstance(item, int | slice) else tensor(item)
        for item in (key if isinstance(key, list | tuple) else [key])
    ]
    match items:
        case [Value() as mask] if mask.dtype == BOOL:
            return ops.gather_nd(x, ops.nonzero(mask))
    return x[tuple(items)]


@operation("Take")
def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    x, axis = along(x, axis)
    return ops.gather(x, indices, axis)


@operation("TakeAlongAxis")
def take_along_axis(x: Value, indices: Value, axis: int | None = None) -> Value:
    x, axis = along(x, axis)

    def widened(a: Value, b: Value) -> Value:
        sizes = [
            ops.size_of(b if each != axis and a.dims[each] == 1 else a, each)
            for each in range(a.ndim)
        ]
        return ops.broadcast_to(a, sizes)

    return ops.gather_elements(widened(x, indices), widened(ops.cast(indices, INT64), x), axis)


@operation("Slice")
def sliced(inputs: Value, start_indices: Value, shape: Sequence[int]) -> Value:
    for axis, size in enumerate(shape):
        start = ops.cast(start_indices[axis], INT64)
        inputs = ops.slice_axis(inputs, axis, start, None if size == -1 else start + size)
    return ops.ensure_shape(inputs, [None if size == -1 else size for size in shape])


@operation("SliceUpdate")
def slice_update(inputs: Value, start_indices: Value, updates: Value) -> Value:
    """A start that would leave the update outside is moved back, as XLA does."""
    room = ops.shape_of(inputs) - ops.shape_of(updates)
    before = ops.clip(ops.cast(start_indices, INT64), ops.zeros_like(room), room)
    widths = ops.stack([before, room - before], 1)
    is_inside = ops.pad(ops.full_like(updates, True, BOOL), widths, False)
    return ops.select(is_inside, ops.pad(updates, widths, ops.zero(updates.dtype)), inputs)


@operation("Scatter")
def scatter(indices: Value, values: Value, shape: Sequence[int]) -> Value:
    return ops.scatter_nd(ops.broadcast_to(ops.zero(values.dtype), shape), indices, values, "add")


@operation("ScatterUpdate")
def scatter_update(
    inputs: Value, indices: Value, updates: Any, reduction: str | None = None
) -> Value:
    choice(reduction, dict.fromkeys([None, "add", "max", "min", "mul"]), "reduction")
    return ops.scatter_nd(inputs, indices, tensor(updates, inputs.dtype), reduction or "update")


@operation("UnravelIndex")
def unravel_index(indices: Value, shape: Sequence[int]) -> list[Value]:
    return [indices // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _offsets(x: Value) -> Value:
    """How far each place in the last two axes is above the main diagonal."""
    rows, columns = (ops.arange(0, ops.size_of(x, axis), 1) for axis in (-2, -1))
    return columns - rows[:, None]


@operation("Tril")
def lower_triangle(x: Value, k: int = 0) -> Value:
    return ops.select(_offsets(x) <= k, x, ops.zero(x.dtype))


@operation("Triu")
def upper_triangle(x: Value, k: int = 0) -> Value:
    return ops.select(_offsets(x) >= k, x, ops.zero(x.dtype))


@operation("Diagonal")
def diagonal(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    x = move_axes(x, (axis1, axis2), (-2, -1))
    return ops.diagonal(x[..., max(-offset, 0) :, max(offset, 0) :])


@operation("Trace")
def trace(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return ops.reduce_sum(diagonal(summable(x), offset, axis1, axis2), -1)


@operation("Diagflat")
def diagonal_matrix(x: Value, k: int = 0) -> Value:
    below, above = max(-k, 0), max(k, 0)
    widths = [[below, above], [above, below]]
    return ops.pad(ops.diagonal_matrix(ops.flatten(x)), widths, ops.zero(x.dtype))


@operation("Diag")
def diag(x: Value, k: int = 0) -> Value:
    return diagonal_matrix(x, k) if x.ndim == 1 else diagonal(x, k)


@operation("Meshgrid")
def meshgrid(*xs: Value, indexing: str = "xy") -> list[Value]:
    axes = list(range(len(xs)))
    if choice(indexing, {"xy": True, "ij": False}, "indexing"):
        axes[:2] = axes[1::-1]
    shape = [ops.size_of(xs[axis]) for axis in axes]
    return [
        ops.broadcast_to(ops.expand_dims(ops.flatten(x), sorted({*axes} - {axis})), shape)
        for x, axis in zip(xs, axes, strict=True)
    ]


@operation("FullLike")
def full_like(x: Value, fill_value: Any, dtype: str | None = None) -> Value:
    return ops.broadcast_to(tensor(fill_value, as_dtype(dtype or x.dtype)), ops.shape_of(x))


@operation("ZerosLike", "EmptyLike")
def zeros_like(x: Value, dtype: str | None = None) -> Value:
    return full_like(x, 0, dtype)


@operation("OnesLike")
def ones_like(x: Value, dtype: str | None = None) -> Value:
    return full_like(x, 1, dtype)


@operation("Full")
def full(fill_value: Value, shape: Ints, dtype: str = "float32") -> Value:
    return broadcast_to(converted(fill_value, dtype), shape)


@operation("Arange")
def arange(start: Any, stop: Any = None, step: Any = None, dtype: str | None = None) -> Value:
    bounds = (0, start) if stop is None else (start, stop)
    return converted(ops.arange(*promoted(*bounds, 1 if step is None else step)), dtype)


@operation("Linspace")
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: str | None = None,
    axis: int = 0,
) -> Any:
    start, stop, _ = promoted(start, stop, 0.0)
    step = (stop - start) / max(num - endpoint, 1)
    y = start[..., None] + step[..., None] * ops.cast(ops.arange(0, num, 1), step.dtype)
    y = ops.floor(y) if dtype and is_integer(as_dtype(dtype)) else y
    y = converted(ops.move_axis(y, -1, axis), dtype)
    return (y, step) if retstep else y


@operation("Logspace")
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10,
    dtype: str | None = None,
    axis: int = 0,
) -> Value:
    return converted(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


@operation("Geomspace")
def geomspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: str | None = None,
    axis: int = 0,
) -> Value:
    start, stop, _ = promoted(start, stop, 0.0)
    growth = ops.exp(linspace(0.0, ops.log(stop / start), num, endpoint, axis=-1))
    return converted(ops.move_axis(start[..., None] * growth, -1, axis), dtype)


@operation("Vander")
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    powers = ops.cast(ops.arange(0, ops.size_of(x, 0) if N is None else N, 1), x.dtype)
    return x[..., None] ** (powers if increasing else powers[::-1])


@operation("Rearrange")
def rearrange(tensor: Value, pattern: str, **lengths: int) -> Value:
    """The pattern is that of einops, as in "b (h w) c -> b h (w c)"."""
    before, after = (
        [re.findall(r"\w+", group) for group in re.findall(r"\w+|\(.*?\)", side)]
        for side in pattern.split("->")
    )
    old, new = ([name for group in groups for name in group] for groups in (before, after))
    if sorted(old) != sorted(new) or len(before) != tensor.ndim:
        raise GraphFerryError(f"the pattern {pattern!r} does not fit {tensor.type}")
    sizes: dict[str, Any] = dict(lengths)
    for axis, group in enumerate(before):
        known = math.prod(sizes.get(name, 1) for name in group)
        sizes |= {name: ops.size_of(tensor, axis) // known for name in group if name not in sizes}
    y = ops.transpose(ops.reshape(tensor, [sizes[name] for name in old]), [*map(old.index, new)])
    return ops.reshape(y, [math.prod(sizes[name] for name in group) for group in after])
