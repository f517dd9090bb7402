"""Joining runs of ops into those that TFLite has as one operator, and its delegates take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.barriers import insert_barriers, producer_of
from graphferry.graph import Graph, Node, Op, TensorType, Value, composite, current_builder, rewrite
from graphferry.graph.dtypes import FLOAT16, FLOAT32
from graphferry.passes.affine import PADDED_CONV, is_per_channel
from graphferry.passes.patterns import (
    Call,
    Either,
    Match,
    Named,
    Pattern,
    Rewriter,
    Rules,
    Sole,
    constant,
)
from graphferry.passes.raising.arithmetic import arithmetic_rules
from graphferry.passes.rounding import Rounding

ACTIVATIONS = {"NONE": (-math.inf, math.inf), "RELU": (0, math.inf)}
ACTIVATIONS |= {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
"""The range to which each fused activation clips."""
_PRODUCTS: tuple[Op, ...] = (ops.conv, ops.conv_transpose, ops.matmul)
ARITHMETIC = {ops.add: "ADD", ops.subtract: "SUB", ops.multiply: "MUL"}


@composite("fused", is_registered=False)
def fused(*inputs: Value, op: Op, attrs: Any, has_bias: bool, activation: str) -> Value:
    """`op`, plus any bias, which is the last input, and then clipped."""
    y = op(*inputs[:-1], **attrs) + inputs[-1] if has_bias else op(*inputs, **attrs)
    low, high = ACTIVATIONS[activation]
    if activation == "NONE":
        return y
    return ops.relu(y) if high == math.inf else ops.clip(y, low, high)


@composite("prelu", is_registered=False)
def prelu(x: Value, slope: Value, /) -> Value:
    return ops.select(x < 0, x * slope, x)


@composite("plain_log_softmax", is_registered=False)
def plain_log_softmax(x: Value, /, axis: int) -> Value:
    """One whose results near 0 need no refining, since they are rounded to levels."""
    return ops.log_softmax(x, axis)


def fuse(graph: Graph) -> Graph:
    """A simplified `graph`, with biases and activations in the layers before them."""
    graph = PADDED_CONV.apply(_in_float32(graph), folds_weights=True)
    graph = insert_barriers(graph, _would_start_sums, lambda producer, reader: False)
    raising = arithmetic_rules(
        graph, lambda op, found: op in (ops.gelu, ops.hard_swish) and _is_float32(found["root"])
    )
    return _FUSIONS.apply(raising.apply(graph, folds_weights=True), folds_weights=True)


def _would_start_sums(layer: Node, reader: Node) -> bool:
    """A fused bias is the first term of each sum, and not the last. In int8 that is exact."""
    if layer.op not in _PRODUCTS or reader.op is not ops.add:
        return False
    return not all(
        (maker := producer_of(x)) and maker.op is ops.dequantize for x in layer.inputs[:2]
    )


def _is_float32(x: Value) -> bool:
    return x.dtype == FLOAT32


def _is_half(x: Value) -> bool:
    return isinstance(x.type, TensorType) and x.dtype == FLOAT16


def _in_float32(graph: Graph) -> Graph:
    """A float16 network as TFLite has it: float16 weights, and float32 from the first layer on.

    Where rounding matters, each op still rounds.
    """
    if not any(node.op in _PRODUCTS and _is_half(node.outputs[0]) for node in graph.walk()):
        return graph
    unrounded: dict[Value, Value] = {}
    rounding = Rounding(graph)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        is_tensors = all(isinstance(x.type, TensorType) for x in (*inputs, *node.outputs))
        if not is_tensors or node.returns_tuple or node.subgraphs or not rounding.may_change(node):
            return None
        follows, dtype = not unrounded.keys().isdisjoint(inputs), node.outputs[0].dtype
        if node.op is ops.cast and (follows or (inputs[0].dtype, dtype) == (FLOAT32, FLOAT16)):
            wide = ops.cast(
                unrounded.get(inputs[0], inputs[0]), FLOAT32 if dtype == FLOAT16 else dtype
            )
        elif (follows and not node.op.depends_on_width) or node.op in _PRODUCTS:
            args = (unrounded.get(x, ops.widened(x)) if _is_half(x) else x for x in inputs)
            wide = node.op(*args, **node.attrs)
        else:
            return None
        if wide.dtype != dtype:
            unrounded[rounded := ops.cast(wide, dtype)] = wide
            return rounded
        return wide

    return rewrite(graph, rule, folds_weights=True)


_FUSIONS = Rules()
_PRODUCT = Named("op", Either(*map(Call, _PRODUCTS)))
_BIASED = (
    Sole(_PRODUCT).where(lambda y: y.rank and y.dims[-1])
    + Named("bias").where(lambda x: x.known is not None)
).given(lambda found: is_per_channel(found["bias"].known, found["op"]))
_CLIPPABLE = Sole(Named("inner", _BIASED | _PRODUCT | Named("op", Either(*map(Call, ARITHMETIC)))))


def _rectified(x: Pattern) -> Pattern:
    return Call(ops.maximum, x, 0)


def _clipped(x: Pattern, low: int, high: int) -> Pattern:
    raised, lowered = Named("half", Call(ops.maximum, x, low)), Call(ops.minimum, x, high)
    return Call(ops.minimum, Sole(raised), high) | Call(ops.maximum, Sole(lowered), low)


_ACTIVATED = Either(
    Named("RELU6", _clipped(_CLIPPABLE, 0, 6)),
    Named("RELU_N1_TO_1", _clipped(_CLIPPABLE, -1, 1)),
    Named("RELU", _rectified(_CLIPPABLE)),
)


@_FUSIONS.on((_ACTIVATED | _BIASED).where(_is_float32), covers=("inner", "half"))
def _fused(found: Match, rewriter: Rewriter) -> Value:
    node = found["op"].node
    inputs: Sequence[Value] = [rewriter.new(x) for x in node.inputs]
    if "bias" in found:
        bias = np.broadcast_to(found["bias"].known.reshape(-1), found["op"].dims[-1])
        inputs = [*inputs, ops.constant(bias.copy())]
    activation = next((name for name in ACTIVATIONS if name in found), "NONE")
    attrs = {"op": node.op, "attrs": node.attrs, "has_bias": "bias" in found}
    attrs |= {"activation": activation}
    return current_builder().add(fused, inputs, attrs, [found["root"].type]).outputs[0]


_X = Named("x").where(lambda x: _is_float32(x) and x.rank)
_SLOPE = constant("slope")


@_FUSIONS.on(
    Call(ops.select, Call(ops.less, _X, 0), _X * _SLOPE, _X)
    | Call(ops.select, Call(ops.greater, _X, 0), _X, _X * _SLOPE)
    # Keras writes `relu(x) + -slope * relu(-x)`.
    | _rectified(_X) + Named("negated", _SLOPE) * _rectified(Call(ops.neg, _X))
    | _rectified(_X) + _SLOPE * Call(ops.minimum, _X, 0)
)
def _prelu(found: Match, rewriter: Rewriter) -> Value | None:
    x, slope = rewriter.new(found["x"]), found["slope"].known * (-1 if "negated" in found else 1)
    if slope.ndim > x.ndim or not np.isfinite(slope).all():
        return None
    if slope.size == 1:
        return ops.leaky_relu(x, slope.item())
    # The delegates take a slope for each channel, without the leading axes.
    is_vector = is_per_channel(slope, x)
    return prelu(x, slope.reshape(-1) if is_vector else slope) if x.ndim <= 4 else None


_STORED = Named("slope", Call(ops.dequantize, constant("levels"), "scale", "zero"))


@_FUSIONS.on(Call(ops.select, Call(ops.less, _X, 0), _X * _STORED, _X))
def _quantized_prelu(found: Match, rewriter: Rewriter) -> Value | None:
    x, slope = rewriter.new(found["x"]), rewriter.new(found["slope"])
    return prelu(x, slope) if 0 < slope.ndim <= x.ndim <= 4 else None


@_FUSIONS.on(Call(ops.quantize, Sole(Named("y", Call(ops.log_softmax, "x"))), "scale", "zero"))
def _quantized_log_softmax(found: Match, rewriter: Rewriter) -> Value:
    x, scale, zero = (rewriter.new(found[name]) for name in ("x", "scale", "zero"))
    y = plain_log_softmax(x, **found["y"].node.attrs)
    return ops.quantize(y, scale, zero, **found["root"].node.attrs)


_SUMS = Sole(Named("sums", Call(ops.integer_conv)))


@_FUSIONS.on(Call(ops.cast, Sole(_SUMS + "bias") | _SUMS, dtype=FLOAT32))
def _integer_conv_in_floats(found: Match, rewriter: Rewriter) -> Value:
    """No convolution gives int32. In float32 the sums round no more than this cast may."""
    node = found["sums"].node
    y = float_conv_of_levels(*map(rewriter.new, node.inputs), **node.attrs)
    return y + ops.cast(rewriter.new(found["bias"]), FLOAT32) if "bias" in found else y


def float_conv_of_levels(x: Value, w: Value, x_zero: Value, w_zero: Value, **attrs: Any) -> Value:
    """`integer_conv` in float32, with weights that stay bytes in the file."""
    centred = ops.cast(x, FLOAT32) - ops.cast(x_zero, FLOAT32)
    return ops.conv(centred, ops.dequantize(w, np.float32(1), w_zero), **attrs)
