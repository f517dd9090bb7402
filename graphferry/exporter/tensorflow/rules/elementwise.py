"""Arithmetic, comparison, logic, casts and activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.barriers import barrier
from graphferry.exporter.targets import Inexpressible, made_by, only_if
from graphferry.exporter.tensorflow.nodes import exports, is_storage_only, node, renames
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    STRING,
    DType,
    finite_range,
    is_complex,
    is_float,
    is_integer,
    real_dtype,
)
from graphferry.graph.types import broadcast_shapes, static_size

MOST_BROADCAST_AXES = 5
_KEEP_A_SIZE_SMALL = (
    *("GatherV2", "StridedSlice", "ExpandDims", "Squeeze", "Reshape", "Cast"),
    *("AddV2", "Sub", "Maximum", "Minimum", "FloorDiv", "TruncateDiv", "Neg"),
)
_TAKE_A_BIAS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul")

renames(
    {
        getattr(ops, name.lower()): name
        for name in (
            *("Neg", "Floor", "Ceil", "Rint", "Sqrt", "Exp", "Expm1", "Log", "Log1p"),
            *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
            *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
            *("Erf", "Erfc", "Erfinv", "Lgamma", "Digamma"),
            *("Sigmoid", "Softplus", "Relu", "Relu6", "Square", "Rsqrt"),
        )
    }
    | {
        ops.boolean_not: "LogicalNot",
        ops.bitwise_not: "Invert",
        ops.population_count: "PopulationCount",
        ops.is_inf: "IsInf",
        ops.is_nan: "IsNan",
        ops.is_finite: "IsFinite",
        ops.bessel_i0e: "BesselI0e",
        ops.bessel_i1e: "BesselI1e",
        ops.stop_gradient: "StopGradient",
    }
)


def common_shape(shapes: Sequence[Value]) -> Value:
    """The shape to which tensors of the int64 `shapes` broadcast."""

    def joined(a: Value, b: Value) -> Any:
        if a.is_constant and b.is_constant:
            return ops.constant(broadcast_shapes(a.entries(), b.entries()), INT64)
        lengths = [ops.size_of(shape, 0).entries() or (None,) for shape in (a, b)]
        known = [length for (length,) in lengths if length is not None]
        rank = max(known) if len(known) == 2 else None
        return node("BroadcastArgs", a, b, result=TensorType(INT64, [rank]))

    return reduce(joined, shapes)


def stretched(*inputs: Value) -> list[Value]:
    """`inputs`, broadcast to one shape."""
    shape = common_shape([ops.shape_of(x) for x in inputs])
    return [ops.broadcast_to(x, shape) for x in inputs]


def broadcasting(op_type: str, *inputs: Value, dtype: DType | None = None) -> Value:
    """A node whose inputs broadcast, to any rank. Its dtype is by default that of the last."""
    shape = broadcast_shapes(*(x.shape for x in inputs))
    if (
        len(shape or ()) > MOST_BROADCAST_AXES
        and sum(static_size(x.shape) != 1 for x in inputs) > 1
    ):
        inputs = tuple(stretched(*inputs))
    return node(
        op_type, *inputs, result=TensorType(inputs[-1].dtype if dtype is None else dtype, shape)
    )


_BROADCASTING = {
    ops.subtract: "Sub",
    ops.multiply: "Mul",
    ops.floor_mod: "FloorMod",
    ops.pow: "Pow",
    ops.minimum: "Minimum",
    ops.atan2: "Atan2",
    ops.select: "SelectV2",
    ops.boolean_and: "LogicalAnd",
    ops.boolean_or: "LogicalOr",
    ops.bitwise_and: "BitwiseAnd",
    ops.bitwise_or: "BitwiseOr",
    ops.bitwise_xor: "BitwiseXor",
    ops.polygamma: "Polygamma",
    ops.zeta: "Zeta",
    ops.igamma: "Igamma",
    ops.igammac: "Igammac",
}
_COMPARISONS = {
    ops.equal: "Equal",
    ops.not_equal: "NotEqual",
    ops.boolean_xor: "NotEqual",
    ops.less: "Less",
    ops.less_equal: "LessEqual",
    ops.greater: "Greater",
    ops.greater_equal: "GreaterEqual",
}
exports.rows(broadcasting, _BROADCASTING)
exports.rows(broadcasting, _COMPARISONS, dtype=BOOL)


@exports(barrier)
def opaque(x: Value) -> Value:
    """A check that always passes, and copies nothing. Grappler would remove an Identity."""
    return node("EnsureShape", x, shape=x.shape and (None,) * x.ndim, result=x)


@exports(ops.maximum)
def maximum(a: Value, b: Value) -> Value:
    """With oneDNN, `max(x, x * c)` becomes a LeakyRelu, even where `c` is above 1."""

    def guarded(y: Value, x: Value) -> Value:
        if y.dtype != FLOAT32 or not (product := made_by(y, "Mul", "RealDiv")):
            return y
        slopes = [c.known for c in product.inputs if c.is_constant and c.shape == ()]
        is_leaky = made_by(y, "Mul") and x in product.inputs and slopes and 0 < slopes[0] < 1
        return y if is_leaky or x.is_constant else barrier(y)

    return broadcasting("Maximum", guarded(a, b), guarded(b, a))


def _is_bias(bias: Value, x: Value) -> bool:
    if not (made_by(x, *_TAKE_A_BIAS) and bias.is_constant and x.shape):
        return False
    return 0 < bias.ndim <= x.ndim and bias.known.size == bias.dims[-1] == x.shape[-1]


def _fuses_wrongly(x: Value, term: Value) -> bool:
    """Grappler moves `term` into the kernel that makes `x`, which does not broadcast its result."""
    if made_by(x, "BiasAdd"):
        return term.is_constant or term.shape != x.shape
    factors = product.inputs if (product := made_by(x, "Mul", "RealDiv")) else ()
    if not (made_by(x, *_TAKE_A_BIAS) or any(made_by(y, "BatchMatMulV2") for y in factors)):
        return False
    if x.rank is None or term.rank is None or term.rank > x.rank:
        return True
    pairs = zip(x.dims[::-1], term.dims[::-1], strict=False)
    return any(size in (1, None) and other != 1 for size, other in pairs)


@exports(ops.add)
def add(a: Value, b: Value) -> Value:
    for x, bias in ((a, b), (b, a)):
        if _is_bias(bias, x):
            return node("BiasAdd", x, ops.flatten(bias))
    a, b = (barrier(x) if _fuses_wrongly(x, other) else x for x, other in ((a, b), (b, a)))
    return broadcasting("Add" if a.dtype == STRING else "AddV2", a, b)


@exports(ops.divide)
def divide(a: Value, b: Value) -> Value:
    if a.dtype == FLOAT32 and b.is_constant and b.known.all() and (abs(b.known) > 2.0**126).any():
        # Grappler would multiply by the reciprocal, which is flushed to zero.
        return broadcasting("DivNoNan", a, b)
    return _quotient("TruncateDiv", a, b) if is_integer(a.dtype) else broadcasting("RealDiv", a, b)


def _comes_from_a_size(x: Value) -> bool:
    """Whether it is the size of an axis, give or take a few constants."""
    while step := made_by(x, *_KEEP_A_SIZE_SMALL):
        if len(computed := [y for y in step.inputs if not y.is_constant]) != 1:
            return False
        if any(y.is_constant and np.abs(y.known).max(initial=0) > 2**16 for y in step.inputs):
            return False
        (x,) = computed
    return made_by(x, "Shape") is not None


def _quotient(op_type: str, a: Value, b: Value) -> Value:
    """A size is divided in int32, since the TFLite converter has no division of int64."""
    is_small = a.dtype == INT64 and b.is_constant and ((b.known > 0) & (b.known < 2**31)).all()
    if not (is_small and _comes_from_a_size(a)):
        return broadcasting(op_type, a, b)
    narrow = ops.cast(a, INT32)
    ops.check(ops.equal(ops.cast(narrow, INT64), a), message="a size does not fit in int32")
    return ops.cast(broadcasting(op_type, narrow, ops.cast(b, INT32)), INT64)


exports.rows(_quotient, {ops.floor_div: "FloorDiv"})


@exports(ops.gelu)
def gelu(x: Value, approximate: bool) -> Value:
    """In the order of `tf.nn.gelu`'s operations, which the TFLite converter knows."""
    only_if(x.dtype == FLOAT32 and not approximate)
    return (x * 0.5) * (ops.erf(x * 0.5**0.5) + 1)


