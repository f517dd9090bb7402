"""Bins and hashes, and the encodings of a category's number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32, INT64, STRING, Array, DType, as_dtype
from graphferry.mappings.keras.operations.nn import one_hot
from graphferry.mappings.keras.operations.operands import Ints, tensor
from graphferry.mappings.keras.operations.reductions import bin_totals, digitize
from graphferry.mappings.keras.preprocessing import preprocessing_layer
from graphferry.mappings.keras.site import Site
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.features import sparse_cross

DENSE = "A sparse output is refused."
_CROSS_KEY = 0xDECAFCAFFE
"""TensorFlow's default for `tf.sparse.cross_hashed`."""
_MODES = {mode: mode for mode in ("int", "one_hot", "multi_hot", "count", "tf_idf")}


def output_mode_of(mode: str, sparse: bool) -> str:
    choice(sparse, {False: None}, "sparse")
    return choice(mode, _MODES | {"binary": "multi_hot", "tf-idf": "tf_idf"}, "output_mode")


def encoded(x: Value, mode: str, depth: int, dtype: DType, weights: Value | None = None) -> Value:
    """The categories `x`, in an output mode. A number that is out of range is left out."""
    if mode == "int":
        return ops.cast(x, dtype)
    x = x if x.ndim else x[None]
    if mode == "one_hot":
        return one_hot(x[..., 0] if x.ndim > 1 and x.dims[-1] == 1 else x, depth, dtype=dtype.name)
    weights = tensor(1 if weights is None else weights, dtype)
    if x.ndim > 2:
        counts = ops.reduce_sum(one_hot(x, depth, dtype=dtype.name) * weights[..., None], 1)
    else:
        counts = bin_totals(x, weights, depth)
    return ops.minimum(counts, 1) if mode == "multi_hot" else counts


def _own_dtype(site: Site) -> DType:
    """The dtype that the layer was given, which may be an integer."""
    if site.layer.policy.startswith("mixed_"):
        return FLOAT32 if site.is_keras3 else site.dtype
    return as_dtype(site.layer.policy)


@preprocessing_layer("CategoryEncoding", limits=DENSE)
def category_encoding(
    x: Value,
    *,
    count_weights: Value | None = None,
    num_tokens: int,
    output_mode: str,
    sparse: bool = False,
    site: Site,
) -> Value:
    x = ops.cast(x, INT64)
    if not site.is_keras3:
        ops.check((x >= 0) & (x < num_tokens), message=f"a category is not below {num_tokens}")
    mode = output_mode_of(output_mode, sparse)
    return encoded(x, mode, num_tokens, _own_dtype(site), count_weights)


def _adapted_boundaries(summary: Array, bins: int) -> Array:
    """`summary` is a row of values and a row of their weights, as Keras 2 stores it."""
    values, weights = summary
    if len(values) * (step := 1 / bins) < 1:
        return values[:-1]
    totals = weights.cumsum()
    return np.asarray(
        np.interp(step + np.arange(0, 1, step), totals / totals[-1], values), FLOAT32
    )[:-1]


@preprocessing_layer("Discretization", ignores=["epsilon"], limits=DENSE)
def discretization(
    x: Value,
    *,
    bin_boundaries: Any,
    num_bins: int | None = None,
    output_mode: str = "int",
    sparse: bool = False,
    site: Site,
) -> Value:
    summary = site.stored("summary", [2, None]).setting() if site.layer.weights else None
    if bin_boundaries is None:
        if summary is None or not summary.size or not num_bins:
            raise GraphFerryError("it has no bin boundaries: it was saved before it was adapted")
        bin_boundaries = _adapted_boundaries(summary, num_bins)
    boundaries, mode = ops.flatten(tensor(bin_boundaries)), output_mode_of(output_mode, sparse)
    dtype = (
        (INT32 if mode == "int" else site.dtype) if site.version >= (3, 12) else _own_dtype(site)
    )
    return encoded(digitize(x, boundaries), mode, len(boundaries.known) + 1, dtype)


def hashed(x: Value, bins: int, salt: Ints | None) -> Value:
    text = x if x.dtype == STRING else ops.as_string(ops.cast(x, INT64), "%d")
    if salt is None:
        return ops.string_hash_bucket(text, bins)
    return ops.sip_hash_bucket(text, bins, [salt] * 2 if isinstance(salt, int) else salt)


@preprocessing_layer("Hashing", limits=DENSE)
def hashing(
    x: Value,
    *,
    num_bins: int,
    salt: Ints | None = None,
    mask_value: Any = None,
    output_mode: str = "int",
    sparse: bool = False,
    site: Site,
) -> Value:
    if mask_value is None or num_bins == 1:
        y = hashed(x, num_bins, salt)
    else:
        is_masked = ops.equal(x, tensor(mask_value, x.dtype))
        y = ops.select(is_masked, 0, hashed(x, num_bins - 1, salt) + 1)
    # Before Keras 2.8 it had no output modes, and ignored its dtype.
    dtype = _own_dtype(site) if "output_mode" in site.layer.config else INT64
    return encoded(y, output_mode_of(output_mode, sparse), num_bins, dtype)


@preprocessing_layer("HashedCrossing", limits=DENSE)
def hashed_crossing(
    xs: Sequence[Value], *, num_bins: int, output_mode: str, sparse: bool = False, site: Site
) -> Value:
    columns = [ops.reshape(x if x.dtype == STRING else ops.cast(x, INT64), [-1, 1]) for x in xs]
    _, values, _ = sparse_cross(
        [], [], [], columns, hashed_output=True, num_buckets=num_bins, hash_key=_CROSS_KEY
    )
    y = ops.reshape(values, ops.shape_of(xs[0]))
    return encoded(y, output_mode_of(output_mode, sparse), num_bins, _own_dtype(site))
