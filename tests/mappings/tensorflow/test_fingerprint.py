import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph.dtypes import as_array
from graphferry.ops.fingerprint import fingerprint64
from tests.mappings.tensorflow.harness import tf


def tensorflows(texts):
    return tf.fingerprint(tf.constant(texts, tf.string)).numpy().view("<u8").ravel()


def test_every_length_gives_tensorflows_bits():
    rng = np.random.default_rng(0)
    lengths = [*range(330), *range(330), 1023, 1024, 1025, 20_000]
    texts = [rng.bytes(n) for n in rng.permutation(lengths)]
    texts += [byte * n for byte in (b"\0", b"\xff") for n in range(140)]
    np.testing.assert_array_equal(fingerprint64(texts), tensorflows(texts))


@pytest.mark.parametrize("length", [0, 1, 3, 4, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129])
def test_a_string_on_its_own(length):
    text = np.random.default_rng(length).bytes(length)
    bucket = ops.string_hash_bucket(as_array(text), 2**63 - 1)
    assert bucket.shape == ()
    assert bucket == int(tensorflows([text])[0]) % (2**63 - 1)


def test_no_strings():
    assert ops.string_hash_bucket(np.empty((0, 2), object), 3).shape == (0, 2)


@pytest.mark.parametrize("buckets", [0, -1, 2**63])
def test_the_number_of_buckets_is_checked(buckets):
    with pytest.raises(gf.GraphFerryError, match="number of buckets"):
        ops.string_hash_bucket(as_array(["a"]), buckets)
