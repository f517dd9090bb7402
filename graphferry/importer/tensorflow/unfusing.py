"""Giving TensorFlow the parts of the fused convolutions whose kernel is wrong for a batch.

That kernel keeps its cache of padded rows from one image to the next, so an image's result depends
on the image before it. It cannot serve as the reference for any but the first.
"""

from __future__ import annotations

from typing import Any

from graphferry.formats.tensorflow.tensors import encode_dtype
from graphferry.graph.dtypes import FLOAT32, INT32


def unfuse_padded_convolutions(graph: Any) -> None:
    """Change `graph`, a GraphDef, in place. Each Conv2D takes the name of the node it replaces."""
    _unfuse(graph.node, in_function=False)
    for function in graph.library.function:
        _unfuse(function.node_def, in_function=True)


def _unfuse(nodes: Any, in_function: bool) -> None:
    taken = {node.name for node in nodes}

    def move_front(node: Any, op: str, result: str) -> Any:
        """A new node of `op` takes the first two inputs of `node`, which reads its `result`."""
        name = f"{node.name}/{op}"
        while name in taken:
            name += "_"
        part = nodes.add(name=name, op=op, input=node.input[:2])
        part.attr["T"].CopyFrom(node.attr["T"])
        node.input[:2] = [f"{name}:{result}:0" if in_function else name]
        return part

    for node in list(nodes):
        # ResizeBilinear gives float32, whatever it takes.
        if node.op == "FusedResizeAndPadConv2D" and node.attr["T"].type == encode_dtype(FLOAT32):
            resize = move_front(node, "ResizeBilinear", "resized_images")
            resize.attr["align_corners"].b = node.attr["resize_align_corners"].b
            del node.attr["resize_align_corners"]
            node.op = "FusedPadConv2D"
        if node.op == "FusedPadConv2D":
            pad = move_front(node, "MirrorPad", "output")
            pad.attr["mode"].s = node.attr["mode"].s
            pad.attr["Tpaddings"].type = encode_dtype(INT32)
            del node.attr["mode"]
            node.op = "Conv2D"
