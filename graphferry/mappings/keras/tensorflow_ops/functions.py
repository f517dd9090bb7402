"""The functions of TensorFlow's Python API that do more than call one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, as_dtype, is_integer
from graphferry.mappings.keras.images import resize_images
from graphferry.mappings.keras.operations import image, linalg, nn, reductions, shapes
from graphferry.mappings.keras.operations.operands import Axes, Ints, converted, tensor
from graphferry.mappings.keras.operations.raw import apply_op
from graphferry.mappings.table import choice

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "argsort": lambda x, axis=-1, direction="ASCENDING", stable=False: ops.cast(
        _sorted(x, axis, direction)[1], INT32
    ),
    "linalg.matrix_transpose": lambda a, conjugate=False: _transposed(tensor(a), True, conjugate),
    "math.abs": lambda x: abs(tensor(x)),
    "math.log_sigmoid": lambda x: -ops.softplus(-tensor(x)),
    "math.logical_xor": lambda x, y: ops.boolean_xor(tensor(x), tensor(y)),
    "math.scalar_mul": lambda scalar, x: apply_op("Mul", [scalar, x], {}),
    "sort": lambda x, axis=-1, direction="ASCENDING": _sorted(x, axis, direction)[0],
    "image.flip_left_right": lambda image: ops.reverse(tensor(image), [-2]),
    "image.flip_up_down": lambda image: ops.reverse(tensor(image), [-3]),
    "image.rgb_to_grayscale": image.grayscale,
    "ones_like": shapes.ones_like,
    "zeros_like": shapes.zeros_like,
    "repeat": shapes.repeat,
    "roll": shapes.roll,
    "unstack": shapes.unstack,
}


def _function(*symbols: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Each symbol also stands for its form in `tf.compat.v1`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update({p + symbol: function for symbol in symbols for p in ("", "compat.v1.")})
        return function

    return register


@_function("__operators__.getitem")
def get_item(x: Value, slice_spec: Any = None) -> Value:
    def index(item: Any) -> Any:
        is_slice = isinstance(item, dict)
        return slice(*(item.get(key) for key in ("start", "stop", "step"))) if is_slice else item

    items = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    return shapes.get_item(x, [*map(index, items)])


@_function("math.truediv", "math.divide")
def true_divide(x: Any, y: Any) -> Value:
    dtype = tensor(x if isinstance(x, Value) else y).dtype
    if is_integer(dtype):
        dtype = FLOAT32 if dtype.itemsize <= 2 else FLOAT64
    return tensor(x, dtype) / tensor(y, dtype)


@_function("cast", "convert_to_tensor")
def cast(x: Value, dtype: str | None = None, dtype_hint: Any = None) -> Value:
    return converted(x, dtype)


def _reduction(op: Callable[..., Value]) -> Callable[..., Value]:
    def apply(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
        return op(x, axis, keepdims)

    return apply


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "all": ops.reduce_all,
    "any": ops.reduce_any,
    "euclidean_norm": ops.norm2,
    "logsumexp": ops.reduce_logsumexp,
    "max": ops.reduce_max,
    "mean": ops.reduce_mean,
    "min": ops.reduce_min,
    "prod": ops.reduce_prod,
    "std": lambda *args: ops.sqrt(ops.moments(*args)[1]),
    "sum": ops.reduce_sum,
    "variance": lambda *args: ops.moments(*args)[1],
}
for _name, _op in _REDUCTIONS.items():
    _function(f"math.reduce_{_name}")(_reduction(_op))


def _position(
    op: Callable[..., Value], x: Value, axis: int = 0, output_type: str = "int64"
) -> Value:
    return converted(op(x, axis), output_type)


def _running(
    op: Callable[..., Value],
    x: Value,
    axis: int = 0,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    return op(x, axis, exclusive, reverse)


def _filled(fill: int, shape: Value, dtype: str = "float32") -> Value:
    return ops.broadcast_to(tensor(fill, as_dtype(dtype)), ops.flatten(shape))


_function("math.argmax")(partial(_position, ops.argmax))
_function("math.argmin")(partial(_position, ops.argmin))
_function("math.cumsum")(partial(_running, ops.cumsum))
_function("math.cumprod")(partial(_running, ops.cumprod))
_function("zeros")(partial(_filled, 0))
_function("ones")(partial(_filled, 1))
_function("nn.moments")(reductions.moments)


def _sorted(x: Any, axis: int, direction: str) -> Sequence[Value]:
    largest = choice(direction, {"ASCENDING": False, "DESCENDING": True}, "direction")
    return ops.top_k(tensor(x), ops.size_of(tensor(x), axis), axis, largest)


@_function("math.top_k")
def top_k(x: Value, k: Value | None = None, sorted: bool = True, index_type: str = "int32") -> Any:
    values, indices = ops.top_k(x, 1 if k is None else k)
    return values, converted(indices, index_type)


@_function("math.count_nonzero")
def count_nonzero(
    x: Value, axis: Axes = None, keepdims: bool = False, dtype: str = "int64"
) -> Value:
    return ops.reduce_sum(converted(ops.is_nonzero(x), dtype), axis, keepdims)


@_function("concat")
def concat(values: Sequence[Any], axis: int) -> Value:
    return apply_op("ConcatV2", [values, axis], {})


@_function("stack")
def stack(values: Sequence[Any], axis: int = 0) -> Value:
    return apply_op("Pack", [values], {"axis": axis})


@_function("split")
def split(x: Value, num_or_size_splits: Any, axis: int = 0, num: int | None = None) -> Any:
    if isinstance(num_or_size_splits, int):
        return shapes.split(x, num_or_size_splits, axis)
    sizes = tensor(num_or_size_splits, INT64)
    return apply_op("SplitV", [x, sizes, axis], {"num_split": sizes.dims[0]})


@_function("squeeze")
def squeeze(x: Value, axis: Axes = None) -> Value:
    return ops.squeeze(x, None if axis in ([], ()) else axis)


@_function("transpose")
def transpose(x: Value, perm: Sequence[int] | None = None, conjugate: bool = False) -> Value:
    return _transposed(shapes.transpose(x, perm), False, conjugate)


def _transposed(x: Value, is_transposed: bool, is_conjugated: bool) -> Value:
    x = ops.conj(x) if is_conjugated and x.dtype.kind == "c" else x
    return ops.matrix_transpose(x) if is_transposed else x


@_function("pad")
def pad(x: Value, paddings: Value, mode: str = "CONSTANT", constant_values: Any = 0) -> Value:
    choice(mode.lower(), dict.fromkeys(["constant", "reflect", "symmetric"]), "mode")
    return ops.pad(x, paddings, tensor(constant_values, x.dtype), mode.lower())


@_function("gather")
def gather(
    x: Value,
    indices: Value,
    axis: int | None = None,
    batch_dims: int = 0,
    validate_indices: Any = None,
) -> Value:
    inputs = [x, indices, batch_dims if axis is None else axis]
    return apply_op("GatherV2", inputs, {"batch_dims": batch_dims})


@_function("gather_nd")
def gather_nd(x: Value, indices: Value, batch_dims: int = 0, bad_indices_policy: str = "") -> Value:
    if batch_dims:
        return ops.gather_nd(x, indices, batch_dims, wrap=False)
    return apply_op("GatherNd", [x, indices], {"bad_indices_policy": bad_indices_policy})


@_function("boolean_mask")
def boolean_mask(x: Value, mask: Value, axis: int = 0) -> Value:
    choice(axis, {0: None}, "axis")
    return ops.gather_nd(x, ops.nonzero(mask))


def _where(op: str, condition: Value, x: Any = None, y: Any = None) -> Value:
    return ops.nonzero(condition) if x is None else apply_op(op, [condition, x, y], {})


FUNCTIONS |= {"where": partial(_where, "SelectV2"), "compat.v1.where": partial(_where, "Select")}


@_function("clip_by_value")
def clip_by_value(x: Value, clip_value_min: Any, clip_value_max: Any) -> Value:
    return ops.clip(x, tensor(clip_value_min, x.dtype), tensor(clip_value_max, x.dtype))


@_function("range")
def arange(start: Any, limit: Any = None, delta: Any = 1, dtype: str | None = None) -> Value:
    return shapes.arange(start, limit, delta, dtype)


@_function("one_hot")
def one_hot(
    x: Value,
    depth: Value,
    on_value: Any = None,
    off_value: Any = None,
    axis: int = -1,
    dtype: str | None = None,
) -> Value:
    given = [tensor(level).dtype for level in (on_value, off_value) if level is not None]
    own = as_dtype(dtype or [*given, FLOAT32][0])
    on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
    return apply_op("OneHot", [x, depth, tensor(on, own), tensor(off, own)], {"axis": axis})


@_function("sequence_mask")
def sequence_mask(lengths: Value, maxlen: Value | None = None, dtype: str = "bool") -> Value:
    count = ops.maximum(ops.reduce_max(lengths), 0) if maxlen is None else maxlen
    places = ops.arange(0, ops.cast(count, INT64), 1)
    return converted(places < ops.cast(lengths, INT64)[..., None], dtype)


@_function("linalg.matmul")
def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
) -> Value:
    a, b = _alike(a, b)
    a = _transposed(a, transpose_a or adjoint_a, adjoint_a)
    return a @ _transposed(b, transpose_b or adjoint_b, adjoint_b)


def _alike(*items: Any) -> list[Value]:
    dtype = next((x.dtype for x in items if isinstance(x, Value)), None)
    return [tensor(x, dtype) for x in items]


@_function("tensordot")
def tensordot(a: Any, b: Any, axes: int | tuple[Ints, Ints]) -> Value:
    a, b = _alike(a, b)
    return linalg.tensordot(a, b, axes)


@_function("norm")
def norm(
    x: Value, ord: float | str = "euclidean", axis: Axes = None, keepdims: bool = False
) -> Value:
    if axis is None:
        y = norm(ops.flatten(x), ord, 0)
        return ops.reshape(y, [1] * x.ndim) if keepdims else y
    return linalg.norm(x, None if ord == "euclidean" else ord, axis, keepdims)


@_function("math.l2_normalize")
def l2_normalize(x: Value, axis: Axes = None, epsilon: float = 1e-12) -> Value:
    return x * ops.rsqrt(ops.maximum(ops.squared_norm(x, axis, True), epsilon))


_function("nn.softmax", "math.softmax")(nn.softmax)
_function("nn.log_softmax", "math.log_softmax")(nn.log_softmax)


@_function("nn.gelu")
def gelu(x: Value, approximate: bool = False) -> Value:
    return ops.gelu(x, approximate)


@_function("nn.silu")
def silu(x: Value, beta: float = 1.0) -> Value:
    return ops.silu(x) if beta == 1 else x * ops.sigmoid(beta * x)


@_function("nn.batch_normalization")
def batch_normalization(
    x: Value, mean: Any, variance: Any, variance_epsilon: float, offset: Any = 0, scale: Any = 1
) -> Value:
    _, mean, variance, offset, scale = _alike(x, mean, variance, offset, scale)
    return (x - mean) * (scale * ops.rsqrt(variance + variance_epsilon)) + offset


def _spatial(setting: Ints, x: Value, data_format: str | None) -> Ints:
    """A size for each spatial axis, from one for all of them or one for every axis."""
    if isinstance(setting, int) or len(setting) == 1:
        return shapes.listed(setting)[0]
    return (
        setting if len(setting) < x.ndim else setting[2:] if _layout(data_format) else setting[1:-1]
    )


def _layout(data_format: str | None) -> str | None:
    return "channels_first" if (data_format or "").startswith("NC") else None


def _pool(
    op: Callable[..., Value],
    x: Value,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str | None = None,
) -> Value:
    sizes = (_spatial(each, x, data_format) for each in (ksize, strides))
    return nn.pool(op)(x, *sizes, padding, _layout(data_format))


def _conv(
    function: Callable[..., Value],
    x: Value,
    filters: Value | None = None,
    strides: Ints = 1,
    padding: str = "VALID",
    data_format: str | None = None,
    dilations: Ints = 1,
    filter: Value | None = None,
    stride: Ints | None = None,
    use_cudnn_on_gpu: bool = True,
) -> Value:
    steps, rates = (_spatial(each, x, data_format) for each in (stride or strides, dilations))
    kernel = tensor(filter if filters is None else filters)
    return function(x, kernel, steps, padding, _layout(data_format), rates)


for _rank in ("", "1d", "2d", "3d"):
    _function(f"nn.max_pool{_rank}")(partial(_pool, ops.max_pool))
    _function(f"nn.avg_pool{_rank}")(partial(_pool, ops.avg_pool))
    _function(f"nn.conv{_rank or 'olution'}")(partial(_conv, nn.conv))
_function("nn.depthwise_conv2d")(partial(_conv, nn.depthwise_conv))


def resize(
    x: Value,
    size: Value,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Value:
    choice(preserve_aspect_ratio, {False: None}, "preserve_aspect_ratio")
    return image.as_batch(lambda x: resize_images(x, [*size], method, antialias), x, None)


FUNCTIONS["image.resize"] = resize


@_function("dtypes.complex")
def complex_from_parts(real: Any, imag: Any) -> Value:
    return ops.complex_from_parts(*_alike(real, imag))


@_function("strided_slice")
def strided_slice(x: Value, begin: Value, end: Value, strides: Any = None, **masks: int) -> Value:
    steps = ops.full_like(begin, 1, begin.dtype) if strides is None else strides
    return apply_op("StridedSlice", [x, begin, end, steps], masks)
