"""The built-in layers against Keras 3 and tf-keras, in both kinds of file."""

import re
from pathlib import Path

import onnx
import onnxruntime
import pytest

import graphferry as gf
from graphferry.mappings import keras_table
from graphferry.mappings.keras.activations import KERAS2_ACTIVATIONS, KERAS3_ACTIVATIONS
from tests.arrays import assert_close
from tests.mappings.keras.harness import assert_agree, functional, package, results, saved
from tests.mappings.keras.layer_cases import CASES, TOKENS

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def parameters():
    """`make test` has the newest version of each case, in its usual kind of file."""
    for name, case in CASES.items():
        for version in case.versions:
            for suffix in ("keras", "h5"):
                is_quick = (version, suffix) == {2: (2, "h5"), 3: (3, "keras")}[max(case.versions)]
                marks = [] if is_quick else [pytest.mark.exhaustive]
                yield pytest.param(name, version, suffix, marks=marks)


def built(name, version):
    case = CASES[name]
    return functional(package(version), case.build, *case.inputs, open_sizes=case.open_sizes)


@pytest.mark.parametrize(("name", "version", "suffix"), list(parameters()))
def test_layers(name, version, suffix, tmp_path):
    assert_agree(built(name, version), tmp_path / f"m.{suffix}", *CASES[name].inputs)


@pytest.mark.parametrize("version", [2, 3])
def test_whatever_has_no_mapping_is_listed_in_the_manual(version):
    keras, table = package(version), keras_table()
    manual = Path(__file__).parents[3].joinpath("docs", "keras.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", manual.partition("## What is refused")[2]))
    layers = {x.__name__ for x in vars(keras.layers).values() if isinstance(x, type)}
    functions = {name for name, x in vars(keras.activations).items() if callable(x)}
    functions -= (KERAS3_ACTIVATIONS if version == 3 else KERAS2_ACTIVATIONS).keys()
    others = {"InputLayer", "InputSpec", "get", "serialize", "deserialize"}
    assert len(layers) > 100
    assert {name for name in layers if not table.find(name)} | functions <= listed | others


def exported(model, folder):
    ours = gf.load(saved(model, folder / "m.keras"))
    ours.save(folder / "m.onnx")
    return ours, folder / "m.onnx"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_exports(name, tmp_path):
    model, inputs = built(name, max(CASES[name].versions)), CASES[name].inputs
    ours, path = exported(model, tmp_path)
    got = onnxruntime.InferenceSession(path).run(None, dict(zip(ours.inputs, inputs, strict=True)))
    for y, want in zip(got, results(model, *inputs), strict=True):
        assert_close(y, want)


def test_masked_layers_are_still_single_operators(tmp_path):
    def build(L, tokens):
        x = L.Embedding(6, 4, mask_zero=True)(tokens)
        return [L.LSTM(2)(x), L.Bidirectional(L.GRU(2))(x), L.LayerNormalization()(x)]

    text = onnx.printer.to_text(
        onnx.load(exported(functional(package(3), build, TOKENS), tmp_path)[1])
    )
    counts = [
        len(re.findall(rf"= {op} ", text)) for op in ("LSTM", "GRU", "LayerNormalization", "Loop")
    ]
    assert counts == [1, 2, 1, 0]
