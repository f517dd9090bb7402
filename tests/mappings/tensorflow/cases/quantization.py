import numpy as np
import tensorflow as tf

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import case, raw

# Multiples of a tenth meet many ties, which the order of the arithmetic decides.
X = np.concatenate([np.arange(-60, 60, dtype=np.float32) / 10, floats(120)]).reshape(4, 3, 20)
LOWS, HIGHS = np.float32([-1, 0, -5.1]), np.float32([3, 2.5, -0.5])
MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
TYPES = (tf.quint8, tf.qint8, tf.quint16, tf.qint16, tf.qint32)


def scalar(number):
    return np.array(number, np.float32)


def quantized(dtype, low=-1.3, high=3.8, **attrs):
    return raw(
        "QuantizeV2", input=X, min_range=scalar(low), max_range=scalar(high), T=dtype, **attrs
    )


def dequantized(stored, low=-1.3, high=3.8, **attrs):
    def build(x, low, high):
        return tf.raw_ops.Dequantize(
            input=tf.bitcast(x, stored), min_range=low, max_range=high, **attrs
        )

    storage = np.iinfo(stored.name[1:])
    x = ints(4, 3, 5, dtype=storage.dtype, low=storage.min, high=storage.max + 1)
    return case("Dequantize", build, x, scalar(low), scalar(high))


def round_trip(version, low=-1.0, high=2.0, x=X, **attrs):
    low, high = np.array(low, x.dtype), np.array(high, x.dtype)
    return raw(f"QuantizeAndDequantize{version}", input=x, input_min=low, input_max=high, **attrs)


def slice_by_slice(x, highs, lows):
    """TensorFlow's CPU kernel rejects a given range for each slice."""
    parts = [
        tf.quantization.quantize_and_dequantize_v2(
            x[:, i], lows[i], highs[i], range_given=True, narrow_range=True
        )
        for i in range(3)
    ]
    return tf.stack(parts, 1)


CASES = [
    raw("FakeQuantWithMinMaxArgs", inputs=X),
    raw("FakeQuantWithMinMaxArgs", inputs=X, min=-0.3, max=2.7, num_bits=4),
    raw("FakeQuantWithMinMaxArgs", inputs=X, min=0.5, max=3.3, num_bits=4, narrow_range=True),
    *(
        raw("FakeQuantWithMinMaxVars", inputs=X, min=scalar(low), max=scalar(high), num_bits=bits)
        for low, high, bits in [(-6, 6, 8), (-0.3, 2.7, 4), (-3, 3, 4), (0, 0, 8), (-4, -1, 16)]
    ),
    raw(
        "FakeQuantWithMinMaxVarsPerChannel",
        inputs=np.repeat(X[..., None], 4, -1),
        min=np.float32([-6, 0, -0.3, -3]),
        max=np.float32([6, 0, 2.7, 3]),
        num_bits=4,
    ),
    raw("FakeQuantWithMinMaxVars", inputs=X, min=scalar(0.7), max=scalar(-1.2)),
    raw("FakeQuantWithMinMaxArgs", inputs=awkward(16)),
    round_trip("V2", x=awkward(16), range_given=True),
    round_trip("V2"),
    round_trip("V2", x=np.zeros(3, np.float32)),
    round_trip("V2", x=floats(0, 2)),
    round_trip("V2", -4, 3.5, range_given=True, round_mode="HALF_UP", num_bits=4),
    round_trip("V2", 2, 1, range_given=True).using(fails="minimum"),
    round_trip("V4", -4, 3.5, range_given=True, num_bits=4),
    round_trip("V4", x=floats(9, dtype=np.float64), range_given=True, signed_input=False),
    round_trip("V4", LOWS, HIGHS, range_given=True, axis=1, narrow_range=True).using(
        reference=slice_by_slice
    ),
    round_trip("V4", LOWS, HIGHS, axis=1),
    *(quantized(dtype, mode=mode) for dtype in TYPES for mode in MODES),
    quantized(tf.qint8, LOWS, HIGHS, axis=1, mode="MIN_FIRST").using(fails="axis"),
    quantized(tf.qint8, -25.4, 25.4, mode="SCALED", round_mode="HALF_TO_EVEN", narrow_range=True),
    quantized(tf.quint8, 0, 0, ensure_minimum_range=0.5),
    quantized(tf.quint8, 2, 1).using(fails="minimum"),
    *(quantized(tf.qint8, LOWS, HIGHS, axis=1, mode=mode) for mode in MODES[::2]),
    *(dequantized(dtype, mode=mode) for dtype in TYPES for mode in MODES),
    dequantized(tf.qint8, LOWS, HIGHS, axis=1, mode="SCALED", narrow_range=True).using(
        ranked_only=True
    ),
    dequantized(tf.quint8, LOWS, HIGHS, axis=1).using(ranked_only=True),
    dequantized(tf.quint8, dtype=tf.bfloat16),
]
