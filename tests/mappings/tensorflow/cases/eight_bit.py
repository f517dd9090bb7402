import numpy as np

from tests.arrays import floats, ints
from tests.mappings.tensorflow.harness import case, tf

QUANTIZED = {tf.uint8: tf.quint8, tf.int8: tf.qint8, tf.int32: tf.qint32}


def levels(*shape, seed=0):
    return ints(*shape, dtype=np.uint8, low=0, high=256, seed=seed)


def quantized(op_type, tensors, ends, arrange=None, **attrs):
    """The op's inputs are `tensors` and then `ends`, unless `arrange` puts them otherwise."""
    op = getattr(tf.raw_ops, op_type).__wrapped__

    def build(*fed):
        xs = [tf.bitcast(x, QUANTIZED.get(x.dtype, x.dtype)) for x in fed[: len(tensors)]]
        inputs = [*xs, *fed[len(tensors) :]]
        return op(*(arrange(*inputs) if arrange else inputs), **attrs)

    return case(op_type, build, *tensors, *map(np.float32, ends))


def resized(x, size, **attrs):
    return quantized(
        "QuantizedResizeBilinear", [x], ONE, lambda x, *ends: [x, size, *ends], **attrs
    )


def joined(a, b):
    def arrange(a, b, *ends):
        return 1, [a, b], list(ends[::2]), list(ends[1::2])

    return quantized("QuantizedConcat", [a, b], [*ONE, -0.4, 2.2], arrange)


def batch_norm(scales):
    def arrange(*inputs):
        return [item for n in range(5) for item in (inputs[n], *inputs[5 + 2 * n : 7 + 2 * n])]

    return quantized(
        "QuantizedBatchNormWithGlobalNormalization",
        [X, *(levels(3, seed=n) for n in range(4))],
        [*ONE, -1, 1, 0.1, 2, -0.5, 0.7, -2, 3],
        arrange,
        out_type=tf.qint32,
        variance_epsilon=0.01,
        scale_after_normalization=scales,
    )


X, SUMS = levels(2, 6, 7, 3), ints(2, 6, 7, 3, low=-90_000, high=140_000)
ONE, TWO, WIDE = (-1.3, 3.8), (-1.3, 3.8, -0.71, 0.52), (-207163.4, 207163.4)
SAME = {"strides": [1, 2, 2, 1], "padding": "SAME"}
POOL = {"ksize": [1, 3, 3, 1], **SAME}
NARROW = {"out_type": tf.quint8}

CASES = [
    quantized("QuantizedConv2D", [X, levels(3, 2, 3, 4)], TWO, **SAME),
    quantized("QuantizedConv2D", [X, levels(3, 2, 3, 4)], (0.5, 2, -3, -1), **SAME),
    quantized("QuantizedMatMul", [levels(3, 5), levels(5, 4)], TWO),
    quantized(
        "QuantizedMatMul", [levels(5, 3), levels(4, 5)], TWO, transpose_a=True, transpose_b=True
    ),
    *(
        quantized(op_type, [levels(*a), levels(*b, seed=1)], TWO)
        for op_type in ("QuantizedAdd", "QuantizedMul")
        for a, b in [((9, 8), (9, 8)), ((9, 8), (8,)), ((40,), ()), ((1,), (40,))]
    ),
    quantized("QuantizedBiasAdd", [X, levels(3)], TWO, out_type=tf.qint32),
    quantized("QuantizedBiasAdd", [X.view("i1"), levels(3).view("i1")], TWO, out_type=tf.qint32),
    quantized("QuantizedRelu", [X], ONE),
    quantized("QuantizedRelu", [SUMS], WIDE, out_type=tf.qint32),
    quantized("QuantizedRelu6", [X], (-3, 9.5)),
    quantized("QuantizedRelu6", [X], (1, 1)),
    quantized("QuantizedMaxPool", [X], ONE, **POOL),
    quantized("QuantizedAvgPool", [X], ONE, **POOL),
    quantized("QuantizedReshape", [X], ONE, lambda x, *ends: [x, [-1, 7], *ends]),
    joined(X, X[:, :2]),
    joined(SUMS, SUMS[:, :2]),
    quantized("RequantizationRange", [SUMS], WIDE),
    quantized("RequantizationRange", [abs(SUMS)], (-5, 900)),
    quantized("Requantize", [SUMS], (*WIDE, -6.1, 9.3), **NARROW),
    quantized("Requantize", [SUMS * 9000], (-3, 11, -1, 7.7), **NARROW),
    quantized("Requantize", [SUMS], (*WIDE, 0, 0), **NARROW),
    quantized("Requantize", [SUMS], (*WIDE, 1, 2), **NARROW).using(fails="requested range"),
    quantized("QuantizeDownAndShrinkRange", [SUMS], WIDE, **NARROW),
    resized(X, [9, 5]),
    resized(X, [11, 10], half_pixel_centers=True),
    resized(SUMS, [4, 12], align_corners=True),
    resized(floats(1, 3, 4, 2), [4, 7]),
    batch_norm(True),
    batch_norm(False),
    quantized("QuantizedInstanceNorm", [X], ONE),
    quantized(
        "QuantizedInstanceNorm", [X], ONE, output_range_given=True, given_y_min=-1, given_y_max=1.5
    ),
]
