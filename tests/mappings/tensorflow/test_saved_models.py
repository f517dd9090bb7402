"""SavedModels and checkpoints, written by TensorFlow and read without it."""

import shutil

import numpy as np
import pytest
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import graphferry as gf
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from tests.arrays import assert_close, floats
from tests.mappings.tensorflow.harness import tf

v1 = tf.compat.v1
X = floats(2, 4)
WORDS = np.array([b"pear", b"fig", b"apple"], object)


class Shop(tf.Module):
    def __init__(self, vocabulary):
        self.weights = tf.Variable(floats(4, 3), name="weights")
        self.total = tf.Variable(np.zeros(4, np.float32), name="total")
        self.label = tf.Variable([b"a\0b", b""])
        lines = tf.lookup.TextFileIndex
        self.table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(
                vocabulary, tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
            ),
            -1,
        )

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")])
    def predict(self, x):
        return {"y": x @ self.weights, "x": -x, "label": self.label.read_value()}

    @tf.function(input_signature=[tf.TensorSpec([4], name="x")])
    def accumulate(self, x):
        return {"total": self.total.assign_add(x)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="words")])
    def index(self, words):
        return {"ids": self.table.lookup(words)}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "words.txt").write_bytes(b"apple\r\npear\r\n")
    module = Shop(str(folder / "words.txt"))
    signatures = {
        "serving_default": module.predict,
        "accumulate": module.accumulate,
        "index": module.index,
    }
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=28)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    tf.saved_model.save(module, folder / "model", signatures, options)
    (folder / "words.txt").unlink()
    return folder / "model"


@pytest.fixture
def copy(shop, tmp_path):
    return shutil.copytree(shop, tmp_path / "model")


@pytest.mark.parametrize("name", ["", "saved_model.pb"])
def test_the_default_signature_with_sharded_variables(shop, name):
    assert len(list((shop / "variables").glob("*.data-*"))) > 1
    results = gf.load(shop / name).run({"x": X})
    assert_close(results["y"], X @ floats(4, 3))
    assert results["x"].tolist() == (-X).tolist()
    assert results["label"].tolist() == [b"a\0b", b""]


def test_a_table_is_filled_from_its_asset(shop):
    assert gf.load(shop, signature="index")(WORDS).tolist() == [1, -1, 0]


def test_state_lasts_between_runs_until_it_is_reset(shop, tmp_path):
    gf.load(shop, signature="accumulate").save(tmp_path / "m.ferry")
    for model in (gf.load(shop, signature="accumulate"), gf.load(tmp_path / "m.ferry")):
        assert [model([1, 1, 1, 1])[0] for _ in range(3)] == [1, 2, 3]
        model.reset()
        assert model([5, 5, 5, 5])[0] == 5


@pytest.mark.parametrize(
    ("signature", "name", "format"),
    [("accumulate", "m.pb", None), ("accumulate", "m", "saved_model"), (None, "m.onnx", None)],
)
def test_a_signature_is_verified_against_its_conversion(shop, tmp_path, signature, name, format):
    """One has an output with a variable's name, and the default one with an input's."""
    gf.load(shop, signature=signature).save(tmp_path / name, format=format)
    assert gf.verify(shop, against=tmp_path / name, signature=signature, nodes=False).ok


def test_a_frozen_graph_keeps_its_output_names_or_says_so(shop, tmp_path):
    assert not gf.load(shop, signature="accumulate").save(tmp_path / "m.pb").renamed_outputs
    assert gf.load(shop).save(tmp_path / "m.pb").notes == [
        "the output 'x' is named 'x_1:0' in the file"
    ]


def test_signatures_are_listed_and_suggested(shop):
    assert open_source(shop).survey(Request()).signatures == [
        "serving_default",
        "accumulate",
        "index",
    ]
    with pytest.raises(gf.GraphFerryError, match="Did you mean 'index'"):
        gf.load(shop, signature="Index")


