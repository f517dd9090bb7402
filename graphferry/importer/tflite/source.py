"""A TFLite model as a source model."""

from __future__ import annotations

from pathlib import Path
from typing import NoReturn

from graphferry.errors import GraphFerryError


def open_tflite(path: Path) -> NoReturn:
    raise GraphFerryError(
        "this is a TensorFlow Lite model, which is not supported. Load the model it was made from"
    )
