import numpy as np
import pytest

import graphferry as gf
from tests.arrays import floats, ints
from tests.mappings.onnx.harness import check


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_weights_and_ignored_labels(op, reduction):
    inputs = floats(3, 4, 5), ints(3, 5, dtype=np.int64, low=-1, high=4), floats(4, low=0.1)
    check(op, *inputs, opset=13, reduction=reduction, ignore_index=-1)


def test_a_negative_label_is_refused():
    with pytest.raises(gf.GraphFerryError, match="classes"):
        check("NegativeLogLikelihoodLoss", floats(2, 3), np.int64([0, -1]), opset=13, expected=[])
