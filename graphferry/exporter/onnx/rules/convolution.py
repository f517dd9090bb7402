"""Convolutions. The forms and dtypes that onnxruntime lacks are left to the decompositions."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.fusion import conv_with_bias
from graphferry.exporter.onnx.open_sizes import strided_spread
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.onnx.windows import channels_first, layer, window_attributes
from graphferry.exporter.targets import Site, only_if
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, is_narrow_float
from graphferry.graph.types import tensor_type
from graphferry.ops.decompositions.windows import (
    entries_of,
    group_count,
    is_empty,
    padded,
    ranked,
    sizes_of,
)
from graphferry.ops.windows import plan_sweeps, value_sweeps

_ANY_SIZE = 2**21


def _has_operator(x: Value, w: Value, groups: Any) -> bool:
    is_float32 = x.dtype == FLOAT32 or is_narrow_float(x.dtype)
    return is_float32 and isinstance(groups, int) and None not in w.dims[:-2]


def onnx_filter(w: Value) -> Value:
    return ops.transpose(w, [w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)])


@to_onnx(ops.conv)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    site: Site,
    groups: int | None,
    **geometry: Any,
) -> Value:
    x, w = ranked(tensor_type(site.result), x, w)
    *window, depth, _ = sizes_of(w)
    count, sweeps = group_count(sizes_of(x)[-1], depth, groups), value_sweeps(x, window, **geometry)
    if is_empty(x, w, [sweep.stops for sweep in sweeps]) or not _has_operator(x, w, count):
        y = ops.conv.expand([x, w], {"groups": groups, **geometry})
        return y if bias is None else y + bias
    attrs = window_attributes(sweeps, geometry["padding"])
    if attrs is None:
        x, attrs = padded(x, sweeps, 0), window_attributes(sweeps, "valid")
    return layer(site, "Conv", x, onnx_filter(w), bias, group=count, **attrs or {})


@to_onnx(conv_with_bias)
def biased(x: Value, w: Value, bias: Value, geometry: Any, *, site: Site) -> Value:
    return conv(x, w, bias, site=site, **geometry)


@to_onnx(ops.conv_transpose)
def conv_transpose(y: Value, w: Value, shape: Value, *, site: Site, **geometry: Any) -> Value:
    y, w = ranked(tensor_type(site.result), y, w)
    return _spread(site, y, w, entries_of(shape, y.ndim)[1:], **geometry)


@to_onnx(strided_spread)
def spread_by_strides(
    y: Value, w: Value, *bias: Value, channels: int, ends: Any, geometry: Any, site: Site
) -> Value:
    """The padding is the same at any size, so one stands for all."""
    y, w = ranked(tensor_type(site.result), y, w)
    only_if(0 not in (site.shape or ()))
    sizes = [stride * _ANY_SIZE + end for stride, end in ends]
    return _spread(site, y, w, [*sizes, channels], *bias, **geometry)


def _spread(
    site: Site, y: Value, w: Value, sizes: Any, *bias: Value, groups: int | None, **geometry: Any
) -> Value:
    """`sizes` are those of the result, but for its batch."""
    groups = group_count(sizes[-1], sizes_of(w)[-2], groups)
    only_if(_has_operator(y, w, groups) and not is_empty(y, w, sizes))
    sweeps = plan_sweeps(sizes[:-1], sizes_of(w)[:-2], **geometry)
    ends = [[-s.before, s.before + s.size - s.reach] for s in sweeps]
    attrs = {"group": groups, **(window_attributes(sweeps, "valid") or {})}
    if all(isinstance(n, int) for pair in ends for n in pair):
        attrs["pads"] = [*(-start for start, _ in ends), *(max(-end, 0) for _, end in ends)]
        attrs["output_padding"] = [max(end, 0) for _, end in ends]
        return layer(site, "ConvTranspose", y, onnx_filter(w), *bias, **attrs)
    loose = TensorType(y.dtype, (y.dims[0], *[None] * (y.ndim - 1)))
    made = node("ConvTranspose", channels_first(y), onnx_filter(w), result=loose, **attrs)
    return ops.pad(ops.move_axis(made, 1, -1), ops.integers([[0, 0], *ends, [0, 0]]), 0)
