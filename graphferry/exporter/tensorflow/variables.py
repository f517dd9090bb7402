"""The variables of a SavedModel: which constants become one, and which of them are the same."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.exporter.tensorflow.nodes import is_supported
from graphferry.graph import TensorType
from graphferry.graph.dtypes import STRING, Array, bit_width, is_float

_MOST_CONSTANT_INTEGERS = 256


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    array: Array
    type: TensorType
    """State may have open sizes, and a weight has those of its array."""


def is_weight(array: Any) -> bool:
    """Scalars, and integers that may be shapes or axes, stay constants for TensorFlow to fold."""
    if not isinstance(array, np.ndarray) or array.dtype == STRING or not is_supported(array.dtype):
        return False
    least = 1 if is_float(array.dtype) else _MOST_CONSTANT_INTEGERS
    return array.size > least and bit_width(array.dtype) != 4


class TiedWeights:
    """Finds the variable that already holds an array, or holds its transpose."""

    def __init__(self) -> None:
        self._similar: dict[Any, list[Variable]] = defaultdict(list)

    def share(self, new: Variable) -> tuple[Variable, bool]:
        """The first variable with the bits of `new`, and whether it has them transposed."""
        array = new.array
        if array.dtype.kind == "c":
            return new, False
        bits = _bits(array)
        similar = self._similar[array.dtype, *sorted(array.shape), bits.sum(dtype=np.uint64)]
        for old in similar:
            if np.array_equal(_bits(old.array), bits):
                return old, False
            if array.ndim == 2 and np.array_equal(_bits(old.array).T, bits):
                return old, True
        similar.append(new)
        return new, False


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")
