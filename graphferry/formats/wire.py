"""Protobuf's binary encoding, as far as it takes to exchange tensors' bytes for tokens and back.

The library still does all the parsing and serialising, of messages that no longer hold weights.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from graphferry.formats.payloads import BULKY_BYTES, TOKEN_BYTES, Payloads, Span

_DATA_FIELDS = {
    "onnx.TensorProto.raw_data",
    "onnx.TensorProto.float_data",
    "tensorflow.TensorProto.tensor_content",
}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_DEPTH = 64
_MOST_SCALARS = 1000
"""A message with more is a long list, such as a vocabulary, and is not worth searching."""


class _Field(NamedTuple):
    number: int
    start: int
    """Where its tag begins."""
    body: int
    """Where its contents begin, if they have a length; and otherwise its end."""
    end: int


class _Unsearchable(Exception):
    """The message is left as it is. If it is damaged, the library will say so."""


def read_without_payloads(path: Path, descriptor: Any, payloads: Payloads) -> bytes:
    """The encoded message in `path`, with a token for the data of each bulky tensor."""
    with payloads.open(path := path.absolute()) as file:
        return _stripped(file, range(path.stat().st_size), descriptor, payloads, path, 0)


def _stripped(
    file: BinaryIO, place: range, descriptor: Any, payloads: Payloads, path: Path, depth: int
) -> bytes:
    try:
        bulky = _bulky_fields(file, place, descriptor) if depth < _MOST_DEPTH else []
    except _Unsearchable:
        bulky = []
    parts, done = [], place.start
    for field in bulky:
        if inner := descriptor.fields_by_number[field.number].message_type:
            body = _stripped(file, range(field.body, field.end), inner, payloads, path, depth + 1)
        else:
            body = payloads.token(Span(path, field.body, field.end - field.body))
        file.seek(done)
        parts += [file.read(field.start - done), _field_start(field.number, len(body)), body]
        done = field.end
    file.seek(done)
    return b"".join([*parts, file.read(place.stop - done)])


def _bulky_fields(file: BinaryIO, place: range, descriptor: Any) -> list[_Field]:
    """The large fields of a message that are a tensor's data, or are messages themselves."""
    declared = descriptor.fields_by_number
    messages = {field.number for field in descriptor.fields if field.message_type}
    bulky, scalars = [], []
    for field in _fields(file, place):
        if field.number not in messages:
            scalars.append(field.number)
            if len(scalars) > _MOST_SCALARS:
                raise _Unsearchable
        if field.end - field.body >= BULKY_BYTES and field.number in declared:
            bulky.append(field)
    # A list may come in several pieces, which only the library puts together.
    return [
        field
        for field in bulky
        if field.number in messages
        or (declared[field.number].full_name in _DATA_FIELDS and scalars.count(field.number) == 1)
    ]


def _fields(file: BinaryIO, place: range) -> Iterator[_Field]:
    start = place.start
    while start < place.stop:
        file.seek(start)
        head = file.read(20)
        tag, used = _read_varint(head, 0)
        length = 0
        if (kind := tag & 7) in (_VARINT, _DELIMITED):
            number, used = _read_varint(head, used)
            length = number if kind == _DELIMITED else 0
        elif kind in _FIXED_BYTES:
            used += _FIXED_BYTES[kind]
        else:
            raise _Unsearchable
        if (end := start + used + length) > place.stop:
            raise _Unsearchable
        yield _Field(tag >> 3, start, start + used, end)
        start = end


class Encoded:
    """A message as a file is to hold it: with the data for which its tokens stand."""

    def __init__(self, message: Any, payloads: Payloads) -> None:
        self._payloads = payloads
        self._parts = self._split(message.SerializeToString(deterministic=True))
        self.size = sum(map(payloads.size, self._parts))

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            for part in self._parts:
                file.writelines(self._payloads.chunks(part))

    def _split(self, content: bytes) -> list[bytes]:
        """`content` in parts, of which each token is one, with the lengths that the data has."""
        marker = self._payloads.marker
        if marker not in content or (len(content) == TOKEN_BYTES and content.startswith(marker)):
            return [content]
        parts, done = [], 0
        for field in _fields(io.BytesIO(content), range(len(content))):
            if content.find(marker, field.body, field.end) >= 0:
                inner = self._split(content[field.body : field.end])
                length = sum(map(self._payloads.size, inner))
                parts += [content[done : field.start] + _field_start(field.number, length), *inner]
                done = field.end
        return [*parts, content[done:]]


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for position, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, offset + position + 1
    raise _Unsearchable


def _field_start(number: int, length: int) -> bytes:
    """The tag and the length of a field that holds bytes or a message, as two varints."""
    return varints(number << 3 | _DELIMITED, length)


def varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value > 127:
            encoded.append(value & 127 | 128)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
