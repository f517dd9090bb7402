"""Every op's samples and every parity case, written for TensorFlow and run there."""

import numpy as np
import pytest

from graphferry import ops
from graphferry.exporter.options import Options
from graphferry.exporter.saving import save
from graphferry.graph import OPS, TensorType
from graphferry.graph.dtypes import as_array
from tests.arrays import assert_close, floats
from tests.exporter import refusals
from tests.exporter.drivers import parity_cases, parity_trials, sample_trials, traced
from tests.mappings.tensorflow.harness import tf
from tests.ops.test_registry import exact, without_sizes
from tests.refusals import refused

CASES = parity_cases()


def run_in_tensorflow(trial, folder):
    written = save(trial.model.program, folder / "model.pb", Options())
    graph_def = tf.compat.v1.GraphDef.FromString((folder / "model.pb").read_bytes())

    def tensor(name, renamed):
        return renamed.get(name, name if ":" in name else f"{name}:0")

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        feeds = {
            tensor(name, written.renamed_inputs): x
            for name, x in trial.feeds.items()
            if name in trial.model.inputs
        }
        fetches = [tensor(name, written.renamed_outputs) for name in trial.model.outputs]
        return [as_array(y) for y in session.run(fetches, feeds)]


def check(trial, folder, agree=None):
    """The export agrees with the core, unless `refusals.TENSORFLOW` lists it: then it is refused."""
    if reason := refusals.expected_refusal(refusals.TENSORFLOW, trial.model):
        with refused(reason):
            trial.model.save(folder / "model.pb")
        return
    trial.assert_gives(run_in_tensorflow(trial, folder), agree)


def up_to_sign(expected, results):
    for got, want in zip(results, expected, strict=True):
        assert_close(np.abs(got), np.abs(want))


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.samples])
def test_samples(name, tmp_path):
    for trial in sample_trials(OPS[name]):
        ends = [*trial.model.inputs.values(), *trial.model.outputs.values()]
        if all(isinstance(type, TensorType) for type in ends):
            check(trial, tmp_path, up_to_sign if name in ("svd", "eigh") else None)
        else:
            with refused("cannot take or give"):
                trial.model.save(tmp_path / "model.pb")


def is_quick(name, shapes):
    """Unknown sizes take the longer way through most rules, and the samples cover static shapes.

    The families left out are long chains of ops that other cases export.
    """
    is_chain = name.partition("-")[0] in (
        *("eight_bit", "fused", "gradients", "uncommon", "xla"),
        *("encodings", "features", "sparse_arithmetic", "tables", "variants"),
    )
    return shapes == CASES[name].shapes[:2][-1] and not is_chain


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        pytest.param(name, shapes, marks=[] if is_quick(name, shapes) else [pytest.mark.exhaustive])
        for name, case in CASES.items()
        for shapes in case.shapes[:2]
    ],
)
def test_parity_cases(name, shapes, tmp_path):
    (trial,) = parity_trials(CASES[name], [shapes])
    check(trial, tmp_path, CASES[name].assert_agrees)


WORDS = as_array([b"", b"\0", b"a", b"a\0", b"ab", b"ab", b"abc", b"b", "é".encode(), b"\xff"])
QUERIES = as_array([[b"ab", b"", b"aa"], [b"\xff\xff", b"a\0", b"abcd"]])
SPECIAL = np.float32([[0, np.nan, 0], [np.inf, np.inf, 1], [-np.inf, -np.inf, 2]])
TIES = np.arange(0.5, 200, dtype=np.float32) * np.float32(0.3)
NARROW = ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"]


def record(**features):
    return tf.train.Example(features={"feature": features}).SerializeToString()


RECORDS = as_array(
    [
        record(a={"int64_list": {"value": [0, 1]}}, b={"bytes_list": {}}),
        record(a={"int64_list": {}}, b={"bytes_list": {"value": [b"1"]}}),
        record(a={}, c={"float_list": {"value": [2]}}),
        b"",
    ]
)


def parsed(records):
    return ops.parse_example(records, ("a", "b", "c"), ("int64", "string", "float32"), ("a", "b"))


def stack_of_growing_tensors(x, count):
    def push(i, y, items):
        return [ops.concat(y, y[:1] * 2), ops.sequence_append(items, y)]

    def pop(i, total, items):
        top = ops.sequence_length(items) - 1
        y = ops.sequence_get(items, top, -1)
        return [ops.concat(total, y), ops.sequence_erase(items, top)]

    _, items = ops.repeat(count, push, [x, ops.sequence_empty(dtype=x.dtype)])
    return ops.repeat(count, pop, [x, items])[0]


