"""Putting source nodes, which a file may list in any order, after what they depend on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from graphferry.errors import GraphFerryError
from graphferry.limits import check_limit

T = TypeVar("T", bound=Hashable)


class CycleError(GraphFerryError):
    def __init__(self, name: object) -> None:
        super().__init__(f"the graph has a cycle: {name!r} depends on itself")
        self.name = name


def dependency_order(roots: Iterable[T], dependencies: Callable[[T], Iterable[T]]) -> list[T]:
    """`roots` and all that they depend on, each after its dependencies."""
    order: list[T] = []
    finished: dict[T, bool] = {}
    for root in roots:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, iter(dependencies(root)))]
        while stack:
            item, pending = stack[-1]
            for dependency in pending:
                if dependency not in finished:
                    finished[dependency] = False
                    stack.append((dependency, iter(dependencies(dependency))))
                    break
                if not finished[dependency]:
                    raise CycleError(dependency)
            else:
                finished[item] = True
                order.append(item)
                stack.pop()
    return order


def check_calls(main: Sequence[Sequence[T]], body: Callable[[T], Sequence[Sequence[T]]]) -> None:
    """Refuse recursion, and calls that would inline to more than the limits allow.

    A graph is given as a list with, for each of its nodes, the functions that the node calls.
    """

    def callees(graph: Sequence[Sequence[T]]) -> list[T]:
        return [function for node in graph for function in node]

    try:
        order = dependency_order(callees(main), lambda function: callees(body(function)))
    except CycleError as error:
        raise GraphFerryError(
            f"the function {error.name!r} calls itself; recursion is not supported"
        ) from None
    sizes: dict[T, int] = {}
    depths: dict[T, int] = {}
    for function in order:
        called = callees(graph := body(function))
        sizes[function] = len(graph) + sum(sizes[callee] for callee in called)
        depths[function] = 1 + max((depths[callee] for callee in called), default=0)
        check_limit("call_depth", depths[function], "the depth of function calls")
    total = len(main) + sum(sizes[function] for function in callees(main))
    check_limit("nodes", total, "the number of nodes after inlining functions")
