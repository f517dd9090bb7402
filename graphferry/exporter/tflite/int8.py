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
from graphferry.exporter.tflite.target import node as operator_node
from graphferry.graph import Graph, Node, TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT32, Array, DType, is_integer
from graphferry.passes.affine import is_moderate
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
_RESCALING = {
    **dict.fromkeys(["ADD", "SUB"], (-24, 6)),
    **dict.fromkeys(["MUL", "PRELU"], (-16, -1)),
    **dict.fromkeys(["RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "ABS"], (-7, 7)),
    **dict.fromkeys(["MEAN", "SUM", "QUANTIZE"], (-7, 7)),
    "BATCH_MATMUL": (-24, 7),
    "SQUARED_DIFFERENCE": (-20, 0),
    "SOFTMAX": (-14, 11),
    "LOG_SOFTMAX": (-14, 7),
}
"""The powers of 2 between which each kernel's factor, from its inputs' levels to its output's, must lie.

Beyond them, its fixed-point multiplier loses too many bits, or its 16-bit sum wraps round.
"""
_TABULATED = ("GELU", "EXP", "LOG", "LOGISTIC", "TANH")
"""These are computed in floats, level by level, and so take any scale."""
_KEEPING_SCALE = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_FIXED_OUTPUTS = {
    "LOGISTIC": Quantization.of(1 / 256, -128),
    "SOFTMAX": Quantization.of(1 / 256, -128),
    "TANH": Quantization.of(1 / 128, 0),
    "LOG_SOFTMAX": Quantization.of(1 / 16, 127),
}
_LEAST_RATIO, _MOST_RATIO = 2.0**-32, 2.0**8
"""XNNPACK's limits for the factor by which a layer's sums are scaled to its output."""
_MOST_BIAS = 2**30
"""It leaves half the range of int32 for the sums."""
_MOST_DRIFT = 0.25
"""How many levels an output may move, at worst, if a channel's weights are given a larger scale."""
_MOST_AXES = 4


_RULES = Rules()


def with_int8_operators(graph: Graph) -> Graph:
    return _RULES.apply(graph)


@_RULES.on(Call(NATIVE, "x").where(lambda y: made_by(y, "QUANTIZE") and y.dtype == INT8))
def _quantized(found: Match, rewriter: Rewriter) -> Value | None:
    x, wanted = rewriter.new(found["x"]), operator_of(found["root"].node).writes
    if rewriter.readers[found["x"]] > 1 and not made_by(x, "DEQUANTIZE", *_MOVING):
        return None  # It is needed in floats too, and would be computed twice.
    return _computed(x, wanted) if wanted and x.dtype == FLOAT32 else None


def first_parameters(graph: Graph, x: Value) -> Quantization | None:
    """Those with which the input `x` is first read. A caller needs them to quantise its data."""
    if not is_integer(x.dtype) or x.dtype.itemsize > 2:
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
    if given and made_by(y, "DEQUANTIZE") and _can_rescale("QUANTIZE", [given], wanted):
        return quantized(given, INT8, wanted)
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
    if op_type == "MINIMUM" and node.inputs[0].is_constant and node.inputs[0].rank == 0:
        # As in a hard sigmoid, the levels may end where the clip does.
        is_idle = _rounded(node.inputs[0], wanted).known == 127
        return _computed(node.inputs[1], wanted) if is_idle else None
    if op_type == "SQRT":
        return _root("SQRT", y, wanted)
    if op_type == "DIV" and node.inputs[0].is_constant and node.inputs[0].known.tolist() == 1:
        # That is how RSQRT is written in floats, for a fault that its int8 kernel does not have.
        return _root("RSQRT", node.inputs[1], wanted)
    operands = _operands(node, wanted)
    return _remade(node, operands, wanted) if operands else None


def _levels(x: Value) -> Quantized | None:
    """The int8 tensor that the float `x` stands for exactly, if there is one."""
    if (node := made_by(x, "DEQUANTIZE")) and (read := operator_of(node).reads[0]):
        return Quantized(node.inputs[0], read) if node.inputs[0].dtype == INT8 else None
    if x.is_constant and x.rank == 0 and x.known and is_moderate(x.known):
        level = ops.constant(np.sign(x.known) * 127, INT8)
        return Quantized(level, Quantization.of(abs(x.known) / 127))
    if node := made_by(x, "MUL"):
        return _scaled(node)
    node = made_by(x, *_MOVING)
    if not node or node.inputs[0].is_constant or not (first := _levels(node.inputs[0])):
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


def _scaled(product: Node) -> Quantized | None:
    """Levels times a positive number are the same levels, on another scale."""
    x, factor = sorted(product.inputs, key=lambda x: x.is_constant)
    is_plain = operator_of(product).options.get("fused_activation_function", "NONE") == "NONE"
    if not (is_plain and factor.is_constant and factor.rank == 0 and factor.known > 0):
        return None
    if x.rank is None or x.rank > _MOST_AXES or not (a := _levels(x)) or not (b := _levels(factor)):
        return None
    scale = np.array(a.quantization.scale, FLOAT32) * factor.known
    if a.quantization.scale[1:] or not is_moderate(scale):
        return None
    parameters = Quantization.of(scale, a.quantization.zero_point[0])
    return Quantized(_remade(product, {x: a, factor: b}, parameters), parameters)


def _rounded(x: Value, parameters: Quantization) -> Value:
    scale, zero = np.float32(parameters.scale[0]), np.int8(parameters.zero_point[0])
    return ops.constant(np.clip(np.rint(x.known / scale) + zero, -128, 127).astype(INT8))


def _exactly(x: Value, parameters: Quantization) -> Quantized | None:
    levels = _rounded(x, parameters)
    reals = (levels.known.astype(FLOAT32) - parameters.zero_point[0]) * parameters.scale[0]
    return Quantized(levels, parameters) if np.array_equal(reals, x.known) else None


def _operands(node: Node, wanted: Quantization) -> dict[Value, Quantized] | None:
    op_type = node.attrs["spec"].op_type
    is_known = op_type in (*_RESCALING, *_KEEPING_SCALE, *_TABULATED)
    if not is_known or _FIXED_OUTPUTS.get(op_type, wanted) != wanted:
        return None
    if any(x.rank is None or x.rank > _MOST_AXES for x in node.inputs):
        return None
    operands = {}
    for x in (x for x in node.inputs if x.dtype == FLOAT32):
        if (found := _levels(x)) is None or found.quantization.scale[1:]:
            return None
        if op_type in _KEEPING_SCALE and found.quantization != wanted:
            return None
        operands[x] = found
    ordered = [operands[x] for x in node.inputs if x in operands]
    return operands if op_type not in _RESCALING or _can_rescale(op_type, ordered, wanted) else None


def _can_rescale(op_type: str, operands: Sequence[Quantized], wanted: Quantization) -> bool:
    if any(x.quantization.scale[1:] for x in operands):
        return False
    scales = np.array([x.quantization.scale[0] for x in operands])
    if op_type in ("MUL", "PRELU", "BATCH_MATMUL"):
        scales = scales.prod()
    elif op_type == "SQUARED_DIFFERENCE":
        scales = scales.max() ** 2
    powers, (least, most) = np.log2(scales / wanted.scale[0]), _RESCALING[op_type]
    return bool(np.all((least <= powers) & (powers < most)))


def _root(op_type: str, y: Value, wanted: Quantization) -> Value | None:
    """For the result `y` of a SQRT. A negative level would stop the run, so there must be none."""
    x = _levels(root.inputs[0]) if (root := made_by(y, "SQRT")) else None
    if x is None or x.quantization.zero_point != (-128,):
        return None
    return operator_node(op_type, x, result=x.levels, quantization=wanted)


def _fitted(w: Quantized, axis: int, least: Array, step: float) -> Quantized | None:
    """The weights with scales of at least `least`, if that hardly changes the layer's output.

    A channel that training has left dead has so small a scale that its bias does not fit in int32.
    `step` is the input's scale over the output's.
    """
    stored, levels = w.quantization, w.levels.known
    old = np.array(stored.scale, FLOAT32)
    new = np.maximum(old, least if old.size > 1 else least.max()).astype(FLOAT32)
    if np.array_equal(new, old):
        return w
    if any(stored.zero_point):
        return None
    channels = np.moveaxis(levels, axis, -1)
    exact = channels * (old / new)
    errors = abs(np.rint(exact) - exact).reshape(-1, channels.shape[-1]).sum(0)
    if (255 * errors * new * step).max() > _MOST_DRIFT:
        return None
    levels = np.moveaxis(np.rint(exact), -1, axis).astype(INT8)
    return Quantized(ops.constant(levels), Quantization.of(new, 0, stored.axis))


def _layer(node: Node, wanted: Quantization) -> Value | None:
    position, axis = _LAYERS[node.attrs["spec"].op_type]
    x, w, biases = node.inputs[position], node.inputs[1], node.inputs[max(position, 1) + 1 :]
    if not (data := _levels(x)) or not (weights := _levels(w)) or not weights.levels.is_constant:
        return None
    stored, is_per_axis = weights.quantization, len(weights.quantization.scale) > 1
    if data.quantization.scale[1:] or (is_per_axis and stored.axis != axis):
        return None
    if not all(bias.is_constant and np.isfinite(bias.known).all() for bias in biases):
        return None
    x_scale, y_scale = data.quantization.scale[0], wanted.scale[0]
    largest = abs(biases[0].known.astype(float)) if biases else np.zeros(1)
    least = np.maximum(2 * _LEAST_RATIO * y_scale, largest / _MOST_BIAS) / x_scale
    if (weights := _fitted(weights, axis, least, x_scale / y_scale)) is None:
        return None
    scales = np.float32(x_scale) * np.array(weights.quantization.scale, FLOAT32)
    if (scales / y_scale).max() >= _MOST_RATIO:
        return None
    operands = {}
    for bias in biases:
        sums = np.rint(bias.known / scales.astype(float)).astype(INT32)
        operands[bias] = Quantized(ops.constant(sums), Quantization.of(scales))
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
