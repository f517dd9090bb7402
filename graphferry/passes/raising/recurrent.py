"""Raising the scans that are an LSTM or a GRU, for which runtimes have much faster kernels.

Each output of the body is matched all the way back to the body's inputs and to constants. A graph
holds no dead nodes, so that accounts for every node without an effect. The sums of a gate are
regrouped without asking `Rounding`, since they end in a function with no agreed last bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from graphferry import ops
from graphferry.graph import Node, Op, Value, current_builder
from graphferry.graph.dtypes import FLOAT32, FLOAT64, Array, zeros
from graphferry.ops.indexing import END
from graphferry.passes.patterns import Call, Match, Named, Number, Pattern, Rewriter, Rules
from graphferry.passes.raising.sizes import symbolic_count, symbolic_size

RULES = Rules()

Terms = dict[Value | None, Array]
"""An affine function: the matrix that multiplies each value, and under `None` the bias."""

_MOST_NODES = 24
"""In one gate. The limit keeps a deep sum from taking long."""


class _Gate(Pattern):
    """`activation` of an affine function with constant weights, whose `Terms` `name` stands for.

    It may be columns of a wider one, cut before or after the activation, so gates fit in any order.
    """

    def __init__(self, name: str, activation: Op | None = None) -> None:
        self.name, self.activation = name, activation

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        if x.rank != 2 or not x.dims[1] or x.dtype not in (FLOAT32, FLOAT64):
            return
        terms: Terms = {None: zeros([x.dims[1]], x.dtype)}
        pending = [(x, slice(None), self.activation)]
        for _ in range(_MOST_NODES):
            y, columns, activation = pending.pop()
            if cut := _columns_of(y):
                taken = cut[1][columns]
                pending.append((cut[0], slice(taken.start, taken.stop), activation))
            elif activation and (node := y.made_by(activation)):
                pending.append((node.inputs[0], columns, None))
            elif activation:
                return
            elif node := y.made_by(ops.add):
                if any(z.dims[-1:] not in ((), y.dims[1:]) for z in node.inputs):
                    return
                pending += [(z, columns, None) for z in node.inputs]
            elif not _add_terms(terms, y, columns):
                return
            if not pending:
                yield {**found, self.name: terms}
                return


def _columns_of(x: Value) -> tuple[Value, range] | None:
    """The matrix of which `x` is consecutive columns, and those."""
    if not (cut := x.made_by(ops.strided_slice)) or x.rank != 2:
        return None
    whole, *bounds = cut.inputs
    if not whole.dims[1] or not all(bound.is_constant for bound in bounds):
        return None
    parts = map(slice, *(bound.known.tolist() for bound in bounds))
    slices = {axis % 2: part for axis, part in zip(cut.attrs["axes"], parts, strict=True)}
    taken = range(whole.dims[1])[slices.pop(1, slice(None))]
    return (whole, taken) if taken.step == 1 and not slices else None


def _add_terms(terms: Terms, y: Value, columns: slice) -> bool:
    """Add `columns` of `y`, if it is a finite bias or a product with finite weights."""
    new: list[tuple[Value | None, Array]] = []
    if y.is_constant and y.dims[:-1] in ((), (1,)):
        new = [(None, y.known.ravel()[columns] if y.rank else y.known)]
    elif (product := y.made_by(ops.matmul)) and product.inputs[1].is_constant:
        x, w = product.inputs
        if not x.rank == w.rank == 2 or not w.known.size:
            return False
        joined = x.made_by(ops.concat)
        parts = joined.inputs if joined and joined.attrs["axis"] in (1, -1) else (x,)
        widths = [part.shape[1] or 0 if part.shape else 0 for part in parts[:-1]]
        if not all(widths):
            return False
        new = list(zip(parts, np.split(w.known[:, columns], list(accumulate(widths))), strict=True))
    for value, weights in new:
        terms[value] = terms[value] + weights if value in terms else weights
    return bool(new) and all(weights.size and np.isfinite(weights).all() for _, weights in new)


_ADDED = _Gate("input", ops.sigmoid) * _Gate("candidate", ops.tanh)
_NEW_CELL = _Gate("forget", ops.sigmoid) * "cell" + _ADDED
_LSTM = _Gate("output", ops.sigmoid) * Call(ops.tanh, Named("new cell", _NEW_CELL))

_UPDATE, _RESET = Named("z", _Gate("update", ops.sigmoid)), _Gate("reset", ops.sigmoid)
_RESET_AFTER = Call(ops.tanh, _Gate("candidate") + _RESET * _Gate("recalled"))
_GRU = _UPDATE * "h" + (Number(1) - "z") * (_RESET_AFTER | _Gate("candidate", ops.tanh))


class _Cell(NamedTuple):
    op: Op
    states: Sequence[Value]
    """The inputs of the body that hold the output and, for an LSTM, the cell."""
    gates: Sequence[Terms]
    """In the order of `op`."""
    reset_bias: Array | None = None
    """For a GRU that resets after the product with its state."""


def _cells(h: Value, updates: dict[Value, Value]) -> Iterator[_Cell]:
    """Each reading of the update of `h` as a cell."""
    for found in _LSTM.match(updates[h], {}):
        if updates.get(found["cell"]) is found["new cell"]:
            gates = [found[name] for name in ("input", "forget", "candidate", "output")]
            yield _Cell(ops.lstm, [h, found["cell"]], gates)
    for found in _GRU.match(updates[h], {"h": h}):
        if h in (candidate := found["candidate"]):
            continue
        if (recalled := found.get("recalled", {})).keys() == {h, None}:
            gates = [found["update"], found["reset"], {**candidate, h: recalled[h]}]
            yield _Cell(ops.gru, [h], gates, recalled[None])
        for x in () if recalled else [x for x in candidate if x is not None]:
            for more in (_RESET * "h").match(x, found):
                renamed = {h if key is x else key: weights for key, weights in candidate.items()}
                yield _Cell(ops.gru, [h], [found["update"], more["reset"], renamed])


class _Layer(Pattern):
    """A scan that does nothing but step a `_Cell` through one sequence, and stack its outputs."""

    roots = (ops.scan_op,)

    def match(self, x: Value, found: Match) -> Iterator[Match]:
        loop = x.made_by(ops.scan_op)
        if loop is None or loop.has_effect or loop.attrs["sliced"] != 1:
            return
        (body,) = loop.regions
        updates = dict(zip(body.state, body.graph.outputs, strict=False))
        row, stacked = body.graph.inputs[1 + len(updates)], body.graph.outputs[len(updates) :]
        for h, new in updates.items():
            for cell in _cells(h, updates):
                units, read = len(cell.gates[0][None]), {row, h, None}
                if (
                    updates.keys() == set(cell.states)
                    and all(y is new for y in stacked)
                    and all(state.shape and state.shape[1:] == (units,) for state in cell.states)
                    and all(g.keys() == read and len(g[None]) == units for g in cell.gates)
                    and (cell.reset_bias is None or len(cell.reset_bias) == units)
                    and 0 not in row.dims
                ):
                    yield {**found, "loop": loop, "cell": cell, "row": row}


@RULES.on(_Layer())
def _as_layer(found: Match, rewriter: Rewriter) -> Sequence[Value]:
    loop: Node = found["loop"]
    cell, (body,) = found["cell"], loop.regions
    outer = dict(zip(body.graph.inputs, map(rewriter.new, loop.inputs), strict=True))
    x, states = outer[found["row"]], [outer[state] for state in cell.states]
    if symbolic_count(count := rewriter.new(loop.inputs[0])) != symbolic_size(x, 0):
        ops.check(count <= ops.size_of(x, 0), message="an index is out of range")
        x = x[: ops.maximum(count, 0)]
    w, r, bias = (
        np.concatenate([gate[key] for gate in cell.gates], -1)
        for key in (found["row"], cell.states[0], None)
    )
    stacked, reverse = body.graph.outputs[len(body.state) :], loop.attrs["reverse"]

    def run() -> list[Value]:
        # The loop's sums would spread a batch of one over that of the state.
        rows = x
        for state in dict.fromkeys(states) if x.dims[1] in (None, 1) else ():
            rows = ops.broadcast_to(rows, [ops.size_of(state, 0), 1])
        if cell.op is ops.lstm:
            ys, *last = ops.lstm(rows, w, r, bias, *states, ops.zero(x.dtype), END, reverse)
        else:
            biases, resets_after = (
                np.stack([bias, np.zeros_like(bias)]),
                cell.reset_bias is not None,
            )
            biases[1, -len(r) :] = cell.reset_bias if resets_after else 0
            ys, *last = ops.gru(rows, w, r, biases, *states, END, reverse, resets_after)
        return [*(last[cell.states.index(state)] for state in body.state), *[ys] * len(stacked)]

    def no_steps() -> list[Value]:
        empty = (ops.constant(ops.stack_rows([], y.tensor, reverse)) for y in stacked)
        return [*(outer[state] for state in body.state), *empty]

    # With no steps, a layer differs from the loop in the open batch size of the empty result,
    # which TensorFlow refuses to stack and ONNX leaves undefined. A file need not branch for that,
    # but only where it would give back a state that is spread over a larger batch.
    if not current_builder().replaces(cell.op):
        batches = {(rewriter.sizes.dims(y) or ())[:1] for y in (found["row"], *cell.states)}
        if len(batches) == 1 or not any(rewriter.readers[y] for y in loop.outputs[: len(states)]):
            return run()
    return ops.cond(ops.size_of(x, 0) > 0, run, no_steps)
