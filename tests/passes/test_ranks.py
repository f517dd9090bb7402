"""An input's open rank is inferred where the graph takes only one."""

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import TensorType
from graphferry.passes.ranks import with_inferred_ranks

FILTER = np.ones((1, 1, 3, 2), np.float32)


def conv(x):
    return ops.conv(x, FILTER)


def in_branch(x, y):
    return ops.cond(ops.reduce_any(y > 0), lambda: [conv(x)], lambda: [x])[0]


CASES = {
    "after scaling": (lambda x, y: conv(ops.tanh(x / 255 - np.ones(3, np.float32))), [4, None]),
    "after a new axis": (lambda x, y: conv(x[None]) + ops.transpose(y, (1, 0)), [3, 2]),
    "from another input": (lambda x, y: ops.concat(x, y) + conv(y)[..., :1], [4, 4]),
    "either may be the larger": (lambda x, y: conv(x + y), [None, None]),
    "broadcast to the rank": (lambda x, y: conv(x * FILTER[..., 0, None, :1]), [None, None]),
    "reshaped": (lambda x, y: conv(ops.reshape(x, [1, 1, 1, 3])), [None, None]),
    "a branch may not run": (in_branch, [None, None]),
    "any high rank": (lambda x, y: ops.reduce_sum(x, 7), [None, None]),
}


@pytest.mark.parametrize("name", CASES)
def test_inferred_ranks(name):
    function, ranks = CASES[name]
    model = gf.trace(function, x=TensorType("float32"), y=TensorType("float32"))
    assert [x.rank for x in with_inferred_ranks(model.program.graph).inputs] == ranks
