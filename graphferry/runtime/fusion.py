"""Recognising, in a lowered graph with known shapes, the patterns for which there are fused ops."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value, current_builder, rewrite
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.graph.types import static_size
from graphferry.ops.rules import normalize_axes
from graphferry.ops.windows import plan_sweeps
from graphferry.passes.affine import is_linear_layer, is_moderate, is_per_channel
from graphferry.passes.rounding import Rounding
from graphferry.runtime import fused
from graphferry.runtime.plan import fits_buffer

_COMMUTING = (ops.add, ops.multiply, ops.maximum, ops.minimum)


def fuse(graph: Graph, jit: bool) -> Graph:
    """Patterns are matched in the old graph, from their last node; the others are then dead."""
    fuser = _Fuser(graph, jit)
    return rewrite(graph, fuser.rule, folds_weights=True)


def _operands(x: Value, op: Op) -> Iterator[tuple[Value, ...]]:
    """The inputs of the `op` that makes `x`, in each order that means the same."""
    if node := x.made_by(op):
        yield node.inputs
        if op in _COMMUTING:
            yield node.inputs[::-1]


def _number(x: Value) -> float:
    """The value of a constant scalar. For anything else NaN, which equals nothing."""
    return float(x.known.item()) if x.is_constant and x.shape == () else math.nan


def _unscaled(x: Value) -> tuple[Value, float]:
    """`y` and `c` such that `x` is `y * c`."""
    scale = 1.0
    while True:
        steps = [(y, _number(c)) for y, c in _operands(x, ops.multiply)]
        steps += [(y, 1 / _number(c)) for y, c in _operands(x, ops.divide) if _number(c)]
        steps += [(y, -1.0) for (y,) in _operands(x, ops.neg)]
        if not (step := next((step for step in steps if math.isfinite(step[1])), None)):
            return x, scale
        x, scale = step[0], scale * step[1]


def _is_about(a: float, b: float, like: Value) -> bool:
    return math.isclose(a, b, rel_tol=2e-7 if like.dtype == FLOAT32 else 4e-16)


def _averaged(x: Value) -> Value | None:
    """`y`, if `x` is the mean of `y` over its last axis, which is kept."""
    total, scale = _unscaled(x)
    if (node := total.made_by(ops.reduce_sum)) is None or not node.attrs["keepdims"]:
        return None
    (y,) = node.inputs
    if not fits_buffer(y.type) or normalize_axes(node.attrs["axes"], y.ndim) != (y.ndim - 1,):
        return None
    return y if _is_about(scale * (y.dims[-1] or 0), 1, y) else None


def _is_square(x: Value | None, of: Value) -> bool:
    return x is not None and (
        any(a is b is of for a, b in _operands(x, ops.multiply))
        or any(a is of and _number(b) == 2 for a, b in _operands(x, ops.pow))
    )


class _Fuser:
    def __init__(self, graph: Graph, jit: bool) -> None:
        self._jit = jit
        self._readers = graph.reader_counts()
        self._rounding = Rounding(graph)
        self._gates = Counter(
            part.inputs[0]
            for node in graph.walk()
            if node.op is ops.sigmoid and (part := node.inputs[0].made_by(ops.strided_slice))
        )
        self._opened: dict[Value, Value] = {}
        self._new: dict[Value, Value] = {}
        """For each old value that a node has read, the value that now stands for it."""

    def rule(self, node: Node, inputs: list[Value]) -> Value | None:
        self._new.update(zip(node.inputs, inputs, strict=True))
        matchers = _MATCHERS.get(node.op, ())
        if not matchers or not all(fits_buffer(x.type) for x in (*node.inputs, *node.outputs)):
            return None
        if (y := node.outputs[0]).dtype not in (FLOAT32, FLOAT64):
            return None
        return next((new for match in matchers if (new := match(self, y)) is not None), None)

    def _is_private(self, *values: Value) -> bool:
        return all(self._readers[value] == 1 for value in values)

    def layer(self, y: Value) -> Value | None:
        assert y.node is not None
        if not is_linear_layer(y.node):
            return None
        x, weights = y.node.inputs
        if y.node.op is ops.matmul:
            return fused.layer(
                self._new[x], weights, ops.zero(y.dtype), shape=y.dims, geometry=None
            )
        if x.dims[-1] != weights.dims[-2] and weights.dims[-2:] != (1, x.dims[-1]):
            return None
        geometry = dict(y.node.attrs)
        inner, padding = _unpadded(x, weights, geometry)
        data = self._new[inner]
        before = data.made_by(fused.layer)
        # The compiled kernels check bounds as they go.
        saves_copy = padding.any() and self._is_private(x, inner) and not self._jit
        if saves_copy and before and before.attrs["geometry"] and before.attrs["low"] > -math.inf:
            with current_builder().at(before.source):
                margins = [(0, 0), *padding, (0, 0)]
                data = fused.layer(*before.inputs, **{**before.attrs, "margins": margins})
            padding = 0 * padding
        settings = tuple({**geometry, "padding": padding}.items())
        return fused.layer(data, weights, ops.zero(y.dtype), shape=y.dims, geometry=settings)

    def epilogue(self, y: Value) -> Value | None:
        """Take an add or a bound into the layer before it."""
        assert y.node is not None
        op = y.node.op
        for x, other in _operands(y, op):
            before = self._new[x].made_by(fused.layer)
            if before is None or not self._is_private(x) or x.type != y.type:
                continue
            if not current_builder().holds(self._new[x]):
                continue  # A layer from before a loop would be computed again in each step.
            inputs, attrs, bound = list(before.inputs), dict(before.attrs), _number(other)
            is_unbounded = attrs["low"] == -math.inf and attrs["high"] == math.inf
            if op is ops.maximum and is_unbounded and not math.isnan(bound):
                attrs["low"] = bound
            elif op is ops.minimum and attrs["high"] == math.inf and bound >= attrs["low"]:
                attrs["high"] = bound
            elif op is not ops.add or not is_unbounded:
                continue
            elif other.is_constant and is_per_channel(other.known, y):
                is_next_term = len(inputs) == 3 and not inputs[2].known.any()
                if not (is_next_term or self._rounding.may_change(y.node)):
                    continue
                inputs[2] = ops.constant(inputs[2].known + other.known.reshape(-1))
            elif other.type == y.type and len(inputs) == 3:
                inputs.append(self._new[other])
            else:
                continue
            with current_builder().at(before.source):
                return fused.layer(*inputs, **attrs)
        return None

    def standardize(self, y: Value) -> Value | None:
        quotients = list(_operands(y, ops.divide))
        for centred, inverse in _operands(y, ops.multiply):
            quotients += [
                (centred, b) for a, b in _operands(inverse, ops.divide) if _number(a) == 1
            ]
        for centred, deviation in quotients:
            for x, mean in _operands(centred, ops.subtract):
                for (spread,) in _operands(deviation, ops.sqrt):
                    for variance, epsilon in _operands(spread, ops.add):
                        is_match = _averaged(mean) is x and _is_square(_averaged(variance), centred)
                        if is_match and _number(epsilon) >= 0 and x.type == y.type:
                            return fused.standardize(self._new[x], _number(epsilon))
        return None

    def gelu(self, y: Value) -> Value | None:
        product, scale = _unscaled(y)
        for left, right in _operands(product, ops.multiply):
            (x, a), (gate, b) = _unscaled(left), _unscaled(right)
            sums = [erf for erf, one in _operands(gate, ops.add) if _number(one) == 1]
            arguments = [(z, 1) for erf in sums for (z,) in _operands(erf, ops.erf)]
            arguments += [(z, -1) for (z,) in _operands(gate, ops.erfc)]
            for argument, sign in arguments:
                z, slope = _unscaled(argument)
                is_match = _is_about(sign * slope, 0.5**0.5, y) and _is_about(scale * a * b, 0.5, y)
                if is_match and z is x and y.dtype == FLOAT32:
                    return fused.gelu(self._new[x])
        return None

    def gate(self, y: Value) -> Value | None:
        """A recurrent cell's gates are slices of one tensor, and one sigmoid does for them all."""
        ((x,),) = _operands(y, ops.sigmoid)
        if not (part := x.made_by(ops.strided_slice)) or not fits_buffer(part.inputs[0].type):
            return None
        whole, *bounds = (self._new[value] for value in part.inputs)
        gates, sizes = self._gates[part.inputs[0]], [static_size(v.shape) or 0 for v in (x, whole)]
        if gates < 2 or 2 * gates * sizes[0] < sizes[1] or not current_builder().holds(whole):
            return None
        if whole not in self._opened:
            self._opened[whole] = ops.sigmoid(whole)
        return ops.strided_slice(self._opened[whole], *bounds, **part.attrs)

    def square(self, y: Value) -> Value | None:
        ((x, power),) = _operands(y, ops.pow)
        return self._new[x] * self._new[x] if _number(power) == 2 else None

    def attention(self, y: Value) -> Value | None:
        ((weights, v),) = _operands(y, ops.matmul)
        softmax = weights.made_by(ops.softmax)
        if softmax is None or softmax.attrs["axis"] % weights.ndim != weights.ndim - 1:
            return None
        (logits,) = softmax.inputs
        for scaled, *mask in [*_operands(logits, ops.add), (logits,)]:
            scores, scale = _unscaled(scaled)
            for q, k in _operands(scores, ops.matmul):
                parts = (q, k, v, *mask)
                fits = all(fits_buffer(x.type) for x in parts) and min(q.ndim, k.ndim, v.ndim) >= 2
                fits = fits and scores.type == weights.type and scores.dims[:-1] == y.dims[:-1]
                fits = fits and is_moderate(np.array(scale))
                if fits and self._is_private(weights, logits, scaled, scores):
                    return fused.attention(*(self._new[x] for x in parts), scale=scale)
        return None


