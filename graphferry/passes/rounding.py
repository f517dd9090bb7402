"""Finding where a rewrite may change how floats are rounded.

Regrouping sums and products changes only the last bit of a result. But at a tie that bit decides a
floor, a comparison or a quantisation level, and ties are common in data such as pixels. So every
rewrite that regroups, in the runtime or an exporter, asks `Rounding` first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import Array, is_complex
from graphferry.graph.rewrite import decomposed
from graphferry.passes.activity import is_continuous

ARITHMETIC = (ops.add, ops.subtract, ops.multiply, ops.divide)
PRODUCTS = (ops.conv, ops.conv_transpose, ops.matmul)

_IGNORING_LAST_BITS = {
    *(ops.shape_of, ops.is_nan, ops.is_inf, ops.check),
    *(ops.sequence_length, ops.optional_has_value),
}
_ORDERINGS = (ops.less, ops.less_equal, ops.greater, ops.greater_equal)
_EXACT_WEIGHT_BITS = 12
"""Weights that are whole multiples of one step, in this many bits, leave float32 room for the sum."""
_MOST_BRANCH_DEPTH = 6


class Rounding:
    """The values of a graph, and of its subgraphs, that must keep their last bit.

    They are those that reach a discontinuous op, and the scaled or shifted results of a filter
    whose sums are exact. The search stops at a layer with trained weights: its result depends on
    the order of its sums, so no two runtimes agree on its last bits anyway. That is what lets the
    batch norms of a network be folded although it ends in an argmax.
    """

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Hashable, list[Any]] = defaultdict(list)
        self._pending: list[Hashable] = []
        self._filtered: set[Value] = set()
        self._fixed: set[Hashable] = set()
        self._link(graph)
        while self._pending:
            if (value := self._pending.pop()) not in self._fixed:
                self._fixed.add(value)
                self._pending += self._sources[value]

    def may_change(self, node: Node) -> bool:
        """Whether `node` may be regrouped with the nodes that make its inputs."""
        return self._fixed.isdisjoint((*node.inputs, *node.outputs))

    def _link(self, graph: Graph) -> None:
        """Note what each value is computed from, and where the search starts."""
        harmless = _harmless_tests(graph)
        for node in graph.nodes:
            inputs = [x for x in node.inputs if is_continuous(x) and not x.is_constant]
            if node.subgraphs:
                self._link_control_flow(node, inputs)
            elif not inputs or node.op in _IGNORING_LAST_BITS or node in harmless:
                continue
            elif node.op.is_judged_by_parts:
                self._link_definition(node)
            elif _is_discontinuous(node):
                self._pending += inputs
            elif not is_trained_layer(node):
                for y in node.outputs:
                    self._sources[y] += inputs
                self._note_exact_result(node)

    def _note_exact_result(self, node: Node) -> None:
        y, follows_filter = node.outputs[0], not self._filtered.isdisjoint(node.inputs)
        is_filter = node.op in PRODUCTS and any(w.is_constant for w in node.inputs[:2])
        if is_filter or (follows_filter and node.op.moves):
            self._filtered.add(y)
        elif follows_filter and node.op in ARITHMETIC:
            self._filtered.add(y)
            self._pending.append(y)
        elif rounds_by_offset(node):
            self._pending.append(y)

    def _link_control_flow(self, node: Node, inputs: list[Value]) -> None:
        """Any value that enters the node or a subgraph may come out as any other."""
        self._sources[node] += inputs
        for y in filter(is_continuous, node.outputs):
            self._sources[y].append(node)
        for graph in node.subgraphs:
            self._link(graph)
            self._sources[node] += [y for y in graph.outputs if not y.is_constant]
            for x in graph.inputs:
                self._sources[x].append(node)

    def _link_definition(self, node: Node) -> None:
        if (parts := decomposed(node)) is None:
            self._pending += node.inputs
            return
        definition, operands = parts
        for inner, outer in zip(definition.inputs, operands, strict=True):
            self._sources[inner].append(outer)
        self._link(definition)
        for outer, inner in zip(node.outputs, definition.outputs, strict=True):
            if not inner.is_constant:
                self._sources[outer].append(inner)


def is_trained_layer(node: Node) -> bool:
    """Whether it is a product with constant weights whose sums are rounded on the way."""
    if node.op not in PRODUCTS:
        return False
    stored = map(_stored_factors, node.inputs[:2])
    return any(w.is_constant and not sums_exactly(w.known) for w in stored)


def _stored_factors(w: Value) -> Value:
    """What decides the digits of narrow weights: the floats behind a cast, or the levels' scales."""
    while w.node is not None and (w.node.op is ops.cast or w.node.op.moves == (0,)):
        if not all(setting.is_constant for setting in w.node.inputs[1:]):
            break
        w = w.node.inputs[0]
    node = w.made_by(ops.dequantize)
    if node and all(x.is_constant for x in node.inputs):
        return ops.constant(node.inputs[1].known.ravel())
    return w


