"""A format that is declared here gets every command, with no change to the package."""

import json
import pkgutil
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.cli import main
from graphferry.formats import registry
from graphferry.formats.registry import FORMATS, Format, Reference
from graphferry.formats.tensorflow.schema import message
from graphferry.graph import constant
from graphferry.importer.dataflow import Dataflow, DataflowNode, DataflowSource
from graphferry.mappings.table import MappingTable

acme_op = MappingTable("Acme")
acme_op.renames({"Times": gf.ops.multiply, "Squash": gf.ops.tanh})


@acme_op("Shift")
def shift(x, *, by):
    return x + by


def open_acme(path):
    model = json.loads(path.read_text())
    nodes = [DataflowNode(y, op, xs, [y], attrs) for y, op, xs, attrs in model["nodes"]]
    weights = {name: np.float32(data) for name, data in model["weights"].items()}
    types = {name: gf.TensorType("float32", shape) for name, shape in model["inputs"].items()}
    return DataflowSource(
        path, acme_op, Dataflow(nodes, list(types), model["outputs"], weights), types
    )


KERNELS = {"Times": np.multiply, "Squash": np.tanh, "Shift": lambda x, by: x + by, "Warp": np.sin}


def start_acme(folder, plan):
    model = json.loads(Path(plan["path"]).read_text())
    nodes = {y: rest for y, *rest in model["nodes"]}

    def value(name, feeds):
        if name in feeds or name in model["weights"]:
            return np.float32({**model["weights"], **feeds}[name])
        op, xs, attrs = nodes[name]
        return KERNELS[op](*(value(x, feeds) for x in xs), **attrs)

    return lambda feeds, is_first: [value(name, feeds) for name in plan["outputs"]], "1.0"


def write_acme(program, path):
    """Only for graphs of renamed ops, with no constants."""
    graph = program.graph
    names = {x: name for name, x in (graph.names | program.input_values).items()}
    nodes = [
        [names[node.outputs[0]], acme_op.names_for(node.op)[0], [names[x] for x in node.inputs], {}]
        for node in graph.nodes
    ]
    inputs = {name: x.shape for name, x in program.input_values.items()}
    model = {"inputs": inputs, "outputs": program.outputs, "weights": {}, "nodes": nodes}
    path.write_text(json.dumps({"acme": 1, **model}))


ACME = Format(
    "acme",
    [".acme"],
    sniff=lambda head: head.startswith(b'{"acme"'),
    open=open_acme,
    references=[Reference("Acme", start_acme)],
    write=write_acme,
    mappings=lambda: acme_op,
)

X = np.float32([[1, 2, 3], [-1, 0, 0.5]])
W = np.float32([0.5, -0.25, 0.125])


def write(middle="Squash", **attrs):
    nodes = [["y", "Shift", ["b"], {"by": 2}], ["b", middle, ["a"], attrs]]
    nodes.append(["a", "Times", ["x", "w"], {}])
    inputs = {"x": [None, 3], "spare": [1]}
    model = {"inputs": inputs, "outputs": ["y"], "weights": {"w": W.tolist()}, "nodes": nodes}
    Path("m.bin").write_text(json.dumps({"acme": 1, **model}))


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()
    np.save("x.npy", X)
    registry.register(ACME)
    yield
    del FORMATS["acme"]


