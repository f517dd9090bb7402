"""The refusal of ops that an import or an export has no counterpart for, and the ways round them."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from graphferry.errors import NoOpNameFoundException, printable

Node = TypeVar("Node", bound=Hashable)
Tensor = TypeVar("Tensor", bound=Hashable)
_MOST_OUTPUTS = 4


class WaysRound(NamedTuple):
    before: Sequence[str] = ()
    """The tensors to ask for as outputs, so that the blocked nodes are not reached."""
    after: Sequence[str] = ()
    """The tensors to cut, so that the outputs no longer need those nodes."""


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
    outputs: Iterable[Tensor],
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
    if any(producer(y) in left_out for y in outputs):
        after = []
    stops, cuts = (list(dict.fromkeys(filter(None, names))) for names in (before, after))
    return WaysRound(stops if len(stops) <= _MOST_OUTPUTS else [], cuts)


def refusal(
    headline: str,
    nodes: Mapping[str, Sequence[str]],
    remarks: Iterable[str],
    ways: WaysRound,
    last_resort: str,
) -> NoOpNameFoundException:
    """One error for all of `nodes`, which are node names by op type."""
    advice = list(remarks)
    for lead, flag, names in zip(
        ("stop before", "start after"), ("output", "cut"), ways, strict=True
    ):
        if flags := " ".join(f"--{flag} {shlex.quote(printable(name))}" for name in names):
            advice.append(f"To {lead} them:  {flags}")
    error = NoOpNameFoundException.listing(headline, nodes, [*advice, last_resort])
    error.stop_before, error.start_after = ways
    return error
