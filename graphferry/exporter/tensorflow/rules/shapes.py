"""Ops that read a shape, or give elements a new arrangement. Axes may be values."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.tensorflow.nodes import exports, limit_rank, node
from graphferry.exporter.tensorflow.rules.elementwise import MOST_BROADCAST_AXES, common_shape
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT32, INT64, is_integer
from graphferry.graph.op import as_value
from graphferry.graph.types import broadcast_shapes
from graphferry.ops.decompositions.indexing import cropped
from graphferry.ops.rules import listed, normalize_axes


def vector(numbers: Any) -> Value:
    return ops.flatten(ops.cast(as_value(numbers), INT64))


def scalar32(number: Any) -> Value:
    return ops.scalar(ops.cast(as_value(number), INT32))


def axis_mask(axes: Value, rank: Value) -> Value:
    """For each of `rank` axes, whether it is among `axes`."""
    return ops.reduce_any(ops.equal(ops.arange(0, rank, 1)[:, None], vector(axes) % rank), 1)


def positions(mask: Value) -> Value:
    return ops.flatten(ops.nonzero(mask))


exports.rows(node, {ops.shape_of: "Shape"}, out_type=INT64)
exports.rows(node, {ops.ensure_shape: "EnsureShape"})


@exports(ops.reshape)
def reshape(x: Value, shape: Value) -> Value:
    return node("Reshape", x, vector(shape))


@exports(ops.transpose)
def transpose(x: Value, perm: Any) -> Value:
    perm = vector(perm)
    return node("Transpose", x, ops.cast(perm % ops.size_of(perm), INT32))


@exports(ops.expand_dims)
def expand_dims(x: Value, axes: Any) -> Value:
    if isinstance(axes, Value):
        is_kept = ~axis_mask(axes, rank := ops.rank_of(x) + ops.size_of(axes))
        ones = ops.broadcast_to(1, [rank])
        return ops.reshape(
            x, ops.scatter_nd(ones, ops.nonzero(is_kept), ops.shape_of(x), wrap=False)
        )
    axes = listed(axes) if x.rank is None else normalize_axes(axes, x.rank + len(listed(axes)))
    if min(axes) < 0 <= max(axes):
        return expand_dims(x, as_value(axes))
    for axis in sorted(axes, key=abs):
        x = node("ExpandDims", x, scalar32(axis))
    return x


@exports(ops.squeeze)
def squeeze(x: Value, axes: Any) -> Value:
    if isinstance(axes, Value):
        kept = positions(~axis_mask(axes, ops.rank_of(x)))
        return ops.reshape(x, ops.gather(ops.shape_of(x), kept, wrap=False))
    return node("Squeeze", x, squeeze_dims=() if axes is None else listed(axes))


@exports(ops.broadcast_to)
def broadcast_to(x: Value, shape: Value) -> Value:
    """In TensorFlow, only `x` stretches."""
    shape = vector(shape)
    rank = len(broadcast_shapes(x.shape, shape.entries()) or ())
    if x.rank != 0:
        shape = common_shape([ops.shape_of(x), shape])
    if rank <= MOST_BROADCAST_AXES:
        return node("BroadcastTo", x, shape)
    x = ops.expand_dims(x, range(rank - x.ndim))
    return ops.tile(x, ops.select(ops.equal(ops.shape_of(x), 1), shape, 1))


@exports(ops.concat)
def concat(*parts: Value, axis: Any) -> Value:
    return node("ConcatV2", parts, scalar32(axis)) if parts[1:] else parts[0]


@exports(ops.tile)
def tile(x: Value, repeats: Value) -> Value:
    if x.dtype == np.uint16:
        return ops.cast(ops.tile(ops.cast(x, INT32), repeats), x.dtype)
    return node("Tile", x, vector(repeats))


@exports(ops.arange)
def arange(start: Value, stop: Value, step: Value) -> Value:
    """TensorFlow rejects a range that runs the wrong way, and counts floats differently."""
    dtype = start.dtype
    start, stop, step = map(ops.scalar, (start, stop, step))
    if not is_integer(dtype):
        start, stop, step = map(ops.widened, (start, stop, step))
        count = ops.cast(ops.ceil((stop - start) / step), INT64)
        return ops.cast(start + ops.cast(ops.arange(0, count, 1), start.dtype) * step, dtype)
    if step.is_constant:
        stop = (ops.maximum if step.known > 0 else ops.minimum)(start, stop)
    else:
        stop = ops.select(step > 0, ops.maximum(start, stop), ops.minimum(start, stop))
    return node("Range", start, stop, step)


@exports(ops.pad)
def pad(x: Value, widths: Value, fill: Value, mode: str) -> Value:
    if x.rank is None and widths.shape and widths.shape[0] is not None:
        x = ops.ensure_rank(x, widths.shape[0])
    widths = ops.cast(widths, INT64)
    if x.rank == 0:
        return x
    added, cut = ops.maximum(widths, 0), ops.maximum(-widths, 0)
    if mode != "constant":
        inner = cropped(x, cut)
        if mode in ("reflect", "symmetric") and added.is_constant and x.ndim <= 5:
            room = [1 if size is None else size for size in inner.dims]
            if (added.known.max(1) < np.add(room, int(mode == "symmetric"))).all():
                return node("MirrorPad", inner, added, mode=mode.upper())
        return ops.pad.expand([x, widths, fill], {"mode": mode})
    limit_rank(x.rank, 6)
    result = TensorType(x.dtype, ops.pad.types(x, added, fill, mode).shape)
    if fill.is_constant and x.dtype.kind in "iuf" and not any(fill.known.tobytes()):
        return cropped(node("Pad", x, added, result=result), cut)
    return cropped(node("PadV2", x, added, ops.reshape(fill, []), result=result), cut)
