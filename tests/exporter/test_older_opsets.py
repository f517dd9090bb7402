"""Opsets before 18 pass ONNX's checker, and give in onnxruntime what the core gives."""

import numpy as np
import onnx
import pytest

import graphferry as gf
from graphferry import ops
from tests.arrays import awkward, floats, ints
from tests.exporter import refusals
from tests.exporter.drivers import sample_trials, traced
from tests.exporter.plain_ends import with_plain_ends
from tests.exporter.test_onnx_rules import check
from tests.ops.test_registry import SAMPLED, each, exact, without_rank, without_sizes

BLURS = pytest.mark.parametrize("blur", [exact, without_sizes])
# The ops of which some sample needs a later opset, for its strings, optionals, lists or open rank.
NEED_LATER = {
    20: "add regex_full_match",
    19: "equals not_equals find_sorted",
    16: "optional_empty optional_of",
    15: "sum_to_shape gather_nd late_bound reshape squeeze broadcast_to philox "
    "random_uniform random_normal truncated_normal random_integers",
    13: "sequence_resize sequence_unstack sequence_get sequence_stack",
}


def named(results):
    return {f"y{position}": y for position, y in enumerate(results)}


def operators(folder):
    return [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]


@pytest.mark.exhaustive
@each(SAMPLED)
@pytest.mark.parametrize("opset", [11, 13])
def test_samples(op, opset, tmp_path):
    later = [n for n, names in NEED_LATER.items() if op.name in names.split() and n > opset]
    for trial in map(with_plain_ends, sample_trials(op)):
        if refusals.expected_refusal(refusals.ONNX, trial.model):
            continue
        try:
            check(trial, tmp_path, opset=opset)
        except gf.GraphFerryError as error:
            if [error.working_opset] != later:
                raise
            check(trial, tmp_path, opset=error.working_opset)


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (12, 7), (14, 7), (15, 8), (17, 8)])
def test_a_network_has_plain_operators_and_the_ir_version_of_its_time(opset, ir_version, tmp_path):
    def network(x):
        y = ops.relu6(ops.conv(x, floats(3, 3, 2, 4)) + floats(4))
        return ops.softmax(ops.reshape(y, [ops.size_of(x, 0), 16]) @ floats(16, 5), -1)

    trial = traced(
        network, floats(3, 4, 4, 2), blur=lambda t: gf.TensorType(t.dtype, [None, 4, 4, 2])
    )
    check(trial, tmp_path, opset=opset)
    assert onnx.load(tmp_path / "model.onnx").ir_version == ir_version
    assert not {"Expand", "If", "Loop"} & set(operators(tmp_path))


@BLURS
def test_softmax_along_each_axis(blur, tmp_path):
    def results(x):
        return named(op(x, axis) for op in (ops.softmax, ops.log_softmax) for axis in (0, 1, -2, 2))

    check(traced(results, floats(2, 3, 4), blur=blur), tmp_path, opset=12)


@pytest.mark.parametrize(
    ("old", "new"),
    [((2, 0), (0, 5)), ((0, 3), (4, 0)), ((3, 0), (0, 0)), ((0,), (2, 3, 0)), ((2, 6), (-1, 4))],
)
def test_a_computed_size_of_zero_is_not_copied_from_the_input(old, new, tmp_path):
    def reshaped(x, shape):
        return ops.reshape(x, ops.ensure_shape(shape, (len(new),)))

    check(traced(reshaped, floats(*old), np.array(new), blur=without_sizes), tmp_path, opset=13)


