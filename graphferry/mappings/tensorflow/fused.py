"""The fused ops that Grappler and `optimize_for_inference` write, taken apart again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, is_float
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.convolution import conv, depthwise_conv
from graphferry.mappings.tensorflow.layout import from_channels_last, to_channels_last
from graphferry.mappings.tensorflow.normalization import fused_batch_norm_v3
from graphferry.mappings.tensorflow.products import batch_matmul, bias_add, matmul
from graphferry.mappings.tensorflow.shapes import mirror_pad

Ints = Sequence[int]


@tensorflow_op("_MklFusedMish")
def mish(x: Value) -> Value:
    return x * ops.tanh(ops.softplus(x))


def prelu(x: Value, alpha: Value) -> Value:
    return ops.select(x < 0, x * alpha, x)


tensorflow_op.renames({"_MklSwish": ops.silu})

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "Elu": ops.elu,
    "GeluApproximate": partial(ops.gelu, approximate=True),
    "GeluExact": ops.gelu,
    "Relu": ops.relu,
    "Relu6": ops.relu6,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
    "_FusedHardSwish": ops.hard_swish,
    "_MklFusedMish": mish,
    "_MklSwish": ops.silu,
}


def _apply_fused(
    y: Value,
    args: Sequence[Value],
    fused_ops: Sequence[str],
    epsilon: float = 0.0,
    leakyrelu_alpha: float = 0.2,
    data_format: str = "NHWC",
) -> Value:
    """`y` after each of `fused_ops`, which take their further operands from `args` in turn."""

    def batch_norm(x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> Value:
        x = to_channels_last(x, data_format)
        x = ops.batch_norm(x, mean, variance, scale, offset, epsilon)
        return from_channels_last(x, data_format)

    known: dict[str, tuple[Callable[..., Value], int]] = {
        "Add": (ops.add, 1),
        "BiasAdd": (partial(bias_add, data_format=data_format), 1),
        "FusedBatchNorm": (batch_norm, 4),
        "LeakyRelu": (partial(ops.leaky_relu, alpha=leakyrelu_alpha), 0),
        "Mul": (ops.multiply, 1),
        # These two are written by the TF.js converter.
        "NoOp": (ops.identity, 0),
        "Prelu": (prelu, 1),
        **{name: (activation, 0) for name, activation in _ACTIVATIONS.items()},
    }
    steps = [choice(name, known, "fused_ops") for name in fused_ops]
    if (needed := sum(count for _, count in steps)) != len(args):
        raise GraphFerryError(f"{list(fused_ops)} need {needed} further inputs, not {len(args)}")
    for step, count in steps:
        y, args = step(y, *args[:count]), args[count:]
    return y


@tensorflow_op(
    "_FusedConv2D",
    "_FusedConv3D",
    ignores=["use_cudnn_on_gpu", "num_args"],
    limits="The int8 form for GPUs is refused, and so is a padding_list.",
)
def fused_conv(
    x: Value,
    w: Value,
    args: list[Value],
    host_args: Sequence[Value] = (),
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
    explicit_paddings: Ints = (),
    padding_list: Ints = (),
    filter_format: str = "HWIO",
) -> Value:
    choice(filter_format, {"HWIO": None}, "filter_format")
    choice(tuple(padding_list), {(): None}, "padding_list")
    if host_args or not is_float(x.dtype):
        raise GraphFerryError("the int8 form, which only a GPU runs, is not supported")
    geometry: dict[str, Any] = {"strides": strides, "padding": padding, "dilations": dilations}
    y = conv(x, w, data_format=data_format, explicit_paddings=explicit_paddings, **geometry)
    return _apply_fused(y, args, fused_ops, epsilon, leakyrelu_alpha, data_format)


@tensorflow_op("_FusedDepthwiseConv2dNative")
def fused_depthwise_conv(
    x: Value,
    w: Value,
    args: list[Value],
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
    explicit_paddings: Ints = (),
) -> Value:
    geometry: dict[str, Any] = {"strides": strides, "padding": padding, "dilations": dilations}
    y = depthwise_conv(
        x, w, data_format=data_format, explicit_paddings=explicit_paddings, **geometry
    )
    return _apply_fused(y, args, fused_ops, epsilon, leakyrelu_alpha, data_format)


@tensorflow_op("_FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    args: list[Value],
    *,
    transpose_a: bool,
    transpose_b: bool,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
) -> Value:
    y = matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return _apply_fused(y, args, fused_ops, epsilon, leakyrelu_alpha)


@tensorflow_op("_MklFusedBatchMatMulV2")
def fused_batch_matmul(
    x: Value,
    y: Value,
    args: list[Value],
    *,
    adj_x: bool,
    adj_y: bool,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
) -> Value:
    product = batch_matmul(x, y, adj_x=adj_x, adj_y=adj_y)
    return _apply_fused(product, args, fused_ops, epsilon, leakyrelu_alpha)


@tensorflow_op("_FusedBatchNormEx")
def fused_batch_norm_ex(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    side_inputs: list[Value],
    *,
    epsilon: float,
    exponential_avg_factor: float,
    activation_mode: str,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    y, *statistics = fused_batch_norm_v3(
        *(x, scale, offset, mean, variance),
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    activation = choice(activation_mode, {"Identity": [], "Relu": ["Relu"]}, "activation_mode")
    return [_apply_fused(y, side_inputs, ["Add"] * len(side_inputs) + activation), *statistics]


@tensorflow_op("_MklLayerNorm")
def layer_norm(x: Value, scale: Value, offset: Value, *, epsilon: float) -> Value:
    return ops.layer_norm(x, ops.cast(scale, x.dtype), ops.cast(offset, x.dtype), -1, epsilon)


@tensorflow_op("_MklFusedInstanceNorm")
def instance_norm(
    x: Value,
    scale: Value,
    offset: Value,
    *,
    reduction_axes: Ints,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
) -> Value:
    shape = [1 if axis in reduction_axes else -1 for axis in range(1, x.ndim)]
    scale, offset = (ops.cast(ops.reshape(each, shape), x.dtype) for each in (scale, offset))
    mean, variance = ops.moments(x, reduction_axes, keepdims=True)
    y = (x - mean) * ops.rsqrt(variance + epsilon) * scale + offset
    return _apply_fused(y, [], fused_ops, epsilon, leakyrelu_alpha)


@tensorflow_op("_TensorToHashBucketFast")
def hash_integers(x: Value, *, num_buckets: int) -> Value:
    return ops.string_hash_bucket(ops.as_string(x, "%d"), num_buckets)


@tensorflow_op("_UnaryOpsComposition")
def unary_composition(x: Value, *, op_names: Sequence[str]) -> Value:
    for name in op_names:
        x = ops.rint(x) if name == "Round" else tensorflow_op.op_for(name)(x)
    return x


_BY_IMAGE = (
    "Gives the unfused result, and is checked against it. "
    "TensorFlow's kernel is right only for a batch's first image."
)


@tensorflow_op("FusedPadConv2D", limits=_BY_IMAGE)
def pad_conv(x: Value, widths: Value, w: Value, *, mode: str, strides: Ints, padding: str) -> Value:
    x = mirror_pad(ops.ensure_rank(x, 4), widths, mode=mode)
    return conv(x, w, strides=strides, padding=padding, data_format="NHWC", dilations=())


@tensorflow_op("FusedResizeAndPadConv2D", limits=_BY_IMAGE)
def resize_pad_conv(
    x: Value,
    size: Value,
    widths: Value,
    w: Value,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: Ints,
    padding: str,
) -> Value:
    coordinates = "align_corners" if resize_align_corners else "asymmetric"
    size = ops.cast(ops.ensure_shape(size, (2,)), INT64)
    x = ops.resize(ops.ensure_rank(x, 4), size, (1, 2), "linear", coordinates)
    return pad_conv(x, widths, w, mode=mode, strides=strides, padding=padding)
