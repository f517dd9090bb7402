"""Scheduling conditionals, loops, and the lists and totals that loops change in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, TensorType, Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.runtime.schedule.scheduler import Scheduler, new_operand, schedules
from graphferry.runtime.schedule.steps import Cell, Operand, Step, View, fits_buffer

LIST_WRITES = (ops.sequence_set, ops.sequence_insert, ops.sequence_erase, ops.sequence_resize)


def _is_list(value: Value) -> bool:
    return not isinstance(value.type, TensorType)


def _like(operand: Operand) -> Operand:
    return View.new(operand.dtype, operand.shape) if isinstance(operand, View) else Cell()


def _have_one_shape(a: Operand, b: Operand) -> bool:
    return isinstance(a, View) and isinstance(b, View) and a.shape == b.shape


def _hand_over(scheduler: Scheduler, source: Operand, target: Operand, is_shared: bool) -> None:
    """A move, after which any list in `target` is its own."""
    if is_shared:
        scheduler.add("copy_list", [source], [target])
    else:
        scheduler.move(source, target)


def _move_all(
    scheduler: Scheduler, values: Sequence[Value], sources: list[Operand], targets: list[Operand]
) -> None:
    """Move each of `sources`, which hold `values`, to its target, as if all at once."""
    for position, (value, source) in enumerate(zip(values, sources, strict=True)):
        # What is, or is a view of, an earlier target would be overwritten before it is read.
        written = [t.buffer if isinstance(t, View) else t for t in targets[: position + 1]]
        is_hit = (source.buffer if isinstance(source, View) else source) in written
        is_shared = _is_list(value) and (value not in scheduler.owned or value in values[:position])
        if is_shared or (is_hit and source is not targets[position]):
            sources[position] = _like(source)
            _hand_over(scheduler, source, sources[position], is_shared)
    for source, target in zip(sources, targets, strict=True):
        scheduler.move(source, target)


@schedules(ops.if_op, takes_cells=True)
def conditional(scheduler: Scheduler, node: Node, *inputs: Operand) -> list[Operand]:
    for branch in node.regions:
        is_own = map(scheduler.may_consume, branch.captures(node.inputs))
        scheduler.owned.update(compress(branch.captured, is_own))
    scheduler.owned.update(filter(_is_list, node.outputs))
    blocks: tuple[list[Step], ...] = ([], [])
    results = []
    for branch, steps in zip(node.regions, blocks, strict=True):
        with scheduler.adding_to(steps):
            results.append(scheduler.block(branch.graph, branch.captures(inputs)))
    targets = [
        _like(a) if _have_one_shape(a, b) else new_operand(y.type)
        for y, a, b in zip(node.outputs, *results, strict=True)
    ]
    for branch, steps, sources in zip(node.regions, blocks, results, strict=True):
        with scheduler.adding_to(steps):
            _move_all(scheduler, branch.graph.outputs, sources, targets)
    scheduler.add("if", inputs[:1], targets, blocks=blocks)
    return targets


def _loop(
    scheduler: Scheduler,
    node: Node,
    inputs: Sequence[Operand],
    schedule_body: Callable[[list[Operand]], list[Operand]],
) -> tuple[list[Operand], list[Step]]:
    """Add the steps that set a loop's state. Give that state, and the steps of the body.

    A variable of open shape gets a buffer if a step proves to leave its shape as it is.
    """
    body = node.regions[-1]
    initial, finals = body.initial(inputs), node.outputs[: len(body.state)]
    scheduler.owned.update(body.state, filter(_is_list, finals))
    declared = [new_operand(y.type) for y in finals]
    hoped = [a if isinstance(a, View) else _like(x) for a, x in zip(declared, initial, strict=True)]
    for state in (hoped, declared) if scheduler.sizes.inputs else (declared,):
        steps: list[Step] = []
        with scheduler.adding_to(steps):
            new = schedule_body(state)
            triples = zip(finals, state, new, strict=True)
            if all(
                fits_buffer(y.type) or isinstance(a, Cell) or _have_one_shape(a, b)
                for y, a, b in triples
            ):
                _move_all(scheduler, body.graph.outputs[: len(state)], new, state)
                break
    for value, source, target in zip(body.initial(node.inputs), initial, state, strict=True):
        is_own = scheduler.may_consume(value) and node.inputs.count(value) == 1
        _hand_over(scheduler, source, target, _is_list(value) and not is_own)
    return state, steps


@schedules(ops.while_op, takes_cells=True)
def while_loop(scheduler: Scheduler, node: Node, *inputs: Operand) -> list[Operand]:
    """Its step reads the node's inputs, with the state for the initial one, and then the verdict."""
    condition, body = node.regions

    def current(state: list[Operand]) -> list[Operand]:
        return [*state, *inputs[len(state) :]]

    state, steps = _loop(
        scheduler, node, inputs, lambda xs: scheduler.block(body.graph, body.arguments(current(xs)))
    )
    test: list[Step] = []
    with scheduler.adding_to(test):
        verdict = scheduler.block(condition.graph, condition.arguments(current(state)))
    scheduler.add("while", [*current(state), *verdict], state, blocks=(test, steps))
    return state


