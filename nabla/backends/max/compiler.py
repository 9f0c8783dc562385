"""Runs MAX's compilers in processes of their own, and keeps what they make.

A crash of a compiler then costs an error, its memory is given back, and its own cache, which never
evicts, is a temporary folder.
"""

from __future__ import annotations

import concurrent.futures
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from nabla.backends import cache, settings
from nabla.backends.max import target
from nabla.errors import BackendError

T = TypeVar("T")
_HERE = Path(__file__).parent
_SHOWN_LINES = 30
# Artifacts that the disk cache would not take, or must not: other processes trust it.
held: dict[str, bytes] = {}


def stored(key: str) -> bytes | None:
    return held.get(key) or cache.read(key)


def obtain(key: str, make: Callable[[], bytes]) -> bytes:
    """The artifact under `key`. Of the processes that share a cache, only one makes it."""
    if found := stored(key):
        return found
    with cache.lock(key):
        if found := stored(key):
            return found
        if not cache.write(key, made := make()):
            held[key] = made
    return made


def in_background(work: Callable[[], T]) -> Future[T]:
    """Whatever goes wrong becomes a BackendError. Unlike a pool's, its thread delays no exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BackendError as error:
            future.set_exception(error)
        except Exception as error:
            future.set_exception(BackendError(f"MAX could not compile: {error!r}"))

    try:
        threading.Thread(target=run, name="nabla", daemon=True).start()
    except RuntimeError as error:
        future.set_exception(BackendError(f"no thread could be started for MAX: {error}"))
    return future


def ends_by(future: Future[Any], deadline: float | None) -> bool:
    """Waits until then, by `time.monotonic`."""
    left = math.inf if deadline is None else max(deadline - time.monotonic(), 0)
    return bool(concurrent.futures.wait([future], min(left, threading.TIMEOUT_MAX)).done)


def build(job: dict[str, Any], niceness: int = 0, seconds: float = math.inf) -> bytes:
    """The artifact for a job, which `compile_job.py` describes."""
    # The script is run by `runpy`, since its own folder on the path would hide the `max` package.
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", code, str(_HERE / "compile_job.py")]
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    files, environment = {"job.json": json.dumps(job)}, os.environ | {"PYTHONPATH": path}
    return run([command], files, "artifact.mef", environment, niceness, seconds)


def build_library(files: Mapping[str, str], main: str) -> bytes:
    """A shared library of the functions that a Mojo file exports. It needs no C toolchain."""
    from mojo.run import _mojo_env

    environment = _mojo_env()
    mojo = environment["MODULAR_MOJO_MAX_DRIVER_PATH"]
    cpu = ["--target-cpu", name] if (name := target.chosen_cpu()) else []
    linker = str(Path(mojo).with_name("lld"))
    commands = [
        [mojo, "build", "--disable-warnings", *cpu, "--emit", "object", main, "-o", "loops.o"],
        [linker, "-flavor", "gnu", "-shared", "loops.o", "-o", "loops.so"],
    ]
    return run(commands, files, "loops.so", environment, 0, settings.compile_timeout())


def run(
    commands: Sequence[Sequence[str]],
    files: Mapping[str, str],
    product: str,
    environment: Mapping[str, str],
    niceness: int,
    seconds: float,
) -> bytes:
    """Runs the commands in a private folder that holds `files`, and returns the file `product`."""
    folder = None
    try:
        # Not a TemporaryDirectory, which a forked child would remove when it exits.
        folder = Path(tempfile.mkdtemp(prefix="nabla-"))
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, "utf-8")
        _supervise(folder, [commands, os.getpid(), niceness, seconds], environment)
        ending = folder / "status"
        status = json.loads(ending.read_text()) if ending.exists() else 1
        if status == 0:
            return (folder / product).read_bytes()
        raise BackendError(_explain(folder, status, seconds))
    except OSError as error:
        raise BackendError(f"MAX could not compile in a temporary folder: {error}") from error
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _supervise(folder: Path, request: list[Any], environment: Mapping[str, str]) -> None:
    private = dict.fromkeys(("MODULAR_CACHE_DIR", "MODULAR_MAX_CACHE_DIR", "TMPDIR"), str(folder))
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", _HERE / "supervisor.py", json.dumps(request)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            env={**environment, **private},
        )
    with process:
        try:
            process.wait()
        except BaseException:
            process.terminate()
            raise


def _explain(folder: Path, status: int | None, seconds: float) -> str:
    if status is None:
        reason = f"was stopped after {seconds:g} s; NABLA_COMPILE_TIMEOUT sets that limit"
    elif status == -signal.SIGKILL:
        reason = "was ended by signal 9, which may mean that memory ran out"
    else:
        reason = f"was ended by signal {-status}" if status < 0 else "said"
    log = (folder / "log").read_text(errors="replace").replace(f"{folder}{os.sep}", "")
    shown = [line[:300] for line in log.split("\n") if line.strip() and "Crashpad" not in line]
    return "\n".join([f"MAX could not compile: its compiler {reason}", *shown[:_SHOWN_LINES]])
