"""Nothing is lost, and nothing is left behind, however a write ends."""

import errno
import os
import resource
import signal
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.cli import main
from graphferry.files import staged
from graphferry.formats.ferry import writing
from graphferry.formats.tensorflow.schema import message
from tests.robustness.models import onnx_network, tensorflow_network, vocabulary_lookup


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def fill(path, content):
    path.mkdir()
    (path / "part").write_bytes(content)
    path.with_suffix(".data").write_bytes(content)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("step", range(4))
def test_a_failure_at_any_rename_leaves_the_old_or_the_new(
    step, after, failure, tmp_path, monkeypatch
):
    fill(tmp_path / "out", b"old")
    steps = iter(range(100))

    def rename(source, target):
        fails = next(steps) == step
        if after or not fails:
            os.replace(source, target)  # noqa: PTH105
        if fails:
            raise failure

    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.setattr(Path, "replace", rename)
    staging = staged(tmp_path / "out", is_part=lambda old, beside: True)
    with pytest.raises((KeyboardInterrupt, gf.GraphFerryError)), staging as path:
        fill(path, b"new")
    kept = b"new" if after and step == 3 else b"old"
    assert contents(tmp_path) == {"out": False, "out/part": kept, "out.data": kept}


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.ferry")
    with pytest.raises(gf.GraphFerryError, match="not a regular file"):
        gf.load(onnx_network()).save(tmp_path / "pipe.ferry")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx_network()
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), "w"))
    onnx.save(
        model, "m.onnx", save_as_external_data=True, location="old.onnx.data", size_threshold=0
    )
    saved = message("SavedModel")(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(graph_def=tensorflow_network())
    meta.meta_info_def.stripped_op_list.SetInParent()
    Path("saved/variables").mkdir(parents=True)
    Path("saved/saved_model.pb").write_bytes(saved.SerializeToString())
    Path("table.pb").write_bytes(vocabulary_lookup("words").SerializeToString())
    Path("words").write_bytes(b"quay")
    Path("c.meta").write_bytes(meta.SerializeToString())
    for name in ("saved/fingerprint.pb", "saved/variables/variables.index", "c.index", "out.ferry"):
        Path(name).write_bytes(b"old")
    return tmp_path


def convert(words):
    return CliRunner().invoke(main, ["convert", "--no-verify", *words.split()])


@pytest.mark.parametrize(
    "words",
    [
        "m.onnx -o old.onnx.data --format ferry",
        "m.onnx -o old.onnx",
        "saved -o saved/fingerprint.pb",
        "saved -o saved/variables/variables.index --format ferry",
        "saved/saved_model.pb -o saved --format saved_model",
        "table.pb -o words --format ferry",
        "c -o c.meta --format ferry",
        "c.meta -o c.index --format ferry",
    ],
)
def test_no_part_of_the_source_is_overwritten(sources, words):
    before, result = contents(sources), convert(words)
    assert (result.exit_code, contents(sources)) == (2, before)
    assert "would overwrite" in result.output


def test_a_new_file_may_go_beside_a_saved_model(sources):
    assert [convert("saved -o saved/m.ferry").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(sources, number, monkeypatch):
    def write_half(path, *_):
        path.write_bytes(b"half")
        signal.raise_signal(number)

    monkeypatch.setattr(writing, "write_archive", write_half)
    before, inherited = contents(sources), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert convert("m.onnx -o out.ferry").exit_code == 128 + number
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert contents(sources) == before


@pytest.mark.parametrize("out", ["out.ferry", "out.onnx", "out.pb", "out --format saved_model"])
def test_a_write_that_runs_out_of_room_leaves_nothing_behind(sources, out):
    before, limits = contents(sources), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = convert(f"m.onnx --output rows -o {out}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, contents(sources)) == (2, before)
    assert "cannot write out" in result.output


@pytest.mark.parametrize(
    ("limit", "message"),
    [("nodes=2", "--limit nodes=N"), ("node=2", "choose from"), ("nodes=-1", "whole number")],
)
def test_limits_are_set_for_one_command(sources, limit, message):
    result = convert(f"m.onnx -o out.ferry --limit {limit}")
    assert result.exit_code == 2
    assert message in result.output
    assert gf.LIMITS.nodes == 1_000_000
