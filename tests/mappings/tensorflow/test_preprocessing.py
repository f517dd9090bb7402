"""Whole preprocessing graphs: their generated inputs, saved tables and gradients."""

import keras
import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.parity.inputs import generate_feeds
from tests.arrays import assert_close, floats, ints, strings
from tests.mappings.tensorflow.harness import all_cases, case, tf
from tests.refusals import refused

layers = keras.layers
DECODERS = {
    "base64": lambda x: tf.io.decode_png(tf.io.decode_base64(x[0])),
    "raw": lambda x: tf.reshape(tf.io.decode_raw(x, tf.uint8), [-1, 7, 5, 3]),
    "floats": lambda x: tf.reshape(2 * tf.io.decode_raw(x, tf.float32), [-1, 11]),
    "csv": lambda x: tf.io.decode_csv(
        x, [[0.0], tf.constant([], tf.int32)], ";", select_cols=[0, 3]
    ),
    "jpeg": lambda x: tf.io.decode_and_crop_jpeg(x[0], [2, 3, 8, 9]),
}


@pytest.mark.parametrize("name", DECODERS)
def test_generated_inputs_suit_a_decoder(name):
    model = case(name, DECODERS[name], strings("", "")).load("unknown sizes")
    for y in model.run(generate_feeds(model.program, 0)).values():
        assert y.size and np.isfinite(y).all()


def test_a_gradient_through_packed_rows_is_refused_and_not_zero():
    model = all_cases()["variants-mapped_rows-1"].load()
    loss = gf.trace(
        lambda x: model(x, np.int64([0, 3, 3, 5]))[0], x=gf.TensorType("float32", [5, 2])
    )
    with refused("has no gradient"):
        gf.grad(loss, wrt=["x"])


def test_serialised_floats_that_do_not_vary_leave_a_gradient_alone():
    def scaled(x, scale):
        return x * ops.parse_tensor(ops.serialize_tensor(scale), "float32")

    vector = gf.TensorType("float32", [2])
    gradient = gf.grad(gf.trace(scaled, x=vector, scale=vector), wrt=["x"])
    assert list(gradient.run({"x": floats(2), "scale": [3, 4]}).values())[-1].tolist() == [3, 4]


def test_a_table_of_tensorflow_1_is_filled_from_its_file(tmp_path):
    (tmp_path / "words.txt").write_text("apple\npear\n")
    with tf.Graph().as_default() as graph:
        table = tf.raw_ops.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
        tf.raw_ops.InitializeTableFromTextFile(
            table_handle=table, filename="words.txt", key_index=-2, value_index=-1
        )
        words, absent = tf.compat.v1.placeholder(tf.string, [None]), np.int64(-1)
        tf.raw_ops.LookupTableFind(table_handle=table, keys=words, default_value=absent, name="ids")
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert gf.load(tmp_path / "m.pb", outputs=["ids"])(strings("pear", "fig")).tolist() == [1, -1]


def assert_saved_model_agrees(module, function, folder, *inputs):
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype, f"x{i}") for i, x in enumerate(inputs)]
    serve = tf.function(lambda *xs: dict(enumerate_outputs(function(*xs))), input_signature=specs)
    tf.saved_model.save(module, folder / "model", serve.get_concrete_function())
    ours = gf.load(folder / "model").run({f"x{i}": x for i, x in enumerate(inputs)})
    for name, want in serve(*inputs).items():
        assert_close(ours[name], want.numpy())


def enumerate_outputs(results):
    return ((f"y{i}", y) for i, y in enumerate(tf.nest.flatten(results, expand_composites=True)))


@pytest.mark.exhaustive
def test_mutable_tables_are_restored(tmp_path):
    module, keys = tf.Module(), np.int64([5, 3, 9])
    module.tables = [
        tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, [7.0, 8.0], -1, -2, 8),
        tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [7.0, 8.0]),
    ]
    for table in module.tables:
        table.insert(keys, floats(3, 2))
        table.remove(keys[:1])
    assert_saved_model_agrees(
        module, lambda x: [t.lookup(x) for t in module.tables], tmp_path, keys
    )


@pytest.mark.exhaustive
def test_keras_preprocessing_layers(tmp_path):
    texts, numbers = strings("the cat sat", "", "The dog, é!"), ints(3, 2, low=0, dtype=np.int64)
    module = tf.Module()
    module.text = [
        layers.TextVectorization(ngrams=2, output_mode="tf_idf"),
        layers.TextVectorization(split="character", output_mode="count", sparse=True),
        layers.TextVectorization(ngrams=(1, 3), ragged=True),
        layers.StringLookup(num_oov_indices=0, output_mode="one_hot"),
    ]
    for layer in module.text:
        layer.adapt(tf.constant(texts))
    by_number = [
        layers.Hashing(7, salt=[1, 2], output_mode="multi_hot"),
        layers.CategoryEncoding(6, "count"),
        layers.Discretization([1, 3], output_mode="one_hot"),
    ]
    crossing = layers.HashedCrossing(9, output_mode="one_hot")

    def preprocess(x, n):
        return [f(x) for f in module.text], [f(n) for f in by_number], crossing((x, n[:, 0]))

    assert_saved_model_agrees(module, preprocess, tmp_path, texts, numbers)
