"""Constants, and the ops that rearrange elements or read a size."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.builder import count_expansion
from graphferry.graph.dtypes import INT32
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import Ints, Sizes, entries_of, is_same, sizes_of, spread
from graphferry.mappings.stablehlo.broadcasting import Broadcast
from graphferry.mappings.stablehlo.site import Site


@stablehlo_op("stablehlo.constant", "chlo.constant")
def constant(*, value: Any) -> Value | Broadcast:
    if not isinstance(value, np.ndarray):
        raise GraphFerryError("its value is not a dense tensor")
    if value.size < 2 or any(value.strides):
        return ops.constant(value)
    count_expansion(value.nbytes)
    return Broadcast(ops.constant(np.asarray(value.flat[0])), value.shape)


@stablehlo_op("chlo.constant_like")
def constant_like(x: Value, *, value: Any, site: Site) -> Broadcast:
    return Broadcast(ops.constant(value, site.result().dtype), sizes_of(x))


@stablehlo_op("@AllocateBuffer")
def uninitialized(*, site: Site) -> Broadcast:
    return Broadcast(ops.zero(site.result().dtype), site.dims)


@stablehlo_op("stablehlo.transpose")
def transpose(x: Value, *, permutation: Ints) -> Value:
    return ops.transpose(x, permutation)


@stablehlo_op("stablehlo.reverse")
def reverse(x: Value, *, dimensions: Ints) -> Value:
    return ops.reverse(x, dimensions)


@stablehlo_op("stablehlo.concatenate")
def concatenate(*parts: Value, dimension: int) -> Value:
    return ops.concat(*parts, axis=dimension)


@stablehlo_op("stablehlo.slice")
def sliced(x: Value, *, start_indices: Sizes, limit_indices: Sizes, strides: Sizes) -> Value:
    parts = list(zip(start_indices, limit_indices, strides, strict=True))
    key = [
        slice(None) if all(map(is_same, part, (0, size, 1))) else slice(*part)
        for part, size in zip(parts, x.dims, strict=True)
    ]
    return x[tuple(key)]


@stablehlo_op("stablehlo.real_dynamic_slice")
def real_dynamic_slice(x: Value, *bounds: Value) -> Value:
    starts, limits, strides = (entries_of(vector, x.ndim) for vector in bounds)
    return sliced(x, start_indices=starts, limit_indices=limits, strides=strides)


@stablehlo_op("stablehlo.pad")
def pad(
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sizes,
    edge_padding_high: Sizes,
    interior_padding: Sizes,
) -> Value:
    widths = [list(pair) for pair in zip(edge_padding_low, edge_padding_high, strict=True)]
    x = spread(ops.ensure_rank(x, len(widths)), interior_padding, fill)
    return ops.pad(x, widths, fill) if widths else x


@stablehlo_op("stablehlo.dynamic_pad")
def dynamic_pad(x: Value, fill: Value, *amounts: Value) -> Value:
    low, high, interior = (entries_of(vector, x.rank) for vector in amounts)
    return pad(x, fill, edge_padding_low=low, edge_padding_high=high, interior_padding=interior)


@stablehlo_op("stablehlo.get_dimension_size")
def get_dimension_size(x: Value, *, dimension: int) -> Value:
    return ops.cast(ops.size_of(x, dimension), INT32)


@stablehlo_op("stablehlo.set_dimension_size")
def set_dimension_size(x: Value, size: Value, *, dimension: int) -> Value:
    ops.check(ops.cast(size, np.int64) <= ops.size_of(x, dimension), message="an axis cannot grow")
    return ops.slice_axis(x, dimension, 0, size)
