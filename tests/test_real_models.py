"""Real models from Hugging Face, against onnxruntime. Each test prints its figure."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import graphferry as gf
from examples import rank_sentences
from tests.arrays import floats, ints

pytestmark = pytest.mark.download
MINILM = "Xenova/all-MiniLM-L6-v2"


@functools.lru_cache(1)
def both(repository, name):
    path = hf_hub_download(repository, name)
    return gf.load(path), onnxruntime.InferenceSession(path)


def results(repository, name, feeds):
    model, session = both(repository, name)
    return next(iter(model.run(feeds, seed=0).values())), session.run(None, feeds)[0]


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    print(
        f"error of the scale: {(error := np.abs(ours - theirs).max() / np.abs(theirs).max()):.1e}"
    )
    return error


def cosine(ours, theirs):
    assert ours.shape == theirs.shape
    print(
        f"cosine: {(value := np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs)):.5f}"
    )
    return value


def tokens(length):
    ids = ints(2, length, dtype=np.int64, low=1000, high=20000)
    mask = (np.arange(length) < np.array([[length], [length // 2]])).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize("length", [9, 128])
def test_minilm(length):
    assert relative_error(*results(MINILM, "onnx/model.onnx", tokens(length))) < 1e-4


@pytest.mark.parametrize("length", [9, 128])
def test_quantized_minilm(length):
    assert cosine(*results(MINILM, "onnx/model_quantized.onnx", tokens(length))) >= 0.99


def with_fused_layers(path, target):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(path, "bert", opt_level=0).save_model_to_file(str(target))


def with_four_bit_weights(path, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(path), 21)  # the first with int4
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


@pytest.mark.parametrize(
    ("tool", "operators"),
    [
        (with_fused_layers, {"Attention", "SkipLayerNormalization", "BiasGelu"}),
        (with_four_bit_weights, {"MatMulNBits", "GatherBlockQuantized"}),
    ],
)
def test_minilm_after_onnxruntimes_tools(tool, operators, tmp_path):
    changed, plain = tmp_path / "changed.onnx", tmp_path / "plain.onnx"
    tool(hf_hub_download(MINILM, "onnx/model.onnx"), changed)
    assert operators <= {node.op_type for node in onnx.load(changed).graph.node}
    model = gf.load(changed)
    model.save(plain)
    assert {node.domain for node in onnx.load(plain).graph.node} == {""}
    assert plain.stat().st_size < 1.05 * changed.stat().st_size
    theirs, portable = map(onnxruntime.InferenceSession, (changed, plain))
    for feeds in map(tokens, (9, 128)):
        expected = theirs.run(None, feeds)[0]
        assert relative_error(*model.run(feeds).values(), expected) < 1e-4
        assert relative_error(portable.run(None, feeds)[0], expected) < 1e-4


@pytest.mark.parametrize("length", [11, 45])
def test_piper_without_noise(length):
    feeds = {
        "input": ints(1, length, dtype=np.int64, low=3, high=60),
        "input_lengths": np.array([length]),
        "scales": np.float32([0, 1, 0]),
    }
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    assert relative_error(*results("rhasspy/piper-voices", voice, feeds)) < 1e-3


def test_kokoro():
    feeds = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]]),
        "style": floats(1, 256, low=-0.2, high=0.2),
        "speed": np.float32([1]),
    }
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    proto = onnx.load(path)
    (spectrum,) = (node.output[0] for node in proto.graph.node if node.op_type == "STFT")
    proto.graph.output.append(onnx.ValueInfoProto(name=spectrum))
    audio, their_spectrum = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    # The model takes the phase of bins that hold only rounding noise, so that no two runtimes give
    # the same samples. What comes before that step, and what comes after, must each agree.
    ours = gf.load(path, outputs=[proto.graph.output[0].name, spectrum])(*feeds.values())
    cosine(ours[0], audio)
    assert relative_error(ours[1], their_spectrum) < 1e-2
    resumed = gf.load(path, inputs=[spectrum]).run({**feeds, spectrum: their_spectrum})
    assert relative_error(*resumed.values(), audio) < 1e-3


def test_the_example_ranks_the_answer_first(capsys):
    rank_sentences.main()
    assert "The ferry departs" in capsys.readouterr().out.splitlines()[0]


def test_minilm_as_a_saved_model(tmp_path):
    from tests.exporter.test_tensorflow_files import run_as_function

    model, session = both(MINILM, "onnx/model.onnx")
    model.save(tmp_path / "saved", format="saved_model")
    for feeds in map(tokens, (9, 128)):
        (ours,) = run_as_function(tmp_path / "saved", feeds).values()
        assert relative_error(ours, session.run(None, feeds)[0]) < 1e-4
