"""Each operation of `keras.ops`, against Keras."""

import numpy as np
import pytest

from graphferry.mappings import keras_table
from tests.arrays import floats, ints
from tests.mappings.keras.expressions import assert_each_agrees

ARRAYS = {
    "x": floats(2, 3, 4, low=-2, high=2),
    "y": floats(2, 3, 4, low=-2, high=2, seed=1),
    "p": floats(2, 3, 4, low=0.1, high=0.9, seed=2),
    "h": floats(2, 3, 4, seed=3).astype("float16"),
    "i": ints(2, 3, 4, low=-9, high=9).astype("int32"),
    "j": ints(2, 3, 4, low=1, high=4, seed=1).astype("int64"),
    "u": ints(2, 3, 4, low=0, high=255).astype("uint8"),
    "b": floats(2, 3, 4, low=-1, high=1, seed=4) > 0,
    "odd": np.float32([[0, -0.0, np.nan, np.inf], [-np.inf, 2.5, 1, -3.5]]),
    "gaps": np.float32([[[1, np.nan, 3, -2], [np.nan] * 4], [[np.nan, 0, 5, 4], [1, 2, 3, 4]]]),
    "m": floats(2, 3, 3, seed=5) + 3 * np.eye(3, dtype="float32"),
    "im": floats(2, 6, 7, 4, low=0, high=1, seed=6),
    "wave": floats(2, 40, seed=7),
}


def each(functions, *arguments):
    return "".join(f"{name}({args})\n" for name in functions.split() for args in arguments)


