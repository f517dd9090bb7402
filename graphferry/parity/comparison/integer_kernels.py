"""Where a runtime that computes in integers departs from dequantise, compute, quantise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, Value, rewrite
from graphferry.graph.rewrite import remake

_LEVELS = {1: 0.75, 2: 1.5}
"""By the bytes in a level: how many levels the fixed-point arithmetic of a kernel can be off."""
_TABLE_LEVELS = 32.0
"""The same for a function of 16-bit levels that is interpolated in a table."""
_TABULATED = (ops.sigmoid, ops.tanh, ops.softmax, ops.exp, ops.log, ops.rsqrt, ops.gelu, ops.resize)
_LAYERS = (ops.conv, ops.conv_transpose, ops.matmul, ops.lstm, ops.rnn)
_DYNAMIC_LEVELS = 127


def with_integer_errors(graph: Graph, perturb: Callable[[Value, Value], Value]) -> Graph:
    """`perturb(x, amount)` gives `x` with random errors of at most `amount`."""

    def rule(node: Node, inputs: list[Value]) -> Any:
        if node.op is ops.quantize and (levels := _error_in_levels(node)):
            return remake(node, [perturb(inputs[0], inputs[1] * levels), *inputs[1:]])
        if node.op in _LAYERS and _is_dynamic_range(node):
            # The data is rounded to 8 bits, over its own range, to meet the weights.
            step = ops.maximum(ops.reduce_max(abs(inputs[0])), 0) / _DYNAMIC_LEVELS
            return remake(node, [perturb(inputs[0], step / 2), *inputs[1:]])
        return None

    is_quantized = any(node.op in (ops.quantize, ops.dequantize) for node in graph.walk())
    return rewrite(graph, rule) if is_quantized else graph


def _error_in_levels(node: Node) -> float:
    x, size = node.inputs[0], node.outputs[0].dtype.itemsize
    if node.attrs["block_size"]:
        return 0.0
    is_tabulated = size == 2 and x.node is not None and x.node.op in _TABULATED
    return _TABLE_LEVELS if is_tabulated else _LEVELS.get(size, 0.0)


def _is_dynamic_range(layer: Node) -> bool:
    return _is_dequantized(layer.inputs[1]) and not _is_dequantized(layer.inputs[0])


def _is_dequantized(x: Value) -> bool:
    while x.node and x.node.op.moves:
        x = x.node.inputs[0]
    return x.made_by(ops.dequantize) is not None
