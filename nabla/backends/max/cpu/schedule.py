"""The order of a program's kernel calls and jumps, and where its buffers lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nabla.backends.max.cpu.loops import Origin
from nabla.backends.max.cpu.source import Source
from nabla.backends.max.cpu.views import Buffer, View
from nabla.backends.max.sizes import Quotient, Size

# Register 0 holds zero and register 1 the arena's address; the call's arrays come next.
ZERO, ARENA, FIRST_ARRAY = 0, 1, 2
TASK_WORK = 8_000  # the fewest cycles that pay for a task
ASSUMED_TRIPS = 32

Argument = View | Size | Quotient


@dataclass
class Call:
    """Runs a fused loop, or a kernel of the catalogue, over a range: the product of `counts`."""

    kernel: Source | str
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


@dataclass(eq=False)
class Block:
    """Starts steps that may never run. If their buffers are large, `register` points to them."""

    register: int
    outer: Block | None = None
    is_rare: bool = False  # as a fallback is, whose buffers count as large much sooner

    def chain(self) -> list[Block]:
        """It, and those that it lies in."""
        return [self, *(self.outer.chain() if self.outer else ())]


@dataclass(eq=False)
class Spread:
    """Starts a loop whose trips are shared among threads, up to the `Join`.

    `register` points to a thread's own memory. A cursor is the slice for the second trip, as an
    offset from the register that points to the first.
    """

    length: Size
    register: int
    cursors: Sequence[View]


@dataclass
class Join:
    label: Spread


Step = Call | Move | Label | Branch | Host | Block | Spread | Join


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
        self.private: dict[Spread, dict[Buffer, list[int]]] = {}  # spans within a thread's memory
        labels: dict[Label | Spread, int] = {}
        for i, step in enumerate(steps):
            self._use((b for view in views_of(step) for b in _arena_buffers(view.buffer)), i)
            if isinstance(step, (Label, Spread)):
                labels[step] = i
            elif isinstance(step, (Branch, Join)) and step.label in labels:
                # What a loop reads from outside must survive until its last trip.
                start = labels[step.label]
                used = (view.buffer for inner in steps[start:i] for view in views_of(inner))
                buffers = [b for buffer in used for b in _arena_buffers(buffer)]
                buffers = [b for b in buffers if b in self.spans]
                self._use((b for b in buffers if self.spans[b][0] < start), i)
                self.repeats[start:i] = [ASSUMED_TRIPS] * (i - start)
                if isinstance(step, Join):
                    own = [b for b in dict.fromkeys(buffers) if self.spans[b][0] > start]
                    self.private[step.label] = {b: self.spans.pop(b) for b in own}

    def _use(self, buffers: Iterator[Buffer], at: int) -> None:
        for buffer in buffers:
            self.spans.setdefault(buffer, [at, at])[1] = at
