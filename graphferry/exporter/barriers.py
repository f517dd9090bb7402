"""Barriers, which keep a runtime's optimiser from joining nodes where that changes the result."""

from __future__ import annotations

from collections.abc import Callable

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value, rewrite
from graphferry.graph.dtypes import is_float
from graphferry.passes.rounding import PRODUCTS, Rounding, is_trained_layer, rounds_by_offset

CONTRACTIONS = (*PRODUCTS, ops.einsum)
Pairs = Callable[[Node, Node], bool]
"""A test of a producer and one of its readers."""

barrier: Op = Op(
    name="barrier",
    kernel=lambda x, /: x,
    types=lambda x: x.type,
    elementwise=True,
    is_registered=False,
)
"""Its input. Each exporter writes it as a node that its runtime neither drops nor looks through."""


def insert_barriers(
    graph: Graph,
    regroups: Pairs,
    miscompiles: Pairs,
    remake: Callable[[Node, list[Value]], Value | None] = lambda node, inputs: None,
) -> Graph:
    """`graph`, with barriers between the nodes that an optimiser must not join.

    Those are the pairs that it `miscompiles` and, where rounding matters, those that it `regroups`.
    `remake` may give another form of a node whose rounding matters.
    """
    rounding = Rounding(graph)

    def needs_barrier(x: Value, reader: Node) -> bool:
        if (producer := producer_of(x)) is None:
            return False
        if miscompiles(producer, reader):
            return True
        if rounding.may_change(reader) or not regroups(producer, reader) or not is_float(x.dtype):
            return False
        # A bias is just one more term of a sum that has no fixed order.
        is_bias = reader.op is ops.add and not rounds_by_offset(reader)
        return not (is_bias and is_trained_layer(producer))

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        pairs = zip(node.inputs, inputs, strict=True)
        guarded = [barrier(new) if needs_barrier(old, node) else new for old, new in pairs]
        result = None if rounding.may_change(node) else remake(node, guarded)
        if result is None and guarded != inputs:
            result = node.op(*guarded, **node.attrs)
        return result

    return rewrite(graph, rule, folds_weights=True)


def producer_of(x: Value) -> Node | None:
    """The node that computes the elements of `x`. Optimisers move or drop what only rearranges."""
    while x.node and x.node.op.moves == (0,):
        x = x.node.inputs[0]
    return x.node
