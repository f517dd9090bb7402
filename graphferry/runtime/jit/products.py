"""A layer's products, bias, residual and bounds in one pass.

BLAS packs the weights again on every call, clears its output first, and needs a convolution's windows
copied out. Here the weights are packed once, and the windows are read where they lie.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from graphferry.graph.dtypes import Array, aligned_bytes
from graphferry.runtime.jit.compiling import compiled

WIDTH = 32 if binding.get_host_cpu_features().get("avx512f") else 16
_HEIGHT = 6
"""With `WIDTH`, the sums that are worked on at once: they fill twelve vector registers."""
_BLOCK_TERMS = 2**15
"""Rows are taken in blocks of about this many inputs, which stay in the level 2 cache."""
_LEAST_BLOCK_ROWS = 17 * _HEIGHT


def pack(matrix: Array) -> Array:
    """Panels of `WIDTH` columns. The last overlaps the one before it, so that it is full too."""
    firsts = np.minimum(np.arange(0, matrix.shape[1], WIDTH), matrix.shape[1] - WIDTH)
    room = aligned_bytes(len(firsts) * len(matrix) * WIDTH * matrix.itemsize)
    panels = room.view(matrix.dtype).reshape(len(firsts), -1, WIDTH)
    for panel, first in zip(panels, firsts, strict=True):
        panel[...] = matrix[:, first : first + WIDTH]
    return panels


class _Block:
    """Writes the LLVM code for a few rows by one panel. Numba's own loops keep sums in memory."""

    def __init__(self, builder: Any, pointers: dict[str, Any], numbers: dict[str, Any]) -> None:
        self.builder, self.pointers, self.numbers = builder, pointers, numbers
        self.vector = ir.VectorType(ir.FloatType(), WIDTH)

    def emit(self, height: int) -> None:
        b, n = self.builder, self.numbers
        rows = [b.add(n["row"], _number(i)) for i in range(height)]
        starts = [b.load(self._at("starts", row)) for row in rows]
        sums = [cgutils.alloca_once_value(b, self.vector(None)) for _ in rows]
        with cgutils.for_range(b, n["runs"]) as run:
            offset = b.load(self._at("offsets", run.index))
            inputs = [self._at("x", b.add(start, offset)) for start in starts]
            with cgutils.for_range(b, n["length"]) as step:
                term = b.add(b.mul(run.index, n["length"]), step.index)
                weights = self._load("panels", b.add(n["panel"], b.mul(term, _number(WIDTH))))
                self._prefetch(self._at("panels", b.add(n["ahead"], b.mul(term, _number(2)))))
                for total, first in zip(sums, inputs, strict=True):
                    factor = self._repeated(b.load(b.gep(first, [step.index])))
                    product = b.fmul(factor, weights, flags=["contract"])
                    b.store(b.fadd(b.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            self._finish(total, b.add(b.mul(row, n["width"]), n["column"]))

    def _finish(self, total: Any, place: Any) -> None:
        b = self.builder
        # The bias comes last, or it would round each term of an otherwise exact sum.
        b.store(b.fadd(b.load(total), self._load("bias", self.numbers["column"])), total)
        with b.if_then(self.numbers["has_residual"]):
            b.store(b.fadd(b.load(total), self._load("residual", place)), total)
        y = b.load(total)
        for beyond, name in (("<", "low"), (">", "high")):
            bound = self._repeated(self.numbers[name])
            y = b.select(b.fcmp_ordered(beyond, y, bound), bound, y)
        b.store(y, b.bitcast(self._at("out", place), self.vector.as_pointer()), align=4)

    def _at(self, array: str, index: Any) -> Any:
        return self.builder.gep(self.pointers[array], [index])

    def _load(self, array: str, index: Any) -> Any:
        pointer = self.builder.bitcast(self._at(array, index), self.vector.as_pointer())
        return self.builder.load(pointer, align=4)

    def _repeated(self, x: Any) -> Any:
        one = self.builder.insert_element(self.vector(ir.Undefined), x, _number(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), WIDTH)(None))

    def _prefetch(self, pointer: Any) -> None:
        """Into the level 2 cache. It is only a hint, so it may point past the end."""
        args = [pointer, *map(ir.IntType(32), (0, 2, 1))]
        type = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
        hint = cgutils.get_or_insert_function(self.builder.module, type, "llvm.prefetch.p0")
        self.builder.call(hint, args)


def _number(value: int) -> Any:
    return ir.IntType(64)(value)


_ARRAYS = ("x", "starts", "offsets", "panels", "bias", "residual", "out")
_NUMBERS = ("row", "column", "panel", "ahead", "runs", "length", "width", "has_residual")


@intrinsic
def _block(_: Any, height: Any, arrays: Any, numbers: Any, low: Any, high: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        given = zip(_ARRAYS, arrays, cgutils.unpack_tuple(builder, args[1]), strict=True)
        pointers = {name: context.make_array(t)(context, builder, a).data for name, t, a in given}
        scalars = dict(zip(_NUMBERS, cgutils.unpack_tuple(builder, args[2]), strict=True))
        block = _Block(builder, pointers, {**scalars, "low": args[3], "high": args[4]})
        for count in range(1, _HEIGHT + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], _number(count))):
                block.emit(count)

    return numba.void(height, arrays, numbers, low, high), emit


@compiled
def multiply(
    x: Array,
    starts: Array,
    offsets: Array,
    panels: Array,
    first: int,
    last: int,
    bias: Array,
    residual: Array,
    low: np.float32,
    high: np.float32,
    out: Array,
) -> None:
    """Fill the columns of `out` that the panels from `first` up to `last` stand for.

    The inputs of a row lie in `x` as runs of one length, at `offsets` from its entry in `starts`.
    `residual` is like `out`, or empty. No index is checked.
    """
    (count, width), terms = out.shape, panels.shape[1]
    arrays = (x, starts, offsets, panels, bias, residual, out)
    sizes = (len(offsets), terms // len(offsets), width, residual.size > 0)
    block = max(_BLOCK_TERMS // terms // _HEIGHT * _HEIGHT, _LEAST_BLOCK_ROWS)
    for top in range(0, count, block):
        bottom = min(top + block, count)
        for panel in range(first, last):
            column, at = min(panel * WIDTH, width - WIDTH), panel * terms * WIDTH
            for row in range(top, bottom, _HEIGHT):
                # Each pass over this panel fetches a part of the next.
                ahead = at + terms * min(WIDTH + (row - top) // _HEIGHT * 2, 2 * WIDTH - 2)
                numbers = (row, column, at, ahead, *sizes)
                _block(min(bottom - row, _HEIGHT), arrays, numbers, low, high)
