"""Products, activations, normalisation and resizing, as single operators where those agree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.fusion import channel_affine, clamp, gemm, has_operator, pieces
from graphferry.exporter.onnx.rules.elementwise import refuse_narrow_floats
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.onnx.windows import layer
from graphferry.exporter.targets import Site, only_if
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64
from graphferry.ops.attention import attention_bias, masked_rows
from graphferry.ops.decompositions.windows import is_empty, sizes_of
from graphferry.ops.rules import Axes, normalize_axes

_LOWEST = np.finfo(np.float32).min
_FLOATS = (FLOAT32, FLOAT16)
_SLOPE = 2 * (2 / np.pi) ** 0.5

to_onnx.rows(node, {ops.determinant: "Det", ops.relu: "Relu"})


@to_onnx(ops.matmul)
def matmul(a: Value, b: Value) -> Value:
    # onnxruntime mishandles vectors, both when they are empty and when it fuses a transpose.
    if b.rank == 1:
        return ops.squeeze(a @ ops.expand_dims(b, 1), -1)
    if a.rank == 1 and b.rank is not None:
        return ops.squeeze(ops.expand_dims(a, 0) @ b, -2)
    if is_empty(a, b) and a.rank and b.rank:
        return ops.reduce_sum(ops.expand_dims(a, -1) * ops.expand_dims(b, -3), -2)
    return node("MatMul", a, b)


@to_onnx(gemm)
def general_product(a: Value, b: Value, bias: Value) -> Value:
    only_if(a.dtype in (*_FLOATS, FLOAT64) and not is_empty(a, b))
    return node("Gemm", a, b, bias)


@to_onnx(pieces)
def split(x: Value, lengths: Sequence[int], axis: int, *, site: Site) -> Sequence[Value]:
    return node("Split", x, ops.constant(lengths, INT64), axis=axis, result=list(site.results))


@to_onnx(ops.einsum)
def einsum(*operands: Value, equation: str) -> Value:
    """Only a plain contraction of two, in which nothing can broadcast or be empty."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    only_if(arrow and len(terms) == 2 and operands[0].dtype == FLOAT32)
    only_if(all(t.isalpha() and t.islower() and len(set(t)) == len(t) for t in (*terms, output)))
    only_if(all(x.shape and all(x.shape) for x in operands))
    sized = {
        pair for t, x in zip(terms, operands, strict=True) for pair in zip(t, x.dims, strict=True)
    }
    only_if(len(sized) == len(dict(sized)) and set(terms[0]) ^ set(terms[1]) <= set(output))
    return node("Einsum", *operands, equation=f"{left}->{output}")


@to_onnx(ops.relu6)
def relu6(x: Value) -> Value:
    return node("Clip", x, ops.constant(0, x.dtype), ops.constant(6, x.dtype))


@to_onnx(clamp)
def clip(x: Value, low: Value, high: Value) -> Value:
    return node("Clip", x, low, high)


@to_onnx(ops.hard_sigmoid)
def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    only_if(x.dtype in _FLOATS)
    return node("HardSigmoid", x, alpha=alpha, beta=beta)


def _with_alpha(op_type: str, x: Value, alpha: float) -> Value:
    # Attributes are float32, which would cost a float64 its precision.
    only_if(x.dtype in _FLOATS)
    return node(op_type, x, alpha=alpha)


to_onnx.rows(_with_alpha, {ops.leaky_relu: "LeakyRelu", ops.elu: "Elu"})


@to_onnx(ops.selu)
def selu(x: Value, alpha: float, scale: float) -> Value:
    only_if(x.dtype in _FLOATS)
    return node("Selu", x, alpha=alpha, gamma=scale)


@to_onnx(ops.gelu)
def gelu(x: Value, approximate: bool, *, site: Site) -> Value:
    if approximate and not has_operator(ops.gelu, site.opset):
        # The same function, without the digits that 1 + tanh loses where tanh is near -1.
        refuse_narrow_floats(x)
        return x / (1 + ops.exp(x * (x * x * (-0.044715 * _SLOPE) - _SLOPE)))
    if x.dtype == FLOAT32 and not has_operator(ops.gelu, site.opset):
        # As the operator is defined, and as runtimes recognise it.
        return x * (ops.erf(x / 2**0.5) + 1) * 0.5
    return node("Gelu", x, approximate="tanh" if approximate else "none")


