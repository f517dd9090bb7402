"""What a schedule is made of: buffers, views of them, cells, and steps that read and write those."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from graphferry.graph import Node, Op, TensorType, Type, Value
from graphferry.graph.dtypes import STRING, Array, DType
from graphferry.graph.types import static_size
from graphferry.runtime.schedule.sizes import Extent, Sizes, SizeTable, SizeVector, is_symbolic

Extents = tuple[Extent, ...]
MOST_ELEMENTS = 2**36
"""A larger tensor gets no buffer: its kernel reports it, if it is run, and no offset overflows."""


def fits_buffer(type: Type) -> bool:
    """Whether the type alone says that a value is a non-empty tensor of numbers, and how large."""
    if not isinstance(type, TensorType) or type.dtype == STRING:
        return False
    return 0 < (static_size(type.shape) or 0) <= MOST_ELEMENTS


def may_fit_buffer(type: Type) -> bool:
    """Like `fits_buffer`, but open sizes may follow from those of the inputs."""
    return isinstance(type, TensorType) and type.dtype != STRING and 0 not in (type.shape or ())


@dataclass(eq=False, slots=True)
class Buffer:
    size: Extent
    """In bytes."""
    contents: Array | None = None
    """A constant, or an array of objects for a small tensor that is computed from open sizes."""
    dtype: DType | None = None
    """That of the contents."""
    constant: Value | None = None
    slot: int = -1
    """The memory that it gets, which others have before and after it. Contents need none."""


@dataclass(eq=False, slots=True)
class View:
    """A non-empty tensor in a buffer. The strides and the offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: Extents
    strides: Extents
    offset: Extent = 0
    known: Any = None
    """The buffer's contents, if it is a view of just those."""
    _form: str = field(default="", init=False)

    @classmethod
    def new(cls, dtype: DType, shape: Sequence[Extent]) -> View:
        buffer = Buffer(product(shape) * dtype.itemsize)
        return cls(buffer, dtype, tuple(shape), contiguous_strides(shape))

    @classmethod
    def of(cls, array: Array, dtype: DType | None = None, constant: Value | None = None) -> View:
        """A view of fixed contents. An array of objects needs the `dtype` that it stands for."""
        array, dtype = array if array.flags.aligned else array.copy(), dtype or array.dtype
        strides = tuple(stride // array.itemsize for stride in array.strides)
        buffer = Buffer(array.size * dtype.itemsize, array, dtype, constant)
        return cls(buffer, dtype, array.shape, strides, known=array)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.shape, self.strides, self.offset

    @property
    def form(self) -> str:
        """The same for all views with this layout in bytes, and quick to look up."""
        self._form = self._form or sys.intern(repr((self.layout, self.dtype.itemsize)))
        return self._form

    @property
    def has_symbolic_contents(self) -> bool:
        return self.buffer.contents is not None and self.buffer.contents.dtype.hasobject

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def restrided(self, shape: Sequence[Extent], strides: Sequence[Extent], skip: Any = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def transposed(self, axes: Sequence[int]) -> View:
        """With just these axes, in this order. Any other is held at its first position."""
        return self.restrided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def sliced(self, axis: int, start: Extent, count: Extent, step: Extent = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def broadcast(self, shape: Extents) -> View:
        own = (
            0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True)
        )
        return self.restrided(shape, [0] * (len(shape) - self.ndim) + list(own))

    def reshaped(self, shape: Sequence[Extent]) -> View | None:
        """With another shape of the same size, unless that would need a copy."""
        runs = merged_axes(self.shape, [self.strides])
        strides: list[Extent] = []
        taken: Extent = 1
        for size in reversed(shape):
            if size != 1 and taken == runs[-1][0]:
                taken = 1
                runs.pop()
            strides.append(runs[-1][1][0] * taken)
            taken = taken * size
        return self.restrided(shape, strides[::-1]) if len(runs) == 1 else None


def product(sizes: Sequence[Any]) -> Extent:
    return math.prod(sizes)


def contiguous_strides(shape: Sequence[Extent]) -> Extents:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(shape: Extents, strides: Sequence[Extents]) -> list[tuple[Extent, list[Extent]]]:
    """The fewest loops, and at least one, that go over `shape` with each of `strides` in step."""
    loops: list[tuple[Extent, list[Extent]]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if loops and all(a == b * size for a, b in zip(loops[-1][1], steps, strict=True)):
            size = size * loops.pop()[0]
        loops.append((size, steps))
    return loops or [(1, [1] * len(strides))]


def broadcast_shape(*shapes: Extents) -> Extents | None:
    result: list[Extent] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                return None
    return tuple(result)


@dataclass(eq=False, slots=True)
class Cell:
    """Holds a Python object: a sequence, strings, or a tensor that is empty or sized by the data."""

    constant: Any = None


Operand = View | Cell


@dataclass(eq=False, slots=True)
class Step:
    kernel: Op | str
    """An op on views, or one of the schedule's own steps, such as "copy" or "scan"."""
    reads: tuple[Any, ...]
    writes: tuple[Any, ...]
    node: Node | None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    blocks: tuple[list[Step], ...] = ()
    """The steps of its branches, or of its loop's condition and body."""
    may_overwrite: bool = False
    """Whether it may write over what it reads, given the same layout."""
    command: Any = None
    """How the native back end runs it, if it does."""
    _is_fixed: bool | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.kernel if isinstance(self.kernel, str) else self.kernel.name

    @property
    def views(self) -> list[View]:
        return [x for x in (*self.reads, *self.writes) if isinstance(x, View)]

    def walk(self) -> Iterator[Step]:
        yield self
        for block in self.blocks:
            yield from walk(block)

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same for all input shapes."""
        if self._is_fixed is None:
            self._is_fixed = not any(
                is_symbolic((x.layout, x.buffer.size, *step.attrs.values()))
                or x.has_symbolic_contents
                for step in self.walk()
                for x in step.views
            )
        return self._is_fixed


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from step.walk()


@dataclass(eq=False)
class Schedule:
    inputs: list[Operand]
    steps: list[Step]
    outputs: list[Operand]
    sizes: SizeTable
    slots: list[list[Extent]] = field(default_factory=list)
    """For each slot of memory, the sizes of the buffers that take turns in it."""

    def slot_sizes(self, sizes: Sizes) -> Array:
        vector, starts = self._turns
        return np.maximum.reduceat(vector(sizes), starts)

    @cached_property
    def _turns(self) -> tuple[SizeVector, Array]:
        turns = [slot or [0] for slot in self.slots]
        starts = np.cumsum([0, *map(len, turns)])[:-1]
        return SizeVector([size for slot in turns for size in slot]), starts

    def __str__(self) -> str:
        """For people and tests to read. `m2` is a slot of memory, and `n0` an open size."""
        cells: dict[Cell, str] = {}

        def listed(operands: Sequence[Operand]) -> str:
            return ", ".join(
                _view_text(x) if isinstance(x, View) else cells.setdefault(x, f"cell{len(cells)}")
                for x in operands
            )

        def lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
            for step in steps:
                yield f"{indent}{listed(step.writes)} = {step.name}({listed(step.reads)})"
                for block in step.blocks:
                    yield f"{indent}  block:"
                    yield from lines(block, indent + "    ")

        head, body = f"schedule({listed(self.inputs)}):", list(lines(self.steps, "  "))
        return "\n".join([head, *body, f"  return {listed(self.outputs)}"])


def _view_text(view: View) -> str:
    def joined(sizes: Any) -> str:
        return ",".join(map(str, sizes))

    if (contents := view.buffer.contents) is None:
        place = f"m{view.buffer.slot}"
    else:
        place = f"sizes({joined(contents.flat)})" if view.has_symbolic_contents else "constant"
    skip = "" if str(view.offset) == "0" else f"+{view.offset}"
    axes = zip(view.shape, view.strides, contiguous_strides(view.shape), strict=True)
    is_dense = all(str(size) == "1" or str(a) == str(b) for size, a, b in axes)
    return f"{place}{skip}[{joined(view.shape)}{'' if is_dense else ' by ' + joined(view.strides)}]"
