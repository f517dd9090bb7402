"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

from functools import partial

import numpy as np

from graphferry import ops
from graphferry.exporter.shared_forms import integer_power
from graphferry.exporter.targets import Inexpressible, made_by, only_if
from graphferry.exporter.tflite import float64
from graphferry.exporter.tflite.float64 import TOP_BIT
from graphferry.exporter.tflite.target import elementwise, int32, node, require_kernel, to_tflite
from graphferry.formats.tflite.tensors import to_tensor_type
from graphferry.graph import Op, TensorType, Value
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    is_complex,
    is_float,
    is_integer,
    real_dtype,
)

_RENAMES = {
    ops.add: "ADD",
    ops.subtract: "SUB",
    ops.multiply: "MUL",
    ops.floor_mod: "FLOOR_MOD",
    ops.squared_difference: "SQUARED_DIFFERENCE",
    ops.boolean_and: "LOGICAL_AND",
    ops.boolean_or: "LOGICAL_OR",
    ops.boolean_not: "LOGICAL_NOT",
    ops.floor: "FLOOR",
    ops.ceil: "CEIL",
    ops.rint: "ROUND",
    ops.sqrt: "SQRT",
    ops.exp: "EXP",
    ops.log: "LOG",
    ops.sin: "SIN",
    ops.cos: "COS",
    ops.tanh: "TANH",
    ops.sigmoid: "LOGISTIC",
}
_COMPARISONS = {
    ops.equal: "EQUAL",
    ops.not_equal: "NOT_EQUAL",
    ops.less: "LESS",
    ops.less_equal: "LESS_EQUAL",
    ops.greater: "GREATER",
    ops.greater_equal: "GREATER_EQUAL",
}
_KEEP_SIZES = (
    "NEG",
    *("GATHER", "STRIDED_SLICE", "RESHAPE", "CONCATENATION", "CAST", "REDUCE_PROD"),
    *("MAXIMUM", "MINIMUM", "ADD", "SUB", "DIV", "FLOOR_DIV"),
)
_SMALL = 2**20


def in_order(x: Value) -> Value:
    """`x` itself or, for uint64, an int64 that sorts the same way."""
    return ops.cast(x, INT64) + TOP_BIT if x.dtype == np.uint64 else x


def from_order(keys: Value, dtype: DType) -> Value:
    """Undo `in_order`."""
    return ops.cast(keys + TOP_BIT, dtype) if dtype == np.uint64 else keys


def _compared(op: Op, a: Value, b: Value) -> Value:
    if a.dtype == FLOAT64:
        return float64.compared(op, a, b)
    if is_complex(a.dtype):
        real, imag = (op(part(a), part(b)) for part in (ops.real, ops.imag))
        return real & imag if op is ops.equal else real | imag
    return elementwise(_COMPARISONS[op], in_order(a), in_order(b), dtype=BOOL)


def _is_scalar(x: Value, number: float) -> bool:
    return x.is_constant and x.rank == 0 and x.known == number


def _extreme(op_type: str, a: Value, b: Value) -> Value:
    if a.dtype == FLOAT64:
        return ops.select((a > b if op_type == "MAXIMUM" else a < b) | ops.is_nan(a), a, b)
    if op_type == "MAXIMUM" and a.dtype == FLOAT32 and _is_scalar(b, 0):
        return elementwise("RELU", a)
    if op_type == "MINIMUM" and _is_scalar(b, 6) and (rectified := made_by(a, "RELU")):
        return elementwise("RELU6", *rectified.inputs)
    # Where either input is NaN, LiteRT gives the second.
    first, second = (b, a) if b.is_constant else (a, b)
    return from_order(elementwise(op_type, in_order(first), in_order(second)), a.dtype)


to_tflite.rows(elementwise, _RENAMES)
to_tflite.rows(_extreme, {ops.maximum: "MAXIMUM", ops.minimum: "MINIMUM"})
for _op in _COMPARISONS:
    to_tflite(_op)(partial(_compared, _op))
