"""Weights stay out of protobuf messages, and are in memory at most once."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphferry as gf
from graphferry.formats import payloads as payloads_module
from graphferry.formats.payloads import Payloads, array_chunks
from graphferry.formats.protobuf import read_message
from graphferry.formats.wire import Encoded
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request

WEIGHTS = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)
X = np.ones((1, 40), np.float32)


def product(tensor):
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    x, y = (helper.make_tensor_value_info(n, 1, [1, size]) for n, size in (("x", 40), ("y", 50)))
    graph = helper.make_graph([node], "g", [x], [y], [tensor])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@pytest.fixture(params=["raw_data", "float_data"])
def path(request, tmp_path):
    is_raw = request.param == "raw_data"
    data = WEIGHTS.tobytes() if is_raw else WEIGHTS.ravel()
    onnx.save(product(helper.make_tensor("w", 1, WEIGHTS.shape, data, is_raw)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_message_holds_no_weights_and_is_written_back_whole(path, tmp_path):
    model = read_message(path, onnx.ModelProto, payloads := Payloads())
    assert model.ByteSize() < 300
    encoded = Encoded(model, payloads)
    encoded.write(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == path.read_bytes()
    assert encoded.size == path.stat().st_size


def test_translations_share_their_weights(path):
    source = open_source(path)
    first, second = (source.translate(Request()).graph.constants()[0].known for _ in range(2))
    assert np.shares_memory(first, second)
    np.testing.assert_array_equal(first, WEIGHTS)


def test_a_loaded_model_does_not_depend_on_its_file(path):
    model = gf.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_allclose(model(X), X @ WEIGHTS, rtol=1e-5)


def test_a_file_that_changes_between_opening_and_reading_is_refused(path):
    source = open_source(path)
    path.write_bytes(b"\0" + path.read_bytes())
    with pytest.raises(gf.GraphFerryError, match="changed while"):
        source.translate(Request())


def test_a_list_of_floats_may_come_in_pieces(tmp_path):
    def field(number, body):
        return bytes([number << 3 | 2, len(body) & 127 | 128, len(body) >> 7]) + body

    tensor = onnx.TensorProto(name="w", data_type=1, dims=WEIGHTS.shape).SerializeToString()
    tensor += field(4, WEIGHTS[:30].tobytes()) + field(4, WEIGHTS[30:].tobytes())
    model = product(numpy_helper.from_array(X, "unused"))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString() + field(7, field(5, tensor)))
    np.testing.assert_array_equal(gf.load(tmp_path / "m.onnx").weights["w"], WEIGHTS)


@pytest.mark.parametrize("kept", [100, 5000, 8050])
def test_a_file_cut_short_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(gf.GraphFerryError, match="truncated"):
        gf.load(path)


@pytest.mark.parametrize("most", [4, 100, 1000])
def test_chunks_of_a_transposed_array_are_in_row_major_order(monkeypatch, most):
    monkeypatch.setattr(payloads_module, "_CHUNK_BYTES", most)
    array = WEIGHTS.reshape(4, 10, 50).transpose(2, 0, 1)
    chunks = list(array_chunks(array))
    assert max(map(len, chunks)) <= most
    assert b"".join(chunks) == array.tobytes()
