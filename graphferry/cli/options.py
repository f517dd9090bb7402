"""The options that commands share."""

from __future__ import annotations

import functools
import json
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli.advice import advised
from graphferry.errors import GraphFerryError, InternalError
from graphferry.limits import LIMITS

if TYPE_CHECKING:
    from graphferry.importer.request import InputSpec, Request
    from graphferry.parity.references.runners import Imported

DEBUG = "graphferry.debug"
OUTPUT_IS_A_TENSOR = "--output names a tensor; the file to write is -o."
InputFiles = Sequence[tuple[str | None, Path]]


@dataclass(frozen=True)
class ModelChoice:
    """The MODEL argument, and the options that say what to take from it, as they were typed."""

    path: Path
    output: Sequence[str]
    cut: Sequence[str]
    shape: Sequence[str]
    set: Sequence[str]
    signature: str | None
    tags: str | None
    output_all: bool = False

    def request(self) -> Request:
        from graphferry.graph.feeds import spelling
        from graphferry.importer.request import Request

        shapes = {name: _spec(text) for name, text in pairs("--shape", self.shape)}
        cuts = [name for name in self.cut if spelling(name, shapes) is None]
        fixed = {name: _value(text) for name, text in pairs("--set", self.set)}
        inputs = {**dict.fromkeys(cuts), **shapes}
        tags = self.tags.split(",") if self.tags else None
        request = Request.of(inputs, self.output or None, self.signature, None, fixed, tags)
        return replace(request, all_outputs=self.output_all)

    def imported(self) -> Imported:
        with self.advising():
            return self.opened()

    @contextmanager
    def advising(self, *writing: Any) -> Iterator[None]:
        """Add a command that works to a refusal. `writing` is a destination and its options."""
        request = self.request()
        try:
            yield
        except GraphFerryError as error:
            from graphferry.api.advice import Attempt

            traceback.clear_frames(error.__traceback__)  # They hold the model.
            if (told := advised(error, self.path, self.word, Attempt(request, *writing))) is error:
                raise
            raise told from error

    def opened(self) -> Imported:
        """As `imported`, but a refusal has no command."""
        from graphferry.formats.registry import FORMATS
        from graphferry.parity.references.runners import Imported

        try:
            return Imported.open(self.path, self.request())
        except GraphFerryError as error:
            suffixes = (
                ".npz",
                ".npy",
                *(s for format in FORMATS.values() for s in format.suffixes),
            )
            if not isinstance(error, InternalError) and any(
                name.endswith(suffixes) and repr(name) in str(error) for name in self.output
            ):
                raise GraphFerryError(f"{error}\n{OUTPUT_IS_A_TENSOR}") from error
            raise

    @property
    def word(self) -> str:
        """The path, to be typed again."""
        return f"./{self.path}" if str(self.path).startswith("-") else str(self.path)

    def words(self) -> list[str]:
        """The options, to be typed again."""
        options = {"--output": self.output, "--cut": self.cut, "--shape": self.shape}
        options |= {"--set": self.set, "--signature": [self.signature] if self.signature else []}
        options |= {"--tags": [self.tags] if self.tags else []}
        words = [word for flag, texts in options.items() for text in texts for word in (flag, text)]
        return words + ["--output-all"] * self.output_all


def pairs(flag: str, texts: Iterable[str]) -> list[tuple[str, str]]:
    found = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise GraphFerryError(f"{flag} takes NAME=VALUE, got {text!r}")
        if name in found:
            raise GraphFerryError(f"{flag} is given twice for {name!r}")
        found[name] = value
    return list(found.items())


def _spec(text: str) -> InputSpec:
    """A shape, or a whole type as `inspect` prints it."""
    from graphferry.graph import TensorType
    from graphferry.graph.dtypes import as_dtype

    if not (typed := re.fullmatch(r"\s*([a-z]\w*)\[(.*)\]\s*", text)):
        return _shape(text)
    return TensorType(as_dtype(typed[1]), None if typed[2] == "..." else _shape(typed[2]))


def _shape(text: str) -> list[int | None]:
    sizes = [size.strip() for size in text.strip("[]() ").split(",") if text.strip("[]() ")]
    if not all(size.isdecimal() or size in ("?", "-1", "None") for size in sizes):
        raise GraphFerryError(f"--shape takes sizes such as 1,224,224,3 or ?,8; got {text!r}")
    return [int(size) if size.isdecimal() else None for size in sizes]


def _value(text: str) -> Any:
    from graphferry.graph.feeds import parse_float

    spelled = text.lower() if text.lower() in ("true", "false") else text
    try:
        return json.loads(spelled, parse_float=parse_float)
    except ValueError:
        return text


