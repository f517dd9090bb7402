"""Norms, activations and attention are found as each source spells them, and in nothing else."""

import math
import os
from collections import Counter

import numpy as np
import onnx
import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

import graphferry as gf
from graphferry import ops
from graphferry.exporter.onnx.target import OPSETS
from graphferry.graph import TensorType
from graphferry.graph.interpreter import Runner
from tests.arrays import assert_close, floats

GAMMA, BETA, X = floats(8, seed=1), floats(8, seed=2), floats(2, 5, 8)
SLOPE = math.sqrt(2 / math.pi)
OPERATORS = {
    "layer_norm": "LayerNormalization",
    "rms_norm": "RMSNormalization",
    "gelu": "Gelu",
    "attention": "Attention",
    "silu": "Swish",
    "hard_swish": "HardSwish",
}
IN_PLANS = ("layer_norm", "rms_norm", "gelu", "attention")


def mean(x, axes=-1):
    return ops.reduce_mean(x, axes, keepdims=True)


def torch_norm(x, axes=-1, other_axes=None, gamma=GAMMA):
    centred = x - mean(x, axes)
    return centred / ops.sqrt(mean(centred**2, other_axes or axes) + 1e-5) * gamma + BETA


def nn_norm(x):
    variance = mean(ops.squared_difference(x, ops.stop_gradient(mean(x))))
    factor = ops.rsqrt(variance + 1e-3) * GAMMA
    return x * factor + (BETA - mean(x) * factor)


def keras_3_norm(x):
    factor = ops.rsqrt(mean(ops.square(x)) - ops.square(ops.stop_gradient(mean(x))) + 1e-3) * GAMMA
    return x * factor + (-mean(x) * factor + BETA)


def keras_2_norm(x):
    rows = ops.size_of(x, 0) * 5
    image = ops.transpose(ops.reshape(x, [1, rows, 8, 1]), (0, 2, 3, 1))
    weights = (ops.broadcast_to(np.float32(n), [rows]) for n in (1, 0))
    y = ops.batch_norm(image, *ops.moments(image, (0, 1, 2)), *weights, 1e-3)
    return ops.reshape(ops.transpose(y, (0, 3, 1, 2)), [-1, 5, 8]) * GAMMA + BETA


def heads(x, seed):
    return ops.reshape(
        x @ floats(8, 8, seed=seed, low=-0.5, high=0.5), [ops.size_of(x, 0), 5, 2, 4]
    )


def torch_attention(x, mask=floats(1, 1, 1, 5), axis=-1):  # noqa: B008
    q, k, v = (ops.transpose(heads(x, seed), (0, 2, 1, 3)) for seed in range(3))
    weights = ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)) / 2 + mask, axis)
    return ops.transpose(weights @ v, (0, 2, 1, 3))


def keras_2_attention(x):
    scores = ops.einsum(heads(x, 1), heads(x, 0) * 0.5, equation="aecd,abcd->acbe")
    return ops.einsum(ops.softmax(scores, 3), heads(x, 2), equation="acbe,aecd->abcd")


def torch_gelu(x, root=2**0.5, half=0.5):
    return x * (ops.erf(x / root) + 1) * half


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + ops.tanh(SLOPE * (x + cubic * x**3)))


def transformer(norm, gelu, attention):
    def function(x):
        for seed in range(2):
            x = norm(x + ops.reshape(attention(x), [-1, 5, 8]))
            x = norm(x + gelu(x @ floats(8, 12, seed=seed)) @ floats(12, 8, seed=seed))
        return x

    return function


def written(model, path, opset):
    model.save(path, opset=opset)
    onnx.checker.check_model(path, full_check=True)
    nodes = list(onnx.load(path).graph.node)
    for node in nodes:
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return Counter(node.op_type for node in nodes)


