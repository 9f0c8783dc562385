"""Passes over a data set, frozen parameters, and what random probes tell of a matrix."""

import numpy as np
import pytest
import scipy.sparse.linalg
from layer_table import close, flat, peak_of
from runners import everywhere

import nabla as nb
from nabla import nn

RNG, KEY = np.random.default_rng(0), nb.random.key(0)
W, X = RNG.normal(size=3), RNG.normal(size=(7, 3))
HESSIAN = X.T * np.exp(X @ W) @ X


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch, request):
    if not request.node.get_closest_marker("max"):
        monkeypatch.setenv("NABLA_BACKEND", "numpy")


def loss(w, x):
    return nb.exp(x @ w).sum()


def pieces():
    yield from (X[:4], X[:0], X[4:])


def quiet(source=pieces):
    return nb.Batches(source, progress=False)


@pytest.mark.parametrize("run", [lambda f: f, nb.compile])
def test_a_mean_weighs_the_batches_by_their_sizes(run):
    decayed = lambda w, x, decay, *, n: sum([loss(w, x)] * n) / len(x) + decay * w @ w / 2
    product = nb.hessian_product(decayed, reduction="mean")
    found = run(lambda w, decay: product(w, w, quiet(pieces()), decay, n=2))(W, 0.1)
    close(found, 2 * HESSIAN @ W / 7 + 0.1 * W)
    product = nb.gauss_newton_product(lambda w, x: x @ w, reduction="sum")
    close(product(W, W, quiet()), X.T @ X @ W)


@everywhere
def test_krylov_methods_take_a_pass_for_each_product(run):
    def solve(w, b):
        matrix = nb.hessian_operator(loss, reduction="sum")(w, quiet())
        damped = lambda v: matrix(v) + v
        return nb.conjugate_gradient(damped, b, rtol=1e-12).x, nb.lanczos(matrix, b, 3).values

    x, values = run(solve)(W, np.ones(3))
    close(x, np.linalg.solve(HESSIAN + np.eye(3), np.ones(3)))
    close(values, np.linalg.eigvalsh(HESSIAN))


def test_scipy_takes_an_operator_over_batches():
    matrix = nb.hessian_operator(loss, reduction="sum")(W, quiet())
    close(scipy.sparse.linalg.eigsh(matrix, 1)[0], np.linalg.eigvalsh(HESSIAN)[-1:])


def test_draws_are_the_same_in_every_pass_and_batching():
    noisy = lambda w, x: loss(w, nn.functional.dropout(x, 0.5, True))
    matrix = nb.hessian_operator(noisy, reduction="sum")(W, quiet())
    close(matrix(W), np.asarray(matrix(W)))
    nb.seed(3)
    gradients = np.asarray(nb.vmap(nb.grad(noisy), (None, 0))(W, X))
    for data in X, quiet():
        nb.seed(3)
        close(nb.ntk(noisy)(W, data), gradients @ gradients.T)
        nb.seed(3)
        close(nb.gradient_dots(noisy)(W, W, data), gradients @ W)


def test_many_vectors_share_one_pass():
    dots = lambda v, data=quiet(pieces()): nb.gradient_dots(loss)(W, v, data)  # noqa: B008
    close(nb.vmap(dots)(np.eye(3)), X.T * np.exp(X @ W))


def test_backward_goes_through_one_batch():
    w, x = (nb.asarray(a).requires_grad_() for a in (W, X))
    nb.ntk(loss)(w, x).sum().backward()
    expected = nb.grad(lambda w, x: (nb.grad(loss)(w, x) ** 2).sum(), (0, 1))(W, X)
    close(flat((w.grad, x.grad)), flat(expected))


def test_a_generator_is_refused_where_one_pass_is_too_few():
    for call in (
        lambda data: nb.hessian_operator(loss, reduction="sum")(W, data),
        lambda data: nb.kfac(loss, corrected=True)(W, data),
        lambda data: nb.ntk(loss)(W, data),
        lambda data: nb.ntk(loss)(W, quiet(), data),
    ):
        with pytest.raises(TypeError, match="a generator gives only one"):
            call(quiet(generator := pieces()))
        assert len(next(generator)) == 4  # before any work
    close(
        nb.fisher_diagonal(loss)(W, data := quiet(pieces())),
        (X.T * np.exp(X @ W)) ** 2 @ np.ones(7),
    )
    with pytest.raises(TypeError, match="more than one pass"):
        nb.fisher_diagonal(loss)(W, data)


