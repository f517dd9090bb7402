import numpy as np
import pytest
from onnx import helper

import graphferry as gf
from graphferry import ops
from graphferry.passes.lowering import lower
from graphferry.passes.transposes import sink_transposes
from tests.arrays import floats, ints
from tests.mappings.onnx.harness import check, check_nodes, const, make_model


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
        {"auto_pad": "VALID", "kernel_shape": [2, 3]},
        {"pads": [0, 1, 2, 3], "dilations": [2, 1]},
    ],
)
def test_grouped_convolutions(attrs):
    x, w = floats(2, 4, 5, 6), floats(4, 2, 2, 3)
    for op_type in ("Conv", "ConvTranspose"):
        needs_rank = "kernel_shape" not in attrs
        check(op_type, x, w, floats(4), opset=11, needs_rank=needs_rank, group=2, **attrs)


@pytest.mark.parametrize(
    "attrs",
    [
        {"output_padding": [1], "pads": [2, 1]},
        {"output_padding": [1], "auto_pad": "SAME_UPPER"},
        {"output_padding": [1], "auto_pad": "SAME_LOWER"},
        {"output_shape": [8]},
        {"output_shape": [8], "auto_pad": "SAME_UPPER"},
        {"output_shape": [10], "output_padding": [1]},
        {"output_shape": [12]},
    ],
)
def test_transposed_sizes(attrs):
    check("ConvTranspose", floats(2, 2, 5), floats(2, 3, 3), opset=11, strides=[2], **attrs)


def test_a_filter_must_match_kernel_shape():
    with pytest.raises(gf.GraphFerryError, match="shape"):
        check("Conv", floats(1, 1, 4), floats(1, 1, 2), opset=11, kernel_shape=[3], expected=[])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_convolutions_are_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    x, w = (ints(*shape, dtype=dtype, low=low, high=high) for shape in [(2, 8, 9, 9), (3, 8, 3, 3)])
    zero, scales = dtype(low + 121), floats(3, low=0.01, high=0.02)
    check("ConvInteger", x, w, zero, zero, opset=10, pads=[1, 0, 2, 1])
    inputs = x, np.float32(0.02), zero, w, scales, np.full(3, zero), np.float32(0.2), zero
    check("QLinearConv", *inputs, ints(3, low=-999, high=999), opset=10, pads=[1, 1, 1, 1])


def test_deformable_convolution_with_groups():
    x, w, offsets = floats(2, 12, 5, 6), floats(4, 6, 2, 3), floats(2, 36, 3, 3)
    attrs = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [1, 2], "offset_group": 3}
    check("DeformConv", x, w, offsets, floats(4), floats(2, 18, 3, 3), opset=19, group=2, **attrs)


def test_col2im_with_several_images_and_channels():
    shapes = const([4, 5]), const([2, 3])
    check("Col2Im", floats(2, 18, 8), *shapes, opset=18, strides=[1, 2], pads=[1, 0, 0, 1])


@pytest.mark.parametrize("shapes", ["static", "unknown sizes"])
def test_a_network_changes_layout_only_at_its_ends(shapes):
    node, same = helper.make_node, {"pads": [1, 1, 1, 1]}
    nodes = [
        node("Conv", ["x", "w1", "b"], ["a"], **same),
        node("BatchNormalization", ["a", "b", "b", "b", "variance"], ["normal"]),
        node("Relu", ["normal"], ["r"]),
        node("Conv", ["r", "w2"], ["c"], **same),
        node("Add", ["c", "r"], ["sum"]),
        node("GlobalAveragePool", ["sum"], ["gate"]),
        node("Mul", ["sum", "gate"], ["gated"]),
        node("MaxPool", ["gated"], ["small"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Resize", ["small", "", "scales"], ["large"]),
        node("Concat", ["large", "r"], ["both"], axis=1),
        node("AveragePool", ["both"], ["y"], kernel_shape=[2, 2]),
    ]
    constants = {
        "w1": floats(4, 3, 3, 3),
        "w2": floats(4, 4, 3, 3),
        "b": floats(4),
        "variance": floats(4, low=1),
        "scales": np.float32([1, 1, 2, 2]),
    }
    feeds = {"x": floats(2, 3, 6, 8)}
    check_nodes(nodes, feeds, ["y"], 17, tolerance=1e-3, needs_rank=False, constants=constants)
    graph = gf.load(make_model(nodes, feeds, ["y"], 17, shapes, constants)).program.graph
    assert any(node.op is ops.resize for node in graph.nodes)
    assert sum(node.op is ops.transpose for node in lower(sink_transposes(graph)).nodes) <= 2
