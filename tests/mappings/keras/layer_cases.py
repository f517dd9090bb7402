"""Calls of the built-in layers. Each case gives a list of results, from `layers` and its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphferry.mappings.keras.activations import KERAS2_ACTIVATIONS, KERAS3_ACTIVATIONS
from tests.arrays import bools, floats

ROWS, STEPS, IMAGES, VOLUMES = (
    floats(3, 6),
    floats(3, 5, 4),
    floats(2, 7, 6, 4),
    floats(2, 4, 5, 3, 2),
)
TOKENS = np.array([[3, 1, 4, 0, 0], [0, 0, 2, 0, 5], [0, 0, 0, 0, 0], [1, 2, 3, 4, 5]], np.int32)
OTHER_TOKENS = np.array(
    [[1, 0, 4, 2, 0], [3, 3, 0, 0, 0], [0, 1, 0, 0, 0], [1, 0, 3, 4, 5]], np.int32
)
FIRST = {"data_format": "channels_first"}


class Case(NamedTuple):
    build: Callable
    inputs: tuple
    versions: tuple
    open_sizes: bool


CASES = {}


def case(*inputs, versions=(2, 3), open_sizes=False):
    def register(build):
        CASES[build.__name__] = Case(build, inputs, versions, open_sizes)

    return register


def is_keras3(L):
    return hasattr(L, "RMSNormalization")


def embedded(L, tokens):
    return L.Embedding(6, 4, mask_zero=True)(tokens)


def showing_mask(L, y):
    """A recurrent layer's result depends on the mask that reaches it."""
    return [y, L.SimpleRNN(2, return_sequences=True)(y)]


@case(floats(3, 2, 6, low=-7, high=7))
def activations(L, x):
    names = (
        KERAS3_ACTIVATIONS
        if is_keras3(L)
        else KERAS2_ACTIVATIONS.keys() - {"log_softmax_v2", "softmax_v2", "tfjs>gelu_new"}
    )
    return [L.Activation(name)(x) for name in sorted(names)]


@case(floats(3, 2, 6, low=-7, high=7))
def activation_layers(L, x):
    (prelu := L.PReLU()).build((None, 2, 2))
    return [
        *(
            L.ReLU(*form)(x)
            for form in [(), (6,), (2.5,), (None, 0.1), (3, 0.2, 1.5), (None, 0, 1)]
        ),
        L.LeakyReLU(0.1)(x),
        L.ELU(0.5)(x),
        L.PReLU()(x),
        L.PReLU(shared_axes=[1])(x),
        L.Softmax(1)(x),
        L.Softmax([1, 2])(x),
        L.Dense(2, activation=L.LeakyReLU(0.4))(x),
        L.Dense(2, activation=prelu)(x),
    ]


@case(STEPS, bools(3, 5, 4) & (np.arange(5) > 0)[:, None])
def masked_softmax(L, x, mask):
    return L.Softmax()(x, mask=mask)


@case(STEPS, open_sizes=True)
def dense(L, x):
    return [
        L.Dense(3, "tanh", use_bias=False)(x),
        L.EinsumDense("abc,cde->abde", [None, 2, 3], "relu", bias_axes="d")(x),
        L.EinsumDense("...c,cd->...d", 3)(x),
        L.Identity()(L.ActivityRegularization(0.1)(L.GaussianNoise(1.0)(L.Dropout(0.5)(x)))),
        L.AlphaDropout(0.2)(L.SpatialDropout1D(0.5)(L.GaussianDropout(0.5)(x))),
    ]


@case(TOKENS, versions=[3])
def reversible_embeddings(L, x):
    tied, untied = (
        L.ReversibleEmbedding(6, 3),
        L.ReversibleEmbedding(6, 3, False, logit_soft_cap=0.4),
    )
    return [tied(tied(x), reverse=True), untied(untied(x), reverse=True)]


