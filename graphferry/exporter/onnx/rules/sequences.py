"""Sequences. ONNX's have no unwritten places, so an empty tensor of a peculiar shape marks one."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.lists import WITHOUT_HOLES
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.shared_forms import blank_shape
from graphferry.exporter.targets import Site
from graphferry.graph import SequenceType, Shape, TensorType, Value
from graphferry.graph.dtypes import INT64, DType, zeros

_HOLE_SHAPE = (0, 2**31 - 1)

to_onnx.rows(node, {ops.sequence_length: "SequenceLength"})


def _index(index: Value) -> Value:
    return ops.cast(ops.scalar(index), INT64)


def _loose(items: Value) -> SequenceType:
    return SequenceType(TensorType(ops.element_type(items).dtype))


def _at(items: Value, index: Value) -> Value:
    return node("SequenceAt", items, _index(index), result=_loose(items).element)


def _appended(items: Value, x: Any, like: Value) -> Value:
    return node("SequenceInsert", items, x, result=like)


def _is_hole(x: Value) -> Value:
    return ops.equal(ops.size_of(x), 0) & ops.equal(ops.reduce_sum(ops.shape_of(x)), _HOLE_SHAPE[1])


def _filler(items: Value, fallback: Value, shape: Shape) -> Value:
    """Zeros shaped like the first element that was written."""
    zero, count = ops.zero(ops.element_type(items).dtype), ops.sequence_length(items)
    if shape is not None and None not in shape:
        return ops.broadcast_to(zero, shape)

    def is_skipped(i: Value) -> Value:
        return ops.cond(i < count, lambda: [_is_hole(_at(items, i))], lambda: [False])[0]

    (first,) = ops.while_loop(is_skipped, lambda i: [i + 1], [0])
    (sizes,) = ops.cond(
        first < count,
        lambda: [ops.shape_of(_at(items, first))],
        lambda: [blank_shape(fallback, shape)],
    )
    return ops.broadcast_to(zero, sizes)


def _filled(items: Value, fallback: Value, shape: Shape) -> Value:
    filler = _filler(items, fallback, shape)

    def copy(i: Value, copied: Value) -> list[Value]:
        x = _at(items, i)
        return [_appended(copied, ops.cond(_is_hole(x), lambda: [filler], lambda: [x])[0], items)]

    empty = node("SequenceEmpty", dtype=filler.dtype, result=items)
    return ops.repeat(ops.sequence_length(items), copy, [empty])[0]


def holes_as_zeros(items: Value) -> Value:
    """For a sequence that leaves the model, where the marks would mean nothing."""
    return _filled(items, ops.constant(-1), ops.element_type(items).shape)


@to_onnx(ops.sequence_empty)
def empty(*, dtype: DType, shape: Shape, site: Site) -> Value:
    return node("SequenceEmpty", dtype=dtype, result=site.result)


@to_onnx(ops.sequence_resize)
def resize(items: Value, count: Value) -> Value:
    hole = zeros(_HOLE_SHAPE, ops.element_type(items).dtype)
    missing = _index(count) - ops.sequence_length(items)
    (grown,) = ops.repeat(missing, lambda i, s: [_appended(s, hole, items)], [items])
    return ops.repeat(-missing, lambda i, s: [node("SequenceErase", s, result=items)], [grown])[0]


@to_onnx(ops.sequence_insert)
def insert(items: Value, index: Value, x: Value, *, site: Site) -> Value:
    return node("SequenceInsert", items, x, _index(index), result=site.result)


@to_onnx(ops.sequence_erase)
def erase(items: Value, index: Value, *, site: Site) -> Value:
    return node("SequenceErase", items, _index(index), result=site.result)


@to_onnx(ops.sequence_set)
def set_item(items: Value, index: Value, x: Value, *, site: Site) -> Value:
    return insert(erase(items, index, site=site), index, x, site=site)


@to_onnx(ops.sequence_unstack)
def unstack(x: Value, *, site: Site) -> Value:
    """By a loop, since SplitToSequence has few dtypes in onnxruntime."""
    return ops.repeat(
        ops.size_of(x, 0),
        lambda i, items: [node("SequenceInsert", items, ops.gather(x, i), result=site.result)],
        [node("SequenceEmpty", dtype=x.dtype, result=site.result)],
    )[0]


@to_onnx(ops.sequence_get)
def get(items: Value, index: Value, fallback: Value, dtype: DType, shape: Shape) -> Value:
    x = _at(items, index)
    return ops.cond(_is_hole(x), lambda: [_filler(items, fallback, shape)], lambda: [x])[0]


@to_onnx(ops.sequence_stack)
def stack(items: Value, fallback: Value, dtype: DType, shape: Shape, *, site: Site) -> Value:
    return stack_written(_filled(items, fallback, shape), fallback, dtype, shape, site=site)


@to_onnx(ops.sequence_concat)
def concat(
    items: Value, fallback: Value, axis: int, dtype: DType, shape: Shape, *, site: Site
) -> Value:
    return concat_written(_filled(items, fallback, shape), fallback, axis, dtype, shape, site=site)


@to_onnx(WITHOUT_HOLES[ops.sequence_get])
def get_written(
    items: Value, index: Value, fallback: Value, *, site: Site, **element: Any
) -> Value:
    return node("SequenceAt", items, _index(index), result=site.result)


@to_onnx(WITHOUT_HOLES[ops.sequence_stack])
def stack_written(
    items: Value, fallback: Value, dtype: DType, shape: Shape, *, site: Site
) -> Value:
    def nothing() -> list[Value]:
        sizes = ops.concat(ops.integers([0]), blank_shape(fallback, shape))
        return [ops.broadcast_to(ops.zero(dtype), sizes)]

    return ops.cond(
        ops.sequence_length(items) > 0,
        lambda: [node("ConcatFromSequence", items, axis=0, new_axis=1, result=site.result)],
        nothing,
    )[0]


@to_onnx(WITHOUT_HOLES[ops.sequence_concat])
def concat_written(
    items: Value, fallback: Value, axis: int, dtype: DType, shape: Shape, *, site: Site
) -> Value:
    def nothing() -> list[Value]:
        sizes = blank_shape(fallback, shape)
        axes = ops.arange(0, ops.size_of(sizes), 1)
        is_joined = ops.equal(axes, axis) | ops.equal(axes - ops.size_of(sizes), axis)
        return [ops.broadcast_to(ops.zero(dtype), ops.select(is_joined, 0, sizes))]

    return ops.cond(
        ops.sequence_length(items) > 0,
        lambda: [node("ConcatFromSequence", items, axis=axis, result=site.result)],
        nothing,
    )[0]
