"""Convolution and pooling. What TensorFlow's CPU kernels lack is done on copies of the windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.barriers import barrier
from graphferry.exporter.tensorflow.nodes import exports, made_by, node
from graphferry.exporter.tensorflow.rules.shapes import vector
from graphferry.graph import TensorType, Value, composite
from graphferry.graph.dtypes import FLOAT32, INT32, is_float, is_narrow_float, lowest
from graphferry.ops.pooling import averaged_counts, lowest_finite
from graphferry.ops.windows import Sweep, gather_windows, plan_sweeps, value_sweeps

_MOST_SPLIT_GROUPS = 64
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def _sizes(x: Value) -> list[Any]:
    return [ops.size_of(x, axis) if size is None else size for axis, size in enumerate(x.dims)]


def _are_numbers(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _is_dilated(sweeps: Sequence[Sweep]) -> bool:
    return any(sweep.dilation != 1 for sweep in sweeps)


def _mode(sweeps: Sequence[Sweep], padding: Any, ceil_mode: bool = False) -> str | None:
    """TensorFlow's name for the padding, if it has one."""
    if all(_are_numbers(sweep.stops) for sweep in sweeps):
        if all(sweep.before == sweep.overhang == 0 for sweep in sweeps):
            return "VALID"
        same = [
            plan_sweeps([s.size], [s.window], s.stride, s.dilation, "same_upper") for s in sweeps
        ]
        is_same = [(s.before, s.stops) for (s,) in same] == [(s.before, s.stops) for s in sweeps]
        return "SAME" if is_same else None
    if padding == "same_upper":
        return "SAME"
    is_unpadded = padding == "valid" or not (isinstance(padding, str) or np.any(padding))
    return "VALID" if is_unpadded and not ceil_mode else None


def _padded(x: Value, sweeps: Sequence[Sweep], fill: Any = 0, ceil_mode: bool = False) -> Value:
    """`x`, with as many unpadded windows as `sweeps` has."""
    ends = [[s.before, s.overhang if ceil_mode else s.after] for s in sweeps]
    return ops.pad(x, ops.integers([[0, 0], *ends, [0, 0]]), fill)


def _slide(op_type: str, x: Value, *filters: Value, padding: str, **steps: Sequence[int]) -> Value:
    """A node over one, two or three spatial axes. A single one is given a second, of length 1."""
    if x.ndim == 3:
        # The depthwise kernel wants equal strides.
        lifted = {key: [n if key == "strides" else 1, n] for key, (n,) in steps.items()}
        y = _slide(op_type, x[:, None], *(w[None] for w in filters), padding=padding, **lifted)
        return ops.squeeze(y, 1)
    attrs = {key: [1, *numbers, 1] for key, numbers in steps.items()}
    result = TensorType(x.dtype, [None] * x.ndim)
    return node(op_type, x, *filters, padding=padding, result=result, **attrs)


def _ranked(*values: Value) -> list[Value]:
    rank = next((x for x in values if x.rank is not None), values[0]).ndim
    return [ops.ensure_rank(x, rank) for x in values]


def _by_group(x: Value, rows: Any, width: Any, groups: Any, depth: Any) -> Value:
    """`x`, read as [rows, width, groups, depth], as a matrix [rows, width * depth] for each group."""
    grouped = ops.transpose(ops.reshape(x, [rows, width, groups, depth]), [2, 0, 1, 3])
    return ops.reshape(grouped, [groups, rows, width * depth])


def _group_count(groups: int | None, channels: Any, depth: Any) -> Any:
    return channels // depth if groups is None else groups


@composite("conv_layer", is_registered=False)
def conv_layer(x: Value, w: Value, bias: Value, /, geometry: Any, activation: Any = None) -> Value:
    """A convolution with its bias and any `activation`, which is an op and its attributes."""
    return _activated(ops.conv(x, w, **geometry) + bias, activation)


def _activated(y: Value, activation: Any) -> Value:
    return activation[0](y, **activation[1]) if activation else y


@exports(conv_layer)
def layer(x: Value, w: Value, bias: Value, geometry: Any, activation: Any) -> Value:
    def finish(y: Value) -> Value:
        biased = node("BiasAdd", y, bias, result=y) if made_by(y, *_CONVOLUTIONS) else y + bias
        return _activated(biased, activation)

    return conv(x, w, finish=finish, **geometry)


