"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.exporter.barriers import barrier
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.shared_forms import integer_power
from graphferry.exporter.targets import Inexpressible, MissingKernel, only_if
from graphferry.graph import Value
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    STRING,
    DType,
    bit_width,
    dtype_name,
    is_float,
    is_integer,
    is_narrow_float,
    overflow_threshold,
)

_RENAMES = {
    ops.subtract: "Sub",
    ops.multiply: "Mul",
    ops.divide: "Div",
    ops.maximum: "Max",
    ops.minimum: "Min",
    ops.equal: "Equal",
    ops.less: "Less",
    ops.less_equal: "LessOrEqual",
    ops.greater: "Greater",
    ops.greater_equal: "GreaterOrEqual",
    ops.boolean_and: "And",
    ops.boolean_or: "Or",
    ops.boolean_xor: "Xor",
    ops.boolean_not: "Not",
    ops.is_inf: "IsInf",
    ops.is_nan: "IsNaN",
    ops.neg: "Neg",
    ops.abs: "Abs",
    ops.floor: "Floor",
    ops.ceil: "Ceil",
    ops.rint: "Round",
    ops.sqrt: "Sqrt",
    ops.exp: "Exp",
    ops.log: "Log",
    ops.sin: "Sin",
    ops.cos: "Cos",
    ops.tanh: "Tanh",
    ops.sigmoid: "Sigmoid",
    ops.reciprocal: "Reciprocal",
    ops.tan: "Tan",
    ops.asin: "Asin",
    ops.acos: "Acos",
    ops.sinh: "Sinh",
    ops.cosh: "Cosh",
    ops.asinh: "Asinh",
    ops.acosh: "Acosh",
    ops.atanh: "Atanh",
    ops.erf: "Erf",
}

to_onnx.rows(node, _RENAMES)


def refuse_narrow_floats(x: Value) -> None:
    """Have the rule tried again in float32."""
    if is_narrow_float(x.dtype):
        raise MissingKernel(f"it is not exact in {dtype_name(x.dtype)}")


@to_onnx(ops.softplus)
def softplus(x: Value) -> Value:
    refuse_narrow_floats(x)  # where onnxruntime computes log(1 + exp(x)), which overflows
    return node("Softplus", x)


@to_onnx(barrier)
def opaque(x: Value) -> Value:
    """The largest of one tensor. onnxruntime would remove an Identity."""
    return node("Max", x)


@to_onnx(ops.add)
def add(a: Value, b: Value) -> Value:
    return node("StringConcat" if a.dtype == STRING else "Add", a, b)


@to_onnx(ops.sign)
def sign(x: Value) -> Value:
    refuse_narrow_floats(x)  # where onnxruntime turns NaN into 0
    return node("Sign", x)


@to_onnx(ops.floor_mod)
def floor_mod(a: Value, b: Value) -> Value:
    only_if(is_integer(a.dtype))
    return node("Mod", a, b)


@to_onnx(ops.truncate_mod)
def truncate_mod(a: Value, b: Value) -> Value:
    return a - a / b * b if is_integer(a.dtype) else node("Mod", a, b, fmod=1)


@to_onnx(ops.atan)
def atan(x: Value) -> Value:
    if x.dtype != FLOAT64:
        return node("Atan", x)
    # onnxruntime has only the float32 result, so the tangent of its error is added to that.
    x = ops.clip(x, -1e150, 1e150)
    guess = ops.cast(ops.atan(ops.cast(x, FLOAT32)), x.dtype)
    sin, cos = ops.sin(guess), ops.cos(guess)
    return guess + (x * cos - sin) / (cos + x * sin)


@to_onnx(ops.pow)
def power(base: Value, exponent: Value) -> Value:
    # onnxruntime raises integers to powers in float64, which drops their low bits.
    if is_integer(base.dtype):
        return integer_power(base, exponent)
    return node("Pow", base, exponent)


@to_onnx(ops.select)
def select(condition: Value, a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return (condition & a) | (~condition & b)
    return node("Where", condition, a, b)


@to_onnx(ops.cast)
def cast(x: Value, dtype: DType) -> Value:
    name = dtype_name(dtype)
    if is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 4:
        return ops.cast(ops.cast(x, INT32), dtype)
    if not is_float(dtype) or dtype.itemsize > 1:
        return node("Cast", x, to=dtype, result=dtype)
    if bit_width(dtype) < 8 or name == "float8_e8m0fnu":
        raise Inexpressible(f"ONNX rounds to {name} by other rules")
    wide = x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)
    # Just past the greatest value, onnxruntime saturates e4m3fn, and gives NaN for e5m2's infinity.
    limit = overflow_threshold(dtype)
    exceeds = ops.greater if np.isfinite(np.float32(limit).astype(dtype)) else ops.greater_equal
    wide = ops.select(exceeds(abs(wide), limit), wide * np.inf, wide)
    return node("Cast", wide, to=dtype, saturate=0, result=dtype)
