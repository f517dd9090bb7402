"""Keeping float16 and bfloat16 results in float32 on their way from one product to the next."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Graph, Node, TensorType, Value, rewrite
from graphferry.graph.dtypes import is_narrow_float
from graphferry.passes.rounding import Rounding

_ACCUMULATING = (ops.matmul, ops.conv, ops.softmax)
_BETWEEN = (ops.add, ops.multiply, ops.select)


def round_later(graph: Graph) -> Graph:
    """Compute chains of narrow float ops in float32 and round once, as fused kernels do.

    That is closer to the exact result, and NumPy converts these dtypes slowly. Where rounding
    matters, each op still rounds.
    """

    def is_narrow(x: Value) -> bool:
        return isinstance(x.type, TensorType) and is_narrow_float(x.dtype)

    if not any(node.op in _ACCUMULATING and is_narrow(node.outputs[0]) for node in graph.walk()):
        return graph
    unrounded: dict[Value, Value] = {}
    rounding = Rounding(graph)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        continues = node.op in _BETWEEN and not unrounded.keys().isdisjoint(inputs)
        if not (continues or node.op in _ACCUMULATING) or not is_narrow(node.outputs[0]):
            return None
        kept = unrounded if rounding.may_change(node) else {}
        wide = node.op(*(kept[x] if x in kept else ops.widened(x) for x in inputs), **node.attrs)
        unrounded[rounded := ops.cast(wide, node.outputs[0].dtype)] = wide
        return rounded

    return rewrite(graph, rule, folds_weights=True)
