"""Finding normalisations, activations and attention in float32 and float64 arithmetic.

The patterns are those of a lowered graph without repeated work, in which the many ways to write a
square or a root have become a few. Narrower floats are left alone, since they round at each step.
Only hard-swish asks whether rounding may change: the others have no agreed last bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Op, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.ops.rules import normalize_axes
from graphferry.passes.affine import is_moderate
from graphferry.passes.patterns import (
    Call,
    Match,
    Named,
    Number,
    Pattern,
    Rewriter,
    Rules,
    Scaled,
    Sole,
    constant,
    is_about,
    number_of,
    readers_of,
    unscaled,
)

_LAYER_NORM, _RMS_NORM, _GELU, _SILU, _HARD_SWISH, _ATTENTION = (Rules() for _ in range(6))
_RAISED = [
    (ops.layer_norm, _LAYER_NORM, {ops.sqrt}),
    (ops.rms_norm, _RMS_NORM, {ops.sqrt}),
    (ops.gelu, _GELU, {ops.erf, ops.erfc, ops.tanh}),
    (ops.silu, _SILU, {ops.sigmoid}),
    (ops.hard_swish, _HARD_SWISH, {ops.relu6, ops.minimum}),
    (ops.attention, _ATTENTION, {ops.softmax}),
]
"""Each op, its rules, and the ops of which a graph must have one for them to be worth trying."""


def arithmetic_rules(graph: Graph, accepts: Callable[[Op, Match], object]) -> Rules:
    """The rules that raise `graph` to each op, for the matches that a back end `accepts`."""
    present, chosen = {node.op for node in graph.walk()}, Rules()
    for op, rules, signs in _RAISED:
        if not present.isdisjoint(signs):
            chosen += rules.given(
                lambda found, op=op: (  # type: ignore[misc]
                    found["root"].dtype in (FLOAT32, FLOAT64) and accepts(op, found)
                )
            )
    return chosen


def _raised(op: Op, found: Match, *inputs: Value, **attrs: Any) -> Value:
    """A node of `op` in place of the root. A call would trace the decomposition, for a known type."""
    parameters = op.signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return current_builder().add(op, inputs, defaults | attrs, [found["root"].type]).outputs[0]


_X = Named("x")


def _has_factors(**expected: float) -> Callable[[Match], bool]:
    """A test of what the `Scaled` patterns of these names have gathered."""
    return lambda found: all(is_about(found[k], c, found["root"]) for k, c in expected.items())


def _square(x: Pattern) -> Pattern:
    return x * x | Call(ops.pow, x, 2)


class _Mean(Pattern):
    """The mean of `pattern` over the last axes, which are kept. Their sizes are named "sizes"."""

    _SUM = Scaled(Named("total", Call(ops.reduce_sum, keepdims=True)), "factor")
    _REDUCTION = Named("total", Call(ops.reduce_mean, keepdims=True)) | _SUM

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        if not (mean := self._REDUCTION.first(x)):
            return
        node = mean["total"].node
        if not (y := node.inputs[0]).rank:
            return
        axes = normalize_axes(node.attrs["axes"], y.ndim)
        sizes = y.dims[min(axes, default=0) :]
        if len(axes) != len(sizes) or not all(sizes) or found.get("sizes", sizes) != sizes:
            return
        if "factor" not in mean or is_about(mean["factor"] * math.prod(sizes), 1, y):
            yield from self.pattern.match(y, {**found, "sizes": sizes})


def _weight(name: str) -> Pattern:
    """A constant that varies only along the normalised axes. It must follow their `_Mean`."""

    def fits(found: Match) -> bool:
        shape, sizes = found[name].dims, found["sizes"]
        is_whole = shape[-len(sizes) :] == sizes and math.prod(shape) == math.prod(sizes)
        return len(shape) <= found["x"].ndim and (is_whole or math.prod(shape) == 1)

    return constant(name).given(fits)


def _deviation(variance: Pattern) -> Pattern:
    return Call(ops.sqrt, variance + Named("epsilon").where(lambda x: number_of(x) >= 0))


def _inverse(x: Pattern) -> Pattern:
    return Number(1) / x | Call(ops.reciprocal, x)


def _normalized(x: Pattern, deviation: Pattern) -> Pattern:
    """`x / deviation`, perhaps times a scale, which may have been folded into the inverse."""
    plain, scale = x / deviation | x * _inverse(deviation), _weight("scale")
    return Named("plain", plain) * scale | x * (_inverse(deviation) * scale) | plain


def _layer_norm_pattern() -> Pattern:
    mean: Pattern = _Mean(_X)
    mean |= Call(ops.stop_gradient, mean)
    centred = _X - mean
    # Keras and Flax take E[x^2] - E[x]^2, of the input or of the centred input.
    moments = _Mean(_square(_X)) - _square(mean) | _Mean(_square(centred)) - _square(_Mean(centred))
    clamped = Call(ops.maximum, moments, 0) | Call(ops.relu, moments)
    deviation = _deviation(_Mean(_square(centred)) | moments | clamped)
    scaled, offset = _normalized(centred, deviation), _weight("offset")
    # `tf.nn.batch_normalization` computes `x * factor + (offset - mean * factor)`.
    factor = Named("factor", _inverse(deviation) * _weight("scale") | _inverse(deviation))
    negated = Call(ops.neg, mean) * "factor"
    folded = _X * factor + (offset - mean * "factor" | negated + offset | negated)
    return Named("scaled", scaled) + offset | folded | scaled


def _norm(op: Op, found: Match, rewriter: Rewriter, **defaults: float) -> Value:
    x, sizes = rewriter.new(found["x"]), found["sizes"]
    arrays = (found[k].known if k in found else np.array(c, x.dtype) for k, c in defaults.items())
    weights = (ops.constant(array.reshape(sizes if array.size > 1 else ())) for array in arrays)
    axes = tuple(range(-len(sizes), 0))
    return _raised(op, found, x, *weights, axes=axes, epsilon=number_of(found["epsilon"]))


@_LAYER_NORM.on(_layer_norm_pattern(), covers=("scaled", "plain"))
def _layer_norm(found: Match, rewriter: Rewriter) -> Value:
    return _norm(ops.layer_norm, found, rewriter, scale=1, offset=0)


@_RMS_NORM.on(_normalized(_X, _deviation(_Mean(_square(_X)))), covers=("plain",))
def _rms_norm(found: Match, rewriter: Rewriter) -> Value:
    return _norm(ops.rms_norm, found, rewriter, scale=1)


def _gated(gate: Pattern, factor: float) -> Pattern:
    """`x * gate * factor`, wherever in the product the factor stands."""
    product = Scaled(Scaled(_X, "factor") * Scaled(gate, "factor"), "factor")
    return product.given(_has_factors(factor=factor))


def _gelu_pattern() -> Pattern:
    sloped, small = Scaled(_X, "slope"), Scaled(_X, "cubic")
    erf = (Call(ops.erf, sloped) + 1).given(_has_factors(slope=0.5**0.5))
    erfc = Named("erfc", Call(ops.erfc, sloped)).given(_has_factors(slope=-(0.5**0.5)))
    square = Scaled(small * small | Call(ops.pow, _X, 2), "cubic")
    cube = Scaled(small * square | Call(ops.pow, _X, 3), "cubic")
    tanh = Call(ops.tanh, Scaled(_X + cube | sloped * (square + 1), "slope")) + 1
    tanh = tanh.given(_has_factors(slope=(2 / math.pi) ** 0.5, cubic=0.044715))
    return _gated(erf | erfc | tanh, 0.5)


@_GELU.on(_gelu_pattern())
def _gelu(found: Match, rewriter: Rewriter) -> Value:
    return _raised(ops.gelu, found, rewriter.new(found["x"]), approximate="cubic" in found)


@_SILU.on(_X * Call(ops.sigmoid, _X))
def _silu(found: Match, rewriter: Rewriter) -> Value:
    return _raised(ops.silu, found, rewriter.new(found["x"]))


def _clipped(x: Pattern, high: int) -> Pattern:
    return Call(ops.minimum, Call(ops.maximum, x, 0), high)


@_HARD_SWISH.on(_gated(Call(ops.relu6, _X + 3) | _clipped(_X + 3, 6), 1 / 6))
@_HARD_SWISH.on(_X * _clipped(Scaled(_X, "slope") + 0.5, 1).given(_has_factors(slope=1 / 6)))
def _hard_swish(found: Match, rewriter: Rewriter) -> Value | None:
    may_change = rewriter.rounding.may_change(found["root"].node)
    return _raised(ops.hard_swish, found, rewriter.new(found["x"])) if may_change else None


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _attention_pattern() -> Pattern:
    q, k, v = (Named(name).where(lambda x: (x.rank or 0) >= 2) for name in "qkv")
    # Keras 2 multiplies the keys by the queries, and transposes the result.
    swapped = Named("swapped", Call(ops.transpose, Sole(k @ q))).where(_swaps_last_axes)
    scaled = Sole(Scaled(Sole(Named("scores", q @ k | swapped)), "scale"))
    scores = scaled.given(lambda found: is_moderate(np.array(found["scale"])))
    softmax = Call(ops.softmax, Sole(scores + "mask") | scores).where(_is_over_last_axis)
    weights = Named("weights", softmax)
    # PyTorch zeroes the weights of a query that may see no key, which are NaN.
    zeroed = Call(ops.select, Named("is_nan", Sole(Call(ops.is_nan, "weights"))), 0, weights)
    return (Sole(weights) | Sole(zeroed).given(_has_no_other_reader)) @ v


def _has_no_other_reader(found: Match) -> bool:
    return readers_of(found["weights"], found) == 2


def _swaps_last_axes(y: Value) -> bool:
    return y.node is not None and y.node.attrs["perm"] == _swapped(y.ndim)


def _is_over_last_axis(y: Value) -> bool:
    return y.node is not None and y.node.attrs["axis"] in (-1, (y.rank or 0) - 1)


@_ATTENTION.on(_attention_pattern())
def _attention(found: Match, rewriter: Rewriter) -> Value:
    operands, scale = [found[name] for name in (*"qkv", "mask") if name in found], found["scale"]
    # PyTorch scales both the queries and the keys, which costs a pass over all the cached keys.
    for position, step in enumerate(map(unscaled, operands[:2])):
        if step and is_moderate(np.array(step[1])) and is_moderate(np.array(scale * step[1])):
            operands[position], scale = step[0], scale * step[1]
    q, k, v, *mask = map(rewriter.new, operands)
    q, k = (_transposed(q), k) if "swapped" in found else (q, _transposed(k))
    y = _raised(ops.attention, found, q, k, v, *mask, scale=scale)
    if "is_nan" not in found:
        return y
    # A row of weights is all NaN or has none. Zero weights give 0, or NaN where `v` is not finite.
    return ops.select(ops.is_nan(y), ops.reduce_sum(v * 0, -2, keepdims=True), y)


def _transposed(x: Value) -> Value:
    """`x` with its last two axes swapped, by one transpose even if it is the result of another."""
    perm = _swapped(x.ndim)
    if node := x.made_by(ops.transpose):
        x, perm = node.inputs[0], tuple(node.attrs["perm"][axis] for axis in perm)
    return ops.transpose(x, perm)