def test_bad_batches_are_refused():
    fisher, spent, orders = nb.fisher_diagonal(loss), pieces(), iter([X, X[::-1]])
    for call, error, text in [
        (lambda: fisher(W, pieces()), TypeError, r"nb.Batches\(source\)"),
        (lambda: fisher(W, X, [0] * 7), TypeError, "list of numbers"),
        (lambda: fisher(W, quiet([[X, {"y": [[0.5]] * 7}]])), TypeError, "list of numbers"),
        (lambda: nb.private_grad(loss, 1, 1, 7)(W, X, [0] * 7), TypeError, "list of numbers"),
        (lambda: nb.fisher_diagonal(lambda w, x: (x @ w, x))(W, X), TypeError, "one tensor"),
        (lambda: nb.spectral_density(np.eye(0), KEY), ValueError, "no eigenvalue"),
        (lambda: fisher(W, quiet([])), ValueError, "no example"),
        (lambda: fisher(W, quiet([(X, X[1:])])), ValueError, "along axis 0"),
        (lambda: nb.compile(lambda w: fisher(w, quiet()))(W), TypeError, "Call it outside"),
        (lambda: nb.hessian_operator(loss)(W, quiet()), TypeError, 'reduction="mean" or "sum"'),
        (lambda: nb.hessian_operator(loss, reduction="max"), ValueError, "reduction"),
        (lambda: nb.kfac(loss, corrected=True)(W, quiet(lambda: spent)), ValueError, "later one 0"),
        (lambda: nb.ntk(loss)(W, quiet(lambda: [next(orders)])), ValueError, "shuffling"),
        (lambda: nb.Batches(X), TypeError, "Batches.split"),
        (lambda: nb.Batches((X, X)), TypeError, "Batches.split"),
        (lambda: nb.Batches.split(X, X[1:], size=2), ValueError, "one length"),
        (lambda: nb.Batches.split(X, size=0), ValueError, "at least 1"),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_a_pass_shows_its_progress(capsys):
    nb.fisher_diagonal(loss)(W, quiet([X]))
    assert not capsys.readouterr().err
    nb.fisher_diagonal(loss)(W, nb.Batches.split(X[:6], size=2))
    assert "fisher_diagonal(loss), pass 1" in (shown := capsys.readouterr().err) and "/3" in shown


def test_memory_is_that_of_one_batch():
    model, x = nn.Linear(500, 8), np.ones((100, 500), np.float32)
    total = lambda model, x: nb.tanh(model(x)).sum()
    fisher, at = nb.fisher_diagonal(total), nb.hessian_operator(total, reduction="sum")
    for work in fisher, lambda *args: nb.lanczos(at(*args), model, 1):
        work(model, quiet([x]))
        assert peak_of(lambda work=work: work(model, quiet([x] * 40)))[1] < 10 * x.nbytes


@pytest.mark.parametrize("frozen", [0, 2, 3])
def test_held_leaves_may_stand_anywhere_in_a_module(frozen):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm(2), nn.Linear(2, 2), nn.Linear(2, 1)).eval()
    model[frozen].freeze()
    total, x = (lambda model, x: nb.sin(model(x[None])).sum()), X.astype(np.float32)
    gradients = np.stack([flat(nb.grad(total)(model, row)) for row in x])
    close(nb.ntk(total)(model, x), gradients @ gradients.T, 1e-5)
    close(nb.gradient_dots(total)(model, model, x), gradients @ flat(model), 1e-5)
    close(flat(nb.fisher_diagonal(total)(model, x)), (gradients**2).sum(0), 1e-5)
    matrix = nb.kfac(total, corrected=True, max_size=1)(model, x)
    close(flat(matrix(model)), (gradients**2).sum(0) * flat(model), 1e-5)
    nodes, weights = nb.spectral_density(matrix, KEY, steps=2, samples=1)
    close(weights @ nodes, np.mean(np.asarray(matrix.eigenvalues)), 1e-5)


