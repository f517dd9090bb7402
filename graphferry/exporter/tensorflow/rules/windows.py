"""Convolution and pooling. What TensorFlow's CPU kernels lack is left to the decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.barriers import barrier
from graphferry.exporter.targets import made_by, only_if
from graphferry.exporter.tensorflow.nodes import exports, node
from graphferry.exporter.tensorflow.rules.shapes import vector
from graphferry.exporter.windows import average_by_modes, padding_mode
from graphferry.graph import TensorType, Value, composite
from graphferry.graph.dtypes import FLOAT32, INT32, INT64, is_float, lowest
from graphferry.ops.decompositions.windows import entries_of, group_count, padded, ranked, sizes_of
from graphferry.ops.pooling import lowest_finite
from graphferry.ops.windows import Sweep, plan_sweeps, value_sweeps

_MOST_SPLIT_GROUPS = 64
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def _are_numbers(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _is_dilated(sweeps: Sequence[Sweep]) -> bool:
    return any(sweep.dilation != 1 for sweep in sweeps)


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
    attrs = {"groups": groups, **geometry}
    x, w = ranked(ops.conv.types(x, w, **attrs), x, w)
    *window, depth, outputs = sizes_of(w)
    count = group_count(sizes_of(x)[-1], depth, groups)
    sweeps = value_sweeps(x, window, **geometry)
    strides, dilations = [s.stride for s in sweeps], [s.dilation for s in sweeps]
    if not (
        is_float(x.dtype) and _are_numbers(count) and x.ndim <= 5 and 0 not in (*x.dims, *w.dims)
    ):
        return finish(ops.conv.expand([x, w], attrs))
    mode = padding_mode(sweeps, geometry["padding"])
    source, padding = (x, mode) if mode else (padded(x, sweeps), "VALID")
    if _fuses_wrongly_with_padding(source, padding):
        source = barrier(source)

    def finished(y: Value) -> Value:
        if x.dtype != FLOAT32 or None not in x.dims:
            return finish(y)
        shape = [sizes_of(x)[0], *(s.stops for s in sweeps), outputs]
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
        return finish(ops.conv.expand([x, w], attrs))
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
    # The maximum hides the open sizes from Grappler, for the same reason.
    zero, scalar = ops.constant(0), TensorType(INT64, ())
    hidden = [n if isinstance(n, int) else node("Maximum", n, zero, result=scalar) for n in shape]
    return node("Reshape", y, node("Pack", hidden, result=sizes), result=known)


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


@exports(ops.conv_transpose)
def conv_transpose(y: Value, w: Value, shape: Value, groups: int | None, **geometry: Any) -> Value:
    y, w = ranked(ops.conv_transpose.types(y, w, shape, groups=groups, **geometry), y, w)
    batch, *spatial, channels = entries_of(shape, y.ndim)
    *window, depth, _ = sizes_of(w)
    count = group_count(channels, depth, groups)
    sweeps = plan_sweeps(spatial, window, **geometry)
    reach = [s.reach for s in sweeps]
    only_if(count == 1 and is_float(y.dtype) and not _is_dilated(sweeps))
    only_if(y.ndim <= 5 and 0 not in (*y.dims, *w.dims))
    if mode := padding_mode(sweeps, geometry["padding"]):
        return _spread(y, w, [batch, *spatial, channels], [s.stride for s in sweeps], mode)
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
    """As in ONNX, the runtime says what NaN gives, and a window of nothing but -inf."""
    x = ops.ensure_rank(x, len(window) + 2)
    sweeps, floor = value_sweeps(x, window, **geometry), lowest_finite(x.dtype)
    only_if(_pools_natively(x, sweeps))
    pairs = () if isinstance(geometry["padding"], str) else geometry["padding"]
    may_miss = any(max(pair) >= size for pair, size in zip(pairs, window, strict=False))
    if may_miss and not finite and is_float(x.dtype):
        # A window that holds only padding gives -inf, which the kernel never does.
        reached = ops.max_pool(ops.cast(x >= floor, FLOAT32), window, **geometry) > 0
        return ops.select(reached, ops.max_pool(x, window, **geometry), lowest(x.dtype))
    if mode := padding_mode(sweeps, geometry["padding"], geometry["ceil_mode"]):
        return _pool("MaxPool", x, sweeps, mode)
    return _pool("MaxPool", padded(x, sweeps, floor, geometry["ceil_mode"]), sweeps, "VALID")


@exports(ops.avg_pool)
def avg_pool(x: Value, window: Sequence[int], count_include_pad: bool, **geometry: Any) -> Value:
    x, dtype = ops.widened(ops.ensure_rank(x, len(window) + 2)), x.dtype
    sweeps = value_sweeps(x, window, **geometry)
    only_if(_pools_natively(x, sweeps))
    y = average_by_modes(
        lambda y, mode: _pool("AvgPool", y, sweeps, mode), x, sweeps, count_include_pad, geometry
    )
    return ops.cast(y, dtype)
