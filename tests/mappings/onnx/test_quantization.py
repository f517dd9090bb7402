"""Quantised operators, in forms that the node tests miss."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import graphferry as gf
from graphferry.mappings.onnx.packed_blocks import _FORMATS
from tests.arrays import floats
from tests.mappings.onnx.harness import check, const, make_model


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def test_ties_round_before_the_zero_point_is_added():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e20, -np.inf])
    check("QuantizeLinear", x, np.float32(1), np.int8(3), opset=10)
    check("QuantizeLinear", x, np.float32([1]), opset=13)


@pytest.mark.parametrize(("shape", "block_size"), [((5,), 0), ((2, 3, 3), 2)])
def test_slices_and_ragged_blocks(shape, block_size):
    scale, zero = abs(floats(*shape)) / 9 + 0.01, codes(*shape)
    how = {"opset": 21, "axis": -2, "block_size": block_size}
    check("QuantizeLinear", floats(2, 5, 3), scale, zero, **how)
    check(
        "DequantizeLinear",
        codes(2, 5, 3),
        const(scale),
        const(zero),
        needs_rank=not block_size,
        **how,
    )


def test_wrong_number_of_blocks_is_refused():
    with pytest.raises(gf.GraphFerryError, match="each block"):
        check("DequantizeLinear", codes(1, 4), floats(1, 4), opset=21, block_size=2, expected=[])


@pytest.mark.parametrize("x", [floats(7, 9), abs(floats(5)), np.zeros(3, np.float32)])
def test_dynamic_quantization(x):
    check("DynamicQuantizeLinear", x, opset=11, outputs=3)


def test_integer_products_are_exact_beyond_float32():
    a, b = codes(3, 4001) | 128, codes(4001, 2) | 128
    a_zero, b_zero = np.uint8([1, 2, 3]), np.uint8([5, 0])
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    check("MatMulInteger", a, b, a_zero, b_zero, opset=10, expected=[expected])


def test_quantized_product_by_column():
    a = codes(2, 3, 8), np.float32(0.02), np.uint8(120)
    b = codes(8, 2), np.float32([0.01, 0.03]), np.uint8([100, 131])
    check("QLinearMatMul", *a, *b, np.float32(0.1), np.uint8(127), opset=10)


@pytest.mark.parametrize("format", _FORMATS)
def test_packed_blocks(format):
    elements, size, _ = _FORMATS[format]
    node = helper.make_node(
        "DequantizePacked", ["x"], ["y"], format=format, shape=[100, 2 * elements]
    )
    feeds = {"x": codes(200 * size)}
    model = make_model([node], feeds, ["y"], 29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(gf.load(model).run(feeds)["y"], expected, strict=True)


def test_codebook_formats_are_refused():
    with pytest.raises(gf.GraphFerryError, match="iq1_s"):
        check(
            "DequantizePacked", codes(50), opset=29, format="gguf:iq1_s", shape=[256], expected=[]
        )
