"""Recognising the Loops that are an LSTM or a GRU, for which runtimes have much faster kernels.

Each output of the body is matched all the way back to the body's inputs and to constants. A graph
holds no dead nodes, so that accounts for every node without an effect.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.loops import LOOP
from graphferry.graph import Graph, Node, Op, Source, Value, rewrite
from graphferry.graph.dtypes import FLOAT32, INT32, INT64, zeros
from graphferry.ops.indexing import END

Parts = dict[str, Value]
Pattern = Callable[[Value, Parts], Iterator[Parts]]
"""Given a value and the parts found so far, yields them with its own, for each way that it fits."""

_MOST_TERMS = 7
_REVERSAL = [(-1,), (-END,), (-1,)]


def fuse_recurrent_loops(graph: Graph, spared: Collection[Source] = ()) -> Graph:
    """`graph`, with `lstm` and `gru` for the Loops that compute them and are not from `spared`."""
    loops = (node for node in graph.walk() if node.op is LOOP and node.source not in spared)
    cells = {loop: cell for loop in loops if (cell := _recognised(loop))}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return _as_layer(cells[node], inputs, **node.attrs) if node in cells else None

    return rewrite(graph, rule, folds_weights=True) if cells else graph


def _part(name: str, pattern: Pattern | None = None) -> Pattern:
    """Anything that fits `pattern`, and the same value wherever `name` recurs."""

    def match(x: Value, parts: Parts) -> Iterator[Parts]:
        if parts.get(name, x) is x:
            parts = {**parts, name: x}
            yield from pattern(x, parts) if pattern else [parts]

    return match


def _applied(op: Op, *operands: Pattern) -> Pattern:
    def match(x: Value, parts: Parts) -> Iterator[Parts]:
        if node := x.made_by(op):
            commutes = op in (ops.add, ops.multiply)
            for inputs in permutations(node.inputs) if commutes else [node.inputs]:
                ways = [parts]
                for pattern, operand in zip(operands, inputs, strict=True):
                    ways = [more for way in ways for more in pattern(operand, way)]
                yield from ways

    return match


def _gate(name: str, position: int, count: int) -> Pattern:
    """One of `count` equal blocks of the columns of the matrix `name`."""

    def match(x: Value, parts: Parts) -> Iterator[Parts]:
        if not (cut := x.made_by(ops.strided_slice)) or cut.attrs["axes"] not in ((1,), (-1,)):
            return
        whole, *bounds = cut.inputs
        if whole.rank == 2 and (width := whole.dims[1]) and all(b.is_constant for b in bounds):
            taken = range(width)[slice(*(b.known.item() for b in bounds))]
            units, rest = divmod(width, count)
            if not rest and taken == range(position * units, (position + 1) * units):
                yield from _part(name)(whole, parts)

    return match


def _one(x: Value, parts: Parts) -> Iterator[Parts]:
    if x.is_constant and x.shape == () and x.known == 1:
        yield parts


def _lstm_pattern() -> Pattern:
    i, f, o = (_applied(ops.sigmoid, _gate("z", position, 4)) for position in (0, 1, 3))
    added = _applied(ops.multiply, i, _applied(ops.tanh, _gate("z", 2, 4)))
    cell = _part("new cell", _applied(ops.add, _applied(ops.multiply, f, _part("cell")), added))
    return _applied(ops.multiply, o, _applied(ops.tanh, cell))


def _gru_pattern() -> Pattern:
    update, reset = (
        _applied(ops.sigmoid, _applied(ops.add, _gate("read", p, 3), _gate("recalled", p, 3)))
        for p in (0, 1)
    )
    recalled = _applied(ops.multiply, reset, _gate("recalled", 2, 3))
    candidate = _applied(ops.tanh, _applied(ops.add, _gate("read", 2, 3), recalled))
    added = _applied(ops.multiply, _applied(ops.subtract, _one, update), candidate)
    return _applied(ops.add, _applied(ops.multiply, update, _part("h")), added)


_LSTM, _GRU = _lstm_pattern(), _gru_pattern()


class _Cell(NamedTuple):
    op: Op
    rows: int
    """The position of the sequence among the inputs of the Loop, which are those of its body."""
    weights: Sequence[Value]
    states: Sequence[int]
    """The positions of the output and, for an LSTM, of the cell."""


def _recognised(loop: Node) -> _Cell | None:
    body, carried = loop.attrs["body"], loop.attrs["carried"]
    is_counted = body.outputs[0] is body.inputs[1] and loop.inputs[1].entries() == (True,)
    if not is_counted or any(node.has_effect for node in body.nodes):
        return None
    updates = dict(zip(body.inputs[2 : 2 + carried], body.outputs[1:], strict=False))
    for h, new in updates.items():
        for op, states, row, weights in _cells(h, updates):
            units = weights[1].dims[0]
            if any(x.rank != 2 or x.dims[1] != units for x in (*states, new)):
                continue
            if not all(np.isfinite(w.known).all() for w in weights):
                continue
            # Besides its state, the loop may only stack the outputs, or keep the last of them.
            kept = [y for x, y in updates.items() if x not in states]
            if not all(_is_row_of(y, new) for y in kept):
                continue
            if all(y is new for y in body.outputs[1 + carried :]) and (rows := _rows(row, loop)):
                return _Cell(op, rows, weights, [body.inputs.index(state) for state in states])
    return None


def _cells(
    h: Value, updates: dict[Value, Value]
) -> Iterator[tuple[Op, list[Value], Value, list[Value]]]:
    """Each reading of the update of `h` as a cell: its op, states, input row and weights."""
    for parts in _LSTM(updates[h], {}):
        products, bias = _affine(parts["z"])
        if updates.get(parts["cell"]) is parts["new cell"] and len(products) == 2:
            for (row, w), (state, r) in permutations(products):
                if state is h and r.dims[1] == 4 * len(r.known):
                    yield ops.lstm, [h, parts["cell"]], row, [w, r, bias]
    for parts in _GRU(updates[h], {"h": h}):
        match _affine(parts["read"]), _affine(parts["recalled"]):
            case ([(row, w)], bias), ([(state, r)], second) if state is h:
                if w.dims[1] == r.dims[1] == 3 * len(r.known):
                    yield (
                        ops.gru,
                        [h],
                        row,
                        [w, r, ops.constant([bias.known, second.known], FLOAT32)],
                    )


def _affine(z: Value) -> tuple[list[tuple[Value, Value]], Value]:
    """The factors and the bias of `z = a @ w + ... + bias`. No factors, if it is anything else."""
    width, terms = z.dims[1] or 0, [z]
    bias = zeros([width], FLOAT32)
    products: list[tuple[Value, Value]] = []
    # A cell has at most two products and two biases; the limit keeps a deep sum from taking long.
    for _ in range(_MOST_TERMS):
        term = terms.pop()
        if added := term.made_by(ops.add):
            terms += added.inputs
        elif term.is_constant and term.shape in ((), (width,), (1, width)):
            bias = bias + np.ravel(term.known)
        elif (product := term.made_by(ops.matmul)) and _is_kernel(product.inputs[1], width):
            products.append((product.inputs[0], product.inputs[1]))
        else:
            break
        if not terms:
            return products, ops.constant(bias)
    return [], ops.constant(bias)


def _is_kernel(w: Value, width: int) -> bool:
    is_matrix = w.is_constant and w.rank == 2 and w.dtype == FLOAT32
    return is_matrix and w.known.size > 0 and w.dims[1] == width


def _is_row_of(y: Value, x: Value) -> bool:
    node = y.made_by(ops.expand_dims)
    return bool(node and node.inputs[0] is x and node.attrs["axes"] in (0, (0,)))


def _rows(row: Value, loop: Node) -> int | None:
    """The position of the input whose rows, from the first to the last, the steps take as `row`."""
    inputs, pick = loop.attrs["body"].inputs, row.made_by(ops.gather)
    if not pick or pick.attrs["axis"] or pick.attrs["batch_dims"]:
        return None
    x, index = pick.inputs
    if _uncast(index) is not inputs[0] or x not in inputs[2 + loop.attrs["carried"] :]:
        return None
    position: int = inputs.index(x)
    if x.rank != 3 or 0 in x.dims or _count(loop.inputs[0]) != _size(loop.inputs[position], 0):
        return None
    return position


def _uncast(n: Value) -> Value:
    while n.dtype in (INT32, INT64) and (cast := n.made_by(ops.cast)):
        n = cast.inputs[0]
    return n


def _size(x: Value, axis: int) -> int | tuple[Value, int]:
    """The size of an axis, or else the earliest tensor and axis that are sure to have that size."""
    if x.shape is not None and (size := x.shape[axis]) is not None:
        return size
    if moved := x.made_by(ops.transpose):
        return _size(moved.inputs[0], moved.attrs["perm"][axis])
    if (cut := x.made_by(ops.strided_slice)) and [b.entries() for b in cut.inputs[1:]] == _REVERSAL:
        return _size(cut.inputs[0], axis)
    return x, axis


def _count(n: Value, entry: int = 0) -> int | tuple[Value, int] | None:
    """An entry of `n` in the terms of `_size`, if it is a constant or a size."""
    n = _uncast(n)
    if n.dtype not in (INT32, INT64):
        return None
    if n.known is not None:
        return int(n.known.flat[entry])
    if n.node is None or not n.node.inputs:
        return None
    op, (a, *others) = n.node.op, n.node.inputs
    if op is ops.shape_of:
        return _size(a, entry)
    if op is ops.gather and a.rank == 1 and others[0].is_constant:
        index = int(others[0].known.flat[entry])
        return _count(a, index) if 0 <= index < (a.dims[0] or 0) else None
    if op not in (ops.subtract, ops.maximum, ops.minimum) or n.shape != ():
        return None
    first, second = _count(a), _count(others[0])
    return first if second == (first if op is ops.minimum else 0) else None


def _as_layer(cell: _Cell, inputs: Sequence[Value], body: Graph, carried: int) -> Sequence[Value]:
    x, states = inputs[cell.rows], [inputs[position] for position in cell.states]
    stacked = body.outputs[1 + carried :]

    def run() -> list[Value]:
        # The loop's sums would spread a batch of one over that of the state.
        batch = ops.size_of(x, 1)
        if x.dims[1] in (None, 1):
            for state in states:
                batch = ops.select(ops.equal(batch, 1), ops.size_of(state, 0), batch)
        rows = ops.broadcast_to(x, [ops.size_of(x, 0), batch, cell.weights[0].dims[0]])
        if cell.op is ops.lstm:
            ys, *last = ops.lstm(rows, *cell.weights, *states, ops.zero(FLOAT32), END)
        else:
            ys, *last = ops.gru(rows, *cell.weights, *states, END, linear_before_reset=True)  # type: ignore[call-overload]
        ys, last = _with_nans(ys, last, x, states)
        final = dict(zip(cell.states, last, strict=True))
        return [*(final.get(p, last[0][None]) for p in range(2, 2 + carried)), *[ys] * len(stacked)]

    def no_steps() -> list[Value]:
        empty = (zeros((0, *(n or 0 for n in y.dims)), FLOAT32) for y in stacked)
        return [*inputs[2 : 2 + carried], *map(ops.constant, empty)]

    return ops.cond(ops.size_of(x, 0) > 0, run, no_steps)


def _with_nans(
    ys: Value, last: Sequence[Value], x: Value, states: Sequence[Value]
) -> tuple[Value, list[Value]]:
    """A NaN spoils the rest of its sequence, but onnxruntime's kernels turn it into a number."""

    def count(y: Value) -> Value:
        return ops.reduce_sum(ops.cast(ops.is_nan(y), FLOAT32), [-1], keepdims=True)

    seen = sum(map(count, dict.fromkeys(states)), count(x))
    so_far, ever = ops.cumsum(seen, 0) > 0, ops.reduce_sum(seen, [0]) > 0
    return ops.select(so_far, np.nan, ys), [ops.select(ever, np.nan, y) for y in last]
