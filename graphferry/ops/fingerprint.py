"""FarmHash's Fingerprint64, which TensorFlow uses to put strings in buckets.

It is written here because FarmHash's Python bindings lack wheels for some of our platforms. The
function has a formula for each of several ranges of length, and NumPy computes each formula for all
the strings in its range at once. Arithmetic is on uint64, and wraps around.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphferry.graph.dtypes import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SEED = 81
_BLOCK = 64


class _Strings(NamedTuple):
    """Some of the strings in a buffer."""

    words: Array
    """The little-endian uint64 that starts at each byte of the buffer."""
    starts: Array
    lengths: Array

    def subset(self, chosen: Array) -> _Strings:
        return _Strings(self.words, self.starts[chosen], self.lengths[chosen])

    def head(self, offset: int | Array) -> Array:
        """The word at `offset` bytes into each string."""
        return self.words[np.add(self.starts, offset)]

    def tail(self, offset: int) -> Array:
        """The word at `offset` bytes before each string's end."""
        return self.head(self.lengths - offset)

    def block(self, offset: int | Array) -> Array:
        """The eight words from `offset` on, with a row for each word."""
        return self.head(offset + np.arange(0, _BLOCK, 8)[:, None])

    @property
    def sizes(self) -> Array:
        return self.lengths.astype(np.uint64)

    @property
    def multiplier(self) -> Array:
        return _K2 + 2 * self.sizes


def fingerprint64(texts: Sequence[bytes]) -> Array:
    """The fingerprint of each text, as a vector of uint64."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    # The padding lets a whole word be read at the last byte.
    buffer = b"".join([*texts, bytes(8)])
    words: Array = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
    strings = _Strings(words, np.cumsum(lengths) - lengths, lengths)
    ranges = np.searchsorted(list(_FORMULAS), lengths, side="right") - 1
    formulas, result = list(_FORMULAS.values()), np.empty(len(texts), np.uint64)
    for number in np.flatnonzero(np.bincount(ranges)):
        chosen = np.flatnonzero(ranges == number)
        result[chosen] = formulas[number](strings.subset(chosen))
    return result


def _rotate(x: Array, bits: int) -> Array:
    return (x >> bits) | (x << (64 - bits))


def _shift_mix(x: Array) -> Array:
    return x ^ (x >> 47)


def _combine(u: Array, v: Array, multiplier: Array) -> Array:
    return _shift_mix((v ^ _shift_mix((u ^ v) * multiplier)) * multiplier) * multiplier


def _empty(s: _Strings) -> Array:
    return np.full(len(s.lengths), _K2, np.uint64)


def _up_to_3(s: _Strings) -> Array:
    first, middle, last = s.head(0) & 0xFF, s.head(s.lengths // 2) & 0xFF, s.tail(1) & 0xFF
    return _shift_mix((first + (middle << 8)) * _K2 ^ (s.sizes + (last << 2)) * _K0) * _K2


def _up_to_7(s: _Strings) -> Array:
    first, last = s.head(0) & 0xFFFFFFFF, s.tail(4) & 0xFFFFFFFF
    return _combine(s.sizes + (first << 3), last, s.multiplier)


def _up_to_16(s: _Strings) -> Array:
    first, last, multiplier = s.head(0) + _K2, s.tail(8), s.multiplier
    u, v = _rotate(last, 37) * multiplier + first, (_rotate(first, 25) + last) * multiplier
    return _combine(u, v, multiplier)


def _fold(a: Array, b: Array, c: Array, d: Array, salt: int | Array) -> tuple[Array, Array]:
    """Four words as two."""
    return _rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + salt, 18) + c


def _fold_ends(s: _Strings, first: Array) -> tuple[Array, Array]:
    return _fold(first, s.head(8), s.tail(8) * s.multiplier, s.tail(16) * _K2, _K2)


def _up_to_32(s: _Strings) -> Array:
    return _combine(*_fold_ends(s, s.head(0) * _K1), s.multiplier)


def _up_to_64(s: _Strings) -> Array:
    first, multiplier = s.head(0) * _K2, s.multiplier
    u, v = _fold_ends(s, first)
    c, d = (u + s.tail(32)) * multiplier, (_combine(u, v, multiplier) + s.tail(24)) * multiplier
    return _combine(*_fold(s.head(16) * multiplier, s.head(24), c, d, first), multiplier)


def _absorb_half(words: Array, a: Array, b: Array) -> tuple[Array, Array]:
    a = a + words[0]
    total = a + words[1] + words[2]
    return total + words[3], _rotate(b + a + words[3], 21) + _rotate(total, 44) + a


def _absorb(state: Array, block: Array, multiplier: int | Array, weight: int) -> list[Array]:
    """The seven words of the state after a block of 64 bytes."""
    x, y, z, v0, v1, w0, w1 = state
    x = _rotate(x + y + v0 + block[1], 37) * multiplier ^ w1 * weight
    y = _rotate(y + v1 + block[6], 42) * multiplier + v0 * weight + block[5]
    z = _rotate(z + w0, 33) * multiplier
    v = _absorb_half(block[:4], v1 * multiplier, x + w0)
    return [z, y, x, *v, *_absorb_half(block[4:], z + w1, y + block[2])]


def _longer(s: _Strings) -> Array:
    # With the longest first, the strings that still have a block to absorb are always a prefix.
    order = np.argsort(-s.lengths)
    s = s.subset(order)
    state = np.zeros((7, len(order)), np.uint64)
    state[0] = s.head(0) + _SEED * _K2 % 2**64
    state[1] = (_SEED * _K1 + 113) % 2**64
    state[2] = _shift_mix(state[1] * _K2 + 113) * _K2
    offsets = np.arange(0, s.lengths[0] - _BLOCK, _BLOCK)
    for offset, count in zip(offsets, np.searchsorted(-s.lengths, -offsets - _BLOCK), strict=True):
        block = _Strings(s.words, s.starts[:count], s.lengths[:count]).block(offset)
        state[:, :count] = _absorb(state[:, :count], block, _K1, 1)

    # The last 64 bytes, which may overlap the block before them, are absorbed differently.
    multiplier = _K1 + ((state[2] & 0xFF) << 1)
    state[5] += (s.sizes - 1) % _BLOCK
    state[3] += state[5]
    state[5] += state[3]
    x, y, z, v0, v1, w0, w1 = _absorb(state, s.block(s.lengths - _BLOCK), multiplier, 9)
    u = _combine(v0, w0, multiplier) + _shift_mix(y) * _K0 + z
    return _combine(u, _combine(v1, w1, multiplier) + x, multiplier)[np.argsort(order)]


_FORMULAS = {
    0: _empty,
    1: _up_to_3,
    4: _up_to_7,
    8: _up_to_16,
    17: _up_to_32,
    33: _up_to_64,
    65: _longer,
}
"""By the shortest length that each takes."""
