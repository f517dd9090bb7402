from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli import advice, options
from graphferry.cli.printing import show, show_json, tell

if TYPE_CHECKING:
    from graphferry.exporter.options import Options
    from graphferry.parity.conversion import Conversion

_WRITING: tuple[str, ...] = ("-o", "--format", "--opset", "--float16", "--strict")
_WRITING += ("--channels-first", "--channels-last", "--rename")
_CHECKING = ("--strict", "--input", "--seed", "--tolerance")


@click.command()
@options.model_options
@click.option(
    "-o",
    "destination",
    metavar="OUT",
    type=click.Path(path_type=Path),
    help="The .ferry, .onnx, .pb or .tflite file to write, or the folder for a SavedModel. Required.",
)
@click.option("--format", metavar="saved_model", help="The format, if OUT's suffix does not tell.")
@click.option("--opset", type=int, metavar="N", help="The ONNX opset, from 11. [default: from 18]")
@click.option(
    "--channels-first",
    multiple=True,
    metavar="NAME",
    help="Make an NHWC input or output NCHW. Repeatable.",
)
@click.option(
    "--channels-last",
    multiple=True,
    metavar="NAME",
    help="Make an NCHW input or output NHWC. Repeatable.",
)
@click.option(
    "--rename", multiple=True, metavar="OLD=NEW", help="Rename an input or output. Repeatable."
)
@click.option("--float16", is_flag=True, help="Store the weights as float16.")
@options.input_option
@options.seed_option
@options.tolerance_option
@click.option("--no-verify", is_flag=True, help="Skip the check.")
@click.option("--strict", is_flag=True, help="Write nothing and exit 1 unless fully verified.")
def convert(
    choice: options.ModelChoice,
    destination: Path | None,
    format: str | None,
    opset: int | None,
    channels_first: tuple[str, ...],
    channels_last: tuple[str, ...],
    rename: tuple[str, ...],
    float16: bool,
    files: options.InputFiles,
    seed: int,
    tolerance: float | None,
    no_verify: bool,
    strict: bool,
    as_json: bool,
) -> None:
    """Write a model in another format, and check the written file."""
    if destination is None:
        hint = options.OUTPUT_IS_A_TENSOR if choice.output else "It names the file to write."
        raise click.UsageError(f"Missing option '-o'. {hint}")
    if no_verify and (strict or files or seed or tolerance is not None):
        raise click.UsageError(
            "--no-verify skips the check that --strict, --input, --seed and --tolerance are for"
        )

    from graphferry.exporter.options import Options
    from graphferry.exporter.saving import check_destination
    from graphferry.parity.conversion import refuse_oversized

    names = dict(options.pairs("--rename", rename))
    wanted = Options(format, opset, channels_first, channels_last, names, float16)
    target = check_destination(destination, wanted)
    with choice.advising(destination, wanted):
        refuse_oversized(choice.path, choice.request(), target)
        outcome = _converted(
            choice,
            destination,
            wanted,
            files,
            no_verify,
            strict=strict,
            tolerance=tolerance,
            seed=seed,
        )
    next_steps = _next_steps(choice, destination, wanted, outcome)
    if as_json:
        show_json(
            {
                "ok": outcome.written,
                "written": str(destination) if outcome.written else None,
                "verdict": outcome.verdict,
                "reason": outcome.reason,
                "notes": list(outcome.notes),
                "next": next_steps,
                "report": None if outcome.report is None else outcome.report.as_dict(),
            }
        )
    else:
        if outcome.report is not None:
            show(str(outcome.report))
        show(f"{outcome.verdict}: {outcome.reason}" if outcome.reason else outcome.verdict)
        for step in next_steps:
            show(step)
    for note in outcome.notes:
        tell(note)
    tell(f"wrote {destination}" if outcome.written else f"{destination} was not written")
    if not outcome.written:
        raise SystemExit(1)


def _converted(
    choice: options.ModelChoice,
    destination: Path,
    wanted: Options,
    files: options.InputFiles,
    no_verify: bool,
    **check: Any,
) -> Conversion:
    from graphferry.cli.progress import showing_progress
    from graphferry.parity import conversion

    model = choice.opened()
    options.refuse_overwriting(destination, model, files)
    if no_verify:
        return conversion.convert_unchecked(model.program, destination, wanted)
    feeds = options.given_feeds(files, model)
    click.get_current_context().with_resource(showing_progress())
    return conversion.convert(model, destination, wanted, feeds, **check)


def _next_steps(
    choice: options.ModelChoice, destination: Path, wanted: Options, outcome: Conversion
) -> list[str]:
    """What the user can do about a check that did not succeed."""
    from graphferry.api.advice import Attempt
    from graphferry.parity.reports.report import Verdict

    flags, steps = advice.typed_flags(), []
    if outcome.report is not None and outcome.report.unproven:
        hint = "Inputs that the model is meant for may show more: give --input."
        return [] if "--input" in flags else [hint]
    if outcome.verdict is not Verdict.DIFFERS:
        return []

    def step(purpose: str, name: str, flags: advice.Flags) -> None:
        steps.extend([purpose, f"  {advice.command(name, choice.word, flags)}"])

    first = outcome.report.first_divergence if outcome.report is not None else None
    if first and first.own_error is not None:
        reading = {flag: texts for flag, texts in flags.items() if flag not in _WRITING}
        purpose = "The import is at fault. To save that node as a case for a bug report:"
        step(purpose, "verify", reading | {"--reproducer": ["reproducer"]})
    if first and first.reads and (search := advice.search_in(choice.path)):
        whole = Attempt(choice.request(), destination, wanted)
        before = whole.asking(outputs=list(first.reads))
        if (way := search.in_same_format(before)) and way.size:
            changes = advice.changed_flags(flags, whole, way)
            step(f"To convert what comes before {first.node!r}:", "convert", flags | changes)
    unchecked = {flag: texts for flag, texts in flags.items() if flag not in _CHECKING}
    purpose = "To keep the file as it is, give a --tolerance that you accept, or skip the check:"
    step(purpose, "convert", unchecked | {"--no-verify": [None]})
    return steps