@exports(ops.conv)
def conv(
    x: Value,
    w: Value,
    groups: int | None,
    finish: Callable[[Value], Value] = lambda y: y,
    **geometry: Any,
) -> Value:
    """`finish` adds the nodes that have to follow the kernel directly, to be fused with it."""
    x, w = _ranked(x, w)
    *window, depth, outputs = _sizes(w)
    count = _group_count(groups, _sizes(x)[-1], depth)
    sweeps = value_sweeps(x, window, **geometry)
    strides, dilations = [s.stride for s in sweeps], [s.dilation for s in sweeps]
    if not (
        is_float(x.dtype) and _are_numbers(count) and x.ndim <= 5 and 0 not in (*x.dims, *w.dims)
    ):
        return finish(_conv_by_product(x, w, count, sweeps, geometry))
    mode = _mode(sweeps, geometry["padding"])
    source, padding = (x, mode) if mode else (_padded(x, sweeps), "VALID")
    if _fuses_wrongly_with_padding(source, padding):
        source = barrier(source)

    def finished(y: Value) -> Value:
        if x.dtype != FLOAT32 or None not in x.dims:
            return finish(y)
        shape = [_sizes(x)[0], *(s.stops for s in sweeps), outputs]
        is_fused = made_by(y, *_CONVOLUTIONS)
        return _in_shape(finish(y), shape) if is_fused else finish(_in_shape(y, shape))

    if count > 1 and depth == 1 and x.ndim <= 4 and len(set(strides)) == 1:
        if _is_dilated(sweeps):
            return finish(_dilated_by_batches(x, w, count, sweeps))
        w = ops.reshape(w, [*window, count, outputs // count])
        return finished(
            _slide("DepthwiseConv2dNative", source, w, padding=padding, strides=strides)
        )
    if count > _MOST_SPLIT_GROUPS or (x.ndim == 5 and _is_dilated(sweeps)):
        return finish(_conv_by_product(x, w, count, sweeps, geometry))
    # Groups go one by one, since the kernels that TensorFlow fuses a bias into take only one.
    pairs: Any = [(source, w)]
    if count > 1:
        parts = ops.split(source, [depth] * count, -1), ops.split(w, [outputs // count] * count, -1)
        pairs = zip(*parts, strict=True)
    op_type = "Conv3D" if x.ndim == 5 else "Conv2D"
    steps: dict[str, Any] = {"strides": strides, "dilations": dilations}
    results = [_slide(op_type, *pair, padding=padding, **steps) for pair in pairs]
    return finished(ops.concat(*results, axis=-1))


def _fuses_wrongly_with_padding(x: Value, padding: str) -> bool:
    """oneDNN takes a Pad into the convolution that reads it, but only that of the spatial axes.

    For Conv3D, it also aborts the process on int64 widths.
    """
    if (pad := made_by(x, "Pad") or x.made_by(ops.pad)) is None:
        return False
    widths = pad.inputs[1]
    is_spatial = widths.is_constant and not widths.known[[0, -1]].any()
    return x.ndim == 5 or padding != "VALID" or not is_spatial


def _in_shape(y: Value, shape: list[Any]) -> Value:
    """Given an empty input, oneDNN's convolutions return the shape of the input."""
    sizes = ops.integers(shape)
    known = TensorType(y.dtype, sizes.entries())
    if _are_numbers(*shape[1:]) and all(shape[1:]):
        # In two steps, since Grappler would drop a Reshape that seems to change nothing.
        flat = node("Reshape", y, vector([-1]), result=TensorType(y.dtype, [None]))
        return node("Reshape", barrier(flat), vector([-1, *shape[1:]]), result=known)
    # The maximum hides the sizes from Grappler, for the same reason.
    y = node("Reshape", y, ops.maximum(sizes, 0), result=known)
    return node("EnsureShape", y, shape=known.shape, result=known)


def _dilated_by_batches(x: Value, w: Value, groups: int, sweeps: Sequence[Sweep]) -> Value:
    """Each phase of the dilation becomes a sample, over which the filter is dense."""
    blocks = vector([s.dilation for s in sweeps])
    spare = [-s.padded_size % s.dilation for s in sweeps]
    widths = [[s.before, s.overhang + more] for s, more in zip(sweeps, spare, strict=True)]
    loose = TensorType(x.dtype, [*[None] * (x.ndim - 1), x.dims[-1]])
    phases = node("SpaceToBatchND", x, blocks, ops.integers(widths), result=loose)
    dense, crops = ops.conv(phases, w, groups=groups), ops.integers([[0, n] for n in spare])
    y = node("BatchToSpaceND", dense, blocks, crops, result=TensorType(x.dtype, [None] * x.ndim))
    return y[
        (slice(None), *(slice(None, None, s.stride if s.stride > 1 else None) for s in sweeps))
    ]


def _conv_by_product(
    x: Value, w: Value, groups: Any, sweeps: Sequence[Sweep], geometry: Any
) -> Value:
    *window, depth, outputs = _sizes(w)
    leading, taps = [_sizes(x)[0], *(s.stops for s in sweeps)], math.prod(window)
    seen = _by_group(gather_windows(x, window, **geometry), math.prod(leading), taps, groups, depth)
    y = seen @ _by_group(w, taps * depth, 1, groups, outputs // groups)
    return ops.reshape(ops.transpose(y, [1, 0, 2]), [*leading, outputs])


def _entries(shape: Value, rank: int) -> list[Any]:
    known = shape.entries() or (None,) * rank
    return [vector(shape)[axis] if size is None else size for axis, size in enumerate(known)]


@exports(ops.conv_transpose)
def conv_transpose(y: Value, w: Value, shape: Value, groups: int | None, **geometry: Any) -> Value:
    y, w = _ranked(y, w)
    if is_narrow_float(y.dtype):
        wide = ops.conv_transpose(ops.widened(y), ops.widened(w), shape, groups=groups, **geometry)
        return ops.cast(wide, y.dtype)
    batch, *spatial, channels = _entries(shape, y.ndim)
    *window, depth, _ = _sizes(w)
    count = _group_count(groups, channels, depth)
    sweeps = plan_sweeps(spatial, window, **geometry)
    reach = [s.reach for s in sweeps]
    is_native = count == 1 and is_float(y.dtype) and y.ndim <= 5 and 0 not in (*y.dims, *w.dims)
    if not is_native or _is_dilated(sweeps):
        x = _spread_by_product(y, w, count, sweeps)
    elif mode := _mode(sweeps, geometry["padding"]):
        return _spread(y, w, [batch, *spatial, channels], [s.stride for s in sweeps], mode)
    else:
        x = _spread(y, w, [batch, *reach, channels], [s.stride for s in sweeps], "VALID")
    ends = [[-s.before, s.before + s.size - s.reach] for s in sweeps]
    return ops.pad(x, ops.integers([[0, 0], *ends, [0, 0]]), 0)


def _spread(y: Value, w: Value, shape: list[Any], strides: list[int], padding: str) -> Value:
    if y.ndim == 3:
        x = _spread(y[:, None], w[None], [shape[0], 1, *shape[1:]], [1, *strides], padding)
        return ops.squeeze(x, 1)
    op_type = "Conv2DBackpropInput" if y.ndim == 4 else "Conv3DBackpropInputV2"
    sizes = ops.integers(shape)
    attrs = {"strides": [1, *strides, 1], "padding": padding}
    result = TensorType(y.dtype, sizes.entries())
    return node(op_type, ops.cast(sizes, INT32), w, y, result=result, **attrs)


def _spread_by_product(y: Value, w: Value, groups: Any, sweeps: Sequence[Sweep]) -> Value:
    """Add what each tap of each window contributes, over the reach of the windows."""
    *window, depth, outputs = _sizes(w)
    batch, taps, stops = _sizes(y)[0], math.prod(window), math.prod(s.stops for s in sweeps)
    rows = _by_group(y, batch * stops, 1, groups, outputs // groups)
    parts = rows @ ops.matrix_transpose(_by_group(w, taps * depth, 1, groups, outputs // groups))
    parts = ops.transpose(ops.reshape(parts, [groups, batch, stops * taps, depth]), [2, 1, 0, 3])
    reach = [ops.maximum(s.reach, 0) for s in sweeps]
    size = math.prod(reach)
    places = ops.reshape(ops.arange(0, size, 1), [1, *reach, 1])
    steps = {"strides": [s.stride for s in sweeps], "dilations": [s.dilation for s in sweeps]}
    targets = ops.reshape(gather_windows(places, window, **steps), [stops * taps, 1])
    blank = ops.broadcast_to(ops.zero(y.dtype), [size, batch, groups, depth])
    summed = ops.move_axis(ops.scatter_nd(blank, targets, parts, "add", wrap=False), 1, 0)
    return ops.reshape(summed, [batch, *reach, groups * depth])


@exports(ops.conv_filter_grad)
def conv_filter_grad(
    x: Value, y: Value, shape: Value, groups: int | None, **geometry: Any
) -> Value:
    x, y = _ranked(x, y)
    *window, depth, outputs = sizes = _entries(shape, x.ndim)
    count, rows = _group_count(groups, _sizes(x)[-1], depth), math.prod(_sizes(y)[:-1])
    seen = _by_group(gather_windows(x, window, **geometry), rows, math.prod(window), count, depth)
    w = ops.matrix_transpose(seen) @ _by_group(y, rows, 1, count, outputs // count)
    return ops.reshape(ops.transpose(w, [1, 0, 2]), sizes)


def _pools_natively(x: Value, sweeps: Sequence[Sweep]) -> bool:
    is_single = is_float(x.dtype) and x.dtype.itemsize <= FLOAT32.itemsize
    return (
        not _is_dilated(sweeps) and 0 not in x.dims and (x.ndim <= 4 or (x.ndim == 5 and is_single))
    )


def _pool(op_type: str, x: Value, sweeps: Sequence[Sweep], padding: str) -> Value:
    steps = {"ksize": [s.window for s in sweeps], "strides": [s.stride for s in sweeps]}
    return _slide(op_type + "3D" * (x.ndim == 5), x, padding=padding, **steps)


@exports(ops.max_pool)
def max_pool(x: Value, window: Sequence[int], finite: bool, **geometry: Any) -> Value:
    x = ops.ensure_rank(x, len(window) + 2)
    sweeps, floor = value_sweeps(x, window, **geometry), lowest_finite(x.dtype)
    if not finite and is_float(x.dtype):
        reached = ops.max_pool(ops.cast(x >= floor, FLOAT32), window, **geometry) > 0
        return ops.select(reached, ops.max_pool(x, window, **geometry), lowest(x.dtype))
    if is_float(x.dtype) and (x.ndim > 4 or not _pools_natively(x, sweeps)):
        # Only the kernel for two axes passes over NaN.
        x = ops.select(x > floor, x, floor)
    if not _pools_natively(x, sweeps):
        seen = gather_windows(x, window, floor, **geometry)
        return ops.reduce_max(seen, range(len(window) + 1, 2 * len(window) + 1))
    if mode := _mode(sweeps, geometry["padding"], geometry["ceil_mode"]):
        return _pool("MaxPool", x, sweeps, mode)
    return _pool("MaxPool", _padded(x, sweeps, floor, geometry["ceil_mode"]), sweeps, "VALID")


@exports(ops.avg_pool)
def avg_pool(x: Value, window: Sequence[int], count_include_pad: bool, **geometry: Any) -> Value:
    x, dtype = ops.widened(ops.ensure_rank(x, len(window) + 2)), x.dtype
    sweeps, ceil_mode = value_sweeps(x, window, **geometry), geometry["ceil_mode"]
    mode = _mode(sweeps, geometry["padding"], ceil_mode)
    if not _pools_natively(x, sweeps):
        seen = gather_windows(x, window, **geometry)
        y = ops.reduce_mean(seen, range(len(window) + 1, 2 * len(window) + 1))
    elif mode == "VALID" or (mode and not count_include_pad):
        return ops.cast(_pool("AvgPool", x, sweeps, mode), dtype)
    else:
        y = _pool("AvgPool", _padded(x, sweeps, 0, ceil_mode), sweeps, "VALID")
    if count_include_pad and not ceil_mode:
        return ops.cast(y, dtype)
    # So far, each mean is over a whole window.
    for axis, sweep in enumerate(sweeps):
        share = ops.cast(averaged_counts(sweep, count_include_pad), x.dtype) / sweep.window
        y = y / ops.expand_dims(share, range(1, len(sweeps) - axis + 1))
    return ops.cast(y, dtype)
