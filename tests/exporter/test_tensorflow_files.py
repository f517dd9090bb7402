"""The names, signatures and checks of the frozen graphs and SavedModels that are written."""

import gc

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.exporter.options import Options
from graphferry.exporter.saving import save
from graphferry.exporter.tensorflow import writer
from graphferry.graph import Builder, Program, TensorType
from tests.arrays import assert_close, floats
from tests.mappings.tensorflow.harness import tf

X = floats(2, 3)


def model_of(function, inputs=("x",), outputs=("y",), type=None, **fields):
    with Builder() as builder:
        count = len(inputs) + len(fields.get("state", ()))
        args = [builder.input(type or TensorType("float32", [None, 3])) for _ in range(count)]
        graph = builder.finish(function(*args))
    return gf.Model(Program(graph, inputs, outputs, **fields))


def run_in_session(folder, feeds):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = meta_graph.signature_def["serving_default"]
        fetches = {key: info.name for key, info in signature.outputs.items()}
        return session.run(fetches, {signature.inputs[key].name: x for key, x in feeds.items()})


def run_as_function(folder, feeds):
    signature = tf.saved_model.load(str(folder)).signatures["serving_default"]
    gc.collect(1)
    results = signature(**{k: tf.constant(x) for k, x in feeds.items()})
    return {key: y.numpy() for key, y in results.items()}


def run_on_core(folder, feeds):
    return gf.load(folder).run(feeds)


LOADERS = pytest.mark.parametrize("run", [run_in_session, run_as_function, run_on_core])


@LOADERS
def test_a_saved_model_keeps_every_name_and_its_control_flow(run, tmp_path):
    def function(a, b):
        _, (sums,) = ops.scan(lambda s, x: ([s[0] + x[0]], [s[0] * b[0]]), [a[0]], [a])
        (chosen,) = ops.cond(ops.reduce_sum(a) > 0, lambda: [a * 2], lambda: [b[:1]])
        return [sums, chosen, a]

    model = model_of(function, ("a:0", "my input"), ("y:1", "/y é", "a:0"))
    model.save(tmp_path / "saved", format="saved_model")
    for sign in (1, -1):
        feeds = {"a:0": sign * X, "my input": X + 1}
        results, expected = run(tmp_path / "saved", feeds), model.run(feeds)
        assert results.keys() == expected.keys()
        for name in expected:
            assert_close(results[name], expected[name])


@LOADERS
@pytest.mark.parametrize("is_nested", [False, True])
def test_asserts_fire(run, is_nested, tmp_path):
    def checked(x):
        ops.check(x < 10, x, message="too large")
        return []

    def function(x):
        ops.cond(x[0][0] > 0, lambda: checked(x), list) if is_nested else checked(x)
        return [x + 1]

    model_of(function).save(tmp_path / "saved", format="saved_model")
    assert_close(run(tmp_path / "saved", {"x": abs(X)})["y"], abs(X) + 1)
    with pytest.raises((tf.errors.InvalidArgumentError, gf.GraphFerryError), match="too large"):
        run(tmp_path / "saved", {"x": X + 20})


def test_a_frozen_graph_keeps_the_names_that_it_can(tmp_path):
    names = ("a:0", "b", "c d"), ("y:0", "y:1", "z", "_w")
    model = model_of(lambda a, b, c: [a + b, a * b, -c, c + 1], *names)
    written = save(model.program, tmp_path / "model.pb", Options())
    assert (written.renamed_inputs, written.renamed_outputs) == ({"c d": "c_d:0"}, {"_w": "x_w:0"})
    loaded = gf.load(tmp_path / "model.pb")
    assert list(loaded.inputs) == ["a:0", "b:0", "c_d:0"]
    assert list(loaded.outputs) == ["y:0", "y:1", "z:0", "x_w:0"]
    assert_close(loaded.run({"a": X, "b": X, "c_d": X})["y:1"], X * X)


@LOADERS
def test_defaults_and_state_need_not_be_fed(run, tmp_path):
    model = model_of(lambda x, n: [x * n, n + 1], defaults={"x": X}, state={"count": X + 5})
    written = save(model.program, tmp_path / "saved", Options("saved_model"))
    assert "count_next" in written.notes[0]
    first = run(tmp_path / "saved", {})
    assert_close(first["y"], X * (X + 5))
    assert_close(run(tmp_path / "saved", {"count": first["count_next"]})["y"], X * (X + 6))


def test_a_broadcast_constant_stays_small(tmp_path):
    wide = np.broadcast_to(X[0], (10_000, 3)).copy()
    model_of(lambda x: [ops.concat(x, wide)]).save(tmp_path / "saved", format="saved_model")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < wide.nbytes / 20
    assert_close(run_in_session(tmp_path / "saved", {"x": X})["y"], np.concatenate([X, wide]))


def test_a_model_too_large_for_a_protocol_buffer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_BYTES", 1000)
    with pytest.raises(gf.GraphFerryError, match="over 2 GB"):
        model_of(lambda x: [x @ floats(3, 100)]).save(tmp_path / "model.pb")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("batch", [1, None])
def test_a_convolution_is_written_in_the_ops_that_tensorflow_fuses(batch, tmp_path):
    def layer(x):
        y = ops.conv(x, floats(3, 3, 2, 4), padding=((1, 1), (1, 1))) + floats(4)
        return [ops.reduce_mean(ops.relu6(y), (1, 2))]

    model_of(layer, type=TensorType("float32", [batch, 8, 8, 2])).save(tmp_path / "model.pb")
    nodes = tf.compat.v1.GraphDef.FromString((tmp_path / "model.pb").read_bytes()).node
    by_name = {node.name: node for node in nodes}
    chain = [nodes[-1]]
    while chain[0].input:
        chain.insert(0, by_name[chain[0].input[0]])
    for_an_empty_batch = [] if batch else ["Reshape", "EnsureShape", "Reshape"]
    expected = [
        "Placeholder",
        "Conv2D",
        "BiasAdd",
        "Relu6",
        *for_an_empty_batch,
        "Mean",
        "Identity",
    ]
    assert [node.op for node in chain] == expected
