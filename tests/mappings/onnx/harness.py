"""Small ONNX models, run in onnxruntime and in graphferry, for what ONNX's node tests miss.

    check("Softmax", floats(2, 3, 4), opset=11, axis=1)
    check("Pad", floats(2, 3), const([0, 1, 0, 1]), None, const([1]), opset=18)
    check("Split", floats(4), outputs=2, opset=13)

An array is fed, a `const` is an initialiser, and `None` is an omitted input. As with TensorFlow's
cases, each model is imported with known shapes, unknown sizes and unknown ranks, and only the last
may be refused: for the operators in `NEED_RANKS`, unless `needs_rank` says otherwise for one form.
Give `expected` where onnxruntime lacks the kernel or departs from the specification.
"""

import dataclasses

import onnx
import onnxruntime
from onnx import helper, numpy_helper

import graphferry as gf
from graphferry.graph.dtypes import as_array, as_text
from graphferry.graph.types import compatible
from tests.arrays import SHAPES, assert_close, declared_shape
from tests.refusals import NEEDS_RANK, refused

NEED_RANKS = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LRN"),
    *("Resize", "Upsample", "GridSample", "DFT", "STFT", "RotaryEmbedding"),
    *("QuantizeLinear", "DequantizeLinear", "MatMulInteger", "QLinearMatMul"),
    "ArrayFeatureExtractor",
}
"""Operators that are refused where the ranks of their inputs are unknown."""

onnxruntime.set_default_logger_severity(4)


@dataclasses.dataclass
class const:
    data: object


def make_model(
    nodes, feeds, outputs, opset, shapes="static", constants=None, domains=None, **fields
):
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), declared_shape(x, shapes)
        )
        for name, x in feeds.items()
    ]
    initializers = [
        numpy_helper.from_array(as_array(x), name) for name, x in (constants or {}).items()
    ]
    graph = helper.make_graph(
        nodes, "case", inputs, [onnx.ValueInfoProto(name=y) for y in outputs], initializers
    )
    opsets = [helper.make_opsetid(*pair) for pair in {"": opset, **(domains or {})}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **fields)


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {name: as_text(x) for name, x in feeds.items()})


def assert_same(got, want, tolerance=None):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert_close(got, as_array(want), tolerance)


def check_nodes(
    nodes, feeds, outputs, opset, expected=None, tolerance=None, needs_rank=None, **settings
):
    feeds = {name: as_array(x) for name, x in feeds.items()}
    if expected is None:
        expected = run_onnxruntime(make_model(nodes, feeds, outputs, opset, **settings), feeds)
    if needs_rank is None:
        needs_rank = any(node.op_type in NEED_RANKS for node in nodes)
    for shapes in SHAPES:
        source = make_model(nodes, feeds, outputs, opset, shapes, **settings)
        if needs_rank and shapes == "unknown rank":
            with refused(NEEDS_RANK):
                gf.load(source)
            continue
        model = gf.load(source)
        results = list(model.run(feeds).values())
        assert_same(results, list(expected), tolerance)
        for type, result in zip(model.outputs.values(), results, strict=True):
            if isinstance(type, gf.TensorType):
                assert compatible(type.shape, result.shape), f"inferred {type} with {shapes}"


def check(
    op_type,
    /,
    *inputs,
    opset,
    outputs=1,
    expected=None,
    tolerance=None,
    domain=None,
    needs_rank=None,
    **attrs,
):
    """One node. `domain` is a (name, version) pair; `expected` is a list with each output."""
    names = ["" if x is None else f"in{position}" for position, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    constants = {name: x.data for name, x in given.items() if isinstance(x, const)}
    feeds = {name: x for name, x in given.items() if name not in constants}
    results = [f"out{position}" for position in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain and domain[0], **attrs)
    domains = dict([domain]) if domain else None
    check_nodes(
        [node],
        feeds,
        results,
        opset,
        expected,
        tolerance,
        needs_rank,
        constants=constants,
        domains=domains,
    )
