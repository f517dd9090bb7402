"""Choosing between BLAS's threads and the back end's own."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from graphferry import ops
from graphferry.runtime import fused
from graphferry.runtime.schedule.sizes import Sizes, sample_of
from graphferry.runtime.schedule.steps import Schedule, Step, View, walk

_MOST_WORKERS = 4
"""Each NumPy call takes the GIL as it starts and ends, so that more would mostly wait for it."""
_LEAST_SHARED_WORK = 50_000_000
"""Multiplications: about a millisecond's worth, beside which waking a thread costs little."""
_BLAS_THREADED = 2**18
"""OpenBLAS shares a product of this many multiplications among its threads."""
_WORTH_BLAS_THREADS = 2**23
"""A smaller product gains little by them, and on a busy machine waits for them many times over."""
_SHARED = (fused.layer, *fused.ATTENTIONS)
_PRODUCTS = (*_SHARED, ops.matmul, ops.conv, ops.conv_transpose, ops.conv_filter_grad)


class Threads(NamedTuple):
    workers: int
    """How many of the back end's own threads share a step."""
    blas: int | None
    """The limit for BLAS during a run, if one is needed."""


class ThreadChoice:
    """BLAS shares only its products, and its idle threads spin, so the two kinds cannot be mixed."""

    def __init__(self, schedule: Schedule, threads: int | None) -> None:
        self._threads, outer = threads, set(schedule.steps)
        steps = [s for s in walk(schedule.steps) if s.node and s.node.op in _PRODUCTS]
        steps = [step for step in steps if not step.command]
        self._has_unknown_work = any(step.kernel == "call" for step in steps)
        products = [step for step in steps if step.kernel in _PRODUCTS]
        self._shared = tuple(_work(step) for step in products if step.kernel in _SHARED)
        self._others = tuple(_work(step) for step in products if step.kernel not in _SHARED)
        self._repeated = tuple(_work(step) for step in products if step not in outer)

    def __call__(self, sizes: Sizes) -> Threads:
        if self._has_unknown_work:
            return Threads(1, self._threads)
        shared, others, repeated = sizes((self._shared, self._others, self._repeated))
        is_large = sum(shared) >= max(_LEAST_SHARED_WORK, 8 * sum(others))
        has_small_loops = max(repeated, default=0) < _WORTH_BLAS_THREADS
        if is_large and has_small_loops and _has_one_blas_setting():
            count = thread_count(self._threads)
            return Threads(count, 1) if count <= _MOST_WORKERS else Threads(1, self._threads)
        largest = max(shared + others, default=0)
        is_small = largest >= _BLAS_THREADED and max(repeated or [largest]) < _WORTH_BLAS_THREADS
        return Threads(1, 1 if is_small else self._threads)


def _work(step: Step) -> Any:
    a, b, y = (x for x in (*step.reads[:2], *step.writes) if isinstance(x, View))
    if step.kernel is fused.layer:
        return y.size * (b.size // b.shape[-1])
    if step.kernel in fused.ATTENTIONS:
        return 2 * y.size * b.shape[-2]
    if step.kernel is ops.matmul:
        return y.size * a.shape[-1]
    return math.isqrt(math.prod(sample_of(x.size) for x in (a, b, y)))  # The right order.


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
_limits: list[tuple[int, Any]] = []
"""For each run that limits BLAS: the threads that it had before, and the means to restore them."""


def _current() -> int:
    counts = (library.num_threads for library in _blas().lib_controllers)
    return min(counts, default=os.cpu_count() or 1)


def thread_count(threads: int | None) -> int:
    """At most `threads`, and at most what BLAS is set to while no model runs."""
    with _lock:
        count = _limits[0][0] if _limits else _current()
    return min(count, threads or count)


@cache
def has_small_products() -> bool:
    """Whether BLAS has kernels for up to a million multiplications, which pack neither operand."""
    kinds = {getattr(library, "architecture", "") for library in _blas().lib_controllers}
    return bool(kinds) and kinds <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


def _has_one_blas_setting() -> bool:
    """Whether a limit that one thread sets binds the others too."""
    layers = {getattr(library, "threading_layer", "") for library in _blas().lib_controllers}
    return layers == {"pthreads"}


@contextmanager
def blas_limit(threads: int) -> Iterator[None]:
    """BLAS has one setting for the process, so it is restored only when the last such run ends."""
    with _changing():
        before = _current()
        _limits.append((before, _blas().limit(limits=min(threads, before))))
    try:
        yield
    finally:
        with _changing():
            _limits.pop()[1].restore_original_limits()


@contextmanager
def _changing() -> Iterator[None]:
    with _lock:
        yield
        # threadpoolctl ignores all other threads until this one has left a `with` block.
        with _blas().limit(limits=None):
            pass
