"""The samplers that are built on the basic ones: their laws, slopes and bits."""

import numpy as np
import pytest
import scipy.special
from jax_reference import from_jax
from scipy import stats
from second_order import assert_close

import nabla as nb
from nabla import random

KEY, N = random.key(5), 10_000
COV = np.array([[2.0, -0.6], [-0.6, 0.5]])
# The sampler, its parameters, and the law of a draw.
LAWS = [
    *(("gamma", (a,), stats.gamma(a)) for a in (0.2, 1.0, 1e8)),
    ("loggamma", (2.5,), stats.loggamma(2.5)),
    ("beta", (0.1, 2.0), stats.beta(0.1, 2.0)),
    ("beta", (1e5, 3e5), stats.beta(1e5, 3e5)),
    ("chisquare", (3.0,), stats.chi2(3)),
    ("f", (3.0, 0.5), stats.f(3, 0.5)),
    ("t", (0.3,), stats.t(0.3)),
    ("generalized_normal", (0.6,), stats.gennorm(0.6)),
    ("generalized_normal", (200.0,), stats.gennorm(200)),
    ("cauchy", (), stats.cauchy()),
    ("laplace", (), stats.laplace()),
    ("logistic", (), stats.logistic()),
    ("maxwell", (), stats.maxwell()),
    ("lognormal", (2.0,), stats.lognorm(2)),
    ("pareto", (0.5,), stats.pareto(0.5)),
    ("rayleigh", (3.0,), stats.rayleigh(0, 3)),
    ("weibull_min", (2.0, 0.4), stats.weibull_min(0.4, 0, 2)),
    *(("wald", (mean,), stats.invgauss(mean)) for mean in (1e-2, 1e4)),
    ("triangular", (-1.0, 0.0, 3.0), stats.triang(0.25, -1, 4)),
    *(("poisson", (lam,), stats.poisson(lam)) for lam in (0.01, 9.5, 10.0, 1e9)),
    *(("geometric", (p,), stats.geom(p)) for p in (1e-7, 0.6)),
    *(("binomial", law, stats.binom(*law)) for law in [(7, 0.8), (50, 0.3), (10**7, 0.6)]),
    ("binomial", (10**10, 2e-10), stats.binom(10**10, 2e-10)),
]
SHARES = np.array([1e-3, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 0.999])


def assert_follows(draws, law):
    """The count up to each of several quantiles, tails included, is a likely one."""
    points, draws = law.ppf(SHARES), np.asarray(draws, "float64")
    counts, expected = (draws[:, None] <= points).sum(0), stats.binom(len(draws), law.cdf(points))
    assert np.isfinite(draws).all()
    assert np.minimum(expected.cdf(counts), expected.sf(counts - 1)).min() > 1e-4


@pytest.mark.parametrize("name, parameters, law", LAWS, ids=[f"{x[0]}{x[1]}" for x in LAWS])
def test_a_sampler_follows_its_law(name, parameters, law):
    draws = getattr(random, name)(KEY, *parameters, shape=(N,))
    assert draws.dtype == (nb.int32 if name in ("poisson", "geometric") else nb.float32)
    assert_follows(draws, law)


