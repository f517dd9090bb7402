"""The calls that follow a layer's products: its bias, its residual and its bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphferry.graph.dtypes import Array
from graphferry.runtime.numpy_backend.binder import Binder
from graphferry.runtime.numpy_backend.tiles import Tile
from graphferry.runtime.schedule.steps import Step

_LONG_ROW = 2048
"""NumPy's cost for each row of a broadcast matters below this length."""
EVERY = slice(None)


class Epilogue:
    """A layer's output. For each tile of it, put the products in `accumulator`, and then `finish`."""

    def __init__(
        self, binder: Binder, step: Step, bias: Array, residual: Sequence[Array], out: Array
    ) -> None:
        self._binder, self.residual, self.out = binder, residual, out
        self.is_padded = not out.flags.c_contiguous
        """Whether the output lies inside the padding of the next layer's input."""
        self.bias = np.broadcast_to(bias, out.shape[-1:]).copy()
        self.scale = step.attrs["scale"]
        self.low, self.high = (out.dtype.type(step.attrs[bound]) for bound in ("low", "high"))
        self._long_biases: dict[int, Array] = {}

    def flatten(self) -> None:
        """Make the output a matrix, so that a tile can be any of its rows."""
        width = len(self.bias)
        self.out, *self.residual = (a.reshape(-1, width) for a in (self.out, *self.residual))

    def accumulator(self, tile: Tile, columns: slice = EVERY) -> Array:
        """A matrix with a row for each position in the tile."""
        part = self.out[tile]
        if not self.is_padded:
            return part.reshape(-1, part.shape[-1])[:, columns]
        part = part[..., columns]
        return self._binder.scratch((part.size // part.shape[-1], part.shape[-1]), part.dtype)

    def finish(self, sums: Array, tile: Tile, columns: slice = EVERY) -> None:
        binder, width, out = self._binder, len(self.bias), self.out[tile]
        residual = [array[tile].reshape(-1, width) for array in self.residual]
        long, bias = sums, self.bias[None, columns]
        if sums.shape[1] == width:
            long = long_rows(sums)
            repeats = long.shape[1] // width
            if repeats not in self._long_biases:
                self._long_biases[repeats] = np.tile(bias, repeats)
            bias = self._long_biases[repeats]
        if self.scale is not None:
            binder.ufunc(np.multiply, sums, np.broadcast_to(self.scale, width)[columns], sums)
        if bias.any():
            binder.ufunc(np.add, long, bias, long)
        for array in residual:
            binder.ufunc(np.add, sums, array[:, columns], sums)
        if self.high < math.inf or self.is_padded:
            out, bounds = out[..., columns], map(np.array, (self.low, self.high))
            binder.call(np.ndarray.clip, sums.reshape(out.shape), *bounds, out)
        elif self.low > -math.inf:
            # Against a row: NumPy has no vector loop for the maximum with a scalar.
            binder.ufunc(np.maximum, long, np.full_like(bias, self.low), long)


def long_rows(out: Array) -> Array:
    """`out` as rows that each hold several whole rows of it."""
    count, least = out.size // out.shape[-1], -(-_LONG_ROW // out.shape[-1])
    joined = next((n for n in range(least, min(count, 4 * least)) if count % n == 0), None)
    joined = joined or (count if count < 4 * least else 1)
    return out.reshape(count // joined, -1)
