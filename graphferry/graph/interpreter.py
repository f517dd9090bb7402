"""The plain interpreter: it defines what a graph computes, and faster paths are tested against it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphferry.errors import GraphFerryError, at_node
from graphferry.graph.builder import ACTIVE
from graphferry.graph.core import Graph, Node, Value
from graphferry.graph.types import TensorType, Type

if TYPE_CHECKING:
    from graphferry.graph.op import Op

Hook = Callable[[Node, list[Any]], Sequence[Any]]
"""Computes a node's outputs from its inputs, in place of `run_node`.

It can watch, change or refuse them. To see inside subgraphs too, it passes itself to `run_node`.
"""


class Runner:
    """A graph as a function of arrays. It frees each intermediate after its last use."""

    def __init__(self, graph: Graph, hook: Hook | None = None) -> None:
        self.graph, self._run = graph, hook or run_node
        self._finished = last_uses(graph)

    def __call__(self, *args: Any) -> Sequence[Any]:
        values: dict[Value, Any] = dict(zip(self.graph.inputs, args, strict=True))

        def read(wanted: Sequence[Value]) -> list[Any]:
            return [value.known if value.is_constant else values[value] for value in wanted]

        with np.errstate(all="ignore"):
            for node, finished in zip(self.graph.nodes, self._finished, strict=True):
                values.update(zip(node.outputs, self._run(node, read(node.inputs)), strict=True))
                for value in finished:
                    del values[value]
        return read(self.graph.outputs)


def last_uses(graph: Graph) -> list[list[Value]]:
    """For each node, the values that nothing needs once it has run."""
    needed = set(graph.outputs)
    finished = []
    for node in reversed(graph.nodes):
        touched = dict.fromkeys((*node.inputs, *node.outputs))
        finished.append([v for v in touched if v not in needed and not v.is_constant])
        needed.update(touched)
    return finished[::-1]


def run_node(node: Node, inputs: Sequence[Any], hook: Hook | None = None) -> Sequence[Any]:
    """The outputs of one node, with `hook` for the nodes of its subgraphs.

    An op without a kernel is run by calling its decomposition on the arrays.
    """
    op: Any = node.op
    try:
        if op.kernel:
            types = [output.type for output in node.outputs]
            return call_kernel(op, inputs, node.attrs, types, node.returns_tuple, hook)
        return compute(op, inputs, node.attrs, [value.type for value in node.inputs])
    except Exception as error:
        raise at_node(*node.origin, error) from error


def compute(
    op: Any, inputs: Sequence[Any], attrs: Mapping[str, Any], types: Sequence[Type] = ()
) -> Sequence[Any]:
    """Call any op on run-time data, even while a graph is being built."""
    args = list(inputs)
    for position, type in enumerate(types):
        if not isinstance(type, TensorType):
            args[position] = Value(type, known=args[position])
    token = ACTIVE.set(None)
    try:
        result = op(*args, **attrs)
    finally:
        ACTIVE.reset(token)
    return result if isinstance(result, tuple) else (result,)


def call_kernel(
    op: Op,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    types: Sequence[Type],
    returns_tuple: bool,
    hook: Hook | None = None,
) -> Sequence[Any]:
    """Run a kernel, with its subgraphs as callables, and hold it to its inferred dtypes."""
    if op.rebuild is not None:
        attrs = {k: Runner(a, hook) if isinstance(a, Graph) else a for k, a in attrs.items()}
    result = op.kernel(*inputs, **attrs)
    results = list(result) if returns_tuple else [result]
    for position, type in enumerate(types):
        if isinstance(type, TensorType):
            array = results[position]
            if not isinstance(array, np.ndarray):
                # NumPy returns scalars, or bare objects, in place of arrays of rank 0.
                is_string = isinstance(array, bytes)
                array = results[position] = np.array(array, object if is_string else None)
            if array.dtype != type.dtype:
                problem = f"{op.name} returned {array.dtype} in place of {type.dtype}"
                raise TypeError(problem) if op.is_builtin else GraphFerryError(problem)
    return results
