"""Writes a Nest as the body of a Mojo function `(args, low, high, scratch)`.

The text is the key that the compiled loop is cached under, so it leaves out what changes most
often: addresses, float constants, and the outer sizes. `args` holds the address of
those `numbers`, and then each array's. For `z = 2 * x` it is:

    var a0 = word(args, 1)
    var a1 = word(args, 2)
    var n0 = word(word(args), 1)
    var i0 = low
    for _ in range(low, high):
        var v0 = from_bits[DType.float32, DType.uint32, 16](n0)
        var v1 = load[DType.float32, 16](a1 + i0 * 64)
        var v2 = rounded(v0 * v1)
        store(a0 + i0 * 64, v2)
        i0 += 1
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from nabla.backends.max.cpu.formulas import mojo_dtype, stored_dtype, unsigned
from nabla.backends.max.cpu.loops import Nest, Term, Total
from nabla.backends.max.sizes import Quotient, Size
from nabla.ir import is_float


class Source(NamedTuple):
    """The range that threads share is as long as the product of `counts`."""

    nest: Nest
    text: str
    numbers: list[Size | Quotient]
    counts: list[Size | Quotient]


def write(nest: Nest) -> Source:
    return _Writer(nest).source()


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.lanes = nest, nest.lanes
        self.vector = nest.axes[nest.vector]
        self.row = self.vector.size if self.vector.literal else 1
        self.numbers: dict[Hashable, tuple[str, Size | Quotient]] = {}
        self.lines: list[str] = []
        self.depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def number(self, role: Hashable, value: Size | Quotient) -> str:
        return self.numbers.setdefault(role, (f"n{len(self.numbers)}", value))[0]

    def size(self, i: int) -> str:
        axis = self.nest.axes[i]
        return str(axis.size) if axis.literal else self.number(("size", i), axis.size)

    def count(self, i: int) -> Size | Quotient:
        size = self.nest.axes[i].size
        return Quotient(size, self.lanes) if i == self.nest.vector else size

    def steps(self, i: int) -> str:
        if i != self.nest.vector:
            return self.size(i)
        if self.vector.literal:
            return str(-(-self.vector.size // self.lanes))
        return self.number("vectors", self.count(i))

    def stride(self, i: int, array: int, factor: int = 1) -> str:
        """In bytes. One that is longer than a step of any outer axis may hold that axis's size."""
        stride, (dtype, in_memory, _) = self.nest.axes[i].strides[array], self.nest.arrays[array]
        step = stride * factor * (dtype.itemsize if in_memory else 1)
        outer = [axis.strides[array] for axis in self.nest.axes if not axis.literal]
        known = [abs(s) for s in outer if isinstance(s, int)]
        if isinstance(stride, int) and abs(stride) <= max(1, *known, self.row):
            return str(step)
        return self.number(("stride", i, step), step)

    def address(self, array: int) -> str:
        terms = [f"a{array}"]
        for i, axis in enumerate(self.nest.axes):
            if axis.strides[array] != 0:
                factor = self.lanes if i == self.nest.vector else 1
                terms.append(f"i{i} * {self.stride(i, array, factor)}")
        return " + ".join(terms)

    def enter(self, i: int, bounds: str | None = None) -> None:
        self.line(f"for i{i} in range({bounds or self.steps(i)}):")
        self.depth += 1
        self.count_lanes(i)

    def count_lanes(self, i: int) -> None:
        if i == self.nest.vector and self.nest.ragged:
            self.line(f"var n = min({self.size(i)} - i{i} * {self.lanes}, {self.lanes})")

    def load(self, array: int) -> str:
        (dtype, in_memory, _), ragged = self.nest.arrays[array], self.nest.ragged
        stride, at = self.vector.strides[array], self.address(array)
        kind = f"[{stored_dtype(dtype)}, {self.lanes}]"
        if not in_memory:
            return f"ramp{kind}({at}, {self.stride(self.nest.vector, array)})"
        if stride == 0:
            text = f"splat{kind}({at})"
        elif stride == 1:
            text = f"load_first{kind}({at}, n)" if ragged else f"load{kind}({at})"
        else:
            step = self.stride(self.nest.vector, array)
            text = f"load_strided{kind}({at}, {step}, {'n' if ragged else self.lanes})"
        return f"{text}.ne(0)" if dtype.kind == "b" else text

    def store(self, array: int, value: str, shift: str = "") -> None:
        stride, at, ragged = self.vector.strides[array], self.address(array), self.nest.ragged
        if self.nest.arrays[array].dtype.kind == "b":
            value += ".cast[DType.uint8]()"
        if stride not in (0, 1):
            rest = f"{self.stride(self.nest.vector, array)}, {'n' if ragged else self.lanes}"
            self.line(f"store_strided({at}{shift}, {value}, {rest})")
        elif ragged and stride == 1:
            self.line(f"store_first({at}{shift}, {value}, n)")
        else:
            self.line(f"store({at}{shift}, {value})")

    def expression(self, t: int, term: Term) -> str:
        if term.array is not None:
            return self.load(term.array)
        if term.bits is None:
            return term.text.format(*(f"v{i}" for i in term.operands), w=self.lanes)
        if term.dtype.kind == "b":
            return f"Mask[{self.lanes}](fill={bool(term.bits)})"
        # A float is an argument, so that a new learning rate needs no new kernel.
        varies = is_float(term.dtype) and term.bits
        bits = self.number(("bits", t), term.bits) if varies else term.bits
        dtypes = f"{mojo_dtype(term.dtype)}, {mojo_dtype(unsigned(term.dtype))}"
        return f"from_bits[{dtypes}, {self.lanes}]({bits})"

    def body(self) -> None:
        nest = self.nest
        for j, array in enumerate(nest.arrays):
            if array.streams:
                self.line(f"fetch_ahead[{self.lanes * array.dtype.itemsize}]({self.address(j)})")
        for t, term in enumerate(nest.terms):
            self.line(f"var v{t} = {self.expression(t, term)}")
            for j in (array for array, stored in nest.stores if stored == t):
                self.store(j, f"v{t} + {self.load(j)}" if nest.adds else f"v{t}")

    def reduce(self, total: Total, axes: list[int]) -> None:
        depth, parted = self.depth, total.parts > 1
        self.line(f"var total = {self.expression(total.identity, self.nest.terms[total.identity])}")
        for i in axes:
            bounds = None
            if i == axes[0] and parted:
                share = f"{self.steps(i)} // {self.number('parts', total.parts)}"
                bounds = f"part * {share}, (part + 1) * {share}"
            self.enter(i, bounds)
        self.body()
        value = f"v{total.value}"
        if self.vector.serial and self.nest.ragged:
            value = f"first[{self.lanes}](n).select({value}, v{total.identity})"
        self.line(f"total = {total.operation}(total, {value})")
        self.depth = depth
        step = total.part_stride * self.nest.arrays[total.array].dtype.itemsize
        shift = f" + part * {self.number('part stride', step)}" if parted else ""
        folded = f'fold["{total.operation}"](total)' if self.vector.serial else "total"
        self.store(total.array, folded, shift)

    def source(self) -> Source:
        nest = self.nest
        ordered = sorted(range(len(nest.axes)), key=nest.vector.__eq__)
        free = [i for i in ordered if not nest.axes[i].serial]
        serial = [i for i in ordered if nest.axes[i].serial]
        shared = free[: nest.shared]
        # The shared range counts as an odometer does, since a division costs a vector's work.
        wheels = [("part", "")] * (nest.parts > 1) + [(f"i{i}", self.steps(i)) for i in shared]
        rest = "low"
        for name, steps in reversed(wheels[1:]):
            self.line(f"var {name} = {rest} % {steps}")
            rest += f" // {steps}"
        if wheels:
            self.line(f"var {wheels[0][0]} = {rest}")
        self.line("for _ in range(low, high):")
        self.depth += 1
        for i in shared:
            self.count_lanes(i)
        for i in free[nest.shared :]:
            self.enter(i)
        if nest.total:
            self.reduce(nest.total, serial)
        else:
            for i in serial:
                self.enter(i)
            self.body()
        self.depth = 2
        for k, (name, steps) in reversed(list(enumerate(wheels))):
            self.line(f"{name} += 1")
            if k:
                self.line(f"if {name} == {steps}:")
                self.depth += 1
                self.line(f"{name} = 0")
        head = [f"    var a{j} = word(args, {1 + j})" for j in range(len(nest.arrays))]
        head += [f"    var n{k} = word(word(args), {1 + k})" for k in range(len(self.numbers))]
        numbers = [value for _, value in self.numbers.values()]
        counts = [nest.parts, *map(self.count, shared)]
        return Source(nest, "\n".join(head + self.lines), numbers, counts)
