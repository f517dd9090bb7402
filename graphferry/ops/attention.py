"""Scaled dot-product attention."""

from __future__ import annotations

import math

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import BOOL
from graphferry.ops.rules import Sample, bools, floats, require, sample


def _samples() -> list[Sample]:
    q, k, v = floats(2, 4, 3, 2), floats(2, 2, 5, 2, seed=1), floats(2, 2, 5, 3, seed=2)
    return [
        sample(floats(3, 2), floats(4, 2, seed=1), floats(4, 3, seed=2)),
        sample(q, k, v, floats(2, 1, 1, 5), scale=0.3, groups=2),
        sample(q[:, :2], k, v, bools(3, 5), causal=True, zero_masked_rows=True),
    ]


@composite("attention", same=(0, 1, 2), samples=_samples)
def attention(
    query: Value,
    key: Value,
    value: Value,
    /,
    *mask: Value,
    scale: float | None = None,
    causal: bool = False,
    groups: int = 1,
    zero_masked_rows: bool = False,
) -> Value:
    """`softmax(query @ key.T * scale + mask) @ value`, on tensors of `[..., position, feature]`.

    `scale` is by default one over the root of the number of features. The optional `mask` is a
    bias, or is boolean and false where the bias is minus infinity. With `causal`, query `i` sees
    only the keys up to `i`. Heads are on axis -3, and `groups` neighbouring heads of the query
    share one of the key and the value. A query that may see no key gives NaN, as the formula does,
    or zeros with `zero_masked_rows`.
    """
    require(query, "f")
    if len(mask) > 1 or groups < 1:
        raise GraphFerryError("attention takes at most one mask, and a positive number of groups")
    q, k, v = map(ops.widened, (query, key, value))
    if groups > 1:
        heads = ops.arange(0, ops.size_of(k, -3) * groups, 1) // groups
        k, v = ops.gather(k, heads, axis=-3), ops.gather(v, heads, axis=-3)
    scores = q @ ops.matrix_transpose(k)
    scores *= ops.rsqrt(ops.cast(ops.size_of(q, -1), q.dtype)) if scale is None else scale
    bias = attention_bias(q, k, *mask, causal=causal)
    if bias is None or not zero_masked_rows:
        return ops.cast(ops.softmax(scores if bias is None else scores + bias) @ v, query.dtype)
    # The bias of such a row is replaced too, so that its gradient is finite.
    is_masked = masked_rows(bias)
    y = ops.softmax(scores + ops.select(is_masked, 0, bias)) @ v
    return ops.cast(ops.select(is_masked, 0, y), query.dtype)


def attention_bias(q: Value, k: Value, mask: Value | None = None, *, causal: bool) -> Value | None:
    """All that `attention` adds to its scores, in the dtype of `q`."""
    bias, hidden = None, ops.constant(-math.inf, q.dtype)
    if mask is not None:
        bias = ops.select(mask, 0, hidden) if mask.dtype == BOOL else ops.cast(mask, q.dtype)
    if causal:
        rows, columns = (ops.arange(0, ops.size_of(x, -2), 1) for x in (q, k))
        future = ops.select(columns <= ops.expand_dims(rows, 1), 0, hidden)
        bias = future if bias is None else bias + future
    return bias


def masked_rows(bias: Value) -> Value:
    """Where a whole row of `bias` is minus infinity. The last axis is kept."""
    is_hidden = ops.equal(bias, -math.inf)
    return is_hidden if bias.rank == 0 else ops.reduce_all(is_hidden, -1, keepdims=True)
