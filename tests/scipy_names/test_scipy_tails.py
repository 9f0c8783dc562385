"""Special functions and distributions far from their centres, and at the ends of their domains."""

import operator

import numpy as np
import pytest
import scipy.special
import scipy.stats
from second_order import assert_close

import nabla as nb
from nabla.scipy import special, stats

INF, NAN = np.inf, np.nan
WIDE = [-INF, -1e4, -30, -8, -5.1, -4.9, -1, -1e-9, 0, 1e-9, 0.5, 1, 3, 8, 30, 1e4, INF, NAN]
SIZES, SHARES = [1e-8, 1e-3, 0.5, 1, 9.9, 10, 1e3, 1e9], [-1, 0, 1e-30, 1e-6, 0.3, 0.5, 0.999, 1, 2]
SPECIAL = {
    "ndtr": [WIDE],
    "log_ndtr": [WIDE],
    "erfcx": [WIDE],
    "i0": [WIDE[1:-2]],
    "i1e": [WIDE],
    "gamma": [[-30.5, -2, -1e-9, -0.0, 0, 1e-9, 1, 30, 170, 200, INF, NAN]],
    "ndtri": [SHARES],
    "logit": [[*SHARES, 0.5001]],
    "entr": [WIDE],
    "betaln": [SIZES[:-1], SIZES[1:3] + SIZES[4:-1]],
    "gammaincc": [SIZES, [0, *SIZES, INF]],
    "xlog1py": [[0, 2], [-1, 1e-20, INF]],
    "rel_entr": [[-1, 0, 1, 1.0001], [-1, 0, 1, 1e-30]],
    "boxcox": [[0, 1e-9, 2, 1e9], [-1, 0, 1e-12, 2]],
}
each_dtype = pytest.mark.parametrize("dtype, rtol", [("float32", 3e-5), ("float64", 1e-11)])


def compare(ours, theirs, args, dtype, rtol):
    args = [np.asarray(x, dtype) for x in args]
    found = ours(*args)
    with np.errstate(all="ignore"):
        expected = theirs(*(x.astype("float64") for x in args)).astype(dtype)
    assert found.dtype == dtype
    assert_close(found, expected, rtol, np.finfo(dtype).tiny * 1e3)


@each_dtype
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions(name, dtype, rtol):
    args = np.meshgrid(*SPECIAL[name])
    compare(getattr(special, name), getattr(scipy.special, name), args, dtype, rtol)


@each_dtype
def test_betaln_with_one_large_argument(dtype, rtol):
    exact = lambda a, b: np.log(2 / (b * (b + 1) * (b + 2)))  # SciPy's own loses digits here
    compare(special.betaln, exact, [3, SIZES], dtype, rtol / 30)


ALL = "cdf sf logcdf logsf ppf isf"
DISTRIBUTIONS = {
    "norm": ((), ALL),
    "lognorm": ((1.5,), ALL),
    "cauchy": ((), ALL),
    "laplace": ((), ALL),
    "logistic": ((), ALL),
    "uniform": ((), ALL),
    "expon": ((), ALL),
    "pareto": ((2.5,), ALL),
    "gumbel_r": ((), ALL),
    "gumbel_l": ((), ALL),
    "gamma": ((2.5,), ALL[:-8]),
    "chi2": ((3.0,), ALL[:-8]),
    "beta": ((0.5, 3.0), ALL[:-8]),
    "t": ((3.5,), ALL[:-8]),
    "gennorm": ((1.5,), ALL[:-8]),
    "truncnorm": ((-2.0, 9.0), ALL[:-8]),
    "bernoulli": ((0.25,), ALL[:-8]),
    "binom": ((20, 0.25), ALL[:-8]),
    "nbinom": ((2.5, 0.25), ALL[:-8]),
    "geom": ((0.25,), ALL[:-8]),
    "poisson": ((3.5,), ALL[:-8]),
    "betabinom": ((8, 0.5, 2.0), ""),
}


