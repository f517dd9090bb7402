"""The values that an input may take, told from the nodes that read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Program, Value
from graphferry.graph.dtypes import BOOL, STRING, Array, is_integer
from graphferry.graph.rewrite import decomposed
from graphferry.graph.traits import COUNT, POSITIVE, SIZE, Within
from graphferry.graph.types import static_size, tensor_type
from graphferry.parity.inputs.encoded import texts_for
from graphferry.parity.inputs.records import Feature, features_of


@dataclass(frozen=True)
class Domain:
    low: float = -math.inf
    high: float = math.inf
    """Both bounds are included."""
    traits: frozenset[str] = frozenset()
    """Any of whole, nonzero, distinct, sorted and mask; or a string's contents, such as image."""
    product: int | None = None
    """What the entries of a shape must multiply to."""
    features: tuple[tuple[Feature, Domain], ...] = ()
    """What a `tf.Example` record holds."""
    texts: tuple[bytes, ...] = ()
    """Strings to choose from, where few others would be accepted."""

    def __and__(self, other: Domain) -> Domain:
        low = max(self.low, other.low)
        high = max(low, min(self.high, other.high))
        features = {feature.key: (feature, of) for feature, of in other.features + self.features}
        traits, product = self.traits | other.traits, self.product or other.product
        return Domain(
            low, high, traits, product, tuple(features.values()), self.texts or other.texts
        )

    def allows(self, values: Array) -> Array:
        """Which of `values` lie within the bounds. NaN does."""
        if values.dtype == STRING:
            return np.ones(values.shape, bool)
        numbers = values.astype(float)
        is_barred_zero = (numbers == 0) & ("nonzero" in self.traits)
        return np.asarray(~((numbers < self.low) | (numbers > self.high) | is_barred_zero))


def _of(within: Within) -> Domain:
    return Domain(within.low, within.high, frozenset(within.being))


def _with(*traits: str, low: float = -math.inf, high: float = math.inf) -> Domain:
    return Domain(low, high, frozenset(traits))


_COUNT, _SIZE = _of(COUNT), _of(SIZE)
_MASK = _with("whole", "mask", low=0, high=1)
COMPARISONS = {ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal}
_CONVERTING = (ops.cast, ops.sequence_unstack, ops.sequence_get, ops.optional_value)
"""Like the ops that move elements, these give the values of their first input."""


def input_domains(program: Program) -> dict[Value, Domain]:
    """The domain of each input, and of each other value that has one."""
    found: dict[Value, Domain] = {}
    _trace(program.graph, found)
    for name, value in program.input_values.items():
        domain = found.setdefault(value, Domain())
        # What makes an attention mask one is often many nodes away, but its name says so.
        if "mask" in name.lower() and domain in (Domain(), _COUNT):
            found[value] = _MASK
    return found


def _trace(graph: Graph, found: dict[Value, Domain]) -> None:
    for node in reversed(graph.nodes):
        for subgraph in node.subgraphs:
            _trace(subgraph, found)
        demands = [*_demanded(node), *_inherited(node, found)]
        if node.op is ops.parse_example:
            features = tuple((f, found.get(f.values, Domain())) for f in features_of(node, graph))
            demands = [(node.inputs[0], replace(_with("record"), features=features))]
        if texts := texts_for(node, graph):
            demands.append((node.inputs[0], Domain(texts=texts)))
        for value, domain in demands:
            found[value] = found.get(value, domain) & domain


def _inherited(node: Node, found: dict[Value, Domain]) -> Iterator[tuple[Value, Domain]]:
    """What the readers of a node's results, or the nodes inside it, ask of its inputs."""
    if node.subgraphs:
        for region in node.regions:
            pairs = zip(region.arguments(node.inputs), region.graph.inputs, strict=True)
            yield from ((outer, found[inner]) for outer, inner in pairs if inner in found)
    elif node.outputs and (domain := found.get(node.outputs[0])) and node.op is not ops.shape_of:
        # A string that is marked as base64 is drawn as what it encodes.
        if _keeps_values(node) or node.op is ops.decode_base64:
            yield node.inputs[0], domain
        elif node.op.moves:
            parts = (node.inputs[position] for position in node.op.moved(len(node.inputs)))
            yield from ((part, replace(domain, product=None)) for part in parts)
        elif node.op is ops.scatter_nd:
            yield node.inputs[2], replace(domain, product=None)
        elif (index := _wrapped_index(node)) is not None:
            yield index, domain
        elif node.op in (ops.searchsorted, ops.find_sorted, *COMPARISONS):
            return  # any operands give a valid result
        elif "whole" in domain.traits and "mask" not in domain.traits:
            # An index is computed from these. Small counts are the likeliest to keep it valid.
            yield from ((value, _COUNT) for value in node.inputs if _is_discrete(value))
        elif "distinct" in domain.traits:
            yield from ((value, _with("distinct")) for value in node.inputs)


