"""The operations on images, which take one image or a batch, with channels first or last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.images import resize_images
from graphferry.mappings.keras.operations.nn import depthwise_conv, each_axis
from graphferry.mappings.keras.operations.operands import (
    F,
    Ints,
    call_with,
    floating,
    operation,
    tensor,
)
from graphferry.mappings.keras.site import Site
from graphferry.mappings.keras.windows import from_channels_last, padding_of, to_channels_last
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.warping import projective_transform
from graphferry.ops.windows import gather_windows

RESIZES_TO_FLOAT = (3, 6)
"""Before this version, Keras 3 casts a resized image back to its dtype, which rounds down."""


def as_batch(function: Callable[[Value], Value], images: Value, data_format: str | None) -> Value:
    """Apply a function that takes a batch with its channels last."""
    if images.ndim == 3:
        return as_batch(function, images[None], data_format)[0]
    return from_channels_last(function(to_channels_last(images, data_format, 2)), data_format)


def _image_operation(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        @operation(name)
        def apply(
            images: Value, *args: Any, data_format: str | None = None, **kwargs: Any
        ) -> Value:
            return as_batch(lambda x: call_with(function, [x, *args], kwargs), images, data_format)

        return function

    return register


_image_operation("RGBToHSV")(lambda x: ops.rgb_to_hsv(x))
_image_operation("HSVToRGB")(lambda x: ops.hsv_to_rgb(x))


@_image_operation("RGBToGrayscale")
def grayscale(x: Value) -> Value:
    if x.dims[-1] == 1:
        return x
    wide = floating(x)
    return ops.cast(wide @ tensor([[0.2989], [0.587], [0.114]], wide.dtype), x.dtype)


def _fitting_sizes(x: Value, size: tuple[int, int]) -> list[Value]:
    """The height that its width calls for at the aspect ratio of `size`, and the other way round."""
    height, width = ops.shape_of(x)[1:3]
    pairs = (width * size[0], size[1]), (height * size[1], size[0])
    return [ops.cast(ops.cast(area, FLOAT32) / side, INT64) for area, side in pairs]


def aspect_box(x: Value, size: tuple[int, int]) -> list[Value]:
    """The sides of the largest box in the image that has the aspect ratio of `size`."""
    sides = zip(ops.shape_of(x)[1:3], _fitting_sizes(x, size), strict=True)
    return [ops.maximum(ops.minimum(*pair), 1) for pair in sides]


def centre_crop(x: Value, size: Any) -> Value:
    for axis, length in enumerate(size, 1):
        start = (ops.size_of(x, axis) - length) // 2
        x = ops.slice_axis(x, axis, start, start + length)
    return x


def resize(
    x: Value,
    size: tuple[int, int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
) -> Value:
    choice(fill_mode, {"constant": None}, "fill_mode")
    if crop_to_aspect_ratio:
        x = centre_crop(x, aspect_box(x, size))
    elif pad_to_aspect_ratio:
        sides = zip(ops.shape_of(x)[1:3], _fitting_sizes(x, size), strict=True)
        margins = [[ops.maximum(fitting - side, 0) // 2] * 2 for side, fitting in sides]
        x = ops.pad(x, [[0, 0], *margins, [0, 0]], tensor(fill_value, x.dtype))
    return resize_images(x, size, interpolation, antialias)


@keras_layer("ops.Resize")
def resize_operation(
    images: Value, *, name: Any = None, data_format: str | None = None, site: Site, **how: Any
) -> Value:
    how.pop("dtype", None)
    y = as_batch(lambda x: call_with(resize, [x], how), images, data_format)
    return y if site.version >= RESIZES_TO_FLOAT else ops.cast(y, images.dtype)


@_image_operation("AffineTransform")
def affine_transform(
    x: Value,
    transform: Value,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
) -> Value:
    return projective_transform(
        x,
        ops.reshape(ops.cast(transform, FLOAT32), [-1, 8]),
        ops.shape_of(x)[1:3],
        tensor(fill_value, FLOAT32),
        interpolation=interpolation.upper(),
        fill_mode=fill_mode.upper(),
    )


@_image_operation("ExtractPatches")
def extract_patches(
    x: Value,
    size: Ints,
    strides: Ints | None = None,
    dilation_rate: Ints = 1,
    padding: str = "valid",
) -> Value:
    window, steps, dilations = (each_axis(n, 2) for n in (size, strides or size, dilation_rate))
    patches = gather_windows(
        x,
        window,
        ops.zero(x.dtype),
        strides=steps,
        dilations=dilations,
        padding=padding_of(padding),
    )
    batch, rows, columns, height, width, channels = ops.shape_of(patches)
    return ops.reshape(patches, [batch, rows, columns, height * width * channels])


def _margins(total: Any, before: int | None, after: int | None) -> list[Any]:
    """The two margins of an axis, where one may be left to follow from their `total`."""
    if sum(x is None for x in (total, before, after)) != 1:
        raise GraphFerryError("each axis needs two of its two margins and its target size")
    return [total - after if before is None else before, total - before if after is None else after]


@_image_operation("PadImages")
def pad_images(
    x: Value,
    top_padding: int | None = None,
    left_padding: int | None = None,
    bottom_padding: int | None = None,
    right_padding: int | None = None,
    target_height: int | None = None,
    target_width: int | None = None,
) -> Value:
    height, width = ops.shape_of(x)[1:3]
    down = _margins(target_height and target_height - height, top_padding, bottom_padding)
    across = _margins(target_width and target_width - width, left_padding, right_padding)
    return ops.pad(x, [[0, 0], down, across, [0, 0]], ops.zero(x.dtype))


@_image_operation("CropImages")
def crop_images(
    x: Value,
    top_cropping: int | None = None,
    left_cropping: int | None = None,
    bottom_cropping: int | None = None,
    right_cropping: int | None = None,
    target_height: int | None = None,
    target_width: int | None = None,
) -> Value:
    height, width = ops.shape_of(x)[1:3]
    top, bottom = _margins(target_height and height - target_height, top_cropping, bottom_cropping)
    left, right = _margins(target_width and width - target_width, left_cropping, right_cropping)
    return x[:, top : height - bottom, left : width - right]


def _filtered(x: Value, kernel: Value, padding: str) -> Value:
    """Each channel under each filter of `kernel`, which is [height, width, filters]."""
    kernel = ops.tile(ops.cast(kernel, x.dtype)[:, :, None], [1, 1, ops.size_of(x, -1), 1])
    return depthwise_conv(x, kernel, padding=padding)


def _gaussian(size: tuple[int, int], sigma: tuple[float, float]) -> Value:
    down, across = (
        ops.softmax(-0.5 * ops.square((ops.float_range(tensor(n)) - (n - 1) / 2) / spread))
        for n, spread in zip(size, sigma, strict=True)
    )
    return (down[:, None] * across)[..., None]


@_image_operation("GaussianBlur")
def gaussian_blur(
    x: Value, kernel_size: tuple[int, int] = (3, 3), sigma: tuple[float, float] = (1.0, 1.0)
) -> Value:
    return _filtered(x, _gaussian(kernel_size, sigma), "same")


@operation("SobelEdges")
def sobel_edges(images: Value, data_format: str | None = None) -> Value:
    def edges(kernel: Any) -> Value:
        def filtered(x: Value) -> Value:
            x = ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], 0, "reflect")
            return _filtered(x, tensor(kernel[..., None]), "valid")

        return as_batch(filtered, images, data_format)

    down = np.outer([-1, 0, 1], [1, 2, 1])
    return ops.stack([edges(down), edges(down.T)], -1)
