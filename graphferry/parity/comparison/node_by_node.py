"""Running a model twice over, beside the reference's tensors.

One run is fed only the inputs, and gives the accumulated error. In the other, each source node is
fed the reference's inputs, so that whatever differs is the node's own doing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Node, Value
from graphferry.graph.interpreter import Runner, run_node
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


@dataclass(eq=False)
class _Pair:
    """A value in both runs. Where it could not be computed, it holds the error that prevented it."""

    accumulated: Any
    reference_fed: Any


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
        self.pairs: WeakValueDictionary[Value, _Pair] = WeakValueDictionary()
        """Weak, so that the interpreter frees each after its last use."""
        self.source: str | None = None
        self.unchecked: dict[Value, _Pair] = {}
        """What the nodes of the current source node have computed so far."""
        self.drawn: set[Value] = set()
        """Values that hold our own random draws, for want of the reference's."""
        self.found: dict[str, Comparison] = {}

    def run(self) -> list[Comparison]:
        graph = self.trace.program.graph
        start = dict(self.local.shared)
        start |= {value: value.known for value in self.names if value.is_constant}
        pairs = {value: _Pair(data, data) for value, data in start.items()}
        self.pairs.update(pairs)
        self.unchecked = dict(pairs)
        Runner(graph, self._run)(*(pairs[x] for x in graph.inputs))
        self._check()
        return [self.found[name] for name in self.trace.tensors]

    def _run(self, node: Node, inputs: Sequence[Any]) -> list[_Pair]:
        """Run `node` twice. The nodes that one source node became are checked together."""
        if node.source.name != self.source:
            self._check()
            self.source = node.source.name
            for name in self.reads.get(self.source, ()):
                if name in self.found:
                    self._feed(self.trace.tensors[name].value, name)
        if node.is_random or not self.drawn.isdisjoint(node.inputs):
            self.drawn.update(node.outputs)
        given = [self.pairs.get(x) or _Pair(x.known, x.known) for x in node.inputs]
        accumulated = _outputs(node, [x.accumulated for x in given])
        results = list(map(_Pair, accumulated, _outputs(node, [x.reference_fed for x in given])))
        for value, pair in zip(node.outputs, results, strict=True):
            self.pairs[value] = self.unchecked[value] = pair
        return results

    def _check(self) -> None:
        """Compare the unchecked values that have names, and go on from the reference's."""
        for value, pair in self.unchecked.items():
            for tensor in self.names.get(value, ()):
                if aliases := [n for n in tensor.reads if self._is_name_of(n, value)]:
                    self._feed(value, aliases[0])
                self.found[tensor.name] = self._compare(tensor, pair)
                self._feed(value, tensor.name)
                if value in self.drawn:
                    self.drawn.remove(value)
                    pair.accumulated = pair.reference_fed
        self.unchecked = {}

    def _feed(self, value: Value, name: str) -> None:
        self.local.shared[value] = self.reference[name]
        if pair := self.pairs.get(value):
            pair.reference_fed = self.reference[name]

    def _is_name_of(self, name: str, value: Value) -> bool:
        return name in self.found and self.trace.tensors[name].value is value

    def _compare(self, tensor: SourceTensor, pair: _Pair) -> Comparison:
        name, node, op_type, reads, value = tensor
        own, accumulated, expected = pair.reference_fed, pair.accumulated, self.reference[name]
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


def _outputs(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    failure = next((x for x in inputs if isinstance(x, GraphFerryError)), None)
    if failure is None:
        try:
            return run_node(node, inputs)
        except InternalError:
            raise
        except GraphFerryError as error:
            failure = error
    return [failure] * len(node.outputs)
