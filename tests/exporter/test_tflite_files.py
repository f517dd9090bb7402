"""A TFLite file as a whole: its signature, state, sizes and versions, and what `convert` says."""

import shlex
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner

import graphferry as gf
from graphferry import ops
from graphferry.cli import main
from graphferry.exporter.tflite import container
from graphferry.graph import Builder, Program, TensorType
from tests.arrays import assert_close, floats, ints
from tests.exporter.drivers import traced

PATH = "m.tflite"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def source(signature, body, **weights):
    header = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 4]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    onnx.save(model, "m.onnx")
    return "m.onnx"


def opened(model):
    model.save(PATH)
    return Interpreter(PATH).get_signature_runner("serving_default")


def cli(line, status):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_signature_has_the_models_names_even_where_tensors_coincide():
    def model(x):
        return {"x": x, "a/b:0": (y := -x), "é": y, "fixed": ops.constant(np.float32([5]))}

    results = opened(gf.trace(model, x=TensorType("float32", (None,))))(x=np.float32([1, 2]))
    expected = {"x": [1, 2], "a/b:0": [-1, -2], "é": [-1, -2], "fixed": [5]}
    assert {name: y.tolist() for name, y in results.items()} == expected


def test_one_interpreter_takes_other_sizes_and_branches_from_run_to_run():
    def model(x):
        total = ops.scan(lambda s, row: ([ops.tanh(s[0] + row[0])], s), [x[0]], [x])[1][0]
        (y,) = ops.cond(ops.size_of(x, 0) > 2, lambda: [total[2:] * 2], lambda: [ops.exp(total)])
        return {"y": ops.reshape(y, [ops.size_of(x, 1), -1])}

    model = gf.trace(model, x=TensorType("float32", (None, None)))
    run = opened(model)
    for x in (floats(5, 3), floats(1, 40), floats(90, 2), floats(5, 3, seed=1)):
        assert_close(run(x=x)["y"], model.run({"x": x})["y"])


