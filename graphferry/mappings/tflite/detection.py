"""The custom operator that ends the detectors of TensorFlow's Object Detection API."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32
from graphferry.mappings import tflite_op


@tflite_op("TFLite_Detection_PostProcess")
def detection_postprocess(
    encodings: Value,
    predictions: Value,
    anchors: Value,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    num_classes: int,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Value]:
    """The boxes, classes and scores of one image's detections, filled with zeros, and their number."""
    if min(num_classes, max_classes_per_detection, max_detections) < 1:
        raise GraphFerryError("the numbers of classes and of detections must be positive")
    encodings, predictions = (
        ops.ensure_shape(x, (1, None, None))[0] for x in (encodings, predictions)
    )
    offsets = encodings[:, :4] / np.array([y_scale, x_scale, h_scale, w_scale], FLOAT32)
    centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = 0.5 * ops.exp(offsets[:, 2:]) * anchors[:, 2:]
    boxes = ops.concat(centres - halves, centres + halves, axis=1)
    scores = predictions[:, -num_classes:]  # A class before these is the background.

    def suppressed(by_class: Value, limit: int) -> tuple[Value, Value]:
        # A score that equals the threshold counts.
        least = np.nextafter(np.float32(nms_score_threshold), np.float32(-np.inf))
        settings = np.int64(limit), np.float32(nms_iou_threshold), least, np.float32(0)
        rows, _ = ops.non_max_suppression(boxes[None, None], by_class[None], *settings)
        return rows[:, 2], rows[:, 1]

    def filled(x: Value, axis: int, length: int) -> Value:
        widths = [
            [0, length - ops.size_of(x, axis) if each == axis else 0] for each in range(x.ndim)
        ]
        shape = [length if each == axis else size for each, size in enumerate(x.dims)]
        return ops.ensure_shape(ops.pad(x, widths, 0), shape)

    if use_regular_nms:
        chosen, classes = suppressed(ops.transpose(scores, (1, 0)), detections_per_class)
        best = ops.gather_nd(scores, ops.stack([chosen, classes], 1))
        best, order = ops.top_k(best, ops.minimum(ops.size_of(best), max_detections))
        chosen = ops.gather(chosen, order)
        columns = [ops.gather(boxes, chosen), ops.cast(ops.gather(classes, order), FLOAT32), best]
    else:
        each = min(max_classes_per_detection, num_classes)
        chosen, _ = suppressed(ops.reduce_max(scores, 1)[None], max_detections)
        best, classes = ops.top_k(ops.gather(scores, chosen), each)
        repeated = ops.tile(ops.gather(boxes, chosen)[:, None], [1, each, 1])
        columns = [
            ops.reshape(filled(x, 1, max_classes_per_detection), [-1, *x.dims[2:]])
            for x in (repeated, ops.cast(classes, FLOAT32), best)
        ]
    length = max_detections * max_classes_per_detection
    return [*(filled(x, 0, length)[None] for x in columns), ops.cast(ops.shape_of(chosen), FLOAT32)]
