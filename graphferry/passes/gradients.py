"""Reverse-mode differentiation. It builds a graph, which can be differentiated in its turn."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Builder, Graph, Node, Value, current_builder, inline, rewrite, subgraph
from graphferry.graph.dtypes import is_float
from graphferry.graph.rewrite import remake, replay
from graphferry.passes.activity import active_values
from graphferry.passes.control_gradients import RECORDERS
from graphferry.passes.tape import Gradients, Tape


def differentiate(
    graph: Graph, of: Value, wrt: Sequence[Value], also: Sequence[Value], seed: int | None = None
) -> Graph:
    """A graph of the same inputs, which gives d sum(`of`) for each of `wrt`, and then `also`.

    `seed` is the position of an input that weights the terms of that sum.
    """
    graph = _expanded(graph, of, wrt, also)
    of, wrt, also = graph.outputs[0], graph.outputs[1 : 1 + len(wrt)], graph.outputs[1 + len(wrt) :]
    with _builder() as builder:
        args = [builder.input(value.type) for value in graph.inputs]
        tape = Tape(graph, args, active_values(graph, of, wrt), RECORDERS)
        gradients = Gradients(tape)
        if of in tape.active:
            ones = partial(ops.full_like, fill=1)
            gradients.add(of, ops.map_tensors(ones, tape.new(of)) if seed is None else args[seed])
        gradients.carry_back()
        results = [ops.dense_gradient(gradients.of(x), tape.new(x)) for x in wrt]
        names = {name: tape.new(value) for name, value in graph.names.items()}
        built = builder.finish([*results, *map(tape.new, also)], names)
    # Replaying drops the marks.
    return rewrite(built)


def pull_back(function: Callable[..., Value], xs: Sequence[Value], g: Value) -> list[Value]:
    """In the graph being built, the gradients of `xs`, given the gradient `g` of `function(*xs)`."""
    for x in xs:
        if not is_float(x.dtype):
            raise GraphFerryError(f"a gradient needs real floats, not {x.type}")
    count = len(xs)
    graph, captures = subgraph(lambda *args: [function(*args[:count])], [x.type for x in (*xs, g)])
    backward = differentiate(graph, graph.outputs[0], graph.inputs[:count], [], seed=count)
    return inline(backward, [*xs, g, *captures])


def _builder() -> Builder:
    return Builder(expands=lambda op: op.grad is None, decomposes=lambda op: op.grad is None)


def _expanded(graph: Graph, of: Value, wrt: Collection[Value], also: Sequence[Value]) -> Graph:
    """A graph of `of`, `wrt` and `also`, in which every composite has a gradient rule.

    Each of `wrt` gets a mark, so that no simplification can bypass it.
    """
    with _builder() as builder:
        args = [builder.input(value.type) for value in graph.inputs]
        swap = {value: _marked(value) for value in wrt if value.is_constant}
        wanted = set(wrt)

        def mark(node: Node, inputs: list[Value]) -> list[Value] | None:
            if wanted.isdisjoint(node.outputs):
                return None
            pairs = zip(node.outputs, remake(node, inputs, swap=swap), strict=True)
            return [_marked(new) if old in wanted else new for old, new in pairs]

        new = replay(replace(graph, outputs=(of, *wrt, *also)), args, mark, swap)
        names = {name: new[value] for name, value in graph.names.items()}
        return builder.finish([new[value] for value in (of, *wrt, *also)], names)


def _marked(value: Value) -> Value:
    (mark,) = current_builder().add(ops.identity, [value], {}, [value.type]).outputs
    mark.known, mark.partial = value.known, value.partial
    return mark