def cli(line, status=0):
    result = CliRunner().invoke(main, [*shlex.split(line), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_it_is_detected_inspected_and_listed():
    found = cli("inspect m.bin")
    assert (found["format"], found["parameter_bytes"]) == ("Acme", 12)
    assert found["op_counts"] == {"Shift": 1, "Squash": 1, "Times": 1}
    assert found["outputs"][0]["type"] == "float32[?,3]"
    assert cli("ops Squash")["acme"]["Squash"]["imported as"] == "tanh"


def test_it_runs_with_named_weights_and_an_unused_input():
    model = gf.load("m.bin")
    assert list(model.inputs) == ["x"] and list(model.weights) == ["w"]
    close(model.run({"x": X, "spare": [0]})["y"], np.tanh(X * W) + 2)


def test_output_cut_set_and_shape():
    close(cli("run m.bin --output a --input x.npy")["a"], X * W)
    close(cli("run m.bin --cut b --input x.npy")["y"], X + 2)
    close(cli("run m.bin --set w=[0,0,0] --input x.npy")["y"], np.full_like(X, 2))
    assert cli("inspect m.bin --cut b")["inputs"] == {"b": "float32[?,3]"}
    assert cli("inspect m.bin --shape x=5,3")["outputs"][0]["type"] == "float32[5,3]"
    with pytest.raises(gf.GraphFerryError, match=r"no value named 'spar'.*'spare'"):
        gf.load("m.bin", outputs=["spar"])


def test_advice_and_overrides_lead_round_an_unknown_op():
    write("Warp")
    with pytest.raises(gf.NoOpNameFoundException, match=r"(?s)1 Acme op.*--output a.*--cut b"):
        gf.load("m.bin")
    assert cli("inspect m.bin")["next"] == "graphferry convert m.bin -o m.onnx --output a"
    close(gf.load("m.bin", inputs={"b": gf.TensorType("float32", [2, 3])})(X), X + 2)
    for key in ("Warp", "b"):
        close(gf.load("m.bin", overrides={key: gf.ops.sin})(X), np.sin(X * W) + 2)
    with pytest.raises(gf.GraphFerryError, match="no node or op type named 'Wrap'"):
        gf.load("m.bin", overrides={"Wrap": gf.ops.sin})


def test_an_unread_attribute_is_refused():
    write(fast=True)
    with pytest.raises(gf.GraphFerryError, match=r"node 'b' \(Squash\).*fast=True"):
        gf.load("m.bin")


@pytest.mark.parametrize("options", ["", "--cut a", "--set w=[1,2,3]", "--output b"])
def test_convert_is_verified_against_its_reference(options):
    outcome = cli(f"convert m.bin -o m.ferry --strict {options}")
    assert outcome["verdict"] == "verified" and "Acme 1.0" in outcome["report"]["reference"]


def test_its_suffix_chooses_its_writer():
    outcome = cli("convert m.bin --cut a --output b -o part.ACME --strict")
    assert "part.ACME in Acme" in outcome["report"]["subject"]
    close(gf.load("part.ACME")(X), np.tanh(X))


def test_verify_names_the_node_at_fault_and_records():
    write("Warp")
    report = gf.verify("m.bin", overrides={"Warp": gf.ops.cos})
    assert not report.ok and report.first_divergence.node == "b"
    report = gf.verify("m.bin", overrides={"Warp": gf.ops.sin})
    assert report.ok and [tensor.name for tensor in report.tensors] == ["a", "b", "y"]
    write()
    cli("verify m.bin --record case")
    assert Path("case/model.acme").exists() and cli("verify case")["counts"]["passed"] == 1


@acme_op("Flex")
def flex(*inputs, op):
    """One TensorFlow op, which goes through TensorFlow's mappings."""
    graph, feeds = message("GraphDef")(), {"x": inputs[0], "axis": constant(1, "int32")}
    for name, dtype in (("x", 1), ("axis", 3)):
        graph.node.add(name=name, op="Placeholder").attr["dtype"].type = dtype
    node = graph.node.add(name="inner", op=op, input=list(feeds))
    node.attr["T"].type, node.attr["Tidx"].type = 1, 3
    return FORMATS["graph_def"].open(graph).call(feeds, ["inner"])


def test_a_mapping_calls_into_a_nested_format():
    write("Flex", op="Sum")
    model = gf.load("m.bin")
    assert model.outputs["y"].shape == (None,)
    close(model(X), (X * W).sum(1) + 2)
    assert ("b/inner", "Sum") in [node.source for node in model.program.graph.nodes]
    write("Flex", op="Nope")
    with pytest.raises(gf.NoOpNameFoundException, match=r"overrides=\{'b'") as caught:
        gf.load("m.bin")
    assert caught.value.ops == {"Nope": ["b/inner"]} and "--cut" not in str(caught.value)


def test_a_name_is_registered_once():
    with pytest.raises(gf.GraphFerryError, match="already a format named 'onnx'"):
        registry.register(Format("onnx", [], bool, open_acme))


def test_what_the_built_in_formats_name_exists():
    values = [
        getattr(format, field.name) for format in FORMATS.values() for field in fields(format)
    ]
    names = [value.name for value in values if isinstance(value, registry.Lazy)]
    names += [r.start for f in FORMATS.values() if f is not ACME for r in f.references]
    assert len(names) > 20 and all(callable(pkgutil.resolve_name(name)) for name in names)
