"""`tf.Example` records: what a parser asks of them, and writing them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Node, Op, Value
from graphferry.graph.dtypes import STRING, Array, dtype_name
from graphferry.ops.examples import example_class


class Feature(NamedTuple):
    key: str
    values: Value
    """The parser's result that holds this feature's values, those of all the records in a row."""
    size: int
    """How many values a record has; or, if it is not fixed, what that must be a multiple of."""
    is_fixed: bool
    is_required: bool


def features_of(parser: Node, graph: Graph) -> Iterator[Feature]:
    """The features of a `parse_example` node. The checks on its counts tell their sizes."""
    readers = graph.readers()

    def operand(value: Value, *path: Op) -> Array | None:
        """The constant that the last op of `path` takes, if those ops are applied in turn."""
        for node in readers[value]:
            if node.op is path[0] and node.inputs[0] is value:
                found = operand(node.outputs[0], *path[1:]) if path[1:] else node.inputs[1].known
                if found is not None:
                    return found
        return None

    results = parser.attrs["keys"], parser.outputs[::2], parser.outputs[1::2]
    for key, values, counts in zip(*results, strict=True):
        size, stride = operand(counts, ops.equal), operand(counts, ops.maximum, ops.floor_mod)
        if size is None:
            yield Feature(key, values, 1 if stride is None else int(stride), False, False)
        else:
            has_default = operand(counts, ops.greater_equal, ops.boolean_or)
            yield Feature(key, values, int(size), True, not has_default)


def with_features(records: Array, columns: Mapping[str, tuple[Array, Array]]) -> Array:
    """`records` with features set, each given as `parse_example` returns it: values and counts."""
    examples = [example_class().FromString(record) for record in records.flat]
    for key, (values, counts) in columns.items():
        name = key.encode(errors="surrogateescape")
        parts: Sequence[Array] = np.split(values, np.cumsum(np.maximum(counts, 0)))
        for example, part, count in zip(examples, parts, counts.flat, strict=False):
            if count >= 0:
                entries = example.features.entries
                entry = next((e for e in entries if e.key == name), None) or entries.add(key=name)
                items = getattr(entry.feature, dtype_name(values.dtype))
                items.SetInParent()
                items.value[:] = part.tolist()
    return np.array([each.SerializeToString() for each in examples], STRING).reshape(records.shape)
