"""The engine: one MAX graph, compiled once for a machine, on which every CPU Program runs."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from concurrent.futures import Future

import numpy as np

from nabla.backends import settings
from nabla.backends.max import compiler, runtime
from nabla.backends.max.cpu import catalogue
from nabla.backends.max.job import Job, library
from nabla.ir import ArrayType

FRAME_WORDS = 8
CELL_WORDS = 3  # a kernel's address, the cycles that it has wasted, and the interpreter's address
_GRAPH = "engine"
_lock = threading.Lock()
_building: Future[bytes] | None = None
_loaded: Engine | None = None


class Engine:
    """`execute` runs a frame on MAX's threads, and `alone` runs one on the caller's."""

    def __init__(self, artifact: bytes) -> None:
        self.execute = runtime.load(artifact, ())[_GRAPH]
        names = catalogue.names()
        addresses, frame = np.zeros(len(names), np.int64), np.zeros(FRAME_WORDS, np.int64)
        frame[0] = addresses.ctypes.data
        self.execute([runtime.host_buffer(frame)])
        self.alone = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(int(frame[1]))
        self.addresses: dict[str, int] = dict(zip(names, addresses.tolist()))
        self._cells = np.zeros((len(names), CELL_WORDS), np.int64)
        self._cells[:, 0], start = addresses, self._cells.ctypes.data
        self.cells = {name: start + 8 * CELL_WORDS * i for i, name in enumerate(names)}


def _job() -> Job:
    job = Job()
    job.packages["nabla_kernels"] = library() | {"catalogue.mojo": catalogue.source()}
    job.add_in_place_op(_GRAPH, "nabla_schedule", ArrayType((FRAME_WORDS,), np.dtype("int64")))
    return job


@functools.cache
def key() -> str:
    return _job().key()


def is_built() -> bool:
    return _loaded is not None or compiler.stored(key()) is not None


def build(niceness: int = 0) -> Future[bytes]:
    """The engine's artifact, from the cache or a compile. The process tries only once."""
    global _building
    with _lock:
        if _building is None:
            seconds = settings.compile_timeout()
            make = lambda: compiler.build(_job().describe(), niceness, seconds)
            _building = compiler.in_background(lambda: compiler.obtain(key(), make))
        return _building


def wait(deadline: float | None) -> bool:
    """Builds it at a low priority, and says whether that has ended by the deadline."""
    return compiler.ends_by(build(niceness=10), deadline)


def load() -> Engine:
    """Waits for the engine, if it has yet to be built."""
    global _loaded
    if _loaded is None:
        artifact = compiler.stored(key()) or build().result()
        with _lock:
            _loaded = _loaded or Engine(artifact)
    return _loaded


def _after_fork() -> None:
    global _lock, _building
    _lock = threading.Lock()
    if _building and not _building.done():
        _building = None


os.register_at_fork(after_in_child=_after_fork)
