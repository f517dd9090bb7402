"""Models that Keras has quantised."""

import numpy as np
import pytest

import graphferry as gf
from tests.arrays import floats, ints
from tests.mappings.keras.expressions import assert_each_agrees

ARRAYS = {"x": floats(2, 3, 7), "heads": floats(2, 3, 2, 5), "ids": ints(2, 3, low=0, high=9)}
PROJECTIONS = """
    q(Dense(5, activation="tanh"), x)
    q(Dense(4, use_bias=False), x)
    q(EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"), x)
    q(EinsumDense("abcd,cde->abe", (3, 5)), heads)
    q(EinsumDense("abcd,ced->aceb", (2, 3, 3)), heads)
    q(EinsumDense("...c,cd->...d", 3), x)
"""
TABLES = """
    q(Embedding(9, 7), ids)
    q(ReversibleEmbedding(9, 7), x, reverse=True)
    q(ReversibleEmbedding(9, 7, tie_weights=False), x, reverse=True)
"""
TERNARY = """
    q(Dense(7), x), q(TernaryDense(11, threshold=0.1), x)
    TernaryDense(4)(x), TernaryDense(4, threshold=0.3)(x)
"""


def scrambled(layer):
    """GPTQ and AWQ need a language model to calibrate on, so these weights are only made up."""
    for seed, weight in enumerate(layer.weights):
        if "g_idx" in weight.name:
            weight.assign(ints(*weight.shape, low=0, high=layer.kernel_scale.shape[0]))
        elif weight.dtype == "uint8":
            weight.assign(ints(*weight.shape, low=0, high=256 if "kernel" in weight.name else 4))
        else:
            weight.assign(floats(*weight.shape, low=0.01, high=0.1, seed=seed))


@pytest.mark.parametrize(
    ("lines", "how"),
    [
        (PROJECTIONS + TABLES, "Int8QuantizationConfig()"),
        pytest.param(
            PROJECTIONS + TABLES,
            "Int8QuantizationConfig(activation_quantizer=None)",
            marks=pytest.mark.exhaustive,
        ),
        (PROJECTIONS + TABLES, "Int4QuantizationConfig(block_size=4)"),
        pytest.param(
            PROJECTIONS + TABLES,
            "Int4QuantizationConfig(None, AbsMaxQuantizer(), -1)",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(PROJECTIONS, "Float8QuantizationConfig()", marks=pytest.mark.exhaustive),
        (TERNARY, "'ternary'"),
        pytest.param(PROJECTIONS, "'gptq/2/4_from_float32'", marks=pytest.mark.exhaustive),
        pytest.param(PROJECTIONS, "'gptq/8/-1_from_float32'", marks=pytest.mark.exhaustive),
        pytest.param(PROJECTIONS, "'awq/4/4_from_float32'", marks=pytest.mark.exhaustive),
    ],
    ids=lambda text: "" if "\n" in text else text,
)
@pytest.mark.filterwarnings("ignore")
def test_modes(tmp_path, lines, how):
    import keras

    def quantized(layer, x, **call):
        choice = eval(how, dict(vars(keras.quantizers)))
        if "_from_" in how:
            layer.dtype_policy = choice
        y = layer(x, **call)
        if "_from_" in how:
            scrambled(layer)
            return y
        if getattr(layer, "bias", None) is not None:
            layer.bias.assign(floats(*layer.bias.shape))
        layer.quantize(choice) if isinstance(choice, str) else layer.quantize(config=choice)
        if "Float8" in how:
            layer.inputs_scale.assign(0.003), layer.kernel_scale.assign(0.02)
        return y

    keras.utils.set_random_seed(0)
    names = {**vars(keras.layers), "q": quantized}
    assert_each_agrees(keras, lines, names, ARRAYS, tmp_path / "m.keras")


def test_int8_weights_stay_bytes(tmp_path):
    import keras
    import onnx

    model = keras.Sequential([keras.Input([64]), keras.layers.Dense(64)])
    model.quantize("int8")
    model.save(tmp_path / "m.keras")
    gf.load(tmp_path / "m.keras").save(tmp_path / "m.onnx")
    stored = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
    assert max(stored, key=np.size).itemsize == 1
