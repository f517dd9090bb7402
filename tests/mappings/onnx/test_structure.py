"""Control flow, functions, external data, and what is refused."""

import numpy as np
import onnx
import pytest
from onnx import parser

import graphferry as gf
from graphferry.cli import main
from graphferry.formats.onnx import writing
from tests.arrays import floats
from tests.mappings.onnx.harness import assert_same, run_onnxruntime

X = floats(3, 2)


def parse(text, opset=18, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "acme": 1]>'
    return parser.parse_model(header + text)


def agrees(model, **feeds):
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    assert_same(list(gf.load(model).run(feeds).values()), run_onnxruntime(model, feeds))


LOOP = """g (int64 n, bool go, float[3,2] x) => (float[3,2] y, float[?,3,2] ys) {{
    y, ys = Loop({}, x) <body = b (int64 i, bool c, float[3,2] v)
            => (bool more, float[3,2] w, float[3,2] row) {{
        w = Add(v, x)
        row = Neg(w)
        two = Constant<value_int = 2>()
        more = Less(i, two)
    }}>
}}"""


@pytest.mark.parametrize("header", ["n, go", '"", go'])
@pytest.mark.parametrize(("n", "go"), [(9, True), (1, True), (0, True), (9, False)])
def test_a_loop_stops_by_count_or_by_condition(header, n, go):
    agrees(parse(LOOP.format(header)), n=n, go=go, x=X)


def test_only_the_taken_branch_runs():
    model = parse("""g (bool p, int64 i, float[3,2] x) => (float[2] y) {
        y = If(p) <then_branch = t () => (float[2] a) { a = Gather(x, i) },
                   else_branch = e () => (float[2] b) {
                       zero = Constant<value_int = 0>()  b = Gather(x, zero) }>
    }""")
    agrees(model, p=False, i=99, x=X)


def test_scan_with_axes_and_directions():
    model = parse("""g (float[3] start, float[3,2] x) => (float[3] total, float[3,2] ys) {
        total, ys = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
            scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[3] s, float[3] v) => (float[3] t, float[3] y) {
                t = Add(s, v)  y = Mul(t, v) }>
    }""")
    agrees(model, start=floats(3), x=X)


def test_scan_8_with_sequence_lengths():
    text = """g (int64[2] n, float[2,2] start, float[2,3,2] x) => (float[2,2] total, float[2,3,2] ys) {
        total, ys = Scan(n, start, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[2] s, float[2] v) => (float[2] t, float[2] y) {
                t = Add(s, v)  y = Mul(t, v) }>
    }"""
    agrees(parse(text, opset=8), n=[3, 2], start=floats(2, 2), x=floats(2, 3, 2))


@pytest.mark.parametrize(
    "split",
    [
        "SplitToSequence<axis = -1>(x)",
        "SplitToSequence<keepdims = 0>(x)",
        "SplitToSequence(x, two)",
    ],
)
@pytest.mark.parametrize("join", ["axis = 0", "axis = -1, new_axis = 1"])
def test_sequences(split, join):
    model = parse(f"""g (float[4,3] x) => (float[] y, int64 n)
        <int64 two = {{2}}, int64 last = {{-1}}> {{
        parts = {split}
        end = SequenceAt(parts, last)
        fewer = SequenceErase(parts)
        turned = SequenceInsert(fewer, end, last)
        y = ConcatFromSequence<{join}>(turned)
        n = SequenceLength(fewer)
    }}""")
    agrees(model, x=floats(4, 3))


FUNCTIONS = """
<domain: "acme", opset_import: ["": 18, "acme": 1]>
Twice <slope: float = 0.25> (a) => (b) {
    once = acme.Leak<by: float = @slope>(a)
    b = acme.Leak<by: float = @slope>(once) }
<domain: "acme", opset_import: ["": 18, "acme": 1]>
Leak <by> (a) => (b) { b = LeakyRelu<alpha: float = @by>(a) }
"""


def test_local_functions_with_attributes_and_defaults():
    graph = "g (float[3,2] x) => (float[3,2] y, float[3,2] z)"
    graph += "{ y = acme.Twice<slope = 0.5>(x)  z = acme.Twice(x) }"
    agrees(parse(graph + FUNCTIONS), x=X)


