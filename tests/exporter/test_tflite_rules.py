"""Every op's samples and every parity case, written as TFLite and run in LiteRT."""

import re

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS, TensorType
from graphferry.graph.dtypes import as_array, dtype_name
from graphferry.passes.lowering import lower
from tests.arrays import assert_close, awkward, complexes, floats, ints
from tests.exporter import litert, refusals
from tests.exporter.drivers import Trial, parity_cases, parity_trials, sample_trials, traced
from tests.exporter.test_tensorflow_rules import LOOPS
from tests.ops.test_registry import exact, without_sizes
from tests.refusals import refused

CASES = parity_cases()
PARTLY_TAKEN = ("float64", "complex64", "complex128", "string")


def check(trial, folder, agree=None):
    """The file agrees with the core, unless it holds an op that is listed or a dtype that is."""
    ends = [*trial.model.inputs.values(), *trial.model.outputs.values()]
    if not all(isinstance(x, TensorType) and x.dtype.isbuiltin != 2 for x in ends):
        reason = "LiteRT cannot pass"
    else:
        reason = refusals.expected_refusal(refusals.TFLITE, trial.model)
    if reason:
        with refused(reason):
            trial.model.save(folder / "model.tflite")
        return
    try:
        litert.check(trial, folder, agree)
    except gf.GraphFerryError as error:
        graph = lower(trial.model.program.graph)
        types = (x.type for node in graph.walk() for x in (*node.inputs, *node.outputs))
        held = {dtype_name(type.dtype) for type in types if isinstance(type, TensorType)}
        assert held & set(PARTLY_TAKEN), error
        assert re.search("|".join(PARTLY_TAKEN), str(error))


def is_empty_when_run(trial):
    """With open sizes, XNNPACK may stop at a layer whose input or result has no elements."""
    is_open = any(None in type.shape for type in trial.model.inputs.values())
    return is_open and not all(x.size for x in (*trial.feeds.values(), *trial.expected()))


NEED_ELEMENTS = (
    "softmax log_softmax conv conv_transpose conv_filter_grad max_pool max_pool_argmax avg_pool"
)
SLOW = dict.fromkeys(["philox", "conv_transpose", "conv_filter_grad"], pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW.get(name, ())) for name, op in OPS.items() if op.samples]
)
def test_samples(name, tmp_path):
    for trial in sample_trials(OPS[name]):
        if not (name in NEED_ELEMENTS.split() and is_empty_when_run(trial)):
            check(trial, tmp_path)


NEED_SIZES = "Conv2D-7 Einsum-6 MaxPool-5 MatMul-2 BatchMatMulV2-2"
"""Their layers are empty, which has to be known when the file is written."""
NEED_FINITE_INPUTS = (
    "Cosh-1 Cosh-3 Exp-1 Exp-3 Maximum-1 Minimum-1 TensorScatterMax-2 TensorScatterMax-3 "
    "TensorScatterMin-2 MaxPool-1 MaxPool-2 MaxPoolWithArgmax-2 AvgPool-1 ResizeBilinear-4 "
    "QuantizeAndDequantizeV2-1 SegmentMax-1 SegmentMin-1 UnsortedSegmentMax-1 UnsortedSegmentMin-1"
)
"""What these make of NaN and infinity is left to LiteRT."""
LEFT_OUT = ("quantization-QuantizeV2-15", "random-Stateless", "gradients", "fused", "eight_bit")
"""The first casts 2**31 to int32, which LiteRT saturates. The rest are long chains of other ops."""


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(LEFT_OUT)])
def test_parity_cases(name, tmp_path):
    short = name.partition("-")[2]
    shapes = "static" if short in NEED_SIZES.split() else CASES[name].shapes[:2][-1]
    (trial,) = parity_trials(CASES[name], [shapes])
    if short in NEED_FINITE_INPUTS.split():
        feeds = {k: np.nan_to_num(x, nan=0.25, posinf=9, neginf=-9) for k, x in trial.feeds.items()}
        trial = Trial(trial.model, feeds)
    check(trial, tmp_path, CASES[name].assert_agrees)


def compared(a, b):
    return [a < b, a <= b, a > b, a >= b, ops.equal(a, b), ops.not_equal(a, b)]


def in_float64(op):
    return lambda *inputs: ops.cast(op(*(ops.cast(x, "float64") for x in inputs)), "float32")


def scanned(x, change):
    step = lambda state, row: ([state[0] + row[0]], [change(state[0])])  # noqa: E731
    return ops.scan(step, [x[0]], [x])[1]


def squeezed_if_single(x):
    return ops.cond(ops.equal(ops.size_of(x, 0), 1), lambda: [ops.squeeze(x, 0)], lambda: [x[1]])


