"""The frame of a Program file: a fixed prefix, a JSON header, and the bytes of its arrays.

The prefix holds the magic line, the version, both lengths, and the SHA-256 of what follows it.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import FormatError
from .files import replacing

VERSION = 1
MAX_HEADER_BYTES = 16 << 20
_MAGIC = b"nabla program\n"
_PREFIX = struct.Struct(f"<{len(_MAGIC)}sHQQ32s")


def write(path: str | os.PathLike[str], header: Any, chunks: Sequence[Any]) -> None:
    """Replaces the file in one step, so that a failure leaves the old one as it was."""
    text = json.dumps(header, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the Program takes {len(text)} bytes; the limit is {MAX_HEADER_BYTES}")
    digest = hashlib.sha256(text)
    for chunk in chunks:
        digest.update(chunk)
    prefix = _PREFIX.pack(_MAGIC, VERSION, len(text), sum(map(len, chunks)), digest.digest())
    with replacing(path) as partial, open(partial, "wb") as file:
        file.writelines([prefix, text, *chunks])


def read(path: str | os.PathLike[str]) -> tuple[Any, np.ndarray]:
    """The header and the data. No length is believed until the file's size bears it out."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FormatError("it is not a plain file")
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise FormatError("it was not written by nb.export")
        _, version, text_size, data_size, expected = _PREFIX.unpack(prefix)
        if version != VERSION:
            raise FormatError(f"its format is version {version}, and this Nabla reads {VERSION}")
        if _PREFIX.size + text_size + data_size != os.fstat(file.fileno()).st_size:
            raise FormatError("it is cut short, or has bytes added")
        if text_size > MAX_HEADER_BYTES:
            raise FormatError(f"its header is over the limit of {MAX_HEADER_BYTES} bytes")
        text, data = file.read(text_size), np.empty(data_size, np.uint8)
        file.readinto(data.data)
    digest = hashlib.sha256(text)
    digest.update(data.data)
    if digest.digest() != expected:
        raise FormatError("it is damaged: its checksum does not match")
    try:
        return json.loads(text), data
    except (ValueError, RecursionError):
        raise FormatError("its header is not JSON") from None
