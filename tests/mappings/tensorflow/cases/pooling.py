from itertools import product

import numpy as np

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import raw, tf
from tests.mappings.tensorflow.layouts import in_both_layouts

IMAGES, VOLUMES, TIES = (
    floats(2, 7, 6, 4),
    floats(2, 4, 5, 6, 2),
    ints(2, 7, 6, 3, dtype="f4", high=0),
)
SAME = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
VALID = {"ksize": [1, 2, 3, 1], "strides": [1, 3, 2, 1], "padding": "VALID"}
WIDE = {"ksize": [1, 20, 1, 1], "strides": [1, 1, 4, 1], "padding": "SAME"}
ACROSS_CHANNELS = {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"}


def fed(geometry):
    return {**geometry, **{name: np.int32(geometry[name]) for name in ("ksize", "strides")}}


NOT_FINITE = np.float32([-np.inf, -np.inf, np.nan, 1, 1, np.nan, np.nan, np.nan]).reshape(
    1, 1, 8, 1
)
PAIRS = {"ksize": [1, 1, 2, 1], "strides": [1, 1, 2, 1], "padding": "VALID"}

CASES = [
    raw("MaxPool", input=NOT_FINITE, **PAIRS),
    raw("MaxPool", input=NOT_FINITE.astype("f2"), **PAIRS),
    raw("MaxPool", input=IMAGES.astype(tf.bfloat16.as_numpy_dtype), **SAME),
    raw("MaxPoolV2", input=NOT_FINITE, **fed(PAIRS)),
    raw("MaxPoolWithArgmax", input=NOT_FINITE, **PAIRS),
    raw("MaxPoolWithArgmax", input=awkward(2, 5, 5, 3), **SAME),
    raw("AvgPool", value=awkward(2, 5, 5, 3), **SAME),
    raw("MaxPool", input=ints(1, 5, 5, 2, dtype=np.int8), **SAME),
    raw("MaxPool", input=IMAGES[:0], **SAME),
    raw("MaxPool", input=IMAGES, **ACROSS_CHANNELS),
    raw("MaxPoolV2", input=IMAGES, **fed(ACROSS_CHANNELS)),
    raw("MaxPoolV2", input=IMAGES, **fed(SAME)),
    raw("AvgPool", value=IMAGES.astype("f2"), **SAME),
    *in_both_layouts(
        "MaxPool",
        "input",
        input=TIES,
        **{**SAME, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 1, 0, 1, 0, 0]},
    ),
]
for geometry in (SAME, VALID, WIDE):
    CASES += [
        *in_both_layouts("AvgPool", "value", value=IMAGES, **geometry),
        *in_both_layouts("MaxPool", "input", input=IMAGES, **geometry),
        *in_both_layouts("MaxPoolV2", "input", input=IMAGES, **geometry),
        raw("MaxPoolWithArgmax", input=TIES, **geometry),
        raw("MaxPoolWithArgmax", input=IMAGES, include_batch_in_index=True, **geometry),
    ]
for op_type, padding in product(["AvgPool3D", "MaxPool3D"], ["SAME", "VALID"]):
    CASES += in_both_layouts(
        op_type,
        "input",
        "NCDHW",
        input=VOLUMES,
        ksize=[1, 2, 3, 4, 1],
        strides=[1, 1, 2, 3, 1],
        padding=padding,
    )
