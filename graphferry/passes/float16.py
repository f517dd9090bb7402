"""Storing weights as float16, while the arithmetic stays float32."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphferry import ops
from graphferry.graph import Builder, Graph, Node, TensorType, Value, current_builder
from graphferry.graph.dtypes import FLOAT16, FLOAT32
from graphferry.graph.rewrite import replay

_FEWEST_ELEMENTS = 16
_LEAST_PEAK = 2.0**-12
"""Below this, most of a weight's numbers would be subnormal, and lose bits."""


def fits_float16(x: Value) -> bool:
    """Whether `x` is a float32 matrix, filter or table whose numbers lie in the range of float16.

    Vectors, such as biases, statistics and quantisation scales, take little room and need their bits.
    """
    if not (x.is_constant and isinstance(x.type, TensorType) and x.dtype == FLOAT32):
        return False
    if x.known.size < _FEWEST_ELEMENTS or x.ndim - x.dims.count(1) < 2:
        return False
    return bool(_LEAST_PEAK <= max(x.known.max(), -x.known.min()) <= np.finfo(FLOAT16).max)


def with_float16_weights(graph: Graph) -> Graph:
    """`graph`, with a cast of a float16 constant for each weight that fits one.

    An exporter applies this last, so that batch norms are folded and layers are found first.
    """
    with Builder() as builder:
        args, swap = [builder.input(x.type) for x in graph.inputs], {}
        for weight in filter(fits_float16, graph.constants()):
            half = ops.constant(weight.known.astype(FLOAT16))
            half.name = weight.name
            cast = builder.add(ops.cast, [half], {"dtype": FLOAT32}, [weight.type])
            swap[weight] = cast.outputs[0]
        new = replay(graph, args, _copied, swap)
        names = {name: new[x] for name, x in graph.names.items() if x not in swap}
        return builder.finish([new[y] for y in graph.outputs], names)


def _copied(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    """No type changes, and an exporter's own nodes could not infer theirs again."""
    return None if node.subgraphs else current_builder().copy(node, inputs).outputs
