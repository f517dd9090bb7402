"""Quantised tensors and integer products. int8.py later joins these nodes to the layers between."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import made_by, only_if
from graphferry.exporter.tflite.fusion import float_conv_of_levels
from graphferry.exporter.tflite.rules.layers import batch_matmul
from graphferry.exporter.tflite.target import Quantization, Quantized, node, to_tflite
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT32, DType, as_dtype, is_narrow_float
from graphferry.ops.decompositions.indexing import is_all_zero
from graphferry.ops.decompositions.windows import is_empty, sizes_of

INT8, UINT8, INT16 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int16)
_OFFSETS = {"int8": 0, "uint8": 128, "int4": 0, "uint4": 8, "int16": 0}
"""LiteRT's kernels are for signed levels, which are these levels less their offset."""


def _parameters(x: Value, dtype: DType, scale: Value, zero: Value) -> Quantization:
    """Those of the signed levels, provided that TFLite can describe them."""
    only_if(dtype in (INT8, UINT8, INT16) or (x.is_constant and dtype.name in _OFFSETS))
    only_if(scale.dtype == FLOAT32 and not is_empty(x))
    only_if(scale.known is not None and zero.known is not None)
    zeros = zero.known.astype(np.int64) - _OFFSETS[dtype.name]
    scales, zeros = np.broadcast_arrays(scale.known, zeros)
    is_normal = (scales >= np.finfo(FLOAT32).tiny) & (scales < np.inf)
    only_if(is_normal.all() and np.array_equal(zeros.astype(INT8), zeros))
    only_if(dtype != INT16 or (scales.size == 1 and not zeros.any()))
    if scales.size == 1:
        only_if(scales.ndim <= (x.rank or 0))
        return Quantization.of(scales, zeros)
    # Only weights may have a scale for each channel.
    only_if(x.is_constant and scales.ndim <= x.ndim and scales.size in scales.shape)
    axis = x.ndim - scales.ndim + scales.shape.index(scales.size)
    only_if(x.dims[axis] == scales.size)
    return Quantization.of(scales, zeros, axis)


def quantized(x: Value | Quantized, dtype: DType, parameters: Quantization) -> Value:
    shape = (x.levels if isinstance(x, Quantized) else x).shape
    return node("QUANTIZE", x, result=TensorType(dtype, shape), quantization=parameters)


@to_tflite(ops.quantize)
def quantize(
    x: Value, scale: Value, zero: Value, axis: int, block_size: int, rounding: str, saturate: bool
) -> Value:
    only_if(not block_size and rounding.startswith("half") and not x.is_constant)
    if zero.dtype == INT32:
        only_if(is_all_zero(zero) and x.dtype == FLOAT32)
        # The decomposition saturates in float64, which LiteRT lacks.
        y = ops.maximum(ops.rounded(x / scale, rounding), -(2.0**31))
        return ops.select(y >= 2.0**31, np.int32(2**31 - 1), ops.cast(y, INT32))
    parameters = _parameters(x, zero.dtype, scale, zero)
    if zero.dtype == INT16:
        # This kernel saturates only after a cast to int32, which may overflow.
        return quantized(ops.minimum(x, scale * 2.0**15), INT16, parameters)
    levels = quantized(x, INT8, parameters)
    return levels if zero.dtype == INT8 else unsigned(Quantized(levels, parameters)).levels


@to_tflite(ops.dequantize)
def dequantize(x: Value, scale: Value, zero: Value, axis: int, block_size: int) -> Value:
    if is_narrow_float(scale.dtype):
        return ops.cast(ops.dequantize(x, ops.widened(scale), zero, axis, block_size), scale.dtype)
    only_if(not block_size)
    parameters = _parameters(x, x.dtype, scale, zero)
    levels = signed(x, parameters)
    return node("DEQUANTIZE", Quantized(levels, parameters), result=TensorType(FLOAT32, x.shape))


def signed(x: Value, parameters: Quantization) -> Value:
    """The levels `x`, less the offset of their dtype."""
    if not (offset := _OFFSETS[x.dtype.name]):
        return x
    if x.is_constant:
        levels = x.known.astype(np.int16) - offset
        return ops.constant(levels.astype(as_dtype(x.dtype.name.removeprefix("u"))))
    if (maker := made_by(x, "QUANTIZE")) and maker.inputs[0].dtype == INT8:
        return maker.inputs[0]
    return quantized(Quantized(x, for_uint8(parameters)), INT8, parameters)


def for_uint8(parameters: Quantization) -> Quantization:
    return Quantization.of(parameters.scale[0], parameters.zero_point[0] + _OFFSETS["uint8"])


def unsigned(x: Quantized) -> Quantized:
    """The int8 `x`, which has one scale, as uint8."""
    parameters = for_uint8(x.quantization)
    if x.levels.is_constant:
        levels = ops.constant(x.levels.known.view(UINT8) ^ _OFFSETS["uint8"])
    elif (maker := made_by(x.levels, "QUANTIZE")) and maker.inputs[0].dtype == UINT8:
        levels = maker.inputs[0]
    else:
        levels = quantized(x, UINT8, parameters)
    return Quantized(levels, parameters)


@to_tflite(ops.integer_matmul)
def integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """The product of the bytes as they are, corrected for the zero points by sums."""
    only_if({a.dtype, b.dtype} <= {INT8, UINT8} and min(a.ndim, b.ndim) >= 2 and not is_empty(a, b))
    only_if(a_zero.dims[-1:] in ((), (1,)) and b_zero.dims[-2:-1] in ((), (1,)))

    def shifted(x: Value, zero: Value) -> tuple[Value, Value]:
        return signed(x, Quantization.of(1.0)), ops.cast(zero, INT32) - _OFFSETS[x.dtype.name]

    def sums(x: Value, axis: int) -> Value:
        if x.is_constant:
            return ops.constant(x.known.sum(axis, INT32, keepdims=True))
        return ops.reduce_sum(ops.cast(x, INT32), axis, keepdims=True)

    (a, a_zero), (b, b_zero) = shifted(a, a_zero), shifted(b, b_zero)
    y = batch_matmul(a, b)
    if a_zero.known is None or a_zero.known.any():
        y -= a_zero * sums(b, -2)
    if b_zero.known is None or b_zero.known.any():
        y -= b_zero * (sums(a, -1) - a_zero * ops.cast(sizes_of(a)[-1], INT32))
    return y


@to_tflite(ops.integer_conv)
def integer_conv(x: Value, w: Value, x_zero: Value, w_zero: Value, **attrs: Any) -> Value:
    """In float32, where no sum can be too large for that to be exact."""
    only_if(x.dtype.itemsize == 1 and w.is_constant and w_zero.is_constant)
    centred = abs(w.known.astype(np.int64) - w_zero.known.astype(np.int64))
    only_if(255 * centred.sum(tuple(range(w.ndim - 1))).max(initial=0) < 2**24)
    return ops.cast(float_conv_of_levels(x, w, x_zero, w_zero, **attrs), INT32)
