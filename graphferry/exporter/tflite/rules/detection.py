"""Non-maximum suppression, for one class of one image at a time."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.exporter.tflite.rules.indexing import take
from graphferry.exporter.tflite.target import int32, node, require_kernel, to_tflite
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT32, INT64


@to_tflite(ops.non_max_suppression)
def non_max_suppression(
    boxes: Value, scores: Value, limit: Value, *bounds: Value, pairwise: bool
) -> tuple[Value, ...]:
    require_kernel("NON_MAX_SUPPRESSION_V4", boxes.dtype)
    max_overlap, min_score, sigma = map(ops.scalar, bounds)
    limit, classes = ops.maximum(ops.cast(ops.scalar(limit), INT64), 0), ops.size_of(scores, 1)

    def chosen(number: Value) -> list[Value]:
        image, label = ops.cast(int32(number) / int32(classes), INT64), number % classes
        own = take(take(boxes, image), label % ops.size_of(boxes, 1))
        row = take(take(scores, image), label)
        if not pairwise and sigma.is_constant and sigma.known <= 0:
            picks = _by_operator(own, row, _where(row > min_score), limit, max_overlap)
            final = take(row, picks)
        else:
            picks, final = _by_loop(own, row, limit, max_overlap, min_score, sigma, pairwise)
        columns = [ops.broadcast_to(n, ops.shape_of(picks)) for n in (image, label)]
        return [ops.stack([*columns, picks], 1), final]

    if scores.dims[:2] == (1, 1):
        return tuple(chosen(ops.constant(0, INT64)))
    return ops.repeat(
        ops.size_of(scores, 0) * classes,
        lambda number, *found: list(map(ops.concat, found, chosen(number))),
        [np.zeros((0, 3), INT64), np.zeros(0, FLOAT32)],
    )


def _where(marks: Value) -> Value:
    return ops.flatten(ops.nonzero(marks))


def _areas(corners: Value) -> Value:
    return abs((corners[..., 0] - corners[..., 2]) * (corners[..., 1] - corners[..., 3]))


def _by_operator(
    boxes: Value, scores: Value, candidates: Value, limit: Value, max_overlap: Value
) -> Value:
    """LiteRT's operator breaks ties in no fixed order, and picks a box with no area repeatedly.

    So it is given ranks for scores, and none of the boxes that nothing can suppress.
    """
    order = take(candidates, ops.top_k(take(scores, candidates), ops.size_of(candidates))[1])
    ranked = take(boxes, order)
    is_safe = ~(_areas(ranked) > 0) | (max_overlap >= 1)
    ranks = ops.select(is_safe, 0, ops.cast(ops.arange(ops.size_of(order), 0, -1), FLOAT32))
    # It also drops a box whose overlap equals the threshold, which the core keeps.
    threshold = ops.minimum(max_overlap + ops.maximum(max_overlap * 2.0**-23, 1e-30), 1)
    most = int32(ops.minimum(limit, ops.size_of(order)))
    result = [TensorType(INT32, (None,)), TensorType(INT32, ())]
    inputs = (ranked, ranks, most, threshold, np.float32(0))
    picks, count = node("NON_MAX_SUPPRESSION_V4", *inputs, result=result)
    marks = ops.scatter_nd(int32(is_safe), picks[:count, None], picks[:count] + 1, "add")
    return take(order, _where(marks > 0)[:limit])


def _overlaps(boxes: Value, box: Value) -> Value:
    """The intersection over union of each of `boxes` with `box`."""
    lows = [ops.minimum(x[..., :2], x[..., 2:]) for x in (boxes, box)]
    highs = [ops.maximum(x[..., :2], x[..., 2:]) for x in (boxes, box)]
    shared = ops.reduce_prod(ops.maximum(ops.minimum(*highs) - ops.maximum(*lows), 0), 1)
    return ops.select(shared > 0, shared / (_areas(boxes) + _areas(box) - shared), 0)


def _by_loop(
    boxes: Value,
    scores: Value,
    limit: Value,
    max_overlap: Value,
    min_score: Value,
    sigma: Value,
    pairwise: bool,
) -> tuple[Value, Value]:
    """As in the core, a box queues at its old score until it reaches the front and is faded."""
    numbers = ops.arange(0, ops.size_of(scores), 1)

    def step(picks: Value, is_waiting: Value, queued: Value, faded: Value) -> list[Value]:
        # One more element, since LiteRT refuses an empty axis even in a body that never runs.
        front = ops.argmax(ops.concat(ops.select(is_waiting, queued, -np.inf), [-np.inf]), 0)
        is_front = ops.equal(numbers, front)
        is_chosen = ops.equal(take(queued, front), take(faded, front))
        overlaps = ops.gather(boxes, front, 1) if pairwise else _overlaps(boxes, take(boxes, front))
        is_near = ops.select(sigma > 0, is_front, is_front | ~(overlaps <= max_overlap))
        is_waiting = is_waiting & ~ops.select(is_chosen, is_near, is_front & (faded <= min_score))
        fades = is_chosen & is_waiting & (sigma > 0)
        return [
            ops.concat(picks, front[None][: ops.cast(is_chosen, INT64)]),
            is_waiting,
            ops.select(is_front, faded, queued),
            ops.select(fades, faded * ops.exp(-0.5 / sigma * overlaps * overlaps), faded),
        ]

    picks, _, _, faded = ops.while_loop(
        lambda picks, is_waiting, *_: (ops.size_of(picks) < limit) & ops.reduce_any(is_waiting),
        step,
        [np.zeros(0, INT64), scores > min_score, scores, scores],
    )
    return picks, take(faded, picks)
