"""Ops that read a shape, or give elements a new arrangement."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import (
    Shape,
    TensorType,
    Value,
    composite,
    constant,
    current_builder,
    primitive,
)
from graphferry.graph.calls import Operands
from graphferry.graph.dtypes import INT64, Array, Integers, is_integer
from graphferry.graph.op import as_value
from graphferry.graph.traits import SIZE, Within
from graphferry.graph.types import (
    Dim,
    broadcast_shapes,
    compatible,
    format_shape,
    merge_shapes,
    static_size,
)
from graphferry.ops.rules import (
    DISCRETE,
    Axes,
    floats,
    ints,
    listed,
    normalize_axes,
    normalize_axis,
    require,
    sample,
)


@primitive(
    "shape_of",
    types=lambda x: TensorType(INT64, (x.rank,)),
    grad=DISCRETE,
    simplify=lambda x: None if x.shape is None or None in x.shape else constant(x.shape, INT64),
    partial=lambda x: x.tensor.labelled_shape,
    samples=lambda: [sample(floats(2, 3)), sample(floats())],
)
def shape_of(x: Array, /) -> Array:
    return np.array(x.shape, INT64)


def size_of(x: Value, axis: int | None = None) -> Value:
    """The length of one axis, or the number of elements, as an int64 scalar."""
    if axis is None:
        return ops.reduce_prod(shape_of(x))
    return shape_of(x)[axis if x.rank is None else normalize_axis(axis, x.rank)]


def rank_of(x: Value) -> Value:
    return size_of(shape_of(x), 0)


def integers(items: Sequence[Any]) -> Value:
    """An int64 tensor of Python integers and integer values; nested lists give more axes."""
    return stack([ops.cast(as_value(item), INT64) for item in items])


def _reshape_types(x: Value, shape: Value) -> TensorType:
    require(shape, "i")
    sizes = shape.entries()
    if sizes is None:
        return TensorType(x.dtype)
    total, rest = static_size(x.shape), static_size([size for size in sizes if size != -1])
    if sizes.count(-1) > 1:
        raise GraphFerryError(f"shape {format_shape(sizes)} leaves more than one size open")
    if total is not None and rest is not None:
        if total % rest if -1 in sizes and rest else total != rest:
            raise GraphFerryError(f"cannot reshape {x.type} to {format_shape(sizes)}")
        if None not in x.dims:  # an empty tensor has a size even if some of its axes are open
            return TensorType(x.dtype, _resolved(sizes, x.dims))
    return TensorType(x.dtype, [None if size == -1 else size for size in sizes])


def _resolved(sizes: Sequence[Any], old: Sequence[Any]) -> list[int]:
    if 0 in sizes:
        # Any size would do beside a zero. TensorFlow picks it by leaving the zeros out.
        sizes_left, old = [size for size in sizes if size], [size for size in old if size]
    else:
        sizes_left = list(sizes)
    return [math.prod(old) // -math.prod(sizes_left) if size == -1 else size for size in sizes]


def _reshape_simplified(x: Value, shape: Value) -> Value | None:
    unchanged = shape.is_constant and x.shape is not None and shape.entries() == x.shape
    return x if unchanged else None


def reshape_like(g: Value, y: Value, x: Value, *others: Value, **attrs: Any) -> tuple[Any, ...]:
    """The gradient of an op that keeps the elements of its first input in their order."""
    return reshape(g, shape_of(x)), *(None for _ in others)


@primitive(
    "reshape",
    types=_reshape_types,
    grad=reshape_like,
    simplify=_reshape_simplified,
    samples=lambda: [sample(floats(2, 6), [3, -1]), sample(floats(0, 6), [0, -1])],
    moves=(0,),
)
def reshape(x: Array, shape: Array, /) -> Array:
    """One size may be -1, which stands for what the others leave."""
    sizes = shape.ravel().tolist()
    if min(sizes, default=0) < -1:
        raise GraphFerryError(f"shape {format_shape(sizes)} has a negative size")
    return x.reshape(sizes if x.size else _resolved(sizes, x.shape))


def scalar(x: Value) -> Value:
    """`x` with rank 0: models often give a one-element vector in place of a scalar."""
    return reshape(x, [])


def flatten(x: Value) -> Value:
    return x if x.rank == 1 else reshape(x, [-1])


def _transpose_types(x: Value, perm: Sequence[int]) -> TensorType:
    dims = merge_shapes(x.shape, (None,) * len(perm)) or ()
    if normalize_axes(perm, len(perm)) != tuple(range(len(perm))):
        raise GraphFerryError(f"{list(perm)} is not a permutation")
    return TensorType(x.dtype, [dims[axis] for axis in perm])


def _transpose_simplified(x: Value, perm: Sequence[int]) -> Value | None:
    if x.rank != len(perm):
        return None
    if min(perm, default=0) < 0:
        return transpose(x, [normalize_axis(axis, len(perm)) for axis in perm])
    # Only when lowering: until then, `x` may be cut or differentiated, and needs all its readers.
    if current_builder().folds_weights and (earlier := x.made_by(transpose)):
        return transpose(earlier.inputs[0], [earlier.attrs["perm"][axis] for axis in perm])
    if perm == tuple(range(len(perm))):
        return x
    return ops.transposed_weights(x, perm) if current_builder().folds_weights else None


def _transpose_grad(g: Value, y: Value, x: Value, perm: Sequence[int]) -> Value:
    return transpose(g, np.argsort(np.mod(perm, len(perm))))


@primitive(
    "transpose",
    types=_transpose_types,
    grad=_transpose_grad,
    simplify=_transpose_simplified,
    samples=lambda: [sample(floats(2, 3, 4), perm=(1, 2, 0))],
    moves=(0,),
    never_fails=True,
)
def transpose(x: Array, /, perm: Sequence[int]) -> Array:
    return x.transpose(perm)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(normalize_axis(destination, x.ndim), order.pop(normalize_axis(source, x.ndim)))
    return transpose(x, order)


def _expand_dims_types(x: Value, axes: int | Sequence[int]) -> TensorType:
    if x.shape is None:
        return x.tensor
    sizes = list(x.shape)
    for axis in normalize_axes(axes, len(sizes) + len(listed(axes))):
        sizes.insert(axis, 1)
    return TensorType(x.dtype, sizes)


def _expand_dims_grad(g: Value, y: Value, x: Value, axes: int | Sequence[int]) -> Value:
    return squeeze(g, axes)


@primitive(
    "expand_dims",
    types=_expand_dims_types,
    grad=_expand_dims_grad,
    simplify=lambda x, axes: x if axes == () else None,
    samples=lambda: [sample(floats(2, 3), axes=(0, -1))],
    moves=(0,),
    never_fails=True,
)
def expand_dims(x: Array, /, axes: int | Sequence[int]) -> Array:
    """Insert axes of length 1. `axes` are their positions in the result."""
    return np.expand_dims(x, axes)


def _squeeze_types(x: Value, axes: Axes) -> TensorType:
    if x.shape is None or (axes is None and None in x.shape):
        return TensorType(x.dtype)
    if axes is None:
        return TensorType(x.dtype, [size for size in x.shape if size != 1])
    dropped = normalize_axes(axes, len(x.shape))
    if any(x.shape[axis] not in (1, None) for axis in dropped):
        raise GraphFerryError(f"cannot squeeze axes {list(dropped)} of {x.type}")
    return TensorType(x.dtype, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@primitive(
    "squeeze",
    types=_squeeze_types,
    grad=reshape_like,
    simplify=lambda x, axes: x if axes == () else None,
    samples=lambda: [sample(floats(1, 3, 1), axes=-1), sample(floats(1, 3, 1))],
    moves=(0,),
    never_fails=True,
)
def squeeze(x: Array, /, axes: Axes = None) -> Array:
    """Remove axes of length 1: all of them, unless `axes` says which."""
    return x.squeeze(None if axes is None else normalize_axes(axes, x.ndim))


def _broadcast_simplified(x: Value, shape: Value) -> Value | None:
    sizes = shape.entries() if shape.is_constant else None
    if sizes is None or x.rank is None or len(sizes) > x.rank:
        return None
    return (
        x if all(n in (1, old) for n, old in zip(sizes[::-1], x.dims[::-1], strict=False)) else None
    )


@primitive(
    "broadcast_to",
    types=lambda x, shape: TensorType(x.dtype, broadcast_shapes(x.shape, shape.entries())),
    grad=lambda g, y, x, shape: (ops.unbroadcast(g, x), None),
    simplify=_broadcast_simplified,
    samples=lambda: [sample(floats(3, 1), [2, 1, 4])],
    moves=(0,),
    domain={1: SIZE},
)
def broadcast_to(x: Array, shape: Integers, /) -> Array:
    """Broadcast `x` and `shape` together: a 1 in `shape` keeps the size that `x` has."""
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.ravel().tolist()))


def _concat_types(*parts: Value, axis: int) -> TensorType:
    ranked = [part.shape for part in parts if part.shape is not None]
    if not ranked:
        return parts[0].tensor
    axis = normalize_axis(axis, len(ranked[0]))
    shape: Shape = None
    for dims in ranked:
        shape = merge_shapes(shape, (*dims[:axis], None, *dims[axis + 1 :]))
    sizes = list(shape or ())
    lengths: list[Any] = [None if part.shape is None else part.shape[axis] for part in parts]
    sizes[axis] = None if None in lengths else sum(lengths)
    return TensorType(parts[0].dtype, sizes)


@primitive(
    "concat",
    types=_concat_types,
    grad=lambda g, y, *parts, axis: ops.split(g, [size_of(part, axis) for part in parts], axis),
    simplify=lambda *parts, axis: parts[0] if len(parts) == 1 else None,
    samples=lambda: [sample(floats(2, 1), floats(2, 3), floats(2, 0), axis=-1)],
    same="all",
    moves="all",
    never_fails=True,
)
def concat(*parts: Operands, axis: int = 0) -> Array:
    return np.concatenate(parts, axis)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join tensors of one shape along a new axis."""
    return concat(*(expand_dims(part, axis) for part in parts), axis=axis)


