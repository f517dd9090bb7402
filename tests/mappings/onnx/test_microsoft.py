"""onnxruntime's own operators, but for attention, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import graphferry as gf
from tests.arrays import bools, floats, ints
from tests.mappings.onnx.harness import check, check_nodes, const, make_model, run_onnxruntime

MICROSOFT = ("com.microsoft", 1)


def contrib(op_type, *inputs, needs_rank=False, **settings):
    check(op_type, *inputs, opset=21, domain=MICROSOFT, needs_rank=needs_rank, **settings)


def oracle(op_type, *arrays, domain="com.microsoft", **attrs):
    """One output of onnxruntime, for the operators that it has only on GPUs to be compared with."""
    feeds = {f"x{position}": x for position, x in enumerate(arrays)}
    node = helper.make_node(op_type, list(feeds), ["y"], domain=domain, **attrs)
    return run_onnxruntime(make_model([node], feeds, ["y"], 21, domains=dict([MICROSOFT])), feeds)[
        0
    ]


def levels(*shape, dtype=np.uint8, seed=0):
    """int8 stays within 7 bits, where onnxruntime's products cannot saturate."""
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return ints(*shape, dtype=dtype, low=low, high=high, seed=seed)


def scales(*shape, seed=0):
    return floats(*shape, low=0.01, high=0.05, seed=seed)


def grid(dtype=np.uint8, seed=0):
    """A scale and a zero point."""
    return const(scales(seed=seed)), const(levels(dtype=dtype, seed=seed))


def test_activations():
    x, bias = floats(2, 3, 4), floats(4)
    contrib("Gelu", x)
    contrib("BiasGelu", x, bias)
    contrib("FastGelu", x)
    contrib("FastGelu", x, bias)
    contrib("QuickGelu", x)
    contrib("QuickGelu", x, alpha=1.0)
    contrib("BiasAdd", x, bias, x, expected=[2 * x + bias])
    w = floats(4, 4)
    contrib("GemmFastGelu", x, w, bias, expected=[oracle("FastGelu", x @ w, bias)])
    linear, gate = np.split(x + bias, 2, -1)
    contrib("BiasSplitGelu", x, bias, expected=[linear * oracle("Gelu", gate)])


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    attrs = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    inputs = floats(1, 4, 4, 5), const(floats(2, 2, 3, 3)), floats(2), floats(1, 2, 4, 5)
    contrib("FusedConv", *inputs, group=2, pads=[1] * 4, **attrs)


def test_nhwc_conv():
    x, w = floats(1, 4, 5, 2), floats(3, 2, 3, 2)
    y = oracle("Conv", *(np.moveaxis(each, -1, 1).copy() for each in (x, w)), domain="")
    contrib("NhwcConv", x, w, expected=[np.moveaxis(y, 1, -1)], needs_rank=True)


@pytest.mark.parametrize(
    "attrs",
    [
        {"activation": "Softsign", "alpha": 0.5, "beta": 2.0},
        {"activation": "Elu", "activation_alpha": 0.5},
        {"activation": "Selu", "activation_alpha": 0.5, "activation_gamma": 2.0},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "ParametricSoftplus", "activation_alpha": 0.3, "activation_beta": 0.4},
    ],
)
def test_fused_gemm(attrs):
    contrib("FusedGemm", floats(4, 2), floats(3, 4), floats(3), transA=1, transB=1, **attrs)


