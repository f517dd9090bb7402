import numpy as np
import pytest

from tests.arrays import floats, ints
from tests.mappings.onnx.harness import check

WINDOWS = [
    {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
    {"strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
    {"strides": [3, 2], "dilations": [1, 2], "ceil_mode": 1},
]


@pytest.mark.parametrize("attrs", WINDOWS)
def test_windows(attrs):
    x, attrs = floats(2, 3, 7, 8), {"kernel_shape": [3, 2], "opset": 19, **attrs}
    check("LpPool", x, p=3, **attrs)
    check("AveragePool", x, **attrs)
    for flag in (0, 1):
        check("MaxPool", x.round(), outputs=2, storage_order=flag, **attrs)


@pytest.mark.parametrize("attrs", WINDOWS[:2])
def test_averages_that_count_padding(attrs):
    x = floats(2, 3, 7, 8)
    check("AveragePool", x, opset=19, kernel_shape=[3, 2], count_include_pad=1, **attrs)


def test_a_dilated_window_counts_what_lies_past_the_padding():
    attrs = {"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1}
    x, expected = np.float32([[[1, 2, 3, 4]]]), [np.float32([[[2, 1.5]]])]
    check("AveragePool", x, opset=19, count_include_pad=1, expected=expected, **attrs)


def test_max_pool_of_integers():
    check("MaxPool", ints(1, 2, 5, dtype=np.int8), opset=12, kernel_shape=[2], pads=[1, 1])


def test_max_pool_keeps_minus_infinity_and_passes_over_nan():
    x = np.float32([[[-np.inf, -np.inf, np.nan, 1, np.nan]]])
    expected = [np.float32([[[-np.inf, -np.inf, -np.inf, 1, 1]]]), np.int64([[[0, 0, 1, 3, 3]]])]
    check("MaxPool", x, opset=12, outputs=2, kernel_shape=[2], pads=[1, 0], expected=expected)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op_type):
    check(op_type, floats(2, 3, 4, 2, 3), opset=11)


def test_max_unpool_with_padding():
    places = np.int64([[[0, 2, 3], [4, 5, 7]]])
    check(
        "MaxUnpool", floats(1, 2, 3), places, opset=11, kernel_shape=[2], strides=[2], pads=[1, 1]
    )
