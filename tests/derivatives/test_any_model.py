"""Kernels, projections, diagonals and K-FAC against dense matrices, for each kind of layer."""

import numpy as np
import pytest
from layer_table import SHAPES, case_of, close, cross_entropy, dense, flat, matrix_of, recurrent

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
