"""Operators of the default domain that ONNX has withdrawn or never had, but onnxruntime runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.shapes import slice_by_inputs

_withdrawn = partial(onnx_op, is_nonstandard=True)


@_withdrawn("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@_withdrawn("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@_withdrawn("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return alpha * ops.tanh(beta * x)


@_withdrawn("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return alpha * ops.softplus(beta * x)


@_withdrawn("ImageScaler")
def scale_image(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    y = ops.ensure_shape(x, (None, len(bias) or None, None, None)) * scale
    return y + constant(np.reshape(bias, (-1, 1, 1)), x.dtype) if bias else y


@_withdrawn("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the height and width of the result."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise GraphFerryError("it takes four borders and no or two scales, none of them negative")
    x = ops.ensure_rank(x, 4)
    left, top, right, bottom = border
    height, width = ops.size_of(x, 2), ops.size_of(x, 3)
    rows, columns = scale or (0, 0)
    fits = (height >= top + max(bottom, rows)) & (width >= left + max(right, columns))
    ops.check(fits, message="the image is too small for the crop")
    if scale:
        return x[:, :, top : top + rows, left : left + columns]
    return x[:, :, top : -bottom or None, left : -right or None]


@_withdrawn("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_by_inputs(x, starts, ends, axes)


@_withdrawn("MeanVarianceNormalization")
def normalize_images(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    """Before opset 9. The statistics are always those of the whole batch."""
    x = ops.ensure_rank(x, 4)
    mean, variance = ops.moments(x, None if across_channels else (0, 2, 3), keepdims=True)
    return (x - mean) / ops.sqrt(variance) if normalize_variance else x - mean


@_withdrawn("MemcpyFromHost", "MemcpyToHost")
def copy_between_devices(x: Value) -> Value:
    """These are left in a model that onnxruntime has optimised for a GPU."""
    return x
