"""Raising and fusing a lowered graph, to the ops for which there are fast steps."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.graph.text import logged
from graphferry.ops.rules import normalize_axes
from graphferry.passes.affine import is_linear_layer, is_per_channel, merged_padding
from graphferry.passes.patterns import (
    Call,
    Either,
    Match,
    Named,
    Rewriter,
    Rules,
    Sole,
    constant,
    number_of,
    readers_of,
)
from graphferry.passes.raising.arithmetic import arithmetic_rules
from graphferry.runtime import fused
from graphferry.runtime.schedule.steps import may_fit_buffer

_FUSIONS, _NUMPY_FUSIONS, _NATIVE_FUSIONS, _AFTER_RAISING = (Rules() for _ in range(4))


@logged
def fuse(graph: Graph, jit: bool = False) -> Graph:
    rules = (
        arithmetic_rules(graph, _has_steps)
        + _FUSIONS
        + (_NATIVE_FUSIONS if jit else _NUMPY_FUSIONS)
    )
    graph = rules.apply(graph, at=_is_fusable, folds_weights=True)
    return _AFTER_RAISING.apply(graph, folds_weights=True)


def has_rank(x: Value) -> bool:
    """Whether `x` may be in a buffer, and its rank is known."""
    return may_fit_buffer(x.type) and x.rank is not None


def _is_fusable(node: Node) -> bool:
    fits = all(map(has_rank, (*node.inputs, *node.outputs)))
    return fits and node.outputs[0].dtype in (FLOAT32, FLOAT64)


def _has_steps(op: Op, found: Match) -> bool:
    """Whether the back ends run this form of `op` faster than its parts."""
    if not all(has_rank(x) for x in found.values() if isinstance(x, Value)):
        return False
    y = found["root"]
    if op is ops.attention:
        scores = found["scores"]
        return scores.type == found["weights"].type and scores.dims[:-1] == y.dims[:-1]
    return op in (ops.layer_norm, ops.rms_norm) or (op is ops.gelu and y.dtype == FLOAT32)


def add_layer(y: Value, *inputs: Value, **attrs: Any) -> Value:
    """A layer in place of `y`. A call would trace its decomposition, for a type that is known."""
    attrs = {"geometry": None, "scale": (), "low": -math.inf, "high": math.inf, **attrs}
    return current_builder().add(fused.layer, inputs, attrs, [y.type]).outputs[0]


@_FUSIONS.on(Named("x") @ constant("weights").where(lambda weights: weights.rank == 2))
def _dense(found: Match, rewriter: Rewriter) -> Value:
    y, x = found["root"], rewriter.new(found["x"])
    return add_layer(y, x, found["weights"], ops.zero(y.dtype))


@_FUSIONS.on(Call(ops.conv, "x", constant("weights")))
def _convolution(found: Match, rewriter: Rewriter) -> Value | None:
    """A plain or depthwise convolution, with any zero padding before it taken in."""
    y, x, weights = found["root"], found["x"], found["weights"]
    channels, geometry = x.dims[-1], dict(y.node.attrs)
    if channels is None or (channels != weights.dims[-2] and weights.dims[-2:] != (1, channels)):
        return None
    geometry["groups"] = channels // weights.dims[-2]
    if merged := merged_padding(x, geometry["padding"]):
        x, widths = merged
        geometry["padding"] = tuple(map(tuple, widths.tolist()))
    inputs = rewriter.new(x), weights, ops.zero(y.dtype)
    return add_layer(y, *inputs, geometry=tuple(geometry.items()))


@_FUSIONS.on(Either(*(Call(op, Sole("x"), "other") for op in (ops.add, ops.maximum, ops.minimum))))
def _epilogue(found: Match, rewriter: Rewriter) -> Value | None:
    """Take a bias, a residual or a bound into the layer before it."""
    y, x, other = found["root"], found["x"], found["other"]
    op, before = y.node.op, rewriter.new(x).made_by(fused.layer)
    # A layer from before a loop would be computed again in each step.
    if before is None or x.type != y.type or not current_builder().holds(rewriter.new(x)):
        return None
    inputs, attrs, bound = list(before.inputs), dict(before.attrs), number_of(other)
    is_unbounded = attrs["low"] == -math.inf and attrs["high"] == math.inf
    if op is ops.maximum and is_unbounded and not math.isnan(bound):
        attrs["low"] = bound
    elif op is ops.minimum and attrs["high"] == math.inf and bound >= attrs["low"]:
        attrs["high"] = bound
    elif op is not ops.add or not is_unbounded:
        return None
    elif other.is_constant and is_per_channel(other.known, y):
        is_next_term = len(inputs) == 3 and not inputs[2].known.any()
        if not (is_next_term or rewriter.rounding.may_change(y.node)):
            return None
        inputs[2] = ops.constant(inputs[2].known + other.known.reshape(-1))
    elif other.type == y.type and len(inputs) == 3:
        inputs.append(rewriter.new(other))
    else:
        return None
    with current_builder().at(before.source):
        return add_layer(y, *inputs, **attrs)


def is_packed(product: Node) -> bool:
    """Whether native code makes a copy of its own of the weights, and scales the sums for free."""
    x, weights = product.inputs[:2]
    return x.dtype == FLOAT32 and has_rank(x) and x.dims[-1] == weights.dims[-2]


@_NATIVE_FUSIONS.on(Sole("x") * constant("scale"))
def _scale(found: Match, rewriter: Rewriter) -> Value | None:
    y, x, scale = found["root"], rewriter.new(found["x"]), found["scale"].known
    before, is_bare = x.made_by(fused.layer), found["x"].node and is_linear_layer(found["x"].node)
    if before is None or not (is_bare and is_packed(before) and current_builder().holds(x)):
        return None
    if not is_per_channel(scale, x) or not rewriter.rounding.may_change(y.node):
        return None
    with current_builder().at(before.source):
        attrs = {**before.attrs, "scale": tuple(scale.ravel().tolist())}
        return add_layer(y, *before.inputs, **attrs)


_GATE = Call(ops.sigmoid, Named("part", Call(ops.strided_slice, "whole", "start", "stop", "step")))


@_NUMPY_FUSIONS.on(_GATE.given(lambda found: has_rank(found["whole"])))
def _gate(found: Match, rewriter: Rewriter) -> Value | None:
    """A recurrent cell's gates are slices of one tensor, and one sigmoid does for them all."""
    part, state = found["part"], rewriter.state
    if _GATE not in state:
        gates = (_GATE.first(y) for node in rewriter.graph.walk() for y in node.outputs)
        state[_GATE] = Counter(gate["whole"] for gate in gates if gate)
    whole, *bounds = map(rewriter.new, part.node.inputs)
    count, sizes = (
        state[_GATE][found["whole"]],
        [math.prod(filter(None, x.dims)) for x in (part, whole)],
    )
    if count < 2 or 2 * count * sizes[0] < sizes[1] or not current_builder().holds(whole):
        return None
    if (_GATE, whole) not in state:
        state[_GATE, whole] = ops.sigmoid(whole)
    return ops.strided_slice(state[_GATE, whole], *bounds, **part.node.attrs)


@_FUSIONS.on(Call(ops.pow, "x", 2))
def _square(found: Match, rewriter: Rewriter) -> Value:
    return rewriter.new(found["x"]) * rewriter.new(found["x"])


_ZEROS = Call(ops.reduce_sum, Named("v") * 0, keepdims=True)


@_AFTER_RAISING.on(Call(ops.select, Call(ops.is_nan, "y"), _ZEROS, Named("y", Call(ops.attention))))
def _zeroing_attention(found: Match, rewriter: Rewriter) -> Value | None:
    attention, total = found["y"].node, found["root"].node.inputs[1].node
    axes = normalize_axes(total.attrs["axes"], found["v"].ndim)
    is_whole = attention.inputs[2] is found["v"] and readers_of(found["y"], found) == 2
    if not is_whole or list(axes) != [found["v"].ndim - 2]:
        return None
    inputs, attrs = list(map(rewriter.new, attention.inputs)), {"scale": attention.attrs["scale"]}
    with current_builder().at(attention.source):
        node = current_builder().add(fused.zeroing_attention, inputs, attrs, [found["root"].type])
    return node.outputs[0]
