"""Random draws in terms of uniform and normal ones, and Philox in integer arithmetic."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, INT64, DType
from graphferry.ops.random import Seed, derived_seed


@ops.random_gamma.define_decomposition
def random_gamma(alpha: Value, seed: Seed, least: DType = FLOAT64) -> Value:
    """Marsaglia and Tsang's rejection method, for one more than `alpha`, and then scaled down."""
    a, shape = ops.cast(alpha, least), ops.shape_of(alpha)
    d = ops.select((a >= 0) & (a < np.inf), a, 0) + 2 / 3

    def log_uniform(number: int) -> Value:
        return ops.log(1 - ops.random_uniform(shape, least, derived_seed(seed, number)))

    def step(draws: Value) -> list[Value]:
        z = ops.random_normal(shape, least, derived_seed(seed, 0))
        v = (1 + z / ops.sqrt(9 * d)) ** 3
        is_taken = (v > 0) & (log_uniform(1) < z * z / 2 + d * (1 - v + ops.log(v)))
        return [ops.select((draws < 0) & is_taken, d * v, draws)]

    (draws,) = ops.while_loop(lambda draws: ops.reduce_any(draws < 0), step, [-d])
    draws = ops.select(a < np.inf, draws * ops.exp(log_uniform(2) / abs(a)), a)
    return ops.cast(ops.select(a < 0, np.nan, draws), alpha.dtype)


@ops.random_poisson.define_decomposition
def random_poisson(rate: Value, seed: Seed, least: DType = FLOAT64) -> Value:
    """Counts the arrivals within `rate` units of time, leaping over most of them at each step."""
    wide = ops.cast(rate, least)
    is_countable = wide < 1e18

    def step(count: Value, left: Value) -> list[Value]:
        # The time to the nth arrival is a gamma draw. This leap overshoots once in about 1e20.
        leap = ops.maximum(ops.floor(left - 10 * ops.sqrt(ops.maximum(left, 0))), 1)
        left = left - ops.random_gamma(leap, seed)
        return [ops.select(left > 0, count + leap, count), left]

    start = [ops.zeros_like(wide), ops.select(is_countable, wide, 0)]
    count, _ = ops.while_loop(lambda count, left: ops.reduce_any(left > 0), step, start)
    return ops.cast(ops.select(is_countable, count, wide), rate.dtype)


@ops.philox.define_decomposition
def philox(shape: Value, key: Value, counter: Value) -> Value:
    def halves(x: Value) -> tuple[Value, Value]:
        return ops.bitwise_and(x, 2**32 - 1), ops.right_shift(x, 32)

    def mixed(a: Value, b: Value, c: Value) -> Value:
        return ops.bitwise_xor(ops.bitwise_xor(a, b), ops.bitwise_and(c, 2**32 - 1))

    count = ops.reduce_prod(ops.cast(shape, INT64))
    low = counter[0] + ops.cast(ops.arange(0, (count + 3) / 4, 1), np.uint64)
    (a, b), (c, d) = halves(low), halves(counter[1] + ops.cast(low < counter[0], np.uint64))
    key_low, key_high = halves(key[0])
    for _ in range(10):
        (p_low, p_high), (q_low, q_high) = halves(a * 0xD2511F53), halves(c * 0xCD9E8D57)
        a, b, c, d = mixed(q_high, b, key_low), q_low, mixed(p_high, d, key_high), p_low
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    words = ops.flatten(ops.cast(ops.stack([a, b, c, d], -1), np.uint32))
    return ops.reshape(words[:count], ops.cast(shape, INT64))
