"""Normalisations that are fused with a residual sum, an embedding or an activation."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.microsoft.attributes import checked_call
from graphferry.mappings.onnx.microsoft.fused import biased
from graphferry.mappings.onnx.microsoft.quantization import dequantized
from graphferry.mappings.onnx.site import Site
from graphferry.mappings.table import choice

_EPSILON = 1e-12


def _residual_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    return biased(ops.widened(x) + ops.widened(skip), None if bias is None else ops.widened(bias))


@onnx_op("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    offset: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    site: Site,
    epsilon: float = _EPSILON,
) -> list[Value | None]:
    total = _residual_sum(x, skip, bias)
    y = ops.layer_norm(total, scale, ops.zero(x.dtype) if offset is None else offset, -1, epsilon)
    statistics: list[Value | None] = [None, None]
    if any(site.outputs[1:3]):
        mean, variance = ops.moments(total, -1, keepdims=True)
        statistics = [ops.cast(s, FLOAT32) for s in (mean, ops.rsqrt(variance + epsilon))]
    return [ops.cast(y, x.dtype), *statistics, ops.cast(total, x.dtype)]


@onnx_op("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    /,
    *,
    site: Site,
    epsilon: float = _EPSILON,
) -> list[Value | None]:
    total = _residual_sum(x, skip, bias)
    y = ops.rms_norm(total, scale, -1, epsilon)
    statistics: list[Value | None] = [None, None]
    if any(site.outputs[1:3]):
        power = ops.reduce_mean(ops.square(total), -1, keepdims=True)
        inverse = ops.cast(ops.rsqrt(power + epsilon), FLOAT32)
        statistics = [ops.zeros_like(inverse), inverse]
    return [ops.cast(y, x.dtype), *statistics, ops.cast(total, x.dtype)]


def _embedded(
    lookups: list[tuple[Value | None, Value | None]], scale: Value, offset: Value, epsilon: float
) -> tuple[Value, Value]:
    """The normalised sum of each table's rows at its ids, and that sum."""
    if any((table is None) != (ids is None) for table, ids in lookups):
        raise GraphFerryError("segment_ids and segment_embedding must be given together")
    first, *others = (
        ops.widened(ops.gather(ops.ensure_rank(table, 2), ids, wrap=False))
        for table, ids in lookups
        if table is not None and ids is not None
    )
    total = sum(others, first)
    return ops.layer_norm(total, scale, offset, -1, epsilon), total


def _mask_lengths(mask: Value | None, ids: Value) -> Value:
    if mask is None:
        return ops.broadcast_to(ops.zero(INT32), [ops.size_of(ids, 0)])
    return ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1)


@onnx_op("com.microsoft.EmbedLayerNormalization", ignores=["mask_index_type"])
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    offset: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    /,
    *,
    epsilon: float = _EPSILON,
) -> list[Value]:
    ids = ops.ensure_rank(ids, 2)
    if position_ids is None:
        position_ids = ops.arange(0, ops.size_of(ids, 1), 1)
    lookups = [(words, ids), (positions, position_ids), (segments, segment_ids)]
    y, total = _embedded(lookups, scale, offset, epsilon)
    return [ops.cast(y, words.dtype), _mask_lengths(mask, ids), ops.cast(total, words.dtype)]


@onnx_op("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Value, segment_ids: Value | None, /, *inputs: Any, epsilon: float = _EPSILON
) -> list[Value]:
    """`inputs` are three tables, a scale and an offset; a mask; five scales; five zero points."""
    if len(inputs) != 16:
        raise GraphFerryError(f"it has {len(inputs) + 2} inputs, but takes 18")
    reals: list[Any] = [
        None if table[0] is None else checked_call(dequantized, table, {})
        for table in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    return checked_call(
        embed_layer_norm, (ids, segment_ids, *reals, inputs[5]), {"epsilon": epsilon}
    )[:2]


@onnx_op("com.microsoft.GroupNorm")
def group_norm(
    x: Value,
    scale: Value,
    offset: Value,
    /,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    activate = choice(activation, {0: ops.identity, 1: ops.silu}, "activation")
    if groups < 1:
        raise GraphFerryError(f"groups={groups} must be positive")
    last = ops.widened(ops.ensure_rank(x, 4))
    last = last if channels_last else ops.move_axis(last, 1, -1)
    batch, height, width, channels = ops.shape_of(last)
    per_group = [groups, channels // groups]
    grouped = ops.reshape(last, [batch, height * width, *per_group])
    scale, offset = ops.reshape(scale, per_group), ops.reshape(offset, per_group)
    y = ops.reshape(ops.layer_norm(grouped, scale, offset, (1, 3), epsilon), ops.shape_of(last))
    return ops.cast(activate(y if channels_last else ops.move_axis(y, -1, 1)), x.dtype)


@onnx_op("com.microsoft.SkipGroupNorm", limits="Channels must be last.")
def skip_group_norm(
    x: Value, scale: Value, offset: Value, skip: Value, bias: Value | None = None, /, **attrs: Any
) -> list[Value]:
    choice(attrs.get("channels_last", 1), {1: None}, "channels_last")
    total = _residual_sum(x, skip[:, None, None] if skip.ndim == 2 else skip, bias)
    return [
        ops.cast(y, x.dtype)
        for y in (checked_call(group_norm, (total, scale, offset), attrs), total)
    ]
