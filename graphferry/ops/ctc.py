"""Decoding the outputs of a network that was trained by connectionist temporal classification."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, Integers
from graphferry.graph.traits import ITERATIVE, SIZE
from graphferry.graph.types import merge_shapes
from graphferry.ops.rules import floats, require, sample

_NEVER = -math.inf


@dataclass(eq=False, slots=True)
class _Prefix:
    """A sequence of labels, with the log-probabilities of the paths that spell it so far."""

    parent: int = -1
    """The place, among all prefixes, of the one without its last label."""
    label: int = -1
    place: int = 0
    in_blank: float = _NEVER
    in_label: float = _NEVER
    total: float = _NEVER
    """`_NEVER` unless it is in the beam."""
    children: dict[int, _Prefix] = field(default_factory=dict)


def _log_add(a: float, b: float) -> float:
    low, high = (a, b) if a < b else (b, a)
    return high if low == _NEVER else high + math.log1p(math.exp(low - high))


def _advance(
    beam: list[_Prefix], prefixes: list[_Prefix], scores: Array, width: int
) -> list[_Prefix]:
    """The beam, best first, after a step with the log-probabilities `scores`."""
    row = scores.tolist()
    before = {prefix: (prefix.in_blank, prefix.total) for prefix in beam}
    followers: dict[int, list[int]] = {}
    for prefix in beam:
        if prefix.parent >= 0:
            followers.setdefault(prefix.parent, []).append(prefix.label)
            if (parent := prefixes[prefix.parent]) in before:
                # A label can follow itself only after a blank.
                arriving = before[parent][prefix.label != parent.label]
                prefix.in_label = _log_add(prefix.in_label, arriving)
            prefix.in_label += row[prefix.label]
        prefix.in_blank = prefix.total + row[-1]
        prefix.total = _log_add(prefix.in_blank, prefix.in_label)
    # Of equal prefixes, the later one leaves first.
    serials = itertools.count(0, -1)
    heap = sorted((prefix.total, next(serials), prefix) for prefix in beam)

    def threshold() -> float:
        return heap[0][0] if len(heap) == width else _NEVER

    for prefix in beam:
        in_blank, total = before[prefix]
        if total <= threshold():
            continue
        promising = np.flatnonzero(scores[:-1] + total > threshold()).tolist()
        for label in sorted({*promising, *followers.get(prefix.place, ())}):
            child = prefix.children.get(label)
            if child and child.total != _NEVER:
                continue
            score = row[label] + (in_blank if label == prefix.label else total)
            if score <= threshold():
                # As in TensorFlow, one that has just left the beam and fails to return is not grown.
                if child:
                    before[child] = (_NEVER, _NEVER)
                continue
            if child is None:
                child = prefix.children[label] = _Prefix(prefix.place, label, len(prefixes))
                prefixes.append(child)
            child.in_blank, child.in_label, child.total = _NEVER, score, score
            if len(heap) == width:
                heapq.heappop(heap)[2].total = _NEVER
            heapq.heappush(heap, (score, next(serials), child))
    return [prefix for *_, prefix in sorted(heap, reverse=True)]


def _spelling(prefix: _Prefix, prefixes: Sequence[_Prefix], merge_repeated: bool) -> list[int]:
    labels = []
    while prefix.parent >= 0:
        labels.append(prefix.label)
        prefix = prefixes[prefix.parent]
    labels.reverse()
    return [label for label, _ in itertools.groupby(labels)] if merge_repeated else labels


def _search_types(
    logits: Value, lengths: Value, width: int, paths: int, merge_repeated: bool
) -> tuple[TensorType, TensorType]:
    require(logits, "f")
    require(lengths, "i")
    if not 1 <= paths <= width:
        raise GraphFerryError(f"a beam of width {width} cannot give {paths} paths")
    steps, batch, _ = merge_shapes(logits.shape, (None,) * 3) or ()
    return TensorType(INT64, (paths, batch, steps)), TensorType(logits.dtype, (batch, paths))


@primitive(
    "ctc_beam_search",
    types=_search_types,
    grad=NoGradient("it searches among sequences of labels"),
    # In float32, since TensorFlow adds probabilities in that precision whatever their dtype.
    samples=lambda: [
        sample(floats(5, 2, 4).astype("float32"), np.array([5, 3]), width=4, paths=2),
        sample(floats(6, 1, 3).astype("float32"), np.array([6]), width=3, merge_repeated=True),
    ],
    domain={1: SIZE},
    accuracy=ITERATIVE,
    discontinuous=True,
)
def ctc_beam_search(
    logits: Array,
    lengths: Integers,
    /,
    width: int = 100,
    paths: int = 1,
    merge_repeated: bool = False,
) -> tuple[Array, Array]:
    """The likeliest sequences of labels, by a beam search that keeps `width` prefixes.

    `logits` is (steps, batch, classes), and its last class is the blank. Returns the labels, as
    (paths, batch, steps) with -1 after each sequence, and their log-probabilities, as (batch, paths).
    `merge_repeated` also joins equal labels that a blank has separated.
    """
    steps, batch, classes = logits.shape
    if lengths.shape != (batch,) or (lengths > steps).any() or not classes:
        raise GraphFerryError(f"the sequence lengths {lengths.tolist()} do not fit the inputs")
    labels = np.full((paths, batch, steps), -1, INT64)
    totals = np.empty((batch, paths), logits.dtype)
    for item, length in enumerate(lengths.tolist()):
        scores = logits[: max(length, 0), item].astype(np.float64)
        scores -= np.logaddexp.reduce(scores, 1, keepdims=True)
        if np.isnan(scores).any():
            raise GraphFerryError("the logits give probabilities that are NaN")
        prefixes = [_Prefix(in_blank=0.0, total=0.0)]
        beam = prefixes[:]
        for row in scores:
            beam = _advance(beam, prefixes, row, width)
        if len(beam) < paths:
            raise GraphFerryError(f"the search found {len(beam)} paths, not the {paths} asked for")
        for path, prefix in enumerate(beam[:paths]):
            found = _spelling(prefix, prefixes, merge_repeated)
            labels[path, item, : len(found)], totals[item, path] = found, prefix.total
    return labels, totals
