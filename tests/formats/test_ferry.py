import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.api.pickling import restored
from graphferry.formats.ferry import container
from graphferry.formats.ferry.container import is_ferry
from graphferry.graph import OPS, Builder, Program, Source, TensorType
from graphferry.graph.dtypes import as_dtype
from graphferry.importer.ferry import FerrySource
from graphferry.importer.request import Request

RELEASED = Path(__file__).parent / "data" / "version-1.ferry"
"""`example()`, as the first release wrote it. Never write it again: it must always open."""
X = np.float32([[1, -2, 3]])


def example():
    with Builder() as builder:
        x = builder.input(TensorType("float32", ("batch", 3)))
        steps, runs = builder.input(TensorType("int64", ())), builder.input(TensorType("int64", ()))
        w = ops.constant(np.float32([1, 2, 3]), name="w")
        with builder.at(Source("hidden", "Relu")):
            hidden = ops.relu(x * w)
        _, y = ops.while_loop(lambda i, y: i < steps, lambda i, y: [i + 1, y + w], [0, hidden])
        (label,) = ops.cond(runs > 0, lambda: ["again"], lambda: ["first"])
        ops.check(steps >= 0, message="steps must not be negative")
        names = {"x:0": x, "w:0": w, "hidden:0": hidden, "copy:0": hidden, "y:0": y}
        outputs = [ops.cast(y, "float64"), ops.amin(hidden, axes=[1]), label, runs + 1]
        graph = builder.finish(outputs, names)
    ends = ("x:0", "steps:0"), ("y:0", "least:0", "label:0")
    return gf.Model(
        Program(graph, *ends, {"steps:0": np.array(2)}, {"runs": np.array(0)}, {"z:0": None})
    )


@pytest.fixture
def saved(tmp_path):
    example().save(tmp_path / "model.ferry")
    return tmp_path / "model.ferry"


def round_trip(model, folder):
    model.save(folder / "again.ferry")
    return gf.load(folder / "again.ferry")


def assert_is_example(model):
    assert repr(model.inputs["x:0"]) == "float32[batch,3]"
    assert list(model.outputs) == ["y:0", "least:0", "label:0"]
    np.testing.assert_equal(model(X), ([[3, 4, 15]], [0], b"first"))
    assert model.run({"x": X, "steps": 0, "z": 1})["label:0"] == b"again"
    with pytest.raises(gf.GraphFerryError, match="must not be negative"):
        model(X, -1)
    names = model.program.graph.names
    assert names["w:0"].name == "w"
    assert (names["hidden:0"].node.op, names["hidden:0"].node.source) == (
        ops.relu,
        ("hidden", "Relu"),
    )


def test_a_whole_program_survives(saved):
    assert_is_example(gf.load(saved))


def test_the_first_released_format_still_opens():
    assert_is_example(gf.load(RELEASED))


def test_saving_over_the_open_file_gives_the_same_bytes(saved):
    before, model = saved.read_bytes(), gf.load(saved)
    model.save(saved)
    assert saved.read_bytes() == before
    assert_is_example(model)


