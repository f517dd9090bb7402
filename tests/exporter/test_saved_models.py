"""The variables and Python functions of a SavedModel, as TensorFlow and Keras load them."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import graphferry as gf
from graphferry import ops
from graphferry.exporter.tensorflow import writer
from graphferry.graph import TensorType
from graphferry.graph.dtypes import as_dtype
from tests.arrays import assert_close, floats
from tests.exporter.test_tensorflow_files import (
    LOADERS,
    X,
    model_of,
    run_as_function,
    run_in_session,
)
from tests.mappings.tensorflow.harness import tf

W = floats(3, 3)


@pytest.fixture
def saved(tmp_path):
    def saved(model):
        model.save(tmp_path / "saved", format="saved_model")
        return str(tmp_path / "saved")

    return saved


def saved_again(folder):
    tf.saved_model.save(tf.saved_model.load(folder), again := f"{folder}_again")
    return again


@LOADERS
def test_weights_in_loops_and_branches_are_variables_beyond_the_graphs_limit(
    run, saved, monkeypatch
):
    monkeypatch.setattr(writer, "MOST_BYTES", 20_000)
    wide, narrow = floats(3, 2000), floats(2000, 3) / 500

    def step(i, x):
        return ops.cond(i > 0, lambda: [ops.tanh(x @ wide) @ narrow], lambda: [x @ W])

    model = model_of(lambda x: [ops.repeat(3, step, [x])[0] @ W])
    folder = saved(model)
    assert_close(run(folder, {"x": X})["y"], model(X))
    shapes = sorted(tuple(each.shape) for each in tf.saved_model.load(folder).variables)
    assert shapes == [(3, 3), (3, 2000), (2000, 3)]


@LOADERS
def test_tied_weights_are_stored_once(run, saved):
    table = floats(50, 3)
    swapped = table[[1, 0, *range(2, 50)]]
    model = model_of(lambda x: [ops.tanh(ops.tanh(x @ table.T.copy()) @ table) @ swapped.T])
    folder = saved(model)
    assert_close(run(folder, {"x": X})["y"], model(X))
    assert len(tf.saved_model.load(folder).variables) == 2


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float8_e5m2", "complex128"]
)
def test_variables_of_each_kind_of_dtype(dtype, saved):
    table = np.random.default_rng(0).integers(0, 3, (20, 30)).astype(as_dtype(dtype)).T
    model = model_of(
        lambda x: [ops.cast(ops.gather(table, x), "float32")], type=TensorType("int32", [2])
    )
    folder, feeds = saved(model), {"x": np.array([7, 29], np.int32)}
    for run in (run_in_session, run_as_function):
        assert_close(run(folder, feeds)["y"], model.run(feeds)["y"])


def test_a_session_saves_and_restores_the_variables(saved, tmp_path):
    folder = saved(model_of(lambda x: [x @ W]))
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        saver = tf.compat.v1.saved_model.load(session, ["serve"], folder).saver_def
        session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(tmp_path / "copy")})
    key = "variables/0/.ATTRIBUTES/VARIABLE_VALUE"
    assert_close(tf.train.load_variable(str(tmp_path / "copy"), key), W)


@pytest.mark.parametrize("endpoint", ["serve", "serving_default"])
def test_a_keras_layer_may_omit_or_give_an_input_with_a_default(endpoint, saved):
    defaults = {"a": X + 1, "zeros": np.zeros_like(X)}
    model = model_of(
        lambda a, x, z: [x @ W * a + z, -x], ("a", "x", "zeros"), ("y", "b"), defaults=defaults
    )
    layer = keras.layers.TFSMLayer(saved(model), call_endpoint=endpoint)
    assert len(layer.weights) == 1
    assert_close(layer(X)["y"].numpy(), X @ W * (X + 1))
    assert_close(layer(X, a=X[:1])["y"].numpy(), X @ W * X[:1])


def test_serve_carries_the_state_from_call_to_call(saved):
    model = model_of(lambda x, seen: [x + seen[-1], ops.concat(seen, x)], state={"seen": X[:1]})
    folder = saved(model)
    serve = tf.saved_model.load(folder).serve
    assert_close(serve(X).numpy(), X + X[0])
    assert_close(serve(X).numpy(), X + X[1])
    assert_close(run_in_session(saved_again(folder), {"x": X})["y"], X + X[0])


def test_a_keras_layer_carries_the_state(saved):
    type, state = TensorType("float32", X.shape), {"total": X}
    model = model_of(lambda x, total: [x @ W + total, total + x], type=type, state=state)
    layer = keras.layers.TFSMLayer(saved(model))
    for count in (1, 2, 3):
        assert_close(layer(X).numpy(), X @ W + count * X)


@pytest.mark.parametrize("has_default", [False, True])
def test_awkward_keys_load_and_save_again(has_default, tmp_path):
    names = ("a.1", "a_1", "A_1", "b:0", "in", "self", "é", "0")
    feeds = {name: X * 2**power for power, name in enumerate(names)}
    model = model_of(
        lambda *xs: [xs[0] @ W, *xs[1:]],
        names,
        tuple(f"{name}:1" for name in names),
        defaults={"b:0": X} if has_default else {},
    )
    folder, expected = str(tmp_path / "saved"), model.run(feeds)
    notes = model.save(folder, format="saved_model").notes
    words = {"a.1": "a_1_", "in": "in_", "self": "self_"}
    assert [note.split()[-1] for note in notes] == ["in_", "self_", "a_1_"]
    by_keyword = {words.get(name, name): x for name, x in feeds.items()}
    loaded = tf.saved_model.load(again := saved_again(folder))
    for results in (
        run_in_session(folder, feeds),
        gf.load(folder).run(feeds),
        run_as_function(folder, by_keyword),
        loaded.serve(
            {name: x for name, x in feeds.items() if name not in model.program.defaults},
            *[feeds["b:0"]][:has_default],
        ),
    ):
        for name, y in expected.items():
            assert_close(np.asarray(results[name]), y)
    # TensorFlow names the new signature's inputs after the keywords, as far as nodes can be.
    keys = ("a_1_", "a_1", "A_1_1", "b_0", "in_", "self_", "x_", "arg_0")
    results = run_in_session(again, dict(zip(keys, feeds.values(), strict=True)))
    for name, y in expected.items():
        assert_close(results[name], y)


def _running_state(x):
    first = ops.broadcast_to(ops.zero(x.dtype), ops.shape_of(x)[1:])
    return ops.scan(lambda h, row: ([y := ops.tanh(h[0] @ W + row[0])], [y]), [first], [x])[1][0]


def _halved(x):
    return ops.reshape(x, [ops.size_of(x, 0) // 2, -1])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ops.concat(x[1:, :, 1:], x[::-1, :, :2]), (None, 2, 3)),
        (lambda x: x * (ops.erf(x / 2**0.5) + 1) * 0.5, (None, 2, 3)),
        (_running_state, (4, 2, 3)),
        (_running_state, (None, None, 3)),
        (_halved, (None, 2, 3)),
        (lambda x: ops.conv(x, floats(2, 3, 5), strides=(2,)), (None, None, 3)),
    ],
    ids=["slices", "gelu", "list", "open list", "divided size", "open convolution"],
)
def test_tensorflows_tflite_converter_takes_the_file(function, shape, saved):
    model, x = model_of(lambda x: [function(x)], type=TensorType("float32", shape)), floats(4, 2, 3)
    content = tf.lite.TFLiteConverter.from_saved_model(saved(model)).convert()
    run = Interpreter(model_content=content).get_signature_runner("serving_default")
    assert_close(run(x=x)["y"], model(x))


@pytest.mark.parametrize(("pad", "pools"), [(0, 1), (1, 1), (2, 2)])
def test_a_max_pool_is_plain_unless_a_window_holds_only_padding(pad, pools, tmp_path):
    x = floats(1, 4, 4, 2)
    model = model_of(
        lambda x: [ops.max_pool(x, [2, 2], padding=[(pad, 0)] * 2, finite=False)],
        type=TensorType("float32", x.shape),
    )
    model.save(tmp_path / "model.pb")
    nodes = tf.compat.v1.GraphDef.FromString((tmp_path / "model.pb").read_bytes()).node
    assert [node.op for node in nodes].count("MaxPool") == pools
    model.save(folder := str(tmp_path / "saved"), format="saved_model")
    assert_close(run_in_session(folder, {"x": x})["y"], model(x))
