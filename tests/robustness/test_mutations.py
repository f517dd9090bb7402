"""Any damage gives a refusal or a model; where the format has checksums, the right one.

tests/formats/test_ferry.py does the same for `.ferry` files.
"""

import random
import struct

import numpy as np
import onnx
import pytest

import graphferry as gf
from graphferry.errors import suppress_refusal
from graphferry.formats.onnx import tensors as onnx_tensors
from graphferry.formats.tensorflow import tensors as tensorflow_tensors
from graphferry.formats.tensorflow.bundle import Bundle
from graphferry.formats.tensorflow.sstable import masked_crc
from graphferry.formats.tensorflow.tensors import read_varint
from graphferry.importer.paths import inside_folder
from tests.robustness.models import X, onnx_network, tensorflow_network
from tests.robustness.mutation import damaged_bytes, damaged_message, is_refused

TENSORS = {
    b"floats": X,
    b"halves": X.astype("float16"),
    b"flags": X > 0,
    b"pairs": np.complex64([1j, 2]),
    b"words": np.array([b"a", b"", b"ferry"], object),
}


@pytest.mark.parametrize("network", [tensorflow_network, onnx_network])
def test_whole_models(network, tmp_path, monkeypatch):
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 20)
    rng, whole, refusals = random.Random(0), network(), []
    assert not is_refused(whole, [X])
    for trial in range(300):
        refusals.append(is_refused(damaged_message(whole, rng), [X]))
        path = tmp_path / str(trial)
        path.write_bytes(damaged_bytes(whole.SerializeToString(deterministic=True), rng))
        refusals.append(is_refused(path, [X]))
    assert len(refusals) / 2 < sum(refusals) < len(refusals)


@pytest.mark.parametrize("name", TENSORS)
def test_tensors(name):
    import tensorflow as tf

    rng, array = random.Random(0), TENSORS[name]
    kind = onnx_tensors.encode_dtype(array.dtype)
    for proto in (
        tf.make_tensor_proto(array),
        tf.make_tensor_proto(array.ravel()[:1], shape=[2, 3]),
    ):
        for bad in (damaged_message(proto, rng) for _ in range(200)):
            with suppress_refusal():
                shape = tensorflow_tensors.decode_tensor(bad).shape
                assert shape == tuple(dim.size for dim in bad.tensor_shape.dim)
    for proto in (
        onnx.numpy_helper.from_array(array),
        onnx.helper.make_tensor("t", kind, array.shape, array.ravel()),
    ):
        for bad in (damaged_message(proto, rng) for _ in range(200)):
            with suppress_refusal():
                assert onnx_tensors.decode_tensor(bad, None).shape == tuple(bad.dims)


@pytest.fixture
def checkpoint(tmp_path):
    import tensorflow as tf

    prefix, names = str(tmp_path / "c"), list(TENSORS)
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=names,
        shape_and_slices=[""] * len(names),
        tensors=list(TENSORS.values()),
    )
    return tmp_path


def read_with(path, content):
    """The checkpoint's tensors once `path` holds `content`, or `None` for a refusal."""
    path.unlink()
    path.write_bytes(content)
    try:
        bundle = Bundle("c", lambda name: inside_folder(path, name, "file"))
        return {name: bundle.read(name) for name in TENSORS}
    except gf.GraphFerryError:
        return None


@pytest.mark.parametrize("name", ["c.index", "c.data-00000-of-00001"])
def test_checkpoints(checkpoint, name):
    rng, good = random.Random(0), (checkpoint / name).read_bytes()
    np.testing.assert_equal(read_with(checkpoint / name, good), TENSORS)
    for _ in range(500):
        if (tensors := read_with(checkpoint / name, damaged_bytes(good, rng))) is not None:
            np.testing.assert_equal(tensors, TENSORS)


def test_a_damaged_index_under_a_valid_checksum(checkpoint):
    rng, good = random.Random(0), (checkpoint / "c.index").read_bytes()
    # The entries come first, up to a type byte and a checksum; the footer tells what follows them.
    end = read_varint(good[-48:], 0)[0] - 5
    results = []
    for _ in range(1000):
        block = damaged_bytes(good[:end], rng).ljust(end, b"\0")[:end] + b"\0"
        forged = block + struct.pack("<I", masked_crc(block)) + good[end + 5 :]
        results.append(read_with(checkpoint / "c.index", forged))
    assert 0 < results.count(None) < len(results)
