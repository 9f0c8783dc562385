"""The disk cache of compiled artifacts and of small notes about them, shared among processes.

An entry is one file: a line with the format's version, the SHA-256 of the payload, then the
payload. Whatever goes wrong with the disk, a read misses or a write is dropped; nothing raises.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

__all__ = [
    "Entry",
    "clear",
    "directory",
    "entries",
    "limit",
    "lock",
    "read",
    "read_note",
    "write",
    "write_note",
]

_HEADER = b"nabla cache 1\n"
_DEFAULT_MEGABYTES = 1024
_ABANDONED_SECONDS = 3600
_KEY = r"[A-Za-z0-9_-]{1,200}"
_ENTRY = re.compile(rf"{_KEY}\.(artifact|note)")
_PARTIAL = re.compile(r"nabla-\w+\.partial")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


class Entry(NamedTuple):
    """A stored file: `kind` is "artifact" or "note", and `used` is a Unix time."""

    key: str
    kind: str
    size: int
    used: float


def directory() -> Path:
    """`NABLA_CACHE_DIR`, or `nabla` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("NABLA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default)) / "nabla"


def limit() -> int:
    """The bound on the cache in bytes, which `NABLA_CACHE_MB` sets in megabytes."""
    text = os.environ.get("NABLA_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"NABLA_CACHE_MB must be a whole number of megabytes, got {text!r}")
    return int(text) << 20


def read(key: str) -> bytes | None:
    """The artifact stored under `key`, or None if it is missing or damaged."""
    return _read(_name(key, "artifact"))


def write(key: str, artifact: bytes) -> bool:
    """Stores an artifact, evicts the least recently used, and says whether it was stored."""
    return _write(_name(key, "artifact"), artifact)


def read_note(key: str) -> Any:
    """The JSON value stored under `key`, or None if it is missing or damaged."""
    payload = _read(_name(key, "note"))
    try:
        return None if payload is None else json.loads(payload)
    except (ValueError, RecursionError):
        return None


def write_note(key: str, note: Any) -> bool:
    """Stores a JSON value, and says whether it was stored."""
    return _write(_name(key, "note"), json.dumps(note).encode())


@contextlib.contextmanager
def lock(key: str) -> Iterator[None]:
    """Excludes other threads and processes that lock `key`, if the disk allows a lock."""
    name = _name(key, "lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path = _private_directory(create=True) / name
            while True:
                file = stack.enter_context(open(path, "ab", buffering=0))
                _locks.add(file)
                fcntl.flock(file, fcntl.LOCK_EX)
                # A child that C code forks shares the open file, so closing would not unlock it.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                # The last holder removes the file, and a lock on a removed file excludes nobody.
                if os.fstat(file.fileno()).st_nlink:
                    stack.callback(_remove, path)
                    break
                stack.close()
        yield


def _after_fork() -> None:
    """A child that kept these open would hold the locks, with no thread to let go of them."""
    for file in list(_locks):
        file.close()


os.register_at_fork(after_in_child=_after_fork)


def entries() -> list[Entry]:
    """Everything stored, most recently used first."""
    found = [
        Entry(path.stem, path.suffix[1:], status.st_size, status.st_mtime)
        for path, status in _files(_ENTRY)
    ]
    return sorted(found, key=lambda entry: -entry.used)


def clear() -> int:
    """Removes every entry, and no other file of the directory. Returns how many went."""
    return sum(_remove(path) for path, _ in _files(_ENTRY))


def _name(key: str, kind: str) -> str:
    if not re.fullmatch(_KEY, key):
        raise ValueError(f"a cache key is 1 to 200 letters, digits, '-' or '_', got {key!r}")
    return f"{key}.{kind}"


def _private_directory(create: bool) -> Path:
    """Artifacts are machine code, so a folder that another user can write is never trusted."""
    path = directory()
    if create:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o002:
        raise PermissionError(f"{path} can be written by other users")
    if status.st_mode & 0o077:
        path.chmod(0o700)
    return path


def _read(name: str) -> bytes | None:
    try:
        path = _private_directory(create=False) / name
        data = path.read_bytes()
    except OSError:
        return None
    start = len(_HEADER) + hashlib.sha256().digest_size
    if data[:start] != _HEADER + hashlib.sha256(data[start:]).digest():
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data[start:]


def _write(name: str, payload: bytes) -> bool:
    data = _HEADER + hashlib.sha256(payload).digest() + payload
    if len(data) > limit():
        return False
    partial = None
    try:
        folder = _private_directory(create=True)
        _evict(limit() - len(data))
        descriptor, partial = tempfile.mkstemp(suffix=".partial", prefix="nabla-", dir=folder)
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, folder / name)
    except OSError:
        if partial:
            _remove(Path(partial))
        return False
    return True


def _evict(room: int) -> None:
    for path, status in _files(_PARTIAL):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _remove(path)
    for entry in entries():
        room -= entry.size
        if room < 0:
            _remove(directory() / _name(entry.key, entry.kind))


def _files(pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
    with contextlib.suppress(OSError):
        for path in directory().iterdir():
            if pattern.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    yield path, path.stat()


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
