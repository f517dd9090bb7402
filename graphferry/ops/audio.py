"""Reading sound, and the features that speech models take."""

from __future__ import annotations

import io
import wave

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, composite, primitive
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, STRING, Array, DType
from graphferry.graph.traits import EXACT, Within
from graphferry.ops.rules import floats, require, sample


def _decode_wav_types(contents: Value) -> tuple[TensorType, TensorType]:
    require(contents, "s")
    return TensorType(FLOAT32, (None, None)), TensorType(INT32, ())


def _sample_wav() -> Array:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(range(12)))
    return np.array(file.getvalue(), STRING)


@primitive(
    "decode_wav",
    types=_decode_wav_types,
    grad=NoGradient("its input is a string"),
    samples=lambda: [sample(_sample_wav())],
    accuracy=EXACT,
    domain={0: Within(being=["sound"])},
)
def decode_wav(contents: Array, /) -> tuple[Array, Array]:
    """A 16-bit PCM file's samples by channels, between -1 and 1, and its sample rate."""
    try:
        with wave.open(io.BytesIO(contents.item())) as reader:
            channels, width, rate, count, *_ = reader.getparams()
            data = reader.readframes(count)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise GraphFerryError(f"not a PCM WAV file: {str(error) or 'it is cut short'}") from None
    if width != 2:
        raise GraphFerryError(f"only 16-bit WAV files are read, and this one is {8 * width}-bit")
    if len(data) < count * channels * width:
        raise GraphFerryError("the WAV file is cut short")
    samples = np.frombuffer(data, np.int16).reshape(count, channels)
    return samples.astype(FLOAT32) / 32768, np.array(rate, INT32)


@composite(
    "spectrogram",
    grad=NoGradient("complex values are not differentiated"),
    samples=lambda: [sample(floats(2, 20), size=6, stride=4)],
)
def spectrogram(samples: Value, /, size: int, stride: int) -> Value:
    """The power spectra of Hann windows along the last axis, each padded to a power of two."""
    return spectrogram_in(FLOAT64, samples, size, stride)


def spectrogram_in(dtype: DType, samples: Value, size: int, stride: int) -> Value:
    """`spectrogram`, computed in `dtype`."""
    window = np.hanning(size + 1)[:-1].astype(dtype)
    windowed = ops.frames(ops.cast(samples, dtype), size, stride) * window
    spectrum = ops.rfft(ops.with_length(windowed, 1 << (size - 1).bit_length()))
    return ops.cast(ops.square(ops.real(spectrum)) + ops.square(ops.imag(spectrum)), samples.dtype)


def _mel(hertz: Value) -> Value:
    return 1127 * ops.log1p(hertz / 700)


@composite("mfcc", samples=lambda: [sample(floats(2, 33, low=1), 8000, channels=5, coefficients=3)])
def mfcc(
    power: Value,
    sample_rate: Value,
    /,
    lowest: float = 20.0,
    highest: float = 4000.0,
    channels: int = 40,
    coefficients: int = 13,
) -> Value:
    """Mel-frequency cepstral coefficients of the power spectra along the last axis.

    `channels` triangular filters span the frequencies from `lowest` to `highest`, in hertz.
    """
    if not (0 <= lowest < highest and 0 < coefficients <= channels):
        raise GraphFerryError("needs rising frequencies, and no more coefficients than channels")
    return mfcc_in(FLOAT64, power, sample_rate, lowest, highest, channels, coefficients)


def mfcc_in(
    dtype: DType,
    power: Value,
    sample_rate: Value,
    lowest: float,
    highest: float,
    channels: int,
    coefficients: int,
) -> Value:
    """`mfcc`, computed in `dtype`."""
    count = ops.cast(ops.size_of(power, -1), dtype)
    bins, bin_width = ops.arange(0, count, 1), 0.5 * ops.cast(sample_rate, dtype) / (count - 1)
    first, last = ops.floor(1.5 + lowest / bin_width), ops.floor(highest / bin_width)
    ops.check(
        (bin_width > 0) & (count > 1) & (last < count),
        message=f"the spectrum does not reach {highest:g} Hz at this sample rate",
    )
    low, high = (_mel(ops.constant(hertz, dtype)) for hertz in (lowest, highest))
    # Measured in filter spacings, filter i peaks at i + 1 and reaches one to each side.
    places = (_mel(bins * bin_width) - low) / (high - low) * (channels + 1)
    filters = ops.relu(1 - abs(places[:, None] - np.arange(1, channels + 1, dtype=dtype)))
    filters = ops.select(((bins >= first) & (bins <= last))[:, None], filters, 0)
    energies = ops.sqrt(ops.cast(power, dtype)) @ filters
    angles = np.outer(np.arange(channels) + 0.5, np.arange(coefficients)) * np.pi / channels
    cosines = (np.sqrt(2 / channels) * np.cos(angles)).astype(dtype)
    return ops.cast(ops.log(ops.maximum(energies, 1e-12)) @ cosines, power.dtype)
