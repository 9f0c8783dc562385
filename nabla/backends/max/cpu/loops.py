"""A fused group of elementwise stores, with at most one reduction, and the order that it runs in.

A `Loop` is what the builder collects. `arrange` turns it into a `Nest`, which settles every choice
that could change a bit of the result. `tiles.py` interprets a Nest and `source.py` writes it as
Mojo, so the two agree exactly.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from nabla.backends.max import target
from nabla.backends.max.cpu.views import Formula, Shape, Value, View, views_in
from nabla.backends.max.sizes import Bindings, Size, evaluate, typical
from nabla.ir import Line, is_float
from nabla.ir.specialize import substitute

LANES = 16  # of the interpreter's steps: `LANES` in kernels/interpreter.mojo
_WIDE_ENOUGH = 32  # tasks to balance threads; outer axes are run as one range until there are these
_STREAM_BYTES = 1 << 19  # an array this large is unlikely to be in a core's own cache
_UNROLLED, _SHORT = 8, 1024  # the largest sizes that a kernel's text spells out


class Origin(NamedTuple):
    """The equation that a step is charged to in a profile, and about how much it writes."""

    line: Line | None = None
    primitive: str = "copy"
    bytes: int = 0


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

    def arithmetic(self) -> int:
        return sum(x.cost for x in self.values() if isinstance(x, Formula))

    def loads(self) -> list[View]:
        views = (view for value in self.values() for view in views_in(value))
        return [view for view in dict.fromkeys(views) if view not in self.stores]


class Axis(NamedTuple):
    size: Size
    strides: Shape  # of each array, in elements
    serial: bool  # its steps must run in order, since they add to the same memory
    literal: bool  # the kernel's text holds its size


class Array(NamedTuple):
    dtype: np.dtype
    in_memory: bool  # or else each element is its own position
    streams: bool  # it is large, and the loop goes through it in order


class Term(NamedTuple):
    """A formula's `text` applied to earlier terms, an element of an `array`, or constant `bits`."""

    dtype: np.dtype
    text: str = ""
    operands: tuple[int, ...] = ()
    array: int | None = None
    bits: int | None = None


class Total(NamedTuple):
    """A Reduction in a Nest; `identity` and `value` are terms."""

    operation: str
    identity: int
    value: int
    array: int
    parts: int
    part_stride: Size


class Nest(NamedTuple):
    """Axes run from the outermost in, the serial ones last, but the `vector` axis ends its group.

    If that axis is serial, each of its `lanes` has a running total, and they are folded by halves
    at the end. Threads share the parts and the first `shared` axes.
    """

    axes: tuple[Axis, ...]
    vector: int
    lanes: int
    ragged: bool  # the vector axis may end inside a vector
    shared: int
    arrays: tuple[Array, ...]
    terms: tuple[Term, ...]
    stores: tuple[tuple[int, int], ...]  # an array, and the term that goes there
    adds: bool  # to what the array holds
    total: Total | None

    @property
    def parts(self) -> int:
        return self.total.parts if self.total else 1

    @property
    def shows_nan_bits(self) -> bool:
        """Whether it reads the bits of a float that it computes, as `copysign(y, a - b)` does.

        The sign of a NaN is the compiler's choice, so such a loop has to stay interpreted.
        """
        read = (self.terms[t.operands[0]] for t in self.terms if t.text.startswith("bitcast"))
        return any(is_float(x.dtype) and x.operands and "bitcast" not in x.text for x in read)

    def sized(self, bindings: Bindings) -> Nest:
        """With a value for each symbol."""
        if not bindings:
            return self
        axes = tuple(
            axis._replace(
                size=evaluate(axis.size, bindings), strides=substitute(axis.strides, bindings)
            )
            for axis in self.axes
        )
        total = self.total
        total = total and total._replace(part_stride=evaluate(total.part_stride, bindings))
        return self._replace(axes=axes, total=total)


def arrange(loop: Loop, needed: list[View]) -> tuple[Nest, list[View], float]:
    """The Nest that writes only the `needed` stores, its arrays, and its cycles per element."""
    reduction = loop.reduction
    views = [*needed, *([reduction.result] if reduction else [])]
    written = len(views)
    terms: dict[Term, int] = {}
    known: dict[Value, int] = {}

    def number(value: Value) -> int:
        if value not in known:
            if isinstance(value, Formula):
                operands = tuple(map(number, value.operands))
                term = Term(value.dtype, value.text, operands, bits=value.bits)
            elif value in loop.stores:
                return known.setdefault(value, number(loop.stores[value]))
            else:
                term = Term(value.dtype, array=len(views))
                views.append(value)
            known[value] = terms.setdefault(term, len(terms))
        return known[value]

    # In their order, each store finds those that it reads already done, so recursion is shallow.
    numbered = {view: number(view) for view in loop.stores}
    stores = tuple((i, numbered[view]) for i, view in enumerate(needed))
    total = None
    if reduction:
        identity, value = number(reduction.identity), number(reduction.value)
        parts = reduction.parts, reduction.part_stride if reduction.parts > 1 else 0
        total = Total(reduction.operation, identity, value, written - 1, *parts)

    axes, _ = _axes(loop, views)
    cycles, vector = _best_vector(loop, axes, views, written, {})
    # Memory, not arithmetic, bounds most loops: each full array costs a few cycles a vector.
    traffic = sum(view.footprint * view.dtype.itemsize for view in views)
    cycles += traffic / math.prod(map(typical, loop.shape)) / 16
    axes = [
        axis._replace(literal=axis.literal and axis.size <= (_SHORT if i == vector else _UNROLLED))
        for i, axis in enumerate(axes)
    ]
    size = axes[vector].size
    lanes = _lanes(axes[vector], views, bool(reduction), loop.arithmetic())
    arrays = tuple(
        Array(view.dtype, bool(view.buffer), vector == len(axes) - 1 and _streams(view, j, axes))
        for j, view in enumerate(views)
    )
    ragged = not isinstance(size, int) or size % lanes != 0
    shared = _shared(axes, vector, reduction)
    body = arrays, tuple(terms), stores, bool(loop.overlapping), total
    return Nest(tuple(axes), vector, lanes, ragged, shared, *body), views, cycles


