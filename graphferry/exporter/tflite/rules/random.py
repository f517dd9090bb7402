"""Random draws."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.exporter.targets import Inexpressible, Site, only_if
from graphferry.exporter.tflite.target import int32_vector, node, to_tflite
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT64, DType, is_narrow_float
from graphferry.ops.random import Seed, condensed_seed, derived_seed


def _drawn(op_type: str, shape: Value, dtype: DType, seed: Seed, *, site: Site) -> Value:
    if dtype == FLOAT64:
        raise Inexpressible(f"LiteRT has no {op_type} for float64")
    # Only two zeros stand for no seed.
    seeds: dict[str, Any] = {"seed": condensed_seed(seed), "seed2": 1} if seed else {}
    draws = node(op_type, int32_vector(shape), result=TensorType(FLOAT32, site.shape), **seeds)
    if op_type == "RANDOM_UNIFORM" and is_narrow_float(dtype):
        # Rounding to nearest would sometimes give 1.
        steps = 2 ** ops.fraction_bits(dtype)
        draws = ops.floor(draws * steps) / steps
    return ops.cast(draws, dtype)


to_tflite.rows(
    _drawn, {ops.random_uniform: "RANDOM_UNIFORM", ops.random_normal: "RANDOM_STANDARD_NORMAL"}
)


@to_tflite(ops.random_integers)
def random_integers(shape: Value, low: Value, high: Value, seed: Seed) -> Value:
    """From 63 random bits, of which a float32 draw gives 21."""
    only_if(low.dtype != "uint64")
    draws = (ops.random_uniform(shape, FLOAT32, derived_seed(seed, n)) for n in range(3))
    first, second, third = (ops.cast(x * 2**21, INT64) for x in draws)
    start, stop = ops.cast(low, INT64), ops.cast(high, INT64)
    bits = (first * 2**21 + second) * 2**21 + third
    return ops.cast(start + bits % (stop - start), low.dtype)
