import numpy as np

from tests.arrays import complexes, floats, ints, strings
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.cases.sparse import AT, NOWHERE, SHAPE, SHUFFLED, WORDS, i64
from tests.mappings.tensorflow.harness import raw

CUBE = i64([1, 2, 0], [0, 1, 3], [1, 0, 2], [1, 2, 3], [0, 1, 1])
CUBE_SHAPE = i64(2, 3, 4)
OTHER = i64([0, 0], [0, 3], [2, 0], [3, 4])


def parts(prefix, indices, values, shape=SHAPE):
    return {f"{prefix}indices": indices, f"{prefix}values": values, f"{prefix}shape": shape}


def reduced(op, values, axes, keep_dims, at=CUBE):
    inputs = parts("input_", at, values, CUBE_SHAPE)
    return raw(f"SparseReduce{op}", **inputs, reduction_axes=axes, keep_dims=keep_dims)


def product(values, b, at=SHUFFLED, **attrs):
    return raw("SparseTensorDenseMatMul", **parts("a_", at, values), b=b, **attrs)


PAIR = {
    **parts("a_", AT, np.float32([0.25, 2, -1])),
    **parts("b_", OTHER, np.float32([-3, -2, 5, 1])),
}
SET = i64([0, 0, 0], [0, 0, 1], [0, 0, 2], [1, 1, 0], [1, 1, 3]), i32(3, 1, 3, 2, 0), i64(2, 2, 4)

CASES = [
    raw("SparseReorder", **parts("input_", CUBE, strings(*"abcde"), CUBE_SHAPE)),
    raw("SparseReorder", **parts("input_", NOWHERE, floats(0))),
    raw(
        "SparseConcat",
        indices=[AT, NOWHERE, SHUFFLED],
        values=[WORDS, WORDS[:0], WORDS[::-1]],
        shapes=[SHAPE, i64(4, 2), i64(4, 4)],
        concat_dim=-1,
    ),
    *(
        raw("SparseSlice", **parts("", SHUFFLED, WORDS), start=start, size=size)
        for start, size in [(i64(1, 0), i64(9, 2)), (i64(0, 7), i64(2, 2))]
    ),
    raw("SparseSplit", split_dim=np.array(-1), **parts("", OTHER, floats(4)), num_split=3),
    raw("SparseAdd", **PAIR, thresh=0.5),
    raw("SparseAdd", **parts("a_", NOWHERE, ints(0)), **parts("b_", AT, ints(3)), thresh=0),
    raw("SparseSparseMaximum", **PAIR),
    raw("SparseSparseMinimum", **PAIR),
    raw("SparseDenseCwiseAdd", **parts("sp_", SHUFFLED, floats(3)), dense=floats()),
    raw("SparseDenseCwiseMul", **parts("sp_", CUBE, floats(5), CUBE_SHAPE), dense=floats(3, 1)),
    raw("SparseDenseCwiseDiv", **parts("sp_", AT, i32(7, -7, 1)), dense=i32(2, 2, 2, 2, 2)),
    raw("SparseDenseCwiseMul", **parts("sp_", AT, floats(3)), dense=floats(4)).using(
        fails="broadcast"
    ),
    reduced("Sum", floats(5), scalar(-1), False),
    reduced("Sum", ints(5), [0, 1, 2], False),
    reduced("Sum", floats(0), [1], True, CUBE[:0]),
    reduced("Max", floats(5, high=0), i32(0, 2), True),
    reduced("SumSparse", floats(5), i32(), False),
    reduced("SumSparse", floats(5), i32(2, 2), True),
    reduced("MaxSparse", ints(5), i32(0, -1), False),
    reduced("Sum", ints(5), i32(3), False).using(fails="out of range"),
    raw("SparseSoftmax", **parts("sp_", CUBE, floats(5) * 60, CUBE_SHAPE)),
    product(floats(3), floats(5, 2)),
    product(floats(0), floats(5, 2), NOWHERE.astype(np.int32)),
    product(complexes(3), complexes(2, 4), adjoint_a=True, adjoint_b=True),
    product(floats(3), floats(4, 2)).using(fails="inner sizes"),
    *(
        raw(
            "DenseToSparseSetOperation",
            set1=ints(2, 2, 3, low=0, high=4),
            **parts("set2_", *SET),
            set_operation=op,
        )
        for op in ("a-b", "b-a", "intersection")
    ),
    raw(
        "SparseToSparseSetOperation",
        **parts("set1_", AT, WORDS),
        **parts("set2_", OTHER, strings("z", "a", "", "d"), i64(4, 7)),
        set_operation="union",
    ),
    raw("SetSize", **parts("set_", *SET)),
    raw("SetSize", **parts("set_", SHUFFLED, WORDS)).using(fails="out of order"),
    raw("RaggedFillEmptyRows", value_rowids=i64(3, 0, 3), values=WORDS, nrows=5, default_value="?"),
]
