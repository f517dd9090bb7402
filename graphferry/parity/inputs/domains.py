"""The values that an input may take, told from the nodes that read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphferry.graph import Graph, Node, Program, Value
from graphferry.graph.dtypes import BOOL, STRING, Array, is_integer
from graphferry.graph.types import static_size, tensor_type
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

    def __and__(self, other: Domain) -> Domain:
        low = max(self.low, other.low)
        high = max(low, min(self.high, other.high))
        features = {feature.key: (feature, of) for feature, of in other.features + self.features}
        traits, product = self.traits | other.traits, self.product or other.product
        return Domain(low, high, traits, product, tuple(features.values()))

    def allows(self, values: Array) -> Array:
        """Which of `values` lie within the bounds. NaN does."""
        if values.dtype == STRING:
            return np.ones(values.shape, bool)
        numbers = values.astype(float)
        is_barred_zero = (numbers == 0) & ("nonzero" in self.traits)
        return np.asarray(~((numbers < self.low) | (numbers > self.high) | is_barred_zero))


def _with(*traits: str, low: float = -math.inf, high: float = math.inf) -> Domain:
    return Domain(low, high, frozenset(traits))


_COUNT, _SIZE = _with("whole", low=0, high=7), _with("whole", low=1, high=4)
_POSITIVE, _UNIT = Domain(0.05), Domain(-0.95, 0.95)
_MASK = _with("whole", "mask", low=0, high=1)

_DEMANDS: dict[str, dict[int, Domain]] = {
    "log log1p sqrt rsqrt lgamma digamma": {0: _POSITIVE},
    "asin acos atanh erfinv": {0: _UNIT},
    "divide floordiv floormod fmod": {1: _with("nonzero")},
    "left_shift right_shift": {1: _COUNT},
    "igamma igammac": {0: _POSITIVE, 1: _POSITIVE},
    "xlogy xlog1py": {1: _POSITIVE},
    "broadcast_to tile resize": {1: _SIZE},
    "random_uniform random_normal truncated_normal": {0: _SIZE},
    "sequence_get sequence_set": {1: _with("whole", low=0, high=1)},
    "decode_image decode_image_stream": {0: _with("image")},
    "fake_quantize": {1: Domain(-2, -0.05), 2: _POSITIVE},
    "reciprocal": {0: _with("nonzero")},
    "acosh": {0: Domain(1.05)},
    "zeta": {0: Domain(1.05), 1: _POSITIVE},
    "polygamma": {0: _SIZE, 1: _POSITIVE},
    "betainc": {0: _POSITIVE, 1: _POSITIVE, 2: Domain(0.05, 0.95)},
    "batchnorm": {2: _POSITIVE},
    "pad": {1: _with("whole", low=0, high=2)},
    "range": {1: Domain(1, 7), 2: Domain(1, 2)},
    "strided_slice": {3: _with("whole", low=1, high=2)},
    "onehot": {1: _SIZE},
    "searchsorted": {0: _with("sorted")},
    "segment_reduce": {1: _with("whole", "sorted", low=0, high=2), 2: Domain(3, 5)},
    # TensorFlow leaves the order of equal scores open.
    "non_max_suppression": {1: _with("distinct"), 2: _SIZE, 3: Domain(0.05, 0.95)},
    "crop_and_resize": {1: Domain(0, 1), 2: Domain(0, 0), 3: _SIZE},
    "string_to_number": {0: _with("number")},
    "decode_wav": {0: _with("sound")},
}
"""For the ops that a key lists, the domain of each input by position."""
_BY_POSITION = {name: row for names, row in _DEMANDS.items() for name in names.split()}
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equals", "not_equals"}
_KEEP_FIRST_INPUT = {
    *("reshape", "expand_dims", "squeeze", "transpose", "broadcast_to", "tile", "strided_slice"),
    *("gather", "gather_nd", "cast", "identity", "ensure_shape", "stop_gradient"),
    *("sequence_unstack", "sequence_get", "optional_value"),
}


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
        if node.op.name == "parse_example":
            features = tuple((f, found.get(f.values, Domain())) for f in features_of(node, graph))
            demands = [(node.inputs[0], replace(_with("record"), features=features))]
        for value, domain in demands:
            found[value] = found.get(value, domain) & domain


def _inherited(node: Node, found: dict[Value, Domain]) -> Iterator[tuple[Value, Domain]]:
    """What the readers of a node's results, or the nodes inside it, ask of its inputs."""
    if node.subgraphs:
        for region in node.regions:
            pairs = zip(region.arguments(node.inputs), region.graph.inputs, strict=True)
            yield from ((outer, found[inner]) for outer, inner in pairs if inner in found)
    elif node.outputs and (domain := found.get(node.outputs[0])) and node.op.name != "shape_of":
        if node.op.name in _KEEP_FIRST_INPUT:
            yield node.inputs[0], domain
        elif node.op.name == "concat":
            yield from ((part, replace(domain, product=None)) for part in node.inputs)
        elif node.op.name == "scatter_nd":
            yield node.inputs[2], replace(domain, product=None)
        elif (index := _wrapped_index(node)) is not None:
            yield index, domain
        elif node.op.name == "searchsorted" or node.op.name in COMPARISONS:
            return  # any operands give a valid result
        elif "whole" in domain.traits and "mask" not in domain.traits:
            # An index is computed from these. Small counts are the likeliest to keep it valid.
            yield from ((value, _COUNT) for value in node.inputs if _is_discrete(value))
        elif "distinct" in domain.traits:
            yield from ((value, _with("distinct")) for value in node.inputs)


