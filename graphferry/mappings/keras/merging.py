"""The Keras layers that merge several tensors, and their masks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from string import ascii_lowercase

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, is_float
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.normalization import unit_norm
from graphferry.mappings.keras.site import Masked, Site
from graphferry.ops.rules import normalize_axis

_ANY_INPUT_UNMASKS = (3, 4)
"""Before this version, a place is masked in the result if it is in any input."""

_OPS = {
    "Add": ops.add,
    "Average": ops.add,
    "Subtract": ops.subtract,
    "Multiply": ops.multiply,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
}


def _operands(xs: Value | Sequence[Value], site: Site) -> list[Value]:
    """Keras 3 promotes integers that meet floats."""
    if not (xs := [xs] if isinstance(xs, Value) else list(xs)):
        raise GraphFerryError("it has no inputs")
    return [site.cast(x) for x in xs] if any(is_float(x.dtype) for x in xs) else xs


def _masks(xs: Sequence[Value], site: Site) -> list[Value | None]:
    masks = [None if mask is None else ops.cast(mask, BOOL) for mask in site.masks]
    return masks if len(masks) == len(xs) else [None] * len(xs)


@keras_layer(*_OPS)
def merge(inputs: Value | Sequence[Value], *, site: Site) -> Masked:
    xs, kind = _operands(inputs, site), site.layer.op
    masks = _masks(xs, site)
    present = [mask for mask in masks if mask is not None]
    if site.version < _ANY_INPUT_UNMASKS:
        mask = reduce(ops.boolean_and, present) if present else None
    else:
        mask = reduce(ops.boolean_or, present) if len(present) == len(xs) else None
    if len(ranks := {x.rank for x in xs}) > 1 and None not in ranks:
        rank = max(x.ndim for x in xs)
        xs = [ops.expand_dims(x, range(1, 1 + rank - x.ndim)) if x.ndim < rank else x for x in xs]
    if (
        site.version >= _ANY_INPUT_UNMASKS
        and present
        and kind in ("Multiply", "Maximum", "Minimum")
    ):
        return Masked(_merged_where_present(xs, masks, kind), mask)
    y = reduce(_OPS[kind], xs)
    return Masked(site.cast(y) / len(xs) if kind == "Average" else y, mask)


def _merged_where_present(xs: list[Value], masks: list[Value | None], kind: str) -> Value:
    """An input has no say where it is masked."""
    y, seen = xs[0], None if masks[0] is None else masks[0][..., None]
    for x, mask in zip(xs[1:], masks[1:], strict=True):
        merged = _OPS[kind](y, x)
        if mask is not None:
            merged = ops.select(mask[..., None], merged, y)
        if seen is not None:
            alone = x if mask is None else ops.select(mask[..., None], x, y)
            merged = ops.select(seen, merged, alone)
        y, seen = merged, None if mask is None or seen is None else seen | mask[..., None]
    return ops.select(seen, y, 0) if kind == "Multiply" and seen is not None else y


@keras_layer("Concatenate")
def concatenate(inputs: Value | Sequence[Value], *, axis: int, site: Site) -> Masked:
    xs = _operands(inputs, site)
    y, masks = ops.concat(*xs, axis=axis), _masks(xs, site)
    if all(mask is None for mask in masks):
        return Masked(y, None)
    flags, combined = [], ops.reduce_all if site.version < _ANY_INPUT_UNMASKS else ops.reduce_any
    for x, mask in zip(xs, masks, strict=True):
        flag = ops.constant(True) if mask is None else mask
        flag = flag if flag.ndim == x.ndim else flag[..., None]
        flag = combined(flag, -1, keepdims=True)
        flags.append(ops.broadcast_to(flag, ops.concat(ops.shape_of(x)[:-1], ops.integers([1]))))
    joined = ops.concat(*flags, axis=axis)
    return Masked(y, combined(joined, -1))


@keras_layer("Dot")
def dot(
    xs: tuple[Value, Value], *, axes: int | tuple[int, int], normalize: bool, site: Site
) -> Value:
    pair = (axes, axes) if isinstance(axes, int) else axes
    operands, labels, letters = [], [], iter(ascii_lowercase[2:])
    for x, axis in zip(_operands(xs, site), pair, strict=True):
        if (axis := normalize_axis(axis, x.ndim)) == 0 or x.ndim > 12:
            raise GraphFerryError(f"it cannot multiply along axis {axis} of {x.type}")
        # The least norms are those of tf.nn.l2_normalize, and of Keras 3's epsilon.
        operands.append(unit_norm(x, axis, 1e-7 if site.is_keras3 else 1e-6) if normalize else x)
        labels.append("a" + "".join("b" if n == axis else next(letters) for n in range(1, x.ndim)))
    kept = "a" + "".join(label[1:] for label in labels).replace("b", "")
    y = ops.einsum(*operands, equation=f"{','.join(labels)}->{kept}")
    return y[:, None] if y.ndim == 1 else y
