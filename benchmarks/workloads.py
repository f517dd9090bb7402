"""What is timed: each model in its source format and as ONNX, with inputs for it."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.models import FOLDER, INPUT, NAMES, OUTPUT, frozen_model, sample_images
from graphferry.files import staged

MINILM, QUANTIZED = "MiniLM", "quantised MiniLM"
_PUBLISHED = {MINILM: "onnx/model.onnx", QUANTIZED: "onnx/model_quantized.onnx"}
WORKLOADS = ("Dense", "LSTM", *NAMES, MINILM)


def source(name: str) -> Path:
    if name not in _PUBLISHED:
        return frozen_model(name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", _PUBLISHED[name]))


def tf2onnx_command(name: str, destination: Path) -> list[str | Path]:
    model = ["--graphdef", source(name), "--inputs", INPUT, "--outputs", OUTPUT]
    # tf2onnx cannot read the frozen form of a loop.
    model = ["--saved-model", FOLDER / name] if name == "LSTM" else model
    return [sys.executable, "-m", "tf2onnx.convert", *model, "--opset=18", "--output", destination]


def as_onnx(name: str) -> Path:
    """A TensorFlow model is converted by tf2onnx, as a user of onnxruntime would have it."""
    if name in _PUBLISHED:
        return source(name)
    if not (path := FOLDER / f"{name}.tf2onnx.onnx").exists():
        with staged(path) as temporary:
            subprocess.run(tf2onnx_command(name, temporary), check=True, capture_output=True)
    return path


def inputs(name: str, batch: int, seed: int = 0) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    if name in NAMES:
        return [sample_images(batch, seed)]
    if name in _PUBLISHED:
        tokens = random.integers(1000, 20000, (batch, 128))
        return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
    return [
        random.standard_normal((batch, 32) if name == "Dense" else (batch, 100, 64), np.float32)
    ]
