"""Files that are not what they seem, and models that ask for too much."""

import os
import random
import struct

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import graphferry as gf
from graphferry.importer.detection import open_source
from graphferry.importer.extraction import Part
from graphferry.importer.request import Request
from tests.robustness.models import (
    FLOAT,
    FLOATS,
    INT,
    X,
    const,
    function,
    graph_def,
    node,
    onnx_model,
    onnx_network,
    placeholder,
    tensorflow_network,
)

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8\n"


def refused(source, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(source)


def written(path, content):
    path.unlink(missing_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n", "empty"),
        (bytes(5000), "zeros"),
        (b"\xef\xbb\xbf" + LFS, "Git LFS"),
        (b"\n<!-- proxy -->\n<html>", "web page"),
        (struct.pack("<Q", 8) + b'{"w":{}}', "safetensors"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b'{\r\n  "hidden_size": 8}', "JSON"),
        (b"\x89PNG\r\n\x1a\n", "image"),
        (b"\xff\xd8\xff\xe0", "image"),
        (b"model".ljust(257, b"\0") + b"ustar\0", "archive"),
        (b"Entry not found", "not a model.*Entry"),
        (b"404: Not Found\n", "one line of text, '404: Not Found'"),
        (b"<div>Sign in</div>", "web page"),
        (b"(dp0\nVa\np1\nI1\ns.", "pickle"),
        *((random.Random(seed).randbytes(200), "not a model") for seed in range(5)),
    ],
)
def test_other_files_are_named(content, message, tmp_path):
    refused(written(tmp_path / "model.onnx", content), f": .*{message}")


@pytest.mark.parametrize("start", ["TFL3", "ORTM", "name"])
def test_a_model_that_opens_like_another_file_loads(start, tmp_path):
    graph = graph_def(placeholder(start.ljust(ord('"'), "x"), []))
    graph.node[0].device = "d" * (ord("[") - graph.node[0].ByteSize() - 2)
    path = written(tmp_path / "m.pb", graph)
    assert path.read_bytes().startswith(b'\n[\n"')
    assert gf.load(path)(3) == 3


def test_pipes_and_folders(tmp_path):
    refused(tmp_path, "not a SavedModel")
    os.mkfifo(tmp_path / "model.pb")
    refused(tmp_path / "model.pb", "not a regular file")


@pytest.mark.parametrize("ir_version", [None, 1, 8])
@pytest.mark.parametrize("producer", [None, "", "pytorch"])
def test_onnx_is_known_whatever_it_opens_with(ir_version, producer, tmp_path):
    model = onnx.ModelProto(ir_version=ir_version, producer_name=producer)
    model.graph.CopyFrom(onnx_network().graph)
    refused(written(tmp_path / "m.pb", model), "IR version 1" if ir_version == 1 else "no opset")
    model.opset_import.add(version=18)
    assert gf.load(written(tmp_path / "m.pb", model))(X).shape == (3, 4)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("network", [tensorflow_network, onnx_network])
