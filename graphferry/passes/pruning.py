"""Removing the results of conditionals, and the variables of loops, that nothing reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from graphferry.graph import Graph, Node, Value, constant, rewrite
from graphferry.graph.regions import flows
from graphferry.graph.rewrite import remake
from graphferry.graph.text import logged


@logged
def prune_control_flow(graph: Graph) -> Graph:
    """A loop that was trained through keeps every intermediate of every step, for instance."""
    if not any(node.subgraphs for node in graph.nodes):
        return graph
    live: set[Value] = set()
    _mark(graph, graph.outputs, live)

    pruned = Graph(
        graph.inputs,
        graph.nodes,
        graph.outputs,
        {n: v for n, v in graph.names.items() if v in live},
    )
    return rewrite(pruned, partial(_pruned, live))


def _pruned(live: set[Value], node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    # A dead value is left as it was: only other dead nodes, which are skipped, would read it.
    if not node.has_effect and live.isdisjoint(node.outputs):
        return node.outputs
    if not (regions := node.regions):
        return None
    # A dead variable is passed on unchanged, which takes it out of its loop. Other results just go.
    carried = len(regions[0].state)
    kept = [p for p, y in enumerate(node.outputs) if p < carried or y in live]
    attrs = dict(node.attrs)
    for region in (region for region in regions if not region.is_condition):
        rows = list(zip_longest(region.state, region.graph.outputs))
        outputs = [y if x is None or x in live else x for x, y in (rows[p] for p in kept)]
        name = next(name for name, attr in attrs.items() if attr is region.graph)
        attrs[name] = replace(region.graph, outputs=tuple(outputs))
        # A dead tensor cannot be sliced, since it is not in the new graph.
        for position in region.operands[region.sliced]:
            if node.inputs[position] not in live:
                inputs[position] = constant([0])
    results = remake(replace(node, attrs=attrs), inputs, partial(_pruned, live))
    new = dict(zip(kept, results, strict=True))
    return [new.get(position, y) for position, y in enumerate(node.outputs)]


def _mark(graph: Graph, wanted: Iterable[Value], live: set[Value]) -> None:
    live.update(wanted)
    for node in reversed(graph.nodes):
        if node.has_effect or not live.isdisjoint(node.outputs):
            if node.regions:
                _mark_regions(node, live)
            else:
                live.update(node.inputs)
                for body in node.subgraphs:
                    _mark(body, (*body.inputs, *body.outputs), live)


def _mark_regions(node: Node, live: set[Value]) -> None:
    regions, edges = node.regions, list(flows(node))
    # A variable that the condition reads has to be carried by the body.
    edges += zip(regions[-1].state, regions[0].state, strict=True)
    if not any(region.is_condition for region in regions):
        live.add(node.inputs[0])  # a predicate or a trip count
    while True:
        for region in regions:
            _mark(region.graph, region.graph.outputs if region.is_condition else (), live)
        if not (entered := {a for a, b in edges if b in live} - live):
            return
        live |= entered
