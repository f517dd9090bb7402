import json
import random

import numpy as np
import pytest

import graphferry as gf
from tests.arrays import assert_close, floats
from tests.importer.tfjs.files import save
from tests.robustness.mutation import damage_json, is_refused

X = floats(2, 5, 4)


def layer(class_name, name, **config):
    return {"class_name": class_name, "config": {"name": name, "trainable": True, **config}}


def sequential(shape, *layers):
    """A model as TF.js itself writes it."""
    layers[0]["config"]["batch_input_shape"] = [None, *shape]
    config = {"name": "model", "layers": list(layers)}
    return {"class_name": "Sequential", "config": config, "keras_version": "tfjs-layers 4.22.0"}


def run(folder, topology, weights, x):
    return gf.load(save(folder, topology, weights))(x)


@pytest.mark.parametrize("order", [list, sorted])
@pytest.mark.filterwarnings("ignore")
def test_from_the_converter(tmp_path, order):
    import tf_keras
    from tf_keras import layers

    inner = tf_keras.Sequential([layers.BatchNormalization(), layers.Dense(3, "hard_sigmoid")])
    recurrent = layers.Bidirectional(layers.GRU(2, return_sequences=True))
    model = tf_keras.Sequential([tf_keras.Input(X.shape[1:]), recurrent, inner])
    for seed, weight in enumerate(model.weights):
        weight.assign(floats(*weight.shape, low=0.1, high=0.6, seed=seed))
    weights = {weight.name.removesuffix(":0"): weight.numpy() for weight in model.weights}
    topology = {"keras_version": "2.15.0", "model_config": json.loads(model.to_json())}
    got = run(tmp_path, topology, {name: weights[name] for name in order(weights)}, X)
    assert_close(got, model(X).numpy())


def recurrent_model():
    cell = {"units": 1, "activation": "linear", "use_bias": False, "dropout": 0}
    flags = dict.fromkeys(["return_sequences", "go_backwards", "stateful"], False)
    return sequential(
        [3],
        layer("Embedding", "words", input_dim=2, output_dim=1, mask_zero=None),
        layer("RNN", "sum", cell=layer("SimpleRNNCell", "cell", **cell), **cell, **flags),
        layer("Reshape", "column", target_shape=[None, 1]),
        layer("Activation", "gelu", activation="gelu_new"),
    ), {
        "words/embeddings": np.float32([[0.5], [2]]),
        "sum/kernel": np.float32([[1]]),
        "sum/recurrent_kernel": np.float32([[-1]]),
    }


def test_its_own_spellings(tmp_path):
    got = run(tmp_path, *recurrent_model(), [[1, 0, 0]])
    assert_close(got, np.float32([[[1 + np.tanh((2 / np.pi) ** 0.5 * (2 + 0.044715 * 8))]]]))


def test_its_own_sampling(tmp_path):
    upsampling = layer("UpSampling2D", "up", size=[1, 2], interpolation="bilinear")
    got = run(tmp_path, sequential([1, 2, 1], upsampling), {}, [[[[0], [4]]]])
    np.testing.assert_array_equal(got.ravel(), [0, 2, 4, 4])


def test_a_depthwise_convolution_is_never_dilated(tmp_path):
    window = {"kernel_size": [1, 2], "strides": [1, 1], "padding": "valid", "dilation_rate": [1, 2]}
    conv = layer("DepthwiseConv2D", "conv", **window, depth_multiplier=1, activation=None)
    conv["config"]["use_bias"] = False
    weights = {"conv/depthwise_kernel": np.ones([1, 2, 1, 1], "float32")}
    got = run(tmp_path, sequential([1, 3, 1], conv), weights, [[[[1], [2], [4]]]])
    np.testing.assert_array_equal(got.ravel(), [3, 6])


def test_weights_by_path(tmp_path):
    """The converter keeps the paths that a .keras file has."""
    dense = layer("Dense", "head", units=1, activation="linear", use_bias=True)
    weights = {"layers/dense/vars/1": np.float32([1]), "layers/dense/vars/0": np.float32([[2]])}
    assert run(tmp_path, sequential([1], dense), weights, [[3]]) == 7


def test_refusals(tmp_path):
    topology, weights = recurrent_model()
    with pytest.raises(gf.GraphFerryError, match="'stray/kernel' belongs to no layer"):
        run(tmp_path, topology, weights | {"stray/kernel": X}, [[1, 0, 0]])
    with pytest.raises(gf.GraphFerryError, match=r"(?s)Acme.*as a graph model"):
        run(tmp_path, sequential([1], layer("Acme", "own")), {}, [[1]])


def test_damage(tmp_path):
    path, rng, refusals = save(tmp_path, *recurrent_model()), random.Random(0), []
    whole = path.read_bytes()
    for _ in range(100):
        damage_json(document := json.loads(whole), rng)
        path.write_text(json.dumps(document))
        refusals.append(is_refused(path, [[[1, 0, 0]]]))
    assert len(refusals) / 2 < sum(refusals) < len(refusals)
