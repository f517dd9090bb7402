"""Which inputs and outputs of another file stand for the model's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, suppress_refusal
from graphferry.exporter.ends import TO_FIRST, TO_LAST, Move
from graphferry.graph import TensorType, Type, Value
from graphferry.graph.dtypes import is_integer
from graphferry.graph.feeds import spelling
from graphferry.graph.types import Shape, compatible, merge_shapes, tensor_type
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from graphferry.parity.references.runners import Imported


@dataclass(frozen=True)
class Counterpart:
    """Another file, asked for what the model was. Its outputs are in the order of the model's."""

    model: Imported
    original: Imported
    """The model, narrowed to the outputs that both have and the input shapes that both take."""
    inputs: Mapping[str, str]
    """Its name for each of the model's inputs that it has."""
    remarks: Sequence[str] = ()
    input_moves: Mapping[str, Move] = field(default_factory=dict)
    """For the model's inputs that it is known to take with their channels on another axis."""
    output_moves: Mapping[str, Move] = field(default_factory=dict)

    @classmethod
    def of(cls, against: Any, model: Imported) -> Counterpart:
        remarks: list[str] = []
        other, outputs = _opened(against, model, remarks)
        ours = _types(model.program.input_values)
        theirs = {
            name: type
            for name, type in _types(other.program.input_values).items()
            if name not in other.program.defaults or spelling(name, ours)
        }
        pairs = _paired("input", theirs, ours, remarks)
        if lacking := [name for name in theirs if name not in pairs]:
            raise _unpaired("input", lacking[0], other, model, ours)
        inputs = {name: its_name for its_name, name in pairs.items()}
        shapes, moves = {}, {}
        for name, its_name in inputs.items():
            a, b = ours[name], theirs[its_name]
            if isinstance(a, TensorType) and isinstance(b, TensorType):
                move, shape = _best_layout(a.shape, b.shape)
                if move:
                    moves[name] = move
                if compatible(a.shape, shape) and merge_shapes(a.shape, shape) != a.shape:
                    shapes[name] = merge_shapes(a.shape, shape)
        if shapes or outputs != list(model.program.outputs):
            specs = {
                **{n: s for n, s in model.request.inputs.items() if not spelling(n, shapes)},
                **{
                    name: TensorType(tensor_type(ours[name]).dtype, s) for name, s in shapes.items()
                },
            }
            request = replace(model.request, outputs=outputs, inputs=specs)
            model = replace(model, request=request, program=model.source.translate(request))
        if not (model.program.state and other.program.state):
            model, other = replace(model, steps=1), replace(other, steps=1)
        return cls(other, model, inputs, remarks, moves)

    def feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        def laid_out(name: str, x: Any) -> Any:
            return np.moveaxis(x, *self.input_moves[name]) if name in self.input_moves else x

        demanded = {
            name: x
            for name, x in self.original.program.defaults.items()
            if self.inputs.get(name) not in self.model.program.defaults
        }
        given = {
            self.inputs[name]: laid_out(name, x)
            for name, x in {**demanded, **feeds}.items()
            if name in self.inputs
        }
        return self.model.conformed(given)

    def restored(self, outputs: Sequence[Any]) -> list[Any]:
        """Its `outputs`, with the channels that are known to have moved where the model has them."""
        return [
            np.moveaxis(y, *self.output_moves[name][::-1]) if name in self.output_moves else y
            for name, y in zip(self.original.program.outputs, outputs, strict=False)
        ]


def _best_layout(ours: Shape, theirs: Shape) -> tuple[Move | None, Shape]:
    """How the other model has moved the channels, if it has; and its shape in our layout.

    Open sizes fit anything, so the layout in which the most known sizes agree is taken.
    """
    if ours is None or theirs is None or len(ours) != len(theirs) or len(ours) < 3:
        return None, theirs
    batch, *rest = theirs
    layouts = {
        None: theirs,
        TO_FIRST: (batch, *rest[1:], rest[0]),
        TO_LAST: (batch, rest[-1], *rest[:-1]),
    }

    def agreement(layout: tuple[Move | None, Shape]) -> tuple[bool, int]:
        pairs = zip(ours, layout[1] or (), strict=True)
        return compatible(ours, layout[1]), sum(a == b for a, b in pairs if a is not None)

    return max(layouts.items(), key=agreement)


