"""Whole checks: wrong conversions are rejected, right ones kept, and empty proofs called so."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry import ops
from graphferry.cli import main
from graphferry.exporter import saving
from graphferry.graph import rewrite
from graphferry.parity import conversion
from tests.mappings.tensorflow.harness import tf
from tests.parity.models import floats, onnx_model, saved

pytestmark = pytest.mark.usefixtures("in_process")
W = floats(32, 32) / 32**0.5


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli(line, status):
    result = CliRunner().invoke(main, [*shlex.split(line), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def spoil_exports(monkeypatch, rule):
    def save(program, *where):
        return saving.save(replace(program, graph=rewrite(program.graph, rule)), *where)

    monkeypatch.setattr(conversion, "save", save)


def dense(middle):
    text = f"(float[n,32] x) => (y) {{ a = MatMul(x, w) b = {middle} y = MatMul(b, w) }}"
    zero, six = np.float32([0, 6])
    return onnx_model(text, w=W, zero=zero, six=six, ones=np.ones(32, "float32"))


@pytest.mark.parametrize(
    ("source", "other"),
    [
        ("Clip(a, zero, six)", "Relu(a)"),
        ("LayerNormalization<epsilon=1e-12>(a, ones)", "LayerNormalization<epsilon=1e-5>(a, ones)"),
        ("Elu<alpha=1.0>(a)", "Elu<alpha=1.0002>(a)"),
    ],
)
def test_faults_that_plain_noise_hides(source, other):
    assert gf.verify(dense(source), against=dense(source)).ok
    assert gf.verify(dense(source), against=dense(other)).first_divergence.node == "b"


def quantised(layers=8, wrong=None, gain=1.0):
    """Once one value is rounded the other way, the layers after it differ in many."""
    steps = " ".join(
        f"""m{n} = MatMul(x{n}, {"v" if n == wrong else "w"}) t{n} = Tanh(m{n})
        q{n} = QuantizeLinear(t{n}, step, zero) d{n} = DequantizeLinear(q{n}, step, zero)
        x{n + 1} = Add(d{n}, x{n})"""
        for n in range(layers)
    )
    return onnx_model(
        f"(float[64,32] x0) => (x{layers}) {{ {steps} }}",
        w=W,
        v=W * np.float32(gain),
        step=np.float32(1 / 127),
        zero=np.int8(0),
    )


def test_a_small_fault_is_found_among_quantisers():
    assert gf.verify(quantised()).ok
    report = gf.verify(quantised(), against=quantised(wrong=3, gain=1.001))
    assert report.verdict == "results differ" and report.first_divergence.node == "m3"


def test_a_quantised_conversion_is_kept_unless_it_rounds_another_way(monkeypatch):
    saved(quantised(), "m.onnx")
    assert cli("convert m.onnx -o m.pb --strict", 0)["verdict"] == "verified"

    def rounds_low(node, inputs):
        if node.op is ops.tanh and node.source.name == "t5":
            return ops.tanh(inputs[0] - 2e-4)
        return None

    spoil_exports(monkeypatch, rounds_low)
    outcome = cli("convert m.onnx -o n.pb", 1)
    assert outcome["report"]["first_divergence"]["node"] == "t5"
    assert "--output m5" in " ".join(outcome["next"])
    assert cli("convert m.onnx -o n.pb --tolerance 0.5 --seed 3", 0)["verdict"] == "verified"


CHAOS = " ".join(f"m{n} = MatMul(x{n}, w) x{n + 1} = Tanh(m{n})" for n in range(60))


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("a = Abs(x0) b = Sub(low, a) y = Sqrt(b)", "NaN"),
        ("a = Abs(x0) b = Less(a, low) y = NonZero(b)", "empty"),
        (f"{CHAOS} y = Neg(x60)", "chaotic"),
        ("r = RandomNormalLike(x0) y = Add(x0, r)", "random"),
    ],
)
def test_outputs_that_show_nothing_are_not_verified(nodes, why):
    saved(
        onnx_model(f"(float[4,32] x0) => (y) {{ {nodes} }}", w=W * 9, low=np.float32(-1)), "m.onnx"
    )
    np.save("x.npy", floats(4, 32))
    outcome = cli("convert m.onnx -o m.pb --input x.npy", 0)
    assert outcome["verdict"] == "not verified" and why in outcome["reason"]
    assert cli("convert m.onnx -o n.pb --input x.npy --strict", 1)["written"] is None
    assert cli("verify m.onnx --against m.pb --input x.npy", 2)["verdict"] == "not verified"


def test_a_constant_class_beside_varied_scores_gets_no_warning():
    text = "(float[n,3] x) => (label, scores) { a = Tanh(x) scores = Add(a, b) label = ArgMax<axis=1>(scores) }"  # noqa: E501
    report = gf.verify(onnx_model(text, b=np.float32([9, 0, 0])))
    assert report.ok and not report.warnings


def write_accumulator():
    with tf.Graph().as_default() as graph:
        v1 = tf.compat.v1
        x = v1.placeholder("float32", [3], name="x")
        total = v1.get_variable("total", initializer=floats(3), use_resource=True)
        old = total.read_value()
        with tf.control_dependencies([total.assign(tf.sin(old) + x)]):
            y = old * x
        with v1.Session(graph=graph) as session:
            session.run(total.initializer)
            v1.saved_model.simple_save(session, "m", {"x": x}, {"y": y})


@pytest.mark.parametrize("target", ["o.onnx", "o.pb", "o.ferry", "o --format saved_model"])
def test_state_is_compared_over_several_runs(target, monkeypatch):
    write_accumulator()
    assert "3 runs" in cli(f"convert m -o {target} --strict", 0)["report"]["inputs"]
    spoil_exports(monkeypatch, lambda node, xs: ops.cos(xs[0]) if node.op is ops.sin else None)
    assert "in run 2" in cli(f"convert m -o {target}", 1)["report"]["outputs"]["y"]["problem"]


def test_a_faulty_import_is_named_with_a_command_that_saves_the_node(monkeypatch):
    saved(dense("Softsign(a)"), "m.onnx")
    monkeypatch.setattr(ops.softsign, "decomposition", lambda x, /: x / (1.001 + abs(x)))
    outcome = cli("convert m.onnx -o m.ferry", 1)
    assert outcome["report"]["first_divergence"]["node"] == "b"
    saving, cutting, keeping = (step.removeprefix("  graphferry") for step in outcome["next"][1::2])
    cli(saving, 1)
    assert cli(cutting, 0)["verdict"] == "verified"
    assert cli(keeping, 0)["verdict"] == "not verified"
    assert Path("reproducer/model.onnx").exists()


def test_inputs_that_the_source_rejects_give_no_verdict(monkeypatch):
    saved(onnx_model("(int64[2] i) => (y) { y = Gather(w, i) }", w=W), "m.onnx")
    np.save("i.npy", np.array([1, 99]))
    outcome = cli("convert m.onnx -o m.pb --input i.npy", 0)
    assert outcome["verdict"] == "not verified" and "could not run" in outcome["reason"]


def test_a_keras_export_with_live_augmentation_is_said_to_be_random():
    import keras

    model = keras.Sequential([keras.Input([4]), keras.layers.GaussianNoise(1.0)])
    for name, training in (("live", True), ("still", False)):
        archive = keras.export.ExportArchive()
        archive.track(model)
        call = tf.function(lambda x, training=training: model(x, training=training))
        archive.add_endpoint("serve", call, [tf.TensorSpec([None, 4], name="x")])
        archive.write_out(name, verbose=False)
    assert "training=False" in cli("inspect live", 0)["notes"][0]
    assert "random at inference" in cli("convert live -o m.ferry --no-verify", 0)["notes"][0]
    assert not cli("inspect still", 0)["notes"]


@pytest.mark.parametrize("in_function", [False, True])
def test_fused_padded_convolutions_are_checked_on_a_batch(in_function):
    """TensorFlow's kernel for them is right only for the first image."""
    shared = {"paddings": [[0, 0], [1, 1], [2, 0], [0, 0]], "filter": floats(3, 3, 2, 2)}
    shared |= {"mode": "REFLECT", "strides": [1, 1, 1, 1], "padding": "VALID"}

    def layers(x):
        x = tf.raw_ops.FusedResizeAndPadConv2D(
            input=x, size=[8, 10], resize_align_corners=True, **shared
        )
        return tf.raw_ops.FusedPadConv2D(input=x, **shared)

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [3, 4, 5, 2], "x")
        tf.identity((tf.function(layers, autograph=False) if in_function else layers)(x), "y")
    Path("model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    cli("convert model.pb -o model.onnx --strict", 0)
