"""Linear layers: folding a batch norm into their weights, and matching their bias and padding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, FLOAT64, Array
from graphferry.graph.text import logged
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
from graphferry.passes.rounding import ARITHMETIC

PADDED_CONV = Rules()
"""For an exporter: zeros that are added to an image become the padding of its convolution."""
_ZERO_PADDED = Call(ops.pad, "x", constant("widths"), 0, mode="constant")


@logged
def fold_affine(graph: Graph, keeps_weights: Callable[[Node], bool] | None = None) -> Graph:
    """A lowered `graph`, with the constant arithmetic after a `conv` or `matmul` reduced to one add.

    Arithmetic whose rounding matters stays as it is. A layer that `keeps_weights` is followed by a
    multiplication too, for a back end that would only copy the scaled weights once more.
    """
    after_layers: set[Value] = set()
    foldable: set[Node] = set()
    for node in graph.walk():
        if is_linear_layer(node):
            after_layers.update(node.outputs)
        elif _has_constant_operand(node) and not after_layers.isdisjoint(node.inputs):
            after_layers.update(node.outputs)
            foldable.update([] if _is_plain_bias(node) else [node])
    if not foldable:
        return graph
    rules, operands = Rules(), (Sole("x"), constant("operand"))
    rules.on(Either(*(Call(op, *operands) for op in ARITHMETIC)))(partial(_fold, keeps_weights))
    return rules.apply(graph, foldable.__contains__, folds_weights=True)


def _has_constant_operand(node: Node) -> bool:
    return node.op in ARITHMETIC and any(x.is_constant for x in node.inputs)


def _is_plain_bias(node: Node) -> bool:
    """Whether it is what folding would leave: a layer plus a vector."""
    x, bias = node.inputs
    return node.op is ops.add and bias.rank == 1 and x.node is not None and is_linear_layer(x.node)


def biased(layer: Pattern) -> Pattern:
    """`layer`, which is named "product", plus a constant "bias" for each of its channels."""
    pattern = Sole(Named("product", layer)).where(lambda y: y.rank) + constant("bias")
    return pattern.given(lambda found: is_per_channel(found["bias"].known, found["product"]))


def unpadded(x: Value) -> tuple[Value, Array] | None:
    """If `x` is an image with zeros added on its spatial axes, that image and the widths."""
    if not (found := _ZERO_PADDED.first(x)) or 0 in (found["x"].shape or ()):
        return None
    widths = found["widths"].known.reshape(-1, 2)
    return None if widths.min() < 0 or widths[[0, -1]].any() else (found["x"], widths[1:-1])


def merged_padding(x: Value, padding: Any) -> tuple[Value, Array] | None:
    """The image and the padding of a convolution of `x` that takes in the zeros added to `x`."""
    if padding in ("same_upper", "same_lower") or (inner := unpadded(x)) is None:
        return None
    return inner[0], inner[1] + (0 if padding == "valid" else padding)


@PADDED_CONV.on(Call(ops.conv, Named("x", Call(ops.pad)), "weights"))
def _padded_conv(found: Match, rewriter: Rewriter) -> Value | None:
    attrs = found["root"].node.attrs
    if (merged := merged_padding(found["x"], attrs["padding"])) is None:
        return None
    x, weights = rewriter.new(merged[0]), rewriter.new(found["weights"])
    return ops.conv(x, weights, **{**attrs, "padding": merged[1]})


def _fold(
    keeps_weights: Callable[[Node], bool] | None, found: Match, rewriter: Rewriter
) -> Value | None:
    node, operand, y = found["root"].node, found["operand"].known, rewriter.new(found["x"])
    if y.dtype not in (FLOAT32, FLOAT64):
        return None
    unshifted, bias = _split(y, ops.add, 0)
    product, factor = _split(unshifted, ops.multiply, 1)
    if (layer := product.node) is None or not is_linear_layer(layer):
        return None
    is_kept = keeps_weights is not None and keeps_weights(layer)
    if product is not unshifted and not is_kept:
        return None
    if not all(is_per_channel(array, product) for array in (operand, bias, factor)):
        return None
    # A layer from before a loop would be computed again in each step.
    if not rewriter.rounding.may_change(node) or not current_builder().holds(product):
        return None
    if node.op in (ops.add, ops.subtract):
        bias = bias + operand if node.op is ops.add else bias - operand
        return unshifted + bias.reshape(bias.shape[-1:])
    scale = (operand if node.op is ops.multiply else 1 / operand).reshape(-1)
    scaled = (factor.reshape(-1) if is_kept else layer.inputs[1].known) * scale
    bias = bias.reshape(-1) * scale
    is_safe = is_moderate(scale) and is_moderate(scaled) and np.isfinite(bias).all()
    if _is_shared(found["x"], rewriter) or not is_safe:
        return None
    product = product * scaled if is_kept else layer.op(layer.inputs[0], scaled, **layer.attrs)
    return product if unshifted is y else product + bias


def _split(y: Value, op: Op, identity: int) -> tuple[Value, Array]:
    """`x` and the constant `c` such that `y` is `op(x, c)`."""
    if (node := y.made_by(op)) and node.inputs[1].is_constant:
        return node.inputs[0], node.inputs[1].known
    return y, np.array(identity, y.dtype)


def _is_shared(old: Value, rewriter: Rewriter) -> bool:
    """Whether another node needs the product as it is, so that it would be computed twice."""
    while old.node is not None and old.node.op in ARITHMETIC:
        old = next(value for value in old.node.inputs if not value.is_constant)
        if rewriter.readers[old] > 1:
            return True
    return False


def is_linear_layer(node: Node) -> bool:
    """Whether it applies constant weights, whose last axis is that of the output's channels."""
    is_product = node.op is ops.conv or (node.op is ops.matmul and node.inputs[1].rank == 2)
    return is_product and node.inputs[1].is_constant and bool(node.outputs[0].rank)


def is_moderate(factors: Array) -> bool:
    """Whether the largest is finite, and so far from overflow and underflow that it can be moved.

    Only the largest counts, since trained networks have dead channels whose weights are near zero.
    """
    largest = np.maximum(factors.max(initial=0), -factors.min(initial=0))
    return bool(2.0**-40 < largest < 2.0**40)


def is_per_channel(array: Array, x: Value) -> bool:
    """Whether `array` varies only along the last axis of `x`, and leaves its shape as it is."""
    fits = array.size == 1 or array.size == array.shape[-1] == x.dims[-1]
    return fits and array.ndim <= x.ndim
