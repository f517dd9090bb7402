import numpy as np

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import raw, tf
from tests.mappings.tensorflow.layouts import in_both_layouts

IMAGES, FILTER, VOLUMES = floats(2, 7, 6, 4), floats(3, 2, 4, 5), floats(2, 4, 5, 6, 2)
ONES, SAME = [1, 1, 1, 1], {"strides": [1, 2, 2, 1], "padding": "SAME"}
EXPLICIT = {"strides": ONES, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
GEOMETRIES = [
    {"strides": ONES, "padding": "VALID"},
    {"strides": ONES, "padding": "SAME", "dilations": [1, 2, 3, 1]},
    SAME,
    EXPLICIT,
]
UNEVEN = {"strides": [1, 3, 2, 1], "padding": "VALID"}
IN_3D = {"strides": [1, 2, 1, 3, 1], "padding": "SAME"}

CASES = [
    *in_both_layouts("Conv2D", "input", input=IMAGES, filter=FILTER, **UNEVEN),
    *in_both_layouts("Conv2D", "input", input=IMAGES, filter=floats(1, 1, 4, 3), **SAME),
    raw("Conv2D", input=IMAGES, filter=floats(1, 1, 4, 3), **EXPLICIT),
    raw("Conv2D", input=IMAGES, filter=floats(3, 3, 2, 6), **SAME),
    raw("Conv2D", input=IMAGES[:0], filter=FILTER, **SAME),
    raw("Conv2D", input=ints(1, 5, 5, 2), filter=ints(2, 2, 2, 3), **SAME),
    raw("Conv2D", input=IMAGES.astype("f2"), filter=FILTER.astype("f2"), **SAME),
    raw("Conv2D", input=IMAGES, filter=floats(1, 1, 3, 3), **SAME).using(fails="does not fit"),
    *in_both_layouts(
        "Conv3D", "input", "NCDHW", input=VOLUMES, filter=floats(2, 3, 2, 2, 3), **IN_3D
    ),
    *in_both_layouts("Conv", "input", "CHANNELS_FIRST", input=IMAGES, filter=FILTER, **SAME),
    raw("Conv", input=floats(2, 3, 5, 5, 4), filter=FILTER, batch_dims=2, **SAME),
    raw("Conv", input=VOLUMES, filter=floats(2, 3, 2, 2, 3), **IN_3D),
    raw("DepthwiseConv2dNative", input=IMAGES, filter=floats(3, 3, 4, 1), **SAME),
    raw("DepthwiseConv2dNative", input=IMAGES[..., :1], filter=floats(3, 3, 1, 2), **SAME),
    # TensorFlow's CPU kernel ignores the dilations.
    raw("DepthwiseConv2dNative", input=IMAGES, filter=FILTER, **GEOMETRIES[1]).using(
        reference=lambda *fed: tf.nn.depthwise_conv2d(
            IMAGES, FILTER, ONES, "SAME", dilations=[2, 3]
        )
    ),
    raw(
        "Conv2DBackpropInput",
        input_sizes=[7, 6],
        filter=FILTER,
        out_backprop=floats(2, 4, 3, 5),
        **SAME,
    ),
    *in_both_layouts(
        "Conv3DBackpropInputV2",
        "out_backprop",
        "NCDHW",
        input_sizes=list(VOLUMES.shape),
        filter=floats(2, 3, 2, 2, 3),
        out_backprop=floats(2, 2, 5, 2, 3),
        **IN_3D,
    ),
    raw("Dilation2D", input=ints(1, 5, 5, 2), filter=ints(3, 3, 2), rates=ONES, **SAME),
    raw("Dilation2D", input=awkward(2, 5, 5, 2), filter=floats(1, 2, 2), rates=ONES, **SAME),
    raw("ExtractImagePatches", images=ints(1, 4, 4, 2), ksizes=[1, 3, 3, 1], rates=ONES, **SAME),
]
for geometry in GEOMETRIES:
    CASES += in_both_layouts("Conv2D", "input", input=IMAGES, filter=FILTER, **geometry)
for geometry in (SAME, EXPLICIT):
    CASES += in_both_layouts(
        "DepthwiseConv2dNative", "input", input=IMAGES, filter=FILTER, **geometry
    )
for geometry, size in ((SAME, (4, 3)), (UNEVEN, (2, 3)), (EXPLICIT, (8, 6))):
    CASES += in_both_layouts(
        "Conv2DBackpropInput",
        "out_backprop",
        input_sizes=np.array(IMAGES.shape, np.int32),
        filter=FILTER,
        out_backprop=floats(2, *size, 5),
        **geometry,
    )
for geometry in (SAME, UNEVEN):
    CASES += [
        raw("Dilation2D", input=IMAGES, filter=floats(3, 2, 4), rates=[1, 2, 3, 1], **geometry),
        raw(
            "ExtractImagePatches",
            images=IMAGES,
            ksizes=[1, 3, 2, 1],
            rates=[1, 2, 3, 1],
            **geometry,
        ),
    ]
