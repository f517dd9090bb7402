"""Convolution and pooling against their definitions, in forms that TensorFlow does not have."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.ops import convolution
from graphferry.ops.rules import floats, ints


def conv_by_definition(x, w, strides, dilations, padding, groups):
    x = np.pad(x, [(0, 0), *padding, (0, 0)])
    spans = (np.array(w.shape[:-2]) - 1) * dilations + 1
    stops = (x.shape[1:-1] - spans) // strides + 1
    y = np.zeros((len(x), *stops, w.shape[-1]), x.dtype)
    depth, share = w.shape[-2], w.shape[-1] // groups
    for *at, output in np.ndindex(y.shape[1:]):
        starts, first = np.multiply(at, strides), output // share * depth
        window = x[:, *map(slice, starts, starts + spans, dilations), first : first + depth]
        y[:, *at, output] = (window * w[..., output]).reshape(len(x), -1).sum(1)
    return y


@pytest.mark.parametrize("seed", range(60))
def test_conv_matches_its_definition_and_its_adjoints(seed, monkeypatch):
    monkeypatch.setattr(convolution, "_SCRATCH_ELEMENTS", [1, 300, 10**6][seed % 3])
    draw = np.random.default_rng(seed).integers
    rank, groups, depth, share = draw(1, 4, 4).tolist()
    attrs = {
        "strides": draw(1, 3, rank),
        "dilations": draw(1, 3, rank),
        "padding": draw(0, 3, (rank, 2)),
        "groups": groups,
    }
    x = floats(groups * depth, *draw(5, 7, rank), 3).T
    w = floats(*draw(1, 4, rank), depth, groups * share)
    y = ops.conv(x, w, **attrs)
    np.testing.assert_allclose(y, conv_by_definition(x, w, **attrs), atol=1e-12, strict=True)
    g = floats(*y.shape, seed=1)
    assert np.vdot(ops.conv_transpose(g, w, x.shape, **attrs), x) == pytest.approx(np.vdot(y, g))
    assert np.vdot(ops.conv_filter_grad(x, g, w.shape, **attrs), w) == pytest.approx(np.vdot(y, g))


@pytest.mark.parametrize("peak", [5, 2**14, 2**30])
def test_integer_conv_is_exact(peak):
    x, w = (ints(*s, low=-peak, high=peak).astype(np.int64) for s in [(2, 6, 2), (3, 2, 2)])
    np.testing.assert_array_equal(ops.conv(x, w), conv_by_definition(x, w, [1], [1], [(0, 0)], 1))


@pytest.mark.parametrize(
    ("attrs", "largest", "mean", "mean_with_padding"),
    [
        (
            {"window": [2], "padding": "same_lower", "strides": 2},
            [-1, 3, 5],
            [-1, 2.5, 0.5],
            [-0.5, 2.5, 0.5],
        ),
        (
            {"window": [2], "strides": 2, "ceil_mode": True},
            [2, 3, 5],
            [0.5, -0.5, 5],
            [0.5, -0.5, 5],
        ),
        ({"window": [2], "dilations": 3}, [-1, 5], [-2.5, 3.5], [-2.5, 3.5]),
        (
            {"window": [4], "strides": 3, "padding": [(0, 1)], "ceil_mode": True},
            [3, 5],
            [0, 0.5],
            [0, 1 / 3],
        ),
        (
            {"window": [2], "strides": 2, "padding": [(1, 1)], "ceil_mode": True},
            [-1, 3, 5],
            [-1, 2.5, 0.5],
            [-0.5, 2.5, 0.5],
        ),
    ],
)
def test_pooling(attrs, largest, mean, mean_with_padding):
    x = np.array([-1.0, 2, 3, -4, 5]).reshape(1, 5, 1)
    dynamic = gf.TensorType("float64", (None, None, None))
    places = gf.trace(lambda x: ops.max_pool_argmax(x, **attrs), x=dynamic)(x)
    assert ops.max_pool(x, **attrs).ravel().tolist() == x.flat[places.ravel()].tolist() == largest
    np.testing.assert_allclose(ops.avg_pool(x, **attrs).ravel(), mean)
    with_padding = ops.avg_pool(x, count_include_pad=True, **attrs)
    np.testing.assert_allclose(with_padding.ravel(), mean_with_padding)


def test_padding_never_wins_a_tie():
    x = np.full((1, 2, 1), -np.inf)
    assert ops.max_pool_argmax(x, [2], padding="same_lower").ravel().tolist() == [0, 0]


def test_layer_norm_of_half_floats_does_not_overflow():
    x, one = np.array([[-600, 600]], np.float16), np.float16(1)
    assert ops.layer_norm(x, one, one).tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("shape", "attrs", "message"),
    [
        ((1, 5, 4), {}, "does not fit data"),
        ((1, 5, 2), {"strides": 0}, "at least 1"),
        ((1, 5, 2), {"strides": (1, 1)}, "1 spatial axes"),
        ((1, 5, 2), {"padding": "full"}, "unknown padding"),
        ((1, 1, 2), {}, "does not fit a padded size"),
    ],
)
def test_a_conv_that_cannot_be_is_refused(shape, attrs, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        ops.conv(floats(*shape), floats(3, 2, 2), **attrs)


@pytest.mark.parametrize("pool", [ops.avg_pool, ops.max_pool])
def test_second_gradients_with_unknown_sizes(pool):
    def loss(x, w):
        y = ops.tanh(ops.conv(x, w, strides=(2, 1), padding="same_upper", groups=2))
        return ops.square(pool(y, (2, 3), 2, padding=((1, 0), (0, 1)), ceil_mode=True))

    x, w, direction = floats(2, 7, 5, 4), floats(2, 2, 2, 4), floats(2, 2, 2, 4, seed=1)
    types = {"x": gf.TensorType("f8", (None,) * 4), "w": gf.TensorType("f8", w.shape)}
    model = gf.trace(loss, **types)
    for _ in range(2):
        (output,) = model.outputs
        slope = (model(x, w + 1e-6 * direction) - model(x, w - 1e-6 * direction)).sum() / 2e-6
        w_grad = gf.grad(model, of=output, wrt=["w"])(x, w)
        assert np.vdot(w_grad, direction) == pytest.approx(slope, rel=1e-5)
        model = gf.grad(model, of=output, wrt=["x"])
