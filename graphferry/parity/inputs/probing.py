"""Trying guessed inputs on a graph, with bounded effort, to learn how far they get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import is_float, is_integer
from graphferry.graph.interpreter import Runner, run_node
from graphferry.graph.randomness import seeded

_MOST_STEPS = 50_000
"""Nodes run in one attempt, beyond the graph's own count. A guess can make a loop endless."""
STEP_COST = 2_000
"""What running a node costs, in elements computed."""
_WINDOWED = {"conv", "max_pool", "max_pool_argmax", "avg_pool"}


class TooManySteps(GraphFerryError):
    """A loop ran for longer than a probe waits."""


class Obstacle(NamedTuple):
    progress: int
    """How many of the outermost nodes ran."""
    values: Sequence[Value]
    """What the outermost node that failed reads; or the outputs that hold NaN."""
    operands: Sequence[Any] = ()
    """What the innermost node that failed was given."""
    error: GraphFerryError | None = None
    """None if the run ended, but with NaN."""


@dataclass
class Outcome:
    """What one run showed."""

    obstacle: Obstacle | None = None
    elements: int = 0
    """The size of all the tensors that were computed from the inputs."""
    steps: int = 0
    empty: dict[Node, Any] = field(default_factory=dict)
    """The nodes that made an empty tensor from full ones, each with its operands' shapes."""
    collapsed: dict[tuple[Node, int], int] = field(default_factory=dict)
    """Each node and spatial axis where just one window fitted, with the size of that axis."""
    undefined: set[Node] = field(default_factory=set)
    """The nodes that gave NaN or infinity, or cast a float that the integer type cannot hold."""

    @property
    def ran(self) -> bool:
        return self.obstacle is None or self.obstacle.error is None

    @property
    def degeneracy(self) -> tuple[int, int]:
        """Lower is better, and any number of collapsed axes is better than an empty tensor."""
        return len(self.empty), 0 if self.empty else len(self.collapsed)


class Probe:
    def __init__(self, graph: Graph) -> None:
        self.effort = 0
        """The work done so far. It stands in for time, so that a seed gives the same result."""
        self._outcome = Outcome()
        self._operands: Sequence[Any] = ()
        self._most_steps = _MOST_STEPS + sum(1 for _ in graph.walk())
        self._runner = _ProbingRunner(graph, self)

    def __call__(self, args: Sequence[Any]) -> Outcome:
        outcome = self._outcome = Outcome()
        graph = self._runner.graph
        try:
            with seeded(0), np.errstate(all="ignore"):
                results = self._runner(*args)
        except InternalError:
            raise
        except GraphFerryError as error:
            if outcome.steps > self._most_steps:
                error = TooManySteps(str(error))
            position = self._runner.position
            reads = graph.nodes[position].inputs
            outcome.obstacle = Obstacle(position, reads, self._operands, error)
            return outcome
        if spoilt := [v for v, y in zip(graph.outputs, results, strict=True) if _has_nan(y)]:
            outcome.obstacle = Obstacle(len(graph.nodes), spoilt)
        return outcome

    def run(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        outcome, self._operands = self._outcome, operands
        outcome.steps += 1
        if outcome.steps > self._most_steps:
            raise TooManySteps("the model takes too long on these inputs")
        results = run_node(node, operands)
        elements = sum(getattr(result, "size", 0) for result in results)
        self.effort += STEP_COST + elements
        if not all(value.is_constant for value in node.inputs):
            outcome.elements += elements
            if results and isinstance(results[0], np.ndarray):
                self._inspect(node, operands, results[0])
        return results

    def _inspect(self, node: Node, operands: Sequence[Any], result: Any) -> None:
        outcome, name = self._outcome, node.op.name
        if not result.size:
            # Integer slices are mostly shape arithmetic, where an empty one is meant.
            is_data = is_float(result.dtype) or result.ndim > 1 or name == "range"
            if is_data and name != "nonzero" and all(getattr(x, "size", 0) for x in operands):
                outcome.empty[node] = [x.tolist() if x.size == 1 else x.shape for x in operands]
        elif name in _WINDOWED:
            for axis in range(1, result.ndim - 1):
                if result.shape[axis] == 1 < operands[0].shape[axis]:
                    outcome.collapsed[node, axis] = operands[0].shape[axis]
        if _is_undefined(name, operands[0], result):
            outcome.undefined.add(node)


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


def _is_undefined(op_name: str, operand: Any, result: Any) -> bool:
    if op_name == "cast" and is_integer(result.dtype) and is_float(operand.dtype):
        return bool((np.trunc(operand.astype(float)) != result).any())
    return is_float(result.dtype) and not np.isfinite(result).all()


def _has_nan(result: Any) -> bool:
    is_floats = isinstance(result, np.ndarray) and is_float(result.dtype)
    return is_floats and bool(np.isnan(result).any())
