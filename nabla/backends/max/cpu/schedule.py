"""The order of a program's kernel calls and jumps, and its encoding for `kernels/schedule.mojo`.

An instruction is four words, and a call's arguments follow it as (register, offset) pairs.
Register 0 holds zero and register 1 the arena's address; the call's arrays come next, then those
of the loops. Sizes are put in only here, so one artifact serves every value of a symbol.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nabla.backends.max.cpu.views import Buffer, View
from nabla.backends.max.sizes import Bindings, Size, evaluate
from nabla.ir import Line

ZERO, ARENA, FIRST_ARRAY = 0, 1, 2
MOVE, LOAD, BRANCH, STOP, BIND, CLOCK = -1, -2, -3, -4, -5, -6
FINISHED, PAUSED, MISMATCH = -1, -2, -3
ALIGNMENT = 64

# In cycles: the least work that pays for a task, and for waking the other threads at all.
TASK_WORK = 8_000
_TEAM_WORK = 900_000
_TASKS_PER_THREAD = 2
_ASSUMED_TRIPS = 32


class Quotient(NamedTuple):
    """A symbolic size over a constant, rounded up."""

    size: Size
    divisor: int


Argument = View | Size | Quotient


class Origin(NamedTuple):
    """The equation that a step is charged to in a profile, and about how much it writes."""

    line: Line | None = None
    primitive: str = "copy"
    bytes: int = 0


@dataclass
class Call:
    """Runs `source`, a kernel's body, over a range whose length is the product of `counts`."""

    source: str
    arguments: Sequence[Argument]
    counts: Sequence[Size | Quotient]
    elements: Size
    cycles_per_element: float
    origin: Origin = Origin()


@dataclass
class Move:
    """Sets a register to a number or a view's address, or with `loads` to the int64 there."""

    register: int
    source: View | Size
    loads: bool = False


@dataclass(eq=False)
class Label:
    pass


@dataclass
class Branch:
    """Jumps unless the register holds `value`; by default, always."""

    label: Label
    register: int = ZERO
    value: Size = 1


@dataclass
class Host:
    """Leaves the graph to call `function(bindings, operands)`, and stores what it returns."""

    function: Callable[..., Sequence[Any]]
    operands: Sequence[View]
    results: Sequence[View]
    origin: Origin = Origin()


Step = Call | Move | Label | Branch | Host


def views_of(step: Step) -> list[View]:
    if isinstance(step, Host):
        return [*step.operands, *step.results]
    if isinstance(step, Move):
        return [step.source] if isinstance(step.source, View) else []
    return [x for x in step.arguments if isinstance(x, View)] if isinstance(step, Call) else []


def _arena_buffers(buffer: Buffer | None) -> Iterator[Buffer]:
    if buffer is None:
        return
    if buffer.home:
        yield from _arena_buffers(buffer.home.buffer)
    elif buffer.register is None:
        yield buffer
    for other in buffer.targets:
        yield from _arena_buffers(other)


class Schedule:
    """Steps, with the span of steps during which each buffer of the arena is in use."""

    def __init__(self, steps: list[Step], registers: int, constants: list[np.ndarray]) -> None:
        self.steps, self.registers = steps, registers
        self.constants = constants  # the steps hold their addresses
        self.spans: dict[Buffer, list[int]] = {}
        self.repeats = [1] * len(steps)
        labels: dict[Label, int] = {}
        for i, step in enumerate(steps):
            self._use((b for view in views_of(step) for b in _arena_buffers(view.buffer)), i)
            if isinstance(step, Label):
                labels[step] = i
            elif isinstance(step, Branch) and step.label in labels:
                # What a loop reads from outside must survive until its last trip.
                start = labels[step.label]
                used = (view.buffer for inner in steps[start:i] for view in views_of(inner))
                buffers = [b for buffer in used for b in _arena_buffers(buffer)]
                self._use((b for b in buffers if self.spans[b][0] < start), i)
                self.repeats[start:i] = [_ASSUMED_TRIPS] * (i - start)

    def _use(self, buffers: Iterator[Buffer], at: int) -> None:
        for buffer in buffers:
            self.spans.setdefault(buffer, [at, at])[1] = at


