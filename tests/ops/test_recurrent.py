"""The options of the recurrent layers that no TensorFlow op has, against their equations."""

import numpy as np
import pytest
from scipy.special import expit

import graphferry as gf
from graphferry import ops
from graphferry.ops.rules import floats
from tests.mappings.tensorflow.cases.recurrent import cudnn

X, H = floats(1, 2, 4), floats(2, 3)


def test_coupled_lstm_clips_what_enters_its_activations():
    w, r, bias, cell = floats(4, 12), floats(3, 12), floats(12), floats(2, 3, seed=1)
    i, _, candidate, o = np.split(np.clip(X[0] @ w + H @ r + bias, -1, 1), 4, 1)
    expected = (1 - expit(i)) * cell + expit(i) * np.where(candidate > 0, 1, 0.25) * candidate
    activations = ("sigmoid", ("leakyrelu", 0.25), "tanh")
    _, h, cell = ops.lstm(
        X, w, r, bias, H, cell, 0, ops.END, activations=activations, clip=1.0, coupled=True
    )
    np.testing.assert_allclose([h, cell], [expit(o) * np.tanh(expected), expected])


def test_gru_resets_before_its_matrix_by_default():
    w, r, biases = floats(4, 9), floats(3, 9), floats(2, 9)
    z = X[0] @ w + biases.sum(0)
    update, reset = np.split(expit(z + H @ r)[:, :6], 2, 1)
    expected = update * H + (1 - update) * np.tanh(z + (reset * H) @ r)[:, 6:]
    np.testing.assert_allclose(ops.gru(X, w, r, biases, H, ops.END)[1], expected)


def test_no_steps_leave_the_state():
    ys, h = ops.rnn(X[:0], floats(4, 3), floats(3, 3), floats(3), H, ops.END)
    assert ys.shape == (0, 2, 3)
    np.testing.assert_array_equal(h, H)


@pytest.mark.parametrize(
    "form",
    [{"dropout": 0.5}, {"time_major": False}, {"num_proj": 2}, {"input_mode": "skip_input"}],
)
def test_unsupported_cudnn_forms_are_refused_by_name(form):
    with pytest.raises(gf.GraphFerryError, match=next(iter(form))):
        cudnn("CudnnRNNV3", "lstm", layers=2, **form).load()
