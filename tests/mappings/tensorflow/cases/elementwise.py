import numpy as np
import tensorflow as tf

from tests.arrays import awkward, bools, complexes, floats, ints, strings
from tests.mappings.tensorflow.harness import raw

BFLOAT16 = tf.bfloat16.as_numpy_dtype
FLOATS = (np.float32, np.float64, np.float16, BFLOAT16)
COMPLEX_TOO = [
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Cos",
    "Cosh",
    "Exp",
    "Expm1",
    "Inv",
    "Log",
    "Log1p",
    "Neg",
    "Reciprocal",
    "Rsqrt",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Sqrt",
    "Square",
    "Tan",
    "Tanh",
]
REAL_ONLY = ["Abs", "Ceil", "Floor", "IsFinite", "IsInf", "IsNan", "Round"]
ACTIVATIONS = ["Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus", "Softsign"]
ARITHMETIC = ["Add", "AddV2", "Sub", "Mul", "Div", "RealDiv", "SquaredDifference"]
ORDERING = [
    "Greater",
    "GreaterEqual",
    "Less",
    "LessEqual",
    "Equal",
    "NotEqual",
    "Maximum",
    "Minimum",
]
DIVISIONS = ["Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"]
DIVISORS = np.array([-3, -2, -1, 1, 2, 5])
DTYPES = (np.bool_, np.uint8, np.int8, np.int32, np.int64, *FLOATS, np.complex64)

CASES = [
    *(raw(op, x=awkward(4, 4, dtype=t)) for op in COMPLEX_TOO + REAL_ONLY for t in FLOATS[:3]),
    *(raw(op, x=complexes(5)) for op in COMPLEX_TOO),
    *(raw(op, x=ints(7)) for op in ("Abs", "Neg", "Round", "Sign", "Square")),
    *(raw(op, features=awkward(4, 4, dtype=t)) for op in ACTIVATIONS for t in FLOATS[:3]),
    *(raw("Rint", x=awkward(16, dtype=t)) for t in FLOATS[:2]),
    # TensorFlow has no Rint for half precision on a CPU; Round also rounds to even.
    raw("Rint", x=awkward(16, dtype=np.float16)).using(reference=tf.round),
    *(raw(op, x=awkward(16, dtype=BFLOAT16)) for op in ("Exp", "Sigmoid", "Tanh", "Rsqrt")),
    raw("LeakyRelu", features=floats(6), alpha=1.5),
    raw("Relu", features=ints(6)),
    raw("Softplus", features=np.float32([-100, -20, 20, 100])),
    *(raw(op, logits=floats(2, 3, 4) * 50) for op in ("Softmax", "LogSoftmax")),
    raw("Softmax", logits=np.float32([[0, -np.inf, 1], [-np.inf] * 3])),
    raw("Softmax", logits=floats(0, 3)),
    *(raw(op, x=awkward(16, 1), y=awkward(16)) for op in ARITHMETIC + ORDERING + ["Pow"]),
    raw("Atan2", y=awkward(16, 1), x=awkward(16)),
    *(raw(op, x=complexes(2, 3), y=complexes(3)) for op in [*ARITHMETIC, "Pow", "Equal"]),
    *(raw(op, x=ints(2, 0, 3), y=ints(3)) for op in ("AddV2", "Less", "Maximum")),
    raw("Mul", x=ints(5, dtype=np.uint8, low=100, high=255), y=np.array(3, np.uint8)),
    raw("Pow", x=ints(6), y=ints(6, low=0, high=4)),
    raw("Pow", x=ints(2), y=np.int32([1, -1])).using(fails="negative"),
    raw("Add", x=strings("a", ""), y=strings("b", "\0")),
    raw("Equal", x=strings("a", "a\0"), y="a"),
    *(
        raw(op, x=np.arange(-7, 8).reshape(-1, 1).astype(t), y=DIVISORS.astype(t))
        for op in DIVISIONS
        for t in (np.int32, np.int64, np.float32)
    ),
    *(raw(op, x=awkward(16, 1), y=awkward(16)) for op in ("FloorDiv", "FloorMod", "TruncateMod")),
    raw("FloorDiv", x=np.float64([1]), y=np.float64([0.1])),
    *(raw(op, x=ints(2), y=np.int32([1, 0])).using(fails="zero") for op in DIVISIONS),
    *(
        raw(op, x=ints(2, 3), y=ints(size), incompatible_shape_error=False)
        for op in ("Equal", "NotEqual")
        for size in (2, 3)
    ),
    *(raw(op, x=bools(4, 1), y=bools(5)) for op in ("LogicalAnd", "LogicalOr")),
    raw("LogicalNot", x=bools(4)),
    *(
        raw("Cast", x=floats(6, low=0, high=99).astype(a), DstT=b)
        for a in DTYPES
        for b in DTYPES[::2]
    ),
    raw("Cast", x=np.float32([-1.9, -0.5, 0.5, 1.9]), DstT=tf.int32),
    raw("Cast", x=awkward(16), DstT=tf.bool),
    raw("Cast", x=np.int32([-1, 256, 300]), DstT=tf.uint8),
    raw("AddN", inputs=[floats(2, 3, seed=seed) for seed in range(3)]),
    raw("AccumulateNV2", inputs=[ints(2), ints(2, seed=1)], shape=[2]),
    raw(
        "ClipByValue",
        t=floats(9),
        clip_value_min=floats(9, seed=1),
        clip_value_max=floats(9, seed=2),
    ),
    raw("ClipByValue", t=ints(9), clip_value_min=-1, clip_value_max=2),
    *(
        raw("Select", condition=bools(*shape), x=awkward(3, 3), y=floats(3, 3))
        for shape in ((), (3,), (3, 3))
    ),
    raw("SelectV2", condition=bools(3), t=awkward(4, 3), e=floats(4, 1)),
    raw("SelectV2", condition=bools(3), t=strings("a", "b", "c"), e="z"),
    raw("StopGradient", input=floats(2)),
]
