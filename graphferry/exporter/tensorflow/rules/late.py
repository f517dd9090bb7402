"""Attributes that are only known at run time, for the ops whose rules can take them as values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.targets import Inexpressible, Site
from graphferry.exporter.tensorflow.nodes import exports
from graphferry.exporter.tensorflow.rules.reductions import REDUCTIONS
from graphferry.graph import OPS, Op, Value

_LATE: dict[Op, str] = {
    **dict.fromkeys([*REDUCTIONS, ops.reduce_mean, ops.reduce_logsumexp], "axes"),
    **dict.fromkeys([ops.expand_dims, ops.squeeze, ops.strided_slice], "axes"),
    **dict.fromkeys([ops.cumsum, ops.cumprod, ops.cumlogsumexp], "axis"),
    **dict.fromkeys([ops.argmax, ops.argmin, ops.concat, ops.gather], "axis"),
    ops.reduce_join: "axes",
    ops.unique: "axis",
    ops.transpose: "perm",
}


@exports(ops.late_bound)
def late_bound(*args: Value, op: str, late: Sequence[str], fixed: Sequence[Any], site: Site) -> Any:
    if tuple(late) != (_LATE.get(OPS[op]),):
        raise Inexpressible(f"{op} must have constant {' and '.join(late)}")
    return exports.export(OPS[op], site, args[:-1], {**dict(fixed), late[0]: args[-1]})
