"""Raising and fusing a lowered graph with known shapes, to the ops for which there are fast steps."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.graph.text import logged
from graphferry.graph.types import static_size
from graphferry.ops.windows import plan_sweeps
from graphferry.passes.affine import is_per_channel, unpadded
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
)
from graphferry.passes.raising.arithmetic import arithmetic_rules
from graphferry.runtime import fused
from graphferry.runtime.plan import fits_buffer

_FUSIONS = Rules()


@logged
def fuse(graph: Graph, jit: bool) -> Graph:
    rules = arithmetic_rules(graph, _has_steps) + _FUSIONS
    # The compiled kernels check bounds as they go, and so need no margins.
    rules.on(Call(ops.conv, "x", constant("weights")))(partial(_convolution, uses_margins=not jit))
    return rules.apply(graph, at=_is_in_buffers, folds_weights=True)


def _is_in_buffers(node: Node) -> bool:
    fits = all(fits_buffer(x.type) for x in (*node.inputs, *node.outputs))
    return fits and node.outputs[0].dtype in (FLOAT32, FLOAT64)


def _has_steps(op: Op, found: Match) -> bool:
    """Whether `transformer_steps` can run this form of `op`. It has no kernel to fall back on."""
    if not all(fits_buffer(x.type) for x in found.values() if isinstance(x, Value)):
        return False
    y = found["root"]
    if op is ops.attention:
        scores = found["scores"]
        return scores.type == found["weights"].type and scores.dims[:-1] == y.dims[:-1]
    return op in (ops.layer_norm, ops.rms_norm) or (op is ops.gelu and y.dtype == FLOAT32)


@_FUSIONS.on(Named("x") @ constant("weights").where(lambda weights: weights.rank == 2))
def _dense(found: Match, rewriter: Rewriter) -> Value:
    y, x = found["root"], rewriter.new(found["x"])
    return fused.layer(x, found["weights"], ops.zero(y.dtype), shape=y.dims, geometry=None)


def _convolution(found: Match, rewriter: Rewriter, uses_margins: bool) -> Value | None:
    """A plain or depthwise convolution, with any zero padding before it taken in."""
    y, x, weights, geometry = found["root"], found["x"], found["weights"], found["root"].node.attrs
    if x.dims[-1] != weights.dims[-2] and weights.dims[-2:] != (1, x.dims[-1]):
        return None
    steps = geometry["strides"], geometry["dilations"]
    sweeps = plan_sweeps(x.dims[1:-1], weights.dims[:-2], *steps, geometry["padding"])
    padding = np.array([(sweep.before, sweep.after) for sweep in sweeps])
    if (inner := unpadded(x)) and fits_buffer(inner[0].type):
        x, padding = inner[0], padding + inner[1]
    data = rewriter.new(x)
    before = data.made_by(fused.layer)
    is_sole = rewriter.readers[x] == rewriter.readers[found["x"]] == 1
    saves_copy = uses_margins and is_sole and padding.any()
    if saves_copy and before and before.attrs["geometry"] and before.attrs["low"] > -math.inf:
        with current_builder().at(before.source):
            margins = [(0, 0), *padding, (0, 0)]
            data = fused.layer(*before.inputs, **{**before.attrs, "margins": margins})
        padding = 0 * padding
    settings = tuple({**geometry, "padding": padding}.items())
    return fused.layer(data, weights, ops.zero(y.dtype), shape=y.dims, geometry=settings)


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
        # A call would check the attributes again, which is a tenth of the time to plan a network.
        return current_builder().add(fused.layer, inputs, attrs, [y.type]).outputs[0]


_GATE = Call(ops.sigmoid, Named("part", Call(ops.strided_slice, "whole", "start", "stop", "step")))


@_FUSIONS.on(_GATE.given(lambda found: fits_buffer(found["whole"].type)))
def _gate(found: Match, rewriter: Rewriter) -> Value | None:
    """A recurrent cell's gates are slices of one tensor, and one sigmoid does for them all."""
    part, state = found["part"], rewriter.state
    if _GATE not in state:
        gates = (_GATE.first(y) for node in rewriter.graph.walk() for y in node.outputs)
        state[_GATE] = Counter(gate["whole"] for gate in gates if gate)
    whole, *bounds = map(rewriter.new, part.node.inputs)
    count, sizes = state[_GATE][found["whole"]], [static_size(x.shape) or 0 for x in (part, whole)]
    if count < 2 or 2 * count * sizes[0] < sizes[1] or not current_builder().holds(whole):
        return None
    if (_GATE, whole) not in state:
        state[_GATE, whole] = ops.sigmoid(whole)
    return ops.strided_slice(state[_GATE, whole], *bounds, **part.node.attrs)


@_FUSIONS.on(Call(ops.pow, "x", 2))
def _square(found: Match, rewriter: Rewriter) -> Value:
    return rewriter.new(found["x"]) * rewriter.new(found["x"])
