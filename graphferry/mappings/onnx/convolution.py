"""ONNX's convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.layout import channels_first, channels_last, window_geometry
from graphferry.mappings.onnx.quantization import zero_point
from graphferry.mappings.table import choice
from graphferry.ops.windows import gather_windows, value_sweeps


def _operands(x: Value, w: Value, kernel_shape: Sequence[int]) -> tuple[Value, Value, int]:
    """The data and the filter as the core lays them out, and the number of spatial axes."""
    rank = len(kernel_shape) or (w.rank or x.ndim) - 2
    w = ops.ensure_shape(w, (None, None, *(kernel_shape or (None,) * rank)))
    return channels_last(x, rank), ops.transpose(w, [*range(2, rank + 2), 1, 0]), rank


def _biased(y: Value, bias: Value | None) -> Value:
    return channels_first(y if bias is None else y + ops.ensure_shape(bias, y.dims[-1:]))


def _size(x: Value, axis: int) -> Any:
    """A Python integer where the size is known."""
    return ops.size_of(x, axis) if x.dims[axis] is None else x.dims[axis]


@onnx_op("Conv", op=ops.conv)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    x, w, rank = _operands(x, w, kernel_shape)
    return _biased(ops.conv(x, w, groups=group, **window_geometry(rank, **geometry)), bias)


@onnx_op("ConvTranspose", op=ops.conv_transpose)
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    x, w, rank = _operands(x, w, kernel_shape)
    geometry = window_geometry(rank, **attrs)
    padding, strides = geometry.pop("padding"), geometry["strides"]
    if len(output_padding) not in (0, rank) or len(output_shape) not in (0, rank, rank + 2):
        raise GraphFerryError(f"output_padding and output_shape must fit {rank} spatial axes")
    # Along each axis the windows reach a length, which is cropped at both ends and then extended.
    reaches, crops, extras = [], [], []
    for axis, stride in enumerate(strides):
        span = (_size(w, axis) - 1) * geometry["dilations"][axis] + 1
        reach = (_size(x, axis + 1) - 1) * stride + span
        extra = output_padding[axis] if output_padding else 0
        if output_shape or padding in ("same_upper", "same_lower"):
            surplus = reach - output_shape[axis - rank] if output_shape else span - stride
            total = surplus + extra
            total = ops.maximum(total, 0) if isinstance(total, Value) else max(total, 0)
            before = total // 2 if padding == "same_upper" else total - total // 2
            crop, extra = (before, total - before), total - surplus
        else:
            crop = (0, 0) if padding == "valid" else padding[axis]
        reaches.append(reach)
        crops.append(crop)
        extras.append(extra)

    def spread(sizes: Sequence[Any], padding: Any) -> Value:
        shape = ops.integers([_size(x, 0), *sizes, _size(w, -2) * group])
        return ops.conv_transpose(x, w, shape, padding=padding, groups=group, **geometry)

    widths = [[-a, extra - b] for (a, b), extra in zip(crops, extras, strict=True)]
    if all(isinstance(n, int) and n < step for n, step in zip(extras, strides, strict=True)):
        y = spread([n + a + b for n, (a, b) in zip(reaches, widths, strict=True)], crops)
    else:
        y = ops.pad(spread(reaches, "valid"), ops.integers([[0, 0], *widths, [0, 0]]), 0)
    return _biased(y, bias)


def _per_channel(numbers: Value, later_axes: int) -> Value:
    return ops.reshape(numbers, [-1, *[1] * later_axes])


@onnx_op("ConvInteger", op=ops.integer_conv)
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    x, w, rank = _operands(x, w, kernel_shape)
    x_zero, w_zero = ops.scalar(zero_point(x_zero, x.dtype)), zero_point(w_zero, w.dtype)
    sums = ops.integer_conv(x, w, x_zero, w_zero, groups=group, **window_geometry(rank, **geometry))
    return _biased(sums, bias)


@onnx_op("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    sums = conv_integer(x, w, x_zero, w_zero, bias, **attrs)
    scale = _per_channel(x_scale * w_scale / y_scale, sums.ndim - 2)
    return ops.quantize(ops.cast(sums, FLOAT32) * scale, 1, ops.scalar(y_zero))


@onnx_op("CausalConvWithState")
def causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Value, Value]:
    gated = choice(activation, {"none": False, "silu": True, "swish": True}, "activation")
    x, w, _ = _operands(x, ops.ensure_shape(w, (None, 1, None)), ())
    history = (_size(w, 0) - 1) * dilation
    if past is None:
        whole = ops.pad(x, ops.integers([[0, 0], [history, 0], [0, 0]]), 0)
    else:
        past = channels_last(past, 1)
        ops.check(ops.equal(ops.size_of(past, 1), history), message="the state has a wrong length")
        whole = ops.concat(past, x, axis=1)
    y = _biased(ops.conv(whole, w, dilations=dilation, groups=None), bias)
    return ops.silu(y) if gated else y, channels_first(whole[:, _size(x, 1) :])


@onnx_op("DeformConv")
def deformable_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    x, w, rank = _operands(x, w, kernel_shape)
    window = [_size(w, axis) for axis in range(rank)]
    sweeps = value_sweeps(x, window, **window_geometry(rank, **geometry))
    batch, *sizes, channels = ops.shape_of(x)
    stops, depth = [sweep.stops for sweep in sweeps], channels // offset_group
    # Each offset group becomes an image of its own, read at points [*window, *stops].
    count = batch * offset_group
    images = ops.move_axis(ops.reshape(x, [batch, *sizes, offset_group, depth]), -2, 1)
    offsets = ops.reshape(offsets, [count, *window, rank, *stops])
    positions = []
    for axis, sweep in enumerate(sweeps):
        within = _per_channel(ops.arange(0, sweep.window, 1) * sweep.dilation, 2 * rank - axis - 1)
        starts = _per_channel(ops.arange(0, sweep.stops, 1) * sweep.stride, rank - axis - 1)
        shifts = ops.widened(ops.gather(offsets, axis, rank + 1))
        positions.append(shifts + ops.cast(within + starts - sweep.before, shifts.dtype))
    seen = ops.sample_points(ops.reshape(images, [count, *sizes, depth]), positions)
    if mask is not None:
        seen = seen * ops.reshape(mask, [count, *window, *stops, 1])
    taps, places = math.prod(window), math.prod(stops)
    seen = ops.reshape(seen, [batch, offset_group, taps, places, depth])
    seen = ops.reshape(ops.transpose(seen, [0, 3, 2, 1, 4]), [batch, places, taps, channels])
    y = ops.conv(seen, ops.reshape(w, [1, taps, _size(w, -2), _size(w, -1)]), groups=group)
    return _biased(ops.reshape(y, [batch, *stops, _size(w, -1)]), bias)


@onnx_op("Col2Im")
def columns_to_image(x: Value, image_shape: Value, block_shape: Value, **geometry: Any) -> Value:
    # Any attribute tells the rank where the lengths of the two vectors are unknown.
    lengths = [len(attr) // (2 if name == "pads" else 1) for name, attr in geometry.items()]
    sizes = list(ops.ensure_shape(image_shape, lengths[:1] or block_shape.shape))
    rank = len(sizes)
    window = list(ops.ensure_shape(block_shape, (rank,)))
    end, taps = math.prod(sizes), math.prod(window)
    places = ops.reshape(ops.arange(0, end, 1), [1, *sizes, 1])
    targets = gather_windows(places, window, end, **window_geometry(rank, **geometry))
    batch, rows, blocks = ops.shape_of(ops.ensure_rank(x, 3))
    channels = rows // taps
    updates = ops.transpose(ops.reshape(x, [batch, channels, taps, blocks]), [3, 2, 0, 1])
    # One more place takes what falls on the padding.
    zeros = ops.broadcast_to(ops.zero(x.dtype), [end + 1, batch, channels])
    summed = ops.scatter_nd(zeros, ops.reshape(targets, [blocks, taps, 1]), updates, "add")
    return ops.reshape(ops.move_axis(summed[:-1], 0, -1), [batch, channels, *sizes])
