"""A schedule with memory of its own, which one thread at a time can run on any shapes that fit it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import at_node, restated
from graphferry.graph import Graph, Node
from graphferry.graph.dtypes import Array, DType
from graphferry.runtime.memory import Derived, Memory, Place
from graphferry.runtime.numpy_backend import (  # noqa: F401  (each registers its emitters)
    control,
    layers,
    tensors,
    transformers,
)
from graphferry.runtime.numpy_backend.binder import Binder
from graphferry.runtime.numpy_backend.calls import UFUNC_BUFFER
from graphferry.runtime.numpy_backend.threads import ThreadChoice, blas_limit
from graphferry.runtime.schedule.sizes import Sizes
from graphferry.runtime.schedule.steps import Buffer, Schedule, Step, View, walk

MOST_SHAPES = 16


@dataclass(eq=False)
class Compiled:
    """What the plans of one schedule share."""

    graph: Graph
    schedule: Schedule
    steps: Sequence[Step]
    """Those of the schedule, with each run of native steps joined into one."""
    threads: ThreadChoice
    borrowed: Collection[Buffer]
    """The inputs and outputs that native code reads and writes in the caller's arrays."""
    derived: Derived


class _Binding(NamedTuple):
    stores: list[Callable[[Any], None]]
    allocations: list[Callable[[], None]]
    run: Callable[[], None]
    results: list[Callable[[], Any]]


class Plan:
    def __init__(self, compiled: Compiled, binder: Callable[..., Binder] = Binder) -> None:
        self._compiled, self._binder = compiled, binder
        self.memory = Memory(compiled.schedule, compiled.derived)
        self._bindings: dict[Sizes, _Binding] = {}
        self._arrays: dict[int, Array] = {}
        """By slot, the caller's arrays in the current run."""

    def __call__(self, sizes: Sizes, args: Sequence[Any]) -> list[Any]:
        """The results, which share no memory with `args` or with the plan."""
        try:
            stores, allocations, run, results = self._bindings.get(sizes) or self._bind(sizes)
            for store, arg in zip(stores, args, strict=False):
                store(arg)
            for allocate in allocations:
                allocate()
            run()
            arrays = [result() for result in results]
        except MemoryError as error:
            node = _largest_writer(self._compiled.schedule, sizes)
            raise (at_node(*node.origin, error) if node else restated("a run", error)) from error
        self._arrays.clear()
        return arrays

    def _bind(self, sizes: Sizes) -> _Binding:
        compiled, memory = self._compiled, self.memory
        if memory.reserve(sizes):
            self._bindings.clear()
        elif len(self._bindings) >= MOST_SHAPES:
            del self._bindings[next(iter(self._bindings))]
        binder = self._binder(memory, sizes, threads := compiled.threads(sizes))
        calls = binder.block(compiled.steps)
        run: Callable[[], None] = partial(_run, calls.__call__, threads.blas, memory.size > 2**16)
        if [step.kernel for step in compiled.steps] == ["native"]:
            (run,) = calls.calls
        binding = _Binding([], [], run, [])
        lend = partial(_lend, memory.addresses, self._arrays)
        for x in compiled.schedule.inputs:
            if isinstance(x, View) and x.buffer in compiled.borrowed:
                binding.stores.append(partial(lend, x.buffer.slot))
            else:
                place = binder.place(x)
                binding.stores.append(
                    place.store if place.is_cell else partial(place.data.__setitem__, ...)
                )
        for y in compiled.schedule.outputs:
            if isinstance(y, View) and y.buffer in compiled.borrowed:
                slot = y.buffer.slot
                binding.allocations.append(partial(_allocate, lend, slot, sizes(y.shape), y.dtype))
                binding.results.append(partial(self._arrays.get, slot))
            else:
                place = binder.place(y)
                binding.results.append(
                    partial(_contents, place) if place.is_cell else place.data.copy
                )
        self._bindings[sizes] = binding
        return binding


def _largest_writer(schedule: Schedule, sizes: Sizes) -> Node | None:
    def written(step: Step) -> int:
        return sum(sizes(y.buffer.size) for y in step.writes if isinstance(y, View))

    return max(walk(schedule.steps), key=written).node if schedule.steps else None


def _lend(addresses: Array, arrays: dict[int, Array], slot: int, array: Array) -> None:
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    arrays[slot], addresses[1 + slot] = array, array.ctypes.data


def _allocate(lend: Callable[..., None], slot: int, shape: Sequence[int], dtype: DType) -> None:
    lend(slot, np.empty(shape, dtype))


@np.errstate(all="ignore")
def _run(calls: Callable[[], None], blas_threads: int | None, is_large: bool) -> None:
    if is_large:
        np.setbufsize(UFUNC_BUFFER)  # until the error state is restored
    if blas_threads is None:
        calls()
        return
    with blas_limit(blas_threads):
        calls()


def _contents(cell: Place) -> Any:
    return _copied(cell.data)


def _copied(result: Any) -> Any:
    if isinstance(result, list):
        return [_copied(item) for item in result]
    return None if result is None else result.copy()