def test_fused_matmul():
    contrib("FusedMatMul", floats(2, 3, 4), floats(4, 5), alpha=0.5)
    contrib("FusedMatMul", floats(4), floats(2, 5, 4), transA=1, transB=1, needs_rank=True)
    swaps = {"transBatchA": 1, "transBatchB": 1, "transA": 1}
    contrib("FusedMatMul", floats(4, 2, 6, 3), floats(4, 2, 6, 5), **swaps, needs_rank=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("op_type", "count"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_skip_norms(op_type, count, dtype):
    x, skip = floats(2, 3, 4, dtype=dtype), floats(3, 4, dtype=dtype)
    vectors = [floats(4, dtype=dtype, seed=seed) for seed in range(count)]
    contrib(op_type, x, x[::-1], vectors[0])
    contrib(op_type, x, skip, *vectors, epsilon=0.1, outputs=4)


def test_early_norms_in_the_default_domain():
    x, scale = floats(2, 3, 4), floats(3, 4)
    check("LayerNormalization", x, scale[0], scale[1], opset=12, needs_rank=False)
    check("LayerNormalization", x, scale, opset=12, axis=1, epsilon=0.1, outputs=3)
    check("SimplifiedLayerNormalization", x, scale[0], opset=14)
    check("SimplifiedLayerNormalization", x, scale, opset=21, axis=-2, epsilon=0.1)
    check("SimplifiedLayerNormalization", x, scale[0], opset=21, outputs=2)


def test_embed_layer_norm():
    ids, segments, places = (ints(2, 3, low=0, high=high) for high in (7, 2, 5))
    tables, norm = [floats(rows, 4) for rows in (7, 5, 2)], [floats(4), floats(4, seed=1)]
    mask = np.int32([[1, 1, 0], [1, 0, 0]])
    contrib("EmbedLayerNormalization", ids, segments, *tables, *norm, mask, outputs=3)
    contrib(
        "EmbedLayerNormalization", ids, None, *tables[:2], None, *norm, None, places[:1], outputs=2
    )
    packed = [levels(rows, 4) for rows in (7, 5, 2)] + [levels(4), levels(4, seed=1)]
    grids = [x for each in zip(*(grid(seed=seed) for seed in range(5)), strict=True) for x in each]
    contrib("QEmbedLayerNormalization", ids, segments, *packed, mask, *grids, outputs=2)


def test_group_norms():
    x, scale, offset, skip = floats(2, 6, 3, 2), floats(6), floats(6, seed=1), floats(2, 6)
    y = oracle("GroupNormalization", x, scale, offset, domain="", num_groups=2)
    contrib("GroupNorm", x, scale, offset, groups=2, activation=0, channels_last=0, expected=[y])
    last, y = np.moveaxis(x, 1, -1), np.moveaxis(y / (1 + np.exp(-y)), 1, -1)
    inputs = last - skip[:, None, None] - scale, scale, offset, skip, scale
    settings = {"outputs": 2, "expected": [y, last], "needs_rank": True}
    contrib("SkipGroupNorm", *inputs, groups=2, activation=1, **settings)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_elementwise(dtype):
    a, b = levels(2, 3, 4, dtype=dtype), levels(3, 1, dtype=dtype)
    first, second, result = (grid(dtype, seed) for seed in range(3))
    contrib("QLinearAdd", a, *first, b, *second, *result)
    contrib("QLinearMul", a, *first, b, *second, result[0])
    contrib("QLinearSigmoid", a, *first, *result)
    contrib("QLinearLeakyRelu", a, *first, *result, alpha=0.3)
    contrib("QLinearWhere", bools(4), a, *first, b, *second, *result)
    contrib("QLinearConcat", *result, a, *first, a[:, :1], *second, axis=-2)


@pytest.mark.parametrize(("dtype", "opset"), [(np.uint8, 12), (np.int8, 13)])
def test_quantized_softmax(dtype, opset):
    constants = {
        "s": scales(),
        "z": dtype(3),
        "ys": np.float32(1 / 200.7),
        "yz": dtype(np.iinfo(dtype).min),
    }
    node = helper.make_node(
        "QLinearSoftmax", ["x", *constants], ["y"], domain="com.microsoft", opset=opset, axis=1
    )
    feeds = {"x": levels(2, 3, 4, dtype=dtype)}
    check_nodes([node], feeds, ["y"], 21, constants=constants, domains=dict([MICROSOFT]))


@pytest.mark.parametrize("dtype", [np.int16, np.uint8])
def test_quantize_and_dequantize(dtype):
    parameters = const(scales(3)), const(ints(3, dtype=dtype, low=0))
    contrib("QuantizeLinear", floats(2, 3, 4), *parameters, needs_rank=True)
    contrib(
        "DequantizeLinear", ints(2, 3, dtype=dtype, low=0), *parameters, axis=-1, needs_rank=True
    )


@pytest.mark.parametrize("channels_last", [0, 1])
def test_quantized_images(channels_last):
    x, grids = levels(1, 4, 5, 4), [*grid(), *grid(seed=1)]
    layout = {"channels_last": channels_last, "needs_rank": True}
    contrib("QLinearGlobalAveragePool", x, *grids, **layout)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    layout["needs_rank"] = bool(channels_last)
    contrib("QLinearAveragePool", x, *grids, **window, count_include_pad=channels_last, **layout)
    w = const(levels(6, 2, 3, 2)), const(scales(6) / 9), const(np.uint8(120))
    contrib("QLinearConv", x, *grids[:2], *w, *grids[2:], ints(6), group=2, **window, **layout)
    contrib("NhwcMaxPool", x, **window, ceil_mode=channels_last)


def test_quantized_mean():
    one, zero = const(np.float32(1)), const(np.uint8(0))
    x, expected = np.uint8([[1, 2, 7], [9, 9, 8]]), [np.uint8([3, 9])]
    contrib("QLinearReduceMean", x, one, zero, one, zero, axes=[1], keepdims=0, expected=expected)


def test_quantized_products():
    a, b, bias = levels(2, 3, 4), const(levels(4, 5, dtype=np.int8)), floats(5)
    columns = const(scales(5)), const(ints(5, dtype=np.int8))
    a_scale, a_zero = grid()
    contrib("QGemm", a[0], *grid(), b, *columns, ints(5, high=900), alpha=0.5)
    result = const(np.float32(0.3)), a_zero
    contrib(
        "QGemm", a[0].T, *grid(), levels(5, 4), *grid(seed=1), None, *result, transA=1, transB=1
    )
    contrib("MatMulIntegerToFloat", a, b, a_scale, columns[0], a_zero, columns[1], bias)
    contrib("MatMulIntegerToFloat", a, b, a_scale, a_scale)
    contrib("DynamicQuantizeMatMul", floats(2, 3, 4), b, *columns, bias)
    contrib("DynamicQuantizeMatMul", floats(4), b, a_scale)
    contrib("MatMulInteger16", *(ints(3, 3, dtype=np.int16, high=9999, seed=n) for n in (0, 1)))


@pytest.mark.parametrize(("direction", "per_column"), [("forward", 0), ("bidirectional", 1)])
def test_dynamically_quantized_lstm(direction, per_column):
    count = 1 + (direction == "bidirectional")
    w, r = (const(levels(count, rows, 12, dtype=np.int8)) for rows in (4, 3))
    shape = (count, 12) if per_column else (count,)
    grids = [
        const(x) for n in (0, 1) for x in (scales(*shape, seed=n) / 3, np.zeros(shape, np.int8))
    ]
    state = [floats(count, 2, 3, seed=seed) for seed in (0, 1)]
    inputs = floats(3, 2, 4), w, r, floats(count, 24), None, *state, floats(count, 9), *grids
    contrib("DynamicQuantizeLSTM", *inputs, hidden_size=3, direction=direction, outputs=3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["absent", "packed"])
@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_matmul_n_bits(bits, zeros, accuracy_level):
    w, zeros = (
        const(levels(5, 3, 4 * bits)),
        {"packed": const(levels(5, -(-3 * bits // 8)))}.get(zeros),
    )
    attrs = {"K": 72, "N": 5, "bits": bits, "block_size": 32, "accuracy_level": accuracy_level}
    inputs = floats(2, 3, 72), w, const(scales(5, 3) / bits), zeros, None, floats(5)
    contrib("MatMulNBits", *inputs, **attrs)


def test_rarer_forms_of_matmul_n_bits():
    a, w, attrs = floats(3, 32), levels(5, 2, 8), {"K": 32, "N": 5, "block_size": 16}
    contrib("MatMulNBits", a, w, scales(10), levels(5), **attrs)
    contrib("MatMulNBits", a, const(w), scales(5, 2), floats(5, 2), accuracy_level=4, **attrs)
    zeros, block_ids = levels(5, 1), ints(32, low=0, high=2)
    unpacked = np.float32(np.hstack([zeros % 16, zeros // 16]))
    expected = [oracle("MatMulNBits", a, w, scales(5, 2), unpacked, block_ids, **attrs)]
    contrib("MatMulNBits", a, const(w), scales(5, 2), zeros, block_ids, expected=expected, **attrs)
    contrib("MatMulNBits", a.astype(np.float16), const(w), scales(5, 2).astype(np.float16), **attrs)
    contrib("MatMulNBits", a, const(w[:0]), scales(5, 2), None, None, floats(5), **attrs)
    contrib("MatMulNBits", a[:0], const(w), scales(5, 2), accuracy_level=4, **attrs)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    attrs = {"K": 21, "N": 7, "block_size": 16, "quant_type": quant_type}
    contrib("MatMulBnb4", floats(2, 21), const(levels(74)), const(floats(10)), **attrs)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_packed_bytes(bits):
    table, indices = const(levels(5, 6 * bits)), np.int64([[0, -1], [3, 9]])
    for zeros in (None, const(levels(5, -(-3 * bits // 8)))):
        inputs = table, indices, const(scales(5, 3)), zeros
        contrib("GatherBlockQuantized", *inputs, bits=bits, block_size=16)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 1), (-1, 1)])
def test_gather_from_int4(gather_axis, quantize_axis):
    table, zeros = (const(ints(3, length, 4, dtype=ml_dtypes.int4)) for length in (20, 2))
    inputs = table, np.int32([[2, 0]]), const(scales(3, 2, 4)), zeros
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    contrib("GatherBlockQuantized", *inputs, block_size=16, **axes)


def test_small_operators():
    x = floats(2, 3, 3)
    contrib("Inverse", x)
    contrib("ExpandDims", x, const(np.int32(-2)))
    contrib("GatherND", x, np.int32([[1, 2], [0, 0]]))
    contrib("GridSample", floats(1, 2, 3, 3), floats(1, 2, 2, 2), padding_mode="border")
    contrib("Pad", x, const(np.int64([[0, 1, 0, 0, 0, 2]])), np.float32([3]))
    contrib("Range", np.int32(2), np.int32(7))
    contrib("Trilu", x, np.int64(1), upper=0)
    contrib("Unique", np.float32([2, 1, 1, 3, 4, 3]), outputs=3)


def _four_bit_models():
    ids, w, steps = np.int64([[1, 5]]), levels(256, 8, 16), scales(256, 8)
    sizes = {"K": 256, "N": 256, "block_size": 32}
    yield "MatMulNBits", floats(2, 256), {"w": w, "s": steps}, "xws", sizes
    yield (
        "MatMulBnb4",
        floats(2, 256),
        {"w": w.ravel(), "s": steps.ravel()},
        "xws",
        sizes | {"quant_type": 1},
    )
    yield (
        "GatherBlockQuantized",
        ids,
        {"w": w.reshape(256, -1), "s": steps},
        "wxs",
        {"block_size": 32},
    )


@pytest.mark.parametrize(
    ("op_type", "x", "constants", "reads", "attrs"),
    list(_four_bit_models()),
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_four_bit_weights_stay_packed_in_a_portable_file(
    op_type, x, constants, reads, attrs, tmp_path
):
    node = helper.make_node(op_type, list(reads), ["y"], domain="com.microsoft", **attrs)
    source = make_model([node], {"x": x}, ["y"], 21, constants=constants, domains=dict([MICROSOFT]))
    gf.load(source).save(tmp_path / "plain.onnx")
    plain = onnx.load(tmp_path / "plain.onnx")
    assert {node.domain for node in plain.graph.node} == {""}
    assert plain.ByteSize() < 1.2 * source.ByteSize()
    (got,), (want,) = (run_onnxruntime(model, {"x": x}) for model in (plain, source))
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_file_for_one_processor_is_refused_with_advice():
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain="com.microsoft.nchwc")
    model = make_model([node], {"x": floats(1, 8, 2, 2)}, ["y"], 21, domains={node.domain: 1})
    with pytest.raises(gf.GraphFerryError, match="Use the unoptimised model"):
        gf.load(model)


@pytest.mark.exhaustive
def test_a_quantized_lstm_verifies_however_many_threads_onnxruntime_has(tmp_path):
    constants = {"w": levels(1, 4, 12), "r": levels(1, 3, 12), "s": scales(1) / 9, "z": levels(1)}
    reads = ["x", "w", "r", *[""] * 5, *"szsz"]
    node = helper.make_node("DynamicQuantizeLSTM", reads, ["y"], domain=MICROSOFT[0], hidden_size=3)
    feeds = {"x": floats(3, 6, 4)}
    model = make_model([node], feeds, ["y"], 21, constants=constants, domains=dict([MICROSOFT]))
    onnx.save(model, tmp_path / "lstm.onnx")
    assert gf.verify(tmp_path / "lstm.onnx", feeds).ok


@pytest.mark.parametrize(
    ("op_type", "count", "attrs", "message"),
    [
        ("Attention", 2, {}, "num_heads"),
        ("Attention", 2, {"num_heads": 2, "window": 3}, "window=3 is not supported"),
        ("FusedConv", 2, {"strides": 2}, "strides"),
        ("FusedConv", 2, {"activation": "Clip"}, "lacks a parameter"),
        ("QLinearConv", 3, {}, "3 inputs"),
        ("QLinearSigmoid", 2, {}, "scales and zero points"),
    ],
)
def test_a_malformed_node_is_the_files_fault(op_type, count, attrs, message):
    with pytest.raises(gf.GraphFerryError, match=message) as caught:
        contrib(op_type, *[floats(3, 3, 3)] * count, expected=[], **attrs)
    assert not isinstance(caught.value, gf.InternalError)
