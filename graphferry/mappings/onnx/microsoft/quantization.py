"""Layers on 8-bit tensors, with fixed scales or with scales that are found at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx import activations, convolution, pooling, quantization, recurrent
from graphferry.mappings.onnx.layout import channels_first
from graphferry.mappings.onnx.microsoft.attributes import checked_call, window_attributes
from graphferry.mappings.onnx.microsoft.fused import biased
from graphferry.mappings.onnx.quantization import matmul_integer, zero_point
from graphferry.mappings.onnx.site import Site
from graphferry.ops.recurrent import lstm_step, reorder_gates, run_layer

onnx_op("com.microsoft.QuantizeLinear")(quantization.quantize_linear)
onnx_op("com.microsoft.DequantizeLinear")(quantization.dequantize_linear)


def dequantized(x: Value, scale: Value, zero: Value | None) -> Value:
    return ops.dequantize(x, ops.scalar(scale), ops.scalar(zero_point(zero, x.dtype)))


def _levels(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return ops.quantize(y, ops.scalar(scale), ops.scalar(zero_point(zero, like.dtype)))


def _binary(op: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def mapping(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
        /,
    ) -> Value:
        y = op(dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero))
        return _levels(y, y_scale, y_zero, a)

    return mapping


onnx_op("com.microsoft.QLinearAdd")(_binary(ops.add))
onnx_op("com.microsoft.QLinearMul")(_binary(ops.multiply))


def _in_layout(function: Callable[[Value], Value], channels_last: int) -> Callable[[Value], Value]:
    """`function`, which takes and gives channels first, for the node's own layout."""
    if not channels_last:
        return function
    return lambda x: ops.move_axis(function(channels_first(x)), 1, -1)


def _unary(function: Callable[..., Value], inputs: Sequence[Any]) -> Value:
    if len(inputs) not in (4, 5) or any(inputs[position] is None for position in (0, 1, 3)):
        raise GraphFerryError("it takes a tensor, and scales and zero points for it and its result")
    x, x_scale, x_zero, y_scale = inputs[:4]
    y_zero = inputs[4] if len(inputs) > 4 else None
    return _levels(function(dequantized(x, x_scale, x_zero)), y_scale, y_zero, x)


@onnx_op("com.microsoft.QLinearSigmoid")
def sigmoid(*inputs: Value | None) -> Value:
    return _unary(ops.sigmoid, inputs)


@onnx_op("com.microsoft.QLinearLeakyRelu")
def leaky_relu(*inputs: Value | None, alpha: float = 0.01) -> Value:
    return _unary(lambda x: ops.leaky_relu(x, alpha), inputs)


