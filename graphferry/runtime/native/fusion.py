"""The fusions that only native code gains by: chains of elementwise ops, and products of bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Value, current_builder, rewrite
from graphferry.graph.dtypes import INT32
from graphferry.graph.text import logged
from graphferry.passes.patterns import Match, Rewriter, Rules, constant
from graphferry.runtime import fused
from graphferry.runtime.fusion import add_layer, has_rank
from graphferry.runtime.native.layers import MOST_TERMS
from graphferry.runtime.native.scalar_forms import has_scalar_form
from graphferry.runtime.precision import LEVELS

_MOST_OPERATIONS = 24


@logged
def fuse_maps(graph: Graph) -> Graph:
    """Each elementwise node is joined by those of its shape that nothing else reads."""
    counts, readers = graph.reader_counts(), graph.readers()
    root_of: dict[Node, Node] = {}
    members: dict[Node, list[Node]] = {}
    for node in filter(_is_fusable, reversed(list(graph.walk()))):
        (y,), root = node.outputs, node
        roots = {root_of.get(reader) for reader in readers[y]}
        if len(roots) == 1 and counts[y] == len(readers[y]) and (other := roots.pop()):
            fits = other.outputs[0].shape == y.shape and len(members[other]) < _MOST_OPERATIONS
            root = other if fits else node
        root_of[node] = root
        members.setdefault(root, []).insert(0, node)
    if len(members) == len(root_of):
        return graph
    new: dict[Value, Value] = {}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        new.update(zip(node.inputs, inputs, strict=True))
        if len(group := members.get(node, ())) < 2:
            return None if node.subgraphs else current_builder().copy(node, inputs).outputs
        results = [member.outputs[0] for member in group]
        outer = list(
            dict.fromkeys(x for member in group for x in member.inputs if x not in results)
        )
        positions = {x: position for position, x in enumerate([*outer, *results])}
        operations = tuple(
            fused.Operation(
                n.op.name, tuple(positions[x] for x in n.inputs), tuple(n.attrs.items())
            )
            for n in group
        )
        attrs, types = {"expression": fused.Expression(operations)}, [results[-1].type]
        return (
            current_builder()
            .add(fused.elementwise_map, [new[x] for x in outer], attrs, types)
            .outputs
        )

    return rewrite(graph, rule, folds_weights=True)


def _is_fusable(node: Node) -> bool:
    """Scalars and short vectors of integers stay apart, since loops and shapes are read from them."""
    if (
        len(node.outputs) != 1
        or not node.inputs
        or not all(map(has_rank, (*node.inputs, *node.outputs)))
    ):
        return False
    (y,) = node.outputs
    is_data = y.ndim > 1 or (y.ndim == 1 and y.dtype.kind == "f")
    return is_data and has_scalar_form(node.op, node.inputs[-1].dtype, y.dtype)


BYTE_PRODUCTS = Rules()
"""For a lowered graph: integer matmuls as layers of unsigned bytes times signed ones."""


@BYTE_PRODUCTS.on(LEVELS @ constant("w"))
def _byte_product(found: Match, rewriter: Rewriter) -> Value | None:
    w, x, zero = found["w"].known, rewriter.new(found["x"]), found.get("zero")
    if w.ndim != 2 or not w.size or len(w) % 4 or len(w) > MOST_TERMS or not x.rank:
        return None
    if w.min() < -128 or w.max() > 127 or (zero is not None and zero.shape != ()):
        return None
    zero = ops.zero(INT32) if zero is None else ops.cast(rewriter.new(zero), INT32)
    if x.dtype == np.int8:
        x, zero = ops.cast(x, np.uint8) + 128, zero + 128
    bias = zero * ops.constant(-w.sum(0, INT32))
    return add_layer(found["root"], x, ops.constant(w.astype(np.int8)), bias)
