import numpy as np
import pytest

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import check, const


@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"),
    [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)],
)
@pytest.mark.parametrize("length", [None, 3, 8])
def test_dft(parts, inverse, onesided, length):
    x = floats(2, 5, 3, parts, dtype=np.float64)
    z = x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0]
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    y = transform(z, length, 1)
    want = y[..., None] if inverse and onesided else np.stack([y.real, y.imag], -1)
    attrs = {"inverse": inverse, "onesided": onesided, "expected": [want]}
    length = length and np.int32(length)
    check("DFT", x, length and const(length), opset=17, **attrs)
    check("DFT", x, length, np.int64(-3), opset=20, **attrs)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_stft(parts, onesided):
    x, step = floats(2, 21, parts), const(np.int64(3))
    check("STFT", x, step, None, np.int64(8), opset=17, onesided=onesided)
    frames = np.lib.stride_tricks.sliding_window_view(x, 8, 1)[:, ::3] * floats(8)
    y = np.fft.fft(frames[:, :, 0] + (1j * frames[:, :, 1] if parts == 2 else 0))
    want = np.stack([y.real, y.imag], -1)[:, :, : 5 if onesided else 8].astype(np.float32)
    check("STFT", x, step, floats(8), opset=17, onesided=onesided, expected=[want])


def test_stft_of_a_signal_with_no_axis_for_parts():
    check("STFT", floats(2, 21), np.int64(3), floats(8), np.int64(8), opset=17)


def test_a_one_sided_transform_of_complex_input_is_refused():
    with pytest.raises(gf.GraphFerryError, match="real input"):
        check("DFT", floats(1, 4, 2), opset=17, onesided=1, expected=[])


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op):
    check(op, const(np.int64(9)), opset=17, periodic=0)


@pytest.mark.parametrize(
    ("sizes", "edges"), [((80, 400, 16000), (0, 8000)), ((40, 512, 22050), (20, 7600))]
)
def test_mel_weight_matrix(sizes, edges):
    check("MelWeightMatrix", *np.int64(sizes), *np.float32(edges), opset=17)
