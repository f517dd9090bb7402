"""Running an op whose attributes, such as the axes of a reduction, are only known at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import OPS, NoGradient, Op, TensorType, Value, current_builder, primitive
from graphferry.graph.interpreter import compute
from graphferry.limits import check_limit
from graphferry.ops.rules import floats, sample

Pairs = Sequence[tuple[str, Any]]


def _named(op: str) -> Op:
    if op not in OPS:
        raise GraphFerryError(f"no op is named {op!r}")
    return OPS[op]


def _call(args: Sequence[Any], late: Sequence[str], fixed: Pairs) -> tuple[Any, dict[str, Any]]:
    split = len(args) - len(late)
    return args[:split], dict([*fixed, *zip(late, args[split:], strict=True)])


def _types(*args: Value, op: str, late: Sequence[str], fixed: Pairs) -> tuple[TensorType, ...]:
    """Only dtypes are known. They are found by a trial call, with stand-ins for the attributes."""
    inputs, attrs = _call(args, late, fixed)
    for name in late:
        shape = [1 if size is None else size for size in attrs[name].shape or ()]
        check_limit("folded_bytes", 8 * math.prod(shape), f"the attribute {name!r}")
        attrs[name] = np.arange(np.prod(shape)).reshape(shape).astype(attrs[name].dtype)
    try:
        with current_builder().child() as trial:
            result = _named(op)(*(trial.input(TensorType(x.dtype)) for x in inputs), **attrs)
    except InternalError:
        raise
    except GraphFerryError as error:
        raise GraphFerryError(f"{op} needs {' and '.join(late)} to be constant") from error
    return tuple(TensorType(y.dtype) for y in (result if isinstance(result, tuple) else [result]))


def _rebuild(inline: Any, *args: Value, op: str, late: Sequence[str], fixed: Pairs) -> Any:
    inputs, attrs = _call(args, late, fixed)
    return _named(op)(*inputs, **attrs)


@primitive(
    "late_bound",
    types=_types,
    grad=NoGradient("an attribute, such as its axes, is only known at run time"),
    rebuild=_rebuild,
    samples=lambda: [sample(floats(2, 3), [1], op="reduce_sum", late=("axes",), fixed=())],
)
def late_bound(*args: Any, op: str, late: Sequence[str], fixed: Pairs) -> tuple[Any, ...]:
    """Call `op`, with the last inputs as its attributes `late`. Passing a value makes this node."""
    inputs, attrs = _call(args, late, fixed)
    return tuple(compute(OPS[op], inputs, attrs))
