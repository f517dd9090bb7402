"""Spelling a way round a refusal as a whole command: the user's own, with what must change."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from graphferry.errors import GraphFerryError, is_bug, suppress_refusal

if TYPE_CHECKING:
    from pathlib import Path

    from graphferry.api.advice import Attempt, Search, Way

ARGUMENTS = "graphferry.arguments"
LARGEST_SEARCHED = 512 * 2**20
"""In bytes of files. Each attempt is a whole conversion, which cannot be interrupted."""
Flags = dict[str, Sequence[str | None]]
"""The values of each option, in order. `None` stands for an option that takes no value."""


def typed_flags() -> Flags:
    """The options of the running command, as they were typed."""
    ctx = click.get_current_context()
    values, _, order = ctx.command.make_parser(ctx).parse_args(list(ctx.meta[ARGUMENTS]))
    flags: Flags = {}
    for option in order:
        if isinstance(option, click.Option) and option.name:
            value = None if option.is_flag or option.count else values[option.name]
            flags[option.opts[0]] = list(value) if isinstance(value, list) else [value]
    return flags


def command(name: str, model: str, flags: Mapping[str, Sequence[str | None]]) -> str:
    pairs = ((flag, text) for flag, texts in flags.items() for text in texts)
    words = [word for pair in pairs for word in pair if word is not None]
    return shlex.join(["graphferry", name, model, *words])


def search_in(path: Path, largest: int = LARGEST_SEARCHED) -> Search | None:
    """`None` if the model cannot be opened, or is too large for a search to be quick."""
    from graphferry.api.advice import Search
    from graphferry.importer.detection import open_source

    with suppress_refusal():
        source = open_source(path)
        files = {file.resolve() for file in source.files() if file.is_file()}
        if sum(file.stat().st_size for file in files) <= largest:
            return Search(source)
    return None


def advised(error: GraphFerryError, path: Path, model: str, attempt: Attempt) -> GraphFerryError:
    """`error`, which ended `attempt`, with a command that works in place of its untried hints."""
    from graphferry.api.advice import may_have_way_round
    from graphferry.formats.advice import without_hints

    if is_bug(error) or not may_have_way_round(error) or not (search := search_in(path)):
        return error
    flags, name = typed_flags(), click.get_current_context().info_name or ""
    # A run needs data for each tensor that is cut, which the user is unlikely to have.
    search.may_cut = name != "run"
    if (way := search.best(attempt)) is None and not search.may_cut:
        search.may_cut = True
        way = search.best(attempt)
    if way is None:
        return GraphFerryError(without_hints(str(error))) if search.is_exhaustive else error
    if not (changes := changed_flags(flags, attempt, way, needs_inputs=name == "run")):
        return error
    lines = [without_hints(str(error)), _purpose(attempt, way.attempt)]
    return GraphFerryError("\n".join([*lines, f"  {command(name, model, flags | changes)}"]))


def changed_flags(flags: Flags, old: Attempt, way: Way, *, needs_inputs: bool = False) -> Flags:
    """The options to replace in `flags`, which ask for `old`, so that they ask for `way`."""
    before, new = old.request, way.attempt
    after, changes = new.request, Flags()
    if after.outputs != before.outputs:
        changes["--output"] = after.outputs or ()
    if (after.signature, after.tags) != (before.signature, before.tags):
        changes["--signature"] = [after.signature] if after.signature else []
        changes["--tags"] = [",".join(after.tags)] if after.tags else []
    if after.inputs != before.inputs:
        specs = after.inputs.items()
        changes["--cut"] = [name for name, spec in specs if spec is None]
        changes["--shape"] = [
            f"{name}={_spelled(spec)}" for name, spec in specs if spec is not None
        ]
    if added := [name for name in after.fixed if name not in before.fixed]:
        values = (f"{name}={json.dumps(after.fixed[name])}" for name in added)
        changes["--set"] = [*flags.get("--set", ()), *values]
    # The user's files were made for other inputs, or may not fit a guess.
    if new.cuts or "--signature" in changes or (new.has_examples and not needs_inputs):
        changes["--input"] = [f"{name}=FILE.npy" for name in way.inputs if needs_inputs]
    if new.destination != old.destination:
        changes |= {"-o": [str(new.destination)], "--format": []}
    if new.options.opset != old.options.opset:
        changes["--opset"] = [str(new.options.opset)] if new.options.opset else []
    if list(new.options.channels_first) != list(old.options.channels_first):
        changes["--channels-first"] = new.options.channels_first
    if list(new.options.channels_last) != list(old.options.channels_last):
        changes["--channels-last"] = new.options.channels_last
    if new.options.rename != old.options.rename:
        changes["--rename"] = [f"{name}={to}" for name, to in new.options.rename.items()]
    return changes


def _spelled(spec: Any) -> str:
    """A type or a shape, as `--shape` takes it."""
    if not isinstance(spec, Sequence):
        return str(spec)
    return ",".join("?" if size is None else str(size) for size in spec)


def _purpose(old: Attempt, new: Attempt) -> str:
    """The line before the command. It tells of all that the command leaves out or assumes."""
    before, after = old.request, new.request
    effects = []
    if new.cuts:
        effects.append("starts after what is refused")
    if after.outputs != before.outputs:
        effects.append("gives other outputs")
    if new.destination != old.destination:
        effects.append("writes a .ferry file instead")
    if new.has_examples:
        effects.append("makes a guess, which you must check")
    return f"This works, {'but ' + ' and '.join(effects) if effects else 'and keeps it all'}:"
