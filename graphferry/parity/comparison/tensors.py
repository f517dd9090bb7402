"""When two results count as the same. docs/verifying.md gives the reasons."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import Array, DType, as_array, dtype_name, is_inexact, real_dtype
from graphferry.graph.types import tensor_type, type_of
from graphferry.parity.comparison.distances import (
    distances,
    lower_quartile,
    magnitudes,
    root_mean_square,
    scale_of,
    spread,
)
from graphferry.parity.comparison.noise import Sample, Samples
from graphferry.parity.reports.report import Comparison, Doubt


class Thresholds(NamedTuple):
    negligible: float = 0.0
    """A relative error in an element that needs no measuring."""
    decisive: float = 0.0
    """A fraction of the tensor's scale. A larger error decides nothing, though rounding explain it."""
    smallest: float = 0.0
    """A runtime may flush anything smaller to zero."""


_THRESHOLDS = {
    "float64": Thresholds(1e-11, 1e-9, 1e-300),
    "float32": Thresholds(1e-5, 5e-4, 1e-35),
    "float16": Thresholds(2e-3, 5e-3, 2e-7),
    "bfloat16": Thresholds(1.6e-2, 3e-2, 1e-35),
}
_USUAL_FACTOR, _RARE_FACTOR, _RARE_SHARE = 2, 16, 0.01
"""An element may move twice as far as in any sample, and one in a hundred 16 times as far."""
_OVERALL_FACTOR, _LEVELS_FACTOR = 3, 1.5
_CHAOTIC = 0.5
"""An error of this fraction of the values' own spread leaves nothing of them."""
_LARGEST_SMOOTH_MOVE = 1e-4
_PATIENCE = 6
"""Samples without progress, after which many unexplained elements are taken to stay so."""


class Criteria(NamedTuple):
    """What a comparison must know of the way to a value."""

    decisive: float = 0.0
    """That of the coarsest dtype on the way."""
    is_random: bool = False
    chosen: float | None = None
    """The user's tolerance for floats, in place of the measured one."""
    is_local: bool = False
    """It is one step from tensors that both sides share, so no closer look is to be had."""
    is_of_levels: bool = False
    """It is quantised by an integer kernel, whose error the samples already overstate."""


def thresholds(dtype: DType) -> Thresholds:
    return _THRESHOLDS.get(real_dtype(dtype).name, Thresholds())


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < 1:
        raise GraphFerryError(f"the tolerance must be at least 0 and below 1, got {tolerance}")


def criteria_of(graph: Graph, chosen: float | None = None) -> dict[Value, Criteria]:
    """For each value: a float32 computed from float16 results is only as exact as they are."""
    found = dict.fromkeys((*graph.inputs, *graph.constants()), Criteria(chosen=chosen))
    for node in graph.nodes:
        before = [found[value] for value in node.inputs]
        criteria = Criteria(
            max([coarsest([node]), *(other.decisive for other in before)]),
            node.is_random or any(other.is_random for other in before),
            chosen,
        )
        found |= dict.fromkeys(node.outputs, criteria)
    return found


def coarsest(nodes: Iterable[Node]) -> float:
    """The decisive error of the coarsest dtype that `nodes` compute."""
    every = [n for node in nodes for n in (node, *(i for g in node.subgraphs for i in g.walk()))]
    dtypes = {tensor_type(value.type).dtype for node in every for value in node.outputs}
    return max((thresholds(dtype).decisive for dtype in dtypes), default=0.0)


def decisive_error(dtype: DType, criteria: Criteria) -> float:
    own = max(thresholds(dtype).decisive, criteria.decisive)
    return own if criteria.chosen is None else criteria.chosen


def compare(
    name: str,
    actual: Any,
    expected: Any,
    criteria: Criteria,
    samples: Samples = lambda: iter(()),
) -> Comparison:
    """Whether rounding, as `samples` show it, accounts for the difference between two results."""
    if isinstance(actual, list | None) or isinstance(expected, list | None):
        return _compare_containers(name, actual, expected, criteria, samples)
    actual, expected = as_array(actual), as_array(expected)
    found = Comparison(name, name, str(type_of(actual)))
    found = replace(found, shape=actual.shape, reference_shape=expected.shape)
    if type_of(actual) == type_of(expected):
        with np.errstate(all="ignore"):
            return _Difference(actual, expected, criteria).judged(found, samples)
    reshaped = (np.shape(each.plain) != np.shape(each.perturbed) for each in islice(samples(), 12))
    if actual.dtype == expected.dtype and actual.ndim == expected.ndim and any(reshaped):
        return replace(found, doubt=Doubt.SENSITIVE, note="rounding can change its shape")
    return replace(found, problem=f"the reference is {type_of(expected)}")


