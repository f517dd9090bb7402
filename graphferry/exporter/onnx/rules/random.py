"""Random draws."""

from __future__ import annotations

from graphferry import ops
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, DType, is_narrow_float
from graphferry.ops.random import Seed, condensed_seed


def _drawn(op_type: str, shape: Value, dtype: DType, seed: Seed) -> Value:
    like = ops.broadcast_to(ops.zero(FLOAT64 if dtype == FLOAT64 else FLOAT32), shape)
    attrs = {"seed": seed[0] if len(seed) == 1 else condensed_seed(seed)} if seed else {}
    return node(op_type, like, result=like, **attrs)


@to_onnx(ops.random_uniform)
def random_uniform(shape: Value, dtype: DType, seed: Seed) -> Value:
    draws = _drawn("RandomUniformLike", shape, dtype, seed)
    if not is_narrow_float(dtype):
        return draws
    # Rounding to nearest would sometimes give 1.
    steps = 2 ** ops.fraction_bits(dtype)
    return ops.cast(ops.floor(draws * steps) / steps, dtype)


@to_onnx(ops.random_normal)
def random_normal(shape: Value, dtype: DType, seed: Seed) -> Value:
    return ops.cast(_drawn("RandomNormalLike", shape, dtype, seed), dtype)
