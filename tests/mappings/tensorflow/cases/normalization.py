from tests.arrays import floats
from tests.mappings.tensorflow.harness import raw, tf
from tests.mappings.tensorflow.layouts import in_both_layouts

IMAGES = floats(2, 3, 5, 4)
SCALE, OFFSET, MEAN = (floats(4, seed=seed) for seed in range(3))
VARIANCE = floats(4, low=0.1)
GIVEN = {"scale": SCALE, "offset": OFFSET, "mean": MEAN, "variance": VARIANCE}
NO_HISTORY = {**GIVEN, "mean": floats(0), "variance": floats(0)}


def first_outputs(count, item):
    return item.using(
        build=lambda *inputs: item.build(*inputs)[:count],
        reference=lambda *inputs: (item.reference or item.build)(*inputs)[:count],
    )


def global_normalization(scaled):
    return raw(
        "BatchNormWithGlobalNormalization",
        t=IMAGES,
        m=MEAN,
        v=VARIANCE,
        beta=OFFSET,
        gamma=SCALE,
        variance_epsilon=0.01,
        scale_after_normalization=scaled,
    ).using(
        producer=8,
        reference=lambda *fed: tf.nn.batch_normalization(
            IMAGES, MEAN, VARIANCE, OFFSET, SCALE if scaled else None, 0.01
        ),
    )


INFERENCE = [raw("FusedBatchNormV3", x=IMAGES.astype("f2"), **GIVEN, is_training=False)]
TRAINING = [
    raw("FusedBatchNormV3", x=IMAGES.astype("f2"), **NO_HISTORY),
    raw("FusedBatchNormV3", x=IMAGES[:1, :1, :1], **NO_HISTORY),
    raw("FusedBatchNormV3", x=floats(2, 3, 2, 3, 4), **NO_HISTORY, data_format="NDHWC"),
    raw("FusedBatchNormV3", x=floats(2, 4, 2, 3, 3), **NO_HISTORY, data_format="NCDHW"),
]
for op_type in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    INFERENCE += in_both_layouts(op_type, "x", x=IMAGES, **GIVEN, is_training=False, epsilon=0.1)
    TRAINING += [
        *in_both_layouts(op_type, "x", x=IMAGES, **GIVEN, exponential_avg_factor=0.25),
        raw(op_type, x=IMAGES, **NO_HISTORY),
    ]

CASES = [
    # TensorFlow leaves the later outputs uninitialised.
    *(first_outputs(3, item) for item in INFERENCE),
    *(first_outputs(5, item) for item in TRAINING),
    global_normalization(scaled=True),
    global_normalization(scaled=False),
    raw("LRN", input=IMAGES),
    raw("LRN", input=IMAGES[:0]),
    raw("LRN", input=IMAGES.astype("f2"), depth_radius=0),
    raw("LRN", input=floats(1, 2, 2, 9), depth_radius=2, bias=2.0, alpha=0.3, beta=0.75),
]
