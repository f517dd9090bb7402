"""Quantised layers in LiteRT: on int8 wherever its kernels are within a level of the source."""

import itertools

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ml_dtypes import int4

from graphferry import ops
from tests.arrays import floats
from tests.exporter.tflite_layers import BIAS, conv, exporter, image

export = pytest.fixture(exporter, name="export")


def levels(*shape, dtype="int8", low=-127, high=128):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def rounded(x, scale, zero=3, dtype="int8"):
    zero = np.array(zero + 128 * (dtype == "uint8"), dtype)
    return ops.dequantize(ops.quantize(x, scale, zero), np.float32(scale), zero)


def weights(*shape, axis=-1):
    scales = np.linspace(0.002, 0.004, shape[axis], dtype=np.float32)
    return ops.dequantize(levels(*shape), scales.reshape(-1, *[1] * (-1 - axis)), np.int8(0))


def transposed(x):
    return ops.conv_transpose(x, weights(2, 2, 3, 4, axis=-2), [2, 14, 12, 3], 2) + BIAS[:3]


STEP = 0.0413
INT8_LAYERS = {
    "PAD CONV_2D": lambda x: ops.relu(conv(x, weights(3, 3, 4, 4), strides=2) + BIAS),
    "DEPTHWISE_CONV_2D": lambda x: conv(x, weights(3, 3, 1, 8), groups=4),
    "TRANSPOSE_CONV": transposed,
    "FULLY_CONNECTED": lambda x: x @ weights(4, 5) + floats(5),
    "PADV2 MAX_POOL_2D": lambda x: ops.max_pool(x, (3, 3), 2, 1, [(1, 1)] * 2),
    "AVERAGE_POOL_2D": lambda x: ops.avg_pool(x, (3, 3)),
    "ADD": lambda x: x + x,
    "MUL": lambda x: x * x,
    "MEAN": lambda x: ops.reduce_mean(x, (1, 2), keepdims=True),
    "CONCATENATION": lambda x: ops.concat(x, x, axis=3),
    "LEAKY_RELU": lambda x: ops.leaky_relu(x, 0.2),
    "GELU": ops.gelu,
    "HARD_SWISH": ops.hard_swish,
    "PRELU": lambda x: ops.select(
        x < 0, x * ops.dequantize(levels(4), np.float32(0.004), np.int8(0)), x
    ),
    "ABS": abs,
    "EXP": ops.exp,
    "SUM": lambda x: ops.reduce_sum(x, 3),
    "STRIDED_SLICE SQUARED_DIFFERENCE": lambda x: ops.squared_difference(x, x[::-1]),
    "RESIZE_BILINEAR": lambda x: ops.resize(x, [9, 9], (1, 2)),
    "BATCH_MATMUL": lambda x: x @ ops.matrix_transpose(x),
}


@pytest.mark.parametrize("operators", INT8_LAYERS)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_layers_between_quantizers_run_on_int8(export, operators, dtype):
    def network(x):
        return rounded(INT8_LAYERS[operators](rounded(x, STEP, 3, dtype)), STEP, 3, dtype)

    names = [f"{name}:int8" for name in ("QUANTIZE", *operators.split())]
    assert export(network, image(2, 4), atol=1.01 * STEP) == [*names, "DEQUANTIZE"]


@pytest.mark.parametrize(
    ("operator", "function", "zero"),
    [
        ("SQRT:int8", ops.sqrt, -128),
        ("RSQRT:int8", ops.rsqrt, -128),
        ("LOG:int8", ops.log, -128),
        ("SQRT", ops.sqrt, -127),
    ],
)
def test_roots_run_on_int8_unless_a_level_is_negative(export, operator, function, zero):
    def network(x):
        return rounded(function(rounded(x, STEP, zero)), STEP)

    assert operator in export(network, abs(image(2, 4)), atol=1.01 * STEP)


def test_a_product_that_would_wrap_round_stays_in_floats(export):
    def network(x):
        return rounded((y := rounded(x * 9, 0.1)) * y, 0.002, 100)

    assert "MUL:int8" not in export(network, image(2, 4), atol=0.0021)


def test_a_change_of_scale_is_one_operator(export):
    operators = export(lambda x: rounded(rounded(x, STEP), 0.07), image(2, 4), atol=0.071)
    assert operators == ["QUANTIZE:int8", "QUANTIZE:int8", "DEQUANTIZE"]


