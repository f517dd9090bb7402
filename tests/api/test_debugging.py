"""Reaching a model's inner tensors, inputs and weights by name."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.cli import main, progress
from tests.parity.models import floats, onnx_model
from tests.parity.references import run_in_this_process

DIGITS = Path(__file__).parents[2] / "fixtures" / "digits.pb"
IMAGES = np.load(DIGITS.with_name("digits_images.npy"))
CHAIN = "(float[n,3] x, float[3] b) => (y) { a = Sub(x, b) s = Sin(a) y = Neg(s) }"


@pytest.mark.parametrize(
    "source", [DIGITS, onnx_model(CHAIN), "ferry"], ids=["pb", "onnx", "ferry"]
)
def test_every_tensor_can_be_an_output(source, tmp_path):
    if source == "ferry":
        gf.load(DIGITS).save(source := tmp_path / "m.ferry")
    model = gf.load(source)
    assert gf.load(source, outputs=list(model.tensors)).outputs == model.tensors
    every = gf.load(source, outputs="all")
    assert len(every.outputs) > 2 and set(every.outputs) <= set(model.tensors) - set(model.inputs)
    assert list(every.outputs)[-1] == list(model.outputs)[-1]


def test_output_all_stops_at_the_chosen_outputs(tmp_path):
    words = ["run", str(DIGITS), "--input", str(DIGITS.with_name("digits_images.npy"))]
    words += ["--output", "conv1/Relu", "--output-all", "-o", str(tmp_path / "all.npz")]
    assert CliRunner().invoke(main, words).exit_code == 0
    found = np.load(tmp_path / "all.npz")
    assert list(found) == ["conv1/Conv2D:0", "conv1/BiasAdd:0", "conv1/Relu"]
    np.testing.assert_array_equal(found["conv1/Relu"], np.maximum(found["conv1/BiasAdd:0"], 0))


def test_inputs_by_keyword():
    model, x, b = gf.load(onnx_model(CHAIN)), floats(2, 3), floats(3)
    for result in (model(b=b, x=x), model(x, b=b)):
        np.testing.assert_allclose(result, -np.sin(x - b), rtol=1e-6)
    assert gf.load(DIGITS)(images=IMAGES).shape == (20, 10)
    traced = gf.trace(lambda v: model(b=b, x=v), v=model.inputs["x"])
    np.testing.assert_allclose(traced(v=x), model(x, b), rtol=1e-6)
    with pytest.raises(gf.GraphFerryError, match="'x' is fed twice"):
        model(x, x=x)
    with pytest.raises(gf.GraphFerryError, match="no input named 'c'"):
        model(x, c=b)


def test_inner_names_survive_tracing_and_a_second_call_is_numbered():
    model, x, b = gf.load(onnx_model(CHAIN)), floats(2, 3), floats(3)
    twice = gf.trace(lambda v: model(v, b) * 2 + model(-v, b) * 3, v=model.inputs["x"])
    first, second, inner = gf.grad(twice, wrt=["s", "s#2", "a"])(x)
    assert (first == -2).all() and (second == -3).all()
    np.testing.assert_allclose(inner, -2 * np.cos(x - b), rtol=1e-6)


def test_quantised_weights_can_be_read_and_replaced():
    text = """(float[n,2] x) => (y) {
        t = Transpose(w) d = DequantizeLinear(t, step) c = DequantizeLinear(bias, step)
        m = MatMul(x, d) a = Add(m, c) y = Reshape(a, shape)
    }"""
    w, bias, x = np.int8([[1, 2], [3, 4]]), np.int32([10, 20]), floats(3, 2)
    model = gf.load(onnx_model(text, w=w, bias=bias, step=np.float32(0.5), shape=[-1]))
    assert {name: array.dtype.name for name, array in model.weights.items()} == {
        "w": "int8",
        "step": "float32",
        "bias": "int32",
    }
    changed = model.with_weights({"w": -w, "bias": [0, 2]})
    np.testing.assert_allclose(changed(x), (x @ -w.T / 2 + [0, 1]).ravel(), rtol=1e-6)
    assert list(gf.grad(model, wrt=model.weights).outputs) == ["d_step"]


def image_model(shape, node):
    return onnx_model(f"(float[{shape}] x) => (y) {{ a = Sin(x) y = {node}(a) }}")


def test_a_change_of_layout_is_no_difference_of_shape(monkeypatch, tmp_path):
    run_in_this_process(monkeypatch)
    last = image_model("n,h,w,3", "Relu")
    assert gf.verify(last, against=image_model("n,3,h,w", "Relu")).ok
    report = gf.verify(last, against=image_model("n,3,h,w", "Elu"))
    assert report.first_divergence.node == "y" and "shapes" not in str(report)
    report.save_html(page := tmp_path / "report.html")
    assert "Results differ" in page.read_text(encoding="utf-8")


def test_a_long_check_names_its_stages_and_debug_twice_shows_the_passes(monkeypatch, tmp_path):
    gf.load(DIGITS).save(source := tmp_path / "a.ferry")
    words = ["convert", str(source), "-o", str(tmp_path / "b.ferry"), "--json"]
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    result = CliRunner().invoke(main, [*words, "--debug", "--debug"])
    assert json.loads(result.stdout)["ok"]
    assert "s] comparing the outputs on input set 1 of" in result.stderr
    assert "after fuse:\ngraph(" in result.stderr
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    assert CliRunner().invoke(main, words).stderr.startswith("wrote")
