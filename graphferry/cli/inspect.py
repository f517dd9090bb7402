from __future__ import annotations

import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli import advice, options
from graphferry.cli.printing import show, show_json, show_table
from graphferry.errors import NoOpNameFoundException, counted

if TYPE_CHECKING:
    from graphferry.api.inspection import Inspection, Output

_LARGEST_CHECKED = 32 * 2**20
"""In bytes. The next command is not tried on a larger model, so that a look stays quick."""


@click.command()
@options.model_options
@click.option("--graph", is_flag=True, help="Print the imported graph instead, node by node.")
def inspect(choice: options.ModelChoice, graph: bool, as_json: bool) -> None:
    """Show a model's inputs, outputs and ops, and what to do next."""
    from graphferry.api import inspection
    from graphferry.formats.advice import without_hints

    if graph:
        text = str(choice.imported().program)
        return show_json({"graph": text}) if as_json else show(text)
    found = inspection.inspect(choice.path, choice.request())
    survey = found.survey
    op_counts = dict(sorted(survey.op_counts.items(), key=lambda item: (-item[1], item[0])))
    next_command = _next_command(choice, found)
    if as_json:
        show_json(
            {
                "format": survey.format,
                "signatures": list(survey.signatures),
                "inputs": {name: str(type) for name, type in found.inputs.items()},
                "outputs": [_described(output) for output in found.outputs],
                "op_counts": op_counts,
                "parameter_bytes": survey.parameter_bytes,
                "notes": list(found.notes),
                "next": next_command,
            }
        )
        return

    from rich.filesize import decimal

    show(f"{choice.path}: {survey.format}, {decimal(survey.parameter_bytes)} of parameters")
    if survey.signatures:
        show("\nSignatures")
        show_table([key] for key in survey.signatures)
    show("\nInputs" if found.inputs else "\nNo inputs")
    show_table(found.inputs.items())
    show("\nOutputs" if choice.output else "\nLikely outputs")
    show_table((o.name, o.type or ("blocked" if o.blocker else "not tried")) for o in found.outputs)
    show(f"\nOps ({counted(sum(op_counts.values()), 'node')})")
    show_table((op, f"{count:,}") for op, count in op_counts.items())
    blocked: dict[str, list[str]] = {}
    for output in found.outputs:
        if output.blocker:
            blocked.setdefault(without_hints(str(output.blocker)), []).append(repr(output.name))
    for blocker, names in blocked.items():
        show(f"\nWhat blocks {', '.join(names)}\n{textwrap.indent(blocker, '  ')}")
    for note in found.notes:
        show(f"\nNote\n{textwrap.fill(note, 100, initial_indent='  ', subsequent_indent='  ')}")
    show("\nNext")
    show_table([[next_command]])


def _unmapped(output: Output) -> dict[str, list[str]]:
    return output.blocker.ops if isinstance(output.blocker, NoOpNameFoundException) else {}


def _described(output: Output) -> dict[str, Any]:
    return {
        "name": output.name,
        "type": output.type and str(output.type),
        "blocked_by": output.blocker and str(output.blocker),
        "unmapped_ops": _unmapped(output),
    }


def _next_command(choice: options.ModelChoice, found: Inspection) -> str:
    """A conversion to the other framework's format or, failing that, the nearest that works."""
    from graphferry.api.advice import Attempt
    from graphferry.exporter.options import Options

    flags = {k: v for k, v in advice.typed_flags().items() if k not in ("--json", "--debug")}
    working = [output.name for output in found.outputs if output.type]
    if 0 < len(working) < len(found.outputs):
        choice, flags["--output"] = replace(choice, output=working), working
    if working and found.format == "ferry":
        feeds = [f"{name}=FILE.npy" for name in found.inputs]
        return advice.command("run", choice.word, flags | {"--input": feeds})
    stem, format = choice.path.stem or "model", "saved_model" if found.format == "onnx" else None
    destination = Path(f"{stem}_{format}" if format else f"{stem}.onnx")
    flags = {"-o": [str(destination)], "--format": [format] if format else [], **flags}
    attempt = Attempt(choice.request(), destination, Options(format))
    blocker = next((output.blocker for output in found.outputs if output.blocker), None)
    search = advice.search_in(choice.path, _LARGEST_CHECKED)
    if search and (way := search.best(attempt)):
        flags |= advice.changed_flags(flags, attempt, way)
        return advice.command("convert", choice.word, flags)
    if working or (not search and blocker and (blocker.start_after or blocker.other_outputs)):
        return advice.command("convert", choice.word, flags)
    return "graphferry ops" if any(map(_unmapped, found.outputs)) else "graphferry inspect --help"
