import numpy as np
import pytest

from tests.arrays import floats
from tests.mappings.onnx.harness import check, const


def statistics(*shape):
    return *(floats(*shape, seed=seed) for seed in range(3)), floats(*shape, low=0.1)


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5), (2, 3, 2, 2, 2), (0, 3, 2)])
@pytest.mark.parametrize("opset", [7, 15])
def test_batch_normalization(shape, opset):
    check("BatchNormalization", floats(*shape), *map(const, statistics(3)), opset=opset)


def test_batch_normalization_of_each_activation():
    check(
        "BatchNormalization",
        floats(2, 3, 4),
        *statistics(3, 4),
        opset=7,
        needs_rank=False,
        spatial=0,
    )


def test_batch_normalization_of_a_vector():
    check("BatchNormalization", floats(5), *statistics(1), opset=15)


def test_batch_normalization_in_training():
    inputs = floats(2, 3, 4), *statistics(3)
    check("BatchNormalization", *inputs, opset=9, outputs=5, momentum=0.7)
    check("BatchNormalization", *inputs, opset=15, outputs=3, training_mode=1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_instance_and_layer_normalization(dtype):
    x, vector = floats(2, 3, 4, dtype=dtype), floats(3, dtype=dtype)
    check("InstanceNormalization", x, vector, -vector, opset=7)
    check("LayerNormalization", x, floats(3, 4, dtype=dtype), opset=17, axis=1, outputs=3)
    check("RMSNormalization", x, floats(4, dtype=dtype), opset=23)


def test_group_normalization_scales_groups_before_opset_21():
    x, scale, offset = floats(2, 6, 3), floats(2), floats(2, seed=1)
    check("GroupNormalization", x, scale.repeat(3), offset.repeat(3), opset=21, num_groups=2)
    groups = x.reshape(2, 2, 9)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = (unit * scale[:, None] + offset[:, None]).reshape(x.shape)
    check("GroupNormalization", x, scale, offset, opset=18, num_groups=2, expected=[want])


def test_lp_normalization_of_extreme_values():
    x = np.float32([[3e30, -4e30], [0, 0], [3e-30, 4e-30]])
    check("LpNormalization", x, opset=22, expected=[np.float32([[0.6, -0.8], [0, 0], [0.6, 0.8]])])


def test_mean_variance_normalization():
    check("MeanVarianceNormalization", floats(2, 3, 4), opset=13, axes=[0, 2])


def test_lrn_of_an_even_size_reaches_up():
    x = floats(2, 3)
    sums = x**2 + np.pad(x[:, 1:] ** 2, [(0, 0), (0, 1)])
    check("LRN", x, opset=13, size=2, alpha=2.0, beta=1.0, expected=[x / (1 + sums)])