def _tile_types(x: Value, repeats: Value) -> TensorType:
    counts = repeats.entries()
    dims = merge_shapes(x.shape, None if counts is None else (None,) * len(counts))
    if dims is None or counts is None:
        return TensorType(x.dtype, None if dims is None else (None,) * len(dims))
    return TensorType(x.dtype, [static_size(pair) for pair in zip(dims, counts, strict=True)])


def _tile_grad(g: Value, y: Value, x: Value, repeats: Value) -> tuple[Value, None]:
    return ops.copied_grad(g, x, lambda at: tile(at, repeats)), None


@primitive(
    "tile",
    types=_tile_types,
    grad=_tile_grad,
    samples=lambda: [sample(floats(2, 3), [2, 1]), sample(floats(2), [0])],
    moves=(0,),
    domain={1: SIZE},
)
def tile(x: Array, repeats: Integers, /) -> Array:
    if repeats.size != x.ndim:
        raise GraphFerryError(f"cannot tile rank {x.ndim} by {repeats.tolist()}")
    return np.tile(x, repeats.ravel().tolist())


def _pad_types(x: Value, widths: Value, fill: Value, mode: str) -> TensorType:
    if mode not in ("constant", "reflect", "symmetric", "edge", "wrap"):
        raise GraphFerryError(f"unknown padding mode {mode!r}")
    rows = (merge_shapes(widths.shape, (x.rank, 2)) or ())[0]
    if rows is None:
        return TensorType(x.dtype)
    amounts = widths.entries() if widths.known is not None or widths.partial else (None,) * 2 * rows
    sizes: list[Dim] = []
    for axis, size in enumerate(x.shape or (None,) * rows):
        terms: Any = (size, *(amounts or ())[2 * axis : 2 * axis + 2])
        sizes.append(None if None in terms else sum(terms))
    return TensorType(x.dtype, sizes)


