"""Bitmap messages, and what holds for both formats."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry import ops

ONE = 1065353216
CODECS = [(ops.encode_threshold, ops.decode_threshold), (ops.encode_bitmap, ops.decode_bitmap)]


def test_a_worked_bitmap():
    x = np.float32([0, -6e-4, 1e-3, -1e-3, 0, 0])
    model = gf.trace(
        lambda x: dict(zip("rmc", ops.encode_bitmap(x), strict=True)), x=gf.TensorType("float32")
    )
    for residual, message, count in (ops.encode_bitmap(x), model(x)):
        assert_array_equal(message, np.int32([6, 6, 981668463, 1, 655372]), strict=True)
        assert_array_equal(count, np.int32(3), strict=True)
        assert_allclose(residual, [0, -1e-4, 0, 0, 0, 0], rtol=1e-6)
    decoded = ops.decode_bitmap(np.zeros_like(x), message)
    assert_array_equal(decoded, np.float32([0, -5e-4, 1e-3, -1e-3, 0, 0]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0,), (15,), (16,), (17,), (8, 25)])
def test_bitmaps_are_laid_out_element_by_element(dtype, shape):
    choices = [np.nan, np.inf, -np.inf, -0.0, 0.25, -0.25, 0.5, -0.5, -0.75, 1, -1, 3, -3]
    x = ops.cast(np.asarray(np.random.default_rng(1).choice(choices, shape)), dtype).T
    words, steps = [0] * (x.size // 16 + 1), []
    for i, value in enumerate(x.astype(float).ravel()):
        steps.append(1 if value >= 1 else -1 if value <= -1 else -0.5 if value <= -0.5 else 0)
        words[i // 16] |= (abs(steps[-1]) == 1) << i % 16 | (steps[-1] < 0) << i % 16 + 16
    residual, message, count = ops.encode_bitmap(x, 1)
    assert message.view(np.uint32).tolist() == [x.size, x.size, ONE, 1, *words]
    assert count == np.count_nonzero(steps) and residual.dtype == x.dtype
    assert_array_equal(residual.astype(float).ravel(), x.astype(float).ravel() - steps)
    assert ops.decode_bitmap(np.zeros_like(x), message).ravel().tolist() == steps


def test_a_half_step_too_small_for_the_dtype_sends_no_zeros():
    assert ops.encode_bitmap(np.float16([0, -0.0]), 6e-8)[2] == 0


@pytest.mark.parametrize(("encode", "decode"), CODECS)
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(data=st.data(), width=st.sampled_from([16, 32, 64]), threshold=st.floats(1e-4, 100))
def test_residual_plus_decoded_is_the_original(encode, decode, data, width, threshold):
    shapes = array_shapes(min_dims=0, min_side=0, max_side=7)
    x = data.draw(arrays(f"float{width}", shapes, elements=st.floats(-512, 512, width=width)))
    residual, message, *_ = encode(x, threshold)
    decoded = decode(np.zeros_like(x), message)
    error = np.abs(residual.astype(float) + decoded - x)
    assert (error <= np.spacing(np.abs(x))).all()
    assert (np.abs(residual) <= np.abs(x)).all()
    large = np.abs(x) >= np.float32(threshold).astype(x.dtype)
    assert decoded[large].all() or (encode is ops.encode_threshold and large.sum() < 2)


@pytest.mark.parametrize(("encode", "decode"), CODECS)
def test_results_are_the_callers_own(encode, decode):
    x = np.float32([2, -2, 0])
    residual, message, *_ = encode(x, 1)
    for result in (residual, message, decode(x, message)):
        assert result.flags.writeable and not np.shares_memory(result, x)
    assert encode(x, 1, out=x)[0] is x and x.tolist() == [1, -1, 0]
    assert decode(x, message, out=x) is x and x.tolist() == [2, -2, 0]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ([3, 3, ONE], "4 words"),
        ([3, 3, ONE, 0, 1], "format 0, not that of encode_bitmap"),
        ([4, 4, ONE, 1, 1], "for 4 elements"),
        ([2, 3, ONE, 1, 1], "the first being 2"),
        ([3, 3, ONE, 1], "has 5 words"),
        ([3, 3, ONE, 1, 1, 0], "has 5 words"),
        ([3, 3, ONE, 1, 0b1001], "out of range"),
        ([3, 3, ONE, 1, 1 - 2**31], "out of range"),
        ([3, 3, 0, 1, 1], "above zero"),
    ],
)
def test_a_bad_bitmap_leaves_the_target_alone(message, problem):
    target = np.zeros(3, np.float32)
    with pytest.raises(gf.GraphFerryError, match=problem):
        ops.decode_bitmap(target, np.int32(message), out=target)
    assert not target.any()