@pytest.mark.parametrize("axes", [[0, 2], [-1, 0], [1, 0]])
def test_axes_that_are_computed(axes, tmp_path):
    def results(x, axes):
        reductions = (ops.reduce_sum, ops.reduce_max, ops.reduce_mean, ops.reduce_logsumexp)
        found = [op(x, axes, keepdims) for op in reductions for keepdims in (False, True)]
        found += [ops.expand_dims(x, axes), ops.squeeze(ops.reduce_min(x, axes, True), axes)]
        return named([*map(ops.flatten, found), *map(ops.shape_of, found)])

    check(traced(results, floats(2, 3, 4), np.array(axes)), tmp_path, opset=11)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integers_keep_every_bit(dtype, tmp_path):
    limits = np.iinfo(dtype)
    top = np.array(limits.min or limits.max // 2 + 1, dtype)

    def results(a, b):
        binary = (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.maximum, ops.minimum)
        found = [op(a, b) for op in (*binary, ops.less_equal, ops.greater_equal, ops.subtract)]
        return named([*found, ops.bitwise_not(a), ops.bitwise_and(a, 15), ops.bitwise_xor(a, top)])

    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 12), dtype)
    a[:3] = b[0], limits.min, limits.max
    check(traced(results, a[:, None], b), tmp_path, opset=11)


def test_comparisons_with_nan_are_false(tmp_path):
    def results(a, b):
        return named([a >= b, a <= b, ops.reduce_any(a[:0] > 0), ops.reduce_all(a[:0] > 0)])

    check(traced(results, awkward(16, 1), awkward(16)), tmp_path, opset=11)


@BLURS
@pytest.mark.parametrize("count", [0, 1, 2, 21])
def test_scatters_combine_every_update_to_a_place(count, blur, tmp_path):
    def results(*inputs):
        return named(ops.scatter_nd(*inputs, how) for how in ("update", "add", "mul", "min", "max"))

    indices = ints(count, 1, low=-2, high=3)
    check(traced(results, floats(5, 2), indices, floats(count, 2), blur=blur), tmp_path, opset=11)


@BLURS
@pytest.mark.parametrize("shape", [(3, 4), (0, 2)])
def test_running_products(shape, blur, tmp_path):
    def results(x):
        flags = (False, True)
        return named(ops.cumprod(x, a, e, r) for a in (0, -1) for e in flags for r in flags)

    check(traced(results, floats(*shape), blur=blur), tmp_path, opset=13)


@BLURS
def test_a_fourier_transform_is_a_matrix_product(blur, tmp_path):
    check(traced(lambda x: abs(ops.rfft(x)), floats(3, 50), blur=blur), tmp_path, opset=16)


def test_a_resize_to_sizes_that_a_loop_computes(tmp_path):
    def sums(x, first):
        def step(i, size, total):
            image = ops.resize(x, [size, size + 1], (1, 2), "linear")
            return [size * 2, total + ops.reduce_sum(image)]

        return ops.repeat(2, step, [first, ops.zero(x.dtype)])[1]

    check(traced(sums, floats(1, 3, 3, 2), np.array(2)), tmp_path, opset=11)


def test_a_sequence_passes_through_a_branch(tmp_path):
    def chosen(x, flag):
        items = ops.sequence_unstack(x)
        return ops.cond(flag, lambda: [items], lambda: [ops.sequence_erase(items, 0)])[0]

    check(traced(chosen, floats(3, 2), np.array(True)), tmp_path, opset=13)


@pytest.mark.parametrize(
    ("function", "blur", "lowest"),
    [
        (lambda x: ops.sequence_unstack(x), exact, 13),
        (ops.neg, without_rank, 15),
        (lambda x: abs(ops.rfft(ops.tile(x, [1, 1000]))), exact, 17),
        (lambda x: ops.sequence_unstack(ops.bitcast(x, "int32")), exact, 26),
    ],
)
def test_a_refusal_names_the_lowest_opset_that_works(function, blur, lowest, tmp_path):
    trial = traced(function, floats(2, 3), blur=blur)
    for opset in (11, lowest - 1):
        with pytest.raises(gf.GraphFerryError, match=f"expresses the model is {lowest}"):
            trial.model.save(tmp_path / "model.onnx", opset=opset)
    assert not list(tmp_path.iterdir())
    check(trial, tmp_path, opset=lowest)
