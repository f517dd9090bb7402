"""The runtimes' own quantisers take our files. The examples of docs/quantizing.md are what is run."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

import graphferry as gf
from graphferry import ops
from graphferry.cli import main
from tests.arrays import floats

ROOT = Path(__file__).parents[2]
QUANTIZER = ROOT / "build/quantizer/bin/python"
IMAGES = np.load(ROOT / "fixtures/digits_images.npy")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)


def follow(heading, run_python):
    section = (
        (ROOT / "docs/quantizing.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    )
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL):
        if language == "python":
            run_python(text)
        else:
            result = CliRunner().invoke(main, [*shlex.split(text)[1:], "--no-verify"])
            assert result.exit_code == 0, result.output


def assert_classifies_alike(scores):
    expected = gf.load("fixtures/digits.pb")(IMAGES)
    assert np.mean(scores.argmax(-1) == expected.argmax(-1)) >= 0.97


def in_litert(path):
    """The scores, and the dtypes of the weights that its convolutions read."""
    interpreter = Interpreter(path)
    tensors = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    convolutions = [op for op in interpreter._get_ops_details() if op["op_name"] == "CONV_2D"]
    run, images = interpreter.get_signature_runner(), IMAGES
    scale, zero = run.get_input_details()["images"]["quantization"]
    if scale:
        images = np.clip(np.rint(images / scale) + zero, -128, 127).astype(np.int8)
    (scores,) = run(images=images).values()
    return scores, {tensors[op["inputs"][1]] for op in convolutions}


def test_onnxruntime_quantizes_our_onnx():
    follow("ONNX", lambda code: exec(code, {}))
    quantize_dynamic("digits.onnx", "dynamic.onnx")
    for path, op_type in (("digits_int8.onnx", "QuantizeLinear"), ("dynamic.onnx", "ConvInteger")):
        assert op_type in [node.op_type for node in onnx.load(path).graph.node]
        assert_classifies_alike(*onnxruntime.InferenceSession(path).run(None, {"images": IMAGES}))
    scores, dtypes = in_litert("from_onnx.tflite")
    assert dtypes == {np.int8}
    assert_classifies_alike(scores)


@pytest.mark.quantizer
def test_ai_edge_quantizer_takes_loops_and_open_sizes():
    def network(x):
        features = ops.transpose(ops.conv(x, floats(5, 4, 16)), (1, 0, 2))
        weights, start = (floats(16, 16) / 8, floats(16, 16, seed=1) / 8, floats(16)), features[0]
        return ops.rnn(features, *weights, start, 2**31)[1]

    gf.trace(network, x=gf.TensorType("float32", (None, None, 4))).save("m.tflite")
    code = (
        "from ai_edge_quantizer import quantizer, recipe;"
        "tool = quantizer.Quantizer('m.tflite', recipe.dynamic_wi8_afp32());"
        "tool.quantize().export_model('int8.tflite')"
    )
    subprocess.run([QUANTIZER, "-c", code], check=True)
    x, interpreter = floats(2, 9, 4) / 20, Interpreter("int8.tflite")
    assert np.int8 in [tensor["dtype"] for tensor in interpreter.get_tensor_details()]
    actual = interpreter.get_signature_runner()(x=x)["output"]
    np.testing.assert_allclose(actual, gf.load("m.tflite")(x), atol=0.05)


@pytest.mark.quantizer
@pytest.mark.parametrize("recipe", ["static_wi8_ai8", "dynamic_wi8_afp32"])
def test_ai_edge_quantizer_quantizes_our_tflite(recipe):
    def run(code):
        subprocess.run([QUANTIZER, "-c", code.replace("static_wi8_ai8", recipe)], check=True)

    follow("TFLite", run)
    scores, dtypes = in_litert("digits_int8.tflite")
    assert dtypes == {np.int8}
    assert_classifies_alike(scores)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_uint8_onnx_model_is_verified_as_int8_tflite(form):
    """Its levels are 128 lower in the file, and LiteRT's hard-swish rounds in its own way."""

    def network(x):
        for seed in range(4):
            x = ops.hard_swish(ops.conv(x, floats(3, 3, 4, 4, seed=seed) / 4, padding="same_upper"))
        return ops.max_pool(x, (2, 2))

    class Inputs(CalibrationDataReader):
        feeds = ({"x": floats(1, 12, 12, 4, seed=seed)} for seed in range(3))

        def get_next(self):
            return next(self.feeds, None)

    gf.trace(network, x=gf.TensorType("float32", (1, 12, 12, 4))).save("m.onnx")
    dtypes = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static("m.onnx", "q.onnx", Inputs(), QuantFormat[form], reduce_range=True, **dtypes)
    result = CliRunner().invoke(main, ["convert", "q.onnx", "-o", "q.tflite", "--strict"])
    assert result.exit_code == 0, result.output
