"""What every op owes, checked on the samples that it declares."""

import copy
from typing import NamedTuple

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS, Builder, Graph, NoGradient, Op, Program, TensorType, inline
from graphferry.graph.dtypes import as_array, is_complex, is_float
from graphferry.graph.interpreter import Runner
from graphferry.graph.randomness import seeded
from graphferry.graph.types import OptionalType, SequenceType, compatible, tensor_type, type_of
from graphferry.importer.ferry import FerrySource
from graphferry.importer.request import Request
from graphferry.ops.rules import DISCRETE
from graphferry.passes.control_gradients import RECORDERS
from tests.refusals import NEEDS_RANK, refused

OURS = [op for op in OPS.values() if op.function.__module__.startswith("graphferry.")]
PRIMITIVES = [op for op in OURS if op.kernel]
SAMPLED = [op for op in OURS if op.samples]
WITH_RULES = [op for op in SAMPLED if not isinstance(op.grad, NoGradient)]

NEED_RANKS = {
    "attention": lambda sample, constant_literals: True,
    "einsum": lambda sample, constant_literals: "..." in sample.attrs["equation"],
    "irfft": lambda sample, constant_literals: True,
    "onehot": lambda sample, constant_literals: not constant_literals,
    "resize": lambda sample, constant_literals: sample.attrs["method"] != "nearest",
    "reverse_sequence": lambda sample, constant_literals: True,
    "spectrogram": lambda sample, constant_literals: True,
}
"""The calls that are refused where the ranks of their inputs are unknown."""
NEED_BLOCK_COUNT = ("space_to_batch_nd", "batch_to_space_nd")
"""These are refused where the length of the block is unknown, since it is their number of axes."""
NO_FLOAT16 = {"rfft": "expected float32 or float64 input, got float16"}
NO_GRADIENT = {
    **dict.fromkeys(
        [("betainc", "x0"), ("betainc", "x1"), ("igamma", "x0"), ("igammac", "x0"), ("zeta", "x0")],
        "its derivative in a parameter has no closed form",
    ),
    ("polygamma", "x0"): "its order is a whole number",
}
"""By op and input, where a rule gives that input a reason in place of a gradient."""
STRAIGHT_THROUGH = (ops.fake_quantize, ops.round_to_grid)
"""Their gradient ignores their rounding, so finite differences cannot check it."""


def each(chosen):
    return pytest.mark.parametrize("op", chosen, ids=lambda op: op.name)


class Input(NamedTuple):
    data: object
    type: object
    is_literal: bool
    """Written as a Python number or list, as shapes and indices often are."""


def inputs_of(op, sample):
    shared = range(len(sample.inputs)) if op.same == "all" else op.same
    typed = [sample.inputs[i].dtype for i in shared if isinstance(sample.inputs[i], np.ndarray)]
    return [
        as_input(data, typed[0] if typed and i in shared else None)
        for i, data in enumerate(sample.inputs)
    ]


def as_input(data, dtype):
    if isinstance(data, gf.Value):
        return Input(data.known, data.type, False)
    if isinstance(data, list) and any(isinstance(item, np.ndarray) for item in data):
        return Input(data, type_of([item for item in data if item is not None]), False)
    is_literal = not isinstance(data, np.ndarray | np.generic)
    array = as_array(data, np.int64 if is_literal and np.size(data) == 0 else dtype)
    return Input(array, type_of(array), is_literal)


def retyped(type, change):
    if isinstance(type, TensorType):
        return change(type)
    return type.__class__(retyped(type.element, change))


def narrowed(x, dtype):
    narrow = {np.dtype("float64"): dtype}
    if dtype == "float32":
        narrow[np.dtype("complex128")] = "complex64"

    def convert(data):
        if isinstance(data, list):
            return [convert(item) for item in data]
        return None if data is None else data.astype(narrow.get(data.dtype, data.dtype))

    type = retyped(x.type, lambda t: TensorType(narrow.get(t.dtype, t.dtype), t.shape))
    return Input(convert(x.data), type, x.is_literal)


def exact(type):
    return type


def without_sizes(type):
    return TensorType(type.dtype, None if type.shape is None else [None] * len(type.shape))


def without_rank(type):
    return TensorType(type.dtype)


def program_of(op, inputs, attrs, blur=exact, constant_literals=False):
    """A program of one call, and the data to run it on."""
    fed = [x for x in inputs if not (constant_literals and x.is_literal)]
    with Builder() as builder:
        args = [
            ops.constant(x.data)
            if constant_literals and x.is_literal
            else builder.input(retyped(x.type, blur))
            for x in inputs
        ]
        # Rebuilding gives a sample's subgraphs the types of these inputs.
        has_subgraph = any(isinstance(attr, Graph) for attr in attrs.values())
        result = op.rebuild(inline, *args, **attrs) if has_subgraph else op(*args, **attrs)
        graph = builder.finish(result if isinstance(result, tuple) else [result])
    input_names = tuple(f"x{i}" for i in range(len(graph.inputs)))
    output_names = tuple(f"y{i}" for i in range(len(graph.outputs)))
    return Program(graph, input_names, output_names), [x.data for x in fed]


