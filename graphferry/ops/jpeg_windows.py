"""Reading the size of a JPEG, and decoding a part of it."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, as_array
from graphferry.graph.traits import Within
from graphferry.ops.image_decoding import jpeg_pixels
from graphferry.ops.rules import DISCRETE, ints, require, sample

_NO_COLOR_TRANSFORM = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_TO_RGB = [[0, -22554, 116130], [91881, -46802, 0]]
"""What Cb and Cr add to the luma, in libjpeg's 16-bit fixed point."""
_BLOCK_WIDTH = 16


def _sample_file() -> Array:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(ints(20, 40, 3, low=0, high=256).astype(np.uint8)).save(file, "JPEG")
    return as_array(file.getvalue())


def _header(contents: Array) -> tuple[Any, ...]:
    """The height, the width, the colour space and the subsampling."""
    import simplejpeg

    if contents.ndim or not contents.item().startswith(b"\xff\xd8\xff"):
        raise GraphFerryError("expected a scalar string that holds a JPEG")
    return tuple(simplejpeg.decode_jpeg_header(contents.item()))


def _shape_types(contents: Value) -> TensorType:
    require(contents, "s")
    return TensorType(INT64, [3])


@primitive(
    "jpeg_shape",
    types=_shape_types,
    grad=DISCRETE,
    samples=lambda: [sample(_sample_file())],
    domain={0: Within(being=["image", "jpeg"])},
)
def jpeg_shape(contents: Array, /) -> Array:
    """The height, the width and the number of channels, from the header alone."""
    height, width, space, _ = _header(contents)
    return np.array([height, width, {"Gray": 1, "CMYK": 4, "YCCK": 4}.get(space, 3)], INT64)


def _planes(data: bytes, fast_dct: bool) -> Array:
    """Y, Cb and Cr as they are stored, found by relabelling them as red, green and blue."""
    kept, at = [data[:2], _NO_COLOR_TRANSFORM], 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] not in b"\xda\xff":
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] not in (0xE0, 0xEE):
            kept.append(data[at:end])
        at = end
    if data[at : at + 2] != b"\xff\xda":
        raise GraphFerryError("cropping a JPEG with stray bytes in its header is not supported")
    return jpeg_pixels(b"".join([*kept, data[at:]]), 3, 1, fast_dct, smooth_chroma=False)


def _as_edge(column: Array, is_halved: bool, is_left: bool) -> Array:
    """The RGB of a column of `_planes`, with colour smoothed only from above and below."""
    luma, chroma = column[:, :1].astype(INT64), column[:, 1:].astype(INT64)
    if is_halved:
        rows = np.arange(len(column))
        other = chroma.take(rows + np.where(rows % 2, 1, -1), 0, mode="clip")
        chroma = (4 * (3 * chroma + other) + 7 + is_left) >> 4
    return np.asarray(luma + ((chroma - 128) @ _TO_RGB + 2**15 >> 16)).clip(0, 255)


def _window_types(contents: Value, window: Value, channels: int, **attrs: bool) -> TensorType:
    require(contents, "s")
    require(window, "i")
    if channels not in (0, 1, 3):
        raise GraphFerryError(f"cannot decode {channels} channels of a JPEG")
    return TensorType("uint8", (None, None, channels or None))


@primitive(
    "decode_jpeg_window",
    types=_window_types,
    grad=DISCRETE,
    samples=lambda: [sample(_sample_file(), [3, 16, 9, 8], fast_dct=True)],
    domain={0: Within(being=["image", "jpeg"]), 1: Within(3, 16)},
)
def decode_jpeg_window(
    contents: Array,
    window: Array,
    /,
    channels: int = 0,
    fast_dct: bool = False,
    smooth_chroma: bool = True,
) -> Array:
    """The pixels in a `window` of top, left, height and width, as libjpeg-turbo decodes them.

    It smooths colour without looking past the columns that it decodes, so the first and the last
    column can differ from those of the whole image.
    """
    rows, columns, space, subsampling = _header(contents)
    top, left, height, width = window.tolist() if window.shape == (4,) else [0] * 4
    if not (0 <= top < top + height <= rows and 0 <= left < left + width <= columns):
        raise GraphFerryError(f"the window {window.tolist()} is not inside {rows} by {columns}")
    pixels = jpeg_pixels(contents.item(), channels, 1, fast_dct, smooth_chroma)
    is_smoothed = smooth_chroma and subsampling not in ("444", "440", "411")
    if is_smoothed and pixels.shape[2] == 3 and space != "Gray" and width < columns:
        if space != "YCbCr" or subsampling not in ("420", "422") or left % _BLOCK_WIDTH + width < 3:
            raise GraphFerryError(
                "so narrow a window, or one in a JPEG with such subsampling, is not supported"
            )
        planes, last = _planes(contents.item(), fast_dct), left + width - 1
        if left % _BLOCK_WIDTH == 0:
            pixels[:, left] = _as_edge(planes[:, left], subsampling == "420", is_left=True)
        if last % 2:
            pixels[:, last] = _as_edge(planes[:, last], subsampling == "420", is_left=False)
    return pixels[top : top + height, left : left + width]
