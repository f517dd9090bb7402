"""Parsing a protobuf message from a file, as binary or as text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphferry.errors import GraphFerryError, printable

if TYPE_CHECKING:
    from graphferry.formats.payloads import Payloads

HEAD_BYTES = 4096
"""How much of a file is read to tell what it is."""
_MOST_BYTES = 2**31


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def is_text(head: bytes) -> bool:
    """A binary model soon has a field tag or a length that is a control character."""
    return all(byte >= 0x20 or byte in b"\t\n\r" for byte in head)


def read_message(path: Path, message_class: Any, payloads: Payloads | None = None) -> Any:
    """With `payloads`, the data of large tensors stays in the file, and is read through those."""
    from google.protobuf.message import DecodeError

    from graphferry.formats.wire import read_without_payloads

    if is_text(read_head(path)):
        return _parse_text(path, message_class())
    if path.stat().st_size > _MOST_BYTES:
        raise GraphFerryError("the file is too large for a protobuf, so it is not a model")
    try:
        if payloads is None:
            return message_class.FromString(path.read_bytes())
        content = read_without_payloads(path, message_class.DESCRIPTOR, payloads)
        return message_class.FromString(content)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise GraphFerryError(
                "its parts are nested too deeply: over protobuf's limit"
            ) from None
        raise GraphFerryError("the file is truncated or damaged, or is not a model") from None


def _parse_text(path: Path, proto: Any) -> Any:
    from google.protobuf import text_format

    try:
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), proto)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise GraphFerryError(
            f"the file is truncated or damaged, or is not a model: it is not a valid "
            f"{proto.DESCRIPTOR.name} in text form: {printable(str(error)[:300])}"
        ) from None