def rounds_by_offset(node: Node) -> bool:
    """Whether it adds a constant so large that digits are dropped, as `x + 2**23 - 2**23` does.

    An attention mask is not one: it is a matrix, and zero in places.
    """
    if node.op not in (ops.add, ops.subtract):
        return False
    offsets = (np.abs(x.known) for x in node.inputs if x.is_constant and x.known.size)
    return any(
        offset.min() >= 2**9 or (offset.squeeze().ndim == 1 and float(offset.max()) >= 2**20)
        for offset in offsets
    )


def sums_exactly(weights: Array) -> bool:
    """Whether small whole inputs give the same sums in any order, as with a box or Sobel filter."""
    if weights.size == 0 or (weights.ndim > 1 and weights.size == weights.shape[-1]):
        return True
    if is_complex(weights.dtype):
        return False
    # The first few settle it for trained weights, which may be very many.
    for part in (weights.flat[:64], weights):
        wide = np.abs(part.astype(np.float64))
        steps = np.ldexp(wide, _EXACT_WEIGHT_BITS - np.frexp(wide.max())[1])
        if not np.array_equal(steps, np.rint(steps)):
            return False
    return True


def _is_discontinuous(node: Node) -> bool:
    if node.op.discontinuous or not all(map(is_continuous, node.outputs)):
        return True
    return node.op is ops.cast and node.outputs[0].dtype.itemsize == 1


def _harmless_tests(graph: Graph) -> set[Node]:
    """The comparisons of activation functions and their gradients.

    One kind only chooses between branches that meet at the threshold, as in PReLU. The other only
    masks a tensor by the result of a trained layer, which has no agreed last bit.
    """
    readers = graph.readers()
    trained: set[Value] = set()
    for node in graph.nodes:
        carries = node.op in ARITHMETIC or node.op.moves
        if (carries and not trained.isdisjoint(node.inputs)) or is_trained_layer(node):
            trained.update(node.outputs)

    def only_feeds(test: Node, accepts: Callable[[Node], bool]) -> bool:
        return test.outputs[0] not in graph.outputs and all(map(accepts, readers[test.outputs[0]]))

    def masks(node: Node) -> bool:
        return only_feeds(node, _is_mask) if node.op is ops.boolean_and else _is_mask(node)

    tests = (
        node for node in graph.nodes if node.op in _ORDERINGS and is_continuous(node.inputs[0])
    )
    return {
        test
        for test in tests
        if only_feeds(test, _branches_meet)
        or (not trained.isdisjoint(test.inputs) and only_feeds(test, masks))
    }


def _is_mask(node: Node) -> bool:
    """Whether it chooses between a tensor and zero."""
    return node.op is ops.select and any(
        x.is_constant and not x.known.any() for x in node.inputs[1:]
    )


def _branches_meet(select: Node) -> bool:
    test, *branches = select.inputs
    if select.op is not ops.select or test.node is None or test.node.op not in _ORDERINGS:
        return False
    x, threshold = sorted(test.node.inputs, key=lambda operand: operand.is_constant)

    with np.errstate(all="ignore"):
        a, b = (_at_threshold(y, x, threshold, _MOST_BRANCH_DEPTH) for y in branches)
    return threshold.is_constant and a is not None and b is not None and bool(np.all(a == b))


def _at_threshold(y: Value, x: Value, threshold: Value, depth: int) -> Any:
    if y is x or y.is_constant:
        return threshold.known if y is x else y.known
    if not depth or y.node is None or not y.node.op.elementwise:
        return None
    args = [_at_threshold(operand, x, threshold, depth - 1) for operand in y.node.inputs]
    if any(arg is None for arg in args):
        return None
    return np.asarray(y.node.op.function(*args, **y.node.attrs))
