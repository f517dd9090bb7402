"""Contrast-limited adaptive histogram equalisation (CLAHE), which also acts in inference."""

from __future__ import annotations

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.mappings.keras.operations.image import as_batch
from graphferry.mappings.keras.operations.operands import tensor
from graphferry.mappings.keras.operations.reductions import bin_totals
from graphferry.mappings.keras.preprocessing import preprocessing_layer

_LEVELS = 256
_RANGE = (0, _LEVELS - 1)


def _rescaled(x: Value, old: tuple[float, float], new: tuple[float, float]) -> Value:
    if tuple(old) == tuple(new):
        return x
    return (x - old[0]) / (old[1] - old[0]) * (new[1] - new[0]) + new[0]


def _tone_curves(tiles: Value, clip_limit: float) -> Value:
    """For each row of levels, what each level becomes."""
    area = ops.cast(ops.size_of(tiles, 1), FLOAT32)
    counts = bin_totals(tiles, tensor(1.0), _LEVELS)
    if clip_limit > 0:
        kept = ops.minimum(counts, clip_limit * area / _LEVELS)
        counts = kept + ops.reduce_sum(counts - kept, -1, keepdims=True) / _LEVELS
    totals = ops.cumsum(counts, axis=-1)
    span = area - (least := totals[:, :1])
    return ops.clip((totals - least) * _RANGE[1] / ops.select(span > 0, span, 1), *_RANGE)


def _nearest_tiles(size: Value, tile: Value, count: int) -> list[tuple[Value, Value]]:
    """For each pixel along an axis: the tiles whose centres lie around it, with their shares."""
    width = ops.cast(tile, FLOAT32)
    places = (ops.cast(ops.arange(0, size, 1), FLOAT32) - width / 2) / width
    before = ops.cast(whole := ops.floor(places), INT64)
    shares = 1 - (places - whole), places - whole
    return [(ops.clip(before + n, 0, count - 1), share) for n, share in enumerate(shares)]


def _equalized(x: Value, rows: int, columns: int, clip_limit: float) -> Value:
    batch, height, width, channels = ops.shape_of(x)
    tall, wide = (height + rows - 1) // rows, (width + columns - 1) // columns
    levels = ops.cast(ops.clip(ops.move_axis(x, -1, 1), *_RANGE), INT64)
    margins = [[0, 0], [0, 0], [0, tall * rows - height], [0, wide * columns - width]]
    planes, padded = batch * channels, ops.pad(levels, margins, 0, "symmetric")
    tiles = ops.transpose(ops.reshape(padded, [planes, rows, tall, columns, wide]), [0, 1, 3, 2, 4])
    curves = _tone_curves(ops.reshape(tiles, [planes * rows * columns, tall * wide]), clip_limit)
    curves, plane = ops.flatten(curves), ops.reshape(ops.arange(0, planes, 1), [batch, channels])

    def looked_up(row: Value, column: Value) -> Value:
        tile = (plane[..., None, None] * rows + row[:, None]) * columns + column
        return ops.gather(curves, tile * _LEVELS + levels)

    (left, to_left), (right, to_right) = _nearest_tiles(width, wide, columns)
    upper, lower = (
        (looked_up(row, left) * to_left + looked_up(row, right) * to_right) * share[:, None]
        for row, share in _nearest_tiles(height, tall, rows)
    )
    return ops.move_axis(upper + lower, 1, -1)


@preprocessing_layer(
    "ContrastLimitedAdaptiveHistogramEqualization", ignores=["bounding_box_format"]
)
def adaptive_equalization(
    x: Value,
    *,
    value_range: tuple[float, float],
    clip_limit: float,
    tile_grid_size: tuple[int, int],
    data_format: str | None = None,
) -> Value:
    if min(tile_grid_size) < 1:
        raise GraphFerryError(f"its grid of {tile_grid_size} tiles is empty")
    y = _rescaled(ops.cast(x, FLOAT32), value_range, _RANGE)
    y = as_batch(lambda y: _equalized(y, *tile_grid_size, clip_limit), y, data_format)
    return ops.cast(_rescaled(y, _RANGE, value_range), x.dtype)
