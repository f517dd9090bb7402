import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.cli import main
from graphferry.parity.references import processes, runners
from tests.parity.references import require_extra

ROOT = Path(__file__).parents[2]
IMAGES = "--input digits_images.npy"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "fixtures", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def cli(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert ("Traceback" in result.output) == ("--debug" in line)
    return result


def use_reference(monkeypatch, run, extra="tensorflow"):
    def each(reference, model, sets, trace):
        return (run(model, feeds, trace) for feeds in sets)

    monkeypatch.setattr(runners, "_run_in", each)
    require_extra(monkeypatch, "graph_def", extra)


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphferry", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "convert" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "rich", "onnx", "google.protobuf"}


def test_inspect():
    found = json.loads(cli("inspect digits.pb --json").stdout)
    assert found["inputs"] == {"images:0": "float32[?,8,8,1]"}
    assert [(o["name"], o["type"]) for o in found["outputs"]] == [
        ("probabilities:0", "float32[?,10]")
    ]
    assert found["op_counts"]["Conv2D"] == 2
    assert "graphferry convert digits.pb -o digits.onnx" in cli("inspect digits.pb").stdout


def test_inspect_names_blockers_and_a_next_command_that_works():
    Path("custom_op.pbtxt").rename("it's mine.pbtxt")
    found = json.loads(cli('inspect "it\'s mine.pbtxt" --json').stdout)
    blockers = {output["name"]: output["unmapped_ops"] for output in found["outputs"]}
    assert blockers == {"energy:0": {}, "scores:0": {"AcmeWarp": ["warp"]}}
    cli(found["next"].removeprefix("graphferry") + " --no-verify")
    assert list(gf.load("it's mine.onnx").outputs) == ["energy:0"]


def test_names_stay_text():
    name = "[red]\x1b[2J\nfake"
    gf.trace(lambda x: {name: -x}, x=gf.TensorType("float32", ())).save("m.ferry")
    for line in ("inspect m.ferry", "run m.ferry --set x=1", "convert m.ferry -o n.ferry"):
        assert r"[red]\x1b[2J\nfake" in cli(line).stdout


def test_convert_verifies_in_tensorflow_and_the_file_classifies():
    result = cli("convert digits.pb -o d.ferry --strict")
    assert "d.ferry on graphferry's NumPy core" in result.stdout
    assert "digits.pb in TensorFlow" in result.stdout
    assert result.stdout.endswith("\nverified\n")
    assert cli(f"run d.ferry {IMAGES} -o out.npz").stdout == ""
    predictions = np.load("out.npz")["probabilities:0"].argmax(axis=1)
    assert (predictions == np.load("digits_labels.npy")).mean() >= 0.9


def test_a_mismatch_exits_1_and_leaves_the_folder_as_it_was(monkeypatch):
    def one_percent_off(model, feeds, trace):
        (results,) = runners.run_on_core.each(model, [feeds], trace)
        return results._replace(outputs=[y * 1.01 for y in results.outputs])

    use_reference(monkeypatch, one_percent_off)
    Path("d.ferry").write_text("precious")
    before = contents()
    assert "DIFFERS" in cli("convert digits.pb -o d.ferry", 1).stdout
    assert contents() == before
    report = json.loads(cli("verify digits.pb --json", 1).stdout)
    assert (report["ok"], report["first_divergence"]["node"]) == (False, "probabilities")


@pytest.mark.parametrize(
    ("extra", "verdict", "advice"),
    [
        ("absent_extra", "export checked, import not verified", "graphferry[absent_extra]"),
        ("tensorflow", "not verified", "--input"),
    ],
)
def test_checks_that_fall_short(monkeypatch, extra, verdict, advice):
    def failing(model, feeds, trace):
        return processes.RunFailed("no kernel")

    use_reference(monkeypatch, failing, extra)
    cli("convert digits.pb -o d.ferry --strict", 1)
    assert not Path("d.ferry").exists()
    outcome = json.loads(cli("convert digits.pb -o d.ferry --json").stdout)
    assert outcome["verdict"] == verdict
    assert advice in outcome["reason"]
    assert Path("d.ferry").exists()
    assert advice in cli("verify digits.pb", 2).stderr


def test_cut_shape_and_set():
    Path("h.json").write_text("[[1, 2, NaN]]")
    line = "run custom_op.pbtxt --output energy --json"
    fed = cli(f"{line} --cut hidden --shape hidden=?,3 --input hidden=h.json")
    assert json.loads(fed.stdout) == {"energy": [[1, 4, "NaN"]]}
    assert json.loads(cli(f"{line} --set x=[[0,0,0]]").stdout) == {"energy": [[0, 0, 0]]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect missing.pb", "missing.pb"),
        ("convert custom_op.pbtxt -o m.ferry --output scores", "AcmeWarp"),
        ("convert digits.pb -o ./digits.pb", "overwrite"),
        ("convert digits.pb -o m.txt", ".ferry"),
        ("convert digits.pb -o nowhere/m.ferry", "nowhere/m.ferry"),
        ("convert digits.pb -o m.ferry --input digits_labels.npy", "shape"),
        ("convert digits.pb -o m.ferry --no-verify --strict", "--strict"),
        (f"run digits.pb {IMAGES} --output logit -o out.npz", "logits"),
        ("run digits.pb -o out.npz", "images:0"),
        ("run digits.pb --shape images=1x8", "--shape"),
        ("run digits.pb --set images", "NAME=VALUE"),
        (f"run digits.pb {IMAGES} --output out.npz", "the file to write is -o"),
        ("convert digits.pb --output m.onnx", "the file to write is -o"),
        ("convert digits.pb", "Missing option '-o'"),
        (f"run digits.pb {IMAGES} --signature predict", "no signatures"),
        ("ops Conv2d_", "Conv2D"),
    ],
)
def test_refusals(line, cause):
    before = contents()
    result = cli(line, 2)
    assert cause in result.stderr
    assert "unexpected" not in result.stderr
    assert (result.stdout, contents()) == ("", before)