def test_no_truncation_gives_another_model(network, as_text, tmp_path):
    whole = network()
    data = (
        text_format.MessageToString(whole, as_one_line=True).encode()
        if as_text
        else whole.SerializeToString()
    )
    expected, smaller = gf.load(written(tmp_path / "m.onnx", data))(X), []
    # Text can only parse where a field ends.
    for size in (n for n in range(len(data)) if not as_text or data[n - 1] == ord("}")):
        try:
            model = gf.load(written(tmp_path / "m.onnx", data[:size]))
        except gf.GraphFerryError:
            continue
        if not np.array_equal(model(X), expected):
            smaller += model.outputs
    # A GraphDef that ends with an operation is a whole model of its own: nothing tells them apart.
    assert smaller == ([] if network is onnx_network else ["conv:0", "rows:0", "sum:0"])


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../outside", "outside the"),
        ("{root}/outside", "outside the"),
        ("link", "outside the"),
        ("../outside\0/../model/pointer", "not a path"),
        ("file://pointer", "not a path"),
        ("pointer", "Git LFS"),
        ("loop", "missing"),
        ("pipe", "missing"),
        ("n" * 300, "too long|missing"),
    ],
)
def test_external_data_stays_in_the_folder(location, message, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(written(tmp_path / "outside", bytes(16)))
    (folder / "loop").symlink_to("loop")
    written(folder / "pointer", LFS)
    os.mkfifo(folder / "pipe")
    weight = (model := onnx_network()).graph.initializer[0]
    weight.data_location = weight.EXTERNAL
    weight.external_data.add(key="location", value=location.format(root=tmp_path))
    refused(written(folder / "m.onnx", model), message)


def with_dead_branch(op, **attrs):
    branches = {"then_branch": "func { name: 'keep' }", "else_branch": "func { name: 'dead' }"}
    return graph_def(
        placeholder("x", []),
        const("yes", [], "true", "DT_BOOL"),
        node("y", "If", "yes", "x", Tcond="type: DT_BOOL", Tin=FLOATS, Tout=FLOATS, **branches),
        function("keep"),
        function(
            "dead",
            node("effect", op, **attrs),
            node("z", "Neg", "x", "^effect", T=FLOAT),
            result="z:y:0",
        ),
    )


@pytest.mark.parametrize("op", ["WriteFile", "ReadFile", "EagerPyFunc", "ImmutableConst", "SaveV2"])
def test_unsafe_ops_are_refused_even_in_a_dead_branch(op):
    refused(with_dead_branch(op), f"never run: {op}")


@pytest.mark.parametrize(
    ("op", "overrides", "attrs"),
    [
        ("CreateSummaryFileWriter", {}, {}),
        (
            "PyFunc",
            {"PyFunc": lambda: None},
            {"token": "s: 'f'", "Tin": "list {}", "Tout": "list {}"},
        ),
        ("PrintV2", {}, {"output_stream": "s: 'file://log.txt'"}),
    ],
)
def test_what_imports_despite_an_effect_is_kept_from_tensorflow(op, overrides, attrs):
    source, request = open_source(with_dead_branch(op, **attrs)), Request(overrides=overrides)
    program = source.translate(request)
    assert program.outputs == ("y:0",)
    with pytest.raises(gf.GraphFerryError, match=f"{op}.*not given to TensorFlow"):
        source.format.extract(Part(source, request, program, {}, ()))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (node("y", "LeakyRelu", "x", T=FLOAT, alpha="s: '3'"), "'alpha' must be of type float"),
        (node("y", "Squeeze", "x", T=FLOAT, squeeze_dims="list { f: 0 }"), "type list.int"),
        (node("y", "BiasAdd", "x", "x", T=FLOAT, data_format="s: 'CHW'"), "must be one of"),
        (node("y", "Neg", "x", "x", T=FLOAT), "needs 1 inputs"),
        (node("y", "Merge", T=FLOAT, N="i: 0"), "no inputs"),
        (node("y", "Unpack", "x", T=FLOAT, num="i: 900000"), "node_outputs"),
        (const("s", [2], 10**6) + node("y", "Fill", "s", "x", T=FLOAT), "constant_bytes"),
        (const("s", [1], 2**30) + node("y", "Tile", "v", "s", T=FLOAT), "constant_bytes"),
        (const("s", [1, 2], 2**29) + node("y", "Pad", "v", "s", T=FLOAT), "constant_bytes"),
        (
            const("a", [], 1)
            + const("b", [], 2**31 - 1)
            + node("y", "Range", "a", "b", "a", Tidx=INT),
            "constant_bytes",
        ),
        (const("y", [2**22], repr("a" * 1000), "DT_STRING"), "sum of expanded constants"),
        (
            "".join(const(name, [2**28], 1) for name in "abc")
            + node("y", "AddN", *"abc", T=INT, N="i: 3"),
            "sum of expanded constants",
        ),
    ],
)
def test_bad_tensorflow_nodes(last, message):
    graph = graph_def(const("x", [], 1, "DT_FLOAT"), const("v", [2], 1, "DT_FLOAT"), last)
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(graph, outputs=["y"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Softmax <axis = 0.5> (x)", "'axis' must be of type INT"),
        ("y = Add (x)", "1 input, but takes 2"),
        ("y = Relu (x, x)", "2 inputs, but takes 1"),
        ("y = Split <num_outputs = 2000000000> (x)", "num_outputs"),
        (
            "s = Constant <value_ints = [1000000, 1000000]> () y = ConstantOfShape (s)",
            "constant_bytes",
        ),
    ],
)
def test_bad_onnx_nodes(body, message):
    refused(onnx_model(f"g (float[?] x) => (float[?] y) {{ {body} }}"), message)


