"""A schedule as the words that `kernels/schedule.mojo` follows, for one value of each symbol.

An instruction is four words. A call's are its kernel's cell, the length of its range, its number
of tasks and of arguments. They are followed by its cycles, the cycles that interpreting it wastes,
and its arguments as (register, offset) pairs.

A Spread's are its trips, its tasks and its length in words, body included. Then come where the
first thread's memory starts, the bytes for each, the number of registers, the one that points to
that memory, the number of cursors, its cycles, the cursors, and the body, which ends with a stop.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from nabla.backends.arena import ALIGNMENT, place
from nabla.backends.max.cpu import specialiser
from nabla.backends.max.cpu.engine import Engine
from nabla.backends.max.cpu.loops import Origin
from nabla.backends.max.cpu.schedule import (
    ARENA,
    TASK_WORK,
    ZERO,
    Argument,
    Block,
    Branch,
    Call,
    Host,
    Join,
    Label,
    Move,
    Schedule,
    Spread,
)
from nabla.backends.max.cpu.tiles import Table, table_for
from nabla.backends.max.cpu.views import Buffer, View
from nabla.backends.max.sizes import Bindings, Quotient, Size, evaluate

MOVE, LOAD, BRANCH, STOP, BIND, CLOCK, SPREAD = -1, -2, -3, -4, -5, -6, -7
FINISHED, PAUSED, MISMATCH, WASTEFUL = -1, -2, -3, -4
THREAD_BYTES = 1 << 20  # `BLOCK` in kernels/schedule.mojo
LARGE_BYTES = 1 << 28  # memory beyond this is taken only when it is needed, and then given back

_RARE_BYTES = 1 << 16  # the same, for steps that seldom run
_TEAM_WORK = 900_000  # the fewest cycles that pay for waking the other threads
_TASKS_PER_THREAD = 2
_LONG_TASK, _MOST_TASKS = 500_000, 1 << 12  # a thread that is held up leaves the rest to the others
_SHORT_KERNEL = 300_000  # cycles


class Encoding:
    """If `timed`, a clock follows each step."""

    def __init__(
        self, schedule: Schedule, engine: Engine, bindings: Bindings, threads: int, timed: bool
    ) -> None:
        self.bindings, self.engine, self.threads = bindings, engine, threads
        self.homes: dict[Buffer, tuple[int, int]] = {}  # a register and an offset
        self.own_bytes: dict[Block, int] = {}
        shared_bytes = threads * THREAD_BYTES + self.place_buffers(schedule)
        private_bytes = self.place_private(schedule)
        self.workspace_bytes = shared_bytes + threads * private_bytes
        self.stops: list[Host | Block] = []
        self.clocks: list[tuple[Origin, int]] = []
        self.tables: dict[int, Table] = {}  # by the id of a Source that the schedule keeps alive
        self.loops: Counter[specialiser.Cell] = Counter()  # what each would waste in a call
        self.shared_work = self.shared_calls = 0
        self.trip_work: int | None = None  # of the calls so far, within a Spread
        words = [BIND, threads * THREAD_BYTES, 0, 0] + [CLOCK, 0, 0, 0] * timed
        labels: dict[Label, int] = {}
        jumps: list[tuple[int, Label]] = []
        for step, repeats in zip(schedule.steps, schedule.repeats):
            if isinstance(step, Call):
                words += self.call(step, repeats)
            elif isinstance(step, Move):
                words += [LOAD if step.loads else MOVE, step.register, *self.locate(step.source)]
            elif isinstance(step, Label):
                labels[step] = len(words)
            elif isinstance(step, Branch):
                words += [BRANCH, step.register, self.number(step.value), 0]
                jumps.append((len(words), step.label))
            elif isinstance(step, Spread):
                spread, self.trip_work = len(words), 0
                words += [SPREAD, self.number(step.length), 0, 0, shared_bytes, private_bytes]
                words += [schedule.registers, step.register, len(step.cursors), 0]
                words += [word for cursor in step.cursors for word in self.locate(cursor)]
            elif isinstance(step, Join):
                words += [STOP, FINISHED, 0, 0]
                trips, trip_work, self.trip_work = words[spread + 1], self.trip_work or 0, None
                work = words[spread + 9] = min(trips * trip_work, 1 << 60)
                # The clocks of a timed schedule are not made for two threads at once.
                words[spread + 2] = 1 if timed else self.tasks(trips, work, repeats)
                words[spread + 3] = len(words) - spread
            elif isinstance(step, Host) or step in self.own_bytes:
                assert self.trip_work is None, "a trip that a thread runs alone cannot stop"
                words += [STOP, len(self.stops), 0, 0]
                self.stops.append(step)
            if timed and isinstance(step, (Call, Host)):
                self.clocks.append((step.origin, len(words)))
                words += [CLOCK, 0, 0, 0]
        for after, label in jumps:
            words[after - 1] = labels[label] - after
        self.words = np.array([*words, STOP, FINISHED, 0, 0], np.int64)
        if self.shared_work < _TEAM_WORK:
            self.threads = 1
        is_short = self.shared_work < _SHORT_KERNEL * self.shared_calls
        self.is_fine_grained = self.threads > 1 and is_short

    def place_buffers(self, schedule: Schedule) -> int:
        """Returns the arena's size. A large branch gets memory of its own, if it is taken."""
        spans, size_of = dict(schedule.spans), lambda buffer: self.number(buffer.size)
        offsets, size = place(spans, size_of)
        starts = {step: i for i, step in enumerate(schedule.steps) if isinstance(step, Block)}
        if size > LARGE_BYTES or any(block.is_rare for block in starts):
            inside: dict[Block, dict[Buffer, list[int]]] = defaultdict(dict)
            for buffer, span in spans.items():
                blocks = buffer.scope.chain() if isinstance(buffer.scope, Block) else []
                if started := [block for block in blocks if starts.get(block, math.inf) < span[0]]:
                    inside[next((b for b in started if b.is_rare), started[0])][buffer] = span
            for scope, own in inside.items():
                offsets, size = place(own, size_of)
                if size > (_RARE_BYTES if scope.is_rare else LARGE_BYTES):
                    self.own_bytes[scope] = size
                    self.homes |= {buffer: (scope.register, at) for buffer, at in offsets.items()}
            rest = {buffer: span for buffer, span in spans.items() if buffer not in self.homes}
            offsets, size = place(rest, size_of)
        self.homes |= {buffer: (ARENA, at) for buffer, at in offsets.items()}
        return size

    def place_private(self, schedule: Schedule) -> int:
        """Returns the size of each thread's own memory, which starts with a frame and registers."""
        most, header = 0, (8 * schedule.registers // ALIGNMENT + 2) * ALIGNMENT
        for spread, spans in schedule.private.items():
            offsets, size = place(spans, lambda buffer: self.number(buffer.size))
            self.homes |= {buffer: (spread.register, header + at) for buffer, at in offsets.items()}
            most = max(most, header + size)
        return most

    def tasks(self, extent: int, work: int, repeats: int) -> int:
        """Into how many pieces to cut a range that takes this many cycles."""
        if self.trip_work is not None:
            self.trip_work += work
            return 1
        most = max(self.threads * _TASKS_PER_THREAD, work // _LONG_TASK)
        tasks = min(extent, most, work // TASK_WORK, _MOST_TASKS)
        tasks -= tasks % self.threads if self.threads < tasks < extent else 0
        if tasks > 1:
            self.shared_work += work * repeats
            self.shared_calls += repeats
        return tasks

    def call(self, step: Call, repeats: int) -> list[int]:
        extent = math.prod(map(self.number, step.counts))
        work = min(int(self.number(step.elements) * step.cycles_per_element), 1 << 60)
        tasks = self.tasks(extent, work, repeats)
        arguments = [word for argument in step.arguments for word in self.locate(argument)]
        if isinstance(step.kernel, str):
            address, waste = self.engine.cells[step.kernel], 0
        else:
            if not (table := self.tables.get(id(step.kernel))):
                table = table_for(step.kernel, self.bindings, self.engine.addresses)
                self.tables[id(step.kernel)] = table
            cell = specialiser.cell_for(step.kernel, self.bindings, self.engine)
            self.loops[cell] += table.waste * repeats
            address, waste = cell.address, table.waste
            arguments = [ZERO, table.address, *arguments]
        return [address, extent, tasks, len(arguments) // 2, work, waste, *arguments]

    def read_clocks(self) -> Iterator[tuple[Origin, float, int]]:
        """The seconds and the number of runs of each step since the last reading."""
        for origin, at in self.clocks:
            nanoseconds, runs = self.words[at + 1 : at + 3].tolist()
            self.words[at + 1 : at + 3] = 0
            if runs:
                yield origin, nanoseconds / 1e9, runs

    def number(self, size: Size | Quotient) -> int:
        return evaluate(size, self.bindings)

    def locate(self, argument: Argument) -> tuple[int, int]:
        """The register and the offset whose sum is a number, or a view's address."""
        if not isinstance(argument, View):
            return ZERO, self.number(argument)
        buffer = argument.buffer
        assert buffer is not None
        if buffer.home:
            register, start = self.locate(buffer.home)
        elif buffer.register is not None:
            register, start = buffer.register, 0
        else:
            register, start = self.homes[buffer]
        return register, start + self.number(argument.offset) * argument.dtype.itemsize
