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
from graphferry.graph import Graph, Node, Value, current_builder, rewrite
from graphferry.graph.dtypes import FLOAT32, is_float
from graphferry.passes.affine import is_moderate, is_per_channel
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

    return _with_whole_layers(insert_barriers(graph, _regroups, miscompiles, _true_division))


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


def _with_whole_layers(graph: Graph) -> Graph:
    """Join each convolution of open sizes to the bias and activation that Grappler fuses with it."""
    if not any(node.op is ops.conv for node in graph.walk()):
        return graph
    readers = graph.reader_counts()

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node.op not in (ops.add, *_FUSED_ACTIVATIONS) or readers[node.inputs[0]] > 1:
            return None
        y, *others = inputs
        if y.node is None or y.dtype != FLOAT32 or not current_builder().holds(y):
            return None
        layer: Value | None = None
        with current_builder().at(y.node.source):
            if node.op is not ops.add:
                if y.node.op is conv_layer and y.node.attrs["activation"] is None:
                    activation = (node.op, node.attrs)
                    layer = conv_layer(*y.node.inputs, y.node.attrs["geometry"], activation)
            elif y.node.op is ops.conv and None in (y.shape or ()) and others[0].is_constant:
                bias = others[0].known
                if bias.size == y.dims[-1] and is_per_channel(bias, y):
                    layer = conv_layer(*y.node.inputs, bias.reshape(-1), y.node.attrs)
        return layer

    return rewrite(graph, rule, folds_weights=True)
