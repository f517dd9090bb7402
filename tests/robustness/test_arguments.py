"""Inputs and attributes of the wrong kind are refused by name, before any code relies on them."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph.dtypes import as_dtype
from tests.robustness.models import FLOAT, X, const, graph_def, node, onnx_model, placeholder


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Conv <colour = 1> (x, x)", "attribute colour=1 is not supported"),
        ("y = MaxPool (x)", "'kernel_shape' is missing"),
        ("y = Cast (x)", "'to' is missing"),
        ("y = Where (x, , x)", "must be a tensor, but is absent"),
        ("s = SequenceConstruct (x) y = SequenceAt (s, s)", "expected a tensor"),
        ('y = Sum ("")', "it has 0 inputs, but takes at least 1"),
        ("s = Shape (x) y = Resize (x, , s)", "expected float input, got int64"),
        ("y = Tile (x, x)", "needs integers as input 1"),
    ],
)
def test_onnx(body, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(onnx_model(f"g (float[1,1,2] x) => (float[] y) {{ {body} }}"))


def test_an_onnx_name_that_is_not_text(tmp_path):
    model = onnx_model("g (float x) => (float y) { y = Relu (x) }")
    (path := tmp_path / "m.onnx").write_bytes(
        model.SerializeToString().replace(b"Relu", b"R\xfflu")
    )
    with pytest.raises(gf.GraphFerryError, match="not valid UTF-8"):
        gf.load(path)


def test_a_tensor_in_place_of_a_resource():
    types = {"Tin": FLOAT, "Tout": FLOAT}
    source = graph_def(
        placeholder("x", [2]), node("y", "LookupTableFindV2", "x", "x", "x", **types)
    )
    with pytest.raises(gf.GraphFerryError, match=r"input 0 must be a Table, but is float32\[2\]"):
        gf.load(source)


def test_numbers_in_place_of_strings():
    source = graph_def(placeholder("x", [2]), node("y", "StringLength", "x"))
    with pytest.raises(gf.GraphFerryError, match="its input 'input' must be strings"):
        gf.load(source)


def test_a_slice_with_more_indices_than_its_masks_have_bits():
    slicing = node("y", "StridedSlice", "x", "i", "i", "i", T=FLOAT, Index="type: DT_INT32")
    with pytest.raises(gf.GraphFerryError, match="100,000 indices"):
        gf.load(graph_def(placeholder("x", [2]), const("i", [10**5], 1), slicing))


def test_attributes_of_ops():
    assert ops.argmax(X, axis=True).tolist() == X.argmax(1).tolist()
    assert ops.cumsum(X, axis=1.0).tolist() == X.cumsum(1).tolist()
    with pytest.raises(gf.GraphFerryError, match=r"'axis' to be an integer, but it is 0\.5"):
        ops.cumsum(X, axis=0.5)
    with pytest.raises(gf.GraphFerryError, match="number of bits"):
        ops.fake_quantize(X, 0.0, 1.0, bits=2**40)


def test_four_bit_integers_keep_their_dtype():
    x = np.array([-8, -3, 7], as_dtype("int4"))
    assert ops.neg(x).dtype == ops.maximum(x, 0).dtype == x.dtype
    assert ops.population_count(x).dtype == np.uint8
    assert ops.neg(x).tolist() == [-8, 3, -7]
    assert ops.maximum(x, 0).tolist() == [0, 0, 7]
