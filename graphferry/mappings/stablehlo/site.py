"""What a StableHLO mapping knows of its op, beyond its operands and attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType

Region = Callable[..., Sequence[Any]]
"""Builds the ops of a region or a function on the given arguments, and returns its results."""


@dataclass(frozen=True)
class Context:
    """What holds for every op of a module."""

    foreign_functions: Sequence[Region] = ()
    """The TensorFlow functions that it can call."""
    devices: int = 1
    checks_shapes: bool = True
    is_from_jax: bool = False
    """If so, no open size is ever broadcast: JAX lets only a constant 1 grow."""


@dataclass(frozen=True)
class Site:
    results: Sequence[TensorType | None]
    """The declared types, with None for a token or a tuple."""
    regions: Sequence[Region] = ()
    """Its own regions, and then the functions that it calls."""
    context: Context = field(default_factory=Context)

    def result(self, position: int = 0) -> TensorType:
        if position >= len(self.results) or (type := self.results[position]) is None:
            raise GraphFerryError(f"its result {position} must be a tensor")
        return type

    @property
    def dims(self) -> tuple[int | None, ...]:
        """The shape of the first result."""
        if (shape := self.result().shape) is None:
            raise GraphFerryError("its result must have a rank")
        return shape
