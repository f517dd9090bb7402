"""Quantised MiniLM beside the float one: `python -m benchmarks.quantized`."""

from __future__ import annotations

import sys

import click
import numpy as np

from benchmarks.latency import OURS, in_turns
from benchmarks.workloads import MINILM, QUANTIZED


@click.command(help=__doc__)
@click.option("--rounds", default=15, type=click.IntRange(1), show_default=True)
def main(rounds: int) -> None:
    engines = (*OURS, "onnxruntime")
    timings = in_turns([(e, name) for e in engines for name in (MINILM, QUANTIZED)], 1, rounds)
    floats, bytes = timings[::2], timings[1::2]
    # One rounding that falls the other way changes all later ones, so two engines differ by about
    # as much as quantising does.
    errors = [np.linalg.norm(timing.output - floats[-1].output) for timing in bytes]
    if max(errors) > 1.25 * errors[-1]:
        sys.exit("our outputs are further from the float model's than onnxruntime's are")
    for engine, wide, narrow in zip(engines, floats, bytes, strict=True):
        click.echo(
            f"{engine}: {narrow.seconds * 1e3:.4g} ms, {narrow.seconds / wide.seconds:.2f}x its own "
            f"float model, {narrow.seconds / bytes[-1].seconds:.2f}x onnxruntime"
        )


if __name__ == "__main__":
    main()
