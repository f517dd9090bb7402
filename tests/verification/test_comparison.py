import numpy as np
import pytest

import graphferry as gf
from graphferry.parity.comparison.tensors import TOLERANCES, Leeway, compare, leeways

LOGITS = np.random.default_rng(0).standard_normal(1000).astype("float32")
NOISE = np.random.default_rng(1).uniform(-1e-4, 1e-4, 1000).astype("float32")


def same(actual, expected, **leeway):
    return compare("y", "y", actual, expected, Leeway(**leeway)).ok


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_rounding_passes_and_one_percent_fails_at_any_scale(scale):
    assert same((LOGITS + NOISE) * scale, LOGITS * scale)
    assert not same(LOGITS * 1.01 * scale, LOGITS * scale)


def test_a_huge_mask_excuses_nothing():
    masked = np.arange(1000) % 2 == 0
    assert not same(np.where(masked, -1e9, LOGITS * 1.1), np.where(masked, -1e9, LOGITS))
    assert same(np.where(masked, -1e9, LOGITS + NOISE), np.where(masked, -1e9, LOGITS))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.array([np.nan, 1]), np.array([1, np.nan])),
        (np.array(np.inf), np.array(-np.inf)),
        (np.array(np.inf), np.array(np.nan)),
        (np.array(1e308), np.array(-1e308)),
        (np.zeros(2), np.full(2, 1e-9)),
        (np.zeros(0), np.zeros((0, 1))),
        (np.zeros(2, "float32"), np.zeros(2, "float64")),
        (np.array(2**62), np.array(2**62 + 1)),
        (np.array(1 + 1j), np.array(1 - 1j)),
        (np.array([b"a\0"], object), np.array([b"a"], object)),
        ([np.zeros(1), np.zeros(1)], [np.zeros(1), np.ones(1)]),
        ([], None),
    ],
)
def test_differences(a, b):
    assert same(a, a) and same(b, b)
    assert not same(a, b) and not same(b, a)


def test_random_outputs_keep_only_their_type():
    assert same(LOGITS, NOISE, is_random=True)
    assert not same(LOGITS, NOISE[1:], is_random=True)


def test_leeway_follows_the_data():
    def function(x):
        return {"rough": gf.ops.cast(gf.ops.cast(x, "float16"), "float32") + x, "fine": -x}

    graph = gf.trace(function, x=gf.TensorType("float32", (2,))).program.graph
    graph.nodes[0].is_random = True
    found = [leeways(graph)[output][:2] for output in graph.outputs]
    assert found == [(TOLERANCES["float16"], True), (TOLERANCES["float32"], False)]
