"""TensorFlow's ops that make, measure and rearrange tensors."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Shape, Value
from graphferry.graph.dtypes import INT32, INT64, DType
from graphferry.graph.types import merge_shapes
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice

tensorflow_op.renames({"Reshape": ops.reshape, "Tile": ops.tile, "Range": ops.arange})


@tensorflow_op("Identity", op=ops.identity)
@tensorflow_op("RefIdentity", "Snapshot", "DeepCopy", "GuaranteeConst")
@tensorflow_op("Copy", "CopyHost", ignores=["tensor_name", "debug_ops_spec"])
@tensorflow_op("PreventGradient", ignores=["message"])
@tensorflow_op("IdentityN")
def identity(x: Any) -> Any:
    return x


@tensorflow_op("NoOp")
def no_op() -> tuple[()]:
    return ()


@tensorflow_op("Shape", op=ops.shape_of)
def shape(x: Value, *, out_type: DType) -> Value:
    return ops.cast(ops.shape_of(x), out_type)


@tensorflow_op("ShapeN")
def shape_n(tensors: list[Value], *, out_type: DType) -> list[Value]:
    return [shape(x, out_type=out_type) for x in tensors]


@tensorflow_op("Size")
def size(x: Value, *, out_type: DType) -> Value:
    return ops.cast(ops.size_of(x), out_type)


@tensorflow_op("Rank")
def rank(x: Value) -> Value:
    return ops.cast(ops.rank_of(x), INT32)


@tensorflow_op("EnsureShape", op=ops.ensure_shape)
def ensure_shape(x: Value, *, shape: Shape) -> Value:
    return ops.ensure_shape(x, shape)


@tensorflow_op("Fill")
def fill(dims: Value, value: Value) -> Value:
    return ops.broadcast_to(ops.scalar(value), ops.flatten(dims))


@tensorflow_op("ZerosLike")
def zeros_like(x: Value) -> Value:
    return ops.map_tensors(ops.zeros_like, x)


@tensorflow_op("OnesLike")
def ones_like(x: Value) -> Value:
    return ops.full_like(x, 1)


@tensorflow_op("BroadcastTo", op=ops.broadcast_to)
def broadcast_to(x: Value, shape: Value) -> Value:
    return ops.reshape(ops.broadcast_to(x, shape), shape)


@tensorflow_op("Transpose", op=ops.transpose)
def transpose(x: Value, perm: Value) -> Value:
    return ops.transpose(x, ops.ensure_rank(perm, 1))


@tensorflow_op("ExpandDims", op=ops.expand_dims)
def expand_dims(x: Value, axis: Value) -> Value:
    return ops.expand_dims(x, ops.scalar(axis))


@tensorflow_op("Squeeze", op=ops.squeeze)
def squeeze(x: Value, *, squeeze_dims: tuple[int, ...]) -> Value:
    return ops.squeeze(x, squeeze_dims or None)


@tensorflow_op("ConcatV2", op=ops.concat)
def concat(parts: list[Value], axis: Value) -> Value:
    late_axis: Any = ops.scalar(axis)
    return ops.concat(*parts, axis=late_axis)


@tensorflow_op("Concat")
def concat_axis_first(axis: Value, parts: list[Value]) -> Value:
    return concat(parts, axis)


@tensorflow_op("Pack")
def pack(parts: list[Value], *, axis: int) -> Value:
    return ops.stack(parts, axis)


@tensorflow_op("Unpack")
def unpack(x: Value, *, num: int, axis: int) -> list[Value]:
    if x.shape is not None and x.shape[axis] is not None:
        merge_shapes((x.shape[axis],), (num,))
    else:
        ops.check(ops.equal(ops.size_of(x, axis), num), message=f"the axis must have length {num}")
    return [ops.gather(x, position, axis) for position in range(num)]


@tensorflow_op("Split")
def split(axis: Value, x: Value, *, num_split: int) -> tuple[Value, ...]:
    if num_split < 1:
        raise GraphFerryError("num_split must be positive")
    length = ops.shape_of(x)[ops.scalar(axis)]
    ops.check(ops.equal(length % num_split, 0), message=f"cannot split evenly in {num_split}")
    return ops.split(x, [length // num_split] * num_split, ops.scalar(axis))


@tensorflow_op("SplitV")
def split_v(x: Value, lengths: Value, axis: Value, *, num_split: int) -> tuple[Value, ...]:
    lengths, total = ops.cast(lengths, INT64), ops.shape_of(x)[ops.scalar(axis)]
    lengths = ops.select(lengths < 0, total - ops.reduce_sum(lengths) - 1, lengths)
    fits = ops.equal(ops.reduce_sum(lengths), total) & ops.reduce_all(lengths >= 0)
    ops.check(fits, message="the sizes must add up to the length of the axis")
    return ops.split(x, list(ops.ensure_shape(lengths, [num_split])), ops.scalar(axis))


@tensorflow_op("PadV2", op=ops.pad)
@tensorflow_op("Pad")
def pad(x: Value, widths: Value, fill: Value | None = None) -> Value:
    ops.check(widths >= 0, message="paddings must not be negative")
    return ops.pad(x, widths, ops.zero(x.dtype) if fill is None else fill)


@tensorflow_op("MirrorPad")
def mirror_pad(x: Value, widths: Value, *, mode: str) -> Value:
    ours = choice(mode, {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}, "mode")
    ops.check(widths >= 0, message="paddings must not be negative")
    room = ops.expand_dims(ops.shape_of(x), 1) - int(ours == "reflect")
    ops.check(ops.cast(widths, INT64) <= room, message="too little to mirror")
    return ops.pad(x, widths, ops.zero(x.dtype), ours)


@tensorflow_op("Slice")
def slice_by_size(x: Value, begin: Value, size: Value) -> Value:
    begin, size = ops.cast(begin, INT64), ops.cast(size, INT64)
    stop = ops.select(ops.equal(size, -1), ops.END, begin + size)
    fits = (begin >= 0) & (size >= -1) & (begin + ops.maximum(size, 0) <= ops.shape_of(x))
    ops.check(fits, message="the slice must lie inside its input")
    count = x.rank if x.rank is not None else ops.size_of(begin, 0).static("the length of begin")
    return ops.strided_slice(x, begin, stop, [1] * count, axes=range(count))


@tensorflow_op(
    "StridedSlice",
    op=ops.strided_slice,
    limits="The length of begin, end or strides must be known.",
)
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    """The masks spell a Python subscript, one bit for each item."""
    vectors = (begin, end, strides)
    lengths = [len(entries) for vector in vectors if (entries := vector.entries()) is not None]
    if not lengths:
        raise GraphFerryError("the length of begin, end and strides must be known")
    if lengths[0] > 32:
        raise GraphFerryError(f"its masks have 32 bits, but it has {lengths[0]:,} indices")

    def item(position: int) -> Any:
        start, stop, step = (_entry(vector, position) for vector in vectors)
        bit = 1 << position
        if ellipsis_mask & bit:
            return ...
        if new_axis_mask & bit:
            return None
        if shrink_axis_mask & bit:
            ops.check(ops.greater(step, 0), message="a single index needs a positive stride")
            return start
        first, last = None if begin_mask & bit else start, None if end_mask & bit else stop
        return slice(first, last, None if isinstance(step, int) and step == 1 else step)

    return x[tuple(map(item, range(lengths[0])))]


def _entry(vector: Value, position: int) -> int | Value:
    entry = ops.cast(vector[position], INT64)
    return entry.known.item() if entry.is_constant else entry