@exports(ops.truncate_mod)
def truncate_mod(a: Value, b: Value) -> Value:
    return broadcasting("FloorMod" if a.dtype.kind == "u" else "TruncateMod", a, b)


@exports(ops.betainc)
def betainc(a: Value, b: Value, x: Value) -> Value:
    return node("Betainc", *stretched(a, b, x))


@exports(ops.abs)
def absolute(x: Value) -> Value:
    if is_complex(x.dtype):
        return node("ComplexAbs", x, Tout=real_dtype(x.dtype))
    return x if x.dtype.kind == "u" else node("Abs", x)


@exports(ops.sign)
def sign(x: Value) -> Value:
    return ops.minimum(x, 1) if x.dtype.kind == "u" else node("Sign", x)


@exports(ops.imag)
def imag(x: Value) -> Value:
    return node("Imag", x, Tout=real_dtype(x.dtype))


@exports(ops.complex_from_parts)
def complex_from_parts(real: Value, imaginary: Value) -> Value:
    real, imaginary = ops.widened(real), ops.widened(imaginary)
    dtype = ops.complex_from_parts.types(real, imaginary).dtype
    return node("Complex", real, imaginary, Tout=dtype)


@exports(ops.cast)
def cast(x: Value, dtype: DType) -> Value:
    if is_complex(x.dtype) and dtype == BOOL:
        return ops.not_equal(x, 0)
    if is_complex(x.dtype) and not is_complex(dtype):
        part = real_dtype(x.dtype)
        return ops.cast(node("Real", x, Tout=part, result=TensorType(part, x.shape)), dtype)
    if is_float(x.dtype) and is_integer(dtype) and is_storage_only(dtype):
        # Unlike wider integers, these become 0 out of range.
        x, (low, high) = ops.widened(x), finite_range(dtype)
        return ops.cast(ops.cast(ops.select((x > low - 1) & (x < high + 1), x, 0), INT32), dtype)
    for narrow, other in ((x.dtype, dtype), (dtype, x.dtype)):
        # These have casts only to and from their own kind.
        hub = FLOAT32 if is_float(narrow) else INT32
        if is_storage_only(narrow) and other != hub:
            return ops.cast(ops.cast(x, hub), dtype)
    if is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 4:
        # Values out of range have to wrap, and a direct cast may saturate.
        return ops.cast(ops.cast(x, INT32), dtype)
    return node("Cast", x, DstT=dtype)


