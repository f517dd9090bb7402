"""The ways in which TensorFlow saves a model, each checked against TensorFlow's own loader."""

import shutil
import struct
from dataclasses import replace

import cramjam
import numpy as np
import pytest

import graphferry as gf
from graphferry.formats.registry import FORMATS
from graphferry.formats.tensorflow.bundle import Bundle
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.sstable import MAGIC, masked_crc, read_table
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from graphferry.importer.tensorflow.worker import start
from tests.arrays import assert_close, floats
from tests.mappings.tensorflow.harness import tf

v1 = tf.compat.v1
X = floats(2, 4)
W = floats(4, 6)
WORDS = np.array([b"pear", b"fig"], object)
FEEDS = {"x": X, "words": WORDS}
SPECS = [tf.TensorSpec([None, 4], name="x"), tf.TensorSpec([None], tf.string, name="words")]


class Shop(tf.Module):
    """It has each kind of object that a function can capture."""

    def __init__(self, folder):
        # Variables need not have different names.
        self.first, self.second = tf.Variable(W, name="w"), tf.Variable(W[0] + 1, name="w")
        self.offset = tf.constant(floats(6))
        (folder / "words.txt").write_text("apple\npear\n")
        lines = tf.lookup.TextFileIndex
        source = tf.lookup.TextFileInitializer(
            str(folder / "words.txt"), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
        )
        self.ids = tf.lookup.StaticHashTable(source, -1)
        self.prices = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
        self.prices.insert(["fig"], [2.5])

    @tf.function
    def __call__(self, x, words, training=False):
        y = (x @ self.first + self.second + self.offset) * (0.0 if training else 1.0)
        return {"y": y, "ids": self.ids.lookup(words), "prices": self.prices.lookup(words)}


def save_module(folder, **options):
    shop = Shop(folder)
    signature = shop.__call__.get_concrete_function(*SPECS)
    tf.saved_model.save(shop, folder / "model", signature, tf.saved_model.SaveOptions(**options))
    return folder / "model"


def without_a_saver(folder):
    return save_module(folder, experimental_skip_saver=True)


def with_keras_3(folder):
    import keras

    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(3), keras.layers.Dense(2)])
    serve = tf.function(lambda x: {"y": model(x)}, input_signature=SPECS[:1])
    tf.saved_model.save(model, folder / "model", serve)
    return folder / "model"


def with_resources_that_no_output_needs(folder):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
    module.writer = tf.summary.create_file_writer(str(folder / "logs"), experimental_trackable=True)
    serve = tf.function(lambda x: {"y": x @ module.w}, input_signature=SPECS[:1])
    tf.saved_model.save(module, folder / "model", serve)
    shutil.rmtree(folder / "logs")
    return folder / "model"


def with_anonymous_tables(folder):
    module, options = tf.Module(), {"experimental_is_anonymous": True}
    pairs = tf.lookup.KeyValueTensorInitializer(["fig"], [3])
    module.ids = tf.lookup.StaticHashTable(pairs, -1, **options)
    module.prices = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0, **options)
    module.prices.insert([3, -1], [25, 9])
    serve = tf.function(
        lambda words: {"y": module.prices.lookup(module.ids.lookup(words))},
        input_signature=SPECS[1:],
    )
    tf.saved_model.save(module, folder / "model", serve)
    return folder / "model"


def with_fields_in_reverse(folder):
    path = with_a_default_init_op(folder)
    saved = message("SavedModel").FromString((path / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0]
    fields = [type(graph)(**{f.name: x}).SerializeToString() for f, x in graph.ListFields()]
    content = b"".join(reversed(fields))
    (path / "saved_model.pb").write_bytes(b"\x12" + varint(len(content)) + content + b"\x08\x01")
    return path


def save_session(folder, build, **options):
    """`build` gives the signature's inputs and outputs, and may add to `options`."""
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.predict_signature_def(*build(options))
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder / "model"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, **options
        )
        builder.save()
    return folder / "model"


def product(use_resource=False):
    x = v1.placeholder(tf.float32, [None, 4], "x")
    parts = v1.fixed_size_partitioner(2, axis=1)
    w = v1.get_variable("w", [4, 6], partitioner=parts, use_resource=use_resource)
    return x, tf.matmul(x, w, name="y")


