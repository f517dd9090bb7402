"""Gradients through conditionals and loops.

A subgraph is differentiated once, and cut in two. The forward half replaces it, and also gives what
the backward half cannot compute again: a conditional returns those, and a loop stacks them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from graphferry import ops
from graphferry.graph import (
    Graph,
    Node,
    Op,
    SequenceType,
    TensorType,
    Value,
    current_builder,
    inline,
)
from graphferry.graph.dtypes import INT64
from graphferry.graph.types import tensor_type
from graphferry.passes.tape import Gradients, PullBack, Recorder, Tape


@dataclass(frozen=True)
class _Halves:
    forward: Graph
    """Takes the subgraph's inputs, and gives its outputs and then `saved`."""
    backward: Graph
    """Takes the subgraph's fixed inputs, then `saved`, then the seeds; gives the gradients."""
    saved: Sequence[Value]


def _halves(
    graph: Graph,
    outer: Tape,
    seeded: Sequence[tuple[Value, Value]],
    wrt: Sequence[Value],
    fixed: Sequence[Value],
) -> _Halves:
    """`seeded` pairs each value that gets a gradient from outside with one whose type that has."""
    with current_builder().child() as builder:
        args = [builder.input(x.type) for x in graph.inputs]
        tape = Tape(graph, args, outer.active, outer.recorders)
        gradients = Gradients(tape)
        seeds = [builder.input(ops.gradient_type(like.type)) for _, like in seeded]
        for (value, _), seed in zip(seeded, seeds, strict=True):
            gradients.add(value, seed)
        gradients.carry_back()
        joint = builder.finish([*map(tape.new, graph.outputs), *map(gradients.of, wrt)])

    outputs, results = joint.outputs[: len(graph.outputs)], joint.outputs[len(graph.outputs) :]
    given = [tape.new(x) for x in fixed]
    early, repeatable = _sorted_nodes(joint, seeds)
    late, saved = _needed(joint, repeatable, results, {*given, *seeds})
    forward, _ = _needed(joint, early, [*outputs, *saved], set(args), effects=True)
    return _Halves(
        Graph(tuple(args), forward, (*outputs, *saved)),
        Graph((*given, *saved, *seeds), late, results),
        saved,
    )


def _sorted_nodes(joint: Graph, seeds: Sequence[Value]) -> tuple[set[Node], set[Node]]:
    """The nodes that can run in the forward half, and those that can run in the backward half.

    The backward half draws no random numbers and runs no loop again. It reads none of the model's
    sequences either, so that a loop need not keep each step's version of one.
    """
    late = set(seeds)
    withheld = {x for x in joint.inputs if x not in late and not isinstance(x.type, TensorType)}
    early, repeatable = set(), set()
    for node in joint.nodes:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
            repeatable.add(node)
            continue
        early.add(node)
        if node.is_random or node.subgraphs or not withheld.isdisjoint(node.inputs):
            withheld.update(y for y in node.outputs if not isinstance(y.type, TensorType))
        else:
            repeatable.add(node)
    return early, repeatable


def _needed(
    joint: Graph,
    allowed: set[Node],
    outputs: Sequence[Value],
    given: set[Value],
    effects: bool = False,
) -> tuple[tuple[Node, ...], list[Value]]:
    """Those of the `allowed` nodes that `outputs` need, and the values that they still lack."""
    nodes, wanted = [], dict.fromkeys(outputs)
    for node in reversed(joint.nodes):
        is_wanted = any(y in wanted for y in node.outputs) or (effects and node.has_effect)
        if is_wanted and node in allowed:
            nodes.append(node)
            wanted.update(dict.fromkeys(node.inputs))
    made = given.union(*(node.outputs for node in nodes))
    return tuple(reversed(nodes)), [x for x in wanted if not (x.is_constant or x in made)]


def _record_if(node: Node, tape: Tape) -> tuple[Sequence[Value], PullBack]:
    predicate = tape.new(node.inputs[0])
    captures = [branch.captures(node.inputs) for branch in node.regions]
    places = [place for place, y in enumerate(node.outputs) if y in tape.active]
    varied = list(dict.fromkeys(x for x in node.inputs if x in tape.active))
    # Other gradients go on from the total so far. Adding to a list's would visit every element.
    passed_on = _passed_on(node)
    halves, summed = [], []
    for branch, captured in zip(node.subgraphs, captures, strict=True):
        inner = {x: y for x, y in zip(captured, branch.inputs, strict=True) if y in tape.active}
        seeded = [(y, y) for x, y in inner.items() if x not in passed_on]
        seeded += [(branch.outputs[place], node.outputs[place]) for place in places]
        halves.append(_halves(branch, tape, seeded, list(inner.values()), branch.inputs))
        summed.append(list(inner))

    def forward(side: int) -> list[Value]:
        results = inline(halves[side].forward, [tape.new(x) for x in captures[side]])
        saved = [list(map(_stand_in, half.saved)) for half in halves]
        saved[side] = results[len(node.outputs) :]
        return [*results[: len(node.outputs)], *saved[0], *saved[1]]

    results = ops.cond(predicate, partial(forward, 0), partial(forward, 1))
    outputs, rest = results[: len(node.outputs)], results[len(node.outputs) :]
    saved = rest[: len(halves[0].saved)], rest[len(halves[0].saved) :]

    def pull_back(gradients: Gradients) -> None:
        totals = {x: gradients.of(x) for x in varied if x not in passed_on}
        seeds = [gradients.of(node.outputs[place]) for place in places]

        def backward(side: int) -> list[Value]:
            args = [*map(tape.new, captures[side]), *saved[side]]
            args += [totals[x] for x in summed[side] if x in totals]
            sums = inline(halves[side].backward, [*args, *seeds])
            new = totals | dict(zip(summed[side], sums, strict=True))
            return [new[x] if x in new else ops.zero_gradient(tape.new(x)) for x in varied]

        sums = ops.cond(predicate, partial(backward, 0), partial(backward, 1))
        for x, gradient in zip(varied, sums, strict=True):
            if x in passed_on:
                gradients.add(x, gradient)
            else:
                gradients.totals[x] = gradient

    return outputs, pull_back


