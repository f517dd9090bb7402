"""Gradients through conditionals, loops and sequences, against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from tests.ops.test_registry import assert_is_gradient

VECTOR = gf.TensorType("float64", (None,))
COUNT = gf.TensorType("int64", ())
X, W = np.array([0.5, -1.5, 2.0]), np.array([0.9, 0.3, -0.7])


def branches(x, w, n):
    return ops.cond(n > 1, lambda: [x * w * x], lambda: [ops.sin(x)])[0] * w


def constant_branch(x, w, n):
    a, b = ops.cond(n > 1, lambda: [x, x * w], lambda: [ops.constant(X), x])
    return a * b


def recurrence(x, w, n):
    return ops.repeat(n, lambda i, y: [ops.tanh(y * w + x)], [x])[0]


def swapping(x, w, n):
    return ops.repeat(n, lambda i, a, b, c: [b, c, a * b], [x, w, ops.constant(W)])[0]


def until_large(x, w, n):
    return ops.while_loop(lambda y: ops.reduce_sum(y * y) < 50, lambda y: [y * (1.3 + w * w)], [x])[
        0
    ]


def growing(x, w, n):
    return ops.sin(ops.repeat(n, lambda i, y: [ops.concat(y * w[0], y[-2:] * y[0])], [x])[0])


def branch_in_loop(x, w, n):
    def step(i, y):
        return ops.cond(ops.equal(i % 2, 0), lambda: [y * w], lambda: [ops.cos(y) + x])

    return ops.repeat(n, step, [x])[0]


def loop_in_branch(x, w, n):
    return ops.cond(n > 0, lambda: [recurrence(x, w, n)], lambda: [x * w])[0]


def loop_in_loop(x, w, n):
    return ops.repeat(n, lambda i, y: [recurrence(y, w, i) * x], [x])[0]


def scanned(x, w, n):
    _, (ys,) = ops.scan(lambda s, row: ([s[0] * row[0] + w], [ops.sin(s[0])]), [w], [x], True)
    return ys * x


def reads_its_own_list(x, w, n):
    def step(i, items):
        last = ops.sequence_get(items, ops.sequence_length(items) - 1, -1)
        return [ops.sequence_append(items, ops.tanh(last * ops.sequence_get(items, i, -1)))]

    (items,) = ops.repeat(n, step, [ops.sequence_unstack(x * w)])
    return ops.sin(ops.sequence_stack(items, -1))


def writes_in_a_branch(x, w, n):
    def step(i, items):
        def write():
            return [ops.sequence_set(items, i, ops.sequence_get(items, 0, [3]) * w + x)]

        return ops.cond(ops.not_equal(i, 1), write, lambda: [items])

    blank = ops.sequence_resize(ops.sequence_empty(dtype="float64", shape=(3,)), 4)
    return ops.sin(ops.sequence_stack(ops.repeat(n, step, [blank])[0], -1))


def uneven_pieces(x, w, n):
    pieces = ops.sequence_split(ops.concat(x, w * x), ops.constant([1, 0, 3, 2]))
    pieces = ops.sequence_resize(ops.sequence_erase(pieces, 0), 2)
    joined = ops.sequence_concat(ops.sequence_insert(pieces, 1, w * w), -1)
    return ops.sin(joined) * ops.reduce_sum(ops.sequence_get(pieces, 1, -1))


def random_steps(x, w, n):
    def step(i, y):
        return [ops.sin(y * w * ops.random_normal(ops.shape_of(y), dtype="float64"))]

    return ops.cond(n > 0, lambda: step(0, ops.repeat(n, step, [x])[0]), lambda: step(0, x))[0]


FUNCTIONS = [
    branches,
    constant_branch,
    recurrence,
    swapping,
    until_large,
    growing,
    branch_in_loop,
    loop_in_branch,
    loop_in_loop,
    scanned,
    reads_its_own_list,
    writes_in_a_branch,
    uneven_pieces,
]


def traced(function):
    return gf.trace(function, x=VECTOR, w=VECTOR, n=COUNT)


@pytest.mark.parametrize("function", [*FUNCTIONS, random_steps])
def test_first_and_second_gradients(function):
    model, rng = traced(function), np.random.default_rng(0)
    for name, other in ("xw", "wx"):
        first = gf.grad(model, wrt=name)
        second = gf.grad(first, wrt=other)
        for n in (0, 1, 3):
            feeds = {"x": X, "w": W, "n": n}
            assert_is_gradient(first, model, feeds, name, rng)
            assert_is_gradient(second, first, feeds, other, rng)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_save_and_export(function, tmp_path):
    import onnxruntime

    model = gf.grad(traced(function))
    for suffix in ("ferry", "onnx", "pb"):
        model.save(tmp_path / f"m.{suffix}")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for n in (0, 3):
        feeds = {"x": X, "w": W, "n": np.array(n)}
        expected = Runner(model.program.graph)(*feeds.values())
        assert_allclose(session.run(None, feeds), expected, rtol=1e-5, atol=1e-6)
        for name in ("m.ferry", "m.pb"):
            assert_allclose(list(gf.load(tmp_path / name).run(feeds).values()), expected)


def test_the_branch_not_taken_adds_no_nan():
    def function(x):
        return ops.cond(x[0] > 0, lambda: [ops.sqrt(x)], lambda: [2 * x])[0]

    assert_array_equal(gf.grad(gf.trace(function, x=VECTOR))([-1.0]), [2])


def test_only_loop_variables_on_the_path_matter():
    def function(x, w, n):
        def step(i, y, lossy):
            return [y * w + ops.stop_gradient(lossy), ops.encode_threshold(lossy * y)[0]]

        y, lossy = ops.repeat(n, step, [x, x])
        return {"y": y, "lossy": lossy}

    assert_allclose(gf.grad(traced(function), "y", "x")(X, W, 2), W * W)
    with pytest.raises(gf.GraphFerryError, match="encode_threshold has no gradient"):
        gf.grad(traced(function), "lossy", "x")


def test_a_weight_inside_a_loop():
    w = ops.constant(W, name="w")
    model = gf.trace(lambda x, n: ops.repeat(n, lambda i, y: [y * w], [x])[0], x=VECTOR, n=COUNT)
    assert_allclose(gf.grad(model, wrt="w")(X, 3), 3 * W * W * X)


def test_assertions_in_a_loop_still_fire():
    def step(i, y):
        ops.check(i < 2, message="too long")
        return [y * y]

    model = gf.grad(gf.trace(lambda x, n: ops.repeat(n, step, [x])[0], x=VECTOR, n=COUNT))
    with pytest.raises(gf.GraphFerryError, match="too long"):
        model(X, 3)
