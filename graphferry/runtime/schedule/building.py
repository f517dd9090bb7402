"""Making the schedule of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry.graph import Graph
from graphferry.runtime.schedule import control, tensors  # noqa: F401  (each registers its rules)
from graphferry.runtime.schedule.scheduler import Scheduler, new_operand
from graphferry.runtime.schedule.sizes import SizeTable
from graphferry.runtime.schedule.steps import Operand, Schedule, View, may_fit_buffer


def make_schedule(graph: Graph, open_sizes: Sequence[int] = (), *, pads_in_place: bool) -> Schedule:
    """The steps of `graph`, with buffers still to be assigned.

    `open_sizes` has a sample of each size that the input types leave open, in order. Without them,
    an input that has one is held in a cell.
    """
    table = SizeTable(open_sizes)
    variables, inputs = iter(table.inputs), list[Operand]()
    for x in graph.inputs:
        if open_sizes and may_fit_buffer(x.type) and None in (x.shape or ()):
            inputs.append(View.new(x.dtype, [size or next(variables) for size in x.dims]))
        else:
            inputs.append(new_operand(x.type))
    scheduler = Scheduler(table, pads_in_place)
    outputs = scheduler.block(graph, inputs)
    return Schedule(inputs, scheduler.steps, outputs, table)
