"""Stands in for the C library on a GPU.

`pow`, `erfc` and `lgamma` have the digits that float32 needs, and the rest those of float64.
"""

from std.math import copysign, floor, fma
from std.memory import bitcast
from std.sys import llvm_intrinsic
from std.utils.numerics import inf, nan

from .maths import PI, exp, expm1, log, log1p, taylor

comptime INF = inf[DType.float64]()
comptime NAN = nan[DType.float64]()
comptime LN2 = 0.6931471805599453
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


def atan2(y: Float64, x: Float64) -> Float64:
    if x != x or y != y:
        return NAN
    var (rise, run) = (abs(y), abs(x))
    var t = rise / run if rise < run else run / rise
    if rise == run:
        t = 1 if rise > 0 else 0
    var angle = Float64(0)
    if t > 0.41421356237309503:  # tan(pi / 8)
        (t, angle) = ((t - 1) / (t + 1), Float64(PI / 4))
    var series = Float64(0)
    comptime for k in range(43, 1, -2):
        series = (series + 1 / Float64(k)) * (-t * t)
    angle += fma(t, series, t)
    angle = PI / 2 - angle if rise > run else angle
    return copysign(PI - angle if copysign(Float64(1), x) < 0 else angle, y)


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


def pow(x: Float64, y: Float64) -> Float64:
    if y == 0 or x == 1 or (x == -1 and abs(y) == INF):
        return 1
    if -INF < x < 0 and floor(y) != y:
        return NAN
    var size = exp(y * log(abs(x)))
    return copysign(size, x) if y - 2 * floor(y / 2) == 1 else size


def erfc(x: Float64) -> Float64:
    var (size, density) = (abs(x), exp(-x * x) * 0.5641895835477563)
    if size < 2:
        var (term, total) = (x, x)
        for k in range(3, 70, 2):
            term *= 2 * x * x / Float64(k)
            total += term
        return 1 - 2 * density * total
    var fraction = size  # Laplace's continued one
    for k in range(40, 0, -1):
        fraction = size + Float64(k) / (2 * fraction)
    return 2 - density / fraction if x < 0 else density / fraction


def lgamma(x: Float64) -> Float64:
    """Stirling's series, after a shift to 12 or beyond, and the reflection formula below zero."""
    if abs(x) == INF or (x <= 0 and floor(x) == x):
        return INF
    if x == 1 or x == 2:
        return 0
    var (z, product) = (abs(x), Float64(1))
    while z < 12:
        product *= z
        z += 1
    var u = 1 / (z * z)
    var series = 1.0 / 12 + u * (-1.0 / 360 + u * (1.0 / 1260 + u * (-1.0 / 1680 + u / 1188)))
    var y = (z - 0.5) * log(z) - z + 0.9189385332046728 + series / z - log(product)
    return y if x > 0 else log(PI / abs(x * turned_sine(PI * (x - floor(x + 0.5)), 0))) - y


def call[name: StaticString](x: Float64) -> Float64:
    var size = abs(x)
    comptime if name == "sin":
        return turned_sine(x, 0)
    elif name == "cos":
        return turned_sine(x, 1)
    elif name == "tan":
        return turned_sine(x, 0) / turned_sine(x, 1)
    elif name == "asin":
        return atan2(x, sqrt((1 - x) * (1 + x)))
    elif name == "acos":
        return atan2(sqrt((1 - x) * (1 + x)), x)
    elif name == "sinh":
        var (e, root) = (expm1(size), exp(size / 2))
        return copysign(root / 2 * root if size > 700 else (e + e / (e + 1)) / 2, x)
    elif name == "cosh":
        var (e, root) = (exp(size), exp(size / 2))
        return root / 2 * root if size > 700 else (e + 1 / e) / 2
    elif name == "asinh":
        var y = log1p(size + x * x / (1 + sqrt(1 + x * x)))
        return copysign(log(size) + LN2 if size > 1e9 else y, x)
    elif name == "acosh":
        var y = log1p(x - 1 + sqrt((x - 1) * (x + 1))) if x >= 1 else NAN
        return log(x) + LN2 if x > 1e9 else y
    elif name == "atanh":
        return copysign(log1p(2 * size / (1 - size)) / 2, x)
    elif name == "erfc":
        return erfc(x)
    elif name == "lgamma":
        return lgamma(x)
    else:
        comptime assert name == "tgamma", "a GPU has no such function"
        return exp(lgamma(x))  # only polygamma asks, for a factorial


def call[name: StaticString](x: Float64, y: Float64) -> Float64:
    comptime if name == "atan2":
        return atan2(x, y)
    elif name == "fmod":
        return fmod(x, y)
    else:
        comptime assert name == "pow", "a GPU has no such function"
        return pow(x, y)
