"""The Keras layers that reshape, pad, crop and repeat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.images import resize_images
from graphferry.mappings.keras.site import Site
from graphferry.mappings.keras.windows import (
    LAST,
    Ints,
    from_channels_last,
    in_each_rank,
    is_channels_first,
    to_channels_last,
)

Margins = tuple[int, int] | Sequence[tuple[int, int]]


@keras_layer("Reshape")
def reshape(x: Value, *, target_shape: Ints) -> Value:
    # A size of -1 is worked out without the batch, which may be open or zero.
    given = ops.reduce_prod(ops.integers([1, *(size for size in target_shape if size >= 0)]))
    rest = ops.reduce_prod(ops.shape_of(x)[1:]) // ops.maximum(given, 1)
    return ops.reshape(x, [ops.size_of(x, 0), *(rest if n < 0 else n for n in target_shape)])


@keras_layer("Flatten")
def flatten(x: Value, *, data_format: str | None = LAST) -> Value:
    if is_channels_first(data_format) and x.ndim > 1:
        x = ops.move_axis(x, 1, -1)
    return x if x.rank == 2 else reshape(x, target_shape=[-1])


@keras_layer("Permute")
def permute(x: Value, *, dims: Ints) -> Value:
    return ops.transpose(x, [0, *dims])


@keras_layer("RepeatVector")
def repeat_vector(x: Value, *, n: int) -> Value:
    return ops.tile(ops.ensure_rank(x, 2)[:, None], [1, n, 1])


def _pairs(margins: Margins) -> list[list[int]]:
    if (pairs := np.reshape(margins, (-1, 2))).min() < 0:
        raise GraphFerryError(f"the margins {margins} are negative")
    return list(pairs.tolist())


@keras_layer(*in_each_rank("ZeroPadding{}D"))
def zero_padding(x: Value, *, padding: Margins, data_format: str = LAST) -> Value:
    x = to_channels_last(x, data_format, len(pairs := _pairs(padding)))
    return from_channels_last(ops.pad(x, [[0, 0], *pairs, [0, 0]], ops.zero(x.dtype)), data_format)


@keras_layer(*in_each_rank("Cropping{}D"))
def cropping(x: Value, *, cropping: Margins, data_format: str = LAST) -> Value:
    kept = [slice(before, -after or None) for before, after in _pairs(cropping)]
    return from_channels_last(to_channels_last(x, data_format, len(kept))[:, *kept], data_format)


@keras_layer(*in_each_rank("UpSampling{}D"))
def upsampling(
    x: Value,
    *,
    size: int | Ints,
    data_format: str = LAST,
    interpolation: str = "nearest",
    site: Site,
) -> Value:
    factors = [size] if isinstance(size, int) else size
    x = to_channels_last(x, data_format, len(factors))
    sizes = [ops.size_of(x, axis) * factor for axis, factor in enumerate(factors, 1)]
    if interpolation == "nearest":
        # The centres of the samples, which rounding cannot move into a neighbour.
        axes = list(range(1, x.ndim - 1))
        y = ops.resize(x, ops.integers(sizes), axes, "nearest", "half_pixel_unshifted")
    else:
        y = resize_images(x, sizes, interpolation)
        y = site.cast(y) if site.is_keras3 else y
    return from_channels_last(y, data_format)
