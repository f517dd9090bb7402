"""Drawing the contents of one input."""

from __future__ import annotations

import base64
import enum
import io
import math
import wave
from collections.abc import Sequence

import numpy as np

from graphferry.graph import Graph, TensorType
from graphferry.graph.dtypes import (
    BOOL,
    STRING,
    Array,
    DType,
    is_complex,
    is_inexact,
    is_integer,
)
from graphferry.parity.inputs.domains import Domain
from graphferry.parity.inputs.records import with_features

_WORDS = (b"the", b"Ferry", b"two words", b"a,b,c", b"42", b"the quick brown fox", b"x-1.5")
_ODD_WORDS = (b"", b" padded ", b"UPPER  lower", "na\u00efve caf\u00e9".encode())


class Style(enum.Enum):
    USUAL = enum.auto()
    EDGES = enum.auto()
    """Few different values, so that zeros and ties are common, and negative integers too."""
    OFFSETS = enum.auto()
    """Of unit scale like the usual values, but no two channels or regions are alike."""
    PIXELS = enum.auto()
    TINY = enum.auto()
    LARGE = enum.auto()
    FAIRLY_LARGE = enum.auto()
    """For a model that overflows on large values."""
    # The rest are for inputs on which the model rejects those.
    SMALL = enum.auto()
    COUNTING = enum.auto()
    ONES = enum.auto()
    ZEROS = enum.auto()


_SCALES = {
    Style.OFFSETS: (1.0,),
    Style.TINY: (1e-3, 1e-2, 1e-4, 1e-5),
    Style.LARGE: (30.0, 10.0, 100.0),
    Style.FAIRLY_LARGE: (4.0,),
}
"""What the rows of a float input are multiplied by, in turn."""
_PLAIN = (Style.SMALL, Style.COUNTING, Style.ONES, Style.ZEROS)


def follows(style: Style, dtype: DType, shape: Sequence[int], domain: Domain) -> bool:
    """Whether an input takes the scale of `style`. Indices, sizes and masks do not."""
    if domain.features:
        return any(follows(style, f.values.dtype, (1, 1), of) for f, of in domain.features)
    if is_integer(dtype):
        # A scalar or vector of integers is often a size, even where no node has shown it.
        return style in (Style.PIXELS, Style.LARGE) and len(shape) > 1 and domain == Domain()
    is_bounded = domain.high < math.inf or "whole" in domain.traits
    return is_inexact(dtype) and not is_bounded


