"""Steps for conditionals, loops and sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import compress
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, TensorType, Value
from graphferry.ops.loop_limits import LoopGuard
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


def _ending_in(
    planner: Planner,
    graph: Graph,
    inputs: list[Place],
    targets: list[Place],
    readers: Sequence[Callable[[Place], None]] = (),
) -> Steps:
    """The steps of `graph`, followed by those that move its first outputs to `targets`.

    Before that, each of `readers` is called on one of the other outputs.
    """
    steps, outputs = planner.plan(graph, inputs)
    outer, planner.steps = planner.steps, steps
    for read in reversed(readers):
        planner.step(read, source := outputs.pop())
        planner.release(source)
    for position, (value, source) in enumerate(zip(graph.outputs, outputs, strict=False)):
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


def _enter_loop(planner: Planner, node: Node, inputs: list[Place]) -> list[Place]:
    """The places of a loop's state, which start from `inputs` and end as its first outputs."""
    body = node.regions[-1]
    finals = node.outputs[: len(body.state)]
    state = [planner.result(value) for value in finals]
    for value, source, target in zip(
        body.initial(node.inputs), body.initial(inputs), state, strict=True
    ):
        is_own = planner.may_consume(value) and node.inputs.count(value) == 1
        _hand_over(planner, value, source, target, is_own)
    planner.owned.update(body.state, (y for y in finals if not isinstance(y.type, TensorType)))
    return state


@emits(ops.while_op, any_types=True)
def loop(planner: Planner, node: Node) -> None:
    condition, body = regions = node.regions
    inputs = [planner.hold(value) for value in node.inputs]
    state = _enter_loop(planner, node, inputs)
    current = [*state, *inputs[len(state) :]]
    test, (verdict,) = planner.plan(condition.graph, condition.arguments(current))
    advance = _ending_in(planner, body.graph, body.arguments(current), state)
    planner.release(verdict)

    def run() -> None:
        with LoopGuard(lambda: [place.data for place in current], regions) as guard:
            test()
            while verdict.data.item():
                guard.step()
                advance()
                test()

    planner.step(run)


@emits(ops.scan_op, any_types=True)
def scan(planner: Planner, node: Node) -> None:
    """Python counts the steps: NumPy takes as long over a scalar as over a whole row."""
    (body,) = regions = node.regions
    inputs = [planner.hold(value) for value in node.inputs]
    state, reverse = _enter_loop(planner, node, inputs), node.attrs["reverse"]
    graph, indices = _with_cast_indices(body.graph)
    counters, rows = (
        [planner.new_place(x.type) for x in xs] for xs in (indices, graph.inputs[body.sliced])
    )
    readers = graph.reader_counts()
    watched = [place.data for x, place in zip(indices, counters, strict=True) if readers[x]]
    # Rows go straight into an output that has a buffer. Otherwise they are collected first.
    ys = [planner.result(y) for y in node.outputs[len(state) :]]
    types = dict(zip(ys, (row.tensor for row in graph.outputs[len(state) :]), strict=True))
    collected: dict[Place, list[Any]] = {y: [] for y in ys if y.is_cell}
    position = 0

    def record(y: Place, row: Place) -> None:
        if y.is_cell:
            collected[y].append(row.lasting())
        else:
            y.data[position] = row.data

    arguments = [counters[0], *state, *rows, *body.captures(inputs), *counters[1:]]
    advance = _ending_in(planner, graph, arguments, state, [partial(record, y) for y in ys])
    for place in (*counters, *rows):
        planner.release(place)

    def run() -> None:
        nonlocal position
        xs = [place.data for place in inputs[body.sliced]]
        reads = [(row.store, x) for row, x in zip(rows, xs, strict=True)]
        with LoopGuard(lambda: [place.data for place in inputs], regions) as guard:
            for position in ops.scan_indices(inputs[0].data, xs, reverse, guard):
                for counter in watched:
                    counter[()] = position
                for store, x in reads:
                    store(x[position, ...])
                advance()
        for y, items in collected.items():
            y.store(ops.stack_rows(items, types[y], reverse))
            items.clear()

    planner.step(run)


def _with_cast_indices(body: Graph) -> tuple[Graph, list[Value]]:
    """A scan's `body` with its int32 casts of the index as last inputs, and the index and those."""
    index = body.inputs[0]
    casts = [n for n in body.nodes if n.op is ops.cast and ops.uncast(n.outputs[0]) is index]
    copies, nodes = [n.outputs[0] for n in casts], tuple(n for n in body.nodes if n not in casts)
    return Graph((*body.inputs, *copies), nodes, body.outputs), [index, *copies]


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
