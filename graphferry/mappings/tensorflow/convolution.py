"""TensorFlow's convolutions, and the other ops that slide a filter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.types import Dim
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.layout import (
    from_channels_last,
    padding_of,
    reordered,
    spatial,
    to_channels_last,
)
from graphferry.ops.windows import gather_windows

Ints = Sequence[int]


def _geometry(
    strides: Ints, dilations: Ints, padding: str, explicit: Ints = (), data_format: str = "NHWC"
) -> dict[str, Any]:
    return {
        "strides": spatial(strides, data_format, "strides"),
        "dilations": spatial(dilations or [1] * len(strides), data_format, "dilations"),
        "padding": padding_of(padding, explicit, data_format),
    }


def _groups(channels: Dim, w: Value) -> int | None:
    """TensorFlow leaves the number of groups to follow from the shapes."""
    depth = w.dims[-2]
    return max(channels // depth, 1) if channels and depth else None


@tensorflow_op("Conv2D", "Conv3D", op=ops.conv, ignores=["use_cudnn_on_gpu"])
def conv(
    x: Value,
    w: Value,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    explicit_paddings: Ints = (),
) -> Value:
    x, w = to_channels_last(x, data_format, len(strides)), ops.ensure_rank(w, len(strides))
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    y = ops.conv(x, w, groups=_groups(x.dims[-1], w), **geometry)
    return from_channels_last(y, data_format)


# A valid `groups` is the one that the shapes imply.
@tensorflow_op("Conv", op=ops.conv, ignores=["groups"])
def general_conv(
    x: Value,
    w: Value,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    explicit_paddings: Ints,
    batch_dims: int,
) -> Value:
    batch, sample = ops.shape_of(x)[:batch_dims], ops.shape_of(x)[batch_dims:]
    if batch_dims != 1:
        x = ops.reshape(x, ops.concat(ops.reduce_prod(batch)[None], sample))
    y = conv(
        x,
        w,
        strides=strides,
        padding=padding,
        data_format=data_format,
        dilations=dilations,
        explicit_paddings=explicit_paddings,
    )
    return y if batch_dims == 1 else ops.reshape(y, ops.concat(batch, ops.shape_of(y)[1:]))


@tensorflow_op("DepthwiseConv2dNative")
def depthwise_conv(
    x: Value,
    w: Value,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    explicit_paddings: Ints,
) -> Value:
    x, w = to_channels_last(x, data_format), ops.ensure_rank(w, 4)
    height, width, channels, multiplier = ops.shape_of(w)
    filters = ops.reshape(w, [height, width, 1, channels * multiplier])
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    y = ops.conv(x, filters, groups=w.dims[2] or x.dims[-1] or None, **geometry)
    return from_channels_last(y, data_format)


@tensorflow_op(
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
    op=ops.conv_transpose,
    ignores=["use_cudnn_on_gpu"],
)
def conv_transpose(
    sizes: Value,
    w: Value,
    y: Value,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    explicit_paddings: Ints = (),
) -> Value:
    y, w = to_channels_last(y, data_format), ops.ensure_rank(w, len(strides))
    if sizes.shape == (2,):
        shape = ops.integers([ops.size_of(y, 0), *sizes, ops.size_of(w, -2)])
    else:
        shape = ops.gather(sizes, reordered(range(y.ndim), data_format))
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    groups = _groups((shape.entries() or [None])[-1], w)
    return from_channels_last(
        ops.conv_transpose(y, w, shape, groups=groups, **geometry), data_format
    )


@tensorflow_op("ExtractImagePatches")
def extract_image_patches(
    x: Value, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str
) -> Value:
    window, geometry = spatial(ksizes, "NHWC", "ksizes"), _geometry(strides, rates, padding)
    patches = gather_windows(x, window, ops.zero(x.dtype), **geometry)
    batch, rows, columns, height, width, channels = ops.shape_of(patches)
    return ops.reshape(patches, [batch, rows, columns, height * width * channels])


@tensorflow_op("Dilation2D")
def dilation(x: Value, w: Value, *, strides: Ints, rates: Ints, padding: str) -> Value:
    x, w = ops.ensure_rank(x, 4), ops.ensure_rank(w, 3)
    window, geometry = [*ops.shape_of(w)[:2]], _geometry(strides, rates, padding)
    inside = gather_windows(ops.full_like(x[:1, ..., :1], True, bool), window, False, **geometry)
    sums = gather_windows(x, window, **geometry) + w
    # TensorFlow starts from the lowest finite number, and keeps whatever is greater: never NaN.
    floor = ops.lowest_finite(x.dtype)
    return ops.reduce_max(ops.select(inside & (sums > floor), sums, floor), (3, 4))


@tensorflow_op("ExtractVolumePatches")
def extract_volume_patches(x: Value, *, ksizes: Ints, strides: Ints, padding: str) -> Value:
    window, geometry = spatial(ksizes, "NDHWC", "ksizes"), _geometry(strides, (), padding)
    patches = gather_windows(x, window, ops.zero(x.dtype), **geometry)
    sizes = ops.shape_of(patches)
    return ops.reshape(patches, [*sizes[:4], math.prod(window) * sizes[-1]])
