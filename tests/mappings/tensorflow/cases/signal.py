import io
import wave

import numpy as np

from tests.arrays import complexes, floats, ints
from tests.mappings.tensorflow.harness import raw, tf


def wav(channels, width=2):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, width, 8000, 0, "NONE", ""))
        writer.writeframes(ints(5, channels, dtype="i2", low=-32768, high=32768).tobytes())
    return file.getvalue()


def decode(contents, **attrs):
    return raw("DecodeWav", contents=np.array(contents, object), **attrs)


POWER = floats(2, 3, 129, low=0)

CASES = [
    raw("FFT", input=complexes(0, 4)),
    # TensorFlow leaves the memory of this result unset.
    raw("RFFT", input=floats(2, 0), fft_length=[4]).using(
        reference=lambda x: tf.signal.rfft(tf.pad(x, [[0, 0], [0, 4]]))
    ),
    raw("RFFT", input=floats(7, dtype="f8"), fft_length=np.int32([7]), Tcomplex=tf.complex128),
    raw("RFFT", input=floats(3), fft_length=[4]).using(fails="shorter"),
    raw("IRFFT", input=complexes(4, dtype="c16"), fft_length=np.int32([7]), Treal=tf.float64),
    raw("IRFFT", input=complexes(2), fft_length=[8]).using(fails="shorter"),
    raw("AudioSpectrogram", input=floats(50, 2), window_size=12, stride=5),
    raw("AudioSpectrogram", input=floats(50, 1), window_size=8, stride=11, magnitude_squared=True),
    raw("AudioSpectrogram", input=floats(5, 1), window_size=8, stride=2),
    raw("Mfcc", spectrogram=POWER, sample_rate=np.array(16000, "i4")),
    raw("Mfcc", spectrogram=POWER[..., :17], sample_rate=8000),
    raw(
        "Mfcc",
        spectrogram=POWER,
        sample_rate=22050,
        lower_frequency_limit=300,
        upper_frequency_limit=7600,
        filterbank_channel_count=10,
        dct_coefficient_count=10,
    ),
    decode(wav(2)),
    decode(wav(2), desired_channels=3, desired_samples=8),
    decode(wav(2), desired_channels=1, desired_samples=2),
    decode(wav(1, width=1)).using(fails="16-bit"),
    decode(wav(2)[:-4]).using(fails="cut short"),
    decode(b"no sound").using(fails="not a PCM WAV"),
]
for suffix, lengths in {"": [6], "2D": [3, 5], "3D": [3, 4, 6]}.items():
    CASES += [
        raw(f"FFT{suffix}", input=complexes(2, 3, 4, 5)),
        raw(f"IFFT{suffix}", input=complexes(2, 3, 4, 5, dtype="c16")),
        raw(f"RFFT{suffix}", input=floats(2, 3, 4, 7), fft_length=lengths),
        raw(f"IRFFT{suffix}", input=complexes(2, 3, 4, 5), fft_length=lengths),
    ]
