"""ONNX's own node tests, through `graphferry.backend`."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from graphferry import backend
from graphferry.importer.onnx.nodes import versions_of
from graphferry.importer.onnx.translation import schema_of
from graphferry.mappings import onnx_table

KNOWN_FAILURES = {
    r"test_bernoulli.*": "the expected values are one particular random draw",
    r"test_training_dropout(_default)?(_mask)?": "the expected values are one particular random draw",
    r"test_logsoftmax_small_.*_float16_.*_expanded(_ver18)?": "the expansion loses a tiny term",
}
"""By pattern, with reasons. A listed test must run and give other values."""


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_similar(expected, result, test):
    # Item by item, since ONNX's comparison cannot take a sequence that holds a scalar.
    if isinstance(expected, list):
        for pair in zip(expected, result, strict=True):
            assert_similar(*pair, test)
    else:
        Runner.assert_similar_outputs([plain(expected)], [result], test.rtol, test.atol)


def failure(test):
    try:
        representation = backend.prepare(test.model)
        for inputs, expected in test.data_sets:
            results = representation.run([plain(x) for x in inputs])
            assert_similar(list(expected), list(results), test)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def test_node_tests():
    assert len(node_tests()) > 1500
    surprises = {}
    for test in node_tests():
        is_known = any(re.fullmatch(pattern, test.name) for pattern in KNOWN_FAILURES)
        problem = failure(test)
        if not ((problem or "").startswith("AssertionError") if is_known else problem is None):
            surprises[test.name] = problem or "passes, so take it off the list"
    assert not surprises, "\n".join(f"{name}: {why}" for name, why in surprises.items())


def test_run_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["y"])
    assert backend.run_node(node, [np.float32([3]), np.float32([1])])["y"].tolist() == [2]
    assert not backend.supports_device("CUDA")


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param("Softsign|Celu|CenterCropPad|LayerNormalization", id="some"),
        pytest.param(".*", id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_an_operator_without_a_mapping_runs_by_its_function_body(chosen, monkeypatch):
    problems, count = {}, 0
    for test in node_tests():
        node, *others = test.model.graph.node
        if others or not re.fullmatch(chosen, node.op_type):
            continue
        schema = schema_of(node.op_type, versions_of(test.model)[node.domain], node.domain)
        has_body = schema.has_function or schema.has_context_dependent_function
        names = test.name, f"{test.name}_expanded"
        is_known = any(re.fullmatch(known, name) for known in KNOWN_FAILURES for name in names)
        if has_body and not is_known:
            with monkeypatch.context() as patch:
                patch.delitem(onnx_table().mappings, f"{node.domain}.{node.op_type}".lstrip("."))
                problems[test.name], count = failure(test), count + 1
    assert count > 20
    assert not any(problems.values()), "\n".join(f"{n}: {p}" for n, p in problems.items() if p)
