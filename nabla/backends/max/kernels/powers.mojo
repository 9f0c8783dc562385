"""`pow`, with the C library's answers at zeros, infinities and negative numbers."""

from std.math import copysign, floor, fma
from std.utils.numerics import inf, nan

from .maths import (
    LN2_HIGH, LN2_LOW, exp, log, maximum, minimum, rounded, saturate, scaled, single, split_log,
    taylor,
)

comptime Wide[w: SIMDLength] = SIMD[DType.float64, w]
comptime INFINITY = inf[DType.float64]()


@inline(.always)
def exact_sum[w: SIMDLength](large: Wide[w], small: Wide[w], mut lost: Wide[w]) -> Wide[w]:
    """Adds what the sum's rounding drops to `lost`."""
    var total = large + small
    lost += (large - total) + small
    return total


@inline(.always)
def wide_power[w: SIMDLength](x: Wide[w], y: Wide[w]) -> Wide[w]:
    """exp(y log x), with each step held as two numbers, so that 10 ** 15 is exact."""
    comptime F = Wide[w]
    var k = F(0)
    var f = split_log(x, k)
    # log(1 + f) = 2 s + 2 s³ / 3 + ..., of which the first two terms need their low parts.
    var divisor_low = F(0)
    var divisor = exact_sum(F(2), f, divisor_low)
    var s = f / divisor
    var s_low = fma(-s, divisor_low, fma(-s, divisor, f)) / divisor
    var square = rounded(s * s)
    var cube = rounded(square * s)
    var cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube))
    var third = rounded(cube * (2.0 / 3))
    var third_low = fma(cube, 3.700743415417188e-17, fma(cube, 2.0 / 3, -third))
    third_low = fma(cube_low, 2.0 / 3, third_low)
    var series = F(2.0 / 25)
    comptime for i in range(23, 3, -2):
        series = fma(series, square, F(2) / F(i))
    var low = fma(series, cube * square, fma(2 * s_low, fma(square, square, square) + 1, third_low))
    var high = exact_sum(exact_sum(rounded(k * LN2_HIGH), s + s, low), third, low)
    high = exact_sum(high, rounded(k * LN2_LOW), low)
    var rest = F(0)
    high = exact_sum(high, low, rest)
    high = (x.gt(0) & x.lt(INFINITY)).select(high, x.eq(0).select(F(-INFINITY), x))

    var z = rounded(y * high)
    var z_low = abs(z).lt(746).select(fma(y, rest, fma(y, high, -z)), F(0))
    z = minimum(maximum(z, -746), 746)
    var turns = round(z * 1.4426950408889634)
    var lost = F(0)
    var r = exact_sum(fma(turns, -LN2_HIGH, z), fma(turns, -LN2_LOW, z_low), lost)
    lost = fma(r * r, taylor[2, 14, 1](r), fma(lost, r, lost))
    var mantissa = exact_sum(F(1), r, lost)
    return scaled(mantissa + lost, saturate[DType.int32](turns).cast[DType.int64]())


@inline(.always)
def power[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    comptime F = SIMD[d, w]
    var (size, exponent) = (abs(x).cast[DType.float64](), y.cast[DType.float64]())
    var z: F
    comptime if single[d]:
        z = rounded(exp(exponent * log(size)).cast[d]())
    else:
        z = wide_power(size, exponent).cast[d]()
    var is_whole = floor(y).eq(y)
    z = abs(x).eq(1).select(F(1), z)
    z = (is_whole & ~floor(y * 0.5).eq(y * 0.5)).select(copysign(z, x), z)
    z = (x.lt(0) & x.gt(-inf[d]()) & ~is_whole).select(F(nan[d]()), z)
    return y.eq(0).select(F(1), z)
