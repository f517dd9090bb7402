"""Collecting the nodes that op calls make into a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from graphferry.errors import BAD_DATA, BUGS, GraphFerryError, at_node
from graphferry.graph.core import ACTIVE, Graph, Node, Source, Value
from graphferry.graph.types import Type, unlabelled
from graphferry.limits import check_limit

if TYPE_CHECKING:
    from graphferry.graph.op import Op


@dataclass(slots=True)
class ConstantBudget:
    """The bytes of constants made for a graph and its subgraphs, as charged against the limits."""

    expanded: int = 0
    folded: int = 0


class Builder:
    """Inside `with Builder() as builder:`, calling an op adds a node to `builder`.

    `expands` chooses the ops without a kernel to replace by their decompositions, and `decomposes`
    those with one. `folds_weights` lets weights be folded like other constants, and
    `decompresses` those that are stored narrow too. `eager` computes every op at once, in place of
    adding a node.
    """

    def __init__(
        self,
        *,
        expands: Callable[[Op], bool] = lambda op: False,
        decomposes: Callable[[Op], bool] = lambda op: False,
        folds_weights: bool = False,
        decompresses: bool = False,
        eager: bool = False,
    ) -> None:
        self.expands, self.decomposes = expands, decomposes
        self.folds_weights, self.decompresses = folds_weights, decompresses
        self.eager = eager
        self.source = Source()
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.captures: dict[Value, Value] = {}
        self.fixed_weights: set[str] = set()
        self.names: dict[str, Value] = {}
        """Those that the models called in it gave to their tensors."""
        self._parent: Builder | None = None
        self._depth = 0
        self.budget = ConstantBudget()
        self._tracings: Counter[Source] | None = None
        # Values point at this, not at the builder, so that they keep no dead nodes alive.
        self._scope = object()

    def __enter__(self) -> Builder:
        self._token = ACTIVE.set(self)
        self._float_errors = np.errstate(all="ignore")
        self._float_errors.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._float_errors.__exit__(*exception)
        ACTIVE.reset(self._token)

    def replaces(self, op: Op) -> bool:
        """Whether calling `op` here gives its decomposition in place of a node."""
        if op.kernel is None:
            return self.eager or self.expands(op)
        return op.decomposition is not None and self.decomposes(op)

    def child(self) -> Builder:
        """A builder for a subgraph, which captures the values of this one that it uses."""
        child = Builder(
            expands=self.expands, decomposes=self.decomposes, folds_weights=self.folds_weights
        )
        child._parent, child._depth, child.source = self, self._depth + 1, self.source
        check_limit("nesting_depth", child._depth, "the nesting of conditionals and loops")
        child.budget, child._tracings = self.budget, self._tracings
        child.fixed_weights, child.decompresses = self.fixed_weights, self.decompresses
        return child

    def fix_weights_of(self, value: Value) -> None:
        """Record the weights from which the known contents of `value` were computed."""
        pending, seen = [value], set()
        while pending:
            if (value := pending.pop()) in seen or value.known is None:
                continue
            seen.add(value)
            if value.is_constant:
                self.fixed_weights.update([value.name] if value.name and value.is_weight else [])
            elif value.node is not None:
                pending += value.node.inputs
            else:
                pending += self._captured_as(value)

    def _captured_as(self, value: Value) -> list[Value]:
        found = [outer for outer, inner in self.captures.items() if inner is value]
        return found or (self._parent._captured_as(value) if self._parent else [])

    def count_tracing(self) -> None:
        """A loop's body is traced until its types settle, which nesting makes exponential."""
        if self._tracings is None:
            self._tracings = Counter()
        self._tracings[self.source] += 1
        check_limit("retracings", self._tracings[self.source], "the work on deeply nested loops")

    @contextmanager
    def at(self, source: Source) -> Iterator[None]:
        """Credit the nodes made in the block, and blame its errors, to `source`."""
        outer, self.source = self.source, source
        try:
            yield
        except (GraphFerryError, *BAD_DATA, *BUGS) as error:
            if not source.op_type:
                raise
            raise at_node(*source, error) from error
        finally:
            self.source = outer

    def holds(self, value: Value) -> bool:
        """Whether `value` is an input or a result of this graph, rather than of one around it."""
        return value.scope is self._scope

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Add the nodes made in the block to the enclosing graph, before this one's own node."""
        assert self._parent is not None
        token = ACTIVE.set(self._parent)
        try:
            with self._parent.at(self.source):
                yield
        finally:
            ACTIVE.reset(token)

    def input(self, type: Type) -> Value:
        self.inputs.append(Value(type, scope=self._scope))
        return self.inputs[-1]

    def local(self, value: Value) -> Value:
        """`value` as this graph sees it."""
        if value.scope is self._scope or value.scope is None:
            return value
        if self._parent is None:
            raise GraphFerryError(f"{value} belongs to another graph")
        outer = self._parent.local(value)
        if outer not in self.captures:
            self.captures[outer] = Value(
                outer.type, scope=self._scope, known=outer.known, partial=outer.partial
            )
        return self.captures[outer]

    def add(
        self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], types: Sequence[Type]
    ) -> Node:
        node = Node(op, tuple([self.local(value) for value in inputs]), attrs, self.source)
        node.outputs = tuple([Value(type, ref(node), self._scope) for type in types])
        self.nodes.append(node)
        check_limit("nodes", len(self.nodes), "the number of nodes")
        return node

    def copy(self, node: Node, inputs: Sequence[Value]) -> Node:
        """`node` as it is, with nothing inferred or simplified, on `inputs` of the same types."""
        new = self.add(node.op, inputs, node.attrs, [value.type for value in node.outputs])
        new.returns_tuple, new.has_effect = node.returns_tuple, node.has_effect
        new.is_random = node.is_random
        for old, value in zip(node.outputs, new.outputs, strict=True):
            value.known, value.partial = old.known, old.partial
        return new

    def finish(self, outputs: Sequence[Value], names: Mapping[str, Value] | None = None) -> Graph:
        """The graph of `outputs`, less dead nodes. Live captures follow the declared inputs."""
        results = tuple(self.local(output) for output in outputs)
        live = {*results, *self.inputs}
        nodes = []
        for node in reversed(self.nodes):
            if node.has_effect or not live.isdisjoint(node.outputs):
                nodes.append(node)
                live.update(node.inputs, node.outputs)
        self.captures = {outer: inner for outer, inner in self.captures.items() if inner in live}
        return Graph(
            (*self.inputs, *self.captures.values()),
            tuple(reversed(nodes)),
            results,
            {name: value for name, value in (names or {}).items() if value in live},
            frozenset(() if self._parent else self.fixed_weights),
        )


def current_builder() -> Builder:
    builder = ACTIVE.get()
    if builder is None:
        raise GraphFerryError("traced values can only be used inside the function given to trace")
    return builder


def count_expansion(size: int) -> None:
    """Call before a short form in a file becomes a constant of `size` bytes."""
    if (builder := ACTIVE.get()) is not None:
        builder.budget.expanded += size
        check_limit("constant_bytes", builder.budget.expanded, "the sum of expanded constants")


def subgraph(
    function: Callable[..., Sequence[Value]], types: Sequence[Type] = ()
) -> tuple[Graph, list[Value]]:
    """Trace `function` on inputs of `types`; also return the outer values that it captures."""
    with current_builder().child() as builder:
        builder.count_tracing()
        graph = builder.finish(function(*(builder.input(unlabelled(type)) for type in types)))
    return graph, list(builder.captures)
