"""What earlier versions of Keras 3 compute. The files are new ones that are given an old number."""

import json
import zipfile

import numpy as np
import pytest

import graphferry as gf
from tests.arrays import assert_close, floats
from tests.importer.test_keras_models import TOKENS
from tests.mappings.keras.harness import functional, package, randomised, results, saved

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def as_version(path, version):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["metadata.json"] = json.dumps({"keras_version": version})
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_recurrent_layers_pass_on_their_mask_before_keras_3_16(tmp_path):
    keras = package(3)
    L = keras.layers
    passing = [
        L.GRU(3, return_sequences=True),
        L.Bidirectional(L.LSTM(2, return_sequences=True)),
        L.TimeDistributed(L.Dense(2)),
    ]
    embedding = L.Embedding(6, 4, mask_zero=True)
    model = keras.Sequential([keras.Input([4], dtype="int32"), embedding, *passing, L.LSTM(2)])
    path = saved(randomised(model), tmp_path / "m.keras")
    for version, passes in [("3.16.0", False), ("3.15.0", True)]:
        for layer in passing:
            layer.supports_masking = passes
        assert_close(gf.load(as_version(path, version))(TOKENS), results(model, TOKENS)[0])


def test_merges_drop_their_masks_before_keras_3_4(tmp_path):
    def build(L, tokens):
        x = L.Embedding(6, 4, mask_zero=True)(tokens)
        return L.GlobalAveragePooling1D()(L.Add()([x, x]))

    path = saved(functional(package(3), build, TOKENS), tmp_path / "m.keras")
    model = gf.load(as_version(path, "3.3.3"))
    (table,) = model.weights.values()
    assert_close(model(TOKENS), 2 * table[TOKENS].mean(1))
    kept = [2 * table[row[row > 0]].mean(0) for row in TOKENS]
    assert_close(gf.load(as_version(path, "3.4.1"))(TOKENS), np.stack(kept))


def test_predict_overrides_training_before_keras_3_16(tmp_path):
    x = floats(2, 3, 4, 3)
    model = functional(package(3), lambda L, x: L.RandomFlip()(x, training=True), x)
    path = saved(model, tmp_path / "m.keras")
    with pytest.raises(gf.GraphFerryError, match="training=True"):
        gf.load(path)
    assert_close(gf.load(as_version(path, "3.15.0"))(x), x)


@pytest.mark.parametrize(
    ("version", "cropped", "resized", "dtypes"),
    [
        ("3.5.0", [[4.5]], [[0], [2]], ["float32", "uint8"]),
        ("3.7.0", [[3]], [[1], [3]], ["uint8", "float32"]),
        ("3.8.0", [[0, 0], [3, 6], [3, 6], [9, 9]], [[1], [3]], ["uint8", "float32"]),
    ],
)
def test_images(tmp_path, version, cropped, resized, dtypes):
    keras = package(3)
    tall = np.uint8([[0, 0], [3, 6], [3, 6], [9, 9]])[None, ..., None]
    wide = np.uint8([[0, 1, 1], [2, 3, 3]])[None, ..., None]

    def build(L, tall, wide):
        kept = [L.RandomBrightness(0.1)(wide), keras.ops.image.resize(wide, (2, 1))]
        return [L.RandomCrop(1, 1)(tall), L.Resizing(2, 1, antialias=True)(wide), *kept]

    path = as_version(saved(functional(keras, build, tall, wide), tmp_path / "m.keras"), version)
    model = gf.load(path)
    got = [*model.run(dict(zip(model.inputs, (tall, wide), strict=True))).values()]
    assert [y[0, ..., 0].tolist() for y in got[:2]] == [cropped, resized]
    assert [y.dtype for y in got[2:]] == dtypes


def test_bins_have_the_dtype_of_their_layer_before_keras_3_12(tmp_path):
    x = np.float32([[-1, 1]])
    model = functional(package(3), lambda L, x: L.Discretization([0], dtype="int64")(x), x)
    path = as_version(saved(model, tmp_path / "m.keras"), "3.11.3")
    np.testing.assert_array_equal(gf.load(path)(x), np.int64([[0, 1]]), strict=True)
