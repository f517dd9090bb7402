"""Measuring where the time and the memory of a run go."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphferry.graph import Source
from graphferry.runtime.executor import Executor
from graphferry.runtime.numpy_backend.binder import Binder
from graphferry.runtime.numpy_backend.calls import Call
from graphferry.runtime.plan import Plan
from graphferry.runtime.schedule.steps import Step

_LEAST_RUNS = 3


@dataclass(frozen=True)
class Profile:
    first_seconds: float
    """The first run, which also makes the plan."""
    seconds: Sequence[float]
    """Each of the later runs, from the fastest."""
    buffer_bytes: int
    """What the plan keeps between runs."""
    passing_bytes: int
    """The most that a run allocates on top of that."""
    nodes: dict[Source, float]
    """Seconds in a run. Fused nodes count as one, and a loop excludes its body."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def op_types(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for source, seconds in self.nodes.items():
            totals[source.op_type] = totals.get(source.op_type, 0) + seconds
        return _slowest_first(totals)


def profile(executor: Executor, args: Sequence[Any], budget: float) -> Profile:
    """Run for about `budget` seconds, and then for half as long with a clock on every step."""
    first = _timed(partial(executor, args))
    seconds = _repeated(partial(executor, args), budget)
    tracemalloc.start()
    try:
        executor(args)
        passing = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    (compiled, sizes), clock = executor.compiled_for(args), _Clock()
    steps = executor.compiler.steps_of(compiled.schedule, separately=True)
    plan = Plan(replace(compiled, steps=steps), clock.binder)
    plan(sizes, args)
    clock.nanoseconds.clear()
    runs = len(_repeated(partial(plan, sizes, args), budget / 2))
    nodes = {source: taken / runs / 1e9 for source, taken in clock.nanoseconds.items()}
    return Profile(first, seconds, plan.memory.size, passing, _slowest_first(nodes))


class _Clock:
    def __init__(self) -> None:
        self.nanoseconds: Counter[Source] = Counter()
        self._accounted = 0
        """What all steps have taken so far, which a loop's own step must not count again."""

    def binder(self, *args: Any) -> Binder:
        run = self._run

        class ClockedBinder(Binder):
            def bind(self, step: Step) -> list[Call]:
                calls = super().bind(step)
                return [partial(run, calls, step.node.origin)] if step.node else calls

        return ClockedBinder(*args)

    def _run(self, calls: Sequence[Call], source: Source) -> None:
        start, before = time.perf_counter_ns(), self._accounted
        for call in calls:
            call()
        self.nanoseconds[source] += time.perf_counter_ns() - start - (self._accounted - before)
        self._accounted = before + time.perf_counter_ns() - start


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _repeated(call: Callable[[], Any], budget: float) -> list[float]:
    seconds, end = list[float](), time.perf_counter() + budget
    while len(seconds) < _LEAST_RUNS or time.perf_counter() < end:
        seconds.append(_timed(call))
    return sorted(seconds)


def _slowest_first(seconds: dict[Any, float]) -> dict[Any, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
