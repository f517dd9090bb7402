"""Ops whose axes are only known at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError, InternalError
from graphferry.exporter.onnx.rules.shapes import scalar
from graphferry.exporter.onnx.target import to_onnx
from graphferry.exporter.targets import Inexpressible, Site
from graphferry.graph import OPS, Op, Value, current_builder
from graphferry.ops.late_binding import Pairs, late_bound

_TAKEN_AS_TENSOR: dict[Op, str] = {
    ops.cumsum: "axis",
    **dict.fromkeys([ops.expand_dims, ops.squeeze, ops.strided_slice], "axes"),
    **dict.fromkeys(
        [ops.reduce_sum, ops.reduce_prod, ops.reduce_mean, ops.reduce_logsumexp], "axes"
    ),
    **dict.fromkeys([ops.reduce_max, ops.reduce_min, ops.reduce_any, ops.reduce_all], "axes"),
}


@to_onnx(late_bound)
def bound_late(*args: Value, op: str, late: Sequence[str], fixed: Pairs, site: Site) -> Any:
    *inputs, attribute = args
    if tuple(late) == (_TAKEN_AS_TENSOR.get(OPS[op]),):
        return to_onnx.export(OPS[op], site, inputs, {**dict(fixed), late[0]: attribute})
    rank = inputs[0].rank if inputs else None
    if tuple(late) != ("axis",) or not rank or OPS[op] is ops.one_hot:
        raise Inexpressible(f"ONNX needs the {' and '.join(late)} of {op} to be constant")
    axis = scalar(attribute) % rank

    def along(choice: int) -> Sequence[Value]:
        result = OPS[op](*inputs, **dict(fixed), axis=choice)
        return result if isinstance(result, tuple) else [result]

    def fits(choice: int) -> bool:
        """The sizes that are known may rule an axis out, as they do for a concatenation."""
        try:
            with current_builder().child():
                along(choice)
        except InternalError:
            raise
        except GraphFerryError:
            return False
        return True

    def branches(first: int, *rest: int) -> Sequence[Value]:
        if not rest:
            return along(first)
        return ops.cond(ops.equal(axis, first), lambda: along(first), lambda: branches(*rest))

    if not (choices := list(filter(fits, range(rank)))):
        raise Inexpressible(f"the inputs of {op} fit none of their axes")
    return branches(*choices)
