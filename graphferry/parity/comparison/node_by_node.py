"""Running a model twice over, beside the reference's tensors.

One run is fed only the inputs, and gives the accumulated error. In the other, each source node is
fed the reference's inputs, so that whatever differs is the node's own doing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Node, Value
from graphferry.graph.interpreter import last_uses, run_node
from graphferry.graph.randomness import seeded
from graphferry.graph.types import type_of
from graphferry.importer.listing import SourceTensor
from graphferry.parity.comparison.local import LocalComparer
from graphferry.parity.comparison.tensors import (
    Criteria,
    compare,
    criteria_of,
    decisive_error,
)
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import Comparison

DRIFTS = "the node is right, but by now"

Values = dict[Value, Any]
"""A value that could not be computed holds the error that prevented it."""


def compare_nodes(
    trace: Trace, feeds: Mapping[str, Any], reference: Mapping[str, Any], tolerance: float | None
) -> list[Comparison]:
    """A comparison for each tensor of `trace`. It fails only where the node itself is at fault."""
    with seeded(0), np.errstate(all="ignore"):
        return _Walk(trace, feeds, reference, tolerance).run()


class _Walk:
    def __init__(
        self,
        trace: Trace,
        feeds: Mapping[str, Any],
        reference: Mapping[str, Any],
        tolerance: float | None,
    ) -> None:
        self.trace, self.reference = trace, reference
        self.local = LocalComparer(trace, feeds, tolerance)
        self.tolerance = tolerance
        self.criteria = criteria_of(trace.program.graph, tolerance)
        self.names: dict[Value, list[SourceTensor]] = {}
        """A node that changes nothing, rightly or not, shares the value of its input."""
        self.reads: dict[str, list[str]] = {}
        for tensor in trace.tensors.values():
            self.names.setdefault(tensor.value, []).append(tensor)
            self.reads.setdefault(tensor.node, []).extend(tensor.reads)
        self.accumulated: Values = {}
        self.reference_fed: Values = {}
        self.drawn: set[Value] = set()
        """Values that hold our own random draws, for want of the reference's."""
        self.found: dict[str, Comparison] = {}

    def run(self) -> list[Comparison]:
        graph = self.trace.program.graph
        start = dict(self.local.shared)
        start |= {value: value.known for value in self.names if value.is_constant}
        self.accumulated, self.reference_fed = dict(start), dict(start)
        self._check(start)
        finished = dict(zip(graph.nodes, last_uses(graph), strict=True))
        for source, group in groupby(graph.nodes, lambda node: node.source.name):
            nodes = tuple(group)
            self._step(source, nodes)
            for value in (value for node in nodes for value in finished[node]):
                del self.accumulated[value], self.reference_fed[value]
        return [self.found[name] for name in self.trace.tensors]

    def _step(self, source: str, nodes: tuple[Node, ...]) -> None:
        """Run the nodes that one source node became."""
        for name in self.reads.get(source, ()):
            if name in self.found:
                self._feed(self.trace.tensors[name].value, name)
        for node in nodes:
            if node.is_random or not self.drawn.isdisjoint(node.inputs):
                self.drawn.update(node.outputs)
            for values in (self.accumulated, self.reference_fed):
                values.update(zip(node.outputs, _outputs(node, values), strict=True))
        self._check(value for node in nodes for value in node.outputs)

    def _check(self, values: Iterable[Value]) -> None:
        """Compare those of `values` that have names, and go on from the reference's."""
        for value in values:
            for tensor in self.names.get(value, ()):
                if aliases := [n for n in tensor.reads if self._is_name_of(n, value)]:
                    self._feed(value, aliases[0])
                self.found[tensor.name] = self._compare(tensor)
                self._feed(value, tensor.name)
                if value in self.drawn:
                    self.drawn.remove(value)
                    self.accumulated[value] = self.reference_fed[value]

    def _feed(self, value: Value, name: str) -> None:
        self.reference_fed[value] = self.local.shared[value] = self.reference[name]

    def _is_name_of(self, name: str, value: Value) -> bool:
        return name in self.found and self.trace.tensors[name].value is value

    def _compare(self, tensor: SourceTensor) -> Comparison:
        name, node, op_type, reads, value = tensor
        own, accumulated, expected = (
            self.reference_fed[value],
            self.accumulated[value],
            self.reference[name],
        )
        if isinstance(own, GraphFerryError):
            problem = f"it fails on the reference's inputs: {own}"
            found = Comparison(name, node, str(type_of(expected)), problem)
            return replace(found, op_type=op_type, reads=reads, reference_shape=expected.shape)
        found = self.local.compare(name, value, own, expected, value in self.drawn)
        found = replace(found, node=node, op_type=op_type, reads=reads, doubt=None)
        found = replace(found, own_error=found.error, error=None)
        if not found.ok and reads:
            found = replace(found, problem=f"on the reference's inputs, {found.problem}")
        if isinstance(accumulated, GraphFerryError) or found.is_random:
            return found
        allowed = decisive_error(
            expected.dtype, self.criteria.get(value, Criteria(chosen=self.tolerance))
        )
        drift = compare(name, accumulated, expected, Criteria(chosen=allowed))
        if found.ok and not drift.ok and not found.note:
            found = replace(found, note=f"{DRIFTS} {drift.problem}")
        return replace(found, error=drift.error)


def _outputs(node: Node, values: Values) -> Sequence[Any]:
    inputs = [values.get(v, v.known) for v in node.inputs]
    failure = next((x for x in inputs if isinstance(x, GraphFerryError)), None)
    if failure is None:
        try:
            return run_node(node, inputs)
        except InternalError:
            raise
        except GraphFerryError as error:
            failure = error
    return [failure] * len(node.outputs)
