"""Computing narrow floats, and products of bytes, in float32, which is what BLAS is fast at."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, TensorType, Value, rewrite
from graphferry.graph.dtypes import FLOAT16, FLOAT32, INT32, is_narrow_float
from graphferry.graph.text import logged
from graphferry.passes.patterns import Call, Match, Named, Rewriter, Rules, constant
from graphferry.passes.rounding import Rounding

_ACCUMULATING = (ops.matmul, ops.conv, ops.softmax)
_BETWEEN = (ops.add, ops.multiply, ops.select)


@logged
def widen_float_chains(
    graph: Graph, *, keeps_float16: bool = False, decompresses: bool = False
) -> Graph:
    """Compute chains of narrow float ops in float32 and round once, as fused kernels do.

    That is closer to the exact result, and NumPy converts these dtypes slowly. Where rounding
    matters, each op still rounds. `keeps_float16` is for a runtime that does the same by itself.
    """

    def is_narrow(x: Value) -> bool:
        is_narrow = isinstance(x.type, TensorType) and is_narrow_float(x.dtype)
        return is_narrow and not (keeps_float16 and x.dtype == FLOAT16)

    if not any(node.op in _ACCUMULATING and is_narrow(node.outputs[0]) for node in graph.walk()):
        return graph
    unrounded: dict[Value, Value] = {}
    rounding = Rounding(graph)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        continues = node.op in _BETWEEN and not unrounded.keys().isdisjoint(inputs)
        if not (continues or node.op in _ACCUMULATING) or not is_narrow(node.outputs[0]):
            return None
        kept = unrounded if rounding.may_change(node) else {}
        wide = node.op(*(kept[x] if x in kept else ops.widened(x) for x in inputs), **node.attrs)
        unrounded[rounded := ops.cast(wide, node.outputs[0].dtype)] = wide
        return rounded

    return rewrite(graph, rule, folds_weights=True, decompresses=decompresses)


EXACT_PRODUCTS = Rules()
"""For a lowered graph: integer layers in float32, wherever no sum can be too large for that."""
_BYTES, _BYTE = (
    Call(ops.cast, Named(name).where(lambda x: x.dtype in (np.int8, np.uint8)), dtype=INT32)
    for name in ("x", "zero")
)
LEVELS = _BYTES | _BYTES - (_BYTE | constant("zero"))
"""Bytes named "x" as int32, less any "zero"."""
_SUMS = Named("sums", LEVELS @ constant("w") | Call(ops.conv, LEVELS, constant("w")))


@EXACT_PRODUCTS.on(Call(ops.cast, _SUMS, dtype=FLOAT32) | _SUMS)
def _in_float32(found: Match, rewriter: Rewriter) -> Value | None:
    layer, zero = found["sums"].node, found.get("zero")
    if found["root"].dtype == FLOAT32:
        return rewriter.state.get(layer)
    if found["w"].ndim < 2:
        return None
    w = found["w"].known.astype(FLOAT32, order="C")
    summed = tuple(range(w.ndim - 1)) if layer.op is ops.conv else -2
    is_fixed = zero is not None and zero.is_constant
    offset = abs(found["zero"].known.astype(float)).max(initial=0) if is_fixed else 255
    if (255 + offset) * abs(w).sum(summed, float).max(initial=0) >= 2**24:
        return None
    x = ops.cast(rewriter.new(found["x"]), FLOAT32)
    x = x if zero is None else x - ops.cast(rewriter.new(zero), FLOAT32)
    rewriter.state[layer] = layer.op(x, w, **layer.attrs)
    return ops.cast(rewriter.state[layer], INT32)
