"""Random graphs give the same results however they are run.

For a longer campaign, choose the seeds: `DIFFERENTIAL_SEEDS=1000:5000 pytest -m exhaustive ...`.
"""

import os

import pytest

from tests.differential.graphs import random_example
from tests.differential.runners import RUNNERS, assert_agrees

QUICK = [*range(16), 29, 71, 90, 99]
"""The last four fail if a scale is folded into the weights before a discontinuous op."""
LONG = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "100:600").split(":")))


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in LONG)]
)
def test_a_random_graph(seed, tmp_path):
    model, feeds, recipe = random_example(seed)
    for runner in RUNNERS:
        try:
            assert_agrees(runner, model, feeds, tmp_path)
        except Exception as error:
            error.add_note(f"in {runner}: {', '.join(recipe)}")
            raise
