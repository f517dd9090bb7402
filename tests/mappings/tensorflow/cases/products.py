from itertools import product

import numpy as np

from tests.arrays import complexes, floats, ints
from tests.mappings.tensorflow.harness import raw, tf

CASES = [
    raw("MatMul", a=ints(2, 3, high=2**30), b=ints(3, 4, high=2**30)),
    raw("MatMul", a=floats(2, 0), b=floats(0, 4)),
    raw("MatMul", a=floats(2, 3, dtype="f2"), b=floats(3, 4, dtype="f2")),
    raw("MatMul", a=floats(2, 3), b=floats(2, 3)).using(fails="MatMul"),
    raw("BatchMatMulV2", x=floats(2, 3, 4), y=floats(5, 4), adj_y=True),
    raw("BatchMatMulV2", x=floats(0, 4, 3), y=floats(1, 4, 2), adj_x=True),
    raw("BatchMatMulV3", x=floats(2, 3, 4), y=floats(4, 2), Tout=tf.float32),
    raw(
        "BatchMatMulV3",
        x=ints(2, 3, 4, dtype=np.int8, low=-128, high=128),
        y=ints(2, 4, 2, dtype=np.int8, low=-128, high=128),
        Tout=tf.int32,
    ),
    raw("BiasAdd", value=floats(2, 3, 4), bias=floats(4)),
    raw("BiasAdd", value=ints(0, 4), bias=ints(4)),
    raw("BiasAddV1", value=floats(2, 4), bias=floats(4)),
    *(
        raw("BiasAdd", value=floats(*[3] * rank), bias=floats(3), data_format="NCHW")
        for rank in range(3, 6)
    ),
]
for left, right in product([False, True], repeat=2):
    CASES += [
        raw(
            "MatMul",
            a=complexes(3, 3),
            b=complexes(3, 3, seed=1),
            transpose_a=left,
            transpose_b=right,
        ),
        raw("BatchMatMul", x=floats(2, 3, 3), y=floats(2, 3, 3, seed=1), adj_x=left, adj_y=right),
        raw(
            "BatchMatMulV2", x=complexes(2, 1, 3, 3), y=complexes(4, 3, 3), adj_x=left, adj_y=right
        ),
    ]