def run(program, data):
    with seeded(0):
        return Runner(program.graph)(*data)


def assert_has_type(data, type):
    if isinstance(type, OptionalType):
        if data is not None:
            assert_has_type(data, type.element)
    elif isinstance(type, SequenceType):
        assert isinstance(data, list)
        for item in data:
            assert_has_type(item, OptionalType(type.element))
    else:
        assert isinstance(data, np.ndarray)
        assert data.dtype == type.dtype
        assert compatible(data.shape, type.shape), f"{data.shape} is not {type}"


def assert_types_hold(program, data):
    results = run(program, data)
    for result, output in zip(results, program.graph.outputs, strict=True):
        assert_has_type(result, output.type)
    return results


@each(OURS)
def test_declares_samples(op):
    assert op.samples and op.samples()


@each(PRIMITIVES)
def test_declares_a_gradient_or_a_reason(op):
    assert op in RECORDERS or op.decomposition or callable(op.grad) or op.grad.reason


def refusal_of_open_shapes(op, sample, blur, constant_literals):
    if op.name in NEED_BLOCK_COUNT and blur is not exact and not constant_literals:
        return "block"
    needs_rank = op.name in NEED_RANKS and NEED_RANKS[op.name](sample, constant_literals)
    return NEEDS_RANK if needs_rank and blur is without_rank else None


@each(SAMPLED)
@pytest.mark.parametrize("blur", [exact, without_sizes, without_rank])
def test_results_have_the_inferred_types(op, blur):
    for sample in op.samples():
        inputs = inputs_of(op, sample)
        before = copy.deepcopy([x.data for x in inputs])
        expected = run(*program_of(op, inputs, sample.attrs))
        for constant_literals in (False, True):
            call = op, inputs, sample.attrs, blur, constant_literals
            if reason := refusal_of_open_shapes(op, sample, blur, constant_literals):
                with refused(reason):
                    program_of(*call)
            else:
                np.testing.assert_equal(assert_types_hold(*program_of(*call)), expected)
        np.testing.assert_equal([x.data for x in inputs], before)


def test_inferred_labels_name_sizes_that_are_equal():
    sizes, claims = {}, 0

    def labelled(type):
        names = [f"size{len(sizes) + axis}" for axis in range(len(type.shape or ()))]
        sizes.update(zip(names, type.shape or (), strict=True))
        return TensorType(type.dtype, None if type.shape is None else names)

    for op, sample in [(one, call) for one in SAMPLED for call in one.samples()]:
        if refusal_of_open_shapes(op, sample, without_sizes, True):
            continue
        program, data = program_of(op, inputs_of(op, sample), sample.attrs, labelled, True)
        for y, array in zip(program.graph.outputs, run(program, data), strict=True):
            for axis, label in enumerate(getattr(y.type, "dim_names", None) or ()):
                assert label is None or sizes[label] == array.shape[axis], (op, y.type)
                claims += label is not None
    assert claims > len(SAMPLED)


@each(SAMPLED)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_narrower_floats_keep_their_inferred_types(op, dtype):
    for sample in op.samples():
        inputs = [narrowed(x, dtype) for x in inputs_of(op, sample)]
        if dtype == "float16" and op.name in NO_FLOAT16:
            with refused(NO_FLOAT16[op.name]):
                program_of(op, inputs, sample.attrs, constant_literals=True)
        else:
            assert_types_hold(*program_of(op, inputs, sample.attrs, constant_literals=True))


@each([op for op in SAMPLED if op.grad is DISCRETE])
def test_discrete_ops_give_no_floats(op):
    for sample in op.samples():
        program, _ = program_of(op, inputs_of(op, sample), sample.attrs)
        dtypes = [tensor_type(output.type).dtype for output in program.graph.outputs]
        assert not any(is_float(dtype) or is_complex(dtype) for dtype in dtypes)


def weighted_sum(program, data, rng):
    """A model of one number that depends differently on each finite element of the outputs."""
    results = run(program, data)

    def total(**inputs):
        outputs = inline(program.graph, list(inputs.values()))
        pairs = []
        for y, result in zip(outputs, results, strict=True):
            if isinstance(result, list):
                written = [(i, item) for i, item in enumerate(result) if item is not None]
                pairs += [(ops.sequence_get(y, i, -1), item) for i, item in written]
            elif result is not None and is_complex(result.dtype):
                pairs += [(ops.real(y), result.real), (ops.imag(y), result.imag)]
            else:
                pairs.append((y, result))
        terms = [
            ops.reduce_sum(
                ops.select(np.isfinite(result), ops.cast(y, "float64"), 0)
                * np.asarray(rng.normal(size=result.shape))
            )
            for y, result in pairs
            if is_float(y.dtype)
        ]
        return sum(terms, ops.constant(0.0, "float64"))

    return gf.trace(total, **{name: x.type for name, x in program.input_values.items()})


