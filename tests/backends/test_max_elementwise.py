"""Every elementwise lowering, on edge values and a sweep of ordinary ones."""

import ctypes.util
import functools

import numpy as np
import pytest
import scipy.special
from max_cases import BF16, F16, F32, F64, Cases, edges, normal, pairs, rng

from nabla import primitives as p
from nabla.ir.types import DTYPES

pytestmark = pytest.mark.max
cases = Cases()
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
LIBM.lgamma.restype = ctypes.c_double
EXACT = "neg abs sign floor ceil round sqrt relu".split()
ROUNDED = "exp expm1 log log1p sin cos tan tanh asin acos sinh cosh asinh acosh atanh erf".split()
COMPARISONS = "eq ne lt le".split()


def sweep(dtype):
    sizes = np.exp(rng.uniform(-12, 7, 3000)) * rng.choice([-1, 1], 3000)
    near_one = 1 - np.exp(rng.uniform(-36, 0, 500))
    return np.concatenate([edges(dtype), sizes.astype(dtype), near_one.astype(dtype)])


def in_float64(function):
    return lambda *xs: function(*(x.astype(F64) for x in xs)).astype(xs[0].dtype)


def digamma(x):
    """SciPy's loses digits just above a negative pole, unless the reflection is done for it."""
    gap = x - np.round(x)
    reflected = scipy.special.digamma(1 - x) - np.pi / np.tan(np.pi * gap)
    return np.where((x < 0) & (gap != 0), reflected, scipy.special.digamma(x))


def lgamma(x):
    """The C library's, which unlike SciPy's and Python's keeps its digits beside its zeros."""
    return np.array([LIBM.lgamma(ctypes.c_double(value)) for value in x]).astype(x.dtype)


def together(names):
    """Cases that share their operands and a kernel; a failure shows in the order of `names`."""
    return lambda *xs: [getattr(p, name)(*xs) for name in names]


for dtype in (F32, F64):
    x, (a, b) = sweep(dtype), pairs(dtype)
    for name in EXACT:
        cases.add(f"{name}-{dtype}", getattr(p, name), x, zero_signs=name != "relu")
    for name in [*ROUNDED, "erf_inv"]:
        op = getattr(p, name)
        cases.add(
            f"{name}-{dtype}", op, x, judge=in_float64(op), ulps=4, zero_signs=name != "erf_inv"
        )
    # The judge gives zero where these are subnormal.
    tiny = float(np.finfo(dtype).tiny)
    cases.add(f"logistic-{dtype}", p.logistic, x, ulps=4, floor=tiny * 1e16)
    cases.add(f"erfc-{dtype}", p.erfc, x, ulps=4 if dtype == F32 else 600, floor=tiny * 1e16)
    special = lambda name: functools.partial(p.special, name=name)
    tails = np.concatenate([x, np.geomspace(tiny / 1e5, 1, 999).astype(dtype)])
    cases.add(f"ndtri-{dtype}", special("ndtri"), tails, ulps=6)
    cases.add(f"erfcx-{dtype}", special("erfcx"), x, ulps=1 if dtype == F32 else 600)
    cases.add(f"erfcx-tail-{dtype}", special("erfcx"), abs(x), ulps=8)
    # Relative to the value, also beside the zeros at 1 and 2.
    beside = np.concatenate([abs(x), *(k + x[abs(x) < 1] for k in (1, 2, 8))])
    cases.add(f"lgamma-digits-{dtype}", p.lgamma, beside, judge=lgamma, ulps=4)
    other, whole = rng.permutation(x), rng.integers(1, 10, x.shape).astype(dtype)
    for name in ("rem", "floor_div"):
        cases.add(
            f"{name}-sweep-{dtype}",
            getattr(p, name),
            np.r_[x, (x / 16) * whole],
            np.r_[other, x / 16],
        )
    cases.add(f"atan2-sweep-{dtype}", p.atan2, x, other, judge=in_float64(p.atan2), ulps=2)
    bases, exponents = np.r_[x, x], np.r_[other, whole - 5]
    cases.add(f"pow-sweep-{dtype}", p.pow, bases, exponents, judge=in_float64(p.pow), ulps=1)
    bases, exponents = (k.ravel() for k in np.mgrid[-21:22, 0 : 6 if dtype == F32 else 13])
    exact = lambda x, y: (x.astype(int) ** y.astype(int)).astype(x.dtype)
    cases.add(f"pow-exact-{dtype}", p.pow, *np.array([bases, exponents], dtype), judge=exact)
    moderate = x[~(abs(x) > 1e3) & ~((abs(x) < 1e-30) & (x != 0))]
    cases.add(f"lgamma-{dtype}", p.lgamma, moderate, ulps=32, floor=1)
    for n in (0, 1, 2):
        op = lambda x, n=n: p.polygamma(x, n=n)
        judge = in_float64(op if n else digamma)
        cases.add(f"polygamma{n}-{dtype}", op, moderate, judge=judge, ulps=256, floor=10)
    for name in ["add", "sub", "mul", "div", "rem", "floor_div", "nextafter", *COMPARISONS]:
        cases.add(f"{name}-{dtype}", getattr(p, name), a, b)
    cases.add(f"extrema-{dtype}", together(["maximum", "minimum"]), a, b, zero_signs=False)
    for name in ("pow", "atan2", "logaddexp"):
        cases.add(f"{name}-{dtype}", getattr(p, name), a, b, ulps=4, floor=name == "logaddexp")
    cases.add(f"integer_pow-{dtype}", lambda x: [p.integer_pow(x, n=n) for n in (-2, 0, 5)], x)
    cases.add(f"select-{dtype}", lambda x, y: p.select(p.lt(x, y), x, y), a, b)

