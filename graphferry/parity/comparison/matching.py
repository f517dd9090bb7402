"""Following a model through another tool's conversion, where names and layouts have changed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import Array, is_inexact
from graphferry.graph.types import type_of
from graphferry.parity.comparison.distances import is_flat
from graphferry.parity.comparison.likeness import Pool, nearest
from graphferry.parity.comparison.tensors import Criteria
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import NO_COUNTERPART, Comparison


class Side:
    """One model's tensors in one run."""

    def __init__(
        self,
        trace: Trace,
        tensors: Mapping[str, Array],
        feeds: Mapping[str, Any],
        tolerance: float | None,
    ) -> None:
        self.trace, self.tensors, self.feeds = trace, tensors, feeds
        self.criteria = Criteria(chosen=tolerance, is_local=True)
        self.varying = varying_tensors(trace)
        self.distinctive = [n for n in tensors if n in self.varying and is_distinctive(tensors[n])]
        fed = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
        self.pool = Pool(fed | {name: tensors[name] for name in self.distinctive})
        names = {tensor.value: name for name, tensor in trace.tensors.items()}
        self.outputs = [names.get(value) for value in trace.program.output_values.values()]
        self.matches: dict[str, Comparison | None] = {}
        self.reads: dict[str, tuple[str, ...]] = {}

    def look_in(self, other: Side) -> None:
        """Match each non-constant tensor with an equal one in the other model, if it has one."""
        found = {n: other.pool.equal(self.tensors[n], self.criteria) for n in self.distinctive}
        values = {name: self.trace.tensors[name].value for name in found}
        drawn = _drawn(self.trace, {values[name] for name, row in found.items() if row})
        self.matches = {name: row for name, row in found.items() if values[name] not in drawn}
        for name, tensor in self.trace.tensors.items():
            reads = tensor.reads if name in self.varying else ()
            near = (
                n for r in reads for n in ([r] if r in self.matches else self.reads.get(r, [r]))
            )
            self.reads[name] = tuple(dict.fromkeys(near))

    def is_unmatched(self, name: str | None) -> bool:
        return name is not None and name in self.matches and self.matches[name] is None

    def reads_unmatched_floats(self, name: str | None) -> bool:
        unmatched = filter(self.is_unmatched, self.reads.get(name or "", ()))
        return any(is_inexact(self.tensors[read].dtype) for read in unmatched)

    def lost(self, ends: Iterable[str | None]) -> dict[str, Array]:
        """The tensors from which unmatched ones alone lead to one of `ends`, in graph order."""
        reached = set(ends)
        for name in reversed(self.reads):
            if name in reached:
                reached.update(filter(self.is_unmatched, self.reads[name]))
        return {n: self.tensors[n] for n in self.matches if n in reached and self.is_unmatched(n)}

    def earliest(self, lost: Mapping[str, Array]) -> dict[str, Array]:
        return {n: x for n, x in lost.items() if not any(r in lost for r in self.reads[n])}


def match_tensors(ours: Side, theirs: Side, outputs: Iterable[Comparison]) -> list[Comparison]:
    """A comparison for each non-constant tensor of `ours`, given those of the outputs.

    Each side must have looked in the other. A conversion fuses nodes, so a tensor without a
    counterpart is no fault by itself. One fails only if nothing has a counterpart from there to an
    output that differs.
    """
    pairs = list(zip(ours.outputs, theirs.outputs, strict=False))
    ends = [
        (a, b)
        for (a, b), output in zip(pairs, outputs, strict=True)
        if not output.ok or (output.is_random and ours.is_unmatched(a))
    ]
    # A random, flat or rounded result can agree although the floats behind it do not.
    weak = [pair for pair in pairs if pair[0] not in ours.matches]
    weak += [(name, row.name) for name, row in ours.matches.items() if row and row.error is None]
    ends += [
        (a, b)
        for a, b in weak
        if ours.reads_unmatched_floats(a) and theirs.reads_unmatched_floats(b)
    ]
    our_lost, their_lost = ours.lost(a for a, _ in ends), theirs.lost(b for _, b in ends)
    faults = _faults(ours, ours.earliest(our_lost), theirs, theirs.earliest(their_lost))

    def row(name: str) -> Comparison:
        tensor, data = ours.trace.tensors[name], ours.tensors[name]
        if match := ours.matches[name]:
            found = replace(match, note=f"matches {match.name}", shape=None)
        elif name in faults:
            found = faults[name]
        else:
            found = Comparison("", "", "", note=NO_COUNTERPART)
            if name in our_lost and (near := nearest(data, their_lost, ours.criteria)):
                note = f"{NO_COUNTERPART}; the nearest is {near.name}"
                found = replace(near, problem=None, note=note, shape=None)
        found = replace(found, name=name, node=tensor.node, op_type=tensor.op_type)
        return replace(
            found, type=str(type_of(data)), reads=ours.reads[name], reference_shape=data.shape
        )

    return [row(name) for name in ours.matches]


def _faults(
    ours: Side, first: Mapping[str, Array], theirs: Side, suspects: Mapping[str, Array]
) -> dict[str, Comparison]:
    """Our `first` lost tensors, each beside the likeliest of the other model's."""
    faults = {}
    for name, data in first.items():
        problem = "nothing from here on has a counterpart in the other model"
        near = nearest(data, suspects, ours.criteria)
        found = near or Comparison(next(iter(suspects), ""), "", "")
        if suspect := theirs.trace.tensors.get(found.name):
            problem += (
                f", which first differs at {suspect.node or suspect.name} ({suspect.op_type})"
            )
            if near is None and suspects[found.name].size != data.size:
                # One of the same size is in another layout, which is no fault.
                found = replace(found, shape=suspects[found.name].shape)
        faults[name] = replace(found, problem=problem + (f": {near.problem}" if near else ""))
    # Any more than the other model has are right branches, fused into the node that joins them.
    likeliest = sorted(faults, key=lambda name: faults[name].error or math.inf)
    return {name: faults[name] for name in likeliest[: len(suspects) or None]}


def varying_values(graph: Graph) -> set[Value]:
    """Those that depend on the inputs' values, and not on their shapes alone."""
    values = set(graph.inputs)
    for node in graph.nodes:
        if node.op is not ops.shape_of and not values.isdisjoint(node.inputs):
            values.update(value for value in node.outputs if value.known is None)
    return values


def varying_tensors(trace: Trace) -> set[str]:
    values = varying_values(trace.program.graph)
    return {
        name
        for name, tensor in trace.tensors.items()
        if tensor.value in values and not tensor.op_type.startswith("Placeholder")
    }


def _drawn(trace: Trace, matched: set[Value]) -> set[Value]:
    """The values that random draws move. A match, as after a dropout that is off, shows none did."""
    drawn: set[Value] = set()
    for node in trace.program.graph.nodes:
        if node.is_random or not drawn.isdisjoint(node.inputs):
            drawn.update(value for value in node.outputs if value not in matched)
    return drawn


def is_distinctive(x: Array) -> bool:
    """A flat tensor would match by chance."""
    return x.size == 1 or not is_flat(x)
