"""The error function, the gamma function and their kin, with SciPy's answers."""

from std.math import copysign, floor, fma
from std.math import erf as rough_erf
from std.utils.numerics import inf, nan

from .c_library import sqrt
from .maths import PI, exp, factorial, is_nan, libm, log, minimum, polynomial, rounded, single

comptime F64 = DType.float64
# M. Giles, "Approximating the erfinv function" (2010), in single precision.
comptime CENTRAL = SIMD[DType.float64, 8](
    3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)
comptime TAIL = SIMD[DType.float64, 8](
    0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)
# The Bernoulli numbers B(2), B(4), ..., B(16).
comptime BERNOULLI = SIMD[DType.float64, 8](
    1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6, -3617.0 / 510
)


@inline(.always)
def tail_series[d: DType, w: SIMDLength](t: SIMD[d, w]) -> SIMD[d, w]:
    """((1 + 2 x) exp(x²) erfc(x) - 1) / (t + 1), for t = (x - 3) / (x + 3).

    In float32 it holds up to x = 10, where erfc underflows.
    """
    comptime if single[d]:
        return polynomial[
            -0.000289535875, -0.000542159981, 0.00251407715, 7.66446196e-05, -0.0238507877,
            0.092145195, -0.211421004, 0.341067092, -0.388629174, 0.253008056,
        ](t)
    else:
        return polynomial[
            7.920965116118457e-10, 2.0278558098047014e-10, -8.124956688970757e-09,
            -5.2369966014574084e-09, 4.549157825306123e-08, 5.646559546603868e-08,
            -1.9566502684065634e-07, -4.2110592245362386e-07, 7.755855164618061e-07,
            2.6969347635443664e-06, -3.4269113375036523e-06, -1.667371632686496e-05,
            2.1622534156210607e-05, 0.00010347684020293217, -0.00020863644843808612,
            -0.0005711958288361646, 0.0024598861529980553, 6.950566380160696e-05,
            -0.023840020578660918, 0.09214804792258235, -0.21142171133810203, 0.34106687004086467,
            -0.38862916439431083, 0.25300805826972966,
        ](t)


