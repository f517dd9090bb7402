import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.parity.inputs import generate_feed_sets
from tests.parity.models import floats


def sets(function, seed=0, **inputs):
    types = {name: gf.TensorType(*spec) for name, spec in inputs.items()}
    return [s.feeds for s in generate_feed_sets(gf.trace(function, **types).program, seed)]


def test_sets_vary_in_size_and_hold_zeros_ties_and_negatives():
    found = [feeds["x"] for feeds in sets(lambda x: -x, x=("float32", (None, None, None, 3)))]
    assert len({x.shape[0] for x in found}) == len({x.shape[1] for x in found}) == 4
    assert any(x.shape[1] != x.shape[2] for x in found)
    assert all((x < 0).any() for x in found[:3])
    assert any((x == 0).any() and np.unique(x).size < x.size / 4 for x in found)


def test_a_seed_fixes_the_values():
    first, again, other = (sets(lambda x: -x, seed, x=("float32", (9,))) for seed in (0, 0, 1))
    for a, b, c in zip(first, again, other, strict=True):
        assert (a["x"] == b["x"]).all() and (a["x"] != c["x"]).any()


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda i: ops.gather(floats(3, 4), i), 0, 2),
        (lambda i: ops.gather(floats(2, 50), ops.cast(ops.reshape(i, (-1,)), "int64"), 1), 0, 49),
        (lambda i: 1 - ops.cast(i, "float32"), 0, 1),
        (lambda i: -i, -4, 7),
    ],
)
def test_integers_span_their_valid_range(function, low, high):
    values = np.concatenate([feeds["i"] for feeds in sets(function, i=("int32", (200,)))])
    assert (values.min(), values.max()) == (low, high)


def test_floats_stay_where_the_op_is_defined():
    found = sets(lambda x, y: ops.log(x) / y, x=("float32", (99,)), y=("float32", (99,)))
    assert len(found) == 6
    assert all((feeds["x"] > 0).all() and feeds["y"].all() for feeds in found)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x @ floats(37, 2), (None, None)),
        (lambda x: x @ floats(37, 2), None),
        (lambda x: ops.conv(x, floats(11, 11, 3, 1)), (None, None, None, None)),
        (lambda x: ops.conv(ops.expand_dims(x, 0), floats(30, 40, 2)), None),
    ],
)
def test_open_sizes_are_found(function, shape):
    model = gf.trace(function, x=gf.TensorType("float32", shape))
    for _, feeds in generate_feed_sets(model.program, 0):
        assert model(feeds["x"]).size
