"""The graphs of Keras models, and how their weights lie in each kind of file."""

import numpy as np
import pytest

import graphferry as gf
from tests.arrays import assert_close, floats
from tests.mappings.keras.harness import (
    assert_agree,
    functional,
    package,
    randomised,
    results,
    saved,
)

X = floats(3, 4)
TOKENS = np.array([[3, 1, 0, 0], [0, 2, 0, 5]], np.int32)


@pytest.fixture(
    params=[
        (3, "keras"),
        (2, "h5"),
        pytest.param((3, "h5"), marks=pytest.mark.exhaustive),
        pytest.param((2, "keras"), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def kind(request, tmp_path):
    """Keras, and a path at which to save."""
    version, suffix = request.param
    return package(version), tmp_path / f"m.{suffix}"


def block(keras, name, frozen=(), tag=""):
    L = keras.layers
    x = keras.Input([4], name="entry")
    y = L.BatchNormalization(name=f"norm{tag}")(L.Dense(4, name=f"first{tag}")(x))
    y = L.Dense(4, name=f"last{tag}")(L.BatchNormalization(name=f"other_norm{tag}")(y))
    model = keras.Model(x, y, name=name)
    for layer in frozen:
        (model if layer == name else model.get_layer(layer)).trainable = False
    return model


def nested(keras, thaws=True):
    """Keras 2 cannot itself load a frozen model in which it `thaws` a layer."""
    L = keras.layers
    x, shared = keras.Input([4], name="x"), L.Dense(4, name="shared")
    backbone = block(keras, "backbone", frozen=["first", "other_norm"])
    thawed = block(keras, "thawed", frozen=["thawed"], tag="_thawed")
    thawed.get_layer("last_thawed").trainable = thaws
    chain = keras.Sequential([block(keras, "deep", ["deep"]), L.Dense(4), thawed], name="chain")
    y = L.Add(name="sum")([backbone(shared(x)), backbone(shared(chain(x)))])
    return randomised(keras.Model(x, [y, chain(y)]))


def test_nested_shared_and_frozen_layers(kind):
    keras, path = kind
    ours = assert_agree(nested(keras), path, X)
    assert list(ours.inputs) == ["x"] and list(ours.outputs) == ["sum", "chain@1"]
    assert {"shared@1", "backbone@1/norm", "chain/deep/last"} <= set(ours.tensors)
    assert [name for name in ours.weights if name.startswith("shared")] == [
        "shared/kernel",
        "shared/bias",
    ]


def test_a_layer_that_two_models_share(kind):
    keras, path = kind
    shared, L = keras.layers.Dense(4), keras.layers
    left = keras.Sequential([keras.Input([4]), shared, L.Dense(4)])
    right = keras.Sequential([keras.Input([4]), L.Dense(4), shared, L.Dense(4)])
    assert_agree(functional(keras, lambda L, x: [left(x), right(x), shared(x)], X), path, X)


def test_models_inside_wrappers_and_masks_through_models(kind):
    keras, path = kind

    def build(L, tokens):
        embed = keras.Sequential([L.Embedding(6, 4, mask_zero=True), L.Dense(4)])
        layers = [L.Bidirectional(L.LSTM(2, return_sequences=True)), L.BatchNormalization()]
        encode = keras.Sequential([*layers, L.RNN([L.GRUCell(3), L.LSTMCell(2, use_bias=False)])])
        return [encode(x := embed(tokens)), L.TimeDistributed(block(keras, "step", ["first"]))(x)]

    assert_agree(functional(keras, build, TOKENS), path, TOKENS)


def test_attention_inside_a_nested_model(kind):
    keras, path = kind
    x = floats(2, 3, 4)
    inner = functional(keras, lambda L, x: L.Dense(2)(L.MultiHeadAttention(2, 3)(x, x)), x)
    assert_agree(functional(keras, lambda L, x: inner(x), x), path, x)


def test_dicts_are_in_the_order_of_their_keys_and_an_output_may_repeat(kind):
    keras, path = kind
    a, b = keras.Input([4], name="a"), keras.Input([4], name="b")
    y = keras.layers.Subtract(name="y")([a, b])
    z = keras.layers.ReLU(name="z")(a)
    ours = gf.load(saved(keras.Model({"q": a, "p": b}, {"n": y, "m": z, "o": y}), path))
    assert list(ours.inputs) == ["b", "a"] and list(ours.outputs) == ["z", "y", "y#2"]
    assert_close(ours.run({"a": X, "b": 2 * X})["y#2"], -X)


def test_a_sequential_that_was_built_by_its_first_call(kind):
    keras, path = kind
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.Dense(3)])
    model(X)
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    ours = assert_agree(randomised(model), path, X[:2])
    assert str(*ours.inputs.values()) == "float32[batch,4]"


def test_stateful_layers_keep_their_state_between_runs(kind):
    keras, path = kind
    L, x = keras.layers, floats(2, 3, 4)
    layers = [L.LSTM(3, stateful=True, return_sequences=True), L.GRU(2, stateful=True)]
    model = randomised(keras.Sequential([keras.Input([3, 4], batch_size=2), *layers]))
    ours = gf.load(saved(model, path))
    steps = [results(model, x)[0] for _ in range(3)]
    for want in steps:
        assert_close(ours(x), want)
    ours.reset()
    assert_close(ours(x), steps[0])


@pytest.mark.parametrize("policy", ["mixed_float16", "float64", "mixed_bfloat16", "float16"])
def test_dtype_policies(kind, policy):
    keras, path = kind

    def build(L, x):
        y = L.BatchNormalization(dtype=policy)(L.Dense(3, "tanh", dtype=policy)(x))
        y = L.LayerNormalization(dtype=policy)(y)
        return [y, L.Softmax(dtype="float32")(y)]

    assert_agree(functional(keras, build, X), path, X, tolerance=1e-6 if "64" in policy else 0.05)


def test_a_keras_2_model_with_its_own_loss_and_fourier_features(tmp_path):
    keras = package(2)
    x = keras.Input([4])
    layers = [keras.layers.experimental.RandomFourierFeatures(3), keras.layers.Dense(2)]
    model = keras.Model(x, y := keras.Sequential(layers)(x))
    model.add_loss(keras.backend.sum(y))
    model.add_metric(keras.backend.mean(y), name="level")
    assert_agree(randomised(model), path := tmp_path / "m.h5", X)
    loss = gf.load(path, outputs=[model.layers[-3].name])
    assert_close(loss(X), results(model, X)[0].sum())


def test_bfloat16_weights(tmp_path):
    model = functional(package(3), lambda L, x: L.Dense(3, dtype="bfloat16")(x), X)
    assert_agree(model, tmp_path / "m.keras", X, tolerance=0.02)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_low_rank_updates(tmp_path, suffix):
    def build(L, tokens):
        x = L.Conv1D(3, 2, lora_rank=2)(L.Embedding(6, 4, lora_rank=2)(tokens))
        x = L.Dense(3, lora_rank=2, lora_alpha=5)(x)
        return L.EinsumDense("abc,cde->abde", [3, 2, 2], bias_axes="e", lora_rank=1)(x)

    assert_agree(functional(package(3), build, TOKENS), tmp_path / f"m.{suffix}", TOKENS)


def test_a_model_saved_as_a_folder(tmp_path):
    model = nested(package(3))
    model.save(tmp_path / "folder", zipped=False)
    for path in (tmp_path / "folder", tmp_path / "folder" / "config.json"):
        assert_close(gf.load(path).run({"x": X})["sum"], results(model, X)[0])


def test_outputs_cuts_and_gradients_go_by_layer_names(tmp_path):
    model = block(package(3), "block")
    path = saved(randomised(model), tmp_path / "m.keras")
    middle = gf.load(path, outputs=["norm"])(X)
    assert_close(gf.load(path, inputs=["norm"])(middle), results(model, X)[0])
    gradient = gf.grad(gf.load(path), wrt=["last/bias"])
    assert_close(*gradient.run({"entry": X}).values(), np.full(4, 3, np.float32))


def test_dropout_that_stays_on_is_refused(kind):
    keras, path = kind
    inner = keras.Sequential([keras.Input([4]), keras.layers.Dropout(0.5, name="drop")])
    model = functional(keras, lambda L, x: inner(x, training=True), X)
    with pytest.raises(gf.GraphFerryError, match=r"drop.*training=True"):
        gf.load(saved(model, path))
