import io

import numpy as np
import tensorflow as tf
from PIL import Image

from tests.arrays import floats, ints, strings
from tests.mappings.tensorflow.harness import raw

COLORS = np.concatenate(
    [floats(1, 4, 5, 3, low=0, high=1), ints(1, 4, 5, 3, dtype=np.float32, low=-1, high=3) / 2]
)
BOXES = floats(2, 12, 4, low=-0.3, high=0.7) + np.float32([0, 0, 0.5, 0.5])
PHOTO = Image.fromarray(ints(19, 26, 4, dtype=np.uint8, low=0, high=256))
RGB = PHOTO.convert("RGB")


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decoded(op, data, **attrs):
    return raw(op, contents=strings(data).reshape(()), **attrs)


JPEG, PNG = saved(RGB, "JPEG"), saved(RGB, "PNG")
GIF = saved(RGB, "GIF", save_all=True, append_images=[RGB.rotate(90)])
DEEP = saved(Image.fromarray(ints(3, 4, dtype=np.uint16, low=0, high=65536)), "PNG")
PNGS = [
    *(saved(PHOTO.convert(mode), "PNG") for mode in ("1", "L", "LA", "RGB", "RGBA")),
    saved(RGB.quantize(9), "PNG"),
    saved(RGB.quantize(40), "PNG", transparency=3),
    saved(RGB, "PNG", transparency=RGB.getpixel((0, 0))),
    DEEP,
]

CASES = [
    raw("RGBToHSV", images=COLORS),
    raw("RGBToHSV", images=floats(3, dtype=np.float64)),
    raw("RGBToHSV", images=floats(2, 4)).using(fails="3 channels"),
    raw("HSVToRGB", images=COLORS),
    raw("HSVToRGB", images=floats(0, 3)),
    *(raw("AdjustHue", images=COLORS * 255, delta=np.array(d, "f")) for d in (0.3, -1.7)),
    raw("AdjustHue", images=COLORS, delta=0.5),
    *(raw("AdjustSaturation", images=COLORS, scale=np.array(s, "f")) for s in (0.4, 3, -1)),
    raw("AdjustContrastv2", images=floats(2, 2, 3, 4, 2), contrast_factor=np.array(-1.5, "f")),
    raw("DrawBoundingBoxes", images=floats(2, 9, 8, 1), boxes=BOXES),
    raw("DrawBoundingBoxesV2", images=floats(2, 9, 8, 3), boxes=BOXES, colors=floats(5, 4)),
    raw("DrawBoundingBoxesV2", images=floats(2, 19, 18, 4), boxes=BOXES, colors=floats(0, 4)),
    *(decoded("DecodeJpeg", JPEG, channels=channels) for channels in (0, 1)),
    *(decoded("DecodeJpeg", saved(RGB.convert("L"), "JPEG"), channels=n) for n in (0, 3)),
    *(decoded("DecodeJpeg", JPEG, ratio=ratio) for ratio in (2, 8)),
    decoded("DecodeJpeg", JPEG, fancy_upscaling=False, dct_method="INTEGER_ACCURATE"),
    decoded("DecodeJpeg", PNG),
    decoded("DecodeJpeg", JPEG[:-200]).using(fails="(?i)premature"),
    decoded("DecodeJpeg", GIF).using(fails="2 frames"),
    *(decoded("DecodePng", data, channels=n) for data in PNGS for n in (0, 1, 4)),
    *(decoded("DecodePng", data, dtype=tf.uint16) for data in (PNG, DEEP)),
    decoded("DecodePng", PNG[:200]).using(fails="truncated"),
    *(
        decoded("DecodeImage", data, dtype=t)
        for data in (JPEG, GIF)
        for t in (tf.uint16, tf.float32)
    ),
    decoded("DecodeImage", GIF, expand_animations=False),
    decoded("DecodeImage", saved(RGB.quantize(9), "GIF", transparency=2)),
    *(decoded("DecodeImage", saved(RGB.convert(mode), "BMP")) for mode in ("L", "RGB")),
    decoded("DecodeImage", saved(RGB, "TIFF")).using(fails="not a JPEG"),
]
