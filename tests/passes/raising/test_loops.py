"""Counted loops become scans and lists become tensors, with the same results and refusals."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.limits import LimitExceeded
from graphferry.passes.lowering import simplify
from tests.ops.test_scans import traced

X = np.arange(8, dtype=np.float32).reshape(4, 2)
W = X[:2] / 4
ROWS, COUNT = gf.TensorType("float32", (None, None)), gf.TensorType("int64", ())


def reserved(length):
    return ops.sequence_resize(ops.sequence_empty(dtype="float32"), length)


def sums(x, steps, length, place=lambda i: i, row=lambda i: i, rows=None):
    rows = ops.sequence_unstack(x) if rows is None else rows

    def step(i, total, totals):
        total = total + ops.sequence_get(rows, row(i), -1)
        return total, ops.sequence_set(totals, place(i), total)

    total, totals = ops.repeat(steps, step, [x[0], reserved(length)])
    return [total, ops.sequence_stack(totals, ops.shape_of(x)[1:]), ops.sequence_length(totals)]


def resized_first(x, steps, length):
    return sums(x, steps, steps, rows=ops.sequence_resize(ops.sequence_unstack(x), length))


LOOPS = {
    "in order": sums,
    "only the last": lambda **args: sums(**args, place=lambda i: 0),
    "one row early": lambda **args: sums(**args, row=lambda i: i - 1),
    "resized input": resized_first,
}


def outcome(run, *args):
    try:
        return list(run(*map(np.asarray, args)))
    except gf.GraphFerryError:
        return "refused"


@pytest.mark.parametrize("name", LOOPS)
def test_lists_become_tensors_that_refuse_what_the_lists_would(name):
    model = traced(LOOPS[name], x=ROWS, steps=COUNT, length=COUNT)
    raised = simplify(model.program.graph, keep=[ops.scan_op])
    names = {node.op.name for node in raised.walk()}
    assert "scan" in names
    assert not [name for name in names if name == "while" or name.startswith("sequence")]
    for steps in (-1, 0, 2, 4, 5):
        for length in (-1, 0, 2, 4, 6):
            expected = outcome(Runner(model.program.graph), X, steps, length)
            for run in (Runner(raised), model):
                np.testing.assert_equal(outcome(run, X, steps, length), expected)


def test_rows_of_different_shapes_stay_in_a_list():
    def function(x, steps):
        items = ops.collect(steps, lambda i: x[: i + 1], x.dtype)
        return [ops.sequence_length(items), ops.sequence_length(items) + 1]

    assert list(traced(function, x=ROWS, steps=COUNT)(X, np.int64(3))) == [3, 4]


def test_a_trip_count_does_not_overflow():
    def function(first, bound):
        return ops.while_loop(lambda i, y: i < bound, lambda i, y: [i + 1, y * 2], [first, 1.0])

    model, limits = traced(function, first=COUNT, bound=COUNT), np.iinfo(np.int64)
    assert list(model(np.int64(-2), np.int64(1))) == [1, 8]
    assert list(model(np.int64(1), np.int64(limits.min))) == [1, 1]
    with pytest.raises(LimitExceeded):
        model(np.int64(-2), np.int64(limits.max))


def test_a_cell_with_an_assertion_still_checks():
    def function(x):
        def step(state, rows):
            ops.check(rows[0] < 100, message="too large")
            update = ops.sigmoid(rows[0] @ W + state[0] @ W)
            candidate = ops.tanh(rows[0] @ W + (update * state[0]) @ W)
            return [update * state[0] + (1 - update) * candidate], []

        return ops.scan(step, [x[0]], [x])[0]

    model = traced(function, x=gf.TensorType("float32", (4, 1, 2)))
    with pytest.raises(gf.GraphFerryError, match="too large"):
        model(100 * X[:, None])
