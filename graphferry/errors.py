"""The exceptions that graphferry raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager


class GraphFerryError(Exception):
    """An expected failure: the message names the cause and, where there is one, the next step."""

    names_node = False
    """Whether the message already names the source node."""
    keeps_class = False
    """Whether callers catch this class by name, so that it must survive a change of message."""


class InternalError(GraphFerryError):
    """A bug in graphferry, never blamed on the model or its inputs.

    Code that catches `GraphFerryError` to retry, reword or carry on must let this one through.
    """

    keeps_class = True


class NodeError(GraphFerryError):
    """A failure whose message already names the source node."""

    names_node = True


class NoOpNameFoundException(GraphFerryError):
    """An op has no counterpart in the other op set.

    `ops` maps each such op type to the names of the nodes that use it, and `counts` to their number.
    """

    names_node = True
    stop_before: Sequence[str] = ()
    """Tensors to ask for as outputs, so that those ops are not needed."""
    start_after: Sequence[str] = ()
    """Tensors to cut, to the same end."""

    def __init__(self, message: str, ops: Mapping[str, Sequence[str]] | None = None) -> None:
        super().__init__(message)
        self.ops = {op: list(nodes) for op, nodes in (ops or {}).items()}

    @property
    def counts(self) -> dict[str, int]:
        return {op: len(nodes) for op, nodes in self.ops.items()}

    @classmethod
    def listing(
        cls, headline: str, ops: Mapping[str, Sequence[str]], advice: Sequence[str] = ()
    ) -> NoOpNameFoundException:
        """One error for all of `ops`, the most used first."""
        width = max(len(printable(op)) for op in ops)
        rows = [
            f"  {printable(op):<{width}}  {counted(len(nodes), 'node')}, "
            f"{'first ' if len(nodes) > 1 else ''}{nodes[0]!r}"
            for op, nodes in sorted(ops.items(), key=lambda item: -len(item[1]))
        ]
        return cls("\n".join([headline, *rows, *advice]), ops)


BAD_DATA = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    AssertionError,
    MemoryError,
    RecursionError,
)
"""What code raises when a file has chosen its arguments, and chosen them badly."""


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Around the reading of a model: whatever no check has named is still a refusal."""
    try:
        yield
    except OSError as error:
        name = printable(str(error.filename or "the model"))
        raise GraphFerryError(f"cannot read {name}: {error.strerror or error}") from error
    except BAD_DATA as error:
        raise GraphFerryError(
            f"the model is damaged, or has a form that is not supported: {_cause(error)}"
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, RecursionError):
        return "calls, conditionals and loops are nested too deeply for Python's recursion limit"
    return repr(error) if isinstance(error, KeyError) else str(error) or repr(error)


def at_node(name: str, op_type: str, error: Exception) -> GraphFerryError:
    """`error`, restated to name the source node where it arose."""
    if isinstance(error, GraphFerryError) and error.names_node:
        return error
    where = f"node {name!r} ({printable(op_type)})" if name else printable(op_type)
    if isinstance(error, GraphFerryError) and error.keeps_class:
        restated = type(error)(f"{where}: {error}")
        restated.names_node = True
        return restated
    return NodeError(f"{where}: {_cause(error)}")


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name in a model cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestions(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name; empty when nothing is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.5)
    return f" Did you mean {', '.join(repr(by_folded[c]) for c in close)}?" if close else ""
