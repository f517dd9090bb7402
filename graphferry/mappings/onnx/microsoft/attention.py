"""Attention with its own projection, attention of given heads, and grouped-query attention.

Inside, tensors are [batch, head, position, feature].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, DType
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.attention import merge_heads, split_heads
from graphferry.mappings.onnx.microsoft.attributes import checked_call
from graphferry.mappings.onnx.microsoft.fused import biased
from graphferry.mappings.onnx.microsoft.quantization import matmul_integer_to_float
from graphferry.mappings.onnx.microsoft.rotary import rotated
from graphferry.mappings.onnx.site import Site
from graphferry.mappings.table import choice

_MASK_FILTER = -10000.0
_GPU_FORMS = "Forms for GPUs are refused: `do_rotary`, a shared buffer, and a mask of rank 4."


def _refuse_given(**forms: Any) -> None:
    """Refuse inputs that are present, and attributes that are not 0."""
    for name, given in forms.items():
        if isinstance(given, Value) or given:
            raise GraphFerryError(f"{name} is not supported")


def _check_heads(num_heads: int, kv_num_heads: int = 1) -> None:
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
        raise GraphFerryError("num_heads must be positive, and a multiple of any kv_num_heads")


def _positions(x: Value) -> Value:
    return ops.arange(0, ops.size_of(x, 2), 1)


def _padding(mask: Value, q: Value, k: Value) -> Value:
    """Where `mask` hides a key from a query, as [batch, 1, query or 1, key].

    A vector holds the end of each sequence and then, if it is twice as long as the batch, the starts.
    """
    if mask.ndim == 3:
        return (mask <= 0)[:, None]
    if mask.ndim == 2:
        # A single column is a placeholder, which hides nothing.
        return ((mask <= 0) & (ops.size_of(mask, 1) > 1))[:, None, None]
    if mask.ndim != 1:
        raise GraphFerryError(f"a mask of rank {mask.ndim} is not supported")
    batch, bounds = ops.size_of(q, 0), ops.cast(mask, INT64)
    has_starts = ops.equal(ops.size_of(mask, 0), 2 * batch)
    ends, starts = bounds[:batch], ops.select(has_starts, bounds[ops.size_of(mask, 0) - batch :], 0)
    return ((_positions(k) >= ends[:, None]) | (_positions(k) < starts[:, None]))[:, None, None]


def _score_bias(
    q: Value,
    k: Value,
    mask: Value | None,
    bias: Value | None,
    past_length: Value | int,
    *,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
) -> list[Value]:
    """What is added to the scores, if anything is. Padding is only made unlikely, not impossible."""
    dtype = q.dtype
    total = None
    if mask is not None:
        total = ops.select(_padding(mask, q, k), ops.constant(mask_filter_value, dtype), 0)
    if unidirectional:
        is_future = _positions(k) > (_positions(q) + past_length)[:, None]
        lowest = ops.constant(np.finfo(dtype).min, dtype)
        total = ops.select(is_future, lowest, 0 if total is None else total)
    if bias is not None:
        total = biased(ops.cast(bias, dtype), total)
    return [] if total is None else [total]


def _scores(q: Value, k: Value, scale: float) -> Value:
    factor = scale or ops.rsqrt(ops.cast(ops.size_of(q, -1), q.dtype))
    return q @ ops.matrix_transpose(k) * factor


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    site: Site,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    """`projected` holds the queries, keys and values side by side; `past` stacks keys and values."""
    _refuse_given(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    _check_heads(num_heads)
    if len(qkv_hidden_sizes) not in (0, 3):
        raise GraphFerryError("qkv_hidden_sizes must have 3 entries")
    projected = ops.ensure_shape(projected, (None, None, sum(qkv_hidden_sizes) or None))
    widths: Sequence[Any] = qkv_hidden_sizes or [ops.size_of(projected, 2) // 3] * 3
    q, k, v = (split_heads(part, num_heads) for part in ops.split(projected, widths, 2))
    past_length: Value | int = 0
    if past is not None:
        past = ops.ensure_shape(past, (2, None, num_heads, None, None))
        past_length = ops.size_of(past, 3)
        k, v = ops.concat(past[0], k, axis=2), ops.concat(past[1], v, axis=2)
    wide = [ops.widened(x) for x in (q, k, v)]
    masking: dict[str, Any] = {
        "unidirectional": unidirectional,
        "mask_filter_value": mask_filter_value,
    }
    added = _score_bias(wide[0], k, mask, bias, past_length, **masking)
    y = merge_heads(ops.cast(ops.attention(*wide, *added, scale=scale or None), q.dtype))
    return [y, ops.stack([k, v])] if len(site.outputs) > 1 and site.outputs[1] else [y, y]


@onnx_op("com.microsoft.Attention", limits=_GPU_FORMS)
def attention(
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    /,
    *,
    site: Site,
    **attrs: Any,
) -> list[Value]:
    _refuse_given(past_sequence_length=past_sequence_length)
    attrs.pop("rotary_embedding_dim", None)
    return checked_call(
        _self_attention, (biased(x @ w, bias), mask, past, attention_bias, site), attrs
    )


@onnx_op("com.microsoft.QAttention", limits=_GPU_FORMS)
def quantized_attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    /,
    *,
    site: Site,
    **attrs: Any,
) -> list[Value]:
    projected = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return checked_call(_self_attention, (projected, mask, past, None, site), attrs)


def _given_heads(
    query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int
) -> list[Value]:
    """The queries, keys and values of MultiHeadAttention, from any of its layouts."""
    if key is None:
        packed = ops.ensure_shape(query, (None, None, heads, 3, None))
        parts = [ops.move_axis(packed[:, :, :, index], 2, 1) for index in range(3)]
    elif value is None:
        packed = ops.ensure_shape(key, (None, None, heads, 2, None))
        parts = [ops.move_axis(packed[:, :, :, index], 2, 1) for index in range(2)]
        parts.insert(0, split_heads(ops.ensure_rank(query, 3), heads))
    elif key.ndim == 4:
        # These keys and values are an earlier step's, and so have their bias already.
        query = ops.ensure_rank(query, 3)
        query = query if bias is None else query + bias[: ops.size_of(query, 2)]
        return [split_heads(query, heads), key, ops.ensure_rank(value, 4)]
    else:
        parts = [split_heads(ops.ensure_rank(x, 3), heads) for x in (query, key, value)]
    if bias is None:
        return parts
    biases = ops.split(bias, [heads * ops.size_of(x, 3) for x in parts])
    return [x + ops.reshape(b, [heads, 1, -1]) for x, b in zip(parts, biases, strict=True)]


@onnx_op(
    "com.microsoft.MultiHeadAttention",
    limits="`past_sequence_length` and `cache_indirection`, which serve a beam search, are refused.",
)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    /,
    *,
    site: Site,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
) -> list[Value]:
    _refuse_given(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    _check_heads(num_heads)
    q, k, v = _given_heads(query, key, value, bias, num_heads)
    past_length: Value | int = 0
    if past := _cache(past_key, past_value):
        past_length = ops.size_of(past[0], 2)
        k, v = ops.concat(past[0], k, axis=2), ops.concat(past[1], v, axis=2)
    wide = [ops.widened(x) for x in (q, k, v)]
    masking: dict[str, Any] = {
        "unidirectional": unidirectional,
        "mask_filter_value": mask_filter_value,
    }
    added = _score_bias(wide[0], k, mask, attention_bias, past_length, **masking)
    y = merge_heads(ops.cast(ops.attention(*wide, *added, scale=scale or None), q.dtype))
    if len(site.outputs) < 4:
        return [y, k, v]
    return [y, k, v, ops.cast(sum(added, _scores(wide[0], wide[1], scale)), q.dtype)]


def _cache(key: Value | None, value: Value | None) -> list[Value]:
    if (key is None) != (value is None):
        raise GraphFerryError("past_key and past_value must be given together")
    return [ops.ensure_rank(x, 4) for x in (key, value) if x is not None]


def _appended(past: Value | None, new: Value, totals: Value, capacity: Value) -> Value:
    """A cache of `capacity` positions: what each sequence had, then `new`, then zeros."""
    stored = new if past is None else ops.concat(past, new, axis=2)
    count, end = ops.size_of(new, 2), ops.size_of(stored, 2)
    kept, slots = ops.maximum(totals - count, 0), ops.arange(0, capacity, 1)
    ops.check(kept <= end - count, message="seqlens_k is longer than the past and the new keys")
    sources = ops.select(slots < kept, slots, ops.minimum(slots - kept + end - count, end))
    with_zeros = ops.pad(stored, ops.integers([[0, 0], [0, 0], [0, 1], [0, 0]]), 0)
    return ops.gather(with_zeros, sources, axis=2, batch_dims=1)


def _shaped_attention(
    q: Value,
    k: Value,
    v: Value,
    added: Value,
    sink: Value | None,
    scale: float,
    softcap: float,
    groups: int,
) -> Value:
    """Attention with scores capped by tanh, and a `sink`: each head's score for attending to nothing."""
    heads = ops.arange(0, ops.size_of(q, 1), 1) // groups
    k, v = ops.gather(k, heads, axis=1), ops.gather(v, heads, axis=1)
    scores = _scores(q, k, scale)
    scores = (softcap * ops.tanh(scores / softcap) if softcap > 0 else scores) + added
    if sink is None:
        return ops.softmax(scores) @ v
    column = ops.broadcast_to(
        ops.reshape(ops.cast(sink, q.dtype), [-1, 1, 1]), ops.concat(ops.shape_of(q)[:3], [1])
    )
    return ops.softmax(ops.concat(scores, column, axis=-1))[..., :-1] @ v


