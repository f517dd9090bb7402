"""Each decomposition computes what its op's kernel does, and none leads back to its own op."""

import graphlib
from dataclasses import replace

import numpy as np
import pytest

from graphferry import ops
from graphferry.graph import rewrite
from graphferry.graph.dtypes import is_complex, is_float
from graphferry.passes.lowering import lower
from scripts.count_core_ops import core_ops
from tests.arrays import assert_close, awkward
from tests.ops.test_registry import (
    OURS,
    as_input,
    each,
    exact,
    inputs_of,
    narrowed,
    program_of,
    run,
    without_sizes,
)
from tests.refusals import refused

BOTH = [op for op in OURS if op.kernel and op.decomposition]
"""The ops whose decomposition can be checked against a kernel."""
ELEMENTWISE = [op for op in BOTH if op.elementwise and not op.is_random]
TAKE_COMPLEX = (ops.not_equal,)
SEARCHES = (ops.zeta, ops.polygamma, ops.igamma, ops.igammac, ops.betainc)
"""These loop until they converge, so they are tried on fewer forms."""


def expanded(program, op):
    """`program` with `op` replaced by its decomposition, and nothing else."""
    graph = rewrite(program.graph, decomposes=lambda other: other is op)
    assert op not in {node.op for node in graph.walk()}
    return replace(program, graph=graph)


def check(op, inputs, attrs, blur=exact):
    program, data = program_of(op, inputs, attrs, blur, constant_literals=True)
    for got, want in zip(run(expanded(program, op), data), run(program, data), strict=True):
        if op.is_random:
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
        else:
            assert_close(got, want)


def real_samples(op):
    calls = [(inputs_of(op, sample), sample.attrs) for sample in op.samples()]
    return [call for call in calls if not any(is_complex(x.data.dtype) for x in call[0])]


@each(BOTH)
def test_agrees_with_the_kernel_on_the_samples(op):
    for inputs, attrs in real_samples(op):
        check(op, inputs, attrs)
        check(op, [narrowed(x, "float32") for x in inputs], attrs, without_sizes)


@each(BOTH)
def test_complex_input_is_computed_or_refused(op):
    for sample in op.samples():
        inputs = inputs_of(op, sample)
        if is_complex(inputs[0].data.dtype) and op in TAKE_COMPLEX:
            check(op, inputs, sample.attrs)
        elif is_complex(inputs[0].data.dtype):
            with refused("expected float input, got complex"):
                check(op, inputs, sample.attrs)


def edge_values(dtype):
    if not is_float(dtype):
        limits = np.iinfo(dtype)
        return np.array([1, 2, 7, limits.max, limits.min + 1, limits.min + 7], dtype)
    with np.errstate(over="ignore"):
        return np.concatenate([awkward(16), [1e-20, 0.999, -30.5, 80, 1e25, -1e25]]).astype(dtype)


@each(ELEMENTWISE)
def test_agrees_with_the_kernel_on_every_combination_of_edge_values(op):
    kinds = {inputs[0].data.dtype.kind for inputs, _ in real_samples(op)}
    dtypes = ["float16", "float32", "float64"] * ("f" in kinds) + ["int8", "uint64"] * (
        "i" in kinds
    )
    count = len(op.samples()[0].inputs)
    for dtype in ["float64"] if op in SEARCHES else dtypes:
        values = edge_values(np.dtype(dtype))
        values = values[:16] if op in SEARCHES else values
        check(op, [as_input(x.copy(), None) for x in np.meshgrid(*[values] * count)], {})


@pytest.mark.parametrize(
    "op",
    [
        ops.softmax,
        ops.log_softmax,
        ops.reduce_logsumexp,
        ops.cumlogsumexp,
        ops.max_pool,
        ops.avg_pool,
        ops.pad,
        ops.sum_to_shape,
    ],
    ids=lambda op: op.name,
)
def test_agrees_with_the_kernel_among_infinities_and_nans(op):
    for (x, *others), attrs in real_samples(op):
        if is_float(x.data.dtype):
            check(op, [x._replace(data=awkward(*x.data.shape, dtype="float64")), *others], attrs)


def test_no_decomposition_leads_back_to_its_op():
    uses = {op: set() for op in BOTH}
    for op in BOTH:
        for inputs, attrs in real_samples(op):
            graph = expanded(program_of(op, inputs, attrs, constant_literals=True)[0], op).graph
            uses[op].update(node.op for node in lower(graph).walk())
    graphlib.TopologicalSorter(uses).prepare()


@pytest.mark.parametrize("op", [ops.erfinv, ops.gelu, ops.conv], ids=lambda op: op.name)
def test_a_back_end_gets_only_the_core_ops_and_those_that_it_declares(op):
    program, data = program_of(op, inputs_of(op, op.samples()[0]), op.samples()[0].attrs)
    graph = lower(program.graph, keep={ops.erfc}, has_kernels=False)
    assert {node.op for node in graph.walk()} <= {*core_ops(), ops.erfc}
    assert_close(run(replace(program, graph=graph), data)[0], run(program, data)[0])
    assert op in {node.op for node in lower(program.graph, keep={op}, has_kernels=False).nodes}


def test_a_numeric_back_end_needs_few_ops():
    assert len(core_ops()) <= 105
