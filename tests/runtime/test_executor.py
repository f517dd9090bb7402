"""What a caller can rely on, whatever the plan does with its buffers and threads."""

import math
import subprocess
import sys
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
from graphferry.runtime.native.backend import LOWERINGS
from graphferry.runtime.numpy_backend.binder import EMITTERS
from graphferry.runtime.schedule.scheduler import RULES
from tests.arrays import floats
from tests.ops.test_registry import inputs_of, narrowed, program_of, without_sizes
from tests.runtime.checks import compiled, inverted_residuals

IMAGES = gf.TensorType("float32", (None, None, None, 16))
VECTOR = gf.TensorType("float32", (None,))
COUNT = gf.TensorType("int32", ())


@pytest.mark.parametrize(
    ("op", "jit"),
    [(op, False) for op in OPS.values() if op in EMITTERS or op in RULES]
    + [(op, True) for op in OPS.values() if op in LOWERINGS],
    ids=lambda x: getattr(x, "name", None),
)
def test_an_op_with_steps_of_its_own_matches_its_kernel(op, jit):
    for sample in op.samples():
        inputs = [narrowed(x, "float32") for x in inputs_of(op, sample)]
        program, data = program_of(op, inputs, sample.attrs, without_sizes, constant_literals=True)
        with seeded(0):
            results = executor.Executor(program, jit)(data)
        for ours, plain in zip(results, Runner(program.graph)(*data), strict=True):
            if isinstance(plain, list) or plain.dtype.kind != "f":
                np.testing.assert_equal(ours, plain)
            else:
                np.testing.assert_allclose(ours, plain, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize(("jit", "size"), [(False, 3), (True, 3), (True, 2**13)])
def test_results_are_the_callers_own_and_feeds_stay_as_they_were(jit, size):
    def function(x):
        y = ops.exp(x)
        return {"x": x, "view": x[::-1], "y": y, "again": y, "constant": np.ones(2), "z": -(y + 1)}

    model, x = gf.Model(gf.trace(function, x=VECTOR).program, jit), floats(size)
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


@pytest.mark.parametrize("jit", [False, True])
def test_a_failure_names_its_node_and_spoils_no_later_run(sharing, jit):
    def function(x):
        y = inverted_residuals(x)
        ops.check(ops.reduce_max(y) < 1e6, message="too large")
        return ops.conv(y, floats(3, 3, 20, 16))

    model, x = gf.Model(gf.trace(function, x=IMAGES).program, jit), floats(1, 8, 8, 16)
    expected, threads = model(x), threading.active_count()
    with pytest.raises(gf.GraphFerryError, match="too large"):
        model(x * 1e9)
    assert_array_equal(model(x), expected)
    assert threading.active_count() <= threads


def test_a_forked_process_starts_threads_of_its_own():
    """In a process of its own, since forking one that has loaded TensorFlow is not safe."""
    script = """
import os, signal
import numpy as np, graphferry as gf
from graphferry.runtime.numpy_backend import threads
threads._current = lambda: 2
w = np.random.default_rng(0).random((512, 512), "f")
program = gf.trace(lambda x: x @ w, x=gf.TensorType("float32", (512, 512))).program
models = [gf.Model(program, jit) for jit in (False, True)]
expected = [model(w) for model in models]
if not os.fork():
    signal.alarm(60)
    is_same = all(np.array_equal(model(w), y) for model, y in zip(models, expected))
    os._exit(0 if is_same and len(os.listdir("/proc/self/task")) >= 3 else 1)
assert os.wait()[1] == 0
"""
    if sys.platform != "linux":
        pytest.skip("it counts threads as Linux lists them")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_schedules_are_kept_for_a_bounded_number_of_shapes():
    model = gf.trace(lambda x: x * ops.cast(ops.size_of(x), "float32"), x=gf.TensorType("float32"))
    for shape in [*((2,) * (n % 8) + (1,) * (n // 8) for n in range(48)), (2,)]:
        assert_array_equal(model(np.ones(shape)), np.full(shape, math.prod(shape)))
    assert len(model.executor._variants) == executor.MOST_SHAPES
    assert [step.name for step in compiled(model, np.ones([1] * 13)).steps] == ["multiply"]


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


def test_an_interrupted_plan_is_not_used_again():
    """Other threads may still be writing to it."""
    model, x = gf.trace(lambda x: ops.exp(x), x=VECTOR), floats(3)
    expected, (variant,) = model(x), model.executor._variants

    def interrupted(sizes, args):
        raise KeyboardInterrupt

    variant.idle[0] = interrupted
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert not variant.idle
    assert_array_equal(model(x), expected)
