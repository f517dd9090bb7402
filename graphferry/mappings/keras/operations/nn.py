"""Activations, convolutions, pools, normalisations and losses, as functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, as_dtype
from graphferry.mappings.keras import activations, windows
from graphferry.mappings.keras.operations.linalg import norm
from graphferry.mappings.keras.operations.operands import (
    Axes,
    Ints,
    floating,
    operation,
    operations,
    promoted,
    tensor,
    unary,
)
from graphferry.mappings.keras.operations.shapes import listed, lower_triangle
from graphferry.mappings.table import choice
from graphferry.ops.windows import gather_windows

EPSILON = 1e-7
"""What `keras.config.epsilon` gives, unless a program changes it."""

_PLAIN = """hard_sigmoid hard_silu hard_tanh log_sigmoid selu sigmoid silu softplus softsign
sparse_plus sparse_sigmoid tanh_shrink"""

operations(
    {
        name.title().replace("_", ""): activations.KERAS3_ACTIVATIONS[name]
        for name in _PLAIN.split()
    },
    unary(floating),
)
operations({"Relu": ops.relu, "Relu6": ops.relu6}, unary())


def _with_setting(row: tuple[Callable[[Value, Any], Value], str, Any]) -> Callable[..., Value]:
    function, key, default = row

    def apply(x: Value, **settings: float | None) -> Value:
        for name in settings:
            choice(name, {key: None}, "setting")
        return function(floating(x), settings.get(key, default))

    return apply


operations(
    {
        "Celu": (lambda x, alpha: alpha * ops.elu(x / alpha), "alpha", 1.0),
        "Elu": (ops.elu, "alpha", 1.0),
        "Gelu": (ops.gelu, "approximate", True),
        "Glu": (activations.glu, "axis", -1),
        "HardShrink": (lambda x, limit: ops.select(abs(x) > limit, x, 0), "threshold", 0.5),
        "LeakyRelu": (ops.leaky_relu, "negative_slope", 0.2),
        "SoftShrink": (lambda x, limit: x - ops.clip(x, -limit, limit), "threshold", 0.5),
        "Sparsemax": (activations.sparsemax, "axis", -1),
        "Squareplus": (lambda x, b: (x + ops.sqrt(ops.square(x) + b)) / 2, "b", 4),
    },
    _with_setting,
)


@operation("ReLU")
def general_relu(
    x: Value, negative_slope: float = 0, max_value: float | None = None, threshold: float = 0
) -> Value:
    """What `keras.activations.relu` makes of a symbolic tensor."""
    return activations.general_relu(x, negative_slope, max_value, threshold)


@operation("Threshold")
def thresholded(x: Value, threshold: float, default_value: float) -> Value:
    return ops.select(x > threshold, x, default_value)


@operation("LogSoftmax")
def log_softmax(x: Value, axis: Axes = -1) -> Value:
    x = floating(x)
    if isinstance(axis, int):
        return ops.log_softmax(x, axis)
    return x - ops.reduce_logsumexp(x, axis, keepdims=True)


@operation("Softmax")
def softmax(x: Value, axis: Axes = -1) -> Value:
    return (
        ops.softmax(floating(x), axis) if isinstance(axis, int) else ops.exp(log_softmax(x, axis))
    )


def each_axis(setting: Ints, rank: int) -> list[int]:
    return [setting] * rank if isinstance(setting, int) else list(setting)


def in_channels_last(
    function: Callable[[Value], Value], x: Value, data_format: str | None
) -> Value:
    y = function(windows.to_channels_last(x, data_format, x.ndim - 2))
    return windows.from_channels_last(y, data_format)


def pool(op: Callable[..., Value]) -> Callable[..., Value]:
    def apply(
        inputs: Value,
        pool_size: Ints,
        strides: Ints | None = None,
        padding: str = "valid",
        data_format: str | None = None,
    ) -> Value:
        window, steps = (each_axis(n, inputs.ndim - 2) for n in (pool_size, strides or pool_size))
        pads = windows.padding_of(padding)
        return in_channels_last(lambda x: op(x, window, steps, padding=pads), inputs, data_format)

    return apply


def _adaptive_pool(op: Callable[..., Value]) -> Callable[..., Value]:
    def apply(inputs: Value, output_size: Ints, data_format: str | None = None) -> Value:
        counts = each_axis(output_size, inputs.ndim - 2)
        return in_channels_last(
            lambda x: windows.pool_adaptively(x, counts, op), inputs, data_format
        )

    return apply


operations({"MaxPool": ops.max_pool, "AveragePool": ops.avg_pool}, pool)
operations({"AdaptiveMaxPool": ops.max_pool, "AdaptiveAveragePool": ops.avg_pool}, _adaptive_pool)


@operation("Conv")
def conv(
    inputs: Value,
    kernel: Value,
    strides: Ints = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Ints = 1,
) -> Value:
    steps, dilations = (each_axis(n, inputs.ndim - 2) for n in (strides, dilation_rate))

    def convolve(x: Value) -> Value:
        groups = (ops.size_of(x, -1) // ops.size_of(kernel, -2)).static("the number of channels")
        return windows.convolve(x, ops.cast(kernel, x.dtype), steps, padding, dilations, groups)

    return in_channels_last(convolve, inputs, data_format)


@operation("DepthwiseConv")
def depthwise_conv(
    inputs: Value,
    kernel: Value,
    strides: Ints = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Ints = 1,
) -> Value:
    kernel = ops.reshape(kernel, [*ops.shape_of(kernel)[:-2], 1, -1])
    return conv(inputs, kernel, strides, padding, data_format, dilation_rate)


@operation("SeparableConv")
def separable_conv(
    inputs: Value,
    depthwise_kernel: Value,
    pointwise_kernel: Value,
    strides: Ints = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Ints = 1,
) -> Value:
    y = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(y, pointwise_kernel, data_format=data_format)


@operation("ConvTranspose")
def conv_transpose(
    inputs: Value,
    kernel: Value,
    strides: Ints = 1,
    padding: str = "valid",
    output_padding: Ints | None = None,
    data_format: str | None = None,
    dilation_rate: Ints = 1,
) -> Value:
    steps, dilations = (each_axis(n, inputs.ndim - 2) for n in (strides, dilation_rate))
    extra = None if output_padding is None else each_axis(output_padding, inputs.ndim - 2)
    how = ops.cast(kernel, inputs.dtype), steps, padding, dilations, extra
    return in_channels_last(lambda x: windows.convolve_transposed(x, *how), inputs, data_format)


def _blocks(op: Callable[..., Value]) -> Callable[..., Value]:
    def apply(x: Value, block_size: int, data_format: str | None = None) -> Value:
        return in_channels_last(lambda x: op(x, block_size), x, data_format)

    return apply


operations({"DepthToSpace": ops.depth_to_space, "SpaceToDepth": ops.space_to_depth}, _blocks)


@operation("Unfold")
def unfold(
    x: Value, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Value:
    patches = gather_windows(
        windows.to_channels_last(x, "channels_first", 2),
        each_axis(kernel_size, 2),
        ops.zero(x.dtype),
        strides=each_axis(stride, 2),
        dilations=each_axis(dilation, 2),
        padding=[(width, width) for width in each_axis(padding, 2)],
    )
    batch, rows, columns, height, width, channels = ops.shape_of(patches)
    patches = ops.transpose(patches, (0, 5, 3, 4, 1, 2))
    return ops.reshape(patches, [batch, channels * height * width, rows * columns])


@operation("Fold")
def fold(
    x: Value,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Value:
    """Each element goes back to the place that `unfold` takes it from. Padding has the place -1."""
    height, width = each_axis(output_size, 2)
    numbers = ops.reshape(ops.arange(1, height * width + 1, 1), [1, 1, height, width])
    places = ops.flatten(unfold(numbers, kernel_size, dilation, padding, stride)) - 1
    rows = ops.matrix_transpose(ops.reshape(x, [-1, ops.size_of(places, 0)]))
    y = ops.segment_reduce(rows, places, height * width, ops.zero(x.dtype))
    channels = ops.size_of(x, 1) // math.prod(each_axis(kernel_size, 2))
    return ops.reshape(ops.matrix_transpose(y), [ops.size_of(x, 0), channels, height, width])


@operation("OneHot")
def one_hot(
    x: Value, num_classes: int, axis: int = -1, dtype: str = "float32", sparse: bool = False
) -> Value:
    choice(sparse, {False: None}, "sparse")
    on, off = (tensor(level, as_dtype(dtype)) for level in (1, 0))
    return ops.one_hot(ops.cast(x, INT64), num_classes, on, off, axis)


@operation("MultiHot")
def multi_hot(
    inputs: Value, num_classes: int, axis: int = -1, dtype: str = "float32", sparse: bool = False
) -> Value:
    is_there = ops.reduce_any(
        one_hot(inputs, num_classes, axis, "bool", sparse), int(inputs.ndim > 1)
    )
    return ops.cast(is_there, as_dtype(dtype))


def _spread(parameter: Value | None, default: float, x: Value, axes: Ints) -> Value:
    """A parameter whose axes are `axes` of `x`, in a shape that broadcasts."""
    if parameter is None or parameter.ndim in (0, x.ndim):
        return tensor(default if parameter is None else parameter, x.dtype)
    axes = ops.normalize_axes(axes, x.ndim)
    others = [axis - min(axes) for axis in range(min(axes), x.ndim) if axis not in axes]
    return ops.expand_dims(ops.cast(parameter, x.dtype), others)


@operation("BatchNorm")
def batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value | None = None,
    scale: Value | None = None,
    *,
    axis: int,
    epsilon: float = 1e-3,
) -> Value:
    pairs = (mean, 0), (variance, 1), (scale, 1), (offset, 0)
    mean, variance, scale, offset = (_spread(*pair, x, axis) for pair in pairs)
    return (x - mean) * (scale * ops.rsqrt(variance + epsilon)) + offset


@operation("LayerNorm")
def layer_norm(
    x: Value,
    gamma: Value | None = None,
    beta: Value | None = None,
    axis: Ints = -1,
    epsilon: float | None = None,
    rms_scaling: bool = False,
) -> Value:
    epsilon, scale = EPSILON if epsilon is None else epsilon, _spread(gamma, 1, x, axis)
    if rms_scaling:
        return x * ops.rsqrt(ops.moments(x, axis, keepdims=True)[1] + epsilon) * scale
    return ops.layer_norm(x, scale, _spread(beta, 0, x, axis), listed(axis), epsilon)


@operation("RMSNorm")
def rms_norm(
    x: Value, scale: Value | None = None, axis: Ints = -1, epsilon: float | None = None
) -> Value:
    scale = tensor(1 if scale is None else scale, x.dtype)
    return ops.rms_norm(x, scale, listed(axis), EPSILON if epsilon is None else epsilon)


@operation("Normalize")
def normalize(x: Value, axis: Axes = -1, order: int = 2, epsilon: float | None = None) -> Value:
    x, epsilon = floating(x), EPSILON if epsilon is None else epsilon
    if order == 2:
        return x * ops.rsqrt(ops.maximum(ops.squared_norm(x, axis, True), epsilon**2))
    return x / ops.maximum(norm(x, order, axis, True), epsilon)


@operation("DotProductAttention", ignores=["flash_attention"])
def dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    attn_logits_soft_cap: None = None,
) -> Value:
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in promoted(query, key, value))
    added = None if bias is None else ops.cast(bias, q.dtype)
    if mask is not None:
        if is_causal:
            sizes = [ops.size_of(q, 2), ops.size_of(k, 2)]
            mask, is_causal = mask & lower_triangle(ops.broadcast_to(True, sizes)), False
        # So low that it absorbs any score, and a row that is wholly masked is uniform.
        lowest = tensor(0.7 * float(ops.lowest_finite(q.dtype)), q.dtype)
        added = ops.select(mask, 0 if added is None else added, lowest)
    groups = (ops.size_of(q, 1) // ops.size_of(k, 1)).static("the number of heads")
    masks = [] if added is None else [added]
    y = ops.attention(q, k, v, *masks, scale=scale, causal=is_causal, groups=groups)
    return ops.transpose(y, (0, 2, 1, 3))


def _logits(output: Value, from_logits: bool) -> Value | None:
    """Keras goes back to the logits if it can see the activation that they went through."""
    node = output.made_by(ops.sigmoid) or output.made_by(ops.softmax)
    return node.inputs[0] if node else output if from_logits else None


def _clipped(probabilities: Value) -> Value:
    return ops.clip(probabilities, EPSILON, 1 - EPSILON)


@operation("BinaryCrossentropy")
def binary_crossentropy(target: Value, output: Value, from_logits: bool = False) -> Value:
    target = ops.cast(target, (output := floating(output)).dtype)
    if (logits := _logits(output, from_logits)) is not None:
        return ops.softplus(logits) - logits * target
    return -(target * ops.log(_clipped(output)) + (1 - target) * ops.log(1 - _clipped(output)))


@operation("CategoricalCrossentropy")
def categorical_crossentropy(
    target: Value, output: Value, from_logits: bool = False, axis: int = -1
) -> Value:
    if (logits := _logits(output, from_logits)) is not None:
        logs = ops.log_softmax(logits, axis)
    else:
        logs = ops.log(_clipped(output / ops.reduce_sum(output, axis, keepdims=True)))
    return -ops.reduce_sum(ops.cast(target, logs.dtype) * logs, axis)


@operation("SparseCategoricalCrossentropy")
def sparse_crossentropy(
    target: Value, output: Value, from_logits: bool = False, axis: int = -1
) -> Value:
    choice(axis, dict.fromkeys([-1, output.ndim - 1]), "axis")
    logits = _logits(output, from_logits)
    logs = ops.log_softmax(ops.log(_clipped(output)) if logits is None else logits)
    classes = ops.cast(target if target.ndim == output.ndim else target[..., None], INT64)
    return -ops.squeeze(ops.gather_elements(logs, classes, -1), -1)


@operation("PSNR")
def psnr(x1: Value, x2: Value, max_val: float) -> Value:
    error = ops.reduce_mean(ops.square(x1 - x2))
    return 20 * math.log10(max_val) - ops.log(error) * (10 / math.log(10))
