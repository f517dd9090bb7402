"""TFLite's layers and arithmetic, with their fused activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import INT32
from graphferry.mappings import tflite_op
from graphferry.mappings.table import choice
from graphferry.mappings.tflite.site import Site

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "RELU": ops.relu,
    "RELU6": ops.relu6,
    "RELU_N1_TO_1": lambda x: ops.clip(x, -1, 1),
}
"""LiteRT applies no other, except in recurrent layers."""
INTEGER_DETAILS = ["asymmetric_quantize_inputs", "quantized_bias_type", "pot_scale_int16"]
"""Options that choose among LiteRT's integer approximations of the same real result."""
_SMALLEST_NORM = 1e-6

tflite_op.renames({"HARD_SWISH": ops.hard_swish, "EQUAL": ops.equal, "NOT_EQUAL": ops.not_equal})
tflite_op("RELU_N1_TO_1")(ACTIVATIONS["RELU_N1_TO_1"])
tflite_op("RELU_0_TO_1")(lambda x: ops.clip(x, 0, 1))


def finished(y: Value, bias: Value | None, activation: str) -> Value:
    activate = choice(activation, ACTIVATIONS, "fused_activation_function")
    return activate(y if bias is None else y + ops.cast(bias, y.dtype))


def _arithmetic(op: Op) -> Callable[..., Value]:
    def mapping(a: Value, b: Value, *, fused_activation_function: str) -> Value:
        return finished(op(a, b), None, fused_activation_function)

    return mapping


_ARITHMETIC = {"ADD": ops.add, "SUB": ops.subtract, "MUL": ops.multiply, "DIV": ops.divide}
for _name, _op in _ARITHMETIC.items():
    tflite_op(_name, op=_op, ignores=INTEGER_DETAILS)(_arithmetic(_op))


@tflite_op("ADD_N")
def add_n(first: Value, *terms: Value) -> Value:
    return reduce(ops.add, terms, first)


@tflite_op("PRELU")
def prelu(x: Value, slope: Value) -> Value:
    return ops.select(x < 0, x * slope, x)


@tflite_op("GELU", op=ops.gelu)
def gelu(x: Value, *, approximate: bool) -> Value:
    return ops.gelu(x, approximate)


@tflite_op("SOFTMAX", op=ops.softmax)
def softmax(x: Value, *, beta: float) -> Value:
    return ops.softmax(x if beta == 1 else x * beta)


@tflite_op("L2_NORMALIZATION")
def l2_normalization(x: Value, *, fused_activation_function: str) -> Value:
    norm = ops.sqrt(ops.reduce_sum(x * x, -1, keepdims=True))
    return finished(x / ops.maximum(norm, _SMALLEST_NORM), None, fused_activation_function)


@tflite_op(
    "FULLY_CONNECTED",
    ignores=INTEGER_DETAILS,
    limits="A `quant_spec` is refused.",
)
def fully_connected(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str,
    weights_format: str,
    keep_num_dims: bool,
    quant_spec: tuple[int, ...],
) -> list[Value | None]:
    """With shuffled weights, it has a second output for the kernel's scratch space."""
    if choice(weights_format, {"DEFAULT": False, "SHUFFLED4x16INT8": True}, "weights_format"):
        w = _unshuffled(w)
    if quant_spec:
        raise GraphFerryError("a quant_spec is not supported")
    w = ops.cast(ops.ensure_rank(w, 2), x.dtype)
    if not keep_num_dims and (x.rank != 2 or x.dims[1] is None or x.dims[1] != w.dims[1]):
        x = ops.reshape(x, [-1, ops.size_of(w, 1)])
    bias = None if bias is None else ops.flatten(bias)
    y = finished(x @ ops.transpose(w, (1, 0)), bias, fused_activation_function)
    return [y] if weights_format == "DEFAULT" else [y, None]


