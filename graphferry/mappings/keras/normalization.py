"""Keras's normalisation layers. Their weights keep the dtype in which they are stored."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.activations import Axes
from graphferry.mappings.keras.site import Masked, Site
from graphferry.ops.rules import normalize_axes, normalize_axis


def _sorted_axes(axes: Axes, x: Value) -> list[int]:
    return sorted(normalize_axes([axes] if isinstance(axes, int) else axes, x.ndim))


def _along(x: Value, axes: Sequence[int], name: str, site: Site) -> Value:
    """The next weight, shaped to broadcast along the `axes` of `x`."""
    weight = site.stored(name)
    if weight.ndim == x.ndim > len(axes):
        return weight
    sizes = iter(ops.ensure_shape(weight, [x.dims[axis] for axis in axes]).dims)
    shape = [next(sizes) if axis in axes else 1 for axis in range(axes[0], x.ndim)]
    return weight if len(shape) == weight.ndim else ops.reshape(weight, shape)


def _scale_and_offset(
    x: Value, axes: Sequence[int], scale: bool, center: bool, site: Site
) -> tuple[Value, Value]:
    gamma = _along(x, axes, "gamma", site) if scale else ops.constant(1, x.dtype)
    return gamma, _along(x, axes, "beta", site) if center else ops.constant(0, x.dtype)


@keras_layer(
    *("BatchNormalization", "BatchNormalizationV1", "SyncBatchNormalization"),
    ignores=["momentum", "synchronized", "fused", "renorm_clipping", "renorm_momentum"],
    limits="No `virtual_batch_size`. `training=True` only in Keras 2, with no mask or `renorm`.",
)
def batch_normalization(
    x: Value,
    *,
    axis: Axes,
    epsilon: float,
    center: bool,
    scale: bool,
    renorm: bool = False,
    trainable: bool = True,
    site: Site,
) -> Masked:
    axes = _sorted_axes(axis, x := site.cast(x))
    gamma, beta = _scale_and_offset(x, axes, scale, center, site)
    mean, variance = (_along(x, axes, f"moving_{name}", site) for name in ("mean", "variance"))
    if renorm:  # Its other weights serve only in training.
        site.taken.update(site.layer.weights)
    if site.is_training and trainable:
        # Keras 3 would pass the setting on to whichever layers it runs next.
        if renorm or site.mask is not None or site.is_keras3:
            raise GraphFerryError(
                "it is called with training=True, in a form that is not supported"
            )
        others = [other for other in range(x.ndim) if other not in axes]
        mean, variance = ops.moments(ops.widened(x), others, keepdims=True)
    return site.masked(ops.batch_norm(x, mean, variance, gamma, beta, epsilon))


@keras_layer("LayerNormalization")
def layer_normalization(
    x: Value,
    *,
    axis: Axes,
    epsilon: float,
    center: bool,
    scale: bool,
    rms_scaling: bool = False,
    site: Site,
) -> Masked:
    axes = _sorted_axes(axis, x := site.cast(x))
    if rms_scaling:
        # Despite its name, it divides by the standard deviation.
        _, variance = ops.moments(wide := ops.widened(x), axes, keepdims=True)
        gamma = ops.cast(_along(x, axes, "gamma", site), wide.dtype)
        return site.masked(site.cast(wide * ops.rsqrt(variance + epsilon) * gamma))
    gamma, beta = _scale_and_offset(x, axes, scale, center, site)
    return site.masked(ops.layer_norm(x, gamma, beta, axes, epsilon))


@keras_layer("RMSNormalization")
def rms_normalization(x: Value, *, axis: Axes, epsilon: float, site: Site) -> Value:
    return ops.rms_norm(x, site.weight("scale"), _sorted_axes(axis, x), epsilon)


@keras_layer("GroupNormalization", limits="A mask is refused in Keras 2.")
def group_normalization(
    x: Value, *, groups: int, axis: int, epsilon: float, center: bool, scale: bool, site: Site
) -> Masked:
    if site.mask is not None and not site.is_keras3:
        raise GraphFerryError("a mask is not supported")
    last = ops.move_axis(site.cast(x), normalize_axis(axis, x.ndim), -1)
    shape, channels = ops.shape_of(last), last.dims[-1] or 0
    groups = channels if groups == -1 else groups
    members = [groups, channels // groups]
    weights = _scale_and_offset(last, [x.ndim - 1], scale, center, site)
    gamma, beta = (ops.reshape(weight, members) if weight.ndim else weight for weight in weights)
    grouped = ops.reshape(last, [shape[0], ops.reduce_prod(shape[1:-1]), *members])
    y = ops.reshape(ops.layer_norm(grouped, gamma, beta, (1, 3), epsilon), shape)
    return site.masked(ops.move_axis(y, -1, axis))


def unit_norm(x: Value, axes: Axes, least_norm: float) -> Value:
    squares = ops.reduce_sum(ops.square(x), axes, keepdims=True)
    return x * ops.rsqrt(ops.maximum(squares, least_norm**2))


@keras_layer("UnitNormalization")
def unit_normalization(x: Value, *, axis: Axes, site: Site) -> Masked:
    return site.masked(unit_norm(site.cast(x), axis, 1e-12 if site.version >= (3, 6) else 1e-6))


@keras_layer("SpectralNormalization", ignores=["power_iterations"])
def spectral_normalization(x: Value, *, site: Site) -> Value:
    """Training has already normalised the kernel of the layer inside."""
    if site.is_training:
        raise GraphFerryError("it is called with training=True, and so changes its weights")
    site.taken.update(site.layer.weights)
    return site.call(site.child("layer"), site.masked(x))[0].value
