"""Choosing among the overlapping boxes that a detector proposes."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, Integers
from graphferry.graph.traits import FRACTION, SIZE, Within
from graphferry.graph.types import format_shape
from graphferry.ops.rules import floats, require, sample

_Overlap = Callable[[Any, Any], Array]
"""The overlaps of candidates with chosen boxes. One side is an index, and the other an array."""


def _intersection_over_union(boxes: Array) -> _Overlap:
    top, left = np.minimum(boxes[:, :2], boxes[:, 2:]).T
    bottom, right = np.maximum(boxes[:, :2], boxes[:, 2:]).T
    area = (bottom - top) * (right - left)

    def overlap(a: Any, b: Any) -> Array:
        height = np.minimum(bottom[a], bottom[b]) - np.maximum(top[a], top[b])
        width = np.minimum(right[a], right[b]) - np.maximum(left[a], left[b])
        shared = np.maximum(height, 0) * np.maximum(width, 0)
        return np.where(shared > 0, shared / (area[a] + area[b] - shared), 0)

    return overlap


def _looked_up(table: Array) -> _Overlap:
    return lambda a, b: table[a, b]


def _drop_overlapping(
    overlap: _Overlap, scores: Array, waiting: Array, limit: int, max_overlap: Array
) -> dict[int, Any]:
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    chosen: dict[int, Any] = {}
    while waiting.size and len(chosen) < limit:
        best, waiting = waiting[0], waiting[1:]
        chosen[best] = scores[best]
        waiting = waiting[overlap(waiting, best) <= max_overlap]
    return chosen


def _fade_overlapping(
    overlap: _Overlap, scores: Array, waiting: Array, limit: int, min_score: Array, sigma: Array
) -> dict[int, Any]:
    # A box is faded only on reaching the front, by the boxes chosen since it was last there.
    queue = sorted((-scores[box], box, 0) for box in waiting.tolist())
    chosen: dict[int, Any] = {}
    while queue and len(chosen) < limit:
        negated, box, seen = heapq.heappop(queue)
        overlaps = overlap(box, np.array(list(chosen)[seen:][::-1], np.intp))
        fading = np.exp(-0.5 / sigma * overlaps * overlaps)
        score = np.multiply.reduce(fading, initial=-negated)
        if score == -negated:
            chosen[box] = score
        elif score > min_score:
            heapq.heappush(queue, (-score, box, len(chosen)))
    return chosen


def _suppression_types(
    boxes: Value, scores: Value, *bounds: Value, pairwise: bool
) -> tuple[TensorType, TensorType]:
    require(scores, "f")
    return TensorType(INT64, (None, 3)), TensorType(scores.dtype, (None,))


@primitive(
    "non_max_suppression",
    types=_suppression_types,
    grad=NoGradient("it chooses boxes; gather their scores to differentiate those"),
    samples=lambda: [
        sample(floats(2, 1, 6, 4), floats(2, 3, 6), 3, *map(np.array, (0.2, -1.0)), sigma)
        for sigma in (0.0, 0.5)
    ],
    same=(0, 1, 3, 4, 5),
    widens=True,
    domain={1: Within(being=["distinct"]), 2: SIZE, 3: FRACTION},
)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    limit: Integers,
    max_overlap: Array,
    min_score: Array,
    sigma: Array,
    /,
    pairwise: bool = False,
) -> tuple[Array, Array]:
    """For each image and class, up to `limit` boxes that score over `min_score`, the best first.

    `scores` is (images, classes, boxes). `boxes` is (images, classes or 1, boxes, 4), and holds two
    opposite corners; if `pairwise`, its last axis holds the overlap with each box instead.
    A box is dropped if its intersection over union with a chosen one exceeds `max_overlap`. With a
    positive `sigma` its score fades instead (soft NMS). Of equal scores, the earlier box wins.
    Returns an (image, class, box) row for each choice, and its final score.
    """
    images, classes, count = scores.shape
    if boxes.shape not in [(images, n, count, count if pairwise else 4) for n in (1, classes)]:
        shapes = format_shape(boxes.shape), format_shape(scores.shape)
        raise GraphFerryError("boxes {} do not fit scores {}".format(*shapes))
    max_overlap, min_score, sigma = (x.reshape(()) for x in (max_overlap, min_score, sigma))
    measure = _looked_up if pairwise else _intersection_over_union
    rows = []
    final_scores: list[Any] = []
    for image, group in enumerate(boxes):
        overlaps = [measure(part) for part in group]
        for label, row in enumerate(scores[image]):
            search = (
                overlaps[label % len(group)],
                row,
                np.flatnonzero(row > min_score),
                limit.item(),
            )
            if sigma > 0:
                chosen = _fade_overlapping(*search, min_score, sigma)
            else:
                chosen = _drop_overlapping(*search, max_overlap)
            rows += [(image, label, box) for box in chosen]
            final_scores += chosen.values()
    return np.array(rows, INT64).reshape(-1, 3), np.array(final_scores, scores.dtype)
