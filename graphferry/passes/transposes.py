"""Moving transposes toward the outputs, so that those around channels-last ops meet and cancel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import suppress_refusal
from graphferry.graph import (
    Graph,
    Node,
    TensorType,
    Value,
    current_builder,
    rewrite,
)
from graphferry.graph.text import logged
from graphferry.ops.rules import normalize_axes
from graphferry.ops.slices import slice_axes

Perm = Sequence[int]


@logged
def sink_transposes(graph: Graph) -> Graph:
    """An equivalent graph, with each transpose moved past the ops that do not depend on layout."""
    if not any(node.op is ops.transpose for node in graph.walk()):
        return graph
    return rewrite(graph, _Sinker(graph).rule)


class _Sinker:
    def __init__(self, graph: Graph) -> None:
        self._from_constants: set[Value] = set()
        for node in graph.walk():
            if not node.is_random and all(map(self._is_fixed, node.inputs)):
                self._from_constants.update(node.outputs)
        self._made: dict[tuple[Any, ...], Value] = {}

    def _is_fixed(self, old: Value) -> bool:
        return old.is_constant or old in self._from_constants

    def rule(self, node: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
        if node.op is ops.transpose:
            key = _key(inputs[0], node.attrs["perm"])
            if key not in self._made:
                self._made[key] = _merged_transpose(inputs[0], node.attrs["perm"])
            return self._made[key]
        if node.op is ops.dynamic_quantize and (order := _perm_of(inputs[0])):
            levels, *parameters = node.op(self._moved(inputs[0], _inverse(order)))
            return ops.transpose(levels, order), *parameters
        if node.returns_tuple or not all(isinstance(x.type, TensorType) for x in inputs):
            return None
        perms = [
            None if self._is_fixed(old) or _is_swapped_product(new) else _perm_of(new)
            for old, new in zip(node.inputs, inputs, strict=True)
        ]
        if (perm := max(filter(None, perms), key=len, default=None)) is None:
            return None
        if node.op is ops.concat or _is_elementwise(node):
            return self._past_all_inputs(node, inputs, perm)
        if perms[0] is None:
            return None
        return _past_first_input(node, inputs, perms[0])

    def _past_all_inputs(self, node: Node, inputs: list[Value], perm: Perm) -> Value | None:
        shape, back = node.outputs[0].shape, _inverse(perm)
        if shape is None or len(shape) != len(perm) or any(x.rank is None for x in inputs):
            return None
        for old, x in zip(node.inputs, inputs, strict=True):
            # Each input must lose a transpose, have one already, or be cheap to give one.
            is_small = x.ndim < len(perm) or x.dims.count(1) > shape.count(1)
            is_free = _perm_of(x) == perm or _key(x, back) in self._made or self._is_fixed(old)
            if not (is_small or is_free):
                return None
        attrs = dict(node.attrs)
        if node.op is ops.concat:
            attrs["axis"] = perm[attrs["axis"]]
        return ops.transpose(node.op(*(self._moved(x, back) for x in inputs), **attrs), perm)

    def _moved(self, x: Value, perm: Perm) -> Value:
        if x.ndim == 0:
            return x
        if (made := self._made.get(_key(x, perm))) is not None:
            return made
        padded = ops.expand_dims(x, range(len(perm) - x.ndim))
        long_axes = [axis for axis in perm if padded.dims[axis] != 1]
        if _perm_of(x) is None and long_axes == sorted(long_axes) and None not in padded.dims:
            return ops.reshape(x, [padded.dims[axis] for axis in perm])
        return ops.transpose(padded, perm)


def _key(x: Value, perm: Perm) -> tuple[Any, ...]:
    # A value made in one branch cannot be used in another.
    return current_builder(), x, tuple(perm)


def _perm_of(x: Value) -> Perm | None:
    node = x.made_by(ops.transpose)
    return node.attrs["perm"] if node and node.inputs[0].rank is not None else None


def _is_swapped_product(x: Value) -> bool:
    """Such as the scores of Keras's attention, which would be hard to recognise in another layout."""
    if not (perm := _perm_of(x)) or x.node is None or not x.node.inputs[0].made_by(ops.matmul):
        return False
    return len(perm) > 3 and tuple(perm) == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _merged_transpose(x: Value, perm: Perm) -> Value:
    """A pair has to cancel at once, or its second half would sink past the op that wanted it."""
    if (earlier := _perm_of(x)) is None:
        return ops.transpose(x, perm)
    assert x.node is not None
    return ops.transpose(x.node.inputs[0], [earlier[axis] for axis in perm])


def _inverse(perm: Perm) -> list[int]:
    return np.argsort(perm).tolist()


def _is_elementwise(node: Node) -> bool:
    """An op that does not say so counts if its decomposition holds only elementwise ops and scalars."""
    if node.op.elementwise or not node.op.is_judged_by_parts:
        return node.op.elementwise
    with suppress_refusal(), current_builder().child() as scratch:
        scratch.expands = lambda op: True
        # With sizes and ranks hidden, any use of them leaves a node or raises.
        args = [scratch.input(TensorType(x.dtype)) for x in node.inputs]
        body = scratch.finish([node.op.expand(args, node.attrs)])
        has_only_scalars = all(x.shape == () for x in body.constants())
        return has_only_scalars and all(inner.op.elementwise for inner in body.nodes)
    return False


def _past_first_input(node: Node, inputs: Sequence[Value], perm: Perm) -> Value | None:
    """Apply `node` to what its first input is a transpose of; the other inputs are settings."""
    op, attrs = node.op, dict(node.attrs)
    transposed, *settings = inputs
    assert transposed.node is not None
    x, back = transposed.node.inputs[0], _inverse(perm)
    if op is ops.shape_of:
        return ops.gather(ops.shape_of(x), perm)
    if isinstance(op.along, str) and (op.reduces or isinstance(attrs[op.along], int)):
        given = slice_axes(transposed, attrs[op.along])
        axes = [perm[axis] for axis in normalize_axes(given, len(perm))]
        attrs[op.along] = axes if op.reduces else axes[0]
        y = op(x, *settings, **attrs)
        if y.rank == len(perm):
            return ops.transpose(y, perm)
        kept = [axis for axis in perm if axis not in axes]
        return (
            ops.transpose(y, [sorted(kept).index(axis) for axis in kept])
            if y.rank == len(kept)
            else None
        )
    if op is ops.pad or op is ops.tile:
        settings[0] = ops.gather(settings[0], back)
    elif op is ops.strided_slice or op is ops.resize:
        attrs["axes"] = [perm[axis] for axis in attrs["axes"]]
    elif op is ops.gather and settings[0].rank == 1 and not attrs["batch_dims"]:
        attrs["axis"] = perm[attrs["axis"]]
    elif op is ops.ensure_shape:
        attrs["shape"] = [attrs["shape"][axis] for axis in back]
    else:
        return None
    return ops.transpose(op(x, *settings, **attrs), perm)
