"""Case folders: a model, its inputs and the outputs expected of it. See docs/recording.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from graphferry.api.array_files import write_npz
from graphferry.errors import GraphFerryError
from graphferry.files import staged
from graphferry.formats.registry import FORMATS, is_model_folder
from graphferry.importer.request import Request

INPUTS, EXPECTED, NOTES = "inputs.npz", "expected.npz", "case.json"


def model_names() -> list[str]:
    """What the model in a case may be called. Its expected outputs come from its framework."""
    formats = (f for f in FORMATS.values() if f.references or f.name == "tfjs")
    return [name for format in formats for name in format.model_names]


def write_case(
    folder: Path,
    name: str,
    model: bytes | Callable[[Path], object],
    feeds: Mapping[str, Any],
    expected: Mapping[str, Any],
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Write a case whose model is called `name`, one of `model_names()`.

    `model` is the file's contents, or a function that writes it, and any companions, at a path.
    """
    check_case_destination(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder) as home:
        home.mkdir()
        if isinstance(model, bytes):
            (home / name).write_bytes(model)
        else:
            model(home / name)
        if taken := {INPUTS, EXPECTED, NOTES} & _contents(home):
            raise GraphFerryError(f"the model has a file named {min(taken)}, as every case does")
        write_npz(home / INPUTS, feeds)
        write_npz(home / EXPECTED, expected)
        listing = {**(notes or {}), "files": sorted(_contents(home))}
        (home / NOTES).write_text(json.dumps(listing, indent=2) + "\n")


def check_case_destination(folder: Path) -> None:
    """Refuse a folder that holds anything but what an earlier `write_case` put there."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise GraphFerryError(f"{folder} is a file; a case needs a new or empty folder")
    ours = {NOTES, *read_notes(folder).get("files", ())}
    for path in folder.rglob("*"):
        if (name := path.relative_to(folder).as_posix()) not in ours:
            raise GraphFerryError(
                f"{folder} holds {name!r}, which graphferry did not record; "
                "a case needs a new or empty folder"
            )


def find_cases(folder: Path) -> list[Path]:
    """`folder` if it is a case, or else the cases at any depth in it. A model's folder has none."""
    return _cases_in(folder, set())


def _cases_in(folder: Path, above: set[Path]) -> list[Path]:
    if not folder.is_dir() or folder.resolve() in above or is_model_folder(folder):
        return []
    has_model = any((folder / name).exists() for name in model_names())
    # A case that has lost a file is still found, to be refused rather than passed over.
    if (folder / EXPECTED).exists() or (has_model and (folder / INPUTS).exists()):
        return [folder]
    inner = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    return [case for path in inner for case in _cases_in(path, above | {folder.resolve()})]


def request_in(notes: Mapping[str, Any], expected: Iterable[str]) -> Request:
    """What to load of a case's model, to compute the outputs named `expected`."""
    try:
        options = dict(notes.get("options", {}))
        outputs = [*options.pop("outputs", ()), *expected]
        inputs, fixed = (dict(options.pop(key, {})) for key in ("inputs", "fixed"))
        signature, tags = (options.pop(key, None) for key in ("signature", "tags"))
        request = Request.of(inputs, outputs, signature, None, fixed, tags)
    except (TypeError, ValueError) as error:
        raise GraphFerryError(f"the options in {NOTES} are malformed: {error}") from None
    if options:
        raise GraphFerryError(f"{NOTES} has the unknown option {min(options)!r}")
    return request


def read_notes(folder: Path) -> dict[str, Any]:
    if not (path := folder / NOTES).exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise GraphFerryError(f"{path} is not a JSON object: {error}") from None


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
