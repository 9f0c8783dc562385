"""Kernels, projections, diagonals and K-FAC against dense matrices, for each kind of layer."""

import numpy as np
import pytest
from layer_table import (
    SHAPES,
    case_of,
    close,
    cross_entropy,
    dense,
    flat,
    matrix_of,
    peak_of,
    recurrent,
)

import nabla as nb

KEY = nb.random.key(0)


@pytest.fixture(params=SHAPES, ids=lambda network: network.__name__)
def case(request):
    return case_of(request.param)


@pytest.fixture(params=["whole", pytest.param("batches", marks=pytest.mark.max)])
def data(request, case):
    """Batches are compiled, and so may move to MAX."""
    return (case.x, case.y) if request.param == "whole" else (case.batches(),)


def test_the_tangent_kernel(case, data):
    first = data[0] if len(data) == 1 else data
    close(nb.ntk(case.model)(case.params, first), np.inner(case.jacobians, case.jacobians))
    few = case.x[:2], case.y[:2]
    close(nb.ntk(case.loss)(case.params, few, first), case.gradients[:2] @ case.gradients.T)


def test_dots_and_diagonals(case, data):
    close(
        nb.gradient_dots(case.loss)(case.params, case.params, *data),
        case.gradients @ flat(case.params),
    )
    close(flat(nb.fisher_diagonal(case.loss)(case.params, *data)), (case.gradients**2).sum(0))
    diagonal = nb.gauss_newton_diagonal(case.model, cross_entropy)(case.params, *data)
    close(flat(diagonal), np.diag(case.gauss_newton))


def test_projections_are_one_linear_map_of_the_gradients(case, data):
    features = np.asarray(nb.projected_grad(case.loss, 2000, KEY)(case.params, *data))
    # The gradient of this is its example, so the unit vectors show the map.
    linear = lambda params, g: nb.ravel(params)[0] @ g
    projection = nb.projected_grad(linear, 2000, KEY)(case.params, np.eye(case.gradients.shape[1]))
    close(features, case.gradients @ np.asarray(projection))
    norms = np.linalg.norm(case.gradients, axis=1)
    errors = (features @ features.T - case.gradients @ case.gradients.T) / np.outer(norms, norms)
    assert np.abs(errors).max() < 3 * 3 / 2000**0.5


def test_kfac_of_the_gauss_newton_matrix(case, data):
    found, expected = (
        nb.kfac(case.model, cross_entropy)(case.params, *data),
        case.kronecker(case.hessians),
    )
    close(matrix_of(found, case.params), expected)
    damped, v = expected + 0.3 * np.eye(len(expected)), case.params
    close(flat(found.solve(v, 0.3)), np.linalg.solve(damped, flat(v)))
    close(flat(found.power(found.power(v, -0.5, 0.3), -0.5, 0.3)), np.linalg.solve(damped, flat(v)))
    close(found.logdet(0.3), np.linalg.slogdet(damped)[1])
    close(np.sort(np.asarray(found.eigenvalues)), np.linalg.eigvalsh(expected))


@pytest.mark.parametrize("is_fisher", [True, pytest.param(False, marks=pytest.mark.max)])
def test_corrected_eigenvalues_are_the_exact_curvature(case, data, is_fisher):
    middle = np.einsum("nc,nd->ncd", case.slopes, case.slopes) if is_fisher else case.hessians
    functions = [case.loss] if is_fisher else [case.model, cross_entropy]
    found = nb.kfac(*functions, corrected=True)(case.params, *data)
    rough, exact = case.kronecker(middle), case._replace(hessians=middle).gauss_newton
    start, matrix = 0, matrix_of(found, case.params)
    for w in case.params.values():
        own = (slice(start, start := start + w.size),) * 2
        values, vectors = np.linalg.eigh(rough[own])
        vectors = vectors[:, values > 1e-9]  # those of a repeated zero are arbitrary
        along = np.diag(vectors.T @ exact[own] @ vectors)
        close(matrix[own] @ vectors, vectors * along, 1e-6)
        close(np.trace(matrix[own]), np.trace(exact[own]))


