import numpy as np

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import raw

BOXES, SCORES = floats(40, 4, low=0, high=1), floats(40)
GRID = ints(40, 4, dtype=np.float32, low=0, high=4)


def suppressed(version, boxes=BOXES, scores=SCORES, limit=30, iou=0.25, **more):
    return raw(
        f"NonMaxSuppression{version}",
        boxes=boxes,
        scores=scores,
        max_output_size=np.array(limit, np.int32),
        iou_threshold=iou,
        **more,
    )


def combined(groups, per_class, total, count=12, **attrs):
    return raw(
        "CombinedNonMaxSuppression",
        boxes=floats(3, count, groups, 4, low=-0.2, high=1.2),
        scores=floats(3, count, 4) * np.float32([1, 0, 0.3])[:, None, None],
        max_output_size_per_class=per_class,
        max_total_size=total,
        iou_threshold=0.2,
        score_threshold=np.array(0.1, "f"),
        **attrs,
    )


CASES = [
    suppressed(""),
    suppressed("V2", limit=3),
    suppressed("V2", GRID, awkward(40), iou=np.array(0.5, "f")),
    suppressed("V2", GRID.astype(np.float16), SCORES.astype(np.float16)),
    suppressed("V2", iou=np.array(1.5, "f")).using(fails="iou_threshold"),
    suppressed("V2", scores=floats(39)).using(fails="do not fit"),
    suppressed("V3", GRID, awkward(40), iou=0.0, score_threshold=0.5),
    suppressed("V3", floats(0, 4), floats(0), score_threshold=0.0),
    suppressed("V3", limit=0, score_threshold=0.0),
    *(suppressed("V4", score_threshold=0.0, pad_to_max_output_size=pad) for pad in (False, True)),
    suppressed("V5", score_threshold=0.0, soft_nms_sigma=0.0),
    suppressed("V5", score_threshold=0.3, soft_nms_sigma=0.1, pad_to_max_output_size=True),
    suppressed("V5", limit=40, score_threshold=-1.0, soft_nms_sigma=np.array(0.5, "f")),
    raw(
        "NonMaxSuppressionWithOverlaps",
        overlaps=floats(40, 40),
        scores=SCORES,
        max_output_size=9,
        overlap_threshold=1.2,
        score_threshold=-1.0,
    ),
    combined(1, 3, 7),
    combined(4, 20, 60, clip_boxes=False),
    combined(4, 2, 20, pad_per_class=True),
    combined(1, 2, 5, count=0),
]
