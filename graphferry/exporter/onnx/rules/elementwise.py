"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

from functools import partial

from graphferry import ops
from graphferry.exporter import elementary
from graphferry.exporter.barriers import barrier
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Inexpressible, MissingKernel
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
}
# onnxruntime has these in float32 only.
_EXPANDED_IN_FLOAT64 = {
    ops.tan: ("Tan", elementary.tan),
    ops.asin: ("Asin", elementary.asin),
    ops.acos: ("Acos", elementary.acos),
    ops.atan: ("Atan", elementary.atan),
    ops.sinh: ("Sinh", elementary.sinh),
    ops.cosh: ("Cosh", elementary.cosh),
    ops.asinh: ("Asinh", elementary.asinh),
    ops.acosh: ("Acosh", elementary.acosh),
    ops.atanh: ("Atanh", elementary.atanh),
    ops.softplus: ("Softplus", elementary.softplus),
}

for _op, _op_type in _RENAMES.items():
    to_onnx(_op)(partial(node, _op_type))
for _op, (_op_type, _expansion) in _EXPANDED_IN_FLOAT64.items():
    to_onnx(_op)(
        lambda x, op_type=_op_type, f=_expansion: f(x) if x.dtype == FLOAT64 else node(op_type, x)
    )

to_onnx(ops.expm1)(elementary.widening(elementary.expm1))
to_onnx(ops.log1p)(elementary.widening(elementary.log1p))
to_onnx(ops.atan2)(elementary.widening(elementary.atan2))


def refuse_narrow_floats(x: Value) -> None:
    """Have the rule tried again in float32."""
    if is_narrow_float(x.dtype):
        raise MissingKernel(f"it is not exact in {dtype_name(x.dtype)}")


@to_onnx(barrier)
def opaque(x: Value) -> Value:
    """The largest of one tensor. onnxruntime would remove an Identity."""
    return node("Max", x)


@to_onnx(ops.add)
def add(a: Value, b: Value) -> Value:
    return node("StringConcat" if a.dtype == STRING else "Add", a, b)


@to_onnx(ops.not_equal)
def not_equal(a: Value, b: Value) -> Value:
    return ~ops.equal(a, b)


@to_onnx(ops.sign)
def sign(x: Value) -> Value:
    refuse_narrow_floats(x)  # where onnxruntime turns NaN into 0
    return node("Sign", x)


@to_onnx(ops.floor_div)
def floor_div(a: Value, b: Value) -> Value:
    refuse_narrow_floats(a)
    if is_float(a.dtype):
        return ops.floor(a / b)
    if a.dtype.kind == "u":
        return a / b
    return a / b - ops.cast(ops.not_equal(a % b, ops.truncate_mod(a, b)), a.dtype)


@to_onnx(ops.floor_mod)
def floor_mod(a: Value, b: Value) -> Value:
    if is_integer(a.dtype):
        return node("Mod", a, b)
    rest = ops.truncate_mod(a, b)
    return ops.select(ops.sign(rest) * ops.sign(b) < 0, rest + b, rest)


@to_onnx(ops.truncate_mod)
def truncate_mod(a: Value, b: Value) -> Value:
    return a - a / b * b if is_integer(a.dtype) else node("Mod", a, b, fmod=1)


@to_onnx(ops.pow)
def power(base: Value, exponent: Value) -> Value:
    # onnxruntime raises integers to powers in float64, which drops their low bits.
    if is_integer(base.dtype):
        return elementary.integer_power(base, exponent)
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
        return node("Cast", x, to=dtype)
    if bit_width(dtype) < 8 or name == "float8_e8m0fnu":
        raise Inexpressible(f"ONNX rounds to {name} by other rules")
    wide = x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)
    return node("Cast", wide, to=dtype, saturate=0)
