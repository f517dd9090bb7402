"""ONNX operators that read, write, rank or select elements by position."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, INT64, is_float
from graphferry.mappings import onnx_op
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axis

_REDUCTIONS = {"none": "update", "add": "add", "mul": "mul", "min": "min", "max": "max"}


@onnx_op("Gather", op=ops.gather)
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    return ops.gather(x, indices, axis)


@onnx_op("GatherElements", op=ops.gather_elements)
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    return ops.gather_elements(x, indices, axis)


@onnx_op("GatherND", op=ops.gather_nd)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(x, indices, batch_dims)


def _scattered(
    scatter: Callable[..., Value], x: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    if reduction != "mean":
        return scatter(x, indices, updates, reduction=choice(reduction, _REDUCTIONS, "reduction"))

    def total(first: Value, others: Value) -> Value:
        return scatter(first, indices, others, reduction="add")

    wide = FLOAT64 if is_float(x.dtype) else x.dtype if x.dtype.itemsize == 8 else INT64
    first, others = ops.cast(x, wide), ops.cast(updates, wide)
    counts = total(ops.full_like(first, 1), ops.full_like(others, 1))
    if is_float(wide):
        return ops.cast(total(first, others) / counts, x.dtype)
    # The halves of the integers are summed apart, as their whole sum could overflow.
    half = 2**32
    high, low = total(first // half, others // half), total(first % half, others % half)
    return ops.cast(high // counts * half + (high % counts * half + low) // counts, x.dtype)


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    rank = next((v.rank for v in (x, updates) if v.rank is not None), None) or indices.ndim
    x, indices = ops.ensure_rank(x, rank), ops.ensure_rank(indices, rank)
    scatter = partial(ops.scatter_elements, axis=normalize_axis(axis, rank))
    return _scattered(scatter, x, indices, updates, reduction)


@onnx_op("ScatterND", op=ops.scatter_nd)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scattered(ops.scatter_nd, x, indices, updates, reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = normalize_axis(axis, cache.ndim)
    if axis == 0:
        raise GraphFerryError("the sequence axis cannot be the batch axis")
    update = ops.move_axis(ops.ensure_rank(update, cache.ndim), axis, 1)
    items = ops.arange(0, ops.size_of(cache, 0), 1)[:, None]
    first = ops.zeros_like(items) if starts is None else ops.reshape(starts, [-1, 1])
    places = first + ops.arange(0, ops.size_of(update, 1), 1)
    if choice(mode, {"linear": False, "circular": True}, "mode"):
        places = places % ops.size_of(cache, axis)
    indices = ops.stack([ops.broadcast_to(items, ops.shape_of(places)), places], -1)
    written = ops.scatter_nd(ops.move_axis(cache, axis, 1), indices, update, wrap=False)
    return ops.move_axis(written, 1, axis)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    kept = ops.flatten(ops.nonzero(ops.ensure_rank(condition, 1)))
    return ops.gather(ops.flatten(x), kept) if axis is None else ops.gather(x, kept, axis)


@onnx_op("NonZero")
def nonzero(x: Value) -> Value:
    return ops.transpose(ops.nonzero(x), (1, 0))


@onnx_op("OneHot", op=ops.one_hot)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    indices, depth = ops.cast(indices, INT64), ops.cast(ops.scalar(depth), INT64)
    off, on = ops.ensure_shape(values, (2,))
    return ops.one_hot(ops.select(indices < 0, indices + depth, indices), depth, on, off, axis)


@onnx_op("TopK", op=ops.top_k, ignores=["sorted"])
def top_k(
    x: Value, count: Value | None = None, /, *, axis: int, k: int = 0, largest: int = 1
) -> tuple[Value, ...]:
    return ops.top_k(x, k if count is None else ops.scalar(count), axis, bool(largest))


@onnx_op("Unique", op=ops.unique)
def unique(x: Value, *, sorted: int, axis: int | None = None) -> tuple[Value, ...]:
    return ops.unique(ops.flatten(x) if axis is None else x, axis or 0, bool(sorted))
