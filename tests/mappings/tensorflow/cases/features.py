import numpy as np
import tensorflow as tf

from tests.arrays import bools, floats, ints, strings
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.cases.sparse import AT, SHAPE, WORDS, i64
from tests.mappings.tensorflow.harness import raw

NUMBERS = i64(-1, 2**40 + 3, 7)
MATRIX = ints(4, 2, dtype=np.int64)
FEATURES = {
    "indices": [AT, AT],
    "values": [WORDS, NUMBERS],
    "shapes": [SHAPE, SHAPE],
    "dense_inputs": [MATRIX, strings(*"wxyz").reshape(4, 1)],
}
SPLITS, COUNTED = i64(0, 3, 3, 5), i32(2, 0, 2, 9, 1)
COUNTED_AT = i64([0, 1], [0, 2], [0, 4], [2, 0], [2, 3])
TOKENS, SENTENCES = strings("a", "", "ccc", "d", "e"), i64(0, 4, 4, 5)
IMAGES = floats(2, 4, 5, 2)
TRANSFORMS = np.float32(
    [[3.3, -1.2, -6.5, 2.1, 4.4, -9, 0.1, 0.02], [1, 0, -1.5, 0, 1, 0.5, -0.5, 0]]
)


def cross(hashed, buckets):
    return raw(
        "SparseCross",
        **FEATURES,
        hashed_output=hashed,
        num_buckets=buckets,
        hash_key=0xDECAFCAFFE,
        out_type=tf.int64 if hashed else tf.string,
        internal_type=tf.int64,
    )


def ragged_cross(hashed):
    return raw(
        "RaggedCross",
        ragged_values=[NUMBERS],
        ragged_row_splits=[i32(0, 2, 2, 3, 3)],
        sparse_indices=[AT],
        sparse_values=[WORDS],
        sparse_shape=[SHAPE],
        dense_inputs=[MATRIX],
        input_order="DRS",
        hashed_output=hashed,
        num_buckets=100 * hashed,
        hash_key=-5,
        out_values_type=tf.int64 if hashed else tf.string,
        out_row_splits_type=tf.int32,
    )


def ngrams(widths, pad, short=False, data=TOKENS, splits=SENTENCES):
    return raw(
        "StringNGrams",
        data=data,
        data_splits=splits,
        separator="|",
        ngram_widths=widths,
        left_pad="<",
        right_pad=">",
        pad_width=pad,
        preserve_short_sequences=short,
    )


def warp(interpolation, fill_mode, images=IMAGES, transforms=TRANSFORMS):
    return raw(
        "ImageProjectiveTransformV3",
        images=images,
        transforms=transforms,
        output_shape=i32(5, 6),
        fill_value=7.5,
        interpolation=interpolation,
        fill_mode=fill_mode,
    )


CASES = [
    cross(True, 1000),
    cross(True, 0),
    cross(False, 0),
    raw("SparseCrossV2", **FEATURES, sep=strings("-").reshape(())),
    raw("SparseCrossHashed", **FEATURES, num_buckets=97, strong_hash=False, salt=[1, 2]),
    ragged_cross(True),
    ragged_cross(False),
    raw("RaggedBincount", splits=SPLITS, values=COUNTED, size=scalar(4), weights=floats(5)),
    raw(
        "RaggedBincount", splits=SPLITS, values=COUNTED, size=3, weights=ints(0), binary_output=True
    ),
    raw("RaggedBincount", splits=SPLITS, values=-COUNTED, size=3, weights=ints(0)).using(
        fails="negative"
    ),
    *(
        raw(
            "SparseBincount",
            indices=at,
            values=COUNTED,
            dense_shape=shape,
            size=4,
            weights=floats(0),
        )
        for at, shape in [(COUNTED_AT, SHAPE), (i64([0], [1], [2], [4], [5]), i64(6))]
    ),
    raw(
        "DenseCountSparseOutput",
        values=COUNTED,
        weights=floats(5),
        binary_output=False,
        minlength=12,
    ),
    raw(
        "DenseCountSparseOutput",
        values=abs(MATRIX),
        weights=[],
        binary_output=True,
        maxlength=3,
    ),
    raw(
        "SparseCountSparseOutput",
        indices=COUNTED_AT,
        values=COUNTED,
        dense_shape=SHAPE,
        weights=ints(0),
        binary_output=False,
    ),
    raw(
        "RaggedCountSparseOutput",
        splits=SPLITS,
        values=COUNTED,
        weights=ints(5),
        binary_output=False,
    ),
    raw(
        "BoostedTreesBucketize",
        float_values=[np.float32([-9, 0, 0.5, 1, 2, 9, np.nan]), floats(7)],
        bucket_boundaries=[np.float32([0, 1, 2]), floats(0)],
    ).using(
        # TensorFlow no longer has the kernel. These follow from the source of the one that it had.
        reference=lambda *inputs: [tf.constant([0, 0, 1, 1, 2, 2, 0]), tf.zeros([7], tf.int32)]
    ),
    *(
        raw("Fingerprint", data=data, method="farmhash64")
        for data in (floats(2, 3, 2), bools(3), WORDS, strings(*"abcdef").reshape(2, 3))
    ),
    ngrams([2, 1, 3], 0),
    ngrams([3], -1, splits=i32(0, 4, 4, 5)),
    ngrams([6, 5], 1, short=True),
    ngrams([2], -1, data=TOKENS[:0], splits=i64(0, 0)),
    *(
        raw(
            "UnsortedSegmentJoin",
            inputs=data,
            segment_ids=i32(2, 0, 2),
            num_segments=4,
            separator="-",
        )
        for data in (TOKENS[1:4], strings("a", "", "", "d", "", "").reshape(3, 2))
    ),
    *(
        warp(interpolation, fill_mode)
        for interpolation in ("NEAREST", "BILINEAR")
        for fill_mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
    ),
    warp("BILINEAR", "WRAP", ints(2, 1, 3, 1, low=0, high=256, dtype=np.uint8), TRANSFORMS[1:]),
    raw(
        "ImageProjectiveTransformV2",
        images=IMAGES.astype(np.float16),
        transforms=TRANSFORMS[1:],
        output_shape=[3, 4],
        interpolation="BILINEAR",
    ),
]
