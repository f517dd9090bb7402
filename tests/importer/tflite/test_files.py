"""TFLite files as a whole: names, signatures, buffers, Flex operators, commands and damage."""

import io
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers

import graphferry as gf
from graphferry.errors import ChoiceNeeded, suppress_refusal
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tflite import flatbuffer
from graphferry.formats.tflite.flatbuffer import decode, encode
from graphferry.formats.tflite.schema import LITERT_VERSION, TABLES, Field
from graphferry.formats.tflite.tensors import to_array, to_bytes
from graphferry.graph.dtypes import as_dtype
from graphferry.limits import LimitExceeded
from scripts import generate_tflite_schema
from tests.mappings.tflite.cases import CASES, accumulator, vocabulary
from tests.mappings.tflite.harness import (
    Graph,
    as_graphs,
    check,
    const,
    fed,
    floats,
    model_record,
    op,
    out,
    reseed,
    run_litert_in_process,
    state,
    write,
)
from tests.mappings.tflite.test_quantization import CASES as QUANTIZED
from tests.robustness.mutation import damaged_tflite

reseed()
X, W = floats(2, 3), floats(4, 3)
HIDDEN = X @ W.T


@pytest.fixture
def in_process(monkeypatch):
    run_litert_in_process(monkeypatch)


def network(last="TANH", **options):
    x, hidden = fed(X, name="x", shape_signature=[-1, 3]), out(name="hidden")
    layer = op("FULLY_CONNECTED", x, const(W, name="w"), None, to=hidden)
    return Graph([layer, op(last, hidden, to=out(name="y"), **options)])


def signature(key, subgraph, inputs, outputs):
    inputs, outputs = (
        [{"name": name, "tensor_index": index} for name, index in side.items()]
        for side in (inputs, outputs)
    )
    return {"signature_key": key, "subgraph_index": subgraph, "inputs": inputs, "outputs": outputs}


def test_the_schema_is_that_of_the_installed_litert():
    schema = generate_tflite_schema.schema()
    assert schema["source"]["version"] == LITERT_VERSION
    assert generate_tflite_schema.as_text(schema) == generate_tflite_schema.PATH.read_text()


@pytest.mark.parametrize(
    ("dtype", "items", "stored"),
    [
        ("int4", [1, -2, 7], b"\xe1\x07"),
        ("uint4", [15, 2], b"\x2f"),
        ("int2", [1, -1, -2, 0, 1], b"\x2d\x01"),
        ("string", [b"", b"a\0"], b"\2\0\0\0\x10\0\0\0\x10\0\0\0\x12\0\0\0a\0"),
    ],
)
def test_packed_tensors(dtype, items, stored):
    array = np.array(items, as_dtype(dtype))
    assert to_bytes(array).tobytes() == stored
    assert to_array(np.frombuffer(stored, "u1"), array.dtype, array.shape).tolist() == items


def test_without_a_signature_the_ends_go_by_their_tensors_names(tmp_path):
    model = gf.load(path := write(tmp_path, [network()]))
    assert model.inputs == {"x": gf.TensorType("float32", (None, 3))}
    np.testing.assert_allclose(model.run({"x": X[:1]})["y"], np.tanh(HIDDEN[:1]), 1e-5)
    assert gf.verify(path).ok  # in a subprocess, as users run it


def test_a_stripped_file_takes_the_empty_name(tmp_path):
    path = write(tmp_path, op("NEG", fed(X, name=""), to=out(name="")))
    assert list(gf.load(path).outputs) == ["unnamed_1"]
    np.testing.assert_array_equal(gf.load(path, outputs=[""]).run({"": X})[""], -X)


def test_signatures(tmp_path, in_process):
    record = model_record(network(), network("NEG"))
    record["signature_defs"] = [
        signature("squash", 0, {"image": 0}, {"scores": 3, "again": 3, "image": 2}),
        signature("negate", 1, {"a": 0}, {"b": 3}),
    ]
    path = write(tmp_path, record)
    with pytest.raises(ChoiceNeeded, match="negate"):
        gf.load(path)
    results = gf.load(path, signature="squash").run({"image": X})
    assert list(results) == ["scores", "again", "image"]
    np.testing.assert_allclose(results["image"], HIDDEN, 1e-5)
    np.testing.assert_allclose(gf.load(path, signature="negate", outputs=["y"])(X), -HIDDEN, 1e-5)
    for key in ("squash", "negate"):
        report = gf.verify(path, signature=key)
        assert report.ok and len(report.tensors) == 2


def test_cuts_overrides_and_gradients(tmp_path, in_process):
    path = write(tmp_path, [network()])
    assert gf.load(path, inputs=["hidden"]).inputs == {
        "hidden": gf.TensorType("float32", (None, 4))
    }
    for part in ({"inputs": ["hidden"]}, {"outputs": ["hidden"]}, {"fixed": {"w": 2 * W}}):
        assert gf.verify(path, **part).ok
    report = gf.verify(path, overrides={"TANH": gf.ops.sin}, reproducer=tmp_path / "case")
    assert report.first_divergence.node == "y"
    assert gf.load(tmp_path / "case" / "model.tflite").run({"hidden": HIDDEN}).keys() == {"y"}
    gradient = gf.grad(gf.load(path), "hidden", ["w"])(X)
    np.testing.assert_allclose(gradient, np.tile(X.sum(0), (4, 1)), 1e-5)


