"""Running a program, through a schedule that fits the shapes of its inputs.

The first shapes get a schedule of their own. Once a size has been seen to change, it is left open,
and one schedule then serves all its values.
"""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphferry.errors import GraphFerryError, suppress_refusal
from graphferry.graph import Graph, Program, TensorType, Type, constant, rewrite
from graphferry.runtime.compiling import Compiler
from graphferry.runtime.plan import MOST_SHAPES, Compiled, Plan
from graphferry.runtime.schedule.sizes import Sizes
from graphferry.runtime.schedule.steps import may_fit_buffer, walk

MOST_IDLE_BYTES = 2**29
"""Beyond it, or beyond `MOST_SHAPES` schedules, those used longest ago are dropped."""
_DEFAULT = "default"
Signature = tuple[Any, ...]
"""For each input: its shape, None if it is no tensor, or `_DEFAULT` if it is not fed."""


@dataclass(eq=False)
class _Variant:
    signature: Signature
    """With None for each open size."""
    compiled: Compiled
    idle: list[Plan] = field(default_factory=list)
    """A run takes a plan out, so that each thread has buffers of its own."""

    @property
    def interpreted_steps(self) -> int:
        return sum(step.kernel == "call" for step in walk(self.compiled.schedule.steps))


class _Entry(NamedTuple):
    variant: _Variant
    sizes: Sizes


class Executor:
    def __init__(self, program: Program, jit: bool = False, threads: int | None = None) -> None:
        if jit and importlib.util.find_spec("llvmlite") is None:
            raise GraphFerryError("jit needs llvmlite: pip install 'graphferry[jit]'")
        if threads is not None and threads < 1:
            raise GraphFerryError(f"threads must be at least 1, not {threads}")
        self.jit, self.threads = jit, threads
        self._graph, self.compiler = program.graph, Compiler(jit, threads)
        self._defaults: list[Any] = [
            program.defaults.get(name, _DEFAULT) if isinstance(x.type, TensorType) else _DEFAULT
            for name, x in program.input_values.items()
        ]
        self._defaults += [_DEFAULT] * len(program.state)
        self._fit_buffers = [may_fit_buffer(x.type) for x in program.graph.inputs]
        self._simplified: dict[tuple[bool, ...], Graph] = {}
        self._entries: dict[Signature, _Entry] = {}
        self._variants: list[_Variant] = []
        self._steady: dict[Signature, tuple[Signature, int]] = {}
        """By ranks: the sizes that have never changed, and the first schedule's interpreted steps."""
        self._closed: set[Signature] = set()
        """Open signatures that proved slower than a schedule for each shape."""
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """The results, which share no memory with `args` or with the plan."""
        signature = tuple(map(_signature, args, self._defaults))
        variant, sizes = self._entries.get(signature) or self._enter(signature)
        try:
            plan = variant.idle.pop()
        except IndexError:
            plan = Plan(variant.compiled)
        # A plan that fails is dropped: after Ctrl-C, other threads may still be writing to it.
        results = plan(sizes, args)
        variant.idle.append(plan)
        return results

    def compiled_for(self, args: Sequence[Any]) -> tuple[Compiled, Sizes]:
        variant, sizes = self._enter(tuple(map(_signature, args, self._defaults)))
        return variant.compiled, sizes

    def _enter(self, signature: Signature) -> _Entry:
        with self._lock:
            entry = self._entries.get(signature) or self._open(signature) or self._fixed(signature)
            others = [variant for variant in self._variants if variant is not entry.variant]
            while len(others) >= MOST_SHAPES or _idle_bytes(others) > MOST_IDLE_BYTES:
                del others[0]
            self._variants = [*others, entry.variant]
            kept = [item for item in self._entries.items() if item[1].variant in self._variants]
            self._entries = dict([*kept[1 - MOST_SHAPES :], (signature, entry)])
        return entry

    def _fixed(self, signature: Signature) -> _Entry:
        variant = next((v for v in self._variants if v.signature == signature), None)
        if variant is None:
            # A misfit may be in a branch that is not taken. If not, the run will report it.
            graph = self._specialized(signature) or self._simplified_for(signature)
            variant = _Variant(signature, self.compiler.compiled(graph))
            self._steady.setdefault(_ranks(signature), (signature, variant.interpreted_steps))
        return _Entry(variant, variant.compiled.schedule.sizes.samples)

    def _open(self, signature: Signature) -> _Entry | None:
        """An entry whose schedule leaves open each size that has changed, if there is any."""
        if (ranks := _ranks(signature)) not in self._steady:
            return None
        steady, interpreted = self._steady[ranks]
        steady = tuple(map(_common_sizes, steady, signature))
        self._steady[ranks] = steady, interpreted
        opened = tuple(map(_opened, steady, signature))
        if opened == signature or opened in self._closed:
            return None
        if any(variant.signature == signature for variant in self._variants):
            return None
        values = [
            size
            for fits, shape, partial in zip(self._fit_buffers, signature, opened, strict=True)
            if fits and shape != partial
            for size, fixed in zip(shape, partial, strict=True)
            if fixed is None
        ]
        alike = [variant for variant in reversed(self._variants) if variant.signature == opened]
        for variant in alike:
            if sizes := variant.compiled.schedule.sizes.evaluate(values):
                return _Entry(variant, sizes)
        if (graph := alike[0].compiled.graph if alike else self._specialized(opened)) is not None:
            variant = _Variant(opened, self.compiler.compiled(graph, values))
            if variant.interpreted_steps <= interpreted:
                return _Entry(variant, variant.compiled.schedule.sizes.samples)
        if not alike:
            self._closed.add(opened)
        return None

    def _specialized(self, signature: Signature) -> Graph | None:
        graph = self._simplified_for(signature)
        shapes = [
            default.shape if shape is _DEFAULT and default is not _DEFAULT else shape
            for shape, default in zip(signature, self._defaults, strict=True)
        ]
        types = [_typed(x.type, shape) for x, shape in zip(graph.inputs, shapes, strict=True)]
        with suppress_refusal():
            return self.compiler.specialized(graph, types)
        return None

    def _simplified_for(self, signature: Signature) -> Graph:
        """An input that is not fed becomes a constant, and can then be folded."""
        if (is_default := tuple(part is _DEFAULT for part in signature)) not in self._simplified:
            graph = Graph(self._graph.inputs, self._graph.nodes, self._graph.outputs)
            if any(is_default):
                given = zip(graph.inputs, self._defaults, is_default, strict=True)
                graph = rewrite(graph, swap={x: constant(data) for x, data, used in given if used})
            if len(self._simplified) > 1:
                self._simplified.clear()
            self._simplified[is_default] = self.compiler.simplified(graph)
        return self._simplified[is_default]


def _signature(arg: Any, default: Any) -> Any:
    return _DEFAULT if arg is default else getattr(arg, "shape", None)


def _ranks(signature: Signature) -> Signature:
    return tuple(len(shape) if isinstance(shape, tuple) else shape for shape in signature)


def _common_sizes(a: Any, b: Any) -> Any:
    return a if a == b else tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def _opened(steady: Any, shape: Any) -> Any:
    """Sizes of 0 and 1 stay fixed, since they change what a step does."""
    if steady == shape or 0 in shape:
        return shape
    return tuple(size if size == 1 else fixed for fixed, size in zip(steady, shape, strict=True))


def _typed(type: Type, shape: Any) -> Type:
    return TensorType(type.dtype, shape) if isinstance(type, TensorType) else type


def _idle_bytes(variants: Sequence[_Variant]) -> int:
    return sum(plan.memory.size for variant in variants for plan in list(variant.idle))
