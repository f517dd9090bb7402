"""Convolutions. The forms and dtypes that onnxruntime lacks become products of gathered windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.fusion import conv_with_bias
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.onnx.windows import (
    channels_first,
    is_empty,
    layer,
    padded,
    sizes_of,
    window_attributes,
)
from graphferry.exporter.targets import expected_types
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT64, is_narrow_float
from graphferry.graph.types import tensor_type
from graphferry.ops.windows import Sweep, gather_windows, plan_sweeps, value_sweeps


def _ranked(*tensors: Value) -> list[Value]:
    shape = tensor_type(expected_types()[0]).shape
    return [ops.ensure_rank(x, x.ndim if shape is None else len(shape)) for x in tensors]


def _group_count(channels: Any, w: Value, groups: int | None) -> Any:
    if groups is not None:
        return groups
    depth = sizes_of(w)[-2]
    return channels // (max(depth, 1) if isinstance(depth, int) else ops.maximum(depth, 1))


def _has_operator(x: Value, w: Value, groups: Any) -> bool:
    is_float32 = x.dtype == FLOAT32 or is_narrow_float(x.dtype)
    return is_float32 and isinstance(groups, int) and None not in w.dims[:-2]


def onnx_filter(w: Value) -> Value:
    return ops.transpose(w, [w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)])


def _window_rows(x: Value, window: Sequence[Any], groups: Any, **geometry: Any) -> Value:
    """The windows of `x`, as [groups, places, taps * channels / groups]."""
    seen = gather_windows(x, window, **geometry)
    places, depth = math.prod(sizes_of(seen)[: x.ndim - 1]), sizes_of(x)[-1] // groups
    seen = ops.transpose(
        ops.reshape(seen, [places, math.prod(window), groups, depth]), (2, 0, 1, 3)
    )
    return ops.reshape(seen, [groups, places, math.prod(window) * depth])


def _by_group(x: Value, groups: Any) -> Value:
    """[..., channels] as [groups, rows, channels / groups]."""
    *rows, channels = sizes_of(x)
    return ops.transpose(ops.reshape(x, [math.prod(rows), groups, channels // groups]), (1, 0, 2))


@to_onnx(ops.conv)
def conv(
    x: Value, w: Value, bias: Value | None = None, *, groups: int | None, **geometry: Any
) -> Value:
    x, w = _ranked(x, w)
    window, groups = sizes_of(w)[:-2], _group_count(sizes_of(x)[-1], w, groups)
    sweeps = value_sweeps(x, window, **geometry)
    shape = [sizes_of(x)[0], *(sweep.stops for sweep in sweeps), sizes_of(w)[-1]]
    if is_empty(x, w, shape):
        y = ops.broadcast_to(ops.zero(x.dtype), shape)
    elif _has_operator(x, w, groups):
        attrs = window_attributes(sweeps, geometry["padding"])
        if attrs is None:
            x, attrs = padded(x, sweeps, 0), window_attributes(sweeps, "valid")
        return layer("Conv", x, onnx_filter(w), bias, group=groups, **attrs or {})
    else:
        products = _window_rows(x, window, groups, **geometry) @ _by_group(w, groups)
        y = ops.reshape(ops.transpose(products, (1, 0, 2)), shape)
    return y if bias is None else y + bias


@to_onnx(conv_with_bias)
def biased(x: Value, w: Value, bias: Value, geometry: Any) -> Value:
    return conv(x, w, bias, **geometry)


def _listed(shape: Value, rank: int) -> list[Any]:
    entries = shape.entries() or (None,) * rank
    return [ops.cast(shape[axis], INT64) if n is None else n for axis, n in enumerate(entries)]


@to_onnx(ops.conv_transpose)
def conv_transpose(y: Value, w: Value, shape: Value, groups: int | None, **geometry: Any) -> Value:
    y, w = _ranked(y, w)
    sizes = _listed(shape, y.ndim)
    if is_empty(y, w, sizes):
        return ops.broadcast_to(ops.zero(y.dtype), sizes)
    groups = _group_count(sizes[-1], w, groups)
    sweeps = plan_sweeps(sizes[1:-1], sizes_of(w)[:-2], **geometry)
    ends = [[-s.before, s.before + s.size - s.reach] for s in sweeps]
    if not _has_operator(y, w, groups):
        spread = _spread(y, w, sweeps, groups)
    else:
        attrs = {"group": groups, **(window_attributes(sweeps, "valid") or {})}
        if all(isinstance(n, int) for pair in ends for n in pair):
            attrs["pads"] = [*(-start for start, _ in ends), *(max(-end, 0) for _, end in ends)]
            attrs["output_padding"] = [max(end, 0) for _, end in ends]
            return layer("ConvTranspose", y, onnx_filter(w), **attrs)
        loose = TensorType(y.dtype, (y.dims[0], *[None] * (y.ndim - 1)))
        made = node("ConvTranspose", channels_first(y), onnx_filter(w), result=loose, **attrs)
        spread = ops.move_axis(made, 1, -1)
    return ops.pad(spread, ops.integers([[0, 0], *ends, [0, 0]]), 0)


def _spread(y: Value, w: Value, sweeps: Sequence[Sweep], groups: Any) -> Value:
    """The whole reach of the windows: `y` with zeros between, convolved with the flipped filter."""
    for axis, sweep in enumerate(sweeps, 1):
        sizes = sizes_of(y)
        sizes[axis] = sweep.stops * sweep.stride
        gaps = [[0, (sweep.stride - 1) * (other == axis + 1)] for other in range(y.ndim + 1)]
        y = ops.reshape(ops.pad(ops.expand_dims(y, axis + 1), gaps, 0), sizes)
    spans = [(s.window - 1) * s.dilation for s in sweeps]
    margins = [[span, span - s.stride + 1] for span, s in zip(spans, sweeps, strict=True)]
    y = ops.pad(y, ops.integers([[0, 0], *margins, [0, 0]]), 0)
    *window, depth, outputs = sizes_of(w)
    w = ops.reshape(ops.reverse(w, range(len(sweeps))), [*window, depth, groups, outputs // groups])
    w = ops.transpose(w, [*range(len(sweeps)), -1 % w.ndim, -2 % w.ndim, -3 % w.ndim])
    w = ops.reshape(w, [*window, outputs // groups, groups * depth])
    return ops.conv(y, w, dilations=[s.dilation for s in sweeps], groups=None)


@to_onnx(ops.conv_filter_grad)
def conv_filter_grad(
    x: Value, y: Value, shape: Value, groups: int | None, **geometry: Any
) -> Value:
    x, y = _ranked(x, y)
    sizes = _listed(shape, x.ndim)
    if is_empty(x, y, sizes):
        return ops.broadcast_to(ops.zero(x.dtype), sizes)
    count = groups or sizes_of(x)[-1] // sizes[-2]
    rows = ops.matrix_transpose(_window_rows(x, sizes[:-2], count, **geometry))
    return ops.reshape(ops.transpose(rows @ _by_group(y, count), (1, 0, 2)), sizes)