def test_verify_restores_variables_and_tables_in_tensorflow(shop):
    assert gf.verify(shop).ok
    assert gf.verify(shop, {"words": WORDS}, signature="index").ok


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def link_outside(path):
    path.rename(outside := path.parents[2] / "secret.txt")
    path.symlink_to(outside)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("variables/*.data-*", flip_last_byte, "checksum"),
        ("variables/*.data-*", lambda path: path.write_bytes(b""), "truncated"),
        ("variables/*.index", flip_last_byte, "index"),
        ("variables/*.index", lambda path: path.unlink(), "variables.index' is missing"),
        ("assets/*", link_outside, "outside the model's folder"),
        ("assets/*", lambda path: path.write_text("\ufeffapple\n"), "byte order mark"),
    ],
)
def test_damage_is_refused(copy, pattern, damage, message):
    for path in list(copy.glob(pattern)):
        damage(path)
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(copy, signature="index" if "assets" in pattern else None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A TensorFlow 1 training graph, as a checkpoint and as a SavedModel with two tag sets."""
    folder = tmp_path_factory.mktemp("trained")
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        training = v1.placeholder_with_default(False, [], "training")
        weights = v1.get_variable(
            "w", [4, 200], partitioner=v1.fixed_size_partitioner(2, axis=1), use_resource=False
        )
        logits = x @ tf.convert_to_tensor(weights) + v1.get_variable("b", [200])
        y = tf.nn.softmax(
            tf.cond(training, lambda: tf.nn.dropout(logits, 0.5), lambda: logits), name="y"
        )
        step = v1.train.AdamOptimizer().minimize(tf.reduce_sum(y * y, name="loss"))
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        for number in (9, 10):
            session.run(step, {x: X})
            saver.save(session, str(folder / "checkpoints" / "model.ckpt"), number)
        builder = v1.saved_model.Builder(str(folder / "saved"))
        signature = v1.saved_model.predict_signature_def({"features": x}, {"scores": y})
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve"], {"predict": signature})
        builder.save(as_text=True)
        expected = session.run(y, {x: X})
    # The checkpoint file records absolute paths, which no longer hold once the folder has moved.
    return folder.rename(folder.with_name("moved")), expected


@pytest.mark.parametrize("name", ["", "model.ckpt-10", "model.ckpt-10.meta", "model.ckpt-10.index"])
def test_a_checkpoint_by_any_of_its_names(trained, name):
    folder, expected = trained
    assert_close(gf.load(folder / "checkpoints" / name, outputs=["y"])(X), expected)


def test_the_prediction_leads_the_likely_outputs_of_a_training_graph(trained):
    assert open_source(trained[0] / "checkpoints").survey(Request()).outputs[0] == "y:0"


def test_a_flag_with_a_default_can_be_fed_or_fixed(trained):
    folder, expected = trained
    model = gf.load(folder / "checkpoints", outputs=["y"])
    assert list(model.inputs) == ["x:0", "training:0"]
    assert not np.allclose(model(X, True), expected)
    fixed = gf.load(folder / "checkpoints", outputs=["y"], fixed={"training": False})
    assert not any(node.is_random or node.subgraphs for node in fixed.program.graph.nodes)


def test_tags_choose_a_graph(trained):
    folder, expected = trained
    assert_close(gf.load(folder / "saved").run({"features": X})["scores"], expected)
    assert_close(gf.load(folder / "saved", tags=["train"], outputs=["y"])(X), expected)
    with pytest.raises(gf.GraphFerryError, match="--tags 'train' or 'serve'"):
        gf.load(folder / "saved", tags=["gpu"])


def test_weights_without_a_graph_are_refused(shop):
    with pytest.raises(gf.GraphFerryError, match="no graph"):
        gf.load(shop / "variables" / "variables")


def test_a_graph_that_is_not_frozen_is_refused(trained):
    with pytest.raises(gf.GraphFerryError, match="not frozen"):
        gf.load(open_source(trained[0] / "checkpoints").graph_def, outputs=["y"])


def test_an_input_pipeline_is_cut_where_the_error_says():
    with tf.Graph().as_default() as graph:
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(X)).get_next()
        tf.negative(batch, name="y")
    with pytest.raises(gf.NoOpNameFoundException, match="--cut IteratorGetNext:0") as caught:
        gf.load(graph.as_graph_def())
    model = gf.load(graph.as_graph_def(), inputs=caught.value.start_after)
    assert model.inputs == {"IteratorGetNext:0": gf.TensorType("float32", (2, 4))}
    assert model(X).tolist() == (-X).tolist()


def test_control_flow_that_freezing_lowers_to_frames():
    scale = tf.Variable(0.5)

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def function(x):
        rows = tf.TensorArray(tf.float32, tf.shape(x)[0])
        for i in tf.range(tf.shape(x)[0]):
            rows = rows.write(i, x[i] * scale if x[i, 0] > 0 else -x[i])
        return tf.switch_case(tf.shape(x)[0] - 2, [rows.stack, lambda: x, lambda: x + 1])

    graph_def = convert_variables_to_constants_v2(
        function.get_concrete_function()
    ).graph.as_graph_def()
    assert "Enter" in {node.op for node in graph_def.node}
    for x in (X, floats(4, 4)):
        assert_close(gf.load(graph_def)(x), function(x).numpy())


def test_recursion_is_refused():
    with tf.Graph().as_default() as graph:
        tf.function(lambda x: tf.function(tf.sin)(x))(v1.placeholder(tf.float32))
    graph_def = graph.as_graph_def()
    for function in graph_def.library.function:
        for node in function.node_def:
            if node.op == "PartitionedCall":
                node.attr["f"].func.name = function.signature.name
    with pytest.raises(gf.GraphFerryError, match="calls itself"):
        gf.load(graph_def)
