"""Each sampler against SciPy's distribution, in each dtype and in the tails."""

import jax
import numpy as np
import pytest
from jax_reference import from_jax
from runners import everywhere
from scipy import stats

import nabla as nb
from nabla import random as r

N, KEY = 20_000, r.key(7)
FLOATS = ["bfloat16", "float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CRITICAL = stats.kstwobign.isf(1e-4)


def assert_follows(draws, law, name=""):
    """Kolmogorov and Smirnov's test, where a draw stands for the numbers that round to it."""
    x = np.sort(np.asarray(draws).ravel())
    neighbours = [np.nextafter(x, x.dtype.type(end)).astype(float) for end in (-np.inf, np.inf)]
    below, above = (law.cdf((x.astype(float) + other) / 2) for other in neighbours)
    ranks = np.arange(len(x) + 1) / len(x)
    distance = max((ranks[1:] - above).max(), (below - ranks[:-1]).max())
    assert distance < CRITICAL / len(x) ** 0.5, name


def assert_count(hits, chance, name=""):
    assert stats.binomtest(int(np.sum(hits)), np.size(hits), chance).pvalue > 1e-4, name


def assert_even(cells, count, name=""):
    assert stats.chisquare(np.bincount(cells, minlength=count)).pvalue > 1e-4, name


@everywhere
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_follow_their_law_into_the_tails(run, dtype):
    laws = {r.normal: stats.norm, r.gumbel: stats.gumbel_r, r.exponential: stats.expon}
    draws = run(lambda key: [draw(key, (10 * N,), dtype) for draw in laws])(KEY)
    for x, law in zip(draws, laws.values()):
        assert x.dtype == dtype
        assert_follows(x[:N], law, law.name)
        x = np.asarray(x, float)
        assert_count(x > law.isf(1e-4), 1e-4, law.name)
        assert_count(x < law.ppf(1e-4), 1e-4, law.name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_keyless_and_seeded_normals_are_rounded_once(dtype):
    nb.seed(0)
    for x in nb.normal((N,), -3.0, 2.0, dtype=dtype), nb.randn((N,), dtype, -3.0, 2.0):
        assert_follows(x, stats.norm(-3, 2))
        assert x.max() > -3 + 2 * 3.5


@everywhere
@pytest.mark.parametrize("dtype", FLOATS)
def test_uniforms_stay_below_their_upper_bound(run, dtype):
    info = nb.finfo(dtype)
    coarse = 1 / info.eps  # from here on, the floats are the integers
    draw = run(lambda key, a, b: r.uniform(key, (N,), dtype, a, b))
    cells = np.asarray(draw(KEY, coarse, coarse + 4), float) - coarse
    assert cells.max() == 3
    assert_even(cells.astype(int), 4)
    top = info.max / (2 - info.eps)  # the largest power of two, so that the width overflows
    widest = np.asarray(draw(KEY, -top, top), float) / top
    assert_even(np.floor(4 * widest + 4).astype(int), 8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_keyless_and_seeded_uniforms_stay_below_it_too(dtype):
    low = 1 / nb.finfo(dtype).eps
    for x in nb.uniform((99,), low, low + 2, dtype=dtype), nb.rand((99,), dtype, low, low + 2):
        assert set(x.tolist()) == {low, low + 1}


INTERVALS = [(-2, 2), (0, np.inf), (3, np.inf), (3.5, 4), (6, 9), (-9, -6), (-np.inf, -40)]
INTERVALS += [(2.5, 2.5 + 2**-10), (1000, 2000)]


@everywhere
@pytest.mark.parametrize("dtype", FLOATS)
def test_truncated_normals_follow_their_law_however_far_out(run, dtype):
    intervals = INTERVALS if dtype in FLOATS[2:] else INTERVALS[:6]
    lower, upper = np.array(intervals).T
    draws = run(lambda key, a, b: r.truncated_normal(key, a, b, (4000, len(a)), dtype))
    for x, (a, b) in zip(np.asarray(draws(KEY, lower, upper)).T, intervals):
        assert x.dtype == dtype and a < x.min() and x.max() < b
        # What would round to a bound has moved one step inside, so those steps are left out.
        inner = np.nextafter(np.array([a, b], x.dtype), np.array([b, a], x.dtype))
        edges = inner.astype(float) / 2 + np.nextafter(inner, inner[::-1]).astype(float) / 2
        edges = np.where(np.isinf([a, b]), [a, b], edges)
        assert_follows(x[(x != inner[0]) & (x != inner[1])], stats.truncnorm(*edges), (a, b))


@pytest.mark.parametrize("a, b, dtype", [(4, 4.01, "bfloat16"), (1, 1, "float32")])
def test_a_draw_between_bounds_with_no_value_between_them_is_the_nearest(a, b, dtype):
    assert (r.truncated_normal(KEY, a, b, (9,), dtype) == a).all()


@pytest.mark.parametrize("a, b", [(6.0, 9.0), (-30.0, -29.9), (5.8, np.inf)])
def test_a_far_draw_is_the_quantile_of_its_uniform_and_has_its_slope(a, b):
    u = np.asarray(r.uniform(KEY, (50,), "float64"))
    draw = lambda a, b: r.truncated_normal(KEY, a, b, (50,), "float64")
    quantile = lambda a: stats.truncnorm(a, b).ppf(u)
    np.testing.assert_allclose(draw(a, b), quantile(a), rtol=1e-12)
    slope = (quantile(a + 1e-5) - quantile(a - 1e-5)) / 2e-5
    np.testing.assert_allclose(nb.jacrev(draw)(np.float64(a), b), slope, rtol=1e-6, atol=1e-8)


def test_an_unbounded_side_never_gives_the_largest_float():
    assert r.truncated_normal(KEY, 3.25, np.inf, (10 * N,)).max() < 7


@everywhere
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_even_over_any_span(run, dtype):
    info = np.iinfo(dtype)
    spans = [2**info.bits, 3 << info.bits - 2, 10**9 % 2**info.bits or 24]
    draw = lambda key: [r.randint(key, (N,), info.min, info.min + n, dtype) for n in spans]
    for x, span in zip(run(draw)(KEY), spans):
        assert x.dtype == dtype
        offsets = [value - info.min for value in x.tolist()]
        assert_even([8 * k // span for k in offsets], 8, span)
        if span % 3 == 0:
            assert_even([k % 3 for k in offsets], 3, span)


@everywhere
@pytest.mark.parametrize("dtype, top", [("int32", 10**9), ("int64", 3 * 2**61)])
def test_a_bound_at_run_time_gives_the_same_integers(run, dtype, top):
    found = run(lambda key, n: r.randint(key, (999,), -5, n, dtype))(KEY, np.array(top))
    assert found.tolist() == r.randint(KEY, (999,), -5, top, dtype).tolist()


def test_only_the_surplus_of_jaxs_integers_is_drawn_again():
    for top, share in [(4_000_000, 0), (10**9, 2**32 % 10**9 / 2**32)]:
        theirs = from_jax(lambda n: jax.random.randint(jax.random.key(7), (N,), 0, n, "int32"), top)
        assert_count(np.asarray(r.randint(KEY, (N,), 0, top)) != theirs, share)


@everywhere
@pytest.mark.parametrize("dtype", FLOATS)
def test_categories_keep_their_odds_at_any_offset(run, dtype):
    low = nb.finfo(dtype).min
    logits = [[low, low, -np.inf], [-low, 0, -low], [0, np.inf, np.inf], [512, 512, 508]]
    odds = [[1, 1, 0], [1, 0, 1], [0, 1, 1], [1, 1, np.exp(-4)]]
    draw = run(lambda key, x: r.categorical(key, x, shape=(N, 4)))
    for column, row in zip(np.asarray(draw(KEY, nb.asarray(logits, dtype))).T, odds):
        for k in range(3):
            assert_count(column == k, row[k] / sum(row), row)


@everywhere
def test_an_event_rarer_than_the_uniforms_step_keeps_its_odds(run):
    key = r.key(46)
    assert r.uniform(key, (N,)).min() == 0
    draw = run(lambda key, p: r.bernoulli(key, p, (N,)))
    assert not draw(key, 1e-12).any() and draw(key, 2.0**-23).sum() == 1


@everywhere
@pytest.mark.parametrize("scale", [1.0, 1e38, 1e-44])
def test_weighted_choices_do_not_depend_on_the_scale(run, scale):
    weights = nb.asarray([3 * scale, 0, 3 * scale, 2 * scale])
    x = np.asarray(run(lambda key, p: r.choice(key, 4, (N,), p=p))(KEY, weights))
    for k, chance in enumerate(np.asarray(weights, float) / np.asarray(weights, float).sum()):
        assert_count(x == k, chance)


def test_orders_are_equally_likely():
    keys = r.split(KEY, 3000)
    for draw in lambda k: r.permutation(k, 3), lambda k: r.choice(k, 3, (3,), False, [1, 1, 1]):
        orders = np.asarray(nb.vmap(draw)(keys))
        assert_even(2 * orders[:, 0] + (orders[:, 1] < orders[:, 2]), 6)


@everywhere
@pytest.mark.parametrize(
    "draw, values, text",
    [
        (lambda p: r.choice(KEY, 2, p=p), [-1.0, 2.0], "finite and not negative"),
        (lambda p: r.choice(KEY, 2, p=p), [0.0, 0.0], "only 0 of the weights"),
        (lambda p: r.choice(KEY, 2, (2,), False, p), [0.0, 1.0], "only 1 of the weights"),
        (lambda x: r.truncated_normal(KEY, *x), [1.0, 0.0], "lower must not be above"),
    ],
)
def test_parameters_that_give_no_distribution_are_refused(run, draw, values, text):
    with pytest.raises(ValueError, match=text):
        run(draw)(nb.asarray(values))
