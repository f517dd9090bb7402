"""The ops that exist only on the way to a schedule, where each stands for several nodes.

They are composites, so that the interpreter can check a fusion.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.graph import OPS, Value, composite


@composite("layer", is_registered=False)
def layer(
    x: Value,
    weights: Value,
    bias: Value,
    /,
    *residual: Value,
    geometry: tuple[tuple[str, Any], ...] | None,
    scale: Sequence[float] = (),
    low: float = -math.inf,
    high: float = math.inf,
) -> Value:
    """`clip(product * scale + bias + residual, low, high)`, computed in the dtype of `bias`.

    The product is a convolution with the attributes in `geometry`, or without those a matmul.
    """
    x, weights = ops.cast(x, bias.dtype), ops.cast(weights, bias.dtype)
    y = ops.conv(x, weights, **dict(geometry)) if geometry else x @ weights
    y = sum((bias, *residual), y * np.array(scale, bias.dtype) if scale else y)
    y = y if low == -math.inf else ops.maximum(y, low)
    return y if high == math.inf else ops.minimum(y, high)


@composite("zeroing_attention", is_registered=False)
def zeroing_attention(q: Value, k: Value, v: Value, /, *mask: Value, scale: float) -> Value:
    """`attention` with zeros for the weights that are NaN, as PyTorch exports it."""
    weights = ops.softmax(sum(mask, q @ ops.matrix_transpose(k) * scale))
    return ops.select(ops.is_nan(weights), 0, weights) @ v


ATTENTIONS = (ops.attention, zeroing_attention)


class Operation(NamedTuple):
    op: str
    operands: tuple[int, ...]
    """Positions among the inputs of the expression, followed by the results of its operations."""
    attrs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Expression:
    """Elementwise ops, of which the last gives the result."""

    operations: tuple[Operation, ...]


@composite("map", elementwise=True, is_registered=False)
def elementwise_map(*inputs: Value, expression: Expression) -> Value:
    """Several elementwise ops, in one pass over memory."""
    values = list(inputs)
    for name, operands, attrs in expression.operations:
        values.append(OPS[name](*(values[position] for position in operands), **dict(attrs)))
    return values[-1]
