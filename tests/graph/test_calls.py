import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """\
from typing import assert_type

from graphferry import Value, composite, ops


@composite("mine")
def mine(x: Value, /, gain: float = 1.0) -> Value:
    return x * gain


def use(x: Value) -> None:
    assert_type(-(1 + x @ x) < 2, Value)
    assert_type(ops.add(x, 1), Value)
    assert_type(ops.gather(x, [0], axis=1), Value)
    assert_type(ops.concat(x, x, axis=0), Value)
    assert_type(ops.cumprod(x, reverse=True), Value)
    assert_type(ops.top_k(x, 1), tuple[Value, ...])
    assert_type(mine(x, gain=2), Value)
    ops.softmax(x, axes=1)  # type: ignore[call-overload]
    ops.reduce_sum(x, axis=1)  # type: ignore[call-overload]
    ops.cumprod(x, reversed=True)  # type: ignore[call-overload]
    mine(x, gian=2)  # type: ignore[call-overload]
"""


@pytest.mark.exhaustive
def test_mypy_knows_the_results_and_the_attributes_of_ops(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", str(program)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
