"""Keeping onnxruntime's optimiser, and our own fusions, from changing results."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.exporter.barriers import CONTRACTIONS, insert_barriers, producer_of
from graphferry.graph import Graph, Node, Value, rewrite
from graphferry.graph.dtypes import is_float, is_integer
from graphferry.passes.rounding import ARITHMETIC, PRODUCTS

_SCALING = (ops.multiply, ops.divide)
_NEUTRAL = {ops.add: 0, ops.subtract: 0, ops.multiply: 1, ops.divide: 1}


def guard_against_optimiser(graph: Graph) -> Graph:
    graph = insert_barriers(_with_small_changes_kept(graph), _regroups, _miscompiles)
    return _with_foldable_weights(graph)


def _with_small_changes_kept(graph: Graph) -> Graph:
    """onnxruntime drops `x * (1 + 1e-10)` and `x + 1e-60`, since it reads the constant as float32.

    Such a constant is therefore made to depend on `x`, which it replaces only where that is NaN.
    """

    def seems_neutral(node: Node, x: Value) -> bool:
        if node.op not in _NEUTRAL or not x.is_constant or x.dtype != np.float64:
            return False
        if x.known.size != 1 or not 0 < abs(x.known.item() - _NEUTRAL[node.op]) < 1e-7:
            return False
        return bool(np.float32(x.known.item()) == _NEUTRAL[node.op])

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if not any(seems_neutral(node, x) for x in inputs):
            return None
        a, b = inputs
        if seems_neutral(node, b):
            return node.op(a, ops.select(ops.equal(a, a), b, a))
        return node.op(ops.select(ops.equal(b, b), a, b), b)

    is_needed = any(seems_neutral(node, x) for node in graph.walk() for x in node.inputs)
    return rewrite(graph, rule, folds_weights=True) if is_needed else graph


def _with_foldable_weights(graph: Graph) -> Graph:
    """Quantised weights that multiply floats are cast and scaled, which onnxruntime does just once.

    After a DequantizeLinear it would use MatMulNBits, which rounds the floats to int8. Behind a
    barrier it would dequantise the weights in every run.
    """
    expanded = set()
    for product in (node for node in graph.walk() if node.op is ops.matmul):
        x, w = product.inputs[0].node, producer_of(product.inputs[1])
        if w is None or w.op is not ops.dequantize or not w.inputs[0].is_constant:
            continue
        if not (_dequantizes_bytes(x) and _dequantizes_bytes(w)):
            expanded.add(w)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        return node.op.expand(inputs, node.attrs) if node in expanded else None

    return rewrite(graph, rule, folds_weights=True) if expanded else graph


def _dequantizes_bytes(node: Node | None) -> bool:
    """Whether it can be fused into one of onnxruntime's integer products."""
    if node is None or node.op is not ops.dequantize or node.attrs["block_size"]:
        return False
    return node.inputs[0].dtype in (np.int8, np.uint8)


def _requantizes(dequantized: Node, reader: Node) -> bool:
    """Whether onnxruntime would round to levels what the model leaves in floats, or to others."""
    levels = dequantized.inputs[0]
    if reader.op is ops.quantize:
        # It merges two pairs of quantize and dequantize into one with a range of its own.
        return reader.inputs[0] is dequantized.outputs[0] and bool(levels.made_by(ops.quantize))
    # It quantises a layer's float weights if the layer's input is dequantised.
    return reader.op in PRODUCTS and reader.inputs[1].is_constant


def _miscompiles(producer: Node, reader: Node) -> bool:
    if producer.op is ops.dequantize:
        return _requantizes(producer, reader)
    if producer.op is ops.pow and reader.op is ops.reduce_mean and is_float(reader.inputs[0].dtype):
        # It takes the mean of any power for the variance of a layer normalisation.
        exponent = producer.inputs[1]
        return not (exponent.is_constant and (exponent.known == 2).all())
    # `1 / x * y` becomes `y / x` even for integers.
    is_scaled_quotient = producer.op is ops.divide and reader.op is ops.multiply
    numerator = producer.inputs[0] if is_scaled_quotient else None
    return numerator is not None and numerator.is_constant and is_integer(numerator.dtype)


def _regroups(producer: Node, reader: Node) -> bool:
    if reader.op in (ops.matmul, ops.einsum):
        # A scale on an operand becomes one on the product.
        return producer.op in _SCALING and any(x.is_constant for x in producer.inputs)
    if reader.op not in ARITHMETIC:
        return False
    if producer.op is ops.add:
        # Once its bias is inside a layer, what follows is folded into the layer too.
        return any(x.node is not None and x.node.op in CONTRACTIONS for x in producer.inputs)
    if producer.op is ops.divide:
        # `1 / x * y` becomes `y / x`.
        return reader.op is ops.multiply and producer.inputs[0].is_constant
    if producer.op is ops.multiply:
        # A scale and an offset for each channel become a BatchNormalization.
        scale = producer.inputs[1]
        return reader.op is ops.add and scale.is_constant and scale.known.size > 1
    return producer.op in CONTRACTIONS
