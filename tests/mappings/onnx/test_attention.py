import numpy as np
import pytest

from tests.arrays import floats, ints
from tests.mappings.onnx.harness import check


@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_with_grouped_heads_and_a_cache(is_causal):
    q, k, v = floats(2, 3, 16), floats(2, 3, 8), floats(2, 3, 8, seed=1)
    past = floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1)
    attrs = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": is_causal}
    check("Attention", q, k, v, floats(3, 8), *past, opset=23, outputs=3, **attrs)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    caches, positions = (floats(9, 2), floats(9, 2, seed=1)), ints(2, 3, dtype=np.int64, low=0)
    attrs = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
    check("RotaryEmbedding", floats(2, 3, 12), *caches, positions, opset=23, **attrs)
