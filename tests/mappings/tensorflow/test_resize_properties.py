"""Resizing agrees with TensorFlow over sizes, dtypes and modes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import floats
from tests.mappings.tensorflow.cases.resampling import KERNELS, MODES
from tests.mappings.tensorflow.harness import raw
from tests.refusals import NEEDS_RANK

seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)
sizes = st.tuples(st.integers(1, 50), st.integers(1, 50))
dtypes = st.sampled_from(["float32", "float64", "float16", "uint8", "int8", "int32", "int64"])
images = st.builds(
    lambda size, dtype: floats(2, *size, 2, dtype=dtype, low=0, high=4), sizes, dtypes
)


@pytest.mark.parametrize("op", ["ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"])
@seeded
@given(images, sizes, st.sampled_from(MODES))
def test_interpolation(op, x, size, mode):
    raw(op, images=x, size=list(size), **mode).check()


@seeded
@given(images, sizes, st.booleans())
def test_area(x, size, align_corners):
    raw("ResizeArea", images=x, size=list(size), align_corners=align_corners).check()


@seeded
@given(images, sizes, st.sampled_from(KERNELS), st.booleans(), st.sampled_from([0, 0.5, -2.3]))
def test_kernels(x, size, kernel, antialias, shift):
    raw(
        "ScaleAndTranslate",
        images=x,
        size=list(size),
        scale=np.float32(size) / np.float32(x.shape[1:3]),
        translation=np.float32([shift, -shift]),
        kernel_type=kernel,
        antialias=antialias,
    ).check(NEEDS_RANK)
