"""Models that are built, saved and run in Keras, and must give the same results in graphferry."""

import importlib
import os
import warnings

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf

import graphferry as gf
from tests.arrays import assert_close, floats


def package(version):
    return importlib.import_module({2: "tf_keras", 3: "keras"}[version])


def functional(keras, build, *arrays, open_sizes=False):
    """A model of `build(layers, *inputs)`, with random weights. Its inputs fit `arrays`."""
    shapes = [list(x.shape[1:]) for x in arrays]
    for shape in shapes if open_sizes else ():
        shape[: max(len(shape) - 1, 1)] = [None] * max(len(shape) - 1, 1)
    inputs = [keras.Input(s, dtype=x.dtype.name) for s, x in zip(shapes, arrays, strict=True)]
    return randomised(keras.Model(inputs, tf.nest.flatten(build(keras.layers, *inputs))))


def randomised(model):
    """Fresh biases and statistics are all alike, and would hide weights that changed places."""
    for seed, weight in enumerate(model.weights):
        low = 0.3 if "variance" in weight.name else -0.7
        data = floats(*weight.shape, low=low, high=0.7, seed=seed)
        weight.assign(tf.cast(data, weight.dtype))
    return model


def saved(model, path):
    with warnings.catch_warnings(action="ignore"):
        model.save(path)
    return path


def results(model, *arrays):
    with warnings.catch_warnings(action="ignore"):
        tensors = [tf.constant(x) for x in arrays]
        ys = model(tensors if tensors[1:] else tensors[0])
    return [np.asarray(y) for y in tf.nest.flatten(ys)]


def assert_agree(model, path, *arrays, tolerance=None, **options):
    """Save `model` at `path`, and compare it with its import, which is returned."""
    ours = gf.load(saved(model, path), **options)
    got = ours.run(dict(zip(ours.inputs, arrays, strict=True)))
    for (name, y), want in zip(got.items(), results(model, *arrays), strict=True):
        print(name)  # Shown if it differs.
        assert_close(y, want, tolerance)
    return ours
