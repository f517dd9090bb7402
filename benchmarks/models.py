"""Frozen Keras models to measure on. Each is built once, and kept in `.models/`."""

from __future__ import annotations

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

from graphferry.files import staged

FOLDER = Path(__file__).parent / ".models"
NAMES = ("MobileNetV2", "ResNet50")
INPUT, OUTPUT = "images:0", "Identity:0"
_IMAGE = (224, 224, 3)
_TO_TFLITE = """
import sys, tensorflow.compat.v1 as tf
converter = tf.lite.TFLiteConverter.from_frozen_graph(sys.argv[1], ["images"], ["Identity"])
open(sys.argv[2], "wb").write(converter.convert())
"""


def sample_images(count: int, seed: int = 0) -> np.ndarray:
    """Blocks of colour under noise: unlike plain noise, they differ after global pooling."""
    random = np.random.default_rng(seed)
    blocks = random.uniform(-1, 1, (count, 4, 4, 3)).repeat(56, 1).repeat(56, 2)
    return (blocks + random.normal(0, 0.3, (count, *_IMAGE))).astype(np.float32)


def frozen_model(name: str) -> Path:
    """The path of the model. A missing one is built in another process, with TensorFlow."""
    return _built(name, FOLDER / f"{name}.pb")


def saved_model(name: str) -> Path:
    """The same model, as Keras exports it."""
    return _built(name, FOLDER / name)


def tflite_model(name: str) -> Path:
    """The same model, as TensorFlow's converter writes it."""
    if not (path := FOLDER / f"{name}.tflite").exists():
        with staged(path) as temporary:
            command = [sys.executable, "-c", _TO_TFLITE, frozen_model(name), temporary]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return path


def keras_file(name: str) -> Path:
    """The same model, as Keras saves it."""
    return _built(name, FOLDER / f"{name}.keras")


def _built(name: str, path: Path) -> Path:
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        command = [sys.executable, "-m", __spec__.name, name]
        subprocess.run(command, check=True, cwd=FOLDER.parent.parent)
    return path


def _build(name: str) -> None:
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    layers = keras.layers
    if name == "Dense":
        # Biases of zero, as fresh layers have, would not need adding.
        dense = partial(layers.Dense, bias_initializer="random_normal")
        stack = [dense(64, "relu"), dense(64, "relu"), dense(2, "softmax")]
        model = keras.Sequential([keras.Input([32]), *stack])
    elif name == "LSTM":
        model = keras.Sequential([keras.Input([100, 64]), layers.LSTM(128)])
    else:
        model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
        # With their initial statistics, batch norms let the signal fade until the logits are flat.
        for layer in model.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.momentum = 0.0
        model(sample_images(8, seed=1), training=True)
    model.save(FOLDER / f"{name}.keras")
    model.export(FOLDER / name, verbose=False)
    function = tf.function(lambda images: model(images, training=False))
    traced = function.get_concrete_function(tf.TensorSpec(model.input_shape, name="images"))
    graph = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    with staged(FOLDER / f"{name}.pb") as path:
        path.write_bytes(graph.SerializeToString())


if __name__ == "__main__":
    _build(sys.argv[1])
