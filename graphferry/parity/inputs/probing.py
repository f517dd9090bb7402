"""Trying guessed inputs on a graph, with bounded effort, to learn how far they get."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Graph, Node, Op, Value
from graphferry.graph.dtypes import is_float, is_integer
from graphferry.graph.interpreter import Runner, run_node
from graphferry.graph.randomness import seeded

_MOST_STEPS = 50_000
"""Nodes run in one attempt, beyond the graph's own count. A guess can make a loop endless."""
STEP_COST = 2_000
"""What running a node costs, in elements computed."""
_PRODUCTS_PER_ELEMENT = 256
"""The multiplications in a matrix product that cost as much as one element of another op."""
_MOST_REQUESTED = {ops.resize: 2**24, ops.tile: 2**24, ops.broadcast_to: 2**28}
"""For ops that are told their size, the most that their second operand may multiply to."""
_WINDOWED = {ops.conv, ops.max_pool, ops.max_pool_argmax, ops.avg_pool}


class OverBudget(GraphFerryError):
    """A run takes longer, or needs larger tensors, than a probe allows."""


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
    """The size of all the tensors computed from the inputs, with a surcharge for products."""
    steps: int = 0
    empty: dict[Node, Any] = field(default_factory=dict)
    """The nodes that made an empty tensor from full ones, each with the sizes at fault."""
    collapsed: dict[Node, Any] = field(default_factory=dict)
    """The nodes where just one window fitted, each with the spatial sizes of its operand."""
    empty_outputs: int = 0
    undefined: set[Node] = field(default_factory=set)
    """The nodes that gave NaN or infinity, or cast a float that the integer type cannot hold."""
    has_tied_scores: bool = False
    """Whether non-maximum suppression met equal scores, whose order rounding then decides."""

    @property
    def ran(self) -> bool:
        return self.obstacle is None or self.obstacle.error is None

    @property
    def degeneracy(self) -> tuple[int, ...]:
        """Lower is better, and any number of collapsed axes is better than an empty tensor."""
        return self.empty_outputs, len(self.empty), 0 if self.empty else len(self.collapsed)


class Probe:
    def __init__(self, graph: Graph) -> None:
        self.effort = 0
        """The work done so far. It stands in for time, so that a seed gives the same result."""
        self.most_elements = math.inf
        """What one run may compute."""
        self._outcome, self._is_over_budget = Outcome(), False
        self._operands: Sequence[Any] = ()
        self._most_steps = _MOST_STEPS + sum(1 for _ in graph.walk())
        self._graph, self._progress = graph, 0

    def __call__(self, args: Sequence[Any]) -> Outcome:
        outcome = self._outcome = Outcome()
        graph, self._is_over_budget, self._progress = self._graph, False, 0
        try:
            with seeded(0), np.errstate(all="ignore"):
                results = Runner(graph, self._run_outermost)(*args)
        except InternalError:
            raise
        except GraphFerryError as error:
            if self._is_over_budget:
                error = OverBudget(str(error))  # a loop has restated it as its own
            reads = graph.nodes[self._progress].inputs
            outcome.obstacle = Obstacle(self._progress, reads, self._operands, error)
            return outcome
        outcome.empty_outputs = sum(isinstance(y, np.ndarray) and not y.size for y in results)
        if spoilt := [v for v, y in zip(graph.outputs, results, strict=True) if _has_nan(y)]:
            outcome.obstacle = Obstacle(len(graph.nodes), spoilt)
        return outcome

    def _run_outermost(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        results = self._run(node, operands)
        self._progress += 1
        return results

    def _run(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        outcome, self._operands = self._outcome, operands
        outcome.steps += 1
        most = _MOST_REQUESTED.get(node.op)
        if (
            outcome.steps > self._most_steps
            or outcome.elements > self.most_elements
            or (most and math.prod(operands[1].ravel().tolist()) > most)
        ):
            self._is_over_budget = True
            raise OverBudget("the model takes too long on these inputs")
        results = run_node(node, operands, self._run)
        elements = sum(getattr(result, "size", 0) for result in results)
        elements += _products(node.op, operands, results) // _PRODUCTS_PER_ELEMENT
        self.effort += STEP_COST + elements
        if not all(value.is_constant for value in node.inputs):
            outcome.elements += elements
            if results and isinstance(results[0], np.ndarray):
                self._inspect(node, operands, results[0])
        return results

    def _inspect(self, node: Node, operands: Sequence[Any], result: Any) -> None:
        outcome, op = self._outcome, node.op
        if not result.size:
            # Integer slices are mostly shape arithmetic, where an empty one is meant.
            is_data = is_float(result.dtype) or result.ndim > 1 or op is ops.arange
            if is_data and op is not ops.nonzero and all(getattr(x, "size", 0) for x in operands):
                outcome.empty[node] = _too_short(operands, result)
        elif op in _WINDOWED:
            before, after = operands[0].shape[1:-1], result.shape[1:-1]
            if math.prod(after) == 1 < math.prod(before):
                outcome.collapsed[node] = before
        if op is ops.non_max_suppression and np.unique(operands[1]).size < operands[1].size:
            outcome.has_tied_scores = True
        if _is_undefined(op, operands[0], result):
            outcome.undefined.add(node)


def _too_short(operands: Sequence[Any], result: Any) -> list[Any]:
    """The first operand's sizes along the axes where `result` is empty, or else all that is known."""
    if np.ndim(operands[0]) == result.ndim:
        return [n for n, left in zip(operands[0].shape, result.shape, strict=True) if not left]
    return [x.tolist() if x.size == 1 else x.shape for x in operands]


def _products(op: Op, operands: Sequence[Any], results: Sequence[Any]) -> int:
    if op is ops.matmul:
        return int(results[0].size * operands[0].shape[-1])
    return results[0].size * math.prod(operands[1].shape[:-1]) if op is ops.conv else 0


def _is_undefined(op: Op, operand: Any, result: Any) -> bool:
    if op is ops.cast and is_integer(result.dtype) and is_float(operand.dtype):
        return bool((np.trunc(operand.astype(float)) != result).any())
    return is_float(result.dtype) and not np.isfinite(result).all()


def _has_nan(result: Any) -> bool:
    is_floats = isinstance(result, np.ndarray) and is_float(result.dtype)
    return is_floats and bool(np.isnan(result).any())
