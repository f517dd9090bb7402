"""Turning a graph's nodes into steps. Each result gets a buffer of its own, to be assigned later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from graphferry.errors import BAD_DATA, BUGS, at_node
from graphferry.graph import Graph, Node, Op, TensorType, Type, Value
from graphferry.graph.interpreter import last_uses
from graphferry.runtime.schedule.shapes import ROW_OPS, folded, is_elementwise, result_shapes
from graphferry.runtime.schedule.sizes import SizeTable
from graphferry.runtime.schedule.steps import (
    MOST_ELEMENTS,
    Buffer,
    Cell,
    Operand,
    Step,
    View,
    fits_buffer,
)

F = TypeVar("F", bound=Callable[..., Any])
RULES: dict[Op, Callable[..., Any]] = {}
"""`rule(scheduler, node, *operands)` adds a node's steps and gives its results, or None to decline."""
_TAKES_CELLS: set[Op] = set()


def schedules(*ops: Op, takes_cells: bool = False) -> Callable[[F], F]:
    """Register a rule. Unless it `takes_cells`, all its operands are views."""

    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(ops, rule))
        _TAKES_CELLS.update(ops if takes_cells else ())
        return rule

    return register


def new_operand(type: Type) -> Operand:
    return View.new(type.dtype, type.shape) if fits_buffer(type) else Cell()  # type: ignore[union-attr, arg-type]


class Scheduler:
    def __init__(self, sizes: SizeTable, pads_in_place: bool) -> None:
        self.sizes = sizes
        self.pads_in_place = pads_in_place
        """Whether a layer should write its result inside the padding that the next one needs."""
        self.steps: list[Step] = []
        self.owned: set[Value] = set()
        """The lists that nothing else refers to, and the variables of loops."""
        self.node: Node | None = None
        self._operands: dict[Value, Operand] = {}
        self._aliases: Counter[Buffer] = Counter()
        self._finished: Sequence[Value] = ()

    def operand(self, value: Value) -> Operand:
        if not value.is_constant:
            return self._operands[value]
        return View.of(value.known, None, value) if fits_buffer(value.type) else Cell(value.known)

    def add(
        self,
        kernel: Op | str,
        reads: Sequence[Operand],
        writes: Sequence[Operand],
        attrs: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> None:
        self.steps.append(Step(kernel, tuple(reads), tuple(writes), self.node, attrs or {}, **more))

    def move(self, source: Operand, target: Operand) -> None:
        if source is not target:
            is_copy = isinstance(source, View) and isinstance(target, View)
            is_copy = is_copy and source.shape == target.shape  # type: ignore[union-attr]
            self.add("copy" if is_copy else "move", [source], [target])

    def contiguous(self, view: View) -> View:
        if view.is_contiguous:
            return view
        self.move(view, packed := View.new(view.dtype, view.shape))
        return packed

    def results(self, node: Node, operands: Sequence[View]) -> list[View] | None:
        """New views for the outputs of `node`, if their shapes can be told."""
        if (shapes := result_shapes(node, operands, self.sizes)) is None:
            return None
        return [View.new(y.dtype, shape) for y, shape in zip(node.outputs, shapes, strict=True)]

    def unread_outputs(self) -> set[Value]:
        return {value for value in self._finished if value.node is self.node}

    def is_last_reader(self, value: Value) -> bool:
        """Whether nothing after the current node reads `value`, under any name."""
        if value not in self._finished:
            return False
        operand = self._operands[value]
        return not isinstance(operand, View) or self._aliases[operand.buffer] == 1

    def may_consume(self, value: Value) -> bool:
        """Whether the current node may change a list, or a loop's variable, in place."""
        if value not in self.owned or not self.is_last_reader(value):
            return False
        return isinstance(self._operands[value], View) or not isinstance(value.type, TensorType)

    @contextmanager
    def adding_to(self, steps: list[Step]) -> Iterator[None]:
        outer, self.steps = self.steps, steps
        yield
        self.steps = outer

    def block(self, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        """Add the steps of `graph`, and give its outputs. Only `owned` inputs may be changed."""
        outer = self.node, self._finished
        self._bind(graph.inputs, inputs)
        for node, finished in zip(graph.nodes, last_uses(graph), strict=True):
            self.node, self._finished = node, finished
            try:
                self._bind(node.outputs, self._schedule(node))
            except (*BAD_DATA, *BUGS) as error:
                raise at_node(*node.origin, error) from error
            for value in finished:
                if isinstance(operand := self._unbind(value), Cell) and value.node is not None:
                    self.add("release", [], [operand])
        outputs = [self.operand(value) for value in graph.outputs]
        for value in self._operands.keys() & {*graph.inputs, *graph.outputs}:
            self._unbind(value)
        self.node, self._finished = outer
        return outputs

    def _bind(self, values: Sequence[Value], operands: Sequence[Operand]) -> None:
        self._operands.update(zip(values, operands, strict=True))
        self._aliases.update(x.buffer for x in operands if isinstance(x, View))

    def _unbind(self, value: Value) -> Operand:
        if isinstance(operand := self._operands.pop(value), View):
            self._aliases[operand.buffer] -= 1
            if not self._aliases[operand.buffer]:
                del self._aliases[operand.buffer]
        return operand

    def _schedule(self, node: Node) -> Sequence[Operand]:
        operands: list[Any] = [self.operand(value) for value in node.inputs]
        has_views = all(isinstance(x, View) for x in operands)
        with np.errstate(all="ignore"):
            if has_views and (entries := folded(node, operands)):
                return [entries]
        before, results = len(self.steps), self._add_own_steps(node, operands, has_views)
        if results is not None and (node.subgraphs or not any(map(_is_huge, results))):
            return results
        del self.steps[before:]
        if not all(isinstance(y.type, TensorType) for y in node.outputs):
            self.owned.difference_update(node.inputs)
        self.add("call", operands, results := [new_operand(y.type) for y in node.outputs])
        return results

    def _add_own_steps(
        self, node: Node, operands: list[Any], has_views: bool
    ) -> Sequence[Operand] | None:
        rule = RULES.get(node.op) if has_views or node.op in _TAKES_CELLS else None
        if rule and (found := rule(self, node, *operands)) is not None:
            return [found] if isinstance(found, Operand) else found
        # Fused ops have steps only in the forms that their rules accept.
        is_plain = has_views and (node.op.kernel or not rule)
        if not is_plain or (views := self.results(node, operands)) is None:
            return None
        in_place = len(views) == 1 and (is_elementwise(node.op) or node.op in ROW_OPS)
        self.add(node.op, operands, views, node.attrs, may_overwrite=in_place)
        return views


def _is_huge(operand: Operand) -> bool:
    return isinstance(operand, View) and operand.size > MOST_ELEMENTS
