"""Keras files that hold code, are damaged, or are not what they seem; and the check in Keras."""

import json
import random
import shutil
import textwrap
import zipfile

import h5py
import numpy as np
import pytest

import graphferry as gf
from graphferry.importer.detection import open_source
from graphferry.importer.extraction import Part
from graphferry.importer.keras import worker
from graphferry.importer.keras.extraction import extract
from graphferry.importer.request import Request
from tests.arrays import assert_close, floats
from tests.importer.test_keras_models import TOKENS, X, nested
from tests.mappings.keras.harness import functional, package, randomised, results, saved
from tests.robustness.mutation import damage_json, damaged_bytes, is_refused, rewrite_keras_config

KERNEL = "model_weights/dense/dense/kernel:0"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    for version, name in [(3, "m.keras"), (2, "m.h5")]:
        keras = package(version)

        def build(L, tokens, keras=keras):
            x = L.Dense(4, name="dense")(L.Embedding(6, 4, mask_zero=True)(tokens))
            x = L.Bidirectional(L.GRU(2, return_sequences=True))(x)
            x = L.Add()([x, L.MultiHeadAttention(2, 2)(x, x)])
            layers = [L.Conv1D(2, 2), L.BatchNormalization(), L.MaxPooling1D(), L.Flatten()]
            return keras.Sequential(layers)(x)

        saved(functional(keras, build, TOKENS), folder / name)
    return folder


@pytest.fixture
def h5(originals, tmp_path):
    return shutil.copy(originals / "m.h5", tmp_path / "m.h5")


@pytest.fixture
def archive(originals, tmp_path):
    return shutil.copy(originals / "m.keras", tmp_path / "m.keras")


def assert_refused(path, pattern, **options):
    with pytest.raises(gf.GraphFerryError, match=pattern):
        gf.load(path, **options)


def layer_named(config, name):
    return next(layer for layer in config["config"]["layers"] if layer["name"] == name)


def with_custom_code(keras):
    class Gain(keras.layers.Layer):
        def __init__(self, power=1, **options):
            super().__init__(**options)
            self.power = power

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[1:])

        def call(self, x):
            return x * self.gain**self.power

        def get_config(self):
            return super().get_config() | {"power": self.power}

    def build(L, x):
        inner = keras.Sequential([L.Dense(4), Gain(2), L.BatchNormalization()], name="inner")
        x = inner(L.Dense(4, name="first")(x))
        return L.Lambda(lambda x: x + 1, output_shape=(4,), name="shift")(x)

    return functional(keras, build, X), {"Gain": Gain}


