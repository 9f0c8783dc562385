"""`python -m nabla`: versions, devices, the disk cache, and building the engine."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import time
from collections.abc import Sequence
from importlib import metadata

from . import __version__
from .backends import cache, executable
from .errors import BackendError
from .tensors.devices import accelerator_count


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> str:
    try:
        gpus = [f"gpu:{i}" for i in range(accelerator_count())]
    except BackendError as error:
        return f"cpu ({error})"
    return ", ".join(["cpu", *gpus]) if gpus else "cpu (MAX finds no GPU)"


def _usage() -> str:
    entries = cache.entries()
    artifacts = sum(entry.kind == "artifact" for entry in entries)
    used = sum(entry.size for entry in entries) / 2**20
    return f"{cache.directory()} (artifacts: {artifacts}, {used:.1f} of {cache.limit() >> 20} MB)"


def _summary() -> None:
    rows = {
        "nabla": __version__,
        "python": f"{platform.python_version()} on {sys.platform} {platform.machine()}",
        **{package: _version(package) for package in ("max", "numpy", "ml_dtypes")},
        "devices": _devices(),
        "backend": os.environ.get("NABLA_BACKEND") or "auto",
        "cache": _usage(),
    }
    for name, value in rows.items():
        print(f"{name:<10} {value}")


def _list() -> None:
    print(_usage())
    for key, kind, size, used in cache.entries():
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(used))
        print(f"{key[:16]:<16}  {kind:<8}  {size / 1024:>9.1f} kB  last used {when}")


def _clear() -> int:
    print(f"entries removed from {cache.directory()}: {cache.clear()}")
    if left := len(cache.entries()):
        print(f"entries that could not be removed: {left}", file=sys.stderr)
    return 1 if left else 0


def _warm() -> int:
    """Silent if there is nothing to do, since scripts may run it every time."""
    try:
        from .backends.max import engine

        if not engine.is_built():
            executable.build_engine()
        if cache.read(engine.key()) is None:
            raise BackendError(
                f"the engine could not be kept in {cache.directory()}, which must be yours to "
                "write and have room; see NABLA_CACHE_DIR and NABLA_CACHE_MB"
            )
    except BackendError as error:
        print(f"nabla: {error}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m nabla", description="With no command, shows versions and devices."
    )
    commands = parser.add_subparsers(dest="command")
    on_cache = commands.add_parser("cache", help="list or clear the cache of compiled artifacts")
    on_cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    commands.add_parser("warm", help="build MAX's engine for this machine, unless it is built")
    options = parser.parse_args(argv)
    try:
        if options.command == "warm":
            return _warm()
        if options.command and options.action == "clear":
            return _clear()
        _list() if options.command else _summary()
    except ValueError as error:
        parser.error(str(error))
    except BrokenPipeError:
        sys.stdout = None  # or the flush at exit fails again
    return 0


if __name__ == "__main__":
    sys.exit(main())
