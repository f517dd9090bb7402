"""TensorFlow's mutable resources, threaded through the graph as values.

A resource travels along edges as a Python object. Its contents sit in slots, whose current values
the `Store` tracks while the graph is built, and carries in and out of conditionals and loops.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar
from weakref import proxy

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import Builder, Type, Value, constant
from graphferry.graph.dtypes import Array
from graphferry.graph.interpreter import Runner
from graphferry.graph.types import join_types

T = TypeVar("T")


class Site(Protocol):
    """What a mapping with a `site` keyword can ask of the importer."""

    name: str
    store: Store

    def call(self, function: Function, args: Sequence[Any]) -> list[Any]:
        """Inline a function of the graph's library."""

    def asset(self, path: str) -> Path:
        """The file that the model names, provided that it lies in the model's own folder."""


@dataclass(eq=False)
class Slot:
    store: Store
    """A weak proxy, since a cycle would keep the contents until a garbage collection."""
    name: str
    initial: Value | None = None
    """The contents before a run writes any."""

    @property
    def has_value(self) -> bool:
        return self in self.store.written or self.initial is not None

    def read(self) -> Value:
        value = self.store.written.get(self, self.initial)
        if value is None:
            raise GraphFerryError(
                f"{self.name!r} has no value, because this graph is not frozen: its variables are "
                "kept elsewhere. Load the checkpoint or the SavedModel that it came from"
            )
        return value

    def write(self, value: Value) -> None:
        """Keras on JAX writes its statistics back unchanged, which must not make them state."""
        if value is not self.initial or self in self.store.written:
            self.store.written[self] = value


@dataclass(eq=False)
class Variable:
    slot: Slot
    is_reference: bool
    """TensorFlow 1's kind, which any op can take as if it were a tensor."""


def dereferenced(item: Any) -> Any:
    return item.slot.read() if isinstance(item, Variable) and item.is_reference else item


class _NotCarried(Exception):
    """A branch or a loop body wrote slots that have to be carried out of it."""


