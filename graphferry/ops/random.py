"""Random draws. Four primitives draw from the run's generator; `philox` is a pure function.

A draw's `seed` attribute holds the seeds that the source gave its node. It has no effect here:
exports pass it on, so that their runtimes repeat the draws as they did for the source.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, composite, primitive
from graphferry.graph.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_name, is_float
from graphferry.graph.randomness import generator
from graphferry.graph.traits import SIZE
from graphferry.graph.types import merge_shapes
from graphferry.ops.rules import DISCRETE, floats, like_input, require, sample

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)

Seed = tuple[float, ...]
"""Empty for no seed. ONNX has one float, and TensorFlow two integers."""


def derived_seed(seed: Seed, number: int) -> Seed:
    """A seed for one of several draws that one source node makes, which must be independent."""
    return (*seed, 0, number) if seed else ()


def condensed_seed(seed: Seed) -> int:
    """A positive number that stands for `seed`, and that a float32 holds exactly."""
    return 1 + zlib.crc32(repr(seed).encode()) % 2**23


def fraction_bits(dtype: DType) -> int:
    """The number of bits that a float stores after its leading one."""
    bits = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}.get(dtype_name(dtype))
    if bits is None:
        raise GraphFerryError(f"cannot draw random floats of type {dtype_name(dtype)}")
    return bits


def _drawn_types(shape: Value, dtype: DType, seed: Seed) -> TensorType:
    require(shape, "i")
    if not is_float(dtype):
        raise GraphFerryError(f"expected a float dtype, got {dtype_name(dtype)}")
    return TensorType(dtype, shape.entries())


_DRAWN: dict[str, Any] = {
    "types": _drawn_types,
    "grad": NoGradient("its only input is a shape"),
    "samples": lambda: [sample([2, 3]), sample([], dtype="float16"), sample([0], dtype="float64")],
    "is_random": True,
}


@primitive("random_uniform", **_DRAWN, domain={0: SIZE})
def random_uniform(shape: Array, /, dtype: DType = FLOAT32, seed: Seed = ()) -> Array:
    """Uniform from 0 up to, and excluding, 1."""
    sizes = shape.ravel().tolist()
    if dtype in (FLOAT32, FLOAT64):
        return generator().random(sizes, dtype)
    # Rounding a wider draw would sometimes give 1.
    steps = 2 ** fraction_bits(dtype)
    return np.asarray(generator().integers(steps, size=sizes) / steps).astype(dtype)


@primitive("random_normal", **_DRAWN, domain={0: SIZE})
def random_normal(shape: Array, /, dtype: DType = FLOAT32, seed: Seed = ()) -> Array:
    """Normal, with mean 0 and deviation 1."""
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    return generator().standard_normal(shape.ravel().tolist(), wide).astype(dtype, copy=False)


def _parameter_types(parameter: Value, seed: Seed) -> TensorType:
    require(parameter, "f")
    return like_input(parameter)


_PARAMETRISED: dict[str, Any] = {
    "types": _parameter_types,
    "grad": NoGradient("draws are not differentiated by their distribution's parameter"),
    "samples": lambda: [sample(floats(2, 3, low=0.5)), sample(floats(low=0.5))],
    "is_random": True,
    "widens": True,
}


@primitive("random_gamma", **_PARAMETRISED)
def random_gamma(alpha: Array, /, seed: Seed = ()) -> Array:
    """One draw of scale 1 for each shape parameter. It is NaN where that is negative."""
    draws = generator().standard_gamma(np.where(alpha < 0, np.nan, np.abs(alpha)))
    return np.asarray(draws, alpha.dtype)


@primitive("random_poisson", **_PARAMETRISED)
def random_poisson(rate: Array, /, seed: Seed = ()) -> Array:
    """One count for each rate, as a float. Negative rates give 0, and NaN gives NaN."""
    # NumPy draws int64 counts. Beyond their range, the spread is a billionth of the rate.
    is_countable = rate < 1e18
    draws = generator().poisson(np.where(is_countable & (rate > 0), rate, 0))
    return np.where(is_countable, draws, rate).astype(rate.dtype)


@composite(
    "truncated_normal", samples=lambda: [sample([4, 50])], grad=_DRAWN["grad"], domain={0: SIZE}
)
def truncated_normal(shape: Value, /, dtype: DType = FLOAT32, seed: Seed = ()) -> Value:
    """Standard normal, with each value further than 2 from the mean drawn again."""
    return ops.while_loop(
        lambda x: ops.reduce_any(abs(x) > 2),
        lambda x: [ops.select(abs(x) > 2, random_normal(shape, dtype, derived_seed(seed, 1)), x)],
        [random_normal(shape, dtype, seed)],
    )[0]


def bits_to_range(bits: Value, low: Value, high: Value) -> Value:
    """Unsigned random `bits`, folded into the integers from `low` up to, and excluding, `high`."""
    ops.check(low < high, low, high, message="the lower bound must be below the upper one:")
    start = ops.cast(low, bits.dtype)
    return ops.cast(start + bits % (ops.cast(high, bits.dtype) - start), low.dtype)


def join_words(low: Value, high: Value) -> Value:
    """The uint64 with these halves of 32 bits."""
    return ops.cast(low, _UINT64) + ops.cast(high, _UINT64) * 2**32


@composite("random_integers", same=(1, 2), grad=DISCRETE, samples=lambda: [sample([2, 3], -4, 9)])
def random_integers(shape: Value, low: Value, high: Value, /, seed: Seed = ()) -> Value:
    """Uniform from `low` up to, and excluding, `high`."""
    require(low, "i")
    halves = [random_uniform(shape, FLOAT64, derived_seed(seed, i)) * 2.0**32 for i in range(2)]
    return bits_to_range(join_words(*halves), low, high)


def _philox_types(shape: Value, key: Value, counter: Value) -> TensorType:
    require(shape, "i")
    if (key.dtype, counter.dtype) != (_UINT64, _UINT64):
        raise GraphFerryError("the key and the counter must be uint64")
    merge_shapes(key.shape, (1,))
    merge_shapes(counter.shape, (2,))
    return TensorType(_UINT32, shape.entries())


@primitive(
    "philox",
    types=_philox_types,
    grad=DISCRETE,
    samples=lambda: [sample([2, 3], np.array([7], _UINT64), np.array([2**64 - 1, 5], _UINT64))],
    depends_on_width=True,
)
def philox(shape: Array, key: Array, counter: Array, /) -> Array:
    """The uint32 stream of Philox-4x32-10 (Salmon et al., 2011), from a 128-bit `counter` on.

    The low half of the counter comes first.
    """
    sizes, mask = shape.ravel().tolist(), 2**32 - 1
    if min(sizes, default=0) < 0:
        raise GraphFerryError(f"shape {sizes} has a negative size")
    count = math.prod(sizes)
    start, upper = counter.reshape(2)
    low = start + np.arange(-(-count // 4), dtype=_UINT64)
    high = upper + (low < start).astype(_UINT64)
    a, b, c, d = low & mask, low >> 32, high & mask, high >> 32
    key_high, key_low = divmod(key.item(), 2**32)
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ key_low, q & mask, (p >> 32) ^ d ^ key_high, p & mask
        key_low, key_high = (key_low + 0x9E3779B9) & mask, (key_high + 0xBB67AE85) & mask
    return np.stack([a, b, c, d], -1).astype(_UINT32).ravel()[:count].reshape(sizes)


def choose_classes(logits: Value, draws: Value) -> Value:
    """The class that each float64 draw in [0, 1) selects from its row of `logits`.

    A class whose logit is not finite is never chosen. A row with no other gives the class count.
    """
    logits = ops.cast(ops.ensure_rank(logits, 2), FLOAT64)
    ops.check(ops.size_of(logits, 1) > 0, message="there are no classes to choose from")
    is_finite = ops.is_finite(logits)
    peak = ops.reduce_max(ops.select(is_finite, logits, -np.inf), 1, keepdims=True)
    totals = ops.cumsum(ops.select(is_finite, ops.exp(logits - peak), 0), 1)
    return ops.searchsorted(totals, draws * totals[:, -1:], right=True)
