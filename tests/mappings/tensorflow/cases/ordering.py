import numpy as np
import tensorflow as tf

from tests.arrays import awkward, bools, floats, ints, strings
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.harness import raw

TIES = ints(3, 40, low=0, high=9)
WORDS = strings("b", "", "ab", "b", "a", "")
SCORES = np.float32([[1, 1, 0], [0, 2, 1], [3, np.nan, 1], [0, 1, 2], [0, 1, 2], [2, -np.inf, 1]])
TARGETS = i32(1, 2, 0, 3, -1, 0)
ROWS = np.float32([[-1, 0, 0, 1], [-np.inf, 0.5, 1, np.inf]])

CASES = [
    *(raw("TopKV2", input=TIES, k=scalar(k)) for k in (0, 1, 4, 40)),
    *(
        raw("TopKV2", input=TIES.astype(dtype), k=3)
        for dtype in (np.uint8, tf.bfloat16.as_numpy_dtype)
    ),
    raw("TopKV2", input=np.float32([-np.inf, 1, np.inf, 1]), k=4, index_type=tf.int64),
    raw("TopKV2", input=floats(0, 30), k=2),
    raw("TopKV2", input=floats(3), k=scalar(4)).using(fails="top 4 of 3"),
    raw("TopK", input=floats(2, 5), k=2).using(producer=6, reference=lambda x: tf.math.top_k(x, 2)),
    *(raw("InTopK", predictions=SCORES, targets=TARGETS, k=k) for k in (1, 2)),
    *(raw("InTopKV2", predictions=SCORES, targets=TARGETS, k=scalar(k)) for k in (0, 1, 5)),
    *(raw("NthElement", input=TIES, n=scalar(3), reverse=reverse) for reverse in (False, True)),
    *(raw("Unique", x=x) for x in (awkward(40), WORDS, floats(0))),
    *(raw("UniqueWithCounts", x=x, out_idx=tf.int64) for x in (TIES[0], bools(5))),
    *(raw("UniqueV2", x=ints(2, 9, low=0, high=2), axis=axis) for axis in ([0], i32(-1))),
    raw("UniqueV2", x=WORDS, axis=i32()),
    raw("UniqueWithCountsV2", x=strings(["a", "b"], ["a", ""], ["a", "b"]), axis=[0]),
    raw("ListDiff", x=awkward(20), y=np.float32([np.nan, 0, 1, 1])),
    *(raw("ListDiff", x=WORDS, y=y, out_idx=tf.int64) for y in (WORDS[:2], WORDS[:0])),
    *(raw(op, sorted_inputs=ROWS, values=awkward(2, 16)) for op in ("LowerBound", "UpperBound")),
    raw("UpperBound", sorted_inputs=ints(2, 0), values=ints(2, 3), out_type=tf.int64),
    *(
        raw("Bucketize", input=x, boundaries=[-1, 0.1, 1, 1, 2.5])
        for x in (awkward(4, 4), awkward(16, dtype=np.float64), ints(9), floats())
    ),
    *(
        raw("DenseToDenseSetOperation", set1=ints(2, 3, 4), set2=ints(2, 3, 5), set_operation=name)
        for name in ("a-b", "b-a", "intersection", "union")
    ),
    raw("DenseToDenseSetOperation", set1=WORDS[None], set2=WORDS[None, :2], set_operation="a-b"),
    raw("DenseToDenseSetOperation", set1=TIES, set2=TIES, set_operation="a-b"),
]
