"""The memory that one thread runs a schedule in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.graph.dtypes import CACHE_LINE, Array, aligned_bytes
from graphferry.runtime.schedule.sizes import Sizes
from graphferry.runtime.schedule.steps import Cell, Operand, Schedule, Step, View

Derived = MutableMapping[Hashable, Array]
"""Other forms of a model's weights, which all its schedules share."""


def derived(cache: Derived, weights: View, form: Hashable, make: Callable[[], Array]) -> Array:
    """Another form of constant `weights`, made once for as long as something uses it."""
    key = weights.buffer if weights.buffer.constant is None else weights.buffer.constant, form
    if (array := cache.get(key)) is None:
        array = cache[key] = make()
    return array


@dataclass(eq=False, slots=True)
class Place:
    """Where an operand is. A view's `data` is always the same array; a cell's is assigned."""

    data: Any = None
    is_cell: bool = False
    is_reused: bool = False
    """Whether it lies in a slot, which later steps overwrite."""

    def store(self, data: Any) -> None:
        if self.is_cell:
            self.data = data
        else:
            self.data[...] = data

    def lasting(self) -> Any:
        """The contents, in a form that later steps will not overwrite."""
        return self.data.copy() if self.is_reused else self.data


class Scratch:
    """A stack of memory. When it has to grow, what was taken before stays valid."""

    def __init__(self) -> None:
        self.data, self.used = aligned_bytes(0), 0

    def take(self, size: int) -> Array:
        start, self.used = self.used, self.used + size + -size % CACHE_LINE
        if self.used > len(self.data):
            self.data = aligned_bytes(2 * self.used)
        return self.data[start : start + size]


class Memory:
    def __init__(self, schedule: Schedule, derived: Derived) -> None:
        self._schedule, self.derived = schedule, derived
        self._capacities = np.zeros(len(schedule.slots), np.int64)
        self.slots = [aligned_bytes(0) for _ in schedule.slots]
        self.addresses = np.zeros(1 + len(self.slots), np.int64)
        """For native code: zero, which absolute addresses are relative to, and that of each slot."""
        self.fixed_calls: dict[tuple[Step, Hashable], list[Callable[[], Any]]] = {}
        """Those of the steps that are the same for all shapes, for each choice of threads."""
        self._cells: dict[Cell, Place] = {}
        self._scratch: dict[int | None, Scratch] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self.slots)) + sum(len(s.data) for s in self._scratch.values())

    def reserve(self, sizes: Sizes) -> bool:
        """Make the slots large enough, and return whether any has moved."""
        needs = self._schedule.slot_sizes(sizes)
        short = np.flatnonzero(needs > self._capacities)
        for slot in short:
            # A size that has grown, as that of a cache of tokens does, will grow again.
            self._capacities[slot] = max(needs[slot], self._capacities[slot] * 3 // 2)
            self.slots[slot] = aligned_bytes(self._capacities[slot].item())
            self.addresses[1 + slot] = self.slots[slot].ctypes.data
        return bool(short.size)

    def scratch(self, share: int | None) -> Scratch:
        if share not in self._scratch:
            self._scratch[share] = Scratch()
        return self._scratch[share]

    def place(self, operand: Operand, sizes: Sizes) -> Place:
        if isinstance(operand, View):
            return Place(self.array(operand, sizes), is_reused=operand.buffer.contents is None)
        if operand not in self._cells:
            self._cells[operand] = Place(operand.constant, is_cell=True)
        return self._cells[operand]

    def array(self, view: View, sizes: Sizes) -> Array:
        buffer = view.buffer
        data = self.slots[buffer.slot] if buffer.contents is None else buffer.contents
        if data.dtype.hasobject:
            data = np.array(sizes(tuple(data.flat)), buffer.dtype).reshape(data.shape)
        if view.known is not None:
            return data
        if (layout := sizes.layouts.get(view.form)) is None:
            (shape, strides, offset), width = sizes(view.layout), view.dtype.itemsize
            layout = sizes.layouts[view.form] = shape, offset * width, [s * width for s in strides]
        data = data if buffer.contents is None else data.reshape(-1).view(np.uint8)
        return np.ndarray(layout[0], view.dtype, data, layout[1], layout[2])
