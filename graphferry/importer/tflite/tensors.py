"""The tensors of a TFLite subgraph: their types, contents and quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.tflite.schema import Record
from graphferry.formats.tflite.tensors import DTYPE_NAMES, to_array, to_dtype
from graphferry.graph import TensorType
from graphferry.graph.builder import count_expansion
from graphferry.graph.dtypes import FLOAT32, Array, DType, finite_range, is_integer, zeros
from graphferry.limits import check_limit
from graphferry.mappings.tflite.quantization import Quantization

_MOST_AXES = 64


def numbers(vector: Array | None) -> list[int]:
    return [] if vector is None else vector.tolist()


class Tensor:
    def __init__(
        self, name: str, record: Record, data: Array, sibling: Callable[[int], Tensor], ranks: bool
    ) -> None:
        """`ranks` says whether the file marks the tensors that have a rank, as old ones do not."""
        self.name, self.record, self.data, self._sibling = name, record, data, sibling
        if record["shape"] is not None and len(record["shape"]) > _MOST_AXES:
            raise GraphFerryError(f"the tensor {name!r} has more than {_MOST_AXES} axes")
        self.shape = numbers(record["shape"])
        self._has_rank = bool(self.shape or record["has_rank"] or not ranks or len(data))

    @property
    def is_data(self) -> bool:
        """Whether it holds an array, and not a resource or a list."""
        return self.record["type"] in DTYPE_NAMES

    @property
    def is_stored(self) -> bool:
        """An empty constant has no buffer, and nor has a sparse one that is all zeros."""
        elsewhere = self.record["sparsity"] or self.record["external_buffer"]
        return bool(len(self.data) or elsewhere or 0 in self.shape)

    @property
    def dtype(self) -> DType:
        return to_dtype(self.record["type"])

    @property
    def type(self) -> TensorType:
        sizes = numbers(self.record["shape_signature"]) or self.shape
        return TensorType(
            self.dtype, [None if n < 0 else n for n in sizes] if self._has_rank else None
        )

    @cached_property
    def array(self) -> Array:
        """The contents of a constant, or the starting contents of a variable tensor."""
        try:
            if self.record["external_buffer"]:
                raise GraphFerryError("weights in another file are not supported")
            if min(self.shape, default=0) < 0:
                raise GraphFerryError(f"its shape is {self.shape}")
            if len(self.data) and not self.record["sparsity"]:
                array = to_array(self.data, self.dtype, self.shape)
                # It is a copy if it is packed, and any number of tensors can share one buffer.
                if not np.may_share_memory(array, self.data):
                    count_expansion(max(array.nbytes, len(self.data)))
                return array
            size = math.prod(filter(None, self.shape)) * self.dtype.itemsize
            check_limit("constant_bytes", size, "its size")
            count_expansion(size)
            if self.record["sparsity"]:
                return _dense(self.data, self.dtype, self.shape, self.record["sparsity"])
        except GraphFerryError as error:
            error.args = (f"the tensor {self.name!r}: {error}",)
            raise
        if self.dtype == np.int8 and self.quantization and not self.quantization.zero.ndim:
            return np.full(self.shape, self.quantization.zero)
        return zeros(tuple(self.shape), self.dtype)

    @cached_property
    def quantization(self) -> Quantization | None:
        record = self.record["quantization"]
        if not record or not self.is_data or not is_integer(self.dtype):
            return None
        if record["details_type"] == "BlockwiseQuantization" and record["details"]:
            return self._by_blocks(record["details"])
        if record["details_type"] != "NONE":
            raise GraphFerryError(
                f"{self.name!r} has {record['details_type']}, which is not supported"
            )
        scale, axis = record["scale"], record["quantized_dimension"]
        # A scale of 0 means none, except that a constant of zeros is given it.
        if scale is None or not (scale.any() or (scale.size and self.is_stored)):
            return None
        zero = self._levels(np.array(numbers(record["zero_point"]) or [0]))
        if len(scale) == 1:
            return Quantization(scale.reshape(()), zero[0, ...])
        axis = 0 if len(self.shape) == 1 else axis  # Old files give a bias its filter's axis.
        if self.shape[axis:][:1] != [len(scale)] or axis < 0 or len(zero) not in (1, len(scale)):
            raise GraphFerryError(f"the scales of {self.name!r} do not fit its axis {axis}")
        shape = (-1, *[1] * (len(self.shape) - axis - 1))
        is_shared = (zero == zero[0]).all()
        return Quantization(
            scale.reshape(shape), zero[0, ...] if is_shared else zero.reshape(shape)
        )

    def _levels(self, zero: Array) -> Array:
        low, high = finite_range(self.dtype)
        if zero.min() < low or zero.max() > high:
            raise GraphFerryError(f"the zero point of {self.name!r} is outside its dtype's range")
        return zero.astype(self.dtype)

    def _by_blocks(self, details: Record) -> Quantization:
        *others, size = numbers(details["block_shape"]) or [details["block_size"]]
        if size < 1 or not self.shape or set(others) - {1}:
            raise GraphFerryError(f"the blocks of {self.name!r} must lie along its last axis")
        shape = (*self.shape[:-1], -1)
        scale = self._sibling(details["scales"]).array.astype(FLOAT32).reshape(shape)
        if details["zero_points"] < 0:
            return Quantization(scale, np.zeros((), self.dtype), size)
        zero = self._sibling(details["zero_points"]).array.astype(np.int64).reshape(shape)
        return Quantization(scale, self._levels(zero), size)


def _dense(data: Array, dtype: DType, shape: Sequence[int], sparsity: Record) -> Array:
    """Each level of a sparse tensor is an axis, or an axis within a block, and is dense or CSR."""
    order, blocked = numbers(sparsity["traversal_order"]), numbers(sparsity["block_map"])
    levels, rank = sparsity["dim_metadata"] or [], len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise GraphFerryError("its sparse layout does not fit its shape")
    sizes = [*shape, *(levels[order.index(rank + i)]["dense_size"] for i in range(len(blocked)))]
    steps = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for axis, block in zip(blocked, sizes[rank:], strict=True):
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise GraphFerryError("its sparse blocks do not fit its shape")
        steps.append(steps[axis])
        sizes[axis], steps[axis] = sizes[axis] // block, steps[axis] * block
    places = np.zeros(1, np.int64)
    # Each place has an element in the buffer, or an entry among the segments of a later level.
    most = max(4 * len(data), *(len(_indices(level, "array_segments")) for level in levels), 1)
    for axis, level in zip(order, levels, strict=True):
        if not len(places):
            break
        if level["format"] == "DENSE":
            if len(places) * sizes[axis] > most:
                raise GraphFerryError("its sparse layout has more elements than its buffer")
            places = (places[:, None] + np.arange(sizes[axis]) * steps[axis]).reshape(-1)
            continue
        bounds, indices = _indices(level, "array_segments"), _indices(level, "array_indices")
        counts = np.diff(bounds)
        fits = len(counts) == len(places) and counts.sum() == len(indices) and (counts >= 0).all()
        too_many = len(indices) > len(places) * sizes[axis]
        if not fits or too_many or ((indices < 0) | (indices >= sizes[axis])).any():
            raise GraphFerryError("its sparse indices do not fit its shape")
        places = np.repeat(places, counts) + indices * steps[axis]
    dense = zeros((math.prod(shape),), dtype).copy()
    dense[places] = to_array(data, dtype, places.shape)
    return dense.reshape(shape)


def _indices(level: Record, key: str) -> Array:
    values = (level[key] or {}).get("values")
    return np.array(() if values is None else values, np.int64)
