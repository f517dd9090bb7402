"""The weights that `model.quantize` leaves in dense and embedding layers.

int8, int4, ternary, GPTQ and AWQ weights stay bytes in the graph, behind a cast.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, INT64, as_dtype
from graphferry.graph.types import Dim
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.activations import activate
from graphferry.mappings.keras.site import Masked, Site
from graphferry.mappings.table import choice

_FLOAT8, _FLOAT8_MAX = "float8_e4m3fn", 448
_ABS_MAX = {"value_range": (-127, 127), "epsilon": 1e-7, "output_dtype": "int8"}


def is_quantized(site: Site) -> bool:
    return "_from_" in site.layer.policy


def _mode(site: Site) -> list[str]:
    """Its name and its settings, as in "gptq/4/128"."""
    return site.layer.policy.partition("_from_")[0].split("/")


class Projection(NamedTuple):
    """The product of a dense layer, or of an einsum with the same parts."""

    shape: Sequence[int]
    """Of the kernel."""
    equation: str | None = None

    def of(self, x: Value, kernel: Value) -> Value:
        return ops.einsum(x, kernel, equation=self.equation) if self.equation else x @ kernel

    def terms(self) -> list[str]:
        return (self.equation or "...a,ab->...b").replace("->", ",").replace(" ", "").split(",")

    def summed_input_axes(self) -> list[int]:
        x, _, y = self.terms()
        front, _, back = x.partition("...")
        letters = [*enumerate(front), *enumerate(back, -len(back))]
        return [axis for axis, letter in letters if letter not in y]

    def kernel_axes(self) -> list[list[int]]:
        """Those that the input shares and the output keeps, those summed over, and the others."""
        x, kernel, y = self.terms()
        roles = [1 if letter not in y else 0 if letter in x else 2 for letter in kernel]
        return [[axis for axis, its in enumerate(roles) if its == role] for role in range(3)]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)


def dense_projection(x: Value, units: int) -> Projection:
    return Projection([ops.size_of(x, -1).static("the size of its input"), units])


def einsum_projection(x: Value, equation: str, output_shape: int | Sequence[Dim]) -> Projection:
    """`output_shape` lacks the batch and, if the equation has an ellipsis, what that stands for."""
    first, kernel, result = Projection((), equation).terms()
    sizes: dict[str, Dim] = {}
    partial = [output_shape] if isinstance(output_shape, int) else list(output_shape)
    for term, dims in ((first, x.dims), (result, partial if "..." in result else [None, *partial])):
        front, _, back = term.partition("...")
        pairs = [*zip(front, dims, strict=False), *zip(back[::-1], dims[::-1], strict=False)]
        sizes = {letter: size for letter, size in pairs if size} | sizes
    if not sizes.keys() >= set(kernel):
        raise GraphFerryError(f"the shape of its kernel does not follow from {x.type}")
    return Projection([sizes[letter] or 0 for letter in kernel], equation)


def _codes(site: Site, name: str, shape: Sequence[int], base: int, axis: int = -1) -> Value:
    """The next weight, whose bytes each hold the digits of some codes along `axis`, lowest first."""
    count, packed_shape = int(math.log(256.5, base)), list(shape)
    packed_shape[axis] = -(-shape[axis] // count)
    packed = site.stored(name, packed_shape)
    if packed.dtype not in (np.int8, np.uint8):
        raise GraphFerryError(f"its weight {name!r} is {packed.dtype}, and not bytes")
    if count == 1:
        return packed
    if name not in site.layer.constants:
        rows = np.moveaxis(packed.known.view(np.uint8), axis, -1)
        digits = rows[..., None] // np.uint8(base) ** np.arange(count, dtype=np.uint8) % base
        codes = digits.reshape(*rows.shape[:-1], -1)[..., : shape[axis]].astype(np.int8)
        if base == 3:
            codes -= 1
        elif packed.dtype == np.int8:
            codes = (codes ^ base // 2) - base // 2
        site.layer.constants[name] = constant(np.moveaxis(codes, -1, axis), name=packed.name)
    return site.layer.constants[name]


def _by_groups(codes: Value, scale: Value, zero: Value, groups: Value, axis: int) -> Value:
    """`groups` says which scale and zero point each place along `axis` has."""
    groups = groups.setting().astype(INT64)
    scale, zero = (ops.gather(each, groups, axis) for each in (scale, zero))
    return ops.dequantize(codes, scale, ops.cast(zero, codes.dtype))


def _rounded_input(x: Value, axes: Sequence[int], site: Site) -> tuple[Value, Value | None]:
    """`x` as the layer quantises it, if it does, and the scale that it was multiplied by."""
    match site.layer.config.get("quantization_config"):
        case None:
            settings: Any = {} if _mode(site)[0] == "int8" else None
        case {"config": {"activation_quantizer": None}}:
            settings = None
        case {
            "config": {"activation_quantizer": {"class_name": "AbsMaxQuantizer", "config": dict(c)}}
        }:
            settings = c
        case _:
            raise GraphFerryError("its activation quantizer is custom code, which is never run")
    if settings is None:
        return x, None
    match _ABS_MAX | settings:
        case {
            "value_range": [int(low), int(high)],
            "epsilon": float(small),
            "output_dtype": "int8",
        }:
            scale = high / (ops.reduce_max(abs(x), axes, keepdims=True) + small)
            return ops.cast(ops.clip(ops.rint(x * scale), low, high), np.int8), scale
    raise GraphFerryError(f"an activation quantizer of {settings!r:.80} is not supported")


def _scaled_product(x: Value, kernel: Value, product: Projection, site: Site) -> Value:
    """The product with a kernel of floats or of int8, after any rounding of the input."""
    dtype = x.dtype
    x, scale = _rounded_input(x, product.summed_input_axes(), site)
    if scale is None:
        return product.of(x, ops.cast(kernel, dtype))
    if kernel.dtype == np.int8 and product.equation is None:
        y = ops.integer_matmul(x, kernel, np.int8(0), np.int8(0))
    else:
        y = product.of(ops.cast(x, FLOAT32), ops.cast(kernel, FLOAT32))
    if product.equation:
        scale = product.of(scale, constant(np.ones([1] * kernel.ndim, dtype)))
    return ops.cast(y, dtype) / scale


Bias = Callable[[], Value | None]


def _int8(x: Value, product: Projection, bias: Bias, site: Site) -> tuple[Value, Value | None]:
    kernel, offset = _codes(site, "kernel", product.shape, 256), bias()
    return _scaled_product(x, kernel, product, site) / site.weight("kernel_scale"), offset


def _int4(x: Value, product: Projection, bias: Bias, site: Site) -> tuple[Value, Value | None]:
    rows = product.size(product.kernel_axes()[1])
    codes, offset = _codes(site, "kernel", [rows, math.prod(product.shape) // rows], 16), bias()
    if (scale := site.weight("kernel_scale")).ndim == 1:
        kernel = site.cast(codes) / scale
    else:
        kernel = _by_groups(codes, scale, site.stored("kernel_zero"), site.stored("g_idx"), 0)
    return _scaled_product(x, ops.reshape(kernel, product.shape), product, site), offset


def _ternary(x: Value, product: Projection, bias: Bias, site: Site) -> tuple[Value, Value | None]:
    kernel, offset = _codes(site, "kernel", product.shape, 3), bias()
    return product.of(x, site.cast(kernel)) * site.weight("kernel_scale", ()), offset


def _float8(x: Value, product: Projection, bias: Bias, site: Site) -> tuple[Value, Value | None]:
    kernel, offset, scales = site.weight("kernel", product.shape), bias(), []
    for name in ("inputs", "kernel", "outputs_grad"):
        scales.append(site.weight(f"{name}_scale", ()))
        site.stored(f"{name}_amax_history")
    x, kernel = (
        site.cast(ops.cast(ops.clip(y / scale, -_FLOAT8_MAX, _FLOAT8_MAX), as_dtype(_FLOAT8)))
        * scale
        for y, scale in zip((x, kernel), scales, strict=False)
    )
    if offset is not None and offset.dtype == FLOAT32:
        offset = site.cast(ops.cast(offset, as_dtype("bfloat16")))
    return product.of(x, kernel), offset


def _calibrated(
    x: Value, product: Projection, bias: Bias, site: Site
) -> tuple[Value, Value | None]:
    """GPTQ and AWQ store the kernel as a matrix, with the axes that it sums over in its rows."""
    mode, bits, *_ = *_mode(site), None
    base = choice(bits, {"2": 4, "3": 256, "4": 16, "8": 256}, "weight_bits")
    offset, (shared, summed, free) = bias(), product.kernel_axes()
    codes = _codes(site, "kernel", [product.size(shared + summed), product.size(free)], base)
    scale, zero = site.weight("kernel_scale"), site.stored("kernel_zero")
    divisor = site.weight("awq_scales") if mode == "awq" else None
    kernel = _by_groups(codes, scale, zero, site.stored("g_idx"), 0)
    kernel = kernel if divisor is None else kernel / divisor[:, None]
    order = shared + summed + free
    kernel = ops.reshape(kernel, [product.shape[axis] for axis in order])
    return product.of(x, ops.transpose(kernel, np.argsort(order).tolist())), offset


_PROJECTIONS = {
    "int8": _int8,
    "int4": _int4,
    "ternary": _ternary,
    "float8": _float8,
    "gptq": _calibrated,
    "awq": _calibrated,
}


def project(x: Value, product: Projection, has_bias: bool, site: Site) -> Value:
    """What a quantised dense layer gives, before its activation."""
    compute = choice(_mode(site)[0], _PROJECTIONS, "quantization mode")
    y, bias = compute(
        site.cast(x), product, lambda: site.weight("bias") if has_bias else None, site
    )
    return y if bias is None else y + bias


class Table(NamedTuple):
    """Quantised embeddings, a row for each token."""

    codes: Value
    scale: Value
    zero: Value | None = None
    groups: Value | None = None

    @classmethod
    def read(cls, site: Site, shape: Sequence[int]) -> Table:
        codes = _codes(site, "embeddings", shape, _table_base(site))
        if (scale := site.weight("embeddings_scale")).ndim == 1:
            return cls(codes, scale)
        return cls(codes, scale, site.stored("embeddings_zero"), site.stored("g_idx"))

    def untied(self, site: Site) -> Table:
        """The separate table of a ReversibleEmbedding, which is stored transposed."""
        name, shape = "reverse_embeddings", [size or 0 for size in self.codes.dims[::-1]]
        codes, scale = _codes(site, name, shape, _table_base(site), 0), site.weight(f"{name}_scale")
        if self.zero is None:
            return Table(ops.matrix_transpose(codes), scale)
        parts = map(ops.matrix_transpose, (codes, scale, site.stored(f"{name}_zero")))
        return Table(*parts)._replace(groups=self.groups)

    def rows(self, pick: Callable[[Value], Value]) -> Value:
        codes, scale = pick(self.codes), pick(self.scale)
        if self.zero is None or self.groups is None:
            return ops.cast(codes, scale.dtype) / scale[..., None]
        return _by_groups(codes, scale, pick(self.zero), self.groups, -1)

    def logits(self, x: Value, site: Site) -> Value:
        kernel = ops.matrix_transpose(self.codes if self.zero is None else self.rows(lambda x: x))
        y = _scaled_product(x, kernel, Projection(()), site)
        return y / ops.cast(self.scale, y.dtype) if self.zero is None else y


def _table_base(site: Site) -> int:
    return choice(_mode(site)[0], {"int8": 256, "int4": 16}, "quantization mode")


@keras_layer("TernaryDense")
def ternary_dense(
    x: Value, *, units: int, threshold: float | None, activation: Any, use_bias: bool, site: Site
) -> Masked:
    product = dense_projection(x, units)
    if is_quantized(site):
        y = project(x, product, use_bias, site)
    else:
        kernel = site.stored("kernel", product.shape)
        mean = ops.reduce_mean(size := abs(ops.cast(kernel, FLOAT32)))
        is_kept = size > (mean / 2 if threshold is None else threshold)
        y = site.cast(x) @ site.cast(ops.select(is_kept, ops.sign(kernel), 0))
        y = y * site.cast(mean) if threshold is None else y
        y = y + site.weight("bias") if use_bias else y
    return site.masked(activate(y, activation, site))
