"""The refusal of ops that an import or an export has no counterpart for, and the ways round them."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from graphferry.errors import GraphFerryError, NoOpNameFoundException, printable

Node = TypeVar("Node", bound=Hashable)
Tensor = TypeVar("Tensor", bound=Hashable)
Error = TypeVar("Error", bound=GraphFerryError)
_MOST_OUTPUTS = 4
_HINTS = ("To stop before them:", "To start after them:")


class WaysRound(NamedTuple):
    before: Sequence[str] = ()
    """The tensors to ask for as outputs, so that the blocked nodes are not reached."""
    after: Sequence[str] = ()
    """The tensors to cut, so that the outputs no longer need those nodes."""
    other_outputs: Sequence[Sequence[str]] = ()
    """Choices of outputs that need fewer of those nodes. The model's own outputs come first."""

    def attach(self, error: Error) -> Error:
        error.stop_before, error.start_after, error.other_outputs = self
        return error


def reachable(roots: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`roots`, and all that `neighbours` leads to from them. Cycles are allowed."""
    found = set(pending := list(roots))
    while pending:
        for item in neighbours(pending.pop()):
            if item not in found:
                found.add(item)
                pending.append(item)
    return found


def ways_round(
    reads: Mapping[Node, Sequence[Tensor]],
    producer: Callable[[Tensor], Node | None],
    blocked: Collection[Node],
    inputs: Collection[Tensor],
    outputs: Mapping[str, Tensor],
    name_of: Callable[[Tensor], str | None],
) -> WaysRound:
    """The tensors on either side of the `blocked` nodes, in a graph whose nodes read `reads`.

    `name_of` gives `None` for a tensor that can be neither cut nor fetched, as inside a loop.
    """
    edges = [(producer(x), x, node) for node, tensors in reads.items() for x in tensors]
    readers: dict[Node | None, list[Node]] = defaultdict(list)
    for maker, _, reader in edges:
        readers[maker].append(reader)
    tainted = reachable(blocked, readers.__getitem__)
    fed = reachable((reader for _, x, reader in edges if x in inputs), readers.__getitem__)
    usable = fed - tainted
    before = [name_of(x) for maker, x, reader in edges if reader in blocked and maker in usable]

    # A node that is left out takes with it what it reads, and the readers of what cannot be cut.
    follows: dict[Node, list[Node]] = defaultdict(list)
    for maker, x, reader in edges:
        if maker is not None and maker in tainted:
            follows[reader].append(maker)
            follows[maker] += [reader] * (name_of(x) is None)
    left_out = reachable(blocked, follows.__getitem__)
    after = [
        name_of(x) for maker, x, reader in edges if maker in left_out and reader not in left_out
    ]
    avoidable = [name for name, y in outputs.items() if producer(y) not in left_out]
    cuts = _distinct(after) if len(avoidable) == len(outputs) else []

    # With blocked nodes at both ends, as where images are decoded and encoded, the middle is left.
    def makers(node: Node) -> list[Node]:
        return [maker for x in reads.get(node, ()) if (maker := producer(x)) is not None]

    last = set(blocked) - reachable((maker for node in blocked for maker in makers(node)), makers)
    varying = fed | tainted
    before_last = [name_of(x) for maker, x, reader in edges if reader in last and maker in varying]
    spared = [name for name, y in outputs.items() if producer(y) not in tainted]
    stops, late_stops = (
        names if len(names) <= _MOST_OUTPUTS else []
        for names in map(_distinct, (before, before_last))
    )
    choices = [avoidable, spared, _distinct(spared + stops), _distinct(spared + late_stops)]
    return WaysRound(stops, cuts, [names for names in choices if names and names != [*outputs]])


def _distinct(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))


def refusal(
    headline: str,
    nodes: Mapping[str, Sequence[str]],
    remarks: Iterable[str],
    ways: WaysRound,
    last_resort: str,
) -> NoOpNameFoundException:
    """One error for all of `nodes`, which are node names by op type."""
    advice = list(remarks)
    for hint, flag, names in zip(_HINTS, ("output", "cut"), (ways.before, ways.after), strict=True):
        if flags := " ".join(f"--{flag} {shlex.quote(printable(name))}" for name in names):
            advice.append(f"{hint}  {flags}")
    return ways.attach(NoOpNameFoundException.listing(headline, nodes, [*advice, last_resort]))


def without_hints(message: str) -> str:
    """The message of a `refusal`, less its ways round, which nothing has tried."""
    return "\n".join(line for line in message.split("\n") if not line.startswith(_HINTS))
