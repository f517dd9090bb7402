"""Joining runs of ops into those that ONNX has as one operator, and runtimes have fast kernels for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.open_sizes import strided_spread
from graphferry.graph import Graph, Node, Op, Value, composite, current_builder, rewrite
from graphferry.graph.dtypes import FLOAT16, FLOAT32
from graphferry.ops.rules import listed, normalize_axes
from graphferry.passes.affine import PADDED_CONV, biased, unpadded
from graphferry.passes.patterns import (
    Call,
    Match,
    Named,
    Pattern,
    Rewriter,
    Rules,
    Sole,
    constant,
    number_of,
)
from graphferry.passes.raising.arithmetic import arithmetic_rules


@composite("conv_with_bias", is_registered=False)
def conv_with_bias(x: Value, w: Value, bias: Value, /, geometry: Any) -> Value:
    return ops.conv(x, w, **geometry) + bias


@composite("gemm", is_registered=False)
def gemm(a: Value, b: Value, bias: Value, /) -> Value:
    return a @ b + bias


@composite("clamp", is_registered=False, elementwise=True)
def clamp(x: Value, low: Value, high: Value, /) -> Value:
    return ops.clip(x, low, high)


@composite("global_average", is_registered=False)
def global_average(x: Value, /) -> Value:
    """Channels are first."""
    return ops.reduce_mean(x, range(2, x.ndim), keepdims=True)


@composite("channel_affine", is_registered=False)
def channel_affine(x: Value, mean: Value, scale: Value, offset: Value, /) -> Value:
    """Channels are first, and the other inputs are vectors over them."""
    mean, scale, offset = (ops.expand_dims(v, range(1, x.ndim - 1)) for v in (mean, scale, offset))
    return (x - mean) * scale + offset


@composite("pieces", is_registered=False)
def pieces(x: Value, /, lengths: Sequence[int], axis: int) -> tuple[Value, ...]:
    return ops.split(x, lengths, axis)


_LAYERS, _CHANNELS_FIRST = Rules(), Rules()
_FIRST_OPSETS = {ops.gelu: 20, ops.rms_norm: 23, ops.attention: 23, ops.silu: 24}
_FIRST_OPSETS |= {ops.hard_swish: 14, ops.layer_norm: 17}


def has_operator(op: Op, opset: int) -> bool:
    """Whether ONNX has `op`, one of those that arithmetic is raised to, at `opset`."""
    # onnxruntime has no kernel for Swish, and finds its function body at just one opset.
    return opset == _FIRST_OPSETS[op] if op is ops.silu else opset >= _FIRST_OPSETS[op]


def expanded_at(opset: int) -> set[Op]:
    """The ops that are better expanded before their rules are reached."""
    missing = {op for op in (ops.rms_norm, ops.attention, ops.silu) if not has_operator(op, opset)}
    # Attention is found among matrix products, which Keras writes as einsums.
    return {ops.batch_norm, *missing, *([] if ops.attention in missing else [ops.einsum])}


def raise_to_operators(graph: Graph, opset: int) -> Graph:
    """Arithmetic for which `opset` has no operator stays as the source wrote it."""

    def accepts(op: Op, found: Match) -> bool:
        # ONNX has no Erfc, which takes 30 nodes, so Keras's GELU is written with Erf instead.
        is_shorter = op is ops.gelu and "erfc" in found
        return found["root"].dtype == FLOAT32 and (has_operator(op, opset) or is_shorter)

    return arithmetic_rules(graph, accepts).apply(graph, folds_weights=True)


def fuse_layers(graph: Graph) -> Graph:
    """While channels are last: zero padding and biases go into convolutions and products."""
    return (PADDED_CONV + _LAYERS).apply(graph, folds_weights=True)


def fuse_channels_first(graph: Graph) -> Graph:
    """Once transposes have sunk: global pooling, and the batch norms that were not folded."""
    return _CHANNELS_FIRST.apply(graph, folds_weights=True)


@_LAYERS.on(Call(ops.max_pool, Named("x", Call(ops.pad)), padding="valid", ceil_mode=False))
def _padded_max_pool(found: Match, rewriter: Rewriter) -> Value | None:
    """After a ReLU, zeros win no window that holds any of the image."""
    attrs, inner = found["root"].node.attrs, unpadded(found["x"])
    if inner is None or not (inner[0].made_by(ops.relu) or inner[0].made_by(ops.relu6)):
        return None
    if set(listed(attrs["dilations"])) != {1} or (inner[1].sum(1) >= attrs["window"]).any():
        return None
    return ops.max_pool(rewriter.new(inner[0]), **{**attrs, "padding": inner[1]})


_LOW, _HIGH = (constant(name).where(lambda x: x.shape == ()) for name in ("low", "high"))
_CLIPPED = Call(ops.minimum, Sole(Call(ops.maximum, "x", _LOW)), _HIGH) | Call(
    ops.maximum, Sole(Call(ops.minimum, "x", _HIGH)), _LOW
)


@_LAYERS.on(_CLIPPED.where(lambda y: y.dtype in (FLOAT32, FLOAT16)))
def _clip(found: Match, rewriter: Rewriter) -> Value | None:
    is_ordered = -np.inf < found["low"].known <= found["high"].known < np.inf
    return clamp(rewriter.new(found["x"]), found["low"], found["high"]) if is_ordered else None


_WRAPPED = Call(ops.select, Call(ops.less, "index", 0), Named("index") + constant("size"), "index")


@_LAYERS.on(Call(ops.gather, "x", _WRAPPED, wrap=False, batch_dims=0))
def _wrapping_gather(found: Match, rewriter: Rewriter) -> Value | None:
    """Keras counts a negative index from the end by hand, which Gather does itself."""
    x, axis = rewriter.new(found["x"]), found["root"].node.attrs["axis"]
    fits = x.rank and number_of(found["size"]) == x.dims[axis]
    return ops.gather(x, rewriter.new(found["index"]), axis) if fits else None


_A, _B = (Named(name).where(lambda x: x.rank == 2) for name in "ab")
_LAYER = (Call(ops.conv) | Call(strided_spread) | _A @ _B).where(lambda y: y.rank and y.dims[-1])
_NARROWLY_BIASED = (
    Sole(Named("product", _LAYER)) + Named("bias", Call(ops.dequantize) | Call(ops.cast))
).given(lambda found: found["bias"].shape == found["product"].dims[-1:])


@_LAYERS.on(biased(_LAYER) | _NARROWLY_BIASED)
def _biased_layer(found: Match, rewriter: Rewriter) -> Value | None:
    y, bias = rewriter.new(found["product"]), rewriter.new(found["bias"])
    if bias.is_constant:
        channels = found["product"].dims[-1]
        bias = ops.constant(np.broadcast_to(bias.known.reshape(-1), channels).copy())
    if conv := y.made_by(ops.conv):
        return conv_with_bias(*conv.inputs, bias, conv.attrs)
    if (spread := y.made_by(strided_spread)) and len(spread.inputs) == 2:
        return strided_spread(*spread.inputs, bias, **spread.attrs)
    return gemm(*product.inputs, bias) if (product := y.made_by(ops.matmul)) else None


def _by_channel(name: str) -> Pattern:
    """A finite constant with one entry for each channel of "x"."""

    def fits(found: Match) -> bool:
        x, array = found["x"], found[name].known
        shape = (1,) * (x.ndim - array.ndim) + array.shape
        is_vector = array.ndim <= x.ndim and 1 < array.size == shape[1] == x.dims[1]
        return is_vector and np.isfinite(array).all()

    return constant(name).given(fits)


_IMAGE = Named("x").where(lambda x: x.dtype in (FLOAT32, FLOAT16) and (x.rank or 0) >= 3)
_SCALED = (_IMAGE - _by_channel("mean") | _IMAGE) * _by_channel("scale")


@_CHANNELS_FIRST.on(Sole(_SCALED) + _by_channel("offset"))
def _batch_norm(found: Match, rewriter: Rewriter) -> Value:
    scale, offset = (found[name].known.reshape(-1) for name in ("scale", "offset"))
    mean = found["mean"].known.reshape(-1) if "mean" in found else np.zeros_like(scale)
    return channel_affine(rewriter.new(found["x"]), mean, scale, offset)


@_CHANNELS_FIRST.on(Call(ops.reduce_mean, _IMAGE.where(lambda x: x.rank == 4 and all(x.dims[1:]))))
def _global_pool(found: Match, rewriter: Rewriter) -> Value | None:
    attrs = found["root"].node.attrs
    if sorted(normalize_axes(attrs["axes"], 4)) != [2, 3]:
        return None
    y = global_average(rewriter.new(found["x"]))
    return y if attrs["keepdims"] else ops.squeeze(y, (2, 3))


def fuse_splits(graph: Graph) -> Graph:
    """Slices that share an axis out between them, as a recurrent cell's gates do, become a Split."""
    spans: dict[tuple[Value, int], dict[Node, tuple[int, int]]] = defaultdict(dict)
    for node in graph.walk():
        if node.op is ops.strided_slice and (span := _span(node)):
            spans[node.inputs[0], span[0]][node] = span[1:]
    plans: dict[Node, tuple[int, tuple[int, ...], int]] = {}
    for (x, axis), slices in spans.items():
        edges = sorted({0, x.dims[axis] or 0, *(start for start, _ in slices.values())})
        if len(edges) > 2 and set(slices.values()) == set(pairwise(edges)):
            lengths = tuple(stop - start for start, stop in pairwise(edges))
            plans |= {n: (axis, lengths, edges.index(start)) for n, (start, _) in slices.items()}
    made: dict[Any, Sequence[Value]] = {}

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node not in plans:
            return None
        axis, lengths, position = plans[node]
        if (key := (current_builder(), node.inputs[0], axis)) not in made:
            made[key] = pieces(inputs[0], lengths, axis)
        return made[key][position]

    return rewrite(graph, rule, folds_weights=True) if plans else graph


def _span(node: Node) -> tuple[int, int, int] | None:
    """The axis, start and stop of a slice of float32 that is one unbroken, known range."""
    (x, *bounds), axes = node.inputs, node.attrs["axes"]
    if x.dtype != FLOAT32 or not x.rank or len(axes) != 1 or any(b.known is None for b in bounds):
        return None
    start, stop, step = slice(*(b.known.item() for b in bounds)).indices(x.dims[axes[0]] or 0)
    return (axes[0] % x.rank, start, stop) if step == 1 and start < stop else None
