"""Matrix products, activations, and layers with their bias and activation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.exporter.shared_forms import refined_log_softmax
from graphferry.exporter.targets import Site, only_if
from graphferry.exporter.tflite.fusion import ARITHMETIC, fused, plain_log_softmax, prelu
from graphferry.exporter.tflite.target import (
    Quantization,
    Quantized,
    elementwise,
    node,
    require_kernel,
    to_tflite,
)
from graphferry.graph import Op, TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT32, is_narrow_float
from graphferry.ops.decompositions.windows import is_empty, sizes_of
from graphferry.ops.rules import normalize_axis

LAYERS = (
    fused,
    ops.conv,
    ops.conv_transpose,
    ops.matmul,
    ops.max_pool,
    ops.integer_conv,
    ops.integer_matmul,
)
"""Their rules come first, while they can still see the transposes and weights that they read."""
_MOST_MATMUL_AXES = 5


@to_tflite(fused)
def with_activation(
    *inputs: Value, op: Op, attrs: Any, has_bias: bool, activation: str, site: Site
) -> Value:
    if op in ARITHMETIC:
        return elementwise(ARITHMETIC[op], *inputs, fused_activation_function=activation)
    only_if(op is not ops.matmul or _is_dense(*inputs[:2]))
    return to_tflite.export(op, site, inputs, {**attrs, "activation": activation})


def _is_dense(a: Value, b: Value) -> bool:
    """Whether `a @ b` suits FULLY_CONNECTED, which takes any rank, and weights as they are stored."""
    is_weights = b.is_constant or (b.node and all(x.is_constant for x in b.node.inputs))
    # XNNPACK's BATCH_MATMUL fails when an open number of rows turns out to be 0.
    is_open = a.rank is None or (a.rank == 2 and a.dims[0] is None)
    return b.rank == 2 and all(b.dims) and not is_empty(a) and bool(is_weights or is_open)


@to_tflite(ops.matmul)
def matmul(
    a: Value, b: Value, bias: Value | None = None, *, site: Site, activation: str = "NONE"
) -> Value:
    if is_narrow_float(a.dtype):
        require_kernel("BATCH_MATMUL", a.dtype)
    if a.dtype != FLOAT32 or is_empty(a, b):
        return _of_matrices(_summed_products, a, b)
    if not _is_dense(a, b):
        return _of_matrices(batch_matmul, a, b)
    options: dict[str, Any] = {
        "keep_num_dims": a.rank != 2,
        "fused_activation_function": activation,
    }
    # Without a bias, the operator needs a later version.
    bias = ops.broadcast_to(ops.zero(FLOAT32), [b.dims[1]]) if bias is None else bias
    weights = ops.transpose(b, (1, 0))
    return node("FULLY_CONNECTED", a, weights, bias, result=site.result, **options)


def _of_matrices(product: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """`a @ b`, by a function that takes no vectors."""
    y = product(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    vector_axes = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return ops.squeeze(y, vector_axes) if vector_axes else y


def _summed_products(a: Value, b: Value) -> Value:
    """For the dtypes without a kernel. It holds every product at once."""
    return ops.reduce_sum(ops.expand_dims(a, -1) * ops.expand_dims(b, -3), -2)


def batch_matmul(a: Value, b: Value) -> Value:
    """Of float32, or of int8 with a result of int32."""
    shape = ops.matmul.types(a, b).shape
    if len(shape) > _MOST_MATMUL_AXES:
        batch = ops.shape_of(ops.broadcast_to(a[..., 0, 0], ops.shape_of(b)[:-2]))
        stacks = [ops.broadcast_to(x, ops.concat(batch, ops.shape_of(x)[-2:])) for x in (a, b)]
        flat = [ops.reshape(x, [math.prod(sizes_of(x)[:-2]), *sizes_of(x)[-2:]]) for x in stacks]
        y = batch_matmul(*flat)
        return ops.reshape(y, ops.concat(batch, ops.shape_of(y)[1:]))
    result = TensorType(FLOAT32 if a.dtype == FLOAT32 else INT32, shape)
    # XNNPACK takes a transposed right operand, but not a left one.
    maker, swap = b.made_by(ops.transpose), (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
    is_swapped = maker is not None and tuple(maker.attrs["perm"]) == swap
    b = maker.inputs[0] if maker and is_swapped else b
    operands = (x if x.dtype == FLOAT32 else Quantized(x, Quantization.of(1.0)) for x in (a, b))
    return node("BATCH_MATMUL", *operands, result=result, adj_y=is_swapped)


def _along_last_axis(op_type: str, x: Value, axis: int, **options: Any) -> Value:
    only_if(not is_empty(x) or x.rank is None)
    if axis != -1 and normalize_axis(axis, x.ndim) != x.ndim - 1:
        moved = ops.move_axis(x, axis, -1)
        return ops.move_axis(node(op_type, moved, result=moved, **options), -1, axis)
    return node(op_type, x, result=x, **options)


to_tflite.rows(_along_last_axis, {ops.softmax: "SOFTMAX"}, beta=1.0)
to_tflite.rows(_along_last_axis, {plain_log_softmax: "LOG_SOFTMAX"})
to_tflite.rows(
    lambda op_type, x, **attrs: node(op_type, x, result=x, **attrs),
    {ops.gelu: "GELU", ops.hard_swish: "HARD_SWISH", ops.leaky_relu: "LEAKY_RELU"},
)
to_tflite.rows(elementwise, {prelu: "PRELU"})


@to_tflite(ops.log_softmax)
def log_softmax(x: Value, axis: int) -> Value:
    return refined_log_softmax(_along_last_axis("LOG_SOFTMAX", x, axis), axis)


@to_tflite(ops.elu)
def elu(x: Value, alpha: float) -> Value:
    only_if(alpha == 1)
    return node("ELU", x)


@to_tflite(ops.lrn)
def lrn(x: Value, size: int, **constants: Any) -> Value:
    only_if(size % 2 and x.rank == 4 and not is_empty(x))
    return node("LOCAL_RESPONSE_NORMALIZATION", x, radius=size // 2, **constants)
