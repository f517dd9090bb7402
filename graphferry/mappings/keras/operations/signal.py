"""Fourier transforms. Keras gives a complex tensor as the pair of its parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import DType
from graphferry.mappings.keras.operations.operands import operation, operations, tensor
from graphferry.mappings.table import choice

Pair = tuple[Value, Value]


def _parts(x: Value) -> Pair:
    return ops.real(x), ops.imag(x)


def _transform(how: tuple[Sequence[int], bool]) -> Callable[..., Pair]:
    def apply(x: Sequence[Value]) -> Pair:
        return _parts(ops.fft(ops.complex_from_parts(*x), *how))

    return apply


operations({"FFT": ([-1], False), "FFT2": ([-2, -1], False), "IFFT2": ([-2, -1], True)}, _transform)


@operation("RFFT")
def rfft(x: Value, fft_length: int | None = None) -> Pair:
    return _parts(ops.rfft(x if fft_length is None else ops.with_length(x, fft_length, -1)))


@operation("IRFFT")
def irfft(x: Sequence[Value], fft_length: int | None = None) -> Value:
    spectrum = ops.complex_from_parts(*x)
    length = 2 * (ops.size_of(spectrum, -1) - 1) if fft_length is None else fft_length
    return ops.irfft(ops.with_length(spectrum, length // 2 + 1, -1), length)


@operation("ExtractSequences")
def extract_sequences(x: Value, sequence_length: int, sequence_stride: int) -> Value:
    return ops.frames(x, sequence_length, sequence_stride)


def _window(window: Any, length: int, fft_length: int, dtype: DType) -> Value:
    """The window, in the middle of a frame."""
    if isinstance(window, str):
        level = choice(window, {"hann": 0.5, "hamming": 0.54}, "window")
        # TensorFlow's periodic window of an odd length is the symmetric one.
        turns = ops.cast(ops.arange(0, length, 1), dtype) / max(length - length % 2, 1)
        window = level - (1 - level) * ops.cos(2 * np.pi * turns) if length > 1 else [1]
    before = (fft_length - length) // 2
    return ops.pad(tensor(window, dtype), [[before, fft_length - length - before]], 0)


@operation("STFT")
def stft(
    x: Value,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> Pair:
    if center:
        x = ops.pad(x, [[0, 0]] * (x.ndim - 1) + [[fft_length // 2] * 2], 0, "reflect")
    frames = ops.frames(x, fft_length, sequence_stride)
    if window is not None:
        frames = frames * _window(window, sequence_length, fft_length, x.dtype)
    return rfft(frames)


@operation("ISTFT")
def istft(
    x: Sequence[Value],
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Value:
    frames, within = irfft(x, fft_length), ops.arange(0, fft_length, 1)
    if window is not None:
        weights = _window(window, sequence_length, fft_length, frames.dtype)
        phases = within % sequence_stride
        overlap = ops.segment_reduce(ops.square(weights), phases, sequence_stride, 0)
        frames = frames * (weights / ops.gather(overlap, phases))
    count = ops.size_of(frames, -2)
    places = ops.arange(0, count, 1)[:, None] * sequence_stride + within
    total = fft_length + sequence_stride * (count - 1)
    samples = ops.reshape(frames, [*ops.shape_of(frames)[:-2], count * fft_length])
    y = ops.segment_reduce(ops.move_axis(samples, -1, 0), ops.flatten(places), total, 0)
    start = fft_length // 2 * center
    return ops.move_axis(y[start : total - start if length is None else start + length], 0, -1)