NEGATE = node("y", "Neg", "x", T=FLOAT)
RING = node("a", "Add", "x", "b", T=FLOAT) + node("b", "Neg", "a", T=FLOAT)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (RING, "cycle"),
        (RING + NEGATE, "cycle"),
        (node("w", "WriteFile", "x", "x"), "never run: WriteFile"),
        (NEGATE + function("f") + function("f", NEGATE), "duplicate function name 'f'"),
        (NEGATE + "versions { min_consumer: 99999 }", "version 99999"),
        (
            const("c", [3], 1, "DT_FLOAT")
            + node("y", "PlaceholderWithDefault", "c", dtype=FLOAT, shape="shape {}"),
            "the default of 'y:0' must have shape",
        ),
    ],
)
def test_bad_tensorflow_graphs(rest, message):
    refused(graph_def(placeholder("x", []), rest), message)


def test_a_name_may_be_repeated_only_with_the_same_definition():
    model = onnx_network()
    model.graph.initializer.append(model.graph.initializer[0])
    assert gf.load(model)(X).shape == (3, 4)
    model.graph.initializer[-1].float_data[0] += 1
    refused(model, "duplicate initializer name 'w'")


def test_a_newer_onnx_is_refused():
    (model := onnx_network()).ir_version = 999
    refused(model, "IR version 999")


def test_an_onnx_default_that_does_not_fit_its_input():
    text = "g (float[{}] w) => (float[?] y) <float[2] w = {{1, 2}}> {{ y = Neg (w) }}"
    assert gf.load(onnx_model(text.format(3)))().tolist() == [-1, -2]
    with pytest.raises(gf.GraphFerryError, match="no value was given"):
        gf.load(onnx_model(text.format("?")), inputs={"w": [3]})()


def test_what_onnx_cannot_define_is_refused():
    text = "g (uint8[8] x) => (uint8[?] y) { y = Pack <bits = 4, axis = 7> (x) }"
    refused(onnx_model(text, onnx.defs.onnx_opset_version()), "axis is out of range")


def test_folding_stops_at_its_budget_and_the_rest_is_left_to_the_run(monkeypatch):
    monkeypatch.setattr(gf.LIMITS, "folded_total_bytes", 3 * 4 * 5000)
    chain = [node(f"n{i + 1}", "Neg", f"n{i}", T=INT) for i in range(9)]
    model = gf.load(graph_def(const("n0", [5000], 7), *chain))
    assert len(model.program.graph.nodes) == 6
    assert model().tolist() == [-7] * 5000


def test_folding_stops_doubling_a_string(monkeypatch):
    monkeypatch.setattr(gf.LIMITS, "folded_bytes", 16)
    chain = [node(f"n{i + 1}", "Add", f"n{i}", f"n{i}", T="type: DT_STRING") for i in range(9)]
    model = gf.load(graph_def(const("n0", [], "'a'", "DT_STRING"), *chain))
    assert len(model.program.graph.nodes) == 5
    assert model().item() == b"a" * 512


@pytest.mark.parametrize(
    ("again", "message"), [("Identity (c)", "never ends"), ("Equal (v, v)", "loop_iterations")]
)
def test_endless_loops(again, message, monkeypatch):
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 50)
    source = onnx_model(f"""g (float x) => (float y) <bool yes = {{1}}> {{
            y = Loop (, yes, x) <body = b (int64 i, bool c, float v) => (bool d, float u) {{
                d = {again}
                u = Neg (v)
            }}>
        }}""")
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(source)(3)


def test_a_file_nested_beyond_what_protobuf_reads(tmp_path):
    graph = (model := onnx_network()).graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    refused(written(tmp_path / "m.onnx", model), "nested too deeply")


def nested_loops(depth):
    body = "u0 = Neg (v0)"
    for n in range(1, depth + 1):
        body = f"""u{n} = Loop (one, , v{n}) <body = b (int64 i{n}, bool c{n}, float v{n - 1})
            => (bool d{n}, float u{n - 1}) {{ d{n} = Identity (c{n}) {body} }}>"""
    return onnx_model(f"g (float v{depth}) => (float u{depth}) <int64 one = {{1}}> {{ {body} }}")


def test_nested_loops_do_not_take_exponential_time(monkeypatch):
    monkeypatch.setattr(gf.LIMITS, "retracings", 200)
    assert gf.load(nested_loops(4))(3) == -3
    refused(nested_loops(25), "retracings")


def test_deep_calls(monkeypatch):
    def calls(depth):
        functions = [
            function(f"f{i}", node("c", f"f{i + 1}", "x"), result="c:y:0") for i in range(depth - 1)
        ]
        return graph_def(
            placeholder("x", []), node("y", "f0", "x"), *functions, function(f"f{depth - 1}")
        )

    assert gf.load(calls(64))(3) == 3
    refused(calls(65), "call_depth")
    monkeypatch.setattr(gf.LIMITS, "call_depth", 1000)
    refused(calls(500), "nested too deeply")
