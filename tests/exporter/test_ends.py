"""Channels, names and float16 weights, in each format, and what `convert` proves of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.exporter import saving
from graphferry.graph import rewrite
from graphferry.parity import conversion
from tests.arrays import floats
from tests.parity.test_convert import (  # noqa: F401
    TARGETS,
    convert,
    workspace,
    write_onnx,
)

FORMATS = [*TARGETS, "out.ferry", "out.tflite"]
W = floats(3, 3, 4, 4)


def network(x):
    return ops.relu(ops.conv(x, W, padding="same_upper") * floats(4) + floats(4))


def write_cube():
    """All its sizes are alike, so that no shape can show where the channels are."""
    model = gf.trace(network, x=gf.TensorType("float32", (None, 4, 4, 4)))
    model.save("m.onnx", rename={next(iter(model.outputs)): "y"})
    return gf.load("m.onnx")


def size_of(path):
    return sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file())


@pytest.mark.parametrize("target", FORMATS)
def test_ends_are_moved_and_renamed(target):
    model, x = write_cube(), floats(2, 4, 4, 4)
    flags = "--channels-first x --channels-first y --rename x=y --rename y=scores"
    assert convert(f"m.onnx -o {target} --strict {flags}")["verdict"] == "verified"
    written = gf.load(target.split()[0])
    assert [name.removesuffix(":0") for name in (*written.inputs, *written.outputs)] == [
        "y",
        "scores",
    ]
    actual = written(x.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(actual, model(x).transpose(0, 3, 1, 2), atol=1e-5)


def test_channels_last_undoes_channels_first():
    model, x = write_cube(), floats(2, 4, 4, 4)
    model.save("first.onnx", channels_first=["x", "y"])
    assert "Transpose" not in [node.op_type for node in onnx.load("first.onnx").graph.node]
    convert("first.onnx -o out.pb --strict --channels-last x --channels-last y")
    assert b"Transpose" not in Path("out.pb").read_bytes()
    np.testing.assert_allclose(gf.load("out.pb")(x), model(x), atol=1e-5)


def test_an_output_that_was_not_moved_is_caught(monkeypatch):
    write_cube()
    monkeypatch.setattr(
        conversion, "save", lambda p, path, o: saving.save(p, path, replace(o, channels_first=()))
    )
    assert convert("m.onnx -o out.onnx --channels-first y", 1)["verdict"] == "results differ"


def test_defaults_and_unused_inputs_follow():
    write_onnx(
        "(float[1,2,3] x, float[1,2,5] idle) => (y) <float[1,2,3] x = {1,2,3,4,5,6}> { y = Neg(x) }"
    )
    options = {"channels_last": ["x", "idle"], "rename": {"x": "a", "idle": "b"}}
    written = gf.load("m.onnx").save("out.onnx", **options)
    assert written.renamed_inputs == {"x": "a", "idle": "b"}
    inputs = onnx.load("out.onnx").graph.input
    shapes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in inputs}
    assert shapes == {"a": [1, 3, 2], "b": [1, 5, 2]}
    assert gf.load("out.onnx").run({})["y"].tolist() == [[[-1, -2, -3], [-4, -5, -6]]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--channels-last x", "has its channels last already: that is how a Conv reads it"),
        ("--channels-first x --channels-last x", "both first and last"),
        ("--channels-first z", "no input or output named 'z'. It has 'x', 'y'"),
        ("--rename x=y", "two ends would have that name"),
        ("--rename x=", "not a name"),
        ("--rename x", "takes NAME=VALUE"),
        ("--rename x=a --rename x:0=b", "renamed twice"),
    ],
)
def test_refusals(flags, message):
    write_cube()
    assert message in convert(f"m.onnx -o out.onnx {flags}", 2)


def test_the_shape_tells_where_no_layer_does():
    write_onnx("(float[n,3,h,w] x, float[n,5] v) => (y, z) { y = Neg(x) z = Neg(v) }")
    assert "channels first already" in convert("m.onnx -o out.onnx --channels-first x", 2)
    assert "spatial axes" in convert("m.onnx -o out.onnx --channels-first z", 2)
    convert("m.onnx -o out.onnx --channels-last x")


def write_layers():
    first, second = floats(64, 128), floats(128, 64) / 8
    model = gf.trace(
        lambda x: ops.tanh(x @ first / 8) @ second, x=gf.TensorType("float32", (2, 64))
    )
    model.save("m.onnx")


@pytest.mark.parametrize("target", FORMATS)
def test_float16_halves_the_file_and_is_verified(target):
    write_layers()
    outcome = convert(f"m.onnx -o {target} --strict --float16")
    (output,) = outcome["report"]["outputs"].values()
    assert output["error"] > 1e-5
    assert output["type"].startswith("float32")
    assert size_of(Path(target.split()[0])) < 0.6 * size_of(Path("m.onnx"))


def test_float16_hides_no_fault(monkeypatch):
    write_layers()

    def save(program, *where):
        def rule(node, xs):
            return ops.tanh(xs[0] * 1.05) if node.op is ops.tanh else None

        return saving.save(replace(program, graph=rewrite(program.graph, rule)), *where)

    monkeypatch.setattr(conversion, "save", save)
    assert convert("m.onnx -o out.onnx --float16", 1)["verdict"] == "results differ"


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_outside_float16_stay_float32(scale):
    w, x = floats(8, 8) * np.float32(scale), floats(2, 8)
    gf.trace(lambda x: x @ w, x=gf.TensorType("float32", (2, 8))).save("out.onnx", float16=True)
    np.testing.assert_allclose(gf.load("out.onnx")(x), x @ w, atol=1e-5 * scale)
