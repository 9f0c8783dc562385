"""Stands in for the C library on a GPU, where the formulas need it for their rare arguments."""

from std.math import copysign, floor, fma
from std.memory import bitcast
from std.sys import llvm_intrinsic
from std.utils.numerics import inf, nan

from .maths import PI, log, taylor

comptime INF = inf[DType.float64]()
comptime NAN = nan[DType.float64]()
# The bits of 2 / pi, of which the first word is the whole part.
comptime TWO_OVER_PI = SIMD[DType.uint64, 32](
    0x0000000000000000, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041,
    0xFE5163ABDEBBC561, 0xB7246E3A424DD2E0, 0x06492EEA09D1921C, 0xFE1DEB1CB129A73E,
    0xE88235F52EBB4484, 0xE99C7026B45F7E41, 0x3991D639835339F4, 0x9C845F8BBDF9283B,
    0x1FF897FFDE05980F, 0xEF2F118B5A0A6D1F, 0x6D367ECF27CB09B7, 0x4F463F669E5FEA2D,
    0x7527BAC7EBE5F17B, 0x3D0739F78A5292EA, 0x6BFB5FB11F8D5D08, 0x56033046FC7B6BAB,
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
)


@inline(.always)
def sqrt[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    """Mojo's own is the hardware's approximation."""
    return llvm_intrinsic["llvm.sqrt", SIMD[d, w], has_side_effect=False](x)


def window(start: Int) -> UInt128:
    """The 64 bits of 2 / pi from bit `start` of the table."""
    var (table, shift) = (TWO_OVER_PI, UInt64(start & 63))
    var (high, low) = (table[start >> 6], table[(start >> 6) + 1])
    return ((high << shift) | (low >> 1 >> (63 - shift))).cast[DType.uint128]()


def turned_sine(x: Float64, quarters: Int) -> Float64:
    """The sine of x plus some quarter turns, by Payne and Hanek's reduction.

    With |x| = m 2^e, the leading bits of 2 / pi only add whole turns to m 2^e 2 / pi. So m times
    the 192 bits after them gives the quadrant in two bits, and the rest of the angle in 126.
    """
    if not abs(x) < INF:
        return NAN
    var (t, quadrant) = (abs(x), quarters)
    if t > PI / 4:
        var bits = bitcast[DType.uint64, 1](t)
        var m = ((bits & ((1 << 52) - 1)) | (1 << 52)).cast[DType.uint128]()
        var start = Int(bits >> 52) - 1075 + 62
        var turns = (m * window(start) << 64) + m * window(start + 64)
        turns += m * window(start + 128) >> 64
        var is_past_half = (turns >> 125) & 1 == 1
        quadrant += Int((turns >> 126).cast[DType.uint64]()) + Int(is_past_half)
        var rest = ~(turns << 2) if is_past_half else turns << 2
        var high = (rest >> 64).cast[DType.uint64]().cast[DType.float64]()
        var low = rest.cast[DType.uint64]().cast[DType.float64]()
        t = fma(low, 1.0 / (1 << 64), high) * (PI / (1 << 65))
        t = -t if is_past_half else t
    var z = -t * t
    var y = fma(z, taylor[2, 18, 2](z), 1) if quadrant & 1 else fma(t * z, taylor[3, 17, 2](z), t)
    y = -y if quadrant & 2 else y
    return y if quarters else y * copysign(Float64(1), x)


def fmod(x: Float64, y: Float64) -> Float64:
    """Long division, in which each subtraction is exact."""
    var (rest, unit) = (abs(x), abs(y))
    if not (rest < INF and unit > 0):
        return NAN
    var step = unit
    while step * 2 <= rest:
        step *= 2
    while rest >= unit:
        rest = rest - step if rest >= step else rest
        step /= 2
    return copysign(rest, x)


def lgamma(x: Float64) -> Float64:
    """For x below zero, to the digits of a float32: a reflection, a shift, and Stirling's series."""
    if not abs(x) < INF or floor(x) == x:
        return abs(x) + INF
    var (z, product) = (abs(x), Float64(1))
    while z < 12:
        product *= z
        z += 1
    var u = 1 / (z * z)
    var series = 1.0 / 12 + u * (-1.0 / 360 + u * (1.0 / 1260 + u * (-1.0 / 1680 + u / 1188)))
    var y = (z - 0.5) * log(z) - z + 0.9189385332046728 + series / z - log(product)
    return log(PI / abs(x * turned_sine(PI * (x - floor(x + 0.5)), 0))) - y


def call[name: StaticString](x: Float64) -> Float64:
    comptime if name == "sin":
        return turned_sine(x, 0)
    elif name == "cos":
        return turned_sine(x, 1)
    elif name == "tan":
        return turned_sine(x, 0) / turned_sine(x, 1)
    else:
        comptime assert name == "lgamma", "a GPU has no such function"
        return lgamma(x)


def call[name: StaticString](x: Float64, y: Float64) -> Float64:
    comptime assert name == "fmod", "a GPU has no such function"
    return fmod(x, y)
