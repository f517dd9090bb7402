import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from click.testing import CliRunner

import graphferry as gf
from graphferry import testing
from graphferry.cli import main
from tests.parity.models import floats, onnx_model

pytestmark = pytest.mark.usefixtures("in_process")
DIGITS = Path(__file__).parents[2] / "fixtures" / "digits.pb"


def verify(*words, status=0):
    result = CliRunner().invoke(main, ["verify", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


class Module(tf.Module):
    def __init__(self):
        self.w = tf.Variable(floats(3, 4))

    @tf.function
    def inner(self, x):
        return tf.nn.softplus(x @ self.w, name="soft")

    @tf.function(input_signature=[tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1), tf.string)])
    def serve(self, x, words):
        (y,) = tf.while_loop(
            lambda _: True, lambda y: [tf.sin(y)], [self.inner(x)], maximum_iterations=3
        )
        return {"y": y, "lower": tf.squeeze(tf.strings.strip(words), 1)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    module = Module()
    tf.saved_model.save(module, folder / "saved", signatures=module.serve)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, (None, 3), "x")
        tf.identity(tf.nn.softplus(x @ tf.compat.v1.Variable(floats(3, 4)), name="soft"), "y")
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(folder / "trained" / "model"))
    model = onnx_model("(float[n,30] x) => (float[n,40] y) { y = MatMul(x, w) }", w=floats(30, 40))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    shutil.copy(DIGITS, folder)
    return folder


@pytest.mark.parametrize("name", ["saved", "trained"])
def test_a_fault_inside_a_tensorflow_model_is_located_and_cut_out(models, name, tmp_path):
    assert gf.verify(models / name).ok
    report = gf.verify(models / name, overrides={"Softplus": gf.ops.relu}, reproducer=tmp_path)
    assert [t.node.split("/")[-1] for t in report.tensors if not t.ok] == ["soft"]
    graph = tf.compat.v1.GraphDef.FromString((tmp_path / "model.pb").read_bytes())
    assert sorted(node.op for node in graph.node) == ["Placeholder", "Softplus"]
    testing.check(tmp_path)


def test_recorded_cases_replay_without_a_framework(models, tmp_path):
    copies = shutil.copytree(models, tmp_path / "models")
    for name in ("saved", "trained", "m.onnx"):
        verify(copies / name, "--record", tmp_path / "cases" / name)
    narrowed = "--cut", "features", "--shape", "features=2,64", "--output", "logits"
    verify(copies / "digits.pb", *narrowed, "--record", tmp_path / "cases" / "digits")
    shutil.rmtree(copies)
    code = (
        "import sys; sys.modules.update(tensorflow=None, onnxruntime=None)\n"
        "from graphferry.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "verify", tmp_path / "cases"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "4 cases: 4 passed, 0 different, 0 refused\n", result.stderr
    assert "[4/4] passed" in result.stderr and result.returncode == 0


def test_cases_that_differ_or_are_damaged_fail(models, tmp_path):
    verify(models / "m.onnx", "--record", tmp_path / "good")
    off, broken = (shutil.copytree(tmp_path / "good", tmp_path / n) for n in ("off", "broken"))
    np.savez(off / "expected.npz", y=np.load(off / "expected.npz")["y"] * 1.01)
    (broken / "expected.npz").unlink()
    found = json.loads(verify(tmp_path, "--json", status=1).stdout)
    assert not found["ok"] and found["counts"] == {"passed": 1, "differs": 1, "refused": 1}
    verify(broken, status=2)
    assert testing.cases(tmp_path) == [broken, tmp_path / "good", off]
    testing.check(off, tolerance=0.02)
    with pytest.raises(AssertionError, match="DIFFERS  y"):
        testing.check(off)
    with pytest.raises(gf.GraphFerryError, match="no cases"):
        testing.check(tmp_path / "elsewhere")


def test_recording_replaces_a_case_and_nothing_else(models, tmp_path):
    verify(models / "m.onnx", "--record", tmp_path)
    verify(models / "digits.pb", "--record", tmp_path)
    assert not (tmp_path / "model.onnx").exists()
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt" in verify(models / "m.onnx", "--record", tmp_path, status=2).stderr
    assert (tmp_path / "notes.txt").exists() and (tmp_path / "model.pb").exists()
