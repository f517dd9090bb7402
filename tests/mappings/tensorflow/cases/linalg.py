from itertools import product

import numpy as np

from tests.arrays import assert_close, awkward, bools, complexes, floats, ints
from tests.mappings.tensorflow.harness import case, raw, tf

SINGULAR = np.float32([[1, 2], [2, 4]])
SQUARE = floats(2, 4, 4, dtype="f8")
COMPLEX = complexes(2, 3, 3, dtype="c16")


def einsum(equation, *shapes, draw=floats):
    operands = [draw(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return raw("Einsum", inputs=operands, equation=equation)


def same_values(ours, theirs):
    """For a decomposition without its vectors, whose outputs TensorFlow leaves unset."""
    assert_close(ours[0], theirs[0])


def same_up_to_phase(ours, theirs):
    same_values(ours, theirs)
    count = ours[0].shape[-1]
    phases = np.sum(ours[1].conj() * theirs[1], -2, keepdims=True)[..., :count]
    for got, want in zip(ours[1:], theirs[1:], strict=True):
        assert got.shape == want.shape
        assert_close(got[..., :count] * phases, want[..., :count])


CASES = [
    einsum("abc,cde->abde", (2, 3, 4), (4, 2, 5)),
    einsum("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    einsum("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 2), draw=ints),
    einsum("...ij,...jk->...ki", (2, 1, 3, 4), (5, 4, 2), draw=complexes),
    einsum("i...j,j->...", (2, 3, 4), (4,)),
    einsum("ij,jk->ik", (2, 0), (0, 3)),
    einsum("i,j->ji", (2,), (3,)),
    einsum(",->", (), ()),
    einsum("iiji->j", (3, 3, 2, 3)),
    einsum("ij->ijji", (2, 3)),
    einsum("ii->i", (2, 3)).using(fails="differ in size"),
    einsum("abc,bc->a", (2, 3, 4), (4, 3)).using(fails="broadcast"),
    raw("Cholesky", input=SQUARE + 8 * np.eye(4)),
    raw("Cholesky", input=COMPLEX @ COMPLEX.conj().swapaxes(1, 2)),
    # Where a matrix has no factor, TensorFlow leaves the upper triangle uninitialised.
    case(
        "Cholesky",
        lambda x: tf.linalg.band_part(tf.linalg.cholesky(x), -1, 0),
        np.float32([[[2, 0], [1, 2]], [[1, 0], [2, 1]]]),
    ),
    raw("Lu", input=SQUARE, output_idx_type=tf.int64),
    raw("Lu", input=floats(2, 1, 1)),
    raw("Lu", input=complexes(6, 5, 5, dtype="c16")),
    raw("Lu", input=floats(0, 2, 2)),
    raw("Lu", input=SINGULAR).using(fails="not invertible"),
    raw("MatrixInverse", input=SINGULAR).using(fails="not invertible"),
    raw("MatrixInverse", input=floats(2, 3)).using(fails="square"),
    raw("MatrixInverse", input=floats(2, 0, 0)),
    raw("MatrixSolve", matrix=SINGULAR, rhs=floats(2, 1)).using(fails="not invertible"),
    raw("MatrixTriangularSolve", matrix=np.float32([[1, 9], [2, 0]]), rhs=floats(2, 2)),
    raw("BatchMatrixInverse", input=SQUARE).using(producer=12),
    raw("BatchMatrixDeterminant", input=SQUARE).using(producer=12),
    raw("Svd", input=floats(2, 4, 3), compute_uv=False).using(compare=same_values),
    raw("Svd", input=awkward(4, 4), compute_uv=False).using(compare=same_values),
    raw("SelfAdjointEigV2", input=SQUARE, compute_v=False).using(compare=same_values),
    raw("SelfAdjointEigV2", input=SQUARE),
    raw("SelfAdjointEigV2", input=floats(3, 5, 5)),
    raw("SelfAdjointEigV2", input=np.ones((2, 2))),
    raw("Svd", input=SQUARE),
    raw("Svd", input=floats(17, 16, dtype="f8")).using(compare=same_up_to_phase),
    raw("SelfAdjointEigV2", input=COMPLEX + COMPLEX.conj().swapaxes(1, 2)).using(
        compare=same_up_to_phase
    ),
    raw("MatrixBandPart", input=awkward(2, 3, 4), num_lower=np.array(1), num_upper=np.array(0)),
    raw("MatrixBandPart", input=bools(4, 3), num_lower=-1, num_upper=1),
    raw("Diag", diagonal=awkward(2, 3)),
    raw("DiagPart", input=floats(2, 3, 2, 3)),
    raw("DiagPart", input=floats(2, 3, 3, 2)).using(fails="halves"),
    raw("MatrixDiag", diagonal=awkward(2, 3)),
    raw("MatrixDiagPart", input=ints(2, 4, 3)),
    raw("MatrixDiagPart", input=ints(2, 0, 3)),
    raw("MatrixDiagPartV2", input=floats(2, 3, 4), k=[-1, 2], padding_value=9.0),
    raw("MatrixDiagPartV3", input=floats(3, 4), k=-1, padding_value=9.0),
    raw("MatrixDiagPartV3", input=floats(3, 4), k=4, padding_value=9.0).using(fails="outside"),
    raw("MatrixSetDiag", input=floats(2, 3, 4), diagonal=awkward(2, 3)),
    raw("MatrixSetDiag", input=floats(3, 4), diagonal=floats(4)).using(fails="do not fit"),
    raw("MatrixSetDiagV2", input=floats(4, 3), diagonal=floats(2, 3), k=[-2, -1]).using(
        static_only=True
    ),
    raw("BatchMatrixSetDiag", input=floats(2, 3, 4), diagonal=floats(2, 3)).using(producer=12),
]
for op, x in product(["MatrixDeterminant", "LogMatrixDeterminant"], [SQUARE, COMPLEX, SINGULAR]):
    CASES.append(raw(op, input=x))
for flag in (False, True):
    CASES += [
        raw("MatrixInverse", input=COMPLEX, adjoint=flag),
        raw("MatrixSolve", matrix=COMPLEX, rhs=complexes(2, 3, 2, dtype="c16"), adjoint=flag),
        *(
            raw("MatrixTriangularSolve", matrix=COMPLEX, rhs=COMPLEX[0], lower=lower, adjoint=flag)
            for lower in (False, True)
        ),
    ]
    for x in (floats(2, 4, 3), floats(3, 5, dtype="f8"), complexes(4, 3)):
        CASES += [
            raw("Qr", input=x, full_matrices=flag),
            raw("Svd", input=x, full_matrices=flag).using(
                compare=same_up_to_phase if np.iscomplexobj(x) else None
            ),
        ]
# TensorFlow infers no shape for a band of diagonals whose sizes are unknown.
for align in ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"):
    band = {"k": [-2, 2], "align": align}
    sizes = {"num_rows": 3, "num_cols": np.array(4, "i4"), "padding_value": 9.0}
    CASES += [
        raw("MatrixDiagPartV3", input=floats(2, 3, 4), padding_value=9.0, **band),
        raw("MatrixSetDiagV3", input=floats(2, 3, 4), diagonal=floats(2, 5, 3), **band).using(
            static_only=True
        ),
        raw("MatrixDiagV3", diagonal=floats(2, 5, 3), **sizes, **band).using(static_only=True),
    ]
for k, rows, columns in [(1, -1, -1), (-1, -1, 5), (2, 3, -1)]:
    sizes = {"num_rows": rows, "num_cols": columns}
    CASES.append(raw("MatrixDiagV2", diagonal=ints(2, 3), k=k, padding_value=7, **sizes))
