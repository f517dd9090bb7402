"""The static types of op calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
)

from graphferry.graph.core import Value
from graphferry.graph.dtypes import Array

if TYPE_CHECKING:
    from graphferry.graph.op import Op

    Operands: TypeAlias = Any
else:
    Operands = Array
"""Annotates a kernel's `*inputs`: they are arrays to the kernel, and anything to its callers."""

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)


class Signature(Generic[P, R]):
    """How an op is called, if `P` are the parameters that it was declared with.

    Positional arguments may be anything, since numbers, lists and arrays become values. Keywords
    are checked against the parameters that are left. The result is `R`. For arrays alone it is
    left open, since it is an array or a value according to whether a graph is being built.
    """

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def __call__(self, x: Array, /, *rest: Array | complex | Sequence[int], **attrs: Any) -> Any: ...
        @overload
        def __call__(self, *args: Any) -> R: ...
        @overload
        def __call__(self, *args: P.args, **attrs: P.kwargs) -> R: ...
        @overload
        def __call__(self: Signature[Concatenate[Any, Q], R], a: Any, /,
                     *rest: Q.args, **attrs: Q.kwargs) -> R: ...
        @overload
        def __call__(self: Signature[Concatenate[Any, Any, Q], R], a: Any, b: Any, /,
                     *rest: Q.args, **attrs: Q.kwargs) -> R: ...
        @overload
        def __call__(self: Signature[Concatenate[Any, Any, Any, Q], R], a: Any, b: Any, c: Any, /,
                     *rest: Q.args, **attrs: Q.kwargs) -> R: ...
        @overload
        def __call__(self: Signature[Concatenate[Any, Any, Any, Any, Q], R],
                     a: Any, b: Any, c: Any, d: Any, /, *rest: Q.args, **attrs: Q.kwargs) -> R: ...
        @overload
        def __call__(self, *args: Any, out: Array, **attrs: Any) -> Array: ...
        def __call__(self, *args: Any, **attrs: Any) -> Any: ...  # type: ignore[misc]
        # fmt: on


class Declaration(Protocol):
    """The decorator that makes an op of a kernel or a decomposition."""

    @overload
    def __call__(
        self, function: Callable[P, Array | Value | list[Any] | None], /
    ) -> Op[P, Value]: ...
    @overload
    def __call__(self, function: Callable[P, tuple[Any, ...]], /) -> Op[P, tuple[Value, ...]]: ...


def declares(
    signature: Callable[P, object],
) -> Callable[[Callable[Q, Op]], Callable[Q, Op[P, Value]]]:
    """Mark a function that makes ops with the parameters of `signature`."""
    return lambda factory: factory
