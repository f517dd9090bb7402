"""What a user asks of an export, and what an exporter tells of the file that it wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    format: str | None = None
    opset: int | None = None
    channels_first: Sequence[str] = ()
    """Inputs and outputs that the file has with their last axis moved to second place."""
    channels_last: Sequence[str] = ()
    """Those that it has with their second axis moved to the end."""
    rename: Mapping[str, str] = field(default_factory=dict)
    """The file's name for each input or output that is to have another."""
    float16: bool = False
    """Whether to store weights as float16. A format that folds weights has to do so itself."""


@dataclass(frozen=True)
class Written:
    renamed_inputs: Mapping[str, str] = field(default_factory=dict)
    """The new name of each input that was renamed, as asked or as the format demands."""
    renamed_outputs: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    """What the user should be told, such as each check that was dropped."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """For each output that holds new state, the input to feed it to in the next run."""
