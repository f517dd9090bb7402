import numpy as np

from tests.arrays import complexes, floats, ints
from tests.mappings.tensorflow.harness import raw, tf

CASES = [
    raw("Bitcast", input=floats(2, 3), type=tf.int32),
    raw("Bitcast", input=floats(), type=tf.uint8),
    raw("Bitcast", input=floats(0, 2), type=tf.int64),
    raw("Bitcast", input=floats(3, 2, dtype=tf.bfloat16.as_numpy_dtype), type=tf.float32),
    raw("Bitcast", input=complexes(3), type=tf.float32),
    raw("Bitcast", input=floats(2, 3), type=tf.int64).using(fails="last axis of 2"),
]
for dtype in (np.int8, np.uint64):
    x = ints(6, 1, dtype=dtype, low=-128, high=128)
    y = np.array([-1, 0, 1, 7, 8, 63, 64, 100]).astype(dtype)
    CASES += [raw(op, x=x) for op in ("Invert", "PopulationCount")]
    CASES += [
        raw(op, x=x, y=y)
        for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")
    ]
