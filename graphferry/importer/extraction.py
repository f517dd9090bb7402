"""What passes between a format and the references that run its models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from graphferry.graph import Program
from graphferry.importer.listing import SourceTensor
from graphferry.importer.request import Request


class Part(NamedTuple):
    """The part of a source that became `program`."""

    source: Any
    request: Request
    program: Program
    tensors: Mapping[str, SourceTensor]
    """Those that are to be fetched after the outputs."""
    calls: Sequence[str]
    """The calls that must be inlined to reach them."""


@dataclass(frozen=True)
class Extract:
    """A `Part`, in the form that a reference runs."""

    outputs: Sequence[str]
    """The reference's names for the program's outputs."""
    fixed: Mapping[str, Any]
    """Fed in every run."""
    write: Callable[[Path], object] = lambda folder: None
    """Puts the model's files in the reference's folder."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The reference's names for the inputs, where they differ."""
    plan: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else its `start` needs, as JSON data."""


class Reproducer(NamedTuple):
    name: str
    """The name of the model's file."""
    write: Callable[[Path], object]
    feeds: Mapping[str, Any]


def whole_model(part: Part) -> Extract:
    """For a reference that opens the model's own file, and can feed and fetch any tensor of it."""
    fixed = {str(x): value.known for x, value in part.source.resolve(part.request).fixed.items()}
    return Extract(part.program.outputs, fixed, plan={"path": str(part.source.path.resolve())})
