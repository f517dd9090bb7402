"""For targets without complex arithmetic: a complex tensor is computed as its two real parts.

Each complex result is rebuilt as a `complex` node, which its readers look through. Those nodes
fall away as dead, unless an op that is not handled here reads one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import Inexpressible
from graphferry.graph import (
    Graph,
    Node,
    Op,
    TensorType,
    Value,
    inline,
    primitive,
    rewrite,
    subgraph,
)
from graphferry.graph.dtypes import BOOL, FLOAT64, Array, DType, is_complex, real_dtype

_MOST_MATRIX_POINTS = 2048


class Parts(NamedTuple):
    real: Value
    imag: Value


def split_complex(graph: Graph, fft_dtype: DType, takes_apart: bool = False) -> Graph:
    """Transforms are in `fft_dtype` or wider. Only a target that `takes_apart` can read its inputs."""
    if not any(_is_complex(x) for node in graph.walk() for x in (*node.inputs, *node.outputs)):
        return graph
    return rewrite(graph, partial(_rule, fft_dtype, takes_apart), folds_weights=True)


def _is_complex(x: Value) -> bool:
    return isinstance(x.type, TensorType) and is_complex(x.dtype)


def _rule(
    fft_dtype: DType, takes_apart: bool, node: Node, inputs: list[Value]
) -> Value | Sequence[Value] | None:
    if not any(map(_is_complex, (*inputs, *node.outputs))):
        return None
    args: list[Any] = [_parts(x, takes_apart) if _is_complex(x) else x for x in inputs]
    if any(x is None for x in args):
        return None
    if node.op is ops.fft:
        result = _fft(args[0], **node.attrs, dtype=fft_dtype)
    elif node.op in _FORMS:
        result = _FORMS[node.op](*args, **node.attrs)
    elif node.op in _LINEAR or node.op.moves:
        sides = ([x[side] if isinstance(x, Parts) else x for x in args] for side in (0, 1))
        result = Parts(*(node.op(*side, **node.attrs) for side in sides))
    elif (op := node.op).kernel is None or op is ops.rfft:
        expansion, captures = subgraph(lambda: _listed(op.expand(inputs, node.attrs)))
        return inline(expansion, captures, partial(_rule, fft_dtype, takes_apart))
    else:
        return None
    return ops.complex_from_parts(*result) if isinstance(result, Parts) else result


def _listed(result: Value | tuple[Value, ...]) -> list[Value]:
    return list(result) if isinstance(result, tuple) else [result]


def _parts(x: Value, takes_apart: bool) -> Parts | None:
    if x.is_constant:
        return Parts(ops.constant(x.known.real.copy()), ops.constant(x.known.imag.copy()))
    if (joined := x.made_by(ops.complex_from_parts)) is None:
        return Parts(ops.real(x), ops.imag(x)) if takes_apart else None
    real, imag = map(ops.widened, joined.inputs)
    if real.shape != imag.shape or real.shape is None or None in real.shape:
        real = ops.broadcast_to(real, ops.shape_of(imag))
        imag = ops.broadcast_to(imag, ops.shape_of(real))
    return Parts(real, imag)


def _cast(z: Parts | Value, dtype: DType) -> Parts | Value:
    real, imag = z if isinstance(z, Parts) else (z, ops.zeros_like(z))
    if is_complex(dtype):
        return Parts(ops.cast(real, real_dtype(dtype)), ops.cast(imag, real_dtype(dtype)))
    return ops.cast(real, BOOL) | ops.cast(imag, BOOL) if dtype == BOOL else ops.cast(real, dtype)


def _magnitude(z: Parts) -> Value:
    """Scaled by the larger part, so that no square overflows."""
    a, b = abs(z.real), abs(z.imag)
    large, small = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.select(ops.equal(large, small), 1, small / large)
    return ops.select(ops.is_inf(a) | ops.is_inf(b), float("inf"), large * ops.sqrt(1 + ratio**2))


def _product(times: Callable[[Value, Value], Value]) -> Callable[[Parts, Parts], Parts]:
    return lambda a, b: Parts(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )


def _quotient(a: Parts, b: Parts) -> Parts:
    size = _magnitude(b)
    turned = _product(ops.multiply)(a, Parts(b.real / size, -b.imag / size))
    return Parts(
        *(ops.select(ops.equal(size, 0), *pair) / size for pair in zip(a, turned, strict=True))
    )


def _fft(z: Parts, axes: Sequence[int], inverse: bool, dtype: DType) -> Parts:
    if inverse:
        # Swapping the parts inverts. onnxruntime's own inverse rounds its scale to float32.
        imag, real = _fft(Parts(z.imag, z.real), axes, False, dtype)
        points = ops.cast(math.prod(ops.size_of(real, axis) for axis in axes), real.dtype)
        return Parts(real / points, imag / points)
    pairs = ops.cast(ops.stack(list(z), -1), np.promote_types(dtype, z.real.dtype))
    for axis in (axis % z.real.ndim for axis in axes):
        pairs = ops.move_axis(_transformed(ops.move_axis(pairs, axis, -2)), -2, axis)
    return Parts(*(ops.cast(pairs[..., side], z.real.dtype) for side in (0, 1)))


@primitive("dft", is_registered=False, types=lambda rows: rows.type)
def dft(rows: Array, /) -> Array:
    """The transform of [rows, points, 2]. With a kernel, it is decomposed only if that is needed."""
    spectra = np.fft.fft(rows[..., 0] + 1j * rows[..., 1])
    return np.stack([spectra.real, spectra.imag], -1).astype(rows.dtype)


@dft.define_decomposition
def _by_matrix(rows: Value, /) -> Value:
    """The form for targets that lack an operator."""
    points = ops.size_of(rows, 1)
    if (rows.dims[1] or 0) > _MOST_MATRIX_POINTS:
        raise Inexpressible(
            f"over more than {_MOST_MATRIX_POINTS} points, it takes the target's own transform"
        )
    steps = ops.arange(0, points, 1)
    precise = FLOAT64 if points.is_constant else rows.dtype
    angles = ops.cast(steps, precise) * (2 * math.pi / ops.cast(points, precise))
    turns = steps[:, None] * steps % points
    cos, sin = (
        ops.gather(ops.cast(wave(angles), rows.dtype), turns) for wave in (ops.cos, ops.sin)
    )
    real, imag = rows[..., 0], rows[..., 1]
    return ops.stack([real @ cos + imag @ sin, imag @ cos - real @ sin], -1)


def _transformed(pairs: Value) -> Value:
    """Of [..., points, 2]."""

    def run() -> list[Value]:
        rows = ops.reshape(pairs, [-1, ops.size_of(pairs, -2), 2])
        spectra = dft(rows)
        return [ops.ensure_shape(ops.reshape(spectra, ops.shape_of(pairs)), pairs.shape)]

    has_work = (ops.size_of(pairs) > 0) & (ops.size_of(pairs, -2) > 1)
    return ops.cond(has_work, run, lambda: [pairs])[0]


_LINEAR = (ops.add, ops.subtract, ops.neg, ops.select, ops.reduce_sum, ops.reduce_mean, ops.cumsum)
"""Like the ops that only move elements, these treat each part alone."""
_FORMS: dict[Op, Callable[..., Any]] = {
    ops.cast: _cast,
    ops.imag: lambda z: z.imag,
    ops.shape_of: lambda z: ops.shape_of(z.real),
    ops.abs: _magnitude,
    ops.multiply: _product(ops.multiply),
    ops.matmul: _product(ops.matmul),
    ops.divide: _quotient,
    ops.exp: lambda z: Parts(*(ops.exp(z.real) * wave(z.imag) for wave in (ops.cos, ops.sin))),
}
