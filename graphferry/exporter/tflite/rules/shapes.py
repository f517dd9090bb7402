"""Ops that read a shape, or give elements a new arrangement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.barriers import barrier
from graphferry.exporter.targets import Site, made_by, only_if
from graphferry.exporter.tflite.target import (
    has_kernel,
    int32,
    int32_vector,
    most_axes,
    node,
    to_tflite,
)
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT32, INT64, STRING, DType, is_float
from graphferry.ops.decompositions.indexing import cropped, is_all_zero
from graphferry.ops.rules import Axes, listed, normalize_axes, normalize_axis


def as_bits(op_type: str, dtype: DType) -> bool:
    """Whether an operator that only moves elements has to be given these as int64."""
    return dtype.itemsize == 8 and dtype != STRING and not has_kernel(op_type, dtype)


def by_position(x: Value, move: Callable[[Value], Value]) -> Value:
    """`move(x)`, for a dtype that only GATHER takes."""
    places = ops.reshape(ops.arange(0, ops.size_of(x), 1), ops.shape_of(x))
    return ops.gather(ops.flatten(x), move(ops.ensure_shape(places, x.shape)), wrap=False)


@to_tflite(ops.shape_of)
def shape_of(x: Value, *, site: Site) -> Value:
    return node("SHAPE", x, out_type="INT64", result=site.result)


@to_tflite(ops.ensure_shape, ops.stop_gradient, barrier)
def unchanged(x: Value, *, site: Site, **attrs: Any) -> Value:
    # A node of its own holds the shape that later rules rely on.
    return x if x.type == site.result else _reshaped(x, lambda: ops.shape_of(x), site)


def _reshaped(x: Value, sizes: Callable[[], Value], site: Site) -> Value:
    """With a constant shape wherever one serves, since delegates take no other."""
    shape: Any = site.shape
    if shape == ():
        # An empty shape has no buffer, so LiteRT would not see that it is constant.
        return node("SQUEEZE", x, result=site.result)
    if shape is None or shape.count(None) > 1 or (None in shape and 0 in shape):
        return node("RESHAPE", x, int32_vector(sizes()), result=site.result)
    if (earlier := made_by(x, "RESHAPE")) and not any(
        earlier.attrs["spec"].attrs["operator"].reads
    ):
        x = earlier.inputs[0]
    return node("RESHAPE", x, int32([-1 if n is None else n for n in shape]), result=site.result)


@to_tflite(ops.reshape)
def reshape(x: Value, shape: Value, *, site: Site) -> Value:
    return _reshaped(x, lambda: shape, site)


def _is_listed(axes: Axes | Value, rank: Value) -> Value:
    """For each axis of a tensor of `rank`, whether `axes` has it."""
    vector = (
        ops.flatten(ops.cast(axes, INT64))
        if isinstance(axes, Value)
        else ops.integers(listed(axes or ()))
    )
    return ops.reduce_any(
        ops.equal(ops.arange(0, rank, 1)[:, None], vector % ops.maximum(rank, 1)), 1
    )


@to_tflite(ops.expand_dims)
def expand_dims(x: Value, axes: int | Sequence[int] | Value, *, site: Site) -> Value:
    if isinstance(axes, Value):
        is_new = _is_listed(axes, ops.rank_of(x) + ops.size_of(axes))
        places = ops.select(is_new, 0, ops.cumsum(ops.cast(~is_new, INT64)))
        return ops.reshape(x, ops.gather(ops.concat(ops.integers([1]), ops.shape_of(x)), places))
    if site.shape is not None and site.shape.count(None) < 2 and 0 not in site.shape:
        return _reshaped(x, lambda: x, site)
    # Each is inserted at its final position, so those nearest to their end go first.
    if x.rank is not None:
        axes = normalize_axes(axes, x.rank + len(listed(axes)))
    first, *rest = sorted(listed(axes), key=abs)
    if rest:
        return ops.expand_dims(ops.expand_dims(x, first), rest)
    return node("EXPAND_DIMS", x, int32(first), result=site.result)


@to_tflite(ops.squeeze)
def squeeze(x: Value, axes: Axes | Value, *, site: Site) -> Value:
    if isinstance(axes, Value):
        kept = ops.flatten(ops.nonzero(~_is_listed(axes, ops.rank_of(x))))
        return ops.reshape(x, ops.gather(ops.shape_of(x), kept))
    if site.shape is not None and site.shape.count(None) < 2 and 0 not in site.shape:
        return _reshaped(x, lambda: x, site)
    return node("SQUEEZE", x, squeeze_dims=() if axes is None else listed(axes), result=site.result)


@to_tflite(ops.transpose)
def transpose(x: Value, perm: Sequence[int] | Value, *, site: Site) -> Value:
    if x.dtype == STRING:
        return by_position(x, lambda places: ops.transpose(places, perm))
    if isinstance(perm, Value):
        return node("TRANSPOSE", x, int32_vector(perm % ops.cast(ops.rank_of(x), perm.dtype)))
    long_axes = [axis for axis in perm if x.shape is None or x.shape[axis] != 1]
    if long_axes == sorted(long_axes) and x.shape and x.shape.count(None) < 2 and 0 not in x.shape:
        return _reshaped(x, lambda: x, site)
    if len(perm) > (most_axes("TRANSPOSE") or len(perm)):
        return ops.gather(ops.flatten(x), _transposed_positions(x, perm), wrap=False)
    return node("TRANSPOSE", x, int32([axis % len(perm) for axis in perm]), result=site.result)


def _transposed_positions(x: Value, perm: Sequence[int]) -> Value:
    sizes, positions = ops.shape_of(x), ops.constant(0, INT64)
    for axis in (axis % len(perm) for axis in perm):
        steps = ops.arange(0, sizes[axis], 1) * ops.reduce_prod(sizes[axis + 1 :])
        positions = positions[..., None] + steps
    return positions


@to_tflite(ops.broadcast_to)
def broadcast_to(x: Value, shape: Value, *, site: Site) -> Value:
    if x.dtype == STRING:
        return by_position(x, lambda places: ops.broadcast_to(places, shape))
    sizes = int32_vector(shape)
    if site.shape is not None and None not in site.shape:
        if x.shape == site.shape:
            return x
        sizes = int32(site.shape)
    elif x.rank != 0:
        # BROADCAST_TO does not let a 1 in the shape keep the size of `x`.
        both = TensorType(INT32, (None if site.shape is None else len(site.shape),))
        sizes = node("BROADCAST_ARGS", int32(ops.shape_of(x)), sizes, result=both)
    return node("BROADCAST_TO", x, sizes, result=site.result)


@to_tflite(ops.tile)
def tile(x: Value, repeats: Value, *, site: Site) -> Value:
    return x if x.rank == 0 else node("TILE", x, int32_vector(repeats), result=site.result)


@to_tflite(ops.concat)
def concat(*parts: Value, axis: int, site: Site) -> Value:
    if as_bits("CONCATENATION", dtype := parts[0].dtype):
        return ops.bitcast(ops.concat(*(ops.bitcast(x, INT64) for x in parts), axis=axis), dtype)
    if site.shape is not None:
        axis = normalize_axis(axis, len(site.shape))
        if len(site.shape) > (most_axes("CONCATENATION") or len(site.shape)):
            return _joined_as_matrices(parts, axis)
    filled = [x for x in parts if x.shape is None or x.shape[axis] != 0] or parts[:1]
    return node("CONCATENATION", *filled, axis=axis, result=site.result)


def _joined_as_matrices(parts: Sequence[Value], axis: int) -> Value:
    shapes = [ops.shape_of(x) for x in parts]
    matrices = [
        ops.reshape(x, [ops.reduce_prod(sizes[:axis]), ops.reduce_prod(sizes[axis:])])
        for x, sizes in zip(parts, shapes, strict=True)
    ]
    length = ops.reduce_sum(ops.stack([sizes[axis] for sizes in shapes]), keepdims=True)
    sizes = ops.concat(shapes[0][:axis], length, shapes[0][axis + 1 :])
    return ops.reshape(ops.concat(*matrices, axis=1), sizes)


@to_tflite(ops.arange)
def arange(start: Value, stop: Value, step: Value, *, site: Site) -> Value:
    start, stop, step = map(ops.scalar, (start, stop, step))
    if is_float(start.dtype):
        # RANGE adds the step again and again, and so drifts.
        count = ops.cast(ops.ceil((ops.widened(stop - start)) / ops.widened(step)), INT32)
        steps = ops.cast(ops.arange(0, count, 1), ops.widened(step).dtype)
        return ops.cast(ops.widened(start) + steps * ops.widened(step), start.dtype)
    # RANGE stops the run if its bounds are the wrong way round.
    ends = ops.maximum(stop, start), ops.minimum(stop, start)
    stop = ends[int(step.known < 0)] if step.is_constant else ops.select(step > 0, *ends)
    return node("RANGE", start, stop, step, result=site.result)


@to_tflite(ops.pad)
def pad(x: Value, widths: Value, fill: Value, mode: str, *, site: Site) -> Value:
    if x.ndim == 0:
        return x
    if as_bits("PAD", x.dtype):
        bits, fill_bits = ops.bitcast(x, INT64), ops.bitcast(fill, INT64)
        return ops.bitcast(ops.pad(bits, widths, fill_bits, mode), x.dtype)
    widths = ops.ensure_shape(int32(widths), (x.ndim, 2))
    added, cut = ops.maximum(widths, 0), ops.maximum(-widths, 0)
    if mode != "constant":
        only_if(is_all_zero(cut) and _mirrors_once(x, added, mode))
        return node("MIRROR_PAD", x, added, mode=mode.upper(), result=site.result)
    if not is_all_zero(added):
        result = site.result if is_all_zero(cut) else TensorType(x.dtype, (None,) * x.ndim)
        if fill.is_constant and not np.any(fill.known):
            x = node("PAD", x, added, result=result)
        else:
            x = node("PADV2", x, added, ops.scalar(fill), result=result)
    return cropped(x, ops.cast(cut, INT64))


def _mirrors_once(x: Value, added: Value, mode: str) -> bool:
    if mode not in ("reflect", "symmetric") or added.known is None:
        return False
    longest = [(size or 0) - (mode == "reflect") for size in x.dims]
    return all(max(pair) <= max(most, 0) for pair, most in zip(added.known, longest, strict=True))
