"""Working back from the values wanted in a tensor to the inputs that give them.

This passes through ops that only move elements, and through elementwise ops that have an inverse.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Op, TensorType, Value
from graphferry.graph.dtypes import Array, DType, is_float, is_integer
from graphferry.graph.interpreter import Runner, compute, run_node

Inverse = Callable[..., Any]
_INVERSES: dict[Op, dict[int, Inverse]] = {
    **{
        op: {0: lambda y, *_, **__: y}
        for op in (
            *(ops.cast, ops.abs, ops.relu, ops.clip),
            *(ops.rint, ops.floor, ops.ceil, ops.string_lower, ops.string_upper, ops.string_strip),
        )
    },
    **{op: dict.fromkeys((0, 1), lambda y, _: y) for op in (ops.maximum, ops.minimum)},
    ops.add: dict.fromkeys((0, 1), lambda y, c: y - c),
    ops.subtract: {0: lambda y, c: y + c, 1: lambda y, c: c - y},
    ops.multiply: dict.fromkeys((0, 1), lambda y, c: y / c),
    ops.divide: {0: lambda y, c: y * c, 1: lambda y, c: c / y},
    ops.pow: {0: lambda y, c: y ** (1 / c)},
    ops.neg: {0: np.negative},
    ops.reciprocal: {0: np.reciprocal},
    ops.log: {0: np.exp},
    ops.log1p: {0: np.expm1},
    ops.exp: {0: np.log},
    ops.sqrt: {0: np.square},
    ops.square: {0: np.sqrt},
    ops.tanh: {0: np.arctanh},
    ops.sigmoid: {0: lambda y: np.log(y / (1 - y))},
    ops.batch_norm: {
        0: lambda y, mean, variance, scale, offset, epsilon: (
            (y - offset) / scale * np.sqrt(variance + epsilon) + mean
        )
    },
}
"""By op and input position: that input, given the result, the other inputs and the attributes."""
_RESCALING = {ops.add, ops.subtract, ops.multiply, ops.divide, ops.batch_norm}


class Target(NamedTuple):
    """Values wanted in a tensor, at the places where `mask` is true."""

    values: Array
    mask: Array


def ancestors(values: Sequence[Value]) -> set[Value]:
    """`values`, and all that they are computed from."""
    found, pending = set(values), list(values)
    while pending:
        if node := pending.pop().node:
            pending += (fresh := set(node.inputs) - found)
            found |= fresh
    return found


class Inversion:
    """Which tensors of a graph can be given chosen values, by choosing those of `sources`."""

    def __init__(self, graph: Graph, sources: Collection[Value]) -> None:
        self.graph, self.sources = graph, set(sources)
        self.varying = set(sources)
        """The values whose contents depend on the sources, or on chance."""
        self.reachable = set(sources)
        self.rescaled: set[Value] = set()
        """The reachable values that were scaled or shifted on the way."""
        for node in graph.nodes:
            if node.op is not ops.shape_of and (node.is_random or self.varying & {*node.inputs}):
                self.varying.update(node.outputs)
            if positions := self._steerable(node):
                self.reachable.add(node.outputs[0])
                if node.op in _RESCALING or self.rescaled & {node.inputs[p] for p in positions}:
                    self.rescaled.add(node.outputs[0])

    def _steerable(self, node: Node) -> list[int]:
        """The positions of the inputs through which the result of `node` can be chosen."""
        if not node.outputs or not isinstance(node.outputs[0].type, TensorType):
            return []
        positions = _moved(node)
        if not positions and sum(value in self.varying for value in node.inputs) == 1:
            positions = list(_INVERSES.get(node.op, ()))
        return [p for p in positions if node.inputs[p] in self.reachable]

    def computed(self, given: Mapping[Value, Any], wanted: Sequence[Value]) -> dict[Value, Any]:
        """The contents of `wanted` and of their ancestors, for the `given` inputs."""
        needed = ancestors(wanted)
        data = {**given, **{value: value.known for value in needed if value.is_constant}}
        nodes = tuple(node for node in self.graph.nodes if not needed.isdisjoint(node.outputs))
        made = tuple(y for node in nodes for y in node.outputs)
        results = Runner(Graph(tuple(given), nodes, made))(*given.values())
        return data | dict(zip(made, results, strict=True))

    def sources_for(
        self, value: Value, target: Target, data: Mapping[Value, Any]
    ) -> dict[Value, Target]:
        """The targets in the sources that would meet `target` in `value`, whose run gave `data`."""
        targets = {value: target}
        for node in reversed(self.graph.nodes):
            if not node.outputs or node.outputs[0] in self.sources:
                continue
            if (wanted := targets.pop(node.outputs[0], None)) is None:
                continue
            operands = [data[each] for each in node.inputs]
            step = _unmoved if _moved(node) else _inverted
            for position, found in step(node, self._steerable(node), operands, wanted):
                if earlier := targets.get(node.inputs[position]):
                    values = np.where(found.mask, found.values, earlier.values)
                    found = Target(values, found.mask | earlier.mask)
                if found.mask.any():
                    targets[node.inputs[position]] = found
        return targets


def _moved(node: Node) -> Sequence[int]:
    """The inputs that the elements of its result come from, if it only moves them."""
    if node.op is ops.select:
        return 1, 2
    return (0, 2) if node.op is ops.scatter_nd else node.op.moved(len(node.inputs))


def _unmoved(
    node: Node, positions: Sequence[int], operands: Sequence[Any], target: Target
) -> Iterator[tuple[int, Target]]:
    """Run the op on the serial numbers of the elements, to see where each of them goes."""
    numbered, starts, total = list(operands), {}, 0
    for position in _moved(node):
        starts[position], size = total, operands[position].size
        numbered[position] = np.arange(total, total + size).reshape(operands[position].shape)
        total += size
    origins = compute(node.op, numbered, node.attrs)[0][target.mask]
    values = target.values[target.mask]
    for position in positions:
        places = origins - starts[position]
        inside = (places >= 0) & (places < operands[position].size)
        yield position, _placed(operands[position], places[inside], values[inside])


def _inverted(
    node: Node, positions: Sequence[int], operands: Sequence[Any], target: Target
) -> Iterator[tuple[int, Target]]:
    (position,) = positions
    x, wanted = operands[position], target.values
    if x.dtype == object or wanted.dtype == object:
        if x.dtype == wanted.dtype:
            yield position, target
        return
    if not all(is_float(d) or is_integer(d) for d in (x.dtype, wanted.dtype)):
        return
    if node.op is ops.cast and is_integer(x.dtype) and is_integer(wanted.dtype):
        values = wanted.astype(x.dtype)  # not through floats, which would round a 64-bit key
        yield position, Target(values, target.mask & (values == wanted))
        return
    others = [each.astype(float) for p, each in enumerate(operands) if p != position]
    exact = np.asarray(_INVERSES[node.op][position](wanted.astype(float), *others, **node.attrs))
    values = _rounded(exact, x.dtype)
    mask = target.mask & (np.isfinite(values) if is_float(x.dtype) else abs(values - exact) < 2)
    mask |= target.mask & np.isnan(wanted) & is_float(x.dtype)
    if node.op in _RESCALING and x.dtype.kind == "f":
        # Rounding may have cost the inverse one step, and a neighbour then hits the value exactly.
        for end in (-np.inf, np.inf):
            neighbours = np.asarray(np.nextafter(values, x.dtype.type(end)))
            hits, misses = (
                run_node(node, [*operands[:position], each, *operands[position + 1 :]])[0] == wanted
                for each in (neighbours, values)
            )
            values = np.where(hits & ~misses, neighbours, values)
    places = np.broadcast_to(np.arange(x.size).reshape(x.shape), wanted.shape)
    yield position, _placed(x, places[mask], values[mask])


def _rounded(exact: Array, dtype: DType) -> Array:
    """`exact` as `dtype`. A value meant to lie just beside a whole number stays on its side."""
    if is_float(dtype):
        return exact.astype(dtype)
    whole = np.rint(exact)
    return np.asarray(whole + np.sign(exact - whole) * (abs(exact - whole) < 0.25)).astype(dtype)


def _placed(like: Array, places: Array, values: Array) -> Target:
    target = Target(np.array(like, order="C"), np.zeros(like.shape, bool))
    target.values.reshape(-1)[places] = values
    target.mask.reshape(-1)[places] = True
    return target
