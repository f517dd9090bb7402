"""Quantisation and integer products. The forms that onnxruntime lacks are decomposed."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.rules.convolution import onnx_filter
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.onnx.windows import layer, window_attributes
from graphferry.exporter.targets import Site, only_if
from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import FLOAT32, INT32, dtype_name, is_integer
from graphferry.ops.decompositions.windows import is_empty, padded, sizes_of
from graphferry.ops.windows import value_sweeps
from graphferry.passes.raising.packed_weights import unpacked_weights

_BLOCKS_OPSET = INT4_OPSET = 21
_LEVELS_OPSETS = {
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 19),
    **dict.fromkeys(["int4", "uint4", "int16", "uint16"], 21),
    **dict.fromkeys(["int2", "uint2"], 25),
}
_MOST_UNSATURATED = 64


def opset_for_quantization(graph: Graph) -> int:
    """The lowest at which the quantised tensors of `graph` keep their dtypes and their operators."""
    versions = [INT4_OPSET if unpacked_weights(graph) else 0]
    for each in graph.walk():
        if each.op in (ops.quantize, ops.dequantize):
            levels = each.outputs[0] if each.op is ops.quantize else each.inputs[0]
            versions.append(_LEVELS_OPSETS.get(dtype_name(levels.dtype), 0))
            versions.append(_BLOCKS_OPSET if each.attrs["block_size"] else 0)
        elif each.op is ops.cast and each.inputs[0].dtype.itemsize == 1:
            versions.append(_LEVELS_OPSETS.get(dtype_name(each.inputs[0].dtype), 0))
    return max(versions)


def _is_zero(x: Value) -> bool:
    return x.is_constant and not x.known.any()


def _parameters(
    x: Value, scale: Value, zero: Value, opset: int, axis: int, block_size: int
) -> tuple[Value, Value, dict[str, int]]:
    """The scale and the zero point in the one shape that ONNX takes, and the attributes for it."""
    only_if(not is_empty(x) and (scale.dtype == FLOAT32 or scale.dtype == np.float16))
    # onnxruntime ignores the zero point of floats, and refuses that of int32.
    only_if(_is_zero(zero) or (is_integer(zero.dtype) and zero.dtype != INT32))
    if scale.shape == zero.shape == ():
        return scale, zero, {}
    only_if(None not in (x.rank, *(scale.shape or [scale.rank]), *(zero.shape or [zero.rank])))
    shape = np.broadcast_shapes(*(tuple(n or 0 for n in v.dims) for v in (scale, zero)))
    only_if(len(shape) <= x.ndim)
    scale, zero = ops.broadcast_to(scale, shape), ops.broadcast_to(zero, shape)
    if block_size:
        blocks = list(x.dims)
        blocks[axis] = -(-(blocks[axis] or 0) // block_size)
        only_if(opset >= _BLOCKS_OPSET and x.ndim > 1 and tuple(blocks) == shape)
        return scale, zero, {"axis": axis, "block_size": block_size}
    varying = [each for each in range(-len(shape), 0) if shape[each] != 1]
    if not varying:
        return ops.scalar(scale), ops.scalar(zero), {}
    only_if(len(varying) == 1 and x.dims[varying[0]] == shape[varying[0]])
    return ops.flatten(scale), ops.flatten(zero), {"axis": varying[0] % x.ndim}


@to_onnx(ops.quantize)
def quantize(
    x: Value, scale: Value, zero: Value, rounding: str, saturate: bool, *, site: Site, **blocks: int
) -> Value:
    # onnxruntime divides in float32, whatever the dtype.
    only_if(x.dtype == FLOAT32 and rounding == "half_even")
    scale, zero, attrs = _parameters(x, scale, zero, site.opset, **blocks)
    unsaturated = None if saturate or is_integer(zero.dtype) else 0
    return node("QuantizeLinear", x, scale, zero, saturate=unsaturated, **attrs)


@to_onnx(ops.dequantize)
def dequantize(x: Value, scale: Value, zero: Value, *, site: Site, **blocks: int) -> Value:
    only_if(zero.dtype == x.dtype)
    scale, zero, attrs = _parameters(x, scale, zero, site.opset, **blocks)
    return node(
        "DequantizeLinear",
        x,
        scale,
        None if x.dtype == INT32 else zero,
        result=site.result,
        **attrs,
    )


@to_onnx(ops.dynamic_quantize)
def dynamic_quantize(x: Value, *, site: Site) -> tuple[Value, ...]:
    only_if(x.dtype == FLOAT32 and not is_empty(x))
    return tuple(node("DynamicQuantizeLinear", x, result=list(site.results)))


def _unsaturating(a: Value, b: Value, a_zero: Value, b_zero: Value) -> tuple[Value, Value]:
    """`b` and its zero point, as uint8 if their products with `a` could saturate.

    On x86 processors without VNNI, onnxruntime adds pairs of uint8 * int8 in 16 bits.
    """
    only_if((a_zero.dtype, b_zero.dtype) == (a.dtype, b.dtype) and not is_empty(a, b))
    if (a.dtype, b.dtype) != (np.uint8, np.int8) or (
        b.is_constant and max(-int(b.known.min()), b.known.max()) <= _MOST_UNSATURATED
    ):
        return b, b_zero
    b, b_zero = (ops.bitwise_xor(ops.cast(x, a.dtype), 128) for x in (b, b_zero))
    return b, b_zero


@to_onnx(ops.integer_matmul)
def integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    only_if((a.rank or 0) > 1 and (b.rank or 0) > 1 and a_zero.shape == ())
    only_if(b_zero.shape == () or (b.rank == 2 and b.dims[1] and b_zero.shape == b.dims[1:]))
    b, b_zero = _unsaturating(a, b, a_zero, b_zero)
    return node("MatMulInteger", a, b, a_zero, b_zero)


@to_onnx(ops.integer_conv)
def integer_conv(
    x: Value,
    w: Value,
    x_zero: Value,
    w_zero: Value,
    groups: int | None,
    *,
    site: Site,
    **geometry: Any,
) -> Value:
    only_if(x.rank and w.shape and all(w.shape) and x_zero.shape == w_zero.shape == ())
    only_if(groups or x.dims[-1])
    w, w_zero = _unsaturating(x, w, x_zero, w_zero)
    sweeps = value_sweeps(x, sizes_of(w)[:-2], **geometry)
    only_if(not is_empty([sweep.stops for sweep in sweeps]))
    attrs = window_attributes(sweeps, geometry["padding"])
    if attrs is None:
        x, attrs = padded(x, sweeps, x_zero), window_attributes(sweeps, "valid")
    groups = groups or sizes_of(x)[-1] // sizes_of(w)[-2]
    return layer(
        site,
        "ConvInteger",
        x,
        onnx_filter(w),
        x_zero,
        w_zero,
        dtype=INT32,
        group=groups,
        **attrs or {},
    )
