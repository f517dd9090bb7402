"""What a caller can rely on, whatever the plan does with its buffers and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS, NoGradient, Op
from graphferry.graph.interpreter import Runner
from graphferry.graph.randomness import seeded
from graphferry.runtime import executor
from graphferry.runtime.plan import EMITTERS
from tests.arrays import floats
from tests.ops.test_registry import inputs_of, narrowed, program_of, without_sizes
from tests.runtime.test_fused_steps import inverted_residuals

IMAGES = gf.TensorType("float32", (None, None, None, 16))
VECTOR = gf.TensorType("float32", (None,))
COUNT = gf.TensorType("int32", ())


@pytest.mark.parametrize(
    "op", [op for op in OPS.values() if op in EMITTERS], ids=lambda op: op.name
)
def test_an_op_with_steps_of_its_own_matches_its_kernel(op):
    for sample in op.samples():
        inputs = [narrowed(x, "float32") for x in inputs_of(op, sample)]
        program, data = program_of(op, inputs, sample.attrs, without_sizes, constant_literals=True)
        with seeded(0):
            pairs = zip(executor.Executor(program)(data), Runner(program.graph)(*data), strict=True)
        for ours, plain in pairs:
            if isinstance(plain, list) or plain.dtype.kind != "f":
                np.testing.assert_equal(ours, plain)
            else:
                np.testing.assert_allclose(ours, plain, rtol=1e-6, atol=1e-6, strict=True)


def test_results_are_the_callers_own_and_feeds_stay_as_they_were():
    def function(x):
        y = ops.exp(x)
        return {"x": x, "view": x[::-1], "y": y, "again": y, "constant": np.ones(2), "z": -(y + 1)}

    model, x = gf.trace(function, x=VECTOR), floats(3)
    x.flags.writeable = False
    first = model(x)
    kept = [result.copy() for result in first]
    arrays = [x, *first, *model(x + 1)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    np.testing.assert_equal(list(first), kept)
    for result in first:
        result[...] = 0
    np.testing.assert_equal(list(model(x)), kept)


@pytest.mark.parametrize("jit", [False, True])
def test_one_model_runs_from_several_threads(sharing, jit):
    model = gf.Model(gf.trace(lambda x: inverted_residuals(x), x=IMAGES).program, jit)
    inputs = [floats(1, 8 + i % 2, 8, 16) + i for i in range(24)]
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model, inputs))
    assert_array_equal(np.concatenate(together, 1), np.concatenate(list(map(model, inputs)), 1))
    assert all(library in threadpoolctl.threadpool_info() for library in before)


def test_a_failure_names_its_node_and_leaves_no_thread_behind(sharing):
    def function(x):
        y = inverted_residuals(x)
        ops.check(ops.reduce_max(y) < 1e6, message="too large")
        return ops.conv(y, floats(3, 3, 20, 16))

    model, x, threads = gf.trace(function, x=IMAGES), floats(1, 8, 8, 16), threading.active_count()
    expected = model(x)
    with pytest.raises(gf.GraphFerryError, match="too large"):
        model(x * 1e9)
    assert threading.active_count() <= threads
    assert_array_equal(model(x), expected)


def test_plans_are_kept_for_a_bounded_number_of_shapes():
    model = gf.trace(lambda x: x * ops.cast(ops.size_of(x), "float32"), x=VECTOR)
    for size in [*range(3 * executor.MOST_SHAPES), 1]:
        assert_array_equal(model(np.ones(size)), np.full(size, size))
    assert len(model.executor._specialized) == executor.MOST_SHAPES
    assert [node.op for node in model.executor._latest.graph.nodes] == [ops.multiply]


def test_threads_caps_blas_only_while_the_model_runs():
    def blas_threads(x):
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return np.array(min(library["num_threads"] for library in libraries))

    probe = Op(
        name="probe",
        kernel=lambda x, /: blas_threads(x),
        types=lambda x: gf.TensorType("int64", ()),
        grad=NoGradient("it only looks"),
        is_registered=False,
    )
    program = gf.trace(lambda x: probe(x), x=VECTOR).program
    with threadpoolctl.threadpool_limits(3, "blas"):
        assert [gf.Model(program, threads=n)([1]) for n in (1, None, 2, 5)] == [1, 3, 2, 3]
    with pytest.raises(gf.GraphFerryError, match="at least 1"):
        gf.Model(program, threads=0)


@pytest.mark.parametrize("limit", [-2, 0, 1, 4, 9])
def test_counted_loops(limit):
    def function(x, n):
        def step(i, j, small, earlier, y):
            return [i + 1, 1 + j, small + 1, i, y * ops.cast(j + 1, "float32")]

        first = [np.int32(1), np.int64(-3), np.int8(125), np.int32(7), x]
        results = ops.while_loop(lambda i, j, *rest: (i < n) & (j < 2), step, first)
        return dict(zip("abcde", results, strict=True))

    model, args = gf.trace(function, x=VECTOR, n=COUNT), [floats(2), np.array(limit, "int32")]
    np.testing.assert_equal(list(model(*args)), Runner(model.program.graph)(*args))


def test_a_list_that_a_loop_writes_in_place_is_not_the_callers():
    def function(items, n):
        def step(i, items):
            return [ops.sequence_set(items, i, ops.sequence_get(items, i, -1) + 1)]

        return {"new": ops.repeat(n, step, [items])[0], "old": items}

    items = [np.zeros(1, "float32")] * 3
    model = gf.trace(function, items=gf.SequenceType(VECTOR), n=COUNT)
    np.testing.assert_equal([*model(items, 2), items], [[[1], [1], [0]], [[0]] * 3, [[0]] * 3])


def test_an_interrupted_plan_is_not_used_again(monkeypatch):
    """Its other lanes may still be running."""
    model, x = gf.trace(lambda x: ops.exp(x), x=VECTOR), floats(3)
    expected = model(x)

    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr(model.executor._latest.idle[0], "steps", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert not model.executor._latest.idle
    assert_array_equal(model(x), expected)
