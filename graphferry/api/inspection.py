"""What a model file holds, and what stands in the way of importing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphferry.errors import GraphFerryError, InternalError, counted, printable
from graphferry.formats.payloads import mapping_files
from graphferry.graph import Program, Type
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from graphferry.importer.source import SourceModel, Survey
from graphferry.passes.draws import random_nodes

MOST_TRIED_ALONE = 20
"""Each try is a whole import, and a training graph can have thousands of loose ends."""


@dataclass(frozen=True)
class Output:
    """It has a `type` if it imports, a `blocker` if it does not, and neither if not tried."""

    name: str
    type: Type | None = None
    blocker: GraphFerryError | None = None


@dataclass(frozen=True)
class Inspection:
    format: str
    """Its name in the registry."""
    survey: Survey
    inputs: Mapping[str, Type]
    outputs: Sequence[Output]
    notes: Sequence[str] = ()


def inspect(source: Any, request: Request) -> Inspection:
    with mapping_files():
        opened = open_source(source)
    survey = opened.survey(request := opened.explicit(request))
    format, names = opened.format.name, list(request.outputs or survey.outputs)
    try:
        program = opened.translate(replace(request, outputs=names))
    except InternalError:
        raise
    except GraphFerryError as error:
        if len(names) == 1:
            return Inspection(format, survey, survey.inputs, [Output(names[0], blocker=error)])
        tried = [_alone(opened, request, name) for name in names[:MOST_TRIED_ALONE]]
        return Inspection(
            format, survey, survey.inputs, [*tried, *map(Output, names[MOST_TRIED_ALONE:])]
        )
    return Inspection(
        format,
        survey,
        {name: value.type for name, value in program.input_values.items()},
        [Output(name, value.type) for name, value in program.output_values.items()],
        model_notes(program),
    )


def _alone(source: SourceModel, request: Request, name: str) -> Output:
    try:
        program = source.translate(replace(request, outputs=[name]))
    except InternalError:
        raise
    except GraphFerryError as error:
        return Output(name, blocker=error)
    return Output(name, program.graph.outputs[0].type)


def model_notes(program: Program) -> list[str]:
    """What a user must know of a model's outputs."""
    return [*class_notes(program), *_randomness_notes(program)]


def class_notes(program: Program) -> list[str]:
    """The order of the classes, for each output that the source gives as maps."""
    metadata = program.metadata
    return [metadata.class_note(name) for name in program.outputs if name in metadata.class_labels]


def _randomness_notes(program: Program) -> list[str]:
    """What to tell of a model whose outputs are drawn anew in each run; nothing, of any other."""
    if not (nodes := list(dict.fromkeys(node.origin for node in random_nodes(program)))):
        return []
    name, op_type = nodes[0]
    return [
        f"the model is random at inference: {counted(len(nodes), 'node')} drawing numbers, first "
        f"{name!r} ({printable(op_type)}). If that is dropout or augmentation, turn it off with "
        "--set where an input controls it, or export the model again for inference. In Keras: "
        "ExportArchive.add_endpoint with fn=lambda x: model(x, training=False). "
        "In PyTorch: model.eval()"
    ]
