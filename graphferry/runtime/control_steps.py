"""Steps for conditionals, loops and sequences."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import compress
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, TensorType, Value
from graphferry.graph.dtypes import INT32, INT64
from graphferry.ops.loop_limits import LoopGuard
from graphferry.passes.counting import counter_bounds, counters
from graphferry.runtime.plan import Place, Planner, emits
from graphferry.runtime.steps import Steps
from graphferry.runtime.tensor_steps import NATIVE_FLOATS

_WRITES = (ops.sequence_set, ops.sequence_insert, ops.sequence_erase, ops.sequence_resize)


def _hand_over(planner: Planner, value: Value, source: Place, target: Place, is_own: bool) -> None:
    """A move, after which any list in `target` is its own."""
    if is_own or isinstance(value.type, TensorType):
        planner.move(source, target)
    else:
        planner.step(lambda: target.store(copy(source.data)))


def _ending_in(planner: Planner, graph: Graph, inputs: list[Place], targets: list[Place]) -> Steps:
    """The steps of `graph`, followed by those that move its outputs to `targets`."""
    steps, outputs = planner.plan(graph, inputs)
    outer, planner.steps = planner.steps, steps
    for position, (value, source) in enumerate(zip(graph.outputs, outputs, strict=True)):
        # What is, or is a view of, an earlier target would be overwritten before it is read.
        is_hit = any(
            source is t or (t.block and source.block is t.block) for t in targets[:position]
        )
        is_own = value in planner.owned and value not in graph.outputs[:position]
        if is_hit or not (is_own or isinstance(value.type, TensorType)):
            outputs[position] = planner.new_place(value.type)
            _hand_over(planner, value, source, outputs[position], is_own)
            planner.release(source)
    for source, target in zip(outputs, targets, strict=True):
        planner.move(source, target)
        planner.release(source)
    planner.steps = outer
    return steps


@emits(ops.if_op, any_types=True)
def conditional(planner: Planner, node: Node) -> None:
    inputs = [planner.hold(value) for value in node.inputs]
    targets = [planner.result(value) for value in node.outputs]
    for branch in node.regions:
        is_own = map(planner.may_consume, branch.captures(node.inputs))
        planner.owned.update(compress(branch.captured, is_own))
    planner.owned.update(y for y in node.outputs if not isinstance(y.type, TensorType))
    then, otherwise = (
        _ending_in(planner, branch.graph, branch.captures(inputs), targets)
        for branch in node.regions
    )
    predicate = inputs[0]
    planner.step(lambda: then() if predicate.data.item() else otherwise())


@emits(ops.while_op, any_types=True)
def loop(planner: Planner, node: Node) -> None:
    condition, body = node.attrs["condition"], node.attrs["body"]
    inputs = [planner.hold(value) for value in node.inputs]
    tested, used = (region.captures(inputs) for region in node.regions)
    state = [planner.result(value) for value in node.outputs]
    for value, source, target in zip(node.inputs, inputs, state, strict=False):
        is_own = planner.may_consume(value) and node.inputs.count(value) == 1
        _hand_over(planner, value, source, target, is_own)
    planner.owned.update(body.inputs[: len(state)])
    planner.owned.update(y for y in node.outputs if not isinstance(y.type, TensorType))
    current = [*state, *tested, *used]
    guarded = partial(LoopGuard, lambda: [place.data for place in current], condition, body)
    bounds = counter_bounds(condition, body)
    if bounds is not None and not any(inner.has_effect for inner in condition.nodes):
        places = dict(zip(condition.inputs, [*state, *tested], strict=True))
        limits = [(places[c], places.get(bound) or planner.place(bound)) for c, bound in bounds]
        _counted_loop(planner, body, state, used, limits, guarded)
        return
    test, (verdict,) = planner.plan(condition, [*state, *tested])
    advance = _ending_in(planner, body, [*state, *used], state)
    planner.release(verdict)

    def run() -> None:
        with guarded() as guard:
            test()
            while verdict.data.item():
                guard.step()
                advance()
                test()

    planner.step(run)


def _counted_loop(
    planner: Planner,
    body: Graph,
    state: list[Place],
    used: list[Place],
    limits: list[tuple[Place, Place]],
    guarded: Callable[[], LoopGuard],
) -> None:
    """Python counts the steps: NumPy takes as long over a scalar as over a whole row."""
    counting = [p for p in counters(body) if body.inputs[p].dtype in (INT32, INT64)]
    others = [p for p in range(len(state)) if p not in counting]
    outputs, readers = tuple(body.outputs[p] for p in others), body.reader_counts()
    increments = {body.outputs[p].node for p in counting if readers[body.outputs[p]] == 1}
    rest = Graph(body.inputs, tuple(n for n in body.nodes if n not in increments), outputs)
    advance = _ending_in(planner, rest, [*state, *used], [state[p] for p in others])
    every = [state[p].data for p in counting]
    read = [state[p].data for p in counting if body.inputs[p] in rest.reader_counts()]
    has_inner_loop = any(node.op is ops.while_op for node in body.nodes)

    def run() -> None:
        steps = max(min(bound.data.item() - counter.data.item() for counter, bound in limits), 0)
        starts, watched = ([(x, x.item()) for x in arrays] for arrays in (every, read))
        with guarded() as guard:
            if has_inner_loop and guard.is_outermost:
                guard.look_ahead()
            guard.count(steps)
            for step in range(steps):
                for counter, start in watched:
                    counter[()] = start + step
                advance()
        for counter, start in starts:
            counter[()] = start + steps

    planner.step(run)


@emits(*_WRITES, any_types=True)
def write(planner: Planner, node: Node) -> None:
    items, index, *element = (planner.place(value) for value in node.inputs)
    target, in_place = planner.result(node.outputs[0]), planner.may_consume(node.inputs[0])
    planner.owned.add(node.outputs[0])
    op: Any = node.op

    def run() -> None:
        position, data = index.data.item(), items.data if in_place else items.data.copy()
        if op is ops.sequence_set and 0 <= position < len(data):
            data[position] = element[0].lasting()
        elif op is ops.sequence_insert and 0 <= position <= len(data):
            data.insert(position, element[0].lasting())
        elif op is ops.sequence_erase and 0 <= position < len(data):
            del data[position]
        elif op is ops.sequence_resize and position >= 0:
            data[position:] = [None] * (position - len(data))
        else:
            data = op.function(data, index.data, *(place.lasting() for place in element))
        target.data = data

    planner.step(run)


@emits(ops.scatter_nd)
def add_to_row(planner: Planner, node: Node) -> Any:
    """The gradient of a loop that reads a row in each step, with no copy of the other rows."""
    total, indices, row = map(planner.array, node.inputs)
    is_one_row = indices.shape == (1,) and row.shape == total.shape[1:]
    is_sum = node.attrs["reduction"] == "add" and total.dtype in NATIVE_FLOATS
    if not (is_one_row and is_sum and planner.may_consume(node.inputs[0])):
        return NotImplemented
    planner.owned.add(node.outputs[0])
    planner.bind(node.outputs[0], planner.place(node.inputs[0]))
    op: Any = node.op

    def run() -> None:
        if 0 <= (index := indices.item()) < len(total):
            total[index] += row
        else:
            total[...] = op.function(total, indices, row, **node.attrs)

    planner.step(run)
