"""The operators with which TFLite's first text models made their features."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, INT32, INT64, STRING, as_dtype
from graphferry.mappings import tflite_op
from graphferry.mappings.table import choice
from graphferry.mappings.tflite.borrowed import tensorflow_mapping

_BYTES = np.array([bytes([code]) for code in range(256)], STRING)
_SPACE = " \t\n\v\f\r"
_LONGEST_GRAM, _MOST_SHAPES = 16, 4096


def _raw_bytes(x: Value) -> Value:
    """For each row of `x`, the string of its bytes."""
    codes = ops.reshape(ops.bitcast(x, as_dtype("uint8")), [ops.size_of(x, 0), -1])
    return ops.reduce_join(ops.gather(ops.constant(_BYTES), ops.cast(codes, INT32)))


@tflite_op("LSH_PROJECTION", limits="The input must be numbers.")
def lsh_projection(seeds: Value, x: Value, weights: Value | None = None, *, type: str) -> Value:
    """Each seed gives a bit: the sign of the weighted sum of its hashes of the rows of `x`."""
    is_dense = choice(type, {"SPARSE": False, "DENSE": True}, "type")
    if x.dtype == STRING:
        raise GraphFerryError("strings are not supported")
    prefixes, rows = _raw_bytes(ops.flatten(seeds)), _raw_bytes(x)
    shape = [ops.size_of(prefixes), ops.size_of(rows)]
    pairs = ops.stack([ops.broadcast_to(part, shape) for part in (prefixes[:, None], rows)], -1)
    hashes = ops.cast(ops.bitcast(ops.string_fingerprint(ops.reduce_join(pairs)), INT64), FLOAT64)
    scores = ops.reduce_sum(hashes if weights is None else hashes * ops.cast(weights, FLOAT64), 1)
    bits = ops.cast(scores > 0, INT64)
    if is_dense:
        return ops.cast(bits, INT32)
    count, width = ops.shape_of(ops.ensure_rank(seeds, 2))
    places = ops.left_shift(ops.reshape(bits, [count, width]), width - 1 - ops.arange(0, width, 1))
    return ops.cast(
        ops.reduce_sum(places, 1) + ops.left_shift(ops.arange(0, count, 1), width), INT32
    )


def _gram_shapes(first: tuple[int, ...], size: int, skip: int) -> Iterator[tuple[int, ...]]:
    """The offsets of the words of each gram that begins with `first`. Longer ones come earlier."""
    for step in range(1, skip + 2) if len(first) < size else ():
        yield from _gram_shapes((*first, first[-1] + step), size, skip)
    yield first


@tflite_op("SKIP_GRAM", limits="A sentence must not begin with white space.")
def skip_gram(
    text: Value, *, ngram_size: int, max_skip_size: int, include_all_ngrams: bool
) -> Value:
    is_valid = 1 <= ngram_size <= _LONGEST_GRAM and max_skip_size >= 0
    if not is_valid or (max_skip_size + 1) ** (ngram_size - 1) > _MOST_SHAPES:
        raise GraphFerryError(f"grams of {ngram_size}, skipping {max_skip_size}, are not supported")
    text = ops.flatten(text)[:1]
    # LiteRT would then lose the first word, or keep the space in it.
    is_indented = ops.regex_full_match(text, pattern=f"(?s)[{_SPACE}].*")
    ops.check(~is_indented, message="the sentence begins with white space")
    split = tensorflow_mapping("StringSplit")
    words = split.apply([text, ops.constant(_SPACE)], {"skip_empty": True})[1]
    count, shapes = ops.size_of(words), _gram_shapes((0,), ngram_size, max_skip_size)
    starts, grams, fit = ops.arange(0, count, 1)[:, None], [], []
    for shape in (s for s in shapes if include_all_ngrams or len(s) == ngram_size):
        places = starts + np.array(shape, INT64)
        chosen = ops.gather(words, ops.minimum(places, count - 1))
        grams.append(ops.reduce_join(chosen, separator=" "))
        fit.append((places[:, -1] < count) & (count >= ngram_size))
    return ops.compress_rows(*(ops.flatten(ops.stack(parts, 1)) for parts in (fit, grams)))[0]
