"""Compiling a kernel with Numba, through its cache on disk where that can be used."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """A kernel that releases the GIL. With no writable cache, each process compiles it anew."""
    kernel: Any = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):  # Numba found no folder to write to.
        kernel.enable_caching()
    return kernel
