"""Gradients of whole imported models, for inputs and for weights, beside TensorFlow's."""

from pathlib import Path

import keras
import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from tests.arrays import floats
from tests.mappings.tensorflow.harness import tf

layers = keras.layers
FIXTURES = Path(__file__).parents[3] / "fixtures"


def assert_match(ours, theirs):
    assert len(ours) == len(theirs)
    for (name, got), want in zip(ours.items(), theirs, strict=True):
        assert np.abs(want).max() > 0
        error = np.abs(got - want).max() / np.abs(want).max()
        print(f"{name}: {error:.1e}")
        assert error < 1e-4, name


def gradients(model, x, weights):
    """Of `sum(sin(3 * output))`: the plain sum of a softmax is constant."""
    loss = gf.trace(lambda x: ops.sin(3 * model(x)), x=next(iter(model.inputs.values())))
    return gf.grad(loss, wrt=["x", *weights]).run({"x": x})


def test_the_digit_classifier():
    model, images = gf.load(FIXTURES / "digits.pb"), floats(4, 8, 8, 1, low=0, high=1)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        *variables, y = tf.import_graph_def(
            tf.compat.v1.GraphDef.FromString((FIXTURES / "digits.pb").read_bytes()),
            return_elements=["images:0", *model.weights, "probabilities:0"],
        )
        theirs = session.run(tf.gradients(tf.sin(3 * y), variables), {variables[0]: images})
    assert len(model.weights) == 6
    assert_match(gradients(model, images, model.weights), theirs)


MODELS = {
    "MLP": ((6,), lambda: [layers.Dense(8, "relu"), layers.Dense(8, "gelu"), layers.Dense(2)]),
    "LSTM": ((7, 5), lambda: [layers.LSTM(6, return_sequences=True), layers.LSTM(4)]),
    "GRU": ((7, 5), lambda: [layers.Bidirectional(layers.GRU(3))]),
    "images": (
        (9, 9, 2),
        lambda: [
            layers.Conv2D(4, 3, 2, "same"),
            layers.BatchNormalization(),
            layers.DepthwiseConv2D(3, padding="same", activation="relu6"),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.MaxPool2D(3, 2),
            layers.Conv2DTranspose(3, 2, 2),
            layers.LayerNormalization(),
            layers.AveragePooling2D(3, 2, "same"),
        ],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_keras_export(name, tmp_path):
    keras.utils.set_random_seed(0)
    shape, stack = MODELS[name]
    source, x = keras.Sequential([keras.Input(shape), *stack()]), floats(3, *shape)
    for weight in source.trainable_weights:
        weight.assign_add(floats(*weight.shape) / 10)
    source.export(tmp_path / "model", verbose=False)
    model = gf.load(tmp_path / "model")
    names = [weight.path for weight in source.trainable_weights]
    with tf.GradientTape() as tape:
        tape.watch(images := tf.constant(x))
        loss = tf.sin(3 * source(images))
    theirs = tape.gradient(loss, [images, *source.trainable_weights])
    assert_match(gradients(model, x, names), [gradient.numpy() for gradient in theirs])
