import numpy as np
import tensorflow as tf

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import case, raw

FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
INTEGERS = (tf.int32, tf.int64, tf.uint32, tf.uint64)
SHAPE, MANY, SEED = np.int32([3, 5]), np.int32([20_000]), np.int32([-3, 7])
# The counter's low half overflows after the second block.
STATE = {"key": np.uint64([2**63 + 12345]), "counter": np.uint64([2**64 - 2, 9]), "alg": 1}


def same_distribution(ours, theirs):
    """Two samples of 20,000 from one distribution are this far apart less than once in 10^10."""
    from scipy.stats import ks_2samp

    assert ours[0].shape == theirs[0].shape
    columns = (x[0].astype(np.float64).reshape(len(x[0]), -1).T for x in (ours, theirs))
    for got, want in zip(*columns, strict=True):
        assert ks_2samp(got, want, method="asymp").statistic < 0.035


def same_rows(ours, theirs):
    assert sorted(ours[0].tolist()) == sorted(theirs[0].tolist()) != ours[0].tolist()


def same_shape(ours, theirs):
    assert ours[0].shape == theirs[0].shape


def identical(ours, theirs):
    np.testing.assert_array_equal(ours[0], theirs[0], strict=True)


def drawn(op_type, **arguments):
    return raw(op_type, **arguments, seed=1, seed2=2).using(compare=same_distribution)


def retired_poisson(rate):
    return tf.raw_ops.RandomPoisson(shape=MANY, rate=rate)


def bounds(dtype):
    return {"minval": np.array(-5, dtype.name), "maxval": np.array(dtype.max, dtype.name)}


CASES = [
    *(
        drawn(op, shape=MANY, dtype=dtype)
        for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
        for dtype in FLOATS
    ),
    raw("RandomUniform", shape=np.int64([2, 0]), dtype=tf.float32),
    drawn("RandomUniformInt", shape=MANY, minval=-2, maxval=np.array(3, np.int32)),
    drawn("RandomUniformInt", shape=MANY, **bounds(tf.int64)),
    raw("RandomUniformInt", shape=np.int32([0]), minval=0, maxval=0),
    raw("RandomUniformInt", shape=SHAPE, minval=2, maxval=2).using(fails="lower bound"),
    drawn("RandomGamma", shape=MANY, alpha=np.float32([[0.2, 1], [3, 50]])),
    drawn("RandomGamma", shape=MANY, alpha=np.float16([2])),
    drawn("RandomPoissonV2", shape=MANY, rate=np.float32([0, 0.5, 7, 300])),
    drawn("RandomPoissonV2", shape=MANY, rate=np.int32([4]), dtype=tf.float16),
    case("RandomPoisson", retired_poisson, np.float32([2, 20])).using(
        producer=24,
        reference=lambda rate: tf.random.poisson(MANY, rate, seed=1),
        compare=same_distribution,
    ),
    raw("RandomShuffle", value=np.arange(100).reshape(50, 2)).using(compare=same_rows),
    raw("RandomShuffle", value=floats()),
    raw("RandomShuffle", value=floats(0, 2)),
    *(
        raw("RandomCrop", image=ints(4, 5, 3), size=np.int64(size)).using(
            producer=7, reference=lambda x, size: x[: size[0], : size[1]], compare=compare
        )
        for size, compare in [([2, 3], same_shape), ([4, 5], identical)]
    ),
    case(
        "Multinomial",
        lambda x: tf.transpose(tf.random.categorical(x, 20_000, tf.int32, seed=1)),
        np.float32([[0, 1, -np.inf, 2], [900, np.nan, 900, np.inf]]),
    ).using(compare=same_distribution),
    case("StatelessRandomGetAlg", lambda: tf.raw_ops.StatelessRandomGetAlg()),
    raw("StatelessRandomGetKeyCounter", seed=SEED),
    raw("StatelessRandomGetKeyCounterAlg", seed=np.int64([2**40, -(2**50)])),
    *(
        raw("StatelessRandomUniformV2", shape=SHAPE, **STATE, dtype=dtype).using(compare=identical)
        for dtype in FLOATS
    ),
    *(raw("StatelessRandomNormalV2", shape=SHAPE, **STATE, dtype=dtype) for dtype in FLOATS),
    *(raw("StatelessRandomUniformFullIntV2", shape=SHAPE, **STATE, dtype=t) for t in INTEGERS),
    *(raw("StatelessRandomUniformIntV2", shape=SHAPE, **STATE, **bounds(t)) for t in INTEGERS[:2]),
    raw("StatelessRandomUniformV2", shape=SHAPE, **{**STATE, "alg": 2}).using(fails="Philox"),
    raw("StatelessRandomUniform", shape=np.int32([]), seed=SEED),
    raw("StatelessRandomNormal", shape=np.int32([0, 2]), seed=SEED),
    raw("StatelessRandomUniformInt", shape=SHAPE, seed=SEED, minval=-3, maxval=4),
    raw("StatelessRandomUniformFullInt", shape=SHAPE, seed=SEED),
    case("stateless_normal", lambda seed: tf.random.stateless_normal([7], seed), SEED),
    raw("StatelessMultinomial", logits=awkward(3, 6), num_samples=7, seed=SEED),
    raw("StatelessMultinomial", logits=np.full((1, 2), -np.inf), num_samples=2, seed=SEED),
]