def _note_debug(ctx: click.Context, _: click.Parameter, times: int) -> None:
    ctx.meta[DEBUG] = times + ctx.meta.get(DEBUG, 0)
    if times and ctx.meta[DEBUG] > 1:
        import logging

        from graphferry.cli.progress import logging_to

        passes = logging_to("graphferry.passes", logging.DEBUG, logging.StreamHandler())
        ctx.find_root().with_resource(passes)


def _apply_limits(ctx: click.Context, _: click.Parameter, texts: Sequence[str]) -> None:
    names = [field.name for field in fields(LIMITS)]
    given = pairs("--limit", texts)
    for name, number in given:
        if name not in names:
            raise GraphFerryError(f"there is no limit {name!r}; choose from {', '.join(names)}")
        if not number.isdecimal():
            raise GraphFerryError(f"--limit {name} takes a whole number, got {number!r}")
    limits = replace(LIMITS, **{name: int(number) for name, number in given})
    ctx.find_root().with_resource(limits.applied())


def _input_files(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> InputFiles:
    files: list[tuple[str | None, Path]] = []
    for text in texts:
        name, equals, path = text.partition("=")
        named = equals and not os.path.lexists(text)
        files.append((name, Path(path).expanduser()) if named else (None, Path(text)))
    return files


debug_option = click.option(
    "--debug",
    count=True,
    expose_value=False,
    callback=_note_debug,
    help="Show tracebacks. Given twice, also print the graph after each pass.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
seed_option = click.option(
    "--seed", default=0, type=click.IntRange(min=0), metavar="N", help="For generated inputs."
)
tolerance_option = click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="FRACTION",
    help="The error allowed, as a fraction of a tensor's scale. [default: measured]",
)
input_option = click.option(
    "--input",
    "files",
    multiple=True,
    metavar="[NAME=]FILE",
    callback=_input_files,
    help="Inputs: .npy, .npz, .json, ONNX .pb, or any file as raw bytes for a string. Repeatable.",
)

_MODEL_OPTIONS = [
    click.argument("path", metavar="MODEL", type=click.Path(path_type=Path, readable=False)),
    click.option(
        "--output", multiple=True, metavar="NAME", help="A tensor to compute. Repeatable."
    ),
    click.option("--output-all", is_flag=True, help="Also give every tensor on the way."),
    click.option("--cut", multiple=True, metavar="NAME", help="Make a tensor an input."),
    click.option("--shape", multiple=True, metavar="NAME=1,8,8,3", help="Give an input's shape."),
    click.option("--set", multiple=True, metavar="NAME=VALUE", help="Fix an input to a value."),
    click.option("--signature", metavar="KEY", help="Choose a signature of a SavedModel."),
    click.option("--tags", metavar="serve,gpu", help="Choose a graph of a SavedModel."),
    click.option(
        "--limit",
        multiple=True,
        metavar="NAME=N",
        expose_value=False,
        callback=_apply_limits,
        help="Change a limit that a message names. Repeatable.",
    ),
    json_option,
    debug_option,
]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add MODEL and the shared options. `command` gets a `ModelChoice` first, and `as_json`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        command(ModelChoice(*(given.pop(field.name) for field in fields(ModelChoice))), **given)

    decorated: Callable[..., None] = gathered
    for option in reversed(_MODEL_OPTIONS):
        decorated = option(decorated)
    return decorated


def speed_options(command: Callable[..., None]) -> Callable[..., None]:
    jit = click.option("--jit", is_flag=True, help="Compile to native code (the jit extra).")
    threads = click.option(
        "--threads", type=click.IntRange(min=1), metavar="N", help="Use at most N cores."
    )
    return jit(threads(command))


def given_feeds(files: InputFiles, model: Imported) -> dict[str, Any] | None:
    """What the `--input` files hold, if there are any."""
    from graphferry.api.array_files import read_feeds

    inputs = {name: value.type for name, value in model.program.input_values.items()}
    return read_feeds(files, inputs) if files else None


def refuse_overwriting(destination: Path, model: Imported, files: InputFiles) -> None:
    # A large model may be written with its weights beside it.
    targets = [target for target in (destination, Path(f"{destination}.data")) if target.exists()]
    for source in (*model.source.files(), *(path for _, path in files)) if targets else ():
        if source.exists():
            holders = (source, *source.absolute().parents, *source.resolve().parents)
            if any(holder.samefile(target) for holder in holders for target in targets):
                raise GraphFerryError(
                    f"-o would overwrite the source {source}; choose another name"
                )
