"""Each back end against the plain interpreter, wherever a schedule has fused steps."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import graphferry as gf
from graphferry import ops
from graphferry.graph.types import type_of
from graphferry.runtime.numpy_backend import transformers
from tests.arrays import floats
from tests.runtime.checks import (
    assert_same,
    check,
    encoder,
    inverted_residuals,
    recurrent,
    weights,
)

SEEDED = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


ACTIVATIONS = [lambda x: x, ops.relu, ops.relu6, lambda x: ops.minimum(x, 0.5), ops.sigmoid]


@st.composite
def layers(draw, rank):
    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    pairs = list(zip(each(0, 3), each(0, 3), strict=True))
    return {
        "window": draw(st.sampled_from([[1] * rank, each(1, 3)])),
        "strides": draw(st.sampled_from([1, each(1, 3)])),
        "dilations": draw(st.sampled_from([1, each(1, 2)])),
        "padding": draw(st.sampled_from(["same_upper", "same_lower", pairs])),
        "kind": draw(st.sampled_from(["plain", "plain", "depthwise", "pool"])),
        "width": draw(st.sampled_from([3, 16, 24, 40])),
        "has_residual": draw(st.booleans()),
        "activation": draw(st.sampled_from(ACTIVATIONS)),
    }


def apply_layer(x, window, kind, width, has_residual, activation, **geometry):
    if any(size < 5 for size in x.dims[1:-1]):
        geometry["padding"] = "same_upper"
    channels = x.dims[-1]
    if kind == "pool":
        return ops.max_pool(x, window, **geometry, finite=True) * 1e-30
    if kind == "depthwise":
        y = ops.conv(x, weights(*window, 1, channels), groups=channels, **geometry)
    else:
        y = ops.conv(x, weights(*window, channels, width), **geometry)
    y = y + floats(y.dims[-1])
    return activation(y + (x if x.shape == y.shape else floats(*y.dims)) if has_residual else y)


@SEEDED
@given(data=st.data(), rank=st.sampled_from([1, 2, 2, 3]), batch=st.sampled_from([1, 1, 2, 5]))
def test_chains_of_layers(sharing, data, rank, batch):
    chain = data.draw(st.lists(layers(rank), min_size=1, max_size=4))
    x = floats(batch, *(data.draw(st.integers(1, 9)) for _ in range(rank)), 16)

    def function(x):
        for layer in chain:
            x = apply_layer(x, **layer)
        return x

    assert "conv" not in check(function, x)


@pytest.mark.parametrize("odd", [0, np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_spreads_no_further(sharing, odd):
    x = floats(1, 14, 13, 16)
    x[0, 2, 0, 3] = odd
    assert set(check(inverted_residuals, x)) == {"layer"}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("masked", [0, -1e9, -np.inf, 60])
def test_a_transformer(sharing, batch, masked):
    mask = (
        np.where(np.arange(7) < 5, 0, masked).astype("float32")[None, None, None].repeat(batch, 0)
    )
    assert {"attention", "layer_norm", "gelu"} <= set(check(encoder, floats(batch, 7, 32), mask))


def test_gelu_over_all_magnitudes():
    sizes = np.concatenate([np.linspace(0, 12, 4000), np.logspace(-30, 38, 200), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype("float32")
    for jit in (False, True):
        model = gf.Model(gf.trace(lambda x: ops.gelu(x), x=type_of(x)).program, jit)
        np.testing.assert_allclose(model(x), ops.gelu(x), rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("rows", [1, 5, 6, 13])
@pytest.mark.parametrize("width", [15, 16, 33, 70])
def test_dense_layers_of_every_remainder(sharing, rows, width):
    def function(x):
        return ops.relu(x @ ops.transpose(ops.constant(weights(width, 9)), (1, 0)) + floats(width))

    assert check(function, floats(rows, 9)) == ["layer"]


def test_a_recurrent_layer_does_its_input_product_once_and_its_gates_together(sharing):
    names = check(recurrent, floats(5, 2, 4))
    assert names.count("sigmoid") == 1 and names.index("layer") < names.index("scan")


@pytest.mark.parametrize("groups", [1, 32])
def test_a_bias_is_added_after_the_whole_sum(sharing, groups):
    def function(x):
        y = ops.conv(x, np.ones((3, 3, 32 // groups, 32), "float32"), groups=groups)
        return y + 1.5 * 2**23 - 1.5 * 2**23

    check(function, np.full((1, 5, 5, 32), 0.25, "float32"))


def attend(q, k, v):
    return ops.softmax(q @ k) @ v


def single(*rows):
    return np.array(rows, "float32")


@pytest.mark.parametrize(
    ("function", "arrays", "expected"),
    [
        (lambda x: x @ single([0]), [[[np.nan], [np.inf]]], [[np.nan], [np.nan]]),
        (lambda x: x @ single([np.inf, 1]), [[[0]]], [[np.nan, 0]]),
        (lambda x: x @ single([1], [1]) + 1.5 * 2**23 - 1.5 * 2**23, [[[1.3, 2]]], [[3]]),
        (lambda x: x @ single([1], [1]) + 1.5 * 2**23 + -1.5 * 2**23, [[[1.3, 2]]], [[3]]),
        (attend, [[[5, 0]], [[5, 4], [0, 0]], [[1e30], [1e30]]], [[1e30]]),
        (attend, [[[-3, 0]], [[4, 36], [0, 0]], [[0], [np.inf]]], [[np.inf]]),
        (lambda x: ops.max_pool(x, []), [[[2, 1]]], [[2, 1]]),
    ],
)
def test_extreme_numbers_and_shapes(function, arrays, expected):
    arrays = [single(*rows) for rows in arrays]
    types = {f"x{i}": type_of(array) for i, array in enumerate(arrays)}
    program = gf.trace(lambda **inputs: function(*inputs.values()), **types).program
    for jit in (False, True):
        assert_same(gf.Model(program, jit)(*arrays), single(*expected))


def test_attention_over_several_blocks_of_queries(sharing, monkeypatch):
    monkeypatch.setattr(transformers, "_MOST_SCORES", 1)
    arrays = floats(2, 300, 5), floats(2, 5, 70), floats(2, 70, 37), floats(300, 70)
    assert check(lambda q, k, v, mask: ops.softmax(q @ k + mask) @ v, *arrays) == [
        "transpose",
        "attention",
    ]


@pytest.mark.parametrize("jit", [False, True])
def test_attention_holds_no_whole_matrix_of_scores(jit):
    arrays = floats(1, 4000, 4), floats(1, 4, 4000), floats(1, 4000, 4)
    program = gf.trace(attend, **dict(zip("qkv", map(type_of, arrays), strict=True))).program
    model = gf.Model(program, jit)
    model(*arrays)
    ((plan,),) = (variant.idle for variant in model.executor._variants)
    assert plan.memory.size < 4000 * 4000 * 4 * 0.6


@pytest.mark.parametrize(("third", "is_fused"), [(1 / 3, True), (float(np.float32(1 / 3)), False)])
def test_a_mean_must_be_as_exact_as_its_dtype(third, is_fused):
    def function(x):
        centred = x - ops.reduce_sum(x, axes=[-1], keepdims=True) * third
        return centred / ops.sqrt(ops.reduce_mean(centred**2, axes=[-1], keepdims=True) + 1e-5)

    assert ("layer_norm" in check(function, np.array([[0, 1, 3]]) + 1e4)) == is_fused


def test_a_layer_before_a_loop_stays_there():
    def function(x):
        keys = x @ weights(4, 4)
        return ops.repeat(3, lambda i, y: [ops.tanh(keys + y)], [x])[0]

    names = check(function, floats(2, 4))
    assert "layer" not in names[names.index("scan") :]


def test_small_shares_give_a_schedule_for_several_workers(sharing):
    """Otherwise `check` would never share a step."""
    x, weights = floats(64, 32), floats(32, 48)
    model = gf.trace(lambda x: ops.relu(x @ weights), x=type_of(x))
    compiled, sizes = model.executor.compiled_for([x])
    assert (compiled.threads(sizes).workers > 1) == (sharing != "BLAS")


@pytest.mark.parametrize("width", [32, 48, 64])
@pytest.mark.parametrize("patches", [35, 37, 73])
def test_wide_convolutions_of_every_remainder(width, patches):
    check(lambda x: ops.conv(x, weights(3, 3, 32, width)), floats(1, 3, 2 * patches + 2, 32))


@pytest.mark.parametrize("terms", [9, 2**14 + 1])
def test_a_batch_norm_after_a_dense_layer(sharing, terms):
    def function(x):
        return ops.relu((x @ weights(terms, 20) - floats(20)) * floats(20) / 3 + floats(20))

    assert check(function, floats(3, terms)) == ["layer"]


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("odd", [0, np.nan])
def test_attention_that_zeroes_the_weights_of_a_hidden_row(sharing, queries, odd):
    def function(q, k, v, mask):
        weights = ops.softmax(q @ ops.matrix_transpose(k) + mask)
        return ops.select(ops.is_nan(weights), 0, weights) @ v

    v, mask = floats(2, 7, 3), np.zeros((2, queries, 7), "float32")
    v[0, 2, 1], mask[0, 0] = odd, -np.inf
    names = check(function, floats(2, queries, 4), floats(2, 7, 4), v, mask)
    assert names == ["zeroing_attention"]
