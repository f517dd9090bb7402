"""Files that a release wrote, which hold every op that it had, open whole and compute the same."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.formats.ferry import migrations
from graphferry.graph import TensorType
from graphferry.graph.dtypes import as_dtype
from tests.arrays import assert_close

FOLDER = Path(__file__).parent / "data" / "release-1"
RECORD = json.loads(gzip.decompress((FOLDER / "results.json.gz").read_bytes()))


def assert_is_recorded(got, record):
    if record is None:
        assert got is None
    elif isinstance(record, list):
        for item, part in zip(got, record, strict=True):
            assert_is_recorded(item, part)
    else:
        content = record["content"]
        if isinstance(content, list):
            flat = np.array([bytes.fromhex(text) for text in content], object)
        else:
            flat = np.frombuffer(bytes.fromhex(content), as_dtype(record["dtype"]))
        assert_close(got, flat.reshape(record["shape"]))


@pytest.mark.parametrize("name", RECORD["results"])
def test_a_released_file_gives_the_released_results(name):
    model = gf.load(FOLDER / f"{name}.ferry")
    for recorded in RECORD["results"][name]:
        results = model.run({}, seed=0)
        assert list(results) == list(recorded)
        for output, record in recorded.items():
            try:
                assert_is_recorded(results[output], record)
            except AssertionError as error:
                error.add_note(f"in the output {output}")
                raise


def test_the_released_files_hold_every_released_op():
    stored = set()
    for name in RECORD["results"]:
        with zipfile.ZipFile(FOLDER / f"{name}.ferry") as archive:
            document = json.loads(archive.read("program.json"))
        stored.update(node["op"] for node in migrations.stored_nodes(document["graph"]))
    # A call of `identity` gives its input, so no file can hold one.
    assert set(RECORD["ops"]) - stored == {"identity"}


@pytest.fixture
def nested(tmp_path):
    """A file with `cumsum` at the top, inside a branch, and with an axis that is bound late."""

    def sums(x, axis):
        (inner,) = ops.cond(axis > 0, lambda: [ops.cumsum(x, 1)], lambda: [x])
        return {"top": ops.cumsum(x, 1), "inner": inner, "late": ops.cumsum(x, axis)}

    types = {"x": TensorType("int64", (1, 3)), "axis": TensorType("int64", ())}
    gf.trace(sums, **types).save(tmp_path / "m.ferry")
    return tmp_path / "m.ferry"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"name": "cumprod"}, [2, 6, 24]),
        ({"attrs": lambda attrs: {**attrs, "reverse": not attrs["reverse"]}}, [9, 7, 4]),
    ],
)
def test_a_step_changes_an_op_wherever_it_is_stored(change, expected, nested, monkeypatch):
    steps = (
        *migrations._STEPS,
        lambda document: migrations.change_op(document, "cumsum", **change),
    )
    monkeypatch.setattr(migrations, "_STEPS", steps)
    results = gf.load(nested).run({"x": [[2, 3, 4]], "axis": 1})
    assert [y.tolist() for y in results.values()] == [[expected]] * 3


def test_a_step_renames_an_attribute_that_is_bound_late():
    late = {"op": "cumsum", "late": ["dimension"], "fixed": [["reverse", True]]}
    node = {"op": "late_bound", "inputs": [0, 1], "outputs": 1, "attrs": late}
    document = {"graph": {"inputs": 2, "nodes": [node], "outputs": [2], "names": {}}}

    def renamed(attrs):
        return {"axis" if key == "dimension" else key: attr for key, attr in attrs.items()}

    [changed] = migrations.change_op(document, "cumsum", attrs=renamed)["graph"]["nodes"]
    assert changed["attrs"] == {"op": "cumsum", "late": ["axis"], "fixed": [["reverse", True]]}
    assert late["late"] == ["dimension"]
