"""TensorFlow's ops on the parts of complex numbers."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.mappings import tensorflow_op

# The importer checks each result against Tout, which the input's dtype already decides.
tensorflow_op.renames(
    {
        "Angle": ops.angle,
        "Complex": ops.complex_from_parts,
        "Conj": ops.conj,
        "Imag": ops.imag,
        "Real": ops.real,
    },
    ignores=["Tout"],
)


@tensorflow_op("ComplexAbs", ignores=["Tout"])
def complex_abs(x: Value) -> Value:
    return abs(x)


@tensorflow_op("ConjugateTranspose")
def conjugate_transpose(x: Value, perm: Value) -> Value:
    return ops.conj(ops.transpose(x, ops.ensure_rank(perm, 1)))
