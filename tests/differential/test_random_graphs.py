"""Random graphs give the same results however they are run.

For a longer campaign, choose the seeds: `DIFFERENTIAL_SEEDS=1000:5000 pytest -m exhaustive ...`.
"""

import os

import numpy as np
import pytest

from tests.differential.graphs import random_example
from tests.differential.runners import RUNNERS, assert_agrees

QUICK = [*range(16), 29, 71, 90, 99]
"""The last four fail if a scale is folded into the weights before a discontinuous op."""
LONG = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "100:600").split(":")))


def grown(model, x, by):
    """`x` with each open size larger, which the core runs through a schedule with open sizes."""
    widths = [(0, by if size is None else 0) for size in model.inputs["x"].shape]
    return {"x": np.pad(x, widths, "wrap")}


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in LONG)]
)
def test_a_random_graph(seed, tmp_path):
    model, feeds, recipe = random_example(seed)
    for runner in RUNNERS:
        more = [grown(model, feeds[0]["x"], by) for by in (1, 2, 5) if runner in ("plan", "jit")]
        try:
            assert_agrees(runner, model, feeds + more, tmp_path)
        except Exception as error:
            error.add_note(f"in {runner}: {', '.join(recipe)}")
            raise
