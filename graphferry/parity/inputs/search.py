"""The search for open sizes, and for plainer values, that a model accepts.

A guess is run, and the operands of the node that rejects it suggest the next guesses. Sizes that
run are then doubled until no tensor is empty and more than one window fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import Program, SequenceType, TensorType, Type
from graphferry.graph.dtypes import is_integer
from graphferry.graph.types import tensor_type
from graphferry.limits import LimitExceeded
from graphferry.parity.inputs.domains import input_domains
from graphferry.parity.inputs.inversion import ancestors
from graphferry.parity.inputs.probing import Obstacle, Outcome, OverBudget, Probe
from graphferry.parity.inputs.sampling import Style, draw, vocabulary_of
from graphferry.parity.inputs.thresholds import Aim, Thresholds

Feeds = dict[str, Any]
Shape = tuple[int, ...]
Key = tuple[str, Any]
Guess = Mapping[Key, Any]
"""Choices by key: ("style", input), ("shape", input) if its rank is open, and ("size", label)."""
Growth = Callable[[Guess], Guess]

USUAL_BATCH, USUAL_SIZE = 2, 8
_COMMON_SIZES = (32, 64, 224, 28, 299, 3, 1024, 16000, 1)
_PLAINER_STYLES = (Style.SMALL, Style.COUNTING, Style.ONES, Style.ZEROS)
_MOST_GUESSED_ELEMENTS = 2**22
_MOST_ELEMENTS = 2**28
_MOST_ATTEMPTS = 400
_MOST_DOUBLINGS = 6
_MOST_EFFORT = 4 * 10**8
_MOST_GROWN_ELEMENTS = 2 * 10**7
"""Sizes are not doubled again once a run computes this many elements."""


class Attempt(NamedTuple):
    guess: Guess
    feeds: Feeds
    outcome: Outcome


class Search:
    def __init__(self, program: Program, seed: int) -> None:
        self.program, self.seed = program, seed
        inputs = program.input_values
        self.types = {n: value.type for n, value in inputs.items() if n not in program.defaults}
        domains = input_domains(program)
        self.domains = {name: domains[value] for name, value in inputs.items()}
        self.thresholds = Thresholds(program, domains)
        self.probe = Probe(program.graph)
        self.open_axes = {name: _open_axes(name, type) for name, type in self.types.items()}
        self.vocabulary = vocabulary_of(program.graph)
        self.batch_keys, self.inner_keys = self._size_keys(list(self.types))

    def _size_keys(self, names: Sequence[str]) -> tuple[list[Key], list[Key]]:
        """The keys of the open first axes of these inputs, and those of their other open axes."""
        axes = [(axis, key) for name in names for axis, key in self.open_axes[name].items()]
        first = list(dict.fromkeys(key for axis, key in axes if not axis))
        return first, list(dict.fromkeys(key for axis, key in axes if axis))

    def start(self, batch: int, size: int = USUAL_SIZE, step: int = 0) -> Guess:
        """A first guess. `step` is added to `size` for each later axis, so swapped axes show."""
        guess: dict[Key, Any] = {}
        for name, type in self.types.items():
            guess["style", name] = Style.USUAL
            if tensor_type(type).shape is None:
                guess["shape", name] = (batch, size)
            for axis, key in self.open_axes[name].items():
                guess.setdefault(key, max(2, size + step * (axis - 1)) if axis else batch)
        if self.is_small(guess):
            return guess
        return {
            key: min(2, choice) if key[0] == "size" else choice for key, choice in guess.items()
        }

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

    def feeds(self, guess: Guess, number: int, aims: Sequence[Aim] = (Aim.KEYS,)) -> Feeds:
        """The values for `guess`, moved towards each of `aims`. Sets differ in their `number`."""
        random = np.random.default_rng([self.seed, number])

        def generate(name: str, type: Type) -> Any:
            if isinstance(type, SequenceType):
                return [generate(name, type.element) for _ in range(2 + number % 3)]
            if not isinstance(type, TensorType):
                return generate(name, type.element)
            if math.prod(shape := self.shape(guess, name)) > _MOST_ELEMENTS:
                raise GraphFerryError(
                    f"input {name!r} is {type}, too large to generate; give it with --input"
                )
            domain, style = self.domains[name], guess["style", name]
            return draw(type.dtype, shape, domain, style, random, self.vocabulary)

        feeds = {name: generate(name, type) for name, type in self.types.items()}
        for aim in aims:
            feeds = self.thresholds.aimed(feeds, aim, random)
        return feeds

    def attempt(self, guess: Guess, number: int = 0, aims: Sequence[Aim] = (Aim.KEYS,)) -> Attempt:
        feeds = self.feeds(guess, number, aims)
        given = {**self.program.defaults, **feeds}
        fed = sum(math.prod(self.shape(guess, name)) for name in self.types)
        self.probe.effort += fed
        args = [given[name] for name in self.program.inputs]
        outcome = self.probe([*args, *self.program.state.values()])
        outcome.elements += fed
        return Attempt(guess, feeds, outcome)

    def solve(self, start: Guess) -> Attempt:
        """The best attempt from `start`: one that runs well, or else the one that got furthest."""
        found = self._furthest(self.attempt(start))
        if found.outcome.obstacle and isinstance(found.outcome.obstacle.error, LimitExceeded):
            raise found.outcome.obstacle.error
        if not found.outcome.ran:
            return found
        if (grown := self._grown(found)) is not found:
            found = self._furthest(grown)
        return self._with_lower_settings(found)

    def settings(self, guess: Guess) -> list[str]:
        """The inputs that hold a few numbers, such as a threshold or a rate, beside larger ones."""
        shapes = {name: self.shape(guess, name) for name in self.types}
        few = [
            name
            for name, s in shapes.items()
            if len(s) < 2 and not self.open_axes[name] and math.prod(s) <= 4
        ]
        return few if len(few) < len(shapes) else []

    def _with_lower_settings(self, attempt: Attempt) -> Attempt:
        """An output may be empty because no score passed a threshold that the caller sets."""
        for name in self.settings(attempt.guess):
            if not attempt.outcome.empty_outputs or self.probe.effort >= _MOST_EFFORT:
                break
            other = self.attempt({**attempt.guess, ("style", name): Style.TINY})
            if not other.outcome.obstacle and other.outcome.degeneracy < attempt.outcome.degeneracy:
                attempt = other
        return attempt

    def _furthest(self, attempt: Attempt) -> Attempt:
        best, furthest = attempt, -1
        pending, tried = list[Guess](), [attempt.guess]
        while obstacle := attempt.outcome.obstacle:
            if obstacle.progress >= furthest:
                changes = self._changes(attempt.guess, obstacle)
                guesses: list[Guess] = [{**attempt.guess, **change} for change in changes]
                if obstacle.progress > furthest:
                    best, furthest = attempt, obstacle.progress
                    pending = guesses + pending if obstacle.error else guesses
                elif obstacle.error:
                    pending += guesses
            while pending and (pending[0] in tried or not self.is_small(pending[0])):
                del pending[0]
            if not pending or len(tried) >= _MOST_ATTEMPTS or self.probe.effort >= _MOST_EFFORT:
                return best
            tried.append(pending.pop(0))
            attempt = self.attempt(tried[-1])
        return attempt

    def _grown(self, attempt: Attempt) -> Attempt:
        """`attempt`, or one with larger sizes if that has fewer empty tensors and lone windows."""
        best = attempt
        while attempt.outcome.empty or attempt.outcome.collapsed:
            larger = (self._enlarged(attempt, growth) for growth in self.growths(attempt.guess))
            if (following := next(filter(None, larger), None)) is None:
                break
            attempt = following
            if attempt.outcome.degeneracy < best.outcome.degeneracy:
                best = attempt
        return best

    def growths(self, guess: Guess) -> Iterator[Growth]:
        """Ways to make the inputs larger, the likeliest first."""
        inner, first = self.inner_keys, self.batch_keys
        # The last or the second axis may hold channels, and the first may be time or height.
        groups = [inner, inner[:-1], inner[1:], first + inner, *([key] for key in inner[:4])]
        for group in dict.fromkeys(tuple(group) for group in groups if group):
            yield partial(_doubled_sizes, group)
        if unranked := [key for key, shape in guess.items() if key[0] == "shape" and shape[1:]]:
            yield from (partial(_doubled_shapes, unranked, stop) for stop in (-1, None))

    def _enlarged(self, attempt: Attempt, growth: Growth) -> Attempt | None:
        """The next size that runs and enlarges what was too small, if `growth` leads to one.

        A model with a stride of 32 may reject several sizes on the way, or round them all to 1.
        """
        before = attempt.outcome.empty, attempt.outcome.collapsed
        for _ in range(_MOST_DOUBLINGS):
            guess = growth(attempt.guess)
            is_affordable = attempt.outcome.elements < _MOST_GROWN_ELEMENTS and self.is_small(guess)
            if not is_affordable or self.probe.effort >= _MOST_EFFORT:
                break
            attempt = self.attempt(guess)
            if attempt.outcome.ran and (attempt.outcome.empty, attempt.outcome.collapsed) != before:
                return attempt
        return None

    def _changes(self, guess: Guess, obstacle: Obstacle) -> Iterator[Guess]:
        """What might get past `obstacle`, the likeliest first."""
        upstream = ancestors(obstacle.values)
        names = [name for name in self.types if self.program.input_values[name] in upstream]
        if obstacle.error is None:
            # Constant inputs would also be rid of NaN, but would prove no more.
            yield from ({("style", name): Style.SMALL} for name in names)
            yield {("style", name): Style.SMALL for name in names}
            return
        if isinstance(obstacle.error, OverBudget):
            # Each of these attempts is slow, and sizes seldom decide whether a loop ends.
            for style in (Style.SMALL, Style.ONES):
                yield {("style", name): style for name in names}
            return
        arrays = [x for x in obstacle.operands if isinstance(x, np.ndarray)]
        shapes, sizes = _hints(arrays)
        unranked = [key for name in names if (key := ("shape", name)) in guess]
        for key in unranked:
            yield from ({key: shape} for shape in _ranked(guess[key], shapes, sizes))
        yield from (dict.fromkeys(unranked, shape) for shape in [(), *shapes])
        first, inner = self._size_keys(names)
        groups = [[key] for key in inner[::-1]] + [inner, inner[:-1], first]
        groups = [group for group in groups + [[key] for key in first] if group]
        yield from (dict.fromkeys(group, size) for group in groups for size in sizes if size > 1)
        if len(arrays) == 2 and arrays[0].size and arrays[1].ndim == 2:
            # Features were flattened for a dense layer, which tells how many there should be.
            ratio = arrays[1].shape[0] / arrays[0].shape[-1] if arrays[0].ndim else 1
            for group in groups:
                yield {key: max(1, round(guess[key] * ratio ** (1 / len(group)))) for key in group}
        yield from (dict.fromkeys(g, n) for n in _COMMON_SIZES for g in (inner, inner[:-1]))
        # A size of 1 broadcasts against any other, so it often runs where it was never meant.
        yield from (dict.fromkeys(group, 1) for group in groups if 1 in sizes)
        yield from (dict.fromkeys(first, size) for size in (1, 4, 12, 224))
        for style in _PLAINER_STYLES:
            yield from ({("style", name): style} for name in names)
            yield {("style", name): style for name in names}


def _doubled_sizes(keys: Sequence[Key], guess: Guess) -> Guess:
    """Doubling keeps a size a multiple of what it was, and the sum of two others."""
    return {**guess, **{key: 2 * guess[key] for key in keys}}


def _doubled_shapes(keys: Sequence[Key], stop: int | None, guess: Guess) -> Guess:
    shapes = {key: list(guess[key]) for key in keys}
    for shape in shapes.values():
        shape[1:stop] = [2 * size for size in shape[1:stop]]
    return {**guess, **{key: tuple(shape) for key, shape in shapes.items()}}


def _open_axes(name: str, type: Type) -> dict[int, Key]:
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
    batch, side = USUAL_BATCH, USUAL_SIZE
    leads = [(batch,), (batch, side), (batch, 32, 32), (batch, 224, 224), (224,), ()]
    longer = [(now[0], *[n] * (len(now) - 2), now[-1]) for n in _COMMON_SIZES if len(now) > 2]
    guesses = [*longer, *((*lead, size) for size in sizes[:6] for lead in leads), *shapes, ()]
    # The core takes any single value as a predicate, but TensorFlow takes only a scalar.
    return [each for shape in guesses for each in ([(), shape] if shape == (1,) else [shape])]
