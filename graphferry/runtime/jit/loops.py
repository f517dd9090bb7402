"""Loops for which NumPy needs many passes over memory."""

from __future__ import annotations

from functools import partial
from typing import Any

import numba
import numpy as np

from graphferry.graph.dtypes import Array
from graphferry.runtime.jit.compiling import compiled

# Fused multiply-adds only: the other shortcuts of fast maths would lose NaN and infinities.
_compiled: Any = partial(compiled, fastmath={"contract"})
# An index that could be negative would have to wrap around, which rules out vector instructions.
_index: Any = numba.uint64


@_compiled
def _bounded(x: np.float32, low: np.float32, high: np.float32) -> np.float32:
    x = low if x < low else x
    return high if x > high else x


@_compiled
def depthwise(
    x: Array, steps: Array, taps: Array, bias: Array, low: np.float32, high: np.float32, out: Array
) -> None:
    """`steps` has the stride, the dilation and the leading padding of each of the two axes."""
    channels = x.shape[3]
    total = np.empty(channels, np.float32)
    for n in range(out.shape[0]):
        for row in range(out.shape[1]):
            for column in range(out.shape[2]):
                for c in range(channels):
                    total[c] = 0
                for i in range(taps.shape[0]):
                    down = _index(row * steps[0, 0] + i * steps[0, 1] - steps[0, 2])
                    for j in range(taps.shape[1]):
                        across = _index(column * steps[1, 0] + j * steps[1, 1] - steps[1, 2])
                        if down < _index(x.shape[1]) and across < _index(x.shape[2]):
                            for c in range(channels):
                                total[c] += x[n, down, across, c] * taps[i, j, c]
                for c in range(channels):
                    out[n, row, column, c] = _bounded(total[c] + bias[c], low, high)


@_compiled
def odd_series(x: Array, coefficients: tuple[np.float32, ...], out: Array) -> None:
    """`x * p(x * x)`, for the polynomial `p` with these coefficients, lowest first."""
    for i in range(x.size):
        square, total = x[i] * x[i], coefficients[-1]
        for position in range(len(coefficients) - 2, -1, -1):
            total = total * square + coefficients[position]
        out[i] = total * x[i]
