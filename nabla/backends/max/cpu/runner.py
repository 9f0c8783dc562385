"""Calls a Program on the engine.

The engine takes a frame of eight words: where to start, why it stopped, the number of threads, the
addresses of the registers, the workspace, the call's arrays and their expected layouts, and last
the cycles wasted by interpreting. It reads each array's data pointer itself, so that an argument
costs no Python.
"""

from __future__ import annotations

import functools
import struct
from collections import deque
from collections.abc import Sequence

import numpy as np

from nabla.backends.arena import ALIGNMENT
from nabla.backends.max import runtime, target
from nabla.backends.max.cpu import engine, specialiser
from nabla.backends.max.cpu.encoding import (
    FINISHED,
    LARGE_BYTES,
    MISMATCH,
    PAUSED,
    WASTEFUL,
    Encoding,
)
from nabla.backends.max.cpu.lowering import Lowering, Outside
from nabla.backends.max.cpu.results import Pool, makers
from nabla.backends.max.cpu.schedule import Host, Schedule
from nabla.backends.max.cpu.team import Team
from nabla.backends.max.cpu.views import View
from nabla.backends.max.sizes import Bindings, assuming, size_class
from nabla.errors import BackendError
from nabla.ir import ArrayType, DeviceArray, Program, Raw
from nabla.ir.specialize import substitute

_KEPT_SIZES = 64
_OVERDUE_CYCLES = 100_000_000  # of waste, in a long call that keeps stopping for the host
_fill_frame = struct.Struct("7q").pack_into
_TUPLE_ITEMS = tuple.__basicsize__


def _aligned(size: int) -> tuple[np.ndarray, int]:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory, memory.ctypes.data + -memory.ctypes.data % ALIGNMENT


class _Workspace:
    """What one call needs to itself. Calls take turns with these, so memory stays flat."""

    idle: list[_Workspace] = []

    def __init__(self, size: int, registers: int) -> None:
        self.frame_array = np.zeros(engine.FRAME_WORDS, np.int64)
        self.frame, self.frame_at = self.frame_array.data, self.frame_array.ctypes.data
        self.size, (self.memory, self.start) = size, _aligned(size)
        self.register_array = np.zeros(registers, np.int64)
        self.registers, self.register_count = self.register_array.data, registers
        self.registers_at = self.register_array.ctypes.data

    @functools.cached_property
    def inputs(self) -> list[object]:
        return [runtime.host_buffer(self.frame_array)]


