import numpy as np
import tensorflow as tf

from tests.arrays import awkward, bools, complexes, floats, ints
from tests.mappings.tensorflow.harness import case, raw

NUMERIC = ("Sum", "Prod", "Mean", "Max", "Min")
AXES = ([], [0, -1], 1, np.int32([2, 0]))
TIES = ints(3, 5, low=0, high=2)

CASES = [
    *(
        raw(op, input=floats(2, 3, 4), axis=tf_axes, keep_dims=keep)
        for op in NUMERIC
        for tf_axes, keep in zip(AXES, (False, True) * 2, strict=True)
    ),
    *(
        raw(op, input=x, axis=1)
        for op in NUMERIC
        for x in (awkward(8, 2), floats(2, 0), ints(4, 3), ints(2, 0))
    ),
    *(raw(op, input=floats(3, 9, dtype=np.float16), axis=-1) for op in NUMERIC),
    *(raw(op, input=complexes(3, 2), axis=0) for op in NUMERIC[:3]),
    *(
        raw("EuclideanNorm", input=x, axis=axes)
        for x in (floats(2, 3), ints(4, 3), complexes(3, 2), floats(2, 0))
        for axes in (1, [0, -1])
    ),
    raw("Sum", input=ints(9, dtype=np.uint8, low=200, high=255), axis=0),
    raw("Mean", input=ints(9, dtype=np.uint8, low=200, high=255), axis=0),
    raw("Sum", input=floats(2), axis=np.int32([1])).using(fails="out of range"),
    *(raw(op, input=x, axis=[1]) for op in ("All", "Any") for x in (bools(5, 2), bools(2, 0))),
    case("every axis", lambda x: [tf.reduce_sum(x), tf.reduce_max(x, keepdims=True)], floats(2, 3)),
    *(
        case("count_nonzero", lambda x: tf.math.count_nonzero(x, 1), x)
        for x in (awkward(4, 4), bools(2, 3))
    ),
    *(
        raw(op, input=TIES, dimension=axis)
        for op in ("ArgMax", "ArgMin")
        for axis in (-1, np.array(0))
    ),
    raw("ArgMax", input=floats(3, 4), dimension=1, output_type=tf.int32),
    *(
        raw(op, input=awkward(8, 4), dimension=axis)
        for op in ("ArgMax", "ArgMin")
        for axis in (0, 1)
    ),
    *(
        raw(op, x=floats(3, 4), axis=axis, exclusive=exclusive, reverse=reverse)
        for op in ("Cumsum", "Cumprod", "CumulativeLogsumexp")
        for axis, exclusive, reverse in (
            (0, False, False),
            (-1, True, True),
            (np.array(1), True, False),
        )
    ),
    raw("Cumsum", x=ints(2, 0, dtype=np.int8), axis=1, exclusive=True),
]
