"""Common subexpression elimination: computing once what a graph computes several times."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, Value, current_builder, rewrite
from graphferry.graph.dtypes import is_float
from graphferry.graph.rewrite import remake
from graphferry.graph.text import logged

_MOST_COMPARED_BYTES = 256


@logged
def eliminate_common_subexpressions(graph: Graph, **options: Any) -> Graph:
    """`graph` without repeated nodes. `options` are those of `rewrite`."""
    made: dict[tuple[Any, ...], Any] = {}

    def rule(node: Node, inputs: list[Value]) -> Any:
        if node.is_random or node.subgraphs:
            return None
        if node.op is ops.add and inputs[0].is_constant and is_float(inputs[0].dtype):
            inputs = inputs[::-1]  # One order for a bias, which PyTorch writes first.
        # A value made in one branch cannot be used in another.
        key = (current_builder(), node.op, repr(node.attrs), *map(_identity, inputs))
        if key not in made:
            made[key] = remake(node, inputs)
        return made[key]

    return rewrite(graph, rule, folds_weights=True, **options)


def _identity(value: Value) -> Any:
    if value.is_constant and value.known.nbytes <= _MOST_COMPARED_BYTES:
        return value.type, value.known.tobytes()
    return value
