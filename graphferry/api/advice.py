"""The search for a way round a refusal. Each one that it finds has been imported and exported."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import (
    BAD_DATA,
    BUGS,
    ChoiceNeeded,
    GraphFerryError,
    InternalError,
    NoOpNameFoundException,
    UnknownDtype,
    suppress_refusal,
)
from graphferry.exporter.ends import without_missing_ends
from graphferry.exporter.options import Options
from graphferry.exporter.saving import choose_format, save
from graphferry.graph import Program, TensorType
from graphferry.graph.dtypes import BOOL, STRING, as_dtype
from graphferry.graph.feeds import spelling
from graphferry.graph.types import static_size
from graphferry.importer.request import Request
from graphferry.importer.source import SourceModel

SECONDS = 8.0
"""The processor time after which a search starts no further attempt."""
MOST_ATTEMPTS = 60
_REAL_PART = 0.5
_SCRAP = 0.1
_FEW_BYTES = 1024
_DTYPES = ("float32", "int64", "int32", "bool", "uint8", "float16", "float64", "string")
_RANKS = (2, 3, 4, 1, 0, 5)
_SIZES = (32, 224)
_LONGEST_SETTING = 8


@dataclass(frozen=True)
class Attempt:
    """What to import, and where to write it, if anywhere."""

    request: Request
    destination: Path | None = None
    options: Options = field(default_factory=Options)
    cuts: tuple[str, ...] = ()
    """Those of the request's inputs that the search has cut, and not the user."""
    shaped: tuple[str, ...] = ()
    """Those that it has added only to give them a shape."""
    has_examples: bool = False
    """Whether it holds a type or a value that works, but that only the user can know to be right."""

    def asking(self, **changes: Any) -> Attempt:
        return replace(self, request=replace(self.request, **changes))


class Way(NamedTuple):
    attempt: Attempt
    inputs: tuple[str, ...]
    """Those that have to be fed."""
    size: int
    """How much of the model it keeps: the numbers in its weights, and one for each node."""
    weight_bytes: int


def may_have_way_round(error: GraphFerryError) -> bool:
    return (
        isinstance(error, NoOpNameFoundException | ChoiceNeeded | UnknownDtype)
        or any(word in str(error) for word in ("--shape", "--set", ".ferry"))
        or bool(error.start_after or error.other_outputs or error.working_opset)
    )


class Search:
    def __init__(self, source: SourceModel) -> None:
        self.source = source
        self.may_cut = True
        self.is_exhaustive = True
        """Whether every attempt that suggested itself was made."""
        self._largest = 0
        self._tried: set[str] = set()
        self._deadline = 0.0

    def best(self, attempt: Attempt) -> Way | None:
        """`attempt` if it works, or else the change to it that keeps most of the model.

        A `.ferry` file is preferred to a part that is less than half of what can be imported.
        """
        way = self.in_same_format(attempt)
        path = attempt.destination
        if path is None or (way and way.size >= _REAL_PART * self._largest):
            return way
        if "ferry" in (self.source.format.name, choose_format(path, attempt.options.format).name):
            return way
        path = path.parent / f"{path.stem or 'model'}.ferry"
        options = replace(attempt.options, format=None, opset=None)
        whole = self.in_same_format(replace(attempt, destination=path, options=options))
        return _largest([way, whole])

    def in_same_format(self, attempt: Attempt) -> Way | None:
        self._tried, self._deadline = set(), time.process_time() + SECONDS
        way = self._solve(attempt)
        with suppress_refusal():
            if (
                way
                and way.attempt.request != attempt.request
                and self._is_scrap(way, attempt.request)
            ):
                return None
        return way

    def _solve(self, attempt: Attempt) -> Way | None:
        if (key := repr(attempt)) in self._tried or not _can_be_typed(attempt.request):
            return None
        if len(self._tried) >= MOST_ATTEMPTS or time.process_time() > self._deadline:
            self.is_exhaustive = False
            return None
        self._tried.add(key)
        try:
            return self._checked(attempt)
        except (InternalError, OSError, *BAD_DATA, *BUGS):
            # A fault on a path that the user never took is no reason to hide their refusal.
            return None
        except GraphFerryError as caught:
            # Its frames and causes hold a whole import.
            error = caught.with_traceback(None)
            error.__cause__ = error.__context__ = None
        for setting in self._settings(attempt, error):
            if way := self._solve(setting):
                return way
        ways = [
            self._solve(part) for part in _parts(attempt, error) if self.may_cut or not part.cuts
        ]
        # A part that is empty keeps nothing, unless fixed inputs have folded it to its results.
        return _largest([way for way in ways if way and (way.size or attempt.request.fixed)])

    def _checked(self, attempt: Attempt) -> Way:
        program = self.source.translate(self.source.explicit(attempt.request))
        read = {*program.graph.outputs, *(x for node in program.graph.nodes for x in node.inputs)}
        unread = [name for name, x in program.input_values.items() if x not in read]
        added = [*attempt.cuts, *attempt.shaped]
        if idle := [x for x in attempt.request.inputs if x in added and spelling(x, unread)]:
            # A later change has made these needless, unless they keep a node from running.
            inputs = {x: spec for x, spec in attempt.request.inputs.items() if x not in idle}
            fewer = replace(attempt, cuts=tuple(x for x in attempt.cuts if x not in idle))
            if way := self._solve(fewer.asking(inputs=inputs)):
                return way
        self._largest = max(self._largest, size := _size(program))
        if (path := attempt.destination) is not None:
            attempt = replace(attempt, options=without_missing_ends(attempt.options, program))
            with tempfile.TemporaryDirectory() as folder:
                save(program, Path(folder, f"model{path.suffix}"), attempt.options)
        required = tuple(name for name in program.inputs if name not in program.defaults)
        stored = (*(x.known for x in program.graph.constants()), *program.state.values())
        return Way(attempt, required, size, sum(getattr(data, "nbytes", 0) for data in stored))

    def _is_scrap(self, way: Way, request: Request) -> bool:
        """Whether `way` cuts the whole model down to next to none of its weights.

        The bar is low, since the file's weights may include those of an optimiser.
        """
        if request.outputs or any(spec is None for spec in request.inputs.values()):
            return False
        survey = self.source.survey(way.attempt.request)
        is_inner = not set(way.attempt.request.outputs or ()) <= set(survey.outputs)
        is_judged = (is_inner or bool(way.attempt.cuts)) and len(survey.signatures) < 2
        least = _SCRAP * survey.parameter_bytes
        return is_judged and survey.parameter_bytes > _FEW_BYTES and way.weight_bytes < least

    def _settings(self, attempt: Attempt, error: GraphFerryError) -> Iterator[Attempt]:
        """The changes that `error` calls for which leave nothing out, the likeliest first."""
        request, example = attempt.request, replace(attempt, has_examples=True)
        if isinstance(error, ChoiceNeeded):
            yield from (example.asking(**{error.field: choice}) for choice in error.choices)
        if isinstance(error, UnknownDtype):
            shape: Any = request.inputs.get(error.name)
            for dtype in _DTYPES:
                type = TensorType(as_dtype(dtype), shape)
                yield example.asking(inputs={**request.inputs, error.name: type})
        if error.working_opset:
            yield replace(attempt, options=replace(attempt.options, opset=error.working_opset))
        needs_values = "--set" in str(error)
        needs_shapes = "--shape" in str(error)
        if needs_values or isinstance(error, NoOpNameFoundException):
            types = self._input_types(request)
            # With a flag off, such as is_training, the ops that are refused may be dead.
            flags = {x: t for x, t in types.items() if t.dtype == BOOL and not t.shape}
            for fixed in _values(types if needs_values else flags):
                yield example.asking(fixed={**request.fixed, **fixed})
        if needs_shapes:
            types = self._input_types(request)
            for shapes in _shapes(types):
                typed = {
                    x: TensorType(types[x].dtype, shape)
                    for x, shape in shapes.items()
                    if isinstance(request.inputs.get(x), TensorType)
                }
                shaped = (*attempt.shaped, *(x for x in shapes if x not in request.inputs))
                inputs = {**request.inputs, **shapes, **typed}
                yield replace(example, shaped=shaped).asking(inputs=inputs)

    def _input_types(self, request: Request) -> dict[str, TensorType]:
        """Of the inputs that are still to be fed, under the names that `request` has for them."""
        types = {}
        with suppress_refusal():
            types = dict(self.source.input_types(request))
        return {
            spelling(name, request.inputs) or name: type
            for name, type in types.items()
            if isinstance(type, TensorType)
        }


