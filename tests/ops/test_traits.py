"""The traits that ops declare, held to what they compute."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS
from graphferry.graph.dtypes import is_float, is_integer
from graphferry.graph.interpreter import Runner, compute
from graphferry.graph.traits import EXACT, SUMMED
from graphferry.ops.rules import floats, ints, normalize_axes
from graphferry.parity.inputs.domains import input_domains
from graphferry.passes.rounding import Rounding
from graphferry.passes.transposes import sink_transposes
from tests.ops.test_registry import SAMPLED, inputs_of


def calls(op):
    """Each sample that has only tensors as inputs, with all of its attributes."""
    for sample in op.samples():
        inputs = [x.data for x in inputs_of(op, sample)]
        if inputs and all(isinstance(x, np.ndarray) for x in inputs):
            yield inputs, {**op._parameters[1], **sample.attrs}


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape
    if ours.dtype.kind in "fc":
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-9)
    else:
        np.testing.assert_array_equal(ours, theirs)


def check_elementwise(op):
    for inputs, attrs in calls(op):
        (y,) = compute(op, inputs, attrs)
        wide = np.broadcast_arrays(*inputs)
        assert y.shape == wide[0].shape
        for place in list(np.ndindex(y.shape))[::3]:
            assert_same(compute(op, [x[(*place, ...)] for x in wide], attrs)[0], y[(*place, ...)])


def check_commutative(op):
    for inputs, attrs in calls(op):
        assert_same(compute(op, inputs[::-1], attrs)[0], compute(op, inputs, attrs)[0])


def check_moves(op):
    """Moving the serial numbers of the elements tells where each element of the result is from."""
    for inputs, attrs in calls(op):
        numbered, elements = list(inputs), []
        for position in op.moved(len(inputs)):
            x = inputs[position]
            numbered[position] = np.arange(x.size).reshape(x.shape) + len(elements)
            elements += list(x.flat)
        (y,), (origins,) = compute(op, inputs, attrs), compute(op, numbered, attrs)
        assert [elements[origin] for origin in origins.flat] == list(y.flat)


def check_along(op):
    """Reordering or dropping positions on any other axis does just that to the results."""
    checked = 0
    for (x, *others), attrs in calls(op):
        if op.along == slice(-2, None):
            x = np.stack([x, 2 * x])
        axes = normalize_axes(op.axes_along(attrs, x.ndim), x.ndim)
        results = compute(op, [x, *others], attrs)
        for axis in (a for a in range(x.ndim) if a not in axes and x.shape[a]):
            picks = [x.shape[axis] - 1, 0, 0]
            picked = compute(op, [x.take(picks, axis), *others], attrs)
            for y, part in zip(results, picked, strict=True):
                place = axis - (sum(a < axis for a in axes) if y.ndim < x.ndim else 0)
                assert_same(part, y.take(picks, place))
            checked += 1
    assert checked


def check_reduces(op):
    for (x,), attrs in calls(op):
        axes = normalize_axes(op.axes_along(attrs, x.ndim), x.ndim)
        (y,) = compute(op, [x], attrs)
        assert y.size == np.prod([n for axis, n in enumerate(x.shape) if axis not in axes])
        assert_same(compute(op, [np.flip(x, axes)], attrs)[0], y)


def check_domain(op):
    """Both ends of the domain give a result, and a finite one."""
    for inputs, attrs in calls(op):
        assert set(op.domain) <= set(range(len(inputs)))
        for end in ("low", "high") if op.elementwise else ():
            given = list(inputs)
            for position, within in op.domain.items():
                if np.isfinite(bound := getattr(within, end)):
                    given[position] = np.full_like(inputs[position], bound)
            (y,) = compute(op, given, attrs)
            assert not is_float(y.dtype) or np.isfinite(y).all()


def _in_dtype(inputs, kind, dtype):
    return [x.astype(dtype) if kind(x.dtype) else x for x in inputs]


def check_accuracy(op):
    for inputs, attrs in calls(op):
        if EXACT in op.accuracy and is_float(inputs[-1].dtype) and not op.depends_on_width:
            narrow = _in_dtype(inputs, is_float, "float32")
            wide = _in_dtype(narrow, is_float, "float64")
            for a, b in zip(compute(op, narrow, attrs), compute(op, wide, attrs), strict=True):
                np.testing.assert_array_equal(a, b)
        if SUMMED in op.accuracy and is_float((x := inputs[0]).dtype):
            terms = x, floats(*x.shape, seed=9), x + floats(*x.shape, seed=9)
            a, b, total = (compute(op, [term, *inputs[1:]], attrs)[0] for term in terms)
            assert_same(a + b, total)


def _as_integers(inputs, dtype):
    """The data inputs, replaced by integers that cover an int8."""
    return [
        x if x.dtype == bool else ints(*x.shape, low=-128, high=128, seed=i).astype(dtype)
        for i, x in enumerate(inputs)
    ]


def check_modular(op):
    for inputs, attrs in calls(op):
        signed, unsigned = (compute(op, _as_integers(inputs, d), attrs)[0] for d in ("i8", "u8"))
        assert_same(unsigned.astype(signed.dtype), signed)


def check_never_fails(op):
    for inputs, attrs in calls(op):
        for value in (0, -1, np.inf, np.nan):
            compute(op, [np.full_like(x, value) if is_float(x.dtype) else x for x in inputs], attrs)


CHECKS = {name[6:]: check for name, check in list(globals().items()) if name.startswith("check_")}


@pytest.mark.parametrize("trait", CHECKS)
def test_declared_traits_hold_on_the_samples(trait):
    declaring = [op for op in SAMPLED if getattr(op, trait)]
    assert declaring
    for op in declaring:
        try:
            CHECKS[trait](op)
        except Exception as error:
            raise AssertionError(f"{op.name} declares {trait}") from error


@pytest.mark.parametrize(
    ("name", "trait", "claim"),
    [
        ("softmax", "elementwise", True),
        ("subtract", "commutative", True),
        ("cumsum", "moves", (0,)),
        ("softmax", "along", slice(0, 1)),
        ("cumprod", "reduces", True),
        ("log", "domain", ops.asin.domain),
        ("exp", "accuracy", EXACT),
        ("reduce_max", "accuracy", SUMMED),
        ("less", "modular", True),
        ("solve", "never_fails", True),
    ],
)
def test_a_false_trait_is_caught(name, trait, claim):
    with pytest.raises((AssertionError, IndexError, gf.GraphFerryError)):
        CHECKS[trait](replace(OPS[name], is_registered=False, **{trait: claim}))


def _elementwise_calls(kind):
    for op in SAMPLED:
        if op.elementwise and op.kernel:
            fitting = [call for call in calls(op) if all(kind(x.dtype) for x in call[0])]
            yield from ((op, *call) for call in fitting[:1])


def test_every_jump_is_declared():
    """A finer step shrinks the change in a continuous function, but not across a jump."""
    grid = np.arange(-12, 13) / 4
    # Rounding makes no such tie at the poles of these, so they are not counted as jumps.
    with_poles = {"divide", "pow", "digamma", "polygamma", "zeta", "igamma", "igammac", "lgamma"}
    for op, inputs, attrs in _elementwise_calls(is_float):
        points = np.meshgrid(*[grid] * len(inputs))
        below, above = (compute(op, [points[0] + e, *points[1:]], attrs)[0] for e in (-1e-9, 1e-9))
        if is_float(above.dtype) and op.name not in with_poles:
            with np.errstate(invalid="ignore"):
                assert op.discontinuous or not (abs(above - below) > 0.01).any(), op.name


def test_every_dependence_on_width_is_declared():
    for op, inputs, attrs in _elementwise_calls(is_integer):
        narrow = [x & 127 | 1 if i else x for i, x in enumerate(_as_integers(inputs, "i1"))]
        (y,), (wide,) = (compute(op, _in_dtype(narrow, is_integer, d), attrs) for d in ("i1", "i4"))
        assert op.depends_on_width or np.array_equal(wide.astype(y.dtype), y), op.name


@pytest.mark.parametrize("with_kernel", [False, True])
def test_an_op_without_traits_is_judged_by_its_decomposition(with_kernel, tmp_path):
    def declared(function):
        op = gf.composite("plain", is_registered=False)(function)
        kernel = lambda x: compute(op, [x], {})[0]  # noqa: E731
        return replace(op, kernel=kernel, types=None) if with_kernel else op

    stepped_log = declared(lambda x, /: ops.floor(ops.log(x)))
    centred = declared(lambda x, /: x - ops.reduce_mean(x, 0))
    matrix = gf.TensorType("float64", [None, 3])

    model = gf.trace(lambda x: stepped_log(x), x=matrix)
    assert input_domains(model.program)[model.program.graph.inputs[0]].low > 0
    x = floats(5, 3, low=0.1)
    gf.run_batches(model, x, tmp_path / "y.npz", 2)
    assert_same(*np.load(tmp_path / "y.npz").values(), np.floor(np.log(x)))
    with pytest.raises(gf.GraphFerryError, match="works along the batch axis"):
        gf.run_batches(gf.trace(lambda x: centred(x), x=matrix), x, tmp_path / "z.npz", 2)

    for op, may_change in ((stepped_log, False), (centred, True)):
        graph = gf.trace(lambda x, op=op: op(x * 3), x=matrix).program.graph
        assert Rounding(graph).may_change(graph.nodes[0]) == may_change
        graph = gf.trace(lambda x, op=op: op(ops.transpose(x, (1, 0))), x=matrix).program.graph
        assert (sink_transposes(graph).nodes[-1].op is op) == may_change


def test_a_decomposition_that_refuses_leaves_the_kernel_usable():
    floor = gf.primitive("own_floor", types=lambda x: x.type, is_registered=False)(
        lambda x, /: np.floor(x)
    )
    floor.define_decomposition(lambda x, /: ops.reshape(ops.floor(x), x.dims))
    model = gf.trace(lambda x: floor(x * 3), x=gf.TensorType("float64"))
    graph = model.program.graph
    assert not Rounding(graph).may_change(graph.nodes[0])
    assert input_domains(model.program)[graph.inputs[0]].low == -np.inf
    assert model(np.array([0.5])) == [1]


def _after_transpose(op, perm, others, attrs, x):
    results = op(ops.transpose(x, perm), *others, **attrs)
    return results[0] if isinstance(results, tuple) else results


@pytest.mark.parametrize("op", [op for op in SAMPLED if isinstance(op.along, str)], ids=repr)
def test_sinking_a_transpose_past_an_op_along_axes_keeps_its_result(op):
    for (x, *others), attrs in calls(op):
        perm = np.roll(np.arange(x.ndim), 1).tolist()
        source = x.transpose(np.argsort(perm))
        function = partial(_after_transpose, op, perm, others, attrs)
        graph = gf.trace(function, x=gf.TensorType(x.dtype, source.shape)).program.graph
        assert_same(Runner(sink_transposes(graph))(source)[0], compute(op, [x, *others], attrs)[0])
