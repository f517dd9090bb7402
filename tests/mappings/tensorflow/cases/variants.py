import tensorflow as tf

from tests.arrays import floats, ints, strings
from tests.mappings.tensorflow.cases.sparse import AT, NESTED, SHAPE, WORDS, i64
from tests.mappings.tensorflow.harness import case


def mapped_rows(values, splits):
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    spec = tf.RaggedTensorSpec(None, values.dtype, ragged_rank=0)
    return tf.map_fn(lambda row: tf.concat([row, row[:1]], 0), rows, fn_output_signature=spec)


def repacked(batched, shape):
    def build(values, *nested):
        packed = tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=nested, rt_dense_values=values, batched_input=batched
        )
        depth = len(nested) - batched
        return tf.raw_ops.RaggedTensorFromVariant(
            encoded_ragged=tf.broadcast_to(packed, shape),
            input_ragged_rank=-1 if batched else depth,
            output_ragged_rank=depth + len(shape),
            Tvalues=values.dtype,
        )

    return build


def sparse_rows(indices, values, shape):
    packed = tf.raw_ops.SerializeManySparse(
        sparse_indices=indices, sparse_values=values, sparse_shape=shape
    )
    return packed, tf.raw_ops.DeserializeManySparse(
        serialized_sparse=packed[::-1], dtype=values.dtype
    )


def stacked_sparse(indices, values, shape):
    packed = [
        tf.raw_ops.SerializeSparse(
            sparse_indices=indices[n:],
            sparse_values=values[n:],
            sparse_shape=shape + n,
            out_type=tf.variant,
        )
        for n in (0, 2)
    ]
    return [
        tf.raw_ops.DeserializeSparse(serialized_sparse=x, dtype=values.dtype)
        for x in (packed[1], tf.stack([packed]))
    ]


CASES = [
    case("mapped_rows", mapped_rows, floats(5, 2), NESTED[1]).using(ranked_only=True),
    case("mapped_rows", mapped_rows, WORDS[:0], i64(0)).using(ranked_only=True),
    case("repacked", repacked(True, [2, 3]), strings(*"abcde"), *NESTED),
    case("repacked", repacked(False, []), ints(5, 2), *NESTED),
    case("sparse_rows", sparse_rows, AT, WORDS, SHAPE),
    case("stacked_sparse", stacked_sparse, AT, floats(3), SHAPE),
]
