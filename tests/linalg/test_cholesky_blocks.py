"""The derivative of a Cholesky factor that is large enough to be taken by blocks."""

import numpy as np
import pytest

import nabla as nb

N, rng = 201, np.random.default_rng(0)


def draw(dtype):
    x = rng.normal(size=(N, N))
    return x + 1j * rng.normal(size=(N, N)) if dtype is complex else x


def definite(dtype=float):
    x = draw(dtype)
    return x @ x.conj().T / N + np.eye(N)


def slope(f, a, da, h=1e-6):
    return (np.asarray(f(a + h * da)) - np.asarray(f(a - h * da))) / (2 * h)


def loss(a):
    return nb.sin(nb.linalg.cholesky(a)).sum()


@pytest.mark.parametrize("dtype", [float, complex])
def test_forward(dtype):
    a, da = definite(dtype), draw(dtype)
    expected = slope(lambda x: np.linalg.cholesky(x / 2 + x.conj().T / 2), a, da)
    np.testing.assert_allclose(nb.jvp(nb.linalg.cholesky, (a,), (da,))[1], expected, atol=1e-7)


def test_reverse_on_complex_matrices():
    a, da = definite(complex), draw(complex)
    real = lambda t: abs(nb.linalg.cholesky(a + t * nb.asarray(da)) + 1).sum()
    np.testing.assert_allclose(nb.grad(real)(np.array(0.0)), slope(real, np.array(0.0), 1), 1e-6)


def test_reverse_to_the_second_order():
    a, da = definite(), draw(float)
    gradient, curvature = map(np.asarray, nb.jvp(nb.grad(loss), (a,), (da,)))
    np.testing.assert_allclose(gradient, gradient.T, atol=1e-12)
    np.testing.assert_allclose((gradient * da).sum(), slope(loss, a, da), rtol=1e-6)
    np.testing.assert_allclose(curvature, slope(nb.grad(loss), a, da), atol=1e-6)


def test_a_failed_matrix_that_nobody_reads_spoils_no_gradient():
    a = definite()
    both = lambda scale: nb.linalg.cholesky(scale * nb.asarray(np.stack([a, -a])))[0].sum()
    np.testing.assert_allclose(nb.grad(both)(np.array(1.0)), np.linalg.cholesky(a).sum() / 2)
