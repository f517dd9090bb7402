"""Programs as JAX writes them, with fixed and with symbolic shapes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import core, lax
from jax.scipy import linalg, special

from tests.arrays import awkward, bools, complexes, floats, ints
from tests.mappings.stablehlo.harness import case

X, IMAGES = floats(4, 5, 6), floats(2, 7, 6, 4)
EDGES = np.int32([0, 1, -1, 2, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31)])
PLACES = np.int32([[3, 0], [-1, 2], [9, 1], [3, 0], [-9, 4], [0, 5]])
NHWC = ("NHWC", "HWIO", "NHWC")


@case(awkward(16), awkward(16, 1, seed=1))
def awkward_floats(x, y):
    unary = [lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.cbrt]
    unary += [lax.exp, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.is_finite]
    unary += [lax.sin, lax.cos, lax.tan, lax.tanh, jax.nn.relu, jax.nn.relu6, jax.nn.sigmoid]
    binary = [jnp.maximum, jnp.minimum, jnp.fmod, jnp.arctan2, jnp.less_equal, jnp.not_equal]
    casts = [(x * 1e9).astype(dtype) for dtype in ("int32", "uint8", "uint32", "int64", "bool")]
    return [f(x) for f in unary], [f(x, y) for f in binary], casts, lax.clamp(-x, x / 2, x + 1)


@case(floats(9, low=0.1, high=0.9))
def special_functions(x):
    functions = [lax.acos, lax.asin, lax.atan, lax.asinh, lax.atanh, lax.sinh, lax.cosh, lax.erf]
    functions += [lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma, lax.bessel_i1e, lax.square]
    pairs = [special.zeta(x + 2, x), special.polygamma(2, x), lax.acosh(x + 1), x**x]
    return [f(x) for f in functions], pairs


@case(awkward(16), floats(16, low=-7e4, high=7e4))
def bits_of_floats(x, y):
    rounded = [lax.reduce_precision(v, *bits) for v in (x * 1e-4, y) for bits in ((5, 10), (8, 2))]
    words = lax.bitcast_convert_type(y, np.uint8)
    return (
        rounded,
        words,
        lax.bitcast_convert_type(words, np.int32),
        lax.bitcast_convert_type(jnp.nextafter(y, -y), np.int32),
    )


@case(
    np.float32([1.3, 448, 464, 465, 480, -494, 57344, 61439, 61440, -65000, np.inf, np.nan]),
    by_jax=True,
)
def float8_overflows(x):
    dtypes = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
    return [x.astype(jnp.dtype(dtype)).astype("float32") for dtype in dtypes]


@case(EDGES, EDGES[:, None])
def integers(a, b):
    functions = [lax.div, lax.rem, lax.shift_left, lax.shift_right_arithmetic, lax.max, lax.min]
    functions += [lax.shift_right_logical, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    a, b = jnp.broadcast_arrays(a, b)
    results = [f(a.astype(t), b.astype(t)) for f in functions for t in ("int32", "uint8")]
    return results, lax.clz(a), lax.population_count(a), ~a, lax.mulhi(a, b)


@case(bools(3, 4), bools(3, 4, seed=1))
def flags(a, b):
    reduced = a.any(0), a.all(1), a.argmax(1), a.argmin(0), jnp.sort(a), a @ b.T
    return lax.max(a, b), lax.min(a, b), a ^ b, a < b, reduced, a.at[np.int32([0, 0])].max(b[:2])


@case(complexes(3, 4), floats(3, 4))
def complex_numbers(z, x):
    spectra = jnp.fft.fft2(z), jnp.fft.ifft(z), jnp.fft.rfft2(x), jnp.fft.irfft2(z, (3, 6))
    constants = np.complex64([1 + 2j, np.inf, 0, -1j]), np.arange(120, dtype="complex64") * 1j
    return (
        z.real,
        z.imag,
        abs(z),
        z.conj(),
        lax.max(z, z * 1j),
        z.sum(0),
        z.ravel().sort(),
        spectra,
        constants,
    )


@case(floats(120))
def constants_of_every_kind(x):
    """MLIR prints short ones as numbers, and long ones as bytes."""
    values, dtypes = (
        np.append(floats(119), np.inf),
        ("bfloat16", "float16", "float8_e5m2", "float64"),
    )
    tables = [values.astype(jnp.dtype(t)) for t in dtypes] + [values > 0, ints(120, dtype="int8")]
    return [
        x[-n:] * jnp.asarray(table[-n:]).astype("float32") for table in tables for n in (3, 120)
    ]


def _products(x, w):
    return (
        jnp.einsum("abc,cde->abde", x, w),
        jnp.einsum("abc,adc->dba", x, x),
        jnp.einsum("abc,abc->b", x, x),
        jnp.outer(x[0, 0], x[1, 1]),
        lax.dot(x[0], x[1].T, precision=lax.DotAlgorithmPreset.F32_F32_F32),
        lax.dot(
            (x[0] * 50).astype("int8"), (x[1].T * 50).astype("int8"), preferred_element_type="int32"
        ),
    )


@case(X, floats(6, 2, 3))
def products(x, w):
    return _products(x, w)


@case(X, floats(6, 2, 3), shapes="a+1,b,6;6,d,3")
def open_products(x, w):
    return _products(x, w)


def _convolutions(x, w):
    conv = partial(lax.conv_general_dilated, dimension_numbers=NHWC)
    return (
        conv(x, w, (2, 1), "SAME"),
        conv(x, w[:, :, :2], (1, 1), [(2, -1), (0, 3)], rhs_dilation=(1, 2), feature_group_count=2),
        conv(x, w, (2, 1), [(1, 1), (4, 0)], lhs_dilation=(2, 3)),
        lax.conv_transpose(x, w, (2, 3), "SAME"),
        lax.conv_transpose(x, w, (2, 2), "VALID", rhs_dilation=(2, 1)),
        lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "VALID"),
        lax.conv_general_dilated(x[:, 0, 0], w[0, 0, :2].T, (), (), feature_group_count=2),
    )


@case(IMAGES, floats(3, 2, 4, 6))
def convolutions(x, w):
    return _convolutions(x, w), jax.grad(lambda w: _convolutions(x, w)[1].sum())(w)


@case(IMAGES, floats(3, 2, 4, 6), shapes="b,h+4,w+4,4;3,2,4,6")
def open_convolutions(x, w):
    return _convolutions(x, w)


def _indexing(x, places):
    rows, columns, update = places[:, 0], places[:, 1], x[:2, :2, :3] * 9
    return (
        [x[rows], x[rows, columns], x[:, rows, 1:3], jnp.take(x, places, 2), x[::-2, 1:, ::3]],
        jnp.take_along_axis(x, x.argsort(1)[:, :2], 1),
        jax.vmap(lambda at: lax.dynamic_slice(x, (at[0], at[0], at[1]), (2, 2, 3)))(places),
        jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, 2, 1))(
            x, (x[:, 0, 0] * 3).astype("int32")
        ),
        lax.dynamic_slice(x, (rows[2], rows[1], rows[0]), (2, 1, 3)),
        lax.dynamic_update_slice(x, update, (rows[2], rows[4], rows[0])),
        lax.pad(x, np.float32(7), [(1, -1, 0), (0, 2, 2), (-2, 0, 1)]),
        [x.at[rows].add(1.5), x.at[rows, columns].multiply(x[0, 0]), x.at[:, rows, 1:3].max(0.5)],
        [x.at[rows[:3]].set(2.0), x.at[rows].subtract(x[0]), x.at[rows].apply(jnp.sin)],
        jax.vmap(lambda row, at: row.at[at].min(0.0))(x, (x[:, 0, :2] * 4).astype("int32")),
        jax.ops.segment_sum(places, columns, 4),
    )


@case(X, PLACES)
def indexing(x, places):
    return _indexing(x, places)


@case(X, PLACES, shapes="a+2,b+3,6;n+5,2")
def open_indexing(x, places):
    return _indexing(x, places)


def _reductions(x):
    def best(a, b):
        return tuple(jnp.where(a[0] > b[0], u, v) for u, v in zip(a, b, strict=True))

    ties = jnp.where(x > 1.8, np.nan, x.round())
    words = (x * 100).astype("int32")
    return (
        [
            x.sum((0, 2)),
            x.mean(1),
            x.prod(2),
            x.max(0),
            x.min(),
            x.var(-1),
            ties.argmax(1),
            ties.argmin(),
        ],
        lax.reduce((x, x * 2), (np.float32(-9), np.float32(0)), best, (0, 1, 2)),
        lax.reduce(words, np.int32(0), lax.bitwise_xor, (1,)),
        lax.reduce(x, np.float32(1), lax.max, (2,)),
        [
            jax.nn.softmax(x, 1),
            jax.nn.log_softmax(x),
            jax.nn.standardize(x),
            special.logsumexp(x, 0),
        ],
        [
            x.cumsum(1),
            lax.cumprod(x, 0, reverse=True),
            lax.cummax(x, 1),
            lax.cumlogsumexp(x, 2, reverse=True),
        ],
    )


@case(X)
def reductions(x):
    return _reductions(x)


@case(X, shapes="a,b,c")
def open_reductions(x):
    return _reductions(x)


@case(np.float32([[2, np.inf, np.nan, -np.inf, np.nan], [-np.inf, 3, np.inf, np.inf, -np.inf]]))
def first_nan_is_best(x):
    return x.argmax(1), x.argmin(1), x.argmax(0), x.argmin()


@case(np.where(IMAGES > 1.5, np.float32("nan"), IMAGES))
def nan_in_a_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")


def _windows(x):
    def pool(x, initial, combine, *geometry):
        return lax.reduce_window(x, np.array(initial, x.dtype), combine, *geometry)

    def peaks(x):
        return pool(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")

    return (
        peaks(x),
        pool(x, 0, lax.add, (1, 2, 2, 1), (1, 2, 1, 1), "VALID") / 4,
        pool(x, np.inf, lax.min, (1, 1, 2, 3), (1, 1, 1, 2), "SAME"),
        pool(
            x,
            1,
            lax.add,
            (2, 2, 1, 2),
            (1, 1, 2, 1),
            [(1, 0), (2, 2), (0, 0), (0, 1)],
            (1, 2, 1, 1),
            (1, 1, 1, 2),
        ),
        pool((x * 9).astype("int32"), 0, lax.bitwise_xor, (1, 4, 4, 3), (1, 1, 2, 1), "VALID"),
    )


@case(IMAGES)
def windows(x):
    def peaks(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")

    return (
        _windows(x),
        jax.grad(lambda x: (peaks(x) ** 2).sum())(x.round()),
        jax.jvp(peaks, [x], [x * x]),
    )


@case(IMAGES, shapes="b,h+4,w+4,4")
def open_windows(x):
    return _windows(x)


def _sorting(x, keys):
    by_two = lax.sort((keys, x, keys * x), dimension=0, num_keys=2)
    best = lax.top_k(jnp.where(x != x, 0, x), 4)
    return (
        x.sort(),
        x.argsort(0, descending=True),
        by_two,
        best,
        jnp.searchsorted(x[0, :4].sort(), x, method="compare_all"),
    )


@case(awkward(5, 8), ints(5, 8, low=0, high=2))
def sorting(x, keys):
    return (
        _sorting(x, keys),
        lax.approx_min_k(keys * 9.0 + np.arange(8), 3),
        jnp.unique(keys, size=3),
    )


@case(awkward(5, 8), ints(5, 8, low=0, high=2), shapes="a,b+4;a,b+4")
def open_sorting(x, keys):
    spread = keys * 99.0 + jnp.arange(x.shape[1])
    return (
        _sorting(x, keys),
        lax.top_k(spread, x.shape[1] - 1),
        lax.approx_max_k(
            jnp.resize(spread[0, :4], (2, 9)) + np.arange(9) * 999, core.min_dim(x.shape[0], 3)
        ),
    )


def _control_flow(x, n):
    branches = [jnp.sin, jnp.cos, jnp.exp, jnp.negative, jnp.square]
    return (
        [lax.switch(n + offset, branches, x) for offset in (-9, 0, 1, 9)],
        lax.cond(n > 1, lambda: x * 2, lambda: jnp.ones_like(x)),
        lax.while_loop(lambda y: y.sum() < 1e3, lambda y: abs(y) * 2, x),
        lax.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=True),
        lax.fori_loop(0, n, lambda i, y: y + i, x),
        lax.optimization_barrier(x),
    )


@case(X, np.array(2, np.int32))
def control_flow(x, n):
    return _control_flow(x, n)


@case(X, np.array(2, np.int32), shapes="a,b,6;")
def open_control_flow(x, n):
    return _control_flow(x, n)


@case(X, shapes="2*a,b,c")
def open_shapes(x):
    a, b, c = x.shape
    return (
        [x.reshape(a // 2, -1), x.reshape(-1), jnp.concatenate([x, x], 1), jnp.tile(x, (1, 2, 1))],
        [
            jnp.arange(b) * c,
            jnp.eye(a),
            jnp.full((b, 2), 1.5),
            jnp.broadcast_to(x[:, None, 0], (a, c, c)),
        ],
        [jnp.pad(x, [(0, b), (1, 0), (0, 0)]), jnp.roll(x, 1, 1), x[:, -1], jnp.tril(x), x / b],
    )


@case(np.uint32([7, 2**32 - 1]))
def random_draws(seed):
    key = jax.random.wrap_key_data(seed)
    return (
        jax.random.uniform(key, (5,), "float32"),
        jax.random.normal(key, (2, 3), "float32"),
        jax.random.randint(key, (4,), 0, 9, "int32"),
    )


@case(np.uint64([2**63 + 5, 2**64 - 2]))
def random_bits(state):
    forms = [((3, 5), "uint32"), ((3, 2, 4), "uint8"), ((), "uint16"), ((5,), "uint64")]
    return [
        lax.rng_bit_generator(state, *form, algorithm=a)
        for form in forms
        for a in lax.RandomAlgorithm
    ]


@case(np.uint64([3, 4]), X, shapes="2;a,b,c")
def open_random_bits(state, x):
    return lax.rng_bit_generator(state, x.shape, "uint32")


def _lapack(a):
    square, b = a[:, :4], a[:, :4, :2]
    adjoint = square.conj().swapaxes(1, 2)
    definite = square @ adjoint + jnp.eye(4, dtype=a.dtype)
    values, vectors = jnp.linalg.eigh(definite, "U", symmetrize_input=False)
    u, s, v = jnp.linalg.svd(a, full_matrices=False)
    return (
        [
            jnp.linalg.cholesky(definite),
            jnp.linalg.cholesky(-definite),
            jnp.linalg.solve(square, b),
            jnp.linalg.det(square * 0),
        ],
        [
            lax.linalg.lu(a),
            jnp.linalg.qr(a),
            jnp.linalg.qr(a.swapaxes(1, 2)),
            jnp.linalg.qr(a, "complete"),
        ],
        [values, abs(vectors), s, u * s[:, None] @ v, jnp.linalg.svd(a, compute_uv=False)],
        linalg.solve_triangular(definite, b, trans="C", lower=True, unit_diagonal=True),
        lax.linalg.triangular_solve(definite, b.swapaxes(1, 2)),
        lax.linalg.tridiagonal_solve(
            a[:, 0].at[:, 0].set(0), a[:, 1] + 5, a[:, 2].at[:, -1].set(0), b
        ),
    )


@case(floats(2, 5, 4), by_jax=True, shapes="b,5,4", tolerance=1e-3)
def lapack(a):
    return _lapack(a)


@case(complexes(2, 5, 4, dtype="complex128"), by_jax=True)
def complex_lapack(a):
    return _lapack(a)


@case(X, by_jax=True)
def sharding(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    spec = jax.sharding.PartitionSpec("d")
    x = lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, spec))
    return jax.shard_map(
        lambda x: lax.psum(x, "d") + lax.all_gather(x, "d")[0],
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
    )(x)