def test_frozen_parameters_take_no_room():
    model = nn.finetune.LoRALinear(nn.Linear(700, 700), 1)
    x, frozen = RNG.normal(size=(2, 700)).astype(np.float32), model.base.weight.nbytes
    total = lambda model, x: nb.tanh(model(x)).sum()
    gradient, at = nb.grad(total)(model, x), nb.hessian_operator(total)

    def work(model, start):
        matrix = at(model, x)
        damped = lambda v: nb.tree_map(lambda a, b: a + b, matrix(v), v)
        return nb.lanczos(matrix, start, 3), nb.conjugate_gradient(damped, start, max_steps=2)

    (found, solution), peak = peak_of(lambda: work(model, gradient))
    assert peak < frozen / 2
    expected, step = work(nb.trainable(model), nb.grad(total)(nb.trainable(model), x))
    close(found.values, np.asarray(expected.values), 1e-5)
    close(flat(solution.x.adapter), flat(step.x.module.adapter), 1e-5)
    assert found.vectors.base.weight.shape == (3, 700, 700) and not found.vectors.base.bias.any()


def test_a_frozen_parameter_counts_where_the_answer_needs_it():
    model = nn.Sequential(nn.Linear(2, 1).freeze(), nn.Linear(1, 1))
    double = lambda v: nb.tree_map(lambda x: 2 * x, v)
    close(flat(nb.conjugate_gradient(double, model).x), flat(model) / 2, 1e-6)
    close(nb.lanczos(double, model, 5).values, [2] * 5, 1e-6)
    assert nb.hutchinson_trace(double, KEY, 2, like=model).value == 4


@everywhere
def test_the_trace_and_its_error(run):
    matrix = np.cov(RNG.normal(size=(20, 9)))
    value, error = run(lambda a, key: nb.hutchinson_trace(a, key, 200))(matrix, KEY)
    expected = (2 * ((matrix**2).sum() - (np.diag(matrix) ** 2).sum()) / 200) ** 0.5
    assert 0.7 < error / expected < 1.3 and abs(value - np.trace(matrix)) < 3 * expected


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_error_of_a_trace_scales_with_the_matrix(scale):
    matrix = np.cov(X).astype(np.float32)
    expected = scale * np.array(nb.hutchinson_trace(matrix, KEY, 5), float)
    close(nb.hutchinson_trace(scale * matrix, KEY, 5).error, expected[1], 1e-5)


@everywhere
def test_a_diagonal_matrix_has_its_exact_density(run):
    values = np.repeat([-1.0, 0.0, 2.0, 5.0], [2, 10, 7, 1])
    density = run(lambda a, key: nb.spectral_density(a, key, 6, 2))(np.diag(values), KEY)
    points = np.linspace(-2, 6, 30)
    bumps = np.exp(-(((points[:, None] - values) / 0.3) ** 2) / 2) / (0.3 * (2 * np.pi) ** 0.5)
    close(density.smoothed(points, 0.3), bumps.mean(1))


def test_a_density_has_the_moments_of_its_probes():
    matrix = nb.hessian_operator(loss, reduction="sum")(W, quiet())
    nodes, weights = nb.spectral_density(matrix, KEY, samples=3)
    close(nodes, np.tile(np.linalg.eigvalsh(HESSIAN), 3))
    cubed = nb.hutchinson_trace(np.linalg.matrix_power(HESSIAN, 3), KEY, 3)
    close(3 * weights @ nodes**3, np.asarray(cubed.value))
    assert nb.hutchinson_trace(nb.kfac(loss, max_size=1)(W, X), KEY, 2).error == 0
    assert nb.hutchinson_trace(nb.sparse_hessian(lambda w: w @ w)(W), KEY, 2).value == 6
    with pytest.raises(TypeError, match="give `like`"):
        nb.hutchinson_trace(lambda v: v, KEY)
