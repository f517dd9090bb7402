"""LSTM, GRU and RNN. Other activations, clipping and dtypes are exported as loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Inexpressible
from graphferry.graph import TensorType, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, INT32, INT64
from graphferry.ops.decompositions.windows import is_empty
from graphferry.ops.indexing import END
from graphferry.passes.patterns import holds_zeros


def _layer(
    op_type: str,
    x: Value,
    weights: Sequence[Value],
    initial: Sequence[Value],
    lengths: Value,
    *extra: Value | None,
    reverse: bool,
    **attrs: Any,
) -> list[Value]:
    """`weights` are those for the input and the state, and both biases in one vector."""
    x, (w, r, bias) = ops.ensure_rank(x, 3), weights
    (steps, batch, _), units = x.dims, r.dims[0]
    if x.dtype != FLOAT32 or not units or is_empty(x, w):
        raise Inexpressible("onnxruntime runs it only on float32, with a known number of units")
    is_full = lengths.known is not None and (lengths.known >= (steps or END)).all()
    count, batch_size = ops.size_of(x, 0), ops.gather(ops.shape_of(x), [1])
    limits = ops.broadcast_to(ops.clip(ops.flatten(ops.cast(lengths, INT64)), 0, count), batch_size)
    has_steps = count > 0 if is_full else limits[:, None] > 0
    states = [None if holds_zeros(state) else state for state in initial]
    if current_builder().source.op_type == op_type:
        # It was this very operator in its source, which broadcasts nothing.
        has_steps = ops.constant(True)
    else:
        shape = ops.concat(batch_size, [units])
        states = [None if state is None else ops.broadcast_to(state, shape) for state in states]
    ys, *final = node(
        op_type,
        x,
        *(ops.matrix_transpose(matrix)[None] for matrix in (w, r)),
        bias[None],
        None if is_full else ops.cast(limits, INT32),
        *(None if state is None else state[None] for state in states),
        *extra,
        result=[
            TensorType(FLOAT32, (steps, 1, batch, units)),
            *[TensorType(FLOAT32, (1, batch, units))] * len(states),
        ],
        hidden_size=units,
        direction="reverse" if reverse else "forward",
        **attrs,
    )
    results = [ops.squeeze(ys, 1)]
    for first, last in zip(states, (ops.squeeze(state, 0) for state in final), strict=True):
        # onnxruntime zeroes the state of a sequence that has no steps.
        is_right = first is None or (has_steps.is_constant and has_steps.known.all())
        results.append(last if is_right else ops.select(has_steps, last, first))
    return results


def _require_plain(activations: Any, usual: Any, *options: Any) -> None:
    if activations != usual or any(x is not None and x is not False for x in options):
        raise Inexpressible("only the usual activations, without clipping, have a direct form")


def _with_second_bias(bias: Value, r: Value) -> Value:
    bias = ops.broadcast_to(bias, [ops.size_of(r, 1)])
    return ops.concat(bias, ops.full_like(bias, 0))


@to_onnx(ops.rnn)
def rnn(
    x: Value, w: Value, r: Value, bias: Value, h: Value, lengths: Value, **attrs: Any
) -> list[Value]:
    _require_plain(attrs["activation"], "tanh", attrs["clip"])
    weights = w, r, _with_second_bias(bias, r)
    return _layer("RNN", x, weights, [h], lengths, reverse=attrs["reverse"])


@to_onnx(ops.gru)
def gru(
    x: Value, w: Value, r: Value, biases: Value, h: Value, lengths: Value, **attrs: Any
) -> list[Value]:
    _require_plain(attrs.pop("activations"), ("sigmoid", "tanh"), attrs.pop("clip"))
    return _layer("GRU", x, (w, r, ops.flatten(biases)), [h], lengths, **attrs)


@to_onnx(ops.lstm)
def lstm(*inputs: Value, reverse: bool, activations: Any, **options: Any) -> list[Value]:
    _require_plain(activations, ("sigmoid", "tanh", "tanh"), *options.values())
    x, w, r, bias, h, cell, peepholes, lengths = inputs
    bias = ops.broadcast_to(bias, [ops.size_of(r, 1)])
    # ONNX's order is input, output, forget, candidate.
    w, r, bias = (ops.reorder_gates(gates, (0, 3, 1, 2)) for gates in (w, r, bias))
    has_peepholes = peepholes.known is None or peepholes.known.any()
    rows = ops.reshape(ops.gather(peepholes, [0, 2, 1]), [1, -1]) if has_peepholes else None
    weights = w, r, _with_second_bias(bias, r)
    return _layer("LSTM", x, weights, [h, cell], lengths, rows, reverse=reverse)
