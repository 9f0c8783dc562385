"""Replaces a user's file in one step."""

import contextlib
import os
from collections.abc import Iterator


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives a hidden file to write, which takes the place of `path` if the block ends well.

    Whatever happens, `path` holds the old file or all of the new. It keeps its permissions, and a
    link to it stays a link.
    """
    folder, name = os.path.split(target := os.path.realpath(path))
    if (exists := os.path.exists(target)) and not os.path.isfile(target):
        error = IsADirectoryError if os.path.isdir(target) else OSError
        raise error(f"cannot save to {path}, which is not a plain file")
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        os.close(os.open(partial, os.O_CREAT | os.O_EXCL, 0o600 if exists else 0o666))
        permissions = os.stat(target if exists else partial).st_mode
        yield partial
        _flush(partial)
        os.chmod(partial, permissions)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    _flush(folder)
