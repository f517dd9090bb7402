"""Holding loops to the `loop_iterations` limit, as early as it can be told that they would pass it.

The limit is on an outermost loop together with those inside it, so that nesting cannot multiply it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import at_node, suppress_refusal
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import BOOL, Array, is_integer
from graphferry.graph.interpreter import run_node
from graphferry.graph.regions import Region
from graphferry.graph.types import TensorType, static_size
from graphferry.limits import LimitExceeded, check_limit, current_limits

NEVER_ENDS = "the loop never ends: its condition is always true"

_FIRST_CYCLE_CHECK = 1024
_LONGEST_CYCLE = 16
_DEEPEST_BOUND = 8
"""The longest chain of nodes that is computed ahead to find a loop's bound."""

_OUTERMOST: ContextVar[LoopGuard | None] = ContextVar("outermost_loop", default=None)


def check_trip_counts(graph: Graph) -> None:
    """Refuse `graph` if every run of it would take a loop over the limit.

    A loop inside a conditional may never run, so it is left to `LoopGuard`.
    """
    for node in graph.nodes:
        if _is_loop(node):
            try:
                _check(fewest_iterations([x.known for x in node.inputs], node.regions))
            except LimitExceeded as error:
                raise at_node(*node.origin, error) from None


class LoopGuard:
    """A context manager around one run of a loop. Call `step` before each iteration, or `count_all`.

    `read_inputs` gives the inputs of the loop's node, with the current state for the initial one.
    """

    def __init__(self, read_inputs: Callable[[], Sequence[Any]], regions: Sequence[Region]) -> None:
        self._read_inputs, self._regions = read_inputs, regions
        self._outermost = _OUTERMOST.get() or self
        self._total = self._steps = 0
        self._checkpoint = _FIRST_CYCLE_CHECK
        self._snapshot: list[Any] | None = None

    def __enter__(self) -> LoopGuard:
        self._token = _OUTERMOST.set(self._outermost)
        return self

    def __exit__(self, *exception: Any) -> None:
        _OUTERMOST.reset(self._token)
        del self._outermost  # it may be a reference cycle, which would hold the loop's tensors

    def count_all(self, iterations: int) -> None:
        """Account for all the `iterations` of a scan, before the first."""
        if self._outermost is self:
            self._look_ahead()
        self._count(iterations)

    def _look_ahead(self) -> None:
        """Refuse now if the iterations that are certain to come would pass the limit."""
        _check(self._outermost._total + fewest_iterations(self._read_inputs(), self._regions))

    def _count(self, iterations: int) -> None:
        self._outermost._total += iterations
        if self._outermost._total > current_limits().loop_iterations:
            _check(self._outermost._total)

    def step(self) -> None:
        # An inner loop starts often, and looks ahead only once it has proved to be long.
        if self._steps == (0 if self._outermost is self else _FIRST_CYCLE_CHECK):
            self._look_ahead()
        if self._steps >= self._checkpoint:
            self._look_for_cycle()
        self._steps += 1
        self._count(1)

    def _look_for_cycle(self) -> None:
        """A loop whose deciding state repeats, as at NaN or infinity, will never leave by it."""
        form = _LoopForm(self._read_inputs(), self._regions)
        counts = {term: form.steps_while_true(term) for term in form.terms}
        state = form.deciding_state([term for term, count in counts.items() if count is None])
        if self._steps == self._checkpoint:
            self._snapshot = state
        elif state is not None and state == self._snapshot:
            steps = min((count for count in counts.values() if count is not None), default=math.inf)
            _check(self._outermost._total + steps)
        if self._steps == self._checkpoint + _LONGEST_CYCLE:
            self._checkpoint *= 2


def count_iterations(iterations: int) -> None:
    """Account for a loop that runs without a guard, together with the loops inside it."""
    if (outermost := _OUTERMOST.get()) is None:
        _check(iterations)
    else:
        outermost._count(iterations)


def _check(iterations: float) -> None:
    if iterations == math.inf:
        raise LimitExceeded(
            "the loop never ends, whatever the loop_iterations limit: "
            "its condition cannot become false"
        )
    check_limit("loop_iterations", int(iterations), "the number of iterations")


def _is_loop(node: Node) -> bool:
    return node.op is ops.while_op or node.op is ops.scan_op


def fewest_iterations(inputs: Sequence[Any], regions: Sequence[Region]) -> float:
    """A lower bound on the iterations of a loop and of the loops in its body.

    `inputs` are the contents of the node's inputs, with `None` for those that are not known.
    """
    form = _LoopForm(inputs, regions)
    counts = map(form.steps_while_true, form.terms) if form.terms else [_number(inputs[0])]
    if (steps := min(count or 0 for count in counts)) <= 0:
        return 0
    inner = sum(
        fewest_iterations([form.invariant(x) for x in node.inputs], node.regions)
        for node in regions[-1].graph.nodes
        if _is_loop(node)
    )
    return steps * (1 + inner)


def conjuncts(condition: Value) -> list[Value]:
    """The values that must all be true for `condition` to be."""
    terms, pending, seen = [], [condition], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if both := value.made_by(ops.boolean_and):
                pending += both.inputs[::-1]
            else:
                terms.append(value)
    return terms