def check(model, expected, folder, x=X, opset=24):
    """The plan and the export have just the `expected` ops, and agree with the interpreter."""
    counts = written(model, path := folder / "model.onnx", opset)
    assert {op: counts[name] for op, name in OPERATORS.items() if counts[name]} == expected
    (want,) = Runner(model.program.graph)(x)
    session = onnxruntime.InferenceSession(path)
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], want, 5e-4)
    assert_close(model(x), want, 5e-4)
    planned = Counter(
        n.op.name.removeprefix("zeroing_") for n in model.executor.compiled_for([x])[0].graph.walk()
    )
    if x.size:
        assert [planned[op] for op in IN_PLANS] == [expected.get(op, 0) for op in IN_PLANS]


def traced(function, dtype="float32"):
    return gf.trace(lambda x: function(x), x=TensorType(dtype, (None, 5, 8)))


TRANSFORMERS = {
    "PyTorch": transformer(torch_norm, torch_gelu, torch_attention),
    "tf.nn": transformer(nn_norm, tanh_gelu, keras_2_attention),
    "Keras 2": transformer(keras_2_norm, torch_gelu, keras_2_attention),
    "Keras 3.0": transformer(
        keras_3_norm, lambda x: 0.5 * x * ops.erfc(-x * 0.5**0.5), keras_2_attention
    ),
}


@pytest.mark.parametrize("source", TRANSFORMERS)
def test_a_transformer(source, tmp_path):
    check(traced(TRANSFORMERS[source]), {"layer_norm": 4, "gelu": 2, "attention": 2}, tmp_path)


def test_a_transformer_that_keras_wrote(tmp_path):
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    layers, x = keras.layers, keras.Input((5, 8))
    y = layers.LayerNormalization(beta_initializer="normal")(layers.MultiHeadAttention(2, 4)(x, x))
    y = layers.RMSNormalization()(layers.Dense(8, "gelu")(y))
    network = keras.Model(x, layers.Dense(8, "hard_silu")(layers.Dense(8, "silu")(y)))
    function = tf.function(lambda x: network(x), autograph=False)
    frozen = convert_variables_to_constants_v2(
        function.get_concrete_function(tf.TensorSpec([None, 5, 8]))
    )
    (tmp_path / "model.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    check(gf.load(tmp_path / "model.pb"), dict.fromkeys(OPERATORS, 1), tmp_path)


@pytest.mark.parametrize(("opset", "version", "gelus"), [(None, 18, 0), (20, 20, 2)])
def test_raising_leaves_the_opset_as_it_is(opset, version, gelus, tmp_path):
    counts = written(traced(TRANSFORMERS["PyTorch"]), path := tmp_path / "model.onnx", opset)
    assert (counts["LayerNormalization"], counts["Gelu"], counts["Attention"]) == (4, gelus, 0)
    assert onnx.load(path).opset_import[0].version == version


@pytest.mark.parametrize("opset", OPSETS)
def test_onnxruntime_runs_what_is_raised_at_each_opset(opset, tmp_path):
    def function(x):
        x = ops.rms_norm(ops.hard_swish(ops.silu(x)), GAMMA)
        return torch_attention(torch_gelu(torch_norm(x * ops.sigmoid(x))))

    written(model := traced(function), path := tmp_path / "model.onnx", opset)
    assert_close(onnxruntime.InferenceSession(path).run(None, {"x": X})[0], model(X), 5e-4)


def with_its_mean(x):
    return torch_norm(x) * mean(x)


def with_its_weights(x):
    weights = ops.softmax(x @ ops.matrix_transpose(x))
    return weights @ x + mean(weights)


FORMS = {
    "a residual with a large mean": (lambda x: torch_norm((x + 300) + ops.sin(x)), "layer_norm"),
    "two axes": (lambda x: torch_norm(x, (1, 2), gamma=floats(5, 8)), "layer_norm"),
    "a scale for each row": (lambda x: torch_norm(x, gamma=floats(5, 1)), "layer_norm"),
    "a scale of a higher rank": (lambda x: torch_norm(x, gamma=floats(1, 1, 1, 8)), "layer_norm"),
    "another reader of the mean": (with_its_mean, "layer_norm"),
    "a middle axis": (lambda x: torch_norm(x, 1), None),
    "a mean over other axes": (lambda x: torch_norm(x, (1, 2), -1), "rms_norm"),
    "a variance over other axes": (lambda x: torch_norm(x, -1, 1), None),
    "epsilon after the root": (lambda x: x / (ops.sqrt(mean(x * x)) + 0.1), None),
    "Llama's norm": (lambda x: GAMMA * (x * (1 / ops.sqrt(mean(x**2) + 1e-6))), "rms_norm"),
    "a sum of squares": (lambda x: x / ops.sqrt(ops.reduce_sum(x * x, -1, True) + 1e-6), None),
    "GELU of a multiple": (lambda x: torch_gelu(x * 3), "gelu"),
    "factored GELU": (lambda x: x * (1 + ops.tanh(x * SLOPE * (1 + 0.044715 * x * x))) / 2, "gelu"),
    "a rough root": (lambda x: torch_gelu(x, root=1.4142), None),
    "a rough half": (lambda x: torch_gelu(x, half=0.501), None),
    "a rough cubic": (lambda x: tanh_gelu(x, 0.0447), None),
    "erfc of the wrong sign": (lambda x: 0.5 * x * ops.erfc(x * 0.5**0.5), None),
    "SiLU": (lambda x: ops.sigmoid(x) * x, "silu"),
    "quick GELU": (lambda x: x * ops.sigmoid(x * 1.702), None),
    "hard-swish by clipping": (lambda x: x * ops.clip(x / 6 + 0.5, 0, 1), "hard_swish"),
    "hard-swish before a floor": (lambda x: ops.floor(x * ops.relu6(x + 3) / 6), None),
    "a softmax over queries": (lambda x: torch_attention(x, axis=2), None),
    "another reader of the weights": (with_its_weights, None),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form(name, tmp_path):
    function, op = FORMS[name]
    check(traced(function), {op: 1} if op else {}, tmp_path, X * 2)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("float32").min, -1e4])
