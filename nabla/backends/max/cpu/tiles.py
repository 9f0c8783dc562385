"""Plans how `kernels/interpreter.mojo` runs a Nest: a tile at a time, one prebuilt step a term.

A tile is a chunk of one axis with all of the axes inside it. For `z = tanh(x + bias)` on 1,000 rows
of 48, it is 21 rows. `bias` is the same in each tile, so it is spread over a register once. `x` and
`z` are contiguous within a tile, so the steps use their memory directly:

    prologue   r0 = read_rows(bias)
    each tile  r1 = add(x, r0);  z = tanh(r1)

The plan is a header, then the levels that count the tiles (size, step, and each array's stride),
then five lists of instructions. An instruction is a step's address, its number of elements (so many
for each index of the chunk, plus so many), its own length, its operands, and any settings. An
operand is a base (nothing, the scratch, or an array's tile), an offset from it, and a pace.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nabla.backends.max.cpu import catalogue
from nabla.backends.max.cpu.formulas import stored_dtype, unsigned
from nabla.backends.max.cpu.loops import LANES, Axis, Nest, Term, Total
from nabla.backends.max.cpu.source import Source
from nabla.backends.max.cpu.views import merged_axes
from nabla.backends.max.sizes import Bindings, evaluate

_ABSOLUTE, _SCRATCH, _FIRST_ARRAY = 0, 1, 2
_COUNTERS = 1024  # `COUNTERS` in kernels/interpreter.mojo
SCRATCH_BYTES = 900_000
_HEADER = 13
_GRAIN = 4 * LANES  # a tile that cuts a row holds a whole number of the widest totals
_TILE = 1024  # elements, of which a few registers fit in the first cache
# What interpreting adds to a loop, in cycles: for a tile, a step, and 64 bytes that a step writes.
_TILE_CYCLES, _STEP_CYCLES, _LINE_CYCLES = 30, 12, 1


class Operand(NamedTuple):
    base: int
    offset: int
    pace: int  # 0 for a value that is the same all over the tile, and is held as one vector


class Count(NamedTuple):
    per_index: int
    fixed: int = 0


class Table(NamedTuple):
    """A loop's first argument in either form: the plan's address, then the compiled form's numbers.

    The compiled form would take about `waste` cycles less.
    """

    address: int
    memory: list[np.ndarray]  # all that it points to
    waste: int


_ONE_VECTOR = Count(0, LANES)


def table_for(source: Source, bindings: Bindings, steps: Mapping[str, int]) -> Table:
    """`steps` has the address of each name in the catalogue."""
    planner = _Planner(source.nest.sized(bindings), steps)
    plan, waste = planner.plan(math.prod(evaluate(n, bindings) for n in source.counts))
    numbers = [evaluate(n, bindings) for n in source.numbers]
    words = np.array([0, *numbers, *plan], np.int64)
    address = words.ctypes.data
    words[0] = address + 8 * (1 + len(numbers))
    return Table(address, [words, *planner.tables], waste)


@functools.lru_cache(1024)
def _splat(bits: int, itemsize: int) -> tuple[np.ndarray, int]:
    memory = np.full(LANES + 64 // itemsize, bits, f"i{itemsize}")
    return memory, memory.ctypes.data + -memory.ctypes.data % 64


@functools.lru_cache(1024)
def _row_offsets(*runs: tuple[int, int]) -> tuple[np.ndarray, int]:
    offsets = np.zeros(1, np.int64)
    for size, stride in runs:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets, offsets.ctypes.data


class _Planner:
    def __init__(self, nest: Nest, steps: Mapping[str, int]) -> None:
        self.nest, self.steps = nest, steps
        self.tables: list[np.ndarray] = []
        self.top = _COUNTERS + -(-8 * (_FIRST_ARRAY + len(nest.arrays)) // 64) * 64
        self.spare: dict[int, list[Operand]] = defaultdict(list)  # registers, by their pace
        self.code: list[int] = []
        self.cycles = 0.0
        self.is_empty = any(axis.size == 0 for axis in nest.axes)
        self.terms: dict[int, Term] = dict(enumerate(nest.terms))
        self.cut()

    def cut(self) -> None:
        """Divides the axes into the `levels` outside a tile and the axes of the `tile`."""
        nest, total = self.nest, self.nest.total
        strides = [total.part_stride * (j == total.array) if total else 0
                   for j in range(len(nest.arrays))]  # fmt: skip
        axes = [axis._replace(size=max(axis.size, 1)) for axis in nest.axes]
        if any(axis.serial for axis in axes):
            axes.append(axes.pop(nest.vector))
        axes.insert(0, Axis(nest.parts, tuple(strides), False, False))
        free = next((i for i, axis in enumerate(axes) if axis.serial), len(axes))
        most = SCRATCH_BYTES // sum(term.dtype.itemsize for term in nest.terms)
        room = max(min(_TILE, most // 2) // _GRAIN, 1) * _GRAIN

        # A tile may not span parts, nor the end of a reduction over nothing.
        outermost = free if total and (total.parts > 1 or self.is_empty) else 0
        chunked, inner = len(axes) - 1, 1
        while chunked > outermost and inner * axes[chunked].size <= room:
            chunked, inner = chunked - 1, inner * axes[chunked].size
        chunk, multiple = room // inner, LANES // math.gcd(inner, LANES)
        chunk = min(chunk - chunk % multiple or chunk, axes[chunked].size)
        self.tile = [axes[chunked]._replace(size=chunk), *axes[chunked + 1 :]]
        self.levels = [(axis, 1) for axis in axes[:chunked]] + [(axes[chunked], chunk)]
        if chunked > free and not axes[chunked].serial:
            # Pieces of a long row each go through the whole reduction before the next piece starts.
            self.levels.insert(free, self.levels.pop())
            chunked = free
        self.chunked, self.chunk, self.inner = chunked, chunk, inner
        self.free = sum(not axis.serial for axis, _ in self.levels)
        self.each = Count(inner)

    def register(self, dtype: np.dtype, is_flat: bool = False) -> Operand:
        pace = 0 if is_flat else LANES * dtype.itemsize
        if self.spare[pace]:
            return self.spare[pace].pop()
        elements = max(self.chunk * self.inner, _GRAIN) + LANES
        size = 8 * LANES if is_flat else -(-elements * dtype.itemsize // 64) * 64
        self.top += size
        return Operand(_SCRATCH, self.top - size, pace)

    def emit(
        self, step: str, count: Count, *operands: Operand, settings: Sequence[int] = ()
    ) -> None:
        words = [*(word for operand in operands for word in operand), *settings]
        self.code += [self.steps[step], *count, 8 * (4 + len(words)), *words]
        vectors = (count.per_index * self.chunk + count.fixed) / LANES
        self.cycles += _STEP_CYCLES + _LINE_CYCLES * vectors * max(operands[0].pace / 64, 1)

    def take(self) -> list[int]:
        """Ends a list of instructions."""
        code, self.code = [*self.code, 0], []
        return code

    def runs(self, array: int, axes: Sequence[Axis]) -> list[tuple[int, int]]:
        return merged_axes(tuple(a.size for a in axes), tuple(a.strides[array] for a in axes))

    def in_place(self, array: int) -> Operand | None:
        """The array's tile as an operand, if it is contiguous."""
        dtype, in_memory, _ = self.nest.arrays[array]
        if in_memory and [stride for _, stride in self.runs(array, self.tile)] == [1]:
            return Operand(_FIRST_ARRAY + array, 0, LANES * dtype.itemsize)
        return None

    def rows(self, array: int, axes: Sequence[Axis]) -> list[int]:
        """The settings of a step that copies: a row's length and stride, and where each starts."""
        dtype, in_memory, _ = self.nest.arrays[array]
        scale = dtype.itemsize if in_memory else 1
        *outer, (length, stride) = self.runs(array, axes) or [(1, 1)]
        table, address = _row_offsets(*((size, step * scale) for size, step in outer))
        self.tables.append(table)
        return [length, stride * scale, address]

    def read(self, array: int, to: Operand, count: Count) -> None:
        dtype, in_memory, _ = self.nest.arrays[array]
        step = f"read_rows[{stored_dtype(unsigned(dtype))}]" if in_memory else "count_rows"
        axes = self.tile if to.pace else [Axis(LANES, (0,) * (array + 1), False, False)]
        source = Operand(_FIRST_ARRAY + array, 0, 0)
        self.emit(step, count, to, source, settings=self.rows(array, axes))

    def write(self, array: int, source: Operand, axes: Sequence[Axis], count: Count) -> None:
        dtype, op = self.nest.arrays[array].dtype, "add" if self.nest.adds else "set"
        to = Operand(_FIRST_ARRAY + array, 0, 0)
        step = f"write_rows[{catalogue.combining(dtype, op)}]"
        self.emit(step, count, to, source, settings=self.rows(array, axes))

    def copy(self, dtype: np.dtype, to: Operand, source: Operand, count: Count) -> Operand:
        self.emit(catalogue.copy(dtype), count, to, source)
        return to

    def compute(self, t: int, to: Operand, values: Mapping[int, Operand], count: Count) -> None:
        term = self.terms[t]
        count = count if to.pace else _ONE_VECTOR
        if term.array is not None:
            return self.read(term.array, to, count)
        self.emit(self.step(term), count, to, *(values[i] for i in term.operands))

    def step(self, term: Term) -> str:
        dtypes = (self.nest.terms[i].dtype for i in term.operands)
        return catalogue.step(term.text, term.dtype, *dtypes)

    def pair_up(self, fixed: Container[int]) -> None:
        """Merges a term into its only reader, where the catalogue has a step for both."""
        nest = self.nest
        uses = Counter(i for term in nest.terms for i in term.operands)
        uses.update([t for _, t in nest.stores] + ([nest.total.value] if nest.total else []))
        for t, term in enumerate(nest.terms):
            for position, i in enumerate(term.operands):
                inner, rest = self.terms[i], term.operands[position + 1 :]
                if uses[i] == 1 and inner.operands and i not in fixed and not self.flat[i]:
                    text = catalogue.composed(term.text, position, inner.text, len(inner.operands))
                    pair = Term(
                        term.dtype, text, (*term.operands[:position], *inner.operands, *rest)
                    )
                    if self.step(pair) in catalogue.pairs():
                        self.terms[t] = pair
                        del self.terms[i]
                        break

    def prologue(self) -> dict[int, Operand]:
        """Computes the terms that are the same in every tile, and notes those that are `flat`."""
        moving = [axis for axis, _ in self.levels if axis.size > 1]
        is_worthwhile = any(axis.size > step for axis, step in self.levels)
        values: dict[int, Operand] = {}
        self.flat: list[bool] = []
        for t, term in enumerate(self.nest.terms):
            if (array := term.array) is not None:
                is_flat = not any(axis.strides[array] for axis in self.tile if axis.size > 1)
                is_fixed = not any(axis.strides[array] for axis in moving)
            else:
                is_flat = all(self.flat[i] for i in term.operands)
                is_fixed = all(i in values for i in term.operands)
            self.flat.append(is_flat)
            if term.bits is not None:
                table, address = _splat(term.bits, term.dtype.itemsize)
                self.tables.append(table)
                values[t] = Operand(_ABSOLUTE, address, 0)
            elif is_fixed and is_worthwhile and not self.is_empty:
                values[t] = self.register(term.dtype, is_flat)
                self.compute(t, values[t], values, Count(0, self.chunk * self.inner))
        return values

    def body(self, fixed: dict[int, Operand], totals: Operand | None, is_ragged: bool) -> None:
        """Steps work on whole vectors, so a ragged tile reaches memory only through registers."""
        nest, total, values = self.nest, self.nest.total, dict(fixed)
        uses = Counter(i for term in self.terms.values() for i in term.operands)
        reduced = total.value if total else None
        # A reduction reads past the end of a row that stops inside a vector.
        is_overread = bool(total) and self.tile[-1].size % LANES != 0

        def release(t: int) -> None:
            if not uses[t] and t not in fixed and t != reduced and values[t].base == _SCRATCH:
                self.spare[values[t].pace].append(values[t])

        def memory(t: int, array: int | None) -> Operand | None:
            is_unsafe = is_ragged or self.flat[t] or (t == reduced and is_overread)
            return None if array is None or is_unsafe else self.in_place(array)

        def spread(t: int) -> Operand:
            if values[t].pace:
                return values[t]
            dtype = nest.terms[t].dtype
            return self.copy(dtype, self.register(dtype), values[t], self.each)

        for t, term in self.terms.items():
            stores = [array for array, stored in nest.stores if stored == t]
            if t not in fixed:
                for i in term.operands:
                    uses[i] -= 1
                    release(i)
                if source := memory(t, term.array):
                    values[t] = source
                else:
                    home = memory(t, stores[0]) if stores and not nest.adds else None
                    values[t] = home or self.register(term.dtype, self.flat[t])
                    self.compute(t, values[t], values, self.each)
                    stores = stores[bool(home) :]
            for array in stores:
                if not (is_ragged or nest.adds) and (to := self.in_place(array)):
                    self.copy(term.dtype, to, values[t], self.each)
                else:
                    self.write(array, spread(t), self.tile, self.each)
            release(t)
        if total and totals:
            *rows, columns = self.tile
            span = math.prod(axis.size for axis in rows if axis.serial) * columns.size
            carries = self.free < len(self.levels)
            self.reduce(total, totals, spread(total.value), columns.size, span, carries)
            if not carries:
                self.write_result(total, totals)

    def reduce(
        self, total: Total, to: Operand, source: Operand, length: int, span: int, carries: bool
    ) -> None:
        identity = self.nest.terms[total.identity]
        assert identity.bits is not None
        way = "across" if self.tile[-1].serial else "down"
        step = f"reduce_{way}[{catalogue.combining(identity.dtype, total.operation)}]"
        _, address = _splat(identity.bits, identity.dtype.itemsize)
        settings = [length, span, address, int(carries), max(self.nest.lanes, LANES)]
        self.emit(
            step, self.each if source != to else Count(0, span), to, source, settings=settings
        )

    def results(self) -> tuple[list[Axis], Count]:
        """The axes of a tile's share of the reduction's result, and its number of elements."""
        kept = [axis for axis in self.tile if not axis.serial]
        if self.tile[0].serial:
            return kept, Count(0, math.prod(axis.size for axis in kept))
        return kept, Count(math.prod(axis.size for axis in kept[1:]))

    def write_result(self, total: Total, totals: Operand) -> None:
        self.write(total.array, totals, *self.results())

    def plan(self, extent: int) -> tuple[list[int], int]:
        nest, total = self.nest, self.nest.total
        fixed = self.prologue()
        prologue = self.take()
        self.pair_up(fixed)
        totals, begin, end = None, [0], [0]
        if total:
            dtype, width = nest.terms[total.value].dtype, max(nest.lanes, LANES)
            totals, is_across = self.register(dtype), self.tile[-1].serial
            if self.free < len(self.levels):
                count = Count(0, width) if is_across else self.results()[1]
                self.copy(dtype, totals, fixed[total.identity], count)
                begin = self.take()
                if is_across:
                    self.reduce(total, totals, totals, width, width, False)
                self.write_result(total, totals)
                end = self.take()

        counts = [-(-axis.size // step) for axis, step in self.levels]
        size = self.levels[self.chunked][0].size
        # Parts cut the chunked axis anywhere, unless it is the vector axis.
        lengths = [self.chunk, size % self.chunk, int(nest.parts > 1 and self.chunked == self.free)]
        kinds = {n * self.inner % LANES != 0 for n in lengths if n and not self.is_empty}
        ragged = plain = [0]
        for is_ragged in sorted(kinds, reverse=True):
            self.cycles = _TILE_CYCLES
            self.body(fixed, totals, is_ragged)
            plain = self.take()  # the ragged form will do for any tile
            ragged = plain if is_ragged else ragged

        levels = []
        for axis, step in self.levels:
            scales = (a.dtype.itemsize if a.in_memory else 1 for a in nest.arrays)
            levels += [axis.size, step, *(s * k for s, k in zip(axis.strides, scales))]
        has_results = all(axis.size or (total and axis.serial) for axis in nest.axes)
        units = math.prod(counts[: self.free]) * has_results
        splits_row = sum(axis.serial for axis in nest.axes) == 1 and self.tile[-1].serial
        header = [extent, units, len(nest.arrays), len(self.levels), self.free, self.chunked]
        header.append(nest.lanes if splits_row else 1)
        code: list[int] = []
        for instructions in (prologue, begin, plain, ragged, end):
            header.append(8 * (_HEADER + len(levels) + len(code)))
            code += instructions
        waste = int(self.cycles * math.prod(counts[1:]))
        return [*header, self.inner, *levels, *code], min(waste, 1 << 40)
