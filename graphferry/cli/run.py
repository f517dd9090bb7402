from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli import options
from graphferry.cli.printing import show, show_json, tell
from graphferry.errors import counted, printable

if TYPE_CHECKING:
    from graphferry.api.model import Model


@click.command()
@options.model_options
@options.input_option
@options.speed_options
@click.option(
    "-o",
    "destination",
    metavar="OUT",
    type=click.Path(path_type=Path),
    help="Write the outputs to an .npz file, or those of each shard to a folder.",
)
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Make random ops repeat.")
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stream the inputs, N rows at a time. An input may then be a folder of .npy shards.",
)
@click.option(
    "--whole", multiple=True, metavar="NAME", help="An input with no batch axis. Repeatable."
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Run batches on N local Dask workers.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run batches on a Dask cluster.")
def run(
    choice: options.ModelChoice,
    files: options.InputFiles,
    jit: bool,
    threads: int | None,
    destination: Path | None,
    seed: int | None,
    as_json: bool,
    batch_size: int | None,
    **batching: Any,
) -> None:
    """Run a model on NumPy."""
    if batch_size is None:
        _refuse_batching(files, destination, batching)
    elif destination is None:
        raise click.UsageError("--batch-size needs -o: an .npz file, or a folder for shards")

    from graphferry.api.array_files import write_npz
    from graphferry.api.inspection import class_notes
    from graphferry.api.model import Model
    from graphferry.graph.types import type_of

    imported = choice.imported()
    model = Model(imported.program, jit, threads)
    for note in class_notes(imported.program):
        tell(note)
    if destination is not None:
        options.refuse_overwriting(destination, imported, files)
        if batch_size is not None:
            return _stream(model, files, destination, batch_size, batching, as_json)
    results = model.run(options.given_feeds(files, imported), seed)
    if destination is not None:
        write_npz(destination, results)
        tell(f"wrote {destination}")
        if as_json:
            show_json({"written": str(destination), "outputs": list(results)})
    elif as_json:
        show_json({name: _jsonable(result) for name, result in results.items()})
    else:
        for name, result in results.items():
            kind = "" if isinstance(result, list | None) else type_of(result)
            show(f"{printable(name)}  {kind}\n{result}")


def _refuse_batching(
    files: options.InputFiles, destination: Path | None, batching: dict[str, Any]
) -> None:
    needing = [f"--{name}" for name, given in batching.items() if given not in (None, ())]
    needing += [f"the folder {path}" for _, path in files if path.is_dir()]
    if needing:
        raise click.UsageError(f"{printable(needing[0])} needs --batch-size")
    if destination is not None and destination.suffix.lower() != ".npz":
        raise click.UsageError("-o takes the name of an .npz file")


def _stream(
    model: Model,
    files: options.InputFiles,
    destination: Path,
    batch_size: int,
    batching: dict[str, Any],
    as_json: bool,
) -> None:
    from rich import progress
    from rich.console import Console

    from graphferry.batches.job import run_batches

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "rows"
    bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=Console(stderr=True))
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # Only now, so that a refusal comes without a bar.

    try:
        summary = run_batches(model, files, destination, batch_size, progress=advance, **batching)
    finally:
        if bar.live.is_started:
            bar.stop()
            if bar.tasks[0].completed and not bar.finished:
                tell("the finished rows are kept; run the same command again to resume")
    reused = f", {summary.reused_rows:,} from an earlier run" if summary.reused_rows else ""
    tell(f"wrote {destination} ({counted(summary.rows, 'row')}{reused})")
    if as_json:
        written = {"written": str(destination), "outputs": list(model.outputs)}
        show_json(written | summary._asdict() | {"files": list(map(str, summary.files))})


def _jsonable(data: Any) -> Any:
    if hasattr(data, "tolist"):
        data = data.tolist()
    if isinstance(data, complex):
        data = [data.real, data.imag]
    if isinstance(data, list):
        return [_jsonable(item) for item in data]
    if isinstance(data, bytes):
        return data.decode(errors="surrogateescape")
    # JSON has no NaN or Infinity, so they go as strings.
    return json.dumps(data) if isinstance(data, float) and not math.isfinite(data) else data