@pytest.mark.parametrize(
    "dtype",
    "bool uint64 int8 int4 uint4 float16 bfloat16 float8_e4m3fn float8_e5m2 float4_e2m1fn "  # noqa: SIM905
    "float64 complex64 string".split(),
)
def test_every_dtype_and_layout(dtype, tmp_path):
    if dtype == "string":
        x = np.array([[b"", b"a\0", b"\xff"], [b"bc", b"", b"d"]], object)
    else:
        x = np.arange(6).reshape(2, 3).astype(as_dtype(dtype))
    layouts = [
        x,
        x.T,
        x[:, ::-2],
        x[0, ::2],
        x[:0],
        x[1, 1, ...],
        np.broadcast_to(x[:, :1], (4, 2, 5)),
    ]
    model = round_trip(gf.trace(lambda: {str(i): a for i, a in enumerate(layouts)}), tmp_path)
    for result, expected in zip(model(), layouts, strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert result.tolist() == expected.tolist()


def test_sequences_and_optionals(tmp_path):
    tensor = TensorType("float32", [None])
    types = {"s": gf.SequenceType(tensor), "o": gf.OptionalType(gf.SequenceType(tensor))}
    graph = gf.trace(lambda s, o: {"s": s, "o": o}, **types).program.graph
    program = Program(graph, ("s", "o"), ("s", "o"), {"s": [X[0], X[0, :1]], "o": None})
    model = round_trip(gf.Model(program), tmp_path)
    assert model.inputs == types
    np.testing.assert_equal(model(), ([X[0], X[0, :1]], None))


def test_weights_are_aligned_and_repeats_stay_small(tmp_path):
    repeated = np.broadcast_to(np.float32(7), (10_000, 10_000))
    model = round_trip(gf.trace(lambda: {"a": np.int8([1]), "b": X, "c": repeated}), tmp_path)
    assert (tmp_path / "again.ferry").stat().st_size < 2000
    for value in model.program.graph.outputs:
        assert value.known.ctypes.data % 64 == 0


@pytest.mark.parametrize("content", [b"", None], ids=["truncated", "overwritten"])
def test_a_loaded_model_does_not_depend_on_its_file(content, saved):
    model = gf.load(saved)
    saved.write_bytes(bytes(saved.stat().st_size) if content is None else content)
    assert_is_example(model)


def test_version_1_is_migrated_whole(tmp_path):
    model = gf.load(RELEASED)
    assert model.program.unused_inputs == {"z:0": None}
    assert_is_example(round_trip(model, tmp_path))
    with zipfile.ZipFile(tmp_path / "again.ferry") as archive:
        assert archive.read("graphferry.version") == b"2"


def test_a_pickle_of_version_1_is_migrated():
    document = document_of(RELEASED)
    with zipfile.ZipFile(RELEASED) as archive:
        content = archive.read("tensors.bin")
    payloads = [content[t["offset"] :][: t["bytes"]] for t in document["tensors"]]
    text = json.dumps(document | {"version": 1})
    assert_is_example(restored(gf.Model, text, payloads, False, None))


def test_attributes_and_unregistered_ops(tmp_path):
    attr = (np.nan, -np.inf, -0.0, 2**70, 1j, b"\xff", "\udcff", None, (True, ()), np.dtype("i1"))
    first, second = (
        gf.composite(name)(lambda x, /, setting=None: -x) for name in ("acme_one", "acme_two")
    )
    try:
        model = gf.trace(lambda x: second(first(first(x, attr))), x=TensorType("float32"))
        node = round_trip(model, tmp_path).program.graph.nodes[0]
        assert repr(node.attrs["setting"]) == repr(attr)
        with pytest.raises(gf.GraphFerryError, match="acme_one.*attribute of type set"):  # noqa: RUF043
            round_trip(gf.trace(lambda x: first(x, {1}), x=TensorType("float32")), tmp_path)
    finally:
        del OPS["acme_one"], OPS["acme_two"]
    assert FerrySource(tmp_path / "again.ferry").survey(Request()).op_counts["acme_one"] == 2
    with pytest.raises(gf.NoOpNameFoundException) as caught:
        gf.load(tmp_path / "again.ferry")
    assert caught.value.counts == {"acme_one": 2, "acme_two": 1}


def test_outputs_are_chosen_in_the_callers_spelling(saved):
    model = gf.load(saved, inputs={"x": (1, 3)}, outputs=["hidden", "w"])
    assert model.inputs == {"x:0": TensorType("float32", (1, 3))}
    np.testing.assert_equal(
        model.run({"x": X, "steps": 1}), {"hidden": [[1, 0, 9]], "w": [1, 2, 3]}
    )


def test_tensors_are_cut_and_fixed(saved):
    model = gf.load(saved, inputs=["hidden"], fixed={"steps": 3, "w": [1, 1, 1]})
    assert list(model.inputs) == ["hidden:0"]
    assert_array_equal(model(X)[0], X + 3)
    with pytest.raises(gf.GraphFerryError, match="must not be negative"):
        gf.load(saved, inputs=["hidden"])(X, -1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["hiden"]}, "Did you mean 'hidden:0'"),
        ({"inputs": {"x": (1, 4)}}, "does not fit"),
        ({"inputs": ["copy"]}, "merged with"),
        ({"inputs": ["x"], "fixed": {"x:0": X}}, "the same tensor"),
        ({"fixed": {"w": [1]}}, "must have shape"),
        ({"signature": "serve"}, "original model"),
    ],
)
def test_bad_requests(saved, options, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(saved, **options)


def test_the_format_goes_by_suffix_or_by_name(tmp_path):
    example().save(tmp_path / "a.FERRY")
    example().save(tmp_path / "b.bin", format="ferry")
    for options in ({}, {"format": "floppy"}):
        with pytest.raises(gf.GraphFerryError, match="ferry"):
            example().save(tmp_path / "c.bin", **options)
    assert [is_ferry(path.read_bytes()[:48]) for path in tmp_path.iterdir()] == [True, True]


def test_another_zip_is_not_a_ferry_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("metadata.json", "graphferry.version")
    assert not is_ferry((tmp_path / "m.keras").read_bytes())


def test_a_newer_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        example().save(tmp_path / "new.ferry")
    with pytest.raises(gf.GraphFerryError, match="upgrade graphferry"):
        gf.load(tmp_path / "new.ferry")


def test_damage_to_any_byte_is_detected(saved):
    good, rng = saved.read_bytes(), random.Random(0)
    flipped = (
        good[:i] + bytes([good[i] ^ 1 << rng.randrange(8)]) + good[i + 1 :]
        for i in range(len(good))
    )
    for bad in (*flipped, *(good[:i] for i in range(0, len(good), 37)), good + b"\n"):
        saved.unlink()
        saved.write_bytes(bad)
        with pytest.raises(gf.GraphFerryError):
            FerrySource(saved)


def document_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("program.json"))


