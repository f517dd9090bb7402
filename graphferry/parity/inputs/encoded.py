"""Strings that a decoder of raw bytes or of CSV accepts."""

from __future__ import annotations

import math

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node
from graphferry.graph.types import static_size

_COUNT = 16


def texts_for(node: Node, graph: Graph) -> tuple[bytes, ...]:
    """Some strings for the first input of `node`, or none if it is no such decoder."""
    if node.op not in (ops.string_bytes, ops.split_csv):
        return ()
    random = np.random.default_rng(0)
    if node.op is ops.split_csv:
        fields = max([node.attrs["count"] - 1, *node.attrs["columns"]]) + 1
        mark = node.attrs["delimiter"].encode(errors="surrogateescape")
        rows = random.integers(0, 8, (_COUNT, fields)).tolist()
        return tuple(mark.join(b"%d" % number for number in row) for row in rows)
    length, is_float = _raw_layout(node, graph)
    # In either byte order, these make floats that are finite and not far below one.
    low, high = (0x3C, 0x40) if is_float else (0, 256)
    return tuple(map(bytes, random.integers(low, high, (_COUNT, length), np.uint8)))


def _raw_layout(decoder: Node, graph: Graph) -> tuple[int, bool]:
    """The length in bytes that the reshapes after `decoder` need, and whether it reads floats."""
    sizes, length, is_float = {decoder.outputs[0]: 1}, 1, False
    strings = static_size(decoder.inputs[0].shape) or 1
    for node in graph.nodes:
        if not node.inputs or (size := sizes.get(node.inputs[0])) is None:
            continue
        if node.op is ops.bitcast:
            size, is_float = node.outputs[0].dtype.itemsize, node.outputs[0].dtype.kind not in "iu"
        elif node.op in (ops.reshape, ops.ensure_shape):
            shape = node.outputs[0].shape or ()
            needed = size * math.prod(filter(None, shape))
            length = math.lcm(length, needed // math.gcd(needed, 1 if None in shape else strings))
        elif not (node.op.elementwise or node.op.moves):
            continue
        sizes[node.outputs[0]] = size
    return length if length > 8 else 4 * length, is_float
