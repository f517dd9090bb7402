"""ONNX's attention operators. The rarer forms are computed by the function bodies that define them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, is_integer
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site


@onnx_op("LinearAttention", "RotaryEmbedding", "ai.onnx.preview.FlexAttention")
def by_definition(*inputs: Value | None, site: Site, **attrs: Any) -> list[Value]:
    return site.by_definition(inputs)


@onnx_op("Attention", op=ops.attention)
def attention(*inputs: Value | None, site: Site, **attrs: Any) -> Sequence[Value | None]:
    """Narrow floats are rounded once, at the end, rather than after each step."""
    query, key, value, mask, *cache = [*inputs, None]
    assert query is not None and key is not None and value is not None
    is_usual = key.rank in (3, 4) and (mask is None or (mask.rank and not is_integer(mask.dtype)))
    if is_usual and not any(site.outputs[1:]) and all(x is None for x in cache):
        masks = [] if mask is None else [_padded(mask, key) if site.version >= 24 else mask]
        if (y := _plain_attention(query, key, value, *masks, **attrs)) is not None:
            return [y]
    wide = [None if x is None else ops.widened(x) for x in inputs]
    results = zip(site.by_definition(wide), (query, key, value, query), strict=False)
    return [None if y is None else ops.cast(y, like.dtype) for y, like in results]


def _padded(mask: Value, key: Value) -> Value:
    """A mask that is too short hides the keys beyond its end."""
    if mask.dims[-1] is not None and mask.dims[-1] == key.dims[-2]:
        return mask
    widths = [*[[0, 0]] * (mask.ndim - 1), [0, ops.size_of(key, -2) - ops.size_of(mask, -1)]]
    return ops.pad(mask, ops.integers(widths), False if mask.dtype == BOOL else -math.inf)


def _plain_attention(q: Value, k: Value, v: Value, *mask: Value, **attrs: Any) -> Value | None:
    """The form that is our op: with known heads, and without a cap or a window."""
    has_window = any(attrs.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    if has_window or attrs.get("softcap") or attrs.get("softmax_precision") or q.dtype != v.dtype:
        return None
    counts = [attrs.get(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    is_packed = q.rank == k.rank == v.rank == 3 and all(counts)
    if is_packed:
        q, k, v = map(split_heads, (q, k, v), counts)
    elif any(counts) or not q.rank == k.rank == v.rank == 4:
        return None
    heads, shared = q.dims[1], k.dims[1]
    if not heads or not shared or heads % shared or v.dims[1] != shared:
        return None
    form: dict[str, Any] = {"scale": attrs.get("scale"), "causal": bool(attrs.get("is_causal"))}
    y = ops.attention(q, k, v, *mask, **form, groups=heads // shared, zero_masked_rows=True)
    return merge_heads(y) if is_packed else y


def merge_heads(x: Value) -> Value:
    batch, heads, length, width = (ops.size_of(x, axis) for axis in range(4))
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), [batch, length, heads * width])


def split_heads(x: Value, heads: Any) -> Value:
    batch, length, width = (ops.size_of(x, axis) for axis in range(3))
    return ops.transpose(ops.reshape(x, [batch, length, heads, width // heads]), (0, 2, 1, 3))