@case(STEPS, IMAGES, VOLUMES, open_sizes=True)
def convolutions(L, steps, images, volumes):
    return [
        L.Conv1D(3, 3, padding="causal", dilation_rate=2)(steps),
        L.DepthwiseConv1D(2, 2, "same", 2)(steps),
        L.SeparableConv1D(3, 2, dilation_rate=2, depth_multiplier=2)(steps),
        L.Conv1DTranspose(2, 2, 3)(steps),
        L.Conv2D(6, (2, 3), (2, 1), "same", groups=2, activation="softmax")(images),
        L.DepthwiseConv2D(3, padding="same", depth_multiplier=2, dilation_rate=2)(images),
        L.SeparableConv2D(3, 2, 2, use_bias=False)(images),
        L.Conv2DTranspose(2, (3, 2), 2, "same")(images),
        L.Conv2DTranspose(2, (3, 2), 3, "same", output_padding=(1, 2))(images),
        L.Conv2DTranspose(2, 3, 2, output_padding=1)(images),
        L.Conv3D(2, 2, (1, 2, 1), "same")(volumes),
        L.Conv3DTranspose(2, 2, 2)(volumes),
    ]


@case(STEPS, IMAGES)
def channels_first(L, steps, images):
    return [
        L.ZeroPadding2D([[1, 0], [2, 3]], **FIRST)(images),
        L.Cropping2D([[1, 0], [1, 2]], **FIRST)(images),
        L.UpSampling2D((2, 3), **FIRST)(images),
        L.Flatten(**FIRST)(images),
        L.GlobalMaxPooling2D(keepdims=True, **FIRST)(images),
        L.GlobalAveragePooling1D(**FIRST)(steps),
        L.GroupNormalization(7, 1)(images),
    ]


@case(STEPS, IMAGES, versions=[3])
def channels_first_windows(L, steps, images):
    return [
        L.Conv1D(2, 2, **FIRST)(steps),
        L.Conv2D(3, 2, activation="softmax", **FIRST)(images),
        L.MaxPooling2D(2, 1, "same", **FIRST)(images),
        L.AveragePooling1D(3, 2, "same", **FIRST)(steps),
        L.AdaptiveAveragePooling2D((4, 2), **FIRST)(images),
    ]


@case(STEPS, IMAGES, versions=[2])
def locally_connected(L, steps, images):
    forms = [(1, "valid"), (2, "valid"), (2, "same"), (3, "valid"), (3, "same")]
    return [
        layer(2, 2 + number % 2, 2, padding, layout, implementation=number)(x)
        for layer, x in [(L.LocallyConnected1D, steps), (L.LocallyConnected2D, images)]
        for number, padding in forms
        for layout in ("channels_last", "channels_first")
    ]


@case(STEPS, IMAGES, VOLUMES, open_sizes=True)
def pools_and_shapes(L, steps, images, volumes):
    return [
        L.MaxPooling1D(2)(steps),
        L.AveragePooling2D(3, 2, "same")(images),
        L.MaxPooling3D(2, 1, "same")(volumes),
        L.GlobalAveragePooling3D(keepdims=True)(volumes),
        L.GlobalMaxPooling1D()(steps),
        L.ZeroPadding1D((1, 2))(steps),
        L.ZeroPadding3D(1)(volumes),
        L.Cropping1D((0, 2))(steps),
        L.Cropping3D([[1, 0], [0, 1], [1, 1]])(volumes),
        L.UpSampling1D(3)(steps),
        L.UpSampling2D((7, 3))(images),
        L.Permute([2, 3, 1])(images),
        L.Reshape([-1, 2])(images),
        L.Flatten()(volumes),
        L.RepeatVector(2)(L.GlobalAveragePooling1D()(steps)),
    ]


@case(IMAGES, VOLUMES)
def upsampling(L, images, volumes):
    methods = ["bilinear", "bicubic", "lanczos3", "lanczos5"]
    methods += [] if is_keras3(L) else ["area", "gaussian", "mitchellcubic"]
    return [
        *(L.UpSampling2D((2, 3), interpolation=method)(images) for method in methods),
        L.UpSampling3D((1, 2, 3))(volumes),
    ]


@case(floats(2, 10, 3), IMAGES, VOLUMES, versions=[3])
def adaptive_pools(L, steps, images, volumes):
    return [
        *(L.AdaptiveAveragePooling1D(count)(steps) for count in (1, 3, 4, 6, 7)),
        L.AdaptiveMaxPooling2D((3, 4))(images),
        L.AdaptiveAveragePooling3D(2)(volumes),
    ]


