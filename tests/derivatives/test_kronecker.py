"""K-FAC finds a layer however it is spelled, and stays exact where it finds none."""

import pickle

import numpy as np
import pytest
from layer_table import case_of, close, cross_entropy, dense, flat, matrix_of, tied

import nabla as nb
from nabla import nn

RNG = np.random.default_rng(0)
draw = lambda *shape: RNG.normal(size=shape)


@nb.custom_vjp
def product(x, w):
    return x @ w


product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (saved[1] @ g, nb.outer(saved[0], g)))
stack = lambda w, x: nb.scan(lambda h, w: (nb.tanh(h @ w), None), x, w)[0]
once = lambda f: lambda w, x: nb.scan(lambda _, x: (None, f(w, x)), None, x[None])[1]
# A model that uses each weight once; the shapes of that and of an example; and of the factors.
SPELLINGS = {
    "transposed": (lambda w, x: w @ x, (3, 4), (4,), (1, 4, 3)),
    "heads": (lambda w, x: nb.einsum("i,hik->hk", x, w), (2, 4, 3), (4,), (1, 4, 6)),
    "reshaped": (lambda w, x: x @ w.reshape((4, 3)), (12,), (4,), (1, 4, 3)),
    "permuted": (
        lambda w, x: x @ w.transpose((1, 0, 2)).reshape((4, 6)),
        (2, 4, 3),
        (4,),
        (1, 4, 6),
    ),
    "scaled": (lambda w, x: x @ -(3 * w / 2), (4, 3), (4,), (1, 4, 3)),
    "scaled in a scan": (once(lambda w, x: x @ (w / 2)), (4, 3), (4,), (1, 4, 3)),
    "sliced": (lambda w, x: x[1:] @ w[1:, ::2], (4, 3), (4,), (1, 4, 3)),
    "flipped": (lambda w, x: x @ nb.flip(w, 0), (4, 3), (4,), (1, 4, 3)),
    "compiled": (nb.compile(lambda w, x: x @ w, backend="numpy"), (4, 3), (4,), (1, 4, 3)),
    "checkpoint": (once(nb.checkpoint(lambda w, x: nb.sin(x) @ w)), (4, 3), (4,), (1, 4, 3)),
    "custom": (lambda w, x: product(x, w), (4, 3), (4,), (1, 4, 3)),
    "grouped": (lambda w, x: nb.conv1d(x, w, groups=2), (2, 2, 6), (2, 4), (2, 4, 3)),
    "stacked": (stack, (2, 3, 3), (3,), (2, 3, 3)),
    "looked up": (lambda w, x: w.T[nb.argmax(x)], (3, 4), (4,), (1, 4, 3)),
    "normalised": (lambda w, x: x @ (w / nb.linalg.norm(w)), (4, 3), (4,), (1, 1, 12)),
    "masked": (lambda w, x: x @ (w * np.tri(4, 3)), (4, 3), (4,), (1, 1, 12)),
    "cut two ways": (
        lambda w, x: (x @ w)[:2] * (w.reshape((2, 6))[:, :4] @ x),
        (4, 3),
        (4,),
        (1, 1, 12),
    ),
    "branch": (
        lambda w, x: nb.cond(x[0] > 0, lambda: x @ w, lambda: -x @ w),
        (4, 3),
        (4,),
        (1, 1, 12),
    ),
    "unused": (lambda w, x: x, (4, 3), (4,), (1, 1, 12)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_example_has_its_exact_blocks(name):
    layer, shape, example, (groups, inputs, outputs) = SPELLINGS[name]
    w, x = draw(*shape), draw(1, *example)
    model = lambda w, x: nb.sin(layer(w, x))
    jacobian = np.asarray(nb.jacrev(model)(w, x[0])).reshape(-1, w.size)
    exact, found = jacobian.T @ jacobian, nb.kfac(model)(w, x)
    if name == "stacked":
        exact *= np.kron(np.eye(2), np.ones((9, 9)))
    elif name == "grouped":
        group = np.arange(w.size) % 6 // 3
        exact *= group[:, None] == group
    ((a, g),) = found.factors.values()
    assert (a.shape[:2], g.shape[:2]) == ((groups, inputs), (groups, outputs))
    close(matrix_of(found, w), exact)
    if groups > 1 or name == "heads":
        close(matrix_of(nb.kfac(model, corrected=True)(w, x), w), exact)


@pytest.mark.parametrize("network", [dense, tied])
def test_with_diagonal_factors_the_correction_gives_the_diagonal(network):
    case = case_of(network)
    found = nb.kfac(case.loss, corrected=True, max_size=1)(case.params, case.x, case.y)
    close(matrix_of(found, case.params), np.diag((case.gradients**2).sum(0)))
    assert "diagonal" in repr(found)


def test_a_module_has_blocks_for_what_trains():
    adapted = nn.finetune.LoRALinear(nn.Linear(4, 5), 2)
    model = nn.Sequential(
        nn.Embedding(6, 3), nn.LSTM(3, 4), lambda out: out[0], adapted, nn.BatchNorm(5)
    )
    model, x = model.eval(), RNG.integers(0, 6, (5, 3))
    found = nb.kfac(lambda model, x: model(x).sum())(model, x)
    sizes = [(a.shape[1:], g.shape[1]) for a, g in found.factors.values()]
    layers = [((6,), 3), ((4, 4), 16), ((3, 3), 16), ((4, 4), 2), ((2, 2), 5)]
    assert sorted(size for size in sizes if size[0] != (1, 1)) == sorted(layers)
    assert found.eigenvalues.size == sum(w.size for w in model.trainable_parameters())
    step = found.solve(model, 1.0)
    assert not step[3].base.weight.any() and not step[4].running_var.any() and step[0].weight.all()
    assert not found.logdet(1.0).requires_grad
    view = nb.kfac(lambda model, x: model(x).sum())(nb.trainable(model), x)
    assert view.solve(nb.trainable(model), 1.0).module[3].base.weight is None
    close(view.logdet(1.0), found.logdet(1.0))
    close(
        pickle.loads(pickle.dumps(nb.kfac(lambda w, x: x @ w)(draw(2), np.eye(2)))).logdet(0.0), 0.0
    )


def test_half_floats_are_summed_in_32_bits():
    w, x = np.ones((3, 2), np.float16), np.full((4, 3), 300, np.float16)
    found = nb.kfac(lambda w, x: (x @ w.astype("float32")).sum())(w, x)
    ((a, g),) = found.factors.values()
    assert a.dtype == nb.float32 and (a == 90_000).all() and (g == 4).all()
    assert found.solve(w, 1.0).dtype == nb.float16
    assert (nb.fisher_diagonal(lambda w, x: (x @ w).sum())(w, x) == 360_000).all()


def test_the_determinant_has_a_derivative_in_the_damping():
    case = case_of(dense)
    found = nb.kfac(case.model, cross_entropy)(case.params, case.x, case.y)
    assert (found.eigenvalues >= 0).all()
    slope = nb.compile(nb.grad(lambda damping, k: k.logdet(damping)), backend="numpy")
    close(slope(nb.asarray(0.5, "float64"), found), (1 / (found.eigenvalues + 0.5)).sum())
    solution = nb.conjugate_gradient(
        lambda v: nb.tree_map(nb.add, found(v), v),
        case.params,
        preconditioner=lambda v: found.solve(v, 1.0),
    )
    assert solution.steps == 1
    close(flat(solution.x), flat(found.solve(case.params, 1.0)))


def test_a_derivative_in_the_data_is_right_or_nan():
    w, model = draw(5, 2), lambda w, x: nb.sin(x @ w)
    logdet = lambda x: nb.kfac(model)(w, x).logdet(1.0)
    solved = lambda x: nb.kfac(model)(w, x).solve(w, 1.0).sum()
    for f, x in (solved, draw(8, 5)), (logdet, draw(2, 5)):
        step = 1e-6 * draw(*x.shape)
        for run in f, nb.compile(f, backend="numpy"):
            close(nb.vdot(nb.grad(run)(x), step), np.asarray(f(x + step) - f(x - step)) / 2, 1e-6)
    assert nb.isnan(nb.grad(solved)(x)).all()


def test_a_batch_may_leave_a_weight_unused():
    w, short, long = draw(3, 2), draw(2, 1, 3), draw(4, 2, 3)
    model = lambda w, x: sum((nb.sin(row @ w).sum() for row in x[1:]), x.sum())
    found = nb.kfac(model, corrected=True)(w, nb.Batches([short, long], progress=False))
    close(matrix_of(found, w), matrix_of(nb.kfac(model, corrected=True)(w, long), w))


def test_nan_shows_and_bad_input_is_refused():
    model, w, x = (lambda w, x: nb.tanh(x @ w)), draw(3, 2), draw(4, 3)
    assert nb.isnan(nb.kfac(model)(w, x * np.nan).logdet(1.0))
    assert nb.kfac(model)(w, x[:0]).logdet(1.0) == 0
    for call, error, text in [
        (lambda: nb.kfac(model, max_size=0), ValueError, "at least 1"),
        (lambda: nb.kfac(model)(w * 1j, x), TypeError, "complex"),
        (lambda: nb.kfac(model)(nn.Linear(3, 2).freeze(), x), TypeError, "trainable"),
        (lambda: nb.kfac(lambda w, x: model(w, x) > 0)(w, x), TypeError, "real floats"),
        (lambda: nb.kfac(model, lambda out, x: out)(w, x), TypeError, "scalar"),
        (lambda: nb.kfac(model)(w, x).solve(w.T, 1.0), TypeError, r"should be f64\[3,2\]"),
        (lambda: nb.kfac(model)(w, x).logdet([1.0, 2.0]), TypeError, "one number"),
        (lambda: nb.kfac(model)(w, x).power(w, [1, 2], 1.0), TypeError, "one number"),
        (lambda: nb.kfac(model, "mse")(w, x), TypeError, "needs a function"),
        (lambda: nb.fisher_diagonal(model)(w, x), TypeError, "scalar"),
        (lambda: nb.ntk(lambda w, x: [x @ w])(w, x), TypeError, "one tensor"),
        (lambda: nb.projected_grad(model, 4, 0), TypeError, "`key` must be a key"),
    ]:
        with pytest.raises(error, match=text):
            call()
