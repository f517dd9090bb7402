"""Choosing between BLAS's threads and the plan's own."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from graphferry import ops
from graphferry.graph import Graph, Node
from graphferry.runtime import fused
from graphferry.runtime.plan import fits_buffer

_MOST_LANES = 4
"""Each NumPy call takes the GIL as it starts and ends, so that more would mostly wait for it."""
_LEAST_SHARED_WORK = 5e7
"""Multiplications: about a millisecond's worth, beside which starting a thread costs little."""
_PRODUCTS = (ops.matmul, ops.conv, ops.conv_transpose, ops.conv_filter_grad)


def lane_count(graph: Graph, threads: int | None) -> int:
    """How many lanes to share `graph` among. With none, BLAS uses its own threads.

    BLAS shares only its products, and its idle threads spin, so the two kinds cannot be mixed.
    """
    shared = sum(_work(node) for node in graph.nodes if node.op in (fused.layer, ops.attention))
    if shared < _LEAST_SHARED_WORK:
        return 0
    unshared = sum(_work(node) for node in graph.nodes if node.op in _PRODUCTS)
    inner = (n for node in graph.nodes for part in node.subgraphs for n in part.walk())
    if unshared > shared / 8 or any(n.op in (*_PRODUCTS, fused.layer) for n in inner):
        return 0
    count = min(threads or math.inf, _blas_threads())
    return int(count) if count <= _MOST_LANES else 0


def _work(node: Node) -> float:
    (a, b, *_), (y,) = node.inputs, node.outputs
    if not all(fits_buffer(value.type) for value in (a, b, y)):
        return math.inf
    sizes = [math.prod(size or 0 for size in value.dims) for value in (a, b, y)]
    if node.op is fused.layer:
        return sizes[2] * sizes[1] / (b.dims[-1] or 1)
    # Exact for one matrix product, and the right order for the others.
    return math.sqrt(math.prod(sizes))


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
_limits: list[tuple[int, Any]] = []
"""For each run that limits BLAS: the threads that it had before, and the means to restore them."""


def _current() -> int:
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def _blas_threads() -> int:
    """What the process is set to while no model runs; 0 unless that setting would bind every lane."""
    if {getattr(library, "threading_layer", "") for library in _blas().lib_controllers} != {
        "pthreads"
    }:
        return 0
    with _lock:
        return _limits[0][0] if _limits else _current()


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