def _wrapped_index(node: Node) -> Value | None:
    """`i`, if `node` is `select(i < 0, i + size, i)`."""
    if node.op.name == "select" and (test := node.inputs[0].node) and test.op.name == "less":
        return node.inputs[2] if test.inputs[0] is node.inputs[2] else None
    return None


def _demanded(node: Node) -> Iterator[tuple[Value, Domain]]:
    inputs, attrs = node.inputs, node.attrs
    for position, domain in _BY_POSITION.get(node.op.name, {}).items():
        yield from ((value, domain) for value in inputs[position : position + 1])
    match node.op.name:
        case "gather" | "gather_elements":
            yield inputs[1], _index(_size(inputs[0], attrs.get("axis", 0)))
        case "gather_nd" | "scatter_nd":
            first, depth = attrs.get("batch_dims", 0), _size(inputs[1], -1) or 1
            domain = _index(min(_size(inputs[0], first + i) or 2 for i in range(depth)))
            # Which of two updates to one place wins is left open by the frameworks.
            yield inputs[1], domain & _with("distinct") if len(inputs) > 2 else domain
        case "onehot" if inputs[1].known is not None:
            yield inputs[0], _index(inputs[1].known.item())
        case "top_k":
            yield inputs[1], _length(_size(inputs[0], attrs.get("axis", -1)))
        case "reverse_sequence":
            yield inputs[1], _length(_size(inputs[0], attrs.get("axis", 1)))
        case "rnn" | "gru" | "lstm":
            yield inputs[-1], _length(_size(inputs[0], 0))
        case "reshape" if size := static_size(inputs[0].shape):
            yield inputs[1], Domain(1, size, frozenset(["whole"]), size)
        case "reshape":
            yield inputs[1], _SIZE
        case "pow" if is_integer(inputs[1].dtype):
            yield inputs[1], Domain(0, 3)
        case "pow" if inputs[1].known is None or (inputs[1].known % 1).any():
            yield inputs[0], _POSITIVE
        case "subtract" if inputs[0].known is not None and (inputs[0].known == 1).all():
            origin = inputs[1]
            while origin.node and origin.node.op.name in _KEEP_FIRST_INPUT:
                origin = origin.node.inputs[0]
            if _is_discrete(origin):
                yield origin, _MASK
        case "cast" if node.outputs[0].dtype == BOOL and _is_discrete(inputs[0]):
            yield inputs[0], _MASK
        case "cast" if node.outputs[0].dtype.kind == "u" and not _is_discrete(inputs[0]):
            yield inputs[0], Domain(0)  # a negative float has no defined unsigned value
        case "late_bound":
            for name, value in zip(reversed(attrs["late"]), reversed(inputs), strict=False):
                if name in ("axis", "axes", "perm"):
                    yield value, _index(inputs[0].rank or 1) & _with("distinct")
                elif _is_discrete(value):
                    yield value, _SIZE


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
