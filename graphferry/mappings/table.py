"""The table that translates one framework's op types, and the rules that every mapping obeys."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from graphferry.errors import (
    GraphFerryError,
    NoOpNameFoundException,
    as_extension,
    is_builtin,
    printable,
    suggestions,
)
from graphferry.graph import Op, Value
from graphferry.graph.signatures import check_call, described

F = TypeVar("F", bound=Callable[..., Any])
Overrides = Mapping[str, Callable[..., Any]]
"""A user's mappings for one model, by node name or op type."""
_ANY = "**"


@dataclass(frozen=True)
class OpMapping:
    """How one source op type becomes graph ops.

    `function` takes the source inputs positionally, and the source attributes as keywords.
    """

    source_op: str
    function: Callable[..., Any]
    op: Op | None = None
    """The op that means the same, if there is one."""
    since: int = 1
    """The first opset version that it applies to."""
    ignores: Collection[str] = ()
    """Attributes that cannot change the result, such as hints for a GPU."""
    limits: str = ""
    """The forms that it refuses, in a sentence for the docs."""
    is_nonstandard: bool = False
    """Whether it also applies at an opset that does not define the op."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        """The keywords that `function` takes, among them `_ANY` if it takes all."""
        if isinstance(self.function, Op):
            return frozenset()
        parameters = inspect.signature(self.function).parameters.values()
        names = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        return names | {_ANY for p in parameters if p.kind is p.VAR_KEYWORD}

    @property
    def takes_any_attribute(self) -> bool:
        return _ANY in self.keywords

    def apply(
        self,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any],
        implied: Collection[str] = (),
        site: Any = None,
    ) -> Any:
        """Call the mapping. Any attribute that it leaves unread, unless `implied`, is an error.

        A mapping that has a keyword `site` is given the importer's view of the node there.
        """
        keywords = self.keywords | set(attrs) if self.takes_any_attribute else self.keywords
        unread = [
            f"{name}={attrs[name]!r}"
            for name in attrs
            if name not in keywords and name not in implied and name not in self.ignores
        ]
        if unread:
            raise GraphFerryError(f"the attribute {', '.join(unread)} is not supported")
        given = {name: attr for name, attr in attrs.items() if name in keywords}
        if "site" in keywords:
            given["site"] = site
        if isinstance(self.function, Op):
            return self.function(*map(_operand, inputs))
        if not is_builtin(self.function):
            extension = as_extension(self.function, f"your mapping of {printable(self.source_op)}")
            return extension(*inputs, **given)
        check_call(self.function, inputs, given)
        return self.function(*inputs, **given)


def _operand(item: Any) -> Value | list[Value]:
    if not isinstance(item, Value | list):
        raise GraphFerryError(f"an input must be a tensor, but is {described(item)}")
    return item


@dataclass
class MappingTable:
    framework: str
    mappings: dict[str, list[OpMapping]] = field(default_factory=dict)
    """For each source op type, its mappings from the oldest version to the newest."""
    aliases: dict[str, Op] = field(default_factory=dict)
    """Names that the framework's API has for an op, but that never appear in its graphs."""

    def __call__(self, *source_ops: str, **details: Any) -> Callable[[F], F]:
        """Register the decorated function for `source_ops`, with the fields of `OpMapping`."""

        def register(function: F) -> F:
            for source_op in source_ops:
                self._add(OpMapping(source_op, function, **details))
            return function

        return register

    def renames(self, rows: Mapping[str, Op], **details: Any) -> None:
        """Register source ops that differ from ours in name alone."""
        for source_op, op in rows.items():
            self._add(OpMapping(source_op, op, op, **details))

    def _add(self, mapping: OpMapping) -> None:
        versions = self.mappings.setdefault(mapping.source_op, [])
        if any(other.since == mapping.since for other in versions):
            raise GraphFerryError(f"{self.framework} op {mapping.source_op!r} is already mapped")
        versions.append(mapping)
        versions.sort(key=lambda other: other.since)

    def find(self, source_op: str, version: float = float("inf")) -> OpMapping | None:
        """The newest mapping that applies at `version`."""
        return next((m for m in self.mappings.get(source_op, [])[::-1] if m.since <= version), None)

    def op_for(self, source_op: str) -> Op:
        mapping = self.find(source_op)
        op = mapping.op if mapping else self.aliases.get(source_op)
        if op is None:
            reason = (
                "is imported by expansion, and has no one-to-one name."
                if mapping
                else f"has no mapping.{suggestions(source_op, self.mappings)}"
            )
            message = f"{self.framework} op {source_op!r} {reason}"
            raise NoOpNameFoundException(message, {source_op: []})
        return op

    def names_for(self, op: Op) -> list[str]:
        """The source op types that mean `op`, the preferred one first."""
        mapped = [name for name, versions in self.mappings.items() if versions[-1].op is op]
        return mapped + [name for name, other in self.aliases.items() if other is op]


def override(
    overrides: Overrides, keys: Iterable[str], source_op: str, attrs: Callable[[], Iterable[str]]
) -> OpMapping | None:
    """The user's mapping for the first of a node's `keys` that has one.

    It takes only the attributes that it asks for, of those that `attrs` gives.
    """
    for key in keys:
        if key in overrides:
            return OpMapping(source_op, overrides[key], ignores=frozenset(attrs()))
    return None


def choice(value: Any, options: Mapping[Any, Any], attribute: str) -> Any:
    """What an attribute's `value` stands for, or a refusal that lists the supported values."""
    if value not in options:
        supported = ", ".join(map(repr, options))
        raise GraphFerryError(f"{attribute}={value!r} is not supported (only {supported})")
    return options[value]