def _unshuffled(w: Value) -> Value:
    """Such weights are signed, though declared as uint8, and are stored in blocks of 4 by 16."""
    maker = w.made_by(ops.dequantize)
    if maker is None or maker.inputs[0].dtype != np.uint8:
        raise GraphFerryError("this weights_format needs quantised weights of uint8")
    signed = ops.bitcast(ops.ensure_rank(maker.inputs[0], 2), np.dtype("int8"))
    blocks = ops.reshape(signed, [ops.size_of(w, 0) // 4, -1, 4, 16])
    levels = ops.reshape(ops.transpose(blocks, (0, 2, 1, 3)), ops.shape_of(w))
    return ops.dequantize(levels, maker.inputs[1], ops.zero(levels.dtype))


@tflite_op("BATCH_MATMUL", ignores=["asymmetric_quantize_inputs"])
def batch_matmul(a: Value, b: Value, *, adj_x: bool, adj_y: bool, site: Site) -> Value:
    """With a result of int32, it multiplies the levels less their zero points."""

    def operand(x: Value, is_adjoint: bool) -> Value:
        return ops.matrix_transpose(x) if is_adjoint else x

    if site.dtype() != INT32:
        return operand(a, adj_x) @ operand(b, adj_y)
    (a, a_zero), (b, b_zero) = map(_levels_and_zero, (a, b))
    return ops.integer_matmul(operand(a, adj_x), operand(b, adj_y), a_zero, b_zero)


def _levels_and_zero(x: Value) -> tuple[Value, Value]:
    maker = x.made_by(ops.dequantize)
    return (maker.inputs[0], maker.inputs[2]) if maker else (x, ops.zero(x.dtype))


def _geometry(options: dict[str, Any], axes: str = "hw") -> dict[str, Any]:
    """Takes the options that place a window out of `options`, which must then be empty."""
    geometry = {
        "strides": tuple(options.pop(f"stride_{axis}") for axis in axes),
        "dilations": tuple(options.pop(f"dilation_{axis}_factor", 1) for axis in axes),
        "padding": choice(
            options.pop("padding"), {"SAME": "same_upper", "VALID": "valid"}, "padding"
        ),
    }
    for name in sorted(options.keys() - INTEGER_DETAILS):
        raise GraphFerryError(f"the attribute {name}={options[name]!r} is not supported")
    return geometry


def _filter(w: Value, x: Value, perm: tuple[int, ...]) -> Value:
    return ops.transpose(ops.cast(ops.ensure_rank(w, len(perm)), x.dtype), perm)


def _convolved(x: Value, w: Value, geometry: dict[str, Any]) -> Value:
    """The number of groups follows from the shapes."""
    x = ops.ensure_rank(x, w.ndim)
    channels, depth = x.dims[-1], w.dims[-2]
    return ops.conv(
        x, w, groups=max(channels // depth, 1) if channels and depth else None, **geometry
    )


@tflite_op("CONV_2D", op=ops.conv)
def conv_2d(
    x: Value, w: Value, bias: Value | None = None, *, fused_activation_function: str, **options: Any
) -> Value:
    y = _convolved(x, _filter(w, x, (1, 2, 3, 0)), _geometry(options))
    return finished(y, bias, fused_activation_function)


@tflite_op("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str,
    depth_multiplier: int,
    **options: Any,
) -> Value:
    """LiteRT too takes the multiplier from the shapes."""
    y = _convolved(x, _filter(w, x, (1, 2, 0, 3)), _geometry(options))
    return finished(y, bias, fused_activation_function)


@tflite_op("CONV_3D")
def conv_3d(
    x: Value, w: Value, bias: Value | None = None, *, fused_activation_function: str, **options: Any
) -> Value:
    y = _convolved(x, ops.ensure_rank(w, 5), _geometry(options, "dhw"))
    return finished(y, bias, fused_activation_function)


@tflite_op("TRANSPOSE_CONV", op=ops.conv_transpose)
def transpose_conv(
    shape: Value,
    w: Value,
    x: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str,
    **options: Any,
) -> Value:
    y = ops.conv_transpose(x, _filter(w, x, (1, 2, 0, 3)), shape, **_geometry(options))
    return finished(y, bias, fused_activation_function)


@tflite_op("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    shape: Value,
    w: Value,
    x: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str,
    **options: Any,
) -> Value:
    y = ops.conv_transpose(x, ops.ensure_rank(w, 5), shape, **_geometry(options, "dhw"))
    return finished(y, bias, fused_activation_function)


def _pooling(pool: Callable[..., Value]) -> Callable[..., Value]:
    def mapping(
        x: Value,
        *,
        filter_height: int,
        filter_width: int,
        fused_activation_function: str,
        **options: Any,
    ) -> Value:
        y = pool(ops.ensure_rank(x, 4), (filter_height, filter_width), **_geometry(options))
        return finished(y, None, fused_activation_function)

    return mapping


def _l2_pool(x: Value, window: tuple[int, int], **geometry: Any) -> Value:
    return ops.sqrt(ops.avg_pool(x * x, window, **geometry))


tflite_op("MAX_POOL_2D", op=ops.max_pool)(_pooling(ops.max_pool))
tflite_op("AVERAGE_POOL_2D", op=ops.avg_pool)(_pooling(ops.avg_pool))
tflite_op("L2_POOL_2D")(_pooling(_l2_pool))
