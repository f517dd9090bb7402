"""ONNX's normalisations. Channels are on axis 1."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.onnx.tensors import decode_dtype
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axis


@onnx_op(
    "BatchNormalization",
    op=ops.batch_norm,
    ignores=["consumed_inputs"],
    limits="Before opset 14, `saved_var` is the inverse of the deviation, as in onnxruntime.",
)
def batch_normalization(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    site: Site,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    is_test: int | None = None,
    training_mode: int | None = None,
) -> list[Value]:
    if training_mode is None:
        training_mode = any(site.outputs[1:]) if is_test is None else not is_test
    # Without `spatial`, the parameters have the shape of a whole item of the batch.
    moves = spatial and x.ndim > 1
    x = ops.move_axis(x, 1, -1) if moves else x
    used, statistics = [mean, variance], []
    if training_mode:
        axes = tuple(range(x.ndim - 1)) if moves else 0
        used = list(ops.moments(ops.widened(x), axes))
        for running, new in zip((mean, variance), used, strict=True):
            blend = ops.cast(running, new.dtype) * momentum + new * (1 - momentum)
            statistics.append(ops.cast(blend, running.dtype))
        if site.version < 14:
            statistics += [ops.cast(s, x.dtype) for s in (used[0], ops.rsqrt(used[1] + epsilon))]
    y = ops.batch_norm(x, *used, scale, offset, epsilon)
    return [ops.move_axis(y, -1, 1) if moves else y, *statistics]


@onnx_op("InstanceNormalization", ignores=["consumed_inputs"])
def instance_normalization(x: Value, scale: Value, offset: Value, *, epsilon: float) -> Value:
    y = ops.layer_norm(ops.move_axis(x, 1, -1), scale, offset, tuple(range(1, x.ndim - 1)), epsilon)
    return ops.move_axis(y, -1, 1)


def _stashed(x: Value, stash_type: int) -> Value:
    """The core takes statistics in float32 at least, so only a wider type needs a cast."""
    return ops.cast(x, FLOAT64) if decode_dtype(stash_type) == FLOAT64 else x


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(axis if axis < 0 else normalize_axis(axis, x.ndim) - x.ndim, 0))


@onnx_op("LayerNormalization", op=ops.layer_norm, is_nonstandard=True)
def layer_normalization(
    x: Value,
    scale: Value,
    offset: Value | None = None,
    *,
    site: Site,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    """onnxruntime also has it before opset 17, where no schema supplies the defaults."""
    axes, stashed = _axes_from(axis, x), _stashed(x, stash_type)
    offset = ops.zero(x.dtype) if offset is None else offset
    y = ops.cast(ops.layer_norm(stashed, scale, offset, axes, epsilon), x.dtype)
    if not any(site.outputs[1:]):
        return [y]
    mean, variance = ops.moments(ops.widened(stashed), axes, keepdims=True)
    dtype = decode_dtype(stash_type)
    return [y, ops.cast(mean, dtype), ops.cast(ops.rsqrt(variance + epsilon), dtype)]


@onnx_op("RMSNormalization", op=ops.rms_norm)
def rms_normalization(
    x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int
) -> Value:
    wide = _stashed(x, stash_type) if x.dtype == scale.dtype else ops.cast(x, FLOAT64)
    return ops.cast(ops.rms_norm(wide, scale, _axes_from(axis, x), epsilon), scale.dtype)


@onnx_op("SimplifiedLayerNormalization", is_nonstandard=True)
def simplified_layer_normalization(
    x: Value,
    scale: Value,
    *,
    site: Site,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    """onnxruntime's forerunner of RMSNormalization, which it puts in the default domain."""
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if len(site.outputs) < 2:
        return [y]
    power = ops.reduce_mean(ops.square(ops.widened(x)), _axes_from(axis, x), keepdims=True)
    return [y, ops.cast(ops.rsqrt(power + epsilon), decode_dtype(stash_type))]


@onnx_op("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    offset: Value,
    *,
    site: Site,
    num_groups: int,
    epsilon: float,
    stash_type: int = 1,
) -> Value:
    """`scale` and `offset` have an entry for each channel, or before opset 21 for each group."""
    if num_groups < 1:
        raise GraphFerryError(f"num_groups={num_groups} must be positive")
    last = ops.move_axis(_stashed(x, stash_type), 1, -1)
    shape = ops.shape_of(last)
    members = shape[-1] // num_groups
    grouped = ops.reshape(last, [shape[0], ops.reduce_prod(shape[1:-1]), num_groups, members])
    per_group = [num_groups, members if site.version >= 21 else 1]
    scale, offset = ops.reshape(scale, per_group), ops.reshape(offset, per_group)
    y = ops.reshape(ops.layer_norm(grouped, scale, offset, (1, 3), epsilon), shape)
    return ops.cast(ops.move_axis(y, -1, 1), x.dtype)


@onnx_op("LpNormalization")
def lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    is_euclidean = choice(p, {1: False, 2: True}, "p")
    wide = ops.widened(x)
    # Dividing by the peak first keeps the sum from overflowing or vanishing.
    peak = ops.stop_gradient(ops.reduce_max(abs(wide), axis, keepdims=True))
    is_zero = ops.equal(peak, 0)
    scaled = wide / ops.select(is_zero | ~ops.is_finite(peak), 1, peak)
    total = ops.reduce_sum(ops.square(scaled) if is_euclidean else abs(scaled), axis, keepdims=True)
    total = ops.select(is_zero, 1, total)
    return ops.cast(scaled / (ops.sqrt(total) if is_euclidean else total), x.dtype)


@onnx_op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Sequence[int], epsilon: float = 1e-9) -> Value:
    wide = ops.widened(x)
    mean, variance = ops.moments(wide, axes or None, keepdims=True)
    return ops.cast((wide - mean) / (ops.sqrt(variance) + epsilon), x.dtype)


@onnx_op("LRN", op=ops.lrn)
def lrn(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    if size < 1:
        raise GraphFerryError(f"size={size} must be positive")
    return ops.move_axis(ops.lrn(ops.move_axis(x, 1, -1), size, bias, alpha / size, beta), -1, 1)