@dataclass
class Store:
    slots: list[Slot] = field(default_factory=list)
    written: dict[Slot, Value] = field(default_factory=dict)
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _lasting: set[Slot] = field(default_factory=set)

    def slot(self, name: str, initial: Value | None = None) -> Slot:
        self.slots.append(Slot(proxy(self), name, initial))
        return self.slots[-1]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The resource known by `key`, made on first use. Its slots outlive a run."""
        if key not in self._shared:
            count = len(self.slots)
            self._shared[key] = make()
            self._lasting.update(self.slots[count:])
        return self._shared[key]

    def lasting_writes(self) -> dict[Slot, Value]:
        return {slot: value for slot, value in self.written.items() if slot in self._lasting}

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """What the block builds is run at once, and what that writes becomes the starting value."""
        with Builder(expands=lambda op: True) as builder:
            yield
            written = self.lasting_writes()
            graph = builder.finish(list(written.values()))
        for slot, array in zip(written, Runner(graph)(), strict=True):
            slot.initial = constant(array, name=slot.name)
        self.written.clear()

    def switch(self, index: Value, branches: Sequence[Callable[[], Sequence[Any]]]) -> list[Any]:
        """The results of one branch: by a bool, the second for true; else the last if out of range."""
        if len(branches) == 1:
            return list(branches[0]())
        if index.dtype == bool:
            return self.cond(index, branches[1], branches[0])
        # By halves, so that many branches do not nest deeply.
        half = len(branches) // 2
        return self.cond(
            (index >= 0) & (index < half),
            lambda: self.switch(index, branches[:half]),
            lambda: self.switch(index - half, branches[half:]),
        )

    def cond(
        self,
        predicate: Value,
        then: Callable[[], Sequence[Any]],
        otherwise: Callable[[], Sequence[Any]],
    ) -> list[Any]:
        """Like `ops.cond`, for branches that pass and update resources."""
        if predicate.is_constant:
            return list((then if predicate.known.item() else otherwise)())

        def build(carry: _Carry) -> list[Any]:
            returned: list[Sequence[Any]] = []

            def traced(branch: Callable[[], Sequence[Any]]) -> list[Value]:
                carry.enter(carry.before())
                returned.append(branch())
                _same_resources(returned[0], returned[-1])
                return _tensors(returned[-1]) + carry.leave()

            results = ops.cond(predicate, lambda: traced(then), lambda: traced(otherwise))
            return carry.unpack(returned[0], results)

        return self._carrying(build)

    def while_loop(
        self,
        condition: Callable[..., Value],
        body: Callable[..., Sequence[Any]],
        initial: Sequence[Any],
    ) -> list[Any]:
        """Like `ops.while_loop`, for loops that pass and update resources."""

        def build(carry: _Carry) -> list[Any]:
            def test(*values: Value) -> Value:
                state = carry.unpack(initial, values)
                held = dict(self.written)
                result = condition(*state)
                if any(self.written[slot] is not value for slot, value in held.items()):
                    raise GraphFerryError(
                        "a loop whose condition updates variables is not supported"
                    )
                carry.leave()
                return result

            def step(*values: Value) -> list[Value]:
                results = body(*carry.unpack(initial, values))
                _same_resources(initial, results)
                return _tensors(results) + carry.leave()

            return carry.unpack(
                initial, ops.while_loop(test, step, _tensors(initial) + carry.before())
            )

        return self._carrying(build)

    def _carrying(self, build: Callable[[_Carry], list[Any]]) -> list[Any]:
        """Which slots are written is only found by tracing, so start again when one turns up."""
        carry = _Carry(self, dict(self.written), len(self.slots))
        while True:
            try:
                return build(carry)
            except _NotCarried as signal:
                if signal.args[0] is not carry:
                    raise


@dataclass
class State:
    """The slots that a run updates. They start out as constants, and are found by building."""

    store: Store
    _starts: dict[Slot, Value] = field(default_factory=dict)
    _types: dict[Slot, Type] = field(default_factory=dict)

    def add_inputs(self, builder: Builder) -> list[Value]:
        """Begin a build, in which each slot found so far is an input."""
        self.store.written.clear()
        inputs = [builder.input(type) for type in self._types.values()]
        for slot, value in zip(self._types, inputs, strict=True):
            slot.initial = value
        return inputs

    def is_complete(self) -> bool:
        """End a build. If it wrote other slots, or other shapes, it has to be repeated."""
        before = dict(self._types)
        for slot, value in self.store.lasting_writes().items():
            if slot.initial is not None:
                self._starts.setdefault(slot, slot.initial)
                self._types[slot] = join_types(slot.initial.type, value.type)
        return self._types == before

    def results(self) -> list[Value]:
        return [slot.read() for slot in self._types]

    def starts(self) -> dict[str, Array]:
        return {slot.name: self._starts[slot].known for slot in self._types}


@dataclass
class _Carry:
    """The slots that go in and out of one conditional or loop."""

    store: Store
    outside: dict[Slot, Value]
    older_slots: int
    slots: list[Slot] = field(default_factory=list)

    def before(self) -> list[Value]:
        self.store.written = dict(self.outside)
        return [slot.read() for slot in self.slots]

    def enter(self, values: Sequence[Value]) -> None:
        self.store.written = {**self.outside, **dict(zip(self.slots, values, strict=True))}

    def leave(self) -> list[Value]:
        store = self.store
        local = set(store.slots[self.older_slots :]) - store._lasting
        changed = [s for s, value in store.written.items() if self.outside.get(s) is not value]
        if new := [slot for slot in changed if slot not in local and slot not in self.slots]:
            self.slots += new
            raise _NotCarried(self)
        return [slot.read() for slot in self.slots]

    def unpack(self, pattern: Sequence[Any], values: Sequence[Value]) -> list[Any]:
        """`pattern` with its tensors taken from `values`, whose remainder goes to the slots."""
        remaining = iter(values)
        items = [next(remaining) if isinstance(item, Value) else item for item in pattern]
        self.enter(list(remaining))
        return items


def _tensors(items: Sequence[Any]) -> list[Value]:
    return [item for item in items if isinstance(item, Value)]


def _same_resources(first: Sequence[Any], second: Sequence[Any]) -> None:
    for a, b in zip(first, second, strict=True):
        if a is not b and not (isinstance(a, Value) and isinstance(b, Value)):
            raise GraphFerryError("choosing between resources at run time is not supported")
