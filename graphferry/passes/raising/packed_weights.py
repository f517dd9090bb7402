"""Finding int4 weights that are stored two to a byte, as Keras stores them.

Folding would unpack them to a byte each. A format that has 4-bit integers gets those instead.
"""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import FLOAT32, as_dtype, is_float
from graphferry.passes.patterns import Call, Match, Named, Pattern, Rewriter, Rules, Sole, constant


def unpacked_weights(graph: Graph) -> set[Value]:
    """The bytes that are computed from constants alone, by way of a mask of four bits."""
    fixed: set[Value] = set()
    unpacked: set[Value] = set()
    for node in graph.walk():
        if not node.is_random and all(x.is_constant or x in fixed for x in node.inputs):
            fixed.update(node.outputs)
            if _masks_four_bits(node) or not unpacked.isdisjoint(node.inputs):
                unpacked.update(node.outputs)
    return {x for x in unpacked if getattr(x.type, "dtype", None) in (np.int8, np.uint8)}


def _masks_four_bits(node: Node) -> bool:
    is_mask = (x.shape == () and x.entries() == (15,) for x in node.inputs)
    return node.op is ops.bitwise_and and any(is_mask)


def with_int4_weights(graph: Graph) -> Graph:
    unpacked = unpacked_weights(graph)
    return _RULES.given(lambda found: found["levels"] in unpacked).apply(graph, folds_weights=True)


def _in_four_bits(x: Value, like: Value) -> Value | None:
    if not x.is_constant:
        return None
    narrow = x.known.astype(as_dtype("int4" if like.dtype.kind == "i" else "uint4"))
    return ops.constant(narrow) if np.array_equal(narrow.astype(x.dtype), x.known) else None


def _by_group(name: str) -> Pattern:
    return Call(ops.gather, constant(name), f"groups of {name}", axis=0, batch_dims=0)


_RULES = Rules()
_REAL = Named("real", Call(ops.cast, "levels")).where(lambda y: is_float(y.dtype))
_GROUPED = _by_group("scales") * (Sole(_REAL) - Call(ops.cast, _by_group("zeros")))


@_RULES.on(_GROUPED.where(lambda y: y.dtype == FLOAT32 and y.rank == 2), covers=("real",))
def _in_groups(found: Match, rewriter: Rewriter) -> Value | None:
    """Each row names its group. Where those are runs of one length, they are blocks."""
    levels, scales = rewriter.new(found["levels"]), found["scales"]
    w, zeros = _in_four_bits(levels, levels), _in_four_bits(found["zeros"], levels)
    groups = [rewriter.new(found[f"groups of {name}"]).known for name in ("scales", "zeros")]
    if w is None or zeros is None or groups[0] is None or w.shape != found["root"].shape:
        return None
    size = max(int(np.count_nonzero(groups[0] == 0)), 1)
    blocks = np.arange(len(w.known)) // size
    shape = (-(-len(blocks) // size), w.dims[1])
    if not all(np.array_equal(g, blocks) for g in groups) or {scales.shape, zeros.shape} != {shape}:
        return None
    return ops.dequantize(w, scales, zeros, 0, size if shape[0] > 1 else 0)


@_RULES.on(_REAL)
def _cast(found: Match, rewriter: Rewriter) -> Value | None:
    w = _in_four_bits(rewriter.new(found["levels"]), found["levels"])
    return None if w is None else ops.cast(w, found["root"].dtype)
