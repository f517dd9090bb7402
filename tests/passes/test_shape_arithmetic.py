"""Arithmetic on open sizes is folded, and the graph still gives the same at every size."""

import itertools
from collections import Counter

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.errors import BAD_DATA, GraphFerryError
from graphferry.graph import TensorType
from graphferry.graph.interpreter import Runner
from graphferry.passes.lowering import simplify_for_export
from tests.arrays import floats

# The labels claim that all four sizes are equal, and the feeds say otherwise.
LABELLED = TensorType("float32", ("n", "n", 4))
SIZES = [(2, 3, 2, 3), (1, 3, 2, 1), (2, 1, 1, 3), (0, 2, 0, 2), (2, 0, 2, 0), (0, 0, 1, 1)]
W = floats(4, 6).astype(np.float32)


def size(x, axis):
    return ops.cast(ops.shape_of(x), "int32")[axis]


def simplified(function, sizes=SIZES):
    """The ops that are left, once the results are seen to be the same wherever there are any."""
    graph = gf.trace(lambda x, y: function(x, y), x=LABELLED, y=LABELLED).program.graph
    lean, accepted = simplify_for_export(graph, [ops.scan_op]), 0
    for a, b, c, d in sizes:
        feeds = floats(a, b, 4).astype(np.float32), floats(c, d, 4, seed=1).astype(np.float32)
        try:
            expected = Runner(graph)(*feeds)
        except (GraphFerryError, *BAD_DATA):
            continue
        accepted += 1
        for got, want in zip(Runner(lean)(*feeds), expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    return Counter(node.op.name for node in lean.walk()), accepted


def tensordot(x, y):
    rows = ops.reshape(x, [size(x, 0) * size(x, 1), 4])
    return ops.reshape(rows @ W, [size(x, 0), size(x, 1), 6])


def squeezed_and_excited(x, y):
    means = ops.reduce_sum(ops.transpose(x, (0, 2, 1)), 2)
    return x * ops.reshape(means, [size(means, 0), 1, 4])


def steady_loop(x, y):
    (state,), _ = ops.scan(lambda state, row: ([ops.tanh(state[0])], []), [x], [y])
    return ops.broadcast_to(state, ops.shape_of(x))


FOLDED = {
    "a product with one": (lambda x, y: x * 1 / 1 - 0, ""),
    "tensordot": (tensordot, "matmul"),
    "one open size": (lambda x, y: ops.reshape(x[:, 0], [size(x, 0), 2, 2]), "gather reshape"),
    "kept axes": (squeezed_and_excited, "reduce_sum multiply"),
    "a whole slice": (lambda x, y: ops.exp(x)[: size(x, 0)], "exp"),
    "an axis in and out": (lambda x, y: x[None][-1], ""),
    "a sure test": (lambda x, y: ops.cond(size(x, 0) >= 0, lambda: [x], lambda: [y])[0], ""),
    "dead work": (
        lambda x, y: ops.zeros_like(ops.tanh(x @ W)[..., :4]),
        "shape_of broadcast_to",
    ),
    "two that met": (lambda x, y: ops.broadcast_to(x + y + x, ops.shape_of(y)), None),
    "a quotient": (lambda x, y: ops.size_of(x, 0) // 2, "shape_of gather divide"),
    "a loop's state": (steady_loop, "shape_of gather scan tanh"),
}


@pytest.mark.parametrize("name", FOLDED)
def test_what_is_folded(name):
    function, left = FOLDED[name]
    counts, accepted = simplified(function)
    assert accepted
    assert counts == Counter(("add add" if left is None else left).split())


def growing_loop(x, y):
    (state,), _ = ops.scan(lambda state, row: ([ops.concat(state[0], x)], []), [x], [y])
    return ops.equal(size(state, 0), size(x, 0))


def swapping_loop(x, y):
    state, (rows,) = ops.scan(lambda state, row: (state[::-1], state[:1]), [x, y], [y])
    return {"a": ops.shape_of(state[0]), "b": ops.shape_of(rows)}


def branches(x, y):
    (z,) = ops.cond(size(x, 1) > 1, lambda: [x], lambda: [y])
    return ops.shape_of(z)


KEPT = {
    "one label": lambda x, y: ops.equal(size(x, 0), size(y, 0)),
    "one label twice": lambda x, y: ops.reshape(x, [size(x, 1), size(x, 0), 4]),
    "a size of one": lambda x, y: ops.broadcast_to(x, ops.shape_of(y)),
    "a broadcast": lambda x, y: ops.shape_of(x * y),
    "a longer slice": lambda x, y: x[: size(y, 0)],
    "a cut table": lambda x, y: ops.shape_of(ops.constant(W)[: size(x, 0) * 3]),
    "a size of zero": lambda x, y: size(x, 0) > 0,
    "a negative quotient": lambda x, y: (size(x, 0) - 1) // 2,
    "what is left beside zeros": lambda x, y: ops.shape_of(ops.reshape(x, [size(x, 0), -1, 4])),
    "a size that is -1": lambda x, y: ops.shape_of(ops.reshape(y, [size(x, 0) - 1, 4])),
    "a negative zero": lambda x, y: 1 / (x * 0 + 0),
    "a one that adds an axis": lambda x, y: x * np.ones((1, 1, 1, 1), np.float32),
    "a growing loop": growing_loop,
    "a swapping loop": swapping_loop,
    "branches": branches,
}


@pytest.mark.parametrize("name", KEPT)
def test_what_only_seems_foldable(name):
    counts, accepted = simplified(KEPT[name])
    assert counts
    assert accepted


def random_program(random):
    def pick(items):
        return items[random.integers(len(items))]

    def function(x, y):
        tensors, numbers = [x, y], [ops.constant(n, "int32") for n in (-1, 0, 1, 2)]
        binary = [ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum]
        tests = [ops.less, ops.less_equal, ops.greater, ops.equal, ops.not_equal]
        steps = [
            lambda t, m, n: t + pick(tensors),
            lambda t, m, n: t[:m],
            lambda t, m, n: t[:, m:n],
            lambda t, m, n: ops.transpose(t, (1, 0, 2)),
            lambda t, m, n: ops.reshape(t, [m, -1, 4]),
            lambda t, m, n: ops.reshape(t, [-1, 1, 4]),
            lambda t, m, n: ops.broadcast_to(t, [m, 1, 4]),
            lambda t, m, n: ops.tile(t, [abs(m), 1, 1]),
            lambda t, m, n: ops.concat(t, pick(tensors)),
            lambda t, m, n: ops.reduce_sum(t, 1)[:, None],
        ]
        for _ in range(3):
            numbers += [size(pick(tensors), pick([0, 1])) for _ in range(3)]
            numbers += [pick(binary)(pick(numbers), pick(numbers)), pick(numbers) // 2]
            tensors.append(pick(steps)(pick(tensors), pick(numbers[4:]), pick(numbers)))
        results = [*tensors[2:], *map(ops.shape_of, tensors), *numbers[4:]]
        results += [pick(tests)(pick(numbers), pick(numbers[4:])) for _ in range(6)]
        return {f"y{position}": result for position, result in enumerate(results)}

    return function


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 100), marks=pytest.mark.exhaustive)], ids=str
)
def test_random_arithmetic(seeds):
    sizes = [*SIZES, *((a, b, a, b) for a, b in itertools.product((0, 1, 2), repeat=2))]
    runs = sum(simplified(random_program(np.random.default_rng(n)), sizes)[1] for n in seeds)
    assert runs > 4 * len(seeds)


@pytest.mark.parametrize(
    ("batch", "step", "is_unrolled"),
    [
        (3, ops.tanh, True),
        (None, ops.tanh, False),
        (2000, ops.tanh, False),
        (3, lambda row: row + ops.random_uniform([4], dtype="float32", seed=(1, 2)), False),
    ],
    ids=["fixed", "open", "long", "random"],
)
def test_a_map_over_a_fixed_batch_is_unrolled(batch, step, is_unrolled):
    def mapped(x):
        return ops.scan(lambda _, rows: ([], [step(rows[0])]), [], [x], reverse=True)[1][0]

    graph = gf.trace(mapped, x=TensorType("float32", (batch, 4))).program.graph
    lean = simplify_for_export(graph, [ops.scan_op])
    assert is_unrolled != any(node.op is ops.scan_op for node in lean.nodes)
    if is_unrolled:
        x = floats(3, 4).astype(np.float32)
        np.testing.assert_array_equal(Runner(lean)(x)[0], np.tanh(x))
