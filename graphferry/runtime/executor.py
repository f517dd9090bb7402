"""Running a program, through a plan made for the shapes of its inputs."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Graph, Program, TensorType, constant, rewrite
from graphferry.passes.common_subexpressions import eliminate_common_subexpressions
from graphferry.passes.lowering import simplify
from graphferry.runtime import (  # noqa: F401  (each registers its emitters)
    control_steps,
    layer_steps,
    tensor_steps,
    transformer_steps,
)
from graphferry.runtime.fusion import fuse
from graphferry.runtime.hoisting import hoist
from graphferry.runtime.plan import Derived, Plan
from graphferry.runtime.precision import EXACT_PRODUCTS, widen_float_chains
from graphferry.runtime.threads import blas_limit, lane_count

MOST_SHAPES = 16
MOST_IDLE_BYTES = 2**29
"""Beyond either, the plans used longest ago are dropped. The latest always stays."""
_UFUNC_BUFFER = 256
"""NumPy copies any row shorter than its buffer when it broadcasts, which the default makes slow."""
_DEFAULT = "default"


@dataclass(eq=False)
class _Specialized:
    graph: Graph
    idle: list[Plan] = field(default_factory=list)
    """A run takes a plan out, so that each thread has buffers of its own."""


class Executor:
    def __init__(self, program: Program, jit: bool = False, threads: int | None = None) -> None:
        if jit and importlib.util.find_spec("numba") is None:
            raise GraphFerryError("jit needs Numba: pip install 'graphferry[jit]'")
        if threads is not None and threads < 1:
            raise GraphFerryError(f"threads must be at least 1, not {threads}")
        self.jit, self.threads = jit, threads
        self._graph = program.graph
        self._defaults = [
            program.defaults.get(name, _DEFAULT) if isinstance(x.type, TensorType) else _DEFAULT
            for name, x in program.input_values.items()
        ]
        self._defaults += [_DEFAULT] * len(program.state)
        self._simplified: dict[tuple[bool, ...], Graph] = {}
        self._specialized: dict[tuple[Any, ...], _Specialized] = {}
        self._latest: _Specialized | None = None
        self._derived: Derived = WeakValueDictionary()
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """The results, which share no memory with `args` or with the plan."""
        specialized, plan = self._take(args)
        # A plan that fails is dropped: after Ctrl-C, its other lanes may still be writing to it.
        results = self.run(plan, args)
        specialized.idle.append(plan)
        return results

    def run(self, plan: Plan, args: Sequence[Any]) -> list[Any]:
        if (threads := 1 if plan.lanes else self.threads) is None:
            return _run_plan(plan, args)
        with blas_limit(threads):
            return _run_plan(plan, args)

    def plan_for(self, args: Sequence[Any]) -> Plan:
        """A plan that is the caller's alone."""
        return self._take(args)[1]

    def _take(self, args: Sequence[Any]) -> tuple[_Specialized, Plan]:
        key = tuple(map(_signature, args, self._defaults))
        specialized = self._specialized.get(key)
        if specialized is None or specialized is not self._latest:
            with self._lock:
                specialized = self._specialized.pop(key, None) or _Specialized(self._tuned(key))
                self._make_room()
                self._latest = self._specialized[key] = specialized
        try:
            return specialized, specialized.idle.pop()
        except IndexError:
            lanes = lane_count(specialized.graph, self.threads)
            return specialized, Plan(specialized.graph, self.jit, lanes, self._derived)

    def _make_room(self) -> None:
        kept = self._specialized
        while (
            len(kept) >= MOST_SHAPES
            or sum(plan.size for other in kept.values() for plan in list(other.idle))
            > MOST_IDLE_BYTES
        ):
            del kept[next(iter(kept))]

    def _tuned(self, key: Sequence[Any]) -> Graph:
        graph = self._simplified_for(tuple(part is _DEFAULT for part in key))
        types = [
            TensorType(value.dtype, shape)
            if isinstance(value.type, TensorType) and shape is not _DEFAULT
            else value.type
            for value, shape in zip(graph.inputs, key, strict=True)
        ]
        if types != [value.type for value in graph.inputs]:
            try:
                # Known shapes can settle an op's axes, and only then can it be expanded.
                graph = eliminate_common_subexpressions(
                    graph, input_types=types, expands=lambda op: True, decompresses=True
                )
            except InternalError:
                raise
            except GraphFerryError:
                # The misfit may be in a branch that is not taken. If not, the run will report it.
                return graph
        return fuse(hoist(graph), self.jit)

    def _simplified_for(self, is_default: tuple[bool, ...]) -> Graph:
        """An input that is not fed becomes a constant, and can then be folded."""
        if is_default not in self._simplified:
            graph = Graph(self._graph.inputs, self._graph.nodes, self._graph.outputs)
            if any(is_default):
                given = zip(graph.inputs, self._defaults, is_default, strict=True)
                graph = rewrite(graph, swap={x: constant(data) for x, data, used in given if used})
            if len(self._simplified) > 1:
                self._simplified.clear()
            graph = EXACT_PRODUCTS.apply(simplify(graph, keep=[ops.scan_op]), folds_weights=True)
            self._simplified[is_default] = widen_float_chains(graph, decompresses=True)
        return self._simplified[is_default]


def _signature(arg: Any, default: Any) -> Any:
    return _DEFAULT if arg is default else getattr(arg, "shape", None)


@np.errstate(all="ignore")
def _run_plan(plan: Plan, args: Sequence[Any]) -> list[Any]:
    if plan.size > 2**16:
        np.setbufsize(_UFUNC_BUFFER)  # until the error state is restored
    return plan(args)
