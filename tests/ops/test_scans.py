"""The scan op: its kernel, its runtime step and its decomposition all give the same."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import rewrite
from graphferry.graph.interpreter import Runner
from graphferry.limits import LimitExceeded

X = np.arange(8.0).reshape(4, 2)
ROWS, COUNT = gf.TensorType("float64", (None, 2)), gf.TensorType("int64", ())


def traced(function, **types):
    """The model of a function that returns several values."""
    return gf.trace(lambda **x: {f"y{n}": y for n, y in enumerate(function(**x))}, **types)


@pytest.fixture(params=["kernel", "plan", "decomposition"])
def built(request):
    def build(function, **types):
        model = traced(function, **types)
        if request.param == "plan":
            return lambda *args: list(
                model.run(dict(zip(types, map(np.asarray, args), strict=True))).values()
            )
        is_expanded = request.param == "decomposition"
        graph = rewrite(model.program.graph, decomposes=lambda op: is_expanded)
        assert any(node.op is ops.scan_op for node in graph.nodes) != is_expanded
        return lambda *args: Runner(graph)(*map(np.asarray, args))

    return build


def running_sums(reverse):
    def function(x, n):
        def step(index, total):
            total = total + ops.gather(x, index)
            return [total, total, index]

        return list(ops.counted_loop(n, step, [np.zeros(2)], reverse))

    return function


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("count", [4, 3, 0, -1])
def test_rows_stay_in_the_places_of_their_inputs(built, reverse, count):
    total, sums, indices = built(running_sums(reverse), x=ROWS, n=COUNT)(X, count)
    rows, order = X[: max(count, 0)], -1 if reverse else 1
    np.testing.assert_array_equal(total, rows.sum(0), strict=True)
    np.testing.assert_array_equal(sums, rows[::order].cumsum(0)[::order], strict=True)
    np.testing.assert_array_equal(indices, np.arange(len(rows)), strict=True)


def test_too_few_rows_are_refused(built):
    with pytest.raises(gf.GraphFerryError, match="index 4 is out of"):
        built(running_sums(False), x=ROWS, n=COUNT)(X, 5)


def test_nested_scans_are_refused_before_their_first_step(built):
    def function(n):
        def inner(index, y):
            return ops.counted_loop(n, lambda j, z: [z + 1], [y])

        return list(ops.counted_loop(n, inner, [0.0]))

    run = built(function, n=COUNT)
    assert run(3) == [9]
    with pytest.raises(LimitExceeded, match="1,000,001,000,000 is over"):
        run(10**6)


def test_state_may_change_shape_and_trade_places(built):
    def function(x):
        def step(state, rows):
            grown, a, b = state
            return [ops.concat(grown, rows[0]), b, a], [a]

        state, ys = ops.scan(step, [x[0], x[1], x[2]], [x])
        return [*state, *ys]

    grown, a, b, ys = built(function, x=ROWS)(X[:3])
    np.testing.assert_array_equal(grown, X[[0, 0, 1, 2]].ravel())
    np.testing.assert_array_equal([a, b], X[[2, 1]])
    np.testing.assert_array_equal(ys, X[[1, 2, 1]])


def test_an_input_that_only_a_dead_output_reads_is_not_computed():
    def function(x):
        def step(state, rows):
            return [state[0] + rows[0]], [rows[1]]

        return ops.scan(step, [x[0]], [x, ops.exp(x)])[0][0]

    np.testing.assert_array_equal(gf.trace(function, x=ROWS)(X), X[0] + X.sum(0))
