import pytest

from graphferry.runtime.native.commands import Command
from graphferry.runtime.numpy_backend import binder, layers, tensors, threads, tiles

_SMALL_SHARES = [
    (threads, "_LEAST_SHARED_WORK", 1),
    (binder, "_LEAST_SHARE", 1),
    (tensors, "_LEAST_SHARED_PASSES", 1),
]
_SMALL_BLOCKS = [
    (layers, "has_small_products", lambda: True),
    (layers, "_SMALL_PRODUCT", 2000),
    (layers, "_MOST_UNPACKED", 1000),
]
SHARINGS = {
    "BLAS": [],
    "rows": [
        *_SMALL_SHARES,
        (threads, "_current", lambda: 3),
        (tiles, "_TILE_ELEMENTS", 200),
        *_SMALL_BLOCKS,
    ],
    "columns": [
        *_SMALL_SHARES,
        (threads, "_current", lambda: 2),
        (layers, "_LEAST_SPARED_WEIGHTS", -(2**62)),
        *_SMALL_BLOCKS,
    ],
}


@pytest.fixture(params=SHARINGS)
def sharing(request, monkeypatch):
    """Makes small models take each of the paths that large ones do."""
    for change in SHARINGS[request.param]:
        monkeypatch.setattr(*change)
    if request.param != "BLAS":
        costly = property(lambda command: 10**9, lambda command, cost: None)
        monkeypatch.setattr(Command, "nanoseconds", costly, raising=False)
    return request.param