@exports(ops.bitcast)
def bitcast(x: Value, dtype: DType) -> Value:
    if BOOL in (x.dtype, dtype):
        bits = ops.bitcast(
            ops.cast(x, "uint8") if x.dtype == BOOL else x, "uint8" if dtype == BOOL else dtype
        )
        return ops.cast(bits, dtype)
    return node("Bitcast", x, type=dtype)


def _shifted(op_type: str, x: Value, count: Value, emptied: Callable[[], Any]) -> Value:
    """TensorFlow clamps the count, so it never moves every bit out."""
    moved, is_within = (
        broadcasting(op_type, x, count),
        (count >= 0) & (count < 8 * x.dtype.itemsize),
    )
    if is_within.is_constant and is_within.known.all():
        return moved
    return ops.select(is_within, moved, emptied())


@exports(ops.left_shift)
def left_shift(x: Value, count: Value) -> Value:
    return _shifted("LeftShift", x, count, lambda: 0)


@exports(ops.right_shift)
def right_shift(x: Value, count: Value) -> Value:
    return _shifted("RightShift", x, count, lambda: 0 - ops.cast(x < 0, x.dtype))


@exports(ops.leaky_relu)
def leaky_relu(x: Value, alpha: float) -> Value:
    if x.dtype != FLOAT32 or not 0 < alpha <= 1:
        raise Inexpressible("LeakyRelu is exact only for float32 and a slope of at most 1")
    return node("LeakyRelu", x, alpha=alpha)


@exports(ops.softmax)
def softmax(x: Value, axis: int) -> Value:
    """`log_softmax` has no such rule, since LogSoftmax's results near zero lose their digits."""
    only_if(axis in (-1, (x.rank or 0) - 1))
    return node("Softmax", x)