def _visibility_bias(
    places: Value, totals: Value, k: Value, causal: int, window: int, dtype: DType
) -> Value:
    """Minus infinity for the keys that the queries at `places` cannot see, and 0 for the others."""
    keys, queries = _positions(k), places[:, None, :, None]
    is_visible = keys < totals[:, None, :, None]
    if causal:
        is_visible &= keys <= queries
    if window > 0:
        is_visible &= keys > queries - window
    return ops.select(is_visible, 0, ops.constant(-math.inf, dtype))


@onnx_op(
    "com.microsoft.GroupQueryAttention",
    ignores=["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"],
    limits="Quantised or window-sized caches, `query_seqlens`, the norms of queries and keys, and "
    "`qk_output` are refused. With a local window, the results at padded positions are unspecified.",
)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    sink: Value | None = None,
    /,
    *further: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Value]:
    """Each sequence ends at its entry of `last_positions`. The cache may have room beyond that."""
    names = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    _refuse_given(
        **dict(zip(names, further, strict=False)),
        qk_output=qk_output,
        sliding_window_cache=sliding_window_cache,
        kv_cache_bit_width=kv_cache_bit_width,
    )
    choice(k_quant_type, {"NONE": None}, "k_quant_type")
    choice(v_quant_type, {"NONE": None}, "v_quant_type")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise GraphFerryError("a local window must be causal, and cannot be empty")
    _check_heads(num_heads, kv_num_heads)
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        q, k, v = ops.split(split_heads(ops.ensure_rank(query, 3), sum(counts)), counts, 1)
    else:
        q, k, v = map(split_heads, (ops.ensure_rank(x, 3) for x in (query, key, value)), counts)

    totals = ops.reshape(ops.cast(last_positions, INT64), [-1, 1]) + 1
    capacity, length = ops.cast(ops.scalar(total_length), INT64), ops.size_of(q, 2)
    is_prompt = ops.equal(length, capacity)
    fits = (totals > 0) & (totals <= capacity) & ((totals >= length) | is_prompt)
    ops.check(fits, last_positions, message="seqlens_k does not fit the lengths of the sequence:")
    places = ops.maximum(totals - length, 0) + _positions(q)
    if do_rotary:
        if cos is None or sin is None:
            raise GraphFerryError("do_rotary needs cos_cache and sin_cache")
        angles = places
        if position_ids is not None:
            # A first prompt reads only the first id, and counts on from it.
            ids = ops.ensure_rank(position_ids, 2)[:, :length]
            angles = ops.select(is_prompt, ids[:1, :1] + _positions(q), ids)
        q = rotated(q, angles, cos, sin, rotary_interleaved)
        k = rotated(k, angles[:, : ops.size_of(k, 2)], cos, sin, rotary_interleaved)
    past: Sequence[Value | None] = [None, None]
    if cache := _cache(past_key, past_value):
        past, capacity = cache, ops.maximum(capacity, ops.size_of(cache[0], 2))
    k, v = (_appended(old, new, totals, capacity) for old, new in zip(past, (k, v), strict=True))

    wide_q, wide_k, wide_v = map(ops.widened, (q, k, v))
    if sink is None and smooth_softmax == 1:
        sink = ops.zero(q.dtype)
    is_plain = sink is None and softcap <= 0
    # onnxruntime's two kernels differ in where they put the window of a query in the padding.
    places = places if is_plain else ops.minimum(places, totals - 1)
    added = _visibility_bias(places, totals, k, causal, local_window_size, wide_q.dtype)
    if attention_bias is not None:
        widths = [[0, 0]] * 3 + [[0, capacity - ops.size_of(attention_bias, 3)]]
        added += ops.pad(ops.widened(ops.ensure_rank(attention_bias, 4)), ops.integers(widths), 0)
    groups = num_heads // kv_num_heads
    if is_plain:
        form: dict[str, Any] = {"groups": groups, "zero_masked_rows": local_window_size > 0}
        y = ops.attention(wide_q, wide_k, wide_v, added, scale=scale or None, **form)
    else:
        y = _shaped_attention(wide_q, wide_k, wide_v, added, sink, scale, softcap, groups)
    return [merge_heads(ops.cast(y, q.dtype)), k, v]
