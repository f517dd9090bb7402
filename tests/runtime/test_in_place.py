"""Loops change their lists and running totals in place, and nothing else can tell."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.runtime.schedule.scheduler import Scheduler
from tests.arrays import floats

ROWS = gf.TensorType("float32", (None, 2))
COUNT = gf.TensorType("int64", ())


def last(items):
    return ops.sequence_length(items) - 1


def in_a_branch(i, items, x):
    return ops.cond(i > 0, lambda: [ops.sequence_append(items, x)], lambda: [items])[0]


def in_a_loop(i, items, x):
    return ops.repeat(i, lambda j, inner: [ops.sequence_append(inner, x)], [items])[0]


WRITES = {
    "set": lambda i, items, x: ops.sequence_set(items, i, x),
    "append": lambda i, items, x: ops.sequence_append(items, x),
    "insert": lambda i, items, x: ops.sequence_insert(items, i, x),
    "erase": lambda i, items, x: ops.sequence_erase(items, last(items)),
    "shorten": lambda i, items, x: ops.sequence_resize(items, last(items)),
    "in a branch": in_a_branch,
    "in a loop": in_a_loop,
}
ALIASES = {
    "old": lambda i, old, new, other: old,
    "new": lambda i, old, new, other: new,
    "either": lambda i, old, new, other: ops.cond(i > 0, lambda: [other], lambda: [new])[0],
    "after no steps": lambda i, old, new, other: ops.repeat(
        i * 0, lambda j, inner: [ops.sequence_erase(inner, 0)], [new]
    )[0],
}


@pytest.fixture
def copied(monkeypatch):
    """The writes that are scheduled with a copy."""
    names, may_consume = [], Scheduler.may_consume

    def watched(scheduler, value):
        answer = may_consume(scheduler, value)
        if not answer and not scheduler.node.subgraphs:
            names.append(scheduler.node.op.name)
        return answer

    monkeypatch.setattr(Scheduler, "may_consume", watched)
    return names


def assert_as_plain(model):
    for n in (3, 0, 1, 3):
        args = [floats(5, 2) + n, np.array(n)]
        ours = model.run(dict(zip("xn", args, strict=True))).values()
        for a, b in zip(ours, Runner(model.program.graph)(*args), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("alias", ALIASES)
def test_no_write_shows_in_another_name_for_the_list(write, alias):
    def function(x, n):
        def step(i, items, other):
            new = WRITES[write](i, items, ops.sin(x[i]))
            return [new, ALIASES[alias](i, items, new, other)]

        first = ops.sequence_set(ops.sequence_unstack(x), 0, x[1])
        return dict(zip("abc", [*ops.repeat(n, step, [first, first]), first], strict=True))

    assert_as_plain(gf.trace(function, x=ROWS, n=COUNT))


@pytest.mark.parametrize("write", WRITES)
def test_neither_a_loop_nor_its_gradient_copies_in_each_step(write, copied):
    def function(x, n):
        def step(i, items):
            return [WRITES[write](i, items, ops.sin(ops.gather(x, i)))]

        return ops.sin(ops.sequence_stack(ops.repeat(n, step, [ops.sequence_unstack(x)])[0], -1))

    model = gf.trace(function, x=ROWS, n=COUNT)
    assert_as_plain(model)
    assert_as_plain(gf.grad(model))
    assert not copied


def test_a_total_that_is_still_needed_is_not_added_to_in_place():
    def function(x, n):
        def step(i, total, seen):
            view = total[::-1]
            new = ops.scatter_nd(total, ops.expand_dims(i - 1, [0]), x[0], "add")
            return [new, seen + view * new]

        return dict(zip("ab", ops.repeat(n, step, [x, x]), strict=True))

    assert_as_plain(gf.trace(function, x=ROWS, n=COUNT))


def test_a_view_of_unknown_shape_outlives_its_buffer():
    def function(x, n):
        head = ops.sin(x)[:n]
        return {"other": ops.cos(x), "head": head}

    assert_as_plain(gf.trace(function, x=ROWS, n=COUNT))
