"""TensorFlow's functions, called on the tensors of a Keras 2 model."""

import numpy as np
import pytest

import graphferry as gf
from graphferry.mappings.keras.tensorflow_ops.layers import op_layer
from tests.arrays import floats, ints
from tests.mappings.keras.expressions import assert_each_agrees

ARRAYS = {
    "x": floats(2, 3, 4),
    "p": floats(2, 3, 4, low=0.1, high=0.9, seed=1),
    "i": ints(2, 3, 4),
    "j": ints(2, 3, low=0, high=3),
    "im": floats(2, 6, 4, 4, low=0, high=1),
}


def each(module, functions, *arguments):
    return "".join(f"{module}{name}({args})\n" for name in functions.split() for args in arguments)


LINES = [
    each("math.", "abs acos asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp", "p"),
    each("math.", "expm1 floor is_finite is_inf is_nan lgamma log log1p log_sigmoid negative", "p"),
    each(
        "math.", "reciprocal rint round rsqrt sigmoid sign sin sinh softplus sqrt square tan", "p"
    ),
    each("math.", "add subtract multiply divide truediv maximum minimum pow", "p, x", "2, i * i"),
    each(
        "math.",
        "atan2 divide_no_nan multiply_no_nan squared_difference xdivy xlogy xlog1py",
        "x, p",
    ),
    each(
        "math.", "equal not_equal less less_equal greater greater_equal floordiv floormod", "i, 2"
    ),
    each("math.", "logical_and logical_or logical_xor", "x > 0, i > 0"),
    each("math.reduce_", "sum prod mean max min std variance logsumexp", "x", "x, [0, 2], True"),
    each("math.", "argmax argmin cumsum cumprod count_nonzero l2_normalize", "x", "x, 1"),
    each("bitwise.", "bitwise_and bitwise_or bitwise_xor left_shift right_shift", "i, 3"),
    each("nn.", "relu relu6 elu selu gelu silu leaky_relu softsign softmax log_softmax tanh", "x"),
    each("nn.", "max_pool avg_pool max_pool2d avg_pool2d", "im, [1, 3, 2, 1], 2, 'SAME'"),
    each("nn.", "conv2d depthwise_conv2d convolution", "im, w(2, 2, 4, 3), [1, 2, 2, 1], 'SAME'"),
    each("nn.", "depth_to_space space_to_depth", "im, 2"),
    each(
        "image.",
        "flip_left_right flip_up_down rgb_to_hsv hsv_to_rgb rgb_to_grayscale",
        "im[..., 1:]",
    ),
    each("", "identity stop_gradient zeros_like ones_like shape size sort argsort transpose", "x"),
    """\
    x + 1, 2 - x, x * np.float64([1, 2, 3, 4]), 1 / p, -x, i // 2, i % 3, x ** 2, abs(x)
    ~(x > 0) & (p <= 0.5) | (i < 0), x @ w(4, 2), math.add_n([x, p]), math.reduce_any(x > 0, 1)
    x[:, -1], x[..., ::-2, None], x[0, 1:], x[:, : shape(x)[1] - 1], strided_slice(x, [0, 1], [2, 3])
    reshape(x, (shape(x)[0], -1)), reshape(x, [-1, 2]), expand_dims(x, 1), squeeze(x[:, :1], 1)
    transpose(x, [0, 2, 1]), linalg.matrix_transpose(x)
    tile(x, [1, 2, 1]), slice(x, [0, 1, 0], [-1, 2, 3])
    concat([x, p], -1), stack([x, p], 1), unstack(x, axis=1), split(x, 2, -1), split(x, [1, -1], 2)
    cast(x, int32), cast(i, 'float16'), convert_to_tensor(x)
    bitcast(x, int32), ensure_shape(x, [None, 3, 4])
    pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=2), pad(x, [[0, 0], [1, 1], [2, 0]], 'REFLECT')
    gather(x, [2, 0], axis=2), gather(x, j, batch_dims=1)
    gather_nd(x, j[..., None], 1), gather_nd(x, [[1, 2]])
    where(x > 0, x, 0.5), where(i > 0), clip_by_value(x, -1, 0.5), boolean_mask(x, j > 0)
    zeros(shape(x)), ones(shape(j), int32), fill(shape(x), 2.5)
    range(shape(x)[1]), broadcast_to(x[0, 0], [2, 4])
    one_hot(j, 3), one_hot(j, 4, 5, -1, 1), sequence_mask(j, 4)
    reverse(x, [1]), roll(x, 1, 2), repeat(x, 2, 1)
    matmul(x, p, transpose_b=True), tensordot(x, w(4, 2), 1)
    linalg.band_part(x, -1, 0), math.top_k(x, 2)
    norm(x), norm(x, 1, -1, True), nn.moments(x, [1]), nn.bias_add(x, w(4)), nn.leaky_relu(x, 0.3)
    nn.softmax(x, 1), nn.gelu(x, True), nn.batch_normalization(x, w(4), p, None, w(4), 0.01)
    nn.conv1d(x, w(2, 4, 3), 2, 'VALID'), nn.max_pool1d(x, 2, 1, 'VALID'), nn.lrn(im, 1)
    image.resize(im, (3, 7)), image.resize(im, shape(im)[1:3] * 2, 'nearest')
    image.extract_patches(im, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], 'VALID')
    math.real(signal.fft(complex(x, p))), math.unsorted_segment_sum(x, j, 3), raw_ops.Relu(features=x)
    """,
]


@pytest.mark.parametrize("suffix", [".h5", pytest.param(".keras", marks=pytest.mark.exhaustive)])
@pytest.mark.filterwarnings("ignore")
def test_functions(tmp_path, suffix):
    import tensorflow as tf
    import tf_keras

    names = {**vars(tf), "np": np, "w": floats}
    # Keras 2 cannot write an ellipsis into a .keras file.
    lines = [x for x in "".join(LINES).splitlines() if suffix == ".h5" or "..." not in x]
    assert_each_agrees(tf_keras, "\n".join(lines), names, ARRAYS, tmp_path / f"m{suffix}")


def test_a_function_without_a_mapping(tmp_path):
    import tensorflow as tf
    import tf_keras

    x = tf_keras.Input([2])
    tf_keras.Model(x, tf.nn.dropout(x, 0.5)).save(tmp_path / "m.keras")
    with pytest.raises(gf.GraphFerryError, match=r"nn\.dropout has no mapping"):
        gf.load(tmp_path / "m.keras")


def test_an_op_layer():
    """Only TensorFlow before 2.4 writes these, so the config is typed here."""
    attrs = {"N": {"i": "3"}, "T": {"type": "DT_FLOAT"}, "Tidx": {"type": "DT_INT32"}}
    node_def, constants = {"op": "ConcatV2", "attr": attrs}, {"3": -1, "1": [7]}
    model = gf.trace(
        lambda x: op_layer([x, -x], node_def=node_def, constants=constants),
        x=gf.TensorType("float32", [1]),
    )
    np.testing.assert_array_equal(model([2]), np.float32([2, 7, -2]), strict=True)
