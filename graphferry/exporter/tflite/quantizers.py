"""Before translation: putting a quantised graph into the form from which int8.py makes operators."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Value, rewrite
from graphferry.graph.dtypes import FLOAT32
from graphferry.passes.affine import is_moderate, is_per_channel
from graphferry.passes.patterns import Call, Match, Named, Rewriter, Rules, Sole, constant

_RULES, _MOVED_LEVELS = Rules(), Rules()
_PICKING = (
    *(ops.transpose, ops.reshape, ops.squeeze, ops.expand_dims, ops.strided_slice),
    *(ops.depth_to_space, ops.space_to_depth, ops.max_pool, ops.resize),
)
_OPERANDS = (
    Named("x"),
    constant("w"),
    constant("x_zero").where(lambda x: x.rank == 0),
    constant("w_zero"),
)
_LAYER = Sole(
    Named("layer", Call(ops.integer_conv, *_OPERANDS) | Call(ops.integer_matmul, *_OPERANDS))
)
_SUMS = Sole(Call(ops.cast, Sole(_LAYER + constant("bias")) | _LAYER, dtype=FLOAT32))


def with_layers_between_quantizers(graph: Graph) -> Graph:
    """`graph`, with `quantize` left only if it has int8 layers to feed, and otherwise as arithmetic.

    QUANTIZE multiplies by the inverse of the scale, and leaves open which way a tie goes.
    """
    graph = _MOVED_LEVELS.apply(_RULES.apply(graph, folds_weights=True), folds_weights=True)
    order = [node.op for node in graph.walk() if not all(x.is_constant for x in node.inputs)]
    start = order.index(ops.dequantize) if ops.dequantize in order else len(order)
    if ops.quantize not in order or ops.quantize in order[start:]:
        return graph
    return rewrite(graph, expands=lambda op: op is ops.quantize, folds_weights=True)


@_RULES.on(Call(ops.quantize, Sole(_SUMS * constant("factor")), 1, constant("zero"), block_size=0))
def _requantized(found: Match, rewriter: Rewriter) -> Value | None:
    """As QLinearConv is imported. Only the ratio of its scales is left, so any two can be chosen."""
    layer, factor, w = found["layer"], found["factor"].known, found["w"]
    vectors = (found[name].known for name in ("factor", "bias", "w_zero") if name in found)
    if w.ndim < 2 or not layer.rank or not all(is_per_channel(v, layer) for v in vectors):
        return None
    if factor.min() <= 0 or not is_moderate(factor):
        return None
    x, factor = rewriter.new(found["x"]), factor.reshape(-1 if factor.size > 1 else ())
    maker = _unmoved(x).made_by(ops.quantize)
    x_scale = _scalar(maker.inputs[1]) if maker else _read_scale(found["x"], rewriter)
    y_scale = _read_scale(found["root"], rewriter)
    y = (ops.conv if layer.node.op is ops.integer_conv else ops.matmul)(
        ops.dequantize(x, x_scale, found["x_zero"]),
        ops.dequantize(w, factor * y_scale / x_scale, found["w_zero"]),
        **layer.node.attrs,
    )
    if "bias" in found:
        y += (found["bias"].known.reshape(-1) * factor * y_scale).astype(FLOAT32)
    return ops.quantize(y, y_scale, found["zero"], **found["root"].node.attrs)


def _picks(node: Node) -> bool:
    """Whether each element of its result is one of its first input's."""
    if node.op is ops.max_pool and not isinstance(padding := node.attrs["padding"], str):
        # A window must not lie wholly in the padding.
        return bool(np.all(np.max(padding, -1) < node.attrs["window"]))
    return node.op in _PICKING and node.attrs.get("method", "nearest") == "nearest"


def _moves(levels: Value) -> list[Node]:
    """The nodes in a row, last first, that have only picked these levels from others."""
    nodes = []
    while levels.node and _picks(levels.node):
        nodes.append(levels.node)
        levels = levels.node.inputs[0]
    return nodes


def _unmoved(levels: Value) -> Value:
    return moves[-1].inputs[0] if (moves := _moves(levels)) else levels


_SCALAR = (constant(name).where(lambda x: x.rank == 0) for name in ("scale", "zero"))


@_MOVED_LEVELS.on(Call(ops.dequantize, "levels", *_SCALAR))
def _dequantized_first(found: Match, rewriter: Rewriter) -> Value | None:
    """QLinear layers have plain pools and resizes of bytes between them.

    LiteRT pools only levels that have a scale, and uint8 would be shifted on both sides of each.
    """
    moves, levels = _moves(found["levels"]), _unmoved(found["levels"])
    is_needed = levels.dtype == np.uint8 or any(node.op is ops.max_pool for node in moves)
    if not (moves and is_needed and levels.made_by(ops.quantize) and found["scale"].known > 0):
        return None
    y = ops.dequantize(rewriter.new(levels), found["scale"], found["zero"])
    for node in reversed(moves):
        y = node.op(y, *map(rewriter.new, node.inputs[1:]), **node.attrs)
    return y


def _read_scale(levels: Value, rewriter: Rewriter) -> np.float32:
    """That by which another node reads them. With any other, the file would need a copy of them."""
    if not rewriter.state:
        readers = (node for node in rewriter.graph.walk() if node.op is ops.dequantize)
        rewriter.state = {_unmoved(node.inputs[0]): _scalar(node.inputs[1]) for node in readers}
    return np.float32(rewriter.state.get(_unmoved(levels), 1))


def _scalar(scale: Value) -> np.float32:
    is_usable = (
        scale.is_constant and scale.rank == 0 and is_moderate(scale.known) and scale.known > 0
    )
    return np.float32(scale.known if is_usable else 1)
