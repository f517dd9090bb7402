"""Showing how far a long check has got."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 10.0
"""A check that ends sooner shows nothing."""


class _Stages(logging.StreamHandler):
    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._start = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        return time.monotonic() - self._start >= QUIET_SECONDS

    def format(self, record: logging.LogRecord) -> str:
        return f"[{time.monotonic() - self._start:.0f} s] {record.getMessage()}"


@contextmanager
def logging_to(name: str, level: int, handler: logging.Handler) -> Iterator[None]:
    log = logging.getLogger(name)
    before = log.level
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(before)
        log.removeHandler(handler)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Name each stage of the check in the block on standard error, once it has taken long."""
    with logging_to("graphferry.progress", logging.INFO, _Stages()):
        yield