class Sized:
    """A Program for one value of each symbol."""

    def __init__(self, runner: Runner, schedule: Schedule, bindings: Bindings) -> None:
        self.engine, self.schedule, self.irregular = engine.load(), schedule, runner.irregular
        self.encoding = Encoding(schedule, self.engine, bindings, runner.threads, runner.timed)
        self.entry, self.size = self.encoding.words.ctypes.data, self.encoding.workspace_bytes
        self.team = Team(self.encoding.threads) if self.encoding.is_fine_grained else None
        self.count = len(runner.program.inputs)
        self.layouts = [
            (substitute(t.shape, bindings), np.dtype(t.dtype.type)) for t in runner.types
        ]
        self.makers = makers(self.layouts[self.count :], runner.pool)
        words = [0, len(self.layouts), id(np.ndarray), object.__basicsize__]
        for shape, dtype in self.layouts:
            words += [id(dtype), len(shape), *shape]
        self.expected = np.array(words, np.int64)
        self.expected_at = self.expected.ctypes.data

    def run(self, *args: Raw) -> list[Raw]:
        if len(args) != self.count:
            raise BackendError(f"the Program takes {self.count} inputs, but got {len(args)}")
        results = [make() for make in self.makers]
        irregular = self.irregular  # which another thread may add to meanwhile
        arrays = (*(self._regular(args, irregular) if irregular else args), *results)
        try:
            space = _Workspace.idle.pop()
        except IndexError:
            space = _Workspace(self.size, self.schedule.registers)
        if space.size < self.size or space.register_count < self.schedule.registers:
            registers = max(space.register_count, self.schedule.registers)
            space = _Workspace(max(space.size, self.size), registers)
        _fill_frame(
            space.frame, 0, self.entry, 0, 0, space.registers_at, space.start,
            id(arrays) + _TUPLE_ITEMS, self.expected_at,
        )  # fmt: skip
        if self.team:
            status = self.team.run(self._finish, space)
        else:
            status = self._finish(self.encoding.threads, space)
        if space.size <= LARGE_BYTES:
            _Workspace.idle.append(space)
        return self._retry(args, irregular) if status == MISMATCH else results

    def _enter(self, threads: int, space: _Workspace) -> int:
        if threads > 1 and specialiser.is_busy() and threads == target.cores():
            threads -= 1  # a thread that shares a core with the compiler holds up all the others
        if threads == 1 or runtime.is_orphan:  # a forked child has the code, but no threads
            return self.engine.alone(space.frame_at)
        space.frame[2] = threads
        self.engine.execute(space.inputs)
        return space.frame[1]

    def _finish(self, threads: int, space: _Workspace) -> int:
        """Runs the engine, and does whatever it stops for, until the call is over."""
        arenas: dict[int, tuple[np.ndarray, int]] = {}  # of large branches, one to a depth
        while (status := self._enter(threads, space)) != FINISHED and status != MISMATCH:
            if status in (PAUSED, WASTEFUL) or space.frame[7] > _OVERDUE_CYCLES:
                space.frame[7] = 0
                specialiser.review()
            if status == WASTEFUL:
                return FINISHED
            if status == PAUSED:
                pass
            elif isinstance(stop := self.encoding.stops[status], Host):
                self._call_host(stop, space)
            else:
                size, depth = self.encoding.own_bytes[stop], len(stop.chain())
                if depth not in arenas or arenas[depth][0].size < size + ALIGNMENT:
                    arenas.pop(depth, None)
                    arenas[depth] = _aligned(size)
                space.registers[stop.register] = arenas[depth][1]
        return status

    def _call_host(self, host: Host, space: _Workspace) -> None:
        encoding = self.encoding

        def array(view: View) -> np.ndarray:
            register, offset = encoding.locate(view)
            shape = substitute(view.shape, encoding.bindings)
            return runtime.array_at(space.registers[register] + offset, shape, view.dtype)

        values = host.function(encoding.bindings, [array(view).copy() for view in host.operands])
        for view, value in zip(host.results, values, strict=True):
            array(view)[...] = value

    def _regular(self, args: Sequence[Raw], irregular: set[int]) -> list[Raw]:
        plain = list(args)
        for i in irregular:
            plain[i] = _plain(args[i], *self.layouts[i])
        return plain

    def _retry(self, args: Sequence[Raw], irregular: set[int]) -> list[Raw]:
        plain = [_plain(x, *layout) for x, layout in zip(args, self.layouts)]
        changed = {i for i, x in enumerate(args) if plain[i] is not x}
        if changed <= irregular:
            raise BackendError("MAX could not read the inputs: this NumPy is not supported")
        self.irregular = self.irregular | changed
        return self.run(*plain)


class Runner:
    """Lowers a Program once for each class of sizes, and encodes that once for each size."""

    def __init__(self, program: Program, outside: Outside, timed: bool) -> None:
        self.program, self.timed, self.threads = program, timed, target.threads()
        self.types = [*program.in_types, *program.out_types]
        self.pool = Pool()
        # The inputs that have arrived as anything but plain arrays; they are converted each time.
        self.irregular = {i for i, t in enumerate(program.in_types) if not t.shape}
        self.encodings: deque[Encoding] = deque(maxlen=_KEPT_SIZES)  # those that `sized` made last

        @functools.lru_cache(_KEPT_SIZES)
        def lowered(*classes: tuple[str, int]) -> Schedule:
            with runtime.translating("lower the Program"):
                return assuming(dict(classes), lambda: Lowering(program, outside).schedule)

        @functools.lru_cache(_KEPT_SIZES)
        def sized(*bindings: tuple[str, int]) -> Sized:
            schedule = lowered(*((name, size_class(n)) for name, n in bindings))
            result = Sized(self, schedule, dict(bindings))
            self.encodings.append(result.encoding)
            return result

        self.lowered, self.sized = lowered, sized


def _plain(x: Raw, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A contiguous, aligned ndarray whose dtype is the very object that the op expects."""
    array = x.to_host() if isinstance(x, DeviceArray) else np.asarray(x, order="C")
    if array.dtype is dtype and array.shape == shape and array.flags.aligned:
        return array
    if array.shape != shape or array.dtype != dtype:
        found = ArrayType(array.shape, array.dtype)
        raise BackendError(f"the Program takes {ArrayType(shape, dtype)}, but got {found}")
    return np.require(array, requirements=["C", "A"]).view(dtype)
