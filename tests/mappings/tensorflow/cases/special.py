import numpy as np

from tests.arrays import awkward, complexes, floats, ints
from tests.mappings.tensorflow.harness import raw, tf

BFLOAT16 = tf.bfloat16.as_numpy_dtype
EDGES = np.float32([np.nan, -2, -1.5, -1, 0, 0.5, 1, 2, 3, 7.5])
UNARY = ["Erf", "Erfc", "Erfinv", "Lgamma", "Digamma", "BesselI0e", "BesselI1e"]
GUARDED = ["DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py"]
MASKED = np.float32([[1, -np.inf, 2], [1000, 0, -1000]])

CASES = [
    *(raw(op, x=awkward(4, 4)) for op in UNARY),
    *(raw(op, x=floats(5, dtype="f8", low=-1, high=1)) for op in UNARY),
    raw("Erf", x=floats(5, dtype="f2")),
    raw("Erfc", x=floats(5, dtype=BFLOAT16)),
    raw("Lgamma", x=floats(0, 2)),
    *(raw(op, x=awkward(16, 1), y=awkward(16)) for op in GUARDED),
    *(
        raw(op, x=complexes(3) * np.float32([0, 1, 1]), y=np.complex64([0, 0, 2j]))
        for op in GUARDED[:3]
    ),
    *(raw(op, a=EDGES[:, None], x=EDGES) for op in ["Igamma", "Igammac", "Polygamma"]),
    raw("Zeta", x=EDGES[:, None], q=EDGES),
    raw("Betainc", **dict(zip("abx", np.meshgrid(EDGES, EDGES, EDGES / 2), strict=True))),
    raw("Betainc", a=floats(low=1), b=floats(4, low=1), x=floats(4, low=0, high=1)),
    raw("ApproximateEqual", x=awkward(4, 4), y=awkward(4, 4) * 1.5, tolerance=0.5),
    raw("L2Loss", t=floats(3, 4)),
    raw("L2Loss", t=floats(3, dtype="f2")),
    raw("L2Loss", t=floats(0)),
    raw("Cross", a=floats(2, 3), b=floats(2, 3, seed=1)),
    raw("Cross", a=ints(3), b=ints(3, seed=1)),
    raw("Cross", a=floats(4), b=floats(4)).using(fails="3 elements"),
    raw("SoftmaxCrossEntropyWithLogits", features=floats(3, 4), labels=floats(3, 4, seed=1)),
    raw("SoftmaxCrossEntropyWithLogits", features=floats(1, 4), labels=floats(3, 1)),
    raw("SoftmaxCrossEntropyWithLogits", features=MASKED, labels=np.eye(2, 3, dtype="f4")),
    raw("SparseSoftmaxCrossEntropyWithLogits", features=MASKED, labels=np.int64([0, 2])),
    raw("SparseSoftmaxCrossEntropyWithLogits", features=floats(0, 3), labels=ints(0)),
    raw(
        "SparseSoftmaxCrossEntropyWithLogits",
        features=floats(2, 3, dtype="f2"),
        labels=np.int32([1, 1]),
    ),
    raw("SparseSoftmaxCrossEntropyWithLogits", features=MASKED, labels=np.int32([0, -1])).using(
        fails="out of range"
    ),
]
