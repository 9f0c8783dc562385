"""Runs a fused loop with no compile: a tile of a few hundred elements goes through prebuilt steps.

`cpu/tiles.py` writes the plan that `interpret` follows, and describes it. A step is called with
its instruction, the table of base addresses, and the number of elements to work on.
"""

from std.math import ceildiv
from std.sys import size_of

from .maths import combine, fold
from .memory import (
    first, load, load_first, load_masked, load_strided, ramp, set_word, splat, store, store_first,
    word,
)

comptime Kernel = def(Int, Int, Int, Int) thin abi("C") -> None
comptime Step = def(Int, Int, Int) thin abi("C") -> None
comptime LANES = 16
comptime COUNTERS = 1024  # the bytes of scratch before the bases


def step_address(var step: Step) -> Int:
    return Pointer(to=step).unsafe_bitcast[Int]()[]


def kernel_address(var kernel: Kernel) -> Int:
    return Pointer(to=kernel).unsafe_bitcast[Int]()[]


@inline(.always)
def operand(at: Int, bases: Int, i: Int) -> Int:
    return word(bases, word(at, 4 + 3 * i)) + word(at, 5 + 3 * i)


struct Stream:
    """An operand, a vector at a time. `pace` is 0 if all of its vectors are the same."""

    var address: Int
    var pace: Int

    @inline(.always)
    def __init__(out self, at: Int, bases: Int, i: Int):
        self.address = operand(at, bases, i)
        self.pace = word(at, 6 + 3 * i)

    @inline(.always)
    def next[d: DType](mut self) -> SIMD[d, LANES]:
        self.address += self.pace
        return load[d, LANES](self.address - self.pace)

    @inline(.always)
    def put[d: DType](mut self, x: SIMD[d, LANES]):
        store(self.address, x)
        self.address += self.pace


@inline(.always)
def setting(at: Int, i: Int) -> Int:
    """The numbers that follow the two operands of a step that copies or reduces."""
    return word(at, 10 + i)


@inline(.always)
def follow(start: Int, bases: Int, count: Int):
    var at = start
    while word(at) != 0:
        var step = word(at)
        Pointer(to=step).unsafe_bitcast[Step]()[](at, bases, count * word(at, 1) + word(at, 2))
        at += word(at, 3)