def test_generated_nan_is_not_held_against_an_argmax(tmp_path, in_process):
    """LiteRT's vector loop and its plain one treat NaN differently."""
    case = op("ARG_MAX", floats(3, 4, 5), const(-1), to=out("int64"), output_type="INT64")
    assert gf.verify(write(tmp_path, case)).ok


def test_a_custom_operator_is_refused_by_name_and_takes_an_override(tmp_path, in_process):
    options = {"custom_options": flexbuffers.Dumps({"gain": 2.0, "axes": [0, 1]})}
    path = write(tmp_path, [network("AcmeWarp", fields=options)])
    with pytest.raises(gf.NoOpNameFoundException, match="--output hidden") as refusal:
        gf.load(path)
    assert refusal.value.ops == {"AcmeWarp": ["y"]}
    model = gf.load(path, overrides={"AcmeWarp": lambda x, *, gain, axes: x * gain * len(axes)})
    np.testing.assert_allclose(model(X), 4 * HIDDEN, 1e-5)
    assert gf.verify(path, outputs=["hidden"]).ok


def test_a_flex_operator_uses_the_tensorflow_mapping(tmp_path, in_process):
    node = message("NodeDef")(op="Cumprod")
    node.attr["T"].type, node.attr["reverse"].b = 1, True
    builder = flexbuffers.Builder()
    with builder.Vector():
        builder.String("Cumprod")
        builder.String(node.SerializeToString().decode())
    options = {"custom_options": builder.Finish()}
    model = gf.load(write(tmp_path, op("FlexCumprod", X, const(1), fields=options)))
    np.testing.assert_allclose(model(X), X[:, ::-1].cumprod(1)[:, ::-1], 1e-6)
    with pytest.raises(gf.GraphFerryError, match="no kernels for FlexCumprod"):
        gf.verify(tmp_path / "model.tflite")
    with pytest.raises(gf.NoOpNameFoundException, match="FlexReadFile"):
        gf.load(write(tmp_path, op("FlexReadFile", X, fields=options)))


@pytest.mark.parametrize("graphs", [accumulator(), vocabulary()])
def test_resources_are_verified(graphs, tmp_path, in_process):
    assert gf.verify(write(tmp_path, graphs)).ok


def test_weights_after_the_flatbuffer_and_an_appended_archive(tmp_path, in_process):
    record = model_record(network())
    record["buffers"][1] = {"offset": 4096, "size": W.nbytes}
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as labels:
        labels.writestr("labels.txt", "cat\ndog\n")
    content = bytes(encode(record)).ljust(4096, b"\0") + W.tobytes()
    (path := tmp_path / "model.tflite").write_bytes(content + archive.getvalue())
    np.testing.assert_allclose(gf.load(path)(X), np.tanh(HIDDEN), 1e-5)
    assert gf.verify(path).ok
    path.write_bytes(content[:-1])
    with pytest.raises(gf.GraphFerryError, match="truncated"):
        gf.load(path)


def sparse(shape, order, blocked, *levels):
    def level(item):
        if isinstance(item, int):
            return {"format": "DENSE", "dense_size": item}
        segments, indices = ({"values": values} for values in item)
        kinds = {"array_segments_type": "Int32Vector", "array_indices_type": "Uint8Vector"}
        return {
            "format": "SPARSE_CSR",
            "array_segments": segments,
            "array_indices": indices,
            **kinds,
        }

    layout = {"traversal_order": order, "block_map": blocked, "dim_metadata": [*map(level, levels)]}
    return {"shape": shape, "sparsity": layout}


SPARSE = [
    op("DENSIFY", const(floats(3), **sparse([3, 4], [0, 1], [], 3, ([0, 2, 2, 3], [0, 3, 1])))),
    op("DENSIFY", const(floats(3), **sparse([2, 3], [1, 0], [], 3, ([0, 2, 2, 3], [0, 1, 1])))),
    op(
        "DENSIFY",
        const(floats(18), **sparse([4, 6], [0, 1, 2, 3], [0, 1], 2, ([0, 2, 3], [0, 1, 1]), 2, 3)),
    ),
]


@pytest.mark.parametrize("case", SPARSE)
def test_sparse_weights(case, tmp_path):
    check(tmp_path, case)


def test_an_option_from_a_newer_schema_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setitem(TABLES["SoftmaxOptions"], "axis", Field(1, "int32", default=-1))
        path = write(tmp_path, op("SOFTMAX", X, beta=1, axis=0))
    with pytest.raises(gf.GraphFerryError, match="unknown_field_1"):
        gf.load(path)


def test_recursion_is_refused(tmp_path):
    with pytest.raises(gf.GraphFerryError, match="recursion"):
        gf.load(write(tmp_path, op("CALL", X, subgraph=0)))


