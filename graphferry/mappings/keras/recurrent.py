"""Keras's recurrent layers and their cells.

A layer such as LSTM is an RNN around its cell. The RNN deals with direction, masks and state, and
the cell's mapping runs all the steps, so that the usual cells become one `lstm`, `gru` or `rnn` op.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import BOOL, INT64, Array, zeros
from graphferry.limits import check_limit
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.activations import activate, activation_name
from graphferry.mappings.keras.core import biased
from graphferry.mappings.keras.site import Layer, Masked, Site, leaves
from graphferry.mappings.keras.windows import (
    Ints,
    convolve,
    from_channels_last,
    in_each_rank,
    is_channels_first,
)

_CELLS = {
    "SimpleRNN": "SimpleRNNCell",
    "LSTM": "LSTMCell",
    "GRU": "GRUCell",
    **dict.fromkeys(in_each_rank("ConvLSTM{}D"), "ConvLSTMCell"),
}
DROPS_MASKS = (3, 16)
"""From this version on, recurrent layers and their wrappers do not pass on a mask."""

_HINTS = ["implementation", "unit_forget_bias", "use_cudnn", "unroll"]
_AS_OPS = {"tanh": "tanh", "sigmoid": "sigmoid", "relu": "relu", "linear": "identity"}


@dataclass
class Steps:
    """Tells a cell to run over all of its input, whose first axis is time."""

    site: Site
    """Of the RNN."""
    lengths: Any = ops.END
    reverse: bool = False
    given: list[Value] | None = None
    """The initial states that no cell has taken yet."""
    is_stateful: bool = False
    state_names: list[str] = field(default_factory=list)

    def start(self, shape: Sequence[Any]) -> Value:
        """The next of the initial states."""
        site, sizes = self.site, ops.integers(shape)
        if self.is_stateful:
            if sizes.known is None:
                raise GraphFerryError("it is stateful, and so needs fixed sizes: give --shape")
            check_limit("constant_bytes", 8 * int(np.prod(sizes.known, dtype=float)), "its state")
            self.state_names.append(name := f"{site.layer.name}/state_{len(self.state_names)}")
            state = site.caller.read_state(name, zeros(sizes.known.tolist(), site.dtype))
        else:
            state = ops.broadcast_to(ops.zero(site.dtype), sizes)
        if self.given == []:
            raise GraphFerryError("it is given too few initial states")
        return state if self.given is None else site.cast(self.given.pop(0))


def _run_cell(
    op: Op, x: Value, states: Any, steps: Steps | None, site: Site, *weights: Value, **attrs: Any
) -> list[Value]:
    """The output and the states, after all the `steps` or, for a cell used as a layer, after one."""
    given = [state for state in leaves(states) if isinstance(state, Value)]
    x = ops.ensure_rank(site.cast(x) if steps else site.cast(x)[None], 3)
    run = steps or Steps(site, given=given)
    shape = [ops.size_of(x, 1), weights[1].dims[0]]
    initial = [run.start(shape)]
    if op is ops.lstm:
        initial += [run.start(shape), ops.zero(x.dtype)]  # The cell, and no peepholes.
    is_named = not any(map(callable, leaves(attrs)))
    function: Any = op if is_named else op.decomposition
    lengths = ops.cast(ops.constant(run.lengths) if run.lengths is ops.END else run.lengths, INT64)
    ys, *final = function(x, *weights, *initial, lengths, reverse=run.reverse, **attrs)
    return [ys if steps else ys[0], *final]


def _activation(activation: Any, site: Site) -> Any:
    """As the recurrent ops name it, or else as a function for their decompositions."""
    if (name := activation_name(activation)) == "hard_sigmoid":
        return ("hard_sigmoid", 1 / 6 if site.is_keras3 else 0.2)
    return _AS_OPS.get(name or "", partial(activate, activation=activation, site=site))


def _weights(units: int, bias_shape: Sequence[int], use_bias: bool, site: Site) -> list[Value]:
    width = bias_shape[-1]
    kernels = site.weight("kernel", [None, width]), site.weight("recurrent_kernel", [units, width])
    if use_bias:
        return [*kernels, site.weight("bias", bias_shape)]
    return [*kernels, ops.constant(zeros([*bias_shape[:-1], int(width)], site.dtype))]


@keras_layer("SimpleRNNCell", ignores=_HINTS)
def simple_cell(
    x: Value,
    *given: Any,
    states: Any = None,
    units: int,
    activation: Any,
    use_bias: bool,
    dropout: float = 0,
    recurrent_dropout: float = 0,
    steps: Steps | None = None,
    site: Site,
) -> list[Value]:
    site.refuse_training(dropout, recurrent_dropout)
    weights = _weights(units, [units], use_bias, site)
    return _run_cell(
        ops.rnn, x, [given, states], steps, site, *weights, activation=_activation(activation, site)
    )


@keras_layer("LSTMCell", "GRUCell", ignores=_HINTS)
def gated_cell(
    x: Value,
    *given: Any,
    states: Any = None,
    units: int,
    activation: Any,
    recurrent_activation: Any,
    use_bias: bool,
    reset_after: bool = False,
    dropout: float = 0,
    recurrent_dropout: float = 0,
    steps: Steps | None = None,
    site: Site,
) -> list[Value]:
    site.refuse_training(dropout, recurrent_dropout)
    gate, squash = _activation(recurrent_activation, site), _activation(activation, site)
    if site.layer.op == "LSTMCell":
        weights = _weights(units, [4 * units], use_bias, site)
        return _run_cell(
            ops.lstm, x, [given, states], steps, site, *weights, activations=(gate, squash, squash)
        )
    w, r, bias = _weights(units, [2, 3 * units] if reset_after else [3 * units], use_bias, site)
    bias = bias if reset_after else ops.stack([bias, ops.zeros_like(bias)])
    attrs = {"linear_before_reset": bool(reset_after), "activations": (gate, squash)}
    return _run_cell(ops.gru, x, [given, states], steps, site, w, r, bias, **attrs)


@keras_layer("ConvLSTMCell", ignores=_HINTS)
def convolutional_cell(
    x: Value,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
    dilation_rate: Ints,
    activation: Any,
    recurrent_activation: Any,
    use_bias: bool,
    dropout: float = 0,
    recurrent_dropout: float = 0,
    steps: Steps,
    site: Site,
) -> list[Value]:
    site.refuse_training(dropout, recurrent_dropout)
    w = site.weight("kernel", [*kernel_size, None, 4 * filters])
    r = site.weight("recurrent_kernel", [*kernel_size, filters, 4 * filters])
    bias = site.weight("bias", [4 * filters]) if use_bias else None
    x, axis = ops.ensure_rank(site.cast(x), w.ndim + 1), 1 if is_channels_first(data_format) else -1
    count, batch, *image = ops.shape_of(x)

    def convolved(x: Value, kernel: Value, bias: Value | None, *geometry: Any) -> Value:
        y = convolve(ops.move_axis(x, axis, -1), kernel, *geometry)
        return from_channels_last(biased(y, bias), data_format)

    z = convolved(ops.reshape(x, [count * batch, *image]), w, bias, strides, padding, dilation_rate)
    z = ops.reshape(z, [count, batch, *ops.shape_of(z)[1:]])
    shape, ones = list(ops.shape_of(z)[1:]), [1] * len(kernel_size)
    shape[axis] = ops.constant(filters, INT64)
    gate = partial(activate, activation=recurrent_activation, site=site)
    squash = partial(activate, activation=activation, site=site)

    def step(state: Sequence[Value], row: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        total = row[0] + convolved(state[0], r, None, ones, "same", ones)
        i, f, candidate, o = ops.split(total, [filters] * 4, axis)
        cell = gate(f) * state[1] + gate(i) * squash(candidate)
        new = [gate(o) * squash(cell), cell]
        if steps.lengths is ops.END:
            return new, new[:1]
        is_live = ops.reshape(row[1] < steps.lengths, [batch, *ones, 1])
        kept = [ops.select(is_live, *pair) for pair in zip(new, state, strict=True)]
        return kept, [ops.select(is_live, new[0], 0)]

    initial = [steps.start(shape), steps.start(shape)]
    final, ys = ops.scan(step, initial, [z, ops.arange(0, count, 1)], steps.reverse)
    return [*ys, *final]


def _cells(site: Site, config: dict[str, Any]) -> list[Layer]:
    """Those that an RNN runs in turn. `config` has what is left of the layer's own."""
    layer = site.layer
    if layer.op != "RNN":
        site.taken.update(layer.weights)
        weights = {key.removeprefix("cell/"): array for key, array in layer.weights.items()}
        return [replace(layer, op=_CELLS[layer.op], config=config, weights=weights)]
    for key in sorted(config.keys() - {"name", "trainable", "dtype", "batch_input_shape"}):
        raise GraphFerryError(f"the attribute {key}={config[key]!r} is not supported")
    cells = [cell for cell in site.child("cell").walk() if cell.op != "StackedRNNCells"]
    for cell in cells:
        if cell.op not in _CELLS.values():
            raise GraphFerryError(f"its cell {cell.op!r} is custom code: override the whole RNN")
    return cells


