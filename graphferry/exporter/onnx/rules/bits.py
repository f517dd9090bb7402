"""Ops on the bits of numbers."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Inexpressible, Site
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import BOOL, FLOAT64, INT64, Array, DType, dtype_name, is_float
from graphferry.passes.patterns import number_of

_BITCAST_OPSET = 26
_RENAMES = {
    ops.bitwise_and: "BitwiseAnd",
    ops.bitwise_or: "BitwiseOr",
    ops.bitwise_xor: "BitwiseXor",
    ops.bitwise_not: "BitwiseNot",
}

to_onnx.rows(node, _RENAMES)


def _unsigned(dtype: DType) -> DType:
    """The unsigned integer that is as wide as `dtype`."""
    if dtype.kind not in "iu" and not (is_float(dtype) and dtype.itemsize > 1):
        raise Inexpressible(f"ONNX cannot reach the bits of {dtype_name(dtype)}")
    return np.dtype(f"u{dtype.itemsize}")


def _shift(x: Value, count: Value, direction: str) -> Value:
    unsigned = _unsigned(x.dtype)
    bits, count = ops.cast(x, unsigned), ops.cast(count, unsigned)
    shifted = node("BitShift", bits, count, direction=direction, result=unsigned)
    if count.is_constant and (count.known < 8 * unsigned.itemsize).all():
        return ops.cast(shifted, x.dtype)
    # Before opset 28, a shift by the width or more is not defined.
    return ops.cast(shifted * ops.cast(count < 8 * unsigned.itemsize, unsigned), x.dtype)


@to_onnx(ops.left_shift)
def left_shift(x: Value, count: Value) -> Value:
    return _shift(x, count, "LEFT")


@to_onnx(ops.right_shift)
def right_shift(x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shift(x, count, "RIGHT")
    if x.dtype.kind == "i" and 0 <= (places := number_of(count)) < 8 * x.dtype.itemsize - 1:
        # OpenVINO saturates in a cast between signed and unsigned integers.
        return (x - x % 2 ** int(places)) / 2 ** int(places) if places else x
    signs = -ops.cast(x < 0, x.dtype)
    return ops.bitwise_xor(_shift(ops.bitwise_xor(x, signs), count, "RIGHT"), signs)


@to_onnx(ops.bitcast)
def bitcast(x: Value, dtype: DType, *, site: Site) -> Value:
    x = ops.cast(x, np.uint8) if x.dtype == BOOL else x
    source, target = _unsigned(x.dtype), _unsigned(dtype)
    # Arithmetic cannot read the sign or the payload of a NaN, so that takes BitCast.
    bits = _reinterpreted(x, source) if is_float(x.dtype) else ops.cast(x, source)
    if source.itemsize > target.itemsize:
        bits = ops.cast(ops.right_shift(bits[..., None], _offsets(source, target)), target)
    elif source.itemsize < target.itemsize:
        first, *rest = (
            ops.left_shift(ops.cast(bits[..., position], target), offset)
            for position, offset in enumerate(_offsets(target, source))
        )
        bits = sum(rest, first)
    if not is_float(dtype):
        return ops.cast(bits, dtype)
    return _reinterpreted(bits, dtype) if site.opset >= _BITCAST_OPSET else _decoded(bits, dtype)


def _offsets(whole: DType, part: DType) -> Array:
    return np.arange(0, 8 * whole.itemsize, 8 * part.itemsize, dtype=whole)


def _reinterpreted(x: Value, dtype: DType) -> Value:
    return node("BitCast", x, to=dtype, result=TensorType(dtype, x.shape))


def _decoded(bits: Value, dtype: DType) -> Value:
    """The float that `bits` spell: its significand, times a scale that its top bits look up."""
    stored = ops.fraction_bits(dtype)
    exponents = np.arange(2 ** (8 * dtype.itemsize - 1 - stored))
    scales = np.ldexp(1.0, np.maximum(exponents, 1) - exponents[-1] // 2)
    scales[-1] = np.inf
    top = ops.cast(ops.right_shift(bits, stored), INT64)
    exponent = top % len(exponents)
    fraction = ops.cast(ops.bitwise_and(bits, 2**stored - 1), FLOAT64) * 2.0**-stored
    is_nan = ops.equal(exponent, len(exponents) - 1) & (fraction > 0)
    significand = ops.select(is_nan, np.nan, fraction + ops.cast(exponent > 0, FLOAT64))
    return ops.cast(significand * ops.gather(np.concatenate([scales, -scales]), top), dtype)