def _parts(attempt: Attempt, error: GraphFerryError) -> Iterator[Attempt]:
    """The parts of the model that avoid what `error` refuses. Those that keep outputs come first."""
    if error.start_after:
        inputs = {**dict.fromkeys(error.start_after), **attempt.request.inputs}
        yield replace(attempt, cuts=(*attempt.cuts, *error.start_after)).asking(inputs=inputs)
    for outputs in error.other_outputs:
        yield attempt.asking(outputs=outputs)


def _values(types: Mapping[str, TensorType]) -> Iterator[dict[str, Any]]:
    """Values for the inputs that are small enough to be settings: for each alone, then for all."""
    values = {}
    for name, type in types.items():
        shape = () if type.shape is None else type.shape
        is_setting = type.dtype.kind in "biu" or (type.dtype.kind == "f" and type.shape == ())
        if is_setting and 0 < (static_size(shape) or 0) <= _LONGEST_SETTING:
            values[name] = np.full(np.array(shape, int), type.dtype != BOOL, type.dtype).tolist()
    yield from ({name: value} for name, value in values.items())
    if len(values) > 1:
        yield values


def _shapes(types: Mapping[str, TensorType]) -> Iterator[dict[str, Any]]:
    """Ranks for the inputs that lack one or, if none does, sizes for those that are open."""
    if unranked := [name for name, type in types.items() if type.shape is None]:
        alike = ((rank,) * len(unranked) for rank in _RANKS)
        mixed = itertools.product(_RANKS, repeat=len(unranked))
        for ranks in itertools.islice(itertools.chain(alike, mixed), MOST_ATTEMPTS):
            yield {name: [None] * rank for name, rank in zip(unranked, ranks, strict=True)}
        return
    open_shapes = {name: t.shape for name, t in types.items() if t.shape and None in t.shape}
    for size in _SIZES if open_shapes else ():
        yield {
            name: [(size if axis else 1) if n is None else n for axis, n in enumerate(shape)]
            for name, shape in open_shapes.items()
        }


def _can_be_typed(request: Request) -> bool:
    """A terminal would act on a control character, and NAME=VALUE ends its name at the first "="."""
    valued = [*request.fixed, *(name for name, spec in request.inputs.items() if spec is not None)]
    names = [*valued, *request.inputs, *(request.outputs or ()), *(request.tags or ())]
    is_printable = all(name.isprintable() for name in (*names, request.signature or ""))
    return is_printable and not any("=" in name for name in valued)


def _size(program: Program) -> int:
    weights = (x for x in program.graph.constants() if x.name and isinstance(x.type, TensorType))
    numbers = sum(static_size(x.shape) or 0 for x in weights if x.dtype != STRING)
    return numbers + sum(1 for _ in program.graph.walk())


def _largest(ways: list[Way | None]) -> Way | None:
    return max(filter(None, ways), key=lambda way: way.size, default=None)
