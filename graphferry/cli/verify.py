from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from graphferry.cli import options
from graphferry.cli.printing import show, show_json, tell
from graphferry.errors import GraphFerryError

_PATH = click.Path(path_type=Path)
_FOR_CASES = ("path", "as_json", "debug", "limit", "tolerance", "outputs_only")


@click.command()
@options.model_options
@click.option(
    "--against",
    metavar="OTHER",
    type=_PATH,
    help="Compare this model with MODEL, in place of graphferry's import.",
)
@options.input_option
@options.seed_option
@click.option("--outputs-only", is_flag=True, help="Do not compare node by node.")
@options.tolerance_option
@click.option(
    "--reproducer", metavar="DIR", type=_PATH, help="Save the first node at fault as a case."
)
@click.option("--record", metavar="DIR", type=_PATH, help="Save the model as a case, to replay.")
@click.option("--html", metavar="FILE", type=_PATH, help="Write the report as a web page.")
def verify(
    choice: options.ModelChoice,
    against: Path | None,
    files: options.InputFiles,
    seed: int,
    outputs_only: bool,
    tolerance: float | None,
    reproducer: Path | None,
    record: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Compare a model with its framework, or replay recorded cases.

    MODEL is a model, or a folder of the cases that --record writes.
    """
    from graphferry.cli.progress import showing_progress
    from graphferry.parity.cases import folders, recording
    from graphferry.parity.verification import verify_imported

    if found := folders.find_cases(choice.path):
        _refuse_model_options(choice.path)
        return _replay(found, tolerance, as_json)

    model = choice.imported()
    if html:
        _check_page(html, [*model.source.files(), *filter(None, [against]), *(p for _, p in files)])
    if record and against:
        raise GraphFerryError("--record saves MODEL alone; run it without --against")
    if record:
        recording.check_recordable(model, record)
    if record and reproducer and _overlap(record.resolve(), reproducer.resolve()):
        raise GraphFerryError("--record and --reproducer each need a folder of their own")
    feeds = options.given_feeds(files, model)
    click.get_current_context().with_resource(showing_progress())
    report = verify_imported(
        model,
        feeds,
        against,
        seed,
        nodes=not outputs_only,
        tolerance=tolerance,
        reproducer=reproducer,
    )
    if as_json:
        show_json(report.as_dict())
    else:
        show(str(report))
        show(f"{report.verdict}: {report.unproven}" if report.unproven else report.verdict)
    if record:
        recording.record(model, record, report.feeds)
        tell(f"recorded {record}")
    if html:
        report.save_html(html)
        tell(f"wrote {html}")
    if not report.ok:
        raise SystemExit(2 if report.unproven else 1)


def _overlap(a: Path, b: Path) -> bool:
    return a.is_relative_to(b) or b.is_relative_to(a)


def _check_page(page: Path, sources: Sequence[Path]) -> None:
    """Refuse a bad destination before the comparison, which can take minutes."""
    if page.is_dir() or not page.parent.is_dir():
        raise GraphFerryError(f"--html takes a file in a folder that exists, got {page}")
    if page.exists() and any(map(page.samefile, filter(Path.exists, sources))):
        raise GraphFerryError(f"--html would overwrite the source {page}; choose another name")
    if page.is_file() and page.stat().st_size and page.suffix.lower() not in (".html", ".htm"):
        raise GraphFerryError(f"--html would overwrite {page}, which is not a web page")


def _refuse_model_options(folder: Path) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in _FOR_CASES and source is click.core.ParameterSource.COMMANDLINE:
            raise GraphFerryError(
                f"{option.opts[0]} is for a model, and {folder} holds recorded cases; "
                "name the model inside a case to use it"
            )


def _replay(cases: Sequence[Path], tolerance: float | None, as_json: bool) -> None:
    from graphferry.parity.cases.replay import replay, summary, tally

    replays = []
    for number, case in enumerate(cases, 1):
        replays.append(replay(case, tolerance))
        tell(f"[{number:{len(str(len(cases)))}}/{len(cases)}] {replays[-1].status:7}  {case}")
    counts = tally(replays)
    if as_json:
        ok = counts["passed"] == len(cases)
        show_json({"ok": ok, "counts": counts, "cases": [each.as_dict() for each in replays]})
    else:
        show(summary(replays))
    if counts["passed"] < len(cases):
        raise SystemExit(1 if counts["differs"] else 2)
