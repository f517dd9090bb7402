"""Ops that rank, search and choose."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.rules.reductions import in_order
from graphferry.exporter.onnx.rules.shapes import int64_vector
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Inexpressible, Site
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT64, INT64, is_float


@to_onnx(ops.top_k)
def top_k(x: Value, k: Value, axis: int, largest: bool, *, site: Site) -> Any:
    if k.known is not None and not k.known.any():
        # ONNX wants a positive count.
        nothing = ops.slice_axis(x, axis, 0, 0)
        return nothing, ops.full_like(nothing, 0, INT64)
    keys, positions = in_order(x), site.results[1]
    attrs = {"axis": axis, "largest": int(largest)}
    if keys is x:
        return node("TopK", x, int64_vector(k), **attrs, result=list(site.results))
    _, indices = node("TopK", keys, int64_vector(k), **attrs, result=[INT64, positions])
    return ops.gather_elements(x, indices, axis), indices


@to_onnx(ops.unique)
def unique(x: Value, axis: int, ascending: bool, *, site: Site) -> Any:
    keys = ops.move_axis(in_order(x), axis, 0)
    if x.ndim > 1 or is_float(x.dtype):
        count = ops.size_of(keys, 0)
        keys = ops.reshape(keys, [count, ops.reduce_prod(ops.shape_of(keys)[1:])])
        # One more column keeps rows from being empty, and sets apart each one that has a NaN.
        last = ops.broadcast_to(ops.zero(keys.dtype), [count, 1])
        if is_float(x.dtype):
            is_nan = ops.is_nan(keys)
            pairs = ops.stack([ops.cast(is_nan, x.dtype), ops.select(is_nan, 0, keys)], -1)
            keys = ops.cast(ops.reshape(pairs, [count, 2 * ops.size_of(keys, 1)]), FLOAT64)
            numbers = ops.select(ops.reduce_any(is_nan, 1), ops.arange(0, count, 1), 0)
            last = ops.cast(numbers, FLOAT64)[:, None]
        keys = ops.concat(keys, last, axis=1)
    _, first, inverse, counts = node(
        "Unique",
        keys,
        axis=0 if keys.ndim > 1 else None,
        sorted=int(ascending),
        result=[keys.dtype, *site.results[1:]],
    )
    return ops.gather(x, first, axis), first, inverse, counts


@to_onnx(ops.non_max_suppression)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value,
    max_overlap: Value,
    min_score: Value,
    sigma: Value,
    pairwise: bool,
) -> tuple[Value, Value]:
    if pairwise or sigma.known is None or np.any(sigma.known > 0):
        raise Inexpressible("ONNX suppresses only by intersection over union, and never softly")
    if boxes.dims[1] != 1:
        raise Inexpressible("ONNX needs all classes to share their boxes")
    chosen = node(
        "NonMaxSuppression",
        ops.squeeze(boxes, 1),
        scores,
        int64_vector(limit),
        ops.minimum(ops.scalar(max_overlap), 1)[None],
        ops.scalar(min_score)[None],
        result=TensorType(INT64, (None, 3)),
    )
    return chosen, ops.gather_nd(scores, chosen)
