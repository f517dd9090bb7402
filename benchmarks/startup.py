"""Whole commands, from process start to exit: `python -m benchmarks.startup`."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks import workloads
from benchmarks.models import NAMES, keras_file, sample_images, tflite_model
from benchmarks.processes import Usage, checked_error, median, run, run_engine

_GRAPHFERRY = Path(sys.executable).with_name("graphferry")
_CHAIN = """
import sys
from graphferry.formats.tensorflow.schema import message
graph = message("GraphDef")()
graph.node.add(name="n0", op="Placeholder").attr["dtype"].type = 1
for i in range(1, int(sys.argv[2])):
    inputs = [f"n{i - 1}", f"n{i // 2}"][: 1 + i % 2]
    graph.node.add(name=f"n{i}", op="AddV2" if i % 2 else "Tanh", input=inputs).attr["T"].type = 1
open(sys.argv[1], "wb").write(graph.SerializeToString())
"""
_FIRST_RUN = "import sys, graphferry; graphferry.load(sys.argv[1])([0.5, 1.0])"


def compare(what: str, ours: Callable[[], Usage], theirs: Callable[[], Usage], rounds: int) -> None:
    a, b = map(median, zip(*[(ours(), theirs()) for _ in range(rounds)], strict=True))
    click.echo(
        f"{what}: {a.seconds / b.seconds:.3f}x the time ({a.seconds:.3f} s against {b.seconds:.3f}), "
        f"{a.megabytes / b.megabytes:.3f}x the memory ({a.megabytes:.0f} MB against {b.megabytes:.0f})"
    )


def first_answer(name: str, rounds: int) -> None:
    outputs = {}

    def answer(engine: str) -> Usage:
        usage, outputs[engine] = run_engine(
            engine, workloads.source(name), workloads.inputs(name, 1)
        )
        return usage

    what = f"first answer of {name}, beside TensorFlow"
    compare(what, lambda: answer("graphferry"), lambda: answer("TensorFlow"), rounds)
    checked_error(outputs["graphferry"], outputs["TensorFlow"])


def conversion(name: str, folder: Path, rounds: int) -> None:
    source, ours, theirs = workloads.source(name), folder / "ours.onnx", folder / "theirs.onnx"
    compare(
        f"convert {name} to ONNX, beside tf2onnx",
        lambda: run([_GRAPHFERRY, "convert", source, "-o", ours, "--no-verify"]),
        lambda: run(workloads.tf2onnx_command(name, theirs)),
        rounds,
    )
    checked_error(
        *(run_engine("onnxruntime", p, workloads.inputs(name, 1))[1] for p in (ours, theirs))
    )


def file_conversion(source: Path, folder: Path, rounds: int) -> None:
    ours, theirs = folder / "ours.onnx", folder / "theirs.onnx"
    tf2onnx = [sys.executable, "-m", "tf2onnx.convert", "--opset=18"]
    compare(
        f"convert {source.name} to ONNX, beside tf2onnx",
        lambda: run([_GRAPHFERRY, "convert", source, "-o", ours, "--no-verify"]),
        lambda: run([*tf2onnx, f"--{source.suffix[1:]}", source, "--output", theirs]),
        rounds,
    )
    checked_error(*(run_engine("onnxruntime", p, [sample_images(1)])[1] for p in (ours, theirs)))


def scaling(folder: Path) -> None:
    def usage(nodes: int) -> Usage:
        run([sys.executable, "-c", _CHAIN, folder / "chain.pb", str(nodes)])
        return run([sys.executable, "-c", _FIRST_RUN, folder / "chain.pb"])

    base = usage(10)

    def extra(nodes: int) -> Usage:
        taken = usage(nodes)
        return Usage(taken.seconds - base.seconds, taken.megabytes - base.megabytes)

    what = "import and first run of 100,000 nodes, beside 10,000, each less that of 10"
    compare(what, lambda: extra(100_000), lambda: extra(10_000), 1)


@click.command(help=__doc__)
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
def main(rounds: int) -> None:
    compare(
        "--help, beside importing click",
        lambda: run([_GRAPHFERRY, "--help"]),
        lambda: run([sys.executable, "-c", "import click"]),
        4 * rounds,
    )
    for name in NAMES:
        first_answer(name, rounds)
    with tempfile.TemporaryDirectory() as folder:
        conversion("ResNet50", Path(folder), rounds)
        for source in (tflite_model("MobileNetV2"), keras_file("MobileNetV2")):
            file_conversion(source, Path(folder), rounds)
        scaling(Path(folder))


if __name__ == "__main__":
    main()
