"""Calls a schedule through its MAX graph.

The graph's one input is a frame of eight words: where to start, why it stopped, the number of
threads, then the addresses of the registers, the workspace, the call's arrays and their expected
layouts. The op reads each array's data pointer itself, so that an argument costs no Python.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nabla.backends.max import runtime, target
from nabla.backends.max.cpu.results import SIZES, Pool
from nabla.backends.max.cpu.schedule import (
    ALIGNMENT,
    ARENA,
    FINISHED,
    MISMATCH,
    PAUSED,
    Encoding,
    Host,
    Schedule,
)
from nabla.backends.max.cpu.views import View
from nabla.backends.max.sizes import Bindings
from nabla.errors import BackendError
from nabla.ir import ArrayType, DeviceArray, Raw
from nabla.ir.specialize import substitute

FRAME_WORDS = 8
_THREAD_BYTES = 1 << 20  # `BLOCK` in kernels/schedule.mojo
_KEPT_BYTES = 1 << 28  # a larger workspace is given back after the call
_KEPT_ENCODINGS = 64
_fill_frame = struct.Struct("7q").pack_into
_TUPLE_ITEMS = tuple.__basicsize__
_pool = Pool()


class _Workspace:
    """What one call needs to itself. Calls take turns with these, so memory stays flat."""

    idle: list[_Workspace] = []

    def __init__(self, size: int, registers: int) -> None:
        frame = np.zeros(FRAME_WORDS, np.int64)
        self.frame, self.inputs = frame.data, [runtime.host_buffer(frame)]
        self.size, self.memory = size, np.empty(size + ALIGNMENT, np.uint8)
        self.start = self.memory.ctypes.data + -self.memory.ctypes.data % ALIGNMENT
        self.register_array = np.zeros(registers, np.int64)
        self.registers = self.register_array.data
        self.registers_at = self.register_array.ctypes.data


class _Sized:
    """A schedule's words and its arrays' layouts, for one value of each symbol."""

    def __init__(self, encoding: Encoding, types: Sequence[ArrayType], inputs: int) -> None:
        self.encoding, self.threads = encoding, encoding.threads
        self.entry = encoding.words.ctypes.data
        self.team_bytes = encoding.threads * _THREAD_BYTES
        self.size = self.team_bytes + encoding.arena_bytes
        self.layouts = [
            (substitute(t.shape, encoding.bindings), np.dtype(t.dtype.type)) for t in types
        ]
        self.makers = [_maker(*layout) for layout in self.layouts[inputs:]]
        words = [0, len(types), id(np.ndarray), object.__basicsize__]
        for shape, dtype in self.layouts:
            words += [id(dtype), len(shape), *shape]
        self.expected = np.array(words, np.int64)
        self.expected_at = self.expected.ctypes.data


class Runner:
    def __init__(
        self,
        execute: Callable[[list[Any]], Any],
        schedule: Schedule,
        kernels: dict[str, int],
        in_types: Sequence[ArrayType],
        out_types: Sequence[ArrayType],
        timed: list[Encoding] | None = None,
    ) -> None:
        self.execute, self.schedule, self.count = execute, schedule, len(in_types)
        # The inputs that have arrived as anything but plain arrays; they are converted each time.
        self.irregular = {i for i, t in enumerate(in_types) if not t.shape}
        threads, types = target.threads(), [*in_types, *out_types]

        @functools.lru_cache(_KEPT_ENCODINGS)
        def sized(*bindings: tuple[str, int]) -> _Sized:
            encoding = Encoding(schedule, kernels, dict(bindings), threads, timed is not None)
            if timed is not None:
                timed.append(encoding)
            return _Sized(encoding, types, len(in_types))

        self.sized = sized

    def run(self, bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
        assert len(args) == self.count
        sized = self.sized(*bindings.items())
        results = [make() for make in sized.makers]
        if self.irregular:
            args = list(args)
            for i in self.irregular:
                args[i] = _plain(args[i], *sized.layouts[i])
        arrays = (*args, *results)
        try:
            space = _Workspace.idle.pop()
        except IndexError:
            space = _Workspace(sized.size, self.schedule.registers)
        if space.size < sized.size or len(space.registers) < self.schedule.registers:
            registers = max(len(space.registers), self.schedule.registers)
            space = _Workspace(max(space.size, sized.size), registers)
        frame = space.frame
        space.registers[ARENA] = space.start + sized.team_bytes
        where = space.registers_at, space.start, id(arrays) + _TUPLE_ITEMS, sized.expected_at
        _fill_frame(frame, 0, sized.entry, PAUSED, sized.threads, *where)
        self.execute(space.inputs)
        while (status := frame[1]) != FINISHED:
            if status == MISMATCH:
                _Workspace.idle.append(space)
                return self._retry(bindings, args, sized)
            if status != PAUSED:
                _call_host(sized.encoding.hosts[status], sized.encoding, space)
            self.execute(space.inputs)
        if space.size <= _KEPT_BYTES:
            _Workspace.idle.append(space)
        return results

    def _retry(self, bindings: Bindings, args: Sequence[Raw], sized: _Sized) -> list[Raw]:
        plain = [_plain(x, *layout) for x, layout in zip(args, sized.layouts)]
        changed = {i for i, x in enumerate(args) if plain[i] is not x}
        if not changed:
            raise BackendError("MAX could not read the inputs: this NumPy is not supported")
        self.irregular = self.irregular | changed
        return self.run(bindings, plain)


def _maker(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    if (size := math.prod(shape) * dtype.itemsize) in SIZES:
        return functools.partial(_pool.empty, shape, dtype, size)
    return functools.partial(np.empty, shape, dtype)


def _plain(x: Raw, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A contiguous, aligned ndarray whose dtype is the very object that the op expects."""
    array = x.to_host() if isinstance(x, DeviceArray) else np.asarray(x, order="C")
    if array.dtype is dtype and array.shape == shape and array.flags.aligned:
        return array
    if array.shape != shape or array.dtype != dtype:
        found = ArrayType(array.shape, array.dtype)
        raise BackendError(f"the Program takes {ArrayType(shape, dtype)}, but got {found}")
    return np.require(array, requirements=["C", "A"]).view(dtype)


def _call_host(host: Host, encoding: Encoding, space: _Workspace) -> None:
    def array(view: View) -> np.ndarray:
        register, offset = encoding.locate(view)
        shape = substitute(view.shape, encoding.bindings)
        return runtime.array_at(space.registers[register] + offset, shape, view.dtype)

    values = host.function(encoding.bindings, [array(view).copy() for view in host.operands])
    for view, value in zip(host.results, values, strict=True):
        array(view)[...] = value
