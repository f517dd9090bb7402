"""The buffers of a plan. One is handed out again as soon as nothing will read what it holds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from graphferry.graph.dtypes import Array, DType, aligned_bytes


@dataclass(eq=False)
class Block:
    data: Array
    holders: int = 0
    frame: Hashable = None
    """Set for a block whose zero borders must last, so that only its like may reuse it."""


class Memory:
    def __init__(self) -> None:
        self.size = 0
        self._free: list[Block] = []
        self._free_framed: dict[Hashable, list[Block]] = defaultdict(list)

    def take(self, shape: Sequence[int], dtype: DType) -> tuple[Array, Block]:
        """An uninitialised array, and its block, which the caller now holds."""
        size = math.prod(shape) * dtype.itemsize
        # Of the smallest that fit, the one freed last, which is the likeliest to be in the cache.
        fitting = [block for block in reversed(self._free) if size <= block.data.size]
        block = min(fitting, key=lambda block: block.data.size, default=None)
        if block is None or block.data.size > 16 * size + 4096:
            block = self._new(size)
        else:
            self._free.remove(block)
        block.holders = 1
        return block.data[:size].view(dtype).reshape(shape), block

    def take_framed(
        self, shape: Sequence[int], dtype: DType, margins: Hashable
    ) -> tuple[Array, Block]:
        """An array that is zero within `margins` of its edges, where no step may ever write."""
        # Two take turns, so that a lane can write one while another lane still reads the other.
        if len(free := self._free_framed[frame := (tuple(shape), dtype, margins)]) > 1:
            block = free.pop(0)
        else:
            block = self._new(math.prod(shape) * dtype.itemsize)
            block.data[...], block.frame = 0, frame
        block.holders = 1
        return block.data.view(dtype).reshape(shape), block

    def _new(self, size: int) -> Block:
        self.size += size
        return Block(aligned_bytes(size))

    def release(self, block: Block) -> None:
        block.holders -= 1
        if not block.holders and block.frame is not None:
            self._free_framed[block.frame].append(block)
        elif not block.holders:
            # Only the latest are searched, so that planning stays linear in the number of nodes.
            self._free = [*self._free[-63:], block]