def _best_vector(
    loop: Loop, axes: list[Axis], views: list[View], written: int, copies: Mapping[View, float]
) -> tuple[float, int]:
    """The fewest cycles per element, and the axis that vectors then run along.

    `copies` has what it would add for each element to lay a view out along any axis first.
    """
    lanes, arithmetic = target.vector_bytes() // 4, loop.arithmetic()
    depth = math.prod(typical(axis.size) for axis in axes if axis.serial)
    result = loop.reduction and loop.reduction.result

    def cycles_per_element(i: int) -> float:
        size = typical(axes[i].size)
        used = size / math.ceil(size / lanes)
        cycles = 1.0 + arithmetic + len(views)
        for j, (view, stride) in enumerate(zip(views, axes[i].strides)):
            if view.buffer is not None and stride not in (0, 1):
                each = 2 / depth if view is result else 2 if j < written else copies.get(view, 1)
                cycles += used * each - min(each, 1)
        if result and axes[i].serial:
            cycles += 8 / math.ceil(depth / used)
        return cycles / used

    return min(((cycles_per_element(i), i) for i in reversed(range(len(axes)))), key=itemgetter(0))


def better_layouts(loop: Loop, copies: Mapping[View, float]) -> dict[View, list[int]]:
    """The views that are worth copying first, each with the order of axes that the loop wants.

    In `((x[:, None] - x) ** 2).sum(-1)` with four columns, vectors along the columns would be
    mostly empty, and along the rows they would gather. A transposed `x` costs next to nothing.
    """
    written = [*loop.stores, *([loop.reduction.result] if loop.reduction else [])]
    views = written + loop.loads()
    axes, members = _axes(loop, views)
    cycles, vector = _best_vector(loop, axes, views, len(written), copies)
    if cycles > 0.95 * _best_vector(loop, axes, views, len(written), {})[0]:
        return {}
    order = [i for i in range(len(loop.shape)) if i not in members[vector]] + members[vector]
    strides = dict(zip(views, axes[vector].strides))
    return {view: order for view in copies if strides[view] not in (0, 1)}


def _axes(loop: Loop, views: list[View]) -> tuple[list[Axis], list[list[int]]]:
    """The loop's axes, in the order of its largest array and merged where every view allows.

    With them go the axes of `loop.shape` that each stands for.
    """
    serial = set(loop.reduction.axes if loop.reduction else ())
    if loop.overlapping:
        serial = set(range(min(loop.overlapping), len(loop.shape)))
    order = [i for i, n in enumerate(loop.shape) if n != 1]
    if loop.reduction:
        largest = max(views, key=lambda view: view.footprint)
        order.sort(key=lambda i: (i in serial, -abs(typical(largest.strides[i]))))
    axes: list[Axis] = []
    members: list[list[int]] = []
    for i in order:
        # The first axis is most often the batch, whose size should not call for another kernel.
        size, strides = loop.shape[i], tuple(view.strides[i] for view in views)
        axis = Axis(size, strides, i in serial, i > 0 and isinstance(size, int))
        members.append([i])
        if axes and axes[-1].serial == axis.serial:
            if axes[-1].strides == tuple(stride * size for stride in strides):
                outer, members[-2:] = axes.pop(), [[*members[-2], i]]
                axis = Axis(outer.size * size, strides, axis.serial, outer.literal and axis.literal)
        axes.append(axis)
    return axes or [Axis(1, (0,) * len(views), False, True)], members or [[]]


def _lanes(axis: Axis, views: list[View], reduces: bool, arithmetic: int) -> int:
    lanes, size = target.vector_bytes() // 4, typical(axis.size)
    if reduces and arithmetic < 12:
        # Several accumulators hide the latency of each one's additions.
        most = lanes * 16 // max(4, *(view.dtype.itemsize for view in views))
        most = min(most, size // 8) if axis.serial else most  # short rows overlap by themselves
        while lanes < most and -size % (2 * lanes) <= max(size // 8, -size % lanes):
            lanes *= 2
    if not (reduces and axis.serial):
        return min(lanes, 1 << (size - 1).bit_length())
    # The interpreter has at least LANES totals. Fewer sum alike only if a row fits in them.
    lanes = max(lanes, LANES)
    return min(lanes, 1 << (size - 1).bit_length()) if isinstance(axis.size, int) else lanes


def _streams(view: View, j: int, axes: list[Axis]) -> bool:
    if not view.buffer or view.buffer.span < _STREAM_BYTES:
        return False
    sizes = [axis.size for axis in axes]
    return all(axis.strides[j] == math.prod(sizes[i + 1 :]) for i, axis in enumerate(axes))


def _shared(axes: list[Axis], vector: int, reduction: Reduction | None) -> int:
    free = sorted((i for i, axis in enumerate(axes) if not axis.serial), key=vector.__eq__)
    width = reduction.parts if reduction else 1
    for taken, i in enumerate(free):
        size = typical(axes[i].size)
        # A short row is quicker as a loop of its own than as steps of the shared range.
        is_short_row = i == vector and taken and size < _SHORT and not reduction
        if is_short_row or width >= (8 if i == vector else _WIDE_ENOUGH):
            return taken
        width *= size
    return len(free)
