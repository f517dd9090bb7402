"""Dense and embedding layers, masking, and the layers that do nothing in inference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32, INT64, as_dtype
from graphferry.graph.types import Dim
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.activations import activate
from graphferry.mappings.keras.quantization import (
    Table,
    dense_projection,
    einsum_projection,
    is_quantized,
    project,
)
from graphferry.mappings.keras.site import Masked, Site

# A kernel has its low-rank update merged in by the time that a mapping reads it.
LORA = ["lora_rank", "lora_alpha"]
_STORAGE = [*LORA, "quantization_config"]


def kernel_and_bias(
    site: Site, shape: Sequence[Dim] | None, has_bias: bool, part: str = ""
) -> tuple[Value, Value | None]:
    if is_quantized(site):
        raise GraphFerryError(f"the dtype policy {site.layer.policy!r} is not supported")
    kernel = site.weight("kernel", shape, part)
    return kernel, site.weight("bias", part=part) if has_bias else None


def biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + bias


@keras_layer("Dense", ignores=_STORAGE)
def dense(x: Value, *, units: int, activation: Any, use_bias: bool, site: Site) -> Masked:
    if is_quantized(site):
        y = project(x, dense_projection(x, units), use_bias, site)
        return site.masked(activate(y, activation, site))
    kernel, bias = kernel_and_bias(site, [x.shape[-1] if x.shape else None, units], use_bias)
    return site.masked(activate(biased(site.cast(x) @ kernel, bias), activation, site))


def einsum_product(x: Value, equation: str, has_bias: bool, site: Site, part: str = "") -> Value:
    kernel, bias = kernel_and_bias(site, None, has_bias, part)
    return biased(ops.einsum(site.cast(x), kernel, equation=equation), bias)


@keras_layer("EinsumDense", ignores=_STORAGE)
def einsum_dense(
    x: Value,
    *,
    equation: str,
    output_shape: int | Sequence[Dim],
    bias_axes: str | None,
    activation: Any,
    site: Site,
) -> Value:
    if is_quantized(site):
        y = project(x, einsum_projection(x, equation, output_shape), bias_axes is not None, site)
        return activate(y, activation, site)
    return activate(einsum_product(x, equation, bias_axes is not None, site), activation, site)


def _embeddings(site: Site, shape: Sequence[int]) -> Value | Table:
    return Table.read(site, shape) if is_quantized(site) else site.weight("embeddings", shape)


def _looked_up(x: Value, table: Value | Table, mask_zero: bool, site: Site) -> Masked:
    indices = x if x.dtype in (INT32, INT64) else ops.cast(x, INT32)
    if isinstance(table, Table):
        y = table.rows(lambda part: ops.gather(part, indices))
    else:
        y = ops.gather(table, indices, wrap=site.is_keras3)
    return Masked(y, ops.not_equal(x, 0) if mask_zero else None)


@keras_layer("Embedding", ignores=[*_STORAGE, "input_length", "sparse", "use_one_hot_matmul"])
def embedding(x: Value, *, input_dim: int, output_dim: int, mask_zero: bool, site: Site) -> Masked:
    table = _embeddings(site, [input_dim, output_dim])
    return _looked_up(x, table, mask_zero, site)


@keras_layer("ReversibleEmbedding", ignores=_STORAGE)
def reversible_embedding(
    x: Value,
    *,
    input_dim: int,
    output_dim: int,
    mask_zero: bool,
    tie_weights: bool,
    reverse_dtype: str | None,
    logit_soft_cap: float | None = None,
    reverse: bool = False,
    site: Site,
) -> Masked | Value:
    table = _embeddings(site, [input_dim, output_dim])
    kernel: Value | Table
    if isinstance(table, Table):
        kernel = table if tie_weights else table.untied(site)
    else:
        kernel = ops.matrix_transpose(table) if tie_weights else site.weight("reverse_embeddings")
    if not reverse:
        return _looked_up(x, table, mask_zero, site)
    dtype = as_dtype(reverse_dtype) if reverse_dtype else site.dtype
    x = ops.cast(x, dtype)
    y = kernel.logits(x, site) if isinstance(kernel, Table) else x @ ops.cast(kernel, dtype)
    return y if logit_soft_cap is None else ops.tanh(y / logit_soft_cap) * logit_soft_cap


@keras_layer("Masking")
def masking(x: Value, *, mask_value: float, site: Site) -> Masked:
    mask = ops.reduce_any(ops.not_equal(x, mask_value), -1)
    return Masked(ops.select(mask[..., None], x, 0), mask)


@keras_layer("Identity", "ActivityRegularization", ignores=["l1", "l2"])
def identity(x: Any, *, site: Site) -> Any:
    if site.layer.op == "Identity" and not site.is_keras3:
        return x
    if isinstance(x, list | tuple):
        return [Masked(*pair) for pair in zip(x, site.masks, strict=True)]
    return site.masked(x)


@keras_layer(
    *("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"),
    *("AlphaDropout", "GaussianDropout", "GaussianNoise"),
    ignores=["noise_shape", "data_format"],
    limits="A call with `training=True` is refused.",
)
def dropout(x: Value, *, rate: float = 0, stddev: float = 0, site: Site) -> Masked:
    site.refuse_training(rate, stddev)
    return site.masked(x)


@keras_layer("AddLoss", "AddMetric", ignores=["unconditional", "aggregation", "metric_name"])
def loss_or_metric(x: Any) -> Any:
    """Keras 2 puts these into a model for its `add_loss` and `add_metric`."""
    return x


@keras_layer("RandomFourierFeatures", ignores=["scale"])  # Its first weight starts as that.
def fourier_features(x: Value, *, output_dim: int, site: Site) -> Value:
    scale = site.stored("kernel_scale", [1])
    kernel = site.stored("unscaled_kernel", [None, output_dim])
    bias = site.stored("bias", [output_dim])
    return ops.cos(ops.cast(x, kernel.dtype) @ (1 / scale * kernel) + bias)


# These three belong to the models of `keras.applications`.
@keras_layer("LayerScale", ignores=["init_values"])
def layer_scale(x: Value, *, projection_dim: int, site: Site) -> Value:
    return x * site.weight("gamma", [projection_dim])


@keras_layer("StochasticDepth")
def stochastic_depth(x: Value, *, drop_path_rate: float, site: Site) -> Value:
    site.refuse_training(drop_path_rate)
    return x


@keras_layer("CustomScaleLayer")
def scaled_sum(xs: tuple[Value, Value], *, scale: float) -> Value:
    return xs[0] + xs[1] * scale