for dtype in (F16, BF16):
    x, (a, b) = sweep(dtype), pairs(dtype)
    cases.add(f"unary-{dtype}", together(["neg", "abs", "round", "exp", "tanh"]), x, ulps=1)
    cases.add(f"binary-{dtype}", together(["add", "mul", "div", "rem", "lt", "ne"]), a, b)
    cases.add(f"nextafter-{dtype}", p.nextafter, a, b, zero_signs=False)

for dtype in map(np.dtype, ("int8", "uint16", "int32", "uint64", "int64")):
    names = "add sub mul rem floor_div maximum minimum and_ or_ xor shift_left shift_right"
    for name in ("rem", "floor_div"):
        cases.add(f"{name}-{dtype}", getattr(p, name), *pairs(dtype))
        limits = np.iinfo(dtype)  # quotients on both sides of what a float64 holds exactly
        x, y = rng.integers(limits.min, limits.max, (2, 64, 32), dtype)
        shifts = (np.arange(64)[:, None] % limits.bits).astype(dtype)
        cases.add(f"{name}-sweep-{dtype}", getattr(p, name), x >> shifts, y >> shifts[::-1])
    rest = [name for name in names.split() if name not in ("rem", "floor_div")] + COMPARISONS
    cases.add(f"binary-{dtype}", together(rest), *pairs(dtype))
    cases.add(f"unary-{dtype}", together(["neg", "abs", "sign", "not_"]), edges(dtype))

cases.add(
    "bool", together(["and_", "or_", "xor", "maximum", "minimum", *COMPARISONS]), *pairs(bool)
)
cases.add("not-bool", lambda x, y: p.select(x, p.not_(y), p.like(y, True)), *pairs(bool))
for source in (F64, F32, BF16, np.dtype("int64"), np.dtype("uint8"), np.dtype(bool)):
    convert = lambda x: [p.convert(x, dtype=dtype) for dtype in sorted(DTYPES, key=str)]
    cases.add(f"convert-{source}", convert, edges(source))
halfway = (1 + np.arange(1, 2048, 2) / 2048) * (1 + rng.choice([-1e-12, 0, 1e-12], 1024))
to_half = lambda x: p.convert(x, dtype=F16)
cases.add("one-rounding", to_half, np.r_[halfway, -halfway * 2.0**-16, 65519.999999, 2.0**-25])
cases.add("two-roundings", lambda x: to_half(p.convert(x, dtype=F32)), halfway)
for dtype, (x, y) in {
    F32: ([89, 100], [3e38, np.inf]),
    F64: ([710, 740], [1.7e308, np.inf]),
}.items():
    overflowing = lambda x, y: [p.sub(y, p.exp(x)), p.sub(y, p.expm1(x))]
    cases.add(f"overflow-{dtype}", overflowing, np.array(x, dtype), np.array(y, dtype))
cases.add("unfused", lambda x, y, z: p.sub(p.mul(x, y), z), *(x := normal(2, 99)), x[0] * x[1])
cases.add("bitcast", lambda x: p.bitcast(x, dtype=np.dtype("int32")), edges(F32))
cases.add("threefry", p.threefry, *rng.integers(0, 2**32, (4, 37), np.uint32))
for value in (np.nan, -0.0, -np.inf, 0.1):
    cases.add(f"literal-{value}", lambda x, v=value: p.mul(x, p.like(x, v)), edges(F64))


@pytest.mark.parametrize("name", cases)
def test_agrees_with_eval(name):
    cases.check(name)