@keras_layer("StackedRNNCells", limits="Only as the cell of an RNN.")
def stacked_cells(*inputs: Any) -> Value:
    raise GraphFerryError("it is supported only as the cell of an RNN")


@keras_layer("RNN", *_CELLS, limits="Nested inputs and `constants` are refused.")
def recurrent(
    inputs: Value | Sequence[Any],
    states: Any = None,
    *,
    initial_state: Any = None,
    constants: None = None,
    return_sequences: bool,
    return_state: bool = False,
    go_backwards: bool,
    stateful: bool,
    unroll: bool = False,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    flipped: bool = False,
    site: Site,
    **config: Any,
) -> list[Any]:
    """`flipped` is from Bidirectional, which puts the outputs of one direction in reverse."""
    x, *given = [item for item in leaves([inputs, states, initial_state]) if item is not None]
    if not all(isinstance(item, Value) for item in (x, *given)):
        raise GraphFerryError("its input and its initial states must be tensors")
    if given and stateful and not site.is_keras3:
        raise GraphFerryError("a stateful layer with an initial state is not supported in Keras 2")
    steps = Steps(site, reverse=go_backwards, given=given or None, is_stateful=stateful)
    x = x if x.rank else ops.ensure_rank(x, 3)
    x, mask = ops.move_axis(x, 0, 1) if time_major else x, site.mask if site.receives_mask else None
    if mask is not None:
        mask = ops.cast(mask, BOOL)
        mask = ops.ensure_rank(ops.squeeze(mask, -1) if mask.rank == 3 else mask, 2)
        mask = ops.transpose(mask, [1, 0]) if time_major else mask
        x, steps.lengths = _packed(x, mask), ops.reduce_sum(ops.cast(mask, INT64), 1)
    ys, final = ops.move_axis(x, 1, 0), []
    for cell in _cells(site, config):
        ys, *last = (result.value for result in site.call(cell, ys, steps=steps))
        final += [site.cast(state) for state in last]
    if steps.given:
        raise GraphFerryError("it is given too many initial states")
    for name, state in zip(steps.state_names, final, strict=False):
        site.caller.write_state(name, state)
    ys, y = ops.move_axis(site.cast(ys), 0, 1), site.cast(last[0])
    if mask is not None:
        ignores_setting = site.layer.op.startswith("Conv") and not site.is_keras3
        ys = _unpacked(ys, mask, go_backwards, zero_output_for_mask and not ignores_setting)
        y = ys[:, 0 if go_backwards else -1]
    if not return_sequences:
        return [y, *final] if return_state else [y]
    ys = ys[:, ::-1] if go_backwards != flipped else ys
    ys = ops.move_axis(ys, 1, 0) if time_major else ys
    result = Masked(ys, site.mask if site.version < DROPS_MASKS else None)
    return [result, *final] if return_state else [result]


