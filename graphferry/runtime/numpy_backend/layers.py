"""Calls for convolutions, dense layers and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph.dtypes import Array
from graphferry.ops.windows import Sweep, plan_sweeps, window_view
from graphferry.runtime import fused
from graphferry.runtime.memory import derived
from graphferry.runtime.numpy_backend.binder import Binder, emits
from graphferry.runtime.numpy_backend.epilogue import EVERY, Epilogue, long_rows
from graphferry.runtime.numpy_backend.tensors import BLAS_FLOATS
from graphferry.runtime.numpy_backend.threads import has_small_products
from graphferry.runtime.numpy_backend.tiles import Tile, padded_part, tiles
from graphferry.runtime.schedule.steps import Step

_MULTIPLICATIONS_PER_PASS = 8
"""What BLAS does in the time that NumPy takes over one element."""
_LEAST_SPARED_WEIGHTS = 2**17
_SMALL_PRODUCT, _MOST_UNPACKED = 10**6, 2**16


@emits(fused.layer)
def layer(binder: Binder, step: Step, x: Array, weights: Array, bias: Array, *rest: Array) -> None:
    sweeps = [Sweep(*sweep) for sweep in binder.sizes(step.attrs["sweeps"])]
    epilogue = Epilogue(binder, step, bias, rest[:-1], rest[-1])
    if x.shape[-1] != weights.shape[-2]:
        _depthwise(binder, x, weights[..., 0, :], sweeps, epilogue)
        return

    def as_matrix() -> Array:
        matrix = weights.reshape(-1, weights.shape[-1])
        return matrix if matrix.flags.forc else np.ascontiguousarray(matrix)

    matrix = derived(binder.memory.derived, step.reads[1], "matrix", as_matrix)
    if all(s.window == s.stride == 1 and s.stops == s.size for s in sweeps):
        _dense(binder, x, matrix, epilogue)
    else:
        _convolution(binder, x, matrix, sweeps, epilogue)


def _prefers_columns(binder: Binder, out: Array, terms: int) -> bool:
    """Each thread takes its own part of the larger operand, and reads all of the other."""
    width = out.shape[-1]
    return (
        binder.threads.workers > 1 and terms * (width - out.size // width) > _LEAST_SPARED_WEIGHTS
    )


def _block_rows(binder: Binder, count: int, matrix: Array) -> int:
    """Small weights stay in the cache, so that blocks of rows beat one product by up to half."""
    blocks = -(-count // (_SMALL_PRODUCT // min(matrix.size, _MOST_UNPACKED)))
    suits = matrix.size <= _MOST_UNPACKED and matrix.strides[1] == matrix.itemsize == 4
    is_faster = suits and blocks > 1 and binder.threads.blas == 1 and has_small_products()
    return -(-count // blocks) if is_faster else 0


def _multiply(
    binder: Binder,
    x: Array,
    matrix: Array,
    epilogue: Epilogue,
    tile: Tile,
    columns: slice = EVERY,
) -> None:
    sums, matrix = epilogue.accumulator(tile, columns), matrix[:, columns]
    x, done = x.reshape(-1, len(matrix)), 0
    if rows := _block_rows(binder, len(x), matrix):
        done = len(x) // rows * rows
        blocks, results = (a[:done].reshape((-1, rows, a.shape[1]), copy=False) for a in (x, sums))
        binder.call(np.matmul, blocks, matrix, results)
    if done < len(x):
        # `dot` costs less to call, but clears its output first.
        is_small = sums.size < 4096 and sums.flags.c_contiguous and matrix.flags.forc
        # With one term, it skips a factor of zero, and so loses NaN.
        product = np.ndarray.dot if is_small and len(matrix) > 1 else np.matmul
        binder.call(product, x[done:], matrix, sums[done:])
    epilogue.finish(sums, tile, columns)


def _dense(binder: Binder, x: Array, matrix: Array, epilogue: Epilogue) -> None:
    out, (terms, width) = epilogue.out, matrix.shape
    work = out.size * terms // _MULTIPLICATIONS_PER_PASS
    if out.size == width and matrix.flags.c_contiguous and _prefers_columns(binder, out, terms):
        _single_row(binder, x.reshape(1, terms), matrix, epilogue)
    elif _prefers_columns(binder, out, terms):
        for columns in binder.shares(width, work + matrix.size, multiple=16):
            _multiply(binder, x, matrix, epilogue, (), columns)
    elif epilogue.is_padded:
        for tile in tiles(binder, out, out[0, 0].size, work):
            _multiply(binder, x.reshape(*out.shape[:-1], terms)[tile], matrix, epilogue, tile)
    else:
        epilogue.flatten()
        for rows in binder.shares(len(epilogue.out), work):
            _multiply(binder, x.reshape(-1, terms)[rows], matrix, epilogue, (rows,))


def _single_row(binder: Binder, x: Array, matrix: Array, epilogue: Epilogue) -> None:
    """Its time goes into reading the weights, which is fastest if each thread reads them in order."""
    sums, parts = epilogue.accumulator(()), list[Array]()
    spare = binder.scratch((binder.threads.workers, *sums.shape), sums.dtype)
    for terms in binder.shares(len(matrix), matrix.size, multiple=16):
        parts.append(spare[len(parts)] if parts else sums)
        binder.call(np.matmul, x[:, terms], matrix[terms], parts[-1])
    for part in parts[1:]:
        binder.ufunc(np.add, sums, part, sums)
    epilogue.finish(sums, ())


def _convolution(
    binder: Binder, x: Array, matrix: Array, sweeps: Sequence[Sweep], epilogue: Epilogue
) -> None:
    """A strided copy of the windows, and a matrix product."""
    out, (terms, width) = epilogue.out, matrix.shape
    row_size = out[0, 0].size // width * max(terms, width)
    if _prefers_columns(binder, out, terms):
        rows = binder.scratch((*out.shape[:-1], terms), x.dtype)
        for tile in tiles(binder, rows, row_size, rows.size):
            windows = window_view(*padded_part(binder, tile, x, sweeps))
            binder.call(np.copyto, rows[tile].reshape(windows.shape), windows)
        _dense(binder, rows, matrix, epilogue)
        return
    for tile in tiles(binder, out, row_size, out.size * terms // _MULTIPLICATIONS_PER_PASS):
        windows = window_view(*padded_part(binder, tile, x, sweeps))
        _multiply(binder, binder.contiguous(windows), matrix, epilogue, tile)


def _depthwise(
    binder: Binder, x: Array, taps: Array, sweeps: Sequence[Sweep], epilogue: Epilogue
) -> None:
    out, summed = epilogue.out, ascii_uppercase[: len(sweeps)]
    parts = tiles(binder, out, x[0].size // out.shape[1] + 1, out.size * taps[..., 0].size)
    # If it can, the last spatial axis forms one run with the channels, for a long inner loop.
    is_joined = sweeps[-1].stride == 1 and len(sweeps) > 1
    taps = np.tile(taps, sweeps[-1].stops) if is_joined else taps
    for tile in parts:
        windows = window_view(*padded_part(binder, tile, x, sweeps))
        sums = epilogue.accumulator(tile)
        part: Array = sums.reshape(out[tile].shape)
        if is_joined:
            windows = np.moveaxis(windows, len(sweeps), -2)
            windows = windows.reshape((*windows.shape[:-2], -1), copy=False)
            part = part.reshape(*part.shape[:-2], -1)
        binder.call(np.einsum, f"...{summed}c,{summed}c->...c", windows, taps, out=part)
        epilogue.finish(sums, tile)


@emits(ops.max_pool)
def max_pool(binder: Binder, step: Step, x: Array, out: Array) -> Any:
    attrs = dict(step.attrs)
    if x.dtype not in BLAS_FLOATS or x.ndim == 2:
        return NotImplemented
    floor = np.finfo(x.dtype).min if attrs.pop("finite") else -np.inf
    sweeps = plan_sweeps(x.shape[1:-1], **attrs)
    for tile in tiles(binder, out, x[0].size // out.shape[1] + 1, 2 * x.size):
        part, seen = padded_part(binder, tile, x, sweeps, floor)
        # One axis at a time, so that a k by k window costs 2k calls.
        for axis, sweep in enumerate(seen, 1):
            starts = range(0, sweep.window * sweep.dilation, sweep.dilation)
            keys = [slice(i, i + sweep.stops * sweep.stride, sweep.stride) for i in starts]
            taps = [part[(slice(None),) * axis + (key,)] for key in keys]
            part = out[tile] if axis == len(seen) else binder.scratch(taps[0].shape, x.dtype)
            binder.ufunc(np.fmax, taps[0], taps[-1], part)
            for tap in taps[1:-1]:
                binder.ufunc(np.fmax, part, tap, part)
        rows = long_rows(out[tile])
        binder.ufunc(np.fmax, rows, np.full(rows.shape[1], floor, x.dtype), rows)
