"""Our .tflite files beside TensorFlow's own: `python -m benchmarks.tflite_export`.

Each converter starts from the same SavedModel in a new process, so its time includes its imports.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.models import NAMES, sample_images, saved_model
from benchmarks.processes import checked_error

_WARM_UP_RUNS = 3
_CONVERTERS = (
    "import graphferry; graphferry.load(source).save(destination)",
    "import tensorflow as tf; converter = tf.lite.TFLiteConverter.from_saved_model(source); "
    "open(destination, 'wb').write(converter.convert())",
)


def seconds_to_convert(code: str, source: Path, destination: Path) -> float:
    program = f"import sys; source, destination = sys.argv[1:]; {code}"
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", program, source, destination], check=True, capture_output=True
    )
    return time.perf_counter() - start


def measure(
    paths: list[Path], x: np.ndarray, runs: int, threads: int
) -> tuple[list[float], list[np.ndarray]]:
    """The median seconds and the output of each. They take turns, so that noise hits both alike."""
    runners = [
        Interpreter(str(path), num_threads=threads).get_signature_runner("serving_default")
        for path in paths
    ]
    seconds: list[list[float]] = [[] for _ in paths]
    for _ in range(_WARM_UP_RUNS + runs):
        outputs = []
        for run, times in zip(runners, seconds, strict=True):
            feeds, start = dict.fromkeys(run.get_input_details(), x), time.perf_counter()
            outputs += run(**feeds).values()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[_WARM_UP_RUNS:]) for times in seconds], outputs


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--batch", default=1, type=click.IntRange(1), show_default=True)
@click.option("--runs", default=200, type=click.IntRange(1), show_default=True)
@click.option("--threads", default=1, type=click.IntRange(1), show_default=True)
def main(names: tuple[str, ...], batch: int, runs: int, threads: int) -> None:
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, "ours.tflite"), Path(folder, "theirs.tflite")]
            writing = list(map(seconds_to_convert, _CONVERTERS, [saved_model(name)] * 2, paths))
            running, outputs = measure(paths, sample_images(batch), runs, threads)
        for what, (ours, theirs), scale, unit in (
            ("runs", running, 1e3, "ms"),
            ("is written", writing, 1, "s"),
        ):
            click.echo(
                f"{name} {what} in {ours / theirs:.2f}x the time of TensorFlow's conversion "
                f"({ours * scale:.2f} {unit} against {theirs * scale:.2f} {unit})"
            )
        click.echo(f"{name}'s outputs are off by {checked_error(*outputs):.1e}")


if __name__ == "__main__":
    main()
