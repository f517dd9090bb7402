"""Sizes as expressions of the sizes of the inputs, so that one schedule serves many shapes.

Scheduling computes with a `Size` as with an integer. A comparison is answered for the shapes at
hand, and is recorded as a guard. The schedule then holds for all shapes that pass its guards.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphferry.errors import BAD_DATA, GraphFerryError
from graphferry.graph.dtypes import INT64, Array

Terms = tuple[tuple[tuple[int, ...], int], ...]
"""A polynomial: for each term, the numbers of the variables in it, and its coefficient."""


class Size:
    """A polynomial that is not constant. It cannot be hashed or turned into an integer."""

    __slots__ = ("sample", "table", "terms")
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None

    def __init__(self, terms: Terms, sample: int, table: SizeTable) -> None:
        self.terms, self.table = terms, table
        self.sample = sample
        """Its value for the shapes that are being scheduled."""

    def _collected(self, terms: Any, sample: int) -> Extent:
        sums: dict[tuple[int, ...], int] = {}
        for variables, factor in terms:
            sums[variables] = sums.get(variables, 0) + factor
        kept = tuple(sorted(term for term in sums.items() if term[1]))
        return Size(kept, sample, self.table) if kept and kept[-1][0] else sample

    def __add__(self, other: Extent) -> Extent:
        return self._collected(self.terms + _terms(other), self.sample + sample_of(other))

    def __mul__(self, other: Extent) -> Extent:
        products = (
            (tuple(sorted(xs + ys)), a * b) for xs, a in self.terms for ys, b in _terms(other)
        )
        return self._collected(products, self.sample * sample_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        if len(_terms(other)) == 1 and other:
            ((divisors, divisor),) = _terms(other)
            quotients = [(_without(xs, divisors), factor) for xs, factor in self.terms]
            if all(xs is not None and factor % divisor == 0 for xs, factor in quotients):
                exact = ((xs, factor // divisor) for xs, factor in quotients)
                return self._collected(exact, self.sample // sample_of(other))
        return self.table.derive(_quotient, (self, other))[0]

    def __rfloordiv__(self, other: Extent) -> Extent:
        return self.table.derive(_quotient, (other, self))[0]

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def _holds(self, test: Callable[[int, int], bool], other: Extent) -> bool:
        if isinstance(difference := self - other, Size):
            self.table.guard(difference, test)
        return test(sample_of(difference), 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and self._holds(operator.eq, other)

    def __lt__(self, other: Extent) -> bool:
        return self._holds(operator.lt, other)

    def __gt__(self, other: Extent) -> bool:
        return self._holds(operator.gt, other)

    def __le__(self, other: Extent) -> bool:
        return not self > other

    def __ge__(self, other: Extent) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        terms = (
            "*".join([str(factor)] * (factor != 1 or not xs) + [f"n{x}" for x in xs])
            for xs, factor in reversed(self.terms)
        )
        return "+".join(terms).replace("+-", "-")


Extent = int | Size


def _terms(size: Extent) -> Terms:
    return size.terms if isinstance(size, Size) else (((), size),)


def _without(variables: Sequence[int], others: Sequence[int]) -> tuple[int, ...] | None:
    left = list(variables)
    for variable in others:
        if variable not in left:
            return None
        left.remove(variable)
    return tuple(left)


def _quotient(a: int, b: int) -> tuple[int]:
    return (a // b,)


def sample_of(size: Extent) -> int:
    return size.sample if isinstance(size, Size) else size


def structure(sizes: Any) -> Hashable:
    """A key for a size, or for nested tuples of them. Comparing keys records no guard."""
    if isinstance(sizes, Size):
        return Size, sizes.terms
    return tuple(map(structure, sizes)) if isinstance(sizes, tuple) else sizes


def is_symbolic(sizes: Any) -> bool:
    return isinstance(sizes, Size) or (isinstance(sizes, tuple) and any(map(is_symbolic, sizes)))


@dataclass
class _Guard:
    """The values that a polynomial may take."""

    least: float = -math.inf
    most: float = math.inf
    excluded: set[int] = field(default_factory=set)


class SizeTable:
    """The variables and guards of one schedule. The first variables are the inputs' open sizes."""

    def __init__(self, samples: Sequence[int] = ()) -> None:
        self.guards: dict[Terms, _Guard] = {}
        self.samples = Sizes(list(samples))
        variables = self._variables(0)
        self.inputs = [
            next(y for y in variables if y.sample == x.sample and y == x) for x in variables
        ]
        """Sizes that are equal now, as those of a cache's keys and values, are guarded to stay so."""
        self._definitions: list[tuple[Callable[..., Sequence[int]], tuple[Any, ...]]] = []
        self._derived: dict[Hashable, list[Size]] = {}

    def _variables(self, start: int) -> list[Size]:
        numbered = list(enumerate(self.samples.variables))[start:]
        return [Size((((x,), 1),), sample, weakref.proxy(self)) for x, sample in numbered]

    def guard(self, size: Size, test: Callable[[int, int], bool]) -> None:
        """Keep the answer of `test(size, 0)`. All multiples of a polynomial share one guard."""
        offset = dict(size.terms).get((), 0)
        scale = math.gcd(*(factor for xs, factor in size.terms if xs))
        scale = scale if size.terms[-1][1] > 0 else -scale
        terms = tuple((xs, factor // scale) for xs, factor in size.terms if xs)
        guard, sample = self.guards.setdefault(terms, _Guard()), (size.sample - offset) // scale
        # The answer can change only around the root.
        root, answer = -offset // scale, test(size.sample, 0)
        changed = [x for x in (root - 1, root, root + 1) if test(x * scale + offset, 0) != answer]
        if test is operator.eq and not answer:
            guard.excluded.update(changed)
        else:
            guard.least = max([guard.least, *(x + 1 for x in changed if x < sample)])
            guard.most = min([guard.most, *(x - 1 for x in changed if x > sample)])

    def derive(
        self, function: Callable[..., Sequence[int]], args: tuple[Any, ...], key: Hashable = None
    ) -> list[Size]:
        """New variables for the results of `function`, which is called again for each new shape.

        Calls on the same arguments are shared if their `key`, or else their function, is the same.
        """
        if (key := (key or function, structure(args))) not in self._derived:
            start = len(self.samples.variables)
            self.samples.variables += function(*self.samples(args))
            self._definitions.append((function, args))
            self._derived[key] = self._variables(start)
        return self._derived[key]

    def evaluate(self, inputs: Sequence[int]) -> Sizes | None:
        """The sizes that follow from those of the inputs, or None if a guard fails."""
        sizes = Sizes(list(inputs))
        try:
            for function, args in self._definitions:
                sizes.variables += function(*sizes(args))
        except (GraphFerryError, *BAD_DATA):
            return None
        for terms, guard in self.guards.items():
            if not guard.least <= (x := sizes.of(terms)) <= guard.most or x in guard.excluded:
                return None
        return sizes


class Sizes:
    """The values of a table's variables for one set of input shapes."""

    def __init__(self, variables: list[int]) -> None:
        self.variables = variables
        self._known: dict[Terms, int] = {}
        self.layouts: dict[Hashable, Any] = {}
        """In bytes, for the many views that are alike."""

    def of(self, terms: Terms) -> int:
        if (value := self._known.get(terms)) is None:
            value = 0
            for xs, product in terms:
                for x in xs:
                    product *= self.variables[x]
                value += product
            self._known[terms] = value
        return value

    def __call__(self, sizes: Any) -> Any:
        """The value of a size, or the values in nested tuples of them."""
        if isinstance(sizes, tuple):
            return tuple([x if x.__class__ is int else self(x) for x in sizes])
        return self.of(sizes.terms) if isinstance(sizes, Size) else sizes


class SizeVector:
    """Many sizes, which one matrix product evaluates."""

    def __init__(self, sizes: Sequence[Extent]) -> None:
        self._places = np.flatnonzero([isinstance(size, Size) for size in sizes])
        self._fixed = np.array([0 if isinstance(size, Size) else size for size in sizes], INT64)
        rows = [dict(_terms(sizes[place])) for place in self._places.tolist()]
        monomials = list(set().union(*rows))
        self._monomials = [((xs, 1),) for xs in monomials]
        self._factors = np.array([[row.get(xs, 0) for xs in monomials] for row in rows], INT64)

    def __call__(self, sizes: Sizes) -> Array:
        values = self._fixed.copy()
        if self._monomials:
            values[self._places] = self._factors.dot(list(map(sizes.of, self._monomials)))
        return values
