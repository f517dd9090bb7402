"""Telling apart the formats that are protobuf messages, and parsing them as binary or as text."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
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


def holds(kind: str) -> Callable[[bytes], bool]:
    """A test of whether a file that begins with some bytes is likeliest to be the message `kind`."""
    return lambda head: kind == (_text_kind(head) if is_text(head) else _binary_kind(head))


def _text_kind(head: bytes) -> str:
    head = head.removeprefix(codecs.BOM_UTF8)
    if re.search(rb"^\s*(ir_version|producer_name|opset_import|graph)\b", head, re.M):
        return "ModelProto"
    if re.search(rb"^\s*(saved_model_schema_version|meta_graphs)\b", head, re.M):
        return "SavedModel"
    return "MetaGraphDef" if re.search(rb"^\s*meta_info_def\b", head, re.M) else "GraphDef"


def _binary_kind(head: bytes) -> str:
    """The message that a file holds, told by its first fields: any message parses as most others."""
    # Field 2 is a message in TensorFlow's files, and the producer's name in ONNX's.
    holds_message = rb"\x12(?:[\x80-\xff]+[\x00-\x7f]|[\x01-\x7f])[\x0a\x12]"
    if re.match(rb"\x08\x01" + holds_message, head):
        return "SavedModel"
    # A graph opens with a node, and that with its name. A MetaGraphDef opens with its op list.
    if re.match(rb"\x0a[\x80-\xff]*[\x00-\x7f]\x12", head):
        return "MetaGraphDef"
    return "GraphDef" if re.match(rb"[\x0a\x22]|" + holds_message, head) else "ModelProto"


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
