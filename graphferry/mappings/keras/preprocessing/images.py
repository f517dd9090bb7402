"""Resizing and cropping, and the augmentations, which are idle in inference."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import is_integer
from graphferry.mappings.keras.operations.image import (
    RESIZES_TO_FLOAT,
    as_batch,
    aspect_box,
    centre_crop,
    resize,
)
from graphferry.mappings.keras.preprocessing import preprocessing_layer
from graphferry.mappings.keras.site import Site

_FOR_BOXES = ["bounding_box_format"]


@preprocessing_layer("Resizing", ignores=_FOR_BOXES)
def resizing(
    x: Value,
    *,
    height: int,
    width: int,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
    site: Site,
) -> Value:
    how = interpolation, antialias, crop_to_aspect_ratio, pad_to_aspect_ratio, fill_mode, fill_value
    y = as_batch(lambda x: resize(x, (height, width), *how), x, data_format)
    if not site.is_keras3:
        return site.cast(y)
    if is_integer(x.dtype) and y.dtype != x.dtype and site.version >= RESIZES_TO_FLOAT:
        return ops.saturating_cast(ops.rint(y), x.dtype)
    return ops.cast(y, x.dtype)


@preprocessing_layer("CenterCrop", ignores=_FOR_BOXES)
def center_crop(
    x: Value, *, height: int, width: int, data_format: str | None = None, site: Site
) -> Value:
    """An image that is too small is enlarged."""

    def fitted(x: Value) -> Value:
        def enlarged() -> list[Value]:
            return [site.cast(resize(x, (height, width), crop_to_aspect_ratio=True))]

        is_large = (ops.size_of(x, 1) >= height) & (ops.size_of(x, 2) >= width)
        (y,) = ops.cond(is_large, lambda: [centre_crop(x, (height, width))], enlarged)
        return ops.ensure_shape(y, (None, height, width, None))

    return as_batch(fitted, site.cast(x), data_format)


@preprocessing_layer("AutoContrast", ignores=[*_FOR_BOXES, "data_format"])
def auto_contrast(x: Value, *, value_range: tuple[float, float], site: Site) -> Value:
    """Keras takes the extremes over axes 1 and 2 of a batch, whatever the data format."""
    x, (bottom, top) = site.cast(x), value_range
    low, high = (op(x, (-3, -2), keepdims=True) for op in (ops.reduce_min, ops.reduce_max))
    stretched = ops.divide_no_nan(x - low, high - low) * (top - bottom) + bottom
    return ops.select(high > low, stretched, x)


_TRAINING = "A call with `training=True` is refused."
_CASTING = """AugMix CutMix Mosaic RandAugment RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomPerspective RandomRotation RandomSharpness RandomShear
    RandomTranslation RandomZoom Solarization"""
_PASSING = """Equalization MaxNumBoundingBoxes MixUp RandomBrightness RandomColorDegeneration
    RandomColorJitter RandomContrast RandomGrayscale RandomHue RandomInvert RandomPosterization
    RandomSaturation RandomHeight RandomWidth"""


@preprocessing_layer(*_CASTING.split(), *_PASSING.split(), limits=_TRAINING)
def augmentation(x: Value, *, site: Site, **for_training: Any) -> Value:
    site.refuse_training()
    passing = _PASSING.split() if site.version >= (3, 6) else ["RandomHeight", "RandomWidth"]
    return x if site.layer.op in passing else site.cast(x)


@preprocessing_layer("RandomCrop", ignores=[*_FOR_BOXES, "rng_type"], limits=_TRAINING)
def random_crop(
    x: Value, *, height: int, width: int, data_format: str | None = None, site: Site
) -> Value:
    """Until Keras 3.8, it gives an image of its size in inference too."""
    site.refuse_training()
    if site.version >= (3, 8):
        return x

    def fitted(x: Value) -> Value:
        if site.version < (3, 6):
            return resize(x, (height, width), crop_to_aspect_ratio=True)
        # It starts where the largest box of its aspect ratio does, but cuts out only its own size.
        box = aspect_box(x, (height, width))
        top, left = ((ops.size_of(x, axis) - side) // 2 for axis, side in enumerate(box, 1))
        return resize(x[:, top : top + height, left : left + width], (height, width))

    return site.cast(as_batch(fitted, site.cast(x), data_format))