@pytest.mark.max
def test_operators_over_batches(case):
    model = lambda params, x, y: nb.vmap(case.model, (None, 0))(params, x)
    mean = lambda out, x, y: nb.vmap(cross_entropy)(out, x, y).mean()
    found = nb.gauss_newton_operator(model, mean, reduction="mean")(case.params, case.batches())
    close(matrix_of(found, case.params), case.gauss_newton / len(case.x))
    total = lambda params, x, y: nb.vmap(case.loss, (None, 0, 0))(params, x, y).sum()
    vector, unravel = nb.ravel(case.params)
    hessian = nb.hessian(lambda v: total(unravel(v), case.x, case.y))(vector)
    found = nb.hessian_operator(total, reduction="sum")(case.params, case.batches())
    close(matrix_of(found, case.params), hessian)


@pytest.mark.parametrize("network", [dense, recurrent])
@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
def test_compiled_with_a_symbolic_batch(network, backend):
    case = case_of(network)

    def everything(params, x, y):
        matrix = nb.kfac(case.model, cross_entropy)(params, x, y)
        return (
            matrix,
            nb.fisher_diagonal(case.loss)(params, x, y),
            nb.ntk(case.loss)(params, (x, y)),
        )

    compiled = nb.compile(everything, backend=backend, dynamic_dims={"x": {0: "n"}, "y": {0: "n"}})
    compiled(case.params, case.x[:3], case.y[:3])
    matrix, diagonal, kernel = compiled(case.params, case.x, case.y)
    assert compiled.stats.misses == 1
    close(matrix_of(matrix, case.params), case.kronecker(case.hessians))
    close(flat(diagonal), (case.gradients**2).sum(0))
    close(kernel, case.gradients @ case.gradients.T)


def test_a_large_kernel_builds_no_jacobian():
    rng = np.random.default_rng(0)
    w, v, x = (rng.standard_normal(s, np.float32) / 9 for s in [(300, 200), (200, 4), (40, 300)])
    kernel = lambda: nb.ntk(lambda params, x: nb.tanh(x @ params[0]) @ params[1])([w, v], x)
    found, peak = peak_of(kernel)
    hidden = np.tanh(x @ w)
    slopes = (1 - hidden**2)[:, None] * v.T
    expected = (x @ x.T)[:, None, :, None] * np.inner(slopes, slopes)
    close(found, expected + np.einsum("ai,bi,cd->acbd", hidden, hidden, np.eye(4)), 1e-5)
    assert peak < 40 * 4 * w.nbytes / 10


def test_a_projection_depends_on_the_gradient_alone():
    """From the factors of a tied table or from the whole, and with a vector that is folded."""
    rng = np.random.default_rng(0)
    params, tokens = [rng.normal(size=(30, 20)), rng.normal(size=4100)], rng.integers(0, 30, (3, 2))
    loss = lambda p, t: nb.sin(p[0][t] @ p[0].T).sum() + nb.cos(p[1] * t[0]).sum()
    gradients = nb.vmap(nb.grad(loss), (None, 0))(params, tokens)
    linear = lambda params, g: nb.ravel(params)[0] @ nb.ravel(g)[0]
    found = nb.projected_grad(loss, 900, KEY)(params, tokens)
    close(found, np.asarray(nb.projected_grad(linear, 900, KEY)(params, gradients)))
    squares = sum((g * g).reshape((3, -1)).sum(1) for g in gradients)
    assert (abs((found * found).sum(1) / squares - 1) < 0.3).all()


def test_labels_drawn_from_the_model_give_the_true_fisher_matrix():
    case, keys = case_of(dense), nb.random.split(KEY, 7000)
    drawn = lambda params, x, key: nb.random.categorical(key, case.model(params, x))
    loss = lambda params, x, key: case.loss(params, x, drawn(params, x, key))
    found = nb.fisher_diagonal(loss)(case.params, np.tile(case.x, (1000, 1)), keys)
    close(flat(found) / 1000, np.diag(case.gauss_newton), 0.1)


def test_a_statistic_has_a_derivative_and_checks_its_indices():
    case = case_of(recurrent)
    total = lambda params: nb.ntk(case.loss)(params, (case.x, case.y)).sum()
    gradient = nb.grad(
        lambda params: nb.vmap(case.loss, (None, 0, 0))(params, case.x, case.y).sum()
    )
    square = lambda params: (nb.ravel(gradient(params))[0] ** 2).sum()
    close(flat(nb.grad(total)(case.params)), flat(nb.grad(square)(case.params)))
    with pytest.raises(IndexError):
        nb.kfac(case.loss)(case.params, case.x, case.y + 3)