@case(IMAGES)
def norms(L, x):
    return [
        L.BatchNormalization(1, center=False)(x),
        L.BatchNormalization(scale=False, renorm=True)(x),
        L.BatchNormalization()(x, training=not is_keras3(L)),
        L.LayerNormalization()(x),
        L.LayerNormalization([1, 3], scale=False)(x),
        L.GroupNormalization(2, center=False)(x),
        L.GroupNormalization(-1)(x),
        L.UnitNormalization([1, 2])(x),
    ]


@case(IMAGES, versions=[3])
def rms_norms(L, x):
    return [
        L.RMSNormalization()(x),
        L.RMSNormalization([2, 3])(x),
        L.LayerNormalization(rms_scaling=True)(x),
        L.SpectralNormalization(L.Conv2D(2, 2))(x),
    ]


@case(STEPS, floats(3, 5, 4, seed=1), floats(3, 4))
def merges(L, a, b, row):
    return [
        *(layer()([a, b, row]) for layer in (L.Add, L.Average, L.Multiply, L.Maximum, L.Minimum)),
        L.Subtract()([row, b]),
        L.Concatenate(1)([a, b]),
        L.Dot(1)([a, b]),
        L.Dot((2, 1), normalize=True)([a, row]),
        L.Dot((1, 2))([row, a]),
        L.Dot(-1)([row, row]),
    ]


@case(TOKENS, OTHER_TOKENS, floats(4, 5, 4))
def masked_merges(L, first, second, plain):
    a, b = embedded(L, first), embedded(L, second)
    groups = [[a, b], [a, plain, b]]
    merged = [layer()(xs) for layer in (L.Add, L.Multiply, L.Maximum) for xs in groups]
    merged += [L.Concatenate(axis)([a, b]) for axis in [-1, 1][: 1 + is_keras3(L)]]
    return [showing_mask(L, y) for y in [*merged, L.Concatenate()([a, plain])]]


@case(TOKENS)
def masks_through_layers(L, tokens):
    x = embedded(L, tokens)
    layers = [
        *(L.Dense(2), L.Dropout(0.1), L.ReLU(), L.PReLU(), L.Activation("tanh"), L.Identity()),
        *(L.BatchNormalization(), L.LayerNormalization(), L.UnitNormalization()),
        *(L.Conv1D(2, 1), L.Reshape([5, 4]), L.EinsumDense("abc,cd->abd", [5, 2])),
        *(L.TimeDistributed(L.Dense(2)), L.TimeDistributed(L.ReLU()), L.Masking(0.5)),
    ]
    return [[showing_mask(L, layer(x)) for layer in layers], L.GlobalAveragePooling1D()(x)]


@case(STEPS, floats(3, 2), open_sizes=False)
def recurrent_layers(L, x, state):
    full = {"return_sequences": True, "return_state": True}
    return [
        L.SimpleRNN(2, "mish", go_backwards=True, **full)(x, initial_state=state),
        L.LSTM(2, **full)(x, initial_state=[state, L.ReLU()(state)]),
        L.LSTM(3, "softsign", "hard_sigmoid", use_bias=False, unroll=True)(x),
        L.GRU(2, go_backwards=True, **full)(x),
        L.GRU(2, "linear", "hard_sigmoid", reset_after=False)(x, initial_state=[state]),
        L.RNN([L.GRUCell(3, use_bias=False), L.LSTMCell(2)], **full)(x),
        L.LSTMCell(2)(L.Flatten()(x), states=[state, state]),
    ]


@case(TOKENS, open_sizes=True)
def masked_recurrent_layers(L, tokens):
    x = embedded(L, tokens)
    state, full = L.GlobalMaxPooling1D()(x), {"return_sequences": True, "return_state": True}
    other = L.ReLU()(state)
    return [
        L.LSTM(2, **full)(x),
        L.GRU(4, go_backwards=True, **full)(x, initial_state=state),
        L.SimpleRNN(4)(x, initial_state=state),
        L.LSTM(2, zero_output_for_mask=True)(x),
        L.RNN([L.SimpleRNNCell(3), L.GRUCell(2)], go_backwards=True)(x),
        showing_mask(L, L.Bidirectional(L.GRU(2, return_sequences=True))(x)),
        L.Bidirectional(L.LSTM(2), "sum")(x),
        showing_mask(
            L, L.Bidirectional(L.GRU(4, return_sequences=True))(x, initial_state=[state, other])
        ),
    ]