@pytest.mark.parametrize(("scale", "bias"), [(1e-13, 0), (1e-9, 2.0)])
def test_a_dead_channel_keeps_its_layer_on_int8(export, scale, bias):
    def network(x):
        w = ops.dequantize(levels(3, 3, 4, 2), np.float32([0.003, scale]), np.int8(0))
        return rounded(conv(rounded(x, STEP), w) + np.float32([0.5, bias]), STEP)

    assert "CONV_2D:int8" in export(network, image(2, 4), atol=1.01 * STEP)


ON_LEVELS = {
    "DEPTH_TO_SPACE": lambda q: ops.depth_to_space(q, 2),
    "SPACE_TO_DEPTH": lambda q: ops.space_to_depth(q, 2),
    "RESIZE_NEAREST_NEIGHBOR": lambda q: ops.resize(
        q, [12, 12], (1, 2), "nearest", "asymmetric", "floor"
    ),
    "CONCATENATION": lambda q: ops.concat(q, q, axis=1),
    "MINIMUM": lambda q: ops.minimum(q, 5),
    "REDUCE_MAX": lambda q: ops.reduce_max(q, 1),
}


@pytest.mark.parametrize("operator", ON_LEVELS)
def test_quantized_ends_keep_their_scales(export, tmp_path, operator):
    def network(x):
        real = ops.dequantize(x, np.float32(0.5), np.int8(-3))
        return ON_LEVELS[operator](ops.quantize(abs(real), 0.25, np.int8(1)))

    assert export(network, levels(2, 6, 6, 4), atol=0) == ["ABS:int8", f"{operator}:int8"]
    assert end_parameters(tmp_path / "m.tflite") == [(0.5, -3), (0.25, 1)]


def end_parameters(path):
    interpreter = Interpreter(str(path))
    ends = interpreter.get_input_details() + interpreter.get_output_details()
    return [end["quantization"] for end in ends]


def test_wide_levels_saturate(export, tmp_path):
    def network(x, dtype):
        real = ops.dequantize(x, np.float32(0.5), np.int16(0))
        return ops.quantize(real * real * real, 0.125, np.zeros((), dtype))

    x = np.int16([-32768, -1300, -32, -3, 0, 31, 32, 200, 1300, 32767])
    export(lambda x: network(x, "int32"), x, atol=0)
    export(lambda x: network(x, "int16"), x, atol=0)
    assert end_parameters(tmp_path / "m.tflite") == [(0.5, 0), (0.125, 0)]


@pytest.mark.parametrize(
    ("operator", "function", "scale", "zero"),
    [
        ("LOGISTIC", ops.sigmoid, 1 / 256, -128),
        ("TANH", ops.tanh, 1 / 128, 0),
        ("SOFTMAX", ops.softmax, 1 / 256, -128),
        ("LOG_SOFTMAX", ops.log_softmax, 1 / 16, 127),
    ],
)
def test_activations_run_on_int8_with_their_fixed_scale(export, operator, function, scale, zero):
    def operators(step):
        def network(x):
            return rounded(function(rounded(x, STEP)), step, zero)

        return export(network, image(2, 4), atol=1.01 * step)

    assert operators(scale)[1:-1] == [f"{operator}:int8"]
    assert operator in operators(scale * 1.1)


