"""C = A B for matrices so small that packing them, or planning their blocks, would take longer.

A task is one product of a batch. C is dense, and B's rows are contiguous. Strides are in bytes.
"""

from std.collections import Array
from std.math import fma
from std.sys import size_of

from .contract import FLUSHES, set_mode
from .memory import first, load, load_masked, splat, store, store_masked, word

comptime ROWS = 4


def small_product[d: DType, w: Int, nv: Int](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    var old = set_mode(scratch, UInt32.MAX, FLUSHES)
    tiles[d, w, nv](args, low, high)
    _ = set_mode(scratch, 0, old)


@inline(.always)
def tiles[d: DType, w: Int, nv: Int](args: Int, low: Int, high: Int):
    """Tiles go from right to left, so a ragged row may spill over what is written later."""
    comptime size = size_of[d]()
    comptime bytes = w * size
    var (m, n, k) = (word(args, 3), word(args, 4), word(args, 5))
    var (a_row, a_step, b_step) = (word(args, 6), word(args, 7), word(args, 8))
    for task in range(low, high):
        var c = word(args, 2) + task * m * n * size
        var (end, stop) = (c + m * n * size, (n + w - 1) & -w)
        while stop > 0:
            var j = max(stop - nv * w, 0)
            var (a, to) = (word(args, 0) + task * word(args, 9), c + j * size)
            var b = word(args, 1) + task * word(args, 10) + j * size
            var (lanes, left) = (first[w](min(n - j - (nv - 1) * w, w)), m)
            while left > 0:
                var sums = Array[SIMD[d, w], ROWS * nv](fill=0)
                var (column, row) = (a, b)
                for _ in range(k):
                    var vectors = Array[SIMD[d, w], nv](fill=0)
                    comptime for v in range(nv - 1):
                        vectors[v] = load[d, w](row + v * bytes)
                    vectors[nv - 1] = load_masked[d](row + (nv - 1) * bytes, lanes)
                    comptime for r in range(ROWS):
                        var scalar = splat[d, w](column + (r * a_row if r < left else 0))
                        comptime for v in range(nv):
                            sums[r * nv + v] = fma(scalar, vectors[v], sums[r * nv + v])
                    (column, row) = (column + a_step, row + b_step)
                comptime for r in range(ROWS):
                    if r < left:
                        comptime for v in range(nv - 1):
                            store(to + v * bytes, sums[r * nv + v])
                        if to + nv * bytes <= end:
                            store(to + (nv - 1) * bytes, sums[r * nv + nv - 1])
                        else:
                            store_masked(to + (nv - 1) * bytes, sums[r * nv + nv - 1], lanes)
                        to += n * size
                (a, left) = (a + ROWS * a_row, left - ROWS)
            stop = j
