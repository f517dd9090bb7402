"""ONNX's linear quantisation, and products of quantised matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.onnx.tensors import decode_dtype
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, DType, as_dtype, dtype_name, is_integer
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site
from graphferry.ops.rules import normalize_axis

_UINT8 = as_dtype("uint8")


def _by_slice(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point of the tensor, of each slice or of each block, as our ops take it."""
    if parameter.dims in ((), (1,)) or x.rank == 0:
        return ops.scalar(parameter)
    if block_size:
        return parameter
    trailing = x.ndim - normalize_axis(axis, x.ndim) if x.ndim > 1 else 1
    return ops.expand_dims(ops.ensure_rank(parameter, 1), range(1, trailing))


def zero_point(zero: Value | None, dtype: DType) -> Value:
    """A scalar if it is absent or the same throughout, which more kernels take."""
    if zero is None:
        return ops.zero(dtype)
    if zero.is_constant and zero.ndim and not zero.is_weight and np.unique(zero.known).size == 1:
        return ops.constant(zero.known.flat[0])
    return zero


def _linear(
    op: Op, x: Value, scale: Value, zero: Value, axis: int, block_size: int, **attrs: Any
) -> Value:
    scale, zero = (_by_slice(parameter, x, axis, block_size) for parameter in (scale, zero))
    if block_size and (scale.rank or zero.rank):
        attrs |= {"axis": axis, "block_size": block_size}
    return ops.ensure_shape(op(x, scale, zero, **attrs), x.shape)


@onnx_op("QuantizeLinear", op=ops.quantize)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int | None = None,
    saturate: int = 1,
) -> Value:
    dtype = decode_dtype(output_dtype) if output_dtype else _UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise GraphFerryError(f"output_dtype is {dtype_name(dtype)}, but the zero point is not")
    # Before opset 23, which added `precision`, runtimes divide in float32.
    real = FLOAT32 if precision is None else decode_dtype(precision) if precision else scale.dtype
    real = FLOAT64 if is_integer(real) else FLOAT32 if real.itemsize == 1 else real
    x, scale, zero = ops.cast(x, real), ops.cast(scale, real), zero_point(zero, dtype)
    return _linear(ops.quantize, x, scale, zero, axis, block_size, saturate=bool(saturate))


@onnx_op("DequantizeLinear", op=ops.dequantize)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = decode_dtype(output_dtype) if output_dtype else scale.dtype
    scale = scale if scale.dtype == dtype else ops.cast(scale, FLOAT32)
    y = _linear(ops.dequantize, x, scale, zero_point(zero, x.dtype), axis, block_size)
    return ops.cast(y, dtype)


onnx_op.renames({"DynamicQuantizeLinear": ops.dynamic_quantize})


def _by_column(parameter: Value) -> Value:
    return ops.scalar(parameter) if parameter.shape == (1,) else parameter


def _by_row(parameter: Value, x: Value) -> Value:
    if x.rank == 1:
        return ops.scalar(parameter)
    return parameter[:, None] if _by_column(parameter).ndim == 1 else _by_column(parameter)


@onnx_op("MatMulInteger", op=ops.integer_matmul)
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, /
) -> Value:
    a_zero, b_zero = (
        _by_row(zero_point(a_zero, a.dtype), a),
        _by_column(zero_point(b_zero, b.dtype)),
    )
    if is_integer(a.dtype) and is_integer(b.dtype):
        return ops.integer_matmul(a, b, a_zero, b_zero)
    return ops.dequantize(a, 1.0, a_zero) @ ops.dequantize(b, 1.0, b_zero)


@onnx_op("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
    /,
) -> Value:
    product = ops.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32)
    a_scale, b_scale, y_scale = map(ops.widened, (a_scale, b_scale, y_scale))
    rows = _by_row(a_scale, a)
    if b.rank == 1:
        # The product then has no axis of columns.
        rows, b_scale = rows[..., 0] if rows.ndim else rows, ops.scalar(b_scale)
    factor = rows * _by_column(b_scale) / ops.scalar(y_scale)
    return ops.quantize(product * factor, 1, ops.scalar(y_zero))


@onnx_op("Pack", "Unpack")
def repack(*inputs: Value, site: Site, **attrs: Any) -> list[Value]:
    return site.by_definition(inputs)