def with_a_default_init_op(folder, use_resource=False):
    def build(options):
        x, y = product(use_resource)
        words = v1.placeholder(tf.string, [None], "words")
        table = v1.lookup.StaticHashTable(v1.lookup.KeyValueTensorInitializer(["fig"], [7]), -1)
        local = v1.Variable(3.0, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        return {"x": x, "words": words}, {"y": y * local, "ids": table.lookup(words)}

    return save_session(folder, build)


def with_a_main_op_that_reads_variables(folder):
    def build(options):
        x, y = product()
        saved = v1.Variable(5.0, name="saved")
        derived = v1.Variable(0.0, collections=[], use_resource=False, trainable=False)
        iterator = v1.data.make_initializable_iterator(tf.data.Dataset.range(3))
        options["main_op"] = tf.group(derived.assign(saved * 2), iterator.initializer)
        return {"x": x}, {"y": y * derived}

    return save_session(folder, build)


def with_a_legacy_init_op_that_branches(folder):
    def build(options):
        x, y = product(use_resource=True)
        scale = v1.Variable(0.0, collections=[], use_resource=False, trainable=False)
        v1.disable_control_flow_v2()
        try:
            step = tf.cond(v1.Variable(True), lambda: scale.assign(2), lambda: scale.assign(3))
        finally:
            v1.enable_control_flow_v2()
        v1.add_to_collection("legacy_init_op", step.op)
        return {"x": x}, {"y": y * scale}

    return save_session(folder, build)


def with_only_a_list_of_variables(folder):
    path = with_a_default_init_op(folder)
    saved = message("SavedModel").FromString((path / "saved_model.pb").read_bytes())
    saved.meta_graphs[0].ClearField("saver_def")
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())
    return path


def with_a_computed_input(folder):
    def build(options):
        raw = v1.placeholder(tf.float32, [None, 4], "raw")
        words = v1.placeholder(tf.string, [None], "words")
        x = tf.negative(raw, name="x")
        return {"x": x, "words": words}, {"y": x @ v1.Variable(W), "words": tf.identity(words)}

    return save_session(folder, build)


def with_a_compressed_index(folder):
    path = with_a_default_init_op(folder)
    index = path / "variables" / "variables.index"
    index.write_bytes(table_of(read_table(index.read_bytes()), compress=True))
    return path


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def table_of(pairs, compress=False):
    def block(pairs):
        content = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in pairs)
        content += struct.pack("<2I", 0, 1)
        stored = bytes(cramjam.snappy.compress_raw(content)) if compress else content
        stored += bytes([compress])
        return stored + struct.pack("<I", masked_crc(stored))

    data = block(pairs)
    index = block([(b"\xff", b"\0" + varint(len(data) - 5))])
    footer = b"\0\0" + varint(len(data)) + varint(len(index) - 5)
    return data + index + footer.ljust(40, b"\0") + MAGIC


SAVED_MODELS = [
    without_a_saver,
    with_keras_3,
    with_resources_that_no_output_needs,
    with_anonymous_tables,
    with_fields_in_reverse,
    with_a_default_init_op,
    with_a_main_op_that_reads_variables,
    with_a_legacy_init_op_that_branches,
    with_only_a_list_of_variables,
    with_a_computed_input,
    with_a_compressed_index,
]


def assert_same(results, expected):
    assert results.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_close(results[key], tensor.numpy())


@pytest.mark.parametrize("save", SAVED_MODELS)
def test_a_saved_model_gives_what_it_gives_in_tensorflow(save, tmp_path):
    model = gf.load(path := save(tmp_path))
    feeds = {key: FEEDS[key] for key in model.inputs}
    assert list(feeds) == sorted(feeds)
    results = model.run(feeds)
    assert not (tmp_path / "logs").exists()
    loaded = tf.saved_model.load(str(path))
    tensors = {key: tf.constant(x) for key, x in feeds.items()}
    assert_same(results, loaded.signatures["serving_default"](**tensors))


def without_a_signature(folder):
    shop = Shop(folder)
    for training in (True, False):
        shop.__call__.get_concrete_function(*SPECS, training=training)
    shop.double = tf.function(lambda x: x * 2)
    for dtype in (tf.float32, tf.int32):
        shop.double.get_concrete_function(tf.TensorSpec([None], dtype))
    tf.saved_model.save(shop, folder / "model", {})
    return folder / "model"


def test_functions_stand_in_for_missing_signatures(tmp_path):
    path = without_a_signature(tmp_path)
    assert open_source(path).survey(Request()).signatures == ["__call__", "double/0", "double/1"]
    model, loaded = gf.load(path), tf.saved_model.load(str(path))
    assert model.inputs["x"].shape == (None, 4)
    assert_same(model.run(FEEDS), loaded(tf.constant(X), tf.constant(WORDS)))
    assert gf.load(path, signature="double/1")([4]).tolist() == [8]


def test_a_table_is_filled_by_an_object_that_no_function_captures(tmp_path):
    module = tf.Module()
    module.old = tf.saved_model.load(str(with_a_default_init_op(tmp_path, use_resource=True)))
    serve = module.old.signatures["serving_default"]
    module.__call__ = tf.function(lambda x, words: serve(x=x, words=words), input_signature=SPECS)
    module.other = tf.function(lambda: 1, input_signature=[])
    tf.saved_model.save(module, tmp_path / "new", {})
    assert gf.load(tmp_path / "new", outputs=["ids"]).run(FEEDS)["ids"].tolist() == [-1, 7]


