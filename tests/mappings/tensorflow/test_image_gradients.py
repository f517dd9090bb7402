"""Gradients through resampling and fake quantisation agree with TensorFlow's."""

import numpy as np
import pytest
import tensorflow as tf

import graphferry as gf
from tests.arrays import assert_close, floats
from tests.mappings.tensorflow.harness import case

X = floats(2, 5, 4, 3)
RANGE = np.float32([-1, -0.4, 0]), np.float32([0.7, 1.5, 0])
CASES = [
    *(
        case(method, lambda x, method=method: tf.image.resize(x, [3, 7], method), X)
        for method in ("nearest", "bilinear", "bicubic", "lanczos3")
    ),
    case("crop", lambda x: tf.image.crop_and_resize(x, [[0.1, -0.2, 0.8, 0.9]], [1], [3, 4]), X),
    case("fake", tf.quantization.fake_quant_with_min_max_vars_per_channel, X, *RANGE),
    case(
        "V2",
        lambda x: tf.raw_ops.QuantizeAndDequantizeV2(
            input=x, input_min=-1, input_max=1, range_given=True
        ),
        X,
    ),
    case("V4", lambda x: tf.quantization.quantize_and_dequantize_v2(x, -1, 1, range_given=True), X),
]


@pytest.mark.parametrize("item", CASES, ids=lambda item: item.name)
def test_gradient(item):
    def loss(*inputs):
        return tf.sin(item.build(*inputs))

    ours = gf.grad(item.using(build=loss).load()).run(item.feeds).values()
    theirs = item.using(build=lambda *inputs: tf.gradients(loss(*inputs), inputs)).expected()
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want)
