"""A graph as text, for people and tests to read. Nothing parses it."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from itertools import count
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from graphferry.errors import printable
from graphferry.graph.dtypes import dtype_name

if TYPE_CHECKING:
    from graphferry.graph.core import Graph, Node, Value

P = ParamSpec("P")
PASS_LOG = logging.getLogger("graphferry.passes")
_MOST_SHOWN = 8
_LONGEST_ATTRIBUTE = 42


def format_graph(graph: Graph, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> str:
    """One line for each node. `inputs` and `outputs` name the graph's first ends."""
    names = {value: name for name, value in reversed(list(graph.names.items()))}
    names |= zip(graph.outputs, outputs, strict=False)
    names |= zip(graph.inputs, inputs, strict=False)
    return "\n".join(_Printer(names).graph("graph", graph))


def logged(function: Callable[P, Graph]) -> Callable[P, Graph]:
    """Decorate a pass, so that each graph that it changes goes to `PASS_LOG` at debug level."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Graph:
        result = function(*args, **kwargs)
        if PASS_LOG.isEnabledFor(logging.DEBUG):
            before = next(arg for arg in args if isinstance(arg, type(result)))
            if (text := str(result)) != str(before):
                PASS_LOG.debug("after %s:\n%s", function.__name__, text)
        return result

    return run


class _Printer:
    def __init__(self, names: Mapping[Value, str]) -> None:
        self._labels = {x: f"%{_quoted(name)}" for x, name in names.items() if not x.is_constant}
        taken = set(self._labels.values())
        self._numbers = (label for n in count() if (label := f"%{n}") not in taken)

    def graph(self, title: str, graph: Graph) -> Iterator[str]:
        yield f"{title}({self._declared(graph.inputs)}):"
        for node in graph.nodes:
            yield from (f"  {line}" for line in self._node(node))
        yield f"  return {', '.join(map(self._operand, graph.outputs))}".rstrip()

    def _node(self, node: Node) -> Iterator[str]:
        parameters = node.op.signature.parameters
        bodies = {k: a for k, a in node.attrs.items() if any(a is g for g in node.subgraphs)}
        arguments = [self._operand(value) for value in node.inputs] + [
            f"{name}={_attribute(attr)}"
            for name, attr in node.attrs.items()
            if name not in bodies
            and not (name in parameters and _is(attr, parameters[name].default))
        ]
        origin = f"  # {printable(node.source.op_type)}" if node.source.op_type else ""
        yield f"{self._declared(node.outputs)} = {node.op.name}({', '.join(arguments)}){origin}"
        for name, body in bodies.items():
            yield from (f"  {line}" for line in self.graph(name, body))

    def _declared(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self._operand(x)}: {printable(str(x.type))}" for x in values)

    def _operand(self, value: Value) -> str:
        if not value.is_constant:
            if value not in self._labels:
                self._labels[value] = next(self._numbers)
            return self._labels[value]
        data = value.known
        is_short = isinstance(data, np.ndarray) and data.ndim < 2 and data.size <= _MOST_SHOWN
        if is_short and not (data.ndim and value.is_weight):
            items = ", ".join(f"{item!s:.40}" for item in data.flat)
            return f"[{items}]" if data.ndim else items
        return f"@{_quoted(value.name)}" if value.name else f"<{value.type}>"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w./:-]+", name, re.ASCII) else repr(name)


def _is(attr: Any, default: Any) -> bool:
    return type(attr) is type(default) and bool(attr == default)


def _attribute(attr: Any) -> str:
    if isinstance(attr, np.dtype):
        return dtype_name(attr)
    text = f"{attr:.7g}" if isinstance(attr, float) else repr(attr)
    return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."
