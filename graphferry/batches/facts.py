"""What can be said of a value in a trial batch, whatever the data in its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import printable
from graphferry.graph import Node, TensorType, Value
from graphferry.graph.dtypes import Array


@dataclass(frozen=True)
class Rows:
    """Each place on `axis` depends on one row alone: the rows take turns, `run` places each."""

    axis: int
    run: int = 1
    numbered_by: str = ""
    """The node that numbered the rows, if the value depends on a row's place in its batch."""


@dataclass(frozen=True, eq=False)
class Sized:
    """It depends on the number of rows but not on their data, as a shape does."""

    contents: Sequence[Array]
    """One for each of `Trial.sizes`."""


@dataclass(frozen=True)
class Mixed:
    """It may come out differently if the rows are split into batches."""

    cause: str


Fact = Rows | Sized | Mixed | list[Any] | None
"""`None` is a value that every batch shares. A sequence may have a list, of its items' facts."""


class Traced(NamedTuple):
    data: Any
    fact: Fact
    slope: Array | None = None
    """For integers computed from row numbers: what each gains when its row moves on by one place.

    It is `None` unless that gain is the same for all data, places and numbers of rows.
    """


class Trial(NamedTuple):
    rows: int
    sizes: Sequence[int]
    """The other numbers of rows, for which whatever is concluded must also hold."""
    guards: dict[Node, Any]
    """Collects the `Guard` of each node that keeps the rows apart only if its indices allow."""


class Unproven(Exception):
    """What a node does that may let rows affect one another, as the rest of a sentence."""


COMBINES = "combines or reorders the rows of a batch"
USES_SIZE = "uses the number of rows in a batch as a value"


def described(node: Node) -> str:
    name, op_type = node.source
    return f"node {name!r} ({printable(op_type)})" if name else f"the op {node.op.name}"


@dataclass(frozen=True)
class Step:
    """A node that has been run on the trial batch."""

    node: Node
    inputs: Sequence[Traced]
    results: Sequence[Any]
    trial: Trial

    @property
    def numbered_by(self) -> str:
        marks = (x.fact.numbered_by for x in self.inputs if isinstance(x.fact, Rows))
        return next(filter(None, marks), "")

    def call(self, *inputs: Any) -> Any:
        """The node's kernel, on other inputs."""
        op: Any = self.node.op
        return op.kernel(*inputs, **self.node.attrs)

    def owners(self, x: Traced) -> Array:
        """For each element of `x`, the row that it depends on, or -1."""
        if x.fact is None:
            return np.broadcast_to(np.int32(-1), x.data.shape)
        if not isinstance(x.fact, Rows):
            raise Unproven(USES_SIZE)
        turns = np.arange(x.data.shape[x.fact.axis], dtype=np.int32) // x.fact.run % self.trial.rows
        return np.broadcast_to(
            turns.reshape(-1, *[1] * (x.data.ndim - x.fact.axis - 1)), x.data.shape
        )

    def rows_in(self, owners: Array) -> Rows:
        """The fact that `owners` amounts to."""
        for axis, size in enumerate(owners.shape):
            turns = owners.max(tuple(set(range(owners.ndim)) - {axis}))
            run = int(np.argmax(turns > 0))
            if run and size % (run * self.trial.rows) == 0:
                expected = self.owners(Traced(owners, Rows(axis, run)))
                if turns.min() == 0 and ((owners == expected) | (owners < 0)).all():
                    return Rows(axis, run, self.numbered_by)
        raise Unproven(COMBINES)

    def shape_at(self, x: Traced, size: int) -> tuple[int, ...]:
        """The shape that `x` would have in a batch of `size` rows."""
        shape = list(x.data.shape)
        if isinstance(x.fact, Rows):
            shape[x.fact.axis] = shape[x.fact.axis] // self.trial.rows * size
        return tuple(shape)

    def result_shapes(self) -> list[list[Any]]:
        """For each of the trial's other sizes, the shapes that the op's type rule gives."""
        op: Any = self.node.op
        shapes = []
        for position, size in enumerate(self.trial.sizes):
            values = []
            for x in self.inputs:
                type = TensorType(x.data.dtype, self.shape_at(x, size))
                known = x.fact.contents[position] if isinstance(x.fact, Sized) else x.data
                is_rows = isinstance(x.fact, Rows)
                values.append(Value(type, scope=self) if is_rows else Value(type, known=known))
            types = op.types(*values, **self.node.attrs)
            shapes.append([type.shape for type in (types if self.node.returns_tuple else [types])])
        return shapes
