"""Decides what reaches memory, and fuses the loops that write it.

An elementwise result stays a Formula until something needs it in memory. Its loop then stays open,
outside the schedule, and joins any later loop that reads it element for element. It is closed when
anything else reads it. An open loop reads only what is scheduled, so joining makes no cycle.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nabla.backends.max.cpu import formulas, source
from nabla.backends.max.cpu.loops import Loop, Nest, Origin, arrange, better_layouts
from nabla.backends.max.cpu.schedule import (
    ASSUMED_TRIPS,
    ZERO,
    Block,
    Call,
    Host,
    Schedule,
    Step,
    views_of,
)
from nabla.backends.max.cpu.views import (
    Buffer,
    Formula,
    Shape,
    Value,
    View,
    dense,
    rearrange,
    views_in,
)
from nabla.backends.max.sizes import Quotient, typical

_MOST_TERMS = 96  # in one formula
_MOST_FUSED_TERMS = 256  # in one loop
_MOST_HOISTED = 1 << 20  # elements
_PAGE = 4096  # `clear` in kernels/indexing.mojo
_CALL_CYCLES = 100
_CHEAP = 4  # cycles per vector that are better spent again than on a trip through memory


class Builder:
    def __init__(self, registers: int) -> None:
        self.registers = registers
        self.steps: list[Step | Loop] = []
        self.open: dict[Buffer | None, Loop] = {}
        self.stored: dict[Value, View] = {}
        self.scope = Block(ZERO)
        self.constants: list[np.ndarray] = []
        self.entry = 0  # where the steps of the innermost loop start
        self.fixed: set[Buffer | None] = set()  # what that loop does not change
        self.hoists: dict[tuple[Block, View], View] = {}
        self.origin = Origin()
        self.origins: dict[Value, Origin] = {}  # of formulas, which are computed later
        self.factors: dict[tuple[Block, View], Any] = {}  # of the matrices that `linalg` has met

    def allocate(self, shape: Shape, dtype: np.dtype) -> View:
        return dense(Buffer(math.prod(shape) * dtype.itemsize, self.scope), dtype, shape)

    def pointer(self, *targets: Buffer | None) -> Buffer:
        """A buffer whose address is a new register."""
        self.registers += 1
        return Buffer(register=self.registers - 1, targets=[b for b in targets if b])

    def constant(self, value: Any) -> Value:
        array = np.array(value, order="C")
        if not array.shape:
            return formulas.constant(array, array.dtype)
        self.constants.append(array)
        address = dense(Buffer(register=ZERO), formulas.UINT8, (), array.ctypes.data)
        return dense(Buffer(home=address), array.dtype, array.shape)

    def in_memory(self, scalar: Value) -> View:
        """A constant takes no step to get there."""
        if isinstance(scalar, Formula) and scalar.bits is not None:
            bits = np.array([scalar.bits], formulas.unsigned(scalar.dtype))
            return self.view(self.constant(bits.view(scalar.dtype)))
        return self.view(scalar)

    def latest(self, value: Value) -> Value:
        """A formula that has been stored is read, not computed again."""
        return self.stored.get(value, value) if isinstance(value, Formula) else value

    def settle(self, value: Value, uses: int) -> Value:
        """Stores a new result if leaving it as a formula would cost more."""
        if isinstance(value, View):
            return value
        if value.terms > _MOST_TERMS or (value.own_cost > _CHEAP and repeated_axes(value)):
            return self.view(value)
        if uses > 1:
            size = math.prod(map(typical, value.shape))
            full = {view for view in views_in(value) if view.footprint >= size}
            if value.cost > _CHEAP or len(full) > 1:
                return self.view(value)
        return value

    def view(self, value: Value) -> View:
        """The value in memory, with any strides."""
        if isinstance(value, View) and value.buffer:
            return value
        if value not in self.stored and (repeated := repeated_axes(value)):
            shape = tuple(1 if i in repeated else n for i, n in enumerate(value.shape))
            once = rearrange(value, shape, lambda view: view.window((), shape))
            self.stored[value] = self.dense(once).broadcast(value.shape, range(len(shape)))
        return self.stored.get(value) or self.dense(value)

    def dense(self, value: Value) -> View:
        """The value in memory, in row-major order."""
        for known in (value, self.stored.get(value)):
            if isinstance(known, View) and known.is_dense:
                return known
        view = self.stored[value] = self.allocate(value.shape, value.dtype)
        self.write(view, value)
        return view

    def write(self, view: View, value: Value) -> None:
        """Fills a buffer that nothing else writes, whenever that is convenient."""
        if 0 not in view.shape:
            origin = self.origins.get(value, self.origin)
            loop = self._join(Loop(view.shape, {view: value}, origin=origin))
            self.open.update((stored.buffer, loop) for stored in loop.stores)

    def place(self, view: View, value: Value) -> None:
        """Like `write` for a dense view, but a fresh buffer moves there instead of being copied."""
        value = self.latest(value)
        if value == view:
            return
        if isinstance(value, View) and value.is_dense and (buffer := value.buffer):
            whole = buffer.size == math.prod(value.shape) * value.dtype.itemsize
            if whole and buffer.scope is self.scope and not buffer.home:
                buffer.home = view
                return
        self.write(view, value)

    def run(self, loop: Loop) -> None:
        """Schedules a loop now, after every earlier write to what it stores."""
        if 0 not in loop.shape:
            self._close(view.buffer for view in loop.stores)
            if loop.overlapping:
                self._close(view.buffer for view in loop.loads())
            loop.origin = self.origin
            self._schedule(self._join(loop))

    def emit(self, step: Step) -> None:
        self._close(view.buffer for view in views_of(step))
        if isinstance(step, (Call, Host)):
            step.origin = self.origin
        self.steps.append(step)

    def can_hoist(self, view: View) -> bool:
        return view.buffer in self.fixed and math.prod(map(typical, view.shape)) <= _MOST_HOISTED

    def hoisted(self, view: View) -> View:
        """A dense copy, made before the loop, of what the loop does not change."""
        copy = self.allocate(view.shape, view.dtype)
        self.steps.insert(self.entry, Loop(view.shape, {copy: view}, origin=self.origin))
        return copy

    @contextlib.contextmanager
    def block(self, fixed: Sequence[Value] = ()) -> Iterator[None]:
        """For steps that may run many times or not at all. Enter it before the jump or label.

        Emitting `self.scope` after the jump keeps their memory from being taken until they run.
        """
        self._close(list(self.open))
        outer = self.scope, self.stored, self.entry, self.fixed
        self.scope, self.registers = Block(self.registers, self.scope), self.registers + 1
        self.stored, self.entry = {}, len(self.steps)
        self.fixed = {x.buffer for x in fixed if isinstance(x, View)}
        yield
        self._close(list(self.open))
        self.scope, self.stored, self.entry, self.fixed = outer

    def finish(self) -> Schedule:
        """Turns loops into calls, leaving out the stores that only their own loop reads."""
        self._close(list(self.open))
        read: set[Buffer | None] = set()
        for step in self.steps:
            views = step.loads() if isinstance(step, Loop) else views_of(step)
            read.update(view.buffer for view in views)

        def is_needed(buffer: Buffer | None) -> bool:
            return buffer in read or bool(buffer and (buffer.home or buffer.register is not None))

        steps: list[Step] = []
        write = functools.cache(source.write)  # repeated layers have the same loops
        for step in self.steps:
            if not isinstance(step, Loop):
                steps.append(step)
            elif (needed := [v for v in step.stores if is_needed(v.buffer)]) or step.reduction:
                steps.append(_call(step, needed, write))
        return Schedule(steps, self.registers, self.constants)

    def _join(self, loop: Loop) -> Loop:
        """Takes the open loops that `loop` reads into it, or closes those that cannot join."""
        loads = loop.loads()
        for view in loads:
            if view.buffer in self.open and view not in self.open[view.buffer].stores:
                self._close([view.buffer])
        loop.terms = sum(x.terms if isinstance(x, Formula) else 1 for x in loop.values())
        for view in loads:
            if other := self.open.get(view.buffer):
                if loop.terms + other.terms > _MOST_FUSED_TERMS:
                    self._close([view.buffer])
                else:
                    self._forget(other)
                    loop.stores = other.stores | loop.stores
                    loop.terms += other.terms
        return loop

    def _close(self, buffers: Iterable[Buffer | None]) -> None:
        for buffer in buffers:
            if loop := self.open.get(buffer):
                self._forget(loop)
                self._schedule(loop)

    def _schedule(self, loop: Loop) -> None:
        """First copies the arrays that it reads many times over, if another layout suits it."""
        size = math.prod(map(typical, loop.shape))
        costs = {
            view: self._copy_cycles(view) / size for view in loop.loads() if view.footprint > 1
        }
        if costs := {view: cost for view, cost in costs.items() if cost < 0.5}:
            copies = {
                x: self._laid_out(x, order) for x, order in better_layouts(loop, costs).items()
            }
            if copies:
                renew = lambda x: rearrange(x, x.shape, lambda view: copies.get(view, view))
                loop.stores = {view: renew(x) for view, x in loop.stores.items()}
                if loop.reduction:
                    loop.reduction.value = renew(loop.reduction.value)
        self.steps.append(loop)

    def _copy_cycles(self, view: View) -> float:
        cycles = _CALL_CYCLES + 1.5 * view.footprint
        distinct = view.transpose([i for i, stride in enumerate(view.strides) if stride != 0])
        return cycles / ASSUMED_TRIPS if self.can_hoist(distinct) else cycles

    def _laid_out(self, view: View, order: list[int]) -> View:
        """Only a hoisted copy is shared, since other buffers may yet be updated in place."""
        order = [i for i in order if view.strides[i] != 0]
        source = view.transpose(order)
        if self.can_hoist(source):
            if (self.scope, source) not in self.hoists:
                self.hoists[self.scope, source] = self.hoisted(source)
            return self.hoists[self.scope, source].broadcast(view.shape, order)
        copy = self.allocate(source.shape, view.dtype)
        self.steps.append(Loop(source.shape, {copy: source}, origin=self.origin))
        return copy.broadcast(view.shape, order)

    def _forget(self, loop: Loop) -> None:
        for view in loop.stores:
            self.open.pop(view.buffer, None)


def _call(loop: Loop, needed: list[View], write: Callable[[Nest], source.Source]) -> Call:
    if view := _cleared(loop):
        size = math.prod(view.shape) * view.dtype.itemsize
        origin = loop.origin._replace(bytes=typical(size))
        return Call("clear", [view, size], [Quotient(size, _PAGE)], size, 1 / 32, origin)
    nest, views, cycles = arrange(loop, needed)
    written = views[: len(needed) + bool(loop.reduction)]
    origin = loop.origin._replace(bytes=sum(v.footprint * v.dtype.itemsize for v in written))
    kernel, arguments = write(nest), [view if view.buffer else view.offset for view in views]
    return Call(kernel, arguments, kernel.counts, math.prod(loop.shape), cycles, origin)


def _cleared(loop: Loop) -> View | None:
    """The large, dense view that a loop only fills with zeros, if it has one."""
    if len(loop.stores) != 1 or loop.reduction or loop.overlapping:
        return None
    ((view, value),) = loop.stores.items()
    is_large = view.is_dense and view.footprint * view.dtype.itemsize >= 16 * _PAGE
    return view if is_large and isinstance(value, Formula) and value.bits == 0 else None


def repeated_axes(value: Value) -> Sequence[int]:
    """The axes along which a value does not change."""
    views = list(views_in(value))
    axes = (i for i, n in enumerate(value.shape) if n not in (0, 1))
    return [i for i in axes if all(view.strides[i] == 0 for view in views)]
