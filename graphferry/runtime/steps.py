"""The calls that a plan makes, in one thread or shared among several."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphferry.errors import at_node
from graphferry.graph import Node
from graphferry.graph.dtypes import Array


class Steps:
    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []
        self._nodes: dict[Callable[[], Any], Node] = {}

    def add(self, call: Callable[[], Any], node: Node | None) -> None:
        self.calls.append(call)
        if node is not None:
            self._nodes[call] = node

    def node_of(self, call: Callable[[], Any]) -> Node | None:
        return self._nodes.get(call)

    def __call__(self) -> None:
        try:
            for call in self.calls:
                call()
        except Exception as error:
            if (node := self.node_of(call)) is None:
                raise
            raise at_node(*node.origin, error) from error


class _Access(NamedTuple):
    start: int
    stop: int
    writes: bool

    def meets(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop


_EVERYTHING = _Access(0, 2**64, writes=True)
_MOST_REMEMBERED = 256
"""Accesses since the lanes last met. Beyond it they meet anyway, so that planning stays linear."""


class _Abandoned(BaseException):
    """Another lane has failed."""


class Lanes(Steps):
    """Steps for several threads, of which the caller's is the first and does all that is not shared.

    Waking a thread takes tens of microseconds, so the lanes wait for one another only where one is
    about to touch memory that another has touched since they last did.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.others = [Steps() for _ in range(count - 1)]
        self._touched: list[set[_Access]] = [set() for _ in range(count)]
        self._inboxes: list[SimpleQueue[bool]] = []

    def add(self, call: Callable[[], Any], node: Node | None) -> None:
        self._order([{_EVERYTHING}])
        super().add(call, node)

    def add_shares(self, shares: Sequence[Steps], node: Node | None, written: Array) -> None:
        """Calls that take their arrays as arguments, and write apart, to `written` or to scratch."""
        self._order([_accesses(share, written) for share in shares])
        for lane, share in zip([self, *self.others], shares, strict=False):
            for call in share.calls:
                Steps.add(lane, call, node)

    def _order(self, coming: Sequence[set[_Access]]) -> None:
        clashes = (
            (new.writes or old.writes) and new.meets(old.start, old.stop)
            for lane, accesses in enumerate(coming)
            for other, touched in enumerate(self._touched)
            if other != lane
            for new in accesses
            for old in touched
        )
        if max(map(len, self._touched)) > _MOST_REMEMBERED or any(clashes):
            for number, lane in enumerate([self, *self.others]):
                lane.calls.append(partial(_meet, self._inboxes, number))
                self._touched[number].clear()
        for touched, accesses in zip(self._touched, coming, strict=False):
            touched |= accesses

    def __call__(self) -> None:
        self._inboxes[:] = inboxes = [SimpleQueue[bool]() for _ in self._touched]
        failures: list[BaseException] = []

        def run(steps: Callable[[], None]) -> None:
            try:
                steps()
            except BaseException as error:
                failures.append(error)
                for inbox in inboxes:
                    inbox.put(False)

        started = []

        def lead() -> None:
            for steps in self.others:
                # The context holds NumPy's settings.
                thread = threading.Thread(
                    target=contextvars.copy_context().run, args=(run, steps), daemon=True
                )
                thread.start()
                started.append(thread)
            Steps.__call__(self)

        run(lead)
        for thread in started:
            thread.join()
        if failures:
            raise failures[0]


def _meet(inboxes: Sequence[SimpleQueue[bool]], number: int) -> None:
    """Wait for the other lanes. As a method, it would tie the plan's buffers into a cycle."""
    mine = inboxes[number]
    for inbox in inboxes:
        if inbox is not mine:
            inbox.put(True)
    for _ in inboxes[1:]:
        if not mine.get():
            raise _Abandoned


def _accesses(share: Steps, written: Array) -> set[_Access]:
    target, accesses = _Access(*byte_bounds(written), writes=True), set()
    for call in share.calls:
        assert isinstance(call, partial)
        for array in (*call.args, *call.keywords.values()):
            if isinstance(array, np.ndarray):
                bounds = byte_bounds(array)
                accesses.add(_Access(*bounds, writes=target.meets(*bounds)))
    return accesses
