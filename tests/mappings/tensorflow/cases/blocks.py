import numpy as np
import tensorflow as tf

from tests.arrays import floats, ints
from tests.mappings.tensorflow.harness import raw


def channels_first(op):
    def reference(x):
        return tf.transpose(op(tf.transpose(x, [0, 2, 3, 1]), 2), [0, 3, 1, 2])

    return reference


CASES = [
    raw("SpaceToBatchND", input=floats(2, 5, 3), block_shape=[2], paddings=[[1, 0]]),
    raw(
        "SpaceToBatchND",
        input=ints(2, 4, 4, 1, 2),
        block_shape=np.int32([2, 3]),
        paddings=np.int32([[0, 0], [1, 1]]),
    ).using(static_only=True),
    raw("SpaceToBatchND", input=floats(0, 4), block_shape=[2], paddings=[[0, 0]]),
    raw("SpaceToBatchND", input=floats(1, 5), block_shape=[2], paddings=[[0, 0]]).using(
        fails="reshape"
    ),
    raw(
        "BatchToSpaceND",
        input=floats(12, 2, 3, 2),
        block_shape=[2, 3],
        crops=np.int32([[1, 0], [2, 1]]),
    ),
    raw("SpaceToBatch", input=floats(1, 4, 3, 2), paddings=[[0, 0], [0, 1]], block_size=2),
    raw("BatchToSpace", input=floats(8, 2, 3, 2), crops=[[0, 1], [1, 0]], block_size=2),
    raw("SpaceToDepth", input=floats(2, 4, 6, 3), block_size=2),
    raw("DepthToSpace", input=floats(2, 2, 3, 8), block_size=2),
    raw("SpaceToDepth", input=floats(2, 3, 4, 6), block_size=2, data_format="NCHW").using(
        reference=channels_first(tf.nn.space_to_depth)
    ),
    raw("DepthToSpace", input=floats(2, 8, 2, 3), block_size=2, data_format="NCHW").using(
        reference=channels_first(tf.nn.depth_to_space)
    ),
]
