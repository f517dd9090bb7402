import io

import numpy as np
import pytest
from PIL import Image

from tests.arrays import floats
from tests.mappings.onnx.harness import check, const


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample_far_outside(mode, padding_mode, align_corners):
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    grid = floats(2, 9, 7, 2, low=-4, high=4)
    check("GridSample", floats(2, 3, 4, 5), grid, opset=20, tolerance=1e-3, **attrs)


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(align_corners):
    check("AffineGrid", floats(2, 2, 3), const([2, 1, 3, 4]), opset=20, align_corners=align_corners)
    check("AffineGrid", floats(1, 3, 4), np.int64([1, 1, 2, 3, 4]), opset=20)


def test_an_unreadable_image_has_no_pixels():
    check("ImageDecoder", np.uint8([1, 2, 3]), opset=20, expected=[np.empty((0, 0, 3), np.uint8)])


def test_a_16_bit_image_keeps_its_high_bytes():
    file = io.BytesIO()
    Image.fromarray(np.uint16([[0x1234, 0xFF00]])).save(file, "PNG")
    stream, expected = np.frombuffer(file.getvalue(), np.uint8), np.uint8([[[0x12], [0xFF]]])
    check("ImageDecoder", stream, opset=20, pixel_format="Grayscale", expected=[expected])


BOXES = np.float32(
    [[0, 0, 13, 9], [3.3, 1.2, 7.9, 8.1], [-6, -5, 4, 30], [5, 5, 5, 5], [40, 40, 50, 50]]
)
OWNERS = np.int64([0, 1, 1, 0, 1])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "sampling_ratio"), [(10, 0), (16, 0), (16, 2)])
def test_roi_align(mode, opset, sampling_ratio):
    attrs = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "mode": mode}
    x = floats(2, 3, 6, 7)
    check("RoiAlign", x, BOXES, OWNERS, opset=opset, sampling_ratio=sampling_ratio, **attrs)


def test_roi_align_of_no_regions():
    check("RoiAlign", floats(2, 3, 6, 7), BOXES[:0], OWNERS[:0], opset=16)


def test_max_roi_pool():
    rois = np.column_stack([np.float32(OWNERS), BOXES])
    check("MaxRoiPool", floats(2, 3, 6, 7), rois, opset=11, pooled_shape=[2, 3], spatial_scale=0.5)


def test_suppression_with_omitted_bounds():
    boxes, scores = floats(2, 9, 4), floats(2, 3, 9)
    check("NonMaxSuppression", boxes, scores, opset=11)
    check("NonMaxSuppression", boxes, scores, np.int64([4]), opset=11)
    bounds = np.int64([4]), np.float32([0.2])
    check("NonMaxSuppression", abs(boxes), scores, *bounds, opset=11, center_point_box=1)
