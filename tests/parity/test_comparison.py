"""What counts as rounding, and what does not."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.parity.comparison.noise import RoundingNoise
from graphferry.parity.comparison.tensors import Criteria, compare, criteria_of, thresholds
from tests.parity.models import floats

X, W = floats(200, 64), floats(64, 50) / 8
LOGITS = X @ W


def judged(function, actual, *args, **criteria):
    """The comparison of `actual` with what `function` gives, by that function's own rounding."""
    model = gf.trace(lambda x: function(x), x=gf.TensorType(args[0].dtype, args[0].shape))
    (samples,) = RoundingNoise(model.program.graph).samples(args)
    return compare("y", actual, model(*args), Criteria(**criteria), samples)


def matches(*args, **criteria):
    found = judged(*args, **criteria)
    return found.ok and not found.doubt


def in_float64(x):
    return x.astype("float64") @ W


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_rounding_passes_and_a_hundredth_of_a_percent_fails_at_any_scale(scale):
    x = X * np.float32(scale)
    exact = in_float64(x).astype("float32")
    assert matches(lambda x: x @ W, exact, x)
    assert not judged(lambda x: x @ W, exact * 1.0001, x).ok


def test_small_probabilities_count():
    def classify(x):
        return ops.softmax(x @ W + np.float32([30] + [0] * 49))

    right = gf.trace(classify, x=gf.TensorType("float32", X.shape))(X)
    assert not judged(classify, right[:, [0, 2, 1, *range(3, 50)]], X).ok


def test_a_sigmoid_near_zero_may_be_approximate():
    found = judged(lambda x: ops.sigmoid(x - 30), np.zeros_like(X), X)
    assert found.ok and found.doubt != "chaotic"
    assert not judged(lambda x: ops.sigmoid(x - 8), np.zeros_like(X), X).ok


def test_a_huge_mask_excuses_nothing():
    def masked(logits):
        return ops.select(np.arange(50) % 2 == 0, np.float32(-1e9), logits)

    assert matches(lambda x: masked(x @ W), masked(in_float64(X).astype("float32")), X)
    assert not judged(lambda x: masked(x @ W), masked(LOGITS * 1.001), X).ok


def quantised(x):
    return ops.cast(ops.rint(x @ W * 1000), "int32")


def test_only_a_value_on_a_rounding_boundary_may_flip_and_only_one_step():
    scaled = in_float64(X) * 1000
    right = gf.trace(quantised, x=gf.TensorType("float32", X.shape))(X)
    margins = np.abs(scaled % 1 - 0.5)
    place = np.unravel_index(margins.argmin(), margins.shape)
    step = int(np.sign(scaled[place] - right[place]))

    def changed(place, by):
        result = right.copy()
        result[place] += by
        return result

    assert matches(quantised, changed(place, step), X)
    assert not judged(quantised, changed(place, 5 * step), X).ok
    assert not matches(quantised, changed(np.unravel_index(margins.argmax(), margins.shape), 1), X)
    assert not judged(quantised, np.floor(scaled + 0.45).astype("int32"), X).ok


def test_an_exact_tie_is_no_rounding_boundary():
    halves = np.arange(-50, 50, dtype="float32")
    assert not judged(lambda x: ops.rint(x / 2), np.floor(halves / 2 + 0.5), halves).ok
    assert not judged(lambda x: ops.equal(x / 49, 1), np.zeros(100, bool), halves).ok


def test_a_long_sum_of_equal_terms_may_drift_and_one_of_mixed_signs_may_not():
    equal = np.full((50_000, 4), [0.3, 0.7, 1.1, 1.9], "float32")
    one_by_one = np.cumsum(equal, 0)[-1]
    assert np.abs(one_by_one / equal.sum(0, "float64") - 1).max() > 1e-4
    assert judged(lambda x: ops.reduce_sum(x, 0), one_by_one, equal).ok
    mixed = floats(50_000, 4)
    assert not judged(lambda x: ops.reduce_sum(x, 0), mixed.sum(0) * 1.001, mixed).ok


def test_a_half_precision_mean_may_be_summed_in_half_precision():
    x = (floats(16, 256) / 1000 + floats(16, 1)).astype("float16")
    totals = np.cumsum(x.reshape(16, 64, 4), 1, dtype="float16")[:, -1]
    mean = (totals.sum(1, "float32") / 256).astype("float16")
    assert judged(lambda x: ops.reduce_mean(x, 1), mean, x).ok
    assert not judged(lambda x: ops.reduce_mean(x, 1), mean * np.float16(1.2), x).ok


def test_half_precision_may_be_computed_in_float32():
    x, w = X.astype("float16"), W.astype("float16")
    wide = np.tanh(np.tanh(x.astype("float32") @ w) @ w.T.astype("float32")).astype("float16")

    def network(x):
        return ops.tanh(ops.tanh(x @ w) @ w.T)

    assert judged(network, wide, x).ok
    assert not judged(network, wide * np.float16(1.1), x).ok


def test_a_loop_that_runs_until_it_converges_is_measured_in_bounded_time():
    def root(x):
        def step(y, _):
            return [(y + x / y) / 2, y]

        return ops.while_loop(lambda y, old: ops.reduce_any(y < old), step, [x + 1, x + 2])[0]

    x = np.abs(floats(300)) + 1
    assert not judged(root, np.sqrt(x) * 1.001, x).ok


def test_a_chosen_tolerance_replaces_the_measured_one():
    assert matches(lambda x: x @ W, LOGITS * 1.001, X, chosen=2e-3)
    assert not judged(lambda x: x @ W, LOGITS * 1.001, X, chosen=5e-4).ok


def same(actual, expected, **criteria):
    return compare("y", actual, expected, Criteria(**criteria)).ok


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
@pytest.mark.parametrize("chosen", [None, 1e-3])
def test_differences(a, b, chosen):
    assert same(a, a, chosen=chosen) and same(b, b, chosen=chosen)
    assert not same(a, b, chosen=chosen) and not same(b, a, chosen=chosen)


def test_random_outputs_keep_only_their_type():
    assert same(X, -X, is_random=True)
    assert not same(X, X[1:], is_random=True)


def test_criteria_follow_the_data():
    def function(x):
        return {"rough": ops.cast(ops.cast(x, "float16"), "float32") + x, "fine": -x}

    graph = gf.trace(function, x=gf.TensorType("float32", (2,))).program.graph
    graph.nodes[0].is_random = True
    found = [criteria_of(graph)[output][:2] for output in graph.outputs]
    half, single = (thresholds(np.dtype(name)).decisive for name in ("float16", "float32"))
    assert found == [(half, True), (single, False)]
