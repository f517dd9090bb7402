"""Ops that exist only in a plan. Each stands for several nodes of a graph with known shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphferry.graph import Op, TensorType, Value
from graphferry.graph.types import broadcast_shapes


def _fused(name: str, types: Callable[..., TensorType]) -> Callable[[Callable[..., Any]], Op]:
    """The decorated function gives the signature. The steps come from an emitter, not a kernel."""
    return lambda signature: Op(name=name, kernel=signature, types=types, is_registered=False)


def _like_first(x: Value, *others: Value, **attrs: Any) -> TensorType:
    return x.tensor


def _layer_types(x: Value, *others: Value, shape: Any, margins: Any, **attrs: Any) -> TensorType:
    pairs = zip(shape, margins or [()] * len(shape), strict=True)
    return TensorType(x.dtype, [size + sum(margin) for size, margin in pairs])


@_fused("layer", _layer_types)
def layer(
    x: Value,
    weights: Value,
    bias: Value,
    /,
    *residual: Value,
    shape: tuple[int, ...],
    geometry: tuple[tuple[str, Any], ...] | None,
    low: float = -math.inf,
    high: float = math.inf,
    margins: tuple[tuple[int, int], ...] | None = None,
) -> None:
    """`clip(product + bias + residual, low, high)`: a convolution or, without `geometry`, a matmul.

    The result, of `shape`, is set within `margins` of zeros, which spares the next layer a copy.
    """


@_fused("standardize", _like_first)
def standardize(x: Value, /, epsilon: float) -> None:
    """`(x - mean) / sqrt(variance + epsilon)`, over the last axis."""


@_fused("gelu", _like_first)
def gelu(x: Value, /) -> None:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""


def _attention_types(q: Value, k: Value, v: Value, *mask: Value, scale: float) -> TensorType:
    batch = broadcast_shapes(q.dims[:-2], k.dims[:-2], v.dims[:-2]) or ()
    return TensorType(q.dtype, (*batch, q.dims[-2], v.dims[-1]))


@_fused("attention", _attention_types)
def attention(q: Value, k: Value, v: Value, /, *mask: Value, scale: float) -> None:
    """`softmax(q @ k * scale + mask) @ v`."""
