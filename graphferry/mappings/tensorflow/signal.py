"""TensorFlow's Fourier transforms and audio ops."""

from __future__ import annotations

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, DType
from graphferry.mappings import tensorflow_op


def _register_transforms(suffix: str, rank: int) -> None:
    axes = range(-rank, 0)

    def fitted(x: Value, lengths: list[Value]) -> Value:
        """Longer axes are cut and empty ones filled with zeros, but short ones are errors."""
        for axis, length in zip(axes, lengths, strict=True):
            size = ops.size_of(x, axis)
            ops.check(
                (size >= length) | ops.equal(size, 0),
                message="the input is shorter than fft_length",
            )
            x = ops.with_length(x, length, axis)
        return x

    def listed(lengths: Value) -> list[Value]:
        return list(ops.cast(ops.ensure_shape(lengths, [rank]), INT64))

    @tensorflow_op(f"FFT{suffix}")
    def fft(x: Value) -> Value:
        return ops.fft(x, axes)

    @tensorflow_op(f"IFFT{suffix}")
    def ifft(x: Value) -> Value:
        return ops.fft(x, axes, inverse=True)

    @tensorflow_op(f"RFFT{suffix}")
    def rfft(x: Value, lengths: Value, *, Tcomplex: DType) -> Value:
        return ops.cast(ops.fft(ops.rfft(fitted(x, listed(lengths))), axes[:-1]), Tcomplex)

    @tensorflow_op(f"IRFFT{suffix}")
    def irfft(x: Value, lengths: Value, *, Treal: DType) -> Value:
        *outer, last = listed(lengths)
        spectrum = ops.fft(fitted(x, [*outer, last // 2 + 1]), axes[:-1], inverse=True)
        return ops.cast(ops.irfft(spectrum, last), Treal)


_register_transforms("", 1)
_register_transforms("2D", 2)
_register_transforms("3D", 3)


@tensorflow_op("AudioSpectrogram")
def audio_spectrogram(
    samples: Value, *, window_size: int, stride: int, magnitude_squared: bool
) -> Value:
    if window_size < 2 or stride < 1:
        raise GraphFerryError("window_size must be at least 2, and stride at least 1")
    channels = ops.matrix_transpose(ops.ensure_rank(samples, 2))
    power = ops.spectrogram(channels, window_size, stride)
    return power if magnitude_squared else ops.sqrt(power)


@tensorflow_op(
    "Mfcc", op=ops.mfcc, limits="An upper_frequency_limit beyond the spectrum is an error."
)
def mfcc(
    power: Value,
    sample_rate: Value,
    *,
    lower_frequency_limit: float,
    upper_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    return ops.mfcc(
        ops.ensure_rank(power, 3),
        ops.ensure_rank(sample_rate, 0),
        lowest=lower_frequency_limit,
        highest=upper_frequency_limit,
        channels=filterbank_channel_count,
        coefficients=dct_coefficient_count,
    )


@tensorflow_op("DecodeWav", op=ops.decode_wav)
def decode_wav(
    contents: Value, *, desired_channels: int, desired_samples: int
) -> tuple[Value, Value]:
    """Missing samples are silent, and missing channels repeat the last."""
    samples, rate = ops.decode_wav(contents)
    if desired_channels != -1:
        sources = ops.minimum(ops.arange(0, desired_channels, 1), ops.size_of(samples, 1) - 1)
        samples = ops.gather(samples, sources, 1)
    if desired_samples != -1:
        samples = ops.with_length(samples, desired_samples, 0)
        samples = ops.ensure_shape(samples, [desired_samples, None])
    return samples, rate
