"""Doing without sequences where a tensor will do, since they make a runtime's loops slow."""

from __future__ import annotations

from dataclasses import replace

from graphferry import ops
from graphferry.exporter.onnx.loops import as_loop
from graphferry.graph import Graph, Node, Op, Value, rewrite
from graphferry.passes.raising.loops import raise_scans

WITHOUT_HOLES: dict[Op, Op] = {
    op: replace(op, is_registered=False, simplify=None)
    for op in (ops.sequence_get, ops.sequence_stack, ops.sequence_concat)
}
"""For each op that reads a sequence, a copy for sequences whose places have all been written."""


def simplify_lists(graph: Graph) -> Graph:
    """`graph`, with scan outputs for the lists that any loop fills, counted or not."""
    if not any(node.op.name.startswith("sequence_") for node in graph.walk()):
        return graph
    graph = raise_scans(graph, uncounted=as_loop)
    if has_holes(graph):
        return graph

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        return WITHOUT_HOLES[node.op](*inputs, **node.attrs) if node.op in WITHOUT_HOLES else None

    return rewrite(graph, rule, folds_weights=True)


def has_holes(graph: Graph) -> bool:
    return any(node.op is ops.sequence_resize for node in graph.walk())
