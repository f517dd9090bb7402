"""Trying guessed inputs on a graph, with bounded effort, to learn how far they get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import is_float
from graphferry.graph.interpreter import Runner, run_node
from graphferry.graph.randomness import seeded

_MOST_STEPS = 50_000
"""Nodes run in one attempt, beyond the graph's own count. A guess can make a loop endless."""
_STEP_COST = 2_000
"""What running a node costs, in elements computed."""


class Obstacle(NamedTuple):
    progress: int
    """How many of the outermost nodes ran."""
    values: Sequence[Value]
    """What the outermost node that failed reads; or the outputs that hold NaN."""
    operands: Sequence[Any] = ()
    """What the innermost node that failed was given."""


class Probe:
    def __init__(self, graph: Graph) -> None:
        self.effort = 0
        """The work done so far. It stands in for time, so that a seed gives the same result."""
        self._steps_left = 0
        self._operands: Sequence[Any] = ()
        self._size = sum(1 for _ in graph.walk())
        self._runner = _ProbingRunner(graph, self)

    def obstacle(self, args: Sequence[Any]) -> Obstacle | None:
        self._steps_left, self._operands = self._size + _MOST_STEPS, ()
        graph = self._runner.graph
        try:
            with seeded(0), np.errstate(all="ignore"):
                results = self._runner(*args)
        except GraphFerryError:
            position = self._runner.position
            return Obstacle(position, graph.nodes[position].inputs, self._operands)
        spoilt = [value for value, y in zip(graph.outputs, results, strict=True) if _has_nan(y)]
        return Obstacle(len(graph.nodes), spoilt) if spoilt else None

    def run(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        self._operands = operands
        self._steps_left -= 1
        if self._steps_left < 0:
            raise GraphFerryError("the model takes too long on these inputs")
        results = run_node(node, operands)
        self.effort += _STEP_COST + sum(getattr(result, "size", 0) for result in results)
        return results


class _ProbingRunner(Runner):
    def __init__(self, graph: Graph, probe: Probe) -> None:
        super().__init__(graph)
        self.position = 0
        self._probe = probe
        self._nodes = [self._probed(node) if node.subgraphs else node for node in graph.nodes]

    def _probed(self, node: Node) -> Node:
        graphs = {name: attr for name, attr in node.attrs.items() if isinstance(attr, Graph)}
        runners = {name: _ProbingRunner(graph, self._probe) for name, graph in graphs.items()}
        return replace(node, attrs={**node.attrs, **runners})

    def __call__(self, *args: Any) -> Sequence[Any]:
        values = dict(zip(self.graph.inputs, args, strict=True))

        def read(wanted: Sequence[Value]) -> list[Any]:
            return [value.known if value.is_constant else values[value] for value in wanted]

        for position, node in enumerate(self._nodes):
            self.position = position
            values.update(zip(node.outputs, self._probe.run(node, read(node.inputs)), strict=True))
            for value in self._finished[position]:
                del values[value]
        return read(self.graph.outputs)


def _has_nan(result: Any) -> bool:
    is_floats = isinstance(result, np.ndarray) and is_float(result.dtype)
    return is_floats and bool(np.isnan(result).any())
