"""Leaving out a model's run-time checks, for the formats that have none."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import printable
from graphferry.graph import Graph, Node, Program, Value, rewrite

_USERS_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


def without_checks(graph: Graph) -> Graph:
    """An exporter does this first, so that what only the checks read is never exported."""
    return rewrite(graph, _as_passed) if any(node.has_effect for node in graph.nodes) else graph


def _as_passed(node: Node, inputs: Sequence[Value]) -> Value | None:
    return ops.constant(True) if node.op is ops.check else None


def dropped_check_notes(program: Program, format: str) -> list[str]:
    """A note for each check that the model's author wrote."""
    checks = (node.source for node in program.graph.walk() if node.op is ops.check)
    return [
        f"dropped {source.op_type} {printable(source.name)!r}, since {format} has no run-time checks"
        for source in dict.fromkeys(checks)
        if source.op_type in _USERS_CHECKS
    ]
