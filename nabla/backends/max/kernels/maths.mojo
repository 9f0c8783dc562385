"""Elementwise functions with NumPy's answers, accurate to a few units in the last place.

Mojo's own `exp`, `log` and `tanh` are short of digits in float64 and clamp their range. A product
that may meet a sum is `rounded` or in an `fma`, so that its bits do not depend on the code around it.
Coefficients that are not Taylor's interpolate the function at Chebyshev's nodes.
"""

from std.math import copysign, floor, fma
from std.memory import bitcast
from std.sys import llvm_intrinsic, size_of
from std.utils.numerics import inf, nan

from .c_library import call
from .memory import Mask

comptime PI = 3.141592653589793
comptime LN2_HIGH = 0.693145751953125
comptime LN2_LOW = 1.42860682030941723212e-6
comptime single[d: DType] = d == DType.float32
comptime Signed[d: DType] = DType.int32 if single[d] else DType.int64
comptime MANTISSA[d: DType] = 23 if single[d] else 52
comptime BIAS[d: DType] = 127 if single[d] else 1023


@inline(.always)
def is_nan[d: DType, w: SIMDLength](x: SIMD[d, w]) -> Mask[w]:
    return ~x.eq(x)


@inline(.always)
def maximum[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    return (x.gt(y) | is_nan(x)).select(x, y)


@inline(.always)
def minimum[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    return (x.lt(y) | is_nan(x)).select(x, y)


@inline(.always)
def add[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    return x + y


@inline(.always)
def mul[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    return x * y


@inline(.always)
def rounded[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    """Keeps a product out of a fused multiply-add, or `x * y - max(x * y)` could be far from 0."""
    comptime if d.is_floating_point():
        return llvm_intrinsic["llvm.arithmetic.fence", SIMD[d, w], has_side_effect=False](x)
    else:
        return x


@inline(.always)
def combine[op: StaticString, d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    comptime if op == "add":
        return x + y
    elif op == "mul":
        return x * y
    elif op == "maximum":
        return maximum(x, y)
    elif op == "minimum":
        return minimum(x, y)
    else:
        return y


@inline(.always)
def fold[op: StaticString, d: DType, w: SIMDLength](x: SIMD[d, w]) -> Scalar[d]:
    comptime if w == 1:
        return x[0]
    else:
        var halves = x.split()
        return fold[op](combine[op](halves[0], halves[1]))


@inline(.always)
def sign[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    comptime one = SIMD[d, w](1)
    return x.gt(0).select(one, x.lt(0).select(-one, x.eq(0).select(SIMD[d, w](0), x)))


@inline(.always)
def widen_bfloat16[w: SIMDLength](x: SIMD[DType.uint16, w]) -> SIMD[DType.float32, w]:
    return bitcast[DType.float32, w](x.cast[DType.uint32]() << 16)


@inline(.always)
def narrow_bfloat16[w: SIMDLength](x: SIMD[DType.float32, w]) -> SIMD[DType.uint16, w]:
    var bits = bitcast[DType.uint32, w](x)
    var nearest = is_nan(x).select(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (nearest >> 16).cast[DType.uint16]()


@inline(.always)
def widen_float16[w: SIMDLength](x: SIMD[DType.uint16, w]) -> SIMD[DType.float32, w]:
    return bitcast[DType.float16, w](x).cast[DType.float32]()


@inline(.always)
def narrow_float16[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[DType.uint16, w]:
    var near = rounded(x.cast[DType.float32]())
    comptime if not single[d]:
        # Of the two float32 values around x, the odd one rounds to the same float16 as x does.
        var (bits, back) = (bitcast[DType.uint32, w](near), near.cast[d]())
        var truncated = abs(back).gt(abs(x)).select(bits - 1, bits)
        near = bitcast[DType.float32, w]((back.eq(x) | is_nan(x)).select(bits, truncated | 1))
    return bitcast[DType.uint16, w](near.cast[DType.float16]())


@inline(.always)
def saturate[to: DType, d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[to, w]:
    """Float to integer: NaN gives zero, and a value out of range the nearer limit."""
    comptime low = SIMD[to, w].MIN
    comptime high = SIMD[to, w].MAX
    var (under, over) = (x.le(low.cast[d]()), x.ge(high.cast[d]()))
    var inside = (under | over | is_nan(x)).select(SIMD[d, w](0), x).cast[to]()
    return under.select(low, over.select(high, inside))


@inline(.never)
def libm[name: StaticString, d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var y = x
    for i in range(w):
        y[i] = call[name](x[i].cast[DType.float64]()).cast[d]()
    return y


@inline(.never)
def libm2[name: StaticString, d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    var z = x
    for i in range(w):
        var (a, b) = (x[i].cast[DType.float64](), y[i].cast[DType.float64]())
        z[i] = call[name](a, b).cast[d]()
    return z


@inline(.always)
def nextafter[u: DType, d: DType, w: SIMDLength](
    bits: SIMD[u, w], goal_bits: SIMD[u, w], x: SIMD[d, w], goal: SIMD[d, w]
) -> SIMD[u, w]:
    comptime sign_bit = ~(SIMD[u, w].MAX >> 1)
    var stepped = (x.lt(goal) ^ x.lt(0)).select(bits + 1, bits - 1)
    stepped = x.eq(0).select((goal_bits & sign_bit) | 1, stepped)
    return is_nan(x).select(bits, (x.eq(goal) | is_nan(goal)).select(goal_bits, stepped))


@inline(.always)
def fmod[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    """Exact, since a rounded quotient that has digits to spare is at most one too large."""
    var (size, unit) = (abs(x), abs(y))
    var quotient = floor(size / unit)
    var r = size.lt(unit).select(size, fma(-quotient, unit, size))
    r = copysign(r.lt(0).select(r + unit, r), x)
    var large = quotient.ge(SIMD[d, w](1 << MANTISSA[d])) & unit.gt(0)
    return large.select(libm2["fmod"](x, y), r) if large.reduce_or() else r


@inline(.always)
def rem[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    comptime zero = SIMD[d, w](0)
    comptime if d.is_floating_point():
        var r = fmod(x, y)
        return r.eq(0).select(copysign(zero, y), (r.lt(0) ^ y.lt(0)).select(r + y, r))
    else:
        return y.eq(0).select(zero, x - floor_div(x, y) * y)


@inline(.never)
def divide_each[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    return x // y


@inline(.always)
def floor_div[d: DType, w: SIMDLength](x: SIMD[d, w], y: SIMD[d, w]) -> SIMD[d, w]:
    comptime zero = SIMD[d, w](0)
    comptime if d.is_floating_point():
        var r = fmod(x, y)
        var q = (x - r) / y
        q = (~r.eq(0) & (r.lt(0) ^ y.lt(0))).select(q - 1, q)
        var whole = floor(q)
        whole = (q - whole).gt(0.5).select(whole + 1, whole)
        return y.eq(0).select(x / y, q.eq(0).select(copysign(zero, x / y), whole))
    else:
        # The processor traps on a zero divisor, and on the least integer over minus one.
        var negates = y.lt(0) & y.eq(~zero)
        var divisor = (y.eq(0) | negates).select(zero + 1, y)
        # Only floats are divided a vector at a time, and their floor is right below 2^53.
        var (top, bottom) = (x.cast[DType.float64](), divisor.cast[DType.float64]())
        var fits = size_of[d]() < 8 or abs(top).lt(1 << 53).reduce_and()
        var q = floor(top / bottom).cast[d]() if fits else divide_each(x, divisor)
        return y.eq(0).select(zero, negates.select(-x, q))


@inline(.always)
def shift_left[d: DType, w: SIMDLength](x: SIMD[d, w], n: SIMD[d, w]) -> SIMD[d, w]:
    comptime last = SIMD[d, w](8 * size_of[d]() - 1)
    return n.eq(n & last).select(x << (n & last), SIMD[d, w](0))


@inline(.always)
def shift_right[d: DType, w: SIMDLength](x: SIMD[d, w], n: SIMD[d, w]) -> SIMD[d, w]:
    comptime last = SIMD[d, w](8 * size_of[d]() - 1)
    return n.eq(n & last).select(x >> (n & last), (x >> last) >> 1)


@inline(.always)
def power_of_two[d: DType, w: SIMDLength](n: SIMD[Signed[d], w]) -> SIMD[d, w]:
    comptime I = SIMD[Signed[d], w]
    return bitcast[d, w]((n + I(BIAS[d])) << I(MANTISSA[d]))


@inline(.always)
def scaled[d: DType, w: SIMDLength](x: SIMD[d, w], n: SIMD[Signed[d], w]) -> SIMD[d, w]:
    """x 2^n, in two steps, since 2^n itself may not fit."""
    return rounded(x * power_of_two[d](n >> 1) * power_of_two[d](n - (n >> 1)))


@inline(.always)
def polynomial[d: DType, w: SIMDLength, //, *coefficients: Float64](z: SIMD[d, w]) -> SIMD[d, w]:
    """The highest power's coefficient comes first."""
    var total = SIMD[d, w](0)
    comptime for i in range(len(coefficients)):
        comptime coefficient = coefficients[i].cast[d]()
        total = fma(total, z, coefficient) if i else SIMD[d, w](coefficient)
    return total


def factorial(n: Int) -> Float64:
    var product = Float64(1)
    for i in range(2, n + 1):
        product *= Float64(i)
    return product


@inline(.always)
def taylor[low: Int, high: Int, step: Int, d: DType, w: SIMDLength](z: SIMD[d, w]) -> SIMD[d, w]:
    """The series 1/low! + z/(low + step)! + z²/(low + 2 step)! + ..., up to high!."""
    var total = SIMD[d, w](0)
    comptime for k in range(high, low - 1, -step):
        comptime coefficient = (1 / factorial(k)).cast[d]()
        total = SIMD[d, w](coefficient) if k == high else fma(total, z, coefficient)
    return total


@inline(.always)
def split_exp[d: DType, w: SIMDLength](x: SIMD[d, w], mut n: SIMD[Signed[d], w]) -> SIMD[d, w]:
    """Returns p and sets n, such that exp(x) = 2^n (1 + p)."""
    # Adding this constant leaves the nearest integer in the low bits.
    comptime magic = SIMD[d, w](3 << (MANTISSA[d] - 1))
    var shifted = fma(x, 1.4426950408889634, magic)
    var k = shifted - magic
    n = bitcast[Signed[d], w](shifted) - bitcast[Signed[d], w](magic)
    var r = fma(k, -LN2_LOW, fma(k, -LN2_HIGH, x))
    return fma(r * r, taylor[2, 7 if single[d] else 13, 1](r), r)


@inline(.always)
def exp[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    comptime limit = SIMD[d, w](104 if single[d] else 746)
    comptime zero = SIMD[d, w](0)
    # Underflow is slow in hardware, and common under a softmax's mask, so it is not computed.
    var vanishes = x.lt(-limit)
    var n = SIMD[Signed[d], w](0)
    var p = split_exp(vanishes.select(zero, x.gt(limit).select(limit, x)), n)
    return vanishes.select(zero, scaled(p + 1, n))


@inline(.always)
def expm1[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    comptime high = SIMD[d, w](89 if single[d] else 710)
    comptime low = SIMD[d, w](-40)
    var n = SIMD[Signed[d], w](0)
    var p = split_exp(x.lt(low).select(low, x.gt(high).select(high, x)), n)
    var half = power_of_two[d](n - 1)
    return x.eq(0).select(x, n.eq(0).select(p, rounded(fma(half, p, half - 0.5) * 2)))


@inline(.always)
def tanh[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var size = abs(x)
    var n = SIMD[Signed[d], w](0)
    var p = split_exp(size.gt(20).select(SIMD[d, w](40), size + size), n)
    var scale = power_of_two[d](n)
    var e = fma(scale, p, scale - 1)
    return copysign(e / (e + 2), x)


@inline(.always)
def logistic[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var e = exp(-abs(x))
    return x.lt(0).select(e, SIMD[d, w](1)) / (e + 1)


@inline(.always)
def split_log[d: DType, w: SIMDLength](x: SIMD[d, w], mut k: SIMD[d, w]) -> SIMD[d, w]:
    """Returns f and sets k, such that x = 2^k (1 + f), with 1 + f between √½ and √2."""
    comptime I = SIMD[Signed[d], w]
    comptime F = SIMD[d, w]
    var tiny = x.lt(1e-30)
    var bits = bitcast[Signed[d], w](tiny.select(x * F(1 << 60), x))
    var n = (bits - bitcast[Signed[d], w](F(0.7071067811865476))) >> I(MANTISSA[d])
    k = tiny.select(n - 60, n).cast[DType.int32]().cast[d]()
    return bitcast[d, w](bits - (n << I(MANTISSA[d]))) - 1


@inline(.always)
def log[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    comptime F = SIMD[d, w]
    var k = F(0)
    var f = split_log(x, k)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    var s = f / (f + 2)
    var series = F(0)
    comptime for i in range(9 if single[d] else 23, 1, -2):
        series = (series + F(2) / F(i)) * (s * s)
    var y = fma(k, LN2_HIGH, fma(k, LN2_LOW, f - s * (f - series)))
    var special = x.eq(0).select(F(-inf[d]()), x.lt(0).select(F(nan[d]()), x))
    return (x.gt(0) & x.lt(inf[d]())).select(y, special)


@inline(.always)
def log1p[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var u = x + 1
    var y = log(u)
    return u.eq(1).select(x, (u.gt(0) & u.lt(inf[d]())).select(y + (x - (u - 1)) / u, y))


@inline(.always)
def threefry[w: SIMDLength](
    k0: SIMD[DType.uint32, w],
    k1: SIMD[DType.uint32, w],
    c0: SIMD[DType.uint32, w],
    c1: SIMD[DType.uint32, w],
) -> Tuple[SIMD[DType.uint32, w], SIMD[DType.uint32, w]]:
    comptime rotations = SIMD[DType.uint32, 8](13, 15, 26, 6, 17, 29, 16, 24)
    var (x, y) = (c0 + k0, c1 + k1)
    var (a, b, c) = (k1, k0 ^ k1 ^ 0x1BD11BDA, k0)
    comptime for block in range(5):
        comptime for i in range(4):
            comptime r = rotations[block % 2 * 4 + i]
            x += y
            y = ((y << r) | (y >> (32 - r))) ^ x
        x += a
        y += b + UInt32(block + 1)
        (a, b, c) = (b, c, a)
    return (x, y)
