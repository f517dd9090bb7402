"""TFLite's fused recurrent layers. Their states are variable tensors, which outlive a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError, counted
from graphferry.graph import Value
from graphferry.mappings import tflite_op
from graphferry.mappings.table import choice
from graphferry.mappings.tflite.layers import ACTIVATIONS, INTEGER_DETAILS
from graphferry.mappings.tflite.quantization import as_stored
from graphferry.mappings.tflite.site import Site
from graphferry.ops.recurrent import run_layer

Inputs = Sequence[Any]
"""Tensors, with None for those that are left out."""

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {**ACTIVATIONS, "TANH": ops.tanh}
_FUSED = {"TANH": "tanh", "RELU": "relu"}
"""The activations with which a layer stays one op."""
_NORM_EPSILON = 1e-8
_HIDDEN = 4
"""The position of the unprojected output among an integer LSTM's intermediates."""


def _activation(name: str) -> Callable[[Value], Value]:
    return choice(name, _ACTIVATIONS, "fused_activation_function")


def _padded(inputs: Inputs, count: int) -> list[Any]:
    if len(inputs) > count:
        raise GraphFerryError(f"it has {counted(len(inputs), 'input')}, but takes {count}")
    return [*inputs, *[None] * (count - len(inputs))]


def _require(*inputs: Value | None) -> None:
    if any(x is None for x in inputs):
        raise GraphFerryError("a weight or a state that it needs is left out")


def _time_first(x: Value, time_major: bool) -> Value:
    """It is its own inverse."""
    x = ops.ensure_rank(x, 3)
    return x if time_major else ops.transpose(x, (1, 0, 2))


def _columns(*weights: Value) -> Value:
    """Matrices of [units, features], side by side as [features, gates * units]."""
    return ops.concat(*(ops.transpose(w, (1, 0)) for w in weights), axis=1)


def _state(state: Value, x: Value) -> Value:
    """Only the number of its elements is fixed. `x` has time first."""
    return ops.reshape(state, [ops.size_of(x, 1), -1])


def _rnn(x: Value, cell: Inputs, at: int, activation: str, reverse: bool, site: Site) -> Value:
    """`cell` is the weights, the recurrent weights, the bias and the state, which is input `at`."""
    _require(x, *cell)
    w, r, bias, h = _columns(cell[0]), _columns(cell[1]), cell[2], _state(cell[3], x)
    if activation in _FUSED:
        y, h = ops.rnn(x, w, r, bias, h, ops.END, reverse, _FUSED[activation])
    else:
        squash, end = _activation(activation), ops.constant(ops.END)
        y, h = run_layer(lambda z, h: [squash(z + h @ r)], x @ w + bias, [h], end, reverse)
    site.update(at, h)
    return y


@tflite_op("RNN", ignores=INTEGER_DETAILS)
def rnn_step(x: Value, *cell: Value, fused_activation_function: str, site: Site) -> Value:
    return _rnn(x[None], _padded(cell, 4), 4, fused_activation_function, False, site)[0]


@tflite_op("UNIDIRECTIONAL_SEQUENCE_RNN", op=ops.rnn, ignores=INTEGER_DETAILS)
def rnn(
    x: Value, *cell: Value, time_major: bool, fused_activation_function: str, site: Site
) -> Value:
    x = _time_first(x, time_major)
    y = _rnn(x, _padded(cell, 4), 4, fused_activation_function, False, site)
    return _time_first(y, time_major)


def _with_auxiliary(
    x: Value, auxiliary: Value | None, weights: Inputs, more: Inputs, reverse: bool
) -> tuple[Value, list[Any]]:
    """The input of one direction, with its weights.

    An auxiliary input with weights is more features. Without, it is what goes backwards.
    """
    if auxiliary is None or more[-1] is None:
        return auxiliary if reverse and auxiliary is not None else x, list(weights)
    pairs = zip(weights, more, strict=True)
    joined = [None if w is None else ops.concat(w, extra, axis=1) for w, extra in pairs]
    return ops.concat(x, auxiliary, axis=2), joined


def _merged(outputs: list[Value], time_major: bool, merge: bool) -> list[Value]:
    return [
        _time_first(y, time_major) for y in ([ops.concat(*outputs, axis=2)] if merge else outputs)
    ]


