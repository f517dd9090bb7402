"""Where a runtime that computes in integers departs from dequantise, compute, quantise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value, rewrite
from graphferry.graph.core import Source
from graphferry.graph.rewrite import remake

_LEVELS = {1: 0.75, 2: 1.5}
"""By the bytes in a level: how many levels the fixed-point arithmetic of a kernel can be off."""
_TABLE_LEVELS = 32.0
"""The same for a function of 16-bit levels that is interpolated in a table."""
_TABULATED = (ops.sigmoid, ops.tanh, ops.softmax, ops.exp, ops.log, ops.rsqrt, ops.gelu, ops.resize)
_LAYERS = (ops.conv, ops.conv_transpose, ops.matmul)
_DYNAMIC_LEVELS = 127


def with_integer_errors(graph: Graph, perturb: Callable[[Value, Value], Value]) -> Graph:
    """`perturb(x, amount)` gives `x` with random errors of at most `amount`."""
    if not is_quantized(graph):
        return graph
    dynamic_range = _sources(graph, ops.dequantize) - _sources(graph, ops.quantize)

    def rule(node: Node, inputs: list[Value]) -> Any:
        if node.op is ops.quantize and (levels := _error_in_levels(node)):
            return remake(node, [perturb(inputs[0], inputs[1] * levels), *inputs[1:]])
        if node.op in _LAYERS and node.source in dynamic_range:
            # The data is rounded to 8 bits to meet the weights, and so is a recurrent state.
            step = ops.maximum(ops.reduce_max(abs(inputs[0])), 0) / _DYNAMIC_LEVELS
            return remake(node, [perturb(inputs[0], step / 2), *inputs[1:]])
        return None

    return rewrite(rewrite(graph, expands=lambda op: op in (ops.lstm, ops.rnn)), rule)


def is_quantized(graph: Graph) -> bool:
    return any(node.op in (ops.quantize, ops.dequantize) for node in graph.walk())


def _error_in_levels(node: Node) -> float:
    x, size = node.inputs[0], node.outputs[0].dtype.itemsize
    if node.attrs["block_size"]:
        return 0.0
    is_tabulated = size == 2 and x.node is not None and x.node.op in _TABULATED
    return _TABLE_LEVELS if is_tabulated else _LEVELS.get(size, 0.0)


def _sources(graph: Graph, op: Op) -> set[Source]:
    return {node.source for node in graph.walk() if node.op is op}
