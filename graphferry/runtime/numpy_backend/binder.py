"""Binding steps to memory: each becomes a few NumPy calls whose arguments are fixed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from graphferry.errors import BAD_DATA, BUGS, at_node
from graphferry.graph import Op, TensorType
from graphferry.graph.dtypes import Array, DType
from graphferry.graph.interpreter import run_node
from graphferry.runtime.memory import Memory, Place
from graphferry.runtime.numpy_backend.calls import WORKERS, Call, Calls
from graphferry.runtime.numpy_backend.threads import Threads
from graphferry.runtime.schedule.sizes import Sizes
from graphferry.runtime.schedule.steps import Operand, Step

F = TypeVar("F", bound=Callable[..., Any])
EMITTERS: dict[Op | str, Callable[..., Any]] = {}
"""`emitter(binder, step, *operands)` adds calls, or returns `NotImplemented` to use the op's kernel.

The operands are what the step reads and then what it writes. An op's emitter gets them as arrays,
and that of one of the schedule's own steps as places.
"""
_LEAST_SHARE = 2**13
"""Elements that a thread must get for it to be worth waking."""


def emits(*kernels: Op | str) -> Callable[[F], F]:
    def register(emitter: F) -> F:
        EMITTERS.update(dict.fromkeys(kernels, emitter))
        return emitter

    return register


class Binder:
    """What emitters work with. Its methods run for each new shape; only the calls run on data."""

    def __init__(self, memory: Memory, sizes: Sizes, threads: Threads) -> None:
        self.memory, self.sizes, self.threads = memory, sizes, threads
        self._calls: list[Call] = []
        self._scratch = memory.scratch(None)

    def place(self, operand: Operand) -> Place:
        return self.memory.place(operand, self.sizes)

    def block(self, steps: Sequence[Step]) -> Calls:
        block = Calls()
        for step in steps:
            calls = self.memory.fixed_calls.get((step, self.threads))
            calls = self.bind(step) if calls is None else calls
            block.calls += calls
            block.nodes += [step.node] * len(calls)
        return block

    def loop_block(self, steps: Sequence[Step]) -> Calls:
        """Workers run only where the products in loops are too small to share."""
        outer, self.threads = self.threads, self.threads._replace(workers=1)
        block, self.threads = self.block(steps), outer
        return block

    def bind(self, step: Step) -> list[Call]:
        outer, self._calls = self._calls, []
        places = [self.place(operand) for operand in (*step.reads, *step.writes)]
        operands = places if isinstance(step.kernel, str) else [place.data for place in places]
        emitter = EMITTERS.get(step.kernel)
        try:
            with self.scratch_scope():
                if emitter is None or emitter(self, step, *operands) is NotImplemented:
                    call_kernel(self, step, *places)
        except (*BAD_DATA, *BUGS) as error:
            raise (at_node(*step.node.origin, error) if step.node else error) from error
        calls, self._calls = self._calls, outer
        if self.sizes.variables and step.is_fixed:
            self.memory.fixed_calls[step, self.threads] = calls
        return calls

    def call(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        self._calls.append(partial(function, *args, **keywords))

    def ufunc(self, function: np.ufunc, *args: Any) -> None:
        """A call that computes into the last of `args`. Python numbers are converted just once."""
        *inputs, out = args
        inputs = [x if isinstance(x, np.ndarray) else np.array(x, out.dtype) for x in inputs]
        if function in (np.maximum, np.minimum):
            self.call(function, *inputs, out=out)
        else:
            self.call(function, *inputs, out)

    def scratch(self, shape: Sequence[int], dtype: DType) -> Array:
        """An array for the calls of the current step alone."""
        return self._scratch.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    @contextmanager
    def scratch_scope(self) -> Iterator[None]:
        """The scratch arrays taken in the block are free again after it."""
        scratch, used = self._scratch, self._scratch.used
        yield
        scratch.used = used

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        self.call(np.copyto, packed := self.scratch(array.shape, array.dtype), array)
        return packed

    def shares(self, count: int, work: int, multiple: int = 1) -> Iterator[slice]:
        """Parts of `range(count)`. The calls added for each may run in a thread of their own.

        They must write only to their own part of the result, or to scratch taken for them. `work`
        counts the elements that they pass over.
        """
        units = -(-count // multiple)
        if (parts := min(self.threads.workers, units, work // _LEAST_SHARE)) <= 1:
            yield slice(0, count)
            return
        cuts = [min(-(-units * part // parts) * multiple, count) for part in range(parts + 1)]
        outer, shares = (self._calls, self._scratch), [list[Call]() for _ in range(parts)]
        for part, share in enumerate(shares):
            self._calls, self._scratch = share, self.memory.scratch(part)
            with self.scratch_scope():
                yield slice(cuts[part], cuts[part + 1])
        self._calls, self._scratch = outer
        self.call(WORKERS.run, *shares)


@emits("call")
def call_kernel(binder: Binder, step: Step, *places: Place) -> None:
    """Run the node as the interpreter does."""
    node, sources, targets = step.node, places[: len(step.reads)], places[len(step.reads) :]
    assert node is not None
    # A kernel may return what it was given, and a cell outlives the buffers that it came from.
    read: Callable[[Place], Any] = attrgetter("data")
    buffers = [place.data for place in sources if place.is_reused]
    if not all(isinstance(y.type, TensorType) for y in node.outputs):
        read, buffers = Place.lasting, []

    def run() -> None:
        for target, result in zip(targets, run_node(node, list(map(read, sources))), strict=True):
            is_view = target.is_cell and any(np.may_share_memory(result, b) for b in buffers)
            target.store(result.copy() if is_view else result)

    binder.call(run)
