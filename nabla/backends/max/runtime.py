"""Loads compiled graphs.

Sessions come from the private `max._core.engine`. Importing `max.engine` takes four times as long
as all the rest, and its session takes over the process's SIGUSR2.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from nabla.errors import BackendError
from nabla.ir import CPU, Device

os.environ.setdefault("MODULAR_TELEMETRY_ENABLED", "0")
try:
    from max import driver as driver
    from max._core import engine
    from max.dtype import DType as DType
except ImportError as error:
    raise BackendError(f"MAX cannot be imported ({error}); reinstall the `max` package") from error

Execute = Callable[[list[Any]], list[Any]]
VERSION: str = driver.__version__
_lock = threading.Lock()
_owner: int | None = None  # the process that started MAX's threads
is_orphan = False


def _after_fork() -> None:
    global is_orphan
    if _owner is not None and not is_orphan:
        is_orphan = True
        _skip_teardown()


def _skip_teardown() -> None:
    """MAX's destructors would wait for threads that a forked child does not have."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([handle, _session, _threads]))
    # C's exit handlers run last to first, after Python's: these flush, and then end the process.
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


os.register_at_fork(after_in_child=_after_fork)


def reporting(action: str) -> contextlib.AbstractContextManager[None]:
    """Guards any use of MAX's runtime."""
    global _owner
    refuse_orphan()
    _owner = os.getpid()
    return translating(action)


@contextlib.contextmanager
def translating(action: str) -> Iterator[None]:
    """Turns errors into BackendError."""
    try:
        yield
    except (BackendError, MemoryError):
        raise
    except Exception as error:
        raise BackendError(f"MAX could not {action}: {error}") from error


def refuse_orphan() -> None:
    if is_orphan:
        raise BackendError(
            "MAX's threads do not survive a fork, so this child process cannot run on MAX; start "
            'it with the "spawn" method, or use backend="numpy"'
        )


@functools.cache
def _threads() -> Any:
    """Only a session reads MAX's thread settings, and it aborts if a device came first."""
    return engine.InferenceSession([], [], 0)


@functools.cache
def handle(device: Device) -> Any:
    with reporting(f"open {device}"):
        if "MODULAR_THREAD_BUSY_WAIT_US" in os.environ:
            _threads()
        return driver.CPU() if device == CPU else driver.Accelerator(device.id)


@functools.cache
def _session(devices: tuple[Device, ...]) -> Any:
    return engine.InferenceSession([*map(handle, devices), handle(CPU)], [], 0)


def host_buffer(array: np.ndarray) -> Any:
    """A MAX buffer over the memory of a writable, contiguous array."""
    with reporting("read an array"):
        return driver.Buffer.from_dlpack(array)


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A view of memory that the caller keeps alive."""
    size = math.prod(shape) * dtype.itemsize
    interface = {"version": 3, "typestr": "u1", "shape": (size,), "data": (address, False)}
    return np.ndarray(shape, dtype, np.asarray(SimpleNamespace(__array_interface__=interface)))


def load(artifact: bytes, accelerators: tuple[Device, ...]) -> dict[str, Execute]:
    """For each graph of an artifact, by name, the function that runs it on a list of buffers."""
    with reporting("load a compiled graph"), _lock:
        session = _session(accelerators)
        models = session._load_all(session._wrap_compiled(engine.read(artifact)), {})
    return {model.name: _guarded(model._execute_device_tensors) for model in models}


def _guarded(execute: Execute) -> Execute:
    def guarded(buffers: list[Any]) -> list[Any]:
        if is_orphan:
            refuse_orphan()
        try:
            return execute(buffers)
        except Exception as error:
            raise BackendError(f"MAX could not run the graph: {error}") from error

    return guarded
