"""Pieces that the declarations of many ops share: type rules, axes and sample inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value
from graphferry.graph.dtypes import Array, dtype_name, is_float, is_integer

Axes = int | Sequence[int] | None
"""`None` means every axis, and an empty sequence means none."""

DISCRETE = NoGradient("its output is not a float")
"""The gradient of an op with integer, bool or string outputs, through which zero flows."""


def normalize_axis(axis: int, rank: int) -> int:
    if isinstance(axis, list | tuple):
        raise GraphFerryError(f"an axis must be one integer, not {axis!r:.40}")
    if not -rank <= axis < rank:
        raise GraphFerryError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Non-negative, sorted and without duplicates."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({normalize_axis(axis, rank) for axis in listed(axes)}))


def listed(axes: int | Sequence[int]) -> tuple[int, ...]:
    return (axes,) if isinstance(axes, int) else tuple(axes)


def like_input(x: Value, *others: Value, **attrs: Any) -> TensorType:
    """The type rule of an op that keeps the dtype and shape of its first input."""
    return x.tensor


def require(x: Value, kinds: str) -> None:
    """Refuse `x` unless its dtype is of `kinds`: b(ool), i(nteger), f(loat), c(omplex), s(tring)."""
    dtype = x.dtype
    kind = "f" if is_float(dtype) else "i" if is_integer(dtype) else dtype.kind.replace("O", "s")
    if kind not in kinds:
        names = {"b": "bool", "i": "integer", "f": "float", "c": "complex", "s": "string"}
        wanted = " or ".join(names[kind] for kind in kinds)
        raise GraphFerryError(f"expected {wanted} input, got {dtype_name(dtype)}")


class Sample(NamedTuple):
    """A call of an op, on which the tests check its types and its gradient."""

    inputs: tuple[Any, ...]
    attrs: dict[str, Any]


def sample(*inputs: Any, **attrs: Any) -> Sample:
    return Sample(inputs, attrs)


def floats(*shape: int, low: float = -2.0, high: float = 2.0, seed: int = 0) -> Array:
    """Repeatable float64 values. Two of one shape differ only if their seeds do."""
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape))


def complexes(*shape: int) -> Array:
    return floats(*shape) + 1j * floats(*shape, seed=1)


def ints(*shape: int, low: int = -5, high: int = 5, seed: int = 0) -> Array:
    """Repeatable int32 values from `low` up to, and excluding, `high`."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape, np.int32))


def bools(*shape: int, seed: int = 0) -> Array:
    return np.asarray(floats(*shape, seed=seed) > 0)
