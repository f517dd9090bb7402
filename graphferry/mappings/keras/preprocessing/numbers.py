"""Scaling numbers, and the layers that only hold others."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.mappings.keras.operations.nn import EPSILON
from graphferry.mappings.keras.operations.operands import Axes, tensor
from graphferry.mappings.keras.preprocessing import preprocessing_layer
from graphferry.mappings.keras.site import Masked, Site


@preprocessing_layer("Rescaling")
def rescaling(x: Value, *, scale: Any, offset: Any = 0, site: Site) -> Masked:
    y = site.cast(x) * tensor(scale, site.dtype)
    return site.masked(
        y if isinstance(offset, int | float) and not offset else y + tensor(offset, site.dtype)
    )


@preprocessing_layer("Normalization")
def normalization(
    x: Value,
    *,
    axis: Axes = -1,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
    site: Site,
) -> Masked:
    kept = () if axis is None else sorted(ops.normalize_axes(axis, x.ndim))
    if mean is None:
        mean, variance = site.weight("mean"), site.weight("variance")
        if len(site.layer.weights) > 2:
            site.stored("count")

    def spread(statistic: Any) -> Value:
        """Its axes are the last of those that are kept."""
        value = tensor(statistic, site.dtype)
        if value.ndim > len(kept):
            raise GraphFerryError(f"a statistic of {value.type} does not fit the axes {kept}")
        own = kept[len(kept) - value.ndim :]
        first = min(own, default=x.ndim)
        return ops.expand_dims(value, [a - first for a in range(first, x.ndim) if a not in own])

    x, mean = site.cast(x), spread(mean)
    deviation = ops.maximum(ops.sqrt(spread(variance)), EPSILON)
    return site.masked(mean + x * deviation if invert else (x - mean) / deviation)


@preprocessing_layer("Pipeline")
def pipeline(x: Value, *, site: Site) -> Masked:
    y = site.masked(x)
    for layer in site.layer.children.get("layers", []):
        (y,) = site.call(layer, y)
    return y
