"""ONNX's random operators, and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.formats.onnx.tensors import decode_dtype
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import BOOL, FLOAT64, INT64, DType
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site
from graphferry.ops.random import Seed

_SEEDS = (
    "The node's own seed is only passed on to exports: give the run a seed to repeat its draws."
)
_DRAWS: dict[str, Any] = {"limits": _SEEDS}


def _seed(seed: float | None) -> Seed:
    return () if seed is None else (seed,)


def _dtype_or_that_of(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else decode_dtype(dtype)


@onnx_op("RandomNormal", op=ops.random_normal, **_DRAWS)
def normal(
    *, shape: Sequence[int], dtype: int, mean: float, scale: float, seed: float | None = None
) -> Value:
    draws = ops.random_normal(constant(shape, INT64), decode_dtype(dtype), _seed(seed))
    return draws * scale + mean


@onnx_op("RandomNormalLike", **_DRAWS)
def normal_like(
    x: Value, *, mean: float, scale: float, dtype: int | None = None, seed: float | None = None
) -> Value:
    draws = ops.random_normal(ops.shape_of(x), _dtype_or_that_of(x, dtype), _seed(seed))
    return draws * scale + mean


@onnx_op("RandomUniform", op=ops.random_uniform, **_DRAWS)
def uniform(
    *, shape: Sequence[int], dtype: int, low: float, high: float, seed: float | None = None
) -> Value:
    draws = ops.random_uniform(constant(shape, INT64), decode_dtype(dtype), _seed(seed))
    return draws * (high - low) + low


@onnx_op("RandomUniformLike", **_DRAWS)
def uniform_like(
    x: Value, *, low: float, high: float, dtype: int | None = None, seed: float | None = None
) -> Value:
    draws = ops.random_uniform(ops.shape_of(x), _dtype_or_that_of(x, dtype), _seed(seed))
    return draws * (high - low) + low


@onnx_op("Bernoulli", **_DRAWS)
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    wide = ops.widened(chance)
    hits = ops.random_uniform(ops.shape_of(chance), wide.dtype, _seed(seed)) < wide
    return ops.cast(hits, _dtype_or_that_of(chance, dtype))


@onnx_op("Multinomial", **_DRAWS)
def multinomial(logits: Value, *, dtype: int, sample_size: int, seed: float | None = None) -> Value:
    draws = ops.random_uniform([ops.size_of(logits, 0), sample_size], FLOAT64, _seed(seed))
    return ops.cast(ops.choose_classes(logits, draws), decode_dtype(dtype))


@onnx_op("Dropout", since=12, **_DRAWS)
def dropout(
    x: Value,
    ratio: Value | None = None,
    is_training: Value | None = None,
    *,
    seed: int | None = None,
) -> tuple[Value, Value]:
    if is_training is None or (is_training.is_constant and not is_training.known.any()):
        return x, ops.full_like(x, True, BOOL)
    wide = ops.widened(x)
    ratio = constant(0.5) if ratio is None else ops.scalar(ratio)
    ratio = ops.select(ops.scalar(is_training), ops.cast(ratio, wide.dtype), 0)
    ops.check((ratio >= 0) & (ratio < 1), ratio, message="the ratio must be in [0, 1), but is")
    kept = ops.random_uniform(ops.shape_of(x), wide.dtype, _seed(seed)) >= ratio
    return ops.cast(wide * ops.cast(kept, wide.dtype) / (1 - ratio), x.dtype), kept


@onnx_op("Dropout", ignores=["consumed_inputs"])
def early_dropout(x: Value, *, site: Site, ratio: float, is_test: int = 1) -> tuple[Value, Value]:
    """Opsets 7 to 11 have no way to ask for training."""
    y, kept = dropout(x, constant(ratio), constant(not is_test))
    return y, kept if site.version >= 10 else ops.cast(kept, x.dtype)
