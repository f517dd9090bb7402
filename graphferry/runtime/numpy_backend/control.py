"""Calls for moves, conditionals, loops and sequences."""

from __future__ import annotations

from copy import copy
from typing import Any

from graphferry import ops
from graphferry.ops.loop_limits import LoopGuard
from graphferry.runtime.memory import Place
from graphferry.runtime.numpy_backend.binder import Binder, emits
from graphferry.runtime.schedule.steps import Step


@emits("move")
def move(binder: Binder, step: Step, source: Place, target: Place) -> None:
    binder.call(lambda: target.store(source.lasting() if target.is_cell else source.data))


@emits("copy_list")
def copy_list(binder: Binder, step: Step, source: Place, target: Place) -> None:
    binder.call(lambda: target.store(copy(source.data)))


@emits("release")
def release(binder: Binder, step: Step, cell: Place) -> None:
    binder.call(cell.store, None)


@emits("if")
def conditional(binder: Binder, step: Step, predicate: Place, *results: Place) -> None:
    then, otherwise = map(binder.block, step.blocks)
    binder.call(lambda: then() if predicate.data.item() else otherwise())


@emits("while")
def loop(binder: Binder, step: Step, *places: Place) -> None:
    assert step.node is not None
    *current, verdict = places[: len(step.reads)]
    (test, advance), regions = map(binder.loop_block, step.blocks), step.node.regions

    def run() -> None:
        with LoopGuard(lambda: [place.data for place in current], regions) as guard:
            test()
            while verdict.data.item():
                guard.step()
                advance()
                test()

    binder.call(run)


@emits("scan")
def scan(binder: Binder, step: Step, *places: Place) -> None:
    """Python counts the steps: NumPy takes as long over a scalar as over a whole row."""
    assert step.node is not None
    (body,) = regions = step.node.regions
    inputs, outputs = places[: len(step.reads)], places[len(step.reads) :]
    counters = [place.data for place in outputs[: step.attrs["counters"]]]
    stacked = outputs[len(counters) + len(body.state) :]
    rows = zip(stacked, body.graph.outputs[len(body.state) :], strict=True)
    # Rows go straight into an output that has a buffer. In a cell, they are collected first.
    collected = [(y, row.tensor) for y, row in rows if y.is_cell]
    advance, reverse = binder.loop_block(step.blocks[0]), step.attrs["reverse"]

    def run() -> None:
        for y, _ in collected:
            y.data = []
        xs = [place.data for place in inputs[body.sliced]]
        with LoopGuard(lambda: [place.data for place in inputs], regions) as guard:
            for position in ops.scan_indices(inputs[0].data, xs, reverse, guard):
                for counter in counters:
                    counter[()] = position
                advance()
        for y, type in collected:
            y.data = ops.stack_rows(y.data, type, reverse)

    binder.call(run)


@emits("take_row")
def take_row(binder: Binder, step: Step, x: Place, counter: Place, row: Place) -> None:
    index = counter.data.item
    binder.call(lambda: row.store(x.data[index(), ...]))


@emits("put_row")
def put_row(binder: Binder, step: Step, row: Place, counter: Place, y: Place) -> None:
    if y.is_cell:
        binder.call(lambda: y.data.append(row.lasting()))
    else:
        index, put = counter.data.item, y.data.__setitem__
        binder.call(lambda: put(index(), row.data))


@emits("write_list")
def write_list(binder: Binder, step: Step, items: Place, index: Place, *places: Place) -> None:
    assert step.node is not None
    *element, target = places
    op, in_place = step.node.op, step.attrs["in_place"]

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

    binder.call(run)


@emits("add_to_row")
def add_to_row(binder: Binder, step: Step, *places: Place) -> None:
    total, indices, row, _ = (place.data for place in places)
    node: Any = step.node

    def run() -> None:
        if 0 <= (index := indices.item()) < len(total):
            total[index] += row
        else:
            total[...] = node.op.function(total, indices, row, **node.attrs)

    binder.call(run)
