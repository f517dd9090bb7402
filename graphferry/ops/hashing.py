"""Hashes of strings, other than the usual `string_hash_bucket`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, as_array
from graphferry.ops.fingerprint import fingerprint64
from graphferry.ops.rules import DISCRETE, require, sample
from graphferry.ops.strings import map_elements

_MASK = 2**64 - 1
_MURMUR_MULTIPLIER, _MURMUR_SEED = 0xC6A4A7935BD1E995, 0xDECAFCAFFE
_SIP_START = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


def _hash(name: str, result: str, **attrs: Any) -> Callable[..., Any]:
    def types(x: Value, buckets: int = 1, key: Sequence[int] = (0, 0)) -> TensorType:
        require(x, "s")
        if not 0 < buckets < 2**63:
            raise GraphFerryError(f"the number of buckets must be a positive int64, got {buckets}")
        if len(key) != 2:
            raise GraphFerryError(f"the key must be two integers, got {len(key)}")
        return TensorType(result, x.shape)

    return primitive(
        name,
        types=types,
        grad=DISCRETE,
        samples=lambda: [sample(as_array([["", "a"], ["eight ch", "more than 8"]]), **attrs)],
        elementwise=True,
    )


def _words(data: bytes) -> tuple[tuple[int, ...], int]:
    """The whole little-endian words of `data`, and the bytes after them as one more."""
    count = len(data) // 8
    return struct.unpack_from(f"<{count}Q", data), int.from_bytes(data[8 * count :], "little")


@_hash("string_fingerprint", "uint64")
def string_fingerprint(x: Array, /) -> Array:
    """FarmHash's Fingerprint64."""
    return fingerprint64(x.ravel().tolist()).reshape(x.shape)


@_hash("murmur_hash_bucket", "int64", buckets=1000)
def murmur_hash_bucket(x: Array, /, buckets: int) -> Array:
    """MurmurHash64A with TensorFlow's seed, modulo `buckets`."""

    def times(word: int) -> int:
        return word * _MURMUR_MULTIPLIER & _MASK

    def mixed(word: int) -> int:
        return word ^ word >> 47

    def bucket(data: bytes) -> int:
        words, rest = _words(data)
        state = _MURMUR_SEED ^ times(len(data))
        for word in words:
            state = times(state ^ times(mixed(times(word))))
        if len(data) % 8:
            state = times(state ^ rest)
        return mixed(times(mixed(state))) % buckets

    return map_elements(bucket, x, INT64)


def _sip_rounds(state: list[int], count: int) -> None:
    # Each step adds one word to another, rotates and mixes the first, and may rotate the sum.
    steps = (0, 1, 13, 32), (2, 3, 16, 0), (0, 3, 21, 0), (2, 1, 17, 32)
    for a, b, turn, total_turn in steps * count:
        total = state[a] + state[b] & _MASK
        state[b] = (state[b] << turn & _MASK | state[b] >> 64 - turn) ^ total
        state[a] = total << total_turn & _MASK | total >> 64 - total_turn


@_hash("sip_hash_bucket", "int64", buckets=1000, key=(1, -2))
def sip_hash_bucket(x: Array, /, buckets: int, key: Sequence[int]) -> Array:
    """SipHash-2-4 under a `key` of two 64-bit integers, modulo `buckets`."""

    def bucket(data: bytes) -> int:
        words, rest = _words(data)
        state = [start ^ key[i % 2] & _MASK for i, start in enumerate(_SIP_START)]
        for word in (*words, rest | len(data) % 256 << 56):
            state[3] ^= word
            _sip_rounds(state, 2)
            state[0] ^= word
        state[2] ^= 0xFF
        _sip_rounds(state, 4)
        return (state[0] ^ state[1] ^ state[2] ^ state[3]) % buckets

    return map_elements(bucket, x, INT64)
