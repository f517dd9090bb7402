"""TensorFlow's fused recurrent cells and layers, and CTC decoding of their outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.strings import sparse_rows
from graphferry.ops.recurrent import reorder_gates

_ICFO, _IFCO = (0, 2, 1, 3), (0, 1, 2, 3)
"""Where a source keeps the input, forget, candidate and output gates."""
_CUDNN_GATES = {"lstm": _IFCO, "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def _lstm_weights(
    x: Value,
    weights: Sequence[Value],
    order: Sequence[int],
    forget_bias: float,
    use_peephole: bool,
) -> tuple[Value, Value, Value, Value]:
    """The `w`, `r`, `bias` and `peepholes` of `ops.lstm`."""
    kernel, *peepholes, bias = weights
    kernel, bias = reorder_gates(kernel, order), reorder_gates(bias, order)
    features = ops.size_of(x, -1)
    if forget_bias:
        extra = ops.constant([[0], [forget_bias], [0], [0]], bias.dtype)
        bias = ops.flatten(ops.reshape(bias, [4, -1]) + extra)
    peeping = ops.stack(peepholes) if use_peephole else ops.zero(x.dtype)
    return kernel[:features], kernel[features:], bias, peeping


@tensorflow_op("LSTMBlockCell")
def lstm_cell(
    x: Value,
    cell: Value,
    h: Value,
    *weights: Value,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> tuple[Value, ...]:
    w, r, bias, peepholes = _lstm_weights(x, weights, _ICFO, forget_bias, use_peephole)
    bound = cell_clip if cell_clip > 0 else None
    return tuple(ops.lstm_step(x @ w + h @ r + bias, cell, peepholes, cell_clip=bound))


def _map_block_lstm(source_op: str, order: Sequence[int]) -> None:
    @tensorflow_op(source_op, limits="Gates past seq_len_max, undefined in TensorFlow, are zero.")
    def block_lstm(
        length: Value,
        x: Value,
        cell: Value,
        h: Value,
        *weights: Value,
        cell_clip: float,
        use_peephole: bool,
        forget_bias: float = 0.0,
    ) -> list[Value]:
        x, cell, h = ops.ensure_rank(x, 3), ops.ensure_rank(cell, 2), ops.ensure_rank(h, 2)
        steps = ops.size_of(x, 0)
        message = "seq_len_max must be between 0 and the number of steps, not"
        ops.check((length >= 0) & (length <= steps), length, message=message)
        w, r, bias, peepholes = _lstm_weights(x, weights, order, forget_bias, use_peephole)
        bound = cell_clip if cell_clip > 0 else None
        ys = ops.lstm(x, w, r, bias, h, cell, peepholes, length, cell_clip=bound)[0]

        # Most models read only `ys`, and then all that follows is dropped.
        def step(state: Sequence[Value], z: Sequence[Value]) -> tuple[list[Value], list[Value]]:
            return [ops.lstm_step(z[0], state[0], peepholes, cell_clip=bound).cell], list(state)

        z = x @ w + ops.concat(h[None], ys)[:steps] @ r + bias
        cells = ops.reshape(ops.scan(step, [cell], [z])[1][0], ops.shape_of(ys))
        *inner, _ = ops.lstm_step(z, cells, peepholes, cell_clip=bound)
        is_live = ops.arange(0, steps, 1)[:, None, None] < length
        return [*(ops.select(is_live, value, 0) for value in inner), ys]


_map_block_lstm("BlockLSTM", _ICFO)
_map_block_lstm("BlockLSTMV2", _IFCO)


@tensorflow_op("GRUBlockCell")
def gru_cell(
    x: Value, h: Value, w_gates: Value, w_candidate: Value, b_gates: Value, b_candidate: Value
) -> tuple[Value, ...]:
    w_gates, b_gates = reorder_gates(w_gates, (1, 0)), reorder_gates(b_gates, (1, 0))
    features = ops.size_of(x, -1)
    w = ops.concat(w_gates[:features], w_candidate[:features], axis=1)
    z = x @ w + ops.concat(b_gates, b_candidate)
    return tuple(ops.gru_step(z, h, w_gates[features:], w_candidate[features:]))


def _cudnn_weights(
    params: Value, widths: Sequence[Value], units: Value, order: Sequence[int]
) -> list[tuple[Value, Value, Value]]:
    """`w`, `r` and two rows of biases for each direction of each layer, which reads `widths`.

    The buffer holds all the matrices first, with a row for each unit, and then all the biases.
    """
    rows = len(order) * units
    columns = [size for width in widths for size in (width, units)]
    sizes = [*(rows * size for size in columns), 2 * rows * len(widths)]
    message = "the size of params does not fit the layers, which need"
    needed = ops.reduce_sum(ops.integers(sizes))
    ops.check(ops.equal(ops.size_of(params), needed), needed, message=message)
    *flat, biases = ops.split(ops.flatten(params), sizes)
    matrices = [
        reorder_gates(ops.transpose(ops.reshape(matrix, [rows, size]), (1, 0)), order)
        for matrix, size in zip(flat, columns, strict=True)
    ]
    biases = reorder_gates(ops.reshape(biases, [len(widths), 2, rows]), order)
    return [(matrices[2 * n], matrices[2 * n + 1], biases[n]) for n in range(len(widths))]


_CUDNN: dict[str, Any] = {
    "ignores": ["seed", "seed2"],
    "limits": "Refused: an input_mode other than linear_input, num_proj, dropout between layers "
    "while training, and time_major=False with more than one layer or direction. The number of "
    "layers must be known. The reserved outputs are empty.",
}


@tensorflow_op("CudnnRNNV2", "CudnnRNNV3", **_CUDNN)
def cudnn_rnn(
    x: Value,
    h: Value,
    cell: Value,
    params: Value,
    lengths: Value | int = ops.END,
    *,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    dropout: float,
    is_training: bool,
    num_proj: int = 0,
    time_major: bool = True,
) -> list[Value]:
    order = choice(rnn_mode, _CUDNN_GATES, "rnn_mode")
    directions = choice(direction, {"unidirectional": 1, "bidirectional": 2}, "direction")
    choice(input_mode, {"linear_input": None}, "input_mode")
    choice(num_proj, {0: None}, "num_proj")

    def by_time(value: Value) -> Value:
        return ops.transpose(value, (0, 1, 2) if time_major else (1, 0, 2))

    x, h = by_time(x), by_time(h)
    count, units = ops.size_of(h, 0).static("the number of layers"), ops.size_of(h, 2)
    if not count or count % directions:
        raise GraphFerryError(f"{count} initial states do not fit {direction} layers")
    if count > 1 and not time_major:
        raise GraphFerryError("time_major=False is supported for one layer in one direction only")
    if count > directions and is_training and dropout:
        raise GraphFerryError("dropout between layers is not supported; set is_training=False")
    widths = [ops.size_of(x, 2) if n < directions else units * directions for n in range(count)]
    results: list[Sequence[Value]] = []
    for n, (w, r, biases) in enumerate(_cudnn_weights(params, widths, units, order)):
        reverse, bias = n % directions == 1, biases[0] + biases[1]
        if rnn_mode == "lstm":
            results.append(ops.lstm(x, w, r, bias, h[n], by_time(cell)[n], 0, lengths, reverse))
        elif rnn_mode == "gru":
            results.append(ops.gru(x, w, r, biases, h[n], lengths, reverse, True))
        else:
            results.append(ops.rnn(x, w, r, bias, h[n], lengths, reverse, rnn_mode[len("rnn_") :]))
        if len(results) % directions == 0:
            x = ops.concat(*(result[0] for result in results[-directions:]), axis=2)
    states = [by_time(ops.stack(state)) for state in list(zip(*results, strict=True))[1:]]
    last_cell = states[1] if rnn_mode == "lstm" else ops.zero(x.dtype)
    return [by_time(x), states[0], last_cell, ops.constant([], x.dtype), ops.constant([], "int8")]


@tensorflow_op("CudnnRNN", **_CUDNN)
def first_cudnn_rnn(
    *inputs: Value,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    dropout: float,
    is_training: bool,
) -> list[Value]:
    modes: dict[str, Any] = {"rnn_mode": rnn_mode, "input_mode": input_mode, "direction": direction}
    return cudnn_rnn(*inputs, **modes, dropout=dropout, is_training=is_training)[:4]


@tensorflow_op("CTCGreedyDecoder")
def greedy_decoder(
    logits: Value, lengths: Value, *, merge_repeated: bool, blank_index: int
) -> tuple[Value, ...]:
    logits, lengths = ops.transpose(logits, (1, 0, 2)), ops.cast(ops.ensure_rank(lengths, 1), INT64)
    batch, steps, classes = (ops.size_of(logits, axis) for axis in range(3))
    fits = ops.equal(ops.size_of(lengths), batch) & ops.reduce_all(lengths <= steps)
    ops.check(fits, lengths, message="the sequence lengths do not fit the inputs:")
    blank = ops.constant(blank_index) + (classes if blank_index < 0 else 0)
    ops.check((blank >= 0) & (blank < classes), message="blank_index is not one of the classes")
    is_live = ops.arange(0, steps, 1) < lengths[:, None]
    best = ops.argmax(logits, 2)
    is_kept = is_live & ops.not_equal(best, blank)
    if merge_repeated:
        is_kept &= ops.not_equal(best, ops.pad(best, [[0, 0], [1, 0]], -1)[:, :-1])
    counts = ops.reduce_sum(ops.cast(is_kept, INT64), 1)
    cost = -ops.reduce_sum(ops.select(is_live, ops.reduce_max(logits, 2), 0), 1, keepdims=True)
    return *sparse_rows(ops.gather_nd(best, ops.nonzero(is_kept)), counts), cost


@tensorflow_op("CTCBeamSearchDecoder", limits="Paths that are equally likely may change places.")
def beam_search_decoder(
    logits: Value, lengths: Value, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> list[Any]:
    labels, scores = ops.ctc_beam_search(logits, lengths, beam_width, top_paths, merge_repeated)
    decoded = [
        sparse_rows(ops.gather_nd(path, ops.nonzero(path >= 0)), ops.count_nonzero(path >= 0, 1))
        for path in labels
    ]
    return [*zip(*decoded, strict=True), scores]
