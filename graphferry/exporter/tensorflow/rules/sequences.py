"""Sequences as TensorLists, optionals and assertions.

A list's own element shape is left open, unless a scan fills it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.targets import Site, made_by
from graphferry.exporter.tensorflow.nodes import exports, node, stored_as
from graphferry.exporter.tensorflow.rules.shapes import scalar32, vector
from graphferry.graph import SequenceType, Shape, TensorType, Value, constant
from graphferry.graph.dtypes import INT32, INT64, DType
from graphferry.ops.scans import scan_by_lists

_OPEN = constant(-1, INT32)

exports.rows(node, {ops.optional_has_value: "OptionalHasValue"})


@exports(ops.check)
def check(condition: Value, *details: Value, message: str) -> Value:
    holds = condition if condition.rank == 0 else ops.reduce_all(condition)
    node("Assert", holds, [message, *details])
    return constant(True)


@exports(ops.sequence_empty)
def empty(dtype: DType, shape: Shape, *, site: Site) -> Value:
    return node("EmptyTensorList", _OPEN, _OPEN, element_dtype=dtype, result=site.result)


@exports(ops.sequence_length)
def length(items: Value) -> Value:
    return ops.cast(node("TensorListLength", items, result=TensorType(INT32, ())), INT64)


@exports(ops.sequence_resize)
def resize(items: Value, count: Value, *, site: Site) -> Value:
    return node("TensorListResize", items, scalar32(count), result=site.result)


@exports(ops.scan_op)
def scan(count: Value, *inputs: Value, **attrs: Any) -> Sequence[Value]:
    """With lists whose elements have a shape from the start, which the TFLite converter needs."""
    state, sliced = inputs[: attrs["carried"]], inputs[attrs["carried"] :][: attrs["sliced"]]
    tensors = [(x, 0) for x in state if isinstance(x.type, TensorType)] + [(x, 1) for x in sliced]

    def likely_size(axis: int) -> Value | int:
        """That of the first state or row in which it is open too. TensorFlow does not rely on it."""
        found = (x for x in tensors if (x[0].shape or ())[x[1] + axis :][:1] == (None,))
        return next((ops.size_of(x, skipped + axis) for x, skipped in found), 1)

    def blank(length: Value, row: Value) -> Value:
        if row.shape is None:
            return ops.sequence_resize(ops.sequence_empty(dtype=row.dtype), length)
        result = SequenceType(TensorType(row.dtype, row.shape))
        if None not in row.shape:
            inputs = constant(row.shape, INT32), scalar32(length)
            return node("TensorListReserve", *inputs, element_dtype=row.dtype, result=result)
        sizes = [likely_size(axis) if n is None else n for axis, n in enumerate(row.shape)]
        zeros = ops.broadcast_to(ops.zero(row.dtype), [length, *sizes])
        loose = constant([-1 if n is None else n for n in row.shape], INT32)
        return node("TensorListFromTensor", zeros, loose, result=result)

    return scan_by_lists(blank, count, *inputs, **attrs)


@exports(ops.sequence_set)
def set_item(items: Value, index: Value, x: Value, *, site: Site) -> Value:
    return node("TensorListSetItem", items, scalar32(index), x, result=site.result)


@exports(ops.sequence_unstack)
def unstack(x: Value, *, site: Site) -> Value:
    return node("TensorListFromTensor", x, _OPEN, result=site.result)


def _is_length_of(items: Value, index: Value) -> bool:
    maker = (cast := made_by(index, "Cast")) and made_by(cast.inputs[0], "TensorListLength")
    return maker is not None and maker.inputs[0] is items


def _moved(source: Value, target: Value, start: Value, count: Value, offset: int) -> Value:
    """`target`, with `count` elements of `source`, from `start` on, written `offset` further."""

    def step(i: Value, items: Value) -> list[Value]:
        return [
            ops.sequence_set(items, start + i + offset, ops.sequence_get(source, start + i, -1))
        ]

    return ops.repeat(count, step, [target])[0]


@exports(ops.sequence_insert)
def insert(items: Value, index: Value, x: Value, *, site: Site) -> Value:
    if _is_length_of(items, index):
        return node("TensorListPushBack", items, x, result=site.result)
    index, count = ops.cast(scalar32(index), INT64), ops.sequence_length(items)
    longer = ops.sequence_set(ops.sequence_resize(items, count + 1), index, x)
    return _moved(items, longer, index, count - index, 1)


@exports(ops.sequence_erase)
def erase(items: Value, index: Value) -> Value:
    index, count = ops.cast(scalar32(index), INT64), ops.sequence_length(items)
    ops.check((index >= 0) & (index < count), message="an index is out of range")
    return _moved(items, ops.sequence_resize(items, count - 1), index + 1, count - index - 1, -1)


def _element_shape(fallback: Value, shape: Shape) -> Value:
    """The shape of an element that was never written, with -1 for what is not known."""
    if shape is None:
        return ops.cast(fallback, INT32)
    sizes = constant([-1 if size is None else size for size in shape], INT32)
    if None in shape and fallback.shape == sizes.shape:
        return ops.select(sizes < 0, ops.cast(fallback, INT32), sizes)
    return sizes


@exports(ops.sequence_get)
def get_item(items: Value, index: Value, fallback: Value, dtype: DType, shape: Shape) -> Value:
    sizes = _element_shape(fallback, shape)
    return node("TensorListGetItem", items, scalar32(index), sizes, element_dtype=dtype)


def _binding_shape(items: Value, fallback: Value, shape: Shape) -> Value:
    """TensorFlow holds written elements to this too, so zeros that only fill in are left open."""
    sizes = _element_shape(fallback, shape)
    if sizes.is_constant and sizes.known.all():
        return sizes
    return ops.select(ops.equal(sizes, 0) & (ops.sequence_length(items) > 0), -1, sizes)


@exports(ops.sequence_stack)
def stack(items: Value, fallback: Value, dtype: DType, shape: Shape) -> Value:
    return node(
        "TensorListStack", items, _binding_shape(items, fallback, shape), element_dtype=dtype
    )


@exports(ops.sequence_concat)
def concat(items: Value, fallback: Value, axis: int, dtype: DType, shape: Shape) -> Value:
    sizes = _binding_shape(items, fallback, shape)
    if axis == 0:
        return node("TensorListConcatV2", items, sizes, vector([]), element_dtype=dtype)[0]

    def leading(i: Value) -> Value:
        return ops.move_axis(ops.sequence_get(items, i, fallback, shape=shape), axis, 0)

    moved = ops.tabulate(ops.sequence_length(items), leading, dtype)
    if fallback.rank == 1 and shape is not None:
        order = [axis % len(shape), *(a for a in range(len(shape)) if a != axis % len(shape))]
        fallback = ops.gather(fallback, order)
    return ops.move_axis(ops.sequence_concat(moved, fallback), 0, axis)


@exports(ops.optional_empty)
def optional_empty(dtype: DType, shape: Shape, sequence: bool, *, site: Site) -> Value:
    return node("OptionalNone", result=site.result)


@exports(ops.optional_of)
def optional_of(x: Value, *, site: Site) -> Value:
    return node("OptionalFromValue", [x], result=site.result)


@exports(ops.optional_value)
def optional_value(x: Value, *, site: Site) -> Value:
    type = site.result
    shape = type.shape if isinstance(type, TensorType) else ()
    attrs = {"output_types": [stored_as(type)], "output_shapes": [shape]}
    return node("OptionalGetValue", x, result=type, **attrs)
