"""Whole Keras 3 models, through `model.export()`, at two batch sizes."""

import keras
import numpy as np
import pytest

import graphferry as gf
from tests.arrays import floats, ints
from tests.mappings.tensorflow.harness import tf

layers = keras.layers
TEXTS = ["The ferry leaves at dawn!", "", "a graph, a FERRY", "unheard-of words", "dawn"]


def calibrated(model, images):
    """Fresh batch-norm statistics and layer scales make the logits too flat to prove anything."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
        elif "layer_scale" in layer.name:
            layer.gamma.assign(np.full(layer.gamma.shape, 0.5, np.float32))
    model(images, training=True)
    return model


def application(build):
    images = floats(8, 64, 64, 3, low=0, high=255)
    model = build(weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None)
    return calibrated(model, images), images


def padded_tokens():
    tokens = ints(5, 7, low=1, high=50)
    return np.where(np.arange(7) < np.array([[3], [7], [1], [5], [2]]), tokens, 0)


def transformer():
    tokens = keras.Input([None], dtype="int32")
    x = layers.Embedding(50, 16, mask_zero=True)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x))), padded_tokens()


def masked_gru():
    recurrent = layers.Bidirectional(layers.GRU(8, return_sequences=True))
    stack = [layers.Embedding(50, 6, mask_zero=True), recurrent, layers.LSTM(4)]
    return keras.Sequential([keras.Input([None], dtype="int32"), *stack]), padded_tokens()


def text_classifier():
    vectorizer = layers.TextVectorization(output_sequence_length=6)
    vectorizer.adapt(TEXTS[:3])
    stack = [vectorizer, layers.Embedding(20, 8), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    return keras.Sequential([keras.Input([1], dtype="string"), *stack]), np.array(TEXTS, object)[
        :, None
    ]


MODELS = {
    "EfficientNetB0": lambda: application(keras.applications.EfficientNetB0),
    "ConvNeXtTiny": lambda: application(keras.applications.ConvNeXtTiny),
    "transformer": transformer,
    "masked GRU": masked_gru,
    "text": text_classifier,
}


@pytest.mark.parametrize("name", MODELS)
def test_an_export_matches_tensorflow(name, tmp_path):
    keras.utils.set_random_seed(0)
    source, samples = MODELS[name]()
    source.export(tmp_path / "model", verbose=False)
    model = gf.load(tmp_path / "model")
    (dtype,) = (type.dtype for type in model.inputs.values())
    for batch in (samples[:1].astype(dtype), samples[1:5].astype(dtype)):
        expected = source(tf.constant(batch)).numpy()
        np.testing.assert_allclose(model(batch), expected, atol=1e-4 * np.abs(expected).max())
    assert expected.std(axis=0).mean() > 0.01 * np.abs(expected).max()
