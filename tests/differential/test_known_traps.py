"""Graphs that a rewrite of ours, or a runtime's optimiser, is apt to get wrong."""

import numpy as np
import onnx
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import TensorType
from graphferry.passes.lowering import simplify
from tests.arrays import floats, ints
from tests.differential.runners import RUNNERS, assert_agrees

MAGIC = np.float32(1.5 * 2**23)
ONES, IMAGE = np.ones((1, 8, 8, 1), "float32"), floats(2, 4, 4, 2)
PIXELS = ints(2, 20, 20, 1, low=0, high=256, dtype="float32")
ROWS, WHOLE_WEIGHTS = ints(200, 16, dtype="float32"), ints(16, 40, dtype="float32")


def box(x, size):
    return ops.conv(x, np.ones((size, size, 1, 1), "float32"))


def biased(x):
    return ops.conv(x, floats(2, 2, 2, 3)) + floats(3)


def near_gelu(x):
    y = x @ floats(16, 4) / 8 + floats(4)
    return (ops.erf(y * 0.7) + 1) * 0.5 * y


def in_float16(x):
    y = ops.cast(x, "float16") @ WHOLE_WEIGHTS.astype("float16")
    return ops.cast(y * np.float16(0.1) + np.float16(1536) + np.float16(-1536), "int32")


def fourth_moment_norm(x):
    centred = x - ops.reduce_mean(x, [3], keepdims=True)
    spread = ops.sqrt(ops.reduce_mean(centred**4, [3], keepdims=True) + 0.1)
    return centred / spread * floats(2) + floats(2)


TRAPS = {
    "box filter": (lambda x: ops.cast(box(x, 3) / 9, "uint8"), PIXELS),
    "float64 factor that is 1 in float32": (
        lambda x: ops.floor(x * (1 - 1e-10)),
        ROWS.astype("float64"),
    ),
    "float64 offset that is 0 in float32": (lambda x: ops.log(1e-60 + x), np.float64([0, 1, 2])),
    "erosion": (lambda x: ops.equal(box(x, 7) / 49, 1), ONES),
    "quantiser": (lambda x: ops.rint(x @ WHOLE_WEIGHTS / 6), ROWS),
    "scale before a product": (lambda x: ops.floor(x / 3 @ np.eye(16, dtype="float32") * 3), ROWS),
    "two offsets": (lambda x: ops.floor(x @ WHOLE_WEIGHTS + 0.3 + 0.7), ROWS),
    "offset after a residual": (lambda x: ops.floor(x @ WHOLE_WEIGHTS + x[:, :1] / 10 + 0.7), ROWS),
    "magic number": (lambda x: x @ floats(16, 4) + floats(4) + MAGIC - MAGIC, floats(5, 16)),
    "magic number as a bias": (lambda x: x @ floats(300, 40) + MAGIC - MAGIC, floats(5, 300)),
    "magic number in float16": (in_float16, ROWS),
    "through a pool": (lambda x: ops.floor(ops.max_pool(box(x, 7) / 49, [2, 2])), ONES),
    "out of a branch": (
        lambda x: ops.floor(ops.cond(x[0, 0, 0, 0] > 0, lambda: [x / 41], lambda: [x])[0]),
        ONES * 41,
    ),
    "into the next step": (
        lambda x: ops.repeat(2, lambda i, y, _: [y / 41, ops.floor(y)], [x, x])[1],
        ONES * 41,
    ),
    "weights that would underflow": (
        lambda x: x @ (floats(16, 4) * 1e-25) * 1e-25 * 1e25,
        ROWS * 1e25,
    ),
    "weights that would overflow": (
        lambda x: x @ np.float32([[0.3, 0.7], [-0.3, -0.7]]) * 1e38,
        np.float32([[256, 256], [1, 0]]),
    ),
    "bias, then offsets": (lambda x: (biased(x) + floats(3, 3, 1) - 1) * 3 + floats(3), IMAGE),
    "maximum with a multiple": (lambda x: ops.maximum(y := biased(x), y * 2), IMAGE),
    "maximum with a quotient": (lambda x: ops.maximum(y := biased(x), y / 0.5), IMAGE),
    "nearly GELU": (near_gelu, ROWS),
    "nearly hard-swish": (lambda x: ops.relu6((y := biased(x)) + 3) * 0.17 * y, IMAGE),
    "padded volume": (
        lambda x: ops.conv(x, floats(3, 3, 3, 2, 3), strides=2, padding=[(1, 1)] * 3),
        floats(1, 6, 6, 6, 2),
    ),
    "padded channels": (
        lambda x: ops.conv(ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 1]], 0), floats(3, 3, 3, 4)),
        IMAGE,
    ),
    "zeros around a max pool": (
        lambda x: ops.max_pool(ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], 0), [2, 2]),
        -abs(IMAGE),
    ),
    "a term that stretches a scaled product": (
        lambda x: x[:1] @ ops.matrix_transpose(x[:1]) * 0.5 + x[:, :1, :, :1],
        IMAGE,
    ),
    "a bias of a higher rank": (lambda x: x @ floats(16, 3) + floats(1, 1, 3), ROWS),
    "maximum of roots": (lambda x: ops.reduce_max(ops.sqrt(x), -1), IMAGE),
    "logarithm of a softmax": (lambda x: ops.log(ops.softmax(x)), np.float32([[0, 1, -300]])),
    "nearly a layer norm": (fourth_moment_norm, IMAGE),
    "integer reciprocal": (lambda x: 1 / x * (x * 3), ints(8, low=1)),
    "factors that would overflow": (lambda x: x * 1e30 * 1e30 * 1e-20, IMAGE * 1e-35),
    "a divisor without a reciprocal": (lambda x: x / 3e38, IMAGE * 1e38),
    "scaled einsum": (
        lambda x: ops.floor(ops.einsum(x, WHOLE_WEIGHTS, equation="ab,bc->ac") / 41 * 41),
        ROWS,
    ),
    "ND4J's every axis": (
        lambda x: ops.count_nonzero(ops.transpose(x, [0, 3, 1, 2]), 2**31 - 1),
        IMAGE,
    ),
    "empty batch": (
        lambda x: ops.reduce_mean(ops.relu(biased(x)), (1, 2)) @ floats(3, 4),
        IMAGE[:0],
    ),
}
LEFT_TO_THE_RUNTIME = {("maximum of roots", "onnx"), ("maximum of roots", "tflite")}
"""Neither format says whether a NaN wins, so these get inputs that give none."""


