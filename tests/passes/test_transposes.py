import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.ops.rules import floats
from graphferry.passes.lowering import lower
from graphferry.passes.transposes import sink_transposes


def channels_first_conv(x):
    channels = x.dims[1]
    w = ops.constant(floats(3, 3, channels, channels), name="w")
    return ops.move_axis(ops.conv(ops.move_axis(x, 1, -1), w, padding="same_upper"), -1, 1)


def sunk(function, shape=(None, 3, None, None)):
    """The graph after the pass, checked to compute the same."""
    graph = gf.trace(function, x=gf.TensorType("float64", shape)).program.graph
    result, x = sink_transposes(graph), floats(2, 3, 4, 5)
    for got, expected in zip(Runner(lower(result))(x), Runner(lower(graph))(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, strict=True)
    return result


def transposes(graph):
    return sum(node.op is ops.transpose for node in lower(graph).walk())


def weight(*shape):
    return ops.constant(floats(*shape, low=0.5), name="weight")


BETWEEN = {
    "activations": lambda y, x: ops.relu6(ops.elu(ops.tanh(y))),
    "bias": lambda y, x: y + weight(3, 1, 1),
    "computed bias": lambda y, x: ops.expand_dims(ops.sqrt(weight(3)), (0, 2, 3)) * y,
    "batch norm": lambda y, x: ops.batch_norm(y, *(weight(3, 1, 1) for _ in range(4))),
    "residual": lambda y, x: y + channels_first_conv(y),
    "residual from the input": lambda y, x: x + y,
    "select": lambda y, x: ops.select(y > 0, y, 0.5),
    "gate": lambda y, x: y * ops.sigmoid(ops.reduce_mean(y, (2, -1), keepdims=True)),
    "pad": lambda y, x: ops.pad(y, [[0, 0], [0, 1], [1, 2], [3, 0]], 0, "reflect"),
    "tile": lambda y, x: ops.tile(y, [1, 2, 1, 3]),
    "concat": lambda y, x: ops.concat(y, x, -y, axis=1),
    "slice": lambda y, x: y[:, 1:, ..., ::2],
    "softmax": lambda y, x: ops.softmax(y, -3),
    "shape": lambda y, x: y * ops.cast(ops.size_of(y, 2), y.dtype),
    "ensure shape": lambda y, x: ops.ensure_shape(y, (2, 3, 4, None)),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_only_the_transposes_at_the_edges_stay(between):
    graph = sunk(lambda x: channels_first_conv(between(channels_first_conv(x), x)))
    assert transposes(graph) == 2


@pytest.mark.parametrize(("axes", "left"), [((2, 3), 1), (1, 1), (None, 1), (0, 2), (-1, 2)])
def test_a_reduction_takes_up_what_it_can_of_a_transpose(axes, left):
    assert transposes(sunk(lambda x: ops.reduce_max(channels_first_conv(x), axes))) == left


@pytest.mark.parametrize(
    "after",
    [
        lambda y: ops.lrn(y, 3),
        lambda y: ops.layer_norm(y, weight(5), weight(5)),
        lambda y: y + weight(2, 1, 1, 1, 5),
        lambda y: y * weight(4, 5),
        lambda y: y + ops.reduce_sum(y, 0),
        lambda y: y[:, :, :3] + ops.transpose(y[:, :, :3], (0, 2, 1, 3)),
        lambda y: ops.cond(ops.reduce_sum(y) > 0, lambda: [ops.relu(y)], lambda: [y * 2])[0],
    ],
)
def test_results_hold_where_layout_matters(after):
    graph = sunk(lambda x: after(channels_first_conv(x)), (2, 3, 4, 5))
    assert transposes(graph) >= 2


def test_no_transpose_is_added_to_a_full_size_operand():
    graph = sunk(lambda x: channels_first_conv(x) + ops.exp(x))
    assert transposes(graph) == 2
