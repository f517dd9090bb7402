"""What an export keeps of its source besides the results: unused inputs, metadata and seeds."""

import pickle

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry.cli import main
from tests.mappings.tensorflow.harness import tf

X = np.float32([1, -2])
FEEDS = {"mask": np.ones((1, 3), np.int64), "x": X, "other": X, "spare": X}
SOURCE = """g (int64[N,3] mask, float[2] x, float[2] other, float[2] spare)
  => (float[2] y, float[2] z) <float[2] spare = {1, 2}> { h = Neg(x) y = Relu(h) z = Abs(other) }"""


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def session(source):
    content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(content)


def names(arguments):
    return [argument.name for argument in arguments]


@pytest.fixture(params=["direct", "ferry", "pickle"])
def load(request, tmp_path):
    def load(source, **options):
        if request.param == "ferry":
            gf.load(source).save(tmp_path / "m.ferry")
            source = tmp_path / "m.ferry"
        model = gf.load(source, **options)
        return pickle.loads(pickle.dumps(model)) if request.param == "pickle" else model

    return load


def test_onnx_keeps_unused_inputs_as_they_were_declared(load, tmp_path):
    model = load(parsed(SOURCE))
    assert list(model.inputs) == ["x", "other"]
    model.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    source, copy = session(parsed(SOURCE)), session(tmp_path / "m.onnx")
    assert list(map(str, copy.get_inputs())) == list(map(str, source.get_inputs()))
    for feeds in (FEEDS, {name: x for name, x in FEEDS.items() if name != "spare"}):
        assert_array_equal(copy.run(None, feeds), source.run(None, feeds))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"outputs": ["y"]}, ["mask", "x"]),
        ({"outputs": ["y"], "inputs": ["h"]}, ["mask", "h"]),
        ({"fixed": {"mask": FEEDS["mask"]}}, ["x", "other"]),
    ],
)
def test_inputs_that_were_cut_away_are_not_demanded(options, expected, load, tmp_path):
    load(parsed(SOURCE), **options).save(tmp_path / "m.onnx")
    assert names(session(tmp_path / "m.onnx").get_inputs()) == expected


def test_a_saved_model_takes_the_feeds_of_its_source(load, tmp_path):
    load(parsed(SOURCE)).save(tmp_path / "first", format="saved_model")
    loaded = tf.saved_model.load(str(tmp_path / "first"))
    results = loaded.signatures["serving_default"](**{n: tf.constant(x) for n, x in FEEDS.items()})
    assert_array_equal(results["y"], [0, 2])

    load(tmp_path / "first").save(tmp_path / "m.onnx")
    assert names(session(tmp_path / "m.onnx").get_inputs()) == ["mask", "other", "x"]
    assert_array_equal(session(tmp_path / "m.onnx").run(["y"], FEEDS), [[0, 2]])


def run_graph_def(graph_def, fetch, feeds):
    with tf.Graph().as_default(), tf.compat.v1.Session() as running:
        tf.import_graph_def(graph_def, name="")
        return running.run(fetch, feeds)


@pytest.mark.parametrize("shape", [None, [None, 3], []])
def test_a_frozen_graphs_spare_placeholder_may_be_fed_or_not(shape, load, tmp_path):
    with tf.Graph().as_default() as graph:
        x, labels = (tf.compat.v1.placeholder(tf.float32, [2], name) for name in ("x", "labels"))
        tf.compat.v1.placeholder(tf.float32, shape, "spare")
        tf.subtract(tf.negative(x, "y"), labels, "difference")
        tf.negative(x, "z")
    model = load(graph.as_graph_def(), outputs=["z:0"])
    model.save(tmp_path / "m.onnx")
    model.save(tmp_path / "m.pb")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    written = tf.compat.v1.GraphDef.FromString((tmp_path / "m.pb").read_bytes())
    assert "labels" not in names(written.node)
    for feeds in ({"x:0": X}, {"x:0": X, "spare:0": np.ones(() if shape == [] else (2, 3), "f")}):
        assert_array_equal(session(tmp_path / "m.onnx").run(None, feeds), [-X])
        assert_array_equal(run_graph_def(written, "z:0", feeds), -X)


