"""What a comparison found."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from graphferry.errors import counted, printable
from graphferry.graph.types import format_shape
from graphferry.parity.reports.html import write_page

NO_COUNTERPART = "no counterpart"


class Verdict(enum.StrEnum):
    VERIFIED = "verified"
    EXPORT_CHECKED = "export checked, import not verified"
    NOT_VERIFIED = "not verified"
    DIFFERS = "results differ"


class Doubt(enum.StrEnum):
    """Why a difference is no fault and no match either."""

    SENSITIVE = "sensitive"
    """Rounding alone moves the tensor so far that a fault could hide in the difference."""
    CHAOTIC = "chaotic"
    """Rounding alone changes the tensor altogether."""


@dataclass(frozen=True)
class Comparison:
    """One tensor, beside the reference's."""

    name: str
    node: str
    """The source node that computes it."""
    type: str
    problem: str | None = None
    """Why it fails the check, if it does."""
    error: float | None = None
    """The accumulated error, as a fraction of the scale; `None` unless floats were compared."""
    tolerance: float | None = None
    """The error that was allowed: the user's, or as much as rounding was found to cause."""
    is_random: bool = False
    """It depends on random draws, so only its shape and dtype were compared."""
    op_type: str = ""
    reads: tuple[str, ...] = ()
    """The compared tensors and the inputs that it is computed from, directly."""
    shape: tuple[int, ...] | None = None
    reference_shape: tuple[int, ...] | None = None
    own_error: float | None = None
    """The error when its node is fed the reference's inputs."""
    note: str | None = None
    """Something to know that is no failure."""
    doubt: Doubt | None = None
    """Set if the difference is large but within rounding, and no closer look has settled it."""

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def status(self) -> str:
        """Either ok or differs; or unmatched, if the other model lacks it and it is not to blame."""
        if not self.ok:
            return "differs"
        return "unmatched" if (self.note or "").startswith(NO_COUNTERPART) else "ok"

    def severity(self) -> tuple[bool, bool, float]:
        """Greater for a worse result."""
        return not self.ok, self.doubt is not None, self.error or 0.0

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        if self.problem:
            detail = self.problem
        elif self.is_random:
            detail = "depends on random draws: only shape and dtype compared"
        elif self.error is None:
            detail = "" if self.note else "identical"
        else:
            detail = f"relative error {self.error:.1e} (tolerance {self.tolerance:.0e})"
        detail = "; ".join(filter(None, (detail, self.note)))
        status = "DIFFERS" if not self.ok else "undecided" if self.doubt else self.status
        return printable(f"{status}  {self.name}  {self.type}  {detail}")


@dataclass(frozen=True)
class Report:
    subject: str
    """What was checked, and what ran it."""
    reference: str
    """What it was checked against, and what ran that."""
    inputs: str
    """What both were fed."""
    outputs: Mapping[str, Comparison]
    tensors: Sequence[Comparison] = ()
    """The source's tensors, in graph order. Empty if only the outputs were compared."""
    warnings: Sequence[str] = ()
    """What makes the verdict prove less than it seems to."""
    feeds: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The inputs that showed the difference, or else the first set."""
    unproven: str | None = None
    """Why nothing was shown of an output, although no difference was found."""

    @property
    def verdict(self) -> Verdict:
        if self.first_divergence is not None:
            return Verdict.DIFFERS
        return Verdict.NOT_VERIFIED if self.unproven else Verdict.VERIFIED

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.VERIFIED

    @property
    def first_divergence(self) -> Comparison | None:
        """The first tensor whose node is at fault, or else the first output that differs."""
        return next((c for c in (*self.tensors, *self.outputs.values()) if not c.ok), None)

    def __bool__(self) -> bool:
        return self.ok

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one web page, which loads nothing else."""
        write_page(self, Path(path))

    def as_dict(self) -> dict[str, Any]:
        first = self.first_divergence
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "unproven": self.unproven,
            "subject": self.subject,
            "reference": self.reference,
            "inputs": self.inputs,
            "first_divergence": first and first.as_dict(),
            "warnings": list(self.warnings),
            "outputs": {name: output.as_dict() for name, output in self.outputs.items()},
            "tensors": [tensor.as_dict() for tensor in self.tensors],
        }

    def __str__(self) -> str:
        header = [f"compared  {self.subject}", f"with      {self.reference}"]
        header.append(f"on        {self.inputs}")
        footer = [*self._findings(), *(f"warning: {warning}" for warning in self.warnings)]
        outputs = [f"  {output}" for output in self.outputs.values()]
        return "\n".join([*map(printable, header), *outputs, *map(printable, footer)])

    def _findings(self) -> list[str]:
        if not self.tensors:
            return []
        faulty = [tensor for tensor in self.tensors if not tensor.ok]
        nodes = len({tensor.node for tensor in faulty})
        summary = f"{counted(len(self.tensors), 'tensor')} compared; "
        if not faulty:
            return [summary + "no node is at fault"]
        first = faulty[0]
        lines = [
            summary + f"{counted(nodes, 'node')} at fault",
            f"first divergence: {first.node} ({first.op_type})",
            f"  tensor   {first.name}  {first.type}",
        ]
        if (
            None not in (first.shape, first.reference_shape)
            and first.shape != first.reference_shape
        ):
            ours, theirs = format_shape(first.shape), format_shape(first.reference_shape)
            lines.append(f"  shapes   {ours}, and {theirs} in the reference")
        if first.reads:
            lines.append(f"  reads    {', '.join(first.reads)}")
        return [*lines, f"  problem  {first.problem}"]