def test_a_saved_model_with_nothing_to_call_is_refused(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(w=tf.Variable(W)), tmp_path)
    with pytest.raises(gf.GraphFerryError, match="no signature, and no function"):
        gf.load(tmp_path)


def test_what_a_signature_input_is_computed_from_can_be_fed_instead(tmp_path):
    model = gf.load(with_a_computed_input(tmp_path), inputs=["raw"], outputs=["y"])
    assert_close(model(X), -X @ W)


def save_steps(folder, **options):
    """Three steps of training with an iterator and a table, of which the first has the graph."""
    expected = []
    with tf.Graph().as_default(), v1.Session() as session:
        x, y = product()
        if not options:
            table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
            session.run(table.insert(np.int64([1]), [4.0]))
            y += table.lookup(np.int64(1))
            iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.range(3))
            saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
            v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
        y = tf.identity(y, "output")
        train = v1.train.AdamOptimizer(0.5).minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(**options)
        for step in (1, 2, 10):
            session.run(train, {x: X})
            saver.save(session, str(folder / "m"), step, write_meta_graph=step == 1)
            expected.append(session.run(y, {x: X}))
    return expected


def in_steps(folder):
    save_steps(folder)
    return folder


def in_the_first_format(folder):
    save_steps(folder, write_version=1)
    return folder


@pytest.mark.parametrize("options", [{}, {"write_version": 1}])
def test_steps_share_the_graph_that_was_saved_once(tmp_path, options):
    first, second, last = save_steps(tmp_path, **options)
    for name, expected in {"m-1.meta": first, "m-1": first, "m-2": second, "": last}.items():
        assert_close(gf.load(tmp_path / name, outputs=["output"])(X), expected)
    (tmp_path / "checkpoint").unlink()
    assert_close(gf.load(tmp_path, outputs=["output"])(X), last)


def test_older_weights_never_stand_in_for_the_latest(tmp_path):
    save_steps(tmp_path)
    for path in list(tmp_path.glob("m-1.*")):
        path.rename(path.with_stem("other"))
    with pytest.raises(gf.GraphFerryError, match="'m-10' holds weights but no graph"):
        gf.load(tmp_path)


@pytest.fixture
def sliced(tmp_path):
    """`W` in three slices, as `w`."""
    specs = ["4 6 -:0,2", "4 6 0,1:2,4", "4 6 1,3:2,4"]
    tensors = [W[:, :2], W[:1, 2:], W[1:, 2:]]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "c"), tensor_names=["w"] * 3, shape_and_slices=specs, tensors=tensors
    )
    return Bundle("c", tmp_path.joinpath)


def test_a_slice_is_read_across_the_saved_ones(sliced):
    np.testing.assert_equal(sliced.read(b"w"), W)
    np.testing.assert_equal(sliced.read(b"w", b"4 6 0,2:1,3"), W[:2, 1:4])
    np.testing.assert_equal(sliced.read(b"w", b"4 6 2,1:3,2"), W[2:3, 3:5])


@pytest.mark.parametrize(
    ("spec", "cause"),
    [(b"4 8 -:0,2", "has \\[4,6\\]"), (b"4 6 -:5,2", "does not fit"), (b"4 6 x", "not a slice")],
)
def test_a_slice_that_does_not_fit_is_refused(sliced, spec, cause):
    with pytest.raises(gf.GraphFerryError, match=cause):
        sliced.read(b"w", spec)


def test_a_big_endian_checkpoint(tmp_path):
    content, shape = W.astype(">f4").tobytes(), {"dim": [{"size": 4}, {"size": 6}]}
    header = message("BundleHeaderProto")(num_shards=1, endianness="BIG", version={"producer": 1})
    entry = message("BundleEntryProto")(
        dtype="DT_FLOAT", shape=shape, size=len(content), crc32c=masked_crc(content)
    )
    pairs = [(b"", header.SerializeToString()), (b"w", entry.SerializeToString())]
    (tmp_path / "c.index").write_bytes(table_of(pairs))
    (tmp_path / "c.data-00000-of-00001").write_bytes(content)
    np.testing.assert_equal(tf.train.load_variable(str(tmp_path / "c"), "w"), W)
    np.testing.assert_equal(Bundle("c", tmp_path.joinpath).read(b"w"), W)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "save", [*SAVED_MODELS, without_a_signature, in_steps, in_the_first_format]
)
def test_the_reference_sets_the_model_up_in_the_same_way(save, tmp_path, monkeypatch):
    # In this process, so that TensorFlow starts only once. It changes the working folder.
    monkeypatch.chdir(tmp_path)
    for name in ("saved_model", "checkpoint"):
        references = [replace(FORMATS[name].references[0], start=start)]
        monkeypatch.setitem(FORMATS, name, replace(FORMATS[name], references=references))
    is_checkpoint = (path := save(tmp_path)) == tmp_path
    assert gf.verify(path, outputs=["output"] if is_checkpoint else None).ok