@case(STEPS, floats(3, 2))
def bidirectional(L, x, state):
    backward = L.GRU(3, return_sequences=True, go_backwards=True)
    return [
        *(
            L.Bidirectional(L.SimpleRNN(2, return_sequences=True), m)(x)
            for m in ("mul", "ave", None)
        ),
        L.Bidirectional(L.GRU(2, return_state=True))(x, initial_state=[state, L.ReLU()(state)]),
        L.Bidirectional(L.LSTM(2, return_sequences=True), backward_layer=backward)(x),
    ]


@case(floats(5, 3, 4), versions=[2])
def time_major(L, x):
    return [
        L.LSTM(2, time_major=True, return_sequences=True, go_backwards=True)(x),
        L.Bidirectional(L.GRU(2, time_major=True, return_sequences=True))(x),
        L.Bidirectional(L.LSTM(2, return_sequences=True, go_backwards=True))(x),
        L.ThresholdedReLU(0.5)(x),
    ]


@case(IMAGES, VOLUMES, floats(2, 2, 3, 3, 2, 2), np.array([[0, 1, 0, 1], [1, 1, 1, 0]], bool))
def convolutional_lstms(L, sequences, videos, volumes, mask):
    full = {"return_sequences": True, "return_state": True}
    return [
        L.ConvLSTM1D(2, 2, 2, go_backwards=True, **full)(sequences),
        L.ConvLSTM2D(2, 2, padding="same", dilation_rate=2, **full)(videos, mask=mask),
        L.ConvLSTM3D(2, 2, use_bias=False)(volumes),
    ]


@case(VOLUMES, open_sizes=False)
def time_distributed(L, x):
    rows = L.Reshape([4, 5, 6])(x)
    return [L.TimeDistributed(L.Conv2D(2, 2))(x), L.TimeDistributed(L.GRU(2))(rows)]


@case(TOKENS, OTHER_TOKENS)
def single_head_attention(L, first, second):
    q, v = embedded(L, first), embedded(L, second)
    return [
        L.Attention(True)([q, v], return_attention_scores=True),
        L.Attention(True, "concat")([q, v, L.Dense(4)(v)], use_causal_mask=True),
        showing_mask(L, L.AdditiveAttention()([q, v])),
    ]


@case(STEPS, floats(3, 2, 3), bools(3, 5, 2), IMAGES[:1].repeat(3, 0))
def multi_head_attention(L, x, memory, mask, images):
    return [
        L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        L.MultiHeadAttention(2, 3, 4, use_bias=False, output_shape=[2, 3])(x, memory, None),
        L.MultiHeadAttention(2, 3)(query=x, value=memory, key=memory, attention_mask=mask),
        L.MultiHeadAttention(2, 3, dropout=0.1)(
            x, memory, attention_mask=mask, use_causal_mask=True
        ),
        L.MultiHeadAttention(2, 3)(x, memory, attention_mask=mask, return_attention_scores=True),
        L.MultiHeadAttention(2, 3)(images, images, return_attention_scores=True),
        L.MultiHeadAttention(2, 3, attention_axes=2)(images, images),
    ]


@case(TOKENS, OTHER_TOKENS, open_sizes=True)
def masked_attention(L, first, second):
    q, v, x = embedded(L, first), embedded(L, second), embedded(L, first)
    residual = L.Add()([x, L.MultiHeadAttention(2, 3)(x, x)])
    return [showing_mask(L, L.MultiHeadAttention(2, 3)(q, v)), showing_mask(L, residual)]


@case(TOKENS, floats(4, 5, 3), versions=[3])
def grouped_attention(L, tokens, x):
    q = embedded(L, tokens)
    return [
        showing_mask(L, L.GroupQueryAttention(3, 4, 2, use_gate=True)(q, q)),
        L.GroupQueryAttention(2, 4, 2, sliding_window=2)(x, x, return_attention_scores=True),
        L.MultiHeadAttention(2, 3, use_gate=True, sliding_window=3)(x, x, use_causal_mask=True),
    ]
