import numpy as np

from tests.arrays import awkward, complexes, floats, ints
from tests.mappings.tensorflow.harness import case, raw, tf

X, VOLUMES = floats(2, 5, 6, 4), floats(1, 3, 4, 5, 2)
TIES = ints(2, 5, 6, 4, low=0, high=3).astype(np.float32)
SAME = {"strides": [1, 2, 2, 1], "padding": "SAME"}
POOL = {"ksize": [1, 3, 2, 1], **SAME}
POOL_3D = {"ksize": [1, 2, 2, 3, 1], "strides": [1, 1, 2, 2, 1], "padding": "SAME"}
BOXES = np.float32([[0.11, 0.23, 0.87, 0.71], [-0.21, 0.13, 0.63, 1.17]])


def gradient(name, function, *inputs):
    """TensorFlow's own gradient graph for a sum of the results, each with a different weight."""

    def build(*xs):
        y = function(*xs)
        weights = tf.sin(tf.cast(tf.range(tf.size(y)), y.dtype))
        found = tf.gradients(y, xs, tf.reshape(weights, tf.shape(y)))
        return [tf.convert_to_tensor(each) for each in found]

    return case(name, build, *inputs).using(ranked_only=True)


def batch_norm(op_type, is_training, **attrs):
    def function(x, scale, offset):
        statistics = {"mean": floats(4), "variance": floats(4, low=0.5)}
        given = {"x": x, "scale": scale, "offset": offset, "is_training": is_training}
        return getattr(tf.raw_ops, op_type)(**given, **statistics, **attrs)[0]

    return gradient(op_type, function, X, floats(4, seed=1), floats(4, seed=2))


def resized(op_type, **attrs):
    op = getattr(tf.raw_ops, op_type)
    return gradient(op_type, lambda x: op(images=x, size=[7, 4], **attrs), X)


def segments(name):
    given = {"indices": np.int32([3, 0, 3, 1]), "segment_ids": np.int32([0, 0, 2, 2])}
    return raw(f"SparseSegment{name}Grad", grad=floats(3, 2), output_dim0=5, **given).using(
        ranked_only=True
    )


def argmax_pool(**attrs):
    return gradient(
        "MaxPoolWithArgmax", lambda x: tf.nn.max_pool_with_argmax(x, **POOL, **attrs)[0], TIES
    )


def recurrence(x):
    """Each step reads a list twice, so that its gradient is a sum of lists."""
    rows = tf.TensorArray(x.dtype, 3).unstack(x)

    def step(i, h):
        return i + 1, tf.tanh(h * rows.read(i) + rows.read(2 - i))

    return tf.while_loop(lambda i, h: i < 3, step, [0, x[0]])[1]


Y, G = np.repeat(awkward(16), 16), np.tile(awkward(16), 16)
CASES = [
    *(
        raw(f"{name}Grad", y=y, dy=dy)
        for name in ("Inv", "Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh")
        for y, dy in [(Y, G), (complexes(3), complexes(3, seed=1))]
    ),
    *(raw(f"{name}Grad", gradients=G, outputs=Y) for name in ("Elu", "Selu")),
    *(
        raw(f"{name}Grad", gradients=floats(256), features=Y)
        for name in ("Relu", "Relu6", "LeakyRelu", "Softplus", "Softsign")
    ),
    raw("BiasAddGrad", out_backprop=X).using(ranked_only=True),
    raw("BiasAddGrad", out_backprop=X, data_format="NCHW").using(ranked_only=True),
    gradient("AvgPool", lambda x: tf.raw_ops.AvgPool(value=x, **POOL), X),
    gradient("AvgPool3D", lambda x: tf.raw_ops.AvgPool3D(input=x, **POOL_3D), VOLUMES),
    gradient("MaxPool", lambda x: tf.raw_ops.MaxPool(input=x, **POOL), TIES),
    gradient("MaxPoolV2", lambda x: tf.raw_ops.MaxPoolV2(input=x, **POOL), X),
    gradient("MaxPool3D", lambda x: tf.raw_ops.MaxPool3D(input=x, **POOL_3D), VOLUMES),
    argmax_pool(),
    argmax_pool(include_batch_in_index=True),
    gradient("Conv2D", lambda x, w: tf.nn.conv2d(x, w, **SAME), X, floats(3, 2, 4, 3)),
    gradient(
        "Conv3D",
        lambda x, w: tf.nn.conv3d(x, w, [1, 1, 2, 1, 1], "VALID"),
        VOLUMES,
        floats(2, 2, 3, 2, 3),
    ),
    gradient("Depthwise", lambda x, w: tf.nn.depthwise_conv2d(x, w, **SAME), X, floats(3, 2, 4, 2)),
    gradient("LRN", lambda x: tf.nn.lrn(x, 1, 1.5, 0.3, 0.75), X),
    batch_norm("FusedBatchNorm", False),
    batch_norm("FusedBatchNormV2", True),
    batch_norm("FusedBatchNormV3", False, epsilon=0.1),
    batch_norm("FusedBatchNormV3", True, epsilon=0.1),
    resized("ResizeBilinear", half_pixel_centers=True),
    resized("ResizeBicubic", half_pixel_centers=True),
    resized("ResizeNearestNeighbor", align_corners=True),
    gradient("ScaleAndTranslate", lambda x: tf.image.resize(x, [3, 8], "lanczos3"), X),
    gradient("Crop", lambda x, boxes: tf.image.crop_and_resize(x, boxes, [1, 0], [3, 4]), X, BOXES),
    gradient("MirrorPad", lambda x: tf.pad(x, [[2, 1], [0, 3]], "REFLECT"), floats(3, 4)),
    gradient("StridedSlice", lambda x: x[1, None, ::-2, ..., 1:3], X),
    gradient("Concat", lambda a, b: tf.concat([a, b, a], -2), X, X[:, :, :2]),
    gradient("Broadcast", lambda a, b: a * b + b, floats(3, 1, 4), floats(2, 1)),
    gradient("FakeQuant", lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1, 1.5), X),
    gradient(
        "FakeQuant", tf.quantization.fake_quant_with_min_max_vars, X, np.float32(-1), np.float32(1)
    ),
    gradient(
        "FakeQuant",
        tf.quantization.fake_quant_with_min_max_vars_per_channel,
        X,
        floats(4, high=-0.1),
        floats(4, low=0.1),
    ),
    gradient("While", recurrence, floats(3, 4)),
    *map(segments, ("Sum", "Mean", "SqrtN")),
    *(
        raw("BroadcastGradientArgs", s0=np.array(a, np.int32), s1=np.array(b, np.int32))
        for a, b in [([2, 1, 1], [1, 3]), ([1, 2], [1, 2]), ([1, 2], [2]), ([], [0, 1])]
    ),
    raw("BroadcastGradientArgs", s0=np.int32([2]), s1=np.int32([3])).using(fails="broadcast"),
]
