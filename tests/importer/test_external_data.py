"""ONNX tensors that lie in a file beside the model."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphferry as gf

ARRAYS = {
    "nibbles": np.array([1, -2, 3], ml_dtypes.int4),
    "floats": np.float32([[1, 2], [3, 4]]),
    "empty": np.zeros((0, 2), np.float32),
    "longs": np.int64([5, 6]),
}


@pytest.fixture
def without_lengths(tmp_path):
    tensors, content = [numpy_helper.from_array(x, name) for name, x in ARRAYS.items()], b""
    for tensor in tensors:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(len(content)))
        content += tensor.raw_data
        tensor.ClearField("raw_data")
    nodes = [helper.make_node("Cast", [name], [f"{name}_out"], to=1) for name in ARRAYS]
    outputs = [helper.make_tensor_value_info(node.output[0], 1, None) for node in nodes]
    model = helper.make_model(helper.make_graph(nodes, "g", [], outputs, tensors))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "weights.bin").write_bytes(content)
    return tmp_path


def test_the_shape_gives_a_length_that_is_left_out(without_lengths):
    results = gf.load(without_lengths / "model.onnx").run({})
    np.testing.assert_equal(results, {f"{k}_out": x.astype(np.float32) for k, x in ARRAYS.items()})


def test_a_file_that_ends_before_that_length_is_refused(without_lengths):
    weights = without_lengths / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(gf.GraphFerryError, match="truncated: tensor 'longs'"):
        gf.load(without_lengths / "model.onnx")
