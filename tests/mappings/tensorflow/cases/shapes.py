import numpy as np
import tensorflow as tf

from tests.arrays import bools, floats, ints, strings
from tests.mappings.tensorflow.harness import case, raw

X = floats(2, 3, 4)
WIDTHS = [[0, 1], [2, 0], [1, 2]]


def i32(*values):
    return np.array(values, np.int32)


def scalar(value, dtype=np.int32):
    return np.array(value, dtype)


def after_no_op(x):
    with tf.control_dependencies([tf.no_op()]):
        return tf.identity(x)


def after_placeholder(x):
    """A control edge from a placeholder does not make it an input."""
    with tf.control_dependencies([tf.raw_ops.PlaceholderV2(dtype=tf.float32, shape=[])]):
        return tf.identity(x)


CASES = [
    *(raw(op, input=X) for op in ("Identity", "Snapshot", "Copy", "CopyHost", "PreventGradient")),
    raw("DeepCopy", x=X),
    raw("IdentityN", input=[X, strings("a")]),
    case("NoOp", after_no_op, X),
    case("PlaceholderV2", after_placeholder, X).using(producer=22, reference=tf.identity),
    raw("PlaceholderWithDefault", input=[1.0, 2.0], shape=[None]),
    raw("PlaceholderWithDefault", input=X, shape=None),
    *(raw(op, input=x) for op in ("Shape", "Size", "Rank") for x in (X, floats(), floats(0, 2))),
    raw("Shape", input=X, out_type=tf.int64),
    raw("ShapeN", input=[X, floats(5)]),
    raw("EnsureShape", input=X, shape=[2, None, 4]),
    raw("EnsureShape", input=X, shape=[3, None, 4]).using(fails="do not match"),
    raw("Fill", dims=i32(2, 0, 3), value=floats()),
    raw("Fill", dims=[2], value="text"),
    *(raw("ZerosLike", x=x) for x in (X, bools(2), strings("a"))),
    *(raw("OnesLike", x=x) for x in (X, bools(2))),
    raw("BroadcastTo", input=floats(3, 1), shape=i32(2, 3, 4)),
    raw("BroadcastTo", input=floats(3, 2), shape=i32(3, 1)).using(fails="reshape"),
    *(raw("Reshape", tensor=X, shape=shape) for shape in ([-1, 4], i32(4, -1, 2), [24])),
    raw("Reshape", tensor=floats(0, 6), shape=[0, -1]),
    raw("Reshape", tensor=floats(0, 6), shape=[-1, 2]),
    raw("Reshape", tensor=X, shape=[5, -1]).using(fails="reshape"),
    *(raw("Transpose", x=X, perm=perm) for perm in ([2, 0, 1], i32(1, 2, 0))),
    *(raw("ExpandDims", input=X, axis=axis) for axis in (0, -1, [2], scalar(1))),
    *(raw("Squeeze", input=floats(1, 3, 1), axis=axes) for axes in ([], [-1], [0, 2])),
    *(raw("ConcatV2", values=[X, floats(2, 0, 4), -X], axis=axis) for axis in (1, -2, scalar(1))),
    raw("Concat", concat_dim=0, values=[strings("a"), strings("b", "c")]),
    *(raw("Pack", values=[X, -X], axis=axis) for axis in (0, -1, 2)),
    *(raw("Unpack", value=X, num=3, axis=axis) for axis in (1, -2)),
    raw("Unpack", value=X, num=2, axis=1).using(fails="length 2"),
    *(raw("Split", axis=axis, value=X, num_split=2) for axis in (0, -1, scalar(2))),
    raw("Split", axis=1, value=X, num_split=2).using(fails="evenly"),
    raw("SplitV", value=X, size_splits=[1, -1, 0], axis=-1, num_split=3),
    raw("SplitV", value=X, size_splits=i32(2, 1), axis=1, num_split=2),
    *(raw("Tile", input=X, multiples=counts) for counts in ([2, 1, 3], i32(1, 0, 2))),
    *(raw("Pad", input=X, paddings=widths) for widths in (WIDTHS, np.int64(WIDTHS))),
    raw("Pad", input=strings("a"), paddings=[[1, 1]]),
    raw("Pad", input=floats(3), paddings=np.int32([[-1, 0]])).using(fails="negative"),
    raw("PadV2", input=ints(2, 0, 1), paddings=WIDTHS, constant_values=scalar(7)),
    *(raw("MirrorPad", input=X, paddings=WIDTHS, mode=mode) for mode in ("REFLECT", "SYMMETRIC")),
    raw("Slice", input=X, begin=[1, 0, 2], size=[-1, 2, 0]),
    raw("Slice", input=X, begin=i32(0, 1, 1), size=i32(2, -1, 2)),
    raw("Slice", input=X, begin=[0, 0, 3], size=[1, 1, 2]).using(fails="inside"),
    case("StridedSlice", lambda x: [x[::-1, None, 1:, -1], x[..., None, 9:0:-2], x[1, ..., 0]], X),
    case("StridedSlice", lambda x, i: [x[i], x[:, i:], x[..., ::i]], X, scalar(-2)),
    case("StridedSlice", lambda x, i: x[i], X, scalar(2)).using(fails="out of"),
    raw("Range", start=scalar(7), limit=scalar(-2), delta=scalar(-3)),
    raw("Range", start=scalar(0.1, np.float32), limit=1.0, delta=0.3),
    raw("Range", start=scalar(2, np.int64), limit=scalar(2, np.int64), delta=scalar(1, np.int64)),
    raw("Range", start=scalar(0), limit=3, delta=scalar(0)).using(fails="zero"),
]