def test_a_hard_sigmoid_runs_on_int8(export):
    def network(x):
        return rounded(ops.clip(rounded(x, STEP) * 0.2 + 0.5, 0, 1), 1 / 255, -128)

    operators = export(network, image(2, 4) * 2, atol=1.01 / 255)
    assert operators[1:-1] == ["MUL:int8", "ADD:int8"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_pool_of_levels_runs_on_int8(export, dtype):
    def network(x):
        zero = np.array(9, dtype)
        pooled = ops.max_pool(ops.quantize(rounded(x, STEP), STEP, zero), (2, 2))
        return rounded(abs(ops.dequantize(pooled, np.float32(STEP), zero)), STEP)

    operators = export(network, image(2, 4), atol=1.01 * STEP)
    assert operators[-3:] == ["MAX_POOL_2D:int8", "ABS:int8", "DEQUANTIZE"]


def test_a_result_that_is_needed_in_floats_is_computed_once(export):
    def network(x):
        y = ops.hard_swish(rounded(x, STEP))
        return rounded(y, STEP) + y

    assert sum("HARD_SWISH" in name for name in export(network, image(2, 4), atol=1.01 * STEP)) == 1


@pytest.mark.parametrize("is_quantized", [False, True])
def test_reading_a_layers_shape_leaves_it_whole(export, is_quantized):
    def stored(x):
        return rounded(x, STEP) if is_quantized else x

    def network(x):
        bias = ops.dequantize(levels(96, dtype="int32"), np.float32(0.01), np.int32(0))
        y = stored(ops.relu(conv(stored(x), weights(3, 3, 4, 96), strides=2) + bias))
        return stored(ops.resize(y, ops.shape_of(y)[1:3] * 2, (1, 2)))

    operators = export(network, image(2, 4), open_sizes=True, atol=2.01 * STEP)
    layers = [name for name in operators if name.startswith(("CONV", "ADD", "RELU"))]
    assert layers == ["CONV_2D" + ":int8" * is_quantized]


def test_asymmetric_weights_run_on_uint8(export):
    def layer(x, depth):
        w = ops.dequantize(levels(3, 3, depth, 4, dtype="uint8"), np.float32(0.002), np.uint8(120))
        return rounded(conv(x, w, groups=None) + BIAS, STEP, dtype="uint8")

    operators = export(
        lambda x: layer(layer(rounded(x, STEP), 4), 1), image(2, 4), atol=1.01 * STEP
    )
    assert operators[1:-1] == ["QUANTIZE", "CONV_2D", "DEPTHWISE_CONV_2D", "QUANTIZE:int8"]


@pytest.mark.parametrize("operator", ["CONV_2D", "FULLY_CONNECTED"])
def test_integer_layers_that_are_requantized_run_on_int8(export, operator):
    def network(x):
        zeros, bias = (np.int8(3), np.int8(0)), levels(5, dtype="int32") * 40
        x = ops.quantize(x, STEP, zeros[0])
        if operator == "CONV_2D":
            sums = ops.integer_conv(x, levels(3, 3, 4, 5), *zeros, padding="same_upper")
        else:
            sums = ops.integer_matmul(x, levels(4, 5), *zeros)
        y = ops.cast(sums + bias, "float32") * floats(5, low=0.001, high=0.002)
        return ops.dequantize(ops.quantize(y, 1, np.int8(-5)), np.float32(0.1), np.int8(-5))

    operators = export(network, image(2, 4), atol=0.101)
    assert operators == ["QUANTIZE:int8", f"{operator}:int8", "DEQUANTIZE"]


def test_a_one_dimensional_layer_runs_on_int8(export):
    def network(x):
        return rounded(ops.conv(rounded(x, STEP), weights(3, 4, 5)) + floats(5), 0.05, -7)

    assert "CONV_2D:int8" in export(network, image(1, 4), open_sizes=True, atol=0.051)


@pytest.mark.parametrize(
    "w",
    [
        lambda: ops.dequantize(
            levels(3, 3, 4, 4, dtype="uint8", low=0), np.float32(0.01), np.uint8(9)
        ),
        lambda: ops.dequantize(levels(3, 3, 4, 4), np.float32([1, 2, 3, 4]) / 400, levels(4) // 9),
        lambda: weights(3, 3, 4, 4, axis=-2),
        lambda: ops.dequantize(
            levels(3, 3, 4, 4, dtype=int4, low=-8, high=8), np.float32(0.1), np.zeros((), int4)
        ),
    ],
)
def test_other_weights_stay_narrow_beside_a_float_layer(export, w):
    assert export(lambda x: conv(x, w()), image(2, 4)) == ["DEQUANTIZE", "CONV_2D"]
    export(lambda x: rounded(conv(rounded(x, STEP), w()), 0.1), image(2, 4), atol=0.101)


@pytest.mark.parametrize("rounding", ["half_even", "half_away"])
def test_a_lone_quantizer_breaks_ties_as_its_source_does(export, rounding):
    ties = np.arange(-20.5, 20, dtype=np.float32) * np.float32(0.3)
    export(lambda x: ops.quantize(x, 0.3, np.int8(1), rounding=rounding), ties)


@pytest.mark.parametrize(("left", "right"), list(itertools.product(["int8", "uint8"], repeat=2)))
def test_integer_products_are_exact(export, left, right):
    x, b, w = (
        levels(2, 3, 5, 40, dtype=left),
        levels(40, 6, dtype=right),
        levels(2, 2, 40, 6, dtype=right),
    )
    zeros = np.array(7, left), levels(6, dtype=right)
    assert "BATCH_MATMUL" in export(lambda x: ops.integer_matmul(x, b, *zeros), x, atol=0)
    assert "CONV_2D" in export(
        lambda x: ops.integer_conv(x, w, *zeros, padding="same_upper"), x, atol=0
    )