@schedules(ops.scan_op, takes_cells=True)
def scan(scheduler: Scheduler, node: Node, *inputs: Operand) -> list[Operand]:
    """Its step writes the index to each of its counters. The body takes and puts the rows.

    The attribute "steps" is their number, if that is known and the sliced inputs are long enough.
    """
    (body,), xs = node.regions, inputs[node.regions[0].sliced]
    graph, indices = _with_cast_indices(body.graph)
    counters = [View.new(index.dtype, ()) for index in indices]
    count, carried = _steps(inputs[0], xs), len(body.state)
    stacked: list[Operand] = []
    unread = scheduler.unread_outputs()

    def schedule_body(state: list[Operand]) -> list[Operand]:
        rows = [
            View.new(x.dtype, x.shape[1:])
            if isinstance(x, View) and x.ndim
            else new_operand(r.type)
            for x, r in zip(xs, graph.inputs[body.sliced], strict=True)
        ]
        for x, row in zip(xs, rows, strict=True):
            scheduler.add("take_row", [x, counters[0]], [row])
        arguments = [counters[0], *state, *rows, *body.captures(inputs), *counters[1:]]
        outputs = scheduler.block(graph, arguments)
        stacked.clear()
        for y, row in zip(node.outputs[carried:], outputs[carried:], strict=True):
            if y in unread:
                stacked.append(View.new(y.dtype, (1,)))  # Nothing is put in it.
                continue
            if count is not None and isinstance(row, View):
                stacked.append(View.new(y.dtype, (count, *row.shape)))
            else:
                stacked.append(new_operand(y.type))
            scheduler.add("put_row", [row, counters[0]], stacked[-1:])
        return outputs[:carried]

    state, steps = _loop(scheduler, node, inputs, schedule_body)
    attrs = {"steps": count, "counters": len(counters), "reverse": node.attrs["reverse"]}
    scheduler.add("scan", inputs, [*counters, *state, *stacked], attrs, blocks=(steps,))
    return [*state, *stacked]


def _steps(count: Operand, xs: Sequence[Operand]) -> Any:
    if not isinstance(count, View) or count.known is None or count.known.size != 1:
        return None
    steps = count.known.item()
    is_long_enough = all(isinstance(x, View) and x.ndim and x.shape[0] >= steps for x in xs)
    return steps if steps > 0 and is_long_enough else None


def _with_cast_indices(body: Graph) -> tuple[Graph, list[Value]]:
    """A scan's `body` with its int32 casts of the index as last inputs, and the index and those."""
    index = body.inputs[0]
    casts = [n for n in body.nodes if n.op is ops.cast and ops.uncast(n.outputs[0]) is index]
    copies, nodes = [n.outputs[0] for n in casts], tuple(n for n in body.nodes if n not in casts)
    return Graph((*body.inputs, *copies), nodes, body.outputs), [index, *copies]


@schedules(*LIST_WRITES, takes_cells=True)
def write_list(scheduler: Scheduler, node: Node, *inputs: Operand) -> Cell:
    attrs = {"in_place": scheduler.may_consume(node.inputs[0])}
    scheduler.owned.add(node.outputs[0])
    scheduler.add("write_list", inputs, [result := Cell()], attrs)
    return result


@schedules(ops.scatter_nd)
def add_to_row(
    scheduler: Scheduler, node: Node, total: View, indices: View, row: View
) -> View | None:
    """The gradient of a loop that reads a row in each step, with no copy of the other rows."""
    is_one_row = indices.shape == (1,) and total.ndim and row.shape == total.shape[1:]
    is_sum = node.attrs["reduction"] == "add" and total.dtype in (FLOAT32, FLOAT64)
    if not (is_one_row and is_sum and scheduler.may_consume(node.inputs[0])):
        return None
    scheduler.owned.add(node.outputs[0])
    scheduler.add("add_to_row", [total, indices, row], [total])
    return total
