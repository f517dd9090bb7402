"""Cuts and outputs inside TensorFlow functions, by the names that messages print."""

import numpy as np
import pytest

import graphferry as gf
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request

tf = pytest.importorskip("tensorflow")

INNER = "StatefulPartitionedCall/StatefulPartitionedCall/"
X = np.array([[1.0, -2.0]], np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Words are looked up, embedded and passed through a nested function that counts its calls."""
    module = tf.Module()
    words = tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, 1])
    module.table = tf.lookup.StaticHashTable(words, 0)
    module.rows = tf.Variable([[1.0, -2.0], [3.0, 4.0]])
    module.calls = tf.Variable(0.0)

    @tf.function
    def layers(words):
        tf.debugging.assert_positive(tf.size(words))
        rows = tf.identity(tf.gather(module.rows, module.table.lookup(words)), name="rows")
        module.calls.assign_add(1.0)
        return tf.nn.relu(rows, name="hidden") * 2 + module.calls, tf.strings.length(words)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "words")])
    def serve(words):
        return dict(zip(["y", "lengths"], layers(words), strict=True))

    path = tmp_path_factory.mktemp("functions")
    tf.saved_model.save(module, str(path), signatures=serve.get_concrete_function())
    return path


def name_of(folder, node):
    (name,) = (n for n in gf.load(folder).program.graph.names if n.endswith(f"/{node}:0"))
    return name


def test_an_inner_tensor_is_an_output(folder):
    hidden = name_of(folder, "hidden")
    assert hidden.startswith(INNER)
    model = gf.load(folder, outputs=[hidden, "lengths"])
    assert model.run({"words": ["a", "b"]})[hidden].tolist() == [[1, 0], [3, 4]]


def test_a_cut_leaves_out_lookups_and_asserts_but_keeps_writes(folder):
    rows = name_of(folder, "rows")
    model = gf.load(folder, inputs=[rows], outputs=["y"])
    assert model.program.inputs == (rows,)
    assert [model.run({rows: X})["y"].tolist() for _ in range(2)] == [[[3, 1]], [[4, 2]]]


def test_an_inner_tensor_is_fixed(folder):
    model = gf.load(folder, fixed={name_of(folder, "hidden"): X}, outputs=["y"])
    assert model.run({})["y"].tolist() == [[3, -3]]


def test_an_override_by_a_nodes_own_name_outlasts_a_cut(folder):
    rows = name_of(folder, "rows")
    model = gf.load(folder, inputs=[rows], outputs=["y"], overrides={"hidden": lambda x: -x})
    assert model.run({rows: X})["y"].tolist() == [[-1, 5]]


def test_tensorflow_runs_the_same_cut(folder):
    outputs = ["y", name_of(folder, "hidden")]
    assert gf.verify(folder, inputs=[name_of(folder, "rows")], outputs=outputs).ok


def test_a_misspelt_inner_name_gets_a_suggestion(folder):
    with pytest.raises(gf.GraphFerryError, match=r"Did you mean '.*/hidden:0'"):
        gf.load(folder, outputs=[name_of(folder, "hidden").replace("hidden", "hiden")])


def test_save_and_restore_ops_are_not_counted(folder):
    counts = open_source(folder).survey(Request()).op_counts
    assert counts["Relu"] == 1
    assert not {"SaveV2", "RestoreV2", "AssignVariableOp", "ShardedFilename"} & counts.keys()


def test_an_unmapped_op_is_named_so_that_it_can_be_cut():
    @tf.function
    def inner(x):
        return -tf.raw_ops.PyFunc(input=[x], token="t", Tout=[tf.float32], name="python")[0]

    outer = tf.function(lambda x: inner(x)).get_concrete_function(tf.TensorSpec([2]))
    graph = outer.graph.as_graph_def()
    with pytest.raises(gf.NoOpNameFoundException) as caught:
        gf.load(graph)
    assert caught.value.ops == {"PyFunc": ["StatefulPartitionedCall/python"]}
    assert gf.load(graph, inputs=caught.value.start_after)([1, 2]).tolist() == [-1, -2]
