"""Colour and drawing, on images whose last axis holds the channels."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import FLOAT32, INT64, Array
from graphferry.ops.rules import floats, sample


def _three_channels(x: Value) -> tuple[Value, ...]:
    ops.check(ops.equal(ops.size_of(x, -1), 3), message="the image must have 3 channels")
    return tuple(x[..., channel : channel + 1] for channel in range(3))


def _hue_and_extremes(x: Value) -> tuple[Value, Value, Value]:
    red, green, blue = _three_channels(x)
    low = ops.minimum(ops.minimum(red, green), blue)
    high = ops.maximum(ops.maximum(red, green), blue)
    sixth = 1 / ops.select(high > low, high - low, 1) * (1 / 6)
    not_red = ops.select(
        ops.equal(green, high), sixth * (blue - red) + 2 / 6, sixth * (red - green) + 4 / 6
    )
    hue = ops.select(ops.equal(red, high), sixth * (green - blue), not_red)
    return ops.select(hue < 0, hue + 1, hue), low, high


def _pure_color(hue: Value) -> Value:
    """The RGB of `hue` at full saturation and value."""
    turn = hue * 6
    ramps = abs(turn - 3) - 1, 2 - abs(turn - 2), 2 - abs(turn - 4)
    return ops.clip(ops.concat(*ramps, axis=-1), 0, 1)


def _image() -> Array:
    return floats(2, 3, 2, 3, low=0, high=1)


@composite("rgb_to_hsv", samples=lambda: [sample(_image())])
def rgb_to_hsv(x: Value, /) -> Value:
    """Hue is a fraction of a turn."""
    hue, low, high = _hue_and_extremes(x)
    saturation = ops.select(high > 0, (high - low) / ops.select(high > 0, high, 1), 0)
    return ops.concat(hue, saturation, high, axis=-1)


@composite("hsv_to_rgb", samples=lambda: [sample(_image())])
def hsv_to_rgb(x: Value, /) -> Value:
    hue, saturation, value = _three_channels(x)
    return (1 - saturation + saturation * _pure_color(hue)) * value


@composite("adjust_hue", same="all", samples=lambda: [sample(_image(), np.array(-0.3))])
def adjust_hue(x: Value, turns: Value, /) -> Value:
    hue, low, high = _hue_and_extremes(x)
    return low + (high - low) * _pure_color((hue + turns) % 1)


@composite("adjust_saturation", same="all", samples=lambda: [sample(_image(), np.array(1.4))])
def adjust_saturation(x: Value, factor: Value, /) -> Value:
    hue, saturation, value = _three_channels(rgb_to_hsv(x))
    return hsv_to_rgb(ops.concat(hue, ops.clip(saturation * factor, 0, 1), value, axis=-1))


@composite("adjust_contrast", same="all", samples=lambda: [sample(_image(), np.array(1.4))])
def adjust_contrast(x: Value, factor: Value, /) -> Value:
    """Scale each channel's distance from its mean over the image."""
    mean = ops.reduce_mean(x, (-3, -2), keepdims=True)
    return (x - mean) * factor + mean


def draw_boxes(images: Value, boxes: Value, colors: Value) -> Value:
    """Outline `boxes[image, box]`, as `crop_and_resize` has them, cycling through `colors`."""
    _, height, width, _ = ops.shape_of(images)
    rows, columns = ops.arange(0, height, 1)[:, None, None], ops.arange(0, width, 1)[:, None]
    corners = ops.cast(boxes * ops.cast(ops.integers([height, width] * 2) - 1, FLOAT32), INT64)

    def draw(box: Value, canvas: Value) -> tuple[Value, Value]:
        top, left, bottom, right = (corners[:, box, side, None, None, None] for side in range(4))
        within = (rows >= top) & (rows <= bottom) & (columns >= left) & (columns <= right)
        inner = (rows > top) & (rows < bottom) & (columns > left) & (columns < right)
        return box + 1, ops.select(within & ~inner, colors[box % ops.size_of(colors, 0)], canvas)

    count = ops.size_of(boxes, 1)
    return ops.while_loop(lambda box, _: box < count, draw, [ops.constant(0, INT64), images])[1]
