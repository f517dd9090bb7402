"""What a user asks of an import."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphferry.errors import GraphFerryError, UnknownDtype, suggestions
from graphferry.graph import OptionalType, SequenceType, TensorType, Type
from graphferry.graph.types import compatible, merge_shapes

InputSpec = Type | Sequence[int | None] | None
"""A type, a shape alone, or `None` to keep what the source says."""


@dataclass(frozen=True)
class Request:
    outputs: Sequence[str] | None = None
    inputs: Mapping[str, InputSpec] = field(default_factory=dict)
    """Tensors to be fed. One that the source computes is cut from what computes it."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Tensors to replace by constants."""
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Mappings by node name or op type."""
    signature: str | None = None
    tags: Sequence[str] | None = None
    all_outputs: bool = False
    """Whether the tensors on the way to the outputs are wanted too. See `SourceModel.explicit`."""

    @classmethod
    def of(
        cls,
        inputs: Sequence[str] | Mapping[str, InputSpec] | None,
        outputs: Sequence[str] | None,
        signature: str | None,
        overrides: Mapping[str, Callable[..., Any]] | None,
        fixed: Mapping[str, Any] | None,
        tags: Sequence[str] | None,
    ) -> Request:
        """From the arguments of `load`."""
        if not isinstance(inputs, Mapping):
            inputs = dict.fromkeys(_names(inputs) or ())
        if outputs == "all":
            return replace(
                cls.of(inputs, None, signature, overrides, fixed, tags), all_outputs=True
            )
        if (outputs := _names(outputs)) == []:
            raise GraphFerryError("outputs is empty; pass None to have them inferred")
        return cls(outputs, inputs, fixed or {}, overrides or {}, signature, _names(tags))


def _names(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def refined(name: str, declared: Type | None, spec: InputSpec) -> Type:
    """The type of the input `name`, from what the source declares and what the user adds."""
    if declared is None:
        if not isinstance(spec, Type):
            raise UnknownDtype(
                f"the dtype of {name!r} is unknown; give it a TensorType in inputs=, "
                "or a type with --shape NAME=float32[?,8]",
                name,
            )
        return spec
    if spec is None or (isinstance(spec, Type) and spec == declared):
        return declared
    if isinstance(declared, TensorType) and not isinstance(spec, SequenceType | OptionalType):
        given = spec if isinstance(spec, TensorType) else TensorType(declared.dtype, spec)
        if given.dtype == declared.dtype and compatible(given.shape, declared.shape):
            return TensorType(given.dtype, merge_shapes(given.shape, declared.shape))
        spec = given
    raise GraphFerryError(f"input {name!r} is {declared}, which does not fit {spec}")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> GraphFerryError:
    return GraphFerryError(f"the model has no {kind} named {name!r}.{suggestions(name, known)}")