@inline(.always)
def erfc[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    var size = minimum(abs(x), SIMD[d, w](10.3 if single[d] else 27.4))
    var u = (size + size) / (size + 3)
    var q = rounded(u * tail_series(u - 1))
    var square = rounded(size * size)
    var (bell, lost) = (exp(-square), fma(size, size, -square))
    var y = fma(bell, q - fma(lost, q, lost), bell) / fma(size, 2, 1)
    return x.lt(0).select(2 - y, y)


@inline(.always)
def erfcx[w: SIMDLength](x: SIMD[F64, w]) -> SIMD[F64, w]:
    var size = minimum(abs(x), 1e30)
    var u = (size + size) / (size + 3)
    var y = fma(u * 0.5, tail_series(u - 1), 0.5) / (abs(x) + 0.5)
    if not x.lt(0).reduce_or():
        return y
    size = minimum(size, 27)  # where exp(x²) has overflowed
    var square = rounded(size * size)
    return x.lt(0).select(fma(exp(square), fma(fma(size, size, -square), 2, 2), -y), y)


@inline(.always)
def erf_series[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    """For |x| up to 1."""
    var series = polynomial[
        -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
        1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
        -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777,
        0.11283791670945006, -0.37612638903183543, 0.12837916709551256,
    ](x * x)
    return fma(x, series, x)


@inline(.always)
def erf[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    comptime if single[d]:
        var size = minimum(abs(x), 5).cast[DType.float32]()
        return is_nan(x).select(x, copysign(rough_erf(size).cast[d](), x))
    else:
        return abs(x).lt(1).select(erf_series(x), copysign(1 - erfc(abs(x)), x))


@inline(.always)
def invert[d: DType, w: SIMDLength](size: SIMD[d, w], rest: SIMD[d, w]) -> SIMD[d, w]:
    """The y with erf(y) = size and erfc(y) = rest. Each of the two has digits that the other lacks."""
    comptime F = SIMD[d, w]
    var spread = -log(rounded(rest * (1 + size)))
    var central = spread.lt(5)
    var t = central.select(spread - 2.5, sqrt(spread) - 3)
    var p = central.select(F(2.81022636e-08), F(-0.000200214257))
    comptime for i in range(8):
        p = fma(p, t, central.select(F(CENTRAL[i].cast[d]()), F(TAIL[i].cast[d]())))
    var y = rounded(p * size)
    comptime if not single[d]:
        var (is_near, is_far, logarithm) = (size.lt(0.8), spread.gt(14), log(rest))
        y = is_far.select(sqrt(fma(log(spread * (PI / 4)), -0.5, spread)), y)
        # Halley's method triples the digits, so only the rough start in the far tail needs it again.
        for turn in range(3 if is_far.reduce_or() else 1):
            var scale = exp(fma(y, y, is_near.select(F(0), logarithm)))
            var beyond = scale - erfcx(y.cast[F64]()).cast[d]()
            var error = is_near.select((erf_series(y) - size) * scale, beyond)
            var better = y - error / fma(y, error, 1.1283791670955126)
            y = is_far.select(better, y) if turn else better
    return rest.eq(0).select(F(inf[d]()), y)


@inline(.always)
def erf_inv[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    return copysign(invert(abs(x), 1 - abs(x)), x)


@inline(.always)
def ndtri[w: SIMDLength](p: SIMD[F64, w]) -> SIMD[F64, w]:
    var centred = fma(p, 2, -1)
    var y = invert(abs(centred), rounded(minimum(p, 1 - p) * 2))
    return copysign(y * 1.4142135623730951, centred)


@inline(.always)
def gamma_series[d: DType, w: SIMDLength](t: SIMD[d, w]) -> SIMD[d, w]:
    """lgamma(2 + t) / (t (t + 1)), for t from -1 to 1."""
    comptime if single[d]:
        return polynomial[
            -3.63155219e-05, 7.78713189e-05, -5.90323996e-05, 0.000131388344, -0.000419005835,
            0.000943640607, -0.00210490778, 0.00499179268, -0.012384473, 0.0329655972, -0.100317298,
            0.422784327,
        ](t)
    else:
        return polynomial[
            -7.639292345836201e-10, 1.5746606982777302e-09, 2.0986002157033107e-09,
            -4.312495770350818e-09, -7.842557720538356e-09, 1.6194359237484174e-08,
            -2.7296358592514825e-09, 5.910565853507869e-09, -4.9827532071170234e-08,
            1.042041826608264e-07, -1.878442644643758e-07, 3.958940459367468e-07,
            -8.54560908975883e-07, 1.8113906873056685e-06, -3.846858091533014e-06,
            8.221234475942905e-06, -1.7661767658452517e-05, 3.816907658276081e-05,
            -8.309511477709561e-05, 0.0001825526153982638, -0.0004057073983775151,
            0.0009153769240386907, -0.0021081308339216706, 0.004998641164627129,
            -0.012384192193371805, 0.03296500062115691, -0.10031730167435392, 0.42278433509846713,
        ](t)


@inline(.always)
def lgamma[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    """Γ(x) = (x - 1) Γ(x - 1) leads to the series between 1 and 3, and Stirling's serves from 8 on."""
    comptime F = SIMD[d, w]
    var (z, product) = (x, F(1))
    comptime for _ in range(5):
        var is_above = z.ge(3)
        z = is_above.select(z - 1, z)
        product = is_above.select(product * z, product)
    var (is_small, is_large) = (x.lt(1), x.ge(8))
    var t = is_small.select(x - 1, z - 2)
    var near = rounded(t * is_small.select(x, z - 1) * gamma_series(t))
    var logarithm = log((is_small | is_large).select(x, rounded(product)))
    var (inverse, series) = (1 / x, F(0))
    comptime for i in range(2 if single[d] else 7, -1, -1):
        comptime coefficient = (BERNOULLI[i] / Float64((2 * i + 2) * (2 * i + 1))).cast[d]()
        series = fma(series, inverse * inverse, coefficient)
    var far = fma(x - 0.5, logarithm - 1, fma(series, inverse, 0.4189385332046727))
    var y = is_large.select(far, near + is_small.select(-logarithm, logarithm))
    # A reflection would cancel near each of the zeros on the negative side.
    return x.lt(0).select(libm["lgamma"](x), y) if x.lt(0).reduce_or() else y


@inline(.always)
def raised[w: SIMDLength](x: SIMD[F64, w], n: Int) -> SIMD[F64, w]:
    var y = x
    for _ in range(n - 1):
        y *= x
    return rounded(y)


@inline(.never)
def hurwitz[w: SIMDLength](s: Int, start: SIMD[F64, w], least: Float64) -> SIMD[F64, w]:
    """The sum of (start + k)^-s for a positive start; for s = 1, minus the digamma function."""
    comptime F = SIMD[F64, w]
    var (x, total) = (start, F(0))
    while x.lt(least).reduce_or():
        total += x.lt(least).select(raised(1 / x, s), F(0))
        x = x.lt(least).select(x + 1, x)
    var (inverse, order) = (1 / x, Float64(s))
    var last = raised(inverse, s)
    total += fma(last, 0.5, -log(x) if s == 1 else raised(inverse, s - 1) / (order - 1))
    var term = last * inverse * (order / 2)
    comptime for i in range(8):  # Euler and Maclaurin's corrections
        comptime k = Float64(2 * i + 2)
        total = fma(term, BERNOULLI[i], total)
        term *= inverse * inverse * ((order + k - 1) * (order + k) * (1 / ((k + 1) * (k + 2))))
    return total


@inline(.never)
def polygamma[d: DType, w: SIMDLength](x: SIMD[d, w], n: Int) -> SIMD[d, w]:
    comptime F = SIMD[F64, w]
    var (z, s) = (x.cast[F64](), n + 1)
    var least = Float64(s + (7 if single[d] else 15))
    var (parity, fraction, is_left) = (Float64(1 if n % 2 else -1), z - floor(z), z.le(0))
    var total = hurwitz(s, is_left.select(fraction, z), least)
    if is_left.reduce_or():
        var (gap, mirror) = (-z - floor(-z), is_left.select(1 - z, F(1)))
        var reflected = hurwitz(s, gap, least) - hurwitz(s, mirror, least)
        var pole = F(inf[F64]()) if n else z.eq(0).select(1 / z, F(nan[F64]()))
        total = is_left.select(fraction.eq(0).select(pole, fma(reflected, parity, total)), total)
    return (total * (parity * factorial(n))).cast[d]()
