"""ND4J's reductions, distances and conditions, each against a formula on one slice."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph import Kind

NAN, INF = np.nan, np.inf
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"]
AXES = [None, 0, -1, (0, 2), (2, -1, 1), ()]
TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float64": 1e-12}


def plogp(values):
    return -sum(v * np.log(v) for v in values if v != 0)


def cosine(a, b):
    return a @ b / np.sqrt((a @ a) * (b @ b))


SAME, FLOAT, LONG, BOOL = Kind.REDUCE_SAME, Kind.REDUCE_FLOAT, Kind.REDUCE_LONG, Kind.REDUCE_BOOL
FORMULAS = {
    ops.count_zero: ("countZero", LONG, 1, lambda v: np.sum(v == 0)),
    ops.asum: ("asum", SAME, 4, lambda v: np.abs(v).sum()),
    ops.amax: ("amax", SAME, 5, lambda v: np.abs(v).max(initial=0)),
    ops.amean: ("amean", FLOAT, 1, lambda v: np.abs(v).sum() / np.float64(len(v))),
    ops.norm1: ("reduce_norm1", FLOAT, 2, lambda v: np.linalg.norm(v, 1)),
    ops.norm2: ("reduce_norm2", FLOAT, 3, np.linalg.norm),
    ops.norm_max: ("reduce_normmax", FLOAT, 4, lambda v: np.abs(v).max(initial=0)),
    ops.squared_norm: ("reduce_sqnorm", FLOAT, 7, lambda v: v @ v),
    ops.entropy: ("entropy", FLOAT, 8, plogp),
    ops.log_entropy: ("logentropy", FLOAT, 9, lambda v: np.log(plogp(v))),
    ops.shannon_entropy: ("shannonentropy", FLOAT, 10, lambda v: plogp(v**2)),
    ops.argamax: ("argamax", Kind.CUSTOM, 2, lambda v: np.abs(v).argmax() if len(v) else -1),
    ops.argamin: ("argamin", Kind.CUSTOM, 3, lambda v: np.abs(v).argmin() if len(v) else -1),
    ops.reduce_any: ("any", BOOL, 0, np.any),
    ops.reduce_all: ("all", BOOL, 1, np.all),
    ops.has_nan: ("hasnan", BOOL, 4, lambda v: np.isnan(v).any()),
    ops.has_inf: ("hasinf", BOOL, 5, lambda v: np.isinf(v).any()),
    ops.manhattan_distance: ("manhattan", Kind.REDUCE3, 0, lambda a, b: np.abs(a - b).sum()),
    ops.euclidean_distance: ("euclidean", Kind.REDUCE3, 1, lambda a, b: np.linalg.norm(a - b)),
    ops.cosine_similarity: ("cosinesimilarity", Kind.REDUCE3, 2, cosine),
    ops.dot: ("dot", Kind.REDUCE3, 3, np.dot),
    ops.cosine_distance: ("cosinedistance", Kind.REDUCE3, 5, lambda a, b: 1 - cosine(a, b)),
    ops.jaccard_distance: (
        "jaccarddistance",
        Kind.REDUCE3,
        6,
        lambda a, b: 1 - np.minimum(a, b).sum() / np.maximum(a, b).sum(),
    ),
    ops.hamming_distance: (
        "hammingdistance",
        Kind.REDUCE3,
        7,
        lambda a, b: np.sum(a != b) / np.float64(len(a)),
    ),
}
IDENTITIES = {
    **{op: row[:3] for op, row in FORMULAS.items()},
    ops.match_condition: ("match_condition", LONG, 2),
    ops.match_condition_transform: ("match_condition_transform", Kind.TRANSFORM_BOOL, 5),
    ops.first_index: ("first_index", Kind.INDEXREDUCE, 4),
    ops.last_index: ("last_index", Kind.INDEXREDUCE, 5),
    ops.pairwise_and: ("and", Kind.PAIRWISE_BOOL, 7),
    ops.pairwise_or: ("or", Kind.PAIRWISE_BOOL, 8),
    ops.pairwise_xor: ("xor", Kind.PAIRWISE_BOOL, 9),
    ops.pairwise_not: ("not", Kind.PAIRWISE_BOOL, 10),
    ops.is_inf: ("isinf", Kind.TRANSFORM_BOOL, 1),
    ops.is_nan: ("isnan", Kind.TRANSFORM_BOOL, 2),
    ops.is_finite: ("isfinite", Kind.TRANSFORM_BOOL, 3),
    **{
        getattr(ops, name): (name, Kind.CUSTOM, None)
        for name in (
            *("boolean_and", "boolean_or", "boolean_xor", "boolean_not"),
            *("decode_threshold", "encode_bitmap", "decode_bitmap"),
        )
    },
}
FOREIGN_NAMES = {
    "reduce_norm1": (None, "ReduceL1"),
    "reduce_norm2": ("EuclideanNorm", "ReduceL2"),
    "reduce_sqnorm": (None, "ReduceSumSquare"),
    "any": ("Any", None),
    "all": ("All", None),
    "boolean_and": ("LogicalAnd", "And"),
    "boolean_or": ("LogicalOr", "Or"),
    "boolean_xor": (None, "Xor"),
    "boolean_not": ("LogicalNot", "Not"),
    "isinf": ("IsInf", "IsInf"),
    "isnan": ("IsNan", "IsNaN"),
    "isfinite": ("IsFinite", None),
}


def each(chosen):
    return pytest.mark.parametrize("op", chosen, ids=lambda op: op.name)


def by_slice(formula, arrays, axes, keepdims):
    """`formula` of each slice, flattened in row-major order, in float64."""
    shape = arrays[0].shape
    gone = set(range(len(shape)) if axes is None else np.mod(np.ravel(axes), len(shape)))
    result = np.empty([1 if axis in gone else size for axis, size in enumerate(shape)])
    for index in np.ndindex(result.shape):
        key = tuple(slice(None) if axis in gone else i for axis, i in enumerate(index))
        with np.errstate(all="ignore"):
            result[index] = formula(*(np.ravel(x.astype(np.float64)[key]) for x in arrays))
    return result if keepdims else result.squeeze(tuple(map(int, gone)))


def traced(op, arrays, known=lambda shape: shape, **attrs):
    types = {f"x{i}": gf.TensorType(x.dtype, known(x.shape)) for i, x in enumerate(arrays)}
    return gf.trace(lambda **inputs: op(*inputs.values(), **attrs), **types)


def result_dtype(op, dtype):
    if op.kind in (FLOAT, Kind.REDUCE3):
        return "float32" if dtype.kind in "iu" else dtype
    return {SAME: dtype, BOOL: "bool"}.get(op.kind, "int64")


def assert_follows(op, formula, arrays, axes, keepdims=False, in_graphs=False, **attrs):
    attrs |= {"axes": axes, "keepdims": keepdims}
    results = [op(*arrays, **attrs)]
    for known in (tuple, lambda shape: [None] * len(shape), lambda _: None) if in_graphs else ():
        results.append(traced(op, arrays, known, **attrs)(*arrays))
    expected = by_slice(formula, arrays, axes, keepdims)
    for result in results:
        assert result.dtype == result_dtype(op, arrays[0].dtype)
        tolerance = TOLERANCES.get(result.dtype.name, 1e-6)
        assert_allclose(result.astype(np.float64), expected, tolerance, tolerance, strict=True)


def operands(op, dtype, shape, low=-3):
    """Few distinct values, so that zeros and ties are common."""
    rng = np.random.default_rng(0)
    whole = rng.integers(0 if dtype == "uint8" else low, 4, (2, *shape))
    both = ops.cast(whole if "int" in dtype else whole / 4, dtype)
    return list(both[: 2 if op.kind is Kind.REDUCE3 else 1])


@each(FORMULAS)
def test_every_dtype_and_form_of_axes(op):
    for dtype in DTYPES:
        for low in (-3, 0):
            for number, axes in enumerate(AXES):
                arrays = operands(op, dtype, (2, 3, 4), low)
                assert_follows(op, FORMULAS[op][3], arrays, axes, bool(number % 2))


@each(FORMULAS)
def test_in_graphs_and_with_empty_tensors(op):
    for shape, axes in [((2, 3, 4), (2, 0)), ((2, 0), 1), ((2, 0), 0), ((3, 2), None), ((3,), ())]:
        assert_follows(op, FORMULAS[op][3], operands(op, "float32", shape, 0), axes, False, True)


@each(FORMULAS)
def test_nan_and_infinity(op):
    x = np.array([[0.5, NAN, 0.25, NAN], [NAN, 0.5, 0, 0], [0.5, INF, 0.25, 0], [0, 0, -0.0, 0]])
    arrays = [x, np.full_like(x, 0.5)][: 2 if op.kind is Kind.REDUCE3 else 1]
    assert_follows(op, FORMULAS[op][3], arrays, 1)


@each(FORMULAS)
def test_scalars_the_sentinel_axis_and_out(op):
    arrays = operands(op, "float32", (2, 3), low=1)
    expected = op(*arrays)
    out = np.zeros_like(expected)
    assert op(*arrays, axes=2**31 - 1, out=out) is out
    assert_array_equal(out, expected)
    scalars = [x[0, 0] for x in arrays]
    assert_array_equal(op(*scalars, axes=0), op(*(x[None] for x in scalars)), strict=True)
    with pytest.raises(gf.GraphFerryError, match="out of range"):
        op(*arrays, axes=2)


def test_integers_do_not_wrap_on_the_way():
    x = np.int8([5, -128, 127])
    assert (ops.argamax(x), ops.argamin(x), ops.norm1(x), ops.norm_max(x)) == (1, 0, 260, 128)
    assert ops.count_zero(np.zeros(300, np.int8)) == ops.count_zero(np.zeros(300, bool)) == 300
    assert ops.manhattan_distance(np.uint8([0, 200]), np.uint8([200, 0])) == 400
    assert ops.hamming_distance(np.int64([2**60, 1]), np.int64([2**60 + 1, 1])) == 0.5
    assert ops.norm2(np.float16([300, 400])) == 500


def test_distances_broadcast():
    rows, query = np.float32([[1, 0], [3, 4]]), np.float32([2])
    assert_allclose(ops.cosine_similarity(rows, query, 1), [0.5**0.5, 7 / 50**0.5], 1e-6)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.entropy, [0, 0.5], [0, -1 - math.log(0.5)]),
        (ops.log_entropy, [0, 0.5], [0, (-1 - math.log(0.5)) / plogp([0.5])]),
        (ops.shannon_entropy, [0, -0.5], [0, 1 + math.log(0.25)]),
        (lambda x: ops.norm2(x, [1, -1]), [[0, 0], [3, -4]], [[0, 0], [0.6, -0.8]]),
        (lambda x: ops.euclidean_distance(x, np.float32([1, 2])), [1, 2], [0, 0]),
        (ops.amax, [-2, 2, 1], [-0.5, 0.5, 0]),
        (ops.amax, [0, 0], [0, 0]),
        (ops.norm1, [0, -3], [0, -1]),
        (ops.argamax, [1, 2], [0, 0]),
        (lambda x: ops.hamming_distance(x, x), [1, 2], [0, 0]),
    ],
)
def test_gradients_at_zeros_and_ties(function, x, expected):
    x = np.float32(x)
    assert_allclose(gf.grad(traced(function, [x]))(x), expected, 1e-6)


CONDITIONS = {
    "near": lambda x, c: abs(x - c) <= 0.5,
    "not_near": lambda x, c: abs(x - c) > 0.5,
    "less": operator.lt,
    "greater": operator.gt,
    "less_equal": operator.le,
    "greater_equal": operator.ge,
    "abs_less": lambda x, c: abs(x) < c,
    "abs_greater": lambda x, c: abs(x) > c,
    "infinite": lambda x, c: math.isinf(x),
    "nan": lambda x, c: math.isnan(x),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "abs_greater_equal": lambda x, c: abs(x) >= c,
    "abs_less_equal": lambda x, c: abs(x) <= c,
    "finite": lambda x, c: math.isfinite(x),
    "not_finite": lambda x, c: not math.isfinite(x),
}


@pytest.mark.parametrize(("mode", "name"), list(enumerate(CONDITIONS)))
def test_conditions_agree_with_python_numbers(mode, name):
    special = [NAN, INF, -INF, -0.0, 1, 1.5, -1.5, 2.25, -300]
    arrays = [np.float16(special), np.float64(special), np.uint8([0, 1, 2, 255])]
    for x in (*arrays, np.int8([-128, -2, -1, 0, 1, 2, 127]), np.int64([2**60, 2**60 + 1, -1])):
        for value in (0, 1, 1.5, -1.5, 128, 300, INF, NAN, *[2**60] * (x.itemsize == 8)):
            expected = np.array([CONDITIONS[name](item, value) for item in x.tolist()])
            for condition in (mode, name):
                mask = ops.match_condition_transform(x, condition, value, eps=0.5)
                assert_array_equal(mask, expected, f"{x} {value}", strict=True)


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        (ops.match_condition, lambda v: np.sum(v > 0.25)),
        (ops.first_index, lambda v: [*np.flatnonzero(v > 0.25), -1][0]),
        (ops.last_index, lambda v: [-1, *np.flatnonzero(v > 0.25)][-1]),
    ],
)
def test_matches_are_counted_and_found(op, formula):
    for shape in ((2, 3, 4), (2, 1, 0)):
        for axes in AXES:
            arrays = operands(op, "float32", shape)
            assert_follows(op, formula, arrays, axes, False, True, condition="greater", value=0.25)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
def test_pairwise_logic(dtype):
    x, y = np.array([[0], [1], [2]]).astype(dtype), np.array([0, 1, 2]).astype(dtype)
    logic = {ops.pairwise_and: "and", ops.pairwise_or: "or", ops.pairwise_xor: "xor"}
    for op, name in logic.items():
        for comparable in (0, 1):
            expected = getattr(np, f"logical_{name}")(x != comparable, y != comparable)
            assert_array_equal(op(x, y, comparable), expected, strict=True)
    assert_array_equal(ops.pairwise_not(x, y), x != y, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.match_condition([1], 16), "unknown condition 16"),
        (lambda: ops.match_condition([1], "<"), "one of near, not_near, less"),
        (lambda: ops.match_condition([1], "less", "1"), "to be a number"),
        (lambda: ops.first_index([1], "near", eps=-1), "eps must be"),
        (lambda: ops.norm2([True]), "expected integer or float"),
        (lambda: ops.dot(np.ones(2), np.ones(3)), "broadcast"),
        (lambda: ops.dot(np.ones(2), np.ones(2, np.int8)), "one dtype"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        call()


@each(IDENTITIES)
def test_identity_and_foreign_names(op):
    assert (op.name, op.kind, op.number) == IDENTITIES[op]
    assert gf.mappings.find_op(op.name) is op
    look_ups = [
        (gf.mappings.tensorflow_name, gf.mappings.from_tensorflow),
        (gf.mappings.onnx_name, gf.mappings.from_onnx),
    ]
    for name, (to, back) in zip(FOREIGN_NAMES.get(op.name, (None, None)), look_ups, strict=True):
        if name:
            assert to(op.name) == name and back(name) is op
        else:
            with pytest.raises(gf.NoOpNameFoundException, match=op.name):
                to(op.name)
