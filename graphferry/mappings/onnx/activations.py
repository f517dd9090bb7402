"""ONNX's activation functions."""

from __future__ import annotations

from collections.abc import Callable

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, INT64, is_integer
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.elementwise import IN_PLACE_HINT
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axis

onnx_op.renames(
    {
        "HardSwish": ops.hard_swish,
        "Relu": ops.relu,
        "Sigmoid": ops.sigmoid,
        "Softplus": ops.softplus,
        "Softsign": ops.softsign,
    },
    ignores=IN_PLACE_HINT,
)


@onnx_op("Elu", op=ops.elu, ignores=IN_PLACE_HINT)
def elu(x: Value, /, *, alpha: float) -> Value:
    return ops.elu(x, alpha)


@onnx_op("Celu")
def celu(x: Value, /, *, alpha: float) -> Value:
    return ops.select(x > 0, x, alpha * ops.expm1(ops.minimum(x, 0) / alpha))


@onnx_op("Selu", op=ops.selu, ignores=IN_PLACE_HINT)
def selu(x: Value, /, *, alpha: float, gamma: float) -> Value:
    return ops.selu(x, alpha, gamma)


@onnx_op("LeakyRelu", op=ops.leaky_relu, ignores=IN_PLACE_HINT)
def leaky_relu(x: Value, /, *, alpha: float) -> Value:
    return ops.leaky_relu(x, alpha)


@onnx_op("PRelu", ignores=IN_PLACE_HINT)
def prelu_by_channel(x: Value, slope: Value, /) -> Value:
    """Before opset 7, a vector holds a slope for each channel."""
    return prelu(x, ops.expand_dims(slope, range(1, x.ndim - 1)) if slope.ndim == 1 else slope)


@onnx_op("PRelu", since=7)
def prelu(x: Value, slope: Value, /) -> Value:
    return ops.select(x < 0, x * slope, x)


@onnx_op("ThresholdedRelu", op=ops.thresholded_relu, is_nonstandard=True)
def thresholded_relu(x: Value, /, *, alpha: float = 1.0) -> Value:
    return ops.thresholded_relu(x, alpha)


@onnx_op("Shrink")
def shrink(x: Value, /, *, bias: float, lambd: float) -> Value:
    real = ops.cast(x, FLOAT64) if is_integer(x.dtype) else x
    shrunk = ops.select(real < -lambd, real + bias, ops.select(real > lambd, real - bias, 0))
    return ops.cast(shrunk, x.dtype)


@onnx_op("HardSigmoid", op=ops.hard_sigmoid, ignores=IN_PLACE_HINT)
def hard_sigmoid(x: Value, /, *, alpha: float, beta: float) -> Value:
    return ops.hard_sigmoid(x, alpha, beta)


@onnx_op("Mish")
def mish(x: Value, /) -> Value:
    return x * ops.tanh(ops.softplus(x))


@onnx_op("Swish", op=ops.silu)
def swish(x: Value, /, *, alpha: float) -> Value:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@onnx_op("SwiGLU")
def swiglu(gate: Value, x: Value, /, *, alpha: float) -> Value:
    return swish(gate, alpha=alpha) * ops.ensure_shape(x, gate.shape)


@onnx_op("Gelu", op=ops.gelu)
def gelu(x: Value, /, *, approximate: str) -> Value:
    by_tanh = choice(approximate, {"none": False, "tanh": True}, "approximate")
    return ops.cast(ops.gelu(ops.widened(x), by_tanh), x.dtype)


@onnx_op("GeGLU")
def geglu(gate: Value, x: Value, /, *, approximate: str) -> Value:
    linear = ops.widened(ops.ensure_shape(x, gate.shape))
    return ops.cast(gelu(ops.widened(gate), approximate=approximate) * linear, x.dtype)


@onnx_op("Softmax", since=13, op=ops.softmax)
def softmax(x: Value, /, *, axis: int) -> Value:
    return ops.softmax(x, axis)


@onnx_op("LogSoftmax", since=13, op=ops.log_softmax)
def log_softmax(x: Value, /, *, axis: int) -> Value:
    return ops.log_softmax(x, axis)


@onnx_op("Hardmax", since=13)
def hardmax(x: Value, /, *, axis: int) -> Value:
    places = ops.cumsum(ops.full_like(x, 1, INT64), axis, exclusive=True)
    return ops.cast(ops.equal(places, ops.argmax(x, axis, keepdims=True)), x.dtype)


def _over_trailing_axes(normalize: Callable[..., Value]) -> Callable[..., Value]:
    """Before opset 13, `axis` and all the axes after it count as one."""

    def mapping(x: Value, /, *, axis: int) -> Value:
        if x.rank is not None and normalize_axis(axis, x.rank) == x.rank - 1:
            return normalize(x, axis=-1)
        shape = ops.shape_of(x)
        rows = ops.reshape(x, [ops.reduce_prod(shape[:axis]), ops.reduce_prod(shape[axis:])])
        return ops.reshape(normalize(rows, axis=-1), shape)

    return mapping


flattened_softmax = onnx_op("Softmax")(_over_trailing_axes(softmax))
onnx_op("LogSoftmax")(_over_trailing_axes(log_softmax))
onnx_op("Hardmax")(_over_trailing_axes(hardmax))
