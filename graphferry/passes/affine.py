"""Folding constant scales and shifts, as of a batch norm, into the weights that come before them."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Value, current_builder, rewrite
from graphferry.graph.dtypes import FLOAT32, FLOAT64, Array
from graphferry.passes.rounding import ARITHMETIC, Rounding


def fold_affine(graph: Graph) -> Graph:
    """A lowered `graph`, with the constant arithmetic after a `conv` or `matmul` reduced to one add.

    Arithmetic whose rounding matters stays as it is.
    """
    if not any(map(is_linear_layer, graph.walk())):
        return graph
    readers, rounding = graph.reader_counts(), Rounding(graph)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node.op not in ARITHMETIC or inputs[0].dtype not in (FLOAT32, FLOAT64):
            return None
        position = int(inputs[0].is_constant and node.op in (ops.add, ops.multiply))
        x, operand = inputs[position], inputs[1 - position]
        if not operand.is_constant or readers[node.inputs[position]] > 1:
            return None
        product, bias = x, np.zeros((), x.dtype)
        if (shifted := x.made_by(ops.add)) and shifted.inputs[1].is_constant:
            product, bias = shifted.inputs[0], shifted.inputs[1].known
        layer = product.node
        if layer is None or not is_linear_layer(layer):
            return None
        if not all(is_per_channel(array, product) for array in (operand.known, bias)):
            return None
        # A layer from before a loop would be computed again in each step.
        if not rounding.may_change(node) or not current_builder().holds(product):
            return None
        if node.op in (ops.add, ops.subtract):
            bias = bias + operand.known if node.op is ops.add else bias - operand.known
            return product + bias.reshape(bias.shape[-1:])
        scale = (operand.known if node.op is ops.multiply else 1 / operand.known).reshape(-1)
        weights, bias = layer.inputs[1].known * scale, bias.reshape(-1) * scale
        is_safe = is_moderate(scale) and is_moderate(weights) and np.isfinite(bias).all()
        if shared(node.inputs[position]) or not is_safe:
            return None
        product = layer.op(layer.inputs[0], weights, **layer.attrs)
        return product + bias if shifted else product

    def shared(old: Value) -> bool:
        """Whether another node needs the product as it is, so that it would be computed twice."""
        while old.node is not None and old.node.op in ARITHMETIC:
            old = next(value for value in old.node.inputs if not value.is_constant)
            if readers[old] > 1:
                return True
        return False

    return rewrite(graph, rule, folds_weights=True)


def is_linear_layer(node: Node) -> bool:
    """Whether it applies constant weights, whose last axis is that of the output's channels."""
    is_product = node.op is ops.conv or (node.op is ops.matmul and node.inputs[1].rank == 2)
    return is_product and node.inputs[1].is_constant and bool(node.outputs[0].rank)


def is_moderate(factors: Array) -> bool:
    """Whether the largest is finite, and so far from overflow and underflow that it can be moved.

    Only the largest counts, since trained networks have dead channels whose weights are near zero.
    """
    largest = np.maximum(factors.max(initial=0), -factors.min(initial=0))
    return bool(2.0**-40 < largest < 2.0**40)


def is_per_channel(array: Array, x: Value) -> bool:
    """Whether `array` varies only along the last axis of `x`, and leaves its shape as it is."""
    fits = array.size == 1 or array.size == array.shape[-1] == x.dims[-1]
    return fits and array.ndim <= x.ndim
