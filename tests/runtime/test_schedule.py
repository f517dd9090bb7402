"""A schedule's text, its buffers, and the sizes that it leaves open."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.runtime.native import library
from graphferry.runtime.schedule.sizes import SizeTable
from tests.arrays import floats
from tests.runtime.checks import (
    assert_same,
    compiled,
    encoder,
    inverted_residuals,
    traced,
    weights,
)


def tensor(*shape):
    return gf.TensorType("float32", shape)


def test_views_take_no_step_and_buffers_are_reused():
    def function(x):
        y = ops.exp(ops.transpose(x, (1, 0))[1:])
        return ops.tanh(y @ weights(2, 2)) @ weights(2, 3)

    model = gf.Model(traced(function, tensor(2, 5)))
    assert str(compiled(model, floats(2, 5)).schedule) == inspect.cleandoc("""
        schedule(m0[2,5]):
          m1[2,4] = exp(m0+1[2,4 by 5,1])
          m0[4,2] = copy(m1[4,2 by 1,4])
          m1[4,2] = layer(m0[4,2], constant[2,2], constant[])
          m1[4,2] = tanh(m1[4,2])
          m2[4,3] = layer(m1[4,2], constant[2,3], constant[])
          return m2[4,3]
    """)


@settings(max_examples=200, derandomize=True, database=None)
@given(*[st.tuples(st.integers(1, 40), st.integers(1, 40))] * 2)
def test_sizes_that_pass_the_guards_get_the_results_of_plain_integers(first, second):
    def results(a, b):
        c = max(a * b - 7, 0) // 3
        return (
            c,
            (a * 4) // 2 % b,
            -(-a // b),
            min(a, b) * c if a != 5 else 1,
            4 * a < 6 * b + 3,
            2 * a == 14,
        )

    table = SizeTable(first)
    symbolic = results(*table.inputs)
    assert table.evaluate(first)(symbolic) == results(*first)
    if sizes := table.evaluate(second):
        assert sizes(symbolic) == results(*second)


def with_cache(x, past):
    keys = ops.concat(past, x @ weights(8, 8), axis=1)
    return ops.softmax(x @ ops.transpose(keys, (0, 2, 1))) @ keys


def over_time(x):
    zeros = np.zeros((2, 6), "float32")
    return ops.lstm(x, weights(4, 24), weights(6, 24), floats(24), zeros, zeros, 0, ops.END)[0]


OPEN = {
    "images": (inverted_residuals, lambda n: [(1, n, n + 1, 16)]),
    "batches": (inverted_residuals, lambda n: [(n, 5, 5, 16)]),
    "tokens": (encoder, lambda n: [(2, n, 32), (2, 1, 1, n)]),
    "cache": (with_cache, lambda n: [(1, 1, 8), (1, n, 8)]),
    "steps": (over_time, lambda n: [(n, 2, 4)]),
}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", OPEN)
def test_a_new_shape_needs_no_new_schedule_and_no_new_code(name, jit, sharing):
    function, shapes = OPEN[name]
    pairs = zip(shapes(2), shapes(3), strict=True)
    types = [tensor(*(a if a == b else None for a, b in zip(*p, strict=True))) for p in pairs]
    model, seen = gf.Model(program := traced(function, *types), jit), set()
    for n in (9, 10, 11, 40, 17, 10):
        arrays = [floats(*shape) for shape in shapes(n)]
        assert_same(model(*arrays), *Runner(program.graph)(*arrays))
        if n != 9:
            seen.add((compiled(model, *arrays), len(library._addresses)))
    assert len(seen) == 1


GUARDED = {
    "slice": lambda x: x[2:6] + 1,
    "from the end": lambda x: x[-4::2] * x[0],
    "backwards": lambda x: x[5:0:-2],
    "halves": lambda x: ops.reshape(x[: ops.shape_of(x)[0] // 2 * 2], [-1, 6]),
    "broadcast": lambda x: x[3:] + x[:1],
    "pool": lambda x: ops.max_pool(x[None], [3], strides=2, padding="same_lower"),
    "size as data": lambda x: x * ops.cast(ops.shape_of(x)[0] % 4 - 2, "float32"),
    "branch on size": lambda x: ops.cond(ops.shape_of(x)[0] > 5, lambda: [x], lambda: [x[1:]])[0],
    "growing state": lambda x: ops.repeat(2, lambda i, y: [ops.concat(y, x, axis=0)], [x])[0],
    "sum": lambda x: ops.reduce_sum(x[4:], axes=[0]),
}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", GUARDED)
def test_a_shape_that_changes_what_a_step_does(name, jit):
    model = gf.Model(program := traced(GUARDED[name], tensor(None, 3)), jit)
    for n in (8, 9, 10, 7, 6, 5, 4, 3, 2, 1, 30, 4):
        assert_same(model(x := floats(n, 3)), *Runner(program.graph)(x))


@pytest.mark.parametrize("jit", [False, True])
def test_a_misfit_of_open_sizes_is_refused(jit):
    model = gf.Model(traced(ops.add, tensor(None), tensor(None)), jit)
    for n in (2, 3, 4):
        model(floats(n), floats(n))
    with pytest.raises(gf.GraphFerryError, match="add"):
        model(floats(5), floats(4))


@pytest.mark.parametrize("jit", [False, True])
def test_a_result_too_large_for_memory_is_refused_at_its_node(jit):
    def function(x):
        square = x[:, None] * x
        return ops.reduce_max(square[:, :, None, None] + square)

    model = gf.Model(traced(function, tensor(None)), jit)
    for n in (2, 3):
        model(floats(n))
    with pytest.raises(gf.GraphFerryError, match=r"add.*(allocate|memory)"):
        model(floats(4096))
