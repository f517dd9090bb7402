"""Layers in LiteRT: right with and without XNNPACK, and written as the operators that delegates take."""

import itertools

import numpy as np
import onnx.parser
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner

import graphferry as gf
from graphferry import ops
from graphferry.cli import main
from tests.arrays import floats
from tests.exporter.tflite_layers import BIAS, DENSE, W, conv, exporter, image

export = pytest.fixture(exporter, name="export")


def paddings(rank):
    return ["valid", "same_upper", "same_lower", [(1, 1)] * rank, [(2, 0), (0, 1), (1, 2)][:rank]]


GEOMETRIES = [
    {"strides": strides, "dilations": dilations, "padding": padding}
    for strides, dilations in ((1, 1), ((2, 1, 3), 1), (2, 2))
    for padding in range(5)
]


def geometries(rank):
    for each in GEOMETRIES:
        strides = each["strides"] if isinstance(each["strides"], int) else each["strides"][:rank]
        yield each | {"strides": strides, "padding": paddings(rank)[each["padding"]]}


def forms(*others):
    """Each rank with known and open sizes. Images of open sizes are the quick ones."""
    return [
        pytest.param(rank, *rest, marks=[] if rank == 2 and rest[0] else [pytest.mark.exhaustive])
        for rank, *rest in itertools.product((1, 2, 3), (False, True), *others)
    ]


@pytest.mark.parametrize(("rank", "open_sizes", "groups"), forms((1, 2, 4)))
def test_convolutions(export, rank, open_sizes, groups):
    w, bias = floats(*(3, 2, 2)[:rank], 4 // groups, 8), floats(8)
    for attrs in geometries(rank):
        operators = export(
            lambda x, attrs=attrs: ops.relu6(ops.conv(x, w, groups=groups, **attrs) + bias),
            image(rank, 4),
            open_sizes=open_sizes,
        )
        if rank < 3 or groups == 1:
            assert sum("CONV" in name for name in operators) == 1
            assert "RELU6" not in operators


@pytest.mark.parametrize(("rank", "open_sizes", "groups"), forms((1, 2)))
def test_transposed_convolutions(export, rank, open_sizes, groups):
    w, bias = floats(*(3, 2, 2)[:rank], 4 // groups, 6), floats(4)
    for attrs in geometries(rank):

        def there_and_back(x, attrs=attrs | {"groups": groups}):
            y = ops.conv_transpose(ops.conv(x, w, **attrs), w, ops.shape_of(x), **attrs)
            return ops.relu(y + bias)

        export(there_and_back, image(rank, 4), open_sizes=open_sizes, atol=1e-3)


POOLS = {
    "max": ops.max_pool,
    "max after relu": lambda x, **attrs: ops.max_pool(ops.relu(x), **attrs),
    "mean": ops.avg_pool,
    "mean with padding": lambda x, **attrs: ops.avg_pool(x, count_include_pad=True, **attrs),
}


@pytest.mark.parametrize(("rank", "open_sizes", "pool"), forms(POOLS))
def test_pools(export, rank, open_sizes, pool):
    for at, attrs in enumerate(geometries(rank)):
        attrs |= {"window": (3, 2, 3)[:rank], "ceil_mode": at % 2 == open_sizes}
        export(lambda x, a=attrs: POOLS[pool](x, **a), image(rank, 3), open_sizes=open_sizes)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize(
    "coordinates", ["asymmetric", "half_pixel", "half_pixel_unshifted", "align_corners"]
)
def test_resizes(export, method, coordinates):
    cases = [((14, 12), (1, 2)), ((3, 11), (1, 2)), ((1, 9), (3, 1))]
    roundings = ["floor", "half_up", "half_down"] if method == "nearest" else ["floor"]
    for (sizes, axes), rounding in itertools.product(cases, roundings):
        attrs = {"axes": axes, "method": method, "coordinates": coordinates, "rounding": rounding}
        export(lambda x, s=sizes, a=attrs: ops.resize(x, s, **a), image(2, 3))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((4,), (4, 3)),
        ((2, 3, 4), (4,)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 2, 1, 3, 4), (3, 1, 2, 4, 2)),
    ],
)
def test_products(export, left, right, dtype):
    a, b = ((floats(*shape) * 3).astype(dtype) for shape in (left, right))
    export(lambda x: x @ b, a)
    export(lambda x: a @ x, b)


