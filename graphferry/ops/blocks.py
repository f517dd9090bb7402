"""Moving blocks of pixels between the spatial axes and the batch or the channels."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import INT64
from graphferry.ops.rules import Sample, floats, ints, sample


def _block_count(block: Value) -> int:
    return int(ops.size_of(block, 0).static("the number of block axes"))


def _spatial_widths(x: Value, widths: Value, count: int) -> Value:
    after = ops.rank_of(x) - count - 1
    return ops.pad(ops.cast(widths, INT64), [[1, after], [0, 0]], 0)


def _regrouped(
    x: Value, split: list[Value], order: list[int], joined: list[Value], kept: int
) -> Value:
    """Split the first `kept` axes, reorder the pieces and join them again; the rest stays."""
    rest = ops.shape_of(x)[kept:]
    x = ops.transpose(ops.reshape(x, [*split, ops.reduce_prod(rest)]), [*order, len(order)])
    return ops.reshape(x, ops.concat(ops.integers(joined), rest))


@composite(
    "space_to_batch_nd",
    samples=lambda: [
        sample(floats(1, 3, 4, 2), [2, 3], [[1, 0], [1, 1]]),
        sample(ints(2, 4), [2], [[0, 0]]),
    ],
)
def space_to_batch(x: Value, block: Value, widths: Value, /) -> Value:
    """Pad the axes after the first by `widths`, and deal their elements out into the batch."""
    count, block = _block_count(block), ops.cast(block, INT64)
    x = ops.pad(x, _spatial_widths(x, widths, count), ops.zero(x.dtype))
    batch, sizes = ops.size_of(x, 0), [ops.size_of(x, 1 + i) // block[i] for i in range(count)]
    split = [batch, *(size for i in range(count) for size in (sizes[i], block[i]))]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2)]
    return _regrouped(x, split, order, [batch * ops.reduce_prod(block), *sizes], count + 1)


@composite(
    "batch_to_space_nd",
    samples=lambda: [
        sample(floats(6, 2, 2, 2), [2, 3], [[1, 0], [1, 1]]),
        sample(ints(4, 2), [2], [[0, 0]]),
    ],
)
def batch_to_space(x: Value, block: Value, crops: Value, /) -> Value:
    """The inverse of `space_to_batch`."""
    count, block = _block_count(block), ops.cast(block, INT64)
    batch = ops.size_of(x, 0) // ops.reduce_prod(block)
    sizes = [ops.size_of(x, 1 + i) for i in range(count)]
    split = [*(block[i] for i in range(count)), batch, *sizes]
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i))]
    joined = [batch, *(sizes[i] * block[i] for i in range(count))]
    x = _regrouped(x, split, order, joined, count + 1)
    return ops.pad(x, _spatial_widths(x, -crops, count), ops.zero(x.dtype))


def _depth_samples(*shape: int) -> list[Sample]:
    return [sample(floats(*shape), size=2, channels_outermost=outer) for outer in (False, True)]


@composite("space_to_depth", samples=lambda: _depth_samples(1, 4, 2, 3))
def space_to_depth(x: Value, /, size: int, channels_outermost: bool = False) -> Value:
    """Fold each `size` by `size` block of a channels-last image into the channels.

    The new channels run over (row, column, channel), or over (channel, row, column).
    """
    batch, height, width, channels = ops.shape_of(ops.ensure_rank(x, 4))
    x = ops.reshape(x, [batch, height // size, size, width // size, size, channels])
    x = ops.transpose(x, (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 1, 3, 2, 4, 5))
    return ops.reshape(x, [batch, height // size, width // size, channels * size * size])


@composite("depth_to_space", samples=lambda: _depth_samples(1, 2, 1, 8))
def depth_to_space(x: Value, /, size: int, channels_outermost: bool = False) -> Value:
    """The inverse of `space_to_depth`."""
    batch, height, width, depth = ops.shape_of(ops.ensure_rank(x, 4))
    channels = depth // (size * size)
    block = [channels, size, size] if channels_outermost else [size, size, channels]
    x = ops.reshape(x, [batch, height, width, *block])
    x = ops.transpose(x, (0, 1, 4, 2, 5, 3) if channels_outermost else (0, 1, 3, 2, 4, 5))
    return ops.reshape(x, [batch, height * size, width * size, channels])
