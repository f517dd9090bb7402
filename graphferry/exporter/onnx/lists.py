"""Doing without sequences where a tensor will do, since they make a runtime's loops slow."""

from __future__ import annotations

from dataclasses import replace

from graphferry import ops
from graphferry.exporter.onnx.loops import as_loop
from graphferry.graph import Graph, Node, Op, Shape, Value, rewrite
from graphferry.graph.dtypes import INT64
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


def blank_shape(fallback: Value, shape: Shape) -> Value:
    """The shape of an element of a sequence to which nothing was written."""
    spare = ops.maximum(ops.cast(fallback, INT64), 0)
    if shape is None:
        return ops.flatten(spare)
    if None not in shape:
        return ops.constant(shape, INT64)
    # A fallback that does not fit is one that the core would not use.
    spare = ops.concat(ops.flatten(spare), ops.constant([0] * len(shape), INT64))
    return ops.integers([spare[axis] if n is None else n for axis, n in enumerate(shape)])
