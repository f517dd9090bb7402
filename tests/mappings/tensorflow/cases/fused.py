import numpy as np

from tests.arrays import floats
from tests.mappings.tensorflow.harness import raw, tf

X, W, BIAS = floats(2, 5, 6, 3), floats(3, 2, 3, 4), floats(4)
A, B = floats(3, 5), floats(5, 4)
NORM = [floats(4, seed=1), floats(4, seed=2), floats(4, seed=3), floats(4, low=0.5)]
SAME = {"strides": [1, 2, 2, 1], "padding": "SAME"}
WIDTHS = [[0, 0], [1, 2], [2, 0], [0, 0]]
ACTIVATIONS = {
    "GeluApproximate": lambda x: tf.nn.gelu(x, approximate=True),
    "GeluExact": tf.nn.gelu,
    "Sigmoid": tf.sigmoid,
    "Tanh": tf.tanh,
    "_FusedHardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "_MklFusedMish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "_MklSwish": tf.nn.silu,
}


def conv(fused_ops, args, **attrs):
    given = {"input": X, "filter": W, "args": args, "host_args": [], "num_args": len(args)}
    return raw("_FusedConv2D", **given, fused_ops=fused_ops, **{**SAME, **attrs})


def matmul(fused_ops, args, b=B, **attrs):
    return raw("_FusedMatMul", a=A, b=b, args=args, fused_ops=fused_ops, **attrs)


def unfused(case, function):
    """For the forms that TensorFlow runs only with oneDNN, on a GPU, or wrongly."""
    return case.using(reference=lambda *fed: function())


def resized(size, **attrs):
    return raw(
        "FusedResizeAndPadConv2D", input=X[:1], size=size, paddings=WIDTHS, filter=W, **attrs
    )


def batch_norm_then_relu():
    y = tf.compat.v1.nn.fused_batch_norm(floats(2, 3, 3, 4), *NORM, 0.01, is_training=False)[0]
    return tf.nn.relu(y + floats(2, 3, 3, 4, seed=1))


BATCH_NORM = raw(
    "_FusedBatchNormEx",
    x=floats(2, 3, 3, 4),
    **dict(zip(("scale", "offset", "mean", "variance"), NORM, strict=True)),
    side_input=[floats(2, 3, 3, 4, seed=1)],
    epsilon=0.01,
    activation_mode="Relu",
    is_training=False,
)
VOLUME, VOLUME_FILTER, IN_3D = floats(1, 3, 4, 4, 2), floats(2, 2, 2, 2, 4), [1, 1, 2, 1, 1]

CASES = [
    *(conv(["BiasAdd", name], [BIAS]) for name in ("Relu", "Relu6", "Elu")),
    conv(["BiasAdd", "LeakyRelu"], [BIAS], leakyrelu_alpha=0.3, strides=[1] * 4, padding="VALID"),
    conv(["BiasAdd"], [BIAS], padding="EXPLICIT", explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0]),
    conv(["FusedBatchNorm", "Relu"], NORM, epsilon=0.01),
    conv(["BiasAdd", "Softmax"], [BIAS]).using(fails="fused_ops='Softmax'"),
    unfused(
        conv(["BiasAdd", "Add", "Relu"], [BIAS, floats(2, 3, 3, 4)]),
        lambda: tf.nn.relu(tf.nn.conv2d(X, W, **SAME) + BIAS + floats(2, 3, 3, 4)),
    ),
    matmul(["BiasAdd", "Relu"], [BIAS]),
    matmul(["BiasAdd"], [BIAS], B.T, transpose_b=True),
    *(
        unfused(matmul(["BiasAdd", name], [BIAS]), lambda f=f: f(tf.constant(A @ B + BIAS)))
        for name, f in ACTIVATIONS.items()
    ),
    unfused(
        raw(
            "_FusedDepthwiseConv2dNative",
            input=X,
            filter=W,
            args=[floats(12)],
            fused_ops=["BiasAdd", "Relu6"],
            **SAME,
        ),
        lambda: tf.nn.relu6(tf.nn.depthwise_conv2d(X, W, **SAME) + floats(12)),
    ),
    unfused(
        raw(
            "_FusedConv3D",
            input=VOLUME,
            filter=VOLUME_FILTER,
            args=[BIAS],
            fused_ops=["BiasAdd"],
            strides=IN_3D,
            padding="SAME",
        ),
        lambda: tf.nn.conv3d(VOLUME, VOLUME_FILTER, IN_3D, "SAME") + BIAS,
    ),
    unfused(
        BATCH_NORM.using(build=lambda *fed: BATCH_NORM.build(*fed)[0], ranked_only=True),
        batch_norm_then_relu,
    ),
    *(
        unfused(raw(name, features=A), lambda name=name: ACTIVATIONS[name](tf.constant(A)))
        for name in ("_MklSwish", "_MklFusedMish")
    ),
    unfused(
        raw("_MklFusedBatchMatMulV2", x=A, y=B, args=[floats(), BIAS], fused_ops=["Mul", "Add"]),
        lambda: tf.constant(A @ B * floats() + BIAS),
    ),
    unfused(
        raw("_MklLayerNorm", x=B, scale=NORM[0], offset=NORM[1], epsilon=0.01),
        lambda: tf.nn.batch_normalization(
            B, *tf.nn.moments(tf.constant(B), [1], keepdims=True), NORM[1], NORM[0], 0.01
        ),
    ).using(ranked_only=True),
    unfused(
        raw(
            "_MklFusedInstanceNorm",
            x=X,
            gamma=BIAS[:3],
            beta=BIAS[1:],
            reduction_axes=[1, 2],
            fused_ops=["Relu"],
            epsilon=0.01,
        ),
        lambda: tf.nn.relu(
            tf.nn.batch_normalization(
                X, *tf.nn.moments(tf.constant(X), [1, 2], keepdims=True), BIAS[1:], BIAS[:3], 0.01
            )
        ),
    ).using(ranked_only=True),
    raw("_TensorToHashBucketFast", input=np.int64([0, -7, 2**40]), num_buckets=1000),
    raw("_UnaryOpsComposition", x=A, op_names=["Square", "Log1p", "Round", "Neg", "Elu"]),
    raw("FusedPadConv2D", input=X[:1], paddings=WIDTHS, filter=W, mode="REFLECT", **SAME),
    # TensorFlow's kernel reads the cached rows of one image for the next.
    unfused(
        raw("FusedPadConv2D", input=X, paddings=WIDTHS, filter=W, mode="REFLECT", **SAME),
        lambda: tf.nn.conv2d(tf.pad(X, WIDTHS, "REFLECT"), W, **SAME),
    ),
    resized([8, 11], mode="SYMMETRIC", **SAME),
    resized(np.int32([4, 9]), mode="REFLECT", resize_align_corners=True, **SAME),
]
