"""The circular and hyperbolic functions and their inverses. `tanh` is in `maths.mojo`."""

from std.math import copysign, fma
from std.memory import bitcast
from std.utils.numerics import nan

from .c_library import sqrt
from .maths import (
    PI, Signed, libm, log1p, polynomial, rounded, scaled, single, split_exp, taylor,
)

comptime LN2 = 0.6931471805599453
comptime HUGE = 1e17  # beyond this, x ± 1 is x, and soon x² does not fit


@inline(.always)
def sine[name: StaticString, d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    """The function of that name: sin, cos or tan."""
    comptime magic = SIMD[DType.float64, w](3 << 51)
    var wide = x.cast[DType.float64]()
    var shifted = fma(wide, 2 / PI, magic)
    var k = shifted - magic
    var r = fma(k, -6.123233995736766e-17, fma(k, -1.5707963267948966, wide))
    var t = fma(k, 1.4973849048591698e-33, r).cast[d]()
    var z = -t * t
    comptime order = 10 if single[d] else 18
    var odd = fma(t * z, taylor[3, order - 1, 2](z), t)
    var even = fma(z, taylor[2, order, 2](z), 1)
    var quadrant = bitcast[DType.int64, w](shifted).cast[DType.int32]() + Int32(Int(name == "cos"))
    var y = (quadrant & 1).eq(0).select(odd, even)
    comptime if name == "tan":
        y /= (quadrant & 1).eq(0).select(even, -odd)
    else:
        y = (quadrant & 2).eq(0).select(y, -y)
    var large = abs(x).gt(1e6)
    if large.reduce_or():
        y = large.select(libm[name](x), y)
    return y if name == "cos" else x.eq(0).select(x, y)


@inline(.always)
def atan_series[d: DType, w: SIMDLength](z: SIMD[d, w]) -> SIMD[d, w]:
    """(atan(t) - t) / t³, for z = t² up to 1."""
    comptime if single[d]:
        return polynomial[
            -0.00238699732, 0.0135077714, -0.035871539, 0.0625016944, -0.0865688043, 0.110337641,
            -0.142785687, 0.199997393, -0.333333317,
        ](z)
    else:
        return polynomial[
            1.806195461861215e-05, -0.00019996189377901382, 0.0010496035084968515,
            -0.0034958859739163094, 0.008368931178450162, -0.015535152475414177,
            0.023696731580048622, -0.031277189066996385, 0.03749486812535247, -0.04260356632601652,
            0.04737749579527779, -0.052579733342841106, 0.05881506877793656, -0.06666564699289104,
            0.07692298971033217, -0.09090908590891934, 0.11111111093490827, -0.14285714285384132,
            0.1999999999999753, -0.3333333333333333,
        ](z)


@inline(.always)
def atan2[d: DType, w: SIMDLength](y: SIMD[d, w], x: SIMD[d, w]) -> SIMD[d, w]:
    comptime F = SIMD[d, w]
    var is_steep = abs(y).gt(abs(x))
    var t = is_steep.select(abs(x), abs(y)) / is_steep.select(abs(y), abs(x))
    t = abs(x).eq(abs(y)).select(x.eq(0).select(F(0), F(1)), t)  # two zeros, or two infinities
    var z = rounded(t * t)
    var angle = fma(t * z, atan_series(z), t)
    var is_behind = bitcast[Signed[d], w](x).lt(0)
    var start = is_steep.select(F(PI / 2), is_behind.select(F(PI), F(0)))
    return copysign(start + (is_steep ^ is_behind).select(-angle, angle), y)


@inline(.always)
def asin[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    return atan2(x, sqrt(fma(-x, x, 1)))


@inline(.always)
def acos[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    return atan2(sqrt(fma(-x, x, 1)), x)


@inline(.always)
def half_exp[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    """exp(|x|) / 2, which fits for a while after exp(|x|) does not."""
    comptime limit = SIMD[d, w](90 if single[d] else 711)
    var n = SIMD[Signed[d], w](0)
    var p = split_exp(abs(x).gt(limit).select(limit, abs(x)), n)
    return scaled(p + 1, n - 1)


@inline(.always)
def sinh[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var (half, z) = (half_exp(x), rounded(x * x))
    var series = fma(x * z, taylor[3, 11 if single[d] else 19, 2](z), x)
    return z.lt(1).select(series, copysign(half - 0.25 / half, x))


@inline(.always)
def cosh[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var half = half_exp(x)
    var y = half + 0.25 / half
    return y.lt(1).select(SIMD[d, w](1), y)


@inline(.always)
def asinh[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var (size, is_huge) = (abs(x), abs(x).gt(HUGE))
    var y = log1p(is_huge.select(size, fma(size, size / (1 + sqrt(fma(x, x, 1))), size)))
    return copysign(is_huge.select(y + LN2, y), x)


@inline(.always)
def acosh[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var (t, is_huge) = (x - 1, x.gt(HUGE))
    var y = log1p(is_huge.select(t, t + sqrt(fma(t, t, t + t))))
    return x.lt(1).select(SIMD[d, w](nan[d]()), is_huge.select(y + LN2, y))


@inline(.always)
def atanh[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var size = abs(x)
    return copysign(log1p((size + size) / (1 - size)) * 0.5, x)
