"""A run of native steps as a table of words, which one call executes without the GIL.

An entry is `kernel, length, nanoseconds, *arguments`. Two kinds are followed by their blocks:

    _LOOP, length, steps, is_reversed, slot and offset of the counter
    _BRANCH, length, length up to the second branch, 0, slot and offset of the predicate
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from graphferry.errors import at_node
from graphferry.graph.dtypes import INT64, Array
from graphferry.limits import LimitExceeded
from graphferry.ops.loop_limits import count_iterations
from graphferry.runtime.memory import Memory
from graphferry.runtime.native.code import POINTER, WORD, Code, Number, Pointer
from graphferry.runtime.native.commands import flattened
from graphferry.runtime.native.library import address_of
from graphferry.runtime.native.pool import POOL, is_worth_waking, run_shared
from graphferry.runtime.native.target import Target, host
from graphferry.runtime.numpy_backend.binder import Binder, emits
from graphferry.runtime.schedule.sizes import Extent, Sizes, SizeVector
from graphferry.runtime.schedule.steps import Step, View

_LOOP, _BRANCH = 0, 1
_HEADER, _BLOCK_HEADER = 4, 6
"""A table begins with its length, the addresses of the slots and of the pool, and its threads."""


class Table:
    def __init__(self, steps: Sequence[Step], target: Target, threads: int) -> None:
        self.threads, self._target = threads, target
        self.steps_at: dict[int, Step] = {}
        self.loops = [(step, _iterations([step])) for step in steps if step.kernel == "scan"]
        self._words: list[Extent] = [0] * _HEADER
        self._computed: list[tuple[int, View]] = []
        """The places of the addresses of the tensors that are computed from open sizes."""
        self._entries: list[int] = []
        self._repeats: list[Extent] = []
        self._add(steps, 1)
        self._words[0] = len(self._words)
        self._costs_at, self._runs = np.array(self._entries, np.intp) + 2, SizeVector(self._repeats)
        self._vector = SizeVector(self._words)
        del self._words

    def _add(self, steps: Sequence[Step], repeats: Extent) -> None:
        for step in steps:
            start, command = len(self._words), step.command
            self.steps_at[start] = step
            if step.kernel == "if":
                self._words += [_BRANCH, 0, 0, 0]
                self._add_argument(step.reads[0])
                self._add(step.blocks[0], repeats)
                self._words[start + 2] = len(self._words) - start
                self._add(step.blocks[1], repeats)
            elif step.kernel == "scan":
                self._words += [_LOOP, 0, step.attrs["steps"], int(step.attrs["reverse"])]
                self._add_argument(step.writes[0])
                self._add(step.blocks[0], repeats * step.attrs["steps"])
            else:
                kernel = address_of(command.identity, command.write, self._target)
                self._words += [kernel, 0, command.nanoseconds]
                self._entries.append(start)
                self._repeats.append(repeats)
                for arg in flattened(command.args):
                    self._add_argument(arg)
            self._words[start + 1] = len(self._words) - start

    def _add_argument(self, arg: Any) -> None:
        if not isinstance(arg, View):
            self._words.append(
                np.float64(arg).view(INT64).item() if isinstance(arg, float) else arg
            )
            return
        offset, contents = arg.offset * arg.dtype.itemsize, arg.buffer.contents
        if arg.has_symbolic_contents:
            self._computed.append((len(self._words) + 1, View.of(contents, arg.buffer.dtype)))  # type: ignore[arg-type]
        elif contents is not None:
            offset += contents.ctypes.data
        self._words += [1 + arg.buffer.slot, offset]

    def filled(self, memory: Memory, sizes: Sizes) -> tuple[Array, list[Array]]:
        """Its words for these sizes, and the arrays that those refer to."""
        words = self._vector(sizes)
        threads = self.threads if is_worth_waking(words[self._costs_at], self._runs(sizes)) else 1
        words[1:_HEADER] = memory.addresses.ctypes.data, POOL.address, threads
        arrays = [memory.array(view, sizes) for _, view in self._computed]
        for (at, _), array in zip(self._computed, arrays, strict=True):
            words[at] += array.ctypes.data
        return words, arrays


def _iterations(steps: Sequence[Step]) -> Any:
    scans = (step for step in steps if step.kernel == "scan")
    return sum(scan.attrs["steps"] * (1 + _iterations(scan.blocks[0])) for scan in scans)


def write_driver(module: ir.Module, name: str, target: Target) -> None:
    """The function that executes a table. It gives 0, or the position of an entry that failed."""
    code = Code(module, f"{name}_entries", ir.FunctionType(WORD, [POINTER, WORD, WORD]), target)
    code.function.linkage = "internal"
    entries, table = code.function, Pointer(code, code.function.args[0], INT64)
    start, stop = (Number(code, arg, INT64) for arg in entries.args[1:])

    def execute(first: Number, last: Number) -> None:
        status = code.builder.call(entries, [table.value, first.value, last.value])
        with code.when(Number(code, status, INT64) != 0):
            code.builder.ret(status)

    def operand() -> Pointer:
        return code.pointer(code.pointer(table[1])[entry[4]] + entry[5])

    at = code.variable(start)
    with code.repeat(lambda: at.get() < stop):
        entry, end = table + at.get(), at.get() + table[at.get() + 1]
        kind, body = entry[0], at.get() + _BLOCK_HEADER
        with code.when(kind == _LOOP):
            for turn in code.range(0, entry[2]):
                operand()[0] = (entry[3] != 0).select(entry[2] - 1 - turn, turn)
                execute(body, end)
        with code.when(kind == _BRANCH):
            holds, middle = operand().to(bool)[0], at.get() + entry[2]
            execute(holds.select(body, middle), holds.select(middle, end))
        with code.when((kind != _LOOP) & (kind != _BRANCH)):
            job = (
                kind,
                Number(code, code.builder.ptrtoint((entry + 3).value, WORD), INT64),
                table[1],
            )
            with code.when(run_shared(code, code.pointer(table[2]), job, entry[2], table[3]) != 0):
                code.builder.ret(at.get().value)
        at.set(end)
    code.builder.ret(WORD(0))

    code = Code(module, name, ir.FunctionType(WORD, [POINTER]), target)
    table = Pointer(code, code.function.args[0], INT64)
    code.builder.ret(code.builder.call(entries, [table.value, WORD(_HEADER), table[0].value]))


@cache
def _driver() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(
        address_of("driver", write_driver, host())
    )


@emits("native")
def native(binder: Binder, step: Step) -> None:
    table: Table = step.attrs["table"]
    memory, sizes = binder.memory, binder.sizes
    words, arrays = table.filled(memory, sizes)
    threads = words[_HEADER - 1].item()
    loops = [(loop, sizes(iterations)) for loop, iterations in table.loops]
    driver, address, slots = _driver(), ctypes.c_void_p(words.ctypes.data), memory.slots

    def run(*kept_alive: Any) -> None:
        if POOL.threads < threads:
            POOL.grow(threads)
        for loop, iterations in loops:
            try:
                count_iterations(iterations)
            except LimitExceeded as error:
                raise _at_step(loop, error) from error
        if position := driver(address):
            # Gathers are the only kernels that take an index from the data.
            gather = table.steps_at[position]
            shape = list(sizes(gather.reads[0].shape))
            raise _at_step(gather, IndexError(f"an index is out of range for shape {shape}"))

    binder.call(run, words, arrays, slots, memory.addresses)


def _at_step(step: Step, error: Exception) -> Exception:
    assert step.node is not None
    return at_node(*step.node.origin, error)
