"""The program in a `.ferry` file, made by calling its ops again so that each checks its inputs."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import ref

from graphferry import ops
from graphferry.errors import (
    BAD_DATA,
    GraphFerryError,
    InternalError,
    NoOpNameFoundException,
    counted,
    printable,
    restated,
)
from graphferry.formats.ferry import records
from graphferry.formats.ferry.container import ZIP_DAMAGE, natural, read_archive, stored_dtype
from graphferry.formats.ferry.records import checked
from graphferry.graph import (
    OPS,
    Graph,
    Node,
    OptionalType,
    Program,
    SequenceType,
    Source,
    TensorType,
    Type,
    Value,
    constant,
    inline,
    rewrite,
)
from graphferry.graph.feeds import conform
from graphferry.graph.program import Metadata, UnusedInput
from graphferry.graph.signatures import check_call, fits
from graphferry.limits import LimitExceeded, check_limit

Record = Mapping[str, Any]

_UNINFERRED: Any = object()
"""Stands for each value's type until its op is called. It equals no type, so no call is skipped."""


class FerryFile:
    """An opened file. Its attributes can be read even if some of its ops are not registered."""

    def __init__(self, path: Path, contents: tuple[Record, list[Any]] | None = None) -> None:
        """With `contents`, a document and its tensors, `path` only names them in messages."""
        self.path = path
        with self._refusing():
            document, tensors = contents or _read(path)
            self._document: Record = checked(document, records.DOCUMENT)
            self._tensors: list[Any] = tensors
            self.inputs = _named_types(self._document["inputs"])
            self.outputs = _names(self._document["outputs"])
            self.op_counts: Counter[str] = Counter()
            self._missing: dict[str, list[str]] = {}
            self._size = 0
            self._take_stock(self._document["graph"], depth=0)
            self.parameter_bytes = sum(tensor.nbytes for tensor in self._tensors)

    def program(self) -> Program:
        if self._missing:
            raise NoOpNameFoundException.listing(
                f"{self.path} needs {counted(len(self._missing), 'op')} that graphferry lacks",
                self._missing,
                ["Declare your own ops before loading (docs/extending.md), or upgrade graphferry."],
            )
        with self._refusing():
            document = self._document
            state = _named_types(document["state"])
            constants = [self._constant(record) for record in document["constants"]]
            types = [*self.inputs.values(), *state.values()]
            outline = _outline(document["graph"], constants)
            outline.fixed_weights = frozenset(_names(document["fixed_weights"]))
            ends = (len(types), len(self.outputs) + len(state))
            if (len(outline.inputs), len(outline.outputs)) != ends:
                raise ValueError("its graph does not fit its lists of inputs and outputs")
            defaults = document["defaults"]
            starts = [checked(item, records.STATE)["data"] for item in document["state"]]
            for name in defaults.keys() - self.inputs.keys():
                raise ValueError(f"it has a default for {name!r}, which is not an input")
            return Program(
                rewrite(outline, input_types=types),
                tuple(self.inputs),
                self.outputs,
                {n: conform(n, self._data(defaults[n]), self.inputs[n]) for n in defaults},
                {
                    name: conform(name, self._data(start), type)
                    for (name, type), start in zip(state.items(), starts, strict=True)
                },
                _unused_inputs(document["unused_inputs"], self.inputs),
                _metadata(document["metadata"]),
            )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (NoOpNameFoundException, InternalError):
            raise
        except GraphFerryError as error:
            refusal = LimitExceeded if isinstance(error, LimitExceeded) else GraphFerryError
            raise refusal(f"cannot open {self.path}: {printable(str(error))}") from error
        except BAD_DATA as error:
            raise GraphFerryError(
                f"{self.path} is damaged or cut short: {printable(str(error))[:200]}; "
                "copy it or convert it again"
            ) from error
        except OSError as error:
            raise GraphFerryError(f"cannot read {self.path}: {error.strerror}") from error
        except Exception as error:
            raise restated(f"while reading {self.path}", error) from error

    def _take_stock(self, graph: Record, depth: int) -> None:
        """Count the ops, and apply the limits before anything is built."""
        check_limit("nesting_depth", depth, "the nesting of conditionals and loops")
        self._size += natural(checked(graph, records.GRAPH)["inputs"])
        for node in graph["nodes"]:
            self._size += max(natural(checked(node, records.NODE)["outputs"]), 1)
            needed = [node["op"]]
            self.op_counts.update(needed)
            if node["op"] == ops.late_bound.name:
                needed.append(checked(node.get("attrs"), {"op": str})["op"])
            for op in needed:
                if op not in OPS:
                    self._missing.setdefault(op, []).append(_source(node).name or op)
            for subgraph in node.get("graphs", {}).values():
                self._take_stock(subgraph, depth + 1)
        check_limit("nodes", self._size, "the graph")

    def _constant(self, record: Record) -> Value:
        data = self._data(checked(record, records.CONSTANT)["data"])
        if "type" in record:
            type = _type(record["type"])
            return Value(type, known=conform("constant", data, type))
        if data is None or isinstance(data, list):
            raise ValueError("a constant that is not a tensor has no type")
        return constant(data, name=record.get("name"))

    def _data(self, record: Any) -> Any:
        if isinstance(record, list):
            return [self._data(item) for item in record]
        return None if record is None else self._tensors[natural(record, len(self._tensors))]


