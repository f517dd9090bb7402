"""ONNX's recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import INT64, DType
from graphferry.mappings import onnx_op
from graphferry.mappings.table import choice
from graphferry.ops.indexing import END
from graphferry.ops.recurrent import Activation, reorder_gates

LSTM_GATES = (0, 2, 3, 1)
"""Where our gates are among ONNX's, which come as input, output, forget, candidate."""
LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# Our name for each activation, then the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (ops.relu.name,),
    "tanh": (ops.tanh.name,),
    "sigmoid": (ops.sigmoid.name,),
    "softsign": (ops.softsign.name,),
    "softplus": (ops.softplus.name,),
    "leakyrelu": (ops.leaky_relu.name, 0.01),
    "thresholdedrelu": (ops.thresholded_relu.name, 1.0),
    "elu": (ops.elu.name, 1.0),
    "hardsigmoid": (ops.hard_sigmoid.name, 0.2, 0.5),
    "affine": (ops.affine.name, 1.0, 0.0),
    "scaledtanh": (ops.scaled_tanh.name, None, None),
}
_DETAILS: dict[str, Any] = {
    "limits": "A sequence of length 0 ends in a state of zeros, as in onnxruntime.",
}


@dataclass
class Layer:
    """The attributes that all three operators have."""

    direction: str
    layout: int = 0
    hidden_size: int | None = None
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    output_sequence: int = 0
    """Before opset 7, whether the first output may be left out."""

    def functions(self, *defaults: str) -> Iterator[list[Activation]]:
        """Each direction's activations. Only those that take an alpha or a beta use one up."""
        count, directions = len(defaults), len(choice(self.direction, _IS_REVERSED, "direction"))
        names = self.activations or defaults * directions
        if len(names) not in (count * directions, count * 2):
            raise GraphFerryError(f"it needs {count * directions} activations, not {len(names)}")
        supplies = iter(self.activation_alpha), iter(self.activation_beta)

        def function(name: str) -> Activation:
            ours, *usual = choice(name.lower(), _ACTIVATIONS, "activations")
            parameters = [next(*pair) for pair in zip(supplies, usual, strict=False)]
            if None in parameters:
                raise GraphFerryError(f"{name} needs an activation_alpha and an activation_beta")
            return (ours, *parameters) if parameters else ours

        for start in range(0, count * directions, count):
            yield [function(name) for name in names[start : start + count]]

    def run(
        self,
        one_direction: Callable[..., Sequence[Value]],
        x: Value,
        parameters: tuple[Value, Value, Value | None],
        lengths: Value | None,
        initial: Sequence[Value | None],
        gate_order: Sequence[int],
        default_activations: Sequence[str],
    ) -> list[Value]:
        """Call `one_direction(index, x, w, r, biases, *state, lengths, **attrs)` for each."""
        reversals = choice(self.direction, _IS_REVERSED, "direction")
        is_batch_first = choice(self.layout, {0: False, 1: True}, "layout")
        count, (w, r, biases) = len(reversals), parameters
        width = self.hidden_size and len(gate_order) * self.hidden_size
        w = ops.ensure_shape(w, (count, width, None))
        r = ops.ensure_shape(r, (count, width, self.hidden_size))
        units = ops.size_of(r, 2)

        def swapped(tensor: Value) -> Value:
            tensor = ops.ensure_rank(tensor, 3)
            return ops.move_axis(tensor, 0, 1) if is_batch_first else tensor

        def zeros(*shape: Any) -> Value:
            return ops.broadcast_to(ops.zero(x.dtype), shape)

        x = swapped(x)
        bias_shape = [count, 2, len(gate_order) * units]
        biases = zeros(*bias_shape) if biases is None else ops.reshape(biases, bias_shape)
        states = [
            zeros(count, ops.size_of(x, 1), units) if state is None else swapped(state)
            for state in initial
        ]
        if lengths is not None:
            lengths = ops.cast(ops.ensure_rank(lengths, 1), INT64)
            fits = (lengths >= 0) & (lengths <= ops.size_of(x, 0))
            ops.check(fits, lengths, message="sequence_lens do not fit the input:")
        results = [
            one_direction(
                index,
                x,
                *(reorder_gates(ops.matrix_transpose(each[index]), gate_order) for each in (w, r)),
                reorder_gates(biases[index], gate_order),
                *(state[index] for state in states),
                constant(END, INT64) if lengths is None else lengths,
                reverse=reversals[index],
                activations=activations,
                clip=self.clip,
            )
            for index, activations in enumerate(self.functions(*default_activations))
        ]
        ys, *finals = zip(*results, strict=True)
        y, last = ops.stack(ys, 1), [ops.stack(final) for final in finals]
        if lengths is not None:
            last = [ops.select(lengths[:, None] > 0, state, 0) for state in last]
        return [ops.move_axis(y, 2, 0) if is_batch_first else y, *map(swapped, last)]


@onnx_op("RNN", op=ops.rnn, **_DETAILS)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    def one_direction(
        _: int,
        x: Value,
        w: Value,
        r: Value,
        b: Value,
        *rest: Value,
        activations: Any,
        **options: Any,
    ) -> Any:
        return ops.rnn(x, w, r, b[0] + b[1], *rest, activation=activations[0], **options)

    return Layer(**attrs).run(one_direction, x, (w, r, biases), lengths, [h], [0], ["Tanh"])


@onnx_op("GRU", since=3, op=ops.gru, **_DETAILS)
def gru(
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int,
    **attrs: Any,
) -> list[Value]:
    def one_direction(_: int, *inputs: Value, **options: Any) -> Any:
        return ops.gru(*inputs, linear_before_reset=bool(linear_before_reset), **options)

    defaults = ["Sigmoid", "Tanh"]
    return Layer(**attrs).run(one_direction, x, (w, r, biases), lengths, [h], [0, 1, 2], defaults)


def peephole_rows(peepholes: Value | None, direction: int, dtype: DType) -> Value:
    if peepholes is None:
        return ops.zero(dtype)
    return ops.gather(ops.reshape(peepholes[direction], [3, -1]), [0, 2, 1])


@onnx_op("LSTM", op=ops.lstm, **_DETAILS)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int,
    **attrs: Any,
) -> list[Value]:
    def one_direction(index: int, *inputs: Value, **options: Any) -> Any:
        x, w, r, b, h, cell, lengths = inputs
        rows = peephole_rows(peepholes, index, x.dtype)
        coupled = bool(input_forget)
        return ops.lstm(x, w, r, b[0] + b[1], h, cell, rows, lengths, coupled=coupled, **options)

    return Layer(**attrs).run(
        one_direction, x, (w, r, biases), lengths, [h, cell], LSTM_GATES, LSTM_ACTIVATIONS
    )
