"""Labels of open sizes: where they survive, where they must not, and what an export declares."""

import numpy as np
import onnx
import pytest
from onnx import parser

import graphferry as gf
from graphferry import TensorType, ops

W = np.ones((4, 5), np.float32)
TABLE = np.ones((1, 8, 4), np.float32)


def traced(function, *shapes):
    types = dict(zip("xy", (TensorType("float32", shape) for shape in shapes), strict=False))
    return gf.trace(function, **types)


def output_shape(model):
    [type] = model.outputs.values()
    return type.labelled_shape


def doubled_twice(x):
    return ops.while_loop(
        lambda i, x: i < 2, lambda i, x: (i + 1, ops.concat(x, x)), [ops.constant(0), x]
    )[1]


def sizes(x):
    return list(ops.cast(ops.shape_of(x), "int32"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.tanh(x) * x + W[:, 0], ("n", "t", 4)),
        (lambda x: ops.layer_norm(x, W[:, 0], W[:, 0]) @ W, ("n", "t", 5)),
        (lambda x: x @ ops.matrix_transpose(x), ("n", "t", "t")),
        (lambda x: ops.conv(x, np.ones((3, 4, 2), "f"), padding="same_upper"), ("n", "t", 2)),
        (lambda x: ops.conv(x, np.ones((3, 4, 2), "f")), ("n", None, 2)),
        (lambda x: ops.reduce_max(x, 0), ("t", 4)),
        (lambda x: ops.gather(W, ops.argmax(x, 2)), ("n", "t", 5)),
        (lambda x: ops.concat(x, x, axis=1), ("n", None, 4)),
        (lambda x: ops.reshape(ops.reshape(x, [-1]), [*sizes(x)[1::-1], 2, 2]), ("t", "n", 2, 2)),
        (lambda x: ops.reshape(x, [-1, 4]), (None, 4)),
        (lambda x: ops.reshape(x[:, 0], [-1, 2, 2]), ("n", 2, 2)),
        (lambda x: ops.reshape(x, [sizes(x)[0] * 2, -1]), (None, None)),
        (lambda x: ops.arange(0, ops.size_of(x, 1), 1), ("t",)),
        (lambda x: ops.broadcast_to(x[:, 0, :1], ops.shape_of(x)[1::-1]), (None, "n")),
        (lambda x: x + ops.constant(TABLE)[:, : ops.size_of(x, 1)], ("n", "t", 4)),
        (lambda x: x[:, :100], ("n", None, 4)),
        (lambda x: x[:, : ops.size_of(x, 0)], ("n", None, 4)),
        (lambda x: x[:, 1:, 0] + x[:, :, 0], ("n", None)),
        (lambda x: x[:, 0, 0] + x[0, :, 0], (None,)),
        (doubled_twice, (None, None, 4)),
    ],
)
def test_labels_follow_equal_sizes(function, expected):
    assert output_shape(traced(function, ["n", "t", 4])) == expected


def test_a_label_is_not_part_of_the_shape():
    [type] = traced(lambda x: -x, ["n", 4]).outputs.values()
    assert type.shape == (None, 4)
    assert type == TensorType("float32", [None, 4])


def test_sizes_of_one_label_may_differ_when_the_model_runs():
    model = traced(lambda x, y: ops.reshape(x + y, ops.shape_of(y)), ["n"], ["n"])
    assert model(np.ones(1, "f"), np.arange(3, dtype="f")).tolist() == [1, 2, 3]


def exported_ends(model, path):
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    return [
        [size.dim_param or size.dim_value for size in end.type.tensor_type.shape.dim]
        for end in (*graph.input, *graph.output)
    ]


def test_an_unlabelled_batch_has_one_name_at_both_ends(tmp_path):
    model = traced(lambda x: ops.relu(x @ W)[:, 1:], [None, None, 4])
    given, result = exported_ends(model, tmp_path / "m.onnx")
    assert given == ["x_dim0", "x_dim1", 4]
    assert result[0] == "x_dim0"
    assert result[1] not in given


def test_the_labels_that_a_file_declares_for_its_outputs_are_not_trusted(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 13]>
    g (float[batch, length, 4] x) => (float[batch, length, 2, 2] y, float[batch, length, 4] z)
    <int64[2] tail = {2, 2}, int64[2] first = {0, 1}> {
        shape = Shape(x)
        lead = Gather(shape, first)
        target = Concat<axis = 0>(lead, tail)
        y = Reshape(x, target)
        z = Concat<axis = 1>(x, x)
    }"""
    onnx.save(parser.parse_model(text), tmp_path / "source.onnx")
    gf.load(tmp_path / "source.onnx").save(tmp_path / "m.ferry")
    ends = exported_ends(gf.load(tmp_path / "m.ferry"), tmp_path / "m.onnx")
    assert ends[1:] == [["batch", "length", 2, 2], ["batch", "z_dim1", 4]]
