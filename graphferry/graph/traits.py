"""What an op declares about its meaning, so that no other package keeps a table of ops.

An op with a decomposition needs none: it is judged by the ops that it is made of.
`tests/ops/test_traits.py` holds the traits to the kernels.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Accuracy(enum.Flag):
    """How far the float results of two correct runtimes may be from each other."""

    ROUNDED = 0
    """By a few units in the last place."""
    EXACT = enum.auto()
    """Not at all."""
    SUMMED = enum.auto()
    """More as the terms grow in number, since a runtime may add them one by one."""
    ABSOLUTE = enum.auto()
    """By an absolute error near zero, as onnxruntime's sigmoid is."""
    ITERATIVE = enum.auto()
    """By the error of a series or an iteration, which each runtime stops where it likes."""


EXACT, SUMMED, ABSOLUTE, ITERATIVE = Accuracy


class Within(NamedTuple):
    """Values that an input can safely be given. Both bounds are included, and keep off any pole."""

    low: float = -math.inf
    high: float = math.inf
    being: Sequence[str] = ()
    """Any of whole, nonzero, distinct and sorted; or, of a string, number, image or sound."""


POSITIVE, UNIT, FRACTION = Within(0.05), Within(-0.95, 0.95), Within(0.05, 0.95)
NONZERO = Within(being=["nonzero"])
COUNT, SIZE = Within(0, 7, ["whole"]), Within(1, 4, ["whole"])
IMAGE_AXES, MATRIX_AXES = slice(1, None), slice(-2, None)


@dataclass(eq=False, repr=False, kw_only=True)
class Traits:
    """The fields of `Op` that describe it. Each is a keyword of `primitive` and `composite`."""

    elementwise: bool = False
    """Its inputs broadcast, and each output element depends on the matching input elements."""
    commutative: bool = False
    """On numbers, its two inputs may change places."""
    moves: Sequence[int] | Literal["all"] = ()
    """The inputs whose elements it only copies, to places that its other inputs decide."""
    along: str | slice | None = None
    """The axes of its first input that it works along: an attribute's name, or a slice of them all.

    It treats every position on the other axes alike and alone, and keeps those axes in order.
    """
    reduces: bool = False
    """It combines the elements on the axes `along`, and their order does not matter."""
    domain: Mapping[int, Within] = field(default_factory=dict)
    """By position, the inputs that cannot take every value. Generated inputs keep within it."""
    accuracy: Accuracy = Accuracy.ROUNDED
    discontinuous: bool = False
    """Its float result has a jump, or an edge beyond which it is NaN, that a last bit can cross."""
    modular: bool = False
    """On integers, its result has the same bits whether they are signed or not."""
    depends_on_width: bool = False
    """It would give another result if it were computed in a wider dtype and cast back."""
    never_fails: bool = False
    """It raises nothing once its types are accepted. An elementwise op promises this of floats."""

    def moved(self, count: int) -> Sequence[int]:
        """The positions in `moves`, for a node with `count` inputs."""
        return range(count) if self.moves == "all" else self.moves

    def axes_along(self, attrs: Mapping[str, Any], rank: int) -> Any:
        """The axes in `along`, as a node with `attrs` gives them, for a first input of `rank`."""
        assert self.along is not None
        return attrs[self.along] if isinstance(self.along, str) else range(rank)[self.along]
