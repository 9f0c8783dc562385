"""`nb.linalg` against NumPy and SciPy. The table in test_primitives.py checks its rules."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg
from numpy import inf
from numpy.testing import assert_allclose

import nabla as nb
from nabla import linalg

rng = np.random.default_rng(0)
A, B, TALL = rng.normal(size=(2, 4, 4)), rng.normal(size=(3, 1, 4, 2)), rng.normal(size=(2, 5, 3))
SPD, V, LOW_RANK = A @ A.mT + np.eye(4), rng.normal(size=4), TALL[..., :2] @ A[:, :2, :3]

CALLS = {
    "solve": lambda la, to: la.solve(to(A), to(B)),
    "solve one matrix": lambda la, to: la.solve(to(A[0]), to(B)),
    "solve a vector": lambda la, to: la.solve(to(A), to(V)),
    "inv": lambda la, to: la.inv(to(A)),
    "det": lambda la, to: la.det(to(A)),
    "slogdet": lambda la, to: la.slogdet(to(A)),
    "cholesky": lambda la, to: (la.cholesky(to(SPD)), la.cholesky(to(SPD), upper=True)),
    "eigh": lambda la, to: la.eigh(to(SPD)),
    "eigvalsh": lambda la, to: (la.eigvalsh(to(A), "L"), la.eigvalsh(to(A), "U")),
    "qr": lambda la, to: (*la.qr(to(TALL)), *la.qr(to(TALL), "complete"), la.qr(to(B), "r")),
    "svd": lambda la, to: (*la.svd(to(TALL)), *la.svd(to(TALL.mT), False), la.svdvals(to(B))),
    "pinv": lambda la, to: (la.pinv(to(TALL)), la.pinv(to(LOW_RANK), rtol=1e-4)),
    "lstsq": lambda la, to: la.lstsq(to(B[0, 0]), to(A[0])),
    "lstsq of a vector": lambda la, to: la.lstsq(to(B[0, 0]), to(V)),
    "matrix_rank": lambda la, to: la.matrix_rank(to(LOW_RANK)),
    "matrix_power": lambda la, to: tuple(la.matrix_power(to(A), n) for n in (-2, 0, 1, 5)),
    "vector_norm": lambda la, to: la.vector_norm(to(B), axis=(3, 0), ord=3, keepdims=True),
    "matrix_norm": lambda la, to: (la.matrix_norm(to(B)), la.matrix_norm(to(B), ord=1)),
    "diagonals": lambda la, to: (la.diagonal(to(TALL), offset=-1), la.trace(to(A), offset=1)),
    "empty": lambda la, to: (
        la.det(to(A[:, :0, :0])),
        la.inv(to(A[:0])),
        la.solve(to(A), to(A[..., :0])),
        la.norm(to(V[:0] if la is linalg else 0 * V), inf),  # NumPy gives this 0 only from 2.3
    ),
}


def several(out):
    return out if isinstance(out, tuple) else (out,)


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-10), ("float32", 1e-4)])
@pytest.mark.parametrize("name", CALLS)
def test_values_match_numpy(name, dtype, tolerance):
    expected = several(CALLS[name](np.linalg, lambda x: x.astype(dtype)))
    call = lambda: CALLS[name](linalg, lambda x: nb.asarray(x, dtype))
    for results in (call(), nb.compile(call, backend="numpy")()):
        for found, wanted in zip(several(results), expected, strict=True):
            assert found.shape == wanted.shape and found.dtype in (wanted.dtype, np.int64)
            assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("n", [3, 40])
def test_solve_triangular_matches_scipy(n):
    a, b = rng.normal(size=(2, n, n)) / n + 2 * np.eye(n), rng.normal(size=(2, n, 2))
    for options in itertools.product("NT", [False, True], [False, True]):
        expected = [scipy.linalg.solve_triangular(*pair, *options) for pair in zip(a, b)]
        assert_allclose(linalg.solve_triangular(a, b, *options), expected, atol=1e-12)


@pytest.mark.parametrize(
    "order, axis",
    [(order, -2) for order in (None, 0, 1, 2, 3, 0.5, -1, inf, -inf)]
    + [(order, (2, 1)) for order in (None, "fro", "nuc", 1, -1, 2, -2, inf, -inf)]
    + [(None, None)],
)
def test_norms_match_numpy(order, axis):
    for keepdims in (False, True):
        expected = np.linalg.norm(TALL, order, axis, keepdims)
        assert_allclose(np.asarray(linalg.norm(TALL, order, axis, keepdims)), expected, strict=True)


def test_16_bit_floats_are_widened_inside():
    assert linalg.norm(np.full(4, 300, np.float16)).item() == 600
    assert linalg.inv(np.eye(2, dtype=np.float16) * 4).tolist() == [[0.25, 0], [0, 0.25]]


@pytest.mark.parametrize("order", [2, 3])
def test_a_norm_at_zero_has_no_slope_and_no_wrong_curvature(order):
    square = lambda x: linalg.norm(x, order) ** 2
    with nb.debug.nans():
        assert nb.grad(square)(nb.zeros(2)).tolist() == [0, 0]
    for outer, inner in itertools.product([nb.jacfwd, nb.jacrev], repeat=2):
        assert np.isnan(outer(inner(square))(nb.zeros(2)).tolist()).all()


def leibniz(a):
    """The determinant as a polynomial, whose derivatives need no rule."""
    n = a.shape[0]
    orders = np.array(list(itertools.permutations(range(n))))
    signs = np.linalg.det(np.eye(n)[orders])
    factors = [(a[i] * np.eye(n)[orders[:, i]]).sum(1) for i in range(n)]
    return math.prod(factors) @ signs


@pytest.mark.parametrize("rank", [0, 1, 2, 3, 4])
def test_det_has_its_gradient_and_hessian_at_any_rank(rank):
    rounded, exact = A[0, :, :rank] @ A[1, :rank], np.diag(np.arange(4) < rank) * 2.0
    for a in (rounded, exact):
        assert_allclose(nb.grad(linalg.det)(a), nb.grad(leibniz)(a), atol=1e-10)
        for outer, inner in itertools.product([nb.jacfwd, nb.jacrev], repeat=2):
            assert_allclose(outer(inner(linalg.det))(a), nb.hessian(leibniz)(a), atol=1e-10)


@pytest.mark.parametrize("a", [np.eye(3), np.diag([3.0, 1, 0]), np.arange(9.0).reshape(3, 3)])
@pytest.mark.parametrize("outer", [nb.jacfwd, nb.jacrev])
def test_det_has_a_third_derivative(a, outer):
    found, expected = (outer(nb.hessian(f))(a) for f in (linalg.det, leibniz))
    assert_allclose(found, expected, atol=1e-10)


def test_equal_eigenvalues_leave_their_sum_and_the_pseudo_inverse_differentiable():
    eye = np.eye(3)
    assert_allclose(nb.grad(lambda a: linalg.eigh(a).eigenvalues.sum())(eye), eye)
    assert_allclose(nb.grad(lambda a: linalg.norm(a, "nuc"))(eye), eye)
    assert_allclose(nb.jvp(linalg.pinv, (eye,), (A[0, :3, :3],))[1], -A[0, :3, :3])


def test_pinv_is_differentiable_among_matrices_of_one_rank():
    f = lambda x: linalg.pinv(x @ A[0, :2, :3])
    x, dx = TALL[0, :, :2], TALL[1, :, :2]
    expected = (f(x + 1e-6 * dx) - f(x - 1e-6 * dx)) / 2e-6
    assert_allclose(nb.jvp(f, (x,), (dx,))[1], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "function, bad",
    [(linalg.inv, 0.0), (linalg.cholesky, -1.0), (linalg.svdvals, inf), (linalg.eigvalsh, np.nan)],
)
def test_a_failure_is_nan_and_spares_the_rest_of_the_batch(function, bad):
    out = np.asarray(function(np.stack([SPD[0], np.full((4, 4), bad)])))
    assert np.isnan(out[1]).all()
    assert_allclose(out[0], function(SPD[0]))


def test_one_newton_step_solves_a_quadratic():
    f = lambda x: x @ SPD[0] @ x / 2 - x @ V
    step = nb.compile(lambda x: x - linalg.solve(nb.hessian(f)(x), nb.grad(f)(x)), backend="numpy")
    assert_allclose(step(np.ones(4)), np.linalg.solve(SPD[0], V))


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: linalg.inv(TALL), ValueError, r"inv: .*\(\.\.\., n, n\).*\(2, 5, 3\)"),
        (lambda: linalg.svd(V), ValueError, r"svd: .*\(4,\)"),
        (lambda: linalg.solve(A, A[:, 0]), ValueError, r"solve: .*b\[\.\.\., None\]"),
        (lambda: linalg.solve(A, B[:, 0]), ValueError, "solve: .*do not broadcast"),
        (lambda: linalg.norm(A[0], 3), ValueError, "norm: .*not 3"),
        (lambda: linalg.norm(V, "fro"), ValueError, "norm: .*'fro'"),
        (lambda: linalg.norm(A, 2), ValueError, "norm: needs one or two axes"),
        (lambda: linalg.qr(A, "raw"), ValueError, "qr: mode"),
        (lambda: nb.jacfwd(linalg.svd)(TALL), TypeError, "full_matrices=False"),
    ],
)
def test_mistakes_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()
