"""Random draws."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.exporter.tensorflow.nodes import exports, node
from graphferry.exporter.tensorflow.rules.shapes import scalar32, vector
from graphferry.graph import Value
from graphferry.graph.dtypes import DType, as_dtype
from graphferry.ops.random import Seed, condensed_seed

_PHILOX = 1


def _seeds(seed: Seed) -> dict[str, Any]:
    if not seed:
        return {}
    first, second = seed if len(seed) == 2 else (condensed_seed(seed), 0)
    return {"seed": int(first), "seed2": int(second)}


def _draw(op_type: str, shape: Value, dtype: DType, seed: Seed) -> Value:
    return node(op_type, vector(shape), dtype=dtype, **_seeds(seed))


exports.rows(
    _draw, {ops.random_uniform: "RandomUniform", ops.random_normal: "RandomStandardNormal"}
)
exports.rows(_draw, {ops.truncated_normal: "TruncatedNormal"})


@exports(ops.random_gamma)
def random_gamma(alpha: Value, seed: Seed) -> Value:
    is_positive = alpha > 0
    draws = node(
        "RandomGamma", vector([]), ops.select(is_positive, alpha, 1), result=alpha, **_seeds(seed)
    )
    return ops.select(is_positive, draws, ops.select(ops.equal(alpha, 0), alpha, float("nan")))


@exports(ops.random_poisson)
def random_poisson(rate: Value, seed: Seed) -> Value:
    wide = ops.widened(rate)
    is_countable = wide < 1e18
    safe = ops.select(is_countable & (wide > 0), wide, 0)
    draws = node("RandomPoissonV2", vector([]), safe, dtype=wide.dtype, result=wide, **_seeds(seed))
    return ops.cast(ops.select(is_countable, draws, wide), rate.dtype)


@exports(ops.philox)
def philox(shape: Value, key: Value, counter: Value) -> Value:
    inputs = vector(shape), key, counter, scalar32(_PHILOX)
    return node("StatelessRandomUniformFullIntV2", *inputs, dtype=as_dtype("uint32"))
