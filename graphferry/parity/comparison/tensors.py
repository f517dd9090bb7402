"""When two results count as the same. docs/verifying.md gives the reasons."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Node, Value
from graphferry.graph.dtypes import Array, DType, as_array, dtype_name, is_narrow_float, real_dtype
from graphferry.graph.types import tensor_type, type_of
from graphferry.parity.comparison.rounding import is_inexact, widened
from graphferry.parity.reports.report import Comparison

TOLERANCES = {"float64": 1e-9, "float32": 5e-4, "float16": 5e-3, "bfloat16": 3e-2}
"""The error allowed, as a fraction of a tensor's scale. Other dtypes must match exactly."""
_SAMPLE_SIZE = 10_007

Noise = Callable[[], Array | None]
"""Measures how far rounding can move each element. It is slow, so it is called only on a failure."""


class Leeway(NamedTuple):
    """How far a value may differ between two right runs, given what it is computed from."""

    tolerance: float = 0.0
    is_random: bool = False
    chosen: float | None = None
    """The user's tolerance, which replaces that of every float dtype."""


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < 1:
        raise GraphFerryError(f"the tolerance must be at least 0 and below 1, got {tolerance}")


def leeways(graph: Graph, chosen: float | None = None) -> dict[Value, Leeway]:
    """For each value: a float32 computed from float16 results is only as exact as they are."""
    found = dict.fromkeys((*graph.inputs, *graph.constants()), Leeway(chosen=chosen))
    for node in graph.nodes:
        before = [found[value] for value in node.inputs]
        leeway = Leeway(
            max([coarsest([node]), *(other.tolerance for other in before)]),
            node.is_random or any(other.is_random for other in before),
            chosen,
        )
        found |= dict.fromkeys(node.outputs, leeway)
    return found


def coarsest(nodes: Iterable[Node]) -> float:
    """The tolerance of the coarsest dtype that `nodes` compute."""
    every = [n for node in nodes for n in (node, *(i for g in node.subgraphs for i in g.walk()))]
    dtypes = {tensor_type(value.type).dtype for node in every for value in node.outputs}
    return max(map(_tolerance, dtypes), default=0.0)


def _tolerance(dtype: DType) -> float:
    return TOLERANCES.get(real_dtype(dtype).name, 0.0)


def allowed(dtype: DType, leeway: Leeway) -> float:
    return max(_tolerance(dtype), leeway.tolerance) if leeway.chosen is None else leeway.chosen


def compare(name: str, node: str, actual: Any, expected: Any, leeway: Leeway) -> Comparison:
    if isinstance(actual, list | None) or isinstance(expected, list | None):
        return _compare_containers(name, node, actual, expected, leeway)
    actual, expected = as_array(actual), as_array(expected)
    type = type_of(actual)
    error = tolerance = problem = None
    if type != type_of(expected):
        problem = f"the reference is {type_of(expected)}"
    elif leeway.is_random:
        pass
    elif not is_inexact(actual.dtype):
        problem = _unequal(actual != expected, f"{dtype_name(actual.dtype)} values differ")
    else:
        tolerance = allowed(actual.dtype, leeway)
        error, problem = _float_error(actual, expected)
        if problem is None and error > tolerance:
            problem = f"error {error:.1e} of its scale is over the tolerance of {tolerance:.1e}"
    found = Comparison(name, node, str(type), problem, error, tolerance, leeway.is_random)
    return replace(found, shape=actual.shape, reference_shape=expected.shape)


def _float_error(actual: Array, expected: Array) -> tuple[float, str | None]:
    """The error among the finite values, and how the others disagree."""
    if is_narrow_float(actual.dtype):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    with np.errstate(all="ignore"):
        largest = float(np.abs(actual - expected).max(initial=0))
        if largest == 0:
            return 0.0, None
        if np.isfinite(largest):
            scale, has_outliers = _scale(actual, expected)
            if not has_outliers:
                return largest / scale, None
        finite = np.isfinite(actual) & np.isfinite(expected)
        agree = finite | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        error = float(_errors(actual[finite], expected[finite]).max(initial=0))
    return error, _unequal(~agree, "values disagree on NaN or infinity")


def _scale(actual: Array, expected: Array) -> tuple[float, bool]:
    """The largest magnitude short of outliers, and whether there are any.

    A mask of -1e9 must not excuse errors in the values beside it.
    """
    sizes = np.maximum(np.abs(actual), np.abs(expected)).ravel()
    largest = float(sizes.max(initial=0))
    if largest <= 1:
        return largest, False
    sample = sizes[:: sizes.size // _SAMPLE_SIZE | 1]
    sample = sample[sample > 0] if sample.any() else sizes[sizes > 0]
    cap = max(1.0, 100 * float(np.quantile(sample, 0.25, method="lower")))
    return min(largest, cap), largest > cap


def _errors(actual: Array, expected: Array) -> Array:
    """Differences of finite values, as fractions of the scale or, for outliers, of themselves."""
    scale, _ = _scale(actual, expected)
    sizes = np.maximum(np.maximum(np.abs(actual), np.abs(expected)), scale or 1.0)
    return np.abs(actual / sizes - expected / sizes)


def is_rounding(
    found: Comparison, actual: Any, expected: Any, noise: Noise, *, wholly: bool
) -> bool:
    """Whether rounding explains each difference that is over the tolerance.

    With `wholly`, the values themselves must be no larger than their noise.
    """
    if found.tolerance is None or not isinstance(actual, np.ndarray):
        return False
    if _float_error(actual, expected)[1] or (bound := noise()) is None:
        return False
    if bound.shape != actual.shape:
        return False
    finite = np.isfinite(actual)
    ours, theirs = widened(actual)[finite], widened(expected)[finite]
    sizes = np.maximum(np.abs(ours), np.abs(theirs)) if wholly else np.abs(ours - theirs)
    return bool(((_errors(ours, theirs) <= found.tolerance) | (sizes <= bound[finite])).all())


def is_flat(x: Array, tolerance: float = 0.0) -> bool:
    """Whether `x` has no two values that a comparison could tell apart."""
    if not is_inexact(x.dtype):
        return not x.size or bool((x == x.flat[0]).all())
    x = x[np.isfinite(x)]
    with np.errstate(all="ignore"):
        return not x.size or bool(np.abs(x - x[0]).max() <= tolerance * np.abs(x[0]))


def _unequal(wrong: Array, what: str) -> str | None:
    if not np.any(wrong):
        return None
    first = np.argwhere(wrong)[0].tolist()
    return f"{np.count_nonzero(wrong):,} of {np.size(wrong):,} {what}, first at {first}"


def _compare_containers(
    name: str, node: str, actual: Any, expected: Any, leeway: Leeway
) -> Comparison:
    ours, theirs = _kind(actual), _kind(expected)
    if ours != theirs:
        return Comparison(name, node, ours, f"the reference is {theirs}")
    pairs = zip(actual or (), expected or (), strict=True)
    items = [compare(name, node, a, b, leeway) for a, b in pairs]
    worst = max(items, key=lambda item: (not item.ok, item.error or 0), default=None)
    if worst is None:
        return Comparison(name, node, ours)
    problem = worst.problem and f"item {items.index(worst)}: {worst.problem}"
    return Comparison(name, node, ours, problem, worst.error, worst.tolerance, worst.is_random)


def _kind(result: Any) -> str:
    if isinstance(result, list):
        return f"a sequence of {len(result)}"
    return "absent" if result is None else "a tensor"
