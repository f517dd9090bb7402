"""TensorFlow's random ops. The stateless ones give the bits that it gives on a CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.state import Variable
from graphferry.ops.random import Seed

_STATEFUL: dict[str, Any] = {
    "limits": "Draws have TensorFlow's distribution, not its values. The node's own seeds are "
    "only passed on to exports: give the run a seed to repeat them.",
}
_PHILOX, _AUTO_SELECT = 1, 3
_ONLY_PHILOX = "Only the Philox algorithm is supported, as in TensorFlow on a CPU."
_BLOCKS_PER_DRAW = 256
_SCRAMBLING_KEY = 0x02461E293EC8F720


def _seed(seed: int, seed2: int) -> Seed:
    return (seed, seed2) if seed or seed2 else ()


@tensorflow_op("RandomUniform", op=ops.random_uniform, **_STATEFUL)
def random_uniform(shape: Value, *, dtype: DType, seed: int, seed2: int) -> Value:
    return ops.random_uniform(shape, dtype, _seed(seed, seed2))


@tensorflow_op("RandomStandardNormal", op=ops.random_normal, **_STATEFUL)
def random_normal(shape: Value, *, dtype: DType, seed: int, seed2: int) -> Value:
    return ops.random_normal(shape, dtype, _seed(seed, seed2))


@tensorflow_op("TruncatedNormal", op=ops.truncated_normal, **_STATEFUL)
def truncated_normal(shape: Value, *, dtype: DType, seed: int, seed2: int) -> Value:
    return ops.truncated_normal(shape, dtype, _seed(seed, seed2))


@tensorflow_op("RandomUniformInt", op=ops.random_integers, **_STATEFUL)
def random_integers(shape: Value, low: Value, high: Value, *, seed: int, seed2: int) -> Value:
    low, high = ops.ensure_rank(low, 0), ops.ensure_rank(high, 0)
    # Any bounds will do for no draws.
    is_empty = ops.reduce_any(ops.equal(shape, 0))
    return ops.random_integers(
        shape, ops.select(is_empty, 0, low), ops.select(is_empty, 1, high), _seed(seed, seed2)
    )


def _repeated(parameter: Value, shape: Value) -> Value:
    return ops.broadcast_to(parameter, ops.concat(ops.cast(shape, INT64), ops.shape_of(parameter)))


@tensorflow_op("RandomGamma", **_STATEFUL)
def random_gamma(shape: Value, alpha: Value, *, seed: int, seed2: int) -> Value:
    return ops.random_gamma(_repeated(alpha, shape), _seed(seed, seed2))


@tensorflow_op("RandomPoisson", "RandomPoissonV2", **_STATEFUL)
def random_poisson(shape: Value, rate: Value, *, dtype: DType, seed: int, seed2: int) -> Value:
    return ops.cast(
        ops.random_poisson(_repeated(ops.cast(rate, FLOAT64), shape), _seed(seed, seed2)), dtype
    )


@tensorflow_op("RandomShuffle", **_STATEFUL)
def random_shuffle(x: Value, *, seed: int, seed2: int) -> Value:
    if x.ndim == 0:
        return x
    return ops.gather(
        x, ops.argsort(ops.random_uniform([ops.size_of(x, 0)], FLOAT64, _seed(seed, seed2)))
    )


@tensorflow_op("RandomCrop", **_STATEFUL)
def random_crop(image: Value, size: Value, *, seed: int, seed2: int) -> Value:
    image, size = ops.ensure_rank(image, 3), ops.ensure_shape(size, (2,))
    room = ops.shape_of(image)[:2] - size
    ops.check((room >= 0) & (size >= 0), size, message="the crop does not fit in the image:")
    corner = ops.cast(
        ops.random_uniform([2], FLOAT64, _seed(seed, seed2)) * ops.cast(room + 1, FLOAT64), INT64
    )
    crop = ops.strided_slice(image, corner, corner + size, [1, 1], axes=(0, 1))
    return ops.ensure_shape(crop, (*(size.entries() or (None, None)), None))


@tensorflow_op("Multinomial", **_STATEFUL)
def multinomial(
    logits: Value, count: Value, *, output_dtype: DType, seed: int, seed2: int
) -> Value:
    draws = ops.random_uniform(
        [ops.size_of(logits, 0), ops.ensure_rank(count, 0)], FLOAT64, _seed(seed, seed2)
    )
    return ops.cast(ops.choose_classes(logits, draws), output_dtype)


@tensorflow_op("StatelessRandomGetAlg")
def algorithm() -> Value:
    return ops.constant(_PHILOX, INT32)


@tensorflow_op("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Value) -> tuple[Value, Value]:
    seed = ops.cast(ops.ensure_shape(seed, (2,)), "uint64")
    words = ops.philox([2, 2], np.array([_SCRAMBLING_KEY], "uint64"), seed)
    mixed = ops.join_words(words[:, 0], words[:, 1])
    return mixed[:1], ops.concat(np.zeros(1, "uint64"), mixed[1:])


@tensorflow_op("StatelessRandomGetKeyCounterAlg")
def key_counter_and_algorithm(seed: Value) -> tuple[Value, Value, Value]:
    return *key_and_counter(seed), algorithm()


def _word_pairs(shape: Any, key: Value, counter: Value) -> tuple[Value, Value]:
    words = ops.philox(ops.concat(ops.cast(shape, INT64), [2]), key, counter)
    return words[..., 0], words[..., 1]


def _bits(shape: Any, key: Value, counter: Value, dtype: DType) -> Value:
    """Unsigned integers as wide as `dtype`, and at least 32 bits."""
    if dtype.itemsize == 8:
        return ops.join_words(*_word_pairs(shape, key, counter))
    return ops.philox(shape, key, counter)


def _uniform(shape: Any, key: Value, counter: Value, *, dtype: DType) -> Value:
    if dtype == FLOAT64:
        high, low = _word_pairs(shape, key, counter)
        bits = ops.join_words(low, high)
    else:
        bits = ops.philox(shape, key, counter)
    steps = 2 ** ops.fraction_bits(dtype)
    return ops.cast(bits % steps, dtype) / steps


def _normal(shape: Value, key: Value, counter: Value, *, dtype: DType) -> Value:
    """The Box-Muller transform, which turns each pair of uniform draws into a normal pair."""
    count = ops.reduce_prod(ops.cast(shape, INT64))
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    pairs = _uniform([(count + 1) // 2, 2], key, counter, dtype=wide)
    radius = ops.sqrt(-2 * ops.log(ops.maximum(pairs[:, :1], 1e-7)))
    angle = ops.cast(ops.cast(pairs[:, 1:], FLOAT64) * math.tau, wide)
    draws = ops.flatten(radius * ops.concat(ops.sin(angle), ops.cos(angle), axis=1))
    return ops.cast(ops.reshape(draws[:count], shape), dtype)


def _any_integers(shape: Value, key: Value, counter: Value, *, dtype: DType) -> Value:
    return ops.cast(_bits(shape, key, counter, dtype), dtype)


def _integers(
    shape: Value, key: Value, counter: Value, low: Value, high: Value, *, dtype: DType
) -> Value:
    bounds = ops.ensure_rank(low, 0), ops.ensure_rank(high, 0)
    return ops.bits_to_range(_bits(shape, key, counter, dtype), *bounds)


def _map_stateless(source_op: str, draw: Callable[..., Value]) -> None:
    """Map an op that takes a seed, and its V2, which takes what is derived from one."""

    @tensorflow_op(source_op)
    def from_seed(shape: Value, seed: Value, *bounds: Value, dtype: DType) -> Value:
        return draw(shape, *key_and_counter(seed), *bounds, dtype=dtype)

    @tensorflow_op(f"{source_op}V2", limits=_ONLY_PHILOX)
    def from_key(
        shape: Value, key: Value, counter: Value, alg: Value, *bounds: Value, dtype: DType
    ) -> Value:
        is_philox = ops.equal(alg, _PHILOX) | ops.equal(alg, _AUTO_SELECT)
        if is_philox.is_constant and not is_philox.known.all():
            raise GraphFerryError(f"alg={alg.static('alg')} is not supported (only Philox)")
        ops.check(is_philox, alg, message="only the Philox algorithm is supported, not")
        return draw(shape, key, ops.ensure_shape(counter[:2], (2,)), *bounds, dtype=dtype)


_map_stateless("StatelessRandomUniform", _uniform)
_map_stateless("StatelessRandomNormal", _normal)
_map_stateless("StatelessRandomUniformInt", _integers)
_map_stateless("StatelessRandomUniformFullInt", _any_integers)


@tensorflow_op(
    "StatelessMultinomial",
    limits="Gives TensorFlow's values on one thread. With more, its own values for a large batch "
    "depend on their number.",
)
def stateless_multinomial(
    logits: Value, count: Value, seed: Value, *, output_dtype: DType
) -> Value:
    shape = [ops.size_of(logits, 0), ops.ensure_rank(count, 0)]
    draws = _uniform(shape, *key_and_counter(seed), dtype=FLOAT64)
    return ops.cast(ops.choose_classes(logits, draws), output_dtype)


@tensorflow_op("RngReadAndSkip", limits=_ONLY_PHILOX)
def read_and_skip(generator: Variable, alg: Value, count: Value) -> Value:
    """The state of a `tf.random.Generator`: a counter of two words, which advances, and a key."""
    is_philox = ops.equal(alg, _PHILOX) | ops.equal(alg, _AUTO_SELECT)
    ops.check(is_philox, alg, message="only the Philox algorithm is supported, not")
    state = ops.ensure_shape(generator.slot.read(), (3,))
    old = state[0]
    new = old + ops.cast(ops.scalar(count), INT64) * _BLOCKS_PER_DRAW
    # The low word is unsigned, so it overflows where it passes from negative to positive.
    carry = ops.cast((old < 0) & (new >= 0), INT64)
    generator.slot.write(ops.stack([new, state[1] + carry, state[2]]))
    return state