class _Difference:
    """That between two arrays of one type."""

    def __init__(self, actual: Array, expected: Array, criteria: Criteria) -> None:
        self.actual, self.expected, self.criteria = actual, expected, criteria
        self.is_float = is_inexact(actual.dtype)
        self.thresholds = thresholds(actual.dtype)
        self.distances = distances(actual, expected)

    @cached_property
    def magnitudes(self) -> Array:
        return magnitudes(self.actual, self.expected)

    @cached_property
    def scale(self) -> float:
        return scale_of(self.magnitudes) if self.is_float else 0.0

    def relative(self, amounts: Array, places: Any = slice(None)) -> Array:
        """`amounts` as fractions of the scale or, for outliers, of the element."""
        return amounts / np.maximum(self.magnitudes[places], self.scale or 1.0)

    def judged(self, found: Comparison, samples: Samples) -> Comparison:
        chosen = self.criteria.chosen
        if self.is_float:
            tolerance = self.thresholds.negligible if chosen is None else chosen
            found = replace(found, error=0.0, tolerance=tolerance)
        if not self.distances.any():
            return found
        if self.is_float:
            errors = self.relative(self.distances)
            found = replace(found, error=float(errors.max(initial=0, where=errors < np.inf)))
        if not (suspects := self._suspects()).size:
            return found
        if self.criteria.is_random:
            return replace(found, error=None, tolerance=None, is_random=True)
        if self.is_float and chosen is not None:
            return self._judged_by_choice(found, suspects, samples)
        return self._judged_by_rounding(found, suspects, samples)

    def _suspects(self) -> Array:
        """The places of the differences that are not negligible."""
        if not self.is_float:
            return np.flatnonzero(self.distances)
        if self.criteria.chosen is not None:
            return np.flatnonzero(self.relative(self.distances) > self.criteria.chosen)
        sizes, (negligible, _, smallest) = self.magnitudes, self.thresholds
        if self.criteria.is_local and self.expected.real.min() < 0 < self.expected.real.max():
            # A sum that lands near zero has the rounding of its terms. This saves measuring each.
            sizes = np.maximum(sizes, lower_quartile(sizes))
        return np.flatnonzero(self.distances > negligible * sizes + smallest)

    def _judged_by_choice(self, found: Comparison, suspects: Array, samples: Samples) -> Comparison:
        """No tolerance suits a value that is nothing but rounding noise, so that is let pass."""
        sizes = np.maximum(self.magnitudes, self.distances)[suspects]
        noise = np.zeros(suspects.size)
        for moves in islice(self._moves(samples), 8):
            if (sizes <= _RARE_FACTOR * np.maximum(noise, moves[suspects], out=noise)).all():
                return replace(found, note="what differs is nothing but rounding noise")
        worst = suspects[np.argmax(self.distances[suspects])]
        if self.distances[worst] == np.inf:
            return replace(found, problem=self._problem(suspects, worst))
        problem = f"relative error {found.error:.1e} is over the tolerance of {found.tolerance:.1e}"
        return replace(found, problem=problem)

    def _judged_by_rounding(
        self, found: Comparison, suspects: Array, samples: Samples
    ) -> Comparison:
        apart, noise = self.distances[suspects], np.zeros(suspects.size)
        usual, rare = (_USUAL_FACTOR, _RARE_FACTOR) if self.is_float else (1, 1)
        is_decisive, size = self._is_small(self.distances), root_mean_square(self.distances)
        overall = largest = 0.0
        is_plausible, history = False, []
        unexplained = np.ones(suspects.size, bool)
        for moves in self._moves(samples):
            np.maximum(noise, moves[suspects], out=noise)
            unexplained = apart > usual * noise
            history.append(int(unexplained.sum()))
            if history[-1] <= _RARE_SHARE * self.actual.size and (apart <= rare * noise).all():
                return self._explained(found, suspects, noise, is_decisive)
            # Once one value crosses a rounding boundary, later ones follow, and no two runs alike.
            if self._has_jumps(moves):
                overall, largest = max(overall, root_mean_square(moves)), max(largest, moves.max())
                factor = _LEVELS_FACTOR if self.criteria.is_of_levels else _OVERALL_FACTOR
                is_plausible = size <= factor * overall
                is_plausible &= bool(apart.max() <= _OVERALL_FACTOR * largest)
            if is_plausible and not (is_decisive or self.criteria.is_local):
                break
            if len(history) > _PATIENCE and history[-1] > max(64, 0.8 * history[-1 - _PATIENCE]):
                break
        found = self._with_tolerance(found, suspects, noise)
        if is_plausible:
            return replace(found, doubt=self._doubt(), note="rounding alone moves it as far")
        worst = np.argmax(np.where(unexplained, apart / (noise + apart * 1e-9), 0))
        return replace(found, problem=self._problem(suspects[unexplained], suspects[worst]))

    def _moves(self, samples: Samples) -> Iterator[Array]:
        """For each sample, how far rounding moved each element."""
        for plain, perturbed, spares_exact in samples():
            if np.shape(plain) == np.shape(perturbed) == self.actual.shape:
                moves = distances(np.asarray(perturbed), np.asarray(plain))
                if spares_exact:
                    yield moves
                elif self.is_float:
                    # Exact numbers can cancel to noise in another order, but a tie stays a tie.
                    smooth = max(_LARGEST_SMOOTH_MOVE, self.thresholds.negligible)
                    yield np.where(moves <= smooth * max(self.scale, 1.0), moves, 0)

    def _large(self, amounts: Array) -> Array:
        if not self.is_float:
            return amounts > 0
        return self.relative(amounts) > decisive_error(self.actual.dtype, self.criteria)

    def _is_small(self, amounts: Array) -> bool:
        """Whether `amounts` are small, but for a few values that lay on a rounding boundary."""
        return bool(np.count_nonzero(self._large(amounts)) <= _RARE_SHARE * amounts.size)

    def _has_jumps(self, moves: Array) -> bool:
        return bool(self._large(moves).any())

    def _explained(
        self, found: Comparison, suspects: Array, noise: Array, is_decisive: bool
    ) -> Comparison:
        found = self._with_tolerance(found, suspects, noise)
        if not is_decisive:
            return replace(found, doubt=self._doubt(), note="rounding alone moves it as far")
        if outliers := np.count_nonzero(self._large(self.distances)):
            note = f"{outliers:,} of {self.actual.size:,} values are further off, within rounding"
            return replace(found, note=note)
        return found

    def _with_tolerance(self, found: Comparison, suspects: Array, noise: Array) -> Comparison:
        if found.tolerance is None:
            return found
        allowed = _USUAL_FACTOR * self.relative(noise, suspects)
        measured = float(allowed.max(initial=0, where=allowed < np.inf))
        return replace(found, tolerance=max(found.tolerance, measured))

    def _doubt(self) -> Doubt:
        # An approximation can swamp values near zero, as a sigmoid's does, with no chaos at all.
        size = root_mean_square(self.distances)
        is_chaotic = size > max(_CHAOTIC * spread(self.expected), self.thresholds.negligible)
        return Doubt.CHAOTIC if is_chaotic else Doubt.SENSITIVE

    def _problem(self, places: Array, worst: int) -> str:
        count = f"{places.size:,} of {self.actual.size:,}"
        place = list(map(int, np.unravel_index(worst, self.actual.shape)))
        pair = " for ".join(f"{x.flat[worst]!s:.40}" for x in (self.actual, self.expected))
        example = f"such as {pair} at {place}"
        if not self.is_float:
            return f"{count} {dtype_name(self.actual.dtype)} values differ, {example}"
        if self.distances[worst] == np.inf:
            return f"values disagree on NaN or infinity, {example}"
        return f"{count} values differ by more than rounding, {example}"


def _compare_containers(
    name: str, actual: Any, expected: Any, criteria: Criteria, samples: Samples
) -> Comparison:
    ours, theirs = _kind(actual), _kind(expected)
    if ours != theirs:
        return Comparison(name, name, ours, f"the reference is {theirs}")

    def of_item(position: int) -> Samples:
        return lambda: (
            Sample(plain[position], perturbed[position], spares_exact)
            for plain, perturbed, spares_exact in samples()
            if _kind(plain) == _kind(perturbed) == ours
        )

    pairs = enumerate(zip(actual or (), expected or (), strict=True))
    items = [compare(name, a, b, criteria, of_item(position)) for position, (a, b) in pairs]
    worst = max(items, key=Comparison.severity, default=None)
    if worst is None:
        return Comparison(name, name, ours)
    problem = worst.problem and f"item {items.index(worst)}: {worst.problem}"
    return replace(worst, type=ours, problem=problem, shape=None, reference_shape=None)


def _kind(result: Any) -> str:
    if isinstance(result, list):
        return f"a sequence of {len(result)}"
    return "absent" if result is None else "a tensor"