LEAN = {
    "CONV_2D": lambda x: ops.minimum(ops.relu(conv(x) * BIAS + BIAS), 6),
    "CONV_2D ADD": lambda x: ops.relu(conv(x) + x),
    "CONV_2D PAD MAX_POOL_2D": lambda x: ops.max_pool(
        ops.relu(conv(x)), (3, 3), 2, 1, [(1, 1)] * 2
    ),
    "DEPTHWISE_CONV_2D": lambda x: ops.conv(
        ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], 0), W[:, :, :1], groups=4
    ),
    "FULLY_CONNECTED": lambda x: ops.clip(x @ DENSE + BIAS, -1, 1),
    "FULLY_CONNECTED BATCH_MATMUL SOFTMAX": lambda x: ops.softmax(
        x @ DENSE @ ops.matrix_transpose(x)
    ),
    "GELU": lambda x: x * (ops.erf(x / 2**0.5) + 1) * 0.5,
    "HARD_SWISH": lambda x: x * ops.relu6(x + 3) / 6,
    "PRELU": lambda x: ops.select(x < 0, x * BIAS, x),
    "LEAKY_RELU": lambda x: ops.select(x < 0, x * 0.1, x),
    "LOCAL_RESPONSE_NORMALIZATION": lambda x: ops.lrn(x, 3, 2.0, 0.3, 0.75),
    "GATHER DEPTH_TO_SPACE": lambda x: ops.depth_to_space(x, 2, True),
    "RESIZE_BILINEAR": lambda x: ops.resize(x, [9, 9], (1, 2)),
}


@pytest.mark.parametrize("operators", LEAN)
@pytest.mark.parametrize("open_sizes", [False, True])
def test_layers_become_single_operators(export, operators, open_sizes):
    x = image(2, 8 if "TO_SPACE" in operators else 4)
    assert export(LEAN[operators], x, open_sizes=open_sizes) == operators.split()


def test_open_sizes_start_large_enough_for_the_windows(tmp_path):
    def network(x):
        return ops.max_pool(ops.conv(x, floats(14, 14, 3, 2), 14), (3, 3))

    gf.trace(network, x=gf.TensorType("float32", (None, None, None, 3))).save(tmp_path / "m.tflite")
    interpreter = Interpreter(str(tmp_path / "m.tflite"))
    interpreter.allocate_tensors()
    (x,) = interpreter.get_input_details()
    assert x["shape"].tolist() == [1, 256, 256, 3]
    assert x["shape_signature"].tolist() == [-1, -1, -1, 3]


def test_float16_weights_are_dequantized_for_float32_layers(export):
    def network(x):
        w, bias = (floats(*shape).astype(x.dtype) for shape in ((3, 3, 4, 64), (64,)))
        y = ops.relu(conv(x, w) + bias)
        return ops.cast(y * ops.sigmoid(y), "float32")

    layers = ["DEQUANTIZE", "CONV_2D", "LOGISTIC", "MUL"]
    assert export(network, image(2, 4), float16=True, atol=0.03) == layers
    assert sorted(export(network, image(2, 4).astype("float16"), atol=0.03)) == sorted(
        [*layers, "CAST"]
    )


def test_inputs_stay_if_all_have_defaults(tmp_path):
    source = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]>'
        "g (float[2] x) => (float[2] y) <float[2] x = {1, 2}> { y = Neg(x) }"
    )
    onnx.save(source, tmp_path / "m.onnx")
    path = str(tmp_path / "m.tflite")
    result = CliRunner().invoke(main, ["convert", str(tmp_path / "m.onnx"), "-o", path, "--strict"])
    assert result.exit_code == 0, result.output
    assert Interpreter(path).get_signature_runner()(x=np.float32([5, 6]))["y"].tolist() == [-5, -6]


def test_equal_weights_are_stored_once(export, tmp_path):
    w = floats(64, 64) / 8
    other = w.copy()
    other[-1, -1] = 5
    export(lambda x: ops.tanh(ops.tanh(x @ w) @ w.T.copy().T) @ other, floats(2, 64))
    assert (tmp_path / "m.tflite").stat().st_size < 2.5 * w.nbytes
