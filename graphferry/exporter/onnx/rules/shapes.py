"""Ops that read a shape, or give elements a new arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.open_sizes import reshape_copying
from graphferry.exporter.onnx.rules.elementwise import refuse_narrow_floats
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Site, only_if
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, STRING, is_float
from graphferry.graph.op import as_value
from graphferry.ops.decompositions.indexing import cropped, is_all_zero
from graphferry.ops.rules import Axes, listed, normalize_axes


def int64_vector(x: Any) -> Value:
    return ops.flatten(ops.cast(as_value(x), INT64))


def axes_input(axes: Axes | Value, rank: int | None) -> Value | None:
    if axes is None:
        return None
    if isinstance(axes, Value):
        return int64_vector(axes)
    return int64_vector(sorted(set(listed(axes))) if rank is None else normalize_axes(axes, rank))


to_onnx.rows(node, {ops.shape_of: "Shape", ops.concat: "Concat"})


@to_onnx(ops.ensure_shape, ops.stop_gradient)
def unchanged(x: Value, *, site: Site, **attrs: Any) -> Value:
    # A node of its own holds the shape that later rules rely on.
    return x if x.type == site.result else node("Identity", x, result=site.result)


@to_onnx(ops.reshape)
def reshape(x: Value, shape: Value, *, site: Site) -> Value:
    sizes: Any = site.shape
    if sizes is not None and None not in sizes:
        shape = ops.constant(sizes, INT64)
    entries = shape.entries() or (None,)
    shape = int64_vector(shape)
    if 0 in entries and -1 in entries:
        # ONNX forbids the two together. The core leaves the zeros out to find the open size.
        old, new = (ops.reduce_prod(ops.maximum(v, 1)) for v in (ops.shape_of(x), shape))
        shape = ops.select(shape < 0, old / new, shape)
    allowzero = 1 if 0 in entries or None in entries else None
    return node("Reshape", x, shape, allowzero=allowzero, result=site.result)


@to_onnx(reshape_copying)
def reshape_with_zeros(x: Value, shape: Value, result: Any) -> Value:
    return node("Reshape", x, shape)


@to_onnx(ops.transpose)
def transpose(x: Value, perm: Sequence[int]) -> Value:
    return node("Transpose", x, perm=[axis % len(perm) for axis in perm]) if perm else x


@to_onnx(ops.expand_dims)
def expand_dims(x: Value, axes: int | Sequence[int] | Value) -> Value:
    return node("Unsqueeze", x, axes_input(axes, None))


@to_onnx(ops.squeeze)
def squeeze(x: Value, axes: Axes | Value) -> Value:
    vector = axes_input(axes, x.rank)
    if vector is None:
        return node("Squeeze", x)
    if vector.dims[0]:
        return node("Squeeze", x, vector)
    # To Squeeze, no axes would mean all of them.
    shape, rank = ops.shape_of(x), ops.rank_of(x)
    kept = ~ops.reduce_any(ops.equal(ops.arange(0, rank, 1)[:, None], vector % rank), 1)
    return ops.reshape(x, ops.gather(shape, ops.nonzero(kept)[:, 0]))


@to_onnx(ops.broadcast_to)
def broadcast_to(x: Value, shape: Value) -> Value:
    return node("Expand", x, int64_vector(shape))


@to_onnx(ops.tile)
def tile(x: Value, repeats: Value) -> Value:
    return node("Tile", x, int64_vector(repeats))


@to_onnx(ops.arange)
def arange(start: Value, stop: Value, step: Value) -> Value:
    refuse_narrow_floats(start)
    start, stop, step = map(ops.scalar, (start, stop, step))
    if not is_float(start.dtype):
        return node("Range", start, stop, step)
    # Range adds the step again and again, and so drifts.
    count = ops.cast(ops.ceil((stop - start) / step), INT64)
    return start + ops.cast(ops.arange(0, count, 1), start.dtype) * step


@to_onnx(ops.pad)
def pad(x: Value, widths: Value, fill: Value, mode: str, *, site: Site) -> Value:
    if x.rank == 0:
        return x
    widths = ops.ensure_shape(ops.cast(widths, INT64), (x.rank, 2))
    added, cut = ops.maximum(widths, 0), ops.maximum(-widths, 0)
    x = x if mode == "constant" else cropped(x, cut)
    only_if(x.dtype != STRING and (mode == "constant" or _is_native(x, added, mode)))
    if not is_all_zero(added):
        pads = ops.flatten(ops.transpose(added, (1, 0)))
        value = [ops.scalar(fill)] if mode == "constant" else []
        x = node(
            "Pad", x, pads, *value, mode=mode, result=site.result if is_all_zero(cut) else x.dtype
        )
    return cropped(x, cut) if mode == "constant" else x


def _is_native(x: Value, added: Value, mode: str) -> bool:
    if mode != "reflect" or added.known is None or x.shape is None:
        return mode == "edge"
    # onnxruntime reflects only once.
    return all(max(pair) < (size or 1) for pair, size in zip(added.known, x.shape, strict=True))