LINES = [
    each("arctan arcsinh cbrt ceil cos cosh deg2rad rad2deg exp exp2 expm1 floor", "x", "i"),
    each("arccos arcsin arctanh erf erfc erfinv log log10 log1p log2 rsqrt sqrt lgamma", "p"),
    each("fabs i0 reciprocal sin sinc sinh tan tanh angle conj conjugate copy real imag", "x"),
    each(
        "isfinite isinf isnan isneginf isposinf signbit trunc round nan_to_num isreal", "odd", "i"
    ),
    each("abs absolute negative sign square logical_not stop_gradient", "x", "i"),
    each("bitwise_not bitwise_invert", "i"),
    each("add subtract multiply maximum minimum divide", "x, y", "i, 2.5", "2, h", "u, i", "j, h"),
    each("equal not_equal less less_equal greater greater_equal", "i, j", "x, 0"),
    each("floor_divide mod fmod", "x, y", "i, j"),
    each("arctan2 copysign hypot logaddexp logaddexp2 true_divide divide_no_nan", "x, y"),
    each("fmax fmin heaviside", "odd, flip(odd, 0)"),
    each("bitwise_and bitwise_or bitwise_xor gcd lcm", "i, j"),
    each("left_shift right_shift bitwise_left_shift bitwise_right_shift", "i, 2"),
    each("logical_and logical_or logical_xor", "b, i"),
    each("power float_power gammainc polar", "p, p"),
    each(
        "all any argmax argmin mean max min sum prod std var ptp median", "x", "i, 1, keepdims=True"
    ),
    each("amax amin logsumexp count_nonzero average", "x, (0, 2)"),
    each("nanmax nanmin nanmean nansum nanprod nanstd nanvar nanmedian", "gaps, -1"),
    each("nanargmax nanargmin nancumsum nancumprod", "gaps, 2"),
    each("cumsum cumprod sort argsort", "x, 1", "i, None"),
    each("quantile nanquantile", "gaps, [0.2, 0.7], 2", "x, 0.4, (0, 2), 'nearest', True"),
    each("percentile nanpercentile", "x, 30, method='higher'"),
    each("segment_sum segment_max segment_min segment_prod", "x[0], array([2, 0, 2]), 4"),
    each("fliplr flipud ravel flip transpose rot90 tril triu trace diagonal nonzero", "i"),
    each("zeros_like ones_like", "x", "x, 'int8'"),
    each("vstack dstack column_stack stack concatenate", "[x[0], i[0]]", "[x[0, 0], y[0, 0]]"),
    each("vsplit dsplit", "x, 2"),
    each("dot inner kron outer vdot matmul", "x[0, 0], y[0, 0]", "m[0], m[1]"),
    each("det inv slogdet", "m"),
    each("cholesky cholesky_inverse logdet", "m @ swapaxes(m, 1, 2)"),
    each("cov corrcoef", "x[0]"),
    each(
        "correlate",
        *(
            f"x[0, 0, :{n}], wave[0, :4], '{mode}'"
            for n in (2, 4)
            for mode in ("same", "full", "valid")
        ),
    ),
    each(
        "norm",
        "x[0]",
        "x, 3, 1",
        "x, -np.inf, 0",
        "m, 'nuc', (1, 2)",
        "x, 1, (2, 1)",
        "x, np.inf, (0, 1), True",
    ),
    each("relu relu6 sigmoid sparse_sigmoid softplus softsign soft_shrink sparse_plus silu", "x"),
    each("squareplus log_sigmoid leaky_relu hard_sigmoid hard_silu elu selu gelu celu glu", "x"),
    each("tanh_shrink hard_tanh hard_shrink sparsemax normalize", "x"),
    each("softmax log_softmax", "x", "x, (0, 2)", "x, None"),
    each("celu elu leaky_relu soft_shrink hard_shrink squareplus", "x, 0.7"),
    each("max_pool average_pool", "im, 2", "im, (3, 2), 2, 'same'"),
    each("adaptive_max_pool adaptive_average_pool", "im, (4, 3)"),
    each("conv depthwise_conv", "im, w(2, 3, 4, 2)", "im, w(2, 2, 4, 2), 2, 'same'"),
    each("binary_crossentropy categorical_crossentropy", "p, p * p", "p, x, True", "p, softmax(x)"),
    each("sparse_categorical_crossentropy", "j[..., 0], p", "j[..., 0], x, True"),
    each("fft fft2 ifft2 irfft", "(x, y)"),
    each(
        "image.rgb_to_grayscale image.rgb_to_hsv image.hsv_to_rgb", "im[..., :3]", "im[0, ..., :3]"
    ),
    each("image.sobel_edges image.gaussian_blur", "im"),
    """\
    arccosh(p + 1), ldexp(x, i), round(x, 1), round(i * 7, -1)
    clip(x, -1, 0.5), i ** 2, hstack([x, i]), lu_factor(m[0])
    x + np.ones(4), u + 1, b + 1, x @ w(4, 2), abs(h) ** 0.5
    cast(x, 'int32'), saturate_cast(x * 200, 'uint8'), saturate_cast(i * 99, 'int8'), array(i, 'float32')
    convert_to_tensor(x, 'float16'), view(x, 'int32'), view(u, 'int16'), view(i, 'uint8')
    view_as_real(polar(p, x)), nan_to_num(odd, 1.0, 2.0, 3.0)
    isclose(x, y, atol=1.0), allclose(odd, odd, equal_nan=True), isin(i, j, invert=True)
    where(b, x, 0), where(i, 1.5, j), select([b, x > y], [x, y], 7.0)
    sum(u, 0), sum(b), max(x, 1, initial=1.0), max(b, 0), argmax(x, keepdims=True), mean(j)
    average(x, 1, np.float32([1, 2, 3])), average(x, weights=p), moments(x, [1], True)
    diff(x, 2), trapezoid(x, dx=0.5, axis=1), top_k(x, 2), in_top_k(j[..., 0], x, 2)
    searchsorted(sort(wave[0]), x), digitize(x, np.float32([-1, 0, 1]))
    bincount(j[0], minlength=6), bincount(j[0, 0])
    reshape(x, (-1, 6)), broadcast_to(x[0, :1], (5, 4)), expand_dims(x, (0, -1)), squeeze(x[:, :1], 1)
    transpose(x, (1, -1, 0)), moveaxis(x, (0, 1), (2, 0)), swapaxes(x, 0, -1), rot90(x, -1, (1, 2))
    roll(x, 5), roll(x, (1, -1), (1, 2)), tile(x, (2, 1)), repeat(x, 2, 1), repeat(x, [1, 0, 2], 1)
    pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=3.0), pad(x, 1, 'reflect'), append(x, y)
    split(x, 2, 2), split(x, [1, 3], -1), array_split(x, 3, 2), hsplit(x, 3), unstack(x, axis=1)
    x[:, -1], x[..., 1::2, None], x[:, 1:, 0], get_item(x, (0, builtins.slice(1, 3)))
    take(x, j, 2), take(x, np.int32([-1, 5])), take_along_axis(x, j[:, :1], 2)
    slice(x, [0, 1, 1], (-1, 2, 2)), slice_update(x, [0, 1, 2], y[:, :2, :2])
    scatter(j[0, :, :1], x[0], (5, 4)), scatter_update(x[0], np.int32([[2], [0]]), y[0, :2], 'max')
    unravel_index(j[0, 0], (2, 2)), tril(x, -1), triu(x, 2), diagonal(x, 1, 1, 2), trace(x, -1, 2, 1)
    diag(x[0], 1), diag(x[0, 0], -1), diagflat(x[0], 1), meshgrid(x[0, 0], y[0, :, 0], y[1, 0, :2])
    full_like(x, 2.5), full((2, 4), x[0, 0]), empty_like(x) * 0
    linspace(x[0], y[0], 3, axis=1), logspace(x[0, 0], y[0, 0], 3, False), geomspace(p[0], p[1], 4)
    vander(x[0, 0], 3), rearrange(x[0], 'a (b c) -> c (a b)', b=2)
    einsum('bij,bkj->bik', x, y), tensordot(x, y, ((1, 2), (1, 2))), dot(x, w(5, 4, 2)), cdist(x, y)
    cross(m, flip(m, 1)), cross(x[..., :2], y[..., :2])
    matmul(cast(i, 'int8'), cast(i, 'int8')[0, 0, :, None])
    [abs(part) for part in (*qr(m), *svd(m), *eigh(m + swapaxes(m, 1, 2)))], svd(x, compute_uv=False)
    solve(m, x), solve(m, x[..., 0]), solve_triangular(m, x, True), lstsq(x[0], y[0]), linalg.pinv(x)
    linalg.matrix_rank(x), linalg.matrix_power(m, 5), linalg.matrix_power(m, -2)
    activations.relu(x), activations.relu(x, 0.1, 1.5, 0.5)
    threshold(x, 0.5, -1.0), gelu(x, False), normalize(x, 1, 1), psnr(x, y, 2.0)
    separable_conv(im, w(2, 2, 4, 2), w(1, 1, 8, 3)), conv(im, w(2, 2, 4, 4), dilation_rate=2)
    conv_transpose(im, w(3, 3, 2, 4), 2, 'same'), space_to_depth(im[:, :, :6], 2), depth_to_space(im, 2)
    unfold(im, 2, 2, 1, 2), fold(unfold(im, 2, 1, 1), (7, 4), 2, 1, 1)
    one_hot(i, 5, 1), multi_hot(j[0], 5, dtype='int32')
    batch_normalization(x, w(3), abs(w(3)), 1, w(3), w(3)), rms_normalization(x, w(4))
    layer_normalization(x, w(3), w(3), 1), layer_normalization(x, axis=(1, 2))
    dot_product_attention(im, im * 2, im + 1, is_causal=True)
    dot_product_attention(im, im, im, bias=w(1, 7, 6, 6), mask=w(1, 1, 6, 6) > 0, scale=0.3)
    rfft(x), rfft(x, 7), irfft((x, y), 9), extract_sequences(wave, 5, 3)
    stft(wave, 7, 3, 10), stft(wave, 8, 4, 8, 'hamming', False), istft(stft(wave, 8, 2, 8), 8, 2, 8)
    image.resize(im, (4, 9), 'bicubic', crop_to_aspect_ratio=True)
    image.resize(im, (9, 4), pad_to_aspect_ratio=True, fill_value=2.0)
    image.resize(im, (3, 3), antialias=True, data_format='channels_first')
    image.affine_transform(im, np.float32([1, 0.2, 1, 0, 0.9, -1, 0, 0]), fill_mode='reflect')
    image.extract_patches(im, (2, 3)), image.extract_patches(im, 3, 1, 2, 'same')
    image.pad_images(im, 1, 2, target_height=9, right_padding=0)
    image.crop_images(im, 1, None, 2, 1, target_width=3)""",
]


@pytest.mark.filterwarnings("ignore")
def test_every_operation(tmp_path):
    import builtins

    import keras

    names = {**vars(keras.ops), "np": np, "w": floats, "builtins": builtins}
    names["activations"] = keras.activations
    tested = assert_each_agrees(
        keras, "".join(LINES), names, ARRAYS, tmp_path / "m.keras", batch_size=2
    )
    mapped = {name for name in keras_table().mappings if name.startswith("ops.")}
    # Their functions make the classes Absolute, Conjugate, Max and Min instead.
    aliases = {"ops.Abs", "ops.Conj", "ops.Amax", "ops.Amin"}
    # Keras 3.16 cannot use these two in a model.
    assert mapped - tested <= aliases | {"ops.Arange", "ops.ViewAsComplex"}
