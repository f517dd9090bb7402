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


def sequence(context, **lists):
    example = tf.train.SequenceExample.FromString(context)
    for key, (kind, steps) in lists.items():
        features = [{f"{kind}_list": {"value": step}} for step in steps]
        example.feature_lists.feature_list[key].CopyFrom(tf.train.FeatureList(feature=features))
    return example.SerializeToString()


SEQUENCES = strings(
    sequence(FULL, n=("int64", [[1, 2], [3, 4]]), s=("bytes", [[b"a"], [], [b"b", b"c"]])),
    sequence(b"", n=("int64", []), x=("float", [[0.5]])),
    sequence(FULL, n=("int64", [[5, 6]])),
)
LISTS = {**MIXED, "n": tf.io.FixedLenSequenceFeature([2, 1], tf.int64), "s": SPARSE["s"]}
LIST_TYPES = {
    "context_sparse_types": [tf.float32],
    "context_dense_shapes": [[2]],
    "feature_list_sparse_types": [tf.string],
    "feature_list_dense_types": [tf.float32],
    "feature_list_dense_shapes": [[]],
    "context_dense_defaults": [np.int64([3, 4])],
    "context_sparse_keys": ["x"],
    "context_dense_keys": ["n"],
    "feature_list_sparse_keys": ["s"],
    "feature_list_dense_keys": ["x"],
    "feature_list_dense_missing_assumed_empty": ["x"],
}


def parsed_sequences(records, context, lists):
    def build(x):
        return tf.io.parse_sequence_example(
            tf.ensure_shape(x, [None] * records.ndim), context, lists
        )

    return case("ParseSequenceExampleV2", build, records)


CASES = [
    parsed_sequences(SEQUENCES, MIXED, LISTS),
    parsed_sequences(SEQUENCES[0, ...], None, {**LISTS, "x": SPARSE["x"], "other": RAGGED["s"]}),
    parsed_sequences(SEQUENCES, None, {"x": tf.io.FixedLenSequenceFeature([], tf.float32)}).using(
        fails="required"
    ),
    parsed_sequences(SEQUENCES, None, {"n": tf.io.FixedLenSequenceFeature([], tf.int64)}).using(
        fails="1 values"
    ),
    raw(
        "ParseSequenceExample",
        serialized=SEQUENCES,
        debug_name=[],
        **LIST_TYPES,
        **{
            f"N{part}_{kind}": 1
            for part in ("context", "feature_list")
            for kind in ("sparse", "dense")
        },
    ),
    raw("ParseSingleSequenceExample", serialized=SEQUENCES[0, ...], debug_name="", **LIST_TYPES),
    raw(
        "ParseSingleExample",
        serialized=RECORDS[0, ...],
        dense_defaults=[np.int64([3, 4])],
        num_sparse=1,
        sparse_keys=["x"],
        dense_keys=["n"],
        sparse_types=[tf.float32],
        dense_shapes=[[2]],
    ),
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
