"""Reading GraphDefs, on graphs written by hand."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format

import graphferry as gf
from graphferry.formats.tensorflow.schema import message
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from graphferry.mappings import tensorflow_op

FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"


def node(name, op, *inputs, attrs=FLOAT):
    edges = " ".join(f"input: '{edge}'" for edge in inputs)
    return f"node {{ name: '{name}' op: '{op}' {edges} {attrs} }}\n"


def placeholder(name, shape="dim { size: -1 }"):
    attrs = "attr { key: 'dtype' value { type: DT_FLOAT } }"
    return node(
        name,
        "Placeholder",
        attrs=f"{attrs} attr {{ key: 'shape' value {{ shape {{ {shape} }} }} }}",
    )


def const(name, fields, dtype="DT_FLOAT"):
    value = f"attr {{ key: 'value' value {{ tensor {{ dtype: {dtype} {fields} }} }} }}"
    return node(name, "Const", attrs=f"attr {{ key: 'dtype' value {{ type: {dtype} }} }} {value}")


def graph(*nodes):
    return text_format.Parse("".join(nodes), message("GraphDef")())


CHAIN = [
    placeholder("x"),
    const("two", "float_val: 2"),
    node("doubled", "Mul", "x", "two"),
    node("y", "Neg", "doubled"),
]
ACME = [
    *CHAIN,
    node("warp_1", "AcmeWarp", "y", attrs="attr { key: 'by' value { f: 3 } }"),
    node("warp_2", "AcmeWarp", "warp_1", attrs="attr { key: 'by' value { f: 10 } }"),
    node("score", "AcmeScore", "warp_2"),
]


def test_inputs_and_outputs_are_inferred():
    model = gf.load(graph(*CHAIN))
    assert model.inputs == {"x:0": gf.TensorType("float32", [None])}
    assert model.run({"x": [1, 2]})["y:0"].tolist() == [-2, -4]


def test_results_use_the_callers_spelling():
    assert list(gf.load(graph(*CHAIN), outputs=["y", "doubled:0"]).run({"x:0": [1]})) == [
        "y",
        "doubled:0",
    ]


def test_a_cut_replaces_what_came_before_and_keeps_its_type():
    model = gf.load(graph(*CHAIN), inputs=["doubled"])
    assert model.inputs == {"doubled:0": gf.TensorType("float32", [None])}
    assert model.run({"doubled": [5], "x": [1]})["y:0"].tolist() == [-5]


def test_a_fixed_input_is_no_longer_fed():
    assert gf.load(graph(*CHAIN), fixed={"x": [4]})().tolist() == [-8]


def test_a_shape_must_fit_the_declared_one():
    assert gf.load(graph(*CHAIN), inputs={"x": [3]}).outputs["y:0"].shape == (3,)
    with pytest.raises(gf.GraphFerryError, match=r"does not fit float32\[3,1\]"):
        gf.load(graph(*CHAIN), inputs={"x": [3, 1]})


def test_savers_optimisers_and_asserts_are_not_outputs():
    chores = [
        node("gradients/y", "Neg", "y"),
        node("step", "ApplyGradientDescent", "two", "two", "gradients/y"),
        node("save/copy", "Identity", "two"),
        node("positive", "Less", "two", "x"),
        node("check", "Assert", "positive", attrs="attr { key: 'T' value { list {} } }"),
    ]
    assert open_source(graph(*CHAIN, *chores)).survey(Request()).outputs == ["y:0"]


@pytest.mark.parametrize("last", ["Abs", "AcmeApplyMask"])
def test_a_gradient_that_trains_nothing_leads_to_the_output(last):
    saliency = [node("gradient_tape/y", "Neg", "y"), node("heat", last, "gradient_tape/y")]
    assert open_source(graph(*CHAIN, *saliency)).survey(Request()).outputs == ["heat:0"]


def test_all_unmapped_ops_come_in_one_error():
    with pytest.raises(gf.NoOpNameFoundException, match="--output y:0") as caught:
        gf.load(graph(*ACME))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.ops == {"AcmeWarp": ["warp_1", "warp_2"], "AcmeScore": ["score"]}
    assert error.counts == {"AcmeWarp": 2, "AcmeScore": 1}


def test_unmapped_ops_that_the_outputs_do_not_need_are_no_obstacle():
    assert gf.load(graph(*ACME), outputs=["y"])([1]).tolist() == [-2]


def test_an_override_by_node_name_beats_one_by_op_type():
    overrides = {
        "AcmeWarp": lambda x, *, by: x * by,
        "warp_2": lambda x: x + 1,
        "AcmeScore": gf.ops.abs,
    }
    assert gf.load(graph(*ACME), overrides=overrides)([1]).tolist() == [5]
    with pytest.raises(gf.GraphFerryError, match="Did you mean 'AcmeWarp'"):
        gf.load(graph(*ACME), overrides={"AcmeWrap": gf.ops.abs})


def test_a_user_can_register_an_op_and_its_mapping(monkeypatch, request):
    monkeypatch.setitem(tensorflow_op.mappings, "AcmeScore", [])
    request.addfinalizer(lambda: gf.graph.OPS.pop("acme_score"))

    @gf.primitive("acme_score", types=lambda x: x.type)
    def score(x, /):
        return np.cbrt(x)

    tensorflow_op.renames({"AcmeScore": score}, ignores=["T"])
    assert gf.load(graph(*CHAIN, node("score", "AcmeScore", "y")))([4]).tolist() == [-2]
    assert gf.mappings.tensorflow_name("acme_score") == "AcmeScore"


@pytest.mark.parametrize(
    ("fields", "dtype", "expected"),
    [
        ("tensor_shape { dim { size: 4 } } float_val: [1, 2]", "DT_FLOAT", [1, 2, 2, 2]),
        ("tensor_shape { dim { size: 2 } }", "DT_INT32", [0, 0]),
        ("tensor_shape { dim { size: 2 } }", "DT_STRING", [b"", b""]),
        ("tensor_shape { dim { size: 2 } } half_val: [15360, 49152]", "DT_HALF", [1, -2]),
        ("half_val: 16256", "DT_BFLOAT16", 1),
        ("scomplex_val: [1, 2]", "DT_COMPLEX64", 1 + 2j),
        (
            r"tensor_shape { dim { size: 2 } } tensor_content: '\001\002abc'",
            "DT_STRING",
            [b"a", b"bc"],
        ),
    ],
)
def test_constants_in_their_short_forms(fields, dtype, expected):
    assert gf.load(graph(const("c", fields, dtype)))().tolist() == expected


def test_an_empty_placeholder_shape_is_unknown_only_in_old_graphs():
    assert gf.load(graph(placeholder("x", ""))).inputs["x:0"].shape is None
    assert (
        gf.load(graph(placeholder("x", ""), "versions { producer: 22 }")).inputs["x:0"].shape == ()
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "Neg", "ghost")], "'ghost', which is not in the graph"),
        ([*CHAIN, placeholder("x")], "duplicate node name 'x'"),
        ([node("a", "Neg", "b"), node("b", "Neg", "a"), node("y", "Neg", "a")], "cycle"),
        ([placeholder("x"), node("y", "Neg", "x:3")], "no such output"),
        ([placeholder("x"), node("y", "Neg", "x", "x")], "needs 1 inputs"),
        ([placeholder("x"), node("y", "Neg", "x", attrs="")], "'T' is missing"),
        (
            [
                placeholder("x"),
                node("y", "Neg", "x", attrs=FLOAT + "attr { key: 'new' value { i: 1 } }"),
            ],
            "new=1",
        ),
        ([const("y", "tensor_shape { dim { size: 3 } } tensor_content: 'abcd'")], "needs 12 bytes"),
        ([const("y", "tensor_shape { dim { size: 99999999999 } } float_val: 1")], "too large"),
        (
            [
                placeholder("x"),
                node("y", "WriteFile", "x", "x", attrs=""),
                node("z", "Neg", "x", "^y"),
            ],
            "never run",
        ),
    ],
)
def test_a_malformed_graph_is_refused_with_its_cause(nodes, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(graph(*nodes))


def test_an_unknown_tensor_gets_suggestions():
    with pytest.raises(gf.GraphFerryError, match="Did you mean 'doubled:0'"):
        gf.load(graph(*CHAIN), outputs=["Doubled"])


@pytest.mark.parametrize(
    "content",
    [
        graph(*CHAIN).SerializeToString(),
        graph(*reversed(CHAIN)).SerializeToString(),
        "".join(CHAIN).encode(),
        ("\ufeff# caf\xe9\n" + "".join(CHAIN)).replace("\n", "\r\n").encode(),
    ],
    ids=["binary", "unsorted", "text", "text as Notepad saves it"],
)
def test_contents_decide_the_format(tmp_path, content):
    (tmp_path / "MODEL.PB").write_bytes(content)
    assert gf.load(tmp_path / "MODEL.PB")([1]).tolist() == [-2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (graph(*CHAIN).SerializeToString()[:-3], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x1c\0\0\0TFL3", "TFLite file is truncated"),
        (b"\x89HDF\r\n\x1a\n", "HDF5 data is truncated or damaged"),
        (b"PK\x03\x04".ljust(30) + b"metadata.json", "Keras archive is truncated"),
        (b"PK\x03\x04 archive/data.pkl", "PyTorch"),
        ("".join(CHAIN).encode("utf-16"), "UTF-16"),
        (b"node { name: ", "text form"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "m.pb").write_bytes(content)
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(tmp_path / "m.pb")


def test_a_long_chain_needs_no_recursion():
    links = [node(f"n{i + 1}", "Neg", f"n{i}") for i in range(5001)]
    assert gf.load(graph(placeholder("n0"), *links))([1]).tolist() == [-1]


def test_no_framework_is_imported(tmp_path):
    (tmp_path / "m.pb").write_bytes(graph(*CHAIN).SerializeToString())
    script = (
        "import sys, graphferry; graphferry.load(sys.argv[1])([1]);"
        "print(sorted({'tensorflow', 'onnx', 'scipy', 'ml_dtypes', 'rich'} & set(sys.modules)))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.pb"], text=True)
        == "[]\n"
    )