def _overlap_removed(size: int, before: int, after: int) -> list[int]:
    total = size + before + after
    return [-size, total] if total >= 0 and min(before, after) < -size else [before, after]


def _pad_grad(g: Value, y: Value, x: Value, widths: Value, fill: Value, mode: str) -> Any:
    if mode != "constant":
        return ops.copied_grad(g, x, lambda at: pad(at, widths, 0, mode)), None, None
    inner = pad(g, -widths, 0)
    return inner, None, ops.reduce_sum(g) - ops.reduce_sum(inner)


@primitive(
    "pad",
    types=_pad_types,
    grad=_pad_grad,
    simplify=lambda x, widths, fill, mode: (
        x if widths.is_constant and not widths.known.any() else None
    ),
    samples=lambda: [
        sample(floats(2, 3), [[1, 0], [-1, 2]], floats()),
        sample(floats(2, 3), [[1, 0], [2, 2]], floats(), mode="reflect"),
    ],
    same=(0, 2),
    moves=(0, 2),
    domain={1: Within(0, 2, ["whole"])},
)
def pad(x: Array, widths: Integers, fill: Array, /, mode: str = "constant") -> Array:
    """`widths` has a (before, after) row for each axis; negative ones crop. Modes are NumPy's."""
    pairs = widths.reshape(x.ndim, 2).tolist()
    if mode == "constant":
        # A crop that is longer than the axis goes on into the padding of the other side.
        pairs = [_overlap_removed(size, *pair) for size, pair in zip(x.shape, pairs, strict=True)]
    kept: list[Any] = [
        slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, pairs, strict=True)
    ]
    if any(part.start > part.stop for part in kept):
        raise GraphFerryError(f"cannot crop shape {format_shape(x.shape)} by {pairs}")
    x, pairs = x[(*kept, ...)], [[max(a, 0), max(b, 0)] for a, b in pairs]
    if mode != "constant":
        return np.pad(x, pairs, mode) if pairs else x  # type: ignore[call-overload]
    shape = [size + a + b for size, (a, b) in zip(x.shape, pairs, strict=True)]
    padded = np.full(shape, fill.reshape(()), x.dtype)
    padded[tuple(slice(a, a + size) for size, (a, _) in zip(x.shape, pairs, strict=True))] = x
    return padded