def test_a_large_spare_placeholder_takes_no_room(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.float32, [10**4, 10**4], "spare")
        tf.negative(tf.compat.v1.placeholder(tf.float32, [2], "x"), "y")
    for path in (tmp_path / "m.onnx", tmp_path / "m.pb"):
        gf.load(graph.as_graph_def()).save(path)
        assert path.stat().st_size < 1000
        assert list(gf.load(path).program.unused_inputs) == ["spare:0"]


def test_a_conversion_with_unused_inputs_is_verified(tmp_path):
    onnx.save(parsed(SOURCE), source := tmp_path / "m.onnx")
    words = ["convert", str(source), "-o", str(tmp_path / "copy.onnx"), "--strict"]
    assert CliRunner().invoke(main, words).exit_code == 0


def test_an_unused_input_that_the_target_cannot_take_is_dropped_with_a_note(tmp_path):
    model = gf.load(parsed("g (seq(float[2]) s, float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert "dropped the unused input 's'" in model.save(tmp_path / "m.pb").notes[0]


def test_metadata_survives(load, tmp_path):
    source = parsed(SOURCE)
    source.doc_string, source.domain, source.model_version = "About \N{SNOWMAN}", "org.acme", 2**40
    source.graph.doc_string = "The graph"
    onnx.helper.set_model_props(source, {"labels": "cat\ndog", "empty": ""})
    for info in (*source.graph.input, *source.graph.output):
        info.doc_string = f"About {info.name}"
    load(source).save(tmp_path / "m.onnx")
    copy = onnx.load(tmp_path / "m.onnx")
    for field in ("doc_string", "domain", "model_version", "metadata_props"):
        assert getattr(copy, field) == getattr(source, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(copy.graph, field) == getattr(source.graph, field)


@pytest.mark.parametrize(
    "body",
    [
        "y = RandomUniform<shape=[4,8], low=-1.0, high=3.0, seed=5.0>()",
        "y = RandomNormal<shape=[4,8], mean=1.0, scale=2.0, seed=0.0>()",
        "y = RandomUniformLike<seed=7.0>(x)",
        "y = RandomNormalLike<seed=-3.0>(x)",
        "n = Multinomial<sample_size=8, seed=2.0>(x) y = Cast<to=1>(n)",
        "y = Dropout<seed=11>(x, half, yes)",
    ],
)
def test_onnx_seeds_give_the_draws_of_the_source(body, load, tmp_path):
    constants = "<float half = {0.5}, bool yes = {1}>"
    source = parsed(f"g (float[4,8] x) => (float[4,8] y) {constants} {{ {body} }}")
    load(source).save(tmp_path / "m.onnx")
    feeds = {"x": np.full((4, 8), 0.5, np.float32)}
    expected = session(source).run(None, feeds)
    assert_allclose(session(tmp_path / "m.onnx").run(None, feeds), expected, atol=1e-6)


def test_tensorflow_seeds_survive(tmp_path):
    seeds, shape = {"seed": 3, "seed2": 2**40}, [50]
    with tf.Graph().as_default() as graph:
        draws = [
            tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32, **seeds),
            tf.raw_ops.TruncatedNormal(shape=shape, dtype=tf.float32, **seeds),
            tf.raw_ops.RandomGamma(shape=shape, alpha=2.0, **seeds),
            tf.raw_ops.RandomPoissonV2(shape=shape, rate=4.0, dtype=tf.float32, **seeds),
        ]
        tf.stack(draws, name="y")
    model = gf.load(graph.as_graph_def())
    model.save(tmp_path / "m.pb")
    model.save(tmp_path / "m.onnx")
    written = tf.compat.v1.GraphDef.FromString((tmp_path / "m.pb").read_bytes())
    expected = run_graph_def(graph.as_graph_def(), "y:0", {})
    assert_array_equal(run_graph_def(written, "y:0", {}), expected)
    assert_array_equal(*(session(tmp_path / "m.onnx").run(None, {}) for _ in range(2)))
