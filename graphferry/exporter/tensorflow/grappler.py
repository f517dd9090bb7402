"""Preparing a graph for Grappler, the optimiser that TensorFlow runs on it by default.

Grappler regroups sums and products, multiplies by the reciprocal of a constant divisor, and folds
scales into convolutions. With oneDNN it also replaces arithmetic that merely resembles GELU or
hard-swish. Its faults that concern a single op are avoided in that op's rule.
"""

from __future__ import annotations

import math

from graphferry import ops
from graphferry.exporter.barriers import CONTRACTIONS, insert_barriers
from graphferry.exporter.tensorflow.nodes import is_storage_only, is_supported
from graphferry.exporter.tensorflow.rules.elementwise import broadcasting
from graphferry.exporter.tensorflow.rules.windows import conv_layer
from graphferry.graph import Graph, Node, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, is_float
from graphferry.passes.affine import biased, is_moderate
from graphferry.passes.patterns import Call, Either, Match, Rewriter, Rules, Sole
from graphferry.passes.rounding import ARITHMETIC

_REGROUPED = (*ARITHMETIC, *CONTRACTIONS, ops.neg, ops.sqrt, ops.square)
_ACTIVATION_CORES = (ops.erf, ops.erfc, ops.tanh, ops.relu6)
_ACTIVATION_CONSTANTS = (0.044715, 1 / 6, 0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 1, 3)
_CONSTANT_TOLERANCE = 0.0101
"""Grappler takes a constant this close to one of an activation's for that constant."""
_EXTREMES = (ops.reduce_max, ops.reduce_min, ops.argmax, ops.argmin, ops.max_pool)
_PARTIAL_FUNCTIONS = (
    *(ops.sqrt, ops.rsqrt, ops.log, ops.log1p),
    *(ops.asin, ops.acos, ops.acosh, ops.atanh),
)
_FUSED_ACTIVATIONS = (ops.relu, ops.relu6, ops.leaky_relu)
_WHOLE_LAYERS = Rules()


def guard_against_grappler(graph: Graph) -> Graph:
    """`graph`, in forms from which Grappler computes the same results."""
    has_activations = any(node.op in _ACTIVATION_CORES for node in graph.walk())

    def miscompiles(producer: Node, reader: Node) -> bool:
        if reader.op in _EXTREMES:
            # It takes the extreme first, which loses the NaN of an input outside the domain.
            return producer.op in _PARTIAL_FUNCTIONS
        if reader.op is ops.log:
            return producer.op is ops.softmax
        if reader.op not in (*ARITHMETIC, *_ACTIVATION_CORES) or producer.op not in _REGROUPED:
            return False
        resembles = has_activations and any(map(_resembles_an_activation, (producer, reader)))
        return resembles or any(map(_has_extreme_factor, (producer, reader)))

    guarded = insert_barriers(graph, _regroups, miscompiles, _true_division)
    return _WHOLE_LAYERS.apply(guarded, folds_weights=True)


def _regroups(producer: Node, reader: Node) -> bool:
    return reader.op in ARITHMETIC and producer.op in _REGROUPED


def _true_division(node: Node, inputs: list[Value]) -> Value | None:
    """DivNoNan is the same for a divisor without zeros, and is left a division."""
    if node.op is not ops.divide:
        return None
    a, b = inputs
    is_real = is_float(a.dtype) and is_supported(a.dtype) and not is_storage_only(a.dtype)
    if is_real and not a.is_constant and b.is_constant and b.known.all():
        return broadcasting("DivNoNan", a, b)
    return None


def _resembles_an_activation(node: Node) -> bool:
    if node.op not in ARITHMETIC or node.outputs[0].dtype != FLOAT32:
        return False
    numbers = [abs(x.known.item()) for x in node.inputs if x.is_constant and x.known.size == 1]
    if node.op is ops.divide:
        numbers = [1 / number for number in numbers if number]
    gaps = (abs(number - exact) for number in numbers for exact in _ACTIVATION_CONSTANTS)
    return any(1e-6 < gap < _CONSTANT_TOLERANCE for gap in gaps)


def _has_extreme_factor(node: Node) -> bool:
    """Whether its constant could overflow if it were multiplied by another."""
    if node.op not in (ops.multiply, ops.divide) or not is_float(node.outputs[0].dtype):
        return False
    return any(x.is_constant and x.known.any() and not is_moderate(x.known) for x in node.inputs)


# Convolutions of open sizes are joined to the bias and activation that Grappler fuses with them.
_OPEN_CONV = Call(ops.conv).where(lambda y: y.dtype == FLOAT32 and None in (y.shape or ()))
_LAYER = biased(_OPEN_CONV).given(
    lambda found: found["bias"].known.size == found["product"].dims[-1]
)


@_WHOLE_LAYERS.on(Either(*(Call(op, Sole(_LAYER)) for op in _FUSED_ACTIVATIONS), _LAYER))
def _whole_layer(found: Match, rewriter: Rewriter) -> Value:
    last, conv = found["root"].node, found["product"].node
    activation = None if last.op is ops.add else (last.op, last.attrs)
    inputs = [*map(rewriter.new, conv.inputs), found["bias"].known.reshape(-1)]
    with current_builder().at(conv.source):
        return conv_layer(*inputs, conv.attrs, activation)
