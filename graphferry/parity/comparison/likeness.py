"""Whether two tensors hold the same values, in whatever layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import permutations

import numpy as np

from graphferry.graph.dtypes import Array, is_float, is_integer
from graphferry.parity.comparison.rounding import is_inexact, widened
from graphferry.parity.comparison.tensors import Leeway, allowed, compare
from graphferry.parity.reports.report import Comparison

_MOST_PERMUTED_AXES = 5
_PROBES = 32

Outline = tuple[float, float, float]


class Pool:
    """Tensors among which to look for a twin."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._by_size: dict[int, list[tuple[str, Array, Outline]]] = {}
        for name, x in tensors.items():
            self._by_size.setdefault(x.size, []).append((name, x, _outline(x)))

    def twin(self, data: Array, leeway: Leeway) -> Comparison | None:
        """The comparison with the first tensor that matches `data`, under that one's name."""
        outline = _outline(data)
        slack = (2 * allowed(data.dtype, leeway) + 1e-12) * max(map(abs, outline))
        others = {
            name: x
            for name, x, its in self._by_size.get(data.size, ())
            if not any(abs(a - b) > slack for a, b in zip(outline, its, strict=True))
        }
        likely = (pair for pair in _pairs(data, others) if _probes_agree(*pair[1:], leeway))
        return next((row for pair in likely if (row := _compared(*pair, leeway)).ok), None)


def _outline(x: Array) -> Outline:
    """What no layout changes. NaN stands for what is not known, and rules nothing out."""
    if not x.size or not is_float(x.dtype):
        return math.nan, math.nan, math.nan
    with np.errstate(all="ignore"):
        return float(x.min()), float(x.max()), float(x.mean(dtype=np.float64))


def nearest(data: Array, others: Mapping[str, Array], leeway: Leeway) -> Comparison | None:
    """The comparison with the closest of the floats in `others`, under that one's name."""
    pairs = _pairs(data, others) if is_inexact(data.dtype) else ()
    best = min(pairs, key=lambda pair: _distance(*pair[1:]), default=None)
    return best and _compared(*best, leeway)


def _pairs(data: Array, others: Mapping[str, Array]) -> Iterator[tuple[str, Array, Array]]:
    for name, other in others.items():
        if other.size == data.size and _family(other) == _family(data):
            yield from ((name, ours, theirs) for ours, theirs in _layouts(data, other))


def _compared(name: str, ours: Array, theirs: Array, leeway: Leeway) -> Comparison:
    return compare(name, "", theirs.ravel().astype(ours.dtype), ours.ravel(), leeway)


def _family(x: Array) -> str:
    return "float" if is_float(x.dtype) else "integer" if is_integer(x.dtype) else x.dtype.kind


def _layouts(a: Array, b: Array) -> Iterator[tuple[Array, Array]]:
    """Views of both, whose elements are in step if one is the other transposed and reshaped."""
    a, b = a.squeeze(), b.squeeze()
    yield a, b
    yield from ((a, view) for view in _transposes(b))
    if sorted(a.shape) != sorted(b.shape):
        yield from ((view, b) for view in _transposes(a))


def _transposes(x: Array) -> Iterator[Array]:
    if x.ndim <= _MOST_PERMUTED_AXES:
        yield from map(x.transpose, list(permutations(range(x.ndim)))[1:])


def _probes(a: Array, b: Array) -> tuple[Array, Array]:
    """A few finite elements of each, from the same scattered places."""
    places = (np.arange(1, _PROBES) * math.sqrt(2) % 1 * a.size).astype(np.intp)
    x, y = widened(a.flat[places]), widened(b.flat[places])
    finite = np.isfinite(x) & np.isfinite(y)
    return x[finite], y[finite]


def _distance(a: Array, b: Array) -> float:
    x, y = _probes(a, b)
    return float(np.abs(x - y).sum())


def _probes_agree(a: Array, b: Array, leeway: Leeway) -> bool:
    """A quick look, which rules out nearly every pair."""
    if not is_inexact(a.dtype) or a.size <= _PROBES:
        return True
    x, y = _probes(a, b)
    # The tensor's scale, which the probes may miss, is at most 100 times a usual magnitude, or 1.
    scale = max(1.0, 100 * np.abs(x).max(initial=0))
    return bool(np.abs(x - y).max(initial=0) <= allowed(a.dtype, leeway) * scale)
