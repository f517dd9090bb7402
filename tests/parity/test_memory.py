"""How many copies of the weights `inspect` and `convert` make. benchmarks/memory.py has real models."""

import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry import ops
from graphferry.api.inspection import inspect
from graphferry.cli import main
from graphferry.exporter.options import Options
from graphferry.exporter.tensorflow import writer
from graphferry.importer.request import Request
from graphferry.parity import conversion
from graphferry.parity.comparison.noise import RoundingNoise
from graphferry.parity.references import spilling
from graphferry.parity.references.runners import Imported

TABLE = np.random.default_rng(0).standard_normal((20_000, 400), np.float32)
IDS = np.array([3, 19_999])


@pytest.fixture(scope="module")
def model():
    def tied(ids):
        table = ops.constant(TABLE, name="table")
        return ops.gather(table, ids) @ ops.transpose(table, (1, 0))

    return gf.trace(tied, ids=gf.TensorType("int64", [2]))


def copies(work):
    """The peak of what `work` allocates, in tables."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / TABLE.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["m.onnx", "m.pb", "m.ferry"])
def test_saving_and_inspecting_copy_no_weights(model, tmp_path, name):
    model.save(path := tmp_path / name)
    assert inspect(path, Request()).survey.parameter_bytes >= TABLE.nbytes
    assert copies(lambda: model.save(path)) < 0.5
    assert copies(lambda: inspect(path, Request())) < 0.1


@pytest.mark.parametrize(
    "name", ["copy.ferry", pytest.param("copy.onnx", marks=pytest.mark.exhaustive)]
)
def test_a_checked_conversion_holds_the_weights_once(model, tmp_path, name):
    model.save(tmp_path / "m.ferry")

    def convert():
        source = Imported.open(tmp_path / "m.ferry", Request())
        assert conversion.convert(source, tmp_path / name, Options(), {"ids": IDS}).report.ok

    convert()  # Modules are imported on first use.
    assert copies(convert) < 2


def test_variables_are_read_once_by_load_and_never_by_inspect(tmp_path):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.table = tf.Variable(TABLE)
    rows = tf.function(lambda ids: tf.gather(module.table, ids))
    tf.saved_model.save(module, tmp_path, rows.get_concrete_function(tf.TensorSpec([2], tf.int64)))
    np.testing.assert_array_equal(gf.load(tmp_path)(IDS), TABLE[IDS])
    assert copies(lambda: gf.load(tmp_path)) < 1.2
    assert copies(lambda: inspect(tmp_path, Request())) < 0.1


def test_the_wide_run_widens_no_whole_table(model):
    samples, found = RoundingNoise(model.program.graph).samples([IDS])[0](), []
    assert copies(lambda: found.extend(next(samples) for _ in range(3))) < 1
    wide = TABLE[IDS].astype(float) @ TABLE.T
    np.testing.assert_allclose(found[2].perturbed, wide, rtol=0, atol=1e-11)


def test_a_model_too_large_is_refused_before_it_is_read(model, tmp_path, monkeypatch):
    model.save(path := tmp_path / "m.onnx")
    monkeypatch.setattr(writer, "MOST_BYTES", 2**20)
    monkeypatch.setattr(conversion, "_LARGE_BYTES", 2**20)
    monkeypatch.setattr(Imported, "open", None)
    result = CliRunner().invoke(main, ["convert", str(path), "-o", str(tmp_path / "m.pb")])
    assert "over 2 GB" in result.output


def test_spilled_arrays_keep_their_values(monkeypatch):
    monkeypatch.setattr(spilling, "MOST_RESIDENT_BYTES", 0)
    monkeypatch.setattr(spilling, "_FILE_BYTES", 20_000)
    arrays = {"odd": np.arange(5001) % 3 == 0, "turned": TABLE[:7].T, "large": TABLE[:50]}
    with spilling.Spill() as spill:
        spilled = spilling.PagedTensors({name: spill(x) for name, x in arrays.items()})
    for name, array in arrays.items():
        assert not np.shares_memory(spilled[name], array)
        np.testing.assert_array_equal(spilled[name], array, strict=True)


def test_a_check_of_every_node_works_on_spilled_tensors(model, tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "MOST_RESIDENT_BYTES", 0)
    model.save(path := tmp_path / "m.onnx")
    for against in (None, path):
        report = gf.verify(path, {"ids": IDS}, against)
        assert report.ok
        assert report.tensors