def interpret(args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    var plan = word(word(args))
    var (extent, units, arrays, depth) = (word(plan), word(plan, 1), word(plan, 2), word(plan, 3))
    var (free, chunked, grain) = (word(plan, 4), word(plan, 5), word(plan, 6))
    var (levels, level_bytes) = (plan + 104, 8 * (2 + arrays))
    var (index, bases) = (scratch, scratch + COUNTERS)
    var (unit, last_unit) = (0, units)
    if high - low < extent:
        (unit, last_unit) = (low * units // extent, high * units // extent)
    if unit == last_unit:
        return
    set_word(bases, 0, 0)
    set_word(bases, 1, scratch)
    for j in range(arrays):
        set_word(bases, 2 + j, word(args, 1 + j))
    follow(plan + word(plan, 7), bases, 0)

    var rest = unit
    for l in reversed(range(depth)):
        var (level, position) = (levels + l * level_bytes, 0)
        if l < free and rest > 0:
            (rest, position) = divmod(rest, ceildiv(word(level), word(level, 1)))
        set_word(index, l, position * word(level, 1))

    while unit < last_unit:
        # The first level counts the parts, each of which has a share of the first serial level.
        var stop = 0
        if free < depth:
            var (part, parts, size) = (word(index), word(levels), word(levels + free * level_bytes))
            var start = 0
            stop = size
            if parts > 1:
                var grains = ceildiv(size, grain)
                start = part * grains // parts * grain
                stop = min((part + 1) * grains // parts * grain, size)
            set_word(index, free, start)
        var (begun, more) = (False, True)
        while more:
            for j in range(arrays):
                var address = word(args, 1 + j)
                for l in range(depth):
                    address += word(index, l) * word(levels + l * level_bytes, 2 + j)
                set_word(bases, 2 + j, address)
            var level = levels + chunked * level_bytes
            var end = stop if chunked == free else word(level)
            var count = min(word(level, 1), end - word(index, chunked))
            if not begun:
                follow(plan + word(plan, 8), bases, count)
                begun = True
            if free == depth or word(index, free) < stop:
                var is_ragged = count * word(plan, 12) % LANES != 0
                follow(plan + word(plan, 10 if is_ragged else 9), bases, count)
            more = advance(index, levels, level_bytes, free, depth)
            more = more and word(index, free) < stop
            if not more:
                follow(plan + word(plan, 11), bases, count)
                for l in range(free, depth):
                    set_word(index, l, 0)
        _ = advance(index, levels, level_bytes, 0, free)
        unit += 1


@inline(.always)
def advance(index: Int, levels: Int, level_bytes: Int, outer: Int, inner: Int) -> Bool:
    """Moves some levels on as an odometer does, and says whether they have further to go."""
    for l in reversed(range(outer, inner)):
        var level = levels + l * level_bytes
        var position = word(index, l) + word(level, 1)
        if position < word(level):
            set_word(index, l, position)
            return True
        set_word(index, l, 0)
    return False


def read_rows[d: DType](at: Int, bases: Int, n: Int) abi("C"):
    """Copies rows of an array, which start at the offsets in a table, to consecutive elements.

    Each row may spill a vector's worth over the next, which is written later. The last may not.
    """
    comptime size = size_of[d]()
    var (to, array) = (operand(at, bases, 0), operand(at, bases, 1))
    var (length, stride, table) = (min(setting(at, 0), n), setting(at, 1), setting(at, 2))
    var (whole, tail) = (length & -LANES, first[LANES](length & (LANES - 1)))
    var left = n
    if stride == size:
        while left >= whole + LANES or (left > 0 and whole == length):
            var (row, i) = (array + word(table), 0)
            while i < whole:
                store(to + i * size, load[d, LANES](row + i * size))
                i += LANES
            if whole < length:
                store(to + i * size, load_masked[d](row + i * size, tail))
            (to, table, left) = (to + length * size, table + 8, left - length)
    elif stride == 0:
        while left >= length + LANES:
            var (x, i) = (splat[d, LANES](array + word(table)), 0)
            while i < length:
                store(to + i * size, x)
                i += LANES
            (to, table, left) = (to + length * size, table + 8, left - length)
    while left > 0:
        var (row, i) = (array + word(table), 0)
        while i < length:
            var lanes = min(length - i, LANES)
            var x: SIMD[d, LANES]
            if stride == 0:
                x = splat[d, LANES](row)
            elif stride == size:
                x = load_first[d, LANES](row + i * size, lanes)
            else:
                x = load_strided[d, LANES](row + i * stride, stride, lanes)
            store_first(to + i * size, x, left - i)
            i += LANES
        (to, table, left) = (to + length * size, table + 8, left - length)


def count_rows(at: Int, bases: Int, n: Int) abi("C"):
    """Like `read_rows`, for an array whose elements are their own positions."""
    var (to, start) = (operand(at, bases, 0), operand(at, bases, 1))
    var (length, stride, table) = (min(setting(at, 0), n), setting(at, 1), setting(at, 2))
    for done in range(0, n, length):
        for i in range(0, length, LANES):
            var x = ramp[DType.int64, LANES](start + word(table) + i * stride, stride)
            store_first(to + (done + i) * 8, x, n - done - i)
        table += 8


@inline(.always)
def put[d: DType, op: StaticString, w: Int](to: Int, values: Int):
    store(to, combine[op](load[d, w](to), load[d, w](values)))


def write_rows[d: DType, op: StaticString](at: Int, bases: Int, n: Int) abi("C"):
    """The inverse of `read_rows`; with "add", rows may overlap."""
    comptime size = size_of[d]()
    comptime half = LANES // 2
    var (array, source) = (operand(at, bases, 0), operand(at, bases, 1))
    var (length, stride, table) = (min(setting(at, 0), n), setting(at, 1), setting(at, 2))
    var left = n
    while left > 0:
        var (row, i) = (array + word(table), 0)
        if stride == size:
            # A load stalls unless it matches the last store there, so sums keep to one width.
            if op == "set" or length % LANES == 0:
                while i + LANES <= length:
                    put[d, op, LANES](row + i * size, source + i * size)
                    i += LANES
            while i + half <= length:
                put[d, op, half](row + i * size, source + i * size)
                i += half
        while i < length:
            put[d, op, 1](row + i * stride, source + i * size)
            i += 1
        (source, table, left) = (source + length * size, table + 8, left - length)


@inline(.always)
def columns[op: StaticString, d: DType, w: SIMDLength](
    start: SIMD[d, w], var row: Int, end: Int, length: Int
) -> SIMD[d, w]:
    var total = start
    while row < end:
        total = combine[op](total, load[d, w](row))
        row += length
    return total


def reduce_down[d: DType, op: StaticString](at: Int, bases: Int, n: Int) abi("C"):
    """Combines each group of rows into one row, which may carry on from an earlier tile."""
    comptime size = size_of[d]()
    var (to, source) = (operand(at, bases, 0), operand(at, bases, 1))
    var (length, span) = (min(setting(at, 0), n) * size, min(setting(at, 1), n) * size)
    var (identity, carries) = (splat[d, 1](setting(at, 2)), setting(at, 3) != 0)

    var end = source + n * size
    while source < end:
        var i = 0
        comptime if d.is_floating_point():  # whose sums are slow enough to do two at a time
            while i + 2 * LANES * size <= length:
                var start = load[d, 2 * LANES](to + i) if carries else SIMD[d, 2 * LANES](identity)
                store(to + i, columns[op](start, source + i, source + span, length))
                i += 2 * LANES * size
        while i < length:
            var start = load[d, LANES](to + i) if carries else SIMD[d, LANES](identity)
            store(to + i, columns[op](start, source + i, source + span, length))
            i += LANES * size
        (to, source) = (to + length, source + span)


def reduce_across[d: DType, op: StaticString](at: Int, bases: Int, n: Int) abi("C"):
    """Combines each group of rows into one number, in the order of a loop that has `width` lanes.

    Lane i of that loop gathers columns i, i + width, ... of each row, and the lanes are then folded
    by halves. With `carries`, the lanes are left at `to` for the next tile instead.
    """
    comptime size = size_of[d]()
    var (to, source) = (operand(at, bases, 0), operand(at, bases, 1))
    var (length, span) = (min(setting(at, 0), n), min(setting(at, 1), n))
    var (identity, carries) = (load[d, LANES](setting(at, 2)), setting(at, 3) != 0)
    var width = setting(at, 4)
    var (whole, tail) = (length & -LANES, first[LANES](length & (LANES - 1)))

    @inline(.always)
    def along(start: SIMD[d, LANES], row: Int, var i: Int) {imm} -> SIMD[d, LANES]:
        var total = start
        while i < whole:
            total = combine[op](total, load[d, LANES](row + i * size))
            i += width
        if i < length:
            total = combine[op](total, tail.select(load[d, LANES](row + i * size), identity))
        return total

    var end = source + n * size
    comptime if d.is_floating_point():
        if width == LANES and span == length and not carries:  # short rows, each to itself
            while source < end:
                store(to, fold[op](along(identity, source, 0)))
                (to, source) = (to + size, source + span * size)
    while source < end:
        var (a, b, c, e) = (identity, identity, identity, identity)
        var lane = 0
        while lane < width:
            var total = load[d, LANES](to + lane * size) if carries else identity
            var row = source
            while row < source + span * size:
                total = along(total, row, lane)
                row += length * size
            if carries:
                store(to + lane * size, total)
            (a, b, c, e, lane) = (b, c, e, total, lane + LANES)
        if not carries:
            if width == 4 * LANES:
                (c, e) = (combine[op](a, c), combine[op](b, e))
            store(to, fold[op](combine[op](c, e) if width > LANES else e))
            to += size
        source += span * size
