"""The way from a program's graph to a schedule for one of the back ends."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from graphferry import ops
from graphferry.graph import Graph, Type
from graphferry.graph.text import PASS_LOG
from graphferry.passes.common_subexpressions import eliminate_common_subexpressions
from graphferry.passes.lowering import simplify
from graphferry.runtime.fusion import fuse, is_packed
from graphferry.runtime.hoisting import hoist
from graphferry.runtime.memory import Derived
from graphferry.runtime.numpy_backend.threads import ThreadChoice, thread_count
from graphferry.runtime.plan import Compiled
from graphferry.runtime.precision import EXACT_PRODUCTS, widen_float_chains
from graphferry.runtime.schedule.buffers import assign_buffers
from graphferry.runtime.schedule.building import make_schedule
from graphferry.runtime.schedule.steps import Schedule, Step

if TYPE_CHECKING:
    from graphferry.runtime.native.backend import NativeBackend


class Compiler:
    def __init__(self, jit: bool, threads: int | None) -> None:
        self._jit, self._threads = jit, threads
        self._derived: Derived = WeakValueDictionary()

    @cached_property
    def _native(self) -> NativeBackend | None:
        if not self._jit:
            return None
        from graphferry.runtime.native.backend import NativeBackend  # It loads LLVM.

        return NativeBackend(thread_count(self._threads), self._derived)

    def simplified(self, graph: Graph) -> Graph:
        """What does not depend on shapes: composites expand, and weights and batch norms fold."""
        graph = simplify(graph, keep=[ops.scan_op], keeps_weights=is_packed if self._jit else None)
        graph = widen_float_chains(graph, decompresses=True)
        graph = self._native.use_byte_products(graph) if self._native else graph
        return EXACT_PRODUCTS.apply(graph, folds_weights=True)

    def specialized(self, graph: Graph, types: Sequence[Type]) -> Graph:
        """A `simplified` graph for inputs of `types`, with its shape arithmetic folded, and fused."""
        if list(types) != [value.type for value in graph.inputs]:
            # Known shapes can settle an op's axes, and only then can it be expanded.
            graph = eliminate_common_subexpressions(
                graph, input_types=types, expands=lambda op: op.is_registered, decompresses=True
            )
        graph = fuse(hoist(graph), self._jit)
        return self._native.fuse(graph) if self._native else graph

    def compiled(self, graph: Graph, open_sizes: Sequence[int] = ()) -> Compiled:
        schedule = make_schedule(graph, open_sizes, pads_in_place=not self._jit)
        borrowed = self._native.lower(schedule) if self._native else set()
        assign_buffers(schedule, borrowed)
        PASS_LOG.debug("%s", schedule)
        threads = ThreadChoice(schedule, self._threads)
        return Compiled(graph, schedule, self.steps_of(schedule), threads, borrowed, self._derived)

    def steps_of(self, schedule: Schedule, separately: bool = False) -> Sequence[Step]:
        """The steps to bind. Native ones are joined into one call, unless they are to be timed."""
        return self._native.joined(schedule.steps, separately) if self._native else schedule.steps
