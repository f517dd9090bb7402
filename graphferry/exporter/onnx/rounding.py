"""Keeping onnxruntime's optimiser, and our own fusions, from changing rounding where it matters."""

from __future__ import annotations

from graphferry import ops
from graphferry.exporter.barriers import insert_barriers
from graphferry.graph import Graph, Node
from graphferry.passes.rounding import ARITHMETIC, PRODUCTS

_SCALING = (ops.multiply, ops.divide)


def guard_rounding(graph: Graph) -> Graph:
    return insert_barriers(graph, _regroups)


def _regroups(producer: Node, reader: Node) -> bool:
    if reader.op is ops.matmul:
        # A scale on an operand becomes one on the product.
        return producer.op in _SCALING and any(x.is_constant for x in producer.inputs)
    if reader.op not in ARITHMETIC:
        return False
    if producer.op is ops.add:
        # Once its bias is inside a layer, what follows is folded into the layer too.
        return any(x.node is not None and x.node.op in PRODUCTS for x in producer.inputs)
    if producer.op is ops.divide:
        # `1 / x * y` becomes `y / x`.
        return reader.op is ops.multiply and producer.inputs[0].is_constant
    if producer.op is ops.multiply:
        # A scale and an offset for each channel become a BatchNormalization.
        scale = producer.inputs[1]
        return reader.op is ops.add and scale.is_constant and scale.known.size > 1
    return producer.op in PRODUCTS