to_tflite(ops.boolean_xor)(partial(_compared, ops.not_equal))


@to_tflite(ops.neg)
def neg(x: Value) -> Value:
    return float64.negated(x) if x.dtype == FLOAT64 else elementwise("NEG", x)


@to_tflite(ops.select)
def select(condition: Value, a: Value, b: Value) -> Value:
    return elementwise("SELECT_V2", condition, a, b)


@to_tflite(ops.is_nan)
def is_nan(x: Value) -> Value:
    return ops.not_equal(x, x)


@to_tflite(ops.is_inf)
def is_inf(x: Value) -> Value:
    return ops.equal(abs(x), np.inf)


@to_tflite(ops.abs)
def magnitude(x: Value) -> Value:
    if is_complex(x.dtype):
        return elementwise("COMPLEX_ABS", x, dtype=real_dtype(x.dtype))
    if x.dtype.kind == "u":
        return x
    if x.dtype == FLOAT64:
        return float64.magnitude(x)
    return ops.maximum(x, -x) if x.dtype == INT64 else elementwise("ABS", x)


@to_tflite(ops.sign)
def sign(x: Value) -> Value:
    if is_integer(x.dtype):
        return ops.clip(x, 0 if x.dtype.kind == "u" else -1, 1)
    return elementwise("SIGN", x)


@to_tflite(ops.imag)
def imag(x: Value) -> Value:
    return elementwise("IMAG", x, dtype=real_dtype(x.dtype))


@to_tflite(ops.complex_from_parts)
def complex_from_parts(real: Value, imag: Value) -> Value:
    pairs = ops.stack(_broadcast_together(ops.widened(real), ops.widened(imag)), -1)
    return ops.bitcast(pairs, np.result_type(pairs.dtype, np.complex64))


def _broadcast_together(a: Value, b: Value) -> list[Value]:
    a = ops.broadcast_to(a, ops.shape_of(b))
    return [a, ops.broadcast_to(b, ops.shape_of(a))]


@to_tflite(ops.rsqrt)
def rsqrt(x: Value) -> Value:
    """XNNPACK's gives NaN for 0, so it serves only where an epsilon has been added."""
    total = made_by(x, "ADD")
    only_if(total and any(y.is_constant and (y.known > 0).all() for y in total.inputs))
    return elementwise("RSQRT", x)


@to_tflite(ops.atan2)
def atan2(y: Value, x: Value) -> Value:
    return elementwise("ATAN2", *_broadcast_together(y, x))


@to_tflite(ops.atan)
def atan(x: Value) -> Value:
    return ops.atan2(x, 1)


@to_tflite(ops.pow)
def power(base: Value, exponent: Value) -> Value:
    if is_integer(base.dtype):
        return integer_power(base, exponent)
    if exponent.is_constant and exponent.rank == 0 and exponent.known.item() in (2, 3):
        # XNNPACK has no POW.
        return base * base if exponent.known == 2 else base * base * base
    return elementwise("POW", base, exponent)


def _fits_int32(x: Value) -> bool:
    """Whether `x` was widened from int32, or only adds and picks sizes, which LiteRT keeps in it."""
    if (cast := made_by(x, "CAST")) and np.can_cast(cast.inputs[0].dtype, INT32):
        return True
    pending, seen = [x], set()
    while pending:
        if (x := pending.pop()) in seen or made_by(x, "SHAPE"):
            continue
        seen.add(x)
        if (
            x.is_constant
            and is_integer(x.dtype)
            and ((x.known > -_SMALL) & (x.known < _SMALL)).all()
        ):
            continue
        if (maker := made_by(x, *_KEEP_SIZES)) is None:
            return False
        pending += maker.inputs
    return True


def _is_narrowable(a: Value, b: Value) -> bool:
    return a.dtype == INT64 and _fits_int32(a) and _fits_int32(b)


