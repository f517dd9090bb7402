from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from graphferry.cli import options
from graphferry.cli.printing import show, show_json, tell

if TYPE_CHECKING:
    from graphferry.parity.conversion import Conversion


@click.command()
@options.model_options
@click.option(
    "-o",
    "destination",
    metavar="OUT",
    type=click.Path(path_type=Path),
    help="The .ferry, .onnx or .pb file to write, or the folder for a SavedModel. Required.",
)
@click.option("--format", metavar="saved_model", help="The format, if OUT's suffix does not tell.")
@click.option(
    "--opset", type=int, metavar="N", help="The ONNX opset. [default: the lowest from 18]"
)
@click.option(
    "--channels-first", multiple=True, metavar="NAME", help="Make an NHWC input NCHW. Repeatable."
)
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

    from graphferry.cli.progress import showing_progress
    from graphferry.exporter.options import Options
    from graphferry.exporter.saving import check_destination
    from graphferry.parity import conversion

    wanted = Options(format, opset, channels_first)
    target = check_destination(destination, wanted)
    conversion.refuse_oversized(choice.path, choice.request(), target)
    model = choice.imported()
    options.refuse_overwriting(destination, model, files)
    if no_verify:
        outcome = conversion.convert_unchecked(model.program, destination, wanted)
    else:
        feeds = options.given_feeds(files, model)
        click.get_current_context().with_resource(showing_progress())
        outcome = conversion.convert(
            model, destination, wanted, feeds, strict=strict, tolerance=tolerance, seed=seed
        )
    next_steps = _next_steps(choice, files, seed, outcome)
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


def _next_steps(
    choice: options.ModelChoice, files: options.InputFiles, seed: int, outcome: Conversion
) -> list[str]:
    """What the user can do about a check that did not succeed."""
    from graphferry.parity.reports.report import Verdict

    if outcome.report is not None and outcome.report.unproven:
        return [] if files else ["Inputs that the model is meant for may show more: give --input."]
    if outcome.verdict is not Verdict.DIFFERS:
        return []
    steps = ["To keep the file as it is, add --no-verify or a --tolerance that you accept."]
    first = outcome.report.first_divergence if outcome.report is not None else None
    if first and first.own_error is not None:
        words = [f"{name}={path}" if name else str(path) for name, path in files]
        words = [word for text in words for word in ("--input", text)] or ["--seed", str(seed)]
        command = ["graphferry", "verify", choice.word, *choice.words(), *words]
        steps.insert(0, "The import is at fault. To save that node as a case for a bug report:")
        steps.insert(1, "  " + shlex.join([*command, "--reproducer", "reproducer"]))
    if first and first.reads:
        cut = shlex.join(word for name in first.reads for word in ("--output", name))
        steps.insert(-1, f"To convert what comes before {first.node!r}, give {cut}.")
    return steps
