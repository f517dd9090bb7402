"""Which models may be run in batches. Each that may gives what a single run gives."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import graphferry as gf
from graphferry import ops
from graphferry.api.array_files import read_npz
from graphferry.graph import Program

FIXTURES = Path(__file__).parents[2] / "fixtures"
X = np.random.default_rng(0).normal(size=(11, 4, 6)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(6, 6)).astype(np.float32)


def traced(function, rows=None):
    return gf.trace(function, x=gf.TensorType("float32", (rows, 4, 6)))


def rows(x):
    return ops.size_of(x, 0)


def numbers(x):
    return ops.arange(0, rows(x), 1)


def real(x):
    return ops.cast(x, "float32")


def rare(x):
    return ops.cast(x[:, 0, 0] > 100, "int64")


def recurrent(x):
    def step(state, inputs):
        state = [ops.tanh(inputs[0] @ W + state[0])]
        return state, state

    start = ops.broadcast_to(np.float32(0), [rows(x), 6])
    return ops.transpose(ops.scan(step, [start], [ops.transpose(x, (1, 0, 2))])[1][0], (1, 0, 2))


def checked(x):
    ops.check(ops.reduce_all(x < 100))
    return x + 1


def assert_as_single_run(model, x, folder, batch_size=5):
    gf.run_batches(model, x, folder / "y.npz", batch_size)
    results = read_npz(folder / "y.npz")
    for name, expected in model.run({next(iter(model.inputs)): x}).items():
        np.testing.assert_allclose(results[name], expected, 1e-4, 1e-5, strict=True)


INDEPENDENT = {
    "dense": lambda x: ops.softmax(x @ W + W[0]),
    "attention": lambda x: ops.softmax(x @ ops.transpose(x, (0, 2, 1))) @ x,
    "vectors": lambda x: W[0, :4] @ x @ W[0],
    "merged axes": lambda x: ops.reshape(ops.reshape(x, [-1, 6]) @ W, [rows(x), 24]),
    "several results a row": lambda x: ops.reshape(x, [rows(x) * 4, 6]),
    "time first": lambda x: ops.reduce_sum(ops.reshape(ops.transpose(x, (1, 0, 2)), [4, -1, 6]), 0),
    "two towers": lambda x: ops.tanh(ops.concat(x, -x))[rows(x) :],
    "class token": lambda x: ops.concat(ops.tile(W[None, :1], [rows(x), 1, 1]), x, axis=1),
    "padding": lambda x: ops.pad(x, [[0, 0], [1, 2], [0, 0]], 0)[:, ::2],
    "embedding": lambda x: ops.gather(W, ops.argmax(x, 2)),
    "own row by number": lambda x: ops.gather_nd(
        x, ops.stack([numbers(x), ops.argmax(x[:, :, 0], 1)], -1)
    ),
    "own row in a flat array": lambda x: ops.gather(
        ops.reshape(x, [-1, 6]), ops.expand_dims(numbers(x) * 4, 1) + ops.argsort(x[:, :, 0], 1)
    ),
    "own row, time first": lambda x: ops.gather_nd(
        ops.transpose(x, (1, 0, 2)), ops.stack([ops.argmax(x[:, :, 0], 1), numbers(x)], -1)
    ),
    "own row by division": lambda x: x[ops.cast(ops.arange(0, rows(x) * 2, 1), "int32") // 2],
    "elements": lambda x: ops.gather_elements(x, ops.argsort(x, 1), 1),
    "scatter": lambda x: ops.scatter_elements(x, ops.argsort(x, 1), x * 2, 1),
    "statistics": lambda x: real(ops.ismax(x, (1, 2))) * ops.norm2(x, 1, True),
    "matrices": lambda x: ops.determinant(x[:, :, :4]),
    "nothing": lambda x: ops.concat(x[:, :0], x, axis=1),
    "branch on the shape": lambda x: ops.cond(rows(x) > 0, lambda: [x + 1], lambda: [x])[0],
    "recurrent": recurrent,
    "assertion": checked,
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_that_stand_alone(name, tmp_path):
    assert_as_single_run(traced(INDEPENDENT[name]), X, tmp_path)


@pytest.mark.parametrize("name", ["dense", "attention", "padding", "elements", "statistics"])
def test_input_gradients(name, tmp_path):
    assert_as_single_run(gf.grad(traced(lambda x: ops.sin(INDEPENDENT[name](x)))), X, tmp_path)


def test_the_digit_classifier_and_its_saliency(tmp_path):
    model, images = gf.load(FIXTURES / "digits.pb"), np.load(FIXTURES / "digits_images.npy")[:21]
    assert_as_single_run(model, images, tmp_path)
    first = next(iter(model.outputs))
    assert_as_single_run(gf.grad(model, of=first), images, tmp_path)


@pytest.mark.parametrize(
    "batch",
    [
        "head = Shape<end=1>(x)",
        "all = Shape(x) first = Gather(all, zero) head = Unsqueeze(first, zeros)",
    ],
)
def test_an_onnx_resize_that_restates_the_batch_size(batch, tmp_path):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    g (float[N,4,6] x) => (float[N,4,9] y)
      <int64 zero = {{0}}, int64[1] zeros = {{0}}, int64[2] rest = {{4, 9}}> {{
      {batch} sizes = Concat<axis=0>(head, rest) y = Resize<mode="linear">(x, , , sizes)
    }}"""
    proto = onnx.parser.parse_model(text)
    assert_as_single_run(model := gf.load(proto), X, tmp_path)
    np.testing.assert_allclose(
        model(X), ReferenceEvaluator(proto).run(None, {"x": X})[0], atol=1e-5
    )


