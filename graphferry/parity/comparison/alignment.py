"""Running a conversion on the core, in step with the tensors of its source.

Each tensor that matches one of the source's is replaced by it. Rounding then has no room to
accumulate, so a small fault shows even in a model whose outputs rounding moves far.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphferry.graph import Node
from graphferry.graph.dtypes import Array
from graphferry.graph.interpreter import Runner, run_node
from graphferry.graph.randomness import seeded
from graphferry.parity.comparison.distances import distances, root_mean_square, spread
from graphferry.parity.comparison.likeness import Candidate, as_levels_of, closest
from graphferry.parity.comparison.local import LocalComparer
from graphferry.parity.comparison.matching import (
    Side,
    is_distinctive,
    match_tensors,
    varying_tensors,
)
from graphferry.parity.comparison.tensors import compare
from graphferry.parity.pairing import in_layout
from graphferry.parity.references.spilling import PagedTensors, Spill
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import Comparison

_MOST_MISSES = 12
"""Tensors in a row that only look like the source's. After so many, the two runs have parted."""
_RELATED = 0.5
"""The distance, over their spread, within which two tensors are meant to be the same."""


def follow_conversion(
    source: Side,
    expected: Sequence[Any],
    trace: Trace,
    feeds: Mapping[str, Any],
    outputs: Sequence[Comparison],
    restored: Callable[[Sequence[Any]], list[Any]],
) -> tuple[list[Comparison], list[Comparison]]:
    """The comparisons of the source's tensors with those of the conversion that `trace` describes.

    Also `outputs` again, with each doubt settled if the tensors settle it. `restored` gives the
    conversion's outputs the source's layout.
    """
    alignment = _Alignment(source)
    with seeded(0), np.errstate(all="ignore"):
        tensors, results = alignment.run(trace, feeds)
    results = restored(results)
    other = Side(trace, tensors, feeds, source.criteria.chosen)
    source.look_in(other)
    other.look_in(source)

    def settled(position: int, output: Comparison) -> Comparison:
        value, wanted = source.trace.program.graph.outputs[position], expected[position]
        actual = in_layout(results[position], getattr(wanted, "shape", None))
        found = alignment.local.compare(output.name, value, actual, wanted)
        if found.doubt:
            lost = source.lost([source.outputs[position]]), other.lost([other.outputs[position]])
            if (found := alignment.refuted(*lost) or found).doubt:
                return output
        if found.ok:
            return replace(output, doubt=None)
        return replace(output, doubt=None, note=None, problem=f"at {found.name}, {found.problem}")

    outputs = [settled(*row) if row[1].doubt else row[1] for row in enumerate(outputs)]
    return match_tensors(source, other, outputs), outputs


class _Alignment:
    def __init__(self, source: Side) -> None:
        self.source = source
        self.local = LocalComparer(source.trace, source.feeds, source.criteria.chosen)
        self._misses = 0

    def run(self, trace: Trace, feeds: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[Any]]:
        """The conversion's tensors, and its outputs."""
        graph = trace.program.graph
        named = {trace.tensors[name].value for name in varying_tensors(trace)}

        def in_step(node: Node, inputs: Sequence[Any]) -> list[Any]:
            results = zip(node.outputs, run_node(node, inputs), strict=True)
            return [
                spill(self._aligned(y) if is_distinctive(y) else y) if v in named else y
                for v, y in results
            ]

        wanted = (*graph.outputs, *(tensor.value for tensor in trace.tensors.values()))
        with Spill() as spill:
            results = Runner(replace(graph, outputs=wanted), in_step)(*trace.arguments(feeds))
        count = len(graph.outputs)
        tensors = dict(zip(trace.tensors, results[count:], strict=True))
        return PagedTensors(tensors), list(results[:count])

    def _aligned(self, data: Array) -> Array:
        """The source's tensor that `data` matches, in the layout of `data`; or else `data`."""
        candidates = list(self.source.pool.candidates(data, self.source.criteria))
        match = next((each for each in candidates if self._matches(each, measures=False)), None)
        if match is None and candidates and self._misses < _MOST_MISSES:
            self._misses += 1
            match = next((each for each in candidates if self._matches(each, measures=True)), None)
        if match is None:
            return data
        if (tensor := self.source.trace.tensors.get(match.name)) and (
            tensor.value not in self.local.shared
        ):
            self.local.shared[tensor.value], self._misses = match.found.data, 0
        return as_levels_of(match.given.filled_from(match.found), data.dtype)

    def _matches(self, candidate: Candidate, measures: bool) -> bool:
        name, given, found = candidate
        actual = found.filled_from(given)
        if measures and (tensor := self.source.trace.tensors.get(name)):
            row = self.local.compare(name, tensor.value, actual, found.data)
        else:
            row = compare(name, actual, found.data, self.source.criteria)
        return row.ok and not row.doubt

    def refuted(self, lost: Mapping[str, Array], theirs: Mapping[str, Array]) -> Comparison | None:
        """The first of the source's `lost` tensors that is among `theirs`, but with a fault."""
        for name, expected in list(lost.items())[:_MOST_MISSES]:
            if (near := closest(expected, theirs)) is None:
                continue
            actual = as_levels_of(near.given.filled_from(near.found), expected.dtype)
            if root_mean_square(distances(actual, expected)) < _RELATED * spread(expected):
                found = self.local.compare(
                    name, self.source.trace.tensors[name].value, actual, expected
                )
                if not found.ok:
                    return found
        return None