def _keeps_values(node: Node) -> bool:
    return node.op.moves == (0,) or node.op in _CONVERTING


def _wrapped_index(node: Node) -> Value | None:
    """`i`, if `node` is `select(i < 0, i + size, i)`."""
    if node.op is ops.select and (test := node.inputs[0].node) and test.op is ops.less:
        return node.inputs[2] if test.inputs[0] is node.inputs[2] else None
    return None


def _demanded(node: Node) -> Iterator[tuple[Value, Domain]]:
    inputs, attrs = node.inputs, node.attrs
    for position, within in node.op.domain.items():
        yield from ((value, _of(within)) for value in inputs[position : position + 1])
    has_parts = node.op.is_judged_by_parts and not (node.op.domain or node.subgraphs)
    if has_parts and (parts := decomposed(node)):
        yield from _demanded_by_parts(node, *parts)
    match node.op:
        case ops.gather | ops.gather_elements:
            yield inputs[1], _index(_size(inputs[0], attrs.get("axis", 0)))
        case ops.gather_nd | ops.scatter_nd:
            first, depth = attrs.get("batch_dims", 0), _size(inputs[1], -1) or 1
            domain = _index(min(_size(inputs[0], first + i) or 2 for i in range(depth)))
            # Which of two updates to one place wins is left open by the frameworks.
            yield inputs[1], domain & _with("distinct") if len(inputs) > 2 else domain
        case ops.one_hot if inputs[1].known is not None:
            yield inputs[0], _index(inputs[1].known.item())
        case ops.mfcc:
            # A spectrum reaches half the sample rate, and has to cover the filters.
            lowest_rate = math.ceil(2 * attrs.get("highest", 4000))
            yield inputs[1], _with("whole", low=lowest_rate, high=2 * lowest_rate)
        case ops.top_k:
            yield inputs[1], _length(_size(inputs[0], attrs.get("axis", -1)))
        case ops.reverse_sequence:
            yield inputs[1], _length(_size(inputs[0], attrs.get("axis", 1)))
        case ops.rnn | ops.gru | ops.lstm:
            yield inputs[-1], _length(_size(inputs[0], 0))
        case ops.reshape if size := static_size(inputs[0].shape):
            yield inputs[1], Domain(1, size, frozenset(["whole"]), size)
        case ops.reshape:
            yield inputs[1], _SIZE
        case ops.pow if is_integer(inputs[1].dtype):
            yield inputs[1], Domain(0, 3)
        case ops.pow if inputs[1].known is None or (inputs[1].known % 1).any():
            yield inputs[0], _of(POSITIVE)
        case ops.subtract if inputs[0].known is not None and (inputs[0].known == 1).all():
            origin = inputs[1]
            while origin.node and _keeps_values(origin.node):
                origin = origin.node.inputs[0]
            if _is_discrete(origin):
                yield origin, _MASK
        case ops.cast if node.outputs[0].dtype == BOOL and _is_discrete(inputs[0]):
            yield inputs[0], _MASK
        case ops.cast if node.outputs[0].dtype.kind == "u" and not _is_discrete(inputs[0]):
            yield inputs[0], Domain(0)  # a negative float has no defined unsigned value
        case ops.late_bound:
            for name, value in zip(reversed(attrs["late"]), reversed(inputs), strict=False):
                if name in ("axis", "axes", "perm"):
                    yield value, _index(inputs[0].rank or 1) & _with("distinct")
                elif _is_discrete(value):
                    yield value, _SIZE


def _demanded_by_parts(
    node: Node, graph: Graph, operands: list[Value]
) -> Iterator[tuple[Value, Domain]]:
    """What the ops of its decomposition ask of its inputs."""
    found: dict[Value, Domain] = {}
    _trace(graph, found)
    for outer, inner in zip(operands, graph.inputs, strict=True):
        # Our own ops compute sizes from their integers, and the guesses for those would mislead.
        if inner in found and not (node.op.is_builtin and _is_discrete(outer)):
            yield outer, found[inner]


def _size(value: Value, axis: int) -> int | None:
    shape = value.shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _index(size: int | None) -> Domain:
    return _with("whole", low=0, high=(size or 2) - 1)


def _length(size: int | None) -> Domain:
    return _with("whole", low=1, high=size or 3)


def _is_discrete(value: Value) -> bool:
    dtype = tensor_type(value.type).dtype
    return dtype == BOOL or is_integer(dtype)
