"""Resizing as Keras does it, which is by `tf.image.resize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow import resampling

_KERNELS = {
    "bilinear": "triangle",
    "bicubic": "keyscubic",
    **{name: name for name in ("lanczos3", "lanczos5", "gaussian", "mitchellcubic")},
}


def resize_images(
    x: Value, size: Sequence[Any], interpolation: str, antialias: bool = False
) -> Value:
    """`x` has its channels last. The result is float32, except from "nearest"."""
    sizes = ops.integers(size)
    plain = {
        "nearest": resampling.resize_nearest,
        "bilinear": resampling.resize_linear,
        "bicubic": resampling.resize_cubic,
    }
    if interpolation == "area":
        return resampling.resize_area(x, sizes, align_corners=False)
    if interpolation == "nearest" or (interpolation in plain and not antialias):
        return plain[interpolation](x, sizes, align_corners=False, half_pixel_centers=True)
    kernel = choice(interpolation, _KERNELS, "interpolation")
    scale = ops.cast(sizes, FLOAT32) / ops.cast(ops.shape_of(x)[1:3], FLOAT32)
    return resampling.scale_and_translate(
        x, sizes, scale, ops.constant([0, 0], FLOAT32), kernel_type=kernel, antialias=antialias
    )