@pytest.mark.expects_internal_error
@pytest.mark.parametrize(("error", "status"), [(KeyError("x"), 70), (KeyboardInterrupt(), 130)])
def test_tracebacks_need_debug(monkeypatch, error, status):
    def failing(model, feeds, trace):
        raise error

    use_reference(monkeypatch, failing)
    before = contents()
    for line in ("convert digits.pb -o d.ferry", "verify digits.pb --debug"):
        assert "error: " in cli(line, status).stderr
    assert contents() == before


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "graphferry", "ops"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_ops():
    assert json.loads(cli("ops AddV2 --json").stdout)["tensorflow"]["AddV2"]["imported as"] == "add"
    assert "AddV2" in cli("ops add").stdout
    assert "gf.ops.count_zero" in cli("ops").stdout
    assert "countZero" in cli("ops count_zero").stdout


def test_the_example_classifies():
    command = [sys.executable, ROOT / "examples" / "classify_digits.py"]
    summary = subprocess.check_output(command, text=True).splitlines()[-1]
    assert int(summary.split()[0]) >= 18


@pytest.mark.parametrize("flags", ["", "--jit --threads 1"])
def test_bench_times_each_source_node(flags):
    found = json.loads(cli(f"bench digits.pb --seconds 0 --json {flags}").stdout)
    assert found["inputs"] == {"images:0": "float32[1,8,8,1]"}
    assert set(found["op_types"]) == {"Conv2D", "MaxPool", "MatMul", "Softmax"}
    assert {"conv1/Conv2D", "conv2/Conv2D"} <= {node["node"] for node in found["nodes"]}
    assert 0 < found["fastest_seconds"] <= found["median_seconds"] and found["buffer_bytes"]
    text = cli(f"bench digits.pb --seconds 0 --top 2 {IMAGES} {flags}").stdout
    assert "float32[20,8,8,1]" in text and "Time by op type (2 of 4)" in text
