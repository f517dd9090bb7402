"""Written files have just the operators that a model needs, and run in a second runtime."""

import sys
from collections import Counter

import keras
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import graphferry as gf
from graphferry import ops
from tests.arrays import floats
from tests.exporter.test_onnx_writer import operators
from tests.mappings.tensorflow.harness import tf

layers = keras.layers


def counted(text):
    """Such as "2Conv Relu"."""
    words = ((word.lstrip("123456789"), word) for word in text.split())
    return Counter({name: int(word.removesuffix(name) or 1) for name, word in words})


def in_openvino(path, x):
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return openvino.Core().compile_model(path, "CPU", settings)([x])[0]


def in_onnxruntime(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def written(model, folder):
    model.save(path := folder / "lean.onnx")
    onnx.checker.check_model(path, full_check=True)
    return path, operators(onnx.load(path).graph)


def chain(*stack):
    def build(x):
        for layer in stack:
            x = layer(x)
        return x

    return build


def squeeze_and_excite(x):
    x = layers.Conv2D(4, 3, activation="silu")(x)
    gate = layers.Reshape((1, 1, 4))(layers.GlobalAveragePooling2D()(x))
    x = layers.ReLU()(x * layers.Conv2D(4, 1, activation="sigmoid")(gate))
    return layers.Flatten()(layers.MaxPool2D(3, 2)(layers.ZeroPadding2D()(x)))


def decoder(x):
    x = layers.Conv2D(2, 1)(layers.MaxPool2D()(x))
    ups = [layers.UpSampling2D(3), layers.UpSampling2D(3, interpolation="bilinear")]
    return layers.Concatenate()([up(x) for up in (*ups, layers.Conv2DTranspose(2, 4, 3, "same"))])


def encoder(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return layers.GlobalAveragePooling1D()(layers.Dense(4, "gelu")(x))


KERAS = {
    "LSTM": (lambda: layers.LSTM(4), (5, 3), "Transpose LSTM Squeeze"),
    "BiLSTM and GRU": (
        lambda: chain(layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.GRU(2)),
        (None, 3),
        "2Transpose 2Slice 2LSTM GRU 3Squeeze Concat",
    ),
    "masked LSTM": (
        lambda: chain(layers.Masking(), layers.LSTM(4)),
        (None, 3),
        34,
    ),
    "dilated": (
        lambda: chain(layers.Conv1D(2, 3, padding="causal", dilation_rate=2), layers.MaxPool1D()),
        (None, 3),
        "2Transpose Conv MaxPool",
    ),
    "squeeze and excite": (
        lambda: squeeze_and_excite,
        (6, 6, 3),
        "2Transpose 2Conv 2Sigmoid 2Mul GlobalAveragePool Relu MaxPool Reshape",
    ),
    "decoder": (
        lambda: decoder,
        (None, None, 3),
        "2Transpose MaxPool Conv 2Resize ConvTranspose Concat",
    ),
    "encoder": (lambda: encoder, (None, 8), 30),
}


def from_keras(network, folder):
    function = tf.function(lambda x: network(x), autograph=False)
    module = tf.Module()
    module.weights = [w.value for w in network.weights]
    signature = function.get_concrete_function(tf.TensorSpec(network.input_shape))
    tf.saved_model.save(module, folder / "saved", signature)
    return gf.load(folder / "saved"), signature


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", KERAS)
def test_keras_models(name, tmp_path):
    build, shape, expected = KERAS[name]
    network = keras.Model(x := keras.Input(shape), build()(x))
    network.set_weights([floats(*w.shape, seed=n) / 2 for n, w in enumerate(network.weights)])
    model, source = from_keras(network, tmp_path)
    path, counts = written(model, tmp_path)
    if isinstance(expected, int):
        assert counts.total() == expected, counts
    else:
        assert counts == counted(expected)
    for batch, size in ((2, 7), (1, 2)):
        x = floats(batch, *(n or size for n in shape)).astype(np.float32)
        x[0, 1] = 0
        for run in (in_onnxruntime, in_openvino):
            np.testing.assert_allclose(run(path, x), source(tf.constant(x)), atol=2e-5)


@pytest.mark.parametrize("block_size", [32, 128], ids=["blocks", "one block"])
def test_packed_weights_stay_four_bits(block_size, tmp_path):
    network = keras.Sequential([keras.Input([128]), layers.Dense(64)])
    network.quantize("int4", config=keras.quantizers.Int4QuantizationConfig(block_size=block_size))
    model, source = from_keras(network, tmp_path)
    path, _ = written(model, tmp_path)
    sizes = {t.data_type: len(t.raw_data) for t in onnx.load(path).graph.initializer if t.dims}
    assert onnx.TensorProto.INT4 in sizes
    assert path.stat().st_size < 128 * 64
    x = floats(2, 128).astype(np.float32)
    for run in (in_onnxruntime, in_openvino):
        np.testing.assert_allclose(run(path, x), source(tf.constant(x)), atol=1e-4)


SOURCES = {
    "MaxPool": ("float[n,2,4,4]", "y = MaxPool<kernel_shape = [2, 2]>(x)", "MaxPool"),
    "float16": ("float16[n,2,4,4]", "y = MaxPool<kernel_shape = [2, 2]>(x)", "MaxPool"),
    "ReduceMax": ("float[n,2,h,4]", "y = ReduceMax(x, two)", "ReduceMax"),
    "ReduceMean": ("float[n,2,h,4]", "y = ReduceMean(x, two)", "ReduceMean"),
    "Clip": ("float[n,2,4,4]", "y = Clip(x, low, high)", "Clip"),
    "Resize": ("float[n,2,h,w]", 'y = Resize<mode = "linear">(x, , scales)', "Resize"),
    "cubic": ("float[n,2,h,w]", 'y = Resize<mode = "cubic">(x, , scales)', "Resize"),
    "PyTorch's keys": (
        "float[n,2,h,4]",
        """lead = Shape<end = 2>(x)  rows = Shape<start = 2, end = 3>(x)
        width = Shape<start = 3>(x)  minus = Neg(one)  flat = Concat<axis = 0>(minus, rows, width)
        whole = Concat<axis = 0>(lead, width, rows)  r = Reshape(x, flat)
        t = Transpose<perm = [0, 2, 1]>(r)  y = Reshape(t, whole)""",
        "Transpose",
    ),
    "ConvTranspose": (
        "float[n,2,h,w]",
        "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 0]>(x, taps, bias)",
        "ConvTranspose",
    ),
    "sizes of its own": (
        "float[n,2,h,4]",
        """s = Shape<end = 3>(x)  minus = Neg(one)  t = Concat<axis = 0>(s, minus, two)
        r = Reshape(x, t)  e = Exp(r)  u = Shape(x)  y = Reshape(e, u)""",
        "2Reshape Exp",
    ),
    "computed sizes": (
        "float[n,2,h,4]",
        "s = Shape(x)  m = Mul(s, two)  d = Div(m, halves)  y = Reshape(x, d)",
        None,
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_onnx_does_not_grow(name, tmp_path):
    type, body, expected = SOURCES[name]
    source = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        g ({type} x) => (y) <
            int64[1] one = {{1}}, int64[1] two = {{2}}, int64[4] halves = {{2, 2, 4, 1}},
            float low = {{-0.5}}, float high = {{0.25}}, float[4] scales = {{1, 1, 2, 3}},
            float[2,1,2,1] taps = {{0.1, 0.2, 0.3, 0.4}}, float[1] bias = {{0.5}}
        > {{ {body} }}""")
    path, counts = written(gf.load(source), tmp_path)
    assert counts == (counted(expected) if expected else operators(source.graph))
    x = floats(3, 2, 4, 4).astype("float16" if "16" in type else "float32")
    wanted = in_onnxruntime(source.SerializeToString(), x)
    np.testing.assert_allclose(in_onnxruntime(path, x), wanted, atol=1e-6, strict=True)


def test_an_open_rank_that_the_graph_fixes_is_declared(tmp_path):
    taps, x = floats(2, 2, 3, 4).astype(np.float32), floats(2, 4, 5, 3).astype(np.float32)
    model = gf.trace(lambda x: ops.conv(ops.tanh(x), taps), x=gf.TensorType("float32"))
    path, _ = written(model, tmp_path)
    assert len(onnx.load(path).graph.input[0].type.tensor_type.shape.dim) == 4
    np.testing.assert_allclose(in_openvino(path, x), model(x), atol=1e-5)


@pytest.mark.parametrize(("order", "reshapes"), [((0, 1, 3, 2), 1), ((1, 0, 3, 2), 3)])
def test_keys_with_an_open_number_of_heads(order, reshapes, tmp_path):
    def function(x):
        keys = ops.reshape(x, [ops.size_of(x, 0), -1, 3, 4])
        sizes = [ops.size_of(keys, axis) for axis in order]
        return ops.reshape(ops.transpose(ops.reshape(keys, [-1, 3, 4]), (0, 2, 1)), sizes)

    model, x = gf.trace(function, x=gf.TensorType("float32", [None, None])), floats(2, 60)
    path, counts = written(model, tmp_path)
    assert counts["Reshape"] == reshapes
    np.testing.assert_array_equal(in_onnxruntime(path, x), model(x))


def test_a_mapped_resize_has_no_loop_and_its_channels_first(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([2, None, None, 3])], autograph=False)
    def function(x):
        return tf.map_fn(lambda image: tf.image.resize(image, (5, 6)), x)

    tf.saved_model.save(tf.Module(), tmp_path / "saved", function)
    path, counts = written(gf.load(tmp_path / "saved"), tmp_path)
    assert (counts["Loop"], counts["Resize"]) == (0, 2)
    graph = onnx.load(path).graph
    arrays = {t.name: onnx.numpy_helper.to_array(t).tolist() for t in graph.initializer}
    assert [arrays[n.input[3]] for n in graph.node if n.op_type == "Resize"] == [[1, 3, 5, 6]] * 2
    x = floats(2, 4, 9, 3).astype(np.float32)
    np.testing.assert_allclose(in_onnxruntime(path, x), function(x), atol=1e-5)