@to_onnx(ops.silu)
def silu(x: Value, *, site: Site) -> Value:
    only_if(x.dtype == FLOAT32 and has_operator(ops.silu, site.opset))
    return node("Swish", x)


@to_onnx(ops.hard_swish)
def hard_swish(x: Value) -> Value:
    only_if(x.dtype == FLOAT32)
    return node("HardSwish", x)


@to_onnx(ops.layer_norm)
def layer_norm(x: Value, *weights: Value, axes: Axes, epsilon: float) -> Value:
    return _normalization("LayerNormalization", x, weights, axes, epsilon)


@to_onnx(ops.rms_norm)
def rms_norm(x: Value, scale: Value, axes: Axes, epsilon: float, *, site: Site) -> Value:
    only_if(has_operator(ops.rms_norm, site.opset))
    return _normalization("RMSNormalization", x, [scale], axes, epsilon)


def _normalization(
    op_type: str, x: Value, weights: Sequence[Value], axes: Axes, epsilon: float
) -> Value:
    only_if(x.rank and x.dtype in _FLOATS and all(v.dtype == x.dtype for v in weights))
    count = len(found := sorted(normalize_axes(axes, x.ndim)))
    only_if(count and found[0] == x.ndim - count and all(shape := x.dims[-count:]))
    only_if(all(v.shape in ((), shape) for v in weights))
    whole = (ops.broadcast_to(v, shape) for v in weights)
    return node(op_type, x, *whole, axis=-count, epsilon=epsilon)


@to_onnx(ops.attention)
def attention(q: Value, k: Value, v: Value, *mask: Value, site: Site, **attrs: Any) -> Value:
    """onnxruntime's kernel takes no empty tensor and broadcasts little. Those cases take a branch."""
    scale, is_4d = attrs["scale"], q.rank == k.rank == v.rank == 4
    only_if(has_operator(ops.attention, site.opset) and q.dtype == FLOAT32 and is_4d)
    only_if((scale is None or scale > 0) and all(m.rank in range(5) for m in mask))
    (batch, heads, rows, width), keys, values = map(sizes_of, (q, k, v))
    tests = [ops.greater(size, 0) for size in (batch, heads, rows, width, keys[2], values[3])]
    for sizes in (keys, values):
        tests += [ops.equal(sizes[0], batch), ops.equal(sizes[1] * attrs["groups"], heads)]
    for m in mask:
        pairs = zip(sizes_of(m)[::-1], (keys[2], rows, heads, batch), strict=False)
        tests += [ops.equal(size, 1) | ops.equal(size, whole) for size, whole in pairs]

    operator = partial(node, "Attention", q, k, v, scale=scale, result=site.result)

    def by_operator() -> list[Value]:
        if not mask:
            return [operator(is_causal=int(attrs["causal"]))]
        bias = attention_bias(q, k, *mask, causal=attrs["causal"])
        assert bias is not None
        # The kernel would take the lowest float, which masks often hold, for minus infinity.
        finite = ops.select(ops.equal(bias, _LOWEST), np.nextafter(_LOWEST, 0), bias)
        y = operator(ops.broadcast_to(finite, [rows, keys[2]]))
        return [y if attrs["zero_masked_rows"] else ops.select(masked_rows(bias), np.nan, y)]

    open_tests = [test for test in tests if not (test.is_constant and test.known)]
    fits = reduce(ops.boolean_and, open_tests or tests)
    return ops.cond(fits, by_operator, lambda: [ops.attention.expand([q, k, v, *mask], attrs)])[0]


@to_onnx(channel_affine)
def batch_norm(x: Value, mean: Value, scale: Value, offset: Value) -> Value:
    variance = np.ones_like(mean.known)
    return node("BatchNormalization", x, scale, offset, mean, variance, epsilon=0.0)


@to_onnx(ops.depth_to_space)
def depth_to_space(x: Value, size: int, channels_outermost: bool, *, site: Site) -> Value:
    only_if(not is_empty(x))
    mode = "CRD" if channels_outermost else "DCR"
    return layer(site, "DepthToSpace", ops.ensure_rank(x, 4), blocksize=size, mode=mode)


@to_onnx(ops.space_to_depth)
def space_to_depth(x: Value, size: int, channels_outermost: bool, *, site: Site) -> Value:
    only_if(not channels_outermost and not is_empty(x))
    return layer(site, "SpaceToDepth", ops.ensure_rank(x, 4), blocksize=size)
