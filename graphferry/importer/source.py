"""An opened model, as the rest of graphferry sees it, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphferry.errors import GraphFerryError, NoOpNameFoundException
from graphferry.formats.registry import Format
from graphferry.graph import Node, Program, Source, Type, Value, constant, current_builder
from graphferry.graph.feeds import spelling
from graphferry.graph.rewrite import inline, remake
from graphferry.importer.listing import Listing
from graphferry.importer.paths import inside_folder
from graphferry.importer.request import Request


@dataclass(frozen=True)
class Survey:
    """What a file holds, as far as can be told without translating it."""

    format: str
    inputs: Mapping[str, Type]
    outputs: Sequence[str]
    """The likely outputs, the likeliest first."""
    op_counts: Mapping[str, int]
    parameter_bytes: int
    signatures: Sequence[str] = ()


class SourceModel(ABC):
    """A model that has been read, but not yet translated."""

    format: Format
    """Set when the model is detected."""
    framework: str
    """Whose op types its nodes have."""
    path: Path | None

    @abstractmethod
    def survey(self, request: Request) -> Survey: ...

    @abstractmethod
    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        """The part that `request` asks for. `listing` is filled with the source's own tensors."""

    def input_types(self, request: Request) -> Mapping[str, Type]:
        """Of what has to be fed for `request`, as far as can be told without translating it."""
        return self.survey(request).inputs

    def explicit(self, request: Request) -> Request:
        """`request`, with a name for each computed tensor in place of `all_outputs`."""
        if not request.all_outputs:
            return request
        request = replace(request, all_outputs=False)
        program = self.translate(request)
        computed = [name for name, value in program.graph.names.items() if value.node]
        inner = [name for name in computed if spelling(name, program.outputs) is None]
        return replace(request, outputs=[*inner, *program.outputs])

    def applicable(self, request: Request) -> Request:
        """`request`, which was made for another file, less the choices that this one lacks."""
        return replace(request, signature=None, tags=None)

    def companions(self) -> Iterable[str]:
        """The other files that the model needs, relative to its folder."""
        return ()

    def files(self) -> list[Path]:
        """The files that hold the model, which nothing may overwrite."""
        if self.path is None:
            return []
        folders = (self.path.parent, self.path.resolve().parent)
        return [self.path, *(folder / name for name in self.companions() for folder in folders)]

    def case_name(self) -> str:
        """The path of its own file in a recorded case."""
        return self.format.model_names[0]

    def case_files(self) -> dict[Path, Path]:
        """Each of its files, by its path in a recorded case."""
        assert self.path is not None
        own = Path(self.case_name())
        others = {own.parent / n: inside_folder(self.path, n, "file") for n in self.companions()}
        return {**others, own: self.path}

    def call(self, feeds: Mapping[str, Value], outputs: Sequence[str]) -> list[Value]:
        """Add this model to the graph being built: for a mapping whose node holds a model."""
        builder = current_builder()
        caller = builder.source.name
        # The inner mappings may need the contents of a constant, such as an axis.
        fixed = {name: x.known for name, x in feeds.items() if x.is_constant and not x.is_weight}
        types = {name: x.type for name, x in feeds.items() if name not in fixed}
        try:
            program = self.translate(Request(outputs, types, fixed))
        except NoOpNameFoundException as error:
            # Its advice names tensors that the outer model does not have.
            ops = {op: [f"{caller}/{name}" for name in names] for op, names in error.ops.items()}
            advice = [f"To supply your own:   gf.load(..., overrides={{{caller!r}: ...}})"]
            raise error.listing(str(error).partition("\n")[0], ops, advice) from None
        if program.state:
            raise GraphFerryError("the model that it holds updates variables")

        def inside_caller(node: Node, inputs: list[Value]) -> Sequence[Value]:
            with current_builder().at(Source(f"{caller}/{node.source.name}", node.source.op_type)):
                return remake(node, inputs)

        args = []
        for name in program.inputs:
            if (key := spelling(name, feeds)) is None and name not in program.defaults:
                raise GraphFerryError(f"the model that it holds needs the input {name!r}")
            args.append(feeds[key] if key else constant(program.defaults[name]))
        return inline(program.graph, args, inside_caller)
