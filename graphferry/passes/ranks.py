"""Inferring the rank of an input that leaves it open, where the graph takes only one."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import suppress_refusal
from graphferry.graph import (
    Builder,
    Graph,
    Node,
    TensorType,
    Type,
    Value,
    current_builder,
    inline,
    rewrite,
)

_TRIED_RANKS = range(9)


def with_inferred_ranks(graph: Graph) -> Graph:
    """`graph`, with a rank for each input on which its nodes would refuse any other."""
    given = [x.type for x in graph.inputs]
    types = list(given)
    for node in graph.nodes:
        if node.op is ops.ensure_shape and (x := node.inputs[0]) in graph.inputs and x.rank is None:
            types[graph.inputs.index(x)] = node.outputs[0].type
    # The rank of one input may fix that of another.
    while sum(_infer(graph, types, position) for position in range(len(types))):
        pass
    # A branch that is meant for another rank may refuse this one.
    with suppress_refusal():
        return graph if types == given else rewrite(graph, input_types=types)
    return graph


def _infer(graph: Graph, types: list[Type], position: int) -> bool:
    """Give `types[position]` its rank, if that is open and can be told."""
    type = types[position]
    if not isinstance(type, TensorType) or type.shape is not None:
        return False
    taken: list[int] = []
    for rank in _TRIED_RANKS:
        tried = [*types[:position], TensorType(type.dtype, [None] * rank), *types[position + 1 :]]
        with suppress_refusal(), Builder() as builder:
            inline(graph, [builder.input(each) for each in tried], _unless_conditional)
            taken.append(rank)
        if len(taken) > 1:
            return False
    # If the highest is taken, so may be others above it.
    if not taken or taken[0] == _TRIED_RANKS[-1]:
        return False
    types[position] = TensorType(type.dtype, [None] * taken[0])
    return True


def _unless_conditional(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    """A branch or a loop body may never run, so what it would refuse proves nothing."""
    return current_builder().copy(node, inputs).outputs if node.subgraphs else None
