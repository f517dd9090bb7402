"""Decoding and resizing images, decoding audio, and choosing among boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.targets import Inexpressible
from graphferry.exporter.tensorflow.nodes import exports, node, renames
from graphferry.exporter.tensorflow.rules.shapes import scalar32
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT32, INT64, DType

_RESIZES = {
    ("linear", "asymmetric"): {},
    ("linear", "align_corners"): {"align_corners": True},
    ("linear", "half_pixel"): {"half_pixel_centers": True},
    ("floor", "asymmetric"): {},
    ("half_up", "align_corners"): {"align_corners": True},
    ("floor", "half_pixel_unshifted"): {"half_pixel_centers": True},
}

renames({ops.decode_wav: "DecodeWav"})


@exports(ops.resize)
def resize(
    x: Value, sizes: Value, axes: Sequence[int], method: str, coordinates: str, rounding: str
) -> Value:
    is_linear = method == "linear"
    attrs = _RESIZES.get((rounding if method == "nearest" else method, coordinates))
    is_image = x.rank == 4 and tuple(axes) == (1, 2) and x.dtype == FLOAT32 and 0 not in x.dims
    if attrs is None or not is_image or not sizes.is_constant or not sizes.known.all():
        raise Inexpressible("TensorFlow has no such way to resize")
    op_type = "ResizeBilinear" if is_linear else "ResizeNearestNeighbor"
    return node(op_type, x, ops.cast(sizes, INT32), **attrs)


@exports(ops.decode_image)
def decode_image(
    contents: Value,
    channels: int,
    dtype: DType,
    animation: str,
    shrink: int,
    fast_dct: bool,
    smooth_chroma: bool,
) -> Value:
    is_usual = shrink == 1 and fast_dct and smooth_chroma
    if is_usual and (animation != "refuse" or dtype == FLOAT32):
        expands = animation == "stack"
        return node(
            "DecodeImage", contents, channels=channels, dtype=dtype, expand_animations=expands
        )
    if is_usual:
        return node("DecodePng", contents, channels=channels, dtype=dtype)
    if animation != "refuse" or dtype != "uint8":
        raise Inexpressible("only DecodeJpeg has these settings, and it gives one uint8 image")
    method = "INTEGER_FAST" if fast_dct else "INTEGER_ACCURATE"
    attrs = {"ratio": shrink, "fancy_upscaling": smooth_chroma, "dct_method": method}
    return node("DecodeJpeg", contents, channels=channels, **attrs)


@exports(ops.non_max_suppression)
def non_max_suppression(
    boxes: Value, scores: Value, limit: Value, *settings: Value, pairwise: bool
) -> Any:
    """TensorFlow takes one image and one class at a time."""
    dtype = scores.dtype
    boxes, scores = ops.widened(ops.ensure_rank(boxes, 4)), ops.widened(ops.ensure_rank(scores, 3))
    max_overlap, min_score, sigma = (ops.widened(ops.reshape(x, [])) for x in settings)
    images, classes, count = ops.shape_of(scores)
    limit = scalar32(ops.clip(ops.cast(limit, INT64), 0, count))
    indices, finals = TensorType(INT32, [None]), TensorType(scores.dtype, [None])
    if pairwise and not (sigma.is_constant and sigma.known <= 0):
        raise Inexpressible("TensorFlow cannot fade scores by a table of overlaps")

    def choose(at: Value, rows: Value, kept: Value) -> list[Value]:
        image, label = at // classes, at % classes
        row = scores[image][label]
        inputs = boxes[image][label % ops.size_of(boxes, 1)], row, limit, max_overlap, min_score
        if pairwise:
            chosen = node("NonMaxSuppressionWithOverlaps", *inputs, result=indices)
            final = row[chosen]
        else:
            result = [indices, finals, INT32]
            chosen, final, _ = node("NonMaxSuppressionV5", *inputs, sigma, result=result)
        columns = [ops.broadcast_to(n, ops.shape_of(chosen)) for n in (image, label)]
        found = ops.stack([*columns, ops.cast(chosen, INT64)], 1)
        return [ops.concat(rows, found), ops.concat(kept, final)]

    nothing = [ops.broadcast_to(0, [0, 3]), ops.constant([], scores.dtype)]
    if scores.dims[:2] == (1, 1):
        rows, kept = choose(ops.constant(0, INT64), *nothing)
    else:
        rows, kept = ops.repeat(images * classes, choose, nothing)
    return rows, ops.cast(kept, dtype)
