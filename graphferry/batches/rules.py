"""For each op, where the rows of its inputs end up. Most ops say so by their traits.

An op with neither traits nor a rule is decomposed or, failing that, taken to mix the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from graphferry import ops
from graphferry.batches.facts import (
    COMBINES,
    USES_SIZE,
    Fact,
    Mixed,
    Rows,
    Sized,
    Step,
    Traced,
    Unproven,
    described,
)
from graphferry.batches.numbering import guard_for
from graphferry.graph import Op
from graphferry.ops.rules import normalize_axes

Rule = Callable[[Step], Fact]
R = TypeVar("R", bound=Rule)
RULES: dict[Op, Rule] = {}
"""For tensor ops that have rows among their inputs. The fact holds for every output."""
SEQUENCE_RULES: dict[Op, Rule] = {}
GROWTH_RULES: dict[Op, Rule] = {}
"""For ops that have no rows among their inputs, but whose result grows with the batch."""


def _rule(table: dict[Op, Rule], *chosen: Op) -> Callable[[R], R]:
    def register(rule: R) -> R:
        table.update(dict.fromkeys(chosen, rule))
        return rule

    return register


def rule_for(op: Op) -> Rule | None:
    if op in RULES:
        return RULES[op]
    if op.elementwise:
        return _broadcasting
    return _along_declared_axes if op.along else _moved if op.moves == (0,) else None


def _first_rows(step: Step, shapes: Collection[int] = ()) -> Rows:
    """The rows of the first input, if the others are shared, or are among the `shapes`."""
    for position, x in enumerate(step.inputs[1:], 1):
        if isinstance(x.fact, Rows):
            raise Unproven(COMBINES)
        if x.fact is not None and position not in shapes:
            raise Unproven(USES_SIZE)
    fact = step.inputs[0].fact
    assert isinstance(fact, Rows)
    return fact


def _broadcasting(step: Step) -> Rows:
    # Arithmetic on row numbers may use the size; that only matters if they reach an output.
    if any(isinstance(x.fact, Sized) for x in step.inputs) and not step.numbered_by:
        raise Unproven(USES_SIZE)
    places = {
        (x.fact.axis - x.data.ndim, x.fact.run) for x in step.inputs if isinstance(x.fact, Rows)
    }
    if len(places) > 1:
        raise Unproven(COMBINES)
    ((axis, run),) = places
    return Rows(axis + step.results[0].ndim, run, step.numbered_by)


def _along(step: Step, axes: Any, shapes: Collection[int] = ()) -> Rows:
    """For an op that works along `axes` of its first input, and may drop them."""
    rows, rank = _first_rows(step, shapes), step.inputs[0].data.ndim
    if rows.axis in (axes := normalize_axes(axes, rank)):
        raise Unproven("works along the batch axis")
    dropped = sum(axis < rows.axis for axis in axes) if step.results[0].ndim < rank else 0
    return replace(rows, axis=rows.axis - dropped)


def _along_declared_axes(step: Step) -> Rows:
    return _along(step, step.node.op.axes_along(step.node.attrs, step.inputs[0].data.ndim))


@_rule(RULES, ops.conv_transpose)
def _conv_transpose(step: Step) -> Rows:
    return _along(step, range(1, step.inputs[0].data.ndim), shapes=[2])


@_rule(RULES, ops.bitcast)
def _bitcast(step: Step) -> Rows:
    return _along(step, [-1] * (step.results[0].ndim < step.inputs[0].data.ndim))


@_rule(RULES, ops.sum_to_shape)
def _sum_to_shape(step: Step) -> Rows:
    rows, before, after = _first_rows(step, [1]), step.inputs[0].data, step.results[0]
    axis = rows.axis - (before.ndim - after.ndim)
    if axis < 0 or after.shape[axis] != before.shape[rows.axis]:
        raise Unproven("works along the batch axis")
    return replace(rows, axis=axis)


def _has_rows_on(x: Traced, *axes: int) -> bool:
    return isinstance(x.fact, Rows) and x.fact.axis in [axis % x.data.ndim for axis in axes]


@_rule(RULES, ops.matmul)
def _matmul(step: Step) -> Rows:
    a, b = step.inputs
    if _has_rows_on(a, -1) or _has_rows_on(b, -2):
        raise Unproven("sums over the batch axis")
    if b.data.ndim == 1:
        return _first_rows(step)
    if a.data.ndim == 1:
        return _along(replace(step, inputs=[b, a]), -2)
    return _broadcasting(step)


@_rule(RULES, ops.solve, ops.triangular_solve)
def _solve(step: Step) -> Rows:
    a, b = step.inputs
    if _has_rows_on(a, -2, -1) or _has_rows_on(b, -2):
        raise Unproven(COMBINES)
    return _broadcasting(step)


@_rule(RULES, ops.searchsorted)
def _searchsorted(step: Step) -> Rows:
    table, values = step.inputs
    is_shared = table.fact is None and table.data.ndim == 1
    if not is_shared and (table.fact != values.fact or _has_rows_on(table, -1)):
        raise Unproven(COMBINES)
    return _first_rows(replace(step, inputs=[values]))


@_rule(GROWTH_RULES, ops.broadcast_to, ops.tile)
def _repeated(step: Step) -> Rows:
    """The same for each row, as a layer's initial state is."""
    if isinstance(step.inputs[0].fact, Sized):
        raise Unproven(USES_SIZE)
    shape = step.results[0].shape
    others = [shapes[0] for shapes in step.result_shapes()]
    growing = [a for a, size in enumerate(shape) if any(other[a] != size for other in others)]
    if len(growing) != 1 or shape[growing[0]] % step.trial.rows or not shape[growing[0]]:
        raise Unproven(USES_SIZE)
    return Rows(growing[0], shape[growing[0]] // step.trial.rows)


@_rule(GROWTH_RULES, ops.arange)
def _numbering(step: Step) -> Rows:
    run, left = divmod(len(step.results[0]), step.trial.rows)
    if left or not run:
        raise Unproven(USES_SIZE)
    return Rows(0, run, described(step.node))


@_rule(RULES, ops.reshape, ops.broadcast_to, ops.tile)
def _moved_to_shape(step: Step) -> Rows | None:
    return _moved(step, [1])


def _moved(step: Step, shapes: Collection[int] = ()) -> Rows | None:
    """Move the row numbers as the op moves the data, and see where they land."""
    _first_rows(step, shapes)
    x, *others = step.inputs
    return _landed(step, step.owners(x), *(other.data for other in others))


def _landed(step: Step, *inputs: Any) -> Rows | None:
    if step.results[0].size:
        return step.rows_in(np.asarray(step.call(*inputs)))
    has_one_shape = all(shapes == [step.results[0].shape] for shapes in step.result_shapes())
    return None if has_one_shape else _repeated(step)


@_rule(RULES, ops.concat)
def _concat(step: Step) -> Rows | None:
    return _landed(step, *map(step.owners, step.inputs))


@_rule(RULES, ops.pad)
def _pad(step: Step) -> Rows | None:
    _first_rows(step)
    return _landed(step, step.owners(step.inputs[0]), step.inputs[1].data, np.int32(-1))


@_rule(RULES, ops.strided_slice)
def _slice(step: Step) -> Rows | None:
    x, *bounds = step.inputs
    elsewhere = [not _has_rows_on(x, axis) for axis in step.node.attrs["axes"]]
    for bound in bounds:
        if isinstance(bound.fact, Sized) and np.any(
            (bound.fact.contents != bound.data) & elsewhere
        ):
            raise Unproven(USES_SIZE)
    return _moved(step, (1, 2, 3))


@_rule(RULES, ops.gather, ops.gather_nd, ops.gather_elements)
def _gathered(step: Step) -> Rows | None:
    x, indices = step.inputs
    if not isinstance(indices.fact, Rows):
        return _moved(step)
    op, attrs, axis = step.node.op, step.node.attrs, indices.fact.axis
    paired = attrs.get("batch_dims", 0)
    if op is ops.gather_nd:
        if _has_rows_on(indices, -1):
            raise Unproven(COMBINES)
        indexed = range(paired, paired + indices.data.shape[-1])
    else:
        indexed = range(x.data.ndim)[attrs["axis"] :][:1]
    is_paired = axis not in indexed if op is ops.gather_elements else axis < paired
    if op is ops.gather and not is_paired:
        axis += indexed[0] - paired
    rows = Rows(axis, indices.fact.run, step.numbered_by)
    if x.fact is None and not is_paired:
        return rows
    picked = step.call(step.owners(x), indices.data)
    if not np.array_equal(picked, step.owners(Traced(picked, rows))):
        raise Unproven(COMBINES)
    return replace(rows, numbered_by=_after_indexing(step, indexed, [x]))


def _after_indexing(step: Step, indexed: Sequence[int], data: Sequence[Traced]) -> str:
    """Row numbers that only lead each row to its own data leave no mark on the result."""
    if not _has_rows_on(step.inputs[0], *indexed):
        return step.numbered_by
    guard = guard_for(step, indexed)
    if step.trial.guards.setdefault(step.node, guard) != guard:
        raise Unproven("finds the rows in other places at each step of a loop")
    return replace(step, inputs=data).numbered_by


@_rule(RULES, ops.scatter_nd)
def _scattered(step: Step) -> Rows:
    x, indices, updates = step.inputs
    if not isinstance(x.fact, Rows) or _has_rows_on(indices, -1):
        raise Unproven(COMBINES)
    targets = ops.gather_nd(step.owners(x), indices.data)
    writers = step.owners(indices).max(-1, initial=-1)
    writers = writers.reshape(writers.shape + (1,) * (targets.ndim - writers.ndim))
    for owners in (writers, step.owners(updates)):
        if not ((owners == targets) | (owners < 0)).all():
            raise Unproven(COMBINES)
    indexed = range(indices.data.shape[-1])
    return replace(x.fact, numbered_by=_after_indexing(step, indexed, [x, updates]))


def _items(step: Step) -> list[Fact]:
    """The facts of the items of the first input. Positions in it must be shared."""
    items, *others = step.inputs
    takes_position = step.node.op not in (ops.sequence_stack, ops.sequence_concat)
    if others and takes_position and others[0].fact is not None:
        raise Unproven("makes a list whose layout depends on the batch")
    return items.fact if isinstance(items.fact, list) else [None] * len(items.data)


@_rule(SEQUENCE_RULES, ops.sequence_length)
def _length(step: Step) -> None:
    return None


@_rule(SEQUENCE_RULES, ops.sequence_set, ops.sequence_insert, ops.sequence_erase)
@_rule(SEQUENCE_RULES, ops.sequence_resize)
def _edited(step: Step) -> list[Fact]:
    return step.call(_items(step), step.inputs[1].data, *(x.fact for x in step.inputs[2:]))


@_rule(SEQUENCE_RULES, ops.sequence_unstack)
def _unstacked(step: Step) -> list[Fact]:
    (x,) = step.inputs
    if not isinstance(x.fact, Rows) or x.fact.axis == 0:
        raise Unproven("makes a list along the batch axis")
    return [replace(x.fact, axis=x.fact.axis - 1)] * len(x.data)


def _written(step: Step) -> Fact:
    """The one fact that holds for every written item; the unwritten are zeros of their shape."""
    pairs = zip(step.inputs[0].data, _items(step), strict=True)
    facts = {fact for item, fact in pairs if item is not None}
    if len(facts) == 1 and not isinstance(fact := next(iter(facts)), Sized):
        return fact
    if mixed := [fact for fact in facts if isinstance(fact, Mixed)]:
        return mixed[0]
    raise Unproven("reads a list whose items do not hold the rows alike")


@_rule(SEQUENCE_RULES, ops.sequence_get)
def _item(step: Step) -> Fact:
    facts, position = _items(step), int(step.inputs[1].data.item())
    return _written(step) if step.inputs[0].data[position] is None else facts[position]


@_rule(SEQUENCE_RULES, ops.sequence_stack, ops.sequence_concat)
def _joined(step: Step) -> Fact:
    if not isinstance(fact := _written(step), Rows):
        return fact
    if step.node.op is ops.sequence_stack:
        return replace(fact, axis=fact.axis + 1)
    if step.node.attrs["axis"] % step.results[0].ndim == fact.axis:
        raise Unproven(COMBINES)
    return fact
