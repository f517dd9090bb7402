import numpy as np
import pytest
from onnx import helper

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import check, const, make_model, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def inputs_of(op, directions, lengths=(4, 2, 1)):
    width = 2 * GATES[op]
    weights = [floats(directions, *shape) / 2 for shape in [(width, 5), (width, 2), (2 * width,)]]
    inputs = [floats(4, 3, 5), *weights, np.int32(lengths), floats(directions, 3, 2)]
    if op == "LSTM":
        inputs += [floats(directions, 3, 2, seed=1), floats(directions, 6, seed=2)]
    return inputs


def check_layer(op, *inputs, **attrs):
    check(op, *inputs, opset=14, outputs=3 if op == "LSTM" else 2, hidden_size=2, **attrs)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_directions_and_lengths(op, direction):
    inputs = inputs_of(op, 2 if direction == "bidirectional" else 1, (4, 2, 0))
    check_layer(op, *inputs, direction=direction)
    check_layer(op, inputs[0], *map(const, inputs[1:3]), direction=direction)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("LSTM", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        ("GRU", {"activations": ["HardSigmoid", "Elu", "Sigmoid", "LeakyRelu"]}),
        (
            "LSTM",
            {
                "activations": [
                    "Sigmoid",
                    "Affine",
                    "ScaledTanh",
                    "HardSigmoid",
                    "ThresholdedRelu",
                    "Softplus",
                ],
                "activation_alpha": [0.5, 1.5, 0.3, 0.1],
                "activation_beta": [0.1, 0.7, 0.4],
            },
        ),
    ],
)
def test_attributes(op, attrs):
    check_layer(op, *inputs_of(op, 2), direction="bidirectional", **attrs)


def test_batch_first_layout():
    x, *rest, h, cell, peepholes = inputs = inputs_of("LSTM", 2)
    feeds, outputs = dict(zip("abcdefgh", inputs, strict=True)), ["y", "y_h", "y_c"]
    node = helper.make_node("LSTM", list(feeds), outputs, hidden_size=2, direction="bidirectional")
    y, *states = run_onnxruntime(make_model([node], feeds, outputs, 14), feeds)
    want = [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)]
    x, h, cell = (tensor.swapaxes(0, 1) for tensor in (x, h, cell))
    attrs = {"direction": "bidirectional", "layout": 1}
    check_layer("LSTM", x, *rest, h, cell, peepholes, expected=want, **attrs)


def test_a_length_beyond_the_input_is_refused():
    with pytest.raises(gf.GraphFerryError, match="sequence_lens"):
        check_layer("GRU", *inputs_of("GRU", 1, (5, 1, 1)), expected=[])
