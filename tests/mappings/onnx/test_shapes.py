import numpy as np
import pytest
from onnx import helper

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import check, const, make_model


def i64(*items):
    return np.array(items, np.int64)


X = floats(2, 3, 4)
CASES = [
    ("Reshape", 13, [X, i64(0, -1)], {}),
    ("Reshape", 13, [X, i64(0, 0, 2, 2)], {}),
    ("Reshape", 14, [floats(0, 3), i64(3, 0)], {"allowzero": 1}),
    ("Flatten", 13, [floats(2, 0, 3)], {"axis": 2}),
    ("Flatten", 13, [floats(2, 0, 3)], {"axis": 1}),
    ("Flatten", 9, [X], {"axis": 3}),
    ("Squeeze", 11, [floats(1, 3, 1)], {"axes": [-1]}),
    ("Squeeze", 13, [floats(1, 3, 1)], {}),
    ("Unsqueeze", 11, [X], {"axes": [-1, 0]}),
    ("Unsqueeze", 13, [X, i64(4, 1)], {}),
    ("Slice", 9, [X], {"starts": [1, -9], "ends": [9, -1]}),
    ("Slice", 13, [X, i64(-9), i64(-99), i64(-1), i64(-1)], {}),
    ("Slice", 13, [X, *np.int32([[9, 0], [0, 2], [2, 0], [-2, 1]])], {}),
    ("Pad", 7, [X], {"pads": [0, 1, -1, 1, 0, 2], "value": 1.5}),
    ("Pad", 18, [X, i64(1, 2), None, i64(-1)], {"mode": "reflect"}),
    ("CenterCropPad", 18, [X, i64(6, 1)], {"axes": [1, -1]}),
    ("Expand", 13, [floats(3, 1), i64(2, 1, 0)], {}),
    ("Trilu", 14, [X, np.array(-1)], {"upper": 0}),
    ("TopK", 9, [X], {"k": 2, "axis": 1, "outputs": 2}),
    ("OneHot", 11, [i64(-1, 5, -4, 0), i64(3), floats(2)], {"axis": 0}),
    ("Compress", 11, [X, np.array([False, True])], {"axis": -1}),
    ("Scatter", 9, [X, i64([[2, 0]]), floats(1, 1, 2)], {"axis": 1}),
]


@pytest.mark.parametrize("given", [lambda x: x, const], ids=["fed", "constant"])
@pytest.mark.parametrize(("op_type", "opset", "inputs", "attrs"), CASES, ids=[c[0] for c in CASES])
def test_agrees_with_onnxruntime(op_type, opset, inputs, attrs, given):
    others = [None if x is None else given(x) for x in inputs[1:]]
    if_fed = op_type == "Scatter" or (op_type, opset) == ("Slice", 13)
    needs_rank = op_type == "OneHot" or (if_fed and given is not const)
    check(op_type, inputs[0], *others, opset=opset, needs_rank=needs_rank, **attrs)


def test_split_by_attribute_and_unevenly():
    check("Split", X, opset=11, outputs=2, axis=-1, split=[1, 3])
    check("Split", floats(7), opset=18, outputs=3, num_outputs=3)


def test_split_refuses_parts_that_do_not_add_up():
    with pytest.raises(gf.GraphFerryError, match="add up"):
        check("Split", floats(5), i64(1, 2), opset=13, outputs=2, expected=[])


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_scattered_mean_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = np.array([high, low, 7], dtype), np.array([high - 1, low + 1], dtype)
    want = np.array([high - 1, low, 7], dtype)
    check("ScatterND", x, i64([0], [1]), updates, opset=18, reduction="mean", expected=[want])


def test_reshape_keeps_known_sizes_beside_an_open_batch():
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    model = make_model([node], {"x": X}, ["y"], 13, constants={"shape": i64(0, -1)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert gf.load(model).outputs["y"].shape == (None, 12)