def model_of(function, x):
    return gf.trace(lambda x: {"y": function(x)}, x=TensorType(x.dtype, [None, *x.shape[1:]]))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", TRAPS)
def test_a_trap(name, runner, tmp_path):
    function, x = TRAPS[name]
    if (name, runner) in LEFT_TO_THE_RUNTIME:
        x = abs(x)
    assert_agrees(runner, model_of(function, x), [{"x": x}], tmp_path)


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_mean_of_ones_is_exactly_one_as_an_output(runner, tmp_path):
    ((y,),) = RUNNERS[runner](model_of(lambda x: box(x, 7) / 49, ONES), [{"x": ONES}], tmp_path)
    np.testing.assert_array_equal(y, ONES[:, :2, :2])


@pytest.mark.parametrize("activation", [ops.relu, ops.leaky_relu, ops.elu, ops.selu, ops.gelu])
def test_batch_norms_are_folded_in_a_network_that_ends_in_argmax(activation):
    def network(x):
        gamma = np.float32([1.3, 0, 1e-35])
        x = activation(ops.batch_norm(biased(x), floats(3), abs(floats(3)), gamma, floats(3)))
        return ops.argmax(ops.reduce_mean(x, (1, 2)) @ floats(3, 5), -1)

    graph = simplify(model_of(network, IMAGE).program.graph)
    (conv,) = (node for node in graph.nodes if node.op is ops.conv)
    assert not conv.inputs[1].known[..., 1].any()
    assert ops.subtract not in [node.op for node in graph.nodes]


@pytest.mark.parametrize("activation", [ops.relu, ops.relu6, ops.leaky_relu])
def test_batch_norms_are_folded_in_a_gradient(activation):
    def network(x):
        return activation(
            ops.batch_norm(biased(x), floats(3), abs(floats(3)), floats(3), floats(3))
        )

    model = gf.trace(network, x=TensorType("float32", IMAGE.shape))
    graph = simplify(gf.grad(model).program.graph)
    assert ops.subtract not in [node.op for node in graph.nodes]


@pytest.mark.parametrize("runner", [name for name in RUNNERS if name != "tflite"])
def test_rounding_is_kept_at_an_open_rank(runner, tmp_path):
    model = gf.trace(lambda x: {"y": ops.floor(x / 41 * 41 + 0.3 + 0.7)}, x=TensorType("float32"))
    assert_agrees(runner, model, [{"x": ROWS}], tmp_path)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("sizes", "shape"), [("", (3,)), ("[1]", (3, 1))])
def test_a_loops_counter_has_its_declared_rank(runner, sizes, shape, tmp_path):
    text = f"""
    <ir_version: 8, opset_import: ["" : 18]>
    counting (int64 n) => (int64{list(shape)} steps) {{
        steps = Loop (n, "") <body = step (int64{sizes} i, bool{sizes} going)
                => (bool{sizes} again, int64{sizes} number) {{
            again = Identity (going)
            number = Identity (i)
        }}>
    }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "source.onnx")
    model = gf.load(tmp_path / "source.onnx")
    ((steps,),) = RUNNERS[runner](model, [{"n": np.array(3)}], tmp_path)
    np.testing.assert_array_equal(steps, np.arange(3).reshape(shape), strict=True)


@pytest.mark.parametrize("shape", [(), None])
def test_a_resize_in_a_loop_to_computed_sizes_is_valid_onnx(shape, tmp_path):
    def pyramid(x, factor):
        def step(i, scale, total):
            size = ops.expand_dims(ops.cast(scale * 4, "int64"), 0)
            resized = ops.resize(x, ops.concat(size, size), (1, 2))
            return [scale * factor, total + ops.reduce_mean(resized)]

        return {"y": ops.repeat(2, step, [factor, 0.0])[1]}

    types = {"x": TensorType("float32", IMAGE.shape), "factor": TensorType("float32", shape)}
    feeds = [{"x": IMAGE, "factor": np.array(1.5, "float32")}]
    assert_agrees("onnx", gf.trace(pyramid, **types), feeds, tmp_path)