def _unpadded(x: Value, weights: Value, geometry: dict[str, Any]) -> tuple[Value, Any]:
    """A convolution's input and explicit padding, with any zero padding before it taken in."""
    steps = geometry["strides"], geometry["dilations"]
    sweeps = plan_sweeps(x.dims[1:-1], weights.dims[:-2], *steps, geometry["padding"])
    padding = np.array([(sweep.before, sweep.after) for sweep in sweeps])
    if (node := x.made_by(ops.pad)) and node.attrs["mode"] == "constant":
        inner, widths, fill = node.inputs
        is_plain = widths.is_constant and _number(fill) == 0 and fits_buffer(inner.type)
        if is_plain and widths.known.min() >= 0 and not widths.known[[0, -1]].any():
            return inner, padding + widths.known[1:-1]
    return x, padding


_MATCHERS: dict[Op, list[Callable[[_Fuser, Value], Value | None]]] = {
    ops.conv: [_Fuser.layer],
    ops.matmul: [_Fuser.attention, _Fuser.layer],
    ops.add: [_Fuser.epilogue],
    ops.maximum: [_Fuser.epilogue],
    ops.minimum: [_Fuser.epilogue],
    ops.multiply: [_Fuser.standardize, _Fuser.gelu],
    ops.divide: [_Fuser.standardize, _Fuser.gelu],
    ops.sigmoid: [_Fuser.gate],
    ops.pow: [_Fuser.square],
}
