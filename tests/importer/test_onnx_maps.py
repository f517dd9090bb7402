"""Models that end in ZipMap, or start with a map."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper

import graphferry as gf
from graphferry.cli import main

FLOAT, INT64, STRING = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.STRING
X = np.float32([[1, 2, 3], [6, 5, 4]])


def map_of(keys):
    return helper.make_map_type_proto(keys, helper.make_tensor_type_proto(FLOAT, []))


def save(path, nodes, x_type, y_type):
    ends = [helper.make_value_info("x", x_type)], [helper.make_value_info("y", y_type)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "case", *ends)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def classifier(folder, labels):
    keys, name = (STRING, "strings") if isinstance(labels[0], str) else (INT64, "int64s")
    attrs = {f"classlabels_{name}": labels}
    nodes = [
        helper.make_node("Neg", ["x"], ["scores"]),
        helper.make_node("ZipMap", ["scores"], ["y"], domain="ai.onnx.ml", **attrs),
    ]
    x_type = helper.make_tensor_type_proto(FLOAT, [None, 3])
    return save(folder / "m.onnx", nodes, x_type, helper.make_sequence_type_proto(map_of(keys)))


def cli(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


@pytest.mark.parametrize("labels", [[94, 17, 36], ["z", "é", "a"]])
def test_the_order_of_the_classes_is_shown_and_kept(tmp_path, labels):
    source, copy = classifier(tmp_path, labels), tmp_path / "m.ferry"
    note = f"'y' is a matrix of scores, whose columns are the classes {labels}"
    np.save(tmp_path / "x.npy", X)
    assert note in cli("convert", source, "-o", copy, "--no-verify")
    for path in (source, copy):
        np.testing.assert_array_equal(gf.load(path)(X), -X)
        assert note in cli("inspect", path)
        assert note in cli("run", path, "--input", tmp_path / "x.npy")
        assert "columns" not in cli("inspect", path, "--output", "scores")
    gf.load(copy).save(tmp_path / "plain.onnx")
    assert onnx.load(tmp_path / "plain.onnx").graph.output[0].doc_string == note


def test_verify_compares_each_column_with_its_own_class(tmp_path):
    cli("verify", classifier(tmp_path, ["z", "é", "a"]))


def test_a_copy_of_the_maps_has_their_classes(tmp_path):
    source = onnx.load(classifier(tmp_path, [3, 1, 2]))
    source.graph.node[1].output[0] = "maps"
    source.graph.node.append(helper.make_node("Identity", ["maps"], ["y"]))
    assert gf.load(source).program.metadata.class_labels["y"] == [3, 1, 2]


@pytest.mark.parametrize(("labels", "message"), [([1, 2, 1], "distinct"), ([1, 2], "not match")])
def test_labels_that_do_not_fit_are_refused(tmp_path, labels, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(classifier(tmp_path, labels))


@pytest.mark.parametrize(
    ("op_type", "attrs"), [("DictVectorizer", {"int64_vocabulary": [5, 2, 9]}), ("CastMap", {})]
)
def test_a_model_that_reads_a_map_starts_after_its_reader(tmp_path, op_type, attrs):
    nodes = [
        helper.make_node(op_type, ["x"], ["rows"], domain="ai.onnx.ml", **attrs),
        helper.make_node("Neg", ["rows"], ["y"]),
    ]
    y_type = helper.make_tensor_type_proto(FLOAT, None)
    source, copy = save(tmp_path / "m.onnx", nodes, map_of(INT64), y_type), tmp_path / "m.ferry"
    assert "--cut rows" in cli("inspect", source)
    cli("convert", source, "-o", copy, "--cut", "rows", "--no-verify")
    np.testing.assert_array_equal(gf.load(copy)(X), -X)
