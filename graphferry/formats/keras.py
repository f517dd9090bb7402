"""Recognising the files that Keras saves, without importing what reads them."""

from __future__ import annotations

import re
from pathlib import Path


def is_keras(head: bytes) -> bool:
    member = rb"PK\x03\x04.{26}((metadata|config)\.json|model\.weights\.h5)"
    is_archive = head.startswith(b"PK") and re.search(member, head, re.S)
    return bool(is_archive) or head.startswith(b"\x89HDF")


def is_unpacked_config(path: Path) -> bool:
    return path.name == "config.json" and path.with_name("model.weights.h5").is_file()


def unpacked_config(path: Path) -> Path | None:
    """The file that stands for a model which was saved as a folder."""
    config = path / "config.json"
    return config if config.is_file() and is_unpacked_config(config) else None
