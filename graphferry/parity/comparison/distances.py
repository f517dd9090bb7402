"""How far apart two arrays are, element by element and as a fraction of their scale."""

from __future__ import annotations

import numpy as np

from graphferry.graph.dtypes import Array, is_complex, is_inexact, is_integer, is_narrow_float

_SAMPLE_SIZE = 10_007
_LARGE_SIZE = 2**20


def computable(x: Array) -> Array:
    """`x` in a dtype in which differences can be taken."""
    if is_narrow_float(x.dtype):
        return x.astype(np.float32)
    return x.astype(np.float64) if is_integer(x.dtype) else x


def widened(x: Array) -> Array:
    return x.astype(np.complex128 if is_complex(x.dtype) else np.float64)


@np.errstate(all="ignore")
def distances(a: Array, b: Array) -> Array:
    """For each element, flat. Unlike strings or booleans are 1 apart, and NaN is far from a number."""
    if a.size > _LARGE_SIZE and np.array_equal(a, b):  # as weights are, which then need no copies
        return np.zeros(a.size, np.float32)
    a, b = a.ravel(), b.ravel()
    if not is_inexact(a.dtype):
        unequal = (a != b).astype(np.float64)
        # Large integers can differ although their floats do not.
        return np.maximum(abs(widened(a) - widened(b)), unequal) if is_integer(a.dtype) else unequal
    a, b = computable(a), computable(b)
    apart = np.abs(a - b)
    if not np.isfinite(apart.max(initial=0)):
        apart[np.isnan(apart)] = np.inf
        apart[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return apart


@np.errstate(all="ignore")
def magnitudes(a: Array, b: Array) -> Array:
    """For each element, flat, the larger magnitude. It is 0 where either is not finite."""
    sizes = np.maximum(np.abs(computable(a.ravel())), np.abs(computable(b.ravel())))
    if not np.isfinite(sizes.max(initial=0)):
        sizes[~np.isfinite(sizes)] = 0
    return sizes


def lower_quartile(sizes: Array) -> float:
    """Of the magnitudes that are not zero."""
    sample = sizes[:: sizes.size // _SAMPLE_SIZE | 1]
    sample = sample[sample > 0] if sample.any() else sizes[sizes > 0]
    return float(np.quantile(sample, 0.25, method="lower")) if sample.size else 0.0


def scale_of(sizes: Array) -> float:
    """The largest magnitude short of outliers: a mask of -1e9 must not excuse errors beside it."""
    largest = float(sizes.max(initial=0))
    return largest if largest <= 1 else min(largest, max(1.0, 100 * lower_quartile(sizes)))


@np.errstate(all="ignore")
def root_mean_square(x: Array) -> float:
    largest = float(np.abs(x).max(initial=0))
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.sqrt(np.mean(np.square(np.abs(x) / largest), dtype=np.float64)))


@np.errstate(all="ignore")
def spread(x: Array) -> float:
    """The standard deviation of the finite values or, if there are very few, their magnitude."""
    if not (is_inexact(x.dtype) or is_integer(x.dtype)):
        return 1.0
    x = widened(x.ravel())
    x = x[np.isfinite(x)]
    return root_mean_square(x - x.mean() if x.size > 8 else x)


def is_flat(x: Array, tolerance: float = 0.0) -> bool:
    """Whether `x` has no two values that a comparison could tell apart."""
    if not is_inexact(x.dtype):
        return not x.size or bool((x == x.flat[0]).all())
    x = computable(x[np.isfinite(x)])
    with np.errstate(all="ignore"):
        return not x.size or bool(np.abs(x - x[0]).max() <= tolerance * np.abs(x[0]))
