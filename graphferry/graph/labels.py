"""Carrying the labels of open sizes, such as "batch", from a node's inputs to its outputs.

A label says that a size equals one of the model's input sizes that bear it. It only describes:
files give one label to sizes that differ at run time, so no result may depend on one. Type rules
never see labels. A rule is called again with a huge stand-in for each, and an output size that
comes back as a stand-in takes its label.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph.core import Graph, Partial, Value
from graphferry.graph.types import STAND_INS, Dim, TensorType, Type, unlabelled

if TYPE_CHECKING:
    from graphferry.graph.op import Op


class Capped(str):
    """The label of `table[:size]`: a labelled size or the table's length, whichever is less.

    Position embeddings are cut like that. Broadcast against the size itself, they keep its label.
    """

    label: str

    @classmethod
    def of(cls, label: str, length: int) -> Capped:
        capped = cls(f"min({label},{length})")
        capped.label = label
        return capped


def with_labels(
    op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], types: Sequence[Type]
) -> Sequence[Type]:
    """The inferred `types` of a node's outputs, with the labels that they are sure to have."""
    tensors = [type for type in types if isinstance(type, TensorType)]
    if len(tensors) == len(types) and not any(None in (type.shape or ()) for type in tensors):
        return types
    labels = list(dict.fromkeys(label for x in inputs for label in _labels_of(x)))
    if not labels:
        return types
    if not all(isinstance(type, TensorType) for type in (*types, *(x.type for x in inputs))) or any(
        isinstance(attr, Graph) for attr in attrs.values()
    ):
        # A list's elements, and a loop's variables, may change their sizes and keep their type.
        return [unlabelled(type) for type in types]
    if op.elementwise:
        return [_relabelled(type, _broadcast(inputs, len(type.shape or ()))) for type in tensors]
    if any(isinstance(n, Capped) and n not in labels for n in tensors[0].dim_names or ()):
        return types
    found = _probed(op, inputs, attrs, labels)
    # Both orders must agree, since a rule may choose the lesser of two sizes.
    is_settled = len(labels) == 1 or op.reduces or not any(map(any, found))
    again = found if is_settled else _probed(op, inputs, attrs, labels[::-1])
    if not len(found) == len(again) == len(tensors):
        return [unlabelled(type) for type in types]
    return [
        _relabelled(type, [m if m == n else None for m, n in zip(first, second, strict=False)])
        for type, first, second in zip(tensors, found, again, strict=True)
    ]


def _labels_of(x: Value) -> list[str]:
    names = getattr(x.type, "dim_names", None) or ()
    return list(filter(None, names if x.partial is None else x.partial.labels.flat))


def _relabelled(type: TensorType, labels: Sequence[str | None]) -> Type:
    if type.shape is None or len(labels) != len(type.shape):
        return unlabelled(type)
    pairs = zip(type.shape, labels, strict=True)
    return TensorType(type.dtype, [label if size is None else size for size, label in pairs])


def _broadcast(inputs: Sequence[Value], rank: int) -> list[str | None]:
    """Any open size may be 1, so a label survives only if no other size is set against it."""
    shapes = [x.tensor.labelled_shape or () for x in inputs]
    labels = []
    for axis in range(-rank, 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        sizes -= {size for size in sizes if isinstance(size, Capped) and size.label in sizes}
        only = sizes.pop() if len(sizes) == 1 else None
        labels.append(only if isinstance(only, str) else None)
    return labels


def _probed(
    op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], labels: Sequence[str]
) -> list[list[str | None]]:
    """For each output and axis, the label whose stand-in the type rule gives there."""
    stand_ins: dict[Any, int] = dict(zip(labels, STAND_INS, strict=False))
    try:
        inferred = op.types(*(_standing_in(x, stand_ins) for x in inputs), **attrs)
    except (GraphFerryError, ArithmeticError, MemoryError, ValueError):
        # The node needs other sizes than these, such as even ones.
        return []
    by_size: dict[Dim, str] = {size: label for label, size in stand_ins.items()}
    types = inferred if isinstance(inferred, tuple) else (inferred,)
    return [[by_size.get(size) for size in type.shape or ()] for type in types]


def _standing_in(x: Value, stand_ins: Mapping[Any, int]) -> Value:
    if x.tensor.dim_names:
        sizes = [stand_ins.get(size, size) for size in x.tensor.labelled_shape or ()]
        return Value(TensorType(x.dtype, sizes), x.maker, x.scope)
    if x.partial is None or not any(x.partial.labels.flat):
        return x
    numbers, mask, labels = x.partial
    filled = [stand_ins.get(*entry) for entry in zip(labels.flat, numbers.flat, strict=True)]
    numbers, mask = np.array(filled, np.int64).reshape(mask.shape), mask | labels.astype(bool)
    if mask.all():
        return Value(x.type, scope=x.scope, known=numbers)
    return Value(x.type, x.maker, x.scope, partial=Partial(numbers, mask, labels))
