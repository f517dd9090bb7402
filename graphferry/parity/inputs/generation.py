"""Seeded inputs, for when the user brings none.

Values come from what reads each input. Open sizes are searched for: a guess is run, and the
operands of the node that rejects it suggest the next guesses.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import Program, SequenceType, TensorType, Type, Value
from graphferry.graph.dtypes import STRING, is_integer
from graphferry.graph.types import tensor_type
from graphferry.parity.inputs.domains import input_domains
from graphferry.parity.inputs.probing import Obstacle, Probe
from graphferry.parity.inputs.sampling import Style, draw

Feeds = dict[str, Any]
Shape = tuple[int, ...]
Guess = Mapping[tuple[str, Any], Any]
"""Choices by key: ("style", input), ("shape", input) if its rank is open, and ("size", label)."""


class FeedSet(NamedTuple):
    name: str
    """What kind of values these are, such as "usual" or "tiny"."""
    feeds: Feeds


class _Plan(NamedTuple):
    batch: int
    size: int
    """For open sizes after the first axis."""
    step: int
    """Added for each later axis, so that swapped axes show."""
    style: Style


_PLANS = (_Plan(2, 8, 0, Style.USUAL), _Plan(3, 5, 2, Style.EDGES), _Plan(1, 19, -3, Style.USUAL))
_COMMON_SIZES = (32, 64, 224, 28, 299, 3, 1)
_PLAINER_STYLES = (Style.SMALL, Style.COUNTING, Style.ONES, Style.ZEROS)
_MOST_GUESSED_ELEMENTS = 2**22
_MOST_ELEMENTS = 2**28
_MOST_ATTEMPTS = 400
_MOST_EFFORT = 4 * 10**8


def generate_feeds(program: Program, seed: int, batch: int = _PLANS[0].batch) -> Feeds:
    """Feeds that `program` accepts, if the search finds some; otherwise those that got furthest."""
    search = _Search(program, seed)
    return search.feeds(search.solve(search.start(_PLANS[0]._replace(batch=batch)), 0)[0], 0)


def generate_feed_sets(program: Program, seed: int) -> Iterator[FeedSet]:
    """The feeds of `generate_feeds`, then up to two more sets that `program` accepts.

    They have other sizes where the model allows, and one is rich in zeros, ties and negatives.
    """
    search = _Search(program, seed)
    usual = search.start(_PLANS[0])
    found, is_accepted = search.solve(usual, 0)
    yield FeedSet("usual", search.feeds(found, 0))
    if not (is_accepted and search.types):
        return
    learned = {key: choice for key, choice in found.items() if choice != usual[key]}
    for number, plan in enumerate(_PLANS[1:], 1):
        start = search.start(plan)
        styles = {key: choice for key, choice in start.items() if key[0] == "style"}
        for guess in ({**start, **learned}, {**found, **styles}, found):
            if search.is_small(guess) and search.obstacle(guess, number) is None:
                yield FeedSet(
                    "edges" if number == 1 else "other sizes", search.feeds(guess, number)
                )
                break


class _Search:
    def __init__(self, program: Program, seed: int) -> None:
        self.program, self.seed = program, seed
        inputs = program.input_values
        self.types = {n: value.type for n, value in inputs.items() if n not in program.defaults}
        self.domains = input_domains(program)
        self.probe = Probe(program.graph)
        self.open_axes = {name: _open_axes(name, type) for name, type in self.types.items()}
        strings = (c.known.flat for c in program.graph.constants() if _holds_strings(c))
        self.vocabulary = [w for words in strings for w in islice(words, 16) if _is_word(w)]

    def start(self, plan: _Plan) -> Guess:
        guess: dict[tuple[str, Any], Any] = {}
        for name, type in self.types.items():
            guess["style", name] = plan.style
            if tensor_type(type).shape is None:
                guess["shape", name] = (plan.batch, plan.size)
            for axis, key in self.open_axes[name].items():
                size = max(2, plan.size + plan.step * (axis - 1))
                guess.setdefault(key, size if axis else plan.batch)
        if self.is_small(guess):
            return guess
        return {key: 2 if key[0] == "size" else choice for key, choice in guess.items()}

    def shape(self, guess: Guess, name: str) -> Shape:
        if (declared := tensor_type(self.types[name]).shape) is None:
            return tuple(guess["shape", name])
        axes = self.open_axes[name]
        return tuple(guess[axes[axis]] if n is None else n for axis, n in enumerate(declared))

    def is_small(self, guess: Guess) -> bool:
        return all(
            math.prod(self.shape(guess, name)) <= _MOST_GUESSED_ELEMENTS
            for name in self.types
            if self.open_axes[name] or ("shape", name) in guess
        )

    def feeds(self, guess: Guess, number: int) -> Feeds:
        random = np.random.default_rng([self.seed, number])

        def generate(name: str, type: Type) -> Any:
            if isinstance(type, SequenceType):
                return [generate(name, type.element) for _ in range(2 + number)]
            if not isinstance(type, TensorType):
                return generate(name, type.element)
            if math.prod(shape := self.shape(guess, name)) > _MOST_ELEMENTS:
                raise GraphFerryError(
                    f"input {name!r} is {type}, too large to generate; give it with --input"
                )
            domain, style = self.domains[name], guess["style", name]
            return draw(type.dtype, shape, domain, style, random, self.vocabulary)

        return {name: generate(name, type) for name, type in self.types.items()}

    def obstacle(self, guess: Guess, number: int) -> Obstacle | None:
        given = {**self.program.defaults, **self.feeds(guess, number)}
        self.probe.effort += sum(math.prod(self.shape(guess, name)) for name in self.types)
        args = [given[name] for name in self.program.inputs]
        return self.probe.obstacle([*args, *self.program.state.values()])

    def solve(self, start: Guess, number: int) -> tuple[Guess, bool]:
        """The guess that gets furthest, and whether the model runs on it."""
        best, furthest = start, -1
        pending, tried = [start], list[Guess]()
        while pending and len(tried) < _MOST_ATTEMPTS and self.probe.effort < _MOST_EFFORT:
            guess = pending.pop(0)
            if tried and (guess in tried or not self.is_small(guess)):
                continue
            tried.append(guess)
            if (obstacle := self.obstacle(guess, number)) is None:
                return guess, True
            if obstacle.progress >= furthest:
                changes = self._changes(guess, obstacle)
                guesses: list[Guess] = [{**guess, **change} for change in changes]
                if obstacle.progress > furthest:
                    best, furthest = guess, obstacle.progress
                    pending = guesses if self._only_nan(obstacle) else guesses + pending
                elif not self._only_nan(obstacle):
                    pending += guesses
        return best, furthest == len(self.program.graph.nodes)

    def _only_nan(self, obstacle: Obstacle) -> bool:
        return obstacle.progress == len(self.program.graph.nodes)

    def _changes(self, guess: Guess, obstacle: Obstacle) -> Iterator[Guess]:
        """What might get past `obstacle`, the likeliest first."""
        ancestors = _ancestors(obstacle.values)
        names = [name for name in self.types if self.program.input_values[name] in ancestors]
        if self._only_nan(obstacle):
            # Constant inputs would also be rid of NaN, but would prove no more.
            yield from ({("style", name): Style.SMALL} for name in names)
            yield {("style", name): Style.SMALL for name in names}
            return
        arrays = [x for x in obstacle.operands if isinstance(x, np.ndarray)]
        shapes, sizes = _hints(arrays)
        unranked = [key for name in names if (key := ("shape", name)) in guess]
        for key in unranked:
            yield from ({key: shape} for shape in _ranked(guess[key], shapes, sizes))
        yield from (dict.fromkeys(unranked, shape) for shape in [(), *shapes])
        axes = [(axis, key) for name in names for axis, key in self.open_axes[name].items()]
        inner = list(dict.fromkeys(key for axis, key in axes if axis))
        first = list(dict.fromkeys(key for axis, key in axes if not axis))
        groups = [[key] for key in inner[::-1]] + [inner, inner[:-1], first]
        groups = [group for group in groups + [[key] for key in first] if group]
        yield from (dict.fromkeys(group, size) for group in groups for size in sizes)
        if len(arrays) == 2 and arrays[0].size and arrays[1].ndim == 2:
            # Features were flattened for a dense layer, which tells how many there should be.
            ratio = arrays[1].shape[0] / arrays[0].shape[-1] if arrays[0].ndim else 1
            for group in groups:
                yield {key: max(1, round(guess[key] * ratio ** (1 / len(group)))) for key in group}
        yield from (dict.fromkeys(g, n) for n in _COMMON_SIZES for g in (inner, inner[:-1]))
        yield from (dict.fromkeys(first, size) for size in (1, 4, 12, 224))
        for style in _PLAINER_STYLES:
            yield from ({("style", name): style} for name in names)
            yield {("style", name): style for name in names}


def _open_axes(name: str, type: Type) -> dict[int, tuple[str, Any]]:
    """The key of each open size. Sizes that the source names alike share one."""
    labels = tensor_type(type).labelled_shape or ()
    return {
        axis: ("size", label if label not in (None, "", "?") else (name, axis))
        for axis, label in enumerate(labels)
        if not isinstance(label, int)
    }


def _hints(arrays: Sequence[Any]) -> tuple[list[Shape], list[int]]:
    """Shapes and sizes that a node's operands have, or hold."""
    vectors = [x.tolist() for x in arrays if is_integer(x.dtype) and x.ndim == 1 and x.size <= 8]
    held = [tuple(n if n > 0 else 1 for n in vector) for vector in vectors]
    shapes = held + [x.shape for x in reversed(arrays)]
    sizes = [math.prod(shape) for shape in held] + [math.prod(shape[1:]) for shape in held]
    sizes += [n for shape in shapes for n in (*shape[-2:], *shape)]
    return shapes, [size for size in dict.fromkeys(sizes) if size]


def _ranked(now: Shape, shapes: Sequence[Shape], sizes: Sequence[int]) -> list[Shape]:
    """Shapes to try for an input whose rank is open."""
    batch, side = _PLANS[0].batch, _PLANS[0].size
    leads = [(batch,), (batch, side), (batch, 32, 32), (batch, 224, 224), (224,), ()]
    longer = [(now[0], *[n] * (len(now) - 2), now[-1]) for n in _COMMON_SIZES if len(now) > 2]
    guesses = [*longer, *((*lead, size) for size in sizes[:6] for lead in leads), *shapes, ()]
    # The core takes any single value as a predicate, but TensorFlow takes only a scalar.
    return [each for shape in guesses for each in ([(), shape] if shape == (1,) else [shape])]


def _ancestors(values: Sequence[Value]) -> set[Value]:
    found, pending = set(values), list(values)
    while pending:
        if node := pending.pop().node:
            pending += (fresh := set(node.inputs) - found)
            found |= fresh
    return found


def _holds_strings(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype == STRING


def _is_word(text: bytes) -> bool:
    """ONNX's runtimes take only text."""
    return 0 < len(text) < 40 and text.decode(errors="ignore").encode() == text
