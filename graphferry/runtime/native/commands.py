"""A command is a call of a kernel, with its sizes as arguments, so that no shape is compiled in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir

from graphferry.graph import Op
from graphferry.graph.dtypes import CACHE_LINE, FLOAT32, INT64, Array, DType
from graphferry.runtime.memory import Derived, derived
from graphferry.runtime.native.code import POINTER, WORD, Code, Number, Pointer, ceil_div
from graphferry.runtime.native.target import Target
from graphferry.runtime.schedule.sizes import Extent
from graphferry.runtime.schedule.steps import Step, View

F = TypeVar("F", bound=Callable[..., Any])
KERNEL_TYPE = ir.FunctionType(WORD, [POINTER, POINTER, WORD, WORD, WORD])
"""Takes its arguments, the addresses of the slots, its part, the number of parts, and the number
of its thread. Gives 0, or 1 if the data is at fault."""


@dataclass(frozen=True)
class Command:
    kernel: Callable[..., None]
    """`kernel(code, *args, **settings)` writes the code. It gets a `Pointer` in place of each view,
    and a `Number` for each size or float."""
    args: tuple[Any, ...]
    """Views, sizes and floats, in tuples to any depth."""
    nanoseconds: Extent
    """A rough cost, which decides how many threads share it."""
    settings: Mapping[str, Hashable] = field(default_factory=dict)

    @property
    def signature(self) -> Any:
        return _signature(self.args)

    @property
    def identity(self) -> str:
        """All that the code depends on."""
        return f"{self.kernel.__module__}.{self.kernel.__name__}{self.signature}{self.settings}"

    def write(self, module: ir.Module, name: str, target: Target) -> None:
        code = KernelCode(module, name, KERNEL_TYPE, target)
        self.kernel(code, *code.arguments(self.signature, count()), **self.settings)
        code.builder.ret(WORD(0))


def _signature(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(_signature, arg))
    return arg.dtype.name if isinstance(arg, View) else float if isinstance(arg, float) else int


def flattened(arg: Any) -> Iterator[Any]:
    if isinstance(arg, tuple):
        for item in arg:
            yield from flattened(item)
    else:
        yield arg


class KernelCode(Code):
    def arguments(self, signature: Any, positions: Iterator[int]) -> Any:
        """A view takes two words: the number of its slot, and its offset in bytes."""
        if isinstance(signature, tuple):
            return tuple([self.arguments(item, positions) for item in signature])
        words, addresses = (Pointer(self, arg, INT64) for arg in self.function.args[:2])
        word = words[next(positions)]
        if signature is float:
            return word.bits_as(np.float64).astype(FLOAT32)
        if signature is int:
            return word
        return self.pointer(addresses[word] + words[next(positions)], np.dtype(signature))

    def share(self, total: Any, multiple: int = 1) -> tuple[Number, Number]:
        """The start and the stop of this call's part of `range(total)`."""
        part, parts = (Number(self, arg, INT64) for arg in self.function.args[2:4])
        units = ceil_div(total, multiple)
        start, stop = ((units * (part + i) // parts * multiple).smaller(total) for i in (0, 1))
        return start, stop

    def own(self, scratch: tuple[Pointer, Number]) -> Pointer:
        """This thread's part of what `Lowering.scratch` gave."""
        return scratch[0] + scratch[1] * Number(self, self.function.args[4], INT64)

    def fail_if(self, condition: Number) -> None:
        with self.builder.if_then(condition.value, likely=False):
            self.builder.ret(WORD(1))


LOWERINGS: dict[Op | str, Callable[..., Command | None]] = {}
"""`rule(lowering, step, *views)` gives the command for a step, or None to leave it to NumPy."""


def lowers(*kernels: Op | str) -> Callable[[F], F]:
    def register(rule: F) -> F:
        LOWERINGS.update(dict.fromkeys(kernels, rule))
        return rule

    return register


class Lowering:
    """What the rules work with, for one step."""

    def __init__(self, step: Step, target: Target, threads: int, cache: Derived) -> None:
        self.step, self.target, self._threads, self._cache = step, target, threads, cache
        self.copies: list[Step] = []
        """Those that must come before the step."""
        self.temporaries: list[View] = []

    def copy(self, source: View, target: View) -> None:
        self.copies.append(Step("copy", (source,), (target,), self.step.node))

    def temporary(self, view: View) -> View:
        self.temporaries.append(view)
        return view

    def contiguous(self, view: View) -> View:
        if view.is_contiguous:
            return view
        self.copy(view, packed := View.new(view.dtype, view.shape))
        return self.temporary(packed)

    def with_dense_rows(self, view: View) -> View:
        return view if view.shape[-1] == 1 or view.strides[-1] == 1 else self.contiguous(view)

    def scratch(self, dtype: DType, size: Extent) -> tuple[View, Extent]:
        """So many elements for each thread, and the distance between those of two threads."""
        line = CACHE_LINE // dtype.itemsize
        size = ceil_div(size, line) * line
        return self.temporary(View.new(dtype, (self._threads, size))), size

    def derived(self, weights: View, form: Hashable, make: Callable[[], Array]) -> View:
        return View.of(derived(self._cache, weights, form, make))


def padded_loops(
    loops: Sequence[tuple[Extent, list[Extent]]], least: int
) -> tuple[tuple[Extent, ...], tuple[tuple[Extent, ...], ...]]:
    """The sizes of `loops`, and each operand's strides, with outer loops of one step added.

    Shapes that need fewer than the `least` loops then share a kernel.
    """
    idle: list[tuple[Extent, list[Extent]]] = [(1, [0] * len(loops[0][1]))] * (least - len(loops))
    sizes, strides = zip(*idle, *loops, strict=True)
    return sizes, tuple(zip(*strides, strict=True))
