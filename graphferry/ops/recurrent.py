"""Recurrent layers, in one direction, over `x` of shape [time, batch, features].

The weights `w` [features, gates * units] apply to the input and `r` [units, gates * units] to the
state. `lengths` is a scalar or has one entry for each sequence: past it, outputs are zero and the
state stays as it is. `ops.END` means no limit. With `reverse`, each sequence is read from its own
end, and outputs stay in the places of their inputs. `clip` bounds what goes into each gate's
activation. An activation is an op's name, or a tuple of its name and its attributes in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import OPS, Value, composite
from graphferry.graph.dtypes import INT64
from graphferry.ops.indexing import END
from graphferry.ops.rules import floats, sample

Activation = str | Sequence[Any]

_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")
_GRU_ACTIVATIONS = ("sigmoid", "tanh")


@composite("affine", samples=lambda: [sample(floats(2, 3), alpha=0.5, beta=-1.5)])
def affine(x: Value, /, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


@composite("scaled_tanh", samples=lambda: [sample(floats(2, 3), alpha=0.5, beta=-1.5)])
def scaled_tanh(x: Value, /, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * ops.tanh(beta * x)


def _activate(
    activation: Activation | Callable[[Value], Value], x: Value, clip: float | None = None
) -> Value:
    if callable(activation):  # A mapping may call a layer's decomposition with any function.
        return activation(x)
    name, *attrs = [activation] if isinstance(activation, str) else list(activation)
    if name not in OPS:
        raise GraphFerryError(f"unknown activation {name!r}")
    return OPS[name](x if clip is None else ops.clip(x, -clip, clip), *attrs)


def _gates(z: Value, state: Value, count: int) -> tuple[Value, ...]:
    return ops.split(z, [ops.size_of(state, -1)] * count, -1)


def reorder_gates(x: Value, order: Sequence[int]) -> Value:
    """`x` with the equal blocks of its last axis in another order."""
    if list(order) == sorted(order):
        return x
    blocks = ops.split(x, [ops.size_of(x, -1) // len(order)] * len(order), -1)
    return ops.concat(*(blocks[position] for position in order), axis=-1)


def _fixed(x: Value) -> Any:
    """The contents of `x`, if they can never be replaced or trained."""
    return x.known if x.is_constant and not x.is_weight else None


class LstmStep(NamedTuple):
    """Everything that one step computes."""

    input_gate: Value
    cell: Value
    forget_gate: Value
    output_gate: Value
    candidate: Value
    squashed_cell: Value
    output: Value


def lstm_step(
    z: Value,
    cell: Value,
    peepholes: Value,
    *,
    activations: Sequence[Activation] = _LSTM_ACTIVATIONS,
    clip: float | None = None,
    cell_clip: float | None = None,
    coupled: bool = False,
) -> LstmStep:
    """One step of `lstm`, from the sum `z` of the bias and the projected input and output."""
    gate, squash_in, squash_out = activations
    has_peepholes = _fixed(peepholes) is None or peepholes.known.any()

    def opened(z: Value, cell: Value, row: int) -> Value:
        return _activate(gate, z + cell * peepholes[row] if has_peepholes else z, clip)

    i, f, candidate, o = _gates(z, cell, 4)
    i = opened(i, cell, 0)
    f = 1 - i if coupled else opened(f, cell, 1)
    candidate = _activate(squash_in, candidate, clip)
    cell = f * cell + i * candidate
    if cell_clip is not None:
        cell = ops.clip(cell, -cell_clip, cell_clip)
    o, squashed = opened(o, cell, 2), _activate(squash_out, cell)
    return LstmStep(i, cell, f, o, candidate, squashed, o * squashed)


class GruStep(NamedTuple):
    reset_gate: Value
    update_gate: Value
    candidate: Value
    output: Value


def gru_step(
    z: Value,
    h: Value,
    r_gates: Value,
    r_candidate: Value,
    reset_bias: Value | None = None,
    activations: Sequence[Activation] = _GRU_ACTIVATIONS,
    clip: float | None = None,
) -> GruStep:
    """One step of `gru`, from the projected input `z`. A `reset_bias` means linear before reset."""
    gate, squash = activations
    units = ops.size_of(h, -1)
    z_gates, z_candidate = ops.split(z, [2 * units, units], -1)
    update, reset = _gates(_activate(gate, z_gates + h @ r_gates, clip), h, 2)
    recalled = (
        (reset * h) @ r_candidate if reset_bias is None else reset * (h @ r_candidate + reset_bias)
    )
    candidate = _activate(squash, z_candidate + recalled, clip)
    return GruStep(reset, update, candidate, update * h + (1 - update) * candidate)


def run_layer(
    step: Callable[..., Sequence[Value]],
    projected: Value,
    initial: Sequence[Value],
    lengths: Value,
    reverse: bool,
) -> tuple[Value, ...]:
    """The outputs and last state of `state = step(z, *state)`, whose first item is the output."""
    projected = ops.ensure_rank(projected, 3)
    initial = [ops.ensure_rank(state, 2) for state in initial]
    steps, lengths = ops.size_of(projected, 0), ops.cast(lengths, INT64)
    xs = [projected]
    limit = END if steps.known is None else steps.known
    if _fixed(lengths) is None or (lengths.known < limit).any():
        xs.append(ops.arange(0, steps, 1)[:, None, None] < ops.reshape(lengths, [-1, 1]))

    def advance(state: Sequence[Value], x: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        new = step(x[0], *state)
        if len(x) > 1:
            new = [ops.select(x[1], *pair) for pair in zip(new, state, strict=True)]
        return list(new), [new[0]]

    final, (ys,) = ops.scan(advance, initial, xs, reverse)
    # With no steps, the loop has not seen the shape of an output.
    ys = ops.reshape(ys, ops.concat([steps], ops.shape_of(final[0])))
    return ops.select(xs[1], ys, 0) if len(xs) > 1 else ys, *final


def _samples(gates: int, bias: Sequence[int], *extra: Any, **attrs: Any) -> list[Any]:
    weights = floats(4, 3 * gates), floats(3, 3 * gates), floats(*bias)
    return [
        sample(floats(3, 2, 4), *weights, floats(2, 3), *extra, END),
        sample(floats(3, 2, 4), *weights, floats(2, 3), *extra, np.array([3, 1]), **attrs),
    ]


@composite(
    "rnn",
    same=range(5),
    samples=lambda: _samples(1, [3], reverse=True, activation=("leakyrelu", 0.2)),
)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    h: Value,
    lengths: Value,
    /,
    reverse: bool = False,
    activation: Activation = "tanh",
    clip: float | None = None,
) -> tuple[Value, ...]:
    """The outputs and the last state of `h = activation(x @ w + h @ r + bias)`."""

    def step(z: Value, h: Value) -> list[Value]:
        return [_activate(activation, z + h @ r, clip)]

    return run_layer(step, x @ w + bias, [h], lengths, reverse)


@composite(
    "gru",
    same=range(5),
    samples=lambda: _samples(3, [2, 9], reverse=True, linear_before_reset=True),
)
def gru(
    x: Value,
    w: Value,
    r: Value,
    biases: Value,
    h: Value,
    lengths: Value,
    /,
    reverse: bool = False,
    linear_before_reset: bool = False,
    activations: Sequence[Activation] = _GRU_ACTIVATIONS,
    clip: float | None = None,
) -> tuple[Value, ...]:
    """The outputs and the last state. The gates are in the order update, reset, candidate.

    `biases` has a row for `w` and a row for `r`. The activations are for the gates and the
    candidate. With `linear_before_reset`, the reset gate scales the state after `r` and its bias.
    """
    split = 2 * ops.size_of(r, 0)
    r_gates, r_candidate = r[:, :split], r[:, split:]
    bias, reset_bias = biases[0] + biases[1], None
    if linear_before_reset:
        bias, reset_bias = ops.concat(bias[:split], biases[0, split:]), biases[1, split:]

    def step(z: Value, h: Value) -> list[Value]:
        return [gru_step(z, h, r_gates, r_candidate, reset_bias, activations, clip).output]

    return run_layer(step, x @ w + bias, [h], lengths, reverse)


@composite(
    "lstm",
    same=range(7),
    samples=lambda: _samples(4, [12], floats(2, 3, seed=1), floats(3, 3), reverse=True, clip=3.0),
)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    h: Value,
    cell: Value,
    peepholes: Value,
    lengths: Value,
    /,
    reverse: bool = False,
    activations: Sequence[Activation] = _LSTM_ACTIVATIONS,
    clip: float | None = None,
    cell_clip: float | None = None,
    coupled: bool = False,
) -> tuple[Value, ...]:
    """The outputs, the last output and the last cell. Gate order: input, forget, candidate, output.

    `peepholes` has rows for the input, forget and output gates, or is the scalar 0 for none. The
    activations are for the gates, the candidate and the cell. `cell_clip` bounds each new cell.
    With `coupled`, the forget gate is one minus the input gate.
    """
    options: dict[str, Any] = {"clip": clip, "cell_clip": cell_clip, "coupled": coupled}

    def step(z: Value, h: Value, cell: Value) -> list[Value]:
        result = lstm_step(z + h @ r, cell, peepholes, activations=activations, **options)
        return [result.output, result.cell]

    return run_layer(step, x @ w + bias, [h, cell], lengths, reverse)
