"""Turning a graph into a list of NumPy calls whose arguments are fixed ahead of time.

A tensor of known shape lives in a buffer, so that a step is one call with `out`, and a reshape or a
slice is a view that costs nothing. Everything else lives in a cell, and runs the op's own kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np

from graphferry.errors import BAD_DATA, BUGS, at_node
from graphferry.graph import Graph, Node, Op, TensorType, Type, Value
from graphferry.graph.dtypes import STRING, Array, DType
from graphferry.graph.interpreter import call_kernel, last_uses
from graphferry.graph.types import static_size
from graphferry.runtime.memory import Block, Memory
from graphferry.runtime.steps import Lanes, Steps

Derived = MutableMapping[Value, Array]
Emitter = Callable[..., Any]
F = TypeVar("F", bound=Emitter)
EMITTERS: dict[Op, Emitter] = {}
"""`emitter(planner, node)` adds a node's steps, or returns `NotImplemented` to use its kernel."""
_ANY_TYPES: set[Op] = set()
_LEAST_SHARE = 2**13
"""Elements that a lane must get for it to be worth waking."""


def emits(*ops: Op, any_types: bool = False) -> Callable[[F], F]:
    """Register an emitter. Unless `any_types`, it sees only non-empty tensors in buffers."""

    def register(emitter: F) -> F:
        EMITTERS.update(dict.fromkeys(ops, emitter))
        _ANY_TYPES.update(ops if any_types else ())
        return emitter

    return register


@dataclass(eq=False, slots=True)
class Place:
    """Where a value is. A buffer's `data` is always the same array; a cell's is assigned."""

    data: Any = None
    block: Block | None = None
    is_cell: bool = False

    def store(self, data: Any) -> None:
        if self.is_cell:
            self.data = data
        else:
            self.data[...] = data

    def lasting(self) -> Any:
        """The contents, in a form that later steps will not overwrite."""
        return self.data if self.block is None else self.data.copy()


def fits_buffer(type: Type) -> bool:
    return isinstance(type, TensorType) and type.dtype != STRING and bool(static_size(type.shape))


