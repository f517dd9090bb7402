"""Bounds on what a model file can make graphferry do. Assign to a field of `LIMITS` to adjust it."""

from __future__ import annotations

from dataclasses import dataclass

from graphferry.errors import GraphFerryError


class LimitExceeded(GraphFerryError):
    """A refusal because a field of `LIMITS` would be passed. The message names the field."""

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

    def check(self, limit: str, amount: int, what: str) -> None:
        """Refuse `what` if `amount` exceeds the field named `limit`."""
        if amount > getattr(self, limit):
            raise LimitExceeded(
                f"{what} is too large: {amount:,} is over the {limit} limit of "
                f"{getattr(self, limit):,} "
                f"(raise it with --limit {limit}=N, or in graphferry.LIMITS)"
            )


LIMITS = Limits()
