"""What the table cannot ask SciPy: failures, pytrees, minimisation, export and error messages."""

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.special
from scipy_table import INPUTS, NABLA, function
from second_order import assert_close, check_batched_and_compiled, check_second_order

import nabla as nb
from nabla.errors import NotDifferentiableError
from nabla.scipy import linalg, ndimage, special, stats
from nabla.scipy.optimize import minimize
from nabla.scipy.sparse.linalg import bicgstab, cg, gmres

rng = np.random.default_rng(0)
A, S, Y = INPUTS["A"], INPUTS["S"], INPUTS["y"]


@pytest.mark.parametrize("solve", [cg, bicgstab, gmres])
def test_iterative_solvers(solve):
    wind = 0 if solve is cg else 0.3
    matrix = -2.1 * np.eye(40) + (1 + wind) * np.eye(40, k=1) + (1 - wind) * np.eye(40, k=-1)
    b = rng.normal(size=40)
    x, info = solve(lambda v: {"v": matrix @ v["v"]}, {"v": 1e-200 * b}, tol=1e-11)
    assert info == 0 and solve(matrix, b, maxiter=1)[1] == 1
    assert_close(x["v"] * 1e200, np.linalg.solve(matrix, b), 1e-7)
    assert_close(solve(matrix, 0 * b, b), (0 * b, 0))
    assert_close(solve(np.eye(40), b), (b, 0))
    singular = np.diag([1.0, 0.0])
    assert solve(singular, np.ones(2))[1] > 0
    assert np.isnan(nb.grad(lambda b: solve(singular, b)[0].sum())(np.ones(2))).all()


def rosenbrock(x, a=1.0):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (a - x[:-1]) ** 2).sum()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minimize_finds_rosenbrocks_valley(dtype):
    run = nb.compile(lambda x: minimize(rosenbrock, x, method="BFGS", tol=1e-3), fullgraph=True)
    result = run(np.array([-1.2, 1, 0.3], dtype))
    assert result.success and result.status == 0 and result.nit < result.nfev < 100
    assert_close([result.x, result.fun], [np.ones(3), 0], 0, 1e-3)


def test_a_minimum_has_derivatives_and_a_failure_has_none():
    def best(y, **options):
        f = lambda x, y: nb.cosh(x - y).sum() + x @ S @ x
        return minimize(f, 0 * Y, (y,), method="bfgs", options={"gtol": 1e-12} | options)

    judge = scipy.optimize.fsolve(lambda x: np.sinh(x - Y) + 2 * S @ x, 0 * Y, xtol=1e-12)
    assert_close(best(nb.asarray(Y)).x, judge)
    check_batched_and_compiled(lambda y: best(y).x, [Y])
    check_second_order(lambda y: best(y)[0:4:3], [Y], step=1e-4)
    assert best(Y, maxiter=1).status == 1
    assert np.isnan(nb.grad(lambda y: best(y, maxiter=1).x.sum())(Y)).all()
    unbounded = minimize(lambda x: x.sum(), Y, method="BFGS")
    assert not unbounded.success and unbounded.status == 3


def test_one_matrix_of_a_batch_fails_alone():
    stack = np.stack([A, 1e7 * A, 30 * A])
    expected = [scipy.linalg.expm(A), np.nan * A, scipy.linalg.expm(30 * A)]
    assert_close(linalg.expm(stack), np.stack(expected))
    roots = linalg.sqrtm(np.stack([S @ S, -S, np.outer(Y, Y)]))
    assert_close(roots, np.stack([S, np.nan * S, np.outer(Y, Y) / (Y @ Y) ** 0.5]), 1e-6, 1e-6)
    solved = linalg.lu_solve(linalg.lu_factor(stack), np.stack([Y] * 3))
    assert_close(solved, np.linalg.solve(stack, Y))
    assert linalg.lu_factor(np.nan * A)[1].tolist() == [0, 1, 2]
    assert_close(linalg.hilbert(3), scipy.linalg.hilbert(3), 1e-6)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize("order", [0, 1])
def test_map_coordinates_has_jaxs_modes(mode, order):
    at = rng.uniform(-6, 9, (2, 30))
    for image in (INPUTS["I"], (9 * INPUTS["I"]).astype(int)):
        expected = scipy.ndimage.map_coordinates(image, at, None, order, f"grid-{mode}", 2)
        assert_close(ndimage.map_coordinates(image, at, order, mode, 2), expected)
    assert np.isnan(ndimage.map_coordinates(Y, [np.nan], order, mode))


def test_an_estimate_is_a_pytree_and_resamples():
    kde = stats.gaussian_kde(INPUTS["x"], 0.5)
    draws = nb.compile(lambda kde: kde.resample(nb.random.key(0), (4000,)), fullgraph=True)(kde)
    assert draws.shape == (1, 4000)
    assert_close((draws < 0).astype(float).mean(), kde.integrate_box_1d(-np.inf, 0.0), 0, 0.03)


def test_an_exported_function_keeps_its_derivatives(tmp_path):
    f = lambda y: special.ndtri(nb.sigmoid(cg(S, y, tol=1e-12)[0])).sum()
    nb.export(f, Y).save(tmp_path / "f.nabla")
    assert_close(nb.hessian(nb.load(tmp_path / "f.nabla"))(Y), nb.hessian(f)(Y))