def places_written_in_nested_loops(x, count):
    def outer(i, total):
        items = ops.tabulate(i + 1, lambda j: x[: j + 1] + total, x.dtype)
        (items,) = ops.cond(i > 0, lambda: [ops.sequence_insert(items, 0, x)], lambda: [items])
        return [total + ops.reduce_sum(ops.sequence_concat(items, -1), 0)]

    return ops.repeat(count, outer, [x[0]])[0]


def slices_replaced_by_other_shapes(x, count):
    def step(i, items):
        return [ops.sequence_append(ops.sequence_set(items, i, x[0][:i]), x[1][:1])]

    items = ops.sequence_set(ops.sequence_unstack(x), 2, ops.constant([7], x.dtype))
    return ops.sequence_concat(ops.repeat(count, step, [items])[0], -1)


def optional_in_a_loop(x, count):
    def step(i, last):
        return ops.cond(
            ops.optional_has_value(last), lambda: [ops.optional_value(last) * 2], lambda: [x]
        )

    (last,) = ops.repeat(count, step, [ops.optional_empty(dtype=x.dtype, shape=x.shape)])
    has_value = ops.optional_has_value(last)
    return ops.cond(has_value, lambda: [ops.optional_value(last)], lambda: [-x])[0]


def optional_sequence(x, count):
    (items,) = ops.cond(
        count > 0,
        lambda: [ops.optional_of(ops.sequence_unstack(x))],
        lambda: [ops.sequence_unstack(-x)],
    )
    return ops.sequence_stack(ops.optional_value(items), -1)


LOOPS = [
    stack_of_growing_tensors,
    places_written_in_nested_loops,
    slices_replaced_by_other_shapes,
    optional_in_a_loop,
    optional_sequence,
]
EDGES = {
    **{f"{f.__name__} {n}": (f, floats(3, 2), np.array(n)) for f in LOOPS for n in (0, 3)},
    "search strings": (ops.searchsorted, WORDS, QUERIES),
    "search strings from the right": (lambda *a: ops.searchsorted(*a, right=True), WORDS, QUERIES),
    "search rows of strings": (ops.searchsorted, WORDS.reshape(2, 5), QUERIES),
    "search no strings": (ops.searchsorted, WORDS[:0], QUERIES),
    "search for no strings": (ops.searchsorted, WORDS, QUERIES[:0]),
    "sort strings": (lambda x: ops.unique(x, ascending=True), WORDS[::-1]),
    "sort no strings": (lambda x: ops.unique(x, ascending=True), WORDS[:0]),
    "sort rows of strings": (lambda x: ops.unique(x, axis=1, ascending=True), QUERIES),
    "ties after a division": (lambda x: ops.rint(x / 0.3), TIES),
    "ties after regrouped constants": (lambda x: ops.floor(x * 0.7 * (1 / 0.21) + 0.3 + 0.2), TIES),
    "ties in a fake quantisation": (lambda x: ops.fake_quantize(x, -6.0, 70.5), TIES),
    "special running totals": (lambda x: ops.cumlogsumexp(x, 1), SPECIAL),
    "missing and empty features": (parsed, RECORDS),
    "features in a branch": (
        lambda x, p: ops.cond(p, lambda: parsed(x), lambda: parsed(x[:1])),
        RECORDS,
        np.array(True),
    ),
    **{
        f"through {name}": (
            lambda x, name=name: [y := ops.cast(x, name)[::-1], ops.cast(y, "float16")],
            floats(8, 3, low=-20, high=20),
        )
        for name in NARROW
    },
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize("blur", [exact, without_sizes])
def test_edge_cases_under_tensorflows_optimiser(name, blur, tmp_path):
    function, *arrays = EDGES[name]

    def named(*inputs):
        return {f"y{at}": y for at, y in enumerate(tf.nest.flatten(function(*inputs)))}

    trial = traced(named, *arrays, blur=blur)
    results = run_in_tensorflow(trial, tmp_path)
    for got, want in zip(results, trial.expected(), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("axis", [0, -1])
def test_an_axis_that_is_read_at_run_time_becomes_a_branch(axis, tmp_path):
    check(traced(ops.softmax, floats(2, 3), np.array(axis)), tmp_path)
