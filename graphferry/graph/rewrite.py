"""Making a graph again, node by node: the one mechanism behind passes, inlining and gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from graphferry.errors import suppress_refusal
from graphferry.graph.builder import Builder, current_builder
from graphferry.graph.core import Graph, Node, Value
from graphferry.graph.types import Type

Rule = Callable[[Node, list[Value]], Value | Sequence[Value] | None]
"""Given an old node and its new inputs, builds its new outputs; `None` keeps the node."""


def replay(
    graph: Graph,
    args: Sequence[Value],
    rule: Rule | None = None,
    swap: Mapping[Value, Value] | None = None,
) -> dict[Value, Value]:
    """Add `graph`'s nodes to the graph being built, and map each old value to its new one.

    Types are inferred afresh from `args`. `swap` replaces values, constants included.
    """
    builder = current_builder()
    builder.fixed_weights.update(graph.fixed_weights)
    swap = swap or {}
    new = dict(zip(graph.inputs, args, strict=True))

    def find(value: Value) -> Value:
        if value in swap:
            return swap[value]
        return value if value.is_constant else new[value]

    for node in graph.nodes:
        inputs = [find(value) for value in node.inputs]
        with builder.at(node.source if node.source.op_type else builder.source):
            result = rule(node, inputs) if rule else None
            if result is None:
                result = remake(node, inputs, rule, swap)
        outputs = (result,) if isinstance(result, Value) else result
        new.update(zip(node.outputs, outputs, strict=True))
    new.update({value: find(value) for value in (*graph.outputs, *graph.names.values())})
    return new


def remake(
    node: Node,
    inputs: Sequence[Value],
    rule: Rule | None = None,
    swap: Mapping[Value, Value] | None = None,
) -> Sequence[Value]:
    """The outputs of `node` on new `inputs`. `rule` and `swap` apply within its subgraphs."""
    if _would_repeat(node, inputs):
        return current_builder().copy(node, inputs).outputs
    rebuild = node.op.rebuild
    make = partial(rebuild, partial(inline, rule=rule, swap=swap)) if rebuild else node.op
    result = make(*inputs, **node.attrs)
    return (result,) if isinstance(result, Value) else result


def _would_repeat(node: Node, inputs: Sequence[Value]) -> bool:
    """Whether inference would find nothing new. It is most of the cost of a pass."""
    op, is_computed = node.op, False
    if op.kernel is None or op.simplify or op.rebuild or current_builder().replaces(op):
        return False
    for old, new in zip(node.inputs, inputs, strict=True):
        if old is not new or not old.is_constant:
            is_opaque = old.known is new.known is None and old.partial is new.partial is None
            if not is_opaque or (old.type is not new.type and _differ(old.type, new.type)):
                return False
            is_computed = True
    return is_computed


def _differ(a: Type, b: Type) -> bool:
    """Unlike `!=`, it tells labels apart."""
    return a != b or getattr(a, "dim_names", None) != getattr(b, "dim_names", None)


def inline(
    graph: Graph,
    args: Sequence[Value],
    rule: Rule | None = None,
    swap: Mapping[Value, Value] | None = None,
) -> list[Value]:
    """Like `replay`, returning only the outputs."""
    new = replay(graph, args, rule, swap)
    return [new[output] for output in graph.outputs]


def rewrite(
    graph: Graph,
    rule: Rule | None = None,
    *,
    input_types: Sequence[Type] | None = None,
    swap: Mapping[Value, Value] | None = None,
    **options: Any,
) -> Graph:
    """A new graph, with `rule` applied to each node of `graph` and of its subgraphs.

    `options` are those of `Builder`.
    """
    with Builder(**options) as builder:
        types = input_types or [value.type for value in graph.inputs]
        new = replay(graph, [builder.input(type) for type in types], rule, swap)
        names = {name: new[value] for name, value in graph.names.items()}
        return builder.finish([new[output] for output in graph.outputs], names)


def decomposed(node: Node) -> tuple[Graph, list[Value]] | None:
    """The decomposition of `node` and the values that it reads, or None if it refuses them."""
    operands = [x for x in dict.fromkeys(node.inputs) if not x.is_constant]
    with suppress_refusal(), Builder(expands=lambda op: True, folds_weights=True) as builder:
        inner = {x: builder.input(x.type) for x in operands}
        for outer, x in inner.items():
            x.known, x.partial = outer.known, outer.partial
        result = node.op.expand([inner.get(x, x) for x in node.inputs], node.attrs)
        return builder.finish(result if node.returns_tuple else [result]), operands
    return None
