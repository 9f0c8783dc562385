"""Writes a fused group of elementwise stores, and at most one reduction, as a Mojo kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from nabla.backends.max import target
from nabla.backends.max.cpu.schedule import Argument, Call, Origin, Quotient
from nabla.backends.max.cpu.views import Formula, Shape, Value, View, views_in
from nabla.backends.max.sizes import Size, typical

# Enough tasks to balance threads; outer axes are run as one range until there are this many.
_WIDE_ENOUGH = 32
_STREAM_BYTES = 1 << 19  # an array this large is unlikely to be in a core's own cache


def mojo_dtype(dtype: np.dtype) -> str:
    """The dtype of a value in registers, where a 16-bit float is held as its bits."""
    return "DType." + ("uint16" if dtype.name.endswith("float16") else dtype.name)


def stored_dtype(dtype: np.dtype) -> str:
    return "DType.uint8" if dtype.kind == "b" else mojo_dtype(dtype)


@dataclass
class Reduction:
    """`result` has the loop's shape, with stride 0 on `axes`.

    With several `parts`, each reduces a share of the outermost axis into its own copy of the
    result, `part_stride` elements after the last.
    """

    operation: str
    identity: Formula
    value: Value
    axes: tuple[int, ...]
    result: View
    parts: int = 1
    part_stride: Size = 0


@dataclass(eq=False)
class Loop:
    """Stores that share one pass over `shape`. One may read another's view, which costs no load.

    With `overlapping` axes the single store adds to memory, and only the axes before the first of
    them are shared among threads.
    """

    shape: Shape
    stores: dict[View, Value] = field(default_factory=dict)
    reduction: Reduction | None = None
    overlapping: tuple[int, ...] = ()
    terms: int = 0
    origin: Origin = Origin()

    def values(self) -> list[Value]:
        return [*self.stores.values(), *([self.reduction.value] if self.reduction else [])]

    def loads(self) -> list[View]:
        views = (view for value in self.values() for view in views_in(value))
        return [view for view in dict.fromkeys(views) if view not in self.stores]


@dataclass(eq=False)
class _Axis:
    size: Size
    strides: dict[View, Size]
    serial: bool


def write_kernel(loop: Loop, needed: list[View]) -> Call:
    """The call that runs `loop`, writing only the `needed` stores to memory."""
    return _Writer(loop, needed).call()


def _axes(loop: Loop, views: list[View]) -> list[_Axis]:
    """The loop's axes, in the order of its largest array and merged where every view allows."""
    serial = set(loop.reduction.axes if loop.reduction else ())
    if loop.overlapping:
        serial = set(range(min(loop.overlapping), len(loop.shape)))
    order = [i for i, n in enumerate(loop.shape) if n != 1]
    if loop.reduction:
        largest = max(views, key=lambda view: view.footprint)
        order.sort(key=lambda i: (i in serial, -abs(typical(largest.strides[i]))))
    axes: list[_Axis] = []
    for i in order:
        axis = _Axis(loop.shape[i], {view: view.strides[i] for view in views}, i in serial)
        if axes and axes[-1].serial == axis.serial:
            if all(axes[-1].strides[view] == s * axis.size for view, s in axis.strides.items()):
                axis.size = axis.size * axes.pop().size
        axes.append(axis)
    return axes or [_Axis(1, dict.fromkeys(views, 0), False)]