WEIGHTED = """g (float[N,2] x, float[2] w) => (float[N,2] y) <float[2] w = {2, 3}> {
    h = Mul(x, w)  y = Neg(h)
}"""


def test_an_initialiser_that_is_an_input_may_be_fed():
    model = gf.load(parse(WEIGHTED))
    assert repr(model.inputs["x"]) == "float32[N,2]"
    assert model([[1, 1]]).tolist() == [[-2, -3]]
    assert model([[1, 1]], [5, 6]).tolist() == [[-5, -6]]
    assert list(gf.load(parse(WEIGHTED, ir_version=3)).inputs) == ["x"]


def test_nodes_in_any_order_and_cuts():
    proto = parse(WEIGHTED)
    proto.graph.node.reverse()
    assert gf.load(proto)([[1, 1]]).tolist() == [[-2, -3]]
    assert gf.load(proto, inputs=["h"]).run({"h": [[1, 1]], "x": X})["y"].tolist() == [[-1, -1]]
    assert gf.verify(proto, inputs=["h"]).ok


@pytest.fixture
def external(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 0)
    proto = parse("g (float[N,300] x) => (float[N,300] y) { y = Mul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(300), "w"))
    (tmp_path / "blobs").mkdir()
    writing.write_model(proto, tmp_path / "blobs" / "m.onnx")
    return tmp_path / "blobs" / "m.onnx"


def test_external_data_through_the_links_of_a_download_cache(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "0a1b"), ("m.onnx.data", "2c3d")):
        (snapshot / name).symlink_to(external.with_name(name).rename(external.with_name(blob)))
    assert_same(gf.load(snapshot / "m.onnx")(np.ones((1, 300))), floats(300)[None])
    assert gf.verify(snapshot / "m.onnx").ok


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        (0, "../x", "outside"),
        (0, "/x", "outside"),
        (0, "absent.bin", "missing"),
        (1, "8", "truncated"),
        (2, "8", "size"),
    ],
)
def test_external_data_must_be_whole_and_in_the_folder(external, entry, value, message):
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[entry].value = value
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(external)


def test_unknown_operators_and_domains_are_listed_together():
    model = parse(
        "g (float[2] x) => (float[2] y) { a = Neg(x)  b = acme.Warp(a)  c = Nope(b)  y = Abs(c) }"
    )
    with pytest.raises(gf.NoOpNameFoundException, match=r"(?s)--output a.*--cut c") as caught:
        gf.load(model)
    assert caught.value.counts == {"acme.Warp": 1, "Nope": 1}
    assert gf.load(model, overrides={"Warp": gf.ops.square, "c": gf.ops.neg})([2, 3]).tolist() == [
        4,
        9,
    ]


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("{ y = Neg(x) }", 999, "opset 999"),
        ("{ y = Neg(ghost) }", 18, "ghost"),
        ("{ y = Neg(z)  z = Neg(y) }", 18, "cycle"),
        ("{ y = Neg(x)  y = Abs(x) }", 18, "duplicate"),
        ("{ y = Neg<novel = 1>(x) }", 18, "novel=1"),
        ("{ y = Shape(x) }", 18, "declared as float32"),
        ("{ y = Mish(x) }", 13, "Mish"),
        (
            '{ y = acme.F(x) } <domain: "acme", opset_import: ["acme": 1]>'
            "F (a) => (b) { b = acme.F(a) }",
            18,
            "itself",
        ),
    ],
)
def test_refusals(text, opset, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(parse("g (float[2] x) => (float[2] y)" + text, opset))


def test_the_command_line_reads_tensor_protos(tmp_path):
    onnx.save(parse(WEIGHTED), tmp_path / "m.onnx")
    onnx.save_tensor(
        onnx.numpy_helper.from_array(np.float32([[1, 2]]), "x"), tmp_path / "input_0.pb"
    )
    with pytest.raises(SystemExit) as exited:
        main(
            [
                "run",
                str(tmp_path / "m.onnx"),
                "--input",
                str(tmp_path / "input_0.pb"),
                "-o",
                str(tmp_path / "y.npz"),
            ]
        )
    assert not exited.value.code
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [[-2, -6]]