@each_dtype
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(name, dtype, rtol):
    (shapes, methods), ours = DISTRIBUTIONS[name], getattr(stats, name)
    theirs, points = getattr(scipy.stats, name)(*shapes), [-30, -8, -1, 0, 0.25, 1, 3, 8, 30, NAN]
    density = "pdf" if hasattr(ours, "pdf") else "pmf"
    for method in [density, f"log{density}", *methods.split()]:
        at = SHARES if method in ("ppf", "isf") else points
        at = at + [-INF, INF] if method in ("cdf", "sf") else at
        found = getattr(ours, method)(np.asarray(at, dtype), *shapes)
        with np.errstate(all="ignore"):
            expected = getattr(theirs, method)(np.asarray(at, dtype).astype("float64"))
            floor = 1e-15 if method in ("logcdf", "logsf", "ppf", "isf") else 1e-35
            assert found.dtype == dtype
            np.testing.assert_allclose(found, expected.astype(dtype), rtol, floor, err_msg=method)
    if shapes and name != "truncnorm":
        assert np.isnan(getattr(ours, density)(1.0, *(-s for s in shapes)))


@pytest.mark.parametrize("a", [1e-3, 0.1, 1, 7.5, 300, 1e6])
def test_the_slope_of_gammainc_in_its_shape(a):
    x = scipy.special.gammainccinv(a, [1e-30, 1e-5, 0.01, 0.3, 0.45])
    x, step = np.append(x, [a + 0.99, a + 1.01]), 1e-5 * min(a, a**0.5)
    expected = (scipy.special.gammaincc(a + step, x) - scipy.special.gammaincc(a - step, x)) / 2
    found = nb.grad(lambda a: special.gammaincc(a, x).sum())(np.full(7, float(a)))
    assert_close(found, expected / step, 2e-6)


SLOPES = [
    (special.log_ndtr, -1e4, 1e4, -1),
    (special.i0, 0, 0, 0.5),
    (special.i1, 0, 0.5, 0),
    (special.spence, 1, -1, 0.5),
    (special.erfcx, 1e4, -(np.pi**-0.5) / 1e8, 2 * np.pi**-0.5 / 1e12),
    (lambda a: special.betaln(a, 1.0), 1, -1, 1),
    (lambda a: special.gammainc(a, 0.0), 2, 0, 0),
    (lambda x: stats.t.cdf(x, 1.0), 0, 1 / np.pi, 0),
    (lambda x: stats.laplace.cdf(x), -1, 0.5 / np.e, 0.5 / np.e),
    (lambda p: stats.bernoulli.logpmf(1, p), 1, 1, -1),
    (lambda mu: stats.poisson.logpmf(0, mu), 0, -1, 0),
    (lambda a: stats.gamma.logpdf(-1.0, a), 2, 0, 0),
]


@pytest.mark.parametrize("f, x, slope, curvature", SLOPES)
def test_derivatives_at_hard_points(f, x, slope, curvature):
    found = nb.jvp(nb.grad(f), (np.array(x, "float32"),), (np.ones((), "float32"),))
    assert_close(found, (slope, curvature), 1e-5)


def test_narrow_floats_keep_their_dtype_and_integers_become_floats():
    half = stats.gamma.logpdf(nb.asarray(900, "float16"), 900.0)
    assert half.dtype == nb.float16 and special.factorial(nb.arange(5)).tolist() == [1, 1, 2, 6, 24]
    assert_close(half, scipy.stats.gamma.logpdf(900, 900), 1e-3)
    assert_close(special.polygamma(np.array([0, 3]), 2.0), scipy.special.polygamma([0, 3], 2), 1e-6)


@pytest.mark.parametrize(
    "name, args",
    [
        ("poisson.logpmf", (1e6, 1e6)),
        ("binom.logpmf", (5e5, 1e6, 0.5)),
        ("gamma.logpdf", (1e6, 1e6)),
        ("beta.logpdf", (0.5, 1e5, 1e5)),
        ("t.logpdf", (1.0, 1e8)),
        ("dirichlet.logpdf", ([0.25, 0.75], [1e5, 3e5])),
        ("multinomial.logpmf", ([1e5, 3e5], 4e5, [0.25, 0.75])),
    ],
)
def test_large_parameters_in_float32(name, args):
    found, expected = (operator.attrgetter(name)(module)(*args) for module in (stats, scipy.stats))
    assert found.dtype == nb.float32
    assert_close(found, expected, 1e-6)