class _Writer:
    def __init__(self, loop: Loop, needed: list[View]) -> None:
        self.loop, self.needed = loop, needed
        self.written = [*needed, *([loop.reduction.result] if loop.reduction else [])]
        self.views = [*self.written, *loop.loads()]
        self.axes = _axes(loop, self.views)
        self.arguments: list[Argument] = []
        self.lines: list[str] = []
        self.depth = 1
        self.names: dict[str, str] = {}
        self.computed: dict[Value, str] = {}
        self.arithmetic = sum(x.cost for x in loop.values() if isinstance(x, Formula))
        self.vector = min(reversed(self.axes), key=self.cycles_per_element)
        self.lanes = self.choose_lanes()
        size = self.vector.size
        self.ragged = not isinstance(size, int) or size % self.lanes != 0

    def cycles_per_element(self, axis: _Axis) -> float:
        """What the loop would cost with its vectors along `axis`."""
        lanes, size = target.vector_bytes() // 4, typical(axis.size)
        used = size / math.ceil(size / lanes)
        cycles = 1.0 + self.arithmetic
        for view, stride in axis.strides.items():
            scattered = view.buffer is not None and stride not in (0, 1)
            slow = 2 * used if view in self.written else used
            cycles += slow if scattered else 1
        if self.loop.reduction and axis.serial:
            cycles += 8 / math.ceil(
                math.prod(typical(a.size) for a in self.axes if a.serial) / used
            )
        return cycles / used

    def choose_lanes(self) -> int:
        lanes, size = target.vector_bytes() // 4, typical(self.vector.size)
        if self.loop.reduction and self.arithmetic < 12:
            # Several accumulators hide the latency of each one's additions.
            most = lanes * 16 // max(4, *(view.dtype.itemsize for view in self.views))
            while lanes < most and -size % (2 * lanes) <= size // 8:
                lanes *= 2
        return min(lanes, 1 << (size - 1).bit_length())

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def argument(self, value: Argument) -> str:
        if value not in self.arguments:
            self.arguments.append(value)
        return f"a{self.arguments.index(value)}"

    def number(self, size: Size | Quotient) -> str:
        return str(size) if isinstance(size, int) else self.argument(size)

    def steps(self, axis: _Axis) -> Size | Quotient:
        if axis is not self.vector:
            return axis.size
        if isinstance(axis.size, int):
            return -(-axis.size // self.lanes)
        return Quotient(axis.size, self.lanes)

    def index(self, axis: _Axis) -> str:
        return f"i{self.axes.index(axis)}"

    def enter(self, axis: _Axis, bounds: str | None = None) -> None:
        self.line(f"for {self.index(axis)} in range({bounds or self.number(self.steps(axis))}):")
        self.depth += 1
        self.count_lanes(axis)

    def count_lanes(self, axis: _Axis) -> None:
        if axis is self.vector and self.ragged:
            rest = f"{self.number(axis.size)} - {self.index(axis)} * {self.lanes}"
            self.line(f"var n = min({rest}, {self.lanes})")

    def address(self, view: View) -> str:
        scale = view.dtype.itemsize if view.buffer else 1
        terms = [self.argument(view) if view.buffer else self.number(view.offset)]
        for axis in self.axes:
            if (stride := axis.strides[view]) != 0:
                step = stride * scale * (self.lanes if axis is self.vector else 1)
                terms.append(f"{self.index(axis)} * {self.number(step)}")
        return " + ".join(terms)

    def load(self, view: View) -> str:
        stride, at = self.vector.strides[view], self.address(view)
        kind = f"[{stored_dtype(view.dtype)}, {self.lanes}]"
        if view.buffer is None:
            return f"ramp{kind}({at}, {self.number(stride)})"
        if stride == 0:
            text = f"splat{kind}({at})"
        elif stride == 1:
            text = f"load_first{kind}({at}, n)" if self.ragged else f"load{kind}({at})"
        else:
            step = self.number(stride * view.dtype.itemsize)
            text = f"load_strided{kind}({at}, {step}, {'n' if self.ragged else self.lanes})"
        return f"{text}.ne(0)" if view.dtype.kind == "b" else text

    def store(self, view: View, name: str, shift: str = "") -> None:
        stride, at = self.vector.strides[view], self.address(view) + shift
        if view.dtype.kind == "b":
            name += ".cast[DType.uint8]()"
        if stride not in (0, 1):
            step = self.number(stride * view.dtype.itemsize)
            self.line(f"store_strided({at}, {name}, {step}, {'n' if self.ragged else self.lanes})")
        elif self.ragged and stride == 1:
            self.line(f"store_first({at}, {name}, n)")
        else:
            self.line(f"store({at}, {name})")

    def compute(self, value: Value) -> str:
        if value not in self.computed:
            if isinstance(value, Formula):
                word = None if value.word is None else self.argument(value.word)
                text = value.text.format(
                    *map(self.compute, value.operands), w=self.lanes, word=word
                )
            else:
                text = self.load(value)
            if text not in self.names:
                self.names[text] = f"v{len(self.names)}"
                self.line(f"var {self.names[text]} = {text}")
            self.computed[value] = self.names[text]
        return self.computed[value]

    def streams(self, view: View) -> bool:
        """Whether the loop goes through a large array in order."""
        if not view.buffer or view.buffer.span < _STREAM_BYTES or self.vector is not self.axes[-1]:
            return False
        sizes = [axis.size for axis in self.axes]
        return all(a.strides[view] == math.prod(sizes[i + 1 :]) for i, a in enumerate(self.axes))

    def body(self) -> None:
        for view in filter(self.streams, self.views):
            self.line(f"fetch_ahead[{self.lanes * view.dtype.itemsize}]({self.address(view)})")
        for view, value in self.loop.stores.items():
            name = self.computed[view] = self.compute(value)
            if view in self.needed:
                self.store(view, f"{name} + {self.load(view)}" if self.loop.overlapping else name)

    def shared_range(self, axes: list[_Axis], parts: int) -> list[Size | Quotient]:
        """Opens the loop whose range threads share, over `parts` and the first few `axes`."""
        counts: list[Size | Quotient] = [parts]
        taken: list[_Axis] = []
        width = parts
        while axes and width < (_WIDE_ENOUGH if axes[0] is not self.vector else 8):
            # Dividing the index costs about as much as a vector's work, so do it only if it pays.
            short = typical(axes[0].size) < 1024 and not self.loop.reduction
            if axes[0] is self.vector and taken and short:
                break
            taken.append(axes.pop(0))
            counts.append(self.steps(taken[-1]))
            width *= typical(taken[-1].size)
        self.line("for task in range(low, high):")
        self.depth += 1
        names = [*(["part"] if parts > 1 else []), *map(self.index, taken)]
        rest = "task"
        for name, count in zip(reversed(names[1:]), reversed(counts)):
            self.line(f"var {name} = {rest} % {self.number(count)}")
            rest += f" // {self.number(count)}"
        if names:
            self.line(f"var {names[0]} = {rest}")
        for axis in taken:
            self.count_lanes(axis)
        return counts

    def reduce(self, reduction: Reduction, axes: list[_Axis]) -> None:
        identity, depth = self.compute(reduction.identity), self.depth
        self.line(f"var total = {identity}")
        for axis in axes:
            bounds = None
            if axis is axes[0] and reduction.parts > 1:
                steps, parts = self.number(self.steps(axis)), reduction.parts
                bounds = f"part * {steps} // {parts}, (part + 1) * {steps} // {parts}"
            self.enter(axis, bounds)
        self.body()
        name = self.compute(reduction.value)
        if self.vector.serial and self.ragged:
            name = f"first[{self.lanes}](n).select({name}, {identity})"
        self.line(f"total = {reduction.operation}(total, {name})")
        self.depth = depth
        total = f'fold["{reduction.operation}"](total)' if self.vector.serial else "total"
        step = self.number(reduction.part_stride * reduction.result.dtype.itemsize)
        self.store(reduction.result, total, f" + part * {step}" if reduction.parts > 1 else "")

    def call(self) -> Call:
        reduction = self.loop.reduction
        ordered = sorted(self.axes, key=lambda axis: axis is self.vector)
        free = [axis for axis in ordered if not axis.serial]
        serial = [axis for axis in ordered if axis.serial]
        counts = self.shared_range(free, reduction.parts if reduction else 1)
        for axis in free:
            self.enter(axis)
        if reduction:
            self.reduce(reduction, serial)
        else:
            for axis in serial:
                self.enter(axis)
            self.body()
        head = [f"    var a{i} = word(args, {i})" for i in range(len(self.arguments))]
        # Memory, not arithmetic, bounds most loops: each full array costs a few cycles a vector.
        elements = math.prod(map(typical, self.loop.shape))
        streams = sum(view.footprint * view.dtype.itemsize for view in self.views) / elements
        cycles = self.cycles_per_element(self.vector) + streams / 16
        source = "\n".join([*head, *self.lines])
        written = sum(view.footprint * view.dtype.itemsize for view in self.written)
        origin = self.loop.origin._replace(bytes=written)
        return Call(source, self.arguments, counts, math.prod(self.loop.shape), cycles, origin)