class _LoopForm:
    """What a loop's subgraphs tell about its future, given what is known of its inputs."""

    def __init__(self, inputs: Sequence[Any], regions: Sequence[Region]) -> None:
        self.terms = [x for r in regions if r.is_condition for x in conjuncts(r.graph.outputs[0])]
        """What must hold for it to go on. A scan has none: its first input is its count."""
        self._body = regions[-1].graph
        self._state = regions[0].initial(inputs)
        self._positions = {x: p for region in regions for p, x in enumerate(region.state)}
        self._invariants = {
            x: data
            for region in regions
            for x, data in zip(region.captured, region.captures(inputs), strict=True)
        }

    def invariant(self, value: Value, depth: int = 0) -> Any:
        """The contents of a small `value` that is the same in every iteration, or else `None`."""
        if value.known is not None:
            return value.known
        if value not in self._invariants:
            self._invariants[value] = None
            node = value.node
            if node is not None and depth < _DEEPEST_BOUND and _is_cheap(node):
                inputs = [self.invariant(x, depth + 1) for x in node.inputs]
                if all(x is not None for x in inputs):
                    with suppress_refusal(), np.errstate(all="ignore"):
                        self._invariants[value] = run_node(node, inputs)[0]
        return self._invariants[value]

    def steps_while_true(self, term: Value) -> float | None:
        """For how many iterations, at least, `term` holds; `None` if that depends on the data."""
        if (position := self._positions.get(_unwrapped(term))) is None:
            return self._steps_of_test(term)
        # The body computes the condition for the next iteration, as in ONNX.
        if (now := _number(self._state[position])) is None:
            return None
        later = [
            self._steps_of_test(x) for x in conjuncts(_unwrapped(self._body.outputs[position]))
        ]
        counts = [count for count in later if count is not None]
        return None if len(counts) < len(later) else 1 + min(counts) if now else 0

    def _steps_of_test(self, term: Value) -> float | None:
        if (truth := _number(self.invariant(term))) is not None:
            return math.inf if truth else 0
        node = _unwrapped(term).node
        if node is None or (signs := _comparisons().get(node.op)) is None:
            return None
        for direction in (1, -1):
            moving, fixed = node.inputs[::direction]
            counter, bound = self._counter(moving), _number(self.invariant(fixed))
            if counter is not None and bound is not None:
                holds_for = {sign * direction for sign in signs}
                return _steps_until_false(*counter, bound, holds_for, np.iinfo(moving.dtype))
        return None

    def _counter(self, value: Value) -> tuple[int, int] | None:
        """The present value and the stride of an integer that changes by the same in each step."""
        if value.dtype.kind not in "iu":
            return None
        base, offset = self._base_and_offset(value)
        position = self._positions.get(base)
        if position is None or (start := _number(self._state[position])) is None:
            return None
        before, stride = self._base_and_offset(self._body.outputs[position])
        return (start + offset, stride) if self._positions.get(before) == position else None

    def _base_and_offset(self, value: Value) -> tuple[Value, int]:
        value = _unwrapped(value)
        if node := value.made_by(ops.add) or value.made_by(ops.subtract):
            is_sum = node.op is ops.add
            for base, other in (node.inputs, node.inputs[::-1])[: 1 + is_sum]:
                if (offset := _number(self.invariant(other))) is not None:
                    return _unwrapped(base), offset if is_sum else -offset
        return value, 0

    def deciding_state(self, terms: Sequence[Value]) -> list[Any] | None:
        """A copy of the state on which `terms` depend, now or later; `None` if more decides them."""
        pending, seen, positions = list(terms), set(), set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value in self._positions:
                positions.add(position := self._positions[value])
                pending.append(self._body.outputs[position])
            elif value.node is not None:
                if value.node.is_random:
                    return None
                pending += value.node.inputs
        arrays = [self._state[position] for position in sorted(positions)]
        if not all(isinstance(x, np.ndarray) for x in arrays):
            return None
        return [(x.shape, x.tolist() if x.dtype.hasobject else x.tobytes()) for x in arrays]


def _comparisons() -> Mapping[Any, tuple[int, ...]]:
    """The signs of `a - b` for which each comparison of `a` with `b` is true."""
    return {
        ops.less: (-1,),
        ops.less_equal: (-1, 0),
        ops.greater: (1,),
        ops.greater_equal: (0, 1),
        ops.not_equal: (-1, 1),
    }


def _steps_until_false(
    start: int, stride: int, bound: int, holds_for: set[int], limits: np.iinfo[Any]
) -> float | None:
    """The steps for which the sign of `counter - bound` is in `holds_for`, up to any overflow."""
    if not limits.min <= start <= limits.max:
        return None

    def holds(steps: int) -> bool:
        gap = start + steps * stride - bound
        return (gap > 0) - (gap < 0) in holds_for

    if not holds(0) or stride == 0:
        return math.inf if holds(0) else 0
    overflow = ((limits.max if stride > 0 else limits.min) - start) // stride + 1
    # The sign changes only as the counter reaches the bound, or passes it.
    reached = (bound - start) // stride
    return min([overflow, *(n for n in (reached, reached + 1) if n > 0 and not holds(n))])


def _is_single(value: Value) -> bool:
    return isinstance(value.type, TensorType) and static_size(value.shape) == 1


def _is_cheap(node: Node) -> bool:
    is_plain = not (node.is_random or node.has_effect or node.subgraphs)
    return is_plain and len(node.outputs) == 1 and _is_single(node.outputs[0])


def _unwrapped(value: Value) -> Value:
    """`value` before any ops that only gave its one element another shape."""
    while _is_single(value) and (node := value.made_by(ops.reshape)):
        value = node.inputs[0]
    return value


def _number(array: Array | None) -> Any:
    """The one integer or bool that `array` holds, or else `None`."""
    if not isinstance(array, np.ndarray) or array.size != 1:
        return None
    return array.item() if array.dtype == BOOL or is_integer(array.dtype) else None
