import numpy as np
import tensorflow as tf

from tests.arrays import floats, ints
from tests.mappings.tensorflow.harness import case, raw

STEPS, BATCH, FEATURES, UNITS = 4, 3, 5, 2
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
LENGTHS = np.int32([4, 1, 3])


def lstm_inputs(*steps, dtype=np.float32):
    shapes = {
        "x": (*steps, BATCH, FEATURES),
        "cs_prev": (BATCH, UNITS),
        "h_prev": (BATCH, UNITS),
        "w": (FEATURES + UNITS, 4 * UNITS),
        **dict.fromkeys(["wci", "wcf", "wco"], (UNITS,)),
        "b": (4 * UNITS,),
    }
    return {
        name: floats(*shape, dtype=dtype, low=-1, high=1, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def defined_parts(ours, theirs):
    """After the second step, TensorFlow sets only the cells and the outputs."""
    for position, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        end = None if position in (1, 6) else 2
        np.testing.assert_allclose(got[:end], want[:end], 1e-4, 1e-5)


def cudnn_step(mode, from_x, from_h, h, c):
    """The equations of cuDNN's reference manual. Gates are along the first axis."""
    z = from_x + from_h
    if mode == "lstm":
        c = tf.sigmoid(z[1]) * c + tf.sigmoid(z[0]) * tf.tanh(z[2])
        return tf.sigmoid(z[3]) * tf.tanh(c), c
    if mode == "gru":
        new = tf.tanh(from_x[2] + tf.sigmoid(z[0]) * from_h[2])
        return (1 - tf.sigmoid(z[1])) * new + tf.sigmoid(z[1]) * h, c
    return (tf.tanh if mode == "rnn_tanh" else tf.nn.relu)(z[0]), c


def cudnn(op_type, mode, layers=1, directions=1, time_major=True, **attrs):
    count, gates = layers * directions, GATES[mode]
    widths = [FEATURES] * directions + [UNITS * directions] * (count - directions)
    matrices = [
        floats(gates, UNITS, size, low=-1, high=1, seed=2 * n + k)
        for n, width in enumerate(widths)
        for k, size in enumerate([width, UNITS])
    ]
    biases = floats(count, 2, gates, 1, UNITS, low=-1, high=1)
    params = np.concatenate([part.ravel() for part in [*matrices, biases]])
    has_lengths = op_type == "CudnnRNNV3"
    lengths = LENGTHS if has_lengths else np.int32([STEPS] * BATCH)

    def laid_out(*values):
        return [v if time_major else tf.transpose(v, [1, 0, 2]) for v in values]

    def build(x, h, c, params, lengths):
        x, h, c = laid_out(x, tf.ensure_shape(h, [count, None, None]), c)
        extra = {"sequence_lengths": lengths, "time_major": time_major} if has_lengths else {}
        direction = "bidirectional" if directions == 2 else "unidirectional"
        results = getattr(tf.raw_ops, op_type)(
            input=x,
            input_h=h,
            input_c=c,
            params=params,
            rnn_mode=mode,
            direction=direction,
            **extra,
            **attrs,
        )
        return results[: 3 if mode == "lstm" else 2]

    def one_direction(n, x, h, c):
        outputs = []
        for t in range(STEPS):
            from_x = tf.einsum("bi,gui->gbu", x[t], matrices[2 * n]) + biases[n, 0]
            from_h = tf.einsum("bi,gui->gbu", h, matrices[2 * n + 1]) + biases[n, 1]
            is_live = (t < lengths)[:, None]
            new_h, new_c = cudnn_step(mode, from_x, from_h, h, c)
            h, c = tf.where(is_live, new_h, h), tf.where(is_live, new_c, c)
            outputs.append(tf.where(is_live, h, 0.0))
        return tf.stack(outputs), h, c

    def reference(x, h, c, *_):
        def turned(n, x):
            return tf.reverse_sequence(x, lengths, 0, 1) if n % directions else x

        last = []
        for first in range(0, count, directions):
            outputs = []
            for n in range(first, first + directions):
                y, *state = one_direction(n, turned(n, x), h[n], c[n])
                outputs.append(turned(n, y))
                last.append(state)
            x = tf.concat(outputs, 2)
        return laid_out(x, *map(tf.stack, zip(*last, strict=True)))[: 3 if mode == "lstm" else 2]

    states = [floats(count, BATCH, UNITS, seed=seed) for seed in (1, 2)]
    inputs = floats(STEPS, BATCH, FEATURES), *states, params, lengths
    return case(op_type, build, *inputs).using(reference=reference)


TIES = ints(9, 3, 3, low=0, high=3).astype(np.float32)

CASES = [
    raw("LSTMBlockCell", **lstm_inputs()),
    raw("LSTMBlockCell", **lstm_inputs(), use_peephole=True, cell_clip=0.3, forget_bias=-0.5),
    raw("LSTMBlockCell", **lstm_inputs(dtype=np.float16), cell_clip=-1.0),
    *(
        item
        for op in ("BlockLSTM", "BlockLSTMV2")
        for item in [
            raw(op, seq_len_max=STEPS, **lstm_inputs(STEPS)),
            raw(
                op, seq_len_max=np.array(2), **lstm_inputs(STEPS), use_peephole=True, cell_clip=0.3
            ).using(compare=defined_parts),
        ]
    ),
    raw(
        "GRUBlockCell",
        x=floats(3, 5),
        h_prev=floats(3, 2),
        w_ru=floats(7, 4),
        w_c=floats(7, 2),
        b_ru=floats(4),
        b_c=floats(2),
    ),
    *(cudnn("CudnnRNN", mode) for mode in GATES),
    cudnn("CudnnRNNV2", "lstm", layers=2, dropout=0.5, is_training=False),
    *(cudnn("CudnnRNNV3", mode, layers=2, directions=2) for mode in ("lstm", "gru")),
    cudnn("CudnnRNNV3", "lstm", time_major=False),
    *(
        raw("CTCGreedyDecoder", inputs=TIES, sequence_length=np.int32([9, 0, 6]), **attrs)
        for attrs in ({}, {"merge_repeated": True}, {"merge_repeated": True, "blank_index": 0})
    ),
    raw(
        "CTCGreedyDecoder",
        inputs=floats(5, 1, 4, dtype=np.float64),
        sequence_length=[5],
        blank_index=-2,
    ),
    raw("CTCGreedyDecoder", inputs=TIES, sequence_length=np.int32([10, 0, 6])).using(
        fails="lengths"
    ),
]
