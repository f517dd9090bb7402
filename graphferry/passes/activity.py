"""Finding the values that a gradient passes through, inside conditionals and loops too."""

from __future__ import annotations

from collections.abc import Iterable

from graphferry import ops
from graphferry.errors import GraphFerryError, at_node
from graphferry.graph import Graph, Node, NoGradient, Value
from graphferry.graph.dtypes import STRING, is_inexact
from graphferry.graph.regions import flows
from graphferry.graph.types import tensor_type


def active_values(graph: Graph, of: Value, wrt: Iterable[Value]) -> set[Value]:
    """The float values that both depend on one of `wrt` and affect `of`."""
    varying, reached = set(filter(is_continuous, wrt)), {of}
    _spread(graph, varying)
    _reach(graph, reached, varying)
    return varying & reached


def is_continuous(value: Value) -> bool:
    """Whether it holds floats or complex numbers, in a tensor or a sequence."""
    return is_inexact(tensor_type(value.type).dtype)


def _is_text(value: Value) -> bool:
    return bool(tensor_type(value.type).dtype == STRING)


def refusal(node: Node, absent: NoGradient) -> GraphFerryError:
    error = GraphFerryError(
        f"{node.op.name} has no gradient: {absent.reason}; "
        "differentiate with respect to a tensor that comes after it"
    )
    return at_node(*node.source, error) if node.source.op_type else error


def _spread(graph: Graph, varying: set[Value]) -> None:
    for node in graph.nodes:
        if varying.isdisjoint(node.inputs) or node.op is ops.stop_gradient:
            continue
        if not node.subgraphs:
            varying.update(filter(is_continuous, node.outputs))
            # A serialised tensor still holds its floats, whose gradient must not pass for zero.
            reads_text = any(x in varying and _is_text(x) for x in node.inputs)
            if reads_text or node.op is ops.serialize_tensor:
                varying.update(filter(_is_text, node.outputs))
            continue
        while entered := {b for a, b in flows(node) if a in varying} - varying:
            varying |= entered
            for part in node.subgraphs:
                _spread(part, varying)


def _reach(graph: Graph, reached: set[Value], varying: set[Value]) -> None:
    for node in reversed(graph.nodes):
        if reached.isdisjoint(node.outputs) or node.op is ops.stop_gradient:
            continue
        if node.subgraphs:
            while entered := {a for a, b in flows(node) if b in reached} - reached:
                reached |= entered
                for part in node.subgraphs:
                    _reach(part, reached, varying)
        elif any(y in reached for y in filter(is_continuous, node.outputs)):
            reached.update(node.inputs)
        else:
            # Counts, masks and indices give zeros, but not those that stand for a float result,
            # as the message of `encode_threshold` does.
            if isinstance(node.op.grad, NoGradient) and not varying.isdisjoint(node.outputs):
                raise refusal(node, node.op.grad)
            reached.update(x for x in node.inputs if not is_continuous(x))
