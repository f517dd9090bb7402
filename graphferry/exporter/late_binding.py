"""Exporting the ops whose axes are only known at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import suppress_refusal
from graphferry.exporter.targets import Inexpressible, RuleTable, Site
from graphferry.graph import OPS, Op, Value, current_builder
from graphferry.ops.late_binding import Pairs

_TAKEN_BY_ALL: dict[Op, str] = {
    ops.cumsum: "axis",
    **dict.fromkeys([ops.expand_dims, ops.squeeze, ops.strided_slice], "axes"),
    **dict.fromkeys(
        [ops.reduce_sum, ops.reduce_prod, ops.reduce_mean, ops.reduce_logsumexp], "axes"
    ),
    **dict.fromkeys([ops.reduce_max, ops.reduce_min, ops.reduce_any, ops.reduce_all], "axes"),
}
"""For each op, the attribute that every target's rule can take as a value."""


def add_late_binding(table: RuleTable, also_taken: Mapping[Op, str]) -> None:
    """Give `table` its rule for `late_bound`. Its other rules take the attributes `also_taken` too."""
    taken = {**_TAKEN_BY_ALL, **also_taken}

    @table(ops.late_bound)
    def bound_late(*args: Value, op: str, late: Sequence[str], fixed: Pairs, site: Site) -> Any:
        *inputs, attribute = args
        if tuple(late) == (taken.get(OPS[op]),):
            return table.export(OPS[op], site, inputs, {**dict(fixed), late[0]: attribute})
        if tuple(late) != ("axis",) or not (inputs and inputs[0].rank) or OPS[op] is ops.one_hot:
            raise Inexpressible(
                f"{table.framework} needs the {' and '.join(late)} of {op} to be constant"
            )
        return _branch_on_axis(OPS[op], inputs, dict(fixed), attribute)


def _branch_on_axis(
    op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], axis: Value
) -> Sequence[Value]:
    """A conditional with one call of `op` for each axis that its first input has."""
    rank = inputs[0].ndim
    axis = ops.scalar(axis) % rank

    def along(choice: int) -> Sequence[Value]:
        result = op(*inputs, **attrs, axis=choice)
        return result if isinstance(result, tuple) else [result]

    def fits(choice: int) -> bool:
        """The sizes that are known may rule an axis out, as they do for a concatenation."""
        with suppress_refusal(), current_builder().child():
            along(choice)
            return True
        return False

    def branches(first: int, *rest: int) -> Sequence[Value]:
        if not rest:
            return along(first)
        return ops.cond(ops.equal(axis, first), lambda: along(first), lambda: branches(*rest))

    if not (choices := list(filter(fits, range(rank)))):
        raise Inexpressible(f"the inputs of {op.name} fit none of their axes")
    return branches(*choices)
