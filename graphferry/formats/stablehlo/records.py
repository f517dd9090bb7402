"""A StableHLO module as plain data. Its values are numbered, and visible in nested blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphferry.graph import TensorType


class Quantized(NamedTuple):
    """A tensor of levels, each of which stands for `(level - zero) * scale`."""

    storage: TensorType
    scale: Any
    zero: Any
    """Like `scale`, an array that broadcasts against the tensor."""
    bounds: tuple[int, int] | None
    """The least and the greatest level, if they are not those of the dtype."""


ValueType = TensorType | Quantized | None
"""None for a token or a tuple."""


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    """With its dialect, such as "stablehlo.add"."""
    operands: Sequence[int]
    results: Sequence[int]
    attrs: Mapping[str, Any]
    """Numbers, lists, dicts and arrays. An enumeration, a symbol or a type is a string."""
    regions: Sequence[Block]


@dataclass(frozen=True, eq=False)
class Block:
    arguments: Sequence[int]
    operations: Sequence[Operation]
    returned: Sequence[int]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


@dataclass(frozen=True, eq=False)
class Module:
    functions: Mapping[str, Block]
    types: Sequence[ValueType]
    """The type of each value, by its number."""
    attrs: Mapping[str, Any]
