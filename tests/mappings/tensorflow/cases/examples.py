import numpy as np
import tensorflow as tf

from tests.arrays import strings
from tests.mappings.tensorflow.harness import case, raw


def record(**features):
    example = tf.train.Example()
    for key, (kind, values) in features.items():
        feature = example.features.feature[key]
        if kind:
            getattr(feature, f"{kind}_list").SetInParent()
            getattr(feature, f"{kind}_list").value.extend(values)
    return example.SerializeToString()


FULL = record(n=("int64", [-1, 2**40]), x=("float", [0.1, np.nan, 3, 4]), s=("bytes", [b"\xff\0"]))
RECORDS = np.array(
    [
        FULL,
        b"",
        record(n=(None, []), x=("float", []), other=("int64", [1])),
        FULL + record(n=("int64", [5, 6]), x=("float", [1, 2])),
        FULL + record(n=(None, []), x=(None, [])),
    ],
    object,
)
FIXED = {
    "n": tf.io.FixedLenFeature([2, 1], tf.int64, [[7], [8]]),
    "s": tf.io.FixedLenFeature([], tf.string, "none"),
    "x": tf.io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True, default_value=9.0),
}
DTYPES = {"n": tf.int64, "x": tf.float32, "s": tf.string}
SPARSE = {key: tf.io.VarLenFeature(dtype) for key, dtype in DTYPES.items()}
RAGGED = {key: tf.io.RaggedFeature(dtype) for key, dtype in DTYPES.items()}
MIXED = {"n": SPARSE["n"], "s": FIXED["s"], "x": RAGGED["x"]}


def parsed(records, features):
    def build(x):
        return tf.io.parse_example(tf.ensure_shape(x, [None] * records.ndim), features)

    return case("ParseExampleV2", build, records)


CASES = [
    *(
        parsed(records, features)
        for records in (RECORDS, RECORDS[:0], RECORDS[:1].reshape(()), RECORDS[1:2].reshape(()))
        for features in (FIXED, SPARSE, RAGGED, MIXED)
    ),
    parsed(RECORDS[::3], {"n": tf.io.FixedLenFeature([2], tf.int64)}),
    parsed(RECORDS, {"n": tf.io.FixedLenFeature([2], tf.int64)}).using(fails="required"),
    parsed(RECORDS, {"x": tf.io.FixedLenFeature([4], tf.float32, [0] * 4)}).using(fails="4 values"),
    parsed(RECORDS, {"s": tf.io.FixedLenSequenceFeature([2], tf.string, True)}).using(
        fails="multiple of 2"
    ),
    parsed(RECORDS, {"n": SPARSE["x"]}).using(fails="is int64, not float32"),
    parsed(strings("not a record"), SPARSE).using(fails="not a serialised Example"),
    raw(
        "ParseExample",
        serialized=RECORDS,
        names=[],
        sparse_keys=["x", "s"],
        dense_keys=["n"],
        dense_defaults=[np.int64([3, 4])],
        sparse_types=[tf.float32, tf.string],
        dense_shapes=[[2]],
    ),
]
