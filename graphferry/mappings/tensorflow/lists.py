"""TensorFlow 2's TensorLists, which are values, and TensorFlow 1's TensorArrays, which are resources."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import SequenceType, Shape, Value
from graphferry.graph.dtypes import INT32, INT64, STRING, DType
from graphferry.graph.types import merge_shapes
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.state import Site, Slot


def _partial_shape(shape: Value) -> Shape:
    """What a shape tensor tells at import. -1 is an unknown size or, alone, an unknown rank."""
    entries = shape.entries() if shape.rank == 1 else None
    return entries and tuple(None if size is None or size < 0 else size for size in entries)


def _counts_from_zero(indices: Value) -> bool:
    if indices.known is not None:
        return bool(indices.known.tolist() == list(range(indices.known.size)))
    counted = indices.made_by(ops.arange)
    return counted is not None and [counted.inputs[i].entries() for i in (0, 2)] == [(0,), (1,)]


def _grown(items: Value, length: Value) -> Value:
    return ops.sequence_resize(
        items, ops.maximum(ops.sequence_length(items), ops.cast(length, INT64))
    )


def _gathered(items: Value, indices: Value, fallback: Any, shape: Shape) -> Value:
    count = ops.size_of(indices)
    if _counts_from_zero(indices):
        ops.check(count <= ops.sequence_length(items), message="an index is out of range")
        picked = ops.sequence_resize(items, count)
    else:
        dtype = ops.element_type(items).dtype
        picked = ops.tabulate(
            count, lambda i: ops.sequence_get(items, indices[i], fallback, shape=shape), dtype
        )
    return _with_length(
        ops.sequence_stack(picked, fallback, shape=shape), (count.entries() or ())[0]
    )


def _with_length(stacked: Value, length: int | None) -> Value:
    return (
        stacked
        if stacked.shape is None
        else ops.ensure_shape(stacked, (length, *stacked.shape[1:]))
    )


def _scattered(items: Value, indices: Value, x: Value, grows: bool) -> Value:
    count, length = ops.size_of(indices), ops.sequence_length(items)
    ops.check(ops.equal(count, ops.size_of(x, 0)), message="each index needs one slice")
    if _counts_from_zero(indices) and isinstance(items.type, SequenceType) and items.type.blank:
        if not grows:
            ops.check(count <= length, message="an index is out of range")
        return _grown(ops.sequence_unstack(x), length)
    if grows:
        items = _grown(items, ops.reduce_max(ops.maximum(indices, -1)) + 1)
    return ops.repeat(count, lambda i, items: [ops.sequence_set(items, indices[i], x[i])], [items])[
        0
    ]


def _leading_sizes(items: Value, fallback: Any) -> Value:
    sizes = ops.tabulate(
        ops.sequence_length(items),
        lambda i: ops.size_of(ops.sequence_get(items, i, fallback), 0),
        INT64,
    )
    return ops.sequence_stack(sizes, -1)


@tensorflow_op("EmptyTensorList", limits="The maximum length is not enforced.")
def empty_list(shape: Value, most: Value, *, element_dtype: DType | str) -> Value:
    """A variant element is a packed ragged or sparse tensor, which we hold as a string."""
    if isinstance(element_dtype, str) and element_dtype != "variant":
        raise GraphFerryError("a list of resources is not supported")
    dtype = STRING if isinstance(element_dtype, str) else element_dtype
    return ops.sequence_empty(dtype=dtype, shape=_partial_shape(shape))


@tensorflow_op("TensorListReserve")
def reserve(shape: Value, length: Value, *, element_dtype: DType | str) -> Value:
    return ops.sequence_resize(empty_list(shape, length, element_dtype=element_dtype), length)


@tensorflow_op("TensorListFromTensor", op=ops.sequence_unstack)
def from_tensor(x: Value, shape: Value) -> Value:
    element = _partial_shape(shape)
    return ops.sequence_unstack(x if element is None else ops.ensure_shape(x, (None, *element)))


@tensorflow_op("TensorListLength", op=ops.sequence_length)
def length(items: Value) -> Value:
    return ops.cast(ops.sequence_length(items), INT32)


tensorflow_op.renames({"TensorListResize": ops.sequence_resize})
tensorflow_op("TensorListPushBack")(ops.sequence_append)


@tensorflow_op("TensorListPopBack")
def pop_back(items: Value, shape: Value) -> tuple[Value, Value]:
    last = ops.sequence_length(items) - 1
    return ops.sequence_erase(items, last), get_item(items, last, shape)


@tensorflow_op("TensorListGetItem", op=ops.sequence_get)
def get_item(items: Value, index: Value, shape: Value) -> Value:
    return ops.sequence_get(items, index, shape, shape=_partial_shape(shape))


@tensorflow_op("TensorListSetItem", op=ops.sequence_set)
def set_item(items: Value, index: Value, x: Value, *, resize_if_index_out_of_bounds: bool) -> Value:
    return ops.sequence_set(
        _grown(items, index + 1) if resize_if_index_out_of_bounds else items, index, x
    )


@tensorflow_op("TensorListStack", op=ops.sequence_stack)
def stack(items: Value, shape: Value, *, num_elements: int) -> Value:
    stacked = ops.sequence_stack(items, shape, shape=_partial_shape(shape))
    return _with_length(stacked, None if num_elements < 0 else num_elements)


@tensorflow_op("TensorListGather")
def gather(items: Value, indices: Value, shape: Value) -> Value:
    return _gathered(items, indices, shape, _partial_shape(shape))


@tensorflow_op("TensorListScatterIntoExistingList")
def scatter_into(items: Value, x: Value, indices: Value) -> Value:
    return _scattered(items, indices, x, grows=True)


@tensorflow_op("TensorListScatterV2")
def scatter(x: Value, indices: Value, shape: Value, length: Value) -> Value:
    return scatter_into(reserve(shape, ops.maximum(length, 0), element_dtype=x.dtype), x, indices)


@tensorflow_op("TensorListSplit")
def split(x: Value, shape: Value, lengths: Value) -> Value:
    return ops.sequence_split(x, lengths)


@tensorflow_op(
    "TensorListConcatV2", op=ops.sequence_concat, limits="Non-empty leading_dims are refused."
)
def concat(items: Value, shape: Value, leading_sizes: Value) -> tuple[Value, Value]:
    ops.check(ops.equal(ops.size_of(leading_sizes), 0), message="leading_dims is not supported")
    return ops.sequence_concat(items, shape, shape=_partial_shape(shape)), _leading_sizes(
        items, shape
    )


@dataclass(eq=False)
class TensorArray:
    """Its ops also pass a float, the flow, whose only job is to put them in order."""

    slot: Slot
    shape: Shape
    grows: bool


@tensorflow_op(
    "TensorArrayV3", ignores=["clear_after_read", "identical_element_shapes", "tensor_array_name"]
)
def new_array(
    length: Value, *, dtype: DType, element_shape: Shape, dynamic_size: bool, site: Site
) -> tuple[TensorArray, Value]:
    slot = site.store.slot(site.name)
    slot.write(ops.sequence_resize(ops.sequence_empty(dtype=dtype, shape=element_shape), length))
    return TensorArray(slot, element_shape, dynamic_size), ops.constant(0.0)


@tensorflow_op("TensorArrayV2", "TensorArray", ignores=["clear_after_read", "tensor_array_name"])
def new_array_without_flow(
    length: Value, *, dtype: DType, element_shape: Shape, dynamic_size: bool, site: Site
) -> TensorArray:
    return new_array(
        length, dtype=dtype, element_shape=element_shape, dynamic_size=dynamic_size, site=site
    )[0]


@tensorflow_op("TensorArrayCloseV3", "TensorArrayCloseV2", "TensorArrayClose")
def close_array(array: TensorArray) -> None:
    return None


@tensorflow_op("TensorArraySizeV3", "TensorArraySizeV2", "TensorArraySize")
def array_size(array: TensorArray, flow: Value) -> Value:
    return length(array.slot.read())


@tensorflow_op("TensorArrayReadV3", "TensorArrayReadV2", "TensorArrayRead")
def array_read(array: TensorArray, index: Value, flow: Value) -> Value:
    return ops.sequence_get(array.slot.read(), index, -1, shape=array.shape)


@tensorflow_op("TensorArrayWriteV3", "TensorArrayWriteV2", "TensorArrayWrite")
def array_write(array: TensorArray, index: Value, x: Value, flow: Value) -> Value:
    array.slot.write(
        set_item(array.slot.read(), index, x, resize_if_index_out_of_bounds=array.grows)
    )
    return flow


@tensorflow_op("TensorArrayGatherV3", "TensorArrayGatherV2", "TensorArrayGather")
def array_gather(array: TensorArray, indices: Value, flow: Value, *, element_shape: Shape) -> Value:
    return _gathered(array.slot.read(), indices, -1, merge_shapes(array.shape, element_shape))


@tensorflow_op("TensorArrayScatterV3", "TensorArrayScatterV2", "TensorArrayScatter")
def array_scatter(array: TensorArray, indices: Value, x: Value, flow: Value) -> Value:
    array.slot.write(_scattered(array.slot.read(), indices, x, array.grows))
    return flow


@tensorflow_op("TensorArrayConcatV3", "TensorArrayConcatV2", "TensorArrayConcat")
def array_concat(
    array: TensorArray, flow: Value, *, element_shape_except0: Shape
) -> tuple[Value, Value]:
    shape = None if element_shape_except0 is None else (None, *element_shape_except0)
    items = array.slot.read()
    return ops.sequence_concat(items, -1, shape=shape), _leading_sizes(items, -1)


@tensorflow_op("TensorArraySplitV3", "TensorArraySplitV2", "TensorArraySplit")
def array_split(array: TensorArray, x: Value, lengths: Value, flow: Value) -> Value:
    count, reserved = ops.size_of(lengths), ops.sequence_length(array.slot.read())
    fits = reserved <= count if array.grows else ops.equal(reserved, count)
    ops.check(fits, message="the array must have one place for each length")
    array.slot.write(ops.sequence_split(x, lengths))
    return flow


@tensorflow_op("TensorListScatter")
def scatter_v1(x: Value, indices: Value, shape: Value) -> Value:
    return scatter(x, indices, shape, ops.constant(0, INT32))


@tensorflow_op("TensorListElementShape", limits="Sizes that are not known at import are -1.")
def element_shape(items: Value, *, shape_type: DType) -> Value:
    shape = ops.element_type(items).shape
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return ops.constant(sizes, shape_type)
