"""Quantised and float16 models keep their operators, their sizes and their results in every format."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import graphferry as gf
from graphferry import TensorType, ops
from graphferry.graph.interpreter import Runner
from graphferry.passes.lowering import simplify

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 64)).astype("f")
IMAGES = RNG.normal(size=(2, 8, 8, 8)).astype("f")


def levels(*shape, dtype="int8", most=128):
    return RNG.integers(-most, most, shape).astype(dtype)


def scales(*shape):
    return RNG.uniform(0.001, 0.002, shape).astype("f")


def traced(function, x=X):
    return gf.trace(lambda x: function(x), x=TensorType(x.dtype, x.shape))


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def run_onnx(path, x):
    """The result, and the operators that onnxruntime's default optimiser leaves."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized.onnx", 3
    [y] = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
    return y, operators(options.optimized_model_filepath)


def exported(model, folder, x=X, tolerance=1e-5):
    """The operators of its ONNX file, whose result is checked."""
    model.save(path := folder / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    expected = model(x).astype(float)
    np.testing.assert_allclose(run_onnx(path, x)[0], expected, atol=tolerance * abs(expected).max())
    return operators(path)


def source_file(folder, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"


def test_quantize_and_dequantize_follow_their_definitions():
    x, two = np.float32([-1e10, -5, -1, 1, 3, 1e10]), np.float32(2)
    assert ops.quantize(x, two, np.uint8(3)).tolist() == [0, 1, 3, 3, 5, 255]
    assert ops.quantize(x, two, np.int8(0), rounding="half_away").tolist()[1:5] == [-3, -1, 1, 2]
    assert ops.quantize(x, two, np.int32(1))[[0, -1]].tolist() == [-(2**31), 2**31 - 1]
    blocks = ops.dequantize(np.int8([1, 2, 3, 4, 5]), np.float32([1, 10, 100]), np.int8(1), 0, 2)
    assert blocks.tolist() == [0, 1, 20, 30, 400]


def test_a_qdq_network_is_written_as_it_came_and_still_fuses(tmp_path):
    text = """g (float[n, 8, 8, 8] x) => (float[n, 4] y) <float s = {0.03}, uint8 z = {128}> {
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
        wd = DequantizeLinear<axis = 0>(w, ws, wz)  bd = DequantizeLinear<axis = 0>(b, bs)
        c = Conv(xd, wd, bd)  cq = QuantizeLinear(c, s, z)  cd = DequantizeLinear(cq, s, z)
        p = MaxPool<kernel_shape = [6, 6]>(cd)
        pq = QuantizeLinear(p, s, z)  pd = DequantizeLinear(pq, s, z)
        f = Flatten(pd)  fq = QuantizeLinear(f, s, z)  fd = DequantizeLinear(fq, s, z)
        vd = DequantizeLinear<axis = 0>(v, vs, vz)  ad = DequantizeLinear<axis = 0>(a, as)
        y = Gemm<transB = 1>(fd, vd, ad)
    }"""
    ws, vs = scales(64), scales(4)
    weights = {"w": levels(64, 8, 3, 3, most=64), "ws": ws, "wz": np.zeros(64, "int8")}
    weights |= {"v": levels(4, 64, most=64), "vs": vs, "vz": np.zeros(4, "int8")}
    weights |= {"b": levels(64, dtype="int32"), "bs": ws * np.float32(0.03)}
    weights |= {"a": levels(4, dtype="int32"), "as": vs * np.float32(0.03)}
    source = source_file(tmp_path, text, **weights)
    gf.load(source).save(path := tmp_path / "m.onnx")
    assert operators(path) - operators(source) == {"Squeeze": 1}
    assert operators(source) - operators(path) == {"Flatten": 1}
    assert path.stat().st_size < 1.2 * source.stat().st_size
    y, fused = run_onnx(path, IMAGES)
    np.testing.assert_array_equal(y, run_onnx(source, IMAGES)[0])
    assert fused["QLinearConv"] == fused["QGemm"] == 1


def test_dynamic_quantisation_keeps_its_operators_and_its_layout(tmp_path):
    text = """g (float[n, 8, 8, 8] x) => (float[n, 8, 8, 8] y) <uint8 z = {120}> {
        q, s, qz = DynamicQuantizeLinear(x)
        c = ConvInteger<pads = [1, 1, 1, 1]>(q, w, qz, z)  f = Cast<to = 1>(c)  h = Mul(f, s)
        r, t, rz = DynamicQuantizeLinear(h)
        m = MatMulInteger(r, v, rz)  g = Cast<to = 1>(m)  y = Mul(g, t)
    }"""
    source = source_file(
        tmp_path, text, w=levels(8, 8, 3, 3, dtype="uint8"), v=levels(8, 8, most=64)
    )
    assert exported(gf.load(source), tmp_path, IMAGES) == operators(source)


def test_bytes_of_mixed_sign_are_written_so_that_no_processor_saturates(tmp_path):
    x, w = np.full((2, 64), 255, "uint8"), np.full((64, 8), 127, "int8") - levels(8, most=1) ** 2
    model = traced(lambda x: ops.integer_matmul(x, w, np.uint8(0), np.int8(-3)), x)
    assert exported(model, tmp_path, x, tolerance=0) == {"MatMulInteger": 1}
    assert {w.data_type for w in onnx.load(tmp_path / "m.onnx").graph.initializer} == {
        helper.np_dtype_to_tensor_dtype(x.dtype)
    }


def rounded(x, scale=0.02, zero=None):
    scale, zero = np.float32(scale), np.uint8(128) if zero is None else zero
    return ops.dequantize(ops.quantize(x, scale, zero), scale, zero)


W, FILTER = levels(64, 256), RNG.normal(size=(1, 1, 8, 8)).astype("f")
SCALE, BLOCKS, NIBBLES = scales(256), scales(2, 256), (W // 16).astype(gf.TensorType("int4").dtype)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x @ ops.dequantize(W, SCALE, np.int8(0)), X),
        (lambda x: x @ ops.dequantize(NIBBLES, BLOCKS, ops.zero(NIBBLES.dtype), 0, 32), X),
        (lambda x: rounded(x) @ ops.dequantize(W, BLOCKS, np.int8(0), 0, 32), X),
        (lambda x: rounded(x) @ ops.dequantize(W // 2, SCALE, np.int8(0)), X),
        (lambda x: rounded(x, 1e-4, np.int16(0)) @ ops.dequantize(W, SCALE, np.int8(0)), X),
        (lambda x: rounded(x[None]) @ ops.dequantize(W // 2, SCALE[0], np.int8(3)), X),
        (lambda x: rounded(rounded(x), 0.0313), X),
        (lambda x: rounded(ops.conv(rounded(x), FILTER), 0.1), IMAGES),
    ],
    ids=[
        "weights only",
        "int4 blocks",
        "int8 blocks",
        "bytes",
        "int16",
        "batched",
        "two grids",
        "float weights",
    ],
)
def test_onnxruntime_quantises_nothing_more_than_the_model_does(function, x, tmp_path):
    exported(traced(function, x), tmp_path, x)
    assert (tmp_path / "m.onnx").stat().st_size < 1.4 * W.nbytes


def test_onnxruntime_dequantises_the_weights_of_a_float_product_just_once(tmp_path):
    traced(lambda x: x @ ops.dequantize(W, SCALE, np.int8(1))).save(tmp_path / "m.onnx")
    assert run_onnx(tmp_path / "m.onnx", X)[1] == {"MatMul": 1}


def convolved(x, w):
    return ops.conv(x[None], w)


def to_bytes(x, low):
    return ops.cast(ops.maximum(ops.minimum(ops.rint(x / 0.01) + 3, 127), low), "int8")


@pytest.mark.parametrize(
    ("function", "raised"),
    [
        (lambda x: convolved(x, (ops.cast(W[None], "float32") - 3) * SCALE), "DequantizeLinear"),
        (lambda x: to_bytes(x, -128), "QuantizeLinear"),
        (lambda x: to_bytes(x, -100), "QuantizeLinear"),
        (lambda x: ops.cast(to_bytes(x, -127), "int32") @ ops.cast(W, "int32"), "MatMulInteger"),
        (lambda x: convolved(x, (ops.cast(W[None], "float32") - 0.5) * SCALE), None),
        (lambda x: convolved(x, ops.cast(W[None], "float32") / SCALE), None),
        (lambda x: to_bytes(x, -100.5), None),
    ],
)
def test_arithmetic_is_raised_only_where_that_is_exact(function, raised, tmp_path):
    found = exported(traced(function), tmp_path)
    assert raised in found if raised else not any("uantize" in name for name in found)


HALVES, GROUPS = (W * SCALE).astype("float16"), np.arange(64) // 32


@pytest.mark.parametrize("suffix", ["onnx", "pb", "ferry"])
@pytest.mark.parametrize(
    ("weights", "size"),
    [
        (lambda: ops.dequantize(W, SCALE, np.int8(1)), W.nbytes),
        (lambda: ops.dequantize(W, BLOCKS, np.int8(1), 0, 32), W.nbytes),
        (lambda: ops.cast(W, "float32") / SCALE, W.nbytes),
        (
            lambda: ops.cast(W, "float32") * ops.gather(ops.constant(BLOCKS, name="s"), GROUPS),
            W.nbytes,
        ),
        (lambda: ops.matrix_transpose(ops.cast(HALVES.T, "float32")), HALVES.nbytes),
    ],
    ids=["per axis", "blocks", "divided", "groups", "float16"],
)
def test_narrow_weights_stay_narrow_in_files_and_are_folded_for_a_run(
    weights, size, suffix, tmp_path
):
    model = traced(lambda x: x @ weights())
    model.save(path := tmp_path / f"m.{suffix}")
    assert size < path.stat().st_size < 1.4 * size
    np.testing.assert_allclose(gf.load(path)(X), model(X), rtol=1e-5, atol=1e-5)
    assert [node.op for node in simplify(model.program.graph).nodes] == [ops.matmul]


@pytest.mark.parametrize("depth", [64, 4096])
def test_the_runtime_sums_integers_exactly(depth):
    x, w = np.full((2, depth), 255, "uint8"), np.full((depth, 3), 127, "int8")
    x[:, 0] = 254
    model = traced(lambda x: ops.integer_matmul(x, w, np.uint8(0), np.int8(0)), x)
    assert model(x).tolist() == [[127 * (255 * depth - 1)] * 3] * 2
    np.testing.assert_array_equal(Runner(model.program.graph)(x)[0], model(x))


def test_float16_layers_are_written_in_float16(tmp_path):
    w, x = FILTER.astype("float16"), IMAGES.astype("float16")

    def network(x):
        y = ops.max_pool(ops.relu(ops.conv(x, w) + w[0, 0, 0]), (2, 2))
        return ops.softmax(ops.reduce_mean(ops.sigmoid(y) * y, (1, 2)) @ w[0, 0] + w[0, 0, 1])

    assert "Cast" not in exported(traced(network, x), tmp_path, x, tolerance=1e-2)


def test_float16_is_rounded_at_each_step_where_that_matters(tmp_path):
    x = np.float16([1023.5, 0.7, 5])
    model = traced(lambda x: ops.floor((x + 0.375) * 3), x)
    assert model(x)[0] == 3072
    exported(model, tmp_path, x, tolerance=0)
