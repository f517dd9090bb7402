"""Raising counted `while` loops to `scan`, and the lists that loops read or fill to tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from graphferry import ops
from graphferry.graph import Graph, Node, Shape, Value, inline, rewrite
from graphferry.graph.dtypes import INT32, INT64
from graphferry.graph.rewrite import Rule
from graphferry.graph.types import static_size
from graphferry.ops.indexing import END
from graphferry.ops.loop_limits import conjuncts
from graphferry.passes.patterns import holds_zeros
from graphferry.passes.raising.sizes import symbolic_count, symbolic_size

StackingLoop = Callable[[Sequence[Value], Graph, Graph, Mapping[int, Value], Rule], list[Value]]
"""`loop(inputs, condition, body, stacked, rule)` builds the outputs of a `while`, with `rule` inside.

A position in `stacked` is not carried: its output stacks that value of each step instead.
"""


def raise_scans(graph: Graph, uncounted: StackingLoop | None = None) -> Graph:
    """`graph`, with a scan for each counted loop, and tensors for as many lists as can be.

    A back end whose other loops can also stack their outputs passes its own as `uncounted`.
    """
    if not any(node.op in (ops.while_op, ops.sequence_unstack) for node in graph.walk()):
        return graph
    return rewrite(graph, _Lists(graph, uncounted).rule, folds_weights=True)


def trip_count(inputs: Sequence[Value], condition: Graph, body: Graph) -> Value | None:
    """The number of steps of a `while`, if its condition only holds counters below fixed bounds."""
    test, _ = ops.while_regions(condition, body)
    outer = dict(zip(condition.inputs, test.arguments(inputs), strict=True))
    counters, counts = [test.state[position] for position in _counters(body)], {}
    for term in conjuncts(condition.outputs[0]):
        if term.shape == () and term.entries() == (True,):
            continue
        if (less := term.made_by(ops.less)) is None:
            return None
        counter, bound = less.inputs
        is_fixed = bound.shape == () and (bound.is_constant or bound in test.captured)
        if counter not in counters or not is_fixed:
            return None
        # Keras counts twice, from zero to the same bound.
        first, bound = outer[counter], outer.get(bound, bound)
        counts[first.entries() if first.is_constant else first, bound] = _distance(first, bound)
    has_effect = any(node.has_effect for node in condition.nodes)
    return reduce(ops.minimum, counts.values()) if counts and not has_effect else None


def _distance(first: Value, bound: Value) -> Value:
    """The steps from `first` up to `bound`, as an int64 that saturates."""
    if first.entries() == (0,):
        return ops.maximum(ops.cast(bound, INT64), 0)
    steps = ops.cast(ops.maximum(bound, first), INT64) - ops.cast(first, INT64)
    return ops.select(steps < 0, END, steps) if first.dtype == INT64 else steps


def _counters(body: Graph) -> list[int]:
    """The positions of the int32 and int64 scalars to which each step of a `while` adds one."""
    return [
        position
        for position, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False))
        if (added := after.made_by(ops.add))
        and before.shape == after.shape == ()
        and before.dtype in (INT32, INT64)
        and any(a is before and b.entries() == (1,) for a, b in (added.inputs, added.inputs[::-1]))
    ]


def as_scan(
    count: Value,
    inputs: Sequence[Value],
    condition: Graph,
    body: Graph,
    stacked: Mapping[int, Value],
    rule: Rule | None = None,
) -> list[Value]:
    """A `StackingLoop` for a `while` of `count` steps. Its index stands in for the counters."""
    _, loop = ops.while_regions(condition, body)
    initial, counters = loop.initial(inputs), _counters(body)
    carried = [p for p in range(len(initial)) if p not in stacked and p not in counters]
    computed = Graph(
        body.inputs, body.nodes, (*(body.outputs[p] for p in carried), *stacked.values())
    )

    def variables(steps: Value, given: Mapping[int, Value]) -> list[Value]:
        values = [given.get(position, first) for position, first in enumerate(initial)]
        for p in counters:
            done = ops.cast(steps, initial[p].dtype)
            values[p] = done if initial[p].entries() == (0,) else initial[p] + done
        return values

    def step(index: Value, *state: Value) -> list[Value]:
        given = dict(zip(carried, state, strict=True))
        return inline(computed, [*variables(index, given), *loop.captures(inputs)], rule)

    results = ops.counted_loop(count, step, [initial[p] for p in carried])
    return variables(count, dict(zip([*carried, *stacked], results, strict=True)))


class _Lists:
    def __init__(self, graph: Graph, uncounted: StackingLoop | None) -> None:
        self._uncounted = uncounted
        self._reads, self._readers = graph.reader_counts(), graph.readers()
        self._tensors: dict[Value, Value] = {}
        """For a new list, the tensor whose rows it holds. Whichever is left unread is dropped."""
        self._written: dict[Value, Value] = {}
        """For such a list, the tensor before any resizing."""
        self._overwrites: set[Node] = set()

    def rule(self, node: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
        if node.op is ops.while_op:
            return self._loop(node, inputs)
        if node in self._overwrites:
            return inputs[2][None]
        if node.op is ops.sequence_unstack and inputs[0].rank:
            return self._unstacked(inputs[0])
        if node.op is ops.sequence_length and (resized := inputs[0].made_by(ops.sequence_resize)):
            return _checked_length(resized.inputs[1])
        if not inputs or (items := inputs[0]) not in self._tensors:
            return None
        x = self._tensors[items]
        if node.op is ops.sequence_resize:
            return self._resized(items, inputs[1])
        if node.op is ops.sequence_length:
            return ops.size_of(x, 0)
        if node.op is ops.sequence_get:
            return ops.gather(x, ops.scalar(inputs[1]), wrap=False)
        if node.op is ops.sequence_stack:
            return _stacked(x, self._written[items], inputs[1], node.attrs["shape"])
        return None

    def _unstacked(self, x: Value) -> Value:
        items = ops.sequence_unstack(x)
        self._tensors[items] = self._written[items] = x
        return items

    def _resized(self, items: Value, length: Value) -> Value:
        resized, x = ops.sequence_resize(items, length), self._tensors[items]
        if symbolic_count(length) != symbolic_size(x, 0):
            widths = [[0, _checked_length(length) - ops.size_of(x, 0)], *[[0, 0]] * (x.ndim - 1)]
            x = ops.pad(x, ops.integers(widths), ops.zero(x.dtype))
        self._tensors[resized], self._written[resized] = x, self._written[items]
        return resized

    def _loop(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        condition, body = node.attrs["condition"], node.attrs["body"]
        count = trip_count(inputs, condition, body)
        loop = self._uncounted if count is None else partial(as_scan, count)
        if loop is None:
            return None
        writes = {p: w for p in range(len(node.outputs)) if (w := self._write(node, inputs, p))}
        given, results, stacked, latest = list(inputs), list(body.outputs), {}, {}
        for p, write in writes.items():
            x, is_first_place = write.inputs[2], write.inputs[1].entries() == (0,)
            if count is not None and (reserved := inputs[p].made_by(ops.sequence_resize)):
                _check_fits(ops.minimum(count, 1) if is_first_place else count, reserved.inputs[1])
            if not is_first_place:
                stacked[p] = x
            elif (
                count is not None and x in results and node.outputs[results.index(x)].rank == x.rank
            ):
                # Keras does this with a layer's state, if only the last output is wanted.
                latest[p], results[p] = (results.index(x), count), body.inputs[p]
            else:
                # It is carried as a tensor that has no rows before the first step, and then one.
                given[p] = ops.constant(ops.stack_rows([], x.tensor, reverse=False))
                self._overwrites.add(write)
        body = Graph(body.inputs, body.nodes, tuple(results))
        outputs = loop(given, condition, body, stacked, self.rule)
        for p, (state, steps) in latest.items():
            outputs[p] = outputs[state][None] if steps.known else outputs[state][None][:steps]
        for p in writes:
            outputs[p] = self._unstacked(outputs[p])
            if reserved := inputs[p].made_by(ops.sequence_resize):
                outputs[p] = self._resized(outputs[p], reserved.inputs[1])
                if p in latest and reserved.inputs[1].entries() == (1,):
                    state, steps = latest[p]
                    self._tensors[outputs[p]] = _latest(inputs[state], outputs[state], steps)[None]
        return outputs

    def _write(self, loop: Node, inputs: Sequence[Value], position: int) -> Node | None:
        """The node that fills the next (or always the first) place of a new list, if that is all."""
        body, condition = loop.attrs["body"], loop.attrs["condition"]
        items, after, first = body.inputs[position], body.outputs[position], inputs[position]
        if write := after.made_by(ops.sequence_set):
            steps = [body.inputs[p] for p in _counters(body) if inputs[p].entries() == (0,)]
            reserved = first.made_by(ops.sequence_resize)
            is_in_order = write.inputs[1] in steps or write.inputs[1].entries() == (0,)
            if not (reserved and is_in_order and self._reads[items] == 1):
                return None
            first = reserved.inputs[0]
        elif write := after.made_by(ops.sequence_insert):
            end = write.inputs[1].made_by(ops.sequence_length)
            if not (end and end.inputs[0] is items and self._reads[items] == 2):
                return None
            if self._reads[write.inputs[1]] > 1:
                return None
        else:
            return None
        x = write.inputs[2]
        is_private = self._reads[after] == 1 and not self._reads[condition.inputs[position]]
        is_new = write.inputs[0] is items and first.made_by(ops.sequence_empty)
        is_even = static_size(x.shape) or self._is_only_stacked(loop.outputs[position])
        return write if is_private and is_new and is_even and x.rank is not None else None

    def _is_only_stacked(self, items: Value) -> bool:
        """If so, its elements are all of one shape."""
        readers = [node for node in self._readers[items] if node.op is not ops.sequence_length]
        return (
            self._reads[items] == len(self._readers[items])
            and bool(readers)
            and all(
                node.op is ops.sequence_stack
                or (node.op is ops.sequence_resize and self._is_only_stacked(node.outputs[0]))
                for node in readers
            )
        )


def _latest(first: Value, last: Value, steps: Value) -> Value:
    """The place of a list to which each step wrote the state: zeros, if there was no step."""
    if steps.known or holds_zeros(first):
        return last
    return ops.select(steps > 0, last, ops.zero(last.dtype))


def _checked_length(length: Value) -> Value:
    """The length to which a list is resized. The resizing, which would check it, may be dropped."""
    length = ops.cast(ops.scalar(length), INT64)
    _check_fits(ops.constant(0, INT64), length)
    return length


def _check_fits(count: Value, length: Value) -> None:
    known = symbolic_count(length)
    if not (isinstance(known, tuple) and symbolic_count(count) in (0, known)):
        fits = count <= ops.cast(ops.scalar(length), INT64)
        ops.check(fits, message="an index or a length is out of range for a sequence")


def _stacked(x: Value, written: Value, fallback: Value, shape: Shape) -> Value | None:
    """`x` as a stacked list. If nothing was written, `shape` and `fallback` give its open sizes."""
    if fallback.shape is None or None in fallback.shape:
        return None
    rows, is_told = x.dims[1:], fallback.shape == (x.ndim - 1,)
    declared = shape or (None,) * len(rows)
    told = (fallback.entries() or ()) if is_told else (-1,) * len(rows)
    sizes = zip(rows, declared, told, strict=True)
    if all(row is not None or (size is None and (hint or 0) < 0) for row, size, hint in sizes):
        return x

    def blank() -> list[Value]:
        hints = ops.cast(fallback, INT64) if is_told else ops.constant(told, INT64)
        open_sizes = ops.select(hints < 0, ops.shape_of(x)[1:], hints)
        sizes = [open_sizes[axis] if n is None else n for axis, n in enumerate(declared)]
        return [ops.broadcast_to(ops.zero(x.dtype), [ops.size_of(x, 0), *sizes])]

    return ops.cond(ops.size_of(written, 0) > 0, lambda: [x], blank)[0]