def vocabulary_of(graph: Graph) -> list[bytes]:
    """Some words from each of the graph's string constants."""
    constants = (c for c in graph.constants() if isinstance(c.type, TensorType))
    lists = (c.known.ravel() for c in constants if c.dtype == STRING)
    return [word for words in lists for word in words[:: words.size // 32 + 1] if _is_word(word)]


def _is_word(text: bytes) -> bool:
    """ONNX's runtimes take only text."""
    return 0 < len(text) < 40 and text.decode(errors="ignore").encode() == text


def draw(
    dtype: DType,
    shape: Sequence[int],
    domain: Domain,
    style: Style,
    random: np.random.Generator,
    vocabulary: Sequence[bytes],
) -> Array:
    count = math.prod(shape)
    if domain.features and style is not Style.ZEROS:
        return _records(shape, domain, style, random, vocabulary)
    if dtype == STRING:
        choices = np.array(_strings(domain, style, random, vocabulary), STRING)
        if "base64" in domain.traits:
            choices = np.array([base64.urlsafe_b64encode(text) for text in choices], STRING)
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
    elif style in (*_SCALES, Style.PIXELS) and follows(style, dtype, shape, domain):
        data = _scaled(dtype, shape, domain, style, random).ravel()
    elif dtype == BOOL or is_integer(dtype) or "whole" in domain.traits:
        data = _integers(dtype, count, domain, style, random)
    else:
        data = _floats(count, domain, style, random)
        if is_complex(dtype):
            data = data + 1j * _floats(count, domain, style, random)
    if "nonzero" in domain.traits:
        data = np.where(np.abs(data) < 0.25, 1, data)
    return (np.sort(data) if "sorted" in domain.traits else data).reshape(shape).astype(dtype)


def offset_noise(shape: Sequence[int], random: np.random.Generator) -> Array:
    """Noise of unit scale, plus an offset for each place along each axis.

    Pooling averages plain noise to the same value in every channel and region, so that swapping
    them changes nothing. Any short axis may hold channels, and gets offsets that are far apart.
    """
    data = 0.6 * random.normal(size=shape)
    for axis, size in enumerate(shape):
        if size < 2:
            continue
        if size <= 4:
            offsets = random.permutation(
                np.linspace(-0.8, 0.8, size) + random.uniform(-0.1, 0.1, size)
            )
        else:
            phases = np.linspace(0, random.uniform(3, 12), size) + random.uniform(0, 2 * np.pi)
            offsets = 0.5 * np.sin(phases) + 0.25 * random.normal(size=size)
        data += offsets.reshape(size, *[1] * (len(shape) - axis - 1))
    return np.asarray(data)


def margins(thresholds: Array, dtype: DType, random: np.random.Generator) -> Array:
    """Distances from `thresholds`: mostly small, yet well beyond the rounding of `dtype`."""
    import ml_dtypes

    shares = random.choice([1e-3, 1e-3, 0.03, 0.5], thresholds.shape)
    scale = np.where(abs(thresholds) < 1e-12, 1, abs(thresholds))
    return np.asarray(scale * np.maximum(shares, 8 * float(ml_dtypes.finfo(dtype).eps)))


def beside(thresholds: Array, random: np.random.Generator, exactly: bool) -> Array:
    """A value on either side of each threshold; with `exactly`, on it or on the next float."""
    dtype, sides = (
        thresholds.dtype,
        random.choice([-1, 0, 0, 1] if exactly else [-1, 1], thresholds.shape),
    )
    if is_integer(dtype):
        return np.asarray(thresholds + random.integers(-1, 2, thresholds.shape).astype(dtype))
    centres = thresholds.astype(float)
    if not exactly:
        return np.asarray(centres + sides * margins(centres, dtype, random)).astype(dtype)
    # Next to zero are the subnormal numbers, which some runtimes take for zero.
    gaps = np.where(centres == 0, 0, np.spacing(abs(thresholds)).astype(float))
    return np.asarray(centres + sides * gaps).astype(dtype)


def _scaled(
    dtype: DType, shape: Sequence[int], domain: Domain, style: Style, random: np.random.Generator
) -> Array:
    import ml_dtypes

    data = offset_noise(shape, random)
    if style is Style.PIXELS:
        data = np.clip(np.rint(128 + 56 * data), 0, 255)
    else:
        rows = (*shape[:1], *[1] * (len(shape) - 1))
        data = data * np.resize(_SCALES[style], rows)
    if is_integer(dtype):
        info = ml_dtypes.iinfo(dtype)
        return np.clip(np.rint(data if info.min else abs(data)), info.min, info.max)
    if is_complex(dtype):
        data = data * np.exp(2j * np.pi * random.random(shape))
    return np.asarray(domain.low + np.abs(data) if domain.low > -math.inf else data)


def _records(
    shape: Sequence[int],
    domain: Domain,
    style: Style,
    random: np.random.Generator,
    vocabulary: Sequence[bytes],
) -> Array:
    """Lists in one record are equally long, since one may hold the weights of another."""
    count, has_gaps = math.prod(shape), style is Style.EDGES
    lengths = np.ones(count, int) if style in _PLAIN else random.integers(1, 4, count)
    if has_gaps:
        lengths[1::3] = 0
    columns = {}
    for feature, of in domain.features:
        counts = feature.size * (np.ones(count, int) if feature.is_fixed else lengths)
        if has_gaps and not feature.is_required:
            counts[lengths == 0] = -1
        total = int(np.maximum(counts, 0).sum())
        values = draw(feature.values.dtype, (total, 1), of, style, random, vocabulary)
        columns[feature.key] = values.ravel(), counts
    return with_features(np.full(shape, b"", STRING), columns)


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
    if domain.texts:
        return domain.texts
    file = io.BytesIO()
    if "image" in domain.traits:
        from PIL import Image

        # Most of TensorFlow's decoders read every format, and a PNG has only one right answer.
        pixels = _scaled(np.dtype("uint8"), (48, 64, 3), Domain(), Style.PIXELS, random)
        Image.fromarray(pixels.astype(np.uint8)).save(
            file, "JPEG" if "jpeg" in domain.traits else "PNG"
        )
        return [file.getvalue()]
    if "sound" in domain.traits:
        peak = {Style.EDGES: 30, Style.OFFSETS: 2**15}.get(style, 9000)
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(random.integers(-peak, peak, 16000).astype("<i2").tobytes())
        return [file.getvalue()]
    if "record" in domain.traits or style is Style.ZEROS:
        return [b""]
    if "number" in domain.traits or style in _PLAIN:
        return [b"%d" % number for number in range(-9 if style is Style.EDGES else 0, 100)]
    words = np.array([*vocabulary, *_WORDS], STRING)
    lengths = random.integers(2, 9, len(words) // 2)
    sentences = [b" ".join(random.choice(words, length)) for length in lengths]
    return [*words, *sentences, *(_ODD_WORDS if style is Style.EDGES else ())]
