"""C = A B for batches of matrices with any strides, one block of C per task.

A tile of `mr` rows by `nv` vectors stays in registers. It loads vectors of B, which is first packed
into a panel unless it already is one. It broadcasts scalars of A, whose entry (i, k) lies at
`rows[i] + steps[k]`, by two tables of offsets. So A's rows and its depth may each span several
axes, and a convolution reads its patches where they lie in the image. C's rows have a table too.

Each entry is summed in an order that depends on the shapes alone. All strides are in bytes.
`cpu/products.py` writes the arguments.
"""

from std.collections import Array
from std.math import ceildiv, fma
from std.sys import CompilationTarget, llvm_intrinsic, size_of

from .maths import maximum, rounded
from .memory import (
    Address, load, load_first, prefetch, ramp, splat, store, store_first, word,
)

comptime DEPTH = 256
comptime FLUSHES = 0x8040  # takes subnormals as zero, since they are a hundred times slower
comptime AXES = 8 * 32  # where the arguments of `tabulate` start
comptime PAGE = 4096
comptime MOST_ROWS = 2048  # in a block
# The scratch holds four tables, a panel of B with room for a last square to overhang, and then
# strips of A.
comptime STEPS_BYTES = (DEPTH + 16) * 8
comptime ROWS_BYTES = (MOST_ROWS + 16) * 8
comptime PANEL_BYTES = (DEPTH + 16) * 256


@inline(.always)
def tile[d: DType, w: Int, mr: Int, nv: Int](
    a: Int, a_rows: Int, steps: Int, b: Int, b_step: Int, c: Int, c_rows: Int,
    rows: Int, columns: Int, depth: Int, adds: Bool,
):
    """The rows of C are updated one after another, since they may overlap."""
    comptime size = size_of[d]()
    comptime bytes = w * size
    var sums = Array[SIMD[d, w], mr * nv](fill=0)
    var starts = Array[Int, mr](fill=0)
    comptime for i in range(mr):
        starts[i] = a + word(a_rows, min(i, rows - 1))
        comptime for j in range(0, nv * bytes, 64):
            prefetch(c + word(c_rows, i) + j)
    var row = b
    for k in range(depth):
        var offset = word(steps, k)
        var vectors = Array[SIMD[d, w], nv](fill=0)
        comptime for j in range(nv):
            vectors[j] = load[d, w](row + j * bytes)
        comptime for i in range(mr):
            var scalar = splat[d, w](starts[i] + offset)
            comptime for j in range(nv):
                sums[i * nv + j] = fma(scalar, vectors[j], sums[i * nv + j])
        row += b_step
    if rows == mr and columns == nv * w:
        comptime for i in range(mr):
            var to = c + word(c_rows, i)
            if adds:
                comptime for j in range(nv):
                    sums[i * nv + j] += load[d, w](to + j * bytes)
            comptime for j in range(nv):
                store(to + j * bytes, sums[i * nv + j])
        return
    comptime for i in range(mr):
        if i < rows:
            var to = c + word(c_rows, i)
            comptime for j in range(nv):
                if columns > j * w:
                    if adds:
                        sums[i * nv + j] += load_first[d, w](to + j * bytes, columns - j * w)
                    store_first(to + j * bytes, sums[i * nv + j], columns - j * w)


@inline(.never)
def tabulate(table: Int, axes: Int, low: Int, high: Int):
    """Writes the offsets of entries `low` to `high`, and up to 7 more that mean nothing.

    `axes` holds their number, and then each one's size and stride, from the innermost out.
    """
    var (length, stride) = (word(axes, 1), word(axes, 2))
    var i = low
    while i < high:
        var (start, left) = (i * stride, high - i)
        if word(axes) > 1:
            var (rest, along) = divmod(i, length)
            (start, left) = (along * stride, min(left, length - along))
            for axis in range(1, word(axes)):
                var (above, index) = divmod(rest, word(axes, 2 * axis + 1))
                (start, rest) = (start + index * word(axes, 2 * axis + 2), above)
        for j in range(0, left, 8):
            store(table + 8 * (i - low + j), ramp[DType.int64, 8](start + j * stride, stride))
        i += left


@inline(.always)
def after(axes: Int) -> Int:
    return axes + 8 + 16 * word(axes)


@inline(.always)
def quotient(x: Int, y: Int) -> Tuple[Int, Int]:
    """A division costs as much as a small product, which has only task 0."""
    return (0, x) if x < y else divmod(x, y)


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


@inline(.always)
def set_mode(scratch: Int, keep: UInt32, add: UInt32) -> UInt32:
    """Changes x86's floating-point mode, and returns the old one."""
    comptime if CompilationTarget.is_x86():
        var mode = Address[DType.uint32](unsafe_from_address=scratch)
        llvm_intrinsic["llvm.x86.sse.stmxcsr", NoneType](mode)
        var old = load[DType.uint32, 1](scratch)
        store(scratch, old & keep | add)
        llvm_intrinsic["llvm.x86.sse.ldmxcsr", NoneType](mode)
        return old
    else:
        return 0


