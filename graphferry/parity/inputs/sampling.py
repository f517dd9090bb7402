"""Drawing the contents of one input."""

from __future__ import annotations

import enum
import io
import math
import wave
from collections.abc import Sequence

import numpy as np

from graphferry.graph.dtypes import BOOL, STRING, Array, DType, is_complex, is_integer
from graphferry.parity.inputs.domains import Domain

_WORDS = (b"the", b"Ferry", b"two words", b"a,b,c", b"42", b"the quick brown fox", b"x-1.5")
_ODD_WORDS = (b"", b" padded ", b"UPPER  lower", "na\u00efve caf\u00e9".encode())


class Style(enum.Enum):
    USUAL = enum.auto()
    EDGES = enum.auto()
    """Few different values, so that zeros and ties are common, and negative integers too."""
    # The rest are for inputs on which the model rejects those.
    SMALL = enum.auto()
    COUNTING = enum.auto()
    ONES = enum.auto()
    ZEROS = enum.auto()


def draw(
    dtype: DType,
    shape: Sequence[int],
    domain: Domain,
    style: Style,
    random: np.random.Generator,
    vocabulary: Sequence[bytes],
) -> Array:
    count = math.prod(shape)
    if dtype == STRING:
        choices = np.array(_strings(domain, style, random, vocabulary), STRING)
        return random.choice(choices, count).reshape(shape)
    if style in (Style.COUNTING, Style.ONES, Style.ZEROS):
        data = np.arange(count) if style is Style.COUNTING else np.full(count, style is Style.ONES)
        data = np.clip(data.astype(float), domain.low, domain.high)
    elif "mask" in domain.traits and shape and count:
        # As in a padded batch: a row with nothing kept gives NaN, or rounding noise alone.
        kept = random.integers(1, shape[-1] + 1, (count // shape[-1], 1))
        data = np.arange(shape[-1]) < kept
    elif domain.product and count and style is not Style.SMALL:
        data = _factors(domain.product, count, random)
    elif dtype == BOOL or is_integer(dtype) or "whole" in domain.traits:
        data = _integers(dtype, count, domain, style, random)
    else:
        data = _floats(count, domain, style, random)
        if is_complex(dtype):
            data = data + 1j * _floats(count, domain, style, random)
    if "nonzero" in domain.traits:
        data = np.where(np.abs(data) < 0.25, 1, data)
    return (np.sort(data) if "sorted" in domain.traits else data).reshape(shape).astype(dtype)


def _integers(
    dtype: DType, count: int, domain: Domain, style: Style, random: np.random.Generator
) -> Array:
    least, most = 0, 1
    if dtype != BOOL:
        import ml_dtypes

        info = ml_dtypes.iinfo(dtype if is_integer(dtype) else np.int16)
        least, most = int(info.min), int(info.max)
    usual_high = 255 if dtype == np.uint8 else 7  # bytes are mostly pixels
    low = domain.low if domain.low > -math.inf else -4 if style is Style.EDGES else 0
    high = domain.high if domain.high < math.inf else usual_high
    low = max(math.ceil(low), least)
    high = max(low, min(math.floor(high), most, low + 1 if style is Style.SMALL else most))
    if "distinct" in domain.traits and count <= high - low + 1:
        return low + random.choice(high - low + 1, count, replace=False)
    data = random.integers(low, high + 1, count)
    if style is Style.EDGES:
        ends = random.choice([low, high, min(max(0, low), high)], count)
        return np.where(random.random(count) < 0.4, ends, data)
    return data


def _floats(count: int, domain: Domain, style: Style, random: np.random.Generator) -> Array:
    data = random.uniform(0.1, 0.9, count) if style is Style.SMALL else random.normal(size=count)
    if style is Style.EDGES and "distinct" not in domain.traits:
        data = np.round(data * 2) / 2 + 0.0  # adding zero clears the sign of -0.0
    if domain.high < math.inf:
        return domain.low + np.abs(data) % 1 * (domain.high - domain.low)
    return domain.low + np.abs(data) if domain.low > -math.inf else data


def _factors(product: int, count: int, random: np.random.Generator) -> Array:
    factors = np.ones(count, np.int64)
    for prime in (2, 3, 5, 7):
        while product % prime == 0:
            factors[random.integers(count)] *= prime
            product //= prime
    factors[-1] *= product
    return factors


def _strings(
    domain: Domain, style: Style, random: np.random.Generator, vocabulary: Sequence[bytes]
) -> Sequence[bytes]:
    file = io.BytesIO()
    if "image" in domain.traits:
        from PIL import Image

        # TensorFlow's decoders each read every format, and this one has only one right answer.
        Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(file, "PNG")
        return [file.getvalue()]
    if "sound" in domain.traits:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(random.integers(-9000, 9000, 16000).astype("<i2").tobytes())
        return [file.getvalue()]
    if "record" in domain.traits or style is Style.ZEROS:
        return [b""]
    if "number" in domain.traits or style not in (Style.USUAL, Style.EDGES):
        return [b"%d" % number for number in range(-9 if style is Style.EDGES else 0, 100)]
    return [*vocabulary, *_WORDS, *(_ODD_WORDS if style is Style.EDGES else ())]
