import numpy as np
import pytest

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import check, const

IMAGES = floats(2, 3, 5, 6)
CASES = [
    ("Affine", {}),
    ("Affine", {"alpha": -2.0, "beta": 0.5}),
    ("Scale", {"scale": 3.0}),
    ("ScaledTanh", {"alpha": 1.7, "beta": -0.6}),
    ("ParametricSoftplus", {"alpha": 0.3, "beta": 200.0}),
    ("ThresholdedRelu", {}),
    ("ThresholdedRelu", {"alpha": 0.2}),
    ("ImageScaler", {"scale": 0.5, "bias": [1.0, -2.0, 3.0]}),
    ("Crop", {"border": [1, 2, 3, 0]}),
    ("Crop", {"border": [2, 1, 0, 4], "scale": [3, 4]}),
    ("MeanVarianceNormalization", {}),
    ("MeanVarianceNormalization", {"across_channels": 1}),
    ("MeanVarianceNormalization", {"normalize_variance": 0}),
]


@pytest.mark.parametrize(("op_type", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_onnxruntime(op_type, attrs):
    check(op_type, IMAGES, opset=8, **attrs)


def test_dynamic_slice():
    check("DynamicSlice", IMAGES, np.array([1, -4]), np.array([9, -1]), const([3, 2]), opset=9)
    check("DynamicSlice", IMAGES, const(np.int32([1])), const(np.int32([2])), opset=9)


@pytest.mark.parametrize("op_type", ["MemcpyFromHost", "MemcpyToHost"])
def test_copies_between_devices(op_type):
    check(op_type, IMAGES, opset=17, expected=[IMAGES])


def test_a_crop_beyond_the_image_is_refused():
    with pytest.raises(gf.GraphFerryError, match="too small"):
        check("Crop", IMAGES, opset=8, border=[0, 3, 0, 0], scale=[3, 1], expected=[])


def test_a_standard_operator_is_refused_before_its_opset():
    with pytest.raises(gf.NoOpNameFoundException, match="Mish"):
        check("Mish", IMAGES, opset=8, expected=[])
