"""Whether two tensors hold the same values, in whatever layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import NamedTuple

import numpy as np

from graphferry.graph.dtypes import STRING, Array, DType, is_float, is_inexact, is_integer
from graphferry.parity.comparison.distances import computable, widened
from graphferry.parity.comparison.tensors import Criteria, compare, decisive_error
from graphferry.parity.references.spilling import PagedTensors
from graphferry.parity.reports.report import Comparison

_MOST_PERMUTED_AXES = 5
_PROBES = 32
_LEAST_SLACK = 2e-3
"""Room in a summary of a tensor for a few values that were rounded the other way."""


class Layout(NamedTuple):
    """A tensor, and an order in which to read its axes of more than one element."""

    data: Array
    axes: tuple[int, ...]

    @property
    def view(self) -> Array:
        return self.data.squeeze().transpose(self.axes)

    def filled_from(self, other: Layout) -> Array:
        """An array like this one, which holds the elements of `other`."""
        copy = self._replace(data=np.empty(self.data.shape, self.data.dtype))
        copy.view[...] = other.view.reshape(copy.view.shape)
        return copy.data


class Candidate(NamedTuple):
    """A tensor that was given, and one called `name` that was found. Their views are in step."""

    name: str
    given: Layout
    found: Layout


class Pool:
    """Tensors among which to look for the counterpart of another."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = PagedTensors(tensors)
        self._by_size: dict[int, list[tuple[str, tuple[float, float]]]] = {}
        for name, x in self._tensors.items():
            self._by_size.setdefault(x.size, []).append((name, _moments(x)))

    def candidates(self, data: Array, criteria: Criteria) -> Iterator[Candidate]:
        """The tensors that look like `data` at a glance, which rules out nearly all of them."""
        forms = _forms(data) if data.size in self._by_size else []
        return (each for form in forms for each in self._like(form, criteria))

    def _like(self, data: Array, criteria: Criteria) -> Iterator[Candidate]:
        mean, size = _moments(data)
        tolerance = max(2 * decisive_error(data.dtype, criteria), _LEAST_SLACK)
        others = {
            name: self._tensors[name]
            for name, (its_mean, its_size) in self._by_size[data.size]
            if not max(abs(mean - its_mean), abs(size - its_size)) > tolerance * size
        }
        return (each for each in _candidates(data, others) if _probes_agree(each, tolerance))

    def equal(self, data: Array, criteria: Criteria) -> Comparison | None:
        """The comparison with the first tensor that matches `data`, under that one's name."""
        rows = (_compared(each, criteria) for each in self.candidates(data, criteria))
        return next((row for row in rows if row.ok), None)


def _forms(x: Array) -> list[Array]:
    """A conversion may store uint8 levels as int8, 128 lower, or the other way round."""
    other = {"int8": np.uint8, "uint8": np.int8}.get(x.dtype.name)
    return [x] if other is None else [x, as_levels_of(x, np.dtype(other))]


def as_levels_of(x: Array, dtype: DType) -> Array:
    """`x`, shifted to the range of `dtype` if one of them is int8 and the other uint8."""
    is_shifted = {x.dtype.name, dtype.name} == {"int8", "uint8"}
    return np.asarray(x.view(np.uint8) ^ 128).view(dtype) if is_shifted else x


def _moments(x: Array) -> tuple[float, float]:
    """The mean, and the mean magnitude. NaN stands for what is not known, and rules nothing out."""
    if not (is_float(x.dtype) or (is_integer(x.dtype) and x.size > _PROBES**2)):
        return math.nan, math.nan
    with np.errstate(all="ignore"):
        x = computable(x)
        return float(x.mean(dtype=np.float64)), float(np.abs(x).mean(dtype=np.float64))


def closest(data: Array, others: Mapping[str, Array]) -> Candidate | None:
    """The numbers in `others` that are closest to `data`."""
    is_numeric = is_inexact(data.dtype) or is_integer(data.dtype)
    found = (each for form in _forms(data) for each in _candidates(form, others) if is_numeric)
    return min(found, key=_distance, default=None)


def nearest(data: Array, others: Mapping[str, Array], criteria: Criteria) -> Comparison | None:
    """The comparison with the `closest` of `others`, under that one's name."""
    best = closest(data, others)
    return best and _compared(best, criteria)


def _compared(candidate: Candidate, criteria: Criteria) -> Comparison:
    name, given, found = candidate
    with np.errstate(all="ignore"):
        return compare(name, given.filled_from(found), given.data, criteria)


def _candidates(data: Array, others: Mapping[str, Array]) -> Iterator[Candidate]:
    """Each way in which one of `others` could be `data`, transposed and reshaped."""
    plain, *transposed = _layouts(data)
    for name, other in others.items():
        if other.size == data.size and _family(other) == _family(data):
            layouts = _layouts(other)
            yield from (Candidate(name, plain, layout) for layout in layouts)
            if sorted(plain.view.shape) != sorted(layouts[0].view.shape):
                yield from (Candidate(name, layout, layouts[0]) for layout in transposed)


def _family(x: Array) -> str:
    return "float" if is_float(x.dtype) else "integer" if is_integer(x.dtype) else x.dtype.kind


def _layouts(x: Array) -> list[Layout]:
    axes = tuple(range(x.squeeze().ndim))
    orders = permutations(axes) if len(axes) <= _MOST_PERMUTED_AXES else [axes]
    return [Layout(x, order) for order in orders]


def _probes(candidate: Candidate) -> tuple[Array, Array]:
    """A few finite elements of each, from the same scattered places."""
    a, b = candidate.given.view, candidate.found.view
    places = (np.arange(1, _PROBES) * math.sqrt(2) % 1 * a.size).astype(np.intp)
    x, y = widened(a.flat[places]), widened(b.flat[places])
    finite = np.isfinite(x) & np.isfinite(y)
    return x[finite], y[finite]


def _distance(candidate: Candidate) -> float:
    x, y = _probes(candidate)
    return float(np.abs(x - y).sum())


def _probes_agree(candidate: Candidate, tolerance: float) -> bool:
    """Whether all but two of a few elements are alike."""
    data = candidate.given.data
    if data.size <= _PROBES or data.dtype == STRING:
        return True
    x, y = _probes(candidate)
    allowed = tolerance * np.abs(x).max(initial=0) if is_inexact(data.dtype) else 0
    return bool(np.count_nonzero(np.abs(x - y) > allowed) <= 2)