STEPS = {
    "running total": (lambda x, a, b: [a * b, a + x, b + 1], (4,)),
    "swap": (lambda x, a, b: [a - x, b, a], (4,)),
    "delay line": (lambda x, a, b: [b * 2, x, a], (4,)),
    "growing cache": (lambda x, a, b: [a * 2, ops.concat(a, x, x), b[1:]], (None,)),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("make", [floats, ints])
def test_state_lasts_from_run_to_run(name, make):
    (step, shape), state = STEPS[name], {"a": make(4, seed=10), "b": make(4, seed=11)}
    with Builder() as builder:
        types = (TensorType(state["a"].dtype, each) for each in ((4,), shape, shape))
        graph = builder.finish(step(*map(builder.input, types)))
    run = opened(gf.Model(Program(graph, ("x",), ("y",), state=state)))
    for seed in range(6):
        y, *values = map(np.asarray, step(x := make(4, seed=seed), *state.values()))
        state = dict(zip(state, values, strict=True))
        assert_close(run(x=x)["y"], y)


def test_a_default_is_built_in_and_an_unused_input_is_still_taken():
    signature = "(float[2] x, float[2] w, int64[1] idle) => (float[2] y)"
    model = gf.load(source(signature, "y = Mul(x, w)", w=np.float32([2, 3])))
    assert "built in the defaults of 'w'" in model.save(PATH).notes[0]
    assert opened(model)(x=np.float32([1, 1]), idle=np.int64([0]))["y"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("function", "x", "versions"),
    [
        (lambda x: abs(x + x), floats(2), {"ADD": 1, "ABS": 1}),
        (lambda x: abs(x + x), ints(2), {"ADD": 1, "ABS": 5}),
        (lambda x: x * x + x, ints(2, dtype="i8"), {"MUL": 5, "ADD": 4}),
        (lambda x: ops.transpose(x, (3, 2, 1, 0)), floats(2, 2, 2, 2), {"TRANSPOSE": 1}),
        (lambda x: ops.transpose(x, (4, 3, 2, 1, 0)), floats(2, 2, 2, 2, 2), {"TRANSPOSE": 4}),
        (lambda x: ops.gather(x, x, 1, 1, wrap=False), ints(2, 2), {"GATHER": 5}),
        (lambda x: ops.cast(x, "int8"), ints(2), {"CAST": 3}),
        (lambda x: x @ floats(2, 3), floats(4, 2), {"FULLY_CONNECTED": 1}),
    ],
)
def test_operators_have_the_lowest_version_that_serves(function, x, versions):
    traced(function, x).model.save(PATH)
    codes = schema.ModelT.InitFromPackedBuf(Path(PATH).read_bytes()).operatorCodes
    expected = {getattr(schema.BuiltinOperator, name): n for name, n in versions.items()}
    assert {code.builtinCode: code.version for code in codes} == expected


def test_weights_beyond_a_flatbuffers_limit_lie_after_it(monkeypatch):
    monkeypatch.setattr(container, "MOST_BYTES", 10_000)
    trial = traced(lambda x: {"y": x @ floats(70, 70) @ floats(70, 31)}, floats(2, 70))
    assert_close(opened(trial.model)(**trial.feeds)["y"], trial.expected()[0], 1e-3)
    buffers = schema.ModelT.InitFromPackedBuf(Path(PATH).read_bytes()).buffers
    assert sorted(buffer.size for buffer in buffers if buffer.offset) == [70 * 31 * 4, 70 * 70 * 4]


def test_a_vocabulary_is_a_hash_table_that_reads_back():
    body = """y = ai.onnx.ml.LabelEncoder
        <keys_strings=["b", "a", "b"], values_int64s=[5, 6, 7], default_int64=9>(x)"""
    feeds = {"x": np.array([b"a", b"b", b"c"], object)}
    run = opened(gf.load(source("(string[n] x) => (int64[n] y)", body)))
    assert run(**feeds)["y"].tolist() == gf.load(PATH).run(feeds)["y"].tolist() == [6, 7, 9]
    assert "HASHTABLE_FIND" in [op["op_name"] for op in Interpreter(PATH)._get_ops_details()]


@pytest.mark.parametrize(
    ("signature", "body", "advice"),
    [
        ("(double[1,32] x)", "a = Exp(x)\n b = Cast<to=1>(a)\n y = MatMul(b, w)", "--cut"),
        ("(bfloat16[1,32] x)", "a = Cast<to=1>(x)\n y = MatMul(a, w)", "--cut a"),
        (
            "(double[] x)",
            "a = Exp(x)\n b = Reshape(a, s)\n c = Cast<to=1>(b)\n y = MatMul(c, w)",
            "--shape 'a=",
        ),
        ("(float[] x)", "y = MatMul(x, w)", "--shape 'x=?,?'"),
    ],
)
def test_a_refusal_prints_a_command_that_works(signature, body, advice):
    source(f"{signature} => (float[1,32] y)", body, w=floats(32, 32), s=np.int64([1, 32]))
    told = cli(f"convert m.onnx -o {PATH} --no-verify", 2).stderr.splitlines()
    command = next(line.strip() for line in told if line.strip().startswith("graphferry "))
    assert advice in command
    assert ("x=" in command) == ("x=" in advice)
    cli(command.removeprefix("graphferry "), 0)
    run = Interpreter(PATH).get_signature_runner()
    feeds = {name: floats(1, 32, dtype=x["dtype"]) for name, x in run.get_input_details().items()}
    assert run(**feeds)["y"].shape == (1, 32)


def test_a_float64_model_is_pointed_to_ferry():
    source("(double[2] x) => (double[2] y)", "y = Exp(x)")
    told = cli(f"convert m.onnx -o {PATH}", 2).stderr
    assert "LiteRT has no EXP for float64" in told
    assert "graphferry convert m.onnx -o m.ferry" in told
