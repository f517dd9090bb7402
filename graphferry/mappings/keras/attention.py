"""Keras's attention layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from string import ascii_lowercase
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.activations import SOFTMAX_ZEROES, masked_softmax
from graphferry.mappings.keras.core import einsum_product
from graphferry.mappings.keras.site import Masked, Site, leaves
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axes


def _all_of(*masks: Value | None) -> Value | None:
    present = [ops.cast(mask, BOOL) for mask in masks if mask is not None]
    return reduce(ops.boolean_and, present) if present else None


def _at(mask: Value | None, axis: int) -> Value | None:
    return None if mask is None else ops.expand_dims(mask, axis)


def _distances(query: Value, key: Value, axis: int) -> Value:
    """How far each query lies after each key."""
    rows, columns = (ops.arange(0, ops.size_of(x, axis), 1) for x in (query, key))
    return rows[:, None] - columns


@keras_layer("Attention", "AdditiveAttention")
def attention(
    inputs: tuple[Value, Value] | tuple[Value, Value, Value],
    *,
    use_scale: bool,
    score_mode: str = "dot",
    dropout: float = 0,
    causal: bool = False,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
    site: Site,
) -> list[Any]:
    site.refuse_training(dropout)
    query, value, key = inputs[0], inputs[1], inputs[-1]
    query_mask, value_mask = [*site.masks, None][:2]
    scale = site.weight("scale") if use_scale else None

    def scaled(x: Value) -> Value:
        return x if scale is None else x * scale

    if site.layer.op == "AdditiveAttention":
        scores = ops.reduce_sum(scaled(ops.tanh(_pair_sums(query, key))), -1)
    elif choice(score_mode, {"dot": False, "concat": True}, "score_mode"):
        scores = ops.reduce_sum(ops.tanh(scaled(_pair_sums(query, key))), -1)
        scores *= site.weight("concat_score_weight")
    else:
        scores = scaled(query @ ops.matrix_transpose(key))
    is_causal = causal or use_causal_mask
    mask = _all_of(_at(value_mask, -2), _distances(query, key, -2) >= 0 if is_causal else None)
    weights = masked_softmax(scores, mask, -1, zeroes=site.version >= (3, 16))
    y = weights @ value
    if query_mask is not None:
        y = ops.select(ops.cast(query_mask, BOOL)[..., None], y, 0)
    return [Masked(y, query_mask), *[weights] * return_attention_scores]


def _pair_sums(query: Value, key: Value) -> Value:
    return ops.expand_dims(query, -2) + ops.expand_dims(key, -3)


@keras_layer(
    "MultiHeadAttention",
    "GroupedQueryAttention",
    # The weights have the sizes, and the other two change only speed and rounding.
    ignores=[
        *("num_heads", "key_dim", "value_dim", "query_shape", "key_shape", "value_shape"),
        *("head_dim", "num_query_heads", "num_key_value_heads"),
        *("flash_attention", "softmax_robust_masking"),
    ],
)
def multi_head_attention(
    *tensors: Value | None,
    query: Value | None = None,
    value: Value | None = None,
    key: Value | None = None,
    query_mask: Value | None = None,
    value_mask: Value | None = None,
    key_mask: Value | None = None,
    attention_mask: Value | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    dropout: float,
    use_bias: bool,
    use_gate: bool = False,
    output_shape: int | Sequence[int] | None = None,
    attention_axes: int | Sequence[int] | None = None,
    sliding_window: int | None = None,
    site: Site,
) -> list[Any]:
    site.refuse_training(dropout)
    query, value, key = [*tensors, *(query, value, key)[len(tensors) :]]
    if query is None or value is None:
        raise GraphFerryError("it needs a query and a value")
    own = [site.mask_of(*argument) for argument in enumerate(("query", "value", "key"))]
    own = own if site.version >= (2, 10) else [None] * 3
    if site.layer.op == "MultiHeadAttention" and site.version >= (3, 8):
        # It strips its inputs of their masks, for every later layer that reads them.
        site.stripped += [x for x in (query, value, key) if x is not None]
        query_mask = None
    given = zip((query_mask, value_mask, key_mask), own, (-1, -2, -2), strict=True)
    mask = _all_of(attention_mask, *(_at(b if a is None else a, axis) for a, b, axis in given))
    if sliding_window is not None:
        mask = _all_of(mask, (abs(_distances(query, value, 1)) < sliding_window)[None])
    named = range(1, query.ndim - 1) if attention_axes is None else leaves(attention_axes)
    axes = normalize_axes(list(named), query.ndim)
    is_plain = not return_attention_scores and query.ndim == 3 and axes == (1,)
    if use_causal_mask and not (is_plain and mask is None):
        mask, use_causal_mask = _all_of(mask, (_distances(query, value, 1) >= 0)[None]), False

    def projected(x: Value, part: str) -> Value:
        front = ascii_lowercase[: x.ndim - 1]
        return einsum_product(x, f"{front}x,xyz->{front}yz", use_bias, site, f"{part}_dense")

    q, k = projected(query, "query"), projected(value if key is None else key, "key")
    gate = ops.sigmoid(projected(query, "gate")) if use_gate else None
    v = projected(value, "value")
    # Keras goes through its Softmax layer, unless it can use a fused kernel.
    zeroes = site.version >= SOFTMAX_ZEROES and (dropout > 0 or not is_plain)
    if is_plain:
        y, scores = _attend(q, k, v, mask, use_causal_mask, zeroes), None
    else:
        y, scores = _attend_over_axes(q, k, v, mask, axes, zeroes)
    front, back = ascii_lowercase[: query.ndim - 1], "rstuvw"[: len([*leaves(output_shape or 1)])]
    y = y if gate is None else y * gate
    y = einsum_product(y, f"{front}yz,yz{back}->{front}{back}", use_bias, site, "output_dense")
    return [Masked(y, own[0]), *[scores] * return_attention_scores]


def _groups(q: Value, k: Value) -> int:
    return (q.dims[-2] or 1) // (k.dims[-2] or 1)


def _for_scores(mask: Value, rank: int, count: int) -> Value:
    """`mask` for scores that end in heads, `count` axes of queries and `count` of keys."""
    while mask.ndim < rank:
        mask = ops.expand_dims(mask, -2 * count - 1)
    return mask


def _attend(q: Value, k: Value, v: Value, mask: Value | None, causal: bool, zeroes: bool) -> Value:
    """The usual form, on tensors of [batch, position, head, feature]."""
    attend = partial(ops.attention, causal=causal, groups=_groups(q, k))
    q, k, v = (ops.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))
    if mask is None:
        y = attend(q, k, v)
    elif zeroes:
        y = attend(q, k, v, _for_scores(mask, 4, 1), zero_masked_rows=True)
    else:
        # A query that may see no key weighs them all alike.
        sees_any = ops.reduce_any(mask := _for_scores(mask, 4, 1), -1, keepdims=True)
        y = attend(ops.select(sees_any, q, 0), k, v, mask | ~sees_any)
    return ops.transpose(y, [0, 2, 1, 3])


def _attend_over_axes(
    q: Value, k: Value, v: Value, mask: Value | None, axes: Sequence[int], zeroes: bool
) -> tuple[Value, Value]:
    """The result and the scores. The axes that are not among `axes` count as batches."""
    if (groups := _groups(q, k)) > 1:
        heads = ops.arange(0, ops.size_of(q, -2), 1) // groups
        k, v = ops.gather(k, heads, axis=-2), ops.gather(v, heads, axis=-2)
    ours = ascii_lowercase[: q.ndim]
    theirs = "".join(char.upper() if axis in axes else char for axis, char in enumerate(ours))
    shared = "".join(char for axis, char in enumerate(ours[:-1]) if axis not in axes)
    pairs = shared + "".join(labels[axis] for labels in (ours, theirs) for axis in axes)
    q *= (q.dims[-1] or 1) ** -0.5
    scores = ops.einsum(q, k, equation=f"{ours},{theirs}->{pairs}")
    mask = None if mask is None else _for_scores(mask, len(pairs), len(axes))
    scores = masked_softmax(scores, mask, list(range(-len(axes), 0)), zeroes)
    return ops.einsum(scores, v, equation=f"{pairs},{theirs}->{ours}"), scores
