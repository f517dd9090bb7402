"""Telling whether a count that is computed at run time is the size of a given axis."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32, INT64
from graphferry.ops.indexing import END

Size = int | tuple[Value, int]
"""A number, or else the earliest tensor and axis that are sure to have that size."""

_REVERSAL = [(-1,), (-END,), (-1,)]


def symbolic_size(x: Value, axis: int) -> Size:
    if x.shape is not None and (size := x.shape[axis]) is not None:
        return size
    if moved := x.made_by(ops.transpose):
        return symbolic_size(moved.inputs[0], moved.attrs["perm"][axis])
    if (cut := x.made_by(ops.strided_slice)) and [b.entries() for b in cut.inputs[1:]] == _REVERSAL:
        return symbolic_size(cut.inputs[0], axis)
    if (
        (loop := x.made_by(ops.scan_op))
        and axis == 0
        and x in loop.outputs[loop.attrs["carried"] :]
    ):
        return symbolic_count(loop.inputs[0]) or (x, axis)
    return x, axis


def symbolic_count(n: Value, entry: int = 0) -> Size | None:
    """An entry of the integers `n`, if it is a constant or a size."""
    n = ops.uncast(n)
    if n.dtype not in (INT32, INT64):
        return None
    if n.known is not None:
        return int(n.known.flat[entry])
    if n.node is None or not n.node.inputs:
        return None
    op, (a, *others) = n.node.op, n.node.inputs
    if op is ops.shape_of:
        return symbolic_size(a, entry)
    if op is ops.gather and a.rank == 1 and others[0].is_constant:
        index = int(others[0].known.flat[entry])
        return symbolic_count(a, index) if 0 <= index < (a.dims[0] or 0) else None
    if op not in (ops.maximum, ops.minimum) or n.shape != ():
        return None
    first, second = symbolic_count(a), symbolic_count(others[0])
    is_clamped = op is ops.maximum and second == 0 and isinstance(first, tuple)
    return first if first == second or is_clamped else None