@to_tflite(ops.divide)
def divide(a: Value, b: Value) -> Value:
    if _is_narrowable(a, b):
        return ops.cast(int32(a) / int32(b), INT64)
    if a.dtype != INT64:
        return elementwise("DIV", a, b)
    # LiteRT cannot divide int64. Each float32 quotient of an exact multiple finds 22 more bits.
    rest, divisor = a - ops.truncate_mod(a, b), ops.cast(b, FLOAT32)
    parts = []
    for _ in range(3):
        parts.append(ops.cast(ops.rint(ops.cast(rest, FLOAT32) / divisor), INT64))
        rest = rest - parts[-1] * b
    return sum(parts[1:], parts[0])


@to_tflite(ops.floor_div)
def floor_div(a: Value, b: Value) -> Value:
    if _is_narrowable(a, b):
        return ops.cast(int32(a) // int32(b), INT64)
    only_if(is_integer(a.dtype))  # FLOOR_DIV stops the run at a float 0.
    return elementwise("FLOOR_DIV", a, b)


@to_tflite(ops.truncate_mod)
def truncate_mod(a: Value, b: Value) -> Value:
    require_kernel("FLOOR_MOD", a.dtype)
    if is_float(a.dtype):
        rest = abs(a) % abs(b)
        return ops.select(a < 0, -rest, rest)
    rest = a % b
    return ops.select(ops.not_equal(rest, 0) & ops.boolean_xor(a < 0, b < 0), rest - b, rest)


@to_tflite(ops.cast)
def cast(x: Value, dtype: DType) -> Value:
    if x.is_constant and (x.dtype, dtype) == (np.float16, FLOAT32):
        # Delegates take float16 weights only in this form.
        return node("DEQUANTIZE", x, result=TensorType(dtype, x.shape))
    if x.is_constant and x.dtype.name in ("int4", "uint4") and x.known.size and dtype == FLOAT32:
        return ops.dequantize(x, np.float32(1), np.zeros((), x.dtype))
    if is_complex(x.dtype) and dtype == BOOL:
        return ops.cast(ops.real(x), BOOL) | ops.cast(ops.imag(x), BOOL)
    if is_complex(x.dtype) and not is_complex(dtype):
        return ops.cast(elementwise("REAL", x, dtype=real_dtype(x.dtype)), dtype)
    if x.dtype == np.uint64:
        return _from_uint64(ops.bitcast(x, INT64), dtype)
    if dtype == np.uint64:
        return ops.bitcast(_to_uint64(x), dtype)
    if is_float(x.dtype) and is_integer(dtype) and not np.can_cast(INT32, dtype):
        # CAST would saturate, where the core wraps.
        return ops.cast(ops.cast(x, INT32 if dtype.itemsize < 4 else INT64), dtype)
    require_kernel("CAST", dtype)
    require_kernel("CAST", x.dtype)
    old, new = to_tensor_type(x.dtype), to_tensor_type(dtype)
    return node("CAST", x, result=TensorType(dtype, x.shape), in_data_type=old, out_data_type=new)


def _from_uint64(bits: Value, dtype: DType) -> Value:
    if is_integer(dtype) or dtype == BOOL:
        return ops.cast(bits, dtype)
    if real_dtype(dtype) == FLOAT64:
        raise Inexpressible("LiteRT cannot cast uint64 to float64")
    upper = ops.cast(bits + TOP_BIT, FLOAT32) + 2.0**63
    return ops.cast(ops.select(bits < 0, upper, ops.cast(bits, FLOAT32)), dtype)


def _to_uint64(x: Value) -> Value:
    """The bits, as int64."""
    if is_integer(x.dtype) or x.dtype == BOOL:
        return ops.cast(x, INT64)
    x = ops.widened(ops.real(x))
    return ops.select(x >= 2.0**63, ops.cast(x - 2.0**63, INT64) + TOP_BIT, ops.cast(x, INT64))