def contract[d: DType, w: Int, mr: Int, nv: Int](
    args: Int, low: Int, high: Int, scratch: Int
) abi("C"):
    var old = set_mode(scratch, UInt32.MAX, FLUSHES)
    multiply[d, w, mr, nv](args, low, high, scratch, old)
    _ = set_mode(scratch, 0, old)


def dots[d: DType, w: Int, columns: Int](args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    var old = set_mode(scratch, UInt32.MAX, FLUSHES)
    multiply_along[d, w, columns](args, low, high, scratch)
    _ = set_mode(scratch, 0, old)


struct Block:
    """A task's matrices, its rows from `i0` on, its columns and its share of the sum."""

    var a: Int
    var b: Int
    var c: Int
    var i0: Int
    var rows: Int
    var j0: Int
    var j1: Int
    var k0: Int
    var k1: Int

    @inline(.always)
    def __init__(out self, args: Int, task: Int):
        var (rest, n_block) = quotient(task, word(args, 21))
        var (part, m_block) = quotient(rest, word(args, 20))
        var (batch, split) = quotient(part, word(args, 16))
        var (outer, inner) = quotient(batch, word(args, 9))
        self.a = word(args, 0) + outer * word(args, 10) + inner * word(args, 11)
        self.b = word(args, 1) + outer * word(args, 12) + inner * word(args, 13)
        self.c = word(args, 2) + outer * word(args, 14) + inner * word(args, 15)
        self.c += split * word(args, 17)
        self.i0 = m_block * word(args, 18)
        self.rows = min(word(args, 18), word(args, 3) - self.i0)
        self.j0 = n_block * word(args, 19)
        self.j1 = min(self.j0 + word(args, 19), word(args, 4))
        self.k0 = split * word(args, 22)
        self.k1 = min(self.k0 + word(args, 22), word(args, 5))


@inline(.never)
def multiply_along[d: DType, w: Int, nc: Int](args: Int, low: Int, high: Int, scratch: Int):
    """For a skinny product whose operands both run along the sum, as in `x @ w.T` for a few rows.

    Vectors run along the sum too, so nothing is packed, and a tile's totals are folded at the end.
    """
    comptime size = size_of[d]()
    var (b_column, a_axes) = (word(args, 7), args + AXES)
    var (a_rows, c_rows) = (scratch + 512, scratch + 512 + ROWS_BYTES)
    for task in range(low, high):
        var t = Block(args, task)
        tabulate(a_rows, a_axes, t.i0, t.i0 + t.rows)
        tabulate(c_rows, after(a_axes), t.i0, t.i0 + t.rows)
        for i0 in range(0, t.rows, 4):
            var left = Array[Int, 4](fill=0)
            comptime for i in range(4):
                left[i] = t.a + word(a_rows, min(i0 + i, t.rows - 1))
            for j0 in range(t.j0, t.j1, nc):
                var right = Array[Int, nc](fill=0)
                comptime for j in range(nc):
                    right[j] = t.b + min(j0 + j, t.j1 - 1) * b_column
                var sums = Array[SIMD[d, w], 4 * nc](fill=0)
                for k in range(t.k0, t.k1, w):
                    var vectors = Array[SIMD[d, w], nc](fill=0)
                    var rows = Array[SIMD[d, w], 4](fill=0)
                    comptime for j in range(nc):
                        vectors[j] = load_first[d, w](right[j] + k * size, t.k1 - k)
                    comptime for i in range(4):
                        rows[i] = load_first[d, w](left[i] + k * size, t.k1 - k)
                    comptime for i in range(4 * nc):
                        sums[i] = fma(rows[i // nc], vectors[i % nc], sums[i])
                # Each stage adds neighbouring lanes, and so packs two vectors into one.
                comptime for stage in range(4):
                    comptime if 1 << stage < w:
                        comptime for i in range(2 * nc >> stage):
                            var halves = sums[2 * i].join(sums[2 * i + 1]).deinterleave()
                            sums[i] = rebind[SIMD[d, w]](halves[0] + halves[1])
                comptime for i in range(4 * nc // w):
                    store(scratch + i * w * size, sums[i])
                for i in range(min(4, t.rows - i0)):
                    var to = t.c + word(c_rows, i0 + i) + j0 * size
                    store_first(to, load[d, nc](scratch + i * nc * size), t.j1 - j0)


@inline(.never)
def finish[d: DType, w: Int](args: Int, c: Int, addend: Int, c_rows: Int, rows: Int, columns: Int):
    """Applies the `Tail` of cpu/tails.py to a panel of C. The addend is like C, or one row."""
    comptime size = size_of[d]()
    var scale = splat[d, w](word(args, 28))
    var (is_whole, rectifies) = (word(args, 29), word(args, 31) != 0)
    if word(args, 30):
        scale = -scale
    for i in range(rows):
        var (to, source) = (c + word(c_rows, i), addend + is_whole * word(c_rows, i))
        for j in range(0, columns, w):
            var x = rounded(scale * load_first[d, w](to + j * size, columns - j))
            x += load_first[d, w](source + j * size, columns - j)
            store_first(to + j * size, maximum(x, SIMD[d, w](0)) if rectifies else x, columns - j)


@inline(.never)
def multiply[d: DType, w: Int, mr: Int, nv: Int](
    args: Int, low: Int, high: Int, scratch: Int, mode: UInt32
):
    comptime size = size_of[d]()
    comptime nr = nv * w
    comptime strip_bytes = (DEPTH + 2) * 8 * size
    var (b_step, b_column, b_panel) = (word(args, 6), word(args, 7), word(args, 8))
    var stride = word(args, 23)
    var (packs_a, packs_b, adds) = (word(args, 24) != 0, word(args, 25) != 0, word(args, 26) != 0)
    var a_axes = args + AXES
    var (c_axes, step_axes) = (after(a_axes), after(after(a_axes)))
    var (steps, strip_steps) = (scratch, scratch + STEPS_BYTES)
    var (a_rows, c_rows) = (scratch + 2 * STEPS_BYTES, scratch + 2 * STEPS_BYTES + ROWS_BYTES)
    var panel = c_rows + ROWS_BYTES
    var strips = panel + PANEL_BYTES
    var (a_row, a_step) = (word(a_axes, 2), word(step_axes, 2))
    if packs_a:
        for j in range(0, DEPTH, 8):
            store(strip_steps + 8 * j, ramp[DType.int64, 8](j * 8 * size, 8 * size))
        store(strip_steps + 8 * DEPTH, ramp[DType.int64, 8](0, size))  # the rows of a strip
    for task in range(low, high):
        var t = Block(args, task)
        var (a, b, c, rows, j0, j1, k0, k1) = (t.a, t.b, t.c, t.rows, t.j0, t.j1, t.k0, t.k1)
        tabulate(a_rows, a_axes, t.i0, t.i0 + rows)
        tabulate(c_rows, c_axes, t.i0, t.i0 + rows)
        var start = k0
        while start < max(k1, k0 + 1):  # an empty sum still writes its zeros
            var depth = max(min(stride, k1 - start), 0)
            tabulate(steps, step_axes, start, start + depth)
            if packs_a:
                for step in range(depth):
                    var (source, to) = (a + word(steps, step), strips + step * 8 * size)
                    for i in range(0, rows, mr):
                        var entry = source + word(a_rows, i)
                        prefetch(entry + 4 * a_step)
                        store(to, load_first[d, 8](entry, min(rows - i, mr)))
                        to += strip_bytes
            var next = b + start * b_step + j0 // nr * b_panel
            for j in range(j0, j1, nr):
                var (columns, right, right_step) = (min(nr, j1 - j), next, b_step)
                next += b_panel
                var straddles = (right | b_step) % (w * size) != 0 and rows > 4 * mr
                # Reading past B's last column does no harm within a page; the lanes are not stored.
                var end = right + max((depth - 1) * b_step, 0) + columns * size - 1
                var overruns = depth > 0 and (end ^ (end + (nr - columns) * size)) >= PAGE
                if packs_b or overruns or straddles:
                    pack[d, w](right, b_step, b_column, depth, columns, panel, nr)
                    (right, right_step) = (panel, nr * size)
                # Packing would wait for memory, so the tiles fetch the next panel's lines meanwhile.
                var (ahead, lines, line_step, line_bytes) = (next, depth, b_step, nr * size)
                if b_column != size:
                    (lines, line_step, line_bytes) = (nr, b_column, depth * size)
                if j + nr >= j1:
                    ahead = b + (start + depth) * b_step + j0 // nr * b_panel
                if not packs_b or rows <= 4 * mr or (j + nr >= j1 and start + depth >= k1):
                    lines = 0
                var share = ceildiv(lines * mr, rows) if lines else 0
                # Short rows of A are used up too soon to hide the wait for the next ones.
                var fetches = j == j0 and a_step == size and a_row == depth * size and depth <= 64
                var finishes = word(args, 27) != 0 and start + depth >= k1
                var addend = word(args, 27) + word(args, 29) * (c - word(args, 2)) + j * size
                for i in range(0, rows, mr):
                    if finishes and word(args, 29):
                        comptime for row in range(mr):
                            comptime for offset in range(0, nr * size, 64):
                                prefetch[2](addend + word(c_rows, i + row) + offset)
                    for _ in range(min(share, lines)):
                        for offset in range(0, line_bytes, 64):
                            prefetch[2](ahead + offset)
                        ahead += line_step
                    lines -= share
                    if fetches:
                        for offset in range(2 * mr * a_row, 3 * mr * a_row, 64):
                            prefetch(a + word(a_rows, i) + offset)
                    tile[d, w, mr, nv](
                        strips + i // mr * strip_bytes if packs_a else a,
                        strip_steps + 8 * DEPTH if packs_a else a_rows + 8 * i,
                        strip_steps if packs_a else steps,
                        right, right_step, c + j * size, c_rows + 8 * i,
                        min(mr, rows - i), columns, depth, adds or start > k0,
                    )
                if finishes:  # where subnormals count, as they do in any other sum
                    _ = set_mode(panel, 0, mode)
                    finish[d, w](args, c + j * size, addend, c_rows, rows, columns)
                    _ = set_mode(panel, UInt32.MAX, FLUSHES)
            start += stride
