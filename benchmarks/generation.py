"""Time for a token, beside onnxruntime's: `python -m benchmarks.generation MODEL.onnx`.

MODEL is a GPT-2 that takes `input_ids`, `attention_mask`, `position_ids` and its past keys and values,
and gives its logits and the new keys and values. Each step has shapes of its own.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
from onnxruntime import InferenceSession

import graphferry as gf

_PROMPT = [464, 2068, 7586, 21831, 18045, 625, 262, 16931]
_REST_SECONDS = 0.3
"""For the threads of the last engine to stop spinning."""


def generate(
    step: Callable[..., Sequence[np.ndarray]], past: Sequence[np.ndarray], count: int
) -> tuple[list[int], float]:
    """The likeliest tokens, and the median seconds of a step."""
    tokens, seconds = list(_PROMPT), []
    for _ in range(count):
        positions = np.arange(past[0].shape[2], len(tokens))[None]
        ids, mask = np.array(tokens)[positions], np.ones((1, len(tokens)), np.int64)
        start = time.perf_counter()
        logits, *past = step(ids, mask, positions, *past)
        seconds.append(time.perf_counter() - start)
        tokens.append(logits[0, -1].argmax().item())
    return tokens, statistics.median(seconds)


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--tokens", default=64, type=click.IntRange(2), show_default=True)
@click.option("--rounds", default=7, type=click.IntRange(1), show_default=True)
def main(model: Path, tokens: int, rounds: int) -> None:
    session = InferenceSession(model)
    names = [x.name for x in session.get_inputs()]
    past = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]]
    steps = {
        "onnxruntime": lambda *xs: session.run(None, dict(zip(names, xs, strict=True))),
        "graphferry": gf.load(model),
        "jit": gf.load(model, jit=True),
    }
    times: dict[str, list[float]] = {engine: [] for engine in steps}
    texts = set()
    for _ in range(rounds):
        for engine, step in steps.items():
            time.sleep(_REST_SECONDS)
            text, seconds = generate(step, past, tokens)
            texts.add(tuple(text))
            times[engine].append(seconds)
    if len(texts) > 1:
        sys.exit("the engines chose different tokens")
    theirs = statistics.median(times["onnxruntime"])
    for engine, ours in zip(times, map(statistics.median, times.values()), strict=True):
        click.echo(f"{engine}: {ours * 1e3:.4g} ms, {ours / theirs:.2f}x onnxruntime")


if __name__ == "__main__":
    main()
