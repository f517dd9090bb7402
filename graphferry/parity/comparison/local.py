"""Judging a tensor by the rounding since the last tensors on which both sides agreed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, Value
from graphferry.parity.comparison.noise import RoundingNoise, Samples
from graphferry.parity.comparison.tensors import Criteria, coarsest, compare
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import Comparison, Doubt


class LocalComparer:
    def __init__(self, trace: Trace, feeds: Mapping[str, Any], tolerance: float | None) -> None:
        graph = trace.program.graph
        self.shared = dict(zip(graph.inputs, trace.arguments(feeds), strict=True))
        """The values of the graph from which both sides have gone on. The caller adds to them."""
        self._tolerance, self._integer_kernels = tolerance, trace.has_integer_kernels
        self._order = {node: position for position, node in enumerate(graph.nodes)}

    def compare(
        self, name: str, value: Value, actual: Any, expected: Any, is_random: bool = False
    ) -> Comparison:
        nodes, inputs = self._region(value)
        is_of_levels = self._integer_kernels and value.made_by(ops.quantize) is not None
        criteria = Criteria(coarsest(nodes), is_random, self._tolerance, True, is_of_levels)
        samples: Sequence[Samples] = ()
        if nodes:
            noise = RoundingNoise(Graph(inputs, nodes, (value,)), False, self._integer_kernels)
            samples = noise.samples([self.shared[x] for x in inputs])
        found = compare(name, actual, expected, criteria, *samples)
        # Within one node there is no closer look to be had.
        is_settled = found.doubt is Doubt.SENSITIVE and len({node.source for node in nodes}) == 1
        return replace(found, doubt=None) if is_settled else found

    def _region(self, value: Value) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
        """The nodes between the shared values and `value`, and those values."""
        nodes, pending = set[Node](), [value.node] if value.node else []
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                pending += (x.node for x in node.inputs if x.node and x not in self.shared)
        ordered = tuple(sorted(nodes, key=self._order.__getitem__))
        read = dict.fromkeys(x for node in ordered for x in node.inputs if not x.is_constant)
        return ordered, tuple(x for x in read if x.node not in nodes)
