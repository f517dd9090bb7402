"""Telling apart the formats that are protobuf messages, by the first bytes of a file."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Callable
from typing import Any

from graphferry.formats.protobuf import HEAD_BYTES, is_text

_DELIMITED = 2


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
    """The message that a file holds. Parsing cannot tell, since any parses as most others."""
    usual = _usual_kind(head)
    if usual == "ModelProto" and re.match(rb"\x08[^\x01]", head):
        return usual
    from graphferry.formats.tensorflow.schema import message

    # Fields may come in any order.
    kinds = sorted(("GraphDef", "MetaGraphDef", "SavedModel"), key=lambda kind: kind != usual)
    return next((kind for kind in kinds if _begins_as(head, message(kind).DESCRIPTOR)), usual)


def _begins_as(head: bytes, descriptor: Any) -> bool:
    """Whether each field in `head`, at any depth, is one of its message's and is encoded as such."""
    open_messages, position = [(descriptor, math.inf)], 0
    # The last tag and length in the head of a longer file may be cut short.
    while position < min(len(head), HEAD_BYTES - 20):
        while position == open_messages[-1][1]:
            open_messages.pop()
        descriptor, end = open_messages[-1]
        tag, position = _varint(head, position)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
        if field is None or wire_type not in (0, 1, 2, 5):
            return False
        if wire_type == _DELIMITED:
            size, position = _varint(head, position)
        elif field.type in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES):
            return False
        else:
            size = {1: 8, 5: 4}.get(wire_type) or _varint(head, position)[1] - position
        if position + size > end:
            return False
        if field.message_type:
            open_messages.append((field.message_type, position + size))
        elif field.type == field.TYPE_STRING and not is_text(head[position : position + size]):
            return False
        else:
            position += size
    return True


def _varint(head: bytes, start: int) -> tuple[int, int]:
    """A base-128 integer, as far as `head` has it, and the position after it."""
    stop = next((at for at in range(start, len(head)) if head[at] < 0x80), len(head)) + 1
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(head[start:stop])), stop


def _usual_kind(head: bytes) -> str:
    """Told by the first fields alone, for a file that has them in the order of their numbers."""
    # Field 2 is a message in TensorFlow's files, and the producer's name in ONNX's.
    holds_message = rb"\x12(?:[\x80-\xff]+[\x00-\x7f]|[\x01-\x7f])[\x0a\x12]"
    if re.match(rb"\x08\x01" + holds_message, head):
        return "SavedModel"
    # A graph opens with a node, and that with its name. A MetaGraphDef opens with its op list.
    if re.match(rb"\x0a[\x80-\xff]*[\x00-\x7f]\x12", head):
        return "MetaGraphDef"
    return "GraphDef" if re.match(rb"[\x0a\x22]|" + holds_message, head) else "ModelProto"
