"""Removing the results of conditionals, and the variables of loops, that nothing reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress

from graphferry import ops
from graphferry.graph import Graph, Node, Value, inline, rewrite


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
    rule = partial(_pruned, live)
    if node.op is ops.if_op:
        kept = [output in live for output in node.outputs]
        then, otherwise = node.subgraphs
        split = 1 + len(then.inputs)
        results = ops.cond(
            inputs[0],
            lambda: list(compress(inline(then, inputs[1:split], rule), kept)),
            lambda: list(compress(inline(otherwise, inputs[split:], rule), kept)),
        )
    elif node.op is ops.while_op:
        condition, body = node.subgraphs
        kept = _carried(node, live)
        first, tested, used = ops.loop_inputs(inputs, len(kept), len(condition.inputs))
        results = ops.while_loop(
            lambda *state: inline(condition, [*_filled(first, kept, state), *tested], rule)[0],
            lambda *state: list(
                compress(inline(body, [*_filled(first, kept, state), *used], rule), kept)
            ),
            list(compress(first, kept)),
        )
    else:
        return None
    return _filled(node.outputs, kept, results)


def _filled(old: Sequence[Value], kept: Sequence[bool], new: Sequence[Value]) -> list[Value]:
    remaining = iter(new)
    return [next(remaining) if keep else value for value, keep in zip(old, kept, strict=True)]


def _carried(loop: Node, live: set[Value]) -> list[bool]:
    condition, body = loop.subgraphs
    views = zip(loop.outputs, condition.inputs, body.inputs, strict=False)
    return [not live.isdisjoint(view) for view in views]


def _mark(graph: Graph, wanted: Iterable[Value], live: set[Value]) -> None:
    live.update(wanted)
    for node in reversed(graph.nodes):
        if not node.has_effect and live.isdisjoint(node.outputs):
            continue
        if node.op is ops.if_op:
            kept = [output in live for output in node.outputs]
            for branch in node.subgraphs:
                _mark(branch, compress(branch.outputs, kept), live)
            needed = [
                True,
                *(value in live for branch in node.subgraphs for value in branch.inputs),
            ]
        elif node.op is ops.while_op:
            condition, body = node.subgraphs
            _mark(condition, condition.outputs, live)
            carried = None
            while carried != (carried := _carried(node, live)):
                _mark(body, compress(body.outputs, carried), live)
            captures = (*condition.inputs[len(carried) :], *body.inputs[len(carried) :])
            needed = [*carried, *(value in live for value in captures)]
        else:
            needed = [True] * len(node.inputs)
        live.update(compress(node.inputs, needed))
