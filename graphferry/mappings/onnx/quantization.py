"""ONNX's linear quantisation, and products of quantised matrices."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.onnx.tensors import decode_dtype
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, DType, as_dtype, dtype_name, is_integer
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.casts import convert
from graphferry.mappings.onnx.site import Site
from graphferry.ops.rules import normalize_axis

_UINT8 = as_dtype("uint8")


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point of the tensor, of each slice or of each block, to broadcast to `x`."""
    if parameter.dims in ((), (1,)) or x.rank == 0:
        return ops.scalar(parameter)
    if block_size:
        length = ops.size_of(x, axis)
        ops.check(
            ops.equal(ops.size_of(parameter, axis), (length + block_size - 1) // block_size),
            message=f"there must be one scale and zero point for each block of {block_size}",
        )
        blocks = ops.arange(0, length, 1) // block_size
        return ops.gather(ops.ensure_rank(parameter, x.ndim), blocks, axis)
    trailing = x.ndim - normalize_axis(axis, x.ndim) if x.ndim > 1 else 1
    return ops.expand_dims(ops.ensure_rank(parameter, 1), range(1, trailing))


def _centered(x: Value, zero: Value | None) -> Value:
    """`x` less its zero point, exactly."""
    wide = INT32 if is_integer(x.dtype) else FLOAT32
    if zero is None or (zero.is_constant and not zero.is_weight and not zero.known.any()):
        return ops.cast(x, wide)
    return ops.cast(x, wide) - ops.cast(zero, wide)


def quantized(levels: Value, zero: Value | None, dtype: DType, saturate: int = 1) -> Value:
    """The nearest value of `dtype` to `levels + zero`. Integers are rounded before the sum."""
    levels = ops.widened(levels)
    if is_integer(dtype):
        levels = ops.rint(levels)
    if zero is not None:
        levels += ops.cast(zero, levels.dtype)
    if not is_integer(dtype):
        return convert(levels, dtype, saturate)
    return ops.saturating_cast(levels, dtype)


@onnx_op("QuantizeLinear")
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
    levels = ops.cast(x, real) / _spread(ops.cast(scale, real), x, axis, block_size)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    return ops.ensure_shape(quantized(levels, zero, dtype, saturate), x.shape)


@onnx_op("DequantizeLinear")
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
    levels = _centered(x, None if zero is None else _spread(zero, x, axis, block_size))
    y = ops.cast(levels, FLOAT32) * _spread(ops.cast(scale, FLOAT32), x, axis, block_size)
    dtype = decode_dtype(output_dtype) if output_dtype else scale.dtype
    return ops.ensure_shape(ops.cast(y, dtype), x.shape)


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value, /) -> tuple[Value, Value, Value]:
    low, high = ops.minimum(ops.reduce_min(x), 0), ops.maximum(ops.reduce_max(x), 0)
    scale = ops.select(ops.equal(low, high), 1, (high - low) / 255)
    zero = quantized(-low / scale, None, _UINT8)
    return quantized(x / scale, zero, _UINT8), scale, zero


def _by_column(parameter: Value) -> Value:
    return ops.scalar(parameter) if parameter.shape == (1,) else parameter


def _by_row(parameter: Value, x: Value) -> Value:
    if x.rank == 1:
        return ops.scalar(parameter)
    return parameter[:, None] if _by_column(parameter).ndim == 1 else _by_column(parameter)


@onnx_op("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, /
) -> Value:
    left = _centered(a, None if a_zero is None else _by_row(a_zero, a))
    right = _centered(b, None if b_zero is None else _by_column(b_zero))
    if left.dtype != right.dtype:
        return ops.cast(left, FLOAT32) @ ops.cast(right, FLOAT32)
    return left @ right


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
    return quantized(product * factor, ops.scalar(y_zero), y_zero.dtype)


@onnx_op("Pack", "Unpack")
def repack(*inputs: Value, site: Site, **attrs: Any) -> list[Value]:
    return site.by_definition(inputs)
