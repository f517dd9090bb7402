"""Which open sizes are sure to be equal, and what the entries of shape vectors are in terms of them.

A file's labels only describe, so they play no part here. Each open size of each input gets a symbol
of its own, and so does each size that a node computes in a way that is not followed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import BAD_DATA, GraphFerryError
from graphferry.graph import Graph, Node, Op, TensorType, Value
from graphferry.graph.core import Partial
from graphferry.graph.dtypes import BOOL, INT32, INT64, Array
from graphferry.graph.labels import with_labels
from graphferry.graph.rewrite import decomposed
from graphferry.graph.types import static_size, unlabelled

_MOST_ENTRIES = 64
_MOST_SCALE, _MOST_OFFSET = 64, 2**20
"""Arithmetic on a size is followed only this far, so that it can be taken not to overflow."""


@dataclass(frozen=True)
class Open:
    """`scale * symbol + offset`."""

    symbol: int
    scale: int = 1
    offset: int = 0


Size = int | Open
Dims = tuple[Size, ...]


def plus(a: Size, b: Size) -> Size | None:
    """`None` stands for a result that has no such form, here and below."""
    if isinstance(a, int):
        return a + b if isinstance(b, int) else _linear(b.symbol, b.scale, b.offset + a)
    if isinstance(b, int):
        return plus(b, a)
    is_alike = a.symbol == b.symbol
    return _linear(a.symbol, a.scale + b.scale, a.offset + b.offset) if is_alike else None


def times(a: Size, b: Size) -> Size | None:
    if isinstance(a, int):
        return a * b if isinstance(b, int) else _linear(b.symbol, a * b.scale, a * b.offset)
    return times(b, a) if isinstance(b, int) else None


def minus(a: Size, b: Size, factor: int = 1) -> Size | None:
    """`a - factor * b`."""
    return None if (negated := times(-factor, b)) is None else plus(a, negated)


def _linear(symbol: int, scale: int, offset: int) -> Size | None:
    if scale == 0:
        return offset
    is_modest = abs(scale) <= _MOST_SCALE and abs(offset) <= _MOST_OFFSET
    return Open(symbol, scale, offset) if is_modest else None


class Sizes:
    """The sizes of every tensor of a graph and of its subgraphs."""

    def __init__(self, graph: Graph) -> None:
        self._origins: list[tuple[Value, int] | None] = []
        """By symbol, the first tensor and axis of that size. `None` is for any other integer."""
        self._dims: dict[Value, Dims | None] = {}
        self._entries: dict[Value, Array | None] = {}
        self._parts: dict[Size, frozenset[Size]] = {}
        """For a size that is the broadcast of several others, those."""
        for x in graph.inputs:
            self._record(x)
        self._visit(graph)

    def dims(self, x: Value) -> Dims | None:
        """The shape of `x`, if it is a tensor of known rank."""
        shape: Any = getattr(x.type, "shape", None)
        return shape if x.is_constant else self._dims.get(x)

    def entries(self, x: Value) -> Array | None:
        """The contents of a few integers or bools, each a `Size` or `None`, if any is known."""
        if x.known is not None and _is_small(x):
            return x.known.astype(object)
        return self._entries.get(x)

    def origin(self, size: Size | None) -> tuple[Value, int] | None:
        """The tensor and axis from which an open `size` can be read without arithmetic."""
        if isinstance(size, Open) and size == Open(size.symbol):
            return self._origins[size.symbol]
        return None

    def least(self, size: Size | None) -> float:
        """A lower bound."""
        if isinstance(size, Open):
            return size.offset if size.scale > 0 and self._origins[size.symbol] else -math.inf
        return -math.inf if size is None else size

    def _fresh(self, origin: tuple[Value, int] | None) -> Open:
        self._origins.append(origin)
        return Open(len(self._origins) - 1)

    def _record(self, x: Value, found: Sequence[Size | None] | None = None) -> None:
        """Give `x` the sizes that were `found`, and new symbols for the rest."""
        if not isinstance(x.type, TensorType) or x.shape is None:
            return
        if found is None or len(found) != x.rank:
            found = [None] * x.ndim
        sizes = [other if n is None else n for n, other in zip(x.shape, found, strict=True)]
        self._dims[x] = tuple(
            self._fresh((x, axis)) if n is None else n for axis, n in enumerate(sizes)
        )

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            found: Sequence[Any] = ()
            if node.subgraphs:
                found = self._through_regions(node)
            elif any(None in (getattr(y.type, "shape", None) or ()) for y in node.outputs):
                found = self._result_dims(node)
            for y, dims in zip_longest(node.outputs, found):
                self._record(y, dims)
            if len(node.outputs) == 1 and _is_small(node.outputs[0]):
                self._entries[node.outputs[0]] = self._result_entries(node)

    def _result_dims(self, node: Node) -> Sequence[Sequence[Size | None] | None]:
        op, given = node.op, [self.dims(x) for x in node.inputs]
        if op.is_judged_by_parts and not op.elementwise:
            return self._through_decomposition(node)
        if op is ops.reshape:
            return [self._reshaped(given[0], self._sizes_in(node.inputs[1]))]
        if op is ops.conv_transpose:
            return [self._sizes_in(node.inputs[2])]
        shapes: list[Any] = given
        if op is ops.broadcast_to:
            shapes = [given[0], self._sizes_in(node.inputs[1])]
        if None in shapes:
            return ()
        if op.elementwise or op is ops.broadcast_to:
            return [self._broadcast(node.outputs[0], shapes)]
        if op is ops.matmul and min(map(len, shapes)) > 1:
            a, b = shapes
            return [self._broadcast(node.outputs[0], [(*a[:-1], 1), (*b[:-2], 1, b[-1])])]
        # The type rules of these give back a huge size only where they would give back any.
        is_faithful = op.moves or op.along is not None or op in (ops.matmul, ops.arange)
        return self._probed(node) if is_faithful else ()

    def _sizes_in(self, shape: Value) -> list[Size | None] | None:
        """The entries of `shape` that are constants or cannot be negative."""
        if (entries := self.entries(shape)) is None:
            return None
        return [n if isinstance(n, int) or self.least(n) >= 0 else None for n in entries.flat]

    def _reshaped(self, old: Dims | None, new: list[Any] | None) -> list[Any] | None:
        if new is None or -1 not in new:
            return new
        rest, others = None, [n for n in new if n != -1]
        if old is not None and None not in others and 0 not in (*old, *others):
            had, has = (Counter(n for n in ns if isinstance(n, Open)) for ns in (old, others))
            total, part = (math.prod(n for n in ns if isinstance(n, int)) for ns in (old, others))
            # Beside a size that may be 0, an open size that is left over might be dropped too.
            if part > 0 and total % part == 0 and (had == has or (had.total(), has) == (1, {})):
                rest = times(total // part, next(iter(had - has), 1))
        return [rest if n == -1 else n for n in new]

    def _broadcast(self, y: Value, shapes: Sequence[Sequence[Any]]) -> list[Size | None]:
        """Any open size may be 1, so two that meet make a third, which then covers both."""
        result: list[Size | None] = []
        for axis in range(-(y.rank or 0), 0):
            sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
            fixed = [n for n in sizes if isinstance(n, int)]
            if fixed or None in sizes or len(sizes) < 2:
                result.append(
                    fixed[0] if fixed else None if None in sizes else next(iter(sizes), 1)
                )
                continue
            parts = frozenset().union(*(self._parts.get(n, {n}) for n in sizes))
            if (size := next((n for n in sizes if self._parts.get(n) == parts), None)) is None:
                self._parts[size := self._fresh((y, axis % y.ndim))] = parts
            result.append(size)
        return result

    def _probed(self, node: Node) -> list[list[Size | None]]:
        """The sizes that `graph.labels` carries through `node`, given our symbols as labels."""
        sizes: dict[Any, Size] = {}

        def label(size: Any) -> Any:
            if not isinstance(size, Open):
                return size
            sizes[repr(size)] = size
            return repr(size)

        def labelled(x: Value) -> Value:
            if x.known is not None:
                return x
            y = Value(TensorType(x.dtype, list(map(label, self.dims(x) or ()))), scope=x.scope)
            if x.dtype != BOOL and (entries := self._sizes_in(x)):
                every = np.array(list(map(label, entries)), object).reshape(
                    [n or 0 for n in x.dims]
                )
                mask = np.reshape([isinstance(n, int) for n in entries], every.shape)
                numbers = np.where(mask, every, 1).astype(INT64)
                y.partial = Partial(numbers, mask, np.where(mask, np.array(None), every))
            return y

        types = [unlabelled(y.type) for y in node.outputs]
        found: Any = with_labels(node.op, list(map(labelled, node.inputs)), node.attrs, types)
        return [list(map(sizes.get, type.dim_names or ())) for type in found]

    def _through_decomposition(self, node: Node) -> Sequence[Sequence[Size | None] | None]:
        if (parts := decomposed(node)) is None:
            return ()
        (definition, operands), outer = parts, len(self._origins)
        self._enter(definition.inputs, operands)
        self._visit(definition)
        return [self._outer_dims(y, outer) for y in definition.outputs]

    def _enter(self, inner: Sequence[Value], outer: Sequence[Value]) -> None:
        for x, given in zip(inner, outer, strict=True):
            self._record(x, self.dims(given))
            self._entries[x] = self.entries(given)

    def _outer_dims(self, y: Value, outer: int) -> list[Size | None]:
        """The sizes of `y` that have a meaning where only the first `outer` symbols do."""
        return [n if isinstance(n, int) or n.symbol < outer else None for n in self.dims(y) or ()]

    def _through_regions(self, node: Node) -> Sequence[Sequence[Size | None]]:
        """A loop's state is taken to keep its sizes, less each that a step turns out to change."""
        if not (regions := node.regions):
            for graph in node.subgraphs:
                for x in graph.inputs:
                    self._record(x)
                self._visit(graph)
            return ()
        outer, bodies = len(self._origins), [r.graph for r in regions if not r.is_condition]
        state = [self._outer_dims(x, outer) for x in regions[0].initial(node.inputs)]
        while True:
            for region in regions:
                given = dict(zip(region.graph.inputs, region.arguments(node.inputs), strict=True))
                for x in region.graph.inputs[: region.first_capture]:
                    is_row = x in region.graph.inputs[region.sliced]
                    self._record(x, (self.dims(given[x]) or ())[1:] if is_row else None)
                for x, dims in zip(region.state, state, strict=True):
                    self._record(x, dims)
                self._enter(region.captured, region.captures(node.inputs))
                self._visit(region.graph)
            results = [[self._outer_dims(y, outer) for y in body.outputs] for body in bodies]
            kept = list(map(_common, state, results[0]))
            if kept == state:
                break
            state = kept
        if node.op is ops.if_op:
            return list(map(_common, *results))
        # With no steps, the open sizes of a row are lost.
        steps = (self._sizes_in(node.inputs[0]) or [None])[0]
        steps = steps if self.least(steps) >= 0 else None
        return [*state, *([steps, *[None] * len(row)] for row in results[0][len(state) :])]

    def _result_entries(self, node: Node) -> Array | None:
        op = node.op
        if op is ops.shape_of:
            return np.array(self.dims(node.inputs[0]), object) if node.inputs[0].rank else None
        carried = range(len(node.inputs)) if op.elementwise else op.moved(len(node.inputs))
        operands: list[Any] = [self.entries(x) for x in node.inputs]
        if all(operands[p] is None or node.inputs[p].known is not None for p in carried):
            return None
        for p, x in enumerate(node.inputs):
            if not (_is_small(x) if p in carried else x.known is not None):
                return None
            if p not in carried:
                operands[p] = x.known
            elif operands[p] is None:
                operands[p] = np.full(self.dims(x), None)  # type: ignore[type-var]
        if op.moves:
            # It may fail, in a branch that never runs.
            with suppress(GraphFerryError, *BAD_DATA):
                return np.array(op.kernel(*operands, **node.attrs), object)
            return None
        compute = np.frompyfunc(lambda *row: self._computed(node, row), len(operands), 1)
        return np.array(compute(*operands), object)

    def _computed(self, node: Node, operands: Sequence[Any]) -> Size | None:
        """One entry of an elementwise result. One that is not followed gets a symbol."""
        op, dtype = node.op, node.outputs[0].dtype
        if op is ops.select:
            test, a, b = operands
            return (a if test else b) if isinstance(test, int) else a if a == b else None
        if None in operands or op not in SIZE_ARITHMETIC:
            return None
        result = None
        if all(isinstance(n, int) for n in operands):
            arrays = map(np.array, operands, (x.dtype for x in node.inputs))
            with suppress(GraphFerryError, *BAD_DATA), np.errstate(all="ignore"):
                result = op.kernel(*arrays, **node.attrs).item()
        elif op in _LINEAR:
            result = _LINEAR[op](*operands)
        elif all(isinstance(n, int) or self._origins[n.symbol] for n in operands):
            result = self._by_order(op, dtype, *operands)
        return self._fresh(None) if result is None and dtype != BOOL else result

    def _by_order(self, op: Op, dtype: Any, a: Any, b: Any = 0) -> Size | None:
        """What follows from sizes not being negative."""
        above, below = self.least(minus(a, b)), self.least(minus(b, a))
        if op is ops.cast:
            return None if dtype == BOOL else a
        if op in (ops.maximum, ops.minimum) and max(above, below) >= 0:
            return a if (above >= 0) == (op is ops.maximum) else b
        if op in (ops.divide, ops.floor_div) and isinstance(b, int) and b > 0:
            is_exact = a.scale % b == a.offset % b == 0
            return Open(a.symbol, a.scale // b, a.offset // b) if is_exact else None
        if dtype == BOOL:
            signs = [sign for sign in (-1, 0, 1) if above <= sign and below <= -sign]
            signs = signs or [1 if above > 0 else -1]
            answers = {bool(op.kernel(np.array(sign), np.array(0))) for sign in signs}
            return answers.pop() if len(answers) == 1 else None
        return None


_LINEAR: dict[Op, Callable[..., Size | None]] = {
    ops.add: plus,
    ops.subtract: minus,
    ops.multiply: times,
    ops.neg: lambda a: times(-1, a),
}
SIZE_ARITHMETIC = {
    *(*_LINEAR, ops.cast, ops.select, ops.maximum, ops.minimum),
    *(ops.divide, ops.floor_div, ops.floor_mod, ops.boolean_and, ops.boolean_or, ops.boolean_not),
    *(ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal),
}
"""The elementwise ops that entries are followed through."""


def _is_small(x: Value) -> bool:
    if not isinstance(x.type, TensorType) or x.dtype not in (INT32, INT64, BOOL):
        return False
    return 0 < (static_size(x.shape) or 0) <= _MOST_ENTRIES


def _common(a: Sequence[Size | None], b: Sequence[Size | None]) -> list[Size | None]:
    if len(a) != len(b):
        return []
    return [m if m == n else None for m, n in zip(a, b, strict=True)]
