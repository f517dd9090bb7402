"""Turning DEQUANTIZE, a float operator and QUANTIZE into the operator on int8 tensors.

It works on native nodes, so that one rule for each op serves float and quantised models alike.
An operator whose int8 kernel cannot take the scales stays in float32, between its two conversions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import NATIVE, made_by, native
from graphferry.exporter.tflite.rules.quantization import (
    INT8,
    UINT8,
    for_uint8,
    quantized,
    signed,
    unsigned,
)
from graphferry.exporter.tflite.target import Quantization, Quantized, operator_of
from graphferry.graph import Graph, Node, TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT32, DType, is_integer
from graphferry.passes.patterns import Call, Match, Rewriter, Rules

_MOVING = (
    *("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER"),
    *("PAD", "PADV2", "CONCATENATION", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
)
"""Each element of their result is one of their operands', so quantising commutes with them."""
_LAYERS = {
    "CONV_2D": (0, 0),
    "DEPTHWISE_CONV_2D": (0, 3),
    "FULLY_CONNECTED": (0, 0),
    "TRANSPOSE_CONV": (2, 0),
}
"""The position of the data among the inputs, and the axis of the weights that may have scales."""
_RESCALING = ("ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "LEAKY_RELU", "GELU", "BATCH_MATMUL")
_KEEPING_SCALE = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_FIXED_OUTPUTS = {
    "LOGISTIC": Quantization.of(1 / 256, -128),
    "SOFTMAX": Quantization.of(1 / 256, -128),
    "TANH": Quantization.of(1 / 128, 0),
}
_LEAST_RATIO, _MOST_RATIO = 2.0**-32, 2.0**8
"""XNNPACK's limits for the factor by which a layer's sums are scaled to its output."""
_MOST_BIAS = 2**30
"""It leaves half the range of int32 for the sums."""
_MOST_RESCALING = 2.0**7
"""Beyond this ratio of scales, the fixed-point multipliers of the other kernels give out."""
_MOST_AXES = 4


_RULES = Rules()


def with_int8_operators(graph: Graph) -> Graph:
    return _RULES.apply(graph)


@_RULES.on(Call(NATIVE, "x").where(lambda y: made_by(y, "QUANTIZE")))
def _quantized(found: Match, rewriter: Rewriter) -> Value | None:
    x, wanted = rewriter.new(found["x"]), operator_of(found["root"].node).writes
    return _computed(x, wanted) if wanted and x.dtype == FLOAT32 else None


def first_parameters(graph: Graph, x: Value) -> Quantization | None:
    """Those with which the input `x` is first read. A caller needs them to quantise its data."""
    if not is_integer(x.dtype) or x.dtype.itemsize > 1:
        return None
    same = {x}
    for node in (node for node in graph.nodes if node.op is NATIVE):
        for operand, parameters in zip(node.inputs, operator_of(node).reads, strict=True):
            if operand in same and parameters:
                return parameters
        if node.inputs[0] in same and node.attrs["spec"].op_type in _MOVING:
            same.update(node.outputs)
    return None


def _computed(y: Value, wanted: Quantization) -> Value | None:
    """The levels of the float `y`, by int8 operators. `None` if that would be just a QUANTIZE."""
    if (given := _levels(y)) and given.quantization == wanted:
        return given.levels
    if (node := y.made_by(NATIVE)) is None:
        return None
    op_type = node.attrs["spec"].op_type
    if op_type in _MOVING:
        floats = [x for x in node.inputs if x.dtype == FLOAT32]
        found = {x: _computed(x, wanted) for x in floats if not x.is_constant}
        if all(levels is None for levels in found.values()):
            return None
        for x in floats:
            if x.is_constant:
                found[x] = _rounded(x, wanted)
            elif found[x] is None:
                found[x] = quantized(x, INT8, wanted)
        return _remade(node, {x: Quantized(q, wanted) for x, q in found.items()}, wanted)
    if op_type in _LAYERS:
        return _layer(node, wanted)
    operands = _operands(node, wanted)
    return _remade(node, operands, wanted) if operands else None


def _levels(x: Value) -> Quantized | None:
    """The int8 tensor that the float `x` stands for exactly, if there is one."""
    if (node := made_by(x, "DEQUANTIZE")) and (read := operator_of(node).reads[0]):
        return Quantized(node.inputs[0], read) if node.inputs[0].dtype == INT8 else None
    if not (node := made_by(x, *_MOVING)) or not (first := _levels(node.inputs[0])):
        return None
    parameters, operands = first.quantization, {node.inputs[0]: first}
    if parameters.scale[1:]:
        return None
    for other in (other for other in node.inputs[1:] if other.dtype == FLOAT32):
        found = _exactly(other, parameters) if other.is_constant else _levels(other)
        if found is None or found.quantization != parameters:
            return None
        operands[other] = found
    return Quantized(_remade(node, operands, parameters), parameters)


def _rounded(x: Value, parameters: Quantization) -> Value:
    scale, zero = np.float32(parameters.scale[0]), np.int8(parameters.zero_point[0])
    return ops.constant(np.clip(np.rint(x.known / scale) + zero, -128, 127).astype(INT8))


def _exactly(x: Value, parameters: Quantization) -> Quantized | None:
    levels = _rounded(x, parameters)
    reals = (levels.known.astype(FLOAT32) - parameters.zero_point[0]) * parameters.scale[0]
    return Quantized(levels, parameters) if np.array_equal(reals, x.known) else None


def _operands(node: Node, wanted: Quantization) -> dict[Value, Quantized] | None:
    op_type = node.attrs["spec"].op_type
    is_known = op_type in (*_RESCALING, *_KEEPING_SCALE) or _FIXED_OUTPUTS.get(op_type) == wanted
    if not is_known or any(x.rank is None or x.rank > _MOST_AXES for x in node.inputs):
        return None
    operands = {}
    for x in (x for x in node.inputs if x.dtype == FLOAT32):
        if (found := _levels(x)) is None or found.quantization.scale[1:]:
            return None
        if op_type in _KEEPING_SCALE and found.quantization != wanted:
            return None
        operands[x] = found
    scales = [operands[x].quantization.scale[0] for x in node.inputs if x in operands]
    is_product = op_type in ("MUL", "BATCH_MATMUL")
    ratios = np.divide(np.prod(scales) if is_product else scales, wanted.scale[0])
    least = _MOST_RESCALING ** (-2 if is_product else -1)
    return operands if np.all((least <= ratios) & (ratios < _MOST_RESCALING)) else None


def _layer(node: Node, wanted: Quantization) -> Value | None:
    position, axis = _LAYERS[node.attrs["spec"].op_type]
    x, w, biases = node.inputs[position], node.inputs[1], node.inputs[max(position, 1) + 1 :]
    if not (data := _levels(x)) or not (weights := _levels(w)) or not weights.levels.is_constant:
        return None
    stored, is_per_axis = weights.quantization, len(weights.quantization.scale) > 1
    if data.quantization.scale[1:] or (is_per_axis and stored.axis != axis):
        return None
    scales = np.float32(data.quantization.scale[0]) * np.array(stored.scale, FLOAT32)
    ratios = scales / wanted.scale[0]
    if ratios.min() < _LEAST_RATIO or ratios.max() >= _MOST_RATIO:
        return None
    operands = {}
    for bias in biases:
        sums = np.rint(bias.known / scales.astype(float)) if bias.is_constant else np.array(np.inf)
        if not (abs(sums) < _MOST_BIAS).all():
            return None
        operands[bias] = Quantized(ops.constant(sums.astype(INT32)), Quantization.of(scales))
    # The int8 kernels take symmetric weights, and may overflow on -128.
    if not any(stored.zero_point) and weights.levels.known.min() > -128:
        return _remade(node, {**operands, x: data, w: weights}, wanted)
    if is_per_axis:
        return None
    operands |= {x: unsigned(data), w: unsigned(weights)}
    return signed(_remade(node, operands, for_uint8(wanted), UINT8), wanted)


def _remade(
    node: Node, operands: Mapping[Value, Quantized], writes: Quantization, dtype: DType = INT8
) -> Value:
    """`node` on bytes, with `operands` in place of its floats."""
    spec = node.attrs["spec"]
    pairs: Sequence[Any] = [operands.get(x, (x, None)) for x in node.inputs]
    given = iter(x for x, _ in pairs)
    inputs = [next(given) if is_given else None for is_given in spec.layout]
    attrs = {
        "operator": operator_of(node)._replace(reads=tuple(q for _, q in pairs), writes=writes)
    }
    return native(spec.op_type, inputs, attrs, TensorType(dtype, node.outputs[0].shape))
