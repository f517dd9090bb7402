"""What comparing samples with TensorFlow's cannot show: bounds, seeds and independence."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import TensorType
from graphferry.graph.randomness import seeded
from tests.mappings.tensorflow.harness import raw


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_uniform_draws_stay_below_one(dtype):
    with seeded(0):
        draws = ops.random_uniform([100_000], dtype).astype(np.float32)
    assert draws.min() == 0 and 0.99 < draws.max() < 1


def test_truncated_normal_redraws_rather_than_clips():
    with seeded(0):
        draws = np.abs(ops.truncated_normal([100_000], "float64"))
    assert 1.99 < draws.max() < 2


def test_wide_integer_ranges_have_random_low_bits():
    with seeded(0):
        assert set(ops.random_integers([200], 0, 2**62) % 4) == {0, 1, 2, 3}


def test_a_seed_repeats_a_run_whose_draws_are_independent():
    def difference(x):
        return x + ops.random_normal([8]) - ops.random_normal([8])

    model = gf.trace(difference, x=TensorType("float32", ()))
    first, again, other, unseeded = (
        next(iter(model.run({"x": np.float32(0)}, seed=seed).values())) for seed in (1, 1, 2, None)
    )
    np.testing.assert_array_equal(first, again)
    assert first.all() and (first != other).all() and (first != unseeded).all()


def test_a_crop_can_start_anywhere():
    image = np.arange(12, dtype=np.int32).reshape(3, 4, 1)
    model = raw("RandomCrop", image=image, size=[2, 2]).using(producer=7).load()
    crops = [model.run({"in0:0": image}, seed=seed).values() for seed in range(60)]
    assert {tuple(crop.ravel()) for (crop,) in crops} == {
        (n, n + 1, n + 4, n + 5) for n in (0, 1, 2, 4, 5, 6)
    }