def _read(path: Path) -> tuple[Record, list[Any]]:
    try:
        return read_archive(path)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except ZIP_DAMAGE as error:
        raise ValueError(str(error)) from error


def _outline(graph: Record, constants: list[Value]) -> Graph:
    """The stored graph without its types: fit only to be replayed."""
    scope = object()
    inputs = tuple(Value(_UNINFERRED, scope=scope) for _ in range(graph["inputs"]))
    values, nodes = list(inputs), []

    def find(reference: int) -> Value:
        if not isinstance(reference, int):
            raise ValueError(f"{reference!r:.40} is not the number of a value")
        table, position = (constants, -1 - reference) if reference < 0 else (values, reference)
        return table[natural(position, len(table))]

    for record in graph["nodes"]:
        op = OPS[record["op"]]
        attrs = {name: _attr(attr) for name, attr in record.get("attrs", {}).items()}
        for name, subgraph in record.get("graphs", {}).items():
            if op.rebuild is None or op is ops.late_bound:
                raise ValueError(f"{op.name} takes no subgraph")
            attrs[name] = _outline(subgraph, constants)
        node = Node(op, tuple(map(find, record["inputs"])), attrs, _source(record))
        if op.rebuild and op.is_builtin:
            # Calling any other op checks its arguments.
            check_call(op.rebuild, [inline, *node.inputs], attrs)
        node.outputs = tuple(Value(_UNINFERRED, ref(node), scope) for _ in range(record["outputs"]))
        values += node.outputs
        nodes.append(node)
    names = {name: find(reference) for name, reference in graph["names"].items()}
    return Graph(inputs, tuple(nodes), tuple(map(find, graph["outputs"])), names)


def _source(node: Record) -> Source:
    return Source(*node.get("source", ()))


def _text(text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{text!r:.40} is not a name")
    return text


def _names(names: list[Any]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError(f"{names!r:.40} is not a list of distinct names")
    return tuple(names)


def _named_types(items: list[Record]) -> dict[str, Type]:
    names = _names([checked(record, records.INPUT)["name"] for record in items])
    return {name: _type(record["type"]) for name, record in zip(names, items, strict=True)}


def _unused_inputs(items: list[Record], used: Iterable[str]) -> dict[str, UnusedInput | None]:
    _names([*used, *(checked(record, {"name": str})["name"] for record in items)])
    unused: dict[str, UnusedInput | None] = {}
    for record in items:
        unused[record["name"]] = None
        if "type" in record:
            checked(record, records.UNUSED_INPUT)
            type, position = _type(record["type"]), natural(record["position"], 2**31)
            unused[record["name"]] = UnusedInput(type, position, bool(record["required"]))
    return unused


def _metadata(record: Record) -> Metadata:
    empty = vars(Metadata())
    for key, part in record.items():
        if type(part) is not type(empty.get(key)) or key not in empty:
            raise ValueError(f"{part!r:.40} is not valid as the metadata {key!r:.40}")
        for item in part.values() if isinstance(part, dict) else ():
            if key != "class_labels":
                _text(item)
            elif not isinstance(item, list) or any(type(x) not in (int, str) for x in item):
                raise ValueError(f"{item!r:.40} is not a list of class labels")
    return Metadata(**record)


def _type(record: Record, depth: int = 0) -> Type:
    check_limit("nesting_depth", depth, "the nesting of a type")
    match record:
        case {"sequence": element}:
            return SequenceType(_type(element, depth + 1))
        case {"optional": element}:
            return OptionalType(_type(element, depth + 1))
        case {"dtype": name, "shape": None}:
            return TensorType(stored_dtype(name))
        case {"dtype": name, "shape": list(shape)}:
            sizes = [size if isinstance(size, str | None) else natural(size) for size in shape]
            return TensorType(stored_dtype(name), sizes)
    raise ValueError(f"{record!r:.40} is not a type")


def _attr(record: Any, depth: int = 0) -> Any:
    check_limit("nesting_depth", depth, "the nesting of an attribute")
    match record:
        case list():
            return tuple(_attr(item, depth + 1) for item in record)
        case {"float": str(text)}:
            return float(text)
        case {"complex": [_, _] as parts} if fits(_attr(parts, depth), tuple[float, float]):
            return complex(*_attr(parts, depth))
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"dtype": name}:
            return stored_dtype(name)
        case {"type": type}:
            return _type(type)
        case dict():
            raise ValueError(f"{record!r:.40} is not an attribute")
    return record