class Planner:
    """What emitters work with. Its methods run while planning; only the steps run on data."""

    def __init__(self, jit: bool, lanes: int, derived: Derived) -> None:
        self.jit, self.lanes, self._derived = jit, lanes, derived
        self.memory = Memory()
        self.lane_memories = [Memory() for _ in range(lanes)]
        self.steps = Steps()
        self.all_steps: list[Steps] = []
        self.owned: set[Value] = set()
        """The lists that nothing else refers to, and the variables of loops."""
        self._places: dict[Value, Place] = {}
        self._node: Node | None = None
        self._finished: Sequence[Value] = ()
        self._scratch: list[Block] = []

    def place(self, value: Value) -> Place:
        return Place(value.known) if value.is_constant else self._places[value]

    def array(self, value: Value) -> Array:
        return self.place(value).data

    def new_place(self, type: Any) -> Place:
        """The caller holds it, until `release`."""
        if not fits_buffer(type):
            return Place(is_cell=True)
        return Place(*self.memory.take(type.shape, type.dtype))

    def bind(self, value: Value, place: Place) -> None:
        """Say that `value` is in `place`, which it then holds until its last use."""
        self._places[value] = place
        if place.block is not None:
            place.block.holders += 1

    def hold(self, value: Value) -> Place:
        """The place of an input of the current node, which no subgraph may then overwrite."""
        if (place := self.place(value)).block is not None:
            place.block.holders += 1
            self._scratch.append(place.block)
        return place

    def release(self, place: Place) -> None:
        if place.block is not None:
            self.memory.release(place.block)

    def result(self, value: Value, overwriting: Iterable[Value] = ()) -> Place:
        """A place for an output: that of one of `overwriting`, if it fits and is not needed again."""
        for old in overwriting:
            place = self.place(old)
            is_spare = old in self._finished and place.block and place.block.holders == 1
            if is_spare and old.type == value.type and place.data.flags.carray:
                self.bind(value, place)
                return place
        self._places[value] = self.new_place(value.type)
        return self._places[value]

    def may_consume(self, value: Value) -> bool:
        """Whether the current node may change a list, or a loop's variable, in place."""
        if value not in self.owned or value not in self._finished:
            return False
        # A variable's buffer is held by its loop and by the value, and then by each view.
        block = self.place(value).block
        return block.holders == 2 if block else not isinstance(value.type, TensorType)

    def output(self, node: Node, overwriting: Iterable[Value] = ()) -> Array:
        return self.result(node.outputs[0], overwriting).data

    def framed_output(self, node: Node, margins: Hashable) -> Array:
        """An output that only a layer reads, and whose `margins` are zero already."""
        (y,) = node.outputs
        self._places[y] = Place(*self.memory.take_framed(cast(Any, y.shape), y.dtype, margins))
        return self._places[y].data

    def scratch(self, shape: Sequence[int], dtype: DType) -> Array:
        """An array for the steps of the current node alone."""
        array, block = self.memory.take(shape, dtype)
        self._scratch.append(block)
        return array

    @contextmanager
    def scratch_scope(self) -> Iterator[None]:
        """The scratch arrays taken in the block are free again after it."""
        outer, self._scratch = self._scratch, []
        yield
        for block in self._scratch:
            self.memory.release(block)
        self._scratch = outer

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        self.step(np.copyto, packed := self.scratch(array.shape, array.dtype), array)
        return packed

    def derived(self, weights: Value, make: Callable[[], Array]) -> Array:
        """Another form of `weights`, made once for all the plans of a model."""
        if (array := self._derived.get(weights)) is None:
            array = self._derived[weights] = make()
        return array

    def shares(self, count: int, written: Array, work: int, multiple: int = 1) -> Iterator[slice]:
        """Parts of `range(count)`. The steps added for each may run in a lane of their own.

        Those steps must take every buffer as an argument, and write only to their own part of
        `written`, or to scratch taken for them. `work` counts the elements that they pass over.
        """
        if not isinstance(lanes := self.steps, Lanes):
            yield slice(0, count)
            return
        units = -(-count // multiple)
        parts = max(min(self.lanes, units, work // _LEAST_SHARE), 1)
        cuts = [min(-(-units * part // parts) * multiple, count) for part in range(parts + 1)]
        shared, shares = self.memory, [Steps() for _ in range(parts)]
        for lane, share in enumerate(shares):
            self.steps, self.memory = share, self.lane_memories[lane]
            with self.scratch_scope():
                yield slice(cuts[lane], cuts[lane + 1])
        self.steps, self.memory = lanes, shared
        lanes.add_shares(shares, self._node, written)

    def step(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        self.steps.add(partial(function, *args, **keywords), self._node)

    def ufunc(self, function: np.ufunc, *args: Any) -> None:
        """A step that computes into the last of `args`. Python numbers are converted just once."""
        *inputs, out = args
        inputs = [x if isinstance(x, np.ndarray) else np.array(x, out.dtype) for x in inputs]
        if function in (np.maximum, np.minimum):
            self.step(function, *inputs, out=out)
        else:
            self.step(function, *inputs, out)

    def move(self, source: Place, target: Place) -> None:
        if target.is_cell:
            self.step(lambda: target.store(source.lasting()))
        elif source.is_cell:
            self.step(lambda: target.store(source.data))
        elif source.data is not target.data:
            self.step(target.data.__setitem__, ..., source.data)

    def plan(
        self, graph: Graph, inputs: Sequence[Place], steps: Steps | None = None
    ) -> tuple[Steps, list[Place]]:
        """The steps of `graph`, and the places of its outputs, which the caller is to `release`.

        `inputs` are left unchanged, as long as the caller holds them.
        """
        outer = self.steps, self._node, self._finished
        self.steps = steps = steps or Steps()
        self.all_steps.append(steps)
        for value, place in zip(graph.inputs, inputs, strict=True):
            self.bind(value, place)
        unread = set(graph.inputs)
        for node, finished in zip(graph.nodes, last_uses(graph), strict=True):
            self._node, self._finished = node, finished
            try:
                with self.scratch_scope():
                    self._emit(node)
            except (*BAD_DATA, *BUGS) as error:
                raise at_node(*node.origin, error) from error
            for value in finished:
                unread.discard(value)
                self.release(place := self._places.pop(value))
                if place.is_cell and value.node is not None:
                    self.step(place.store, None)
        outputs = [self.place(value) for value in graph.outputs]
        for place in outputs:
            if place.block is not None:
                place.block.holders += 1
        for value in {*unread, *(value for value in graph.outputs if not value.is_constant)}:
            self.release(self._places.pop(value))
        self.steps, self._node, self._finished = outer
        return steps, outputs

    def _emit(self, node: Node) -> None:
        if emitter := EMITTERS.get(node.op):
            is_static = all(fits_buffer(value.type) for value in (*node.inputs, *node.outputs))
            is_static = is_static and not any(self.place(value).is_cell for value in node.inputs)
            if (is_static or node.op in _ANY_TYPES) and emitter(self, node) is not NotImplemented:
                return
        self._emit_kernel(node)

    def _emit_kernel(self, node: Node) -> None:
        op: Any = node.op
        sources = [self.place(value) for value in node.inputs]
        targets = [self.result(value) for value in node.outputs]
        types = [value.type for value in node.outputs]
        # A kernel may return what it was given, and a cell outlives the buffers that it came from.
        read: Callable[[Place], Any] = attrgetter("data")
        buffers = [place.data for place in sources if place.block]
        if not all(isinstance(type, TensorType) for type in types):
            read, buffers = Place.lasting, []
            self.owned.difference_update(node.inputs)

        def run() -> None:
            results = call_kernel(
                op, list(map(read, sources)), node.attrs, types, node.returns_tuple
            )
            for target, result in zip(targets, results, strict=True):
                is_view = target.is_cell and any(np.may_share_memory(result, b) for b in buffers)
                target.store(result.copy() if is_view else result)

        self.step(run)


class Plan:
    """One graph, with buffers of its own: it must not be called from two threads at once."""

    def __init__(self, graph: Graph, jit: bool, lanes: int, derived: Derived) -> None:
        planner = Planner(jit, lanes, derived)
        self._inputs = [planner.new_place(value.type) for value in graph.inputs]
        shared = Lanes(lanes) if lanes else None
        self.steps, self._outputs = planner.plan(graph, self._inputs, shared)
        self.lanes, others = lanes, shared.others if shared else []
        self.steps_by_lane = [planner.all_steps, *([steps] for steps in others)]
        self.size = sum(memory.size for memory in (planner.memory, *planner.lane_memories))

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """The results, as copies."""
        for place, arg in zip(self._inputs, args, strict=False):
            place.store(arg)
        self.steps()
        return [_copied(place.data) for place in self._outputs]


def _copied(result: Any) -> Any:
    if isinstance(result, list):
        return [_copied(item) for item in result]
    return None if result is None else result.copy()