def found_in_a_loop(words):
    step = lambda i, total: [total + ops.find_sorted(WORDS, words[i])]  # noqa: E731
    return [*ops.repeat(2, step, [ops.find_sorted(WORDS[2:], words[0])])]


DOUBLES = np.append(awkward(16, dtype="f8"), [1 + 2e-16, 5e-324, -5e-324, 1e300, -np.nan])
LARGE = np.int64([2**63 - 1, -(2**63) + 1, 2**53 + 1, -(2**31) - 1, 2**24 + 1, 7, -3, 1])
WORDS = as_array([b"", b"\0", b"a", b"ab", b"ab", "é".encode(), b"\xff"])
QUERIES = as_array([[b"ab", b"", b"aa"], [b"\xff", b"a\0", b"\0"]])
EXACT = {
    **{f"{f.__name__} {n}": (f, floats(3, 2), np.array(n)) for f in LOOPS for n in (0, 3)},
    "compare float64": (compared, DOUBLES[:, None], DOUBLES),
    "order float64": (
        lambda a, b: [ops.maximum(a, b), ops.minimum(a, b), abs(a), -b, ops.is_inf(a)],
        DOUBLES[:, None],
        DOUBLES,
    ),
    "move float64": (
        lambda x: ops.pad(ops.concat(x, ops.gather(x, [3, -1])), [[1, 2]], 7.0),
        DOUBLES,
    ),
    "one float64 quotient": (in_float64(ops.divide), floats(99), floats(99, seed=1)),
    "one float64 product": (in_float64(ops.multiply), floats(99), ints(99, dtype="i2")),
    "whole powers": (in_float64(ops.pow), np.float32([[-2], [-1], [0], [0.5]]), LARGE[3:]),
    "equal complex numbers": (
        lambda z: [ops.equal(z[:, None], z), ops.not_equal(z[:, None], z)],
        np.complex64([1, 1j, 1 + 1j]),
    ),
    "divide int64": (lambda a, b: [a / b, a // b, a % b], LARGE[:, None], LARGE),
    "compare uint64": (compared, LARGE[:, None].astype("u8"), LARGE.astype("u8")),
    "find strings": (lambda x: ops.find_sorted(WORDS, x), QUERIES),
    "find one string": (lambda x: ops.find_sorted(WORDS, x[0, 0]), QUERIES),
    "find strings in a loop": (found_in_a_loop, QUERIES),
    "find strings among inputs": (ops.find_sorted, WORDS, QUERIES),
    "find strings among none": (ops.find_sorted, WORDS[:0], QUERIES),
    "a branch that does not fit": (squeezed_if_single, floats(3, 2)),
    "scan float16": (lambda x: scanned(x, abs), ints(3, 2, dtype="f2")),
    "scan rows of unknown rank": (lambda x: scanned(x, ops.squeeze), ints(3, 1, 2)),
    "seven axes": (lambda x: ops.reduce_sum(ops.concat(x, x), [1, 5]), ints(*[2] * 7)),
}


def results(function, *arrays, blur, folder):
    def named(*inputs):
        ys = function(*inputs)
        return {f"y{at}": y for at, y in enumerate(ys if isinstance(ys, list | tuple) else [ys])}

    trial = traced(named, *arrays, blur=blur)
    trial.model.save(path := folder / "model.tflite")
    got = litert.runner(path)(trial.feeds)
    return zip(map(got.get, trial.model.outputs), trial.expected(), strict=True)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("blur", [exact, without_sizes])
def test_edge_cases_are_exact(name, blur, tmp_path):
    for got, want in results(*EXACT[name], blur=blur, folder=tmp_path):
        np.testing.assert_array_equal(got, want, strict=True)


CLOSE = {
    "speech features": (
        lambda x, rate: ops.mfcc(ops.spectrogram(x, 480, 160), rate),
        np.float32(np.sin(np.arange(2000) / 9) / 2 + floats(1, 2000) / 100),
        np.array(16000, "i4"),
    ),
    "complex transform": (lambda z: ops.fft(z * z, [-1]) / z, complexes(3, 8)),
}


@pytest.mark.parametrize("name", CLOSE)
@pytest.mark.parametrize("blur", [exact, without_sizes])
def test_edge_cases_are_close(name, blur, tmp_path):
    for got, want in results(*CLOSE[name], blur=blur, folder=tmp_path):
        assert_close(got, want, 1e-3)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * 3, floats(3, dtype="f8")),
        (in_float64(lambda x: x + 1e9 - 1e9), floats(3)),
        (in_float64(lambda x: x + 0.1), floats(3)),
        (in_float64(lambda x: x - 1), ints(3)),
    ],
)
def test_float64_is_not_narrowed_where_that_would_round(function, x, tmp_path):
    with refused("for float64"):
        traced(function, x).model.save(tmp_path / "model.tflite")
