"""The code that follows a layer's sums: its scale, its bias, its residual and its bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphferry.runtime.native.code import Number, Pointer


class Epilogue(NamedTuple):
    """Each sequence is empty where the layer has no such part."""

    y: Pointer
    scale: Sequence[Pointer]
    bias: Pointer
    residual: Sequence[Pointer]
    bounds: Sequence[Number]

    def columns(self, first: Number, mask: Number | None) -> Callable[[Number, Number], None]:
        """A function that stores a vector of sums, in the row that starts at a given offset."""
        lanes = self.y.code.lanes
        bias, *scale = ((x + first).load(lanes, mask) for x in (self.bias, *self.scale))

        def store(row: Number, sums: Number) -> None:
            # The bias comes last, or it would round each term of an otherwise exact sum.
            total = sums.times_plus(scale[0], bias) if scale else sums + bias
            total = sum(((x + row + first).load(lanes, mask) for x in self.residual), total)
            total = total.larger(self.bounds[0]).smaller(self.bounds[1]) if self.bounds else total
            (self.y + row + first).store(total, mask)

        return store
