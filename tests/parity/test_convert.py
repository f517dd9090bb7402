"""`convert` keeps a right file, rejects a wrong one, and says how far its check went."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import parser

import graphferry as gf
from graphferry import ops
from graphferry.cli import main
from graphferry.exporter import saving
from graphferry.formats.onnx import writing
from graphferry.graph import rewrite
from graphferry.parity import conversion
from tests.arrays import floats
from tests.mappings.tensorflow.harness import case, tf
from tests.parity.references import require_extra, run_in_this_process

TARGETS = ["out.onnx", "out.pb", "out --format saved_model"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_this_process(monkeypatch)


def convert(line, status=0):
    """The result as JSON, or the message of a refusal."""
    result = CliRunner().invoke(main, ["convert", *shlex.split(line), "--json"])
    assert result.exit_code == status, result.output
    assert bool(list(Path().glob("out*"))) == (status == 0)
    assert not list(Path().glob(".graphferry*"))
    return result.stderr if status == 2 else json.loads(result.stdout)


def write_graph(build, *inputs, shapes="static"):
    graph, _ = case("model", build, *inputs).graph(shapes)
    Path("m.pb").write_bytes(graph.as_graph_def().SerializeToString())


def write_onnx(text):
    onnx.save(parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> m {text}'), "m.onnx")


def write_network():
    def network(x):
        return tf.nn.relu(tf.nn.conv2d(x, floats(3, 3, 2, 4), 2, "SAME") + floats(4))

    write_graph(network, floats(1, 6, 5, 2))


def spoil_exports(monkeypatch, rule):
    def save(program, *where):
        return saving.save(replace(program, graph=rewrite(program.graph, rule)), *where)

    monkeypatch.setattr(conversion, "save", save)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("flags", ["", "--channels-first in0"])
def test_each_side_runs_in_its_own_framework(target, flags):
    write_network()
    outcome = convert(f"m.pb -o {target} --strict {flags}")
    report = outcome["report"]
    assert outcome["verdict"] == "verified"
    assert "m.pb in TensorFlow" in report["reference"]
    assert ("in onnxruntime" if "onnx" in target else "in TensorFlow") in report["subject"]
    assert report["inputs"].endswith("more sets")


@pytest.mark.parametrize("target", TARGETS)
def test_a_fault_that_only_zeros_show_leaves_no_file(target, monkeypatch):
    write_graph(lambda x: x > 0, floats(40))
    spoil_exports(monkeypatch, lambda node, xs: xs[0] >= 0 if node.op is ops.greater else None)
    assert convert(f"m.pb -o {target}", 1)["verdict"] == "results differ"
    assert convert(f"m.pb -o {target} --no-verify")["report"] is None


def test_a_file_that_cannot_run_is_rejected(monkeypatch):
    write_graph(lambda x: -x, floats(4))
    spoil_exports(
        monkeypatch,
        lambda node, xs: (
            ops.gather(xs[0], ops.cast(abs(xs[0]), "int64") + 9) if node.op is ops.neg else None
        ),
    )
    assert "out.onnx fails on generated inputs" in convert("m.pb -o out.onnx", 1)["reason"]


@pytest.mark.parametrize("target", TARGETS)
def test_random_outputs_are_named_and_the_rest_compared(target):
    write_graph(lambda x: [x + tf.random.normal([3]), x * 2], floats(3))
    outputs = convert(f"m.pb -o {target} --strict")["report"]["outputs"]
    assert {name: y["is_random"] for name, y in outputs.items()} == {
        "out0:0": True,
        "out1:0": False,
    }


def test_ties_that_tensorflow_orders_as_it_likes_are_no_fault():
    def detect(boxes, scores):
        return list(tf.image.combined_non_max_suppression(boxes, scores, 4, 10))

    write_graph(detect, floats(2, 8, 1, 4), floats(2, 8, 3))
    convert("m.pb -o out.onnx --strict")


def test_a_flat_output_gets_a_warning():
    write_graph(lambda x: [tf.nn.relu(-tf.abs(x)), -x], floats(3))
    (warning,) = convert("m.pb -o out.onnx")["report"]["warnings"]
    assert "'out0:0' is flat" in warning


def test_dropped_checks_are_listed():
    def guarded(x):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=x[0] < 1e9, data=[x])]):
            return tf.debugging.check_numerics(x, "bad", name="finite")

    write_graph(guarded, floats(3))
    notes = " ".join(convert("m.pb -o out.onnx --strict")["notes"])
    assert "Assert 'Assert'" in notes and "CheckNumerics 'finite'" in notes


def test_a_refusal_lists_every_op_and_a_cut_that_works():
    def hashed(text):
        buckets = tf.strings.to_hash_bucket_fast(tf.strings.lower(text), 5, name="ids")
        return tf.gather(floats(5, 2), buckets % 5)

    write_graph(hashed, np.array([b"a"], object))
    message = convert("m.pb -o out.onnx", 2)
    assert all(text in message for text in ("StringLower", "StringToHashBucketFast", "--cut ids:0"))
    with pytest.raises(gf.NoOpNameFoundException):
        gf.load("m.pb").save("out.onnx")
    convert("m.pb -o out.onnx --cut ids:0 --strict")


@pytest.mark.parametrize("target", TARGETS)
def test_without_the_framework_only_the_export_is_checked(target, monkeypatch):
    write_network()
    require_extra(monkeypatch, "graph_def", "absent_extra")
    convert(f"m.pb -o {target} --strict", 1)
    assert convert(f"m.pb -o {target}")["verdict"] == "export checked, import not verified"


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_that_its_reference_cannot_run_is_not_verified(target, monkeypatch):
    write_onnx("(double[3] x) => (double[3] y) { y = Atan(x) }")
    with monkeypatch.context() as patch:
        spoil_exports(patch, lambda node, xs: xs[0] if node.op is ops.atan else None)
        assert convert(f"m.onnx -o {target}", 1)["verdict"] == "results differ"
    convert(f"m.onnx -o {target} --strict", 1)
    outcome = convert(f"m.onnx -o {target}")
    assert outcome["verdict"] == "not verified"
    assert "onnxruntime could not run the model" in outcome["reason"]


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_reference_overrules_onnxruntime(target):
    # onnxruntime sums integers as floats, which loses the 1.
    write_onnx("(int64[2] x) => (int64[1] y) { y = ReduceSum(x) }")
    np.save("x.npy", np.array([2**60, 1]))
    report = convert(f"m.onnx -o {target} --input x.npy --strict")["report"]
    assert "onnx.reference" in report["reference"]
    assert "onnxruntime gives other results for 'y'" in report["warnings"][0]


def test_an_open_rank_is_verified():
    write_graph(lambda x: x * 2, floats(3), shapes="unknown rank")
    assert "--shape" in convert("m.pb -o out.onnx --strict")["notes"][0]


def test_a_dtype_that_onnxruntime_cannot_pass_takes_an_opset():
    write_graph(lambda x: tf.cast(x, tf.bfloat16), floats(3))
    assert "--opset" in convert("m.pb -o out.onnx", 2)
    assert "NumPy core" in convert("m.pb -o out.onnx --opset 21 --strict")["report"]["subject"]


def test_external_data_is_verified_and_moves_with_its_model(monkeypatch):
    write_graph(lambda x: x @ floats(32, 32), floats(1, 32))
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 1000)
    convert("m.pb -o out.onnx --strict")
    assert Path("out.onnx.data").stat().st_size == 32 * 32 * 4
    onnx.checker.check_model("out.onnx", full_check=True)


def test_bytes_that_onnxruntime_cannot_take_are_no_fault():
    write_graph(lambda text: text + text, np.array([b"a"], object))
    np.save("x.npy", np.array([b"\xff"]))
    assert "NumPy core" in convert("m.pb -o out.onnx --input x.npy --strict")["report"]["subject"]