MISTAKES = {
    "special.ndtri(x, u)": (TypeError, r"ndtri\(p\): too many"),
    "special.betaln(x, y)": (ValueError, r"betaln: shapes \(4,\) and \(3,\)"),
    "special.factorial(k, exact=True)": (ValueError, "math.factorial"),
    "special.polygamma(-1, x)": (ValueError, "integers from 0 up"),
    "special.sici": (AttributeError, "use SciPy's, through nb.pure_callback"),
    "linalg.pascal": (AttributeError, r"nb.asarray\(scipy.linalg.pascal"),
    "linalg.cho_solve(S, y)": (TypeError, "as cho_factor gives"),
    "linalg.lu_solve(linalg.lu_factor(A), x)": (ValueError, r"lu_solve: b of shape \(4,\)"),
    "linalg.qr(A, pivoting=True)": (ValueError, "pivoting must be False"),
    "linalg.expm(B)": (ValueError, "expm: expected matrices"),
    "stats.gamma.logpdf(x)": (TypeError, r"gamma.logpdf\(x, a, loc, scale\): missing"),
    "stats.gamma.ppf(u, a)": (NotImplementedError, "gamma.ppf is not provided"),
    "stats.multivariate_normal.logpdf(x, x, S)": (ValueError, "must have shapes"),
    "stats.gaussian_kde(x, 'wide')": (ValueError, "bw_method must be"),
    "signal.convolve(I, I.T, 'valid')": (ValueError, "at least as large"),
    "signal.convolve2d(I, B, boundary='wrap')": (ValueError, "fills with 0 only"),
    "ndimage.map_coordinates(I, [x, x], 3)": (ValueError, "order must be 0 or 1"),
    "interpolate.RegularGridInterpolator((b,), x)": (ValueError, "axis 0 must increase"),
    "interpolate.RegularGridInterpolator((a,), x, bounds_error=True)(x)": (ValueError, "outside"),
    "optimize.minimize(xp.sum, x, method='CG')": (ValueError, "method must be 'BFGS'"),
    "optimize.minimize(xp.sin, x, method='BFGS')": (TypeError, "must return a scalar"),
    "optimize.minimize(xp.sum, x, method='BFGS', options={'eps': 1})": (ValueError, "not 'eps'"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes(case):
    (names, f), (error, message) = function(case, NABLA), MISTAKES[case]
    with pytest.raises(error, match=message):
        f(*(nb.asarray(INPUTS[name]) for name in names))


def test_a_missing_slope_matters_only_if_it_is_asked_for():
    assert_close(nb.compile(nb.grad(special.betainc, 2))(2.0, 1.0, 0.25), 0.5, 1e-6)
    with pytest.raises(NotDifferentiableError, match="betainc has no derivative in a"):
        nb.grad(special.betainc)(2.0, 1.0, 0.25)


def test_mixed_partials_taken_one_argument_at_a_time():
    log_share = lambda a, x: nb.log(special.gammainc(a, x))
    in_x = lambda a: np.exp(-1) / scipy.special.gamma(a) / scipy.special.gammainc(a, 1)
    for first in (0, 1):
        found = nb.grad(nb.grad(log_share, first), 1 - first)(2.0, 1.0)
        assert_close(found, (in_x(2.0001) - in_x(1.9999)) / 2e-4, 1e-4)


@pytest.mark.parametrize(
    "a", [np.eye(3), np.linalg.qr(A)[0][:2], np.linalg.qr(A + 1j * S)[0][:, :2]]
)
def test_the_polar_factors_have_slopes_at_equal_singular_values(a):
    move = A[: len(a), : a.shape[1]].astype(a.dtype)
    ahead, behind = (scipy.linalg.polar(a + step * move) for step in (1e-6, -1e-6))
    for found, x, y in zip(nb.jvp(linalg.polar, (a,), (move,))[1], ahead, behind):
        np.testing.assert_allclose(found, (x - y) / 2e-6, atol=1e-7)


def test_imports_are_spelled_as_in_jax():
    from nabla.scipy.stats.norm import logpdf

    assert logpdf(1.0) == nb.scipy.stats.norm.logpdf(1.0)
    with pytest.raises(ImportError, match="use gammaln"):
        from nabla.scipy.special import loggamma  # noqa: F401


@pytest.mark.parametrize("solve", [bicgstab, gmres])
def test_complex_systems_converge_wherever_the_eigenvalues_lie(solve):
    b = np.sin(np.arange(32)) + 1j
    second = 2 * np.eye(32) - np.eye(32, k=1) - np.eye(32, k=-1)
    solved = lambda a: solve(a, b, tol=1e-11, maxiter=60)
    size = lambda x: (abs(x) ** 2).sum()
    for matrix in 1j * np.eye(32), np.diag(1j * np.arange(1, 33)), np.eye(32) + 5j * second:
        x, info = solved(matrix)
        assert info == 0
        np.testing.assert_allclose(x, np.linalg.solve(matrix, b), atol=1e-8)
    slope = nb.grad(lambda a: size(nb.linalg.solve(a, b)))(matrix)
    np.testing.assert_allclose(nb.grad(lambda a: size(solved(a)[0]))(matrix), slope, atol=1e-6)


def test_complex_values_are_interpolated():
    z = np.array([1 + 2j, 2 - 1j])
    assert ndimage.map_coordinates(z, [np.array([0.25])], 1).item() == 1.25 + 1.25j
    on_grid = nb.scipy.interpolate.RegularGridInterpolator([np.arange(2.0)], z)
    assert on_grid(np.array([0.25])).item() == 1.25 + 1.25j
