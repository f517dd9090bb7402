"""ONNX operators that read a shape, make a tensor of one, or rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.onnx.tensors import decode_dtype
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, INT64, Array, is_narrow_float
from graphferry.graph.op import as_value
from graphferry.graph.types import static_size
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axes

onnx_op.renames({"Expand": ops.broadcast_to})
onnx_op.renames({"Tile": ops.tile}, since=6)

Ints = Sequence[int]
_CHANNELS_OUTERMOST = {"DCR": False, "CRD": True}


def _per_axis(x: Value, axes: Value, amounts: Value, default: int) -> Value:
    """A vector with an entry for each axis of `x`: `amounts` at `axes`, `default` elsewhere."""
    defaults = ops.full_like(ops.shape_of(x), default)
    return ops.scatter_nd(defaults, ops.expand_dims(axes, -1), amounts)


@onnx_op("Shape", op=ops.shape_of)
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.shape_of(x)[start or None : end]


@onnx_op("Size")
def size(x: Value) -> Value:
    return ops.size_of(x)


@onnx_op("Reshape", op=ops.reshape, ignores=["consumed_inputs"])
def reshape(x: Value, target: Any = None, /, *, shape: Ints = (), allowzero: int = 0) -> Value:
    """Unless `allowzero`, a 0 stands for the size that `x` has on that axis."""
    target = as_value(shape if target is None else target)
    sizes = target.entries()
    if allowzero or (sizes is not None and 0 not in sizes and None not in sizes):
        return ops.reshape(x, target)
    if sizes is not None and None not in sizes:
        return ops.reshape(x, _copied_sizes(x, sizes))
    old = ops.concat(ops.shape_of(x), [0])
    axes = ops.minimum(ops.arange(0, ops.size_of(target), 1), ops.rank_of(x))
    if sizes is not None:
        # Known sizes read the final 0, and so stay known whatever the shape of `x`.
        axes = ops.select([bool(size) for size in sizes], -1, axes)
    return ops.reshape(x, ops.select(ops.equal(target, 0), ops.gather(old, axes), target))


def _copied_sizes(x: Value, sizes: Sequence[Any]) -> list[Any]:
    """`sizes` with each 0 replaced, and the -1 too if only the copied sizes are unknown."""
    new = [size or ops.size_of(x, axis) for axis, size in enumerate(sizes)]
    if x.shape is not None and -1 in sizes:
        rest = static_size([n for axis, n in enumerate(x.shape) if 0 not in sizes[axis : axis + 1]])
        given = static_size([size for size in sizes if size > 0])
        if rest and given and rest % given == 0:
            new[sizes.index(-1)] = rest // given
    return new


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    if x.rank is not None and abs(axis) > x.rank:
        raise GraphFerryError(f"axis {axis} is out of range for rank {x.rank}")
    sizes = ops.shape_of(x)
    rows, columns = ops.reduce_prod(sizes[:axis]), ops.reduce_prod(sizes[axis:])
    return ops.reshape(x, [-1 if columns.known and rows.known is None else rows, columns])


def _with_rank_changed(y: Value, x: Value, axes: Any, sign: int) -> Value:
    """`y` has one axis more, or fewer, than `x` for each of `axes`, whichever those are."""
    entries = as_value(axes).entries()
    if x.rank is None or entries is None:
        return y
    return ops.ensure_rank(y, x.rank + sign * len(entries))


@onnx_op("Squeeze", op=ops.squeeze)
def squeeze(x: Value, axes_input: Value | None = None, /, *, axes: Any = None) -> Value:
    axes = axes if axes_input is None else axes_input
    if axes is None:
        return ops.squeeze(x)
    return _with_rank_changed(ops.squeeze(x, axes), x, axes, -1)


@onnx_op("Unsqueeze", op=ops.expand_dims)
def unsqueeze(x: Value, axes_input: Value | None = None, /, *, axes: Any = None) -> Value:
    axes = axes if axes_input is None else axes_input
    return _with_rank_changed(ops.expand_dims(x, axes), x, axes, 1)


@onnx_op("Transpose", op=ops.transpose)
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@onnx_op("Concat", op=ops.concat)
def concat(*parts: Value, axis: int = 1) -> Value:
    return ops.concat(*parts, axis=axis)


@onnx_op("Split")
def split_parts(
    x: Value,
    lengths: Value | None = None,
    /,
    *,
    site: Site,
    axis: int = 0,
    split: Ints | None = None,
    num_outputs: int | None = None,
) -> tuple[Value, ...]:
    count, total = len(site.outputs), ops.size_of(x, axis)
    if num_outputs not in (None, count):
        raise GraphFerryError(f"num_outputs is {num_outputs}, but there are {count} outputs")
    if lengths is not None and lengths.shape != (0,):
        lengths = ops.cast(lengths, INT64)
    elif split:
        lengths = as_value(split)
    elif num_outputs:
        most = (total + (count - 1)) // count
        lengths = ops.integers([*[most] * (count - 1), total - most * (count - 1)])
    else:
        lengths = ops.integers([total // count] * count)
    lengths = ops.ensure_shape(lengths, (count,))
    fits = (lengths >= 0) & ops.equal(ops.reduce_sum(lengths), total)
    ops.check(fits, message="the parts must add up to the length of the axis")
    return ops.split(x, list(lengths), axis)


@onnx_op("Slice")
def slice_by_attributes(x: Value, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Value:
    return slice_by_inputs(x, as_value(starts), as_value(ends), as_value(axes) if axes else None)


@onnx_op("Slice", since=10, op=ops.strided_slice)
def slice_by_inputs(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    starts, ends = ops.cast(starts, INT64), ops.cast(ends, INT64)
    if axes is None:
        axes = ops.arange(0, ops.size_of(starts), 1)
    if steps is not None and not all(step and step > 0 for step in steps.entries() or [None]):
        # Going backwards from before the first element, ONNX takes that element; Python takes none.
        starts = _clamped(starts, x, axes)
    steps = ops.full_like(starts, 1) if steps is None else ops.cast(steps, INT64)
    if axes.known is not None:
        if x.rank is not None:
            normalize_axes(axes.known.tolist(), x.rank)
        return ops.strided_slice(x, starts, ends, steps, axes)
    bounds = [_per_axis(x, axes, *pair) for pair in ((starts, 0), (ends, ops.END), (steps, 1))]
    return ops.strided_slice(x, *bounds, range(x.ndim))


def _clamped(starts: Value, x: Value, axes: Value) -> Value:
    if starts.known is not None and (starts.known >= -1).all():
        return starts
    return ops.maximum(starts, -ops.gather(ops.shape_of(x), axes))


@onnx_op("Pad", since=2)
def pad_by_attributes(x: Value, *, pads: Ints, mode: str, value: float) -> Value:
    return pad(x, as_value(pads), ops.cast(constant(value, FLOAT32), x.dtype), mode=mode)


@onnx_op("Pad", since=11, op=ops.pad)
def pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str
) -> Value:
    choice(mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]), "mode")
    sides = ops.reshape(pads, [2, -1])
    if axes is not None:
        sides = ops.stack([_per_axis(x, axes, side, 0) for side in (sides[0], sides[1])])
    fill = ops.zero(x.dtype) if fill is None or fill.shape == (0,) else ops.scalar(fill)
    return ops.pad(x, ops.transpose(sides, (1, 0)), fill, mode)


@onnx_op("CenterCropPad")
def center_crop_pad(x: Value, target: Value, *, axes: Ints | None = None) -> Value:
    chosen = ops.arange(0, ops.rank_of(x), 1) if axes is None else as_value(axes)
    growth = ops.cast(target, INT64) - ops.gather(ops.shape_of(x), chosen)
    before = ops.select(growth < 0, -(-growth // 2), growth // 2)
    return pad(x, ops.concat(before, growth - before), None, chosen, mode="constant")


@onnx_op("ConstantOfShape")
def constant_of_shape(sizes: Value, *, value: Array | None = None) -> Value:
    return ops.broadcast_to(
        ops.zero(FLOAT32) if value is None else ops.scalar(constant(value)), sizes
    )


@onnx_op("Range", op=ops.arange)
def arange(start: Value, stop: Value, step: Value, *, stash_type: int = 1) -> Value:
    dtype = decode_dtype(stash_type) if is_narrow_float(start.dtype) else start.dtype
    bounds = (ops.cast(ops.scalar(bound), dtype) for bound in (start, stop, step))
    return ops.cast(ops.arange(*bounds), start.dtype)


@onnx_op("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    ones = ops.equal(ops.diagonal_offsets(*ops.shape_of(ops.ensure_rank(x, 2))), k)
    return ops.cast(ones, x.dtype if dtype is None else decode_dtype(dtype))


@onnx_op("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    offsets = ops.diagonal_offsets(ops.size_of(x, -2), ops.size_of(x, -1))
    edge = 0 if k is None else ops.scalar(k)
    kept = offsets >= edge if upper else offsets <= edge
    return ops.ensure_shape(ops.select(kept, x, ops.zero(x.dtype)), x.shape)


@onnx_op("ReverseSequence", op=ops.reverse_sequence)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    return ops.reverse_sequence(x, lengths, time_axis, batch_axis)


def _move_blocks(op: Any, x: Value, size: int, mode: str) -> Value:
    if size < 1:
        raise GraphFerryError(f"blocksize must be positive, not {size}")
    y = op(ops.transpose(x, (0, 2, 3, 1)), size, choice(mode, _CHANNELS_OUTERMOST, "mode"))
    return ops.transpose(y, (0, 3, 1, 2))


@onnx_op("DepthToSpace", op=ops.depth_to_space)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return _move_blocks(ops.depth_to_space, x, blocksize, mode)


@onnx_op("SpaceToDepth", op=ops.space_to_depth)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return _move_blocks(ops.space_to_depth, x, blocksize, mode)
