import ml_dtypes
import numpy as np
import pytest

import graphferry as gf
from graphferry.api.array_files import read_feeds, read_npz, write_npz
from graphferry.graph.dtypes import as_array

FLOATS = {"x:0": gf.TensorType("float32", (None,))}


@pytest.mark.parametrize(
    "array",
    [
        np.array([[b"a\0\0", b""], [b"\xff\0b", b"\0"]], object),
        np.array(b"scalar\0", object),
        np.empty((0, 2), object),
        np.array([1.5, -3e38], ml_dtypes.bfloat16),
        np.array([-8, 7], ml_dtypes.int4),
        np.array(2**63 + 1, np.uint64),
    ],
    ids=str,
)
def test_npz_loses_nothing(tmp_path, array):
    path = tmp_path / "out.npz"
    write_npz(path, {"file": array, "a/list:0": [array, array]})
    found = read_npz(path)
    assert set(found) == {"file", "a/list:0"}
    for back in map(as_array, [found["file"], *found["a/list:0"]]):
        assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())
    with np.load(path, allow_pickle=False) as plain:
        assert plain["file"].shape == array.shape


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "X.JSON"
    path.write_bytes('{\r\n"x": [1, 2.5]\r\n}\r\n'.encode(encoding))
    assert read_feeds([(None, path)], FLOATS) == {"x": [1, 2.5]}


@pytest.mark.parametrize(("shape", "expected"), [(None, ()), ((), ()), ((None,), (1,))])
def test_raw_bytes_feed_a_string(tmp_path, shape, expected):
    (path := tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\r\n\0")
    data = read_feeds([("s", path)], {"s:0": gf.TensorType("string", shape)})["s"]
    assert (data.shape, data.item()) == (expected, b"\xff\xd8\r\n\0")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".json", ".csv"])
@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 1,2,3"])
def test_unreadable_files_are_named(tmp_path, suffix, content):
    path = tmp_path / f"bad{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(gf.GraphFerryError, match="bad"):
        read_feeds([(None, path)], FLOATS)


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    np.savez(tmp_path / "x.npz", x=np.array([{}], object))
    for name in ("x.npy", "x.npz"):
        with pytest.raises(gf.GraphFerryError, match="pickle"):
            read_feeds([(None, tmp_path / name)], FLOATS)


def test_ambiguous_feeds_are_refused(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros(2))
    with pytest.raises(gf.GraphFerryError, match="NAME=FILE"):
        read_feeds([(None, path)], {**FLOATS, "y:0": FLOATS["x:0"]})
    with pytest.raises(gf.GraphFerryError, match="twice"):
        read_feeds([("x", path), ("x", path)], FLOATS)
