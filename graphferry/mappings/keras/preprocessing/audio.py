"""Spectrograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, Array
from graphferry.limits import check_limit
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.operations.nn import EPSILON
from graphferry.mappings.keras.operations.signal import stft
from graphferry.mappings.keras.preprocessing import preprocessing_layer
from graphferry.mappings.keras.site import Site
from graphferry.mappings.keras.windows import (
    convolve,
    from_channels_last,
    is_channels_first,
    to_channels_last,
)
from graphferry.mappings.table import choice


def _mel_filters(bins: int, bands: int, rate: float, lowest: float, highest: float) -> Array:
    """Triangles that are evenly spaced on the mel scale, as a matrix of [bins, bands]."""
    check_limit("constant_bytes", 8 * bins * bands, "the matrix of mel filters")
    mels = np.log1p(np.linspace(0, rate / 2, bins) / 700)[:, None]
    low, high = np.log1p([lowest / 700, highest / 700])
    edges, step = np.linspace(low, high, bands + 2, retstep=True)
    return np.maximum(1 - abs(mels - edges[1:-1]) / step, 0) * (mels > 0)


@preprocessing_layer("MelSpectrogram")
def mel_spectrogram(
    x: Value,
    *,
    fft_length: int,
    sequence_stride: int,
    sequence_length: int | None,
    window: Any,
    sampling_rate: float,
    num_mel_bins: int,
    min_freq: float,
    max_freq: float | None,
    power_to_db: bool,
    top_db: float,
    mag_exp: float,
    min_power: float,
    ref_power: float,
    site: Site,
) -> Value:
    x = ops.cast(x, np.promote_types(FLOAT32, site.dtype))
    real, imag = stft(x, sequence_length or fft_length, sequence_stride, fft_length, window)
    power = ops.square(real) + ops.square(imag)
    band = min_freq, max_freq or sampling_rate // 2
    filters = _mel_filters(fft_length // 2 + 1, num_mel_bins, sampling_rate, *band)
    y = (power if mag_exp == 2 else power ** (mag_exp / 2)) @ filters.astype(x.dtype)
    if power_to_db:
        y = ops.log(ops.maximum(y, min_power)) * (10 / math.log(10))
        y = y - 10 * math.log10(max(abs(ref_power), min_power))
        # The loudest point of the whole batch sets the floor.
        y = ops.maximum(y, ops.reduce_max(y) - top_db)
    return site.cast(ops.matrix_transpose(y))


# The weights hold what these settings chose.
@keras_layer("STFTSpectrogram", ignores=["fft_length", "window", "periodic", "scaling"])
def stft_spectrogram(
    x: Value,
    *,
    mode: str,
    frame_length: int,
    frame_step: int | None,
    padding: str,
    expand_dims: bool,
    data_format: str | None = None,
    site: Site,
) -> Value:
    x = to_channels_last(x, data_format, 1)
    batch, length, channels = ops.shape_of(x)
    signals = ops.reshape(ops.matrix_transpose(x), [batch * channels, length, 1])
    steps = [frame_step or frame_length // 2]
    parts = [
        convolve(
            signals, site.weight(f"{name}_kernel", [frame_length, 1, None]), steps, padding, [1]
        )
        for name in ([mode] if mode in ("real", "imag") else ["real", "imag"])
    ]
    y = _spectrum(mode, parts)
    _, frames, bins = ops.shape_of(y)
    y = ops.reshape(y, [batch, channels, frames, bins])
    if expand_dims:
        return y if is_channels_first(data_format) else ops.move_axis(y, 1, -1)
    y = ops.reshape(ops.move_axis(y, 1, 2), [batch, frames, channels * bins])
    return from_channels_last(y, data_format)


def _spectrum(mode: str, parts: list[Value]) -> Value:
    if mode in ("real", "imag", "stft"):
        return ops.concat(*parts, axis=-1)
    real, imag = parts
    if mode == "angle":
        return ops.atan2(imag, real)
    power = ops.square(real) + ops.square(imag)
    if mode == "psd":
        return power + ops.pad(power[..., 1:-1], [[0, 0], [0, 0], [1, 1]], 0)
    magnitude = ops.sqrt(ops.maximum(power, EPSILON))
    is_log = choice(mode, {"log": True, "magnitude": False}, "mode")
    return ops.log(magnitude) if is_log else magnitude
