"""The op that exists only in a plan, where it stands for several nodes with known shapes."""

from __future__ import annotations

import math
from typing import Any

from graphferry.graph import TensorType, Value, primitive


def _layer_types(x: Value, *others: Value, shape: Any, margins: Any, **attrs: Any) -> TensorType:
    pairs = zip(shape, margins or [()] * len(shape), strict=True)
    return TensorType(x.dtype, [size + sum(margin) for size, margin in pairs])


@primitive("layer", types=_layer_types, is_registered=False)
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
    The function only gives the signature: the steps come from an emitter.
    """