def _opened(against: Any, model: Imported, remarks: list[str]) -> tuple[Imported, list[str]]:
    """`against`, and the outputs of `model` that its own stand for."""
    source, request = open_source(against), model.request
    if source.framework != model.source.framework:
        request = replace(request, overrides={})
    request = source.applicable(request)
    survey = source.survey(Request(signature=request.signature, tags=request.tags))
    # It may have lost the fixed inputs already, and have other names for the declared ones.
    fixed = {n: x for name, x in request.fixed.items() if (n := spelling(name, survey.inputs))}
    declared = model.source.survey(model.request).inputs
    cuts = {name: spec for name, spec in request.inputs.items() if not spelling(name, declared)}
    shapes = {n: s for name, s in request.inputs.items() if (n := spelling(name, survey.inputs))}
    request = replace(request, inputs={**cuts, **shapes}, fixed=fixed)
    ours = _types(model.program.output_values)
    # A signature's output can share an input's name, which other formats keep for the input.
    is_shadowed = any(
        spelling(name, survey.inputs) and not spelling(name, survey.outputs)
        for name, value in model.program.output_values.items()
        if value.node or value.is_constant
    )
    if not is_shadowed:
        with suppress_refusal():  # if anything but a name is amiss, it fails again below
            names = [spelling(name, survey.outputs) or name for name in ours]
            return Imported.open(against, replace(request, outputs=names)), list(ours)
    whole = Imported.open(against, replace(request, outputs=None))
    theirs = _types(whole.program.output_values)
    pairs = _paired("output", ours, theirs, remarks)
    for name in (name for name in ours if name not in pairs):
        if model.request.outputs is not None or not pairs:
            raise _unpaired("output", name, model, whole, theirs)
        remarks.append(f"the output {name!r} is not in the other model, and was left out")
    kept = [name for name in ours if name in pairs]
    return Imported.open(against, replace(request, outputs=[pairs[name] for name in kept])), kept


def _types(values: Mapping[str, Value]) -> dict[str, Type]:
    return {name: value.type for name, value in values.items()}


def _unpaired(
    kind: str, name: str, owner: Imported, other: Imported, offered: Mapping[str, Type]
) -> GraphFerryError:
    listing = ", ".join(f"{name!r} ({type})" for name, type in offered.items()) or "none"
    return GraphFerryError(
        f"the {kind} {name!r} of {owner.label} has no counterpart in {other.label}, whose {kind}s "
        f"are {listing}; choose the tensors to compare with --output and --cut"
    )


def in_layout(x: Any, shape: Any) -> Any:
    """`x`, with its channels moved from last to second or back if only that makes it fit `shape`."""
    if not isinstance(x, np.ndarray) or x.ndim < 3:
        return x
    views = (x, np.moveaxis(x, -1, 1), np.moveaxis(x, 1, -1))
    return next((view for view in views if compatible(view.shape, shape)), x)


def _paired(
    kind: str, wanted: Mapping[str, Type], offered: Mapping[str, Type], remarks: list[str]
) -> dict[str, str]:
    """One of `offered` for each of `wanted` that has one: by name, or else by order and type."""
    pairs = {name: match for name in wanted if (match := spelling(name, offered))}
    for name, type in wanted.items():
        if name in pairs:
            continue
        free = [n for n in offered if n not in pairs.values() and _same_kind(type, offered[n])]
        if not free:
            continue
        shape = tensor_type(type).shape
        fitting = [n for n in free if compatible(shape, tensor_type(offered[n]).shape)]
        pairs[name] = (fitting or free)[0]
        if len(fitting or free) > 1:
            remarks.append(f"the {kind}s {name!r} and {pairs[name]!r} are paired by order alone")
    return pairs


def _same_kind(a: Type, b: Type) -> bool:
    dtypes = tensor_type(a).dtype, tensor_type(b).dtype
    same_dtype = dtypes[0] == dtypes[1] or all(map(is_integer, dtypes))
    return same_dtype and isinstance(a, TensorType) == isinstance(b, TensorType)
