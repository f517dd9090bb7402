"""Copying a graph forwards, and carrying gradients back through the copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from weakref import proxy

from graphferry import ops
from graphferry.graph import (
    Graph,
    Node,
    NoGradient,
    Op,
    OptionalType,
    TensorType,
    Value,
    current_builder,
)
from graphferry.graph.dtypes import is_complex
from graphferry.graph.types import tensor_type
from graphferry.passes.activity import refusal

PullBack = Callable[["Gradients"], None]
Recorder = Callable[[Node, "Tape"], tuple[Sequence[Value], PullBack]]
"""Builds a node's outputs along with whatever its gradient will need, and says how to get that."""


class Tape:
    """Adds `graph` to the graph being built. Everything is looked up by the values of `graph`."""

    def __init__(
        self,
        graph: Graph,
        args: Sequence[Value],
        active: Set[Value],
        recorders: Mapping[Op, Recorder],
    ) -> None:
        self.active, self.recorders = active, recorders
        self.steps: list[tuple[Node, PullBack]] = []
        self._new = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            is_on_path = not (active.isdisjoint(node.inputs) or active.isdisjoint(node.outputs))
            record = recorders.get(node.op, _record_plain) if is_on_path else _record_plain
            if is_on_path:
                _check_types(node, active)
            with current_builder().at(node.source):
                # Weak, since a cycle through `steps` would keep the weights in memory.
                outputs, pull_back = record(node, proxy(self))
            self._new.update(zip(node.outputs, outputs, strict=True))
            if is_on_path:
                self.steps.append((node, pull_back))

    def new(self, value: Value) -> Value:
        return value if value.is_constant else self._new[value]


class Gradients:
    """The gradient so far of each value of a tape's graph."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.totals: dict[Value, Value] = {}

    def of(self, value: Value) -> Value:
        if value in self.totals:
            return self.totals[value]
        return ops.zero_gradient(self.tape.new(value))

    def add(self, value: Value, gradient: Value) -> None:
        if value not in self.tape.active:
            return
        if isinstance(value.type, TensorType):
            gradient = ops.ensure_shape(gradient, value.shape)
        if value in self.totals:
            gradient = ops.map_tensors(ops.add, self.totals[value], gradient)
        self.totals[value] = gradient

    def carry_back(self) -> None:
        for node, pull_back in reversed(self.tape.steps):
            if any(output in self.totals for output in node.outputs):
                with current_builder().at(node.source):
                    pull_back(self)


def _check_types(node: Node, active: Set[Value]) -> None:
    for value in active & {*node.inputs, *node.outputs}:
        if isinstance(value.type, OptionalType):
            raise refusal(node, NoGradient("optional values are not differentiated"))
        if is_complex(tensor_type(value.type).dtype):
            raise refusal(node, NoGradient("complex values are not differentiated"))


def _record_plain(node: Node, tape: Tape) -> tuple[Sequence[Value], PullBack]:
    """An exact copy: calling the op could simplify it into one that its rule is not for."""
    copy = current_builder().copy(node, [tape.new(x) for x in node.inputs])
    return copy.outputs, partial(_apply_rule, node, copy)


def _apply_rule(node: Node, copy: Node, gradients: Gradients) -> None:
    rule = node.op.grad or NoGradient("it declares no rule")
    if isinstance(rule, NoGradient):
        raise refusal(node, rule)
    g = tuple(map(gradients.of, node.outputs))
    ends = (g, copy.outputs) if node.returns_tuple else (g[0], copy.outputs[0])
    result = rule(*ends, *copy.inputs, **node.attrs)
    results = result if isinstance(result, tuple | list) else [result]
    broadcasts = node.op.elementwise
    for old, x, gradient in zip(node.inputs, copy.inputs, results, strict=True):
        if gradient is None or old not in gradients.tape.active:
            continue
        if isinstance(gradient, NoGradient):
            raise refusal(node, gradient)
        if callable(gradient):
            gradients.totals[old] = gradient(gradients.of(old))
        elif broadcasts and any(other is not x and other.shape != () for other in copy.inputs):
            gradients.add(old, ops.unbroadcast(gradient, x))
        else:
            gradients.add(old, gradient)