@pytest.mark.parametrize("opset", [23, 25])
def test_a_mask_that_hides_a_whole_row(hidden, opset, tmp_path):
    mask = np.where(np.tri(5, k=-1), 0, hidden).astype("float32")
    check(traced(lambda x: torch_attention(x, mask)), {"attention": 1}, tmp_path, opset=opset)


@pytest.mark.parametrize("spoilt", ["nothing", "query", "key", "value"])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("float32").min])
def test_weights_that_are_zeroed_where_they_are_nan(hidden, spoilt, tmp_path):
    def function(x):
        q, k, v = (ops.reshape(x[..., n : n + 2], [-1, 1, 5, 2]) for n in (0, 2, 4))
        mask = np.where(np.tri(5, k=-1), 0, hidden).astype("float32")
        weights = ops.softmax(q @ ops.matrix_transpose(k) + mask)
        return ops.select(ops.is_nan(weights), 0, weights) @ v

    x = X.copy()
    x[0, 2, {"query": 0, "key": 2, "value": 4, "nothing": 6}[spoilt]] = np.nan
    check(traced(function), {"attention": 1}, tmp_path, x)


def test_attention_on_an_empty_batch(tmp_path):
    check(traced(torch_attention), {"attention": 1}, tmp_path, X[:0])


@pytest.mark.parametrize("mask", [(), (np.tri(5, k=-1, dtype=bool),), (floats(2, 1, 1, 5),)])
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_attention_goes_to_onnx_and_back(mask, causal, tmp_path):
    def function(x):
        q = ops.reshape(x, [-1, 4, 5, 2])
        k, v = q[:, :2] * 0.7, q[:, 2:]
        return ops.attention(q, k, v, *mask, causal=causal, groups=2, zero_masked_rows=True)

    check(model := traced(function), {"attention": 1}, tmp_path)
    again = gf.load(tmp_path / "model.onnx")
    assert ops.attention in [node.op for node in again.program.graph.walk()]
    assert_close(again(X), model(X))
