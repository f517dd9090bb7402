import numpy as np

from tests.arrays import awkward, complexes, floats
from tests.mappings.tensorflow.harness import raw, tf

CASES = [
    raw("Complex", real=awkward(4, 4), imag=awkward(4, 4, seed=1)),
    raw("Complex", real=floats(2, 1, dtype="f8"), imag=floats(3, dtype="f8"), Tout=tf.complex128),
    raw("ConjugateTranspose", x=complexes(2, 3, 4), perm=[2, 0, 1]),
    raw("ConjugateTranspose", x=floats(2, 3), perm=np.array([1, 0])),
]
for dtype, part in ((np.complex64, tf.float32), (np.complex128, tf.float64)):
    numbers = np.append(complexes(6), [0, -1, 1j, complex(-1, -0.0)]).astype(dtype)
    CASES += [
        *(raw(op_type, input=numbers, Tout=part) for op_type in ("Angle", "Imag", "Real")),
        raw("ComplexAbs", x=numbers, Tout=part),
        raw("Conj", input=numbers),
    ]
