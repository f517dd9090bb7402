"""The sizes that a file's inputs have until the caller resizes them.

Java's interpreter and the quantiser allocate tensors at once, and fail if a window does not fit.
"""

from __future__ import annotations

from graphferry import ops
from graphferry.errors import suppress_refusal
from graphferry.graph import Graph, TensorType, rewrite

_WINDOWED = (ops.conv, ops.max_pool, ops.avg_pool, ops.integer_conv)
_SIZES = (1, 32, 256, 4096)


def starting_shapes(graph: Graph) -> list[list[int]]:
    """For each input: an open batch of 1, and other open sizes as small as its layers allow."""

    def shapes(size: int) -> list[list[int]]:
        return [
            [(size if axis else 1) if n is None else n for axis, n in enumerate(x.shape or ())]
            for x in graph.inputs
        ]

    images = (node.inputs[0].shape or () for node in graph.nodes if node.op in _WINDOWED)
    for size in _SIZES if any(None in shape[1:-1] for shape in images) else ():
        pairs = zip(graph.inputs, shapes(size), strict=True)
        with suppress_refusal():
            fixed = rewrite(graph, input_types=[TensorType(x.dtype, shape) for x, shape in pairs])
            windowed = (node.outputs[0] for node in fixed.nodes if node.op in _WINDOWED)
            if not any(0 in (y.shape or ()) for y in windowed):
                return shapes(size)
    return shapes(1)
