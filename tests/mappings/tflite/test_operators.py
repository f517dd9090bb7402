"""Each TFLite operator against LiteRT or, where that has no kernel, against its definition."""

import numpy as np
import pytest

import graphferry as gf
from graphferry.formats.tflite.schema import OPTIONS
from graphferry.mappings import tflite_table
from tests.mappings.tflite.cases import CASES
from tests.mappings.tflite.harness import (
    Graph,
    as_graphs,
    check,
    const,
    floats,
    name_of,
    op,
    out,
    reseed,
    write,
)

NOT_MAPPED = {
    "CONCAT_EMBEDDINGS": "LiteRT has never had a kernel that would define it",
    "STABLEHLO_CUSTOM_CALL": "it means whatever its target does",
    **dict.fromkeys(["CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"], "not an operator"),
}
reseed()
X, Y, Z = floats(3, 4, low=0.1), floats(3, 4, low=0.1), floats(4, 2)


def hlo(name, expected, *inputs, graphs=(), **options):
    result = out(expected.dtype, shape=expected.shape)
    return [Graph([op(f"STABLEHLO_{name}", *inputs, to=result, **options)]), *graphs], expected


def defined():
    unary = {"ABS": abs, "COSINE": np.cos, "EXPONENTIAL": np.exp, "FLOOR": np.floor, "LOG": np.log}
    unary |= {"NEGATE": np.negative, "TANH": np.tanh, "CBRT": np.cbrt, "RSQRT": lambda x: x**-0.5}
    unary |= {"LOGISTIC": lambda x: 1 / (1 + np.exp(-x)), "RESHAPE": np.ravel, "CONVERT": np.int32}
    yield from (hlo(name, function(3 * X), 3 * X) for name, function in unary.items())
    binary = {"DIVIDE": np.divide, "POWER": np.power, "REMAINDER": np.fmod, "SUBTRACT": np.subtract}
    yield from (hlo(name, function(X, Y), X, Y) for name, function in binary.items())
    yield hlo("OR", (X > 0.5) | (Y > 0.5), X > 0.5, Y > 0.5)
    yield hlo("SELECT", np.maximum(X, Y), X > Y, X, Y)
    yield hlo("CLAMP", X.clip(0.3, 0.6), np.float32(0.3), X, np.float32(0.6))
    less = {"comparison_direction": "STABLEHLO_COMPARISON_DIRECTION_LT"}
    yield hlo("COMPARE", X < Y, X, Y, **less)
    yield hlo("CONCATENATE", np.hstack([X, Y]), X, Y, dimension=1)
    yield hlo("TRANSPOSE", X.T, X, permutation=[1, 0])
    yield hlo("BROADCAST_IN_DIM", np.stack([X, X], 1), X, broadcast_dimensions=[0, 2])
    yield hlo("SLICE", X[1:, ::2], X, start_indices=[1, 0], limit_indices=[3, 4], strides=[1, 2])
    yield hlo("DYNAMIC_SLICE", X[1:, 2:], X, np.int32(1), np.int32(9), slice_sizes=[2, 2])
    yield hlo("DYNAMIC_UPDATE_SLICE", np.vstack([X[:1], Y[1:]]), X, Y[1:], const(1), const(0))
    yield hlo("IOTA", np.indices((2, 3), "int32")[1], iota_dimension=1)
    contracted = {"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [0]}
    yield hlo("DOT_GENERAL", X @ Z, X, Z, precision_config=["HIGH", "HIGH"], **contracted)
    axes = {"input_spatial_dimensions": [1], "input_feature_dimension": 2}
    axes |= {"kernel_spatial_dimensions": [0], "kernel_input_feature_dimension": 1}
    axes |= {"kernel_output_feature_dimension": 2, "output_spatial_dimensions": [1]}
    axes |= {"output_feature_dimension": 2, "feature_group_count": 1, "batch_group_count": 1}
    padded = np.pad(X @ Z, [(1, 0), (0, 0)])[None]
    yield hlo("CONVOLUTION", padded, X[None], Z[None], padding=[1, 0], **axes)
    scalars = floats(), floats()
    (add,), _ = hlo("ADD", floats(), *scalars)
    reduction = {"graphs": [add], "dimensions": [1], "body_subgraph_index": 1}
    yield hlo("REDUCE", X.sum(1), X, const(np.float32(0)), **reduction)
    (before,), _ = hlo("COMPARE", np.array(True), *scalars, **less)
    yield hlo("SORT", np.sort(X, 0), X, graphs=[before], comparator_subgraph_index=1)
    test, double = (
        Graph([op("LESS", np.int32(1), const(9), to=out("bool"))]),
        Graph([op("MUL", np.int32(1), const(2))]),
    )
    loop = {"graphs": [test, double], "cond_subgraph_index": 1, "body_subgraph_index": 2}
    yield hlo("WHILE", np.int32(12), np.int32(3), **loop)
    yield [Graph([op("CALL", X, subgraph=1)]), Graph([op("NEG", X)])], -X


DEFINED = list(defined())
RANDOM = {
    "RANDOM_UNIFORM": (op("RANDOM_UNIFORM", const([4000]), to=out()), 0.5, 12**-0.5),
    "RANDOM_STANDARD_NORMAL": (op("RANDOM_STANDARD_NORMAL", const([4000]), to=out()), 0, 1),
    "MULTINOMIAL": (
        op("MULTINOMIAL", np.log([[1, 4]], dtype="f"), const(4000), to=out("int64")),
        0.8,
        0.4,
    ),
}


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_an_operator_gives_what_litert_gives(case, tmp_path):
    check(tmp_path, case)


@pytest.mark.parametrize(("case", "expected"), DEFINED, ids=[name_of(case) for case, _ in DEFINED])
def test_an_operator_with_no_kernel_follows_its_definition(case, expected, tmp_path):
    (result,) = gf.load(write(tmp_path, case)).run(case[0].feeds).values()
    np.testing.assert_allclose(result, expected, 1e-5, strict=True)


@pytest.mark.parametrize(("case", "mean", "deviation"), RANDOM.values(), ids=RANDOM)
def test_a_random_operator_has_its_distribution(case, mean, deviation, tmp_path):
    (draws,) = gf.load(write(tmp_path, case)).run(Graph([case]).feeds, seed=0).values()
    np.testing.assert_allclose([draws.mean(), draws.std()], [mean, deviation], atol=0.05)


def test_every_builtin_is_mapped_and_has_a_case():
    mapped = set(tflite_table().mappings)
    assert OPTIONS.keys() - mapped == NOT_MAPPED.keys()
    cases = [*CASES, *(case for case, _ in DEFINED)]
    tested = {o.name for case in cases for graph in as_graphs(case) for o in graph.operators}
    assert mapped - tested - RANDOM.keys() == {"QUANTIZE", "DEQUANTIZE", "DENSIFY"}  # tested apart


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (op("ADD", X, Y, fused_activation_function="TANH"), "fused_activation_function='TANH'"),
        (op("FULLY_CONNECTED", X, Y, weights_format="SHUFFLED4x16INT8"), "weights_format"),
        (op("MIRROR_PAD", X, const([[0, 0], [0, 0]]), mode=7), "'mode'"),
        (op("ABS", X, to=out("int32")), "should give int32"),
        (op("LSTM", X, None, Y), "left out"),
    ],
)
def test_a_form_with_no_meaning_is_refused(case, message, tmp_path):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(write(tmp_path, case))