class Encoding:
    """A schedule as words, for one value of each symbol. If `timed`, a clock follows each step."""

    def __init__(
        self,
        schedule: Schedule,
        kernels: dict[str, int],
        bindings: Bindings,
        threads: int,
        timed: bool,
    ) -> None:
        self.bindings = bindings
        self.offsets, self.arena_bytes = _place(schedule.spans, bindings)
        self.hosts: list[Host] = []
        self.clocks: list[tuple[Origin, int]] = []
        words = [BIND, 0, 0, 0] + [CLOCK, 0, 0, 0] * timed
        labels: dict[Label, int] = {}
        jumps: list[tuple[int, Label]] = []
        shared_work = 0.0
        for step, repeats in zip(schedule.steps, schedule.repeats):
            if isinstance(step, Call):
                extent = math.prod(map(self.number, step.counts))
                work = self.number(step.elements) * step.cycles_per_element
                tasks = min(extent, threads * _TASKS_PER_THREAD, int(work // TASK_WORK))
                tasks -= tasks % threads if threads < tasks < extent else 0
                shared_work += work * repeats if tasks > 1 else 0
                words += [kernels[step.source], extent, tasks, len(step.arguments)]
                for argument in step.arguments:
                    words += self.locate(argument)
            elif isinstance(step, Move):
                words += [LOAD if step.loads else MOVE, step.register, *self.locate(step.source)]
            elif isinstance(step, Label):
                labels[step] = len(words)
            elif isinstance(step, Branch):
                words += [BRANCH, step.register, self.number(step.value), 0]
                jumps.append((len(words), step.label))
            else:
                words += [STOP, len(self.hosts), 0, 0]
                self.hosts.append(step)
            if timed and isinstance(step, (Call, Host)):
                self.clocks.append((step.origin, len(words)))
                words += [CLOCK, 0, 0, 0]
        for after, label in jumps:
            words[after - 1] = labels[label] - after
        self.words = np.array([*words, STOP, FINISHED, 0, 0], np.int64)
        self.threads = threads if shared_work >= _TEAM_WORK else 1

    def read_clocks(self) -> Iterator[tuple[Origin, float, int]]:
        """The seconds and the number of runs of each step since the last reading."""
        for origin, at in self.clocks:
            nanoseconds, runs = self.words[at + 1 : at + 3].tolist()
            self.words[at + 1 : at + 3] = 0
            if runs:
                yield origin, nanoseconds / 1e9, runs

    def number(self, size: Size | Quotient) -> int:
        if isinstance(size, Quotient):
            return -(-evaluate(size.size, self.bindings) // size.divisor)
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
            register, start = ARENA, self.offsets[buffer]
        return register, start + self.number(argument.offset) * argument.dtype.itemsize


def _place(spans: dict[Buffer, list[int]], bindings: Bindings) -> tuple[dict[Buffer, int], int]:
    """Gives each buffer the smallest gap that fits it when it is first used."""
    events = [(span[ends], ends, buffer) for buffer, span in spans.items() for ends in (0, 1)]
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    top = peak = 0
    for _, ends, buffer in sorted(events, key=lambda event: event[:2]):
        size = (evaluate(buffer.size, bindings) // ALIGNMENT + 1) * ALIGNMENT
        if ends:
            start, stop = offsets[buffer], offsets[buffer] + size
            i = bisect.bisect(gaps, (start, stop))
            if i < len(gaps) and gaps[i][0] == stop:
                stop = gaps.pop(i)[1]
            if i and gaps[i - 1][1] == start:
                i -= 1
                start = gaps.pop(i)[0]
            if stop == top:
                top = start
            else:
                gaps.insert(i, (start, stop))
        elif fits := [
            (stop - start, i) for i, (start, stop) in enumerate(gaps) if stop - start >= size
        ]:
            room, i = min(fits)
            offsets[buffer], stop = gaps[i]
            gaps[i : i + 1] = [(stop - room + size, stop)] if room > size else []
        else:
            offsets[buffer], top = top, top + size
            peak = max(peak, top)
    return offsets, peak
