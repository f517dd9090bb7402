"""Turning pixels into the bytes of an image file."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import STRING, Array, as_array
from graphferry.graph.traits import Within
from graphferry.ops.rules import DISCRETE, ints, require, sample

_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_CHUNK_SIZE = 8192
_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"


def _pixels(*shape: int) -> Array:
    return ints(*shape, low=0, high=256).astype(np.uint8)


def _filtered(image: Array) -> bytes:
    """The rows, each behind the number of the filter that leaves the least in it."""
    height, width, channels = image.shape
    step = channels * image.itemsize
    rows = image.astype(image.dtype.newbyteorder(">"), order="C").view(np.uint8).reshape(height, -1)
    padded = np.pad(rows.astype(np.int16), [(1, 0), (step, 0)])
    left, above, corner = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    neighbours = np.stack([left, above, corner])
    paeth = np.choose(abs(left + above - corner - neighbours).argmin(0), neighbours)
    guesses = np.stack([0 * left, left, above, (left + above) // 2, paeth])
    residues = (rows - guesses).astype(np.uint8)
    costs = abs(residues.view(np.int8).astype(np.int16)).sum(-1, dtype=float)
    # libpng tries no filter that needs a neighbour which the image lacks altogether.
    costs[[2, 3, 4] * (height == 1) + [1, 3, 4] * (width == 1)] = np.inf
    best = costs.argmin(0)
    return np.column_stack([best.astype(np.uint8), residues[best, np.arange(height)]]).tobytes()


def _deflated(data: bytes, level: int) -> bytes:
    """libpng shrinks the window to fit the data, and declares a still smaller one."""
    window = min((len(data) + 261).bit_length(), zlib.MAX_WBITS)
    stream = zlib.compressobj(level, zlib.DEFLATED, window, 9, zlib.Z_FILTERED)
    packed = stream.compress(data) + stream.flush()
    declared = min(max((len(data) - 1).bit_length(), 8), zlib.MAX_WBITS)
    header = (declared - 8) << 12 | zlib.DEFLATED << 8 | packed[1] & 0xE0
    return struct.pack(">H", header + 31 - header % 31) + packed[2:]


def _png(image: Array, level: int) -> bytes:
    height, width, channels = image.shape
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _COLOR_TYPES[channels])
    data = _deflated(_filtered(image), level)
    parts = [b"IDAT" + data[at : at + _CHUNK_SIZE] for at in range(0, len(data), _CHUNK_SIZE)]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, *parts, b"IEND")
    )


def _png_types(images: Value, level: int) -> TensorType:
    if images.dtype not in (np.uint8, np.uint16) or not -1 <= level <= 9:
        raise GraphFerryError(f"cannot write {images.type} as a PNG at level {level}")
    return TensorType(STRING, images.shape and images.shape[:-3])


@primitive(
    "encode_png",
    types=_png_types,
    grad=DISCRETE,
    samples=lambda: [sample(_pixels(4, 5, 3)), sample(_pixels(2, 3, 2, 1), level=9)],
)
def encode_png(images: Array, /, level: int = -1) -> Array:
    """A PNG of each (height, width, channels) image, with the choices that libpng makes."""
    if images.ndim < 3 or 0 in images.shape[-3:] or images.shape[-1] not in _COLOR_TYPES:
        raise GraphFerryError(f"a PNG needs pixels of 1 to 4 channels, got shape {images.shape}")
    files = [_png(image, level) for image in images.reshape(-1, *images.shape[-3:])]
    return np.array(files, STRING).reshape(images.shape[:-3])


def _jpeg_types(image: Value, quality: Value, unit: str, **attrs: object) -> TensorType:
    require(quality, "i")
    if image.dtype != np.uint8 or unit not in ("in", "cm"):
        raise GraphFerryError(f"cannot write {image.type} as a JPEG with dots per {unit!r}")
    return TensorType(STRING, ())


@primitive(
    "encode_jpeg",
    types=_jpeg_types,
    grad=DISCRETE,
    samples=lambda: [sample(_pixels(9, 17, 3), 80), sample(_pixels(3, 2, 1), 5, optimize=True)],
    domain={1: Within(0, 100)},
)
def encode_jpeg(
    image: Array,
    quality: Array,
    /,
    progressive: bool = False,
    optimize: bool = False,
    subsample: bool = True,
    density: Sequence[int] = (300, 300),
    unit: str = "in",
    xmp: str = "",
) -> Array:
    """A JPEG of a grey or RGB image. With `subsample`, colour has half the resolution."""
    from PIL import Image

    if image.ndim != 3 or image.shape[2] not in (1, 3) or not min(image.shape) > 0:
        raise GraphFerryError(f"a JPEG needs pixels of 1 or 3 channels, got shape {image.shape}")
    if max(image.shape) > 65500 or not 0 <= quality.item() <= 100:
        raise GraphFerryError("a JPEG has at most 65500 pixels a side, and a quality of 0 to 100")
    is_grey, file = image.shape[2] == 1, io.BytesIO()
    Image.fromarray(image[..., 0] if is_grey else image).save(
        file,
        "JPEG",
        quality=quality.item(),
        progressive=progressive,
        optimize=optimize,
        subsampling="4:2:0" if subsample and not is_grey else "4:4:4",
    )
    # The JFIF segment ends at byte 20. Pillow cannot give its density in centimetres.
    data, note = file.getvalue(), _XMP_HEADER + xmp.encode(errors="surrogateescape")
    if len(note) > 65533:
        raise GraphFerryError("the XMP metadata does not fit in a JPEG segment")
    dots = struct.pack(">BHH", 1 if unit == "in" else 2, *(size & 0xFFFF for size in density))
    segment = b"\xff\xe1" + struct.pack(">H", len(note) + 2) + note if xmp else b""
    return as_array(data[:13] + dots + data[18:20] + segment + data[20:])
