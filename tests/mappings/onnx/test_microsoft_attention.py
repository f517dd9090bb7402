"""onnxruntime's attention operators and rotary embeddings, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphferry as gf
from tests.arrays import floats, ints
from tests.mappings.onnx.harness import assert_same, const, make_model, run_onnxruntime
from tests.mappings.onnx.test_microsoft import MICROSOFT, contrib, grid, levels, oracle, scales


def masks(keys):
    return {
        "ends": np.int32([keys, 2]),
        "ends and starts": np.int32([keys, keys - 1, 0, 1]),
        "keys": np.int32(np.arange(keys) < [[keys - 1], [1]]),
        "pairs": np.maximum(ints(2, 3, keys, low=0, high=2), np.arange(keys) == 0),
        "placeholder": np.int32([[0], [1]]),
    }


@pytest.mark.parametrize("form", masks(5))
def test_attention_with_masks(form):
    inputs = floats(2, 3, 4), const(floats(4, 12)), const(floats(12)), const(masks(5)[form])
    # A mild filter shows that padding is not hidden outright.
    attrs = {"num_heads": 2, "mask_filter_value": -3.0, "unidirectional": int(form != "ends")}
    contrib("Attention", *inputs, floats(2, 2, 2, 2, 2), outputs=2, **attrs)


def test_attention_with_a_bias_and_other_widths():
    inputs = floats(2, 3, 4), floats(4, 14), floats(14), masks(3)["keys"], None, floats(1, 2, 3, 3)
    contrib(
        "Attention", *inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.3, needs_rank=True
    )


def test_quantized_attention():
    x_scale, x_zero = grid()
    inputs = (
        levels(2, 3, 4),
        const(levels(4, 12, dtype=np.int8)),
        floats(12),
        x_scale,
        const(scales(12) / 3),
    )
    rest = const(masks(5)["ends"]), x_zero, const(ints(12, dtype=np.int8)), floats(2, 2, 2, 2, 2)
    contrib("QAttention", *inputs, *rest, num_heads=2, unidirectional=1, outputs=2)


@pytest.mark.parametrize("form", [None, "ends", "keys", "pairs"])
def test_multi_head_attention(form):
    inputs = floats(2, 3, 4), floats(2, 5, 4), floats(2, 5, 6), floats(14), masks(5).get(form)
    contrib("MultiHeadAttention", *inputs, floats(2, 1, 3, 5), num_heads=2, needs_rank=True)


@pytest.mark.parametrize("length", [1, 3])
def test_multi_head_attention_with_a_past(length):
    q, k, v = (floats(2, length, 4, seed=seed) for seed in range(3))
    past = floats(2, 2, 2, 2), floats(2, 2, 2, 2, seed=1)
    attrs = {"num_heads": 2, "unidirectional": 1, "scale": 0.4, "needs_rank": True}
    mask = masks(length + 2)["keys"]
    contrib("MultiHeadAttention", q, k, v, floats(12), mask, None, *past, outputs=3, **attrs)


def test_the_scores_of_multi_head_attention():
    feeds = {"q": floats(2, 3, 4), "k": floats(2, 5, 4), "mask": masks(5)["keys"]}
    outputs, domains = ["y", "keys", "values", "scores"], dict([MICROSOFT])
    reads = ["q", "k", "k", "", "mask"]
    node = helper.make_node("MultiHeadAttention", reads, outputs, domain=MICROSOFT[0], num_heads=2)
    model = make_model([node], feeds, outputs, 21, domains=domains)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_same(list(gf.load(model).run(feeds).values()), run_onnxruntime(model, feeds))


def test_layouts_of_multi_head_attention():
    q, k, v, bias = *(floats(2, 3, 4, seed=seed) for seed in range(3)), floats(12)
    heads = [x.reshape(2, 3, 2, 2) for x in (q, k, v)]
    cached = [x.transpose(0, 2, 1, 3) for x in heads[1:]]
    contrib("MultiHeadAttention", q, *cached, bias, num_heads=2, needs_rank=True)
    plain = {"num_heads": 2, "expected": [oracle("MultiHeadAttention", q, k, v, bias, num_heads=2)]}
    contrib("MultiHeadAttention", np.stack(heads, 3), None, None, bias, **plain)
    contrib("MultiHeadAttention", q, np.stack(heads[1:], 3), None, bias, **plain)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables, positions = (floats(9, 2), floats(9, 2, seed=1)), ints(2, 3, dtype=np.int64, low=0)
    attrs = {"interleaved": interleaved, "needs_rank": True}
    contrib("RotaryEmbedding", floats(2, 3, 8), positions, *tables, scale=2.0, **attrs)
    contrib("RotaryEmbedding", floats(2, 2, 3, 4), np.int64([4]), *tables, **attrs)
    partial = {"num_heads": 2, "rotary_embedding_dim": 4}
    contrib("RotaryEmbedding", floats(2, 3, 12), positions, *tables, **partial, **attrs)


# The number of new tokens, the length of the past, and each sequence's length afterwards.
STEPS = {
    "prompt": (4, 0, [4, 4]),
    "padded prompt": (4, 0, [4, 2]),
    "prompt into a buffer": (3, 6, [3, 3]),
    "token": (1, 4, [5, 3]),
    "token into a buffer": (1, 7, [5, 3]),
    "further prompt": (3, 2, [5]),
}


def grouped(step, *further, packed=False, dtype=np.float32, **attrs):
    length, past, totals = STEPS[step]
    batch = len(totals)
    new = [floats(batch, length, 16 * n, seed=s, dtype=dtype) for s, n in enumerate((4, 2, 2))]
    new = [np.concatenate(new, -1), None, None] if packed else new
    cache = [floats(batch, 2, past, 16, seed=seed, dtype=dtype) for seed in (0, 1)]
    inputs = *new, *cache, np.int32(totals) - 1, np.int32(max(totals)), *further
    contrib("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attrs)


ANGLES = floats(8, 8)
TABLES = const(np.cos(ANGLES)), const(np.sin(ANGLES))


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step):
    grouped(step, *TABLES, do_rotary=1, local_window_size=2, packed="buffer" in step)


@pytest.mark.parametrize("step", ["padded prompt", "token into a buffer"])
def test_options_of_group_query_attention(step):
    length, _, totals = STEPS[step]
    positions, bias = ints(2, length, dtype=np.int64, low=0), floats(2, 1, length, max(totals))
    rotary = {"do_rotary": 1, "rotary_interleaved": 1}
    grouped(step, *TABLES, positions, bias, floats(4), softcap=2.0, scale=0.3, **rotary)
    grouped(step, softcap=2.0, local_window_size=1)
    grouped(step, smooth_softmax=1, causal=0)


def test_group_query_attention_in_float16():
    grouped("token", dtype=np.float16)


@pytest.mark.parametrize(
    "attrs", [{"qk_output": 1}, {"sliding_window_cache": 1}, {"k_quant_type": "PER_TENSOR"}]
)
def test_refused_forms_are_named(attrs):
    with pytest.raises(gf.GraphFerryError, match=f"{next(iter(attrs))}.* is not supported"):
        grouped("token", expected=[], **attrs)