@tflite_op(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    ignores=INTEGER_DETAILS,
    limits="An auxiliary input without weights needs `time_major`.",
)
def bidirectional_rnn(
    x: Value,
    *rest: Value | None,
    time_major: bool,
    merge_outputs: bool,
    fused_activation_function: str,
    site: Site,
) -> list[Value]:
    inputs, outputs = _padded([x, *rest], 12), []
    if inputs[9] is not None and inputs[11] is None and not time_major:
        # It is meant to go backwards, but LiteRT then reads the first input in its place.
        raise GraphFerryError("an auxiliary input without weights needs time_major")
    for reverse, first, extra in ((False, 1, 10), (True, 5, 11)):
        data, w = _with_auxiliary(x, inputs[9], [inputs[first]], [inputs[extra]], reverse)
        data, cell = _time_first(data, time_major), [*w, *inputs[first + 1 : first + 4]]
        outputs.append(_rnn(data, cell, first + 3, fused_activation_function, reverse, site))
    return _merged(outputs, time_major, merge_outputs)


class _Lstm(NamedTuple):
    """Gates are in the order input, forget, candidate, output. The input gate may be left out."""

    weights: Inputs
    """Four each for the input and the state, three peepholes, four biases, and a projection's two."""
    states: Inputs
    """The output and the cell."""
    at: int
    """The position of the first state among the operator's inputs."""
    norms: Inputs = (None,) * 4


def _lstm(
    x: Value,
    layer: _Lstm,
    site: Site,
    reverse: bool = False,
    *,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
) -> Value:
    weights, norms, squash = layer.weights, layer.norms, _activation(fused_activation_function)
    w, r, biases = weights[:4], weights[4:8], weights[11:15]
    peepholes, (projection, projection_bias) = [*weights[8:10], None, weights[10]], weights[15:]
    gates = range(w[0] is None, 4)
    _require(x, *layer.states, *(part[gate] for part in (w, r, biases) for gate in gates))
    w_all, r_all = (_columns(*part[gates.start :]) for part in (w, r))
    bias = ops.concat(*biases[gates.start :])
    is_normalised = any(norm is not None for norm in norms)
    stored = [site.quantization(layer.at), site.quantization(layer.at + 1)]
    hidden = (site.intermediate(_HIDDEN) or stored[0]) if stored[0] else None

    def step(z: Value, h: Value, cell: Value) -> list[Value]:
        parts = ops.split(z + h @ r_all, [ops.size_of(cell, 1)] * len(gates), 1)

        def summed(gate: int, cell: Value) -> Value:
            z = parts[gate - gates.start]
            z = z if peepholes[gate] is None else z + cell * peepholes[gate]
            if not is_normalised:
                return z
            z = as_stored(z, site.intermediate(gate) if hidden else None)
            return ops.layer_norm(z, norms[gate], biases[gate], epsilon=_NORM_EPSILON)

        forget = ops.sigmoid(summed(1, cell))
        admit = 1 - forget if gates.start else ops.sigmoid(summed(0, cell))
        cell = forget * cell + admit * squash(summed(2, cell))
        cell = as_stored(
            ops.clip(cell, -cell_clip, cell_clip) if cell_clip > 0 else cell, stored[1]
        )
        h = ops.sigmoid(summed(3, cell)) * squash(cell)
        if projection is None:
            return [as_stored(h, hidden, stored[0]), cell]
        h = as_stored(h, hidden) @ _columns(projection)
        h = h if projection_bias is None else h + projection_bias
        h = ops.clip(h, -proj_clip, proj_clip) if proj_clip > 0 else h
        return [as_stored(h, stored[0]), cell]

    states = [_state(state, x) for state in layer.states]
    extras = [projection, *norms, *peepholes, *stored]
    name = _FUSED.get(fused_activation_function)
    if name and not gates.start and all(extra is None for extra in extras):
        clip = cell_clip if cell_clip > 0 else None
        options: Any = {"reverse": reverse, "activations": ("sigmoid", name, name)}
        y, *states = ops.lstm(x, w_all, r_all, bias, *states, 0, ops.END, cell_clip=clip, **options)
    else:
        _require(*(norms[gate] for gate in gates if is_normalised))
        projected = x @ w_all if is_normalised else x @ w_all + bias
        y, *states = run_layer(step, projected, states, ops.constant(ops.END), reverse)
    for position, state in enumerate(states, layer.at):
        site.update(position, state)
    # LiteRT copies levels from the hidden value to the state to the output, though scales may differ.
    return as_stored(y, stored[0], site.output_quantization())