def test_samplers_of_vectors_and_signs():
    assert_follows(random.dirichlet(KEY, [0.2, 1.0, 3.0], (N,))[:, 0], stats.beta(0.2, 4))
    assert_follows(
        random.multinomial(KEY, 40, [0.2, 0.5, 0.3], shape=(N, 3))[:, 1], stats.binom(40, 0.5)
    )
    assert_follows((abs(random.ball(KEY, 2, 3, (N,))) ** 3).sum(1) ** (2 / 3), stats.uniform())
    assert_follows((random.orthogonal(KEY, 2, (N,), m=3)[:, 0, 0] + 1) / 2, stats.uniform())
    assert_follows((random.rademacher(KEY, (N,)) + 1) // 2, stats.bernoulli(0.5))
    assert_follows(abs(random.double_sided_maxwell(KEY, 1.0, 2.0, (N,)) - 1), stats.maxwell(0, 2))
    assert_follows(-1e-4 * random.loggamma(KEY, 1e-4, (N,)), stats.expon())  # gamma would be 0
    for method in ("cholesky", "eigh", "svd"):
        x = random.multivariate_normal(KEY, np.ones(2), COV, (N,), method=method)
        assert_follows(x.sum(1), stats.norm(2, COV.sum() ** 0.5))
        assert np.isnan(random.multivariate_normal(KEY, np.ones(2), -COV, method=method)).all()


def test_a_gamma_draw_moves_as_its_quantile_does():
    a = np.array([0.05, 0.3, 1.0, 2.5, 40.0, 1e4] * 4)
    draw = lambda a: random.gamma(KEY, a, dtype="float64").sum()
    x, h = np.asarray(random.gamma(KEY, a, dtype="float64")), 1e-4 * a
    behind, ahead = (
        scipy.special.gammaincinv(a + s, scipy.special.gammainc(a, x)) for s in (-h, h)
    )
    assert_close(nb.grad(draw)(a), (ahead - behind) / (2 * h), 1e-4)
    assert_close(
        nb.grad(lambda a: random.loggamma(KEY, a, dtype="float64").sum())(a) * x, nb.grad(draw)(a)
    )
    curvatures = (
        nb.jvp(nb.grad(draw), (a,), (a**0,))[1],
        nb.grad(lambda a: nb.grad(draw)(a).sum())(a),
    )
    assert_close(curvatures, [(ahead - 2 * x + behind) / h**2] * 2, 1e-3, 1e-7)


MEANS = {  # of a draw or its square, as functions of a parameter, and their slopes at 6
    "beta": (lambda k, a: random.beta(k, a, 2.0), 2 / 64),
    "dirichlet": (lambda k, a: random.dirichlet(k, nb.stack([a, 0 * a + 2]))[1], -2 / 64),
    "chisquare": (random.chisquare, 1),
    "f": (lambda k, a: random.f(k, 4.0, 2 * a), -4 / 100),
    "t": (lambda k, a: random.t(k, 2 * a) ** 2, -4 / 100),
}


@pytest.mark.parametrize("name", MEANS)
def test_the_mean_slope_is_the_slope_of_the_mean(name):
    draw, expected = MEANS[name]
    slopes = np.asarray(nb.vmap(nb.grad(draw, 1), (0, None))(random.split(KEY, 2000), 6.0))
    assert abs(slopes.mean() - expected) < min(4 * stats.sem(slopes), abs(expected) / 3)


def everything(random, key):
    """One draw of each sampler that keeps JAX's bits."""
    draws = [getattr(random, name)(key, *args, shape=(4,)) for name, args in DRAWS.items()]
    draws += [random.poisson(key, np.array(lam, "float32")) for lam in ([0, 2, 9], [30, 500])]
    draws += [random.dirichlet(key, np.array([0.3, 2], "float32"), (2,))]
    return [*draws, random.multivariate_normal(key, np.ones(2, "float32"), COV.astype("float32"))]


DRAWS = {name: args for name, args, _ in reversed(LAWS) if name not in ("poisson", "binomial")}
DRAWS |= {"geometric": (0.1,), "rademacher": (), "ball": (2,), "orthogonal": (3,)}
DRAWS |= {"double_sided_maxwell": (1.0, 2.0), "binomial": (7, 0.3)}


@pytest.mark.peers
def test_a_key_gives_jaxs_draws():
    import jax

    expected = from_jax(lambda key: everything(jax.random, key), np.asarray(KEY), x64=False)
    assert_close(everything(random, KEY), expected, 1e-4, 1e-6)


@pytest.mark.max
def test_compiled_and_batched_draws_are_the_eager_ones():
    keys = random.split(KEY)
    draws = nb.compile(nb.vmap(lambda key: everything(random, key)), backend="max")(keys)
    assert_close([x[1] for x in draws], everything(random, keys[1]), 1e-4, 1e-6)


def test_the_ends_of_the_parameters():
    assert random.gamma(KEY, [0.0, np.inf]).tolist() == [0, np.inf]
    assert np.isnan(random.gamma(KEY, np.nan)) and random.gamma(KEY, 1.0, (0, 2)).shape == (0, 2)
    assert random.gamma(KEY, 2.0, dtype="float16") == random.gamma(KEY, 2.0).astype("float16")
    assert random.binomial(KEY, [5, 5, 0], [0.0, 1.0, 0.5]).tolist() == [0, 5, 0]
    assert random.multinomial(KEY, 5, [0.0, 1.0, 0.0]).tolist() == [0, 5, 0]
    assert random.geometric(KEY, 1.0) == 1 and random.poisson(KEY, 0) == 0
    assert (random.clone(random.wrap_key_data(random.key_data(KEY))) == KEY).all()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: random.gamma(KEY, -1.0), "gamma: a must not be negative"),
        (lambda: nb.compile(random.beta)(KEY, 1.0, nb.asarray(-1.0)), "beta: b must not be"),
        (lambda: random.gamma(KEY, nb.ones(3), (1,)), "do not fit the shape"),
        (lambda: random.poisson(KEY, np.nan), "lam must be from 0"),
        (lambda: random.poisson(KEY, 1e10), "does not fit int32"),
        (lambda: random.binomial(KEY, 3, 1.5), "p must be from 0 to 1"),
        (lambda: random.triangular(KEY, 0.0, 2.0, 1.0), "mode must lie between"),
        (lambda: random.multivariate_normal(KEY, nb.ones(3), COV), "must have shapes"),
        (lambda: random.wrap_key_data(KEY, impl="rbg"), "only generator"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
