"""General products and convolutions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.stablehlo.decoding import element_dtype
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT32, DType, is_float, is_inexact
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import (
    Ints,
    inverse,
    other_axes,
    regrouped,
    reshaped,
    sizes_of,
    spread,
)
from graphferry.mappings.stablehlo.site import Site


class DotAxes(NamedTuple):
    lhs_batching_dimensions: Ints = ()
    rhs_batching_dimensions: Ints = ()
    lhs_contracting_dimensions: Ints = ()
    rhs_contracting_dimensions: Ints = ()


class ConvolutionAxes(NamedTuple):
    input_batch_dimension: int
    input_spatial_dimensions: Ints
    input_feature_dimension: int
    kernel_spatial_dimensions: Ints
    kernel_input_feature_dimension: int
    kernel_output_feature_dimension: int
    output_batch_dimension: int
    output_spatial_dimensions: Ints
    output_feature_dimension: int


def _are_bytes(a: Value, b: Value, result: DType) -> bool:
    return result == INT32 and {a.dtype.name, b.dtype.name} <= {"int8", "uint8"}


def _widest(a: Value, b: Value, result: DType) -> list[Value]:
    dtype = max((result, a.dtype, b.dtype), key=lambda dtype: (is_inexact(dtype), dtype.itemsize))
    return [ops.cast(x, INT32 if dtype == BOOL else dtype) for x in (a, b)]


def general_dot(a: Value, b: Value, axes: DotAxes, result: DType) -> Value:
    """One matrix product. The result has the batch axes, then the other ones of `a` and of `b`."""
    a_batch, b_batch, a_summed, b_summed = axes
    a_free, b_free = other_axes(a.ndim, a_batch, a_summed), other_axes(b.ndim, b_batch, b_summed)
    if (len(a_batch), len(a_summed)) != (len(b_batch), len(b_summed)):
        raise GraphFerryError(
            f"the axes {[*a_batch, *a_summed]} and {[*b_batch, *b_summed]} do not pair up"
        )
    a_sizes, b_sizes = sizes_of(a), sizes_of(b)
    sizes = [*(a_sizes[axis] for axis in (*a_batch, *a_free)), *(b_sizes[axis] for axis in b_free)]
    # Without a batch, a matrix product takes any number of axes on its left.
    rows = [a_free] if a_batch or not a_free else [[axis] for axis in a_free]
    a = regrouped(a, [*([axis] for axis in a_batch), *rows, a_summed])
    b = regrouped(b, [*([axis] for axis in b_batch), b_summed, b_free])
    if _are_bytes(a, b, result):
        y = ops.integer_matmul(a, b, ops.zero(a.dtype), ops.zero(b.dtype))
    else:
        y = ops.cast(ops.matmul(*_widest(a, b, result)), result)
    return y if len(b_free) == 1 and all(len(row) == 1 for row in rows) else reshaped(y, sizes)


@stablehlo_op("stablehlo.dot_general", ignores=["precision_config"])
def dot_general(
    a: Value, b: Value, *, dot_dimension_numbers: Mapping[str, Any], algorithm: str = "", site: Site
) -> Value:
    """An algorithm of a single product rounds the operands. The others approach full precision."""
    if re.search(r"num_primitive_operations = 1\b", algorithm):
        types = re.findall(r"hs_precision_type = (\w+)", algorithm)
        pairs = zip((a, b), types, strict=True)
        a, b = (x if t == "tf32" else ops.cast(x, element_dtype(t)) for x, t in pairs)
    return general_dot(a, b, DotAxes(**dot_dimension_numbers), site.result().dtype)


@stablehlo_op("stablehlo.dot", ignores=["precision_config"])
def dot(a: Value, b: Value, *, site: Site) -> Value:
    return general_dot(a, b, DotAxes((), (), [a.ndim - 1], [0]), site.result().dtype)


@stablehlo_op("stablehlo.einsum", "stablehlo.unary_einsum")
def einsum(*operands: Value, einsum_config: str) -> Value:
    return ops.einsum(*operands, equation=einsum_config)


def _transposed_conv(
    x: Value, w: Value, steps: Ints, dilations: Ints, widths: Sequence[Ints]
) -> Value | None:
    """The convolution of `x` spread out by `steps`, without multiplying the zeros between."""
    taps: Any = w.dims[:-2]
    if None in taps or 0 in x.dims or not is_float(x.dtype):
        return None
    reaches = [(n - 1) * dilation for n, dilation in zip(taps, dilations, strict=True)]
    crops = [[reach - n for n in pair] for reach, pair in zip(reaches, widths, strict=True)]
    batch, *sizes, _ = sizes_of(x)
    rows = zip(sizes, steps, reaches, crops, strict=True)
    sizes = [(n - 1) * step + (reach + 1 - sum(crop)) for n, step, reach, crop in rows]
    if np.min(crops) < 0 or any(isinstance(n, int) and n < 1 for n in sizes):
        return None
    w = ops.move_axis(ops.reverse(w, range(len(taps))), -1, -2)
    return ops.conv_transpose(x, w, [batch, *sizes, sizes_of(w)[-2]], steps, dilations, crops)


def general_conv(
    x: Value,
    w: Value,
    axes: ConvolutionAxes,
    result: DType,
    *,
    strides: Ints,
    padding: Value,
    input_dilations: Ints,
    dilations: Ints,
    groups: int,
    batch_groups: int,
    flipped: Ints = (),
) -> Value:
    """`padding` has a row for each spatial axis, and the filter is reversed on those `flipped`."""
    x_order, w_order, y_order = (
        np.hstack(axes[at : at + 3]).astype(int).tolist() for at in (0, 3, 6)
    )
    if other_axes(len(x_order), y_order):
        raise GraphFerryError("the input and the output must have the same number of axes")
    x, w = ops.transpose(x, x_order), ops.reverse(ops.transpose(w, w_order), flipped)
    if is_flat := x.ndim == 2:
        # Our convolutions need a spatial axis.
        x, w, padding = x[:, None], w[None], ops.constant([[0, 0]])
        strides = input_dilations = dilations = [1]
    if batch_groups != 1:
        # Each part of the batch becomes a group of channels.
        batch, *sizes, channels = sizes_of(x)
        batch, groups = batch // batch_groups, groups * batch_groups
        x = ops.move_axis(reshaped(x, [batch_groups, batch, *sizes, channels]), 0, -2)
        x = reshaped(x, [batch, *sizes, batch_groups * channels])
    are_bytes, y = _are_bytes(x, w, result), None
    x, w = (x, w) if are_bytes else _widest(x, w, result)
    widths: Any = None if padding.known is None else padding.known.tolist()
    if widths and groups == 1 and set(strides) == {1} != set(input_dilations):
        y = _transposed_conv(x, w, input_dilations, dilations, widths)
    if y is None:
        x = spread(x, [0, *(step - 1 for step in input_dilations)], ops.zero(x.dtype))
        if widths is None or (padding.known < 0).any():
            x, widths = (
                ops.pad(x, ops.pad(padding, [[1, 1], [0, 0]], 0), ops.zero(x.dtype)),
                "valid",
            )
        geometry = strides, dilations, widths, groups
        if are_bytes:
            y = ops.integer_conv(x, w, ops.zero(x.dtype), ops.zero(w.dtype), *geometry)
        else:
            y = ops.conv(x, w, *geometry)
    return ops.transpose(ops.cast(ops.squeeze(y, 1) if is_flat else y, result), inverse(y_order))


@stablehlo_op("stablehlo.convolution", "stablehlo.dynamic_conv", ignores=["precision_config"])
def convolution(
    x: Value,
    w: Value,
    computed_padding: Value | None = None,
    *,
    dimension_numbers: Mapping[str, Any],
    window_strides: Ints = (),
    padding: Any = None,
    lhs_dilation: Ints = (),
    rhs_dilation: Ints = (),
    window_reversal: Sequence[bool] = (),
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    site: Site,
) -> Value:
    ones = [1] * (x.ndim - 2)
    if computed_padding is None:
        widths = np.zeros((len(ones), 2)) if padding is None else np.reshape(padding, (-1, 2))
        computed_padding = ops.constant(widths.astype(np.int64))
    return general_conv(
        x,
        w,
        ConvolutionAxes(**dimension_numbers),
        site.result().dtype,
        strides=window_strides or ones,
        padding=computed_padding,
        input_dilations=lhs_dilation or ones,
        dilations=rhs_dilation or ones,
        groups=feature_group_count,
        batch_groups=batch_group_count,
        flipped=[axis for axis, is_flipped in enumerate(window_reversal) if is_flipped],
    )
