"""Many expressions in one Keras model, which is quicker than a model for each."""

import warnings

import numpy as np
import tensorflow as tf

import graphferry as gf
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from tests.arrays import assert_close


def assert_each_agrees(keras, lines, names, arrays, path, tolerance=None, batch_size=None):
    """Each line is an expression over `names`, and over an input for each of `arrays`.

    Returns the classes of the layers that were compared.
    """
    inputs = {
        name: keras.Input(x.shape[1:], batch_size, dtype=tf.as_dtype(x.dtype).name, name=name)
        for name, x in arrays.items()
    }
    lines = [line.strip() for line in lines.splitlines() if line.strip()]
    with warnings.catch_warnings(action="ignore"):
        results = [tf.nest.flatten(eval(line, {**names, **inputs})) for line in lines]
        # Every input must lead to an output.
        kept = [keras.layers.Identity()(x) for x in inputs.values()]
        model = keras.Model([*inputs.values()], [*tf.nest.flatten(results), *kept])
        model.save(path)
        wanted = iter(model([*map(tf.constant, arrays.values())], training=False))
    source, failures = open_source(path), []
    outputs = iter(source.survey(Request()).outputs)
    for line, ys in zip(lines, results, strict=True):
        expected = {next(outputs): np.asarray(next(wanted)) for _ in ys}
        try:
            ours = gf.Model(source.translate(Request(list(expected))))
            for name, y in ours.run({name: arrays[name] for name in ours.inputs}).items():
                assert_close(y, expected[name], tolerance)
        except (AssertionError, gf.GraphFerryError) as error:
            failures.append(f"{line}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    return {layer.op for layer in source.model.walk()}
