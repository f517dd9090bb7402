"""Random draws, and the counter-based generators, whose bits are XLA's."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import DType, is_integer
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import Sizes, entries_of, product
from graphferry.mappings.stablehlo.site import Site
from graphferry.mappings.table import choice

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


@stablehlo_op("stablehlo.rng")
def rng(a: Value, b: Value, shape: Value, *, rng_distribution: str) -> Value:
    if choice(rng_distribution, {"UNIFORM": False, "NORMAL": True}, "rng_distribution"):
        return a + b * ops.random_normal(shape, a.dtype)
    if is_integer(a.dtype):
        return ops.random_integers(shape, a, b)
    return a + (b - a) * ops.random_uniform(shape, a.dtype)


@stablehlo_op("@cu_threefry2x32_ffi", "@hip_threefry2x32_ffi")
def threefry(key_low: Value, key_high: Value, x: Value, y: Value) -> list[Value]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on the counters `x` and `y`."""
    keys = key_low, key_high, ops.bitwise_xor(ops.bitwise_xor(key_low, key_high), _KEY_PARITY)
    x, y = x + keys[0], y + keys[1]
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            x += y
            y = ops.bitwise_xor(
                x, ops.bitwise_or(ops.left_shift(y, turn), ops.right_shift(y, 32 - turn))
            )
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + block
    return [x, y]


def _halves(word: Value) -> list[Value]:
    return [ops.cast(word, np.uint32), ops.cast(ops.right_shift(word, 32), np.uint32)]


def _joined(low: Value, high: Value) -> Value:
    return ops.bitwise_or(ops.cast(low, np.uint64), ops.left_shift(ops.cast(high, np.uint64), 32))


def _count(size: Any) -> Value:
    return ops.cast(size if isinstance(size, Value) else ops.constant(size), np.uint64)


def _threefry_bits(state: Value, sizes: Sizes, is_wide: bool) -> list[Value]:
    """Each counter gives two words: one wide number, or neighbours along one axis."""
    paired = list(sizes) or [1]
    if not is_wide:
        if not all(isinstance(size, int) for size in paired):
            raise GraphFerryError(
                "the order of Threefry's bits depends on the sizes, so they must be fixed"
            )
        axis = next((at for at, n in enumerate(paired) if n % 2 == 0), paired.index(max(paired)))
        paired[axis] = (paired[axis] + 1) // 2
    counters = ops.reshape(state[1] + _count(ops.arange(0, product(paired), 1)), paired)
    words = threefry(*_halves(state[0]), *_halves(counters))
    if is_wide:
        bits = _joined(*words)
    else:
        bits = ops.reshape(
            ops.stack(words, axis + 1), [*paired[:axis], 2 * paired[axis], *paired[axis + 1 :]]
        )
        bits = ops.slice_axis(bits, axis, 0, sizes[axis] if sizes else 1)
    return [
        ops.stack([state[0], state[1] + _count(product(paired))]),
        ops.reshape(bits, list(sizes)),
    ]


def _philox_bits(state: Value, sizes: Sizes, is_wide: bool) -> list[Value]:
    """Each counter gives four words. A state of two numbers lends its key as the high half."""
    is_short, count = state.dims[0] == 2, product(sizes) * (1 + is_wide)
    low, high = state[1], state[0 if is_short else 2]
    words = ops.philox([count], state[:1], ops.stack([low, high]))
    bits, after = (
        _joined(words[0::2], words[1::2]) if is_wide else words,
        low + _count((count + 3) // 4),
    )
    following = [state[0], after, high + ops.cast(after < low, np.uint64)]
    return [ops.stack(following[: 3 - is_short]), ops.reshape(bits, list(sizes))]


def random_bits(state: Value, sizes: Sizes, dtype: DType, algorithm: str) -> list[Value]:
    """The next state, and the bits. Narrow numbers each take a whole word of 32 bits."""
    generators = {"THREE_FRY": _threefry_bits, "PHILOX": _philox_bits, "DEFAULT": _philox_bits}
    generate = choice(algorithm, generators, "rng_algorithm")
    if state.dtype != np.uint64 or state.shape not in ((2,), (3,)):
        raise GraphFerryError(f"the state must be 2 or 3 of uint64, but is {state.type}")
    state, bits = generate(state, sizes, dtype.itemsize == 8)
    return [state, ops.bitcast(ops.cast(bits, f"u{dtype.itemsize}"), dtype)]


@stablehlo_op(
    "stablehlo.rng_bit_generator",
    "@stablehlo.dynamic_rng_bit_generator",
    limits="THREE_FRY needs fixed sizes, unless its numbers have 64 bits.",
)
def rng_bit_generator(
    state: Value, shape: Value | None = None, *, rng_algorithm: str, site: Site
) -> list[Value]:
    type = site.result(1)
    if shape is None and (type.shape is None or None in type.shape):
        raise GraphFerryError(f"its result must have fixed sizes, but is {type}")
    sizes = list(type.shape or ()) if shape is None else entries_of(shape)
    return random_bits(state, sizes, type.dtype, rng_algorithm)
