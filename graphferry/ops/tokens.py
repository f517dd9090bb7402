"""The text ops behind scikit-learn's vectorisers: finding tokens by pattern, and MurmurHash3."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, STRING, Array, as_array
from graphferry.ops.rules import DISCRETE, ints, require, sample
from graphferry.ops.strings import _compiled, _pieces

_UINT32 = np.dtype(np.uint32)


def _token_types(
    x: Value, patterns: Sequence[str], separators: bool, min_length: int
) -> tuple[TensorType, TensorType]:
    require(x, "s")
    if min_length < 1:
        raise GraphFerryError(f"the least length of a token must be positive, got {min_length}")
    for pattern in patterns:
        _compiled(pattern, longest=True)
    return TensorType(STRING, (None,)), TensorType(INT64, x.shape)


def _next_character(text: bytes, at: int) -> int:
    at += 1
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at += 1
    return at


def _length(text: bytes) -> int:
    try:
        return len(text.decode())
    except UnicodeDecodeError:
        raise GraphFerryError(f"{text!r:.60} is not valid UTF-8") from None


def _matches(regex: Any, text: bytes, min_length: int) -> Iterator[bytes]:
    at = 0
    while at < len(text) and (match := regex.search(text, at)):
        start, at = match.span()
        if _length(text[start:at]) >= min_length:
            yield text[start:at]
        else:
            at = _next_character(text, start)


def _between_matches(regex: Any, text: bytes, min_length: int) -> Iterator[bytes]:
    at = 0
    while at < len(text):
        match = regex.search(text, at)
        start, end = match.span() if match else (len(text), len(text))
        if _length(text[at:start]) >= min_length:
            yield text[at:start]
        at = end if end > start else _next_character(text, start)


@primitive(
    "regex_tokenize",
    types=_token_types,
    grad=DISCRETE,
    samples=lambda: [
        sample(as_array([["a bc, Éa", ""]]), patterns=(r"\pL+",), min_length=2),
        sample(as_array(["a bc, Éa"]), patterns=(",", " "), separators=True),
    ],
)
def regex_tokenize(
    x: Array, /, patterns: Sequence[str], separators: bool = False, min_length: int = 1
) -> tuple[Array, Array]:
    """All the tokens of UTF-8 strings in one vector, and how many each string gave.

    Each RE2 pattern in turn divides the tokens so far into its leftmost longest matches or, with
    `separators`, into what lies between them. A token has at least `min_length` characters.
    """
    divide = _between_matches if separators else _matches
    rows = [[text] if _length(text) else [] for text in x.flat]
    for pattern in patterns:
        regex = _compiled(pattern, longest=True)
        rows = [[t for text in row for t in divide(regex, text, min_length)] for row in rows]
    return _pieces(rows, x)


def _hash_types(x: Value, seed: int) -> TensorType:
    require(x, "sif")
    return TensorType(_UINT32, x.shape)


def _hash_rows(rows: Array, seed: int) -> Array:
    """The hash of each row of a matrix of bytes."""

    def rotated(words: Array, bits: int) -> Array:
        return words << bits | words >> (32 - bits)

    count, length = rows.shape
    words = np.pad(rows, [(0, 0), (0, 4 - length % 4)]).view("<u4")
    *blocks, tail = rotated(words.T * 0xCC9E2D51, 15) * 0x1B873593
    state = np.full(count, seed % 2**32, _UINT32)
    for block in blocks:
        state = rotated(state ^ block, 13) * 5 + 0xE6546B64
    state ^= tail ^ length
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


@primitive(
    "murmur_hash3",
    types=_hash_types,
    grad=DISCRETE,
    samples=lambda: [sample(as_array(["", "a", "Été 12"]), seed=3), sample(ints(2, 3))],
    elementwise=True,
    discontinuous=True,
    depends_on_width=True,
)
def murmur_hash3(x: Array, /, seed: int = 0) -> Array:
    """The 32-bit MurmurHash3 of each string, or of each number's little-endian bytes."""
    items = x.ravel()
    if x.dtype != STRING:
        return _hash_rows(items.view(np.uint8).reshape(-1, x.itemsize), seed).reshape(x.shape)
    lengths, hashes = np.fromiter(map(len, items), INT64, x.size), np.empty(x.size, _UINT32)
    for length in np.unique(lengths).tolist():
        chosen = np.flatnonzero(lengths == length)
        content = np.frombuffer(b"".join(items[chosen]), np.uint8)
        hashes[chosen] = _hash_rows(content.reshape(len(chosen), length), seed)
    return hashes.reshape(x.shape)
