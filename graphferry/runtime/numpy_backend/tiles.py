"""Cutting the output of a windowed op into tiles, and finding the input that each needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphferry.graph.dtypes import Array
from graphferry.ops.windows import Sweep
from graphferry.runtime.numpy_backend.binder import Binder

_TILE_ELEMENTS = 2**20
"""Rows are taken together up to about this size, so that a tile stays in the cache."""

Tile = tuple[slice, ...]
"""An index that picks a run of consecutive rows: whole samples, or some rows of one."""


def tiles(binder: Binder, out: Array, row_size: int, work: int) -> Iterator[Tile]:
    """Parts of `out`, shared out as by `Binder.shares`. A row needs `row_size` elements."""
    height, most = out.shape[1], max(_TILE_ELEMENTS // row_size, 1)
    for share in binder.shares(len(out) * height, work):
        at = share.start
        while at < share.stop:
            (sample, row), count = divmod(at, height), min(share.stop - at, most)
            samples = 1 if row or count < height else count // height
            rows = slice(row, min(row + count, height))
            with binder.scratch_scope():
                yield slice(sample, sample + samples), rows
            at += samples * (rows.stop - row)


def seen_by(tile: Tile, x: Array, sweeps: Sequence[Sweep]) -> tuple[Array, list[Sweep]]:
    """The part of `x` that the windows of `tile` cover, and their sweeps over that part."""
    samples, rows = tile
    sweep = sweeps[0]._replace(stops=rows.stop - rows.start)
    start = rows.start * sweep.stride - sweep.before
    part = x[samples, max(start, 0) : max(start + sweep.reach, 0)]
    return part, [sweep._replace(size=part.shape[1], before=max(-start, 0)), *sweeps[1:]]


def padded_part(
    binder: Binder, tile: Tile, x: Array, sweeps: Sequence[Sweep], fill: Any = 0
) -> tuple[Array, list[Sweep]]:
    """Like `seen_by`, padded so that every window fits."""
    part, seen = seen_by(tile, x, sweeps)
    shape = (len(part), *(sweep.padded_size for sweep in seen), x.shape[-1])
    if shape == part.shape:
        return part, seen
    padded = binder.scratch(shape, x.dtype)
    _pad_into(binder, padded, part, [0, *(sweep.before for sweep in seen), 0], fill)
    return padded, seen


def _pad_into(binder: Binder, padded: Array, x: Array, before: list[int], fill: Any) -> None:
    inside = tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))
    for axis, part in enumerate(inside):
        for border in (slice(part.start), slice(part.stop, None)):
            if (region := padded[(*inside[:axis], border)]).size:
                binder.call(region.__setitem__, ..., fill)
    binder.call(np.copyto, padded[inside], x)
