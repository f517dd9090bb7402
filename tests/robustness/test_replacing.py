"""A write replaces what it was asked to, and nothing else."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import graphferry as gf
from graphferry.api.array_files import write_npz
from graphferry.cli import main
from graphferry.exporter.replacing import staged_model
from graphferry.formats.onnx import writing
from graphferry.formats.tensorflow.schema import message
from tests.robustness.test_writing import contents

X = np.ones((3, 32), np.float32)


def model(weight=1):
    weights = np.arange(1024, dtype=np.float32).reshape(32, 32) * weight
    return gf.trace(lambda x: x @ weights, x=gf.TensorType("float32", (None, 32)))


def save_folder(path):
    model().save(path, format="saved_model")


def command(words):
    result = CliRunner().invoke(main, words.split())
    assert result.exit_code == 0, result.output


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def put(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"precious")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model().save("m.ferry")
    np.save("x.npy", X)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 1000)


@pytest.mark.parametrize("is_model", [False, True])
@pytest.mark.parametrize(
    "file", ["assets/logo.png", "variables/notes.txt", "variables", "assets/a/b", "notes.txt"]
)
def test_a_folder_with_other_files_is_not_replaced(file, is_model, tmp_path):
    if is_model:
        save_folder("out")
        shutil.rmtree("out/variables")
    put(f"out/{file}")
    before = contents(tmp_path)
    with pytest.raises(gf.GraphFerryError, match="holds other files"):
        save_folder("out")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["variables/variables.index", "saved_model.pb", "fingerprint.pb"])
def test_a_name_alone_does_not_make_a_saved_model(file):
    put(f"out/{file}")
    with pytest.raises(gf.GraphFerryError, match="no SavedModel"):
        save_folder("out")


def test_an_old_saved_model_is_replaced_with_its_variables_and_assets():
    old = message("SavedModel")(meta_graphs=[{"asset_file_def": [{"filename": "words"}]}])
    for file in ("assets/words", "variables/variables.data-00000-of-00001", "fingerprint.pb"):
        put(f"out/{file}")
    Path("out/saved_model.pb").write_bytes(old.SerializeToString())
    Path("out").chmod(0o750)
    Path("out/saved_model.pb").chmod(0o640)
    save_folder("out")
    save_folder("new")
    assert contents(Path("out")) == contents(Path("new"))
    assert (mode("out"), mode("out/saved_model.pb")) == (0o750, 0o640)


def test_a_file_that_arrives_during_the_write_is_kept():
    save_folder("out")
    with pytest.raises(gf.GraphFerryError, match="notes"), staged_model(Path("out")) as temporary:
        save_folder(temporary)
        put("out/notes")
    assert Path("out/notes").exists()


@pytest.mark.parametrize("has_model", [False, True])
def test_unrelated_data_is_not_replaced(has_model, tmp_path, request):
    if has_model:
        model().save("out.onnx")
    request.getfixturevalue("large")
    put("out.onnx.data")
    before = contents(tmp_path)
    with pytest.raises(gf.GraphFerryError, match=r"would replace .*out\.onnx\.data"):
        model().save("out.onnx")
    assert CliRunner().invoke(main, ["convert", "m.ferry", "-o", "out.onnx"]).exit_code == 2
    assert contents(tmp_path) == before


def test_a_large_export_replaces_its_own_data_unless_that_is_shared(large):
    put("out.onnx")
    Path("out.onnx").chmod(0o600)
    model(2).save("out.onnx")
    command("convert m.ferry -o out.onnx")
    assert mode("out.onnx.data") == 0o600
    shutil.copy("out.onnx", "source.onnx")
    with pytest.raises(gf.GraphFerryError, match="would replace"):
        gf.load("source.onnx").with_weights({}).save("out.onnx")
    assert_array_equal(gf.load("source.onnx")(X), model()(X))


WRITERS = {
    "out.ferry": lambda: model().save("out.ferry"),
    "out.pb": lambda: model().save("out.pb"),
    "out.onnx": lambda: command("convert m.ferry -o out.onnx"),
    "out.npz": lambda: write_npz(Path("out.npz"), {"x": X}),
    "run.npz": lambda: command("run m.ferry --input x.npy -o run.npz"),
    "batches.npz": lambda: gf.run_batches(model(), X, "batches.npz", 2),
    "out.html": lambda: command("verify m.ferry --against m.ferry --html out.html"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_link_keeps_its_target_and_that_its_mode(name):
    put(target := Path("store/blob"))
    target.chmod(0o604)
    Path(name).symlink_to(target)
    WRITERS[name]()
    assert Path(name).readlink() == target
    assert target.read_bytes() != b"precious"
    assert (mode(target), list(target.parent.iterdir())) == (0o604, [target])


def test_links_to_a_folder_to_nothing_and_to_themselves():
    Path("empty").mkdir()
    for link, target in {"out": "empty", "new.ferry": "absent", "loop.ferry": "loop.ferry"}.items():
        Path(link).symlink_to(target)
    save_folder("out")
    model().save("new.ferry")
    with pytest.raises(gf.GraphFerryError, match="cannot write"):
        model().save("loop.ferry")
    assert Path("empty/saved_model.pb").is_file() and Path("absent").is_file()


def test_batch_results_do_not_replace_an_input():
    both = gf.trace(lambda x, w: x * w, x=model().inputs["x"], w=gf.TensorType("float32", ()))
    for folder in ("shards", "out"):
        Path(folder).mkdir()
    np.save("shards/a.npy", X)
    np.savez("out/a.npz", w=np.float32(2))
    with pytest.raises(gf.GraphFerryError, match="would overwrite the input"):
        gf.run_batches(both, {"x": "shards", "w": "out/a.npz"}, "out", 2)


def test_a_model_outlives_its_external_data(large):
    model().save("out.onnx")
    loaded = gf.load("out.onnx")
    os.truncate("out.onnx.data", 0)
    assert_array_equal(loaded(X), model()(X))