def test_calls_that_inline_to_too_much_are_refused(tmp_path):
    def doubling(index):
        first = op("CALL", X, subgraph=index + 1)
        return Graph([first, op("CALL", *first.outputs, subgraph=index + 1)])

    with pytest.raises(LimitExceeded, match="nodes limit"):
        gf.load(write(tmp_path, [*map(doubling, range(40)), Graph([op("NEG", X)])]))


def test_an_endless_loop_is_refused_before_litert_meets_it(tmp_path):
    test = Graph([op("EQUAL", x := fed(np.int32(1)), x, to=out("bool"))])
    loop = op("WHILE", np.int32(1), cond_subgraph_index=1, body_subgraph_index=2)
    path = write(tmp_path, [Graph([loop]), test, Graph([op("NEG", np.int32(1))])])
    for feeds in (None, Graph([loop]).feeds):
        with pytest.raises(gf.GraphFerryError, match="loop"):
            gf.verify(path, feeds)


@pytest.mark.parametrize(
    "stored",
    [
        lambda: const(floats(1), **sparse([1, 200], [0, 1], [], 1, ([0, 1], [0]))),
        lambda: const(np.zeros(800, as_dtype("int4"))),
        lambda: state([200]),
    ],
    ids=["sparse", "packed", "state"],
)
def test_expanded_constants_are_limited_together(stored, tmp_path):
    def load(count):
        casts = [op("CAST", stored(), to=out()) for _ in range(count)]
        path = write(tmp_path, [Graph(casts, [cast.outputs[0] for cast in casts])])
        return gf.load(path, limits=gf.Limits(constant_bytes=4000))

    load(5)
    with pytest.raises(LimitExceeded, match="sum of expanded constants"):
        load(6)


def test_a_sparse_layout_is_checked_before_it_is_expanded(tmp_path):
    w = const(np.ones(1, "int8"), **sparse([40_000, 40_000], [0, 1], [], 40_000, 40_000))
    with pytest.raises(gf.GraphFerryError, match="more elements than its buffer"):
        gf.load(write(tmp_path, op("DENSIFY", w)))


def test_vectors_that_overlap_are_refused(tmp_path, monkeypatch):
    once, encode_vector = {}, flatbuffer._encode_vector

    def shared(builder, field, items):
        if id(items) not in once:
            once[id(items)] = items, encode_vector(builder, field, items)
        return once[id(items)][1]

    monkeypatch.setattr(flatbuffer, "_encode_vector", shared)
    record = model_record(Graph([op("ADD_N", *[fed(X)] * 5000)]))
    record["subgraphs"][0]["operators"] *= 100
    with pytest.raises(gf.GraphFerryError, match="overlap"):
        gf.load(write(tmp_path, record))


def test_custom_options_that_overlap_stay_bytes(tmp_path):
    builder = flexbuffers.Builder(share_strings=True)
    builder.MapFromElements({"words": ["word" * 1000] * 1000})
    path = write(tmp_path, op("Acme", X, fields={"custom_options": builder.Finish()}))
    model = gf.load(path, overrides={"Acme": lambda x, *, custom_options: -x})
    np.testing.assert_array_equal(model(X), -X)


def test_weights_in_another_file_are_not_read(tmp_path):
    record = model_record(Graph([op("ADD", X, const(X, buffer=0, external_buffer=1))]))
    (tmp_path / "weights.bin").write_bytes(X.tobytes())
    record["external_buffer_groups"] = [{"name": "weights.bin"}]
    record["external_buffers"] = [{"id": 1, "length": X.nbytes}]
    with pytest.raises(gf.GraphFerryError, match="weights in another file"):
        gf.load(write(tmp_path, record))


def test_converting_imports_only_what_it_needs(tmp_path):
    script = """if True:
        import sys, graphferry.cli
        assert "flatbuffers" not in sys.modules
        graphferry.load(sys.argv[1]).save(sys.argv[2])
        print(sorted({"ai_edge_litert", "tensorflow", "onnxruntime", "scipy", "h5py"} & {*sys.modules}))
    """
    command = [sys.executable, "-c", script, write(tmp_path, [network()]), tmp_path / "model.onnx"]
    assert subprocess.check_output(command, text=True) == "[]\n"


def test_a_truncated_file_is_refused(tmp_path):
    content = write(tmp_path, [network()]).read_bytes()
    assert encode(decode(content)) == encode(decode(encode(decode(content))))
    for length in range(8, len(content) - 8, 13):
        (path := tmp_path / "cut.tflite").write_bytes(content[:length])
        with pytest.raises(gf.GraphFerryError, match="truncated"):
            gf.load(path)


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 4000), marks=pytest.mark.exhaustive)]
)
def test_a_damaged_file_runs_or_is_refused(seeds, tmp_path, monkeypatch):
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 10)
    cases = [*CASES, *SPARSE, *(case for case, _ in QUANTIZED)]
    for rng in map(random.Random, seeds):
        graphs = as_graphs(rng.choice(cases))
        path = write(tmp_path, graphs)
        path.write_bytes(damaged_tflite(path.read_bytes(), rng))
        with suppress_refusal():
            gf.load(path).run(graphs[0].feeds, seed=0)