ALONG, COMBINES, SIZE = "works along the batch axis", "combines or reorders", "number of rows"
BY_INDEX = "picks rows of the batch by index"
DEPENDENT = {
    "total": (lambda x: ops.reduce_sum(x), ALONG),
    "softmax": (lambda x: ops.softmax(x, 0), ALONG),
    "centred": (lambda x: x - ops.reduce_mean(x, 0), ALONG),
    "running total": (lambda x: ops.cumsum(x, 0), ALONG),
    "only for rare data": (lambda x: ops.select(ops.reduce_any(x > 1e9), 0, x), ALONG),
    "too faint to measure": (lambda x: x + 1e-20 * ops.reduce_max(x, 0), ALONG),
    "reversed": (lambda x: x[::-1], COMBINES),
    "shifted": (lambda x: ops.pad(x, [[1, -1], [0, 0], [0, 0]], 0), COMBINES),
    "first row": (lambda x: x - x[0], COMBINES),
    "all pairs": (lambda x: x[:, 0] @ ops.transpose(x[:, 0], (1, 0)), COMBINES),
    "covariance": (lambda x: x @ (ops.transpose(x[:, 0], (1, 0)) @ x[:, 0]), "sums over the batch"),
    "first ten": (lambda x: x[:10], "does not follow the batch"),
    "reshaped for three": (lambda x: ops.reshape(x, [3, 24]), "only fits some numbers of rows"),
    "reshaped for two": (lambda x: ops.reshape(x, [2, 24]), "fails on a trial of 3 rows"),
    "squeezed": (lambda x: ops.squeeze(x), "does not follow the batch"),
    "divided by the size": (lambda x: x / real(rows(x)), SIZE),
    "column by the size": (lambda x: x[:, rows(x) // 9 : rows(x) // 9 + 1], SIZE),
    "branch on the size": (lambda x: ops.cond(rows(x) > 9, lambda: [-x], lambda: [x])[0], SIZE),
    "branch on the data": (
        lambda x: ops.cond(x[0, 0, 0] > 0, lambda: [-x], lambda: [x])[0],
        "data of the whole batch",
    ),
    "numbered": (lambda x: x[:, 0, 0] + real(numbers(x) > 1000), "place in its batch"),
    "picked by the data": (lambda x: x[ops.cast(x[:, 0, 0] > 1e9, "int64")], COMBINES),
    "neighbour": (lambda x: x[ops.maximum(numbers(x) - 1, 0)], COMBINES),
    "numbers that wrap": (lambda x: x[numbers(x) % 8], BY_INDEX),
    "clipped to the batch": (lambda x: x[ops.minimum(numbers(x) + rare(x), rows(x) - 1)], BY_INDEX),
    "scaled by the data": (lambda x: x[numbers(x) * (1 - rare(x))], BY_INDEX),
    "diagonal": (
        lambda x: ops.gather_nd(x, ops.stack([numbers(x), numbers(x) // 4], -1)),
        BY_INDEX,
    ),
    "filtered": (lambda x: ops.nonzero(x > 0), "not known to keep the rows"),
    "time first": (lambda x: ops.transpose(x, (1, 0, 2)), "batch on axis 1"),
    "doubled": (lambda x: ops.concat(x, x), "interleaves the rows"),
    "constant": (lambda x: {"y": x, "w": ops.constant(W)}, "'w' has no batch axis(?s:.*)--output"),
    "list": (lambda x: ops.sequence_unstack(ops.transpose(x, (1, 0, 2))), "not a tensor"),
    "noise": (lambda x: x + ops.random_uniform([6], dtype="float32"), "draws random numbers"),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_do_not(name, tmp_path):
    function, cause = DEPENDENT[name]
    with pytest.raises(gf.GraphFerryError, match=f"cannot be run in batches: .*{cause}"):
        gf.run_batches(traced(function), X, tmp_path / "y.npz", 5)
    assert not list(tmp_path.iterdir())


def in_a_loop(x):
    def step(i, y):
        return [i + 1, y[numbers(x) - rare(x)] + 1]

    return ops.while_loop(lambda i, y: i < 2, step, [0, x])[1]


STRAYING = {
    "gather": lambda x: x[numbers(x) - rare(x)],
    "flat": lambda x: ops.reshape(x, [-1, 6])[numbers(x) * 4 + 3 + rare(x)],
    "coordinates": lambda x: ops.gather_nd(x, ops.stack([numbers(x) - rare(x), rare(x)], -1)),
    "elements": lambda x: ops.gather_elements(x[:, 0, 0], numbers(x) - rare(x), 0),
    "scatter": lambda x: ops.scatter_nd(x, ops.expand_dims(numbers(x) - rare(x), 1), x * 2),
    "loop": in_a_loop,
}


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("name", STRAYING)
def test_an_index_that_strays_only_on_later_data(name, batch_size, tmp_path):
    model, x = traced(STRAYING[name]), X.copy()
    assert_as_single_run(model, x, tmp_path, batch_size)
    x[5, 0, 0] = 1000
    with pytest.raises(gf.GraphFerryError, match=r"rows 5 to .* an index reaches another row"):
        gf.run_batches(model, x, tmp_path / "z.npz", batch_size)
    assert not (tmp_path / "z.npz").exists()


def test_state_is_refused(tmp_path):
    both = gf.trace(
        lambda x, n: {"y": x + n, "next": n + 1},
        x=gf.TensorType("float32", [None]),
        n=gf.TensorType("float32", []),
    )
    program = Program(both.program.graph, ("x",), ("y",), state={"calls": np.zeros((), "float32")})
    with pytest.raises(gf.GraphFerryError, match="updates the variable 'calls'"):
        gf.run_batches(gf.Model(program), X[:, 0, 0], tmp_path / "y.npz", 5)


@pytest.mark.parametrize("fixed", [1, 2])
def test_a_fixed_batch_size_that_fits(fixed, tmp_path):
    gf.run_batches(traced(recurrent, fixed), X[:10], tmp_path / "y.npz", fixed)
    (result,) = read_npz(tmp_path / "y.npz").values()
    np.testing.assert_allclose(result, traced(recurrent)(X[:10]), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "fixed", "batch_size", "message"),
    [
        (recurrent, 1, 5, "exactly 1 row at a time, so it needs --batch-size 1"),
        (recurrent, 4, 4, "cannot take the last 3"),
        (lambda x: ops.softmax(x, 0), 11, 11, ALONG),
        (lambda x: x[0], 1, 1, "has no batch axis"),
        (lambda x: ops.nonzero(x > 0)[None], 1, 1, "rows 1 to 1 of the input: .* cannot be joined"),
    ],
)
def test_a_fixed_batch_size_that_does_not(function, fixed, batch_size, message, tmp_path):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.run_batches(traced(function, fixed), X, tmp_path / "y.npz", batch_size)
