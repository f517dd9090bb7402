"""Which sets of inputs a model gets, and how many rows each has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from graphferry import ops
from graphferry.graph import Program
from graphferry.graph.dtypes import is_float
from graphferry.graph.types import tensor_type
from graphferry.parity.inputs.probing import STEP_COST
from graphferry.parity.inputs.sampling import Style, follows
from graphferry.parity.inputs.search import USUAL_BATCH, Attempt, Feeds, Guess, Search
from graphferry.parity.inputs.thresholds import Aim

# Costs are counted in elements computed by one run.
_COSTLY = 2 * 10**7
"""A model whose usual set costs more gets fewer sets, of one row each."""
_SET_BUDGET, _SET_ROWS = 2 * 10**6, 128
_THRESHOLD_BUDGET, _THRESHOLD_ROWS = 4 * 10**7, 8192
_LONG_DOUBLINGS = 6
_MOST_REPEATS = 16
"""Sets of values near thresholds, for a model whose batch cannot grow to hold them all."""


class FeedSet(NamedTuple):
    name: str
    """What kind of values these are, such as "usual" or "tiny". No two sets share a name."""
    feeds: Feeds


def generate_feeds(program: Program, seed: int, batch: int = USUAL_BATCH) -> Feeds:
    """Feeds that `program` accepts, if the search finds some; otherwise those that got furthest."""
    search = Search(program, seed)
    return search.solve(search.start(batch)).feeds


def generate_feed_sets(program: Program, seed: int) -> Iterator[FeedSet]:
    """The feeds of `generate_feeds`, then the sets that show what unit-scale noise hides.

    Each is made when it is asked for. docs/verifying.md lists them.
    """
    search = Search(program, seed)
    usual = search.solve(search.start(USUAL_BATCH))
    yield FeedSet("usual", usual.feeds)
    if usual.outcome.ran and search.types:
        sets = _FurtherSets(search, usual)
        yield from sets.of_costly_model() if usual.outcome.elements > _COSTLY else sets.of_model()


class _FurtherSets:
    def __init__(self, search: Search, usual: Attempt) -> None:
        self.search, self.usual = search, usual
        self.numbers = count(1)
        self.start = search.start(USUAL_BATCH)
        # A first axis that the search had to change is no batch.
        self.batch_keys = [k for k in search.batch_keys if usual.guess[k] == self.start[k]]
        shapes = {key: shape for key, shape in usual.guess.items() if key[0] == "shape"}
        self.unranked_keys = [key for key, shape in shapes.items() if shape[:1] == (USUAL_BATCH,)]
        # Some models refuse a key that their table lacks, so unknown keys are only tried.
        has_keys = search.thresholds.has(Aim.KEYS)
        self.key_aims = (Aim.MOST_KEYS, Aim.KEYS) if has_keys else (Aim.KEYS,)
        # Values can decide sizes, as a scale does for a resize.
        search.probe.most_elements = max(8 * usual.outcome.elements, 2 * _THRESHOLD_BUDGET)

    def of_model(self) -> Iterator[FeedSet]:
        yield from self._edges(3)
        yield from self._first("offsets", self._styled(self._resized(1, 19, -3), Style.OFFSETS))
        many = self._with_many_rows(self.usual, _SET_ROWS, _SET_BUDGET)
        yield from self._scaled("0-255", many.guess, Style.PIXELS)
        yield from self._scaled("tiny", many.guess, Style.TINY)
        yield from self._scaled("large", many.guess, Style.LARGE, Style.FAIRLY_LARGE)
        yield from self._aimed("normalised", many.guess, Aim.NORMALISED)
        if many is not self.usual and self._is_sound(many):
            yield FeedSet("many rows", many.feeds)
        yield from self._long()
        wanted = min(self.search.thresholds.rows_wanted, _THRESHOLD_ROWS)
        guess = self._with_many_rows(many, wanted, _THRESHOLD_BUDGET).guess
        yield from self._aimed("thresholds", guess, Aim.NEAR)
        for number in range(2, self._repeats(guess, wanted) + 1):
            yield from self._aimed(f"thresholds {number}", guess, Aim.NEAR)
        yield from self._aimed("at thresholds", guess, Aim.AT)
        yield from self._aimed("missing", guess, Aim.NEAR, Aim.MISSING)

    def of_costly_model(self) -> Iterator[FeedSet]:
        """Sets of one row. They share their sizes, so that one run can vouch for them all."""
        search, guess = self.search, self.usual.guess
        styles = {key: style for key, style in guess.items() if key[0] == "style"}
        one_row = self._accepted(self._styled([self._with_rows(guess, 1), guess], Style.OFFSETS))
        if one_row:
            guess = {**one_row.guess, **styles}
            yield FeedSet("offsets", one_row.feeds)
        if not any(map(self._is_float, search.types)):
            yield from self._edges(1)
        # Other values could make a loop endless, which only a run tells.
        has_loop = any(node.op is ops.while_op for node in search.program.graph.walk())
        for name, style in (("0-255", Style.PIXELS), ("tiny", Style.TINY)):
            floats = [n for n in self._following(guess, style) if self._is_float(n)]
            if has_loop or not floats:
                yield from self._scaled(name, guess, style)
            else:
                styled = {**guess, **{("style", each): style for each in floats}}
                yield FeedSet(name, search.feeds(styled, next(self.numbers)))
        yield from self._aimed("thresholds", guess, Aim.NEAR)

    def _edges(self, batch: int) -> Iterator[FeedSet]:
        number = next(self.numbers)
        for guess in self._styled(self._resized(batch, 5, 2), Style.EDGES):
            for keys in self.key_aims:
                if self._is_sound(attempt := self.search.attempt(guess, number, [keys])):
                    yield FeedSet("edges", attempt.feeds)
                    return

    def _long(self) -> Iterator[FeedSet]:
        """Long sequences and large images, for what only begins at some distance or position."""
        search, longest = self.search, self.usual
        for growth in islice(search.growths(longest.guess), 2 if search.inner_keys else 0):
            for _ in range(_LONG_DOUBLINGS):
                guess = growth(longest.guess)
                if 4 * self._cost(longest) > _SET_BUDGET or not search.is_small(guess):
                    break
                if not self._is_sound(attempt := search.attempt(guess)):
                    break
                longest = attempt
            if longest is not self.usual:
                yield FeedSet("long", longest.feeds)
                return

    def _repeats(self, guess: Guess, wanted: int) -> int:
        """How many sets it takes to hold `wanted` rows, if the batch could not grow for them."""
        shapes = [self.search.shape(guess, name) or (1,) for name in self.search.types]
        rows = max(shape[0] for shape in shapes)
        if rows >= _SET_ROWS or self.usual.outcome.elements > _SET_BUDGET:
            return 1
        # A row goes to one leaf of a tree, but each element can meet a threshold of its own.
        held = rows if self.search.thresholds.has_trees else max(map(math.prod, shapes))
        return min(math.ceil(wanted / max(held, 1)), _MOST_REPEATS)

    def _scaled(self, name: str, guess: Guess, *styles: Style) -> Iterator[FeedSet]:
        """A set in the first of `styles` that runs: for all inputs, the floats, or the largest."""

        def guesses() -> Iterator[Guess]:
            for style in styles:
                names = self._following(guess, style)
                floats = [name for name in names if self._is_float(name)]
                largest = sorted(floats, key=lambda n: -math.prod(self.search.shape(guess, n)))[:1]
                for group in dict.fromkeys(map(tuple, (names, floats, largest))):
                    if group:
                        yield {**guess, **{("style", each): style for each in group}}

        yield from self._first(name, guesses())

    def _aimed(self, name: str, guess: Guess, *aims: Aim) -> Iterator[FeedSet]:
        for keys in self.key_aims if self.search.thresholds.has(aims[-1]) else ():
            if attempt := self._accepted([guess], (*aims, keys)):
                yield FeedSet(name, attempt.feeds)
                return

    def _first(self, name: str, guesses: Iterable[Guess]) -> Iterator[FeedSet]:
        if attempt := self._accepted(guesses):
            yield FeedSet(name, attempt.feeds)

    def _accepted(
        self, guesses: Iterable[Guess], aims: Sequence[Aim] = (Aim.KEYS,)
    ) -> Attempt | None:
        """The first guess that runs, and that brings in nothing which runtimes leave undefined."""
        number, known = next(self.numbers), self.usual.outcome.undefined
        for guess in guesses:
            attempt = self.search.attempt(guess, number, aims)
            is_defined = Aim.MISSING in aims or attempt.outcome.undefined <= known
            if is_defined and self._is_sound(attempt):
                return attempt
        return None

    def _is_sound(self, attempt: Attempt) -> bool:
        outcome, usual = attempt.outcome, self.usual.outcome
        if outcome.obstacle or outcome.has_tied_scores > usual.has_tied_scores:
            return False
        return outcome.degeneracy <= usual.degeneracy

    def _is_float(self, name: str) -> bool:
        return is_float(tensor_type(self.search.types[name]).dtype)

    def _following(self, guess: Guess, style: Style) -> list[str]:
        """The inputs that take the scale of `style`, of those that the search left as they were."""
        search, names = self.search, []
        settings = search.settings(guess)
        for name, type in search.types.items():
            is_free = guess["style", name] in (Style.USUAL, Style.SMALL) and name not in settings
            shape = search.shape(guess, name)
            if is_free and follows(style, tensor_type(type).dtype, shape, search.domains[name]):
                names.append(name)
        return names

    def _styled(self, guesses: Iterable[Guess], style: Style) -> Iterator[Guess]:
        """Each guess with `style` where the usual one served; then the usual sizes, with it and not."""
        usual = self.usual.guess
        every = {key: style for key in usual if key[0] == "style"}
        free = {key: style for key in every if usual[key] is Style.USUAL}
        tried: list[Guess] = []
        for guess in chain(({**g, **free} for g in guesses), [{**usual, **every}, usual]):
            if guess not in tried and self.search.is_small(guess):
                tried.append(guess)
                yield guess

    def _resized(self, batch: int, size: int, step: int) -> Iterator[Guess]:
        """Guesses with other sizes than the usual ones, the most different first."""
        usual, start, other = self.usual.guess, self.start, self.search.start(batch, size, step)
        learned = {key: choice for key, choice in usual.items() if choice != start[key]}
        batched, inner = self._with_rows(usual, batch), self.search.inner_keys
        if any(key in learned for key in inner):
            # Sizes that were found may be least sizes, multiples, or the only ones that fit.
            yield {**batched, **{key: usual[key] + other[key] for key in inner}}
            # Or sums: a mask covers the cached tokens and the new ones.
            summed = [key for key in inner if key in learned or key == inner[0]]
            yield {**batched, **{key: usual[key] + size for key in summed}}
            yield {**batched, inner[-1]: 2 * usual[inner[-1]]}
        yield {**other, **learned}
        yield batched
        yield usual

    def _cost(self, attempt: Attempt) -> int:
        """The part of an attempt's cost that grows with its sizes."""
        more_steps = max(0, attempt.outcome.steps - self.usual.outcome.steps)
        return attempt.outcome.elements + STEP_COST * more_steps

    def _with_rows(self, guess: Guess, rows: int) -> Guess:
        shapes = {key: (rows, *guess[key][1:]) for key in self.unranked_keys}
        return {**guess, **dict.fromkeys(self.batch_keys, rows), **shapes}

    def _with_many_rows(self, attempt: Attempt, wanted: int, budget: int) -> Attempt:
        """Rows are quadrupled step by step, since the cost may grow faster than they do."""
        while True:
            guess = attempt.guess
            sizes = [guess[k] for k in self.batch_keys] + [guess[k][0] for k in self.unranked_keys]
            if not sizes or sizes[0] >= wanted or 4 * self._cost(attempt) > budget:
                return attempt
            if not self.search.is_small(larger := self._with_rows(guess, 4 * sizes[0])):
                return attempt
            if not (following := self.search.attempt(larger)).outcome.ran:
                return attempt
            attempt = following
