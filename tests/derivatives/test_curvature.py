"""The Laplacian, products with curvature, Krylov methods, and SciPy as their caller."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import scipy.special

import nabla as nb
from nabla import numpy as xp

eager_and_compiled = pytest.mark.parametrize("run", [lambda f: f, nb.compile(fullgraph=True)])


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def close(found, expected, tolerance=1e-9):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance)


def rosenbrock(x, steepness=100):
    return xp.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


PARAMS = {"w": draw(3, 4), "b": draw(4, seed=1), "name": "layer"}
DATA = draw(5, 3, seed=2)
VECTOR, UNRAVEL = nb.ravel(PARAMS)


def model(params, data):
    return xp.tanh(data @ params["w"] + params["b"])


def loss(out, data):
    return xp.sum(xp.exp(out) * data[:, :1] ** 2)


def objective(params, data):
    return loss(model(params, data), data)


def dense_hessian():
    return np.asarray(nb.hessian(lambda v: objective(UNRAVEL(v), DATA))(VECTOR))


def test_ravel():
    tree = {"a": np.float32([[1, 2]]), "n": 7, "b": [np.float64([3]), 4.0]}
    vector, unravel = nb.ravel(tree)
    assert (vector.tolist(), vector.dtype) == ([1, 2, 3, 4], np.float64)
    back = unravel(2 * vector)
    assert (back["a"].tolist(), back["a"].dtype, back["n"]) == ([[2, 4]], np.float32, 7)
    assert nb.ravel({})[0].shape == (0,)
    with pytest.raises(ValueError, match=r"shape \(4,\), but got \(5,\)"):
        unravel(np.zeros(5))


@eager_and_compiled
def test_blocks_diagonal_and_trace_over_a_pytree(run):
    dense = dense_hessian()
    close(run(nb.hessian(objective))(PARAMS, DATA)["w"]["b"], dense[:12, 12:].reshape(3, 4, 4))
    close(run(nb.sparse_hessian(objective))(PARAMS, DATA).to_dense(), dense)
    for chunk_size in (None, 5):
        diagonal = run(nb.hessian_diagonal(objective, chunk_size=chunk_size))(PARAMS, DATA)
        close(nb.ravel(diagonal)[0], np.diag(dense))
    close(run(nb.laplacian(objective))(PARAMS, DATA), np.trace(dense))


def test_the_diagonal_of_large_hessians():
    x = draw(20_000)
    expected = np.append(1200 * x[:-1] ** 2 - 400 * x[1:] + 2, 0) + np.append(0, 200 + 0 * x[1:])
    close(nb.hessian_diagonal(rosenbrock)(x), expected)
    shares = scipy.special.softmax(x[:2500])
    close(nb.hessian_diagonal(nb.logsumexp)(x[:2500]), shares * (1 - shares))


@eager_and_compiled
def test_laplacians_in_closed_form(run):
    def fields(x):
        r2 = xp.sum(x * x)
        return {"harmonic": r2**-0.5, "bell": xp.exp(-r2), "cubes": x**3, "flat": 2 * x[0]}, r2

    points = draw(4, 3)
    found, r2 = run(nb.vmap(nb.laplacian(fields, has_aux=True)))(points)
    close(found["harmonic"], np.zeros(4))
    close(found["bell"], (4 * r2 - 6) * np.exp(-(points**2).sum(1)))
    close(found["cubes"], 6 * points)
    close(found["flat"], np.zeros(4))


def test_the_laplacian_nests_with_other_transforms():
    x = draw(3)
    quartic = lambda x, a=1.0: a * xp.sum(x * x) ** 2  # its Laplacian is 20 a r²
    close(nb.grad(nb.laplacian(quartic))(x), 40 * x)
    close(nb.laplacian(nb.grad(quartic))(x), 40 * x)
    close(nb.laplacian(nb.laplacian(quartic))(x), 120)
    close(nb.grad(nb.laplacian(quartic), 1)(x, np.array(2.0)), 20 * x @ x)
    close(nb.laplacian(nb.compile(quartic))(x), 20 * x @ x)
    close(nb.laplacian(lambda a, b: a * a * b**3, (0, 1))(2.0, 3.0), 54 + 72)
    close(nb.laplacian(lambda t: t**3 if t > 0 else t)(2.0), 12)
    close(nb.laplacian(quartic)(np.zeros(0)), 0)


def test_the_laplacian_follows_a_custom_rule():
    rounded = nb.custom_jvp(lambda x: xp.round(x))
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))
    f, x = lambda x: xp.sum(rounded(x) ** 3), np.array([0.9, 2.2])
    close(nb.laplacian(f)(x), 18)
    close(np.trace(nb.hessian(f)(x)), 18)


def test_the_laplacian_runs_a_loop_and_its_effects_once(capsys):
    def f(x):
        def square(state):
            nb.debug.print("turn")
            return state[0] + 1, state[1] ** 2

        return xp.sum(nb.while_loop(lambda state: state[0] < 2, square, (0, x * x))[1])

    close(nb.laplacian(f)(x := draw(3)), np.sum(56 * x**6))
    assert capsys.readouterr().out == "turn\n" * 2


@eager_and_compiled
def test_products(run):
    v = draw(16, seed=3)
    jacobian = np.asarray(nb.jacfwd(lambda v: model(UNRAVEL(v), DATA).ravel())(VECTOR))
    middle = np.diag((np.exp(np.asarray(model(PARAMS, DATA))) * DATA[:, :1] ** 2).ravel())
    for product, matrix in [
        (nb.hessian_product(objective), dense_hessian()),
        (nb.gauss_newton_product(model), jacobian.T @ jacobian),
        (nb.gauss_newton_product(model, loss), jacobian.T @ middle @ jacobian),
    ]:
        close(nb.ravel(run(product)(PARAMS, UNRAVEL(v), DATA))[0], matrix @ v)
    with pytest.raises(TypeError, match=r'the vector\["b"\] should be f64\[4\]'):
        nb.hessian_product(objective)(PARAMS, PARAMS | {"b": draw(5)}, DATA)


@pytest.mark.parametrize(
    ("method", "option", "second"),
    [
        ("BFGS", None, None),
        ("L-BFGS-B", None, None),
        ("SLSQP", None, None),
        *[
            (method, "hessp", nb.hessian_product)
            for method in ("Newton-CG", "trust-ncg", "trust-krylov", "trust-constr")
        ],
        *[
            (method, "hess", second)
            for method in ("Newton-CG", "trust-exact", "trust-constr", "dogleg")
            for second in (nb.hessian, nb.sparse_hessian)
        ],
    ],
)
def test_minimize(method, option, second):
    f = nb.compile(rosenbrock)
    extra = {option: nb.compile(second(rosenbrock))} if option else {}
    start = np.array([1.1, 1.0, 0.9, 0.7])
    result = scipy.optimize.minimize(f, start, (5.0,), method, nb.grad(f), tol=1e-7, **extra)
    close(result.x, np.ones(4), 2e-3)


def test_minimize_with_value_and_grad():
    result = scipy.optimize.minimize(nb.value_and_grad(rosenbrock), np.zeros(2), jac=True)
    close(result.x, np.ones(2), 1e-4)


@pytest.mark.parametrize("make", [nb.hessian_operator, nb.sparse_hessian])
def test_scipy_solvers(make):
    x, b, linalg = np.ones(12), draw(12), scipy.sparse.linalg
    matrix, dense = make(rosenbrock)(x), scipy.optimize.rosen_hess(x)
    for solve in (linalg.cg, linalg.minres, linalg.gmres, linalg.bicg):
        close(solve(matrix, b, rtol=1e-12)[0], np.linalg.solve(dense, b), 1e-6)
    close(linalg.eigsh(matrix, 2, v0=b)[0], np.linalg.eigvalsh(dense)[-2:])
    close(linalg.aslinearoperator(matrix) @ np.eye(12), dense)


@eager_and_compiled
def test_a_damped_newton_step_over_a_pytree(run):
    def step(params, damping):
        curvature = nb.gauss_newton_operator(model, loss)(params, DATA)
        damped = lambda v: nb.tree_map(lambda a, b: a + damping * b, curvature(v), v)
        return nb.conjugate_gradient(damped, nb.grad(objective)(params, DATA), rtol=1e-12)

    solution = run(step)(PARAMS, 0.5)
    x, gradient = nb.ravel(solution.x)[0], nb.ravel(nb.grad(objective)(PARAMS, DATA))[0]
    assert solution.converged and 0 < solution.steps.item() < 40
    close(nb.gauss_newton_operator(model, loss)(PARAMS, DATA).matvec(x) + 0.5 * x, gradient)


def test_conjugate_gradient_at_the_edges():
    d, b = np.arange(1.0, 9), draw(8)
    solve = lambda *args, **options: nb.conjugate_gradient(np.diag(d), *args, **options)
    assert solve(b, preconditioner=lambda v: v / d).steps == 1
    assert solve(b, b / d).steps == 0
    assert not solve(b, max_steps=2).converged
    zero = solve(0 * b, b)
    assert zero.converged and zero.x.tolist() == [0] * 8
    for scale in (1e-200, 1e200):
        close(solve(b * scale, rtol=1e-12).x / scale, b / d)
    assert not solve(b * np.nan).converged
    saddle = nb.conjugate_gradient(lambda v: -v, b)
    assert not saddle.converged and saddle.x.tolist() == [0] * 8
    close(nb.vmap(lambda b: solve(b, rtol=1e-12).x)(np.stack([b, 0 * b])), [b / d, 0 * b])
    with pytest.raises(TypeError, match=r"product with the matrix should be f64\[8\]"):
        nb.conjugate_gradient(lambda v: v[1:], b)


@eager_and_compiled
def test_the_gradient_of_a_solve(run):
    def f(d, b, max_steps=None):
        return nb.conjugate_gradient(lambda v: d * v, b, rtol=1e-12, max_steps=max_steps).x.sum()

    d, b = np.arange(1.0, 5), draw(4)
    close(run(nb.grad(f))(d, b), -b / d**2)
    close(run(nb.grad(f, 1))(d, 0 * b), 1 / d)
    assert np.isnan(nb.grad(f)(d, b, 1)).all()


@eager_and_compiled
def test_lanczos(run):
    def spectrum(params, steps):
        return nb.lanczos(nb.hessian_operator(objective)(params, DATA), UNRAVEL(draw(16)), steps)

    dense = dense_hessian()
    close(run(spectrum)(PARAMS, 16).values, np.linalg.eigvalsh(dense))
    values, vectors, errors = run(spectrum)(PARAMS, 6)
    rows = np.hstack([np.asarray(vectors["w"]).reshape(6, 12), vectors["b"]])
    close(rows @ rows.T, np.eye(6))
    close(errors, np.linalg.norm(rows @ dense - np.asarray(values)[:, None] * rows, axis=1))


@pytest.mark.parametrize("start", [np.ones(6), np.zeros(6), np.eye(6)[2]])
def test_lanczos_goes_on_after_an_invariant_space(start):
    d = np.array([0, 0, 2, 2, 2, 5.0])
    close(nb.lanczos(lambda v: d * v, start, 6).values, d)
    with pytest.raises(ValueError, match="from 1 to the vector's size 6, not 7"):
        nb.lanczos(lambda v: v, start, 7)


@pytest.mark.max
def test_on_max():
    @nb.compile(backend="max")
    def everything(x):
        matrix = nb.sparse_hessian(rosenbrock)(x)
        return (
            nb.hessian(rosenbrock)(x),
            matrix,
            nb.laplacian(rosenbrock)(x),
            nb.conjugate_gradient(matrix, x, rtol=1e-13).x,
            nb.lanczos(matrix, x, 40).values,
        )

    x = 1 + draw(40) / 1000
    dense = scipy.optimize.rosen_hess(x)
    expected = dense, dense, np.trace(dense), np.linalg.solve(dense, x), np.linalg.eigvalsh(dense)
    for found, wanted in zip(everything(x), expected, strict=True):
        close(np.asarray(found), wanted, 1e-8)
