"""Solves and factors small matrices, which are copied to the scratch as float64.

With `w` = 1 a vector holds eight columns of one matrix, and with `w` = 8 one entry of each of eight
matrices. Rows are whole vectors either way, so one loop serves both and gives the same bits.

A kernel's arguments are the number of matrices and their order n, then its own. A stack of matrices
takes five: its address, the size of an entry, and the strides of matrices, rows and columns, all in
bytes. `cpu/linalg.py` calls these kernels, and builds large factorisations from them.
"""

from std.math import fma, iota, sqrt
from std.utils.numerics import nan

from .maths import log, rounded, sign
from .memory import load, load_first, store, store_first, word

comptime F64 = DType.float64
comptime Vector = SIMD[F64, 8]
comptime VECTOR = 64  # bytes
comptime STACK = 40
comptime COLUMNS = 64  # of the right-hand side, in a task
comptime LOWER = 1
comptime UPPER = 2
comptime UNIT = 4


@inline(.always)
def spread[w: SIMDLength, //, lanes: Int = 8](x: SIMD[F64, w]) -> SIMD[F64, lanes]:
    """An entry, for each column that so many lanes hold."""
    comptime if w == 1:
        return SIMD[F64, lanes](x[0])
    elif w == lanes:
        return rebind[SIMD[F64, lanes]](x)
    else:
        return spread[lanes](x.join(x))


@inline(.always)
def vector(address: Int) -> Vector:
    return load[F64, 8](address)


@inline(.always)
def failure[w: SIMDLength](fails: SIMD[DType.bool, w]) -> SIMD[F64, w]:
    """A factor for the result."""
    return fails.select(SIMD[F64, w](nan[F64]()), SIMD[F64, w](1))


struct Matrix[w: Int](ImplicitlyCopyable):
    """Rows of float64 entries, `pitch` bytes apart."""

    var start: Int
    var pitch: Int

    @inline(.always)
    def __init__(out self, start: Int, pitch: Int):
        self.start = start
        self.pitch = pitch

    @staticmethod
    @inline(.always)
    def bytes(columns: Int) -> Int:
        """Of the vectors that hold so many columns."""
        return (columns * 8 * Self.w + VECTOR - 1) & -VECTOR

    @staticmethod
    @inline(.always)
    def columns(offset: Int) -> SIMD[DType.int64, 8]:
        """The column of each lane of the vector that lies so far into a row."""
        return (iota[DType.int64, 8]() + Int64(offset >> 3)) >> Int64(0 if Self.w == 1 else 3)

    @inline(.always)
    def at(self, i: Int, j: Int = 0) -> Int:
        return self.start + i * self.pitch + j * 8 * Self.w

    @inline(.always)
    def entry(self, i: Int, j: Int) -> SIMD[F64, Self.w]:
        return load[F64, Self.w](self.at(i, j))

    @inline(.always)
    def move[d: DType, reads: Bool](
        self, stack: Int, first: Int, count: Int, rows: Int, start: Int, columns: Int
    ):
        """From or to the stack's matrices from `first` on, and their columns from `start` on."""
        var (size, matrix_step) = (word(stack, 1), word(stack, 2))
        var (row_step, step) = (word(stack, 3), word(stack, 4))
        var origin = word(stack) + start * step
        if Self.w == 1 and (step == size or columns == 1):
            for i in range(rows):
                var row = origin + first * matrix_step + i * row_step
                for j in range(0, columns, 8):
                    comptime if reads:
                        store(self.at(i, j), load_first[d, 8](row + j * size, columns - j).cast[F64]())
                    else:
                        store_first(row + j * size, vector(self.at(i, j)).cast[d](), columns - j)
            return
        comptime if reads and Self.w == 1:
            for i in range(rows):  # what lay in the spare lanes could be subnormal, and so slow
                store(self.at(i, (columns - 1) & -8), Vector(0))
        for lane in range(Self.w if reads else min(Self.w, count - first)):
            var matrix = origin + min(first + lane, count - 1) * matrix_step
            for j in range(columns):
                var (own, other) = (self.at(0, j) + lane * 8, matrix + j * step)
                for _ in range(rows):
                    comptime if reads:
                        store(own, load[d, 1](other).cast[F64]())
                    else:
                        store(other, load[F64, 1](own).cast[d]())
                    (own, other) = (own + self.pitch, other + row_step)

    @inline(.never)
    def transfer[reads: Bool](
        self, stack: Int, first: Int, count: Int, rows: Int, start: Int, columns: Int
    ):
        if word(stack, 1) == 4:
            self.move[DType.float32, reads](stack, first, count, rows, start, columns)
        else:
            self.move[F64, reads](stack, first, count, rows, start, columns)

    @inline(.always)
    def keep(self, n: Int, part: Int):
        """Clears what is outside a triangle."""
        for i in range(n):
            for offset in range(0, Self.bytes(n), VECTOR):
                var (at, j) = (self.at(i) + offset, Self.columns(offset))
                var inside = j.le(Int64(i)) if part & LOWER else j.ge(Int64(i))
                store(at, inside.select(vector(at), Vector(0)))

    @inline(.always)
    def is_spoilt(self, n: Int) -> SIMD[DType.bool, Self.w]:
        """Whether any entry is not finite."""
        var found = SIMD[DType.bool, 8](fill=False)
        for i in range(n):
            for at in range(self.at(i), self.at(i) + Self.bytes(n), VECTOR):
                found |= ~(vector(at) - vector(at)).eq(0)
        comptime if Self.w == 1:
            return SIMD[DType.bool, Self.w](fill=found.reduce_or())
        else:
            return rebind[SIMD[DType.bool, Self.w]](found)

    @inline(.always)
    def spoil(self, fails: SIMD[DType.bool, Self.w], rows: Int, columns: Int):
        if fails.reduce_or():
            for i in range(rows):
                for at in range(self.at(i), self.at(i) + Self.bytes(columns), VECTOR):
                    store(at, vector(at) * spread(failure(fails)))

    @inline(.never)
    def eliminate(self, n: Int, first: Int, last: Int, width: Int) -> SIMD[F64, Self.w]:
        """LU with partial pivoting of some columns, which gives the sign of the permutation.

        Rows are swapped in full, and updated for `width` bytes. Products are rounded, so that the
        pivot of a matrix such as [[1, 2], [3, 6]] is exactly zero, as it is in LAPACK.
        """
        comptime Entry = SIMD[F64, Self.w]
        var parity = Entry(1)
        for j in range(first, last):
            var (largest, place) = (abs(self.entry(j, j)), Entry(j))
            for i in range(j + 1, n):
                var size = abs(self.entry(i, j))
                if Self.w > 1 or size[0] > largest[0]:
                    place = size.gt(largest).select(Entry(i), place)
                    largest = size.gt(largest).select(size, largest)
            parity = place.eq(Entry(j)).select(parity, -parity)
            for i in range(max(Int(place.reduce_min()), j + 1), Int(place.reduce_max()) + 1):
                var swaps = spread(place).eq(Vector(i))
                for offset in range(0, self.pitch, VECTOR):
                    var (x, y) = (vector(self.at(j) + offset), vector(self.at(i) + offset))
                    store(self.at(j) + offset, swaps.select(y, x))
                    store(self.at(i) + offset, swaps.select(x, y))
            var pivot = largest.eq(0).select(Entry(1), self.entry(j, j))
            var (top, own) = (self.at(j), (j * 8 * Self.w) & -VECTOR)
            var (before, after) = (Self.columns(own).lt(Int64(j)), Self.columns(own).gt(Int64(j)))
            for i in range(j + 1, n):
                var (row, factor) = (self.at(i), spread(self.entry(i, j) / pivot))
                var x = vector(row + own)
                var y = after.select(x - rounded(factor * vector(top + own)), factor)
                store(row + own, before.select(x, y))
                for at in range(own + VECTOR, width, VECTOR):
                    store(row + at, vector(row + at) - rounded(factor * vector(top + at)))
        return parity

    @inline(.always)
    def substitute[vectors: Int](self, n: Int, part: Int, b: Int):
        """Solves a triangle for so many vectors of each row of b, which has the same pitch."""
        for turn in range(n):
            var i = turn if part & LOWER else n - 1 - turn
            var total = load[F64, 8 * vectors](b + i * self.pitch)
            var (j, step) = (0, 1) if part & LOWER else (n - 1, -1)
            while j != i:
                var x = load[F64, 8 * vectors](b + j * self.pitch)
                total = fma(-spread[8 * vectors](self.entry(i, j)), x, total)
                j += step
            if not part & UNIT:
                total /= spread[8 * vectors](self.entry(i, i))
            store(b + i * self.pitch, total)


def solve[w: Int](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Takes the part of A to read (0 for all), the number of columns, A, B and X."""
    var (count, n, part, k) = (word(args), word(args, 1), word(args, 2), word(args, 3))
    var (stacks, chunks) = (args + 32, (k + COLUMNS - 1) // COLUMNS)
    var (group, chunk) = divmod(low, chunks) if low else (0, 0)
    for _ in range(low, high):
        var (first, start) = (group * w, chunk * COLUMNS)
        var columns = min(k - start, COLUMNS)
        var (left, right) = (Matrix[w].bytes(n), Matrix[w].bytes(columns))
        var (a, b) = (Matrix[w](scratch, left + right), Matrix[w](scratch + left, left + right))
        a.transfer[True](stacks, first, count, n, 0, n)
        b.transfer[True](stacks + STACK, first, count, n, start, columns)
        if part:
            a.keep(n, part)
        var fails = a.is_spoilt(n)
        if not part:
            _ = a.eliminate(n, 0, n, a.pitch)
        for i in range(0 if part & UNIT else n):
            fails |= a.entry(i, i).eq(0)
        var done = 0
        comptime for vectors in [4, 1]:
            while done + vectors * VECTOR <= right:
                a.substitute[vectors](n, part if part else UPPER, b.start + done)
                done += vectors * VECTOR
        b.spoil(fails, n, columns)
        b.transfer[False](stacks + 2 * STACK, first, count, n, start, columns)
        (group, chunk) = (group + 1, 0) if chunk + 1 == chunks else (group, chunk + 1)


def slogdet[w: Int](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Takes A, and matrices of two rows and one column, for the sign and the logarithm."""
    var (count, n) = (word(args), word(args, 1))
    var a = Matrix[w](scratch, Matrix[w].bytes(n))
    for first in range(low * w, high * w, w):
        a.transfer[True](args + 16, first, count, n, 0, n)
        var factor = failure(a.is_spoilt(n))
        var (parity, total) = (a.eliminate(n, 0, n, a.pitch), SIMD[F64, w](0))
        for i in range(n):
            parity *= sign(a.entry(i, i))
            total += log(abs(a.entry(i, i)))
        store(a.at(0), spread(parity * factor + 0))
        store(a.at(1), spread(total * factor))
        a.transfer[False](args + 16 + STACK, first, count, 2, 0, 1)


def cholesky[w: Int](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Takes A, its transpose, and the upper triangular factor of their mean."""
    var (count, n, stacks) = (word(args), word(args, 1), args + 16)
    var width = Matrix[w].bytes(n)
    var (a, mirror) = (Matrix[w](scratch, width), Matrix[w](scratch + n * width, width))
    for first in range(low * w, high * w, w):
        a.transfer[True](stacks, first, count, n, 0, n)
        mirror.transfer[True](stacks + STACK, first, count, n, 0, n)
        for at in range(a.start, mirror.start, VECTOR):
            store(at, rounded(vector(at) * 0.5) + rounded(vector(at + n * width) * 0.5))
        var fails = a.is_spoilt(n)
        for i in range(n):
            var (row, own) = (a.at(i), (i * 8 * w) & -VECTOR)
            for offset in range(own, width, VECTOR):
                var total = vector(row + offset)
                for j in range(i):
                    total -= rounded(spread(a.entry(j, i)) * vector(a.at(j) + offset))
                store(row + offset, total)
            fails |= ~a.entry(i, i).gt(0)
            var root = spread(sqrt(a.entry(i, i)))
            for offset in range(own, width, VECTOR):
                var on_diagonal = Matrix[w].columns(offset).eq(Int64(i))
                store(row + offset, on_diagonal.select(root, vector(row + offset) / root))
        a.keep(n, UPPER)
        a.spoil(fails, n, n)
        a.transfer[False](stacks + 2 * STACK, first, count, n, 0, n)


def pivot_columns(args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """`eliminate` in place, in large matrices with n rows of whole vectors.

    Takes the first column and the one after the last, the matrices, and a sign to turn for each.
    """
    var (n, first, last, stack) = (word(args, 1), word(args, 2), word(args, 3), args + 32)
    for i in range(low, high):
        var a = Matrix[1](word(stack) + i * word(stack, 2), word(stack, 3))
        var at = word(stack + STACK) + i * word(stack + STACK, 2)
        store(at, load[F64, 1](at) * a.eliminate(n, first, last, Matrix[1].bytes(last)))