def _single_layer(rest: Inputs) -> _Lstm:
    inputs = _padded(rest, 23)
    return _Lstm(inputs[:17], inputs[17:19], 18, inputs[19:])


@tflite_op("LSTM", ignores=INTEGER_DETAILS)
def lstm_step(
    x: Value,
    *rest: Value | None,
    kernel_type: str,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    site: Site,
) -> Any:
    if choice(kernel_type, {"FULL": False, "BASIC": True}, "kernel_type"):
        choice(fused_activation_function, {"TANH": None}, "fused_activation_function")
        if cell_clip or proj_clip:
            raise GraphFerryError("the basic kernel does not clip")
        return _basic_lstm(x, _padded(rest, 4), site)
    y = _lstm(
        x[None],
        _single_layer(rest),
        site,
        fused_activation_function=fused_activation_function,
        cell_clip=cell_clip,
        proj_clip=proj_clip,
    )
    return y[0]


def _basic_lstm(x: Value, rest: Inputs, site: Site) -> list[Value]:
    """One matrix for all gates. The last two results are the kernel's scratch space."""
    _require(*rest)
    h, w, bias, cell = rest
    joined = ops.concat(x, h, axis=-1)
    z = joined @ _columns(w) + bias
    admit, candidate, forget, emit = ops.split(z, [ops.size_of(cell, -1)] * 4, -1)
    cell = ops.sigmoid(forget) * cell + ops.sigmoid(admit) * ops.tanh(candidate)
    h = ops.sigmoid(emit) * ops.tanh(cell)
    site.update(1, h)
    site.update(4, cell)
    return [h, cell, joined, z]


@tflite_op("UNIDIRECTIONAL_SEQUENCE_LSTM", op=ops.lstm, ignores=INTEGER_DETAILS)
def lstm(
    x: Value,
    *rest: Value | None,
    time_major: bool,
    diagonal_recurrent_tensors: bool,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    site: Site,
) -> Value:
    inputs = _padded(rest, 23)
    if diagonal_recurrent_tensors:
        inputs[4:8] = [None if r is None else ops.diagonal_matrix(r) for r in inputs[4:8]]
    y = _lstm(
        _time_first(x, time_major),
        _single_layer(inputs),
        site,
        fused_activation_function=fused_activation_function,
        cell_clip=cell_clip,
        proj_clip=proj_clip,
    )
    return _time_first(y, time_major)


@tflite_op("BIDIRECTIONAL_SEQUENCE_LSTM", ignores=INTEGER_DETAILS)
def bidirectional_lstm(
    x: Value,
    *rest: Value | None,
    time_major: bool,
    merge_outputs: bool,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    site: Site,
) -> list[Value]:
    inputs, outputs = _padded([x, *rest], 48), []
    for reverse, first, at, extra in ((False, 1, 35, 40), (True, 18, 37, 44)):
        own, more = inputs[first : first + 17], inputs[extra : extra + 4]
        data, w = _with_auxiliary(x, inputs[39], own[:4], more, reverse)
        y = _lstm(
            _time_first(data, time_major),
            _Lstm([*w, *own[4:]], inputs[at : at + 2], at),
            site,
            reverse,
            fused_activation_function=fused_activation_function,
            cell_clip=cell_clip,
            proj_clip=proj_clip,
        )
        outputs.append(y)
    return _merged(outputs, time_major, merge_outputs)


@tflite_op("SVDF", ignores=INTEGER_DETAILS)
def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int,
    fused_activation_function: str,
    site: Site,
) -> Value:
    """Each filter remembers its last few features, and `rank` filters add up to a unit."""
    filters, length = ops.shape_of(ops.ensure_rank(time_weights, 2))
    newest = as_stored(x @ _columns(feature_weights), site.quantization(4))
    memory = ops.concat(
        ops.reshape(state, [-1, filters, length])[..., 1:], newest[..., None], axis=2
    )
    site.update(4, memory)
    y = ops.reduce_sum(
        ops.reshape(memory * time_weights, [ops.size_of(x, 0), -1, rank * length]), 2
    )
    y = y if bias is None else y + bias
    # The integer kernel leaves the activation to the range of its output.
    return y if site.quantization(0) else _activation(fused_activation_function)(y)
