import numpy as np
import tensorflow as tf

from tests.arrays import floats, ints, strings
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.harness import raw


def i64(*values):
    return np.array(values, np.int64)


AT = i64([0, 1], [0, 3], [2, 0])
SHUFFLED = i64([2, 1], [0, 3], [2, 0])
NOWHERE = ints(0, 2, dtype=np.int64)
SHAPE = i64(4, 5)
WORDS = strings("a", "bc", "d")
NESTED = [i64(0, 2, 2, 3), i64(0, 3, 3, 5)]


def to_dense(indices, values, default, shape=SHAPE, **attrs):
    return raw(
        "SparseToDense",
        sparse_indices=indices,
        output_shape=shape,
        sparse_values=values,
        default_value=default,
        **attrs,
    )


def to_tensor(shape, values, default, partitions, kinds):
    return raw(
        "RaggedTensorToTensor",
        shape=shape,
        values=values,
        default_value=default,
        row_partition_tensors=partitions,
        row_partition_types=kinds,
    )


CASES = [
    to_dense(AT, WORDS, "?"),
    to_dense(NOWHERE, floats(0), floats()),
    *(to_dense(at, floats(), 0.0, i32(4)) for at in (scalar(2), i32(1, 3))),
    to_dense(SHUFFLED, ints(3), 9, validate_indices=False),
    to_dense(SHUFFLED, ints(3), 9).using(fails="out of order"),
    raw(
        "SparseTensorDenseAdd",
        a_indices=AT[[2, 0, 2]],
        a_values=floats(3),
        a_shape=SHAPE,
        b=floats(4, 5),
    ),
    *(
        raw("SparseReshape", input_indices=at, input_shape=SHAPE, new_shape=i64(2, -1, 2))
        for at in (AT, NOWHERE)
    ),
    raw("SparseReshape", input_indices=AT, input_shape=SHAPE, new_shape=i64(3, -1)).using(
        fails="reshape"
    ),
    *(
        raw("SparseFillEmptyRows", indices=at, values=values, dense_shape=SHAPE, default_value=fill)
        for at, values, fill in (
            (AT, floats(3), 7.0),
            (SHUFFLED, WORDS, "?"),
            (NOWHERE, ints(0), 1),
        )
    ),
    raw("RaggedRange", starts=i32(0, 5, 3, 9), limits=i32(3, 0, 3, 2), deltas=i32(2, -2, 1, 1)),
    raw("RaggedRange", starts=floats(), limits=floats(4), deltas=0.3, Tsplits=tf.int32),
    raw("RaggedRange", starts=scalar(1), limits=4, deltas=1),
    raw("RaggedRange", starts=i32(1), limits=4, deltas=0).using(fails="zero"),
    *(
        raw(
            "RaggedGather",
            params_nested_splits=NESTED,
            params_dense_values=floats(5, 2),
            indices=at,
            OUTPUT_RAGGED_RANK=at.ndim + 1,
        )
        for at in (scalar(0), i32(2, 1, 0, 2), i32(), ints(2, 3, 2, low=0, high=3))
    ),
    raw("RaggedTensorToSparse", rt_nested_splits=NESTED, rt_dense_values=floats(5, 2)),
    raw("RaggedTensorToSparse", rt_nested_splits=[i32(0, 0, 3)], rt_dense_values=WORDS),
    raw("RaggedTensorToSparse", rt_nested_splits=[i64(0)], rt_dense_values=ints(0)),
    *(
        to_tensor(shape, floats(5, 2), floats(2), NESTED, ["ROW_SPLITS"] * 2)
        for shape in (-1, i64(2, -1, 2, -1), [4, 3, 5, 2])
    ),
    *(
        to_tensor(
            shape,
            WORDS,
            "?",
            [scalar(4, np.int64), i64(0, 2, 2)],
            ["FIRST_DIM_SIZE", "VALUE_ROWIDS"],
        )
        for shape in (-1, [-1, 1], [2, 6])
    ),
    to_tensor(
        -1,
        ints(3),
        0,
        [scalar(2), i32(0, 0, 1), i32(0, 0, 1)],
        ["FIRST_DIM_SIZE", "VALUE_ROWIDS", "VALUE_ROWIDS"],
    ),
    to_tensor([-1, -1], ints(0), 0, [i64(0, 0, 0)], ["ROW_SPLITS"]),
]
