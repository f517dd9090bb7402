"""Values that may be absent."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import (
    NoGradient,
    OptionalType,
    SequenceType,
    Shape,
    TensorType,
    Value,
    constant,
    primitive,
)
from graphferry.graph.dtypes import BOOL, Array, DType
from graphferry.graph.traits import EXACT
from graphferry.ops.rules import DISCRETE, floats, sample

_UNDIFFERENTIATED = NoGradient("optional values are not differentiated")


def _empty_types(dtype: DType, shape: Shape, sequence: bool) -> OptionalType:
    tensor = TensorType(dtype, shape)
    return OptionalType(SequenceType(tensor) if sequence else tensor)


@primitive(
    "optional_empty",
    types=_empty_types,
    grad=_UNDIFFERENTIATED,
    samples=lambda: [sample(dtype="float32", shape=(2,))],
)
def optional_empty(*, dtype: DType, shape: Shape = None, sequence: bool = False) -> None:
    """No value, where a tensor or a `sequence` of them could be."""
    return None


@primitive(
    "optional_of",
    types=lambda x: OptionalType(x.type),
    grad=_UNDIFFERENTIATED,
    samples=lambda: [sample(floats(2))],
)
def optional_of(x: Any, /) -> Any:
    return x


def _is_certain(x: Value) -> bool:
    return not isinstance(x.type, OptionalType)


@primitive(
    "optional_has_value",
    types=lambda x: TensorType(BOOL, ()),
    grad=DISCRETE,
    simplify=lambda x: constant(True) if _is_certain(x) else None,
    samples=lambda: [sample(floats(2))],
)
def optional_has_value(x: Any, /) -> Array:
    return np.array(x is not None)


@primitive(
    "optional_value",
    types=lambda x: x.type.element,
    grad=_UNDIFFERENTIATED,
    simplify=lambda x: x if _is_certain(x) else None,
    samples=lambda: [sample(floats(2))],
    accuracy=EXACT,
)
def optional_value(x: Any, /) -> Any:
    if x is None:
        raise GraphFerryError("the optional value is empty")
    return x
