import numpy as np
import pytest

from tests.arrays import floats, ints
from tests.mappings.onnx.harness import check, const

X = floats(2, 2, 6, 7)
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
]
METHODS = [
    {"nearest_mode": "floor"},
    {"nearest_mode": "round_prefer_floor"},
    {"mode": "linear"},
    {"mode": "cubic", "exclude_outside": 1},
    {"mode": "linear", "antialias": 1},
]


def scales(*factors):
    return const(np.float32([1, 1, *factors]))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_constant_scales_and_sizes(transform, method):
    attrs = {"opset": 19, "coordinate_transformation_mode": transform, **method}
    check("Resize", X, None, scales(2, 3), **attrs)
    check("Resize", X, None, scales(0.6, 1.7), **attrs)
    check("Resize", X, None, None, const([2, 2, 1, 10]), **attrs)


def test_nearest_settles_ties_by_dividing():
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check("Resize", X, None, scales(41, 1), opset=13, **attrs)


def test_opset_11_takes_empty_tensors_for_omitted_inputs():
    empty = np.float32([])
    check("Resize", X, const(empty), const(empty), np.int64([2, 2, 9, 4]), opset=11)
    check("Resize", X, empty, empty, np.int64([2, 2, 9, 4]), opset=11, mode="linear")
    transform = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    check("Resize", X, const(empty), scales(1.5, 0.7), opset=11, **transform)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_versions(mode):
    check("Upsample", X, opset=7, needs_rank=False, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    check("Upsample", X, scales(2.5, 3), opset=9, mode=mode)
    check("Resize", X, scales(0.6, 1.7), opset=10, mode=mode)
    check("Resize", X, scales(1.7, 0.6).data, opset=10, mode=mode)


def test_integers():
    check("Resize", ints(1, 1, 3, 4), None, scales(2, 0.5), opset=13)
    x, expected = np.uint8([0, 0, 255, 255]), np.uint8([0, 0, 0, 128, 255, 255, 255])
    attrs = {"mode": "cubic", "coordinate_transformation_mode": "align_corners"}
    check("Resize", x, None, None, const([7]), opset=13, expected=[expected], **attrs)
    x, expected = np.int32([-(2**30), 2**30 + 2]), np.int32([-(2**30), 1, 2**30 + 2])
    attrs["mode"] = "linear"
    check("Resize", x, None, None, const([3]), opset=13, expected=[expected], **attrs)
