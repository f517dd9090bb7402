"""Rearranging a quantised tensor as integers, and not as the floats that they stand for."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Graph, Node, Value, rewrite

_REARRANGING = (ops.transpose, ops.reshape, ops.squeeze, ops.expand_dims, ops.strided_slice)


def rearrange_levels(graph: Graph) -> Graph:
    """`graph` with no transpose, reshape or slice next to a lone `quantize` or `dequantize`.

    A runtime finds an integer layer only directly between the two. onnxruntime would add the
    missing pair itself, but from opset 21 it then fails to load a model of int8.
    """
    nodes = list(graph.walk())
    if not any(_is_of_bytes(node) for node in nodes):
        return graph
    quantized = {node.inputs[0] for node in nodes if node.op is ops.quantize}

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node.op is ops.quantize and _is_of_bytes(node):
            return _quantized_first(node, inputs[0], inputs[1:])
        source = inputs[0].made_by(ops.dequantize) if node.op in _REARRANGING else None
        if source is None or not _is_of_bytes(source) or node.outputs[0] in quantized:
            return None
        levels = node.op(source.inputs[0], *inputs[1:], **node.attrs)
        return ops.dequantize(levels, *source.inputs[1:], **source.attrs)

    return rewrite(graph, rule, folds_weights=True)


def _is_of_bytes(node: Node) -> bool:
    """Whether it converts to or from bytes, with one scale and zero point for all of them."""
    if node.op not in (ops.quantize, ops.dequantize) or node.inputs[0].is_constant:
        return False
    _, scale, zero = node.inputs
    return scale.shape == zero.shape == () and zero.dtype.itemsize == 1


def _quantized_first(node: Node, x: Value, parameters: list[Value]) -> Value:
    move = x.node
    if move is None or move.op not in _REARRANGING or move.inputs[0].made_by(ops.dequantize):
        return ops.quantize(x, *parameters, **node.attrs)
    levels = _quantized_first(node, move.inputs[0], parameters)
    return move.op(levels, *move.inputs[1:], **move.attrs)
