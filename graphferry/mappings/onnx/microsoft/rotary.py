"""Rotary position embeddings."""

from __future__ import annotations

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.attention import merge_heads, split_heads


def rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`x`, of [batch, head, position, feature], with its leading pairs of features turned.

    `cos` and `sin` have a row for each position and a column for each pair. A pair is two
    neighbours if `interleaved`, and otherwise has one feature in each half of those that turn.
    """
    pairs = ops.size_of(cos, 1)
    cos, sin = (
        ops.widened(ops.gather(ops.ensure_rank(table, 2), positions, wrap=False))[:, None]
        for table in (cos, sin)
    )
    wide = ops.widened(x)
    if interleaved:
        real, imaginary = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    else:
        real, imaginary = ops.split(wide, [pairs, pairs], -1)
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    if interleaved:
        parts = [ops.reshape(ops.stack(parts, -1), ops.concat(ops.shape_of(x)[:-1], [2 * pairs]))]
    if pairs.known is None or x.dims[-1] != 2 * pairs.known:
        parts.append(wide[..., 2 * pairs :])
    return ops.ensure_shape(ops.cast(ops.concat(*parts, axis=-1), x.dtype), x.shape)


@onnx_op("com.microsoft.RotaryEmbedding", ignores=["scale", "is_packed_batching"])
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    /,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """A single number for `positions` is the first of them. No kernel applies `scale`."""
    if rotary_embedding_dim:
        cos = ops.ensure_shape(cos, (None, rotary_embedding_dim // 2))
    if x.ndim == 3 and rotary_embedding_dim and not num_heads:
        raise GraphFerryError("rotary_embedding_dim needs num_heads")
    if positions.ndim < 2:
        positions = (ops.scalar(positions) + ops.arange(0, ops.size_of(x, -2), 1))[None]
    if x.ndim != 3:
        return rotated(ops.ensure_rank(x, 4), positions, cos, sin, interleaved)
    heads = num_heads or ops.size_of(x, 2) // (2 * ops.size_of(cos, 1))
    return merge_heads(rotated(split_heads(x, heads), positions, cos, sin, interleaved))