def _count(start: Array, stop: Array, step: Array) -> int:
    if step == 0:
        raise GraphFerryError("the step of a range cannot be zero")
    if is_integer(start.dtype):
        return len(range(start.item(), stop.item(), step.item()))
    return max(math.ceil(((stop - start) / step).item()), 0)


def _range_types(start: Value, stop: Value, step: Value) -> TensorType:
    require(start, "if")
    bounds = [value.known for value in (start, stop, step)]
    if any(bound is None for bound in bounds):
        return TensorType(start.dtype, [None])
    return TensorType(start.dtype, [_count(start.setting(), stop.setting(), step.setting())])


def _range_grad(g: Value, y: Value, start: Value, stop: Value, step: Value) -> Any:
    steps = ops.cast(arange(0, size_of(y), 1), g.dtype)
    return ops.reduce_sum(g), None, ops.reduce_sum(g * steps)


@primitive(
    "range",
    types=_range_types,
    grad=_range_grad,
    samples=lambda: [sample(*map(np.array, (0.5, 3.1, 0.7))), sample(5, -2, -3), sample(3, 0, 1)],
    same="all",
    widens=True,
    discontinuous=True,
    domain={1: Within(1, 7), 2: Within(1, 2)},
)
def arange(start: Array, stop: Array, step: Array, /) -> Array:
    """From `start` up to, and excluding, `stop`."""
    return start.reshape(()) + np.arange(_count(start, stop, step), dtype=start.dtype) * step.item()


def _ensure_shape_simplified(x: Value, shape: Shape) -> Value | None:
    return x if compatible(x.shape, shape) and merge_shapes(x.shape, shape) == x.shape else None


@primitive(
    "ensure_shape",
    types=lambda x, shape: TensorType(x.dtype, merge_shapes(x.shape, shape)),
    grad=lambda g, y, x, shape: g,
    simplify=_ensure_shape_simplified,
    samples=lambda: [sample(ints(2, 3), shape=(2, None))],
    moves=(0,),
)
def ensure_shape(x: Array, /, shape: Shape) -> Array:
    """`x`, checked at run time to have `shape`, which later ops can then rely on."""
    merge_shapes(x.shape, shape)
    return x


def ensure_rank(x: Value, rank: int) -> Value:
    return ensure_shape(x, (None,) * rank)


@composite("identity", grad=lambda g, y, x: g, samples=lambda: [sample(floats(2, 3))])
def identity(x: Value, /) -> Value:
    return x
