"""What a model file holds, and what stands in the way of importing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Type
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request, SourceModel, Survey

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
    survey: Survey
    inputs: Mapping[str, Type]
    outputs: Sequence[Output]


def inspect(source: Any, request: Request) -> Inspection:
    opened = open_source(source)
    survey = opened.survey(request)
    names = list(request.outputs or survey.outputs)
    try:
        program = opened.translate(replace(request, outputs=names))
    except InternalError:
        raise
    except GraphFerryError as error:
        if len(names) == 1:
            return Inspection(survey, survey.inputs, [Output(names[0], blocker=error)])
        tried = [_alone(opened, request, name) for name in names[:MOST_TRIED_ALONE]]
        return Inspection(survey, survey.inputs, [*tried, *map(Output, names[MOST_TRIED_ALONE:])])
    return Inspection(
        survey,
        {name: value.type for name, value in program.input_values.items()},
        [Output(name, value.type) for name, value in program.output_values.items()],
    )


def _alone(source: SourceModel, request: Request, name: str) -> Output:
    try:
        program = source.translate(replace(request, outputs=[name]))
    except InternalError:
        raise
    except GraphFerryError as error:
        return Output(name, blocker=error)
    return Output(name, program.graph.outputs[0].type)