@onnx_op("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(*inputs: Value | None, channels_last: int = 0) -> Value:
    return _unary(_in_layout(pooling.global_average_pool, channels_last), inputs)


@onnx_op("com.microsoft.QLinearAveragePool")
def average_pool(
    *inputs: Value | None,
    kernel_shape: Sequence[int],
    channels_last: int = 0,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attrs: Any,
) -> Value:
    def pooled(x: Value) -> Value:
        return pooling.average_pool(
            x,
            kernel_shape=kernel_shape,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            **window_attributes(attrs),
        )

    return _unary(_in_layout(pooled, channels_last), inputs)


@onnx_op("com.microsoft.QLinearReduceMean")
def reduce_mean(*inputs: Value | None, axes: Sequence[int], keepdims: int) -> Value:
    return _unary(lambda x: ops.reduce_mean(x, axes or None, bool(keepdims)), inputs)


@onnx_op("com.microsoft.QLinearSoftmax")
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    /,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """onnxruntime rounds the number of levels in a probability of 1 down to a whole number."""
    normalize = activations.softmax if opset >= 13 else activations.flattened_softmax
    y = normalize(dequantized(x, x_scale, x_zero), axis=axis)
    return _levels(y, 1 / ops.floor(1 / y_scale), y_zero, x)


@onnx_op("com.microsoft.QLinearConcat")
def concat(y_scale: Value, y_zero: Value, /, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise GraphFerryError("each of its tensors needs a scale and a zero point")
    parts = [dequantized(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _levels(ops.concat(*parts, axis=axis), y_scale, y_zero, inputs[0])


@onnx_op("com.microsoft.QLinearWhere")
def where(
    condition: Value,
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
    y = ops.select(condition, dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero))
    return _levels(y, y_scale, y_zero, a)


@onnx_op("com.microsoft.QLinearConv")
def conv(
    x: Value,
    /,
    *inputs: Any,
    channels_last: int = 0,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    attrs = {"group": group, "kernel_shape": kernel_shape, **window_attributes(attrs)}

    def convolved(x: Value) -> Value:
        return checked_call(convolution.quantized_conv, (x, *inputs), attrs)

    return _in_layout(convolved, channels_last)(x)


@onnx_op("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(
    x: Value, /, *, site: Site, kernel_shape: Sequence[int], ceil_mode: int = 0, **attrs: Any
) -> Value:
    x = channels_first(ops.ensure_rank(x, len(kernel_shape) + 2))
    y, *_ = pooling.max_pool(
        x, site=site, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **window_attributes(attrs)
    )
    return ops.move_axis(y, 1, -1)


@onnx_op("com.microsoft.QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The result is float32 unless it has a scale."""
    a, b = (ops.transpose(x, (1, 0) if swap else (0, 1)) for x, swap in ((a, transA), (b, transB)))
    sums = biased(matmul_integer(a, b, ops.scalar(a_zero), b_zero), c)
    factor = alpha * ops.scalar(a_scale) * b_scale
    if y_scale is None:
        return ops.cast(sums, FLOAT32) * factor
    y = ops.cast(sums, FLOAT32) * (factor / ops.scalar(y_scale))
    return ops.quantize(y, 1, ops.scalar(zero_point(y_zero, a.dtype)))


@onnx_op("com.microsoft.MatMulInteger16")
def matmul_integer16(a: Value, b: Value, /) -> Value:
    is_unsigned = a.dtype.kind == b.dtype.kind == "u"
    return ops.cast(ops.cast(a, INT32) @ ops.cast(b, INT32), "uint32" if is_unsigned else INT32)


@onnx_op("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
    /,
) -> Value:
    sums = matmul_integer(a, b, None if a_zero is None else ops.scalar(a_zero), b_zero)
    y = ops.cast(sums, FLOAT32) * (ops.widened(a_scale) * ops.widened(b_scale))
    return biased(ops.cast(y, a_scale.dtype), bias)


@onnx_op("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None, /
) -> Value:
    levels, a_scale, a_zero = ops.dynamic_quantize(a)
    return matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@onnx_op(
    "com.microsoft.DynamicQuantizeLSTM",
    limits="The state of the whole batch has one scale at each step, as in onnxruntime on one "
    "thread, which is how `verify` runs it. On several, onnxruntime's results move by a rounding step.",
)
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None,
    lengths: Value | None,
    h: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    /,
    *,
    direction: str = "forward",
    input_forget: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    """As LSTM, but each product quantises its left side, and the weights have their gates last."""

    def one_direction(index: int, *inputs: Value, reverse: bool, **options: Any) -> Any:
        x, w, r, b, h, cell, lengths = inputs
        rows = recurrent.peephole_rows(peepholes, index, x.dtype)
        for_w, for_r = (
            [
                reorder_gates(p[index], recurrent.LSTM_GATES) if p.ndim > 1 else p[index]
                for p in pair
            ]
            for pair in ((w_scale, w_zero), (r_scale, r_zero))
        )

        def step(z: Value, h: Value, cell: Value) -> list[Value]:
            z = z + dynamic_quantize_matmul(h, r, *for_r)
            new = lstm_step(z, cell, rows, coupled=bool(input_forget), **options)
            return [new.output, new.cell]

        projected = dynamic_quantize_matmul(x, w, *for_w) + (b[0] + b[1])
        return run_layer(step, projected, [h, cell], lengths, reverse)

    parameters = ops.transpose(w, (0, 2, 1)), ops.transpose(r, (0, 2, 1)), biases
    layer = recurrent.Layer(
        direction, 0, hidden_size, clip, activations, activation_alpha, activation_beta
    )
    return layer.run(
        one_direction,
        x,
        parameters,
        lengths,
        [h, cell],
        recurrent.LSTM_GATES,
        recurrent.LSTM_ACTIVATIONS,
    )
