"""C = A B for batches of matrices with any strides, one block of C per task.

A tile of `mr` rows by `nv` vectors stays in registers. It broadcasts scalars of A, so A's layout is
free, and loads vectors of B, which is first packed into a panel unless it already is one. Each
entry is summed in an order that depends on the shapes alone. All strides are in bytes.
"""

from std.collections import Array
from std.math import ceildiv, fma
from std.sys import CompilationTarget, llvm_intrinsic, size_of

from .memory import (
    Address, first, load, load_first, load_masked, prefetch, splat, store, store_masked, word,
)

comptime DEPTH = 256
# The scratch holds a panel of B, with room for a last square to overhang, and then strips of A.
comptime PANEL_BYTES = (DEPTH + 16) * 256


@inline(.always)
def tile[d: DType, w: Int, mr: Int, nv: Int](
    a: Int, a_row: Int, a_step: Int, b: Int, b_step: Int, c: Int, c_row: Int,
    rows: Int, columns: Int, depth: Int, adds: Bool,
):
    comptime bytes = w * size_of[d]()
    var sums = Array[SIMD[d, w], mr * nv](fill=0)
    var starts = Array[Int, mr](fill=0)
    comptime for i in range(mr):
        starts[i] = a + min(i, rows - 1) * a_row
        comptime for j in range(0, nv * bytes, 64):
            prefetch(c + i * c_row + j)
    var (offset, row) = (0, b)
    for _ in range(depth):
        var vectors = Array[SIMD[d, w], nv](fill=0)
        comptime for j in range(nv):
            vectors[j] = load[d, w](row + j * bytes)
            comptime if nv > 2:
                prefetch(row + j * bytes + 1024)
        comptime for i in range(mr):
            var scalar = splat[d, w](starts[i] + offset)
            comptime for j in range(nv):
                sums[i * nv + j] = fma(scalar, vectors[j], sums[i * nv + j])
        offset += a_step
        row += b_step
    if rows == mr and columns == nv * w:
        if adds:
            comptime for i in range(mr * nv):
                sums[i] += load[d, w](c + i // nv * c_row + i % nv * bytes)
        comptime for i in range(mr * nv):
            store(c + i // nv * c_row + i % nv * bytes, sums[i])
        return
    comptime for i in range(mr):
        if i < rows:
            comptime for j in range(nv):
                var (to, lanes) = (c + i * c_row + j * bytes, first[w](min(columns - j * w, w)))
                if adds:
                    sums[i * nv + j] += load_masked[d](to, lanes)
                store_masked(to, sums[i * nv + j], lanes)


@inline(.always)
def transpose_square[d: DType, w: Int](mut rows: Array[SIMD[d, w], w]):
    comptime for stage in range(4):
        comptime if 1 << stage < w:
            var mixed = Array[SIMD[d, w], w](fill=0)
            comptime for i in range(w // 2):
                var halves = rows[i].interleave(rows[i + w // 2]).split()
                mixed[2 * i] = rebind[SIMD[d, w]](halves[0])
                mixed[2 * i + 1] = rebind[SIMD[d, w]](halves[1])
            comptime for i in range(w):
                rows[i] = mixed[i]


@inline(.never)
def pack[d: DType, w: Int](
    b: Int, b_step: Int, b_column: Int, depth: Int, columns: Int, panel: Int, width: Int
):
    """Copies `depth` rows of B to rows of `width` entries; those past `columns` mean nothing."""
    comptime size = size_of[d]()
    if b_column == size:
        for k in range(depth):
            for j in range(0, width, w):
                prefetch(b + (k + 8) * b_step + j * size)
                var x = load_first[d, w](b + k * b_step + j * size, max(columns - j, 0))
                store(panel + (k * width + j) * size, x)
    elif b_step == size:
        for j in range(0, width, w):
            for k in range(0, depth, w):
                var square = Array[SIMD[d, w], w](fill=0)
                var n = depth - k
                comptime for i in range(w):
                    var column = b + min(j + i, columns - 1) * b_column
                    square[i] = load_first[d, w](column + k * size, n)
                transpose_square(square)
                comptime for i in range(w):
                    store(panel + ((k + i) * width + j) * size, square[i])
    else:
        for k in range(depth):
            for j in range(width):
                var x = load[d, 1](b + k * b_step + min(j, columns - 1) * b_column)
                store(panel + (k * width + j) * size, x)


def contract[d: DType, w: Int, mr: Int, nv: Int](
    args: Int, low: Int, high: Int, scratch: Int
) abi("C"):
    """Takes subnormals as zero on x86, where they are a hundred times slower."""
    comptime if CompilationTarget.is_x86():
        comptime flushes = 0x8040
        var mode = Address[DType.uint32](unsafe_from_address=scratch)
        llvm_intrinsic["llvm.x86.sse.stmxcsr", NoneType](mode)
        var kept = load[DType.uint32, 1](scratch)
        store(scratch, kept | flushes)
        llvm_intrinsic["llvm.x86.sse.ldmxcsr", NoneType](mode)
        multiply[d, w, mr, nv](args, low, high, scratch)
        store(scratch, kept)
        llvm_intrinsic["llvm.x86.sse.ldmxcsr", NoneType](mode)
    else:
        multiply[d, w, mr, nv](args, low, high, scratch)


@inline(.never)
def multiply[d: DType, w: Int, mr: Int, nv: Int](args: Int, low: Int, high: Int, scratch: Int):
    comptime size = size_of[d]()
    comptime nr = nv * w
    var (m, n, k) = (word(args, 3), word(args, 4), word(args, 5))
    var (a_row, a_step) = (word(args, 6), word(args, 7))
    var (b_step, b_column, c_row) = (word(args, 8), word(args, 9), word(args, 10))
    var (inner_batch, splits, c_split) = (word(args, 11), word(args, 18), word(args, 19))
    var (m_blocks, n_blocks) = (word(args, 20), word(args, 21))
    var (packs_a, packs_b) = (word(args, 22) != 0, word(args, 23) != 0)
    var block_rows = ceildiv(m, m_blocks * mr) * mr
    var block_columns = ceildiv(n, n_blocks * nr) * nr
    var span = ceildiv(k, splits)
    var (panel, strips) = (scratch, scratch + PANEL_BYTES)
    for task in range(low, high):
        var (rest, n_block) = divmod(task, n_blocks)
        var (part, m_block) = divmod(rest, m_blocks)
        var (batch, split) = divmod(part, splits)
        var (outer, inner) = divmod(batch, inner_batch)
        var a = word(args, 0) + outer * word(args, 12) + inner * word(args, 13)
        var b = word(args, 1) + outer * word(args, 14) + inner * word(args, 15)
        var c = word(args, 2) + outer * word(args, 16) + inner * word(args, 17) + split * c_split
        var (i0, j0, k0) = (m_block * block_rows, n_block * block_columns, split * span)
        var (i1, j1) = (min(i0 + block_rows, m), min(j0 + block_columns, n))
        var length = max(min(span, k - k0), 0)
        var passes = max(ceildiv(length, DEPTH), 1)
        var stride = ceildiv(length, passes)
        for p in range(passes):
            var (start, depth) = (k0 + p * stride, min(stride, length - p * stride))
            if packs_a:
                for step in range(depth):
                    var (source, to) = (a + (start + step) * a_step, strips + step * 8 * size)
                    for i in range(i0, i1, mr):
                        prefetch(source + i * size + 4 * a_step)
                        store(to, load_first[d, 8](source + i * size, i1 - i))
                        to += (DEPTH + 2) * 8 * size
            for j in range(j0, j1, nr):
                var columns = min(nr, j1 - j)
                var (right, right_step) = (b + start * b_step + j * b_column, b_step)
                var straddles = (right | b_step) % (w * size) != 0 and i1 - i0 > 4 * mr
                if packs_b or columns < nr or straddles:
                    pack[d, w](right, b_step, b_column, depth, columns, panel, nr)
                    (right, right_step) = (panel, nr * size)
                var left = strips if packs_a else a + i0 * a_row + start * a_step
                # Short rows of A are used up too soon to hide the wait for the next ones.
                var fetches = j == j0 and not packs_a and a_row == depth * size and depth <= 64
                for i in range(i0, i1, mr):
                    if fetches:
                        for offset in range(2 * mr * a_row, 3 * mr * a_row, 64):
                            prefetch(left + offset)
                    tile[d, w, mr, nv](
                        left, size if packs_a else a_row, 8 * size if packs_a else a_step,
                        right, right_step, c + i * c_row + j * size, c_row,
                        min(mr, i1 - i), columns, depth, p > 0,
                    )
                    left += (DEPTH + 2) * 8 * size if packs_a else mr * a_row
