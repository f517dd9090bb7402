"""Bounds on what a model file can make graphferry do.

A caller passes a `Limits` to `load`, and the model keeps it. Readers and kernels have no argument
for it, so each entry point applies it for the length of its call, in its own thread only.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from graphferry.errors import GraphFerryError


class LimitExceeded(GraphFerryError):
    """A refusal because a field of `Limits` would be passed. The message names the field."""

    keeps_class = True


@dataclass(slots=True)
class Limits:
    nesting_depth: int = 32
    """Conditionals and loops inside one another."""
    call_depth: int = 64
    """Functions calling one another."""
    nodes: int = 1_000_000
    """Nodes in a model, after its functions are inlined."""
    node_outputs: int = 2**16
    """Outputs of one node."""
    retracings: int = 2**12
    """Times that the body of one node is traced, while the types of the loops around it settle."""
    constant_bytes: int = 2**31
    """All the constants expanded from a shorter form in the file, or one that an op expands."""
    folded_bytes: int = 2**24
    """A constant computed ahead of time from smaller ones; a larger one is left to each run."""
    folded_total_bytes: int = 2**29
    """All of those together."""
    loop_iterations: int = 10_000_000
    """Iterations of one run of a loop, together with those of the loops inside it."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hold all that happens in the block to these limits."""
        token = _APPLIED.set(self)
        try:
            yield
        finally:
            _APPLIED.reset(token)


LIMITS = Limits()
"""The defaults. A user may assign to their fields; graphferry never does."""

_APPLIED = ContextVar("limits", default=LIMITS)
current_limits = _APPLIED.get


def check_limit(name: str, amount: int, what: str) -> None:
    """Refuse `what` if `amount` exceeds the current limit called `name`."""
    if amount > (most := getattr(current_limits(), name)):
        raise LimitExceeded(
            f"{what} is too large: {amount:,} is over the {name} limit of {most:,} "
            f"(raise it with --limit {name}=N, or in graphferry.LIMITS)"
        )
