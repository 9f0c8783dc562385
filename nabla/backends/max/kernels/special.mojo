"""The inverse error function and the polygamma functions, with SciPy's answers."""

from std.math import copysign, floor, fma, sqrt
from std.utils.numerics import inf, nan

from .maths import PI, libm, libm2, log, single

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
def erf_inv[d: DType, w: SIMDLength](x: SIMD[d, w]) -> SIMD[d, w]:
    comptime F = SIMD[d, w]
    var size = abs(x)
    var spread = -log((1 - size) * (1 + size))
    var central = spread.lt(5)
    var t = central.select(spread - 2.5, sqrt(spread) - 3)
    var p = central.select(F(2.81022636e-08), F(-0.000200214257))
    comptime for i in range(8):
        p = fma(p, t, central.select(F(CENTRAL[i].cast[d]()), F(TAIL[i].cast[d]())))
    var y = p * size
    comptime if not single[d]:
        y = spread.gt(16).select(sqrt(spread - 0.5 * log(spread * (PI / 4))), y)
        for _ in range(3):  # Halley's method
            var error = size.lt(0.5).select(libm["erf"](y) - size, (1 - size) - libm["erfc"](y))
            y -= error / (1.1283791670955126 * libm["exp"](-y * y) + y * error)
    return copysign(size.eq(1).select(F(inf[d]()), y), x)


def hurwitz(s: Float64, start: Float64) -> Float64:
    """The sum of (start + k)^-s for a positive start; for s = 1, minus the digamma function."""
    var (x, total) = (start, Float64(0))
    while x < 15 + s:
        total += libm2["pow"](x, -s)
        x += 1
    var last = libm2["pow"](x, -s)
    total += (-log(x) if s == 1 else libm2["pow"](x, 1 - s) / (s - 1)) + last / 2
    var term = last * s / (2 * x)
    for i in range(8):  # Euler and Maclaurin's corrections
        var k = Float64(2 * i + 2)
        total += BERNOULLI[i] * term
        term *= (s + k - 1) * (s + k) / ((k + 1) * (k + 2) * x * x)
    return total


@inline(.never)
def polygamma[d: DType, w: SIMDLength](x: SIMD[d, w], n: Int) -> SIMD[d, w]:
    var s = Float64(n + 1)
    var parity = Float64(1 if n % 2 else -1)
    var y = x
    for i in range(w):
        var z = x[i].cast[DType.float64]()
        var fraction = z - floor(z)
        var total: Float64
        if z > 0:
            total = hurwitz(s, z)
        elif fraction == 0:
            total = inf[DType.float64]() if n else (1 / z if z == 0 else nan[DType.float64]())
        else:
            var reflected = hurwitz(s, -z - floor(-z)) - hurwitz(s, 1 - z)
            total = hurwitz(s, fraction) + parity * reflected
        y[i] = (parity * libm["tgamma"](s) * total).cast[d]()
    return y
