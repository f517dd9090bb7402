"""Activations and products that onnxruntime's optimisers fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx import activations, convolution, products
from graphferry.mappings.onnx.layout import channels_first
from graphferry.mappings.onnx.microsoft.attributes import window_attributes
from graphferry.mappings.onnx.site import Site
from graphferry.mappings.table import choice

# Each function, and how many parameters it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "": (ops.identity, 0),
    "Relu": (ops.relu, 0),
    "Tanh": (ops.tanh, 0),
    "Sigmoid": (ops.sigmoid, 0),
    "Softplus": (ops.softplus, 0),
    "Softsign": (ops.softsign, 0),
    "HardSwish": (ops.hard_swish, 0),
    "Elu": (ops.elu, 1),
    "LeakyRelu": (ops.leaky_relu, 1),
    "ThresholdedRelu": (ops.thresholded_relu, 1),
    "Clip": (ops.clip, 2),
    "HardSigmoid": (ops.hard_sigmoid, 2),
    "Selu": (ops.selu, 2),
    "ScaledTanh": (ops.scaled_tanh, 2),
    "ParametricSoftplus": (lambda x, alpha, beta: alpha * ops.softplus(beta * x), 2),
}


def _activated(x: Value, activation: str, parameters: Sequence[float]) -> Value:
    function, count = choice(activation, _ACTIVATIONS, "activation")
    if len(parameters) < count:
        raise GraphFerryError(f"the activation {activation} lacks a parameter: it takes {count}")
    return function(x, *parameters[:count])


def biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@onnx_op("com.microsoft.Gelu")
def gelu(x: Value, /) -> Value:
    return activations.gelu(x, approximate="none")


@onnx_op("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value, /) -> Value:
    return gelu(x + bias)


@onnx_op("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None, /) -> Value:
    return activations.gelu(biased(x, bias), approximate="tanh")


@onnx_op("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(x: Value, w: Value, bias: Value | None = None, /) -> Value:
    return fast_gelu(x @ w, bias)


@onnx_op("com.microsoft.QuickGelu")
def quick_gelu(x: Value, /, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@onnx_op("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value, /) -> Value:
    linear, gate = ops.split(x + bias, [ops.size_of(x, -1) // 2] * 2, -1)
    return linear * gelu(gate)


@onnx_op("com.microsoft.BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value, /) -> Value:
    return x + bias + skip


@onnx_op("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    y = convolution.conv(
        x, w, bias, group=group, kernel_shape=kernel_shape, **window_attributes(attrs)
    )
    return _activated(biased(y, residual), activation, activation_params)


@onnx_op("com.microsoft.NhwcConv")
def nhwc_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    /,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    """The filter has its input channels last too."""
    y = convolution.conv(
        channels_first(x),
        channels_first(w),
        bias,
        group=group,
        kernel_shape=kernel_shape,
        **window_attributes(attrs),
    )
    return ops.move_axis(y, 1, -1)


@onnx_op("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    /,
    *,
    site: Site,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = products.gemm(a, b, c, site=site, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, [p for p in (activation_alpha, second) if p is not None])


@onnx_op("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    """With `transBatch`, the rows of an operand are on its first axis."""

    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if has_rows_first else x
        return ops.matrix_transpose(x) if is_transposed and x.ndim > 1 else x

    left, right = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    if alpha == 1:
        return left @ right
    return ops.cast(ops.widened(left) @ ops.widened(right) * alpha, a.dtype)
