"""The command that a refusal prints must work as it stands."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.api import advice
from graphferry.cli import main
from graphferry.formats.tensorflow.schema import message

WEIGHTS = {"w": np.ones((32, 32), np.float32)}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(signature, body, **weights):
    header = '<ir_version: 10, opset_import: ["": 20, "acme": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    onnx.save(model, "m.onnx")


def cli(line, status):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def advised(line):
    """The commands that the refusal of `line` prints, each of which has then been run."""
    commands = re.findall(r"^  graphferry (.*)", cli(line, 2).stderr, re.M)
    for command in commands:
        cli(command, 0)
    return commands


def test_an_opset_that_is_too_old_gives_way_to_the_lowest_that_works():
    write("(float[2,3] x) => (seq(float) y)", "y = SplitToSequence<keepdims = 0>(x)")
    line = "convert m.onnx -o out.onnx --no-verify --opset"
    assert advised(f"{line} 11") == [f"{line} 13"]


def test_the_users_own_options_stay_and_an_unknown_dtype_is_found():
    write("(float[2] x) => (int64[2] y)", "a = acme.Warp(x)\n y = Add(a, w)", w=np.int64([1, 2]))
    line = "convert m.onnx --no-verify -o 'my file.onnx' --opset 20 --limit nodes=99"
    assert advised(line) == [f"{line} --shape 'a=int64[...]'"]


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("a = MatMul(x, w)\n b = acme.Warp(a)\n y = Neg(b)", "--output a"),
        ("a = Neg(x)\n b = acme.Warp(a)\n y = MatMul(b, w)", "--shape 'b=float32[...]'"),
        (
            "a = acme.Decode(x)\n b = MatMul(a, w)\n y = acme.Encode(b)",
            "--output b --shape 'a=float32[...]'",
        ),
    ],
)
def test_the_part_with_the_weights_is_kept(body, flags):
    write("(float[1,32] x) => (float[1,32] y)", body, **WEIGHTS)
    line = "convert m.onnx -o out.ferry --no-verify"
    assert advised(line) == [f"{line} {flags}"]


def test_a_run_keeps_its_inputs():
    write("(float[2] x) => (float[2] y)", "a = Neg(x)\n b = acme.Warp(a)\n y = Exp(b)")
    np.save("x.npy", np.float32([1, 2]))
    assert advised("run m.onnx --input x.npy") == ["run m.onnx --input x.npy --output a"]


def test_a_part_without_the_weights_is_not_advised():
    write("(float[1,32] x) => (float[1,32] y)", "a = Neg(x)\n y = acme.Dense(a, w)", **WEIGHTS)
    assert "--output" not in cli("convert m.onnx -o out.ferry", 2).stderr


def test_a_search_that_runs_out_of_time_leaves_the_hints(monkeypatch):
    monkeypatch.setattr(advice, "SECONDS", -1)
    write("(float[2] x) => (float[2] y)", "a = Neg(x)\n y = acme.Warp(a)")
    told = cli("convert m.onnx -o out.ferry", 2).stderr
    assert "To stop before them:  --output a" in told
    assert "graphferry convert" not in told


def test_a_dtype_that_cannot_be_passed_is_cut_off():
    write(
        "(bfloat16[1,32] x) => (float[1,32] y)", "a = Cast<to=1>(x)\n y = MatMul(a, w)", **WEIGHTS
    )
    line = "convert m.onnx -o out.onnx --no-verify"
    assert advised(line) == [f"{line} --cut a"]


def placeholder(graph, name, dtype):
    graph.node.add(name=name, op="Placeholder").attr["dtype"].type = dtype


def write_graph(graph):
    graph.versions.producer = 100
    Path("m.pb").write_bytes(graph.SerializeToString())


def test_ferry_is_advised_where_no_part_can_be_exported():
    graph = message("GraphDef")()
    placeholder(graph, "x", 7)
    graph.node.add(name="y", op="StringToHashBucketFast", input=["x"]).attr["num_buckets"].i = 9
    write_graph(graph)
    commands = advised("convert m.pb -o out.onnx --opset 20 --no-verify")
    assert commands == ["convert m.pb -o out.ferry --no-verify"]
    assert json.loads(cli("inspect m.pb --json", 0).stdout)["next"].endswith("m.pb -o m.ferry")


@pytest.mark.parametrize(("name", "count"), [("it's $(here)", 1), ("new\nline", 0)])
def test_names_are_quoted_or_left_unadvised(name, count):
    graph = message("GraphDef")()
    placeholder(graph, "x", 1)
    graph.node.add(name=name, op="Neg", input=["x"]).attr["T"].type = 1
    graph.node.add(name="y", op="AcmeWarp", input=[name])
    write_graph(graph)
    commands = advised("convert m.pb -o out.ferry --no-verify")
    assert [shlex.split(command)[-1] for command in commands] == [f"{name}:0"] * count


def test_a_flag_is_turned_off_to_leave_out_a_branch():
    graph = message("GraphDef")()
    placeholder(graph, "x", 1)
    placeholder(graph, "training", 10)
    graph.node.add(name="s", op="Switch", input=["x", "training"]).attr["T"].type = 1
    graph.node.add(name="noisy", op="AcmeNoise", input=["s:1"])
    merge = graph.node.add(name="y", op="Merge", input=["s", "noisy"])
    merge.attr["T"].type, merge.attr["N"].i = 1, 2
    write_graph(graph)
    line = "convert m.pb -o out.ferry --no-verify"
    assert advised(line) == [f"{line} --set training:0=false"]


def test_an_open_rank_is_given():
    graph = message("GraphDef")()
    placeholder(graph, "x", 1)
    factor = graph.node.add(name="y", op="Cholesky", input=["x"])
    factor.attr["T"].type = 1
    write_graph(graph)
    line = "convert m.pb -o out.onnx --no-verify"
    assert advised(line) == [f"{line} --shape 'x:0=?,?'"]


def test_a_signature_is_chosen():
    gf.trace(lambda x: {"y": -x}, x=gf.TensorType("float32", [2])).save("m", format="saved_model")
    file = Path("m/saved_model.pb")
    model = message("SavedModel").FromString(file.read_bytes())
    signatures = model.meta_graphs[0].signature_def
    for key in ("decode", "encode"):
        signatures[key].CopyFrom(signatures["serving_default"])
    del signatures["serving_default"]
    file.write_bytes(model.SerializeToString())
    line = "convert m -o out.onnx --no-verify"
    assert advised(line) == [f"{line} --signature decode"]


def test_inspect_suggests_a_saved_model_for_onnx():
    write("(float[2] x) => (float[2] y)", "y = Neg(x)")
    command = json.loads(cli("inspect m.onnx --json", 0).stdout)["next"]
    assert command == "graphferry convert m.onnx -o m_saved_model --format saved_model"


def test_a_sample_rate_that_a_cut_lays_open_is_generated_high_enough():
    types = {"power": gf.TensorType("float32", [2, 33]), "rate": gf.TensorType("int32", [])}
    gf.trace(lambda power, rate: {"y": gf.ops.mfcc(power, rate)}, **types).save("m.ferry")
    assert json.loads(cli("convert m.ferry -o n.ferry --json", 0).stdout)["report"]["ok"]
