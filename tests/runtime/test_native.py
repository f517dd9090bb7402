"""The native back end: its scalar forms, its checks, and the processors that it writes code for."""

import itertools

import numpy as np
import pytest
from llvmlite import binding

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.graph.types import type_of
from graphferry.runtime.native import library, pool, tables, target, winograd
from graphferry.runtime.native.scalar_forms import COSTLY, DTYPES, SCALAR_FORMS, has_scalar_form
from graphferry.runtime.native.target import Target
from graphferry.runtime.schedule.steps import walk
from tests.arrays import floats
from tests.runtime.checks import (
    assert_same,
    compiled,
    encoder,
    inverted_residuals,
    left_to_numpy,
    recurrent,
    traced,
    weights,
)

HOST = target.host()
NARROWER = {
    "AVX2": Target(HOST.triple, "haswell", "+avx,+avx2,+fma,+sse2"),
    "AVX2 with VNNI": Target(HOST.triple, "haswell", "+avx,+avx2,+fma,+sse2,+avxvnni"),
    "SSE": Target(HOST.triple, "nehalem", "+sse2,+sse4.1"),
}
NEON = Target("aarch64-unknown-linux-gnu", "cortex-a76", "+neon")


def jitted(function, *arrays):
    return gf.Model(traced(function, *map(type_of, arrays)), jit=True)


