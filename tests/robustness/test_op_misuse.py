"""A file can give any op any operands. Each op computes or refuses, and never crashes."""

import random

import numpy as np
import pytest

from graphferry import ops
from graphferry.api.model import Model
from graphferry.errors import suppress_refusal
from graphferry.graph import OPS, Builder, Program, Source, TensorType, Value
from graphferry.graph.dtypes import as_dtype
from graphferry.graph.interpreter import Runner

DTYPES = ["string", "bool", "int32", "uint8", "uint64", "float32", "bfloat16", "complex64", "int4"]
# The inputs of a subgraph get their types from its node, so they cannot be at odds with it.
BUILTIN = [n for n, op in OPS.items() if op.is_builtin and op.samples and not op.regions]


def retyped(x, dtype):
    if dtype == "string":
        return np.full(x.shape, b"1", object)
    return np.ones(x.shape, as_dtype(dtype))


def reshaped(x):
    yield from (x[None], x.ravel(), np.resize(x, ()), np.resize(x, (0,) * max(x.ndim, 1)))


def misuses(arrays, attrs):
    """Changes to one sample, as (inputs, attributes). A list stands for a sequence."""
    for dtype in DTYPES:
        yield [retyped(x, dtype) if x.dtype == arrays[0].dtype else x for x in arrays], attrs
    for position, x in enumerate(arrays):
        for other in (*(retyped(x, dtype) for dtype in DTYPES), *reshaped(x), [x]):
            yield [*arrays[:position], other, *arrays[position + 1 :]], attrs
    for changed in ([], arrays[:-1], arrays + arrays[-1:]):
        yield changed, attrs
    for name in attrs:
        for other in (
            None,
            True,
            -1,
            0,
            7,
            0.5,
            "",
            (),
            (0,),
            (-9, 9),
            ((1,),),
            as_dtype("string"),
        ):
            yield arrays, attrs | {name: other}


def attempt(op, inputs, attrs, known):
    """`known` is how much the graph tells of each input: "contents", "shape" or "dtype"."""
    arrays = [x[0] if isinstance(x, list) else x for x in inputs]
    with suppress_refusal():
        with Builder() as builder, builder.at(Source("node", op.name)):
            types = [TensorType(x.dtype, None if known == "dtype" else x.shape) for x in arrays]
            values = [builder.input(type) for type in types]
            values = list(map(ops.constant, arrays)) if known == "contents" else values
            values = [
                ops.sequence_unstack(value[None]) if isinstance(x, list) else value
                for x, value in zip(inputs, values, strict=True)
            ]
            results = op(*values, **attrs)
            graph = builder.finish(results if isinstance(results, tuple) else [results])
        with suppress_refusal():
            Runner(graph)(*arrays)
        ends = {"x": graph.inputs, "y": graph.outputs}
        names = [tuple(f"{end}{n}" for n in range(len(ends[end]))) for end in ends]
        Model(Program(graph, *names))(*arrays)
        return True
    return False


def attempts(name):
    for inputs, attrs in OPS[name].samples()[:2]:
        given = [x.known if isinstance(x, Value) else x for x in inputs]
        lists = [isinstance(x, list) and any(isinstance(y, np.ndarray) for y in x) for x in given]
        firsts = [x[0] if is_list else x for x, is_list in zip(given, lists, strict=True)]
        arrays = [ops.constant(0.0 if x is None else x).known for x in firsts]
        for changed, new_attrs in misuses(arrays, attrs):
            # Where the sample has a sequence, the tensor is the misuse.
            operands = [
                (x[0] if isinstance(x, list) else [x]) if is_list else x
                for x, is_list in zip(changed, [*lists, False], strict=False)
            ]
            for known in ("contents", "shape", "dtype"):
                yield OPS[name], operands, new_attrs, known


@pytest.mark.filterwarnings("ignore")
def test_a_few_misuses_of_each_op():
    rng, outcomes = random.Random(0), []
    for every in (list(attempts(name)) for name in BUILTIN):
        outcomes += [attempt(*chosen) for chosen in rng.sample(every, min(len(every), 6))]
    assert 0 < sum(outcomes) < len(outcomes)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_every_misuse_of_each_op():
    outcomes = [attempt(*chosen) for name in BUILTIN for chosen in attempts(name)]
    assert 0 < sum(outcomes) < len(outcomes)