def forge(document, path):
    """The released file with another document, under a valid checksum."""
    path.unlink(missing_ok=True)
    with zipfile.ZipFile(RELEASED) as source, zipfile.ZipFile(path, "w") as archive:
        for name in ("graphferry.version", "tensors.bin"):
            archive.writestr(name, source.read(name))
        archive.writestr("program.json", json.dumps(document))
        archive.comment = bytes(8)
    contents = path.read_bytes()[:-8]
    path.write_bytes(contents + container._checksum(contents + bytes(8)))
    return path


def replaced(keys, new):
    document = holder = document_of(RELEASED)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = new
    return document


def nested(depth, wrap, core):
    for _ in range(depth):
        core = wrap(core)
    return core


def conditional(graph):
    node = {"op": "if", "inputs": [], "outputs": 1, "graphs": {"then_branch": graph}}
    return {"inputs": 0, "nodes": [node], "outputs": [], "names": {}}


@pytest.mark.parametrize(
    ("keys", "new", "message"),
    [
        (("graph", "nodes", 0, "op"), "\x1b[2J", r"\\x1b\[2J"),
        (("graph", "nodes", 0, "inputs"), [3, 0], "3 is not a valid size or index"),
        (("graph", "nodes", 0, "inputs"), [0, -99], "not a valid size or index"),
        (("graph", "nodes", 0, "inputs"), [0, 1], "one dtype"),
        (("graph", "nodes", 0, "outputs"), 10**12, "nodes limit"),
        (("graph", "nodes", 0, "attrs"), {"colour": 1}, "no attribute 'colour'"),
        (("graph", "nodes", 0, "attrs"), {"a": nested(40, lambda a: [a], 0)}, "nesting_depth"),
        (("graph",), nested(40, conditional, {}), "nesting_depth"),
        (("graph", "outputs"), [0], "does not fit"),
        (("inputs", 0, "type"), nested(40, lambda t: {"optional": t}, {}), "nesting_depth"),
        (("outputs",), ["y", "y", "z"], "distinct"),
        (("tensors", 0, "dtype"), "object", "cannot hold the dtype"),
        (("tensors", 0, "dtype"), "datetime64", "cannot hold the dtype"),
        (("tensors", 0, "dtype"), "string", "do not add up"),
        (("tensors", 0, "shape"), [-1], "not a valid size"),
        (("tensors", 0, "offset"), 10**9, "outside the file"),
        (("tensors", 1, "offset"), 0, "overlaps"),
        (("tensors", 0), {"shape": [2**40], "stored_shape": []}, "constant_bytes"),
    ],
)
def test_invalid_content_under_a_valid_checksum(keys, new, message, tmp_path):
    if keys == ("tensors", 0):
        new = document_of(RELEASED)["tensors"][0] | new
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(forge(replaced(keys, new), tmp_path / "forged.ferry"))


def test_no_mutation_of_the_document_escapes_as_another_exception(tmp_path, monkeypatch):
    def places(part, keys):
        items = part.items() if isinstance(part, dict) else enumerate(part)
        for key, item in items:
            yield (*keys, key)
            if isinstance(item, dict | list):
                yield from places(item, (*keys, key))

    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 100)
    rng, refused, ran = random.Random(0), 0, 0
    for keys in places(document_of(RELEASED), ()):
        for new in rng.sample([None, -1, 0, 1, 2**63, 0.5, "", "add", [], [[0]], {}, True], 3):
            try:
                gf.load(forge(replaced(keys, new), tmp_path / "forged.ferry"))(X)
                ran += 1
            except gf.GraphFerryError:
                refused += 1
    assert refused > ran > 0


@pytest.mark.parametrize("dtype", ["bool", "float32", "int64"])
def test_types_are_inferred_again_for_inputs_of_open_rank(dtype, tmp_path):
    model = gf.trace(lambda x: gf.ops.select(gf.ops.equal(x, x), 1.0, 2.0), x=gf.TensorType(dtype))
    model.save(tmp_path / "m.ferry")
    assert gf.load(tmp_path / "m.ferry").outputs == model.outputs
