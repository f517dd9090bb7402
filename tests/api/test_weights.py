"""Listing and replacing weights, and building on an imported model."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph import Builder, Program

FIXTURES = Path(__file__).parents[2] / "fixtures"
IMAGES = np.load(FIXTURES / "digits_images.npy")
PAIR = gf.TensorType("float32", (2,))


@pytest.fixture
def logits():
    return gf.load(FIXTURES / "digits.pb", outputs=["logits"])


def test_weights_are_listed_by_source_name_and_cannot_be_written(logits):
    layers = ("conv1", "conv2", "dense")
    assert list(logits.weights) == [f"{n}/{kind}:0" for n in layers for kind in ("kernel", "bias")]
    with pytest.raises(ValueError, match="read-only"):
        logits.weights["dense/bias:0"][0] = 1
    with pytest.raises(TypeError):
        logits.weights["dense/bias:0"] = np.zeros(10)


@pytest.mark.parametrize("suffix", ["ferry", "onnx", "pb"])
def test_a_replaced_weight_is_copied_used_and_saved(logits, suffix, tmp_path):
    before, bias = logits(IMAGES), logits.weights["dense/bias:0"] + np.arange(10, dtype="float32")
    changed = logits.with_weights({"dense/bias": bias})
    bias[:] = 0
    changed.save(tmp_path / f"m.{suffix}")
    for model in (changed, gf.load(tmp_path / f"m.{suffix}")):
        assert_allclose(model(IMAGES), before + np.arange(10), atol=1e-4)
    assert_array_equal(logits(IMAGES), before)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"dense/bais": np.zeros(10)}, "no weight named 'dense/bais'. Did you mean 'dense/bias:0'"),
        ({"dense/bias": np.zeros(9)}, r"weight 'dense/bias:0' must have shape \[10\], got \[9\]"),
        ({"dense/bias": ["a"] * 10}, "weight 'dense/bias:0' must be float32"),
        ({"dense/bias": np.zeros(10), "dense/bias:0": np.zeros(10)}, "given twice"),
    ],
)
def test_a_misfit_is_refused(logits, weights, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        logits.with_weights(weights)


def test_defaults_and_state_are_weights():
    with Builder() as builder:
        x, gain, total = (builder.input(PAIR) for _ in range(3))
        graph = builder.finish([x * gain + total * total, total + 1])
    ones = np.ones(2, "float32")
    model = gf.Model(Program(graph, ("x", "gain"), ("y",), {"gain": ones}, {"total": ones}))
    changed = model.with_weights({"gain": [2, 3], "total": [4, 5]})
    assert_array_equal(changed([1, 1]), [18, 28])
    assert_array_equal(gf.grad(changed, wrt=list(changed.weights))([1, 1]), [[1, 1], [8, 10]])


def test_a_name_that_two_constants_share_is_refused():
    first, second = (ops.constant([n, n], "float32", name="w") for n in (1, 2))
    model = gf.trace(lambda x: x * first + second, x=PAIR)
    assert not model.weights
    for act in (lambda: model.with_weights({"w": [0, 0]}), lambda: gf.grad(model, wrt="w")):
        with pytest.raises(gf.GraphFerryError, match="several different constants"):
            act()


def test_a_model_called_twice_in_a_trace_shares_its_weights(logits):
    twice = gf.trace(lambda x: logits(x) + 2 * logits(1 - x), x=logits.inputs["images:0"])
    assert_allclose(twice(IMAGES), logits(IMAGES) + 2 * logits(1 - IMAGES), atol=1e-4)
    assert_array_equal(gf.grad(twice, wrt="dense/bias")(IMAGES), np.full(10, 3 * len(IMAGES)))
    with pytest.raises(gf.GraphFerryError, match=r"'images:0' must be float32\[\?,8,8,1\]"):
        gf.trace(lambda x: logits(x), x=PAIR)


def test_the_wrong_kind_of_argument_is_explained(logits):
    with pytest.raises(gf.GraphFerryError, match=r"model\(x\) takes them in order"):
        logits.run(IMAGES)
    with pytest.raises(gf.GraphFerryError, match="grad takes a Model"):
        gf.grad("digits.pb")
