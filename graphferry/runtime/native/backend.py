"""Giving each step of a schedule its native command, and joining those into tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from graphferry import ops
from graphferry.graph import Graph
from graphferry.graph.dtypes import BOOL
from graphferry.runtime.memory import Derived
from graphferry.runtime.native import layers, maps, products, rows, target  # noqa: F401  (rules)
from graphferry.runtime.native.commands import LOWERINGS, Lowering
from graphferry.runtime.native.fusion import BYTE_PRODUCTS, fuse_maps
from graphferry.runtime.native.pool import MOST_THREADS
from graphferry.runtime.native.tables import Table
from graphferry.runtime.schedule.sizes import sample_of
from graphferry.runtime.schedule.steps import Buffer, Schedule, Step, View, walk

_LEAST_BORROWED_BYTES = 2**14
"""Copying a smaller input or output takes less time than passing its address."""
_BY_DRIVER = "driver"
"""The command of a scan or a conditional whose blocks are all native."""


class NativeBackend:
    def __init__(self, threads: int, derived: Derived) -> None:
        self._threads, self._derived = min(threads, MOST_THREADS), derived
        self._target = target.host()

    def use_byte_products(self, graph: Graph) -> Graph:
        has_them = self._target.has_byte_products
        return BYTE_PRODUCTS.apply(graph, folds_weights=True) if has_them else graph

    def fuse(self, graph: Graph) -> Graph:
        return fuse_maps(graph)

    def lower(self, schedule: Schedule) -> set[Buffer]:
        """Give the steps their commands. Return the buffers that can be the caller's own arrays."""
        schedule.steps = self._lowered(schedule.steps)
        inputs, outputs = (
            [x for x in xs if isinstance(x, View)] for xs in (schedule.inputs, schedule.outputs)
        )
        ends = [x.buffer for x in (*inputs, *outputs)]
        touched = {
            x.buffer for step in walk(schedule.steps) if not step.command for x in step.views
        }
        return {
            x.buffer
            for x in (*inputs, *outputs)
            if ends.count(x.buffer) == 1
            and x.buffer not in touched
            and x.buffer.contents is None
            and sample_of(x.buffer.size) >= _LEAST_BORROWED_BYTES
            and x.is_contiguous
            and x.offset == 0
            and x.size * x.dtype.itemsize == x.buffer.size
        }

    def _lowered(self, steps: Sequence[Step]) -> list[Step]:
        lowered = []
        for step in steps:
            step = replace(step, blocks=tuple(map(self._lowered, step.blocks)))
            operands = (*step.reads, *step.writes)
            if len(step.views) < len(operands):
                pass
            elif step.kernel == "scan":
                step = self._as_counted_loop(step)
            elif step.kernel == "if":
                # The iterations of a table's loops are counted before it runs, so each must be sure.
                inner = [other for block in step.blocks for other in walk(block)]
                is_native = all(other.command and other.kernel != "scan" for other in inner)
                is_flag = step.reads[0].size == 1 and step.reads[0].dtype == BOOL
                step.command = _BY_DRIVER if is_native and is_flag else None
            elif rule := LOWERINGS.get(step.kernel):
                lowering = Lowering(step, self._target, self._threads, self._derived)
                if command := rule(lowering, step, *operands):
                    lowered += self._lowered(lowering.copies)
                    writes = (*step.writes, *lowering.temporaries)
                    step = replace(step, writes=writes, command=command)
                    step.may_overwrite &= not lowering.temporaries
            lowered.append(step)
        return lowered

    def _as_counted_loop(self, step: Step) -> Step:
        """The driver sets the first counter, and the body begins by copying it to any others."""
        (body,), (first, *others) = step.blocks, step.writes[: step.attrs["counters"]]
        if step.attrs["steps"] is None or not all(inner.command for inner in body):
            return step
        casts = [
            Step(ops.cast, (first,), (other,), step.node, {"dtype": other.dtype})
            for other in others
        ]
        return replace(step, blocks=([*self._lowered(casts), *body],), command=_BY_DRIVER)

    def joined(self, steps: Sequence[Step], separately: bool = False) -> list[Step]:
        """`steps`, with one for each run of native ones. `separately`, each is a run of its own."""
        joined = []
        for is_native, group in groupby(
            steps, lambda s: bool(s.command) and not (separately and s.blocks)
        ):
            if not is_native:
                joined += [
                    replace(s, blocks=tuple(self.joined(b, separately) for b in s.blocks))
                    for s in group
                ]
                continue
            for run in [[step] for step in group] if separately else [list(group)]:
                attrs = {"table": Table(run, self._target, self._threads)}
                joined.append(
                    Step("native", (), (), run[0].node if separately else None, attrs, (run,))
                )
        return joined