def assert_is_gradient(derivative, model, feeds, name, rng, step=1e-6):
    def result(model, x):
        return parts(next(iter(model.run({**feeds, name: x}, seed=0).values())))

    def parts(x):
        return x if isinstance(x, list) else [x]

    x = feeds[name]
    gradient = result(derivative, x)
    assert list(map(type_of, gradient)) == list(map(type_of, parts(x)))
    for _ in range(2):
        direction, totals = [rng.normal(size=part.shape) for part in parts(x)], []
        for sign in (1, -1):
            moved = [p + sign * step * d for p, d in zip(parts(x), direction, strict=True)]
            totals.append(sum(map(np.sum, result(model, moved if parts(x) is x else moved[0]))))
        along = sum(np.sum(g * d) for g, d in zip(gradient, direction, strict=True))
        assert along == pytest.approx((totals[0] - totals[1]) / (2 * step), rel=1e-5, abs=1e-6)


def gradient_refusal(op, sample, program, name):
    types = [value.type for value in (*program.graph.inputs, *program.graph.outputs)]
    if any(is_complex(tensor_type(type).dtype) for type in types):
        return "complex"
    if op is ops.svd and sample.attrs.get("full"):
        return "the vectors that complete a basis are not unique"
    return NO_GRADIENT.get((op.name, name))


def with_places_written(x):
    """Only a model can leave a place of a sequence unwritten; a feed cannot."""
    if not isinstance(x.data, list):
        return x
    [first, *_] = [item for item in x.data if item is not None] or [None]
    return x._replace(data=[np.zeros_like(first) if item is None else item for item in x.data])


@pytest.mark.parametrize(
    ("op", "blur"),
    [
        pytest.param(
            op,
            blur,
            id=f"{blur.__name__}-{op.name}",
            marks=[pytest.mark.exhaustive] if is_slow else [],
        )
        for op in WITH_RULES
        if op not in STRAIGHT_THROUGH
        for blur in (exact, without_sizes)
        for is_slow in [op in (ops.lstm, ops.gru) and blur is without_sizes]
    ],
)
def test_first_and_second_gradients_match_finite_differences(op, blur):
    rng = np.random.default_rng(0)
    for sample in op.samples():
        inputs = [with_places_written(x) for x in inputs_of(op, sample)]
        program, data = program_of(op, inputs, sample.attrs, blur, True)
        model = weighted_sum(program, data, rng)
        feeds = dict(zip(program.inputs, data, strict=True))
        wide = [n for n, x in feeds.items() if tensor_type(type_of(x)).dtype.char in "dD"]
        for name in wide:
            if reason := gradient_refusal(op, sample, program, name):
                with refused(reason):
                    gf.grad(model, wrt=name)
            else:
                derivative = gf.grad(model, wrt=name)
                assert_is_gradient(derivative, model, feeds, name, rng)
                assert_is_gradient(gf.grad(derivative, wrt=name), derivative, feeds, name, rng)


@pytest.mark.parametrize(
    ("quantize", "expected"),
    [
        (lambda x: ops.fake_quantize(x, -1, 2, bits=2), [0, 1, 1, 0]),
        (lambda x: ops.round_to_grid(x, -1, 2, 1, 1), [0, 1, 1, 0]),
        (lambda x: ops.round_to_grid(x, -1, 2, 1, 1, clips_gradient=False), [1, 1, 1, 1]),
    ],
)
def test_gradients_pass_straight_through_rounding(quantize, expected):
    model = gf.trace(lambda x: ops.reduce_sum(quantize(x)), x=TensorType("float64", [4]))
    assert gf.grad(model, wrt="x")(np.array([-1.2, -0.7, 1.6, 2.1])).tolist() == expected


@each(SAMPLED)
def test_survives_a_ferry_file(op, tmp_path):
    for number, sample in enumerate(op.samples()):
        program, data = program_of(op, inputs_of(op, sample), sample.attrs)
        path = tmp_path / f"{number}.ferry"
        gf.Model(program).save(path)
        loaded = FerrySource(path).translate(Request())
        assert [n.op for n in loaded.graph.walk()] == [n.op for n in program.graph.walk()]
        assert gf.Model(loaded).outputs == gf.Model(program).outputs
        np.testing.assert_equal(run(loaded, data), run(program, data))


def test_the_namespace_exports_every_op_and_few_helpers():
    exported = {name: getattr(ops, name) for name in ops.__all__}
    assert {item for item in exported.values() if isinstance(item, Op)} >= set(OURS)
    helpers = [name for name, item in exported.items() if not isinstance(item, Op)]
    assert "size_of" in helpers
    assert all(map(callable, exported.values())) and len(helpers) < 10
    assert dir(ops) == ops.__all__
    assert not any(hasattr(ops, name) for name in ("np", "Any", "TensorType", "primitive"))
