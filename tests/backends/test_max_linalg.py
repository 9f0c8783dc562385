"""Systems, determinants and Cholesky factors on the engine: alone, across lanes and by blocks."""

import itertools

import numpy as np
import pytest
import scipy.linalg

import nabla as nb
from nabla.backends.max.cpu import runner

pytestmark = pytest.mark.max
la, rng = nb.linalg, np.random.default_rng(0)


@pytest.fixture(autouse=True)
def never_on_the_host(monkeypatch):
    monkeypatch.delattr(runner.Sized, "_call_host")


def on_max(f, **options):
    return nb.compile(f, backend="max", fullgraph=True, **options)


def everything(a, definite, b):
    triangles = [la.solve_triangular(definite, b, lower=lower) for lower in (True, False)]
    solutions = [la.solve(a, b), la.solve(a.mT, b), *triangles]
    return [*solutions, *la.slogdet(a), la.det(a / a.shape[-1] ** 0.4), la.cholesky(definite)]


def by_numpy(a, definite, b):
    a, definite, b = (x.astype(np.float64) for x in (a, definite, b))
    solutions = [np.linalg.solve(x, b) for x in (a, a.mT, np.tril(definite), np.triu(definite))]
    determinants = [*np.linalg.slogdet(a), np.linalg.det(a / a.shape[-1] ** 0.4)]
    return [*solutions, *determinants, np.linalg.cholesky((definite + definite.mT) / 2)]


def operands(batch, n, k, dtype):
    a, skew = rng.normal(size=(2, *batch, n, n))
    definite = a @ a.mT / n + np.eye(n) + (skew - skew.mT) / n
    return [x.astype(dtype) for x in (a, definite, rng.normal(size=(*batch, n, k)))]


def assert_close(found, expected, tolerance):
    for x, y in zip(found, expected, strict=True):
        y = np.asarray(y, np.float64)
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(x).astype(np.float64), y, 0, tolerance * scale)


SIZES = [((), 1, 1), ((), 3, 6), ((3,), 9, 70), ((2, 7), 2, 1), ((19,), 12, 67), ((5,), 33, 2)]
SIZES += [((), 64, 9), ((), 65, 1), ((2,), 97, 40), ((), 290, 3), ((0,), 3, 2), ((), 3, 0)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_values(sizes, dtype):
    args = operands(*sizes, dtype)
    found = on_max(everything)(*args)
    assert all(x.dtype == dtype for x in found)
    assert_close(found, by_numpy(*args), 2e-5 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("dtype", [nb.bfloat16, nb.float16])
def test_half_precision(dtype):
    args = [nb.asarray(x).astype(dtype) for x in operands((), 5, 2, "float32")]
    assert_close(on_max(everything)(*args), everything(*args), 1e-2)


@pytest.mark.parametrize("n", [4, 70])
def test_a_symbolic_batch_and_symbolic_columns(n):
    run = on_max(everything, dynamic_dims={0: {0: "b"}, 1: {0: "b"}, 2: {0: "b", 2: "k"}})
    for count, k in (1, 1), (3, 65), (4, 100):
        args = operands((count,), n, k, "float64")
        assert_close(run(*args), by_numpy(*args), 1e-10)


def test_a_matrix_has_the_same_bits_alone_and_in_a_batch():
    args, alone = operands((11,), 7, 3, "float64"), on_max(everything)
    for i, together in enumerate(zip(*on_max(nb.vmap(everything))(*args))):
        for x, y in zip(alone(*(x[i] for x in args)), together):
            np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("n", [3, 20, 70])
def test_a_failure_is_what_it_is_eagerly_and_spoils_one_matrix(n):
    a, definite, b = operands((9,), n, 2, "float32")
    for x in a, definite:
        x[0, 1, 0], x[1, 0, -1], x[2, -1, -1], x[3, -1, 1] = np.nan, np.inf, np.inf, -np.inf
        x[4, :, 1], x[4, 1], x[5] = 0, 0, 0
    definite[6, -1, -1], definite[7, 0, 0] = -1, -1
    found, eager = (
        on_max(everything)(a, definite, b),
        everything(*map(nb.asarray, (a, definite, b))),
    )
    assert np.isnan(eager[0][:6]).all() and np.isnan(eager[-1][:8]).all()
    assert np.isfinite(eager[2][1]).all()  # whose infinity is in the other triangle
    assert_close(found, eager, 1e-5)


def test_a_nan_on_the_right_reaches_only_what_depends_on_it():
    a, b = np.triu(np.ones((3, 3))), np.array([[np.nan, 1], [1, 1], [1, 1]])
    expected = scipy.linalg.solve_triangular(a, b, check_finite=False)
    for solve in la.solve_triangular, on_max(la.solve_triangular):
        np.testing.assert_array_equal(solve(a, b), expected)


def test_small_whole_numbers_are_singular_when_they_should_be():
    entries = np.array([*itertools.product(range(-6, 7), repeat=4)], np.float32).reshape(-1, 2, 2)
    singular = entries[:, 0, 0] * entries[:, 1, 1] == entries[:, 0, 1] * entries[:, 1, 0]
    np.testing.assert_array_equal(np.isnan(on_max(la.inv)(entries)).all((1, 2)), singular)
    np.testing.assert_array_equal(np.asarray(on_max(la.det)(entries)) == 0, singular)


@pytest.mark.parametrize("n", [6, 100])
def test_float32_is_factored_in_float64(n):
    q = np.linalg.qr(rng.normal(size=(n, n)))[0]
    a = ((q * np.geomspace(1, 1e-6, n)) @ q.T).astype(np.float32)
    a, b = np.maximum(a, a.T), np.ones(n, np.float32)
    found = on_max(lambda a, b: [la.solve(a, b), la.cholesky(a).diagonal().min()])(a, b)
    wide = a.astype(np.float64)
    assert_close(found, [np.linalg.solve(wide, b), np.linalg.cholesky(wide).diagonal().min()], 2e-7)


@pytest.mark.parametrize("n", [3, 130])
def test_gradients_in_a_loop(n):
    def loss(a, definite, b):
        def step(total, scale):
            results = everything(a * scale, definite * scale, b)
            return total + sum(nb.sin(x / n).sum() for x in results[:6] + results[7:]), None

        return nb.scan(step, b.sum(), nb.asarray(np.array([1.0, 2.0])))[0]

    args, gradient = operands((), n, 2, "float64"), nb.grad(loss, argnums=(0, 1, 2))
    assert_close(on_max(gradient)(*args), gradient(*map(nb.asarray, args)), 1e-8)
