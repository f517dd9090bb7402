"""Open sizes: what they are until the caller resizes the inputs, and where they are read."""

from __future__ import annotations

from graphferry import ops
from graphferry.errors import suppress_refusal
from graphferry.graph import Builder, Graph, Node, TensorType, Value, current_builder, rewrite
from graphferry.graph.rewrite import remake
from graphferry.graph.types import broadcast_shapes

_WINDOWED = (ops.conv, ops.max_pool, ops.avg_pool, ops.integer_conv)
_SIZES = (1, 32, 256, 4096)
_FUSIBLE = (ops.add, ops.multiply, ops.maximum, ops.minimum, ops.cast, ops.quantize)


def starting_shapes(graph: Graph) -> list[list[int]]:
    """For each input: an open batch of 1, and other open sizes as small as its layers allow.

    Java's interpreter and the quantiser allocate tensors at once, and fail if a window does not fit.
    """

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


def with_late_shapes(graph: Graph) -> Graph:
    """`graph`, reading a layer's shape after its bias, activation and quantiser.

    Read before them, it would keep them apart, or keep a float layer beside the int8 one.
    """
    if not any(node.op is ops.shape_of for node in graph.walk()):
        return graph
    readers: dict[Value, list[Node]] = {}
    for node in (node for node in graph.walk() if node.op is not ops.shape_of):
        for x in node.inputs:
            readers.setdefault(x, []).append(node)

    made: dict[tuple[Builder, Node], Value] = {}

    def once(node: Node, inputs: list[Value]) -> Value:
        """A shape may come before, or after, the nodes that it is moved past."""
        if (key := (current_builder(), node)) not in made:
            (made[key],) = remake(node, inputs)
        return made[key]

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node.op is not ops.shape_of:
            return once(node, inputs) if node.op in _FUSIBLE else None
        old, (new,) = node.inputs[0], inputs
        if (maker := new.made_by(ops.dequantize)) and _keeps_shape(maker, maker.inputs[0]):
            return ops.shape_of(maker.inputs[0])
        while old.node and not old.made_by(ops.quantize) and len(readers.get(old, ())) == 1:
            (reader,) = readers[old]
            if reader.op not in _FUSIBLE or not _keeps_shape(reader, old):
                break
            new = once(reader, [new if x is old else _as_constant(x) for x in reader.inputs])
            old = reader.outputs[0]
        return ops.shape_of(new)

    return rewrite(graph, rule, folds_weights=True)


def _as_constant(x: Value) -> Value:
    """A quantised bias is known, although a node makes it."""
    return x if x.is_constant else ops.constant(x.known)


def _keeps_shape(node: Node, x: Value) -> bool:
    """For an elementwise `node`. A constant would stretch an open size of 1."""
    others = [y for y in node.inputs if y is not x]
    is_fixed = all(y.is_constant or (y.known is not None and y.rank == 1) for y in others)
    if x.shape is None or not is_fixed or node.attrs.get("block_size"):
        return False
    return broadcast_shapes(x.shape, *(y.shape for y in others)) == x.shape
