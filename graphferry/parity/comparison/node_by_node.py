"""Running a model twice over, beside the reference's tensors.

One run goes its own way, and gives the accumulated error. In the other, each source node is fed the
reference's inputs, so that whatever differs is the node's own doing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Node, Value
from graphferry.graph.interpreter import last_uses, run_node
from graphferry.graph.randomness import seeded
from graphferry.graph.types import type_of
from graphferry.importer.listing import SourceTensor
from graphferry.parity.comparison.rounding import rounding_noise
from graphferry.parity.comparison.tensors import Leeway, coarsest, compare, is_rounding, leeways
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import Comparison

Values = dict[Value, Any]
"""A value that could not be computed holds the error that prevented it."""


def compare_nodes(
    trace: Trace, feeds: Mapping[str, Any], reference: Mapping[str, Any], tolerance: float | None
) -> list[Comparison]:
    """A comparison for each tensor of `trace`. It fails only where the node itself is at fault."""
    with seeded(0), np.errstate(all="ignore"):
        return _Walk(trace, reference, tolerance).run(feeds)


class _Walk:
    def __init__(self, trace: Trace, reference: Mapping[str, Any], tolerance: float | None) -> None:
        self.trace, self.reference, self.tolerance = trace, reference, tolerance
        self.leeways = leeways(trace.program.graph)
        self.names: dict[Value, list[SourceTensor]] = {}
        """A node that changes nothing, rightly or not, shares the value of its input."""
        self.reads: dict[str, list[str]] = {}
        for tensor in trace.tensors.values():
            self.names.setdefault(tensor.value, []).append(tensor)
            self.reads.setdefault(tensor.node, []).extend(tensor.reads)
        self.free: Values = {}
        self.led: Values = {}
        self.drawn: set[Value] = set()
        """Values that hold our own random draws, for want of the reference's."""
        self.found: dict[str, Comparison] = {}

    def run(self, feeds: Mapping[str, Any]) -> list[Comparison]:
        program = self.trace.program
        graph = program.graph
        args = [*Model(program).arguments(feeds), *program.state.values()]
        start = dict(zip(graph.inputs, args, strict=True))
        start |= {value: value.known for value in self.names if value.is_constant}
        self.free, self.led = dict(start), dict(start)
        self._check(Graph((), (), tuple(start)), [])
        finished = dict(zip(graph.nodes, last_uses(graph), strict=True))
        for source, group in groupby(graph.nodes, lambda node: node.source.name):
            nodes = tuple(group)
            self._step(source, nodes)
            for value in (value for node in nodes for value in finished[node]):
                del self.free[value], self.led[value]
        return [self.found[name] for name in self.trace.tensors]

    def _step(self, source: str, nodes: tuple[Node, ...]) -> None:
        """Run the nodes that one source node became."""
        for name in self.reads.get(source, ()):
            if name in self.found:
                self.led[self.trace.tensors[name].value] = self.reference[name]
        made = tuple(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        inputs = tuple(value for value in read if value not in made and not value.is_constant)
        for node in nodes:
            if node.is_random or not self.drawn.isdisjoint(node.inputs):
                self.drawn.update(node.outputs)
            for values in (self.free, self.led):
                values.update(zip(node.outputs, _outputs(node, values), strict=True))
        self._check(Graph(inputs, nodes, made), [self.led[value] for value in inputs])

    def _check(self, step: Graph, args: Sequence[Any]) -> None:
        """Compare the named outputs of `step`, and go on from the reference's."""
        for value in step.outputs:
            for tensor in self.names.get(value, ()):
                if aliases := [n for n in tensor.reads if self._is_name_of(n, value)]:
                    self.led[value] = self.reference[aliases[0]]
                self.found[tensor.name] = self._compare(tensor, step, args)
                self.led[value] = self.reference[tensor.name]
                if value in self.drawn:
                    self.drawn.remove(value)
                    self.free[value] = self.led[value]

    def _is_name_of(self, name: str, value: Value) -> bool:
        return name in self.found and self.trace.tensors[name].value is value

    def _compare(self, tensor: SourceTensor, step: Graph, args: Sequence[Any]) -> Comparison:
        name, node, op_type, reads, value = tensor
        own, free, expected = self.led[value], self.free[value], self.reference[name]
        if isinstance(own, GraphFerryError):
            problem = f"it fails on the reference's inputs: {own}"
            found = Comparison(name, node, str(type_of(expected)), problem)
            return replace(found, op_type=op_type, reads=reads, reference_shape=expected.shape)
        is_random = value in self.drawn
        leeway = Leeway(coarsest(step.nodes), is_random, self.tolerance)
        found = compare(name, node, own, expected, leeway)
        found = replace(found, op_type=op_type, reads=reads, own_error=found.error, error=None)

        def noise() -> Any:
            return rounding_noise(replace(step, outputs=(value,)), args)[0] if step.nodes else None

        if not found.ok and is_rounding(found, own, expected, noise, wholly=False):
            found = replace(found, problem=None, note="its inputs cancel, leaving rounding noise")
        elif not found.ok and reads:
            found = replace(found, problem=f"on the reference's inputs, {found.problem}")
        if isinstance(free, GraphFerryError):
            return found
        leeway = leeway._replace(tolerance=self.leeways.get(value, leeway).tolerance)
        drift = compare(name, node, free, expected, leeway)
        if found.ok and not drift.ok and not found.note:
            found = replace(found, note=f"the node is right, but by now {drift.problem}")
        return replace(found, error=drift.error)


def _outputs(node: Node, values: Values) -> Sequence[Any]:
    inputs = [values.get(v, v.known) for v in node.inputs]
    failure = next((x for x in inputs if isinstance(x, GraphFerryError)), None)
    if failure is None:
        try:
            return run_node(node, inputs)
        except GraphFerryError as error:
            failure = error
    return [failure] * len(node.outputs)