def _passed_on(node: Node) -> set[Value]:
    """The sequences that each branch of a conditional either returns or makes another from."""
    found = []
    for branch in node.regions:
        makers = [n for n in branch.graph.nodes if any(map(_is_sequence, n.outputs))]
        passed = {*branch.graph.outputs, *(x for maker in makers for x in maker.inputs)}
        pairs = zip(branch.captures(node.inputs), branch.captured, strict=True)
        found.append({x for x, y in pairs if y in passed and _is_sequence(y)})
    return found[0] & found[1]


def _is_sequence(value: Value) -> bool:
    return isinstance(value.type, SequenceType)


def _stand_in(value: Value) -> Value:
    """What a branch gives in place of a value that only the other branch saves."""
    element = tensor_type(value.type)
    if isinstance(value.type, SequenceType):
        return ops.sequence_empty(dtype=element.dtype, shape=element.shape)
    return ops.broadcast_to(ops.zero(element.dtype), [size or 0 for size in element.shape or ()])


def _record_while(node: Node, tape: Tape) -> tuple[Sequence[Value], PullBack]:
    test, loop = node.regions
    condition, body, count = test.graph, loop.graph, len(node.outputs)
    initial = loop.initial(node.inputs)
    tested, used = test.captures(node.inputs), loop.captures(node.inputs)
    places = [place for place in range(count) if body.inputs[place] in tape.active]
    inner = {x: y for x, y in zip(used, loop.captured, strict=True) if y in tape.active}
    seeded = [(y, y) for y in inner.values()]
    seeded += [(body.outputs[place], body.inputs[place]) for place in places]
    half = _halves(body, tape, seeded, [like for _, like in seeded], loop.captured)
    captured = [tape.new(x) for x in used]

    def holds(step: Value, *carried: Value) -> Value:
        return inline(condition, [*carried[:count], *map(tape.new, tested)])[0]

    def forward(step: Value, *carried: Value) -> list[Value]:
        results, stacks = inline(half.forward, [*carried[:count], *captured]), iter(carried[count:])
        pushed = [stack for x in results[count:] for stack in _pushed(stacks, x)]
        return [step + 1, *results[:count], *pushed]

    empty = [stack for x in half.saved for stack in _empty_stacks(x)]
    steps, *final = ops.while_loop(holds, forward, [0, *map(tape.new, initial), *empty])

    def backward(done: Value, *seeds: Value) -> list[Value]:
        stacks, step = iter(final[count:]), steps - 1 - done
        saved = [_recalled(stacks, x, step) for x in half.saved]
        return inline(half.backward, [*captured, *saved, *seeds])

    def pull_back(gradients: Gradients) -> None:
        ends = [*inner, *(node.outputs[place] for place in places)]
        sums = ops.repeat(steps, backward, [gradients.of(x) for x in ends])
        gradients.totals.update(zip(inner, sums, strict=False))
        for place, gradient in zip(places, sums[len(inner) :], strict=True):
            gradients.add(initial[place], gradient)

    return final[:count], pull_back


def _empty_stacks(like: Value) -> list[Value]:
    """The stacks of an inner loop are laid end to end, with a second stack for their bounds."""
    stack = ops.sequence_empty(dtype=tensor_type(like.type).dtype)
    return (
        [stack] if isinstance(like.type, TensorType) else [stack, ops.sequence_empty(dtype=INT64)]
    )


def _pushed(stacks: Iterator[Value], x: Value) -> list[Value]:
    before = next(stacks)
    if isinstance(x.type, TensorType):
        return [ops.sequence_append(before, x)]
    length = ops.sequence_length(x)
    (after,) = ops.repeat(
        length, lambda i, stack: [ops.sequence_append(stack, ops.sequence_get(x, i, -1))], [before]
    )
    bounds = ops.integers([ops.sequence_length(before), length])
    return [after, ops.sequence_append(next(stacks), bounds)]


def _recalled(stacks: Iterator[Value], like: Value, step: Value) -> Value:
    stack = next(stacks)
    if isinstance(like.type, TensorType):
        return ops.sequence_get(stack, step, -1)
    start, length = ops.sequence_get(next(stacks), step, -1)
    return ops.collect(
        length, lambda i: ops.sequence_get(stack, start + i, -1), tensor_type(like.type).dtype
    )


RECORDERS: dict[Op, Recorder] = {ops.if_op: _record_if, ops.while_op: _record_while}