@pytest.mark.parametrize(("version", "name"), [(3, "m.keras"), (2, "m.h5")])
def test_custom_code_is_refused_by_name_and_can_be_overridden(version, name, tmp_path):
    model, _ = with_custom_code(package(version))
    path = saved(model, tmp_path / name)
    with pytest.raises(gf.NoOpNameFoundException, match="--output inner/dense") as refusal:
        gf.load(path)
    assert refusal.value.counts == {"Gain": 1, "Lambda": 1}
    overrides = {
        "Gain": lambda x, *, weights, power: x * weights[0] ** power,
        "shift": lambda x: x + 1,
    }
    assert_close(gf.load(path, overrides=overrides)(X), results(model, X)[0])
    with pytest.raises(gf.GraphFerryError, match=r"could run code.*'Gain'"):
        in_keras(path, tmp_path, Request(["first"]), {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("version", [2, 3])
def test_the_recipe_works(version, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, classes = with_custom_code(package(version))
    with pytest.raises(gf.NoOpNameFoundException) as refusal:
        gf.load(saved(model, f"it's.{suffix}"))
    lines = str(refusal.value).partition("load that:\n")[2].splitlines()[:3]
    exec(textwrap.dedent("\n".join(lines)).replace("{}", "classes"), {"classes": classes})
    assert_close(gf.load("saved_model")(X), results(model, X)[0])


def test_a_custom_class_is_not_taken_for_the_built_in_one_of_its_name(archive):
    rewrite_keras_config(archive, lambda c: layer_named(c, "dense").update(module="my_layers"))
    assert_refused(archive, "Custom>Dense")


def test_a_subclassed_model_is_refused(archive):
    rewrite_keras_config(archive, lambda c: c.update(module=None, class_name="Net"))
    assert_refused(archive, r"(?s)custom class.*model\.export")


@pytest.mark.parametrize(
    ("setting", "pattern"),
    [
        ({"activation": "my_relu"}, "'my_relu' is custom code"),
        (
            {"activation": {"class_name": "__lambda__", "config": {"value": ["4wE="]}}},
            "custom code",
        ),
        ({"sparsity": 0.5}, "sparsity=0.5 is not supported"),
        ({"units": 5}, "has the shape"),
        ({"use_bias": False}, "has 2 weights for it, but it takes 1"),
    ],
)
def test_a_config_that_does_not_fit(archive, setting, pattern):
    rewrite_keras_config(archive, lambda c: layer_named(c, "dense")["config"].update(setting))
    assert_refused(archive, pattern)


@pytest.mark.parametrize(
    ("key", "value", "pattern"),
    [
        ("keras_version", "1.2.2", "Keras 1"),
        ("backend", "theano", "Theano"),
        ("model_config", None, "weights or other data, but no model"),
        ("model_config", "{", "not valid JSON"),
    ],
)
def test_other_hdf5_files(h5, key, value, pattern):
    with h5py.File(h5, "r+") as file:
        file.attrs.pop(key) if value is None else file.attrs.create(key, value)
    assert_refused(h5, pattern)


@pytest.mark.parametrize("kind", ["link", "storage", "virtual", "unallocated", "chunk"])
def test_nothing_outside_the_file_is_read_and_nothing_expands(h5, kind):
    other = shutil.copy(h5, h5.with_name("other.h5"))
    with h5py.File(h5, "r+") as file:
        del file[KERNEL]
        if kind == "link":
            file[KERNEL] = h5py.ExternalLink(other, KERNEL)
        elif kind == "storage":
            file.create_dataset(KERNEL, (4, 4), "f", external=[(other, 0, 64)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((4, 4), "f")
            layout[:] = h5py.VirtualSource(other, KERNEL, (4, 4))
            file.create_virtual_dataset(KERNEL, layout)
        elif kind == "chunk":
            file.create_dataset(KERNEL, (4, 4), "f", maxshape=(None, 4), chunks=(2**27 + 2**20, 4))
        else:
            file.create_dataset(KERNEL, (2**20, 2**20), "f", chunks=(4, 4))
    assert_refused(h5, "constant_bytes limit" if kind in ("unallocated", "chunk") else "external")


def test_an_archive_cannot_expand_without_bound(archive):
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr("assets/zeros", bytes(10**6))
    assert_refused(archive, "unpacked archive is too large", limits=gf.Limits(constant_bytes=10**5))


def test_a_file_goes_by_its_contents_and_may_be_packed_again(archive):
    with (
        zipfile.ZipFile(archive) as old,
        zipfile.ZipFile(other := archive.with_name("M.ZIP"), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        new.mkdir("assets")
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert_close(gf.load(other)(TOKENS), gf.load(archive)(TOKENS))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_damaged_configs(originals, name, count, tmp_path):
    rng, refusals = random.Random(count), []
    for _ in range(count):
        path = shutil.copy(originals / name, tmp_path / name)
        rewrite_keras_config(path, lambda config: damage_json(config, rng))
        refusals.append(is_refused(path, [TOKENS]))
    assert 0 < sum(refusals) < count


def test_damaged_bytes(archive, h5):
    rng, good, want = random.Random(0), archive.read_bytes(), gf.load(archive)(TOKENS)
    for _ in range(40):
        archive.write_bytes(damaged_bytes(good, rng))
        if not is_refused(archive, [TOKENS]):
            np.testing.assert_array_equal(gf.load(archive)(TOKENS), want)
    h5.write_bytes(h5.read_bytes()[:-100])
    assert_refused(h5, "truncated")


def in_keras(path, folder, request, feeds):
    """What the reference gives, here run in this process."""
    source = open_source(path)
    made = extract(Part(source, request, program := source.translate(request), {}, ()))
    (folder := folder / "reference").mkdir()
    made.write(folder)
    run, _ = worker.start(folder, json.loads(json.dumps({**made.plan, "outputs": made.outputs})))
    return dict(zip(program.outputs, run({**made.fixed, **feeds}, True), strict=True))


@pytest.mark.parametrize(("version", "name"), [(3, "m.keras"), (2, "m.h5")])
def test_the_reference_has_every_tensor_under_the_same_name(version, name, tmp_path):
    path = saved(nested(package(version), thaws=False), tmp_path / name)
    ours = gf.load(path, outputs="all").run({"x": X})
    theirs = in_keras(path, tmp_path, Request(list(ours)), {"x": X})
    assert len(ours) > 30
    for name, y in ours.items():
        assert_close(y, theirs[name])


@pytest.mark.parametrize(("version", "name"), [(3, "m.keras"), (2, "m.h5")])
def test_the_reference_does_not_augment(version, name, tmp_path):
    keras, x = package(version), floats(2, 4, 4, 3)
    inner = keras.Sequential([keras.layers.RandomZoom(0.5)])
    layers = [keras.Input(x.shape[1:], name="x"), inner, keras.layers.RandomRotation(0.5, name="y")]
    path = saved(keras.Sequential(layers), tmp_path / name)
    assert_close(in_keras(path, tmp_path, Request(["y"]), {"x": x})["y"], x)


def test_the_reference_takes_cuts_and_never_imports_what_a_file_names(tmp_path):
    path = saved(nested(package(3)), tmp_path / "m.keras")
    initializer = {"module": "no_such_module", "class_name": "Mine", "config": {}}
    rewrite_keras_config(
        path, lambda c: layer_named(c, "shared")["config"].update(bias_initializer=initializer)
    )
    feeds = {"backbone@1/norm": floats(3, 4)}
    ours = gf.load(path, inputs=list(feeds), outputs=["backbone@1"]).run(feeds)
    theirs = in_keras(path, tmp_path, Request(["backbone@1"], dict.fromkeys(feeds)), feeds)
    assert_close(ours["backbone@1"], theirs["backbone@1"])


@pytest.mark.exhaustive
def test_a_stateful_model_in_a_folder_is_verified(tmp_path):
    keras = package(3)
    layers = [keras.Input([3, 4], batch_size=2), keras.layers.LSTM(2, stateful=True)]
    randomised(keras.Sequential(layers)).save(tmp_path / "folder", zipped=False)
    assert gf.verify(tmp_path / "folder").ok