def assert_native_and_right(function, *arrays):
    model = jitted(function, *arrays)
    assert_same(model(*arrays), *Runner(model.program.graph)(*arrays))
    assert left_to_numpy(model, *arrays) == []


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = [0, 1e-40, 0.5, 1, 1.5, 2.5, 127.9, 300, 7e4, 2**31, 3e38, np.inf]
        return np.array([np.nan, *sizes, *np.negative(sizes)], dtype)
    bounds = np.iinfo(dtype)
    return np.array([bounds.min, bounds.max, bounds.max // 2, 0, 1, 100], dtype)


_USUAL = ("float32", "int32", "bool")


def cases(pairs):
    return [
        pytest.param(*pair, id="-".join(x.name for x in pair), marks=marks)
        for pair in pairs
        for marks in [[] if pair[-1].name in _USUAL else [pytest.mark.exhaustive]]
    ]


_EXACT = [op for op in SCALAR_FORMS if op not in (*COSTLY, ops.cast, ops.select)]


@pytest.mark.parametrize(
    ("op", "dtype"), cases((op, d) for op in _EXACT for d in sorted(SCALAR_FORMS[op][1], key=str))
)
def test_arithmetic_gives_the_values_of_the_kernel(op, dtype):
    arity = len(next(iter(op.samples())).inputs)
    arrays = [x.ravel() for x in np.meshgrid(*[awkward(dtype)] * arity)]
    model = jitted(op, *arrays)
    np.testing.assert_array_equal(
        model(*arrays), *Runner(model.program.graph)(*arrays), strict=True
    )
    assert left_to_numpy(model, *arrays) == []


@pytest.mark.parametrize(
    ("new", "old"),
    cases(
        (new, old)
        for new, old in itertools.permutations(sorted(DTYPES, key=str), 2)
        if has_scalar_form(ops.cast, old, new)
    ),
)
def test_a_cast_gives_the_values_of_the_kernel(new, old):
    model = jitted(lambda x: ops.cast(x, new), x := awkward(old))
    np.testing.assert_array_equal(model(x), *Runner(model.program.graph)(x), strict=True)


@pytest.mark.parametrize(
    ("op", "exact"),
    [(ops.exp, np.exp), (ops.tanh, np.tanh), (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)))],
)
@np.errstate(over="ignore")
def test_a_transcendental_function_is_within_rounding(op, exact):
    sizes = np.concatenate([np.linspace(0, 110, 9999), np.logspace(-44, 38, 999), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype("float32")
    expected = exact(x.astype(float)).astype("float32")
    np.testing.assert_allclose(jitted(op, x)(x), expected, rtol=5e-7, atol=1e-38)


def quantised(x):
    w = np.random.default_rng(0).integers(-128, 128, (20, 37), np.int8)
    return ops.integer_matmul(x, w, np.array(3, x.dtype), np.int8(0))


def pooled(x):
    y = ops.max_pool(x, [3, 3], strides=2, padding="same_upper")
    return ops.reduce_max(y, axes=[3]) + ops.reduce_sum(y, axes=[1, 2])[:, :1, None]


def normalized_convolution(x, padding="same_upper"):
    w = ops.transpose(ops.constant(weights(70, 37, 3, 3) * 9), (2, 3, 1, 0))
    y = (ops.conv(x, w, padding=padding) - floats(70)) * floats(70) / 3 + floats(70)
    return ops.relu(y + floats(*y.dims))


NETWORKS = [
    (inverted_residuals, floats(2, 9, 7, 16)),
    (encoder, floats(2, 29, 32), floats(2, 1, 1, 29)),
    (normalized_convolution, floats(2, 9, 14, 37)),
    (recurrent, floats(5, 2, 4)),
    (pooled, floats(2, 9, 11, 21)),
    (ops.attention, floats(3, 1, 21), floats(3, 19, 21), floats(3, 19, 37), floats(19)),
    (lambda x, i: ops.gather_nd(x, i), floats(3, 4, 5), np.array([[2, -1], [0, 3]])),
    (lambda a, b: ops.softmax(a @ b), floats(3, 13, 7), floats(3, 7, 41)),
    (lambda x, i: ops.gather(x, i) @ weights(19, 300), floats(5, 19), np.array([4])),
    *((quantised, np.arange(260).astype(dtype).reshape(13, 20)) for dtype in ("uint8", "int8")),
]


def test_whole_networks_need_no_numpy():
    for network in NETWORKS:
        assert_native_and_right(*network)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != "AVX2")) for n in NARROWER]
)
def test_each_narrower_vector_width(name, monkeypatch):
    if not all(HOST.has(feature[1:]) for feature in NARROWER[name].features.split(",")):
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setattr(target, "host", lambda: NARROWER[name])
    for network in NETWORKS:
        assert_native_and_right(*network)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "other", [NEON, Target("x86_64-unknown-linux-gnu", "icelake-server", "+avx512f,+avx512vnni")]
)
def test_kernels_compile_for_other_processors(other, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    monkeypatch.setattr(target, "host", lambda: other)
    monkeypatch.setattr(tables, "address_of", lambda *args: 1)
    writers = {"driver": tables.write_driver, "worker": pool.write_worker}
    for function, *arrays in NETWORKS:
        for step in walk(compiled(jitted(function, *arrays), *arrays).schedule.steps):
            if not step.blocks:
                writers[step.command.identity] = step.command.write
    machine = (183 if other.is_arm else 62).to_bytes(2, "little")
    for write in writers.values():
        assert library.compile_object(write, "f", other)[18:20] == machine  # ELF's e_machine


@pytest.mark.parametrize("odd", [0, np.nan, np.inf, -np.inf, 1e38])
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 1, 1), "same_upper"), ((3, 8, 11), "valid"), ((1, 13, 12), ((0, 3), (2, 1)))],
)
def test_winograd_gives_the_direct_result_whatever_lies_in_a_patch(sharing, shape, padding, odd):
    x = floats(*shape, 37)
    x[0, shape[1] // 2, shape[2] // 2, 35] = odd
    model = jitted(lambda x: normalized_convolution(x, padding), x)
    (step,) = compiled(model, x).schedule.steps
    assert step.command.kernel is winograd.winograd_kernel
    np.testing.assert_allclose(model(x), *Runner(model.program.graph)(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "w", [np.ones((3, 3, 32, 32), "float32"), weights(3, 3, 32, 32) * np.eye(32, dtype="float32")]
)
def test_exact_and_sparse_filters_take_the_direct_sum(w):
    model = jitted(lambda x: ops.conv(x, w), x := floats(1, 6, 6, 32))
    (step,) = compiled(model, x).schedule.steps
    assert step.command.kernel is not winograd.winograd_kernel


@pytest.mark.parametrize("index", [5, -6, 2**31, -(2**63)])
def test_an_index_from_the_data_is_checked(sharing, index):
    x, indices = floats(5, 40), np.arange(24) % 5
    model = jitted(lambda x, i: ops.gather(x, i, wrap=True), x, indices)
    with pytest.raises(gf.GraphFerryError, match=r"gather.*out of range for shape \[5, 40\]"):
        model(x, np.append(indices[1:], index))
    np.testing.assert_array_equal(model(x, indices - 5), x[indices])
    assert left_to_numpy(model, x, indices) == []


def test_an_op_with_no_native_form_calls_its_kernel():
    def function(x):
        return ops.relu(ops.sin(x @ weights(4, 4)) @ weights(4, 4))

    model = jitted(function, x := floats(3, 4))
    assert_same(model(x), *Runner(model.program.graph)(x))
    assert [step.name for step in compiled(model, x).steps] == ["native", "sin", "native"]


def test_conditionals_inside_a_counted_loop_are_native():
    def function(x):
        def step(i, y):
            return ops.cond(ops.reduce_sum(y) > 0, lambda: [y - x * x], lambda: [ops.exp(y)])

        return ops.repeat(9, step, [x])[0]

    assert_native_and_right(function, floats(2, 5))


def test_a_native_loop_keeps_to_the_limit_on_steps():
    x = floats(50, 2, 4)
    limits = gf.Limits(loop_iterations=20)
    with pytest.raises(gf.GraphFerryError, match="20"):
        gf.Model(traced(recurrent, type_of(x)), jit=True, limits=limits)(x)


def test_a_large_input_may_have_any_layout():
    x = floats(128, 128)
    model = jitted(lambda x: x * 2, x)
    misaligned = np.frombuffer(b" " + x.tobytes(), "float32", offset=1).reshape(x.shape)
    for other in (x.T, x[::-1], np.broadcast_to(x[0], x.shape), misaligned):
        np.testing.assert_array_equal(model(other), other * 2)