def _packed(x: Value, mask: Value) -> Value:
    """Each sequence with its unmasked steps first, so that a length says what the mask did."""
    count = ops.size_of(mask, 1)
    keys = ops.arange(0, count, 1) + ops.select(mask, 0, count)
    return ops.gather(x, ops.argsort(keys), axis=1, batch_dims=1)


def _unpacked(ys: Value, mask: Value, reverse: bool, zeroes_masked: bool) -> Value:
    """The outputs back in their places. A masked step repeats the one that was run before it."""
    flags = ops.cast(mask, INT64)
    places = ops.cumsum(flags, axis=1) - (flags if reverse else 1)
    ys = ops.gather(ys, ops.maximum(places, 0), axis=1, batch_dims=1)
    is_kept = mask if zeroes_masked else places >= 0
    return ops.select(ops.expand_dims(is_kept, list(range(2, ys.ndim))), ys, 0)


@keras_layer("CuDNNLSTM", "CuDNNGRU")
def cudnn_layer(*inputs: Any, site: Site, **config: Any) -> list[Masked]:
    """These store each gate's matrix in cuDNN's order, and have a second bias."""
    layer, gates = site.layer, 4 if site.layer.op == "CuDNNLSTM" else 3
    w, r, bias = (site.stored(name).known for name in ("kernel", "recurrent_kernel", "bias"))

    def by_gate(matrix: Array) -> Array:
        return np.hstack([m.reshape(m.shape[::-1]).T for m in np.hsplit(matrix, gates)])

    bias = bias.reshape(2, -1)
    weights = {"0": by_gate(w), "1": by_gate(r), "2": bias.sum(0) if gates == 4 else bias}
    config |= {"activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True}
    plain = Layer(layer.name, layer.op[5:], {"reset_after": True}, layer.version, weights=weights)
    return site.call(plain, *inputs, **config)
