import numpy as np
import tensorflow as tf

from tests.arrays import floats, ints
from tests.mappings.tensorflow.harness import raw

MODES = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
KERNELS = [
    "box",
    "triangle",
    "gaussian",
    "keyscubic",
    "mitchellcubic",
    "lanczos1",
    "lanczos3",
    "lanczos5",
]
IMAGES = floats(2, 7, 5, 3)
SPOTTED = floats(1, 12, 12, 1)
SPOTTED[0, 3, 4], SPOTTED[0, 9, 11] = np.nan, np.inf
BOXES = np.float32([[0, 0, 1, 1], [0.9, 0.7, 0.1, 0.2], [-0.3, 0.25, 1.4, 0.75], [0.5] * 4])


def scaled(images=IMAGES, scale=(0.6, 1.7), **attrs):
    return raw(
        "ScaleAndTranslate",
        images=images,
        size=np.int32([5, 9]),
        scale=np.float32(scale),
        translation=np.float32([0.7, -1.25]),
        **attrs,
    )


def cropped(size, image=IMAGES, boxes=BOXES, owners=(1, 0, 1, 1), **attrs):
    return raw(
        "CropAndResize",
        image=image,
        boxes=boxes,
        box_ind=np.int32(owners),
        crop_size=np.int32(size),
        **attrs,
    )


CASES = [
    *(
        raw(op, images=IMAGES, size=np.int32([4, 11]), **mode)
        for op in ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic")
        for mode in MODES
    ),
    *(
        raw(op, images=images, size=[5, 8])
        for op in ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic", "ResizeArea")
        for images in (SPOTTED, floats(0, 3, 3, 2))
    ),
    raw("ResizeNearestNeighbor", images=IMAGES.astype(tf.bfloat16.as_numpy_dtype), size=[1, 9]),
    raw("ResizeBilinear", images=IMAGES, size=[7, 5]),
    raw("ResizeBilinear", images=IMAGES, size=np.int32([0, 2])).using(fails="positive"),
    raw("ResizeArea", images=IMAGES, size=np.int32([3, 8]), align_corners=True),
    *(scaled(kernel_type=kernel) for kernel in KERNELS),
    scaled(ints(1, 9, 4, 2), kernel_type="triangle", antialias=False),
    scaled(scale=(-1, 1)).using(fails="positive"),
    cropped([4, 3], extrapolation_value=-7.5),
    cropped([5, 3], method="nearest"),
    cropped([1, 1], ints(2, 4, 6, 1, dtype=np.uint8)),
    cropped([2, 2], boxes=floats(0, 4), owners=()),
    cropped([2, 2], owners=(0, 0, 2, 0)).using(fails="out of range"),
    cropped([2, 2], owners=(0, -1, 0, 0)).using(fails="out of range"),
]
