"""Early forms of standard operators, and small operators that converters write for onnxruntime."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx import images, shapes

onnx_op.renames({"com.microsoft.Inverse": ops.matrix_inverse})


@onnx_op("com.microsoft.ExpandDims")
def expand_dims(x: Value, axis: Value, /) -> Value:
    return shapes.unsqueeze(x, ops.reshape(ops.cast(axis, INT64), [1]))


@onnx_op("com.microsoft.GatherND")
def gather_nd(x: Value, indices: Value, /) -> Value:
    return ops.gather_nd(x, indices)


@onnx_op("com.microsoft.GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    /,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    x = ops.ensure_rank(x, 4)
    return images.grid_sample(
        x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners
    )


@onnx_op("com.microsoft.Pad")
def pad(x: Value, pads: Value, fill: Value | None = None, /, *, mode: str = "constant") -> Value:
    return shapes.pad(x, pads, fill, mode=mode)


@onnx_op("com.microsoft.Range")
def arange(start: Value, stop: Value, step: Value | None = None, /) -> Value:
    return shapes.arange(start, stop, ops.constant(1, start.dtype) if step is None else step)


@onnx_op("com.microsoft.Trilu")
def triangle(x: Value, k: Value | None = None, /, *, upper: int = 1) -> Value:
    return shapes.triangle(x, k, upper=upper)


@onnx_op("com.microsoft.Unique")
def unique(x: Value, /) -> list[Value]:
    values, _, inverse, counts = ops.unique(ops.ensure_rank(x, 1), 0, False)
    return [values, inverse, counts]
