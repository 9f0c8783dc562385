"""Sums, norms and derivatives on values that show a loss, eagerly and on each backend."""

from functools import partial

import numpy as np
import pytest
import scipy.special
import scipy.stats

import nabla as nb
import nabla.numpy as xp


@pytest.fixture(params=["eager", "numpy", pytest.param("max", marks=pytest.mark.max)])
def run(request):
    def call(f, *args, **options):
        if request.param != "eager":
            f = nb.compile(f, backend=request.param, fullgraph=True, **options)
        return nb.tree_map(np.asarray, f(*map(nb.asarray, args)))

    return call


def constant(*shape):
    return np.full(shape, 100.1, np.float32)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((10**6, 2), 0),
        ((10**6 + 3, 1), 0),
        ((2, 10**6), 1),
        ((20_000, 64), 0),
        ((4096, 2048), 0),
        ((32, 60_000), 1),
        ((2, 300_000, 3), (0, 1)),
        ((2, 3, 300_000), (0, 2)),
        ((100, 100, 100, 2), (0, 1, 2)),
        ((10**6, 2), None),
    ],
)
def test_long_sums_do_not_drift(run, shape, axis):
    def means(x):
        spread = xp.broadcast_to(x[(0,) * x.ndim], x.shape)
        return [y.mean(axis) for y in (x, spread, xp.flip(x), xp.transpose(xp.transpose(x) * 1))]

    for mean in run(means, constant(*shape)):
        np.testing.assert_allclose(mean, 100.1, rtol=1.5e-5)
    assert run(lambda x: x.std(axis), constant(*shape)).max() < 2e-3


@pytest.mark.parametrize("options", [{}, {"dynamic_dims": {0: {0: "n"}}}])
def test_long_sums_over_short_rows_with_gaps_do_not_drift(run, options):
    def means(x, centre):
        return x[:, :2].mean(), (x - centre).mean(), x.reshape(-1, 2, 2).mean((0, 2))

    for mean in run(means, constant(10**6, 4), np.zeros(4, np.float32), **options):
        np.testing.assert_allclose(mean, 100.1, rtol=1.5e-5)


def test_a_long_sum_of_a_dynamic_size_does_not_drift(run):
    tenths = np.full(10**7, 0.1, np.float32)
    np.testing.assert_allclose(run(xp.mean, tenths, dynamic_dims={0: {0: "n"}}), 0.1, rtol=1e-5)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 3), (3, 1), (4, 5)])
def test_long_products_do_not_drift(run, m, n):
    depth = 2 * 10**6 + 7
    product = run(xp.matmul, constant(m, depth), np.ones((depth, n), np.float32))
    np.testing.assert_allclose(product, 100.1 * depth, rtol=3e-5)


def test_the_gradients_of_a_layer_over_many_rows_do_not_drift(run):
    loss = lambda p, x: (x @ p[0] + p[1]).mean()
    w, b = np.ones((3, 2), np.float32), np.ones(2, np.float32)
    dw, db = run(lambda w, b, x: nb.grad(loss)((w, b), x), w, b, constant(10**6, 3))
    np.testing.assert_allclose(dw, 50.05, rtol=3e-5)
    np.testing.assert_allclose(db, 0.5, rtol=3e-5)


@pytest.mark.parametrize(
    ("shape", "axis"), [((10**6 + 1,), 0), ((10**5, 3), 0), ((3, 70_001), 1), ((40, 999, 2), 1)]
)
def test_running_sums_do_not_drift(run, shape, axis):
    x = constant(*shape) * np.random.default_rng(0).integers(0, 2, shape).astype(np.float32)
    sums = run(lambda x: xp.cumsum(x, axis), x)
    np.testing.assert_allclose(sums, np.cumsum(x, axis, np.float64), rtol=2e-7)
    assert (np.diff(sums, axis=axis)[np.delete(x, 0, axis) == 0] == 0).all()
    slopes = run(nb.grad(lambda x, w: (xp.cumsum(x, axis) * w).sum()), x, x)
    expected = np.flip(np.cumsum(np.flip(x, axis), axis, np.float64), axis)
    np.testing.assert_allclose(slopes, expected, rtol=2e-7)


@pytest.mark.parametrize(("segments", "row"), [(3, ()), (3, (17,)), (2 * 10**6, ())])
def test_segment_sums_do_not_drift(run, segments, row):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(200_000) < 0.8, 1, rng.integers(0, segments, 200_000))
    sums = run(lambda x, i: xp.segment_sum(x, i, segments), constant(len(ids), *row), ids)
    counts = np.bincount(ids, minlength=segments)
    np.testing.assert_allclose(sums.T, np.broadcast_to(100.1 * counts, sums.T.shape), rtol=1e-5)


