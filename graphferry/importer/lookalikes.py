"""Files that people take for a model that graphferry reads, and what to do about each."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.formats.protobuf import HEAD_BYTES, is_text

_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
LFS_POINTER = re.compile(_TEXT_START + rb"version https://(git-lfs|hawser)")
LFS_ADVICE = "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`"
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd")


def refuse_lookalike(path: Path, head: bytes) -> None:
    """Raise if the file, which begins with `head`, is recognisably something else."""
    torch = "Export it with torch.onnx.export, and load that"
    export = "Export the model that it belongs to as ONNX, and load that"
    is_zip = head.startswith(b"PK\x03\x04")
    # The tags and lengths that open a binary model can spell white space and punctuation.
    text = head.removeprefix(codecs.BOM_UTF8).lstrip() if is_text(head) else b""
    line = text.rstrip()[:80].decode(errors="replace")
    causes = [
        (not head.strip(b"\0") and head, "the file begins with zeros: it is incomplete or damaged"),
        (len(head) < HEAD_BYTES and re.fullmatch(_TEXT_START, head), "the file is empty"),
        (LFS_POINTER.match(head), f"this is {LFS_ADVICE}"),
        (
            re.match(_TEXT_START + rb"<[!?a-z]", head, re.I),
            "this is a saved web page (HTML), not a model. Download the raw file",
        ),
        (
            (is_zip and re.search(rb"\.pkl|/(data/\d|code/|byteorder|\.data/)", head))
            or re.match(rb"\x80[\x02-\x05]|\([dl]p0\n|\}q\0|ccopy_reg\n", head),
            f"this is a PyTorch file or another pickle, which is never opened. {torch}",
        ),
        (
            head.startswith(b"\x93NUMPY") or (is_zip and b".npy" in head),
            "this is a NumPy file of arrays, not a model",
        ),
        (
            head.startswith(_ARCHIVES) or head[257:263] in (b"ustar\0", b"ustar "),
            "this is an archive (zip, tar or compressed). Unpack it first",
        ),
        (
            head[4:10] == b'\0\0\0\0{"',
            f"this is a safetensors file, which holds weights but no graph. {export}",
        ),
        (head.startswith(b"GGUF"), f"this is a GGUF file, which holds no graph. {export}"),
        (
            head[3:8] == b"\0ORTM",
            "this is in onnxruntime's ORT format. Load the ONNX file that it was made from",
        ),
        (
            re.match(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", head, re.S),
            "this is an image, not a model. Give a model its inputs with --input",
        ),
        (
            text.startswith((b"{", b"[")),
            "this is JSON, such as a configuration, and not the model.json of a TensorFlow.js model",
        ),
        (
            head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
            "this is UTF-16 text. Save it as UTF-8",
        ),
        (
            # Such as a server's error, or a link that was checked out as a file.
            re.fullmatch(rb"[^#{<\n]+\s*", text),
            f"this is not a model, or is truncated: it is one line of text, {line!r}",
        ),
    ]
    for applies, cause in causes:
        if applies:
            raise GraphFerryError(cause)
