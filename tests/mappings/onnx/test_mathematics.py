"""Arithmetic, activations, casts, reductions and products, in forms that the node tests miss."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import check, check_nodes, const, make_model

EXTREMES = np.float32([-np.inf, -200, -1.5, -0.5, 0, 0.5, 1.5, 200, np.inf])
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", [0, 1, -2, 2])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_flattens_before_opset_13(op, axis, opset):
    check(op, floats(2, 3, 4), opset=opset, axis=axis)


@pytest.mark.parametrize(
    "op",
    [
        "Celu",
        "Elu",
        "HardSigmoid",
        "LeakyRelu",
        "Relu",
        "Selu",
        "Shrink",
        "Sigmoid",
        "Softplus",
        "ThresholdedRelu",
    ],
)
def test_activations_at_extremes(op):
    check(op, EXTREMES, opset=17)


def test_old_broadcasting_starts_at_axis():
    a, b = floats(2, 3, 3), floats(3)
    check("Sub", a, b, opset=6, needs_rank=True, broadcast=1, axis=1, expected=[a - b[:, None]])
    check("Sub", a, b, opset=6, broadcast=1, expected=[a - b])
    check("PRelu", a, b, opset=6, needs_rank=True, expected=[np.where(a < 0, a * b[:, None], a)])


def test_clip():
    check("Clip", EXTREMES, opset=7, min=-1.0)
    check("Clip", EXTREMES, None, np.float32(1), opset=13)
    check("Clip", np.int64([-(2**63), 2**62 + 1]), const(np.int64(0)), opset=13)


def test_powers_of_mixed_dtypes():
    check("Pow", np.int32([2, 1, -1, -1, 3]), np.int64([-1, -2, -3, -2, 4]), opset=15)
    check("Pow", np.int64([4, 10]), np.float32([0.5, 1.5]), opset=15)
    check("Pow", np.float16([-1]), np.int32([2049]), opset=15, expected=[np.float16([-1])])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    op, x = f"Reduce{name}", abs(floats(2, 3, 4)) + 0.5
    check(op, x, opset=11, axes=[0, -1], keepdims=0)
    check(op, x, np.int64([-1, 0]), opset=18, keepdims=0)
    check(op, x, np.int64([]), opset=18)
    check(op, x, const(np.int64([])), opset=18, noop_with_empty_axes=1)
    check(op, x, np.int64([]), opset=18, noop_with_empty_axes=1)


def test_half_precision_norm_does_not_overflow_on_the_way():
    check("ReduceL2", np.float16([300, 400]), opset=18, expected=[np.float16([500])])


def test_last_index_and_running_totals():
    check("ArgMin", np.int32([[1, 0, 0], [2, 2, 2]]), opset=13, axis=-1, select_last_index=1)
    check("CumSum", floats(2, 3), np.int32([-1]), opset=14, exclusive=1, reverse=1)


def test_gemm():
    check("Gemm", floats(3, 2), floats(4, 3), floats(2, 1), opset=9, transA=1, transB=1, beta=0.5)
    a, c = np.int32([[1, 2]]), np.int32([3])
    check("Gemm", a, a, c, opset=13, transB=1, alpha=0.5, beta=0.5, expected=[np.int32([[4]])])


def test_grouped_matmul():
    x, weights, groups = floats(3, 4), floats(5, 4, 2), np.int32([[4, 0], [0, 0], [2, 4]])
    weights[1] = np.nan
    expected = [np.einsum("mk,mskn->msn", x, weights[groups])]
    check("GroupedMatMul", x, weights, groups, opset=29, expected=expected)
    with pytest.raises(gf.GraphFerryError, match="out of range"):
        check("GroupedMatMul", x, weights, groups - 1, opset=29, expected=expected)


@pytest.mark.parametrize(
    "x",
    [
        np.float32([0.1, -0.0, 1e20, 314.15926, np.nan, np.inf, -np.inf]),
        np.float64([1 / 3]),
        np.uint64([2**64 - 1]),
        np.int8(-3),
        np.array([True, False]),
    ],
)
def test_cast_to_string(x):
    check("Cast", x, opset=13, to=TensorProto.STRING)


def test_cast_from_string():
    check("Cast", ["1e-5", "+INF", "-inf", "NaN", "3"], opset=13, to=TensorProto.FLOAT)
    check("Cast", ["100.5", "-7", str(2**62 + 1)], opset=13, to=TensorProto.INT64)


@pytest.mark.parametrize(
    ("saturate", "round_mode", "expected"),
    [
        (1, "up", [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        (1, "down", [2.0**-127, 1, 1, 1, 2.0**127, np.nan]),
        (0, "nearest", [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_cast_to_powers_of_two(saturate, round_mode, expected):
    nodes = [
        helper.make_node(
            "Cast",
            ["x"],
            ["p"],
            to=TensorProto.FLOAT8E8M0,
            saturate=saturate,
            round_mode=round_mode,
        ),
        helper.make_node("Cast", ["p"], ["y"], to=TensorProto.FLOAT),
    ]
    x = np.float32([0, 1, 1.25, 1.5, np.inf, np.nan])
    (y,) = gf.load(make_model(nodes, {"x": x}, ["y"], 24)).run({"x": x}).values()
    np.testing.assert_array_equal(y, np.float32(expected))


def test_cast_between_narrow_integers_wraps():
    nodes = [
        helper.make_node("Cast", ["x"], ["u"], to=TensorProto.UINT4),
        helper.make_node("Cast", ["u"], ["y"], to=TensorProto.INT8),
    ]
    check_nodes(nodes, {"x": np.array([-1, 7], ml_dtypes.int4)}, ["y"], 21, [np.int8([15, 7])])


def test_bit_cast_needs_equal_widths():
    with pytest.raises(gf.GraphFerryError, match="differ in width"):
        check("BitCast", np.uint8([1]), opset=26, to=TensorProto.UINT4, expected=[])
