"""Keras's convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, Array
from graphferry.limits import check_limit
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.activations import activate
from graphferry.mappings.keras.core import LORA, biased
from graphferry.mappings.keras.site import Site
from graphferry.mappings.table import choice
from graphferry.ops.windows import Padding, gather_windows

Ints = Sequence[int]
LAST = "channels_last"


def in_each_rank(*patterns: str, ranks: Ints = (1, 2, 3)) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in ranks]


def is_channels_first(data_format: str | None) -> bool:
    return choice(data_format or LAST, {LAST: False, "channels_first": True}, "data_format")


def to_channels_last(x: Value, data_format: str | None, spatial_rank: int) -> Value:
    x = ops.ensure_rank(x, spatial_rank + 2)
    return ops.move_axis(x, 1, -1) if is_channels_first(data_format) else x


def from_channels_last(x: Value, data_format: str | None) -> Value:
    return ops.move_axis(x, -1, 1) if is_channels_first(data_format) else x


def spatial_rank(site: Site) -> int:
    return next(int(char) for char in site.layer.op if char.isdecimal())


def padding_of(padding: str, window: Ints = (), dilations: Ints = ()) -> Padding:
    if padding == "causal" and len(window) == 1:
        return [((window[0] - 1) * dilations[0], 0)]
    return choice(padding.lower(), {"valid": "valid", "same": "same_upper"}, "padding")


def convolve(
    x: Value, kernel: Value, strides: Ints, padding: str, dilations: Ints, groups: int = 1
) -> Value:
    pads = padding_of(padding, [size or 0 for size in kernel.dims[:-2]], dilations)
    return ops.conv(x, kernel, strides=strides, dilations=dilations, padding=pads, groups=groups)


def _finish(y: Value, use_bias: bool, activation: Any, data_format: str, site: Site) -> Value:
    y = biased(y, site.weight("bias", y.dims[-1:]) if use_bias else None)
    return activate(from_channels_last(y, data_format), activation, site)


@keras_layer(*in_each_rank("Conv{}D"), ignores=LORA)
def conv(
    x: Value,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    dilation_rate: Ints,
    activation: Any,
    use_bias: bool,
    data_format: str = LAST,
    groups: int = 1,
    site: Site,
) -> Value:
    x = to_channels_last(site.cast(x), data_format, len(kernel_size))
    kernel = site.weight("kernel", [*kernel_size, None, filters])
    y = convolve(x, kernel, strides, padding, dilation_rate, groups)
    return _finish(y, use_bias, activation, data_format, site)


# Keras 2 writes `groups` for these layers, and never reads it.
@keras_layer(
    *in_each_rank("DepthwiseConv{}D", "SeparableConv{}D", ranks=(1, 2)), ignores=["groups"]
)
def depthwise_conv(
    x: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    depth_multiplier: int,
    activation: Any,
    use_bias: bool,
    data_format: str = LAST,
    dilation_rate: Ints | None = None,
    filters: int | None = None,
    site: Site,
) -> Value:
    x = to_channels_last(site.cast(x), data_format, rank := len(kernel_size))
    kernel = site.weight("depthwise_kernel", [*kernel_size, x.dims[-1], depth_multiplier])
    channels = kernel.dims[-2] or 0
    kernel = ops.reshape(kernel, [*kernel_size, 1, channels * depth_multiplier])
    y = convolve(x, kernel, strides, padding, dilation_rate or [1] * rank, channels)
    if site.layer.op.startswith("Separable"):
        y = ops.conv(y, site.weight("pointwise_kernel", [*[1] * rank, y.dims[-1], filters]))
    return _finish(y, use_bias, activation, data_format, site)


def convolve_transposed(
    x: Value, kernel: Value, strides: Ints, padding: str, dilations: Ints, extra: Ints | None
) -> Value:
    """`extra` is what Keras calls `output_padding`."""
    pads, sizes = padding_of(padding), []
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        span = ((kernel.dims[axis] or 0) - 1) * dilation + 1
        if extra is None:
            last = max(span, stride) if pads == "valid" else stride
        else:
            last = extra[axis] + (span if pads == "valid" else span % 2)
        sizes.append((ops.size_of(x, axis + 1) - 1) * stride + last)
    shape = ops.integers([ops.size_of(x, 0), *sizes, kernel.dims[-2]])
    return ops.conv_transpose(x, kernel, shape, strides=strides, dilations=dilations, padding=pads)


@keras_layer(*in_each_rank("Conv{}DTranspose"), ignores=["groups"])
def conv_transpose(
    x: Value,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    activation: Any,
    use_bias: bool,
    data_format: str = LAST,
    dilation_rate: Ints | None = None,
    output_padding: Ints | None = None,
    site: Site,
) -> Value:
    x = to_channels_last(site.cast(x), data_format, rank := len(kernel_size))
    kernel = site.weight("kernel", [*kernel_size, filters, x.dims[-1]])
    y = convolve_transposed(
        x, kernel, strides, padding, dilation_rate or [1] * rank, output_padding
    )
    return _finish(y, use_bias, activation, data_format, site)


@keras_layer(*in_each_rank("LocallyConnected{}D", ranks=(1, 2)))
def locally_connected(
    x: Value,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    activation: Any,
    use_bias: bool,
    data_format: str = LAST,
    implementation: int = 1,
    site: Site,
) -> Value:
    x = to_channels_last(site.cast(x), data_format, len(kernel_size))
    if None in x.dims[1:]:
        raise GraphFerryError(f"it needs every size of its input but the batch, and has {x.type}")
    kernel, is_first = site.weight("kernel"), is_channels_first(data_format)
    if choice(implementation, {1: False, 2: True, 3: True}, "implementation"):
        y = _sparse_product(x, kernel, filters, kernel_size, strides, padding, is_first)
    else:
        choice(padding, {"valid": None}, "padding")
        patches = gather_windows(x, kernel_size, ops.zero(x.dtype), strides=strides)
        places = list(patches.dims[1 : x.ndim - 1])
        patches = ops.move_axis(patches, -1, x.ndim - 1) if is_first else patches
        rows = ops.reshape(patches, [ops.size_of(x, 0), *kernel.dims[:2]])
        y = ops.einsum(rows, kernel, equation="bpi,pio->bpo")
        y = from_channels_last(ops.reshape(y, [ops.size_of(x, 0), *places, filters]), data_format)
    # With channels first, Keras reshapes the bias where a transpose would be expected.
    bias = ops.reshape(site.weight("bias"), y.dims[1:]) if use_bias else None
    return activate(biased(y, bias), activation, site)


def _sparse_product(
    x: Value, kernel: Value, filters: int, window: Ints, strides: Ints, padding: str, is_first: bool
) -> Value:
    """A locally connected layer as one matrix, of which `kernel` is all, or the entries in use."""
    sizes, is_valid = [size or 0 for size in x.dims[1:-1]], padding_of(padding) == "valid"
    links: list[Array] = []
    check_limit("constant_bytes", math.prod(sizes) ** 2 * 8, "the matrix of a sparse kernel")
    for size, width, stride in zip(sizes, window, strides, strict=True):
        centres = np.arange(width // 2, size - (width - 1) // 2, stride)
        starts = (centres if is_valid else np.arange(0, size, stride)) - width // 2
        offsets = np.arange(size)[:, None] - starts
        links.append((offsets >= 0) & (offsets < width))
    places, channels = [link.shape[1] for link in links], x.dims[-1] or 0
    entries = math.prod([*sizes, *places, channels, filters])
    check_limit("constant_bytes", entries * 8, "the matrix of a sparse kernel")
    links.insert(0 if is_first else len(links), np.ones((channels, filters), bool))
    linked = reduce(np.kron, links)
    if kernel.ndim == 1:
        order = np.cumsum(linked.T).reshape(linked.T.shape).T - 1
        kernel = ops.gather(ops.ensure_shape(kernel, (int(linked.sum()),)), order)
    matrix = ops.select(linked, ops.reshape(kernel, linked.shape), 0)
    x, batch = ops.move_axis(x, -1, 1) if is_first else x, ops.size_of(x, 0)
    y = ops.reshape(x, [batch, len(linked)]) @ matrix
    return ops.reshape(y, [batch, filters, *places] if is_first else [batch, *places, filters])


@keras_layer(*in_each_rank("MaxPooling{}D", "AveragePooling{}D"))
def pool(
    x: Value, *, pool_size: Ints, strides: Ints, padding: str, data_format: str = LAST, site: Site
) -> Value:
    op = ops.max_pool if site.layer.op.startswith("Max") else ops.avg_pool
    x = to_channels_last(x, data_format, len(pool_size))
    return from_channels_last(op(x, pool_size, strides, padding=padding_of(padding)), data_format)


@keras_layer(*in_each_rank("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"))
def global_pool(x: Value, *, data_format: str = LAST, keepdims: bool = False, site: Site) -> Value:
    x = to_channels_last(x, data_format, spatial_rank(site))
    total = partial(ops.reduce_sum, axes=1, keepdims=keepdims)
    if site.layer.op == "GlobalAveragePooling1D" and site.mask is not None:
        mask = ops.cast(site.mask, BOOL)[..., None]
        y = total(ops.select(mask, x, 0)) / total(ops.cast(mask, x.dtype))
    else:
        op = ops.reduce_max if "Max" in site.layer.op else ops.reduce_mean
        y = op(x, tuple(range(1, x.ndim - 1)), keepdims=keepdims)
    return from_channels_last(y, data_format) if keepdims else y


def pool_adaptively(x: Value, counts: Ints, op: Callable[..., Value]) -> Value:
    """Pool into `counts` windows as Keras does: each has the size of a share, or one more."""
    for axis, count in enumerate(counts, 1):
        if not (size := x.dims[axis]):
            raise GraphFerryError(f"it needs the spatial sizes of its input, and has {x.type}")
        check_limit("constant_bytes", 8 * count, "the number of windows")
        width, edges = -(-size // count), np.arange(count + 1) * size
        windows = [
            [width + more if a == axis else 1 for a in range(1, x.ndim - 1)] for more in (0, 1)
        ]
        if size % count == 0:
            x = op(x, windows[0], windows[0])
            continue
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        is_wide = ends - starts > width
        pooled = ops.concat(*(op(x, window) for window in windows[: 1 + is_wide.any()]), axis=axis)
        x = ops.gather(pooled, starts + is_wide * (size - width + 1), axis=axis)
    return x


@keras_layer(*in_each_rank("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"))
def adaptive_pool(x: Value, *, output_size: int | Ints, data_format: str, site: Site) -> Value:
    x = to_channels_last(x, data_format, rank := spatial_rank(site))
    counts = [output_size] * rank if isinstance(output_size, int) else output_size
    op = ops.max_pool if "Max" in site.layer.op else ops.avg_pool
    return from_channels_last(pool_adaptively(x, counts, op), data_format)
