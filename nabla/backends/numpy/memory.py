"""Decides where each result is written: over an operand, in scratch memory, or in a new array.

Scratch memory is kept from call to call, since fresh pages cost more than a pass over them. But it
is held all through a call, beside the new arrays, so it shrinks if it would add much to the peak.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import ArrayType, Atom, Program
from ...passes.cost import is_fallback
from ..arena import ALIGNMENT, place
from .rules import Routine

SCRATCH_SIZES = range(1 << 16, 1 << 25)  # below, malloc is quick; above, keeping it is wasteful
SCRATCH_LIMIT = 1 << 27
WASTE, WASTED_BYTES = 1 / 8, 1 << 17  # that scratch may add to the peak: a share of it, and more


@dataclass(eq=False)
class Buffer:
    size: int
    first: int
    last: int  # the last equation that reads it, through any view


class Scratch(dict["Layout", list[np.ndarray]]):
    """Memory that one body uses at a time, with the views that each has of it."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + ALIGNMENT, np.uint8)

    def __missing__(self, layout: "Layout") -> list[np.ndarray]:
        start = -self.memory.ctypes.data % ALIGNMENT
        views = [np.ndarray(t.shape, t.dtype, self.memory, start + at) for t, at in layout.slots]
        return self.setdefault(layout, views)


@dataclass(eq=False)
class Layout:
    """A body's use of scratch memory, which it shares with the other loops and branches."""

    size: int
    idle: list[Scratch]
    slots: list[tuple[ArrayType, int]]

    def take(self) -> Scratch:
        try:
            scratch = self.idle.pop()
        except IndexError:
            return Scratch(self.size)
        return scratch if scratch.size >= self.size else Scratch(self.size)


def plan(program: Program, steps: Sequence[Routine]) -> tuple[list[Any], int]:
    """For each equation an operand to overwrite, a scratch offset or None; and the scratch size."""
    end = len(steps)
    last = {a: i for i, equation in enumerate(program.equations) for a in equation.inputs}
    last.update(dict.fromkeys(program.outputs, end))
    owner: dict[Atom, Buffer] = {}  # the variables that are a whole buffer of this call's own
    shares: dict[Atom, set[Buffer]] = {}  # the buffers that a variable may be a view of
    targets: list[Any] = []
    for i, (equation, step) in enumerate(zip(program.equations, steps)):
        target: Any = None
        for v in equation.outputs:
            size = v.type.size * v.type.dtype.itemsize
            if step.aliases:
                sources = equation.inputs[1:2] if is_fallback(equation) else equation.inputs
                shares[v] = {b for a in sources for b in shares.get(a, ()) if b.last >= i}
            elif v.type.shape:
                spent = (a for a in equation.inputs if a in owner and owner[a].last == i)
                target = (
                    next((a for a in spent if a.type == v.type), None) if step.in_place else None
                )
                owner[v] = owner[target] if target else Buffer(size, i, i)
                shares[v] = {owner[v]}
                target = target or (owner[v] if step.takes_out else None)
            for buffer in shares.get(v, ()):
                buffer.last = max(buffer.last, last.get(v, i))
        targets.append(target)

    spans = {
        b: (b.first, b.last)
        for b in targets
        if type(b) is Buffer and b.last < end and b.size in SCRATCH_SIZES
    }
    offsets, total = place(spans, lambda buffer: buffer.size, SCRATCH_LIMIT)
    if total > WASTED_BYTES:
        held = _held(program, steps)
        most, limit = (1 + WASTE) * held.max() + WASTED_BYTES, total
        while total + (held - _profile([*offsets], end)).max() > most:
            limit = min(limit, total) * 3 // 4
            offsets, total = place(spans, lambda buffer: buffer.size, limit)
    return [offsets.get(x) if type(x) is Buffer else x for x in targets], total


def _profile(buffers: Sequence[Buffer], end: int) -> np.ndarray:
    """The bytes in use at each equation."""
    changes = np.zeros(end + 2, np.int64)
    for buffer in buffers:
        changes[buffer.first] += buffer.size
        changes[buffer.last + 1] -= buffer.size
    return changes.cumsum()


def _held(program: Program, steps: Sequence[Routine]) -> np.ndarray:
    """About how many bytes would be in use at each equation, with no scratch memory."""
    behind: dict[Atom, Buffer] = {}
    for i, (equation, step) in enumerate(zip(program.equations, steps)):
        for atom in filter(behind.__contains__, equation.inputs):
            behind[atom].last = i
        for v in equation.outputs:
            if not (step.aliases and (equation.primitive.view or is_fallback(equation))):
                behind[v] = Buffer(v.type.size * v.type.dtype.itemsize, i, i)
            elif (source := equation.inputs[is_fallback(equation)]) in behind:
                behind[v] = behind[source]
    for atom in filter(behind.__contains__, program.outputs):
        behind[atom].last = len(steps)
    return _profile([*set(behind.values())], len(steps))
