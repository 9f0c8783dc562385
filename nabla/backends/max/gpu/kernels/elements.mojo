"""Custom ops in which a thread computes one element of the result.

Sizes are arguments, so each is compiled once however many shapes a Program gives it, where MAX
compiles its own ops again for each shape. On MAX's CPU device a loop stands in for the threads.
"""

from max.gpu import block_idx, thread_idx
from max.gpu.host import DeviceContext
from std.memory import bitcast
from std.utils.numerics import inf, max_or_inf, min_or_neg_inf

from .maths import combine
from .memory import Address

comptime Bytes = Address[DType.uint8]
comptime Sizes = SIMD[DType.int64, 8]
comptime THREADS = 256
comptime RUN = 64  # so many terms are added up before they join the total, which limits its drift


@fieldwise_init
struct Operands(TrivialRegisterPassable):
    """Up to four contiguous arrays, and whichever sizes the op needs."""

    var a: Bytes
    var b: Bytes
    var c: Bytes
    var d: Bytes
    var sizes: Sizes

    @inline(.always)
    def size(self, k: Int) -> Int:
        return Int(self.sizes[k])


comptime Element[d: DType] = def(Operands, Int) thin -> Scalar[d]


@inline(.always)
def read[d: DType](array: Bytes, i: Int) -> Scalar[d]:
    return array.unsafe_bitcast[Scalar[d]]()[unsafe_offset=i]


def thread[t: DType, element: Element[t]](
    result: Bytes, count: Int64, a: Bytes, b: Bytes, c: Bytes, d: Bytes, sizes: Sizes
):
    var i = Int(block_idx.x) * THREADS + Int(thread_idx.x)
    if i < Int(count):
        result.unsafe_bitcast[Scalar[t]]()[unsafe_offset=i] = element(Operands(a, b, c, d, sizes), i)


@inline(.never)
def launch[target: StaticString, t: DType, element: Element[t]](
    result: Bytes, count: Int, x: Operands, ctx: DeviceContext
) raises:
    comptime if target == "cpu":
        for i in range(count):
            result.unsafe_bitcast[Scalar[t]]()[unsafe_offset=i] = element(x, i)
    else:
        if count > 0:
            ctx.enqueue_function[thread[t, element]](
                result, Int64(count), x.a, x.b, x.c, x.d, x.sizes,
                grid_dim=(count + THREADS - 1) // THREADS, block_dim=THREADS,
            )


def take[d: DType](x: Operands, i: Int) -> Scalar[d]:
    """From [outer, n, inner], the rows that `m` indices name."""
    var (n, inner, m) = (x.size(0), x.size(1), x.size(2))
    var row = Int(read[DType.int64](x.b, i // inner % m))
    return read[d](x.a, (i // inner // m * n + row) * inner + i % inner)


@inline(.always)
def identity[op: StaticString, d: DType]() -> Scalar[d]:
    comptime if op == "maximum":
        return min_or_neg_inf[d]()
    elif op == "minimum":
        return max_or_inf[d]()
    else:
        return Scalar[d](1 if op == "mul" else 0)


def reduction[op: StaticString, d: DType](x: Operands, i: Int) -> Scalar[d]:
    """From [outer, n, inner] to [outer, parts, inner], where a part takes every `parts`th row."""
    var (n, inner, parts) = (x.size(0), x.size(1), x.size(2))
    var (k, start) = (i // inner % parts, i // inner // parts * n * inner + i % inner)
    var total = identity[op, d]()
    while k < n:
        var (run, end) = (identity[op, d](), min(k + RUN * parts, n))
        while k < end:
            run = combine[op](run, read[d](x.a, start + k * inner))
            k += parts
        total = combine[op](total, run)
    return total


def product[d: DType](x: Operands, i: Int) -> Scalar[d]:
    """[batch, m, depth] times [batch, depth, n], as [batch, parts, m, n]; see `reduction`.

    Two more sizes say whether each operand has its last two axes the other way round.
    """
    var (m, n, depth, parts) = (x.size(0), x.size(1), x.size(2), x.size(3))
    var (column, row, k, batch) = (i % n, i // n % m, i // n // m % parts, i // n // m // parts)
    var (a, a_step) = (row, m) if x.size(4) else (row * depth, 1)
    var (b, b_step) = (column * depth, 1) if x.size(5) else (column, n)
    (a, b) = (a + batch * m * depth, b + batch * depth * n)
    var total = Scalar[d](0)
    while k < depth:
        var (run, end) = (Scalar[d](0), min(k + RUN * parts, depth))
        while k < end:
            run += read[d](x.a, a + k * a_step) * read[d](x.b, b + k * b_step)
            k += parts
        total += run
    return total


def halves(x: Operands, i: Int) -> Float32:
    """From [outer, n] to [outer, 3, n]: numbers' leading 11 bits twice, and their remainders.

    The second size says which of the first two places the remainders take.
    """
    var (n, low_place) = (x.size(0), x.size(1))
    var value = read[DType.float32](x.a, i // n // 3 * n + i % n)
    var high = bitcast[DType.float32, 1]((bitcast[DType.uint32, 1](value) + 0x1000) & 0xFFFFE000)
    return value - high if i // n % 3 == low_place else high


def mended(x: Operands, i: Int) -> Float32:
    """The third array, a product of `halves`, where it is finite, and elsewhere `product`.

    An infinity has no remainder, and the parts of a term that overflows can have opposite signs.
    """
    var value = read[DType.float32](x.c, i)
    return value if abs(value) < inf[DType.float32]() else product[DType.float32](x, i)


def windows[d: DType](x: Operands, i: Int) -> Scalar[d]:
    """From [outer, length, inner] to [outer, count, size, inner], with a stride and a dilation."""
    var (length, count, size, inner) = (x.size(0), x.size(1), x.size(2), x.size(3))
    var (tap, window, outer) = (i // inner % size, i // inner // size % count, i // inner // size // count)
    return read[d](x.a, (outer * length + window * x.size(4) + tap * x.size(5)) * inner + i % inner)


def overlap_add[d: DType](x: Operands, i: Int) -> Scalar[d]:
    """The transpose of `windows`, with the same sizes."""
    var (length, count, size, inner) = (x.size(0), x.size(1), x.size(2), x.size(3))
    var total = Scalar[d](0)
    for tap in range(size):
        var start = i // inner % length - tap * x.size(5)
        var window = start // x.size(4)
        if start % x.size(4) == 0 and 0 <= window < count:
            total += read[d](x.a, ((i // inner // length * count + window) * size + tap) * inner + i % inner)
    return total