def test_segment_sums_are_exact_for_small_integers_under_vmap(run):
    rng = np.random.default_rng(0)
    ids, x = rng.integers(0, 2, (3, 140_000)), rng.integers(-9, 9, (3, 140_000, 2)).astype(float)
    sums = run(nb.vmap(lambda x, i: xp.segment_sum(x, i, 2)), x, ids)
    np.testing.assert_array_equal(sums, np.einsum("bmk,bms->bsk", x, np.eye(2)[ids]))


def test_the_gradient_of_a_long_loops_constant_does_not_drift(run):
    def loss(b, xs):
        return nb.scan(lambda c, x: (c, b * x), 0.0, xs)[1].sum()

    np.testing.assert_allclose(
        run(nb.grad(loss), np.float32(1), constant(10_000)), 100.1e4, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("x", "order"),
    [
        ([3e20, 4e20], 2),
        ([3e-30, 4e-30], 2),
        ([2e38, 2e38], 2),
        ([1e-6, 0], 8),
        ([20, 1], 32),
        ([1e30, 1e30], 3),
        ([1e-30, 2e-30], -4),
        ([1e-30, 1], -2),
    ],
)
def test_a_norm_that_fits_is_found(run, x, order):
    value, slope = run(nb.value_and_grad(lambda x: nb.linalg.norm(x, order)), np.float32(x))
    unit = max(x) if order > 0 else min(x)
    expected = unit * np.linalg.norm(np.divide(x, unit), order)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    np.testing.assert_allclose(slope, np.divide(x, expected) ** (order - 1), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("scale", [1e-20, 1e-30, 1e20])
def test_the_derivative_of_an_svd_holds_at_any_scale(run, scale):
    def corner(a):
        u, _, vt = nb.linalg.svd(a, full_matrices=False)
        return (u @ vt)[0, 1]

    a = np.random.default_rng(0).normal(size=(4, 3))
    slope = run(nb.grad(corner), (a * scale).astype(np.float32))
    np.testing.assert_allclose(slope * scale, nb.grad(corner)(nb.asarray(a)), atol=1e-5)


def top_vector(a):
    v = nb.linalg.eigh(a)[1][:, -1]
    return v[0] * v[2]


def top_singular_pair(a):
    u, s, vt = nb.linalg.svd(a, full_matrices=False)
    return (u[:, :1] * s[:1] @ vt[:1])[1, 0]


def first_direction(a):
    q, r = nb.linalg.qr(a)
    return q[1, 0] * r[0, 2]


def through_products(a):
    v = nb.linalg.eigh(a)[1]
    return (xp.tanh(xp.ones((2, 3), a.dtype) @ v) ** 2).take(xp.asarray([2]), 1).sum()


RANK_ONE = np.outer([1.0, 2, 0, 0], [3.0, 0, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, nb.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize(
    ("f", "a"),
    [
        (top_vector, np.diag([1.0, 1, 5])),
        (through_products, np.diag([1.0, 1, 5])),
        (top_singular_pair, RANK_ONE),
        (top_singular_pair, RANK_ONE.T),
        (first_direction, RANK_ONE),
    ],
)
def test_an_unused_result_with_no_derivative_spoils_nothing(run, f, a, wrap):
    steps = 1e-6 * np.eye(a.size).reshape(-1, *a.shape)
    expected = [(f(nb.asarray(a + h)) - f(nb.asarray(a - h))).item() / 2e-6 for h in steps]
    for derivative in (nb.grad, nb.jacfwd):
        np.testing.assert_allclose(run(derivative(wrap(f)), a).ravel(), expected, atol=1e-5)


def test_results_stay_unused_beyond_a_compiled_factorisation():
    eigh = nb.compile(nb.linalg.eigh, backend="numpy")
    slope = nb.grad(lambda a: (v := eigh(a)[1][:, 2])[0] * v[2])(xp.diag(xp.asarray([1.0, 1, 5])))
    assert slope.tolist() == [[0, 0, 0.125], [0, 0, 0], [0.125, 0, 0]]


def test_a_vector_that_has_no_derivative_gets_no_number(run):
    def logarithm(a):  # at the identity every cotangent of the vectors happens to be zero
        w, v = nb.linalg.eigh(a)
        return (v * xp.log(w) @ v.T)[0, 1]

    assert np.isnan(run(nb.grad(logarithm), np.eye(2))).any()
    assert np.isnan(run(nb.grad(lambda a: nb.linalg.qr(a)[0][2, 1]), RANK_ONE)).any()


@pytest.mark.parametrize(
    "f",
    [
        lambda a: xp.log(xp.diagonal(nb.linalg.cholesky(a))).sum(),
        lambda a: ((low := nb.linalg.cholesky(a)) @ low).sum(),
        lambda a: nb.linalg.solve(a, xp.ones(2, a.dtype)).sum(),
        lambda a: nb.linalg.inv(a)[0, 1],
        lambda a: nb.linalg.slogdet(a)[1],
    ],
)
def test_a_failed_matrix_that_is_dropped_spoils_nothing(run, f):
    good = np.array([[2.0, 1], [1, 3]])

    def kept(a):
        values = nb.vmap(f)(a * np.array([1.0, 0])[:, None, None])
        return xp.where(xp.isfinite(values), values, 0).sum()

    first = lambda a: nb.vmap(f)(xp.stack([a, a - good]))[0]
    for total in (kept, first):
        np.testing.assert_allclose(run(nb.grad(total), good), nb.grad(f)(nb.asarray(good)))


def test_a_branch_that_is_not_taken_raises_nothing(run):
    t = np.arange(4, dtype=np.float32)
    for i in (9, np.int64(9), nb.asarray(9)):
        pick = lambda t, i=i: nb.cond(nb.asarray(i) < 4, lambda: t[i], lambda: 0.0)
        assert run(pick, t) == 0
        assert run(nb.grad(pick), t).tolist() == [0] * 4
        assert run(nb.vmap(pick), np.stack([t, t])).tolist() == [0, 0]
    pick = lambda t, i: nb.cond(i < 4, lambda: t[i], lambda: 0.0)
    assert run(nb.vmap(pick, (None, 0)), t, [9, 2]).tolist() == [0, 2]
    assert run(lambda t: nb.while_loop(lambda c: c < 0, lambda c: t[9], t[1]), t) == 1
    n = 0
    assert run(lambda t: nb.cond(n != 0, lambda: t[1] * (1 / n), lambda: t[2]), t) == 2
    with pytest.raises(IndexError, match="index 9 is out of range"):
        run(lambda t: nb.cond(t[1] > 0, lambda: t[9], lambda: 0.0), t)
    with pytest.raises(ZeroDivisionError):
        run(lambda t: nb.cond(n == 0, lambda: t[1] * (1 / n), lambda: t[2]), t)


def logsumexp(x, axis, where=True):
    return scipy.special.logsumexp(np.where(where, x, -np.inf), axis)


def along_rows(f):
    return lambda x, axis: f(x.T)


# Ours, the judge, the degree in x if it has one, and whether it takes `where`.
REDUCTIONS = {
    **{n: (getattr(xp, n), getattr(np, n), 1, True) for n in ("sum", "mean", "std")},
    "var": (xp.var, np.var, 2, True),
    "max": (partial(xp.max, initial=-np.inf), partial(np.max, initial=-np.inf), 1, True),
    "min": (partial(xp.min, initial=np.inf), partial(np.min, initial=np.inf), 1, True),
    "prod": (xp.prod, np.prod, None, True),
    "logsumexp": (xp.logsumexp, logsumexp, None, True),
    **{
        n: (getattr(xp, n), getattr(np, n), 1, False)
        for n in "cumsum median ptp average nansum nanmean nanstd nanmax nanmin".split()
    },
    "cumprod": (xp.cumprod, np.cumprod, None, False),
    "nanvar": (xp.nanvar, np.nanvar, 2, False),
    "trapezoid": (xp.trapezoid, np.trapezoid, 1, False),
    "cov": (along_rows(xp.cov), along_rows(np.cov), 2, False),
    "corrcoef": (along_rows(xp.corrcoef), along_rows(np.corrcoef), 0, False),
    "quantile": (partial(xp.quantile, q=0.3), partial(np.quantile, q=0.3), 1, False),
    "weighted": (
        lambda x, axis: xp.average(x, axis, xp.full(len(x), 100, x.dtype)),
        np.mean,
        1,
        False,
    ),
    **{
        f"norm {k}": (partial(nb.linalg.norm, ord=k), partial(np.linalg.norm, ord=k), 1, False)
        for k in (1, 2, 5, -2)
    },
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_each_reduction_on_hard_values(run, name):
    ours, judge, degree, takes_where = REDUCTIONS[name]
    rng = np.random.default_rng(0)
    reduce = lambda x: ours(x, axis=0)
    for dtype in (xp.float16, xp.bfloat16):
        x = (1 + rng.normal(size=(1000, 2)) / 50) * (1 if degree is None else 50)
        x = x.astype(dtype)
        expected, eps = judge(x.astype(float), axis=0), float(xp.finfo(dtype).eps)
        np.testing.assert_allclose(run(reduce, x).astype(float), expected, rtol=eps)

    x = 1 + rng.random((9, 2))
    for scale in () if degree is None else (1e-18, 1e18) if degree == 2 else (1e-30, 1e30):
        scaled = (x * scale).astype(np.float32)
        np.testing.assert_allclose(run(reduce, scaled), judge(x, axis=0) * scale**degree, rtol=1e-4)
        slope = nb.grad(lambda x: reduce(x).sum())
        expected = np.asarray(slope(nb.asarray(x)))
        np.testing.assert_allclose(run(slope, scaled) / scale ** (degree - 1), expected, atol=1e-4)

    keep = np.arange(18).reshape(9, 2) % 3 > 0
    for hidden in (np.nan, np.inf) if takes_where else ():
        total = nb.value_and_grad(lambda x: ours(x, axis=0, where=keep).sum())
        value, slope = run(total, np.where(keep, x, hidden))
        np.testing.assert_allclose(value, judge(x, axis=0, where=keep).sum())
        np.testing.assert_allclose(slope, np.where(keep, total(nb.asarray(x))[1], 0))


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e-25), ("float32", 1e25), ("float16", 300)]
)
def test_slopes_fit_where_a_square_does_not(run, dtype, size):
    y, x = np.asarray([3 * size, 4 * size], dtype)
    slopes = run(nb.grad(xp.arctan2, (0, 1)), y, x)
    np.testing.assert_allclose(np.float64(slopes) * size, [4 / 25, -3 / 25], rtol=3e-3)
    if size > 1:
        np.testing.assert_allclose(float(run(nb.grad(xp.arccosh), x)) * size, 1 / 4, rtol=3e-3)
    assert run(nb.grad(xp.arctan), np.asarray(np.inf, dtype)) == 0


def test_round_and_sinc_keep_the_digits_of_large_values(run):
    x = np.float32([1e37, 1.5, 0, np.inf])
    for decimals in (3, 40):
        np.testing.assert_array_equal(run(partial(xp.round, decimals=decimals), x), x)
    x = np.float32([1.0001, -2.9999, 1000.001, 30000.25])
    np.testing.assert_allclose(run(xp.sinc, x), np.sinc(x.astype(float)), rtol=1e-6)


def test_a_power_that_fits_in_float16_is_found(run):
    np.testing.assert_allclose(run(lambda x: x**-2, np.float16(300)), 300.0**-2, rtol=5e-3)


@pytest.mark.max
def test_a_decaying_average_reaches_zero_on_max_and_other_subnormals_stay():
    def step(m, g):
        return 0.9 * m + 0.1 * g, 0.75 * m, 2 * m + g

    m, g = np.float32([1e-44, -1e-39, 2e-38, 1, np.nan]), np.zeros(5, np.float32)
    expected = step(m, g)
    np.testing.assert_array_equal(nb.compile(step, backend="max", exact=True)(m, g), expected)
    expected[0][:2] = 0
    np.testing.assert_array_equal(nb.compile(step, backend="max")(m, g), expected)


def test_signed_and_unsigned_integers_compare_exactly(run):
    signed, unsigned = np.int64([[-1], [2**53], [2**53 + 1]]), np.uint64([2**53, 2**64 - 1])
    relations = lambda a, b: [a == b, a != b, a < b, a >= b, b <= a, b > a]
    np.testing.assert_array_equal(run(relations, signed, unsigned), relations(signed, unsigned))


def test_integer_coordinates_keep_their_gaps(run):
    y, down = np.float32([1, 4, 9, 16]), np.uint8([200, 150, 20, 0])
    assert run(xp.trapezoid, y, down) == np.trapezoid(y, down.astype(float))
    seconds = 1_700_000_000 + np.array([0, 1, 3, 7])
    np.testing.assert_allclose(run(xp.gradient, y, seconds), np.gradient(y, seconds), 1e-6)


def test_a_central_difference_does_not_read_its_centre(run):
    f = np.float32([1, 1e9, 3, 4, np.nan, 8])
    np.testing.assert_allclose(run(xp.gradient, f), np.gradient(f), 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_estimates_from_16_bit_samples(dtype):
    x = xp.asarray(np.random.default_rng(0).normal(300, 200, 1000), dtype)
    exact, close = np.asarray(x, float), partial(np.testing.assert_allclose, rtol=1e-2)
    options = {"bins": 7, "range": (0, 601), "density": True}
    close(
        xp.histogram(x, weights=abs(x) * 8, **options)[0],
        np.histogram(exact, weights=abs(exact), **options)[0],
    )
    close(np.asarray(xp.polyfit(x, abs(x), 2), float), np.polyfit(exact, abs(exact), 2))
    close(nb.scipy.stats.gaussian_kde(x * 2)(x[:3]), scipy.stats.gaussian_kde(exact * 2)(exact[:3]))
    with nb.default_dtype(dtype):
        assert nb.scipy.stats.rankdata(x).tolist() == scipy.stats.rankdata(exact).tolist()
