"""Constant folding: computing, while a graph is built, the values that need not wait for a run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from graphferry.errors import is_bug
from graphferry.graph.builder import Builder
from graphferry.graph.core import OPS, Graph, Partial, Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, STRING, Array
from graphferry.graph.interpreter import call_kernel
from graphferry.graph.types import TensorType, Type, static_size, tensor_type
from graphferry.limits import check_limit, current_limits

if TYPE_CHECKING:
    from graphferry.graph.op import Op

SMALL = 1024
"""The most elements for which contents are tracked beside a node that stays in the graph."""
_FEWEST_COMPRESSED = 32
"""Fewer elements than this would save less than their cast takes up in a file."""
_NO_LABEL = np.array(None)


@dataclass(slots=True)
class Folded:
    """Either constants that replace a node, or what is known of the outputs of one that stays."""

    constants: tuple[Value, ...] | None = None
    known: Sequence[Array] | None = None
    partial: Partial | None = None

    def annotate(self, outputs: Sequence[Value]) -> None:
        for output, array in zip(outputs, self.known or (), strict=False):
            output.known, output.type = array, TensorType(array.dtype, array.shape)
            if _may_be_sizes(array):
                # Type rules and mappings read such integers freely, to find sizes and axes.
                output.setting()
        if self.partial is not None:
            outputs[0].partial = self.partial


def fold_constants(
    builder: Builder,
    op: Op,
    inputs: Sequence[Value],
    attrs: Mapping[str, Any],
    types: Sequence[Type],
    returns_tuple: bool,
) -> Folded:
    def compute(arrays: Sequence[Any]) -> Sequence[Any]:
        return call_kernel(op, arrays, attrs, types, returns_tuple)

    if builder.eager:
        return Folded(_constants(compute([value.known for value in inputs]), types))
    is_known = all(value.known is not None for value in inputs)
    if is_known:
        _check_expansion(inputs, types)
    try:
        if not is_known:
            return _fold_entries(op, inputs, attrs, types[0])
        if op.is_random or any(isinstance(attr, Graph) for attr in attrs.values()):
            return Folded()
        tensors = [type for type in types if isinstance(type, TensorType)]
        if len(tensors) < len(types):
            return Folded()
        arrays = [value.known for value in inputs]
        if any(type.dtype == STRING for type in tensors) and _has_much_text(arrays):
            return Folded()
        folds = all(v.is_constant and (builder.folds_weights or not v.is_weight) for v in inputs)
        if folds and not stays_compressed(builder, op, inputs, types):
            if _charge_budget(builder, arrays, tensors):
                return Folded(_constants(compute(arrays), types))
        elif all(array.size <= SMALL for array in arrays) and all(map(_is_small, tensors)):
            return Folded(known=compute(arrays))
    except Exception as error:
        # The node may be in a branch that never runs. If it does run, it fails then.
        if is_bug(error):
            raise
    return Folded()


def stays_compressed(
    builder: Builder, op: Op, inputs: Sequence[Value], results: Sequence[Type]
) -> bool:
    """Whether folding `op` would widen quantised or float16 weights, which only a run should do."""
    if builder.decompresses or op not in (OPS["cast"], OPS["gather"]):
        return not builder.decompresses and op is OPS["dequantize"]
    x, y = inputs[0].known, tensor_type(results[0])
    if op is OPS["gather"]:
        # As when each weight picks the scale of its group.
        given = max(x.size + inputs[1].known.size, _FEWEST_COMPRESSED)
        return builder.folds_weights and (static_size(y.shape) or 0) >= 4 * given
    is_widened = x.dtype != BOOL and x.itemsize <= 2 and x.itemsize < y.dtype.itemsize
    return is_widened and _stored_size(x) >= _FEWEST_COMPRESSED


def _may_be_sizes(array: Array) -> bool:
    return array.dtype in (INT32, INT64) and array.shape[1:] in ((), (2,))


def _is_small(type: Type) -> bool:
    size = static_size(type.shape) if isinstance(type, TensorType) else None
    return size is not None and size <= SMALL


def _check_expansion(inputs: Sequence[Value], types: Sequence[Type]) -> None:
    """Refuse a huge tensor made from small constants: every run would have to make it."""
    for type in types:
        if isinstance(type, TensorType) and (size := static_size(type.shape) or 0) > SMALL:
            given = sum(v.known.size for v in inputs if isinstance(v.type, TensorType))
            if size > given:
                check_limit("constant_bytes", size * type.dtype.itemsize, f"its result, {type},")


def _charge_budget(builder: Builder, arrays: Sequence[Array], types: Sequence[TensorType]) -> bool:
    """Charge results of `types` to the budget for folding, and return whether they fit in it."""
    if all(map(_is_small, types)) and all(array.size <= SMALL for array in arrays):
        return True
    if any(a.nbytes > current_limits().folded_bytes and _stored_size(a) < a.size for a in arrays):
        return False
    given, cost = sum(map(_stored_size, arrays)), 0
    for type in types:
        size = static_size(type.shape)
        size = given if size is None else size
        if size > given and size * type.dtype.itemsize > current_limits().folded_bytes:
            return False
        # Rearranging weights is always worth it, however large the model.
        if size > (max(given, SMALL) if builder.folds_weights else SMALL):
            cost += size * type.dtype.itemsize
    if builder.budget.folded + cost > current_limits().folded_total_bytes:
        return False
    builder.budget.folded += cost
    return True


def _has_much_text(arrays: Sequence[Array]) -> bool:
    """Types do not tell the length of a string, which each of a chain of joins can double."""
    strings = (array for array in arrays if array.dtype == STRING)
    return sum(sum(map(len, array.flat)) for array in strings) > current_limits().folded_bytes


def _stored_size(array: Array) -> int:
    """Its elements, less those that broadcasting repeats."""
    return math.prod(size for size, step in zip(array.shape, array.strides, strict=True) if step)


def _constants(results: Sequence[Any], types: Sequence[Type]) -> tuple[Value, ...]:
    values = []
    for result, type in zip(results, types, strict=True):
        if isinstance(type, TensorType):
            result, type = result.view(), TensorType(result.dtype, result.shape)
            result.flags.writeable = False
        values.append(Value(type, known=result))
    return tuple(values)


def _fold_entries(op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], type: Type) -> Folded:
    """Carry the known entries of shape vectors through `op`."""
    if op.partial and (entries := op.partial(*inputs)):
        known = np.array([isinstance(entry, int) for entry in entries])
        every = np.array(entries, object)
        numbers = np.where(known, every, 1).astype(INT64)
        return Folded(partial=Partial(numbers, known, np.where(known, _NO_LABEL, every)))
    carried = range(len(inputs)) if op.elementwise else op.moved(len(inputs))
    if not carried or not isinstance(type, TensorType) or type.dtype.kind not in "ib":
        return Folded()
    if not any(inputs[i].partial or inputs[i].is_constant for i in carried) or not _is_small(type):
        return Folded()
    operands = []
    for position, value in enumerate(inputs):
        if position not in carried:
            if not value.is_constant:
                return Folded()
            operands.append(Partial(value.known, value.known, value.known))
        elif not _is_small(value.type) or value.dtype.kind not in "ib" or None in value.dims:
            # An empty tensor is small even where its other sizes are open.
            return Folded()
        else:
            operands.append(_as_partial(value))
    arrays, masks, names = zip(*operands, strict=True)
    if op.elementwise:
        mask = np.asarray(np.logical_and.reduce(np.broadcast_arrays(*masks)))
        labels = np.broadcast_to(_copied_labels(op, names, type), mask.shape)
    else:
        mask = np.asarray(op.kernel(*masks, **attrs))
        labels = np.asarray(op.kernel(*names, **attrs), object)
    if not mask.any() and not any(labels.flat):
        return Folded()
    result = np.asarray(op.kernel(*arrays, **attrs))
    if mask.all():
        return Folded(_constants([result], [type]))
    return Folded(partial=Partial(result, mask, labels))


def _copied_labels(op: Op, labels: Sequence[Array], type: TensorType) -> Array:
    """Arithmetic loses a label. A cast keeps it, and so does a choice between equal sizes."""
    if op is OPS["cast"] and type.dtype in (INT32, INT64):
        return labels[0]
    if op is OPS["select"]:
        return np.where(labels[1] == labels[2], labels[1], _NO_LABEL)
    return _NO_LABEL


def _as_partial(value: Value) -> Partial:
    if value.partial is not None:
        return value.partial
    shape: Any = value.shape
    numbers = value.known if value.is_constant else np.ones(shape, value.dtype)
    return Partial(numbers, np.full(shape, value.is_constant), np.full(shape, None))
