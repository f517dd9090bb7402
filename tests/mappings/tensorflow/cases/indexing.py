import numpy as np
import tensorflow as tf

from tests.arrays import awkward, bools, complexes, floats, ints, strings
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.harness import case, raw

X = floats(2, 3, 4)
WORDS = strings("a", "bc", "")
TWICE = i32([1, 2], [0, 0], [1, 2])
STRAY = i32([1, 3], [0, 1], [-1, 0])
SCATTERS = [f"TensorScatter{name}" for name in ("Add", "Sub", "Max", "Min", "Update")]
IGNORE = {"bad_indices_policy": "IGNORE"}


def in_place(op):
    """On a copy, or TensorFlow would write into the array that is fed."""
    return lambda x, i, v: getattr(tf.raw_ops, op)(x=tf.raw_ops.DeepCopy(x=x), i=i, v=v)


CASES = [
    raw("Gather", params=WORDS, indices=i32([2, 0], [0, 0])),
    raw("Gather", params=X, indices=i32(-1)).using(fails="out of range"),
    *(raw("GatherV2", params=X, indices=i32(2, 0), axis=axis) for axis in (-1, scalar(1))),
    raw("GatherV2", params=X, indices=i32([3], [1]), axis=2, batch_dims=-1),
    raw("GatherNd", params=X, indices=TWICE),
    raw("GatherNd", params=WORDS, indices=ints(2, 0)),
    raw("GatherNd", params=X, indices=STRAY).using(fails="out of range"),
    raw("GatherNd", params=X, indices=STRAY, **IGNORE),
    *(
        raw("ScatterNd", indices=TWICE, updates=updates, shape=i32(2, 3))
        for updates in (complexes(3), np.array([True, False, True]), WORDS)
    ),
    raw("ScatterNd", indices=STRAY, updates=floats(3), shape=[2, 3]).using(fails="out of range"),
    raw("ScatterNd", indices=STRAY, updates=floats(3), shape=[2, 3], **IGNORE),
    *(raw(op, tensor=X, indices=TWICE, updates=floats(3, 4)) for op in SCATTERS),
    *(
        raw(op, tensor=awkward(16), indices=ints(40, 1, low=0, high=16), updates=awkward(40))
        for op in SCATTERS
    ),
    raw(
        "TensorScatterMax",
        tensor=awkward(2, 19),
        indices=i32([1], [0], [1]),
        updates=awkward(3, 19),
    ),
    raw("TensorScatterUpdate", tensor=X, indices=STRAY, updates=floats(3, 4), **IGNORE),
    *(
        case(op, in_place(op), floats(3, 2), i32(4, -1, 1), floats(3, 2, seed=1))
        for op in ("InplaceAdd", "InplaceSub", "InplaceUpdate")
    ),
    raw("Empty", shape=i32(2, 3), dtype=tf.int64, init=True),
    raw("ParallelConcat", values=[X[:1], X[1:]], shape=X.shape).using(static_only=True),
    *(
        raw(
            "OneHot",
            indices=i32([0, -1], [3, 2]),
            depth=scalar(3),
            on_value=floats(),
            off_value=np.inf,
            axis=axis,
        )
        for axis in (-1, 0, 1, 2)
    ),
    raw("OneHot", indices=scalar(200, np.uint8), depth=300, on_value="on", off_value=""),
    *(raw("Where", condition=x) for x in (bools(2, 3), awkward(4, 4), bools(0))),
    *(raw("ReverseV2", tensor=X, axis=axes) for axes in ([0, -1], i32(-2), i32())),
    raw("ReverseV2", tensor=X, axis=i32(2, -1)).using(fails="more than once"),
    raw("ReverseSequence", input=X, seq_lengths=i32(0, 3), seq_dim=2),
    raw("ReverseSequence", input=X, seq_lengths=i32(3, 0, 1, 2), seq_dim=1, batch_dim=2),
    raw("ReverseSequence", input=X, seq_lengths=i32(4, 1), seq_dim=1).using(fails="out of range"),
    raw("Roll", input=X, shift=scalar(-7), axis=-1),
    raw("Roll", input=X, shift=i32(1, 2, 5), axis=i32(1, -1, 1)),
    raw("Roll", input=floats(0, 2), shift=[1, 1], axis=[0, 1]),
    *(raw("BroadcastArgs", s0=i32(2, 1, 0), s1=other) for other in (i32(3, 1), i32())),
    raw("BroadcastArgs", s0=i32(2), s1=i32(3)).using(fails="broadcast"),
    raw("InvertPermutation", x=i32(2, 0, 3, 1)),
    raw("InvertPermutation", x=i32(1, 1)).using(fails="permutation"),
    *(raw("LinSpace", start=floats(), stop=7.3, num=scalar(count)) for count in (1, 2, 7)),
    raw("DynamicPartition", data=X, partitions=i32([0, 3, 0], [1, 0, 3]), num_partitions=4),
    raw("DynamicPartition", data=WORDS, partitions=scalar(1), num_partitions=2),
    raw("DynamicPartition", data=X, partitions=i32(0, 2), num_partitions=2).using(fails="range"),
    raw("DynamicStitch", indices=[i32([0, 1, 2], [3, 1, 4]), scalar(0)], data=[X, floats(4)]),
    raw("DynamicStitch", indices=[i32()], data=[floats(0, 2)]),
    raw("ParallelDynamicStitch", indices=[i32(3, 0, 1), i32(2)], data=[WORDS, strings("z")]),
]
