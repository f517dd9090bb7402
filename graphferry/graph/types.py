"""What is known about a value before it is computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.graph.dtypes import DType, as_array, as_dtype, dtype_name

Dim = int | None
Shape = tuple[Dim, ...] | None
"""`None` in place of a size is a size unknown until run time; `None` alone is an unknown rank."""
STAND_INS = range(2**48 + 21, 2**49, 2**32)
"""Sizes that no tensor has. While `graph.labels` probes a type rule, they stand for open ones."""


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorType:
    dtype: DType
    shape: Shape
    dim_names: tuple[str | None, ...] | None = field(compare=False)
    """Labels of open sizes: the source's own at the inputs, and inferred by `graph.labels` after."""

    def __init__(self, dtype: Any, shape: Sequence[Dim | str] | None = None) -> None:
        sizes = names = None
        if shape is not None:
            sizes = tuple([None if d is None or isinstance(d, str) else int(d) for d in shape])
            if any(size is not None and size < 0 for size in sizes):
                raise GraphFerryError(f"shape {format_shape(sizes)} has a negative size")
            if None in sizes and any(isinstance(d, str) for d in shape):
                # Some exporters write "?" for every open size, whether equal or not.
                names = tuple(d if isinstance(d, str) and d != "?" else None for d in shape)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dim_names", names)

    @property
    def labelled_shape(self) -> tuple[Dim | str, ...] | None:
        if self.shape is None or self.dim_names is None:
            return self.shape
        return tuple(name or size for name, size in zip(self.dim_names, self.shape, strict=True))

    def __repr__(self) -> str:
        return dtype_name(self.dtype) + format_shape(self.labelled_shape)


@dataclass(frozen=True, repr=False, slots=True)
class SequenceType:
    """A list of values; at run time, a Python list, with `None` in any place not yet written."""

    element: Type
    blank: bool = False
    """Nothing has been written to it, so the first write may tell more of the elements' shape."""

    def __repr__(self) -> str:
        return f"sequence<{self.element}>"


@dataclass(frozen=True, repr=False, slots=True)
class OptionalType:
    """A value that may be absent; at run time, the value itself or `None`."""

    element: Type

    def __repr__(self) -> str:
        return f"optional<{self.element}>"


Type = TensorType | SequenceType | OptionalType


def tensor_type(type: Type) -> TensorType:
    """The type of the tensors in `type`."""
    while not isinstance(type, TensorType):
        type = type.element
    return type


def unlabelled(type: Type) -> Type:
    if isinstance(type, TensorType):
        return TensorType(type.dtype, type.shape) if type.dim_names else type
    return replace(type, element=unlabelled(type.element))


def type_of(data: Any) -> Type:
    """The exact type of an array, or the common type of a non-empty list of arrays."""
    if isinstance(data, list):
        return SequenceType(reduce(join_types, [type_of(x) for x in data if x is not None]))
    array = as_array(data)
    return TensorType(array.dtype, array.shape)


def format_shape(shape: Sequence[Dim | str] | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def static_size(shape: Sequence[Dim] | None) -> int | None:
    """The number of elements, if known."""
    if shape is None:
        return None
    if 0 in shape:
        return 0
    return None if None in shape else math.prod(size or 0 for size in shape)


def _is_open(size: Dim) -> bool:
    return size is None or (size >= STAND_INS.start and int(size) in STAND_INS)


def compatible(a: Shape, b: Shape) -> bool:
    """Whether one tensor could have both shapes."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(
        m == n or _is_open(m) or _is_open(n) for m, n in zip(a, b, strict=True)
    )


def merge_shapes(a: Shape, b: Shape) -> Shape:
    """All that is known of a tensor that has both shapes."""
    if not compatible(a, b):
        raise GraphFerryError(f"shapes {format_shape(a)} and {format_shape(b)} do not match")
    if a is None or b is None:
        return b if a is None else a
    return tuple(n if _is_open(m) and n is not None else m for m, n in zip(a, b, strict=True))


def join_shapes(a: Shape, b: Shape) -> Shape:
    """What is known of a tensor that has one shape or the other."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def join_types(a: Type, b: Type) -> Type:
    """The type of a value that has one type or the other, as after a conditional."""
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.dtype == b.dtype:
            return TensorType(a.dtype, join_shapes(a.shape, b.shape))
    elif isinstance(a, SequenceType) and isinstance(b, SequenceType):
        element = join_types(a.element, b.element)
        if a.blank != b.blank:
            return b if a.blank else a
        return SequenceType(element, a.blank)
    elif isinstance(a, OptionalType) or isinstance(b, OptionalType):
        inner = [t.element if isinstance(t, OptionalType) else t for t in (a, b)]
        return OptionalType(join_types(*inner))
    raise GraphFerryError(f"types {a} and {b} do not match")


def broadcast_shapes(*shapes: Shape) -> Shape:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result: list[Dim] = []
    for axis in range(-max(map(len, known)), 0):
        sizes = {shape[axis] for shape in known if len(shape) >= -axis} - {1}
        fixed = {size for size in sizes if not _is_open(size)}
        if len(fixed) > 1:
            raise GraphFerryError(
                f"shapes {' and '.join(map(format_shape, known))} do not broadcast"
            )
        result.append(None if len(sizes) > 1 and not fixed else next(iter(fixed or sizes or {1})))
    return tuple(result)
