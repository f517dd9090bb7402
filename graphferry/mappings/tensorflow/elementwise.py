"""TensorFlow's element-by-element ops."""

from __future__ import annotations

from functools import partial, reduce

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import DType, is_float, is_integer, real_dtype
from graphferry.mappings import tensorflow_op

tensorflow_op.renames(
    {
        "Abs": ops.abs,
        "Acos": ops.acos,
        "Acosh": ops.acosh,
        "AddV2": ops.add,
        "Add": ops.add,
        "Asin": ops.asin,
        "Asinh": ops.asinh,
        "Atan": ops.atan,
        "Atan2": ops.atan2,
        "Atanh": ops.atanh,
        "Ceil": ops.ceil,
        "Cos": ops.cos,
        "Cosh": ops.cosh,
        "RealDiv": ops.divide,
        "Div": ops.divide,
        "Elu": ops.elu,
        "Exp": ops.exp,
        "Expm1": ops.expm1,
        "Floor": ops.floor,
        "FloorDiv": ops.floor_div,
        "FloorMod": ops.floor_mod,
        "Greater": ops.greater,
        "GreaterEqual": ops.greater_equal,
        "IsFinite": ops.is_finite,
        "IsInf": ops.is_inf,
        "IsNan": ops.is_nan,
        "Less": ops.less,
        "LessEqual": ops.less_equal,
        "Log": ops.log,
        "Log1p": ops.log1p,
        "LogSoftmax": ops.log_softmax,
        "LogicalAnd": ops.boolean_and,
        "LogicalNot": ops.boolean_not,
        "LogicalOr": ops.boolean_or,
        "Maximum": ops.maximum,
        "Minimum": ops.minimum,
        "TruncateMod": ops.truncate_mod,
        "Mod": ops.truncate_mod,
        "Mul": ops.multiply,
        "Neg": ops.neg,
        "Pow": ops.pow,
        "Reciprocal": ops.reciprocal,
        "Inv": ops.reciprocal,
        "Relu": ops.relu,
        "Relu6": ops.relu6,
        "Rint": ops.rint,
        "Rsqrt": ops.rsqrt,
        "SelectV2": ops.select,
        "Selu": ops.selu,
        "Sigmoid": ops.sigmoid,
        "Sign": ops.sign,
        "Sin": ops.sin,
        "Sinh": ops.sinh,
        "Softmax": ops.softmax,
        "Softplus": ops.softplus,
        "Softsign": ops.softsign,
        "Sqrt": ops.sqrt,
        "Square": ops.square,
        "SquaredDifference": ops.squared_difference,
        "StopGradient": ops.stop_gradient,
        "Sub": ops.subtract,
        "Tan": ops.tan,
        "Tanh": ops.tanh,
    }
)


@tensorflow_op("Equal", op=ops.equal)
def equal(x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
    if incompatible_shape_error:
        return ops.equal(x, y)
    return ops.cond(_broadcastable(x, y), lambda: [ops.equal(x, y)], lambda: [False])[0]


@tensorflow_op("NotEqual", op=ops.not_equal)
def not_equal(x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
    if incompatible_shape_error:
        return ops.not_equal(x, y)
    return ops.cond(_broadcastable(x, y), lambda: [ops.not_equal(x, y)], lambda: [True])[0]


def _broadcastable(x: Value, y: Value) -> Value:
    if x.shape == () or y.shape == ():
        return ops.constant(True)
    common = ops.minimum(ops.rank_of(x), ops.rank_of(y))
    a, b = (ops.shape_of(value)[ops.rank_of(value) - common :] for value in (x, y))
    return ops.reduce_all(ops.equal(a, b) | ops.equal(a, 1) | ops.equal(b, 1))


@tensorflow_op("Cast", op=ops.cast, limits="Truncate=true is refused when a float is narrowed.")
def cast(x: Value, *, DstT: DType, Truncate: bool) -> Value:
    source, target = real_dtype(x.dtype), real_dtype(DstT)
    if Truncate and is_float(source) and is_float(target) and target.itemsize < source.itemsize:
        raise GraphFerryError("Truncate=true is not supported when a float is narrowed")
    return ops.cast(x, DstT)


@tensorflow_op("AddN", "AccumulateNV2", ignores=["shape"])
def add_n(terms: list[Value]) -> Value:
    return reduce(partial(ops.map_tensors, ops.add), terms)


@tensorflow_op("LeakyRelu", op=ops.leaky_relu)
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return ops.leaky_relu(x, alpha)


@tensorflow_op("Round")
def round_to_even(x: Value) -> Value:
    return x if is_integer(x.dtype) else ops.rint(x)


@tensorflow_op("TruncateDiv")
def truncate_div(x: Value, y: Value) -> Value:
    quotient = x / y
    if not is_float(x.dtype):
        return quotient
    return ops.select(quotient < 0, ops.ceil(quotient), ops.floor(quotient))


@tensorflow_op("ClipByValue", op=ops.clip)
def clip_by_value(x: Value, low: Value, high: Value) -> Value:
    return ops.clip(x, low, ops.maximum(low, high))


@tensorflow_op("Select")
def select(condition: Value, a: Value, b: Value) -> Value:
    """A vector condition chooses whole rows, where broadcasting would choose columns."""
    if condition.rank == 0 or (condition.rank is not None and condition.rank == a.rank):
        return ops.select(condition, a, b)
    ones = ops.broadcast_to(1, [ops.rank_of(a) - ops.rank_of(condition)])
    return ops.select(ops.reshape(condition, ops.concat(ops.shape_of(condition), ones)), a, b)
