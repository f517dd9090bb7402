"""Patterns of ops, and rewrite rules that are indexed by the op at a pattern's root.

A pattern is a tree that is matched backwards from a value:

    RULES = Rules()

    @RULES.on(Named("x") * Call(ops.sigmoid, "x"))
    def silu(found: Match, rewriter: Rewriter) -> Value:
        return ops.silu(rewriter.new(found["x"]))

    graph = RULES.apply(graph)

Where a pattern is expected, a string stands for `Named(string)` and a number for `Number(number)`.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Op, TensorType, Value, rewrite
from graphferry.graph.dtypes import FLOAT32, FLOAT64, is_float
from graphferry.passes.rounding import Rounding
from graphferry.passes.sizes import Sizes

Match = dict[str, Any]
"""What a pattern's names stand for. In a rule, "root" is the value that the whole pattern fits."""
Operand: TypeAlias = "Pattern | str | float"

_READERS = "(readers)"
_MOST_FACTORS = 4


class Pattern:
    """Subclasses define `match`. `+`, `-`, `*`, `/` and `@` make a `Call`, and `|` an `Either`."""

    roots: Collection[Op] = ()
    """The ops that can make a value that fits. Only the pattern of a whole rule needs them."""

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        """Yield `found` with this pattern's names added, once for each way in which `x` fits."""
        raise NotImplementedError

    def first(self, x: Value, readers: Mapping[Value, int] | None = None) -> Match | None:
        """The first way in which `x` fits. `Sole` needs `readers`, from `Graph.reader_counts`."""
        return next(self.match(x, {"root": x, _READERS: readers}), None)

    def where(self, test: Callable[[Value], object]) -> Pattern:
        """This pattern, for a value that passes `test`."""
        return _Filtered(self, lambda x, found: test(x))

    def given(self, test: Callable[[Match], object]) -> Pattern:
        """This pattern, if what has been found once it fits passes `test`."""
        return _Filtered(self, lambda x, found: test(found))

    def __or__(self, other: Operand) -> Pattern:
        return Either(self, other)

    def __add__(self, other: Operand) -> Pattern:
        return Call(ops.add, self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return Call(ops.subtract, self, other)

    def __mul__(self, other: Operand) -> Pattern:
        return Call(ops.multiply, self, other)

    def __truediv__(self, other: Operand) -> Pattern:
        return Call(ops.divide, self, other)

    def __matmul__(self, other: Operand) -> Pattern:
        return Call(ops.matmul, self, other)


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return Named(operand) if isinstance(operand, str) else Number(operand)


class Named(Pattern):
    """Any value, or one that fits `pattern`. It is the same value wherever `name` recurs."""

    def __init__(self, name: str, pattern: Pattern | None = None) -> None:
        self.name, self.pattern, self.roots = name, pattern, pattern.roots if pattern else ()

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        if found.get(self.name, x) is x:
            found = {**found, self.name: x}
            yield from self.pattern.match(x, found) if self.pattern else [found]


class Call(Pattern):
    """A result of `op`, with these attributes, on `operands` or, if none are given, on anything.

    The operands of a commutative op fit in either order.
    """

    def __init__(self, op: Op, /, *operands: Operand, **attrs: Any) -> None:
        self.op, self.roots, self.attrs = op, (op,), attrs
        self.operands = [as_pattern(operand) for operand in operands]

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        node = x.made_by(self.op)
        if node is None or any(node.attrs[name] != attr for name, attr in self.attrs.items()):
            return
        if not self.operands:
            yield found
        elif len(node.inputs) == len(self.operands):
            yield from self._match_from(0, node.inputs, found)
            if node.op.commutative and node.inputs[0] is not node.inputs[1]:
                yield from self._match_from(0, node.inputs[::-1], found)

    def _match_from(self, start: int, inputs: Sequence[Value], found: Match) -> Iterator[Match]:
        for more in self.operands[start].match(inputs[start], found):
            is_last = start + 1 == len(inputs)
            yield from [more] if is_last else self._match_from(start + 1, inputs, more)


class Either(Pattern):
    """Any of `choices`, which are tried in order."""

    def __init__(self, *choices: Operand) -> None:
        self.choices = [as_pattern(choice) for choice in choices]
        self.roots = {op for choice in self.choices for op in choice.roots}

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.match(x, found)


class Number(Pattern):
    """A constant scalar that is `number`: exactly if that is an `int`, and else within rounding."""

    def __init__(self, number: float) -> None:
        self.number = number

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        actual, is_exact = number_of(x), isinstance(self.number, int)
        if actual == self.number or (not is_exact and is_about(actual, self.number, x)):
            yield found


class Scaled(Pattern):
    """`pattern`, multiplied or divided by a few constant scalars, or by none.

    `name` stands for the product of the factors, over all the places where it is used.
    """

    def __init__(self, pattern: Operand, name: str) -> None:
        self.pattern, self.name = as_pattern(pattern), name
        self.roots = {ops.multiply, ops.divide, ops.neg, *self.pattern.roots}

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        scale = found.get(self.name, 1.0)
        for _ in range(_MOST_FACTORS):
            yield from self.pattern.match(x, {**found, self.name: scale})
            if (step := unscaled(x)) is None:
                return
            x, scale = step[0], scale * step[1]


class Sole(Pattern):
    """`pattern`, for a value that has one reader, so that a rewrite does not compute it twice."""

    def __init__(self, pattern: Operand) -> None:
        self.pattern = as_pattern(pattern)
        self.roots = self.pattern.roots

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        return self.pattern.match(x, found) if readers_of(x, found) == 1 else iter(())


class _Filtered(Pattern):
    def __init__(self, pattern: Pattern, test: Callable[[Value, Match], object]) -> None:
        self.pattern, self.test, self.roots = pattern, test, pattern.roots

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        return (more for more in self.pattern.match(x, found) if self.test(x, more))


def call_of(*choices: Op) -> Pattern:
    """A result of any of these ops."""
    return Either(*(Call(op) for op in choices))


def constant(name: str) -> Pattern:
    """Any constant."""
    return Named(name).where(lambda x: x.is_constant)


def readers_of(x: Value, found: Match) -> int:
    """How often `x` is read in the graph that is being matched."""
    return int(found[_READERS][x])


def number_of(x: Value) -> float:
    """The value of a real scalar that is known before running. Else NaN, which equals nothing."""
    if x.known is None or not isinstance(x.type, TensorType) or x.shape != ():
        return math.nan
    return float(x.known) if is_float(x.dtype) or x.dtype.kind in "biu" else math.nan


def holds_zeros(x: Value) -> bool:
    """Whether `x` only repeats or rearranges a constant that is all zero."""
    while x.node is not None and x.node.op.moves == (0,):
        x = x.node.inputs[0]
    return x.is_constant and isinstance(x.type, TensorType) and not any(x.known.tobytes())


def is_about(a: float, b: float, like: Value) -> bool:
    """Whether two numbers differ only by rounding to `like`, if that is float32 or float64."""
    if like.dtype not in (FLOAT32, FLOAT64):
        return a == b
    return math.isclose(a, b, rel_tol=1.75 * float(np.finfo(like.dtype).eps))


def unscaled(x: Value) -> tuple[Value, float] | None:
    """`y` and `c` such that `x` is `y * c`, for a `c` that is far from overflow and underflow."""
    if (node := x.node) is None or node.op not in (ops.multiply, ops.divide, ops.neg):
        return None
    if node.op is ops.neg:
        return node.inputs[0], -1.0
    for y, c in (node.inputs, node.inputs[::-1]) if node.op is ops.multiply else (node.inputs,):
        if 2.0**-40 < abs(factor := number_of(c)) < 2.0**40 and is_float(x.dtype):
            return y, factor if node.op is ops.multiply else 1 / factor
    return None


class Rewriter:
    """What a rule knows about the old graph, in which patterns are matched, and the new one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.state: dict[Any, Any] = {}
        """For rules that share work between matches."""
        self._new: dict[Value, Value] = {}

    @cached_property
    def readers(self) -> Counter[Value]:
        return self.graph.reader_counts()

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self.graph)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.graph)

    def new(self, old: Value) -> Value:
        """What stands in the new graph for a value that the matched nodes read."""
        return old if old.is_constant else self._new[old]


Rule = Callable[[Match, Rewriter], Value | Sequence[Value] | None]
"""Builds what replaces the root of a match, or declines with `None`."""
R = TypeVar("R", bound=Rule)


class _Entry(NamedTuple):
    pattern: Pattern
    rule: Rule
    covers: Sequence[str]


@dataclass
class Rules:
    """Rewrite rules. At each node, the first that fits and does not decline is used."""

    entries: list[_Entry] = field(default_factory=list)

    def on(self, pattern: Pattern, covers: Sequence[str] = ()) -> Callable[[R], R]:
        """Register the decorated function as the rule for `pattern`.

        `covers` names the parts that other rules would only replace in vain, once this one fits.
        """

        def register(rule: R) -> R:
            self.entries.append(_Entry(pattern, rule, covers))
            return rule

        return register

    def given(self, test: Callable[[Match], object]) -> Rules:
        """These rules, for the matches that pass `test`."""
        return Rules([entry._replace(pattern=entry.pattern.given(test)) for entry in self.entries])

    def __add__(self, other: Rules) -> Rules:
        return Rules(self.entries + other.entries)

    def apply(
        self, graph: Graph, at: Callable[[Node], bool] = lambda node: True, **options: Any
    ) -> Graph:
        """`graph` rewritten, subgraphs too, or `graph` itself if no pattern fits.

        Only nodes that pass `at` are roots. The other nodes of a match are dropped unless
        something else reads them. `options` are those of `Builder`.
        """
        rewriter = Rewriter(graph)
        matches = self._matches(rewriter, at)

        def replace(node: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
            rewriter._new.update(zip(node.inputs, inputs, strict=True))
            results = (rule(found, rewriter) for rule, found in matches.get(node, ()))
            return next((result for result in results if result is not None), None)

        return rewrite(graph, replace, **options) if matches else graph

    def _matches(
        self, rewriter: Rewriter, at: Callable[[Node], bool]
    ) -> dict[Node, list[tuple[Rule, Match]]]:
        by_root: dict[Op, list[_Entry]] = defaultdict(list)
        for entry in self.entries:
            for op in entry.pattern.roots:
                by_root[op].append(entry)
        matches: dict[Node, list[tuple[Rule, Match]]] = defaultdict(list)
        covered: set[Value] = set()
        for node in reversed([node for node in rewriter.graph.walk() if node.op in by_root]):
            if not node.outputs or (y := node.outputs[0]) in covered or not at(node):
                continue
            for pattern, rule, covers in by_root[node.op]:
                for found in pattern.match(y, {"root": y, _READERS: rewriter.readers}):
                    matches[node].append((rule, found))
                    parts = (found[name] for name in covers if name in found)
                    covered.update(x for x in parts if rewriter.readers[x] == 1)
        return matches
