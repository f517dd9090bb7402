"""Networks, written as Flax writes them, become ordinary layers."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from jax import lax
from jax.experimental import jax2tf

import graphferry as gf
from graphferry.cli import main
from tests.arrays import assert_close, floats, ints
from tests.mappings.stablehlo.harness import Case, feeds_of, load
from tests.mappings.tensorflow.harness import tf
from tests.parity.references import run_in_this_process

LAYOUT = ("NHWC", "HWIO", "NHWC")


def cnn(x):
    x = lax.conv_general_dilated(x, floats(3, 3, 3, 4), (1, 1), "SAME", dimension_numbers=LAYOUT)
    x = lax.reduce_window(
        jax.nn.relu(x + floats(4)), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME"
    )
    x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    x = jax.nn.sigmoid(lax.conv_transpose(x, floats(2, 2, 4, 2), (2, 2), "VALID"))
    return jax.nn.softmax(x.reshape(x.shape[0], -1) @ floats(32, 5) + floats(5))


def layer_norm(x):
    mean = x.mean(-1)
    variance = jnp.maximum(0, jnp.square(x).mean(-1) - jnp.square(mean))
    return (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-6) * floats(8)) + floats(
        8, seed=1
    )


def transformer(tokens):
    x = layer_norm(jnp.take(floats(20, 8), tokens, axis=0))
    q, k, v = (jnp.einsum("btc,chd->bthd", x, floats(8, 2, 4, seed=seed) / 4) for seed in range(3))
    scores = jnp.where(
        jnp.tri(tokens.shape[1], dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q / 2, k), -1e9
    )
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    return jax.nn.gelu(x + jnp.einsum("bthd,hdc->btc", mixed, floats(2, 4, 8)))


def exported(case, folder):
    model = load(case.graph)
    case.check(model.run(feeds_of(case.inputs)).values())
    model.save(folder / "model.onnx")
    return [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]


def test_a_cnn_has_only_its_layers(tmp_path):
    op_types = exported(Case(cnn, (floats(2, 8, 8, 3),), "b,8,8,3"), tmp_path)
    layers = "Conv Relu MaxPool AveragePool ConvTranspose Sigmoid Gemm Softmax"
    assert [
        op for op in op_types if op not in ("Identity", "Transpose", "Reshape")
    ] == layers.split()


def test_a_transformer_has_a_plain_gather_and_whole_norms(tmp_path):
    op_types = exported(Case(transformer, (ints(3, 6, low=-9, high=20),), "b,6"), tmp_path)
    assert [op_types.count(op) for op in ("Gather", "LayerNormalization", "Softmax")] == [1, 1, 1]
    assert not {"Shape", "Expand", "GatherND", "Einsum"} & set(op_types)


def test_the_exact_gelu_is_found_in_its_polynomials(tmp_path):
    case = Case(lambda x: jax.nn.gelu(x, approximate=False), (floats(2, 50, low=-6, high=6),))
    op_types = exported(case, tmp_path)
    assert op_types.count("Erf") == 1
    assert not {"Where", "Exp"} & set(op_types)


def test_argmax_sort_and_running_sums_are_single_ops():
    case = Case(lambda x: (x.argmax(1), x.argsort(1), x.cumsum(1)), (ints(2, 50),), "b,50")
    op_names = [node.op.name for node in load(case.graph).program.graph.walk()]
    assert [op_names.count(name) for name in ("argmax", "top_k", "cumsum", "select")] == [
        1,
        1,
        1,
        0,
    ]


def test_a_variable_that_is_written_back_unchanged_stays_a_weight(tmp_path):
    module = tf.Module()
    module.mean = tf.Variable(floats(3))

    @tf.function(input_signature=[tf.TensorSpec([3])], autograph=False)
    def serve(x):
        y, mean = jax2tf.convert(lambda x, mean: (x - mean, mean), with_gradient=False)(
            x, module.mean
        )
        module.mean.assign(mean)
        return y

    tf.saved_model.save(module, tmp_path, serve)
    model = gf.load(tmp_path)
    assert len(model.weights) == 1
    assert_close(model(floats(3)), np.zeros(3, "float32"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_a_transformer_with_an_open_batch_converts_strictly(suffix, tmp_path, monkeypatch):
    run_in_this_process(monkeypatch)
    function = jax2tf.convert(transformer, polymorphic_shapes=["b,6"], with_gradient=False)
    module = tf.Module()
    module.serve = tf.function(
        function, [tf.TensorSpec([None, 6], tf.int32, "tokens")], autograph=False
    )
    tf.saved_model.save(module, tmp_path / "saved", module.serve)
    result = CliRunner().invoke(
        main, ["convert", str(tmp_path / "saved"), "-o", str(tmp_path / f"m.{suffix}"), "--strict"]
    )
    assert result.exit_code == 0, result.output
