"""Quantised operators: near LiteRT's integer kernels, verified against them, and kept as QDQ."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph.dtypes import as_dtype
from tests.mappings.tflite.cases import RELU6, STRIDES, TANH, lstm_weights
from tests.mappings.tflite.harness import (
    Graph,
    as_graphs,
    check,
    const,
    fed,
    floats,
    ints,
    levels,
    name_of,
    op,
    out,
    reseed,
    run_litert_in_process,
    state,
    weights,
    write,
)


@pytest.fixture(autouse=True)
def _in_process(monkeypatch):
    run_litert_in_process(monkeypatch)
    reseed()


def integer_cases(dtype):
    """Each with the number of levels by which LiteRT may differ."""
    is_wide, middle = dtype == "int16", 128 * (dtype == "uint8")
    unit = 2.0 ** (1 - 8 * np.dtype(dtype).itemsize)

    def grid(reach, shift=5):
        return reach * unit, 0 if is_wide else middle + shift

    def x(*shape, reach=4.0, shift=5):
        return fed(levels(*shape or (4, 50), dtype=dtype), *grid(reach, shift))

    def y(reach, shift=-3):
        return out(dtype, *grid(reach, shift))

    def layer(shape, axis):
        if dtype == "uint8":
            scale, w = 0.004, const(levels(*shape, dtype=dtype), 0.004, 120)
        else:
            scale = floats(shape[axis], low=0.002, high=0.006)
            w = const(levels(*shape), scale, 0, axis)
        bias = ints(shape[axis], low=-999, high=999, dtype="int64" if is_wide else "int32")
        return w, const(bias, np.float32(4 * unit) * scale)

    yield op("CONV_2D", x(1, 6, 5, 3), *layer((4, 3, 2, 3), 0), to=y(8), **STRIDES, **RELU6), 1
    yield op("DEPTHWISE_CONV_2D", x(1, 6, 5, 2), *layer((1, 3, 2, 4), 3), to=y(8), **STRIDES), 1
    yield op("FULLY_CONNECTED", x(9, 8), *layer((6, 8), 0), to=y(8)), 1
    w, bias = layer((3, 3, 2, 2), 0)
    yield op("TRANSPOSE_CONV", const([1, 6, 4, 3]), w, x(1, 3, 4, 2), bias, to=y(8), **STRIDES), 1
    for name in ("ADD", "SUB", "MUL"):
        options = {} if name == "MUL" else {"pot_scale_int16": False}
        yield op(name, x(), x(reach=3, shift=-9), to=y(7), **options), 1
    zeros = const(np.zeros(1, dtype), 0.0)
    yield op("MUL", zeros, x(), to=y(4)), 1
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield op(name, x(1, 6, 5, 4), filter_height=2, filter_width=2, **STRIDES), 1
    yield op("MEAN", x(2, 3, 4, 9), const([1, 2]), to=y(3), keep_dims=True), 1
    yield op("SUM", x(9, 4), const([1]), to=y(9)), 1
    yield op("PAD", x(), const([[1, 0], [0, 2]])), 0
    yield op("TRANSPOSE", x(), const([1, 0])), 0
    yield op("CONCATENATION", x(), x()), 0
    yield op("MAXIMUM", x(), x()), 0
    yield op("RELU", x(), to=y(3)), 1
    yield op("LEAKY_RELU", x(), to=y(3), alpha=0.2), 1
    yield op("QUANTIZE", x(), to=out("int8", 0.05, 3)), 1
    yield op("QUANTIZE", 4 * floats(99), to=y(3)), 1
    yield op("DEQUANTIZE", x(), to=out()), 1e-6
    tabulated = 16 if is_wide else 1
    fraction = out(dtype, unit) if is_wide else out(dtype, unit / 2, middle - 128)
    yield op("LOGISTIC", x(), to=fraction), tabulated
    yield op("SOFTMAX", x(40, 5), to=fraction, beta=1), tabulated
    yield op("TANH", x(), to=y(1, 0)), tabulated
    resized = op("RESIZE_BILINEAR", x(1, 3, 4, 3), const([7, 6]), half_pixel_centers=True)
    yield resized, 128 if is_wide else 1
    if dtype != "uint8":
        yield op("BATCH_MATMUL", x(2, 5, 4), x(2, 4, 6), to=y(30)), 1
        yield op("ABS", x(), to=y(4)), 1
        yield op("EXP", x(), to=y(60)), tabulated
        yield op("GELU", x(), to=y(4)), tabulated
    if not is_wide:
        yield op("ARG_MAX", x(), const(1), to=out("int32"), output_type="INT32"), 0
        yield op("HARD_SWISH", x(), to=y(4)), 1
        yield op("PRELU", x(), const(levels(50, dtype=dtype), *grid(1)), to=y(4)), 1
        yield op("L2_NORMALIZATION", x(40, 5), to=y(1, 0)), 1
        yield op("LOG_SOFTMAX", x(40, 5), to=y(8, 127)), 1
        yield op("LESS", x(), x(reach=3, shift=0), to=out("bool")), 0
    if dtype == "int8":
        yield op("SQUARED_DIFFERENCE", x(), x(), to=y(32, -128)), 1
        yield (
            op("RSQRT", fed(ints(99, low=-120, high=127, dtype=dtype), 0.02, -128), to=y(2, -128)),
            1,
        )


def shuffled_case():
    x, w = fed(levels(4, 32, dtype="uint8"), 0.01, 128), levels(8, 32).view("uint8")
    inputs = x, const(w, 0.005, 128), const(ints(8, low=-999, high=999), 0.01 * 0.005)
    results = [out("int16", 2**-11), out("uint8", shape=[4, 32])]
    layer = op("FULLY_CONNECTED", *inputs, to=results, weights_format="SHUFFLED4x16INT8")
    return [Graph([layer], results[:1])], 1


def recurrent_cases():
    def matrix(*shape):
        return const(levels(*shape), 0.005)

    def sums(count, scale):
        return const(ints(count, low=-999, high=999), scale)

    x = fed(levels(2, 6, 3), 0.01, 4)
    layer = lstm_weights(3, make=matrix)
    layer[11:15] = [sums(4, 0.01 * 0.005) for _ in range(4)]
    states = state((2, 4), "int8", 2**-7, -3), state((2, 4), "int16", 2**-12)
    inner = {"intermediates": [*(out("int16", 2**-12) for _ in range(4)), out("int8", 2**-7, -3)]}
    inputs, result = [x, *layer, *states, *[None] * 4], out("int8", 2**-7, -3)
    yield op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, to=result, fields=inner, **TANH), 2
    # The converter can give the hidden value, the state and the output three different scales.
    inputs[18], result = state((2, 4), "int8", 0.007, 4), out("int8", 0.009, 9)
    yield op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, to=result, fields=inner, **TANH), 2
    layer = lstm_weights(3, projected=2, make=matrix)
    layer[11:15], layer[16] = inputs[12:16], sums(2, 0.005 * 2**-7)
    inputs = [x, *layer, state((2, 2), "int8", 0.004, 4), *inputs[19:]]
    result = out("int8", 0.004, 4)
    yield op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, to=result, fields=inner, **TANH), 2
    norms = [const(ints(4, low=9000, high=20000, dtype="int16"), 2**-14) for _ in range(4)]
    inputs = [fed(levels(2, 3), 0.01, 4), *inputs[1:20], *norms]
    inputs[12:16] = [const(ints(4, low=-(2**22), high=2**22), 2**-24) for _ in range(4)]
    yield op("LSTM", *inputs, to=result, fields=inner, **TANH), 2
    times, memory = const(levels(6, 4, dtype="int16"), 2**-15), state((2, 24), "int16", 2**-12)
    inputs = fed(levels(2, 3), 0.01, 4), matrix(6, 3), times, sums(3, 2**-27), memory
    yield op("SVDF", *inputs, to=out("int8", 0.01, 2), rank=2, fused_activation_function="RELU"), 1


def dynamic_range_cases():
    def matrix(*shape):
        return const(levels(*shape), 0.005)

    def by_channel(*shape, axis=0):
        return const(levels(*shape), floats(shape[axis], low=0.002, high=0.006), 0, axis)

    yield op("FULLY_CONNECTED", floats(5, 32), by_channel(8, 32), asymmetric_quantize_inputs=True)
    yield op("FULLY_CONNECTED", floats(5, 32), const(levels(8, 32).view("uint8"), 0.005), None)
    nibbles = ints(8, 32, low=-7, high=8).astype(as_dtype("int4"))
    yield op("FULLY_CONNECTED", floats(5, 32), const(nibbles, 0.05), weights(8))
    yield op("CONV_2D", floats(1, 6, 5, 3), by_channel(4, 3, 2, 3), weights(4), **STRIDES)
    filters = by_channel(1, 3, 2, 3, axis=3)
    yield op(
        "DEPTHWISE_CONV_2D", floats(1, 6, 5, 3), filters, weights(3), depth_multiplier=1, **STRIDES
    )
    yield op("BATCH_MATMUL", floats(2, 5, 8), matrix(8, 6))
    yield op("EMBEDDING_LOOKUP", ints(4, low=0, high=5), by_channel(5, 6), to=out())
    yield op("RNN", floats(2, 3), matrix(4, 3), matrix(4, 4), weights(4), state((2, 4)), **TANH)
    yield op("SVDF", floats(2, 3), matrix(6, 3), matrix(6, 4), weights(3), state((2, 24)), rank=2)
    for options in ({}, {"peepholes": True, "projected": 4}):
        inputs = *lstm_weights(3, make=matrix, **options), state((2, 4)), state((2, 4))
        yield op("UNIDIRECTIONAL_SEQUENCE_LSTM", floats(2, 5, 3), *inputs, **TANH)
    widen = op("DEQUANTIZE", fed(levels(5, 32), 0.007), to=out())
    yield [Graph([widen, op("FULLY_CONNECTED", *widen.outputs, matrix(8, 32))])]
    yield op("DEQUANTIZE", const(floats(40).astype("float16")), to=out())
    yield op("DEQUANTIZE", const(nibbles, floats(8, low=0.1)), to=out())


reseed()
CASES = [
    *(case for dtype in ("int8", "uint8", "int16") for case in integer_cases(dtype)),
    *recurrent_cases(),
    *((case, 0.03) for case in dynamic_range_cases()),
    shuffled_case(),
]


@pytest.mark.parametrize(("case", "allowed"), CASES, ids=[name_of(case) for case, _ in CASES])
def test_an_operator_is_near_its_integer_kernel_and_is_verified(case, allowed, tmp_path):
    path, feeds = check(tmp_path, case, allowed)
    report = gf.verify(path, feeds)
    assert report.ok, report


def network(dtype="int8"):
    scale = floats(8, low=0.002, high=0.006)
    w, bias = const(levels(8, 3, 3, 3), scale), const(ints(8, low=-999, high=999), 0.02 * scale)
    x, hidden = fed(levels(1, 8, 8, 3), 0.02, 3), out(dtype, 0.03, -9, name="hidden")
    return [
        Graph(
            [
                op("CONV_2D", x, w, bias, to=hidden, **STRIDES),
                op("HARD_SWISH", hidden, to=(swish := out(dtype, 0.02, -100, name="swish"))),
                op("FULLY_CONNECTED", swish, const(levels(5, 64), 0.002), to=out(dtype, 0.03, 0)),
            ]
        )
    ]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: ops.hard_swish(x) + 0.04,
        lambda x: ops.hard_swish(x) * 1.04,
        ops.silu,
    ],
    ids=["two levels", "four percent", "another function"],
)
def test_verify_finds_a_fault_among_integers(fault, tmp_path):
    path = write(tmp_path, network())
    assert gf.verify(path).ok
    report = gf.verify(path, overrides={"HARD_SWISH": fault})
    assert [tensor.node for tensor in report.tensors if not tensor.ok] == ["swish"]


def test_verify_finds_a_fault_in_a_dynamic_range_layer(tmp_path):
    path = write(tmp_path, next(dynamic_range_cases()))
    report = gf.verify(
        path, overrides={"FULLY_CONNECTED": lambda x, w: x @ ops.transpose(w, (1, 0)) * 1.05}
    )
    assert not report.tensors[0].ok


@pytest.mark.parametrize("opset", [None, 21])
def test_int8_stays_int8_in_onnx(opset, tmp_path):
    model = gf.load(write(tmp_path, graphs := network()))
    model.save(path := tmp_path / "model.onnx", opset=opset)
    graph, feeds = onnx.load(path).graph, as_graphs(graphs)[0].feeds
    large = {t.data_type for t in graph.initializer if np.prod(t.dims) > 8}
    assert large == {onnx.TensorProto.INT8}
    makers = {y: node.op_type for node in graph.node for y in node.output}
    layers = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    assert [makers[x] for node in layers for x in node.input] == ["DequantizeLinear"] * 5
    (theirs,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(theirs * 1.0, *model.run(feeds).values(), atol=1)


def test_a_conversion_is_followed_through_tensors_that_are_a_level_apart(tmp_path):
    x = fed(levels(1, 8, 8, 8), 0.02, 3)
    layers = []
    for _ in range(4):
        # A quarter of these averages are ties, which LiteRT rounds away from zero.
        layers.append(op("AVERAGE_POOL_2D", x, filter_height=2, filter_width=2, **STRIDES))
        layers.append(op("TRANSPOSE", *layers[-1].outputs, const([0, 3, 1, 2])))
        (x,) = layers[-1].outputs
    model = gf.load(path := write(tmp_path, [Graph(layers)]))
    model.save(tmp_path / "model.onnx")
    report = gf.verify(path, Graph(layers).feeds, against=tmp_path / "model.onnx")
    assert report.ok, report
    assert all(tensor.note.startswith("matches") for tensor in report.tensors)


def test_a_dynamic_range_conversion_is_held_to_float_rounding(tmp_path):
    """Though LiteRT's own result is further away than the fault."""
    x, layers = fed(floats(4, 32)), []
    for _ in range(3):
        layers.append(op("FULLY_CONNECTED", x, const(levels(32, 32), 0.003), None))
        layers.append(op("TANH", *layers[-1].outputs))
        (x,) = layers[-1].outputs
    path, other = write(tmp_path, [graph := Graph(layers)]), tmp_path / "model.onnx"
    gf.load(path).save(other)
    assert gf.verify(path, graph.feeds, against=other).ok
    first = graph.name(layers[1].outputs[0])
    gf.load(path, overrides={first: lambda x: ops.tanh(x) * 1.002}).save(other)
    assert not gf.verify(path, graph.feeds, against=other).ok


def test_weights_may_be_quantised_by_blocks(tmp_path):
    w, scales, x = levels(3, 8), floats(3, 2).astype("float16"), floats(2, 8)
    details = {"scales": 3, "zero_points": -1, "block_size": 4}
    blocks = {"details_type": "BlockwiseQuantization", "details": details}
    layer = op("FULLY_CONNECTED", x, const(w, quantization=blocks))
    path = write(tmp_path, [Graph([layer, op("ABS", const(scales))], layer.outputs)])
    expected = x @ (w * scales.astype("float32").repeat(4, 1)).T
    np.testing.assert_allclose(gf.load(path)(x), expected, 1e-5)
