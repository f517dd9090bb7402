"""The unit of work, which is the same in this process and on a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError, restated
from graphferry.graph.dtypes import Array
from graphferry.graph.types import format_shape


@dataclass(frozen=True, eq=False)
class Part:
    """A few batches, which are computed and saved together."""

    key: str
    shard: str
    rows: range
    feeds: Mapping[str, Array]
    row_shapes: Mapping[str, tuple[int, ...]]
    """The shape that one row gives for each output."""


Finished = tuple[str, dict[str, Array]]
"""A part's key and its results."""
Compute = Callable[[Iterable[Part]], Iterator[Finished]]


@dataclass(frozen=True, eq=False)
class Work:
    """What all the parts of a job share."""

    model: Model
    whole: Mapping[str, Any]
    batch_size: int
    guarded: Mapping[Any, Model] = field(default_factory=dict)
    """Forms of `model` that check their indices, by the shapes of the rows that they take."""

    def __call__(self, part: Part) -> Finished:
        starts = range(0, len(part.rows), self.batch_size)
        batches = [self._batch(part, slice(start, start + self.batch_size)) for start in starts]
        return part.key, {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}

    def _batch(self, part: Part, chosen: slice) -> dict[str, Array]:
        rows = part.rows[chosen]
        model = self.guarded.get(tuple(x.shape[1:] for x in part.feeds.values()), self.model)
        try:
            results = model.run({**self.whole, **{n: x[chosen] for n, x in part.feeds.items()}})
            for name, (run, *rest) in part.row_shapes.items():
                if results[name].shape != (expected := (run * len(rows), *rest)):
                    raise GraphFerryError(
                        f"output {name!r} has shape {format_shape(results[name].shape)}, "
                        f"not {format_shape(expected)}, so the batches cannot be joined"
                    )
        except GraphFerryError as error:
            raise restated(f"rows {rows[0]} to {rows[-1]} of {part.shard}", error) from error
        return results
