import numpy as np

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.harness import raw

X = floats(5, 2)
SORTED = i32(1, 1, 1, 3, 4)
PICKS = i32(4, 0, 0, 2, 1)
NAMES = ("Sum", "Prod", "Max", "Min")
COUNTED = i32([1, 1, 7], [0, 3, 0])

CASES = [
    *(
        raw(f"Segment{name}", data=x, segment_ids=SORTED)
        for name in (*NAMES, "Mean")
        for x in (awkward(5, 16), ints(5))
    ),
    raw("SegmentMax", data=floats(0, 2), segment_ids=i32()),
    raw("SegmentSum", data=X, segment_ids=PICKS).using(fails="sorted"),
    *(
        raw(
            f"UnsortedSegment{name}",
            data=x,
            segment_ids=i32([2, -1], [0, 2]),
            num_segments=scalar(4),
        )
        for name in NAMES
        for x in (awkward(2, 2, 16), ints(2, 2))
    ),
    raw("UnsortedSegmentMax", data=X.astype(np.float16), segment_ids=scalar(1), num_segments=2),
    raw("UnsortedSegmentSum", data=X, segment_ids=PICKS, num_segments=4).using(fails="range"),
    *(
        raw(f"SparseSegment{name}{suffix}", data=X, indices=PICKS, segment_ids=SORTED, **count)
        for name in ("Sum", "Mean", "SqrtN")
        for suffix, count in (("", {}), ("WithNumSegments", {"num_segments": scalar(7)}))
    ),
    raw("SparseSegmentMean", data=X.astype(np.float16), indices=i32(), segment_ids=i32()),
    *(raw("Bincount", arr=COUNTED, size=scalar(5), weights=w) for w in (floats(2, 3), ints(0))),
    raw("Bincount", arr=i32(-1), size=2, weights=ints(0)).using(fails="negative"),
    *(
        raw("DenseBincount", input=x, size=scalar(4), weights=weights, binary_output=binary)
        for x in (COUNTED, COUNTED[0])
        for weights, binary in ((floats(*x.shape), False), (ints(0), True))
    ),
    raw("DenseBincount", input=ints(0, 2), size=3, weights=floats(0)),
    *(
        raw(
            "HistogramFixedWidth", values=x, value_range=np.array(ends, x.dtype), nbins=scalar(bins)
        )
        for x, ends, bins in (
            (ints(4, 9), [-3, 4], 3),
            (np.float32([np.inf, -np.inf, 1]), [0, 1], 2),
            (np.float32(np.arange(-40, 40) / 10), [-2.3, 1.7], 40),
            (np.arange(-40, 40) / 10, [-2.3, 1.7], 40),
        )
    ),
    raw("HistogramFixedWidth", values=awkward(16), value_range=[0.0, 1.0], nbins=2).using(
        fails="NaN"
    ),
]
