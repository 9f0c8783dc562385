"""Kernels along the middle axis of dense arrays of shape (outer, n, inner).

The first three arguments of each but `clear` are those sizes.
Indices are clamped, so that none can leave an array.
"""

from std.ffi import external_call
from std.math import ceildiv
from std.sys import size_of

from .maths import combine, is_nan
from .memory import load, load_first, set_word, store, store_first, word

comptime LANES = 16


def clear(args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Takes an address and a size, a task to a page. Unlike a loop, `memset` reads nothing first."""
    var (start, stop) = (low * 4096, min(high * 4096, word(args, 1)))
    _ = external_call["memset", Int](word(args) + start, Int32(0), stop - start)


def gather[d: DType](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """One task for each index."""
    comptime size = size_of[d]()
    var (n, inner, m) = (word(args, 1), word(args, 2), word(args, 3))
    var (x, indices, result) = (word(args, 4), word(args, 5), word(args, 6))
    var (outer, j) = divmod(low, m)
    for task in range(low, high if n else low):
        var row = x + (outer * n + max(min(word(indices, task), n - 1), 0)) * inner * size
        if inner == 1:
            store(result + task * size, load[d, 1](row))
        else:
            for i in range(0, inner, LANES):
                var values = load_first[d, LANES](row + i * size, inner - i)
                store_first(result + (task * inner + i) * size, values, inner - i)
        j += 1
        if j == m:
            (outer, j) = (outer + 1, 0)


def scatter[d: DType, op: StaticString](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """One task for each outer position, which applies its updates in order."""
    comptime size = size_of[d]()
    var (n, inner, m) = (word(args, 1), word(args, 2), word(args, 3))
    var (x, indices, updates) = (word(args, 4), word(args, 5), word(args, 6))
    for outer in range(low, high if n else low):
        for j in range(outer * m, (outer + 1) * m):
            var row = x + (outer * n + max(min(word(indices, j), n - 1), 0)) * inner * size
            if inner == 1:
                store(row, combine[op](load[d, 1](row), load[d, 1](updates + j * size)))
            else:
                for i in range(0, inner, LANES):
                    var old = load_first[d, LANES](row + i * size, inner - i)
                    var new = load_first[d, LANES](updates + (j * inner + i) * size, inner - i)
                    store_first(row + i * size, combine[op](old, new), inner - i)


def scatter_sum[d: DType](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Like `scatter`, for so many floats that a row's running total could drift.

    After 251 updates, a row's total is set aside as one more update, and the row starts again.
    Rows share 4096 counters, and the prime keeps those that take turns from always missing theirs.
    There is room to set aside m / 250 totals.
    """
    comptime size = size_of[d]()
    var (n, inner, m) = (word(args, 1), word(args, 2), word(args, 3))
    var width = inner * size
    for outer in range(low, high if n else low):
        var x = word(args, 4) + outer * n * width
        var (indices, updates) = (word(args, 5) + outer * m * 8, word(args, 6) + outer * m * width)
        var room = outer * (m // 250 + 1)
        var (places, totals) = (word(args, 7) + room * 8, word(args, 8) + room * width)
        var count = m
        _ = external_call["memset", Int](scratch, Int32(0), 4096)
        while count:
            var aside = 0
            for j in range(count):
                var at = max(min(word(indices, j), n - 1), 0)
                var row = x + at * width
                if inner == 1:
                    store(row, load[d, 1](row) + load[d, 1](updates + j * size))
                else:
                    for i in range(0, inner, LANES):
                        var old = load_first[d, LANES](row + i * size, inner - i)
                        var new = load_first[d, LANES](updates + j * width + i * size, inner - i)
                        store_first(row + i * size, old + new, inner - i)
                var counter = scratch + (at & 4095)
                var hits = load[DType.uint8, 1](counter) + 1
                store(counter, hits)
                if hits == 251:
                    store(counter, UInt8(0))
                    set_word(places, aside, at)
                    for i in range(0, width, size):
                        store(totals + aside * width + i, load[d, 1](row + i))
                        store(row + i, -Scalar[d](0))
                    aside += 1
            (indices, updates, count) = (places, totals, aside)
            (places, totals) = (places + aside * 8, totals + aside * width)


def cumsum[d: DType, w: Int](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """One task for each `w` columns. Floats add up in float64, so as not to drift."""
    comptime wide = DType.float64 if d.is_floating_point() else d
    var (n, inner, reverse) = (word(args, 1), word(args, 2), word(args, 3))
    var (x, result) = (word(args, 4), word(args, 5))
    for task in range(low, high):
        var (outer, block) = divmod(task, ceildiv(inner, w))
        var total = -SIMD[wide, w](0)
        for j in range(n):
            var at = ((outer * n + (n - 1 - j if reverse else j)) * inner + block * w) * size_of[d]()
            total += load_first[d, w](x + at, inner - block * w).cast[wide]()
            store_first(result + at, total.cast[d](), inner - block * w)


def position[d: DType, largest: Bool](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Where each row's first extremum is, or its first NaN. `inner` is 1."""
    var (n, x, result) = (word(args, 1), word(args, 3), word(args, 4))
    for row in range(low, high):
        var (found, best) = (0, load[d, 1](x + row * n * size_of[d]()))
        for j in range(1, n):
            var value = load[d, 1](x + (row * n + j) * size_of[d]())
            if not is_nan(best) and not (value <= best if largest else value >= best):
                (found, best) = (j, value)
        set_word(result, row, found)


def argsort[d: DType](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """A merge sort of each row's indices, with NaN last. `inner` is 1."""
    var n = word(args, 1)
    for row in range(low, high):
        var (keys, result) = (word(args, 3) + row * n * size_of[d](), word(args, 4) + row * n * 8)
        var (source, to) = (result, word(args, 5) + row * n * 8)
        for i in range(n):
            set_word(source, i, i)
        var run = 1
        while run < n:
            for start in range(0, n, 2 * run):
                var (middle, end) = (min(start + run, n), min(start + 2 * run, n))
                var (i, j) = (start, middle)
                for k in range(start, end):
                    var right = i == middle
                    if i < middle and j < end:
                        var a = load[d, 1](keys + word(source, i) * size_of[d]())
                        var b = load[d, 1](keys + word(source, j) * size_of[d]())
                        right = Bool(b.lt(a) | (is_nan(a) & ~is_nan(b)))
                    set_word(to, k, word(source, j if right else i))
                    j += Int(right)
                    i += Int(not right)
            (source, to, run) = (to, source, 2 * run)
        if source != result:
            for i in range(n):
                set_word(result, i, word(source, i))
