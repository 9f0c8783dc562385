"""The process that compiles a Program and checks the artifact, so that neither can harm the user's.

It is a fresh interpreter, which never imports the user's script, in a process group of its own
and with a private folder. The request is a pickle that its parent wrote there.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import json
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from ...errors import BackendError
from ...ir import Primitive, Program, Raw, type_of
from .. import cache
from .samples import Sample, reaches_out

# A new session would get a share of the processor to itself, whatever its niceness.
_PREAMBLE = """\
import json, os, sys
os.setpgid(0, 0)
os.nice(10)
folder, parent, timeout, sys.path[:] = json.loads(sys.argv[1])
from nabla.backends.auto import worker
worker.end_with(parent, folder, timeout)
"""
COMMAND = "worker.serve(folder)"
_PRIMITIVES = "nabla.primitives."
_running: dict[subprocess.Popen[bytes], str] = {}


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Leaves out the Python function of a `callback`, which the worker never calls."""
        local = isinstance(obj, FunctionType) and "<locals>" in obj.__qualname__
        return (str, (obj.__name__,)) if local else NotImplemented


def run(program: Program, sample: Sample | None, key: str, timeout: float) -> tuple[bytes, Any]:
    """The artifact, and the fault that its check found or None. Otherwise raises BackendError."""
    try:
        with tempfile.TemporaryDirectory(prefix="nabla-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            with open(folder / "request", "wb") as file:
                pickle.dump([m for m in list(sys.modules) if m.startswith(_PRIMITIVES)], file)
                _Pickler(file, pickle.HIGHEST_PROTOCOL).dump((program, sample, key))
            _supervise(name, timeout)
            reply = json.loads((folder / "reply").read_text())
            if "error" in reply:
                raise BackendError(reply["error"])
            return (folder / "artifact").read_bytes(), reply["fault"]
    except (OSError, ValueError) as error:
        raise BackendError(f"The worker that compiles for MAX could not work: {error}") from error


def _supervise(folder: str, timeout: float) -> None:
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    settings = json.dumps([folder, os.getpid(), timeout, path])
    with open(Path(folder, "log"), "wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _PREAMBLE + COMMAND, settings],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # the Program's own prints
            stderr=log,
            cwd=folder,
            env=os.environ
            | {"TMPDIR": folder, "NABLA_CACHE_DIR": os.path.abspath(cache.directory())},
        )
    _running[process] = folder
    try:
        status = process.wait(None if math.isinf(timeout) else timeout)
    except subprocess.TimeoutExpired:
        raise BackendError(
            f"The worker that compiles for MAX was stopped after {timeout:g} s; "
            "NABLA_COMPILE_TIMEOUT sets that limit."
        ) from None
    finally:
        _kill(process)
        _running.pop(process, None)
    if status:
        last = Path(folder, "log").read_text(errors="replace").strip().rpartition("\n")[2][:300]
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = ", which may mean that memory ran out" if status == -signal.SIGKILL else ""
        raise BackendError(f"The worker that compiles for MAX {how}{hint}. {last}".strip())


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()  # it may not have its own group yet
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@atexit.register
def _kill_all() -> None:
    for process, folder in list(_running.items()):
        _kill(process)
        shutil.rmtree(folder, ignore_errors=True)


os.register_at_fork(after_in_child=_running.clear)


def end_with(parent: int, folder: str, timeout: float) -> None:
    """Ends this process, and all that it starts, soon after its parent ends in whatever way."""

    def watch() -> None:
        # A pipe would not do: the parent's forked children would hold it open.
        while os.getppid() == parent:
            time.sleep(0.1)
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def on_terminate(*_: object) -> None:
        if os.getppid() == parent:
            os._exit(128 + signal.SIGTERM)
        threading.Event().wait()  # for `watch` to finish

    signal.signal(signal.SIGTERM, on_terminate)
    signal.alarm(int(min(timeout, 1e8)) + 60)  # in case native code never lets `watch` run
    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, Linux should take this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def serve(folder: str) -> None:
    from . import background, smoke

    with open(Path(folder, "request"), "rb") as file:
        for module in pickle.load(file):
            importlib.import_module(module)
        program, sample, key = pickle.load(file)
    for equation in program.walk():
        if reaches_out(equation) and equation.effects != {"print"}:
            equation.primitive.eval = functools.partial(_stand_in, equation.primitive)
    try:
        plan = background.prepare(program)
        if plan.key != key:
            raise BackendError("Nabla or MAX has changed on disk since this process imported it.")
        Path(folder, "artifact").write_bytes(plan.artifact())
        reply = {"fault": smoke.find_fault(program, background.load(plan), sample)}
    except BackendError as error:
        reply = {"error": str(error)}
    Path(folder, "reply").write_text(json.dumps(reply))
    os._exit(0)  # a normal exit can abort while MAX's threads wind down


def _stand_in(primitive: Primitive, *args: Raw, **params: Any) -> Any:
    """Results of the right types in place of a collective or a callback, which must not run."""
    types = primitive.infer([type_of(np.asarray(x)) for x in args], params)
    sources = [args[min(i, len(args) - 1)] if args else 0 for i in range(len(types))]
    results = [np.resize(x, t.shape).astype(t.dtype) for x, t in zip(sources, types)]
    return results if primitive.multiple_results else results[0]
