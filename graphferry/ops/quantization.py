"""Rounding floats to a grid of evenly spaced levels."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, Value, composite
from graphferry.graph.dtypes import FLOAT32, FLOAT64, DType, finite_range
from graphferry.graph.traits import POSITIVE, Within
from graphferry.ops.rules import floats, sample


def rounded(x: Value, rounding: str) -> Value:
    """Whole floats, by floor, ceil, half_even, half_up, half_down or half_away (from zero)."""
    match rounding:
        case "floor":
            return ops.floor(x)
        case "ceil":
            return ops.ceil(x)
        case "half_even":
            return ops.rint(x)
        case "half_up":
            # Not floor(x + 0.5): the sum itself rounds the float just below a half up to one.
            whole = ops.floor(x)
            return whole + ops.cast(x - whole >= 0.5, x.dtype)
        case "half_down":
            return -rounded(-x, "half_up")
        case "half_away":
            return ops.sign(x) * rounded(abs(x), "half_up")
    raise GraphFerryError(f"unknown rounding {rounding!r}")


def saturating_cast(x: Value, dtype: DType) -> Value:
    """Cast to at most 16 bits, or from float64 to 32. What is out of range becomes the range's end."""
    real = x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)
    return ops.cast(ops.clip(real, *finite_range(dtype)), dtype)


def _nudged(low: Value, high: Value, bits: int, narrow: bool) -> tuple[Value, Value, Value]:
    """The range, shifted so that zero is one of its levels, and the step between levels."""
    first, last = int(narrow), 2**bits - 1
    step = (high - low) / (last - first)
    zero = rounded(ops.clip(first - low / step, first, last), "half_away")
    return (first - zero) * step, (last - zero) * step, step


def _unset(low: Value, high: Value) -> Value:
    return ops.equal(low, 0) & ops.equal(high, 0)


def _fake_quantize_grad(
    g: Value, y: Value, x: Value, low: Value, high: Value, bits: int, narrow: bool, **attrs: Any
) -> tuple[Value, Value, Value]:
    bottom, top, _ = _nudged(low, high, bits, narrow)
    return (
        ops.select((x >= bottom) & (x <= top) | _unset(low, high), g, 0),
        ops.unbroadcast(ops.select(x < bottom, g, 0), low),
        ops.unbroadcast(ops.select(x > top, g, 0), high),
    )


@composite(
    "fake_quantize",
    same="all",
    grad=_fake_quantize_grad,
    samples=lambda: [
        sample(floats(3, 4), -1.1, 1.3),
        sample(
            floats(4, 2),
            np.array([-1.0, 0.2]),
            np.array([0.7, 1.5]),
            bits=4,
            narrow=True,
            by_reciprocal=True,
        ),
    ],
    domain={1: Within(-2, -0.05), 2: POSITIVE},
)
def fake_quantize(
    x: Value,
    low: Value,
    high: Value,
    /,
    bits: int = 8,
    narrow: bool = False,
    by_reciprocal: bool = False,
) -> Value:
    """The nearest of `2**bits` levels, one fewer if `narrow`, from about `low` to about `high`.

    `by_reciprocal` multiplies by the levels per unit in place of dividing by the step, which can
    settle a tie the other way. The gradient passes straight through the rounding.
    """
    if not 1 <= bits <= 32:
        raise GraphFerryError(f"the number of bits must be from 1 to 32, not {bits}")
    bottom, top, step = _nudged(low, high, bits, narrow)
    density = (2**bits - 1 - int(narrow)) / (high - low)
    # Not `clip`, which gives `top` where the bounds are the wrong way round.
    shifted = ops.maximum(ops.minimum(x, top), bottom) - bottom
    levels = shifted * density if by_reciprocal else shifted / step
    zero = ops.floor(-bottom * density + 0.5)
    return ops.select(_unset(low, high), 0, ops.floor(levels - zero + 0.5) * step)


def _round_to_grid_grad(
    g: Value, y: Value, x: Value, low: Value, high: Value, *grid: Value, **attrs: Any
) -> tuple[Any, ...]:
    inside = ops.select((x >= low) & (x <= high), g, 0) if attrs["clips_gradient"] else g
    return inside, *[NoGradient("the range of a rounding grid is not trainable")] * 4


@composite(
    "round_to_grid",
    same="all",
    grad=_round_to_grid_grad,
    samples=lambda: [
        sample(floats(3, 4), -1, 1.5, 4, 0.25),
        sample(floats(3, 4), -1, 1.5, 4, 0.25, rounding="half_up", clips_gradient=False),
    ],
)
def round_to_grid(
    x: Value,
    low: Value,
    high: Value,
    density: Value,
    step: Value,
    /,
    rounding: str = "half_even",
    clips_gradient: bool = True,
) -> Value:
    """`x`, clipped and rounded to a multiple of `step`, whose reciprocal is `density`.

    The gradient passes straight through the rounding.
    """
    return rounded(ops.clip(x, low, high) * density, rounding) * step
