"""The exceptions that graphferry raises on purpose."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any


class GraphFerryError(Exception):
    """An expected failure: the message names the cause and, where there is one, the next step."""

    names_node = False
    """Whether the message already names the source node."""
    keeps_class = False
    """Whether callers catch this class by name, so that it must survive a change of message."""
    stop_before: Sequence[str] = ()
    """Tensors to ask for as outputs, so that what was refused is not needed."""
    start_after: Sequence[str] = ()
    """Tensors to cut, to the same end."""
    other_outputs: Sequence[Sequence[str]] = ()
    """Choices of outputs that need less of it, if not none."""
    working_opset: int | None = None
    """The lowest ONNX opset, after the one that was asked for, in which the model can be written."""


class ChoiceNeeded(GraphFerryError):
    """The file holds several models. The request's `field` must be one of `choices`."""

    def __init__(self, message: str, field: str = "", choices: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.field, self.choices = field, choices


class UnknownDtype(GraphFerryError):
    """Neither the file nor the request gives a dtype to the input `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class InternalError(GraphFerryError):
    """A bug in graphferry, never blamed on the model or its inputs.

    Code that catches `GraphFerryError` to retry, reword or carry on must let this one through.
    """

    keeps_class = True

    @classmethod
    def from_exception(cls, error: BaseException, where: str = "") -> InternalError:
        return cls(
            f"{where}{': ' if where else ''}unexpected {printable(_described(error))}\n"
            "This is a bug in graphferry. Please report it with the traceback, which --debug shows."
        )


class NoOpNameFoundException(GraphFerryError):
    """An op has no counterpart in the other op set.

    `ops` maps each such op type to the names of the nodes that use it, and `counts` to their number.
    """

    names_node = True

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


BAD_DATA = (ValueError, IndexError, ArithmeticError, MemoryError, RecursionError)
"""How NumPy and Python reject shapes, indices and numbers that a model has chosen badly."""

BUGS = (TypeError, AttributeError, AssertionError, NameError, KeyError, StopIteration, RuntimeError)
"""What faulty code raises. Input that could lead to one of these has to be checked beforehand."""


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Around the reading of a model: bad data is a refusal, and a bug is an `InternalError`."""
    try:
        yield
    except OSError as error:
        name = printable(str(error.filename or "the model"))
        raise GraphFerryError(f"cannot read {name}: {error.strerror or error}") from error
    except BAD_DATA as error:
        raise GraphFerryError(
            f"the model is damaged, or has a form that is not supported: {_cause(error)}"
        ) from error
    except BUGS as error:
        raise restated("while reading the model", error) from error


@contextmanager
def suppress_refusal() -> Iterator[None]:
    """Like `suppress(GraphFerryError)`, but an `InternalError` comes through."""
    try:
        yield
    except InternalError:
        raise
    except GraphFerryError:
        pass


def is_builtin(function: Callable[..., Any]) -> bool:
    """Whether `function` is graphferry's own code."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] == "graphferry"


def as_extension(function: Callable[..., Any], description: str) -> Callable[..., Any]:
    """Wrap a user's `function`, so that what it raises is not taken for a bug in graphferry."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault("graphferry_extension", description)
            raise

    return call


def is_bug(error: BaseException) -> bool:
    """Whether graphferry is at fault, and not the model, the machine or a user's extension."""
    if isinstance(error, GraphFerryError):
        return isinstance(error, InternalError)
    return not isinstance(error, (*BAD_DATA, OSError)) and not _extension(error)


def _extension(error: BaseException) -> str | None:
    return getattr(error, "graphferry_extension", None)


def _cause(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, RecursionError):
        return "calls, conditionals and loops are nested too deeply for Python's recursion limit"
    if not isinstance(error, GraphFerryError) and (extension := _extension(error)):
        return f"{extension} raised {_described(error)}"
    return str(error) or repr(error)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def restated(where: str, error: BaseException) -> GraphFerryError:
    """`error` as a `GraphFerryError` whose message starts with `where`."""
    if isinstance(error, GraphFerryError) and error.keeps_class:
        return type(error)(f"{where}: {error}")
    if is_bug(error):
        return InternalError.from_exception(error, where)
    return GraphFerryError(f"{where}: {_cause(error)}")


def at_node(name: str, op_type: str, error: Exception) -> GraphFerryError:
    """`error`, restated to name the source node where it arose."""
    if isinstance(error, GraphFerryError) and error.names_node:
        # A copy, since raising an error from itself would lose its cause.
        return copy.copy(error)
    where = f"node {name!r} ({printable(op_type)})" if name else printable(op_type)
    named = restated(where, error)
    named.names_node = True
    return named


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
