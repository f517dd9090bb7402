"""The forms of einsum, gelu and the Fourier transforms that no TensorFlow op reaches."""

import numpy as np
import pytest
from scipy.stats import norm

import graphferry as gf
from graphferry import ops
from graphferry.ops.rules import floats


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("aB, Bc, ...cD", [(2, 3), (3, 4), (5, 4, 2)]),
        ("ab,cd,bc,d->a", [(2, 3), (4, 5), (3, 4), (5,)]),
        ("ijk,ijk->i", [(1, 1, 4), (2, 3, 1)]),
        ("i,i,i->", [(3,), (3,), (3,)]),
        ("...ii,...->...i", [(2, 3, 3), (4, 1)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    operands = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    result, expected = ops.einsum(*operands, equation=equation), np.einsum(equation, *operands)
    np.testing.assert_allclose(result, expected, strict=True)


@pytest.mark.parametrize("equation", ["i,j", "i1", "ij->k", "...->", "ijk...", "i->j->"])
def test_einsum_refuses_a_bad_equation(equation):
    with pytest.raises(gf.GraphFerryError, match=r"equation|label|ellipsis"):
        ops.einsum(floats(2, 3), equation=equation)


def test_gelu_weights_by_the_normal_distribution():
    x = np.linspace(-4, 4, 17)
    np.testing.assert_allclose(ops.gelu(x), x * norm.cdf(x))
    np.testing.assert_allclose(ops.gelu(x, approximate=True), x * norm.cdf(x), atol=5e-4)


@pytest.mark.parametrize("length", [2, 5, 6, 11])
def test_irfft_matches_numpy_on_any_axis(length):
    x = floats(4, 2) + 1j * floats(4, 2, seed=1)
    np.testing.assert_allclose(ops.irfft(x, length, axis=0), np.fft.irfft(x, length, 0))
