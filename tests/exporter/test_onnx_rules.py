"""Each op, written as ONNX and run in onnxruntime, gives what the core gives."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS
from graphferry.graph.dtypes import as_array, as_text
from graphferry.graph.types import tensor_type
from graphferry.passes.lowering import lower
from tests.arrays import assert_close, awkward, floats, ints
from tests.exporter import refusals
from tests.exporter.drivers import Trial, sample_trials, traced
from tests.exporter.plain_ends import is_bfloat16, with_plain_ends
from tests.ops.test_registry import (
    NO_FLOAT16,
    SAMPLED,
    each,
    exact,
    inputs_of,
    narrowed,
    program_of,
    without_rank,
    without_sizes,
)
from tests.refusals import refused

_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.intra_op_num_threads, _OPTIONS.log_severity_level = 1, 4
FLOATS = [np.dtype(name) for name in ("float16", "float32", "float64")]
EXTREMES = [
    *((op, None) for op in (ops.reduce_max, ops.reduce_min, ops.argmax, ops.argmin, ops.max_pool)),
    *((ops.scatter_nd, reduction) for reduction in ("min", "max")),
]


def check(trial, folder, tolerance=None, opset=None):
    path = str(folder / "model.onnx")
    trial.model.save(path, opset=opset)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, _OPTIONS)
    trial = _within_what_onnx_defines(trial)
    names = [x.name for x in session.get_inputs() if x.name in trial.feeds]
    feeds = {name: _as_fed(trial.feeds[name]) for name in names}
    results = session.run(None, feeds)[: len(trial.model.outputs)]
    for got, want in zip(results, trial.expected(), strict=True):
        if _takes_mean_of_nothing(trial):
            got, want = np.nan_to_num(got), np.nan_to_num(want)
        if trial.is_random:
            assert (got.dtype, got.ndim) == (want.dtype, want.ndim)
        else:
            _assert_same(got, want, tolerance)


def _ops_of(trial):
    graph = lower(trial.model.program.graph, keep=[ops.reduce_mean])
    return {(node.op, node.attrs.get("reduction")) for node in graph.walk()}


def _within_what_onnx_defines(trial):
    """The trial without NaN where the runtime says whether it wins, and without -inf in a pool."""
    reals = {
        k: x for k, x in trial.feeds.items() if isinstance(x, np.ndarray) and x.dtype in FLOATS
    }
    if all(np.isfinite(x).all() for x in reals.values()):
        return trial
    if (found := _ops_of(trial)).isdisjoint(EXTREMES):
        return trial
    least = -9 if (ops.max_pool, None) in found else -np.inf
    mended = {k: np.nan_to_num(x, nan=0.25, posinf=np.inf, neginf=least) for k, x in reals.items()}
    return trial._replace(feeds={**trial.feeds, **{k: np.asarray(x) for k, x in mended.items()}})


def _takes_mean_of_nothing(trial):
    """Along an axis of open size, where ONNX leaves it undefined."""
    empty = [k for k, x in trial.feeds.items() if isinstance(x, np.ndarray) and not x.size]
    is_open = any(None in (getattr(trial.model.inputs.get(k), "shape", ()) or ()) for k in empty)
    return is_open and (ops.reduce_mean, None) in _ops_of(trial)


def _as_fed(data):
    if isinstance(data, list):
        return [as_text(item) for item in data]
    return None if data is None else as_text(data)


def _assert_same(got, want, tolerance):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for item, wanted in zip(got, want, strict=True):
            # ONNX has no unwritten places, so they hold zeros.
            _assert_same(item, np.zeros_like(item) if wanted is None else wanted, tolerance)
    else:
        assert_close(as_array(got), want, tolerance)


def check_or_refuse(trial, folder, tolerance=None):
    """The export agrees with the core, unless `refusals.ONNX` lists it: then it is refused."""
    if any(map(is_bfloat16, trial.model.outputs.values())):
        tolerance = tolerance or 1e-2  # As for any 16-bit float, though it leaves as float32.
    trial = with_plain_ends(trial)
    if reason := refusals.expected_refusal(refusals.ONNX, trial.model):
        with refused(reason):
            trial.model.save(folder / "model.onnx")
    else:
        check(trial, folder, tolerance)


@each(SAMPLED)
def test_samples(op, tmp_path):
    for trial in sample_trials(op):
        check_or_refuse(trial, tmp_path)


@pytest.mark.exhaustive
@each([op for op in SAMPLED if op.name not in NO_FLOAT16])
def test_samples_in_float16(op, tmp_path):
    for sample in op.samples():
        inputs = [narrowed(x, "float16") for x in inputs_of(op, sample)]
        program, data = program_of(op, inputs, sample.attrs, constant_literals=True)
        if any(tensor_type(x.type).dtype == np.float16 for x in program.graph.inputs):
            feeds = dict(zip(program.inputs, data, strict=True))
            check_or_refuse(Trial(gf.Model(program), feeds), tmp_path)


def test_listed_refusals_name_ops():
    listed = {name for each in (*refusals.ONNX, *refusals.TENSORFLOW) for name in each.ops.split()}
    assert sorted(listed - OPS.keys()) == []


@pytest.mark.parametrize("dtype", ["complex64", "bfloat16"])
def test_an_output_that_onnxruntime_cannot_pass_is_refused(dtype, tmp_path):
    with refused(dtype.removesuffix("64")):
        traced(lambda x: ops.cast(x, dtype), floats(2)).model.save(tmp_path / "model.onnx")


def _takes_floats(op, count):
    inputs = op.samples()[0].inputs
    converts = op in (ops.cast, ops.complex_from_parts, ops.as_string)
    is_plain = op.kernel and op.elementwise and not converts
    return is_plain and len(inputs) == count and inputs[0].dtype.kind == "f"


@each([op for op in SAMPLED if _takes_floats(op, 1)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_over_their_whole_range(op, dtype, tmp_path):
    sizes = np.concatenate([np.geomspace(1e-30, 1e4, 150), [0.999, 1e30]])
    with np.errstate(over="ignore"):
        x = np.concatenate([sizes, -sizes, awkward(16)]).astype(dtype)
    check(traced(op, x), tmp_path)


@each([op for op in SAMPLED if _takes_floats(op, 2)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_pair_of_awkward_floats(op, dtype, tmp_path):
    check(traced(op, awkward(16, 1, dtype=dtype), awkward(16, dtype=dtype)), tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_keep_every_bit(dtype, tmp_path):
    def results(x, small):
        binary = [ops.floor_div, ops.floor_mod, ops.truncate_mod, ops.pow, ops.maximum]
        unary = [ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min, ops.argmin]
        unary += [ops.cumsum, ops.cumprod, ops.population_count, ops.neg, ops.argsort]
        values = [op(x, small) for op in (*binary, ops.left_shift, ops.right_shift)]
        values += [*(op(x) for op in unary), ops.reduce_max(x[:0]), ops.unique(x, 0, True)[0]]
        return {f"y{position}": y for position, y in enumerate(values)}

    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 40, dtype) | 1
    check(traced(results, x, ints(40, dtype=dtype, low=1, high=70)), tmp_path)


@pytest.mark.parametrize("op", [ops.reduce_max, ops.reduce_min, ops.argmax, ops.reduce_mean])
@pytest.mark.parametrize("blur", [exact, without_sizes])
def test_reductions_of_awkward_floats(op, blur, tmp_path):
    check(traced(lambda x: op(x, -1), awkward(12, 3), blur=blur), tmp_path)


@pytest.mark.parametrize("k", [1, 3, 40])
@pytest.mark.parametrize("largest", [False, True])
def test_top_k_ranks_nan_highest(k, largest, tmp_path):
    check(traced(lambda x: ops.top_k(x, k, -1, largest)[1], awkward(5, 40)), tmp_path)


@pytest.mark.parametrize("source", ["float16", "float32", "float64", "int8", "int32", "uint64"])
@pytest.mark.parametrize("target", ["float16", "float32", "float64", "uint8", "int64"])
def test_bitcast_keeps_every_bit(source, target, tmp_path):
    bits = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    bits[:32] = (
        np.array([0, -0.0, np.inf, np.finfo(target).smallest_subnormal] * 4, target).view(np.uint8)[
            :32
        ]
        if target.startswith("f")
        else 255
    )
    x = bits.view(source)
    parts = np.dtype(target).itemsize // x.itemsize
    x = x.reshape(-1, parts) if parts > 1 else x
    check(traced(lambda x: ops.bitcast(x, target), x), tmp_path, tolerance=1e-320)


def test_slices_follow_python(tmp_path):
    def slices(x):
        bounds = [-9, -1, 1, 2**63 - 1]
        keys = [slice(a, b, step) for a in bounds for b in bounds for step in (-2, 1)]
        return {f"y{position}": x[key] for position, key in enumerate(keys)}

    for blur in (exact, without_sizes):
        check(traced(slices, floats(4), blur=blur), tmp_path)


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
def test_pads_wider_than_the_axis(mode, tmp_path):
    widths = np.array([[5, 7], [-1, 4]])
    check(traced(lambda x: ops.pad(x, widths, 1, mode), floats(3, 2)), tmp_path)
    check(traced(lambda x, w: ops.pad(x, w, 1, mode), floats(3, 2), widths), tmp_path)


def test_a_size_needs_no_rank(tmp_path):
    def size(x):
        return ops.size_of(ops.reshape(x, ops.shape_of(x)[::-1]))

    check(traced(size, floats(2, 3), blur=without_rank), tmp_path)


@pytest.mark.parametrize("shape", [(2, 7, 5), (3, 9), (4, 1), (0, 3)])
def test_singular_values(shape, tmp_path):
    check(
        traced(ops.singular_values, floats(*shape, dtype=np.float64), blur=without_sizes), tmp_path
    )


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 6), (4, 4), (1, 1)])
@pytest.mark.parametrize("full", [False, True])
def test_qr_has_the_cores_signs(shape, full, tmp_path):
    def factors(x):
        return dict(zip("qr", ops.qr(x, full), strict=True))

    check(traced(factors, floats(*shape), blur=without_sizes), tmp_path)


def test_betainc_over_its_whole_range(tmp_path):
    shapes = np.array([-1, 0, 1e-3, 0.5, 1, 2, 7.5, 300, np.inf, np.nan])
    x = np.array([-1, 0, 1e-9, 0.1, 0.5, 0.77, 1 - 1e-9, 1, 2, np.nan])
    check(traced(ops.betainc, shapes[:, None, None], shapes[:, None], x), tmp_path)


@pytest.mark.parametrize("op", [ops.random_gamma, ops.random_poisson])
def test_draws_have_the_right_mean_and_variance(op, tmp_path):
    means = np.array([0.3, 4, 1e4])
    feeds = {"x0": np.tile(means, (8000, 1))}
    traced(op, feeds["x0"]).model.save(path := tmp_path / "model.onnx")
    onnxruntime.set_seed(0)
    [draws] = onnxruntime.InferenceSession(path, _OPTIONS).run(None, feeds)
    np.testing.assert_allclose(draws.mean(0), means, rtol=0.06)
    np.testing.assert_allclose(draws.var(0), means, rtol=0.15)


@pytest.mark.parametrize("length", [0, 1, 8, 15, 400, 4096])
@pytest.mark.parametrize("blur", [exact, without_sizes])
def test_complex_numbers_inside_a_model(length, blur, tmp_path):
    def spectra(x):
        z = ops.rfft(x)
        w = ops.fft(ops.exp(z / 50) * ops.conj(z) / (z + 3j), (0, 1), inverse=True)
        results = [abs(z), ops.real(w), ops.imag(w[::-1]), ops.irfft(z, ops.size_of(x, 1))]
        return {f"y{position}": y for position, y in enumerate(results)}

    check(traced(spectra, floats(3, length, dtype=np.float64), blur=blur), tmp_path)


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize(("known", "sought"), [(6, 2), (0, 2), (6, 0), (0, 0)])
def test_strings_are_searched_in_byte_order(right, known, sought, tmp_path):
    words = as_array(["", "Z", "a", "a", "ab", "é"])[:known]
    queries = as_array([["a", "", "z"], ["é", "aa", "ü"]])[:sought]
    search = traced(
        lambda *x: ops.searchsorted(*x, right=right), words, queries, blur=without_sizes
    )
    check(search, tmp_path)


@pytest.mark.parametrize("dtype", ["string", "bool", "int16", "float16"])
@pytest.mark.parametrize("blur", [exact, without_sizes])
def test_every_way_to_move_elements(dtype, blur, tmp_path):
    def moved(x, at):
        results = [ops.gather(x, at, axis) for axis in range(3)]
        results += [ops.gather(x, at, 1, 1), ops.gather_nd(x, at), ops.gather_nd(x, at, 1)]
        results += [ops.gather_elements(x[0], at), ops.scatter_nd(x, at[:1], x[1, :1])]
        results += [
            ops.tile(x, [2, 1, 2]),
            ops.tile(x, [2, 1, 1]),
            ops.broadcast_to(x, [2, 2, 3, 4]),
        ]
        results += [ops.transpose(x, (1, 0, 2)), x[::-1, 1:], ops.concat(x, x[::-1], axis=1)]
        results += [ops.select(at[:, :1, None] > 0, x, x[::-1]), x[1]]
        results += [
            ops.pad(x, [[1, 0], [0, 2], [0, 0]], x[0, 0, 1], mode)
            for mode in ("constant", "reflect")
        ]
        return {f"y{position}": y for position, y in enumerate(results)}

    numbers = np.arange(24).reshape(2, 3, 4)
    x = as_array(numbers.astype("S")) if dtype == "string" else (numbers % 5).astype(dtype)
    check(traced(moved, x, np.array([[1, 0], [0, 1]]), blur=blur), tmp_path)
