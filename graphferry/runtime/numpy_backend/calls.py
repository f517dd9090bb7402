"""Lists of calls, and the lasting threads that share some of them."""

from __future__ import annotations

import math
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np

from graphferry.errors import at_node
from graphferry.graph import Node

Call = Callable[[], Any]
UFUNC_BUFFER = 256
"""NumPy copies any row shorter than its buffer when it broadcasts, which the default makes slow."""
_SPIN_SECONDS, _SPIN_DATA = 3e-4, bytes(2**15)
_STALL_SECONDS, _IDLE_STALLS = 1e-3, 10
"""After such a wait for the workers, callers do without them for so many times as long."""


class Calls:
    """Calls in order. An error in one is reported at the node that it belongs to."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.nodes: list[Node | None] = []

    def __call__(self) -> None:
        try:
            for call in self.calls:
                call()
        except Exception as error:
            if (node := self.nodes[self.calls.index(call)]) is None:
                raise
            raise at_node(*node.origin, error) from error


class _Workers:
    """Threads that wait for shares of a step. A forked process starts its own."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._inbox = SimpleQueue[tuple[deque[Sequence[Call]], SimpleQueue[Any]]]()
        self._count, self._idle_until = 0, -math.inf

    def run(self, first: Sequence[Call], *others: Sequence[Call]) -> None:
        """The caller runs the first share, and then any that no worker has begun."""
        pending, outcomes, awaited = deque(others), SimpleQueue[Any](), len(others)
        if (start := time.perf_counter()) > self._idle_until:
            while self._count < len(others):
                self._count += 1
                threading.Thread(target=_serve, args=[self._inbox], daemon=True).start()
            for _ in others:
                self._inbox.put((pending, outcomes))
        share: Sequence[Call] | None = first
        while share is not None:
            for call in share:
                call()
            if (share := _take(pending)) is not None:
                awaited -= 1
        done = time.perf_counter()
        for _ in range(awaited):
            if error := _next_of(outcomes):
                raise error
        # On a busy machine a worker loses its core in the middle of a share.
        if (waited := time.perf_counter() - done) > done - start + _STALL_SECONDS:
            self._idle_until = done + _IDLE_STALLS * waited


def _next_of(queue: SimpleQueue[Any]) -> Any:
    """Waking a thread takes as long as a small step, so it stays awake for a moment first."""
    end = time.perf_counter() + _SPIN_SECONDS
    while queue.empty() and time.perf_counter() < end:
        zlib.crc32(_SPIN_DATA)  # A few microseconds without the GIL.
    return queue.get()


def _take(pending: deque[Sequence[Call]]) -> Sequence[Call] | None:
    with suppress(IndexError):
        return pending.popleft()
    return None


def _serve(inbox: SimpleQueue[Any]) -> None:
    np.seterr(all="ignore")
    np.setbufsize(UFUNC_BUFFER)
    while True:
        _help(*_next_of(inbox))  # In a function of its own, so that no buffer is held meanwhile.


def _help(pending: deque[Sequence[Call]], outcomes: SimpleQueue[Any]) -> None:
    if (share := _take(pending)) is not None:
        try:
            for call in share:
                call()
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)


WORKERS = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WORKERS.reset)
