"""Patterns, colouring, and the Jacobians and Hessians that use them."""

import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import nabla as nb
from nabla import numpy as xp
from nabla import primitives as p
from nabla.backends.numpy.codegen import generate
from nabla.interpreters.stage import stage_closed
from nabla.ir import type_of
from nabla.passes.sparsity import Pattern, color_columns

N = 48


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def close(found, expected):
    found, expected = nb.tree_leaves(found), nb.tree_leaves(expected)
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-9, atol=1e-9)


def passes(fun, *args):
    """How many vectors the staged function pushes: each batch of them starts from an iota."""
    return sum(e.params["size"] for e in nb.trace(fun, *args).walk() if e.primitive is p.iota)


def rosenbrock(x):
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def area(z):
    dx, dy = z[1:, :-1] - z[:-1, :-1], z[:-1, 1:] - z[:-1, :-1]
    return xp.sum(xp.sqrt(1 + dx**2 + dy**2))


def test_a_banded_hessian_takes_three_passes():
    x = draw(200)
    assert passes(nb.hessian(rosenbrock), x) == 3
    close(nb.compile(nb.hessian(rosenbrock))(x), scipy.optimize.rosen_hess(x))
    matrix = nb.compile(nb.sparse_hessian(rosenbrock))(x)
    assert (matrix.shape, matrix.nnz) == ((200, 200), 598)
    close(matrix.to_scipy().toarray(), scipy.optimize.rosen_hess(x))


def test_a_stencil_takes_few_passes():
    z = draw(12, 13)
    assert passes(nb.hessian(area), z) <= 10
    close(nb.compile(nb.hessian(area))(z), nb.hessian(area)(z))


@pytest.mark.parametrize("jacobian", [nb.jacfwd, nb.jacrev])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_pytrees_aux_and_a_full_row(jacobian, chunk_size):
    def f(tree, scale):
        a, b = tree["a"], tree["b"]
        outs = {"local": xp.sin(a[1:] * a[:-1]) * b[0], "total": xp.sum(a**2), "b": b * scale}
        return outs, a[0]

    tree = {"a": draw(N), "b": draw(2, seed=1), "empty": np.zeros(0), "count": 3}
    fun = jacobian(f, has_aux=True, chunk_size=chunk_size)
    assert passes(fun, tree, 2.0) <= 6
    close(nb.compile(fun)(tree, 2.0), jacobian(f, has_aux=True)(tree, 2.0))
    matrix, aux = nb.sparse_jacobian(f, has_aux=True, chunk_size=chunk_size)(tree, 2.0)
    vector, unravel = nb.ravel(tree)
    close(matrix.to_dense(), nb.jacrev(lambda v: nb.ravel(f(unravel(v), 2.0)[0])[0])(vector))
    assert aux.item() == tree["a"][0]


def test_an_arrowhead_takes_three_passes():
    hessian, x = nb.hessian(lambda x: xp.sum(xp.cos(x[1:] * x[0]))), draw(N)
    assert passes(hessian, x) == 3
    close(nb.compile(hessian)(x), hessian(x))


def test_a_full_row_behind_a_while_loop_stays_in_forward_mode():
    def f(x):
        y = nb.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, xp.sin(c[1])), (0, x))[1]
        return xp.concatenate([y, xp.sum(y, keepdims=True)])

    matrix = nb.sparse_jacobian(f)(x := draw(N))
    assert matrix.nnz == 2 * N
    close(matrix.to_dense(), nb.jacfwd(f)(x))


def test_the_pattern_ignores_the_first_input():
    f = lambda x: xp.where(x[1:] > 0, x[:-1] ** 2, x[1:] * x[:-1])
    compiled = nb.compile(nb.jacfwd(f))
    compiled(np.zeros(N))
    close(compiled(x := draw(N)), nb.jacfwd(f)(x))
    assert nb.sparse_jacobian(f)(np.zeros(N)).nnz == 2 * (N - 1)


@pytest.mark.parametrize("jacobian", [nb.jacfwd, nb.jacrev, nb.sparse_jacobian])
def test_captured_tensors_and_numbers_may_change(jacobian):
    matrix, index, mask = nb.asarray(np.eye(N)), nb.asarray(np.arange(N)), nb.asarray(np.zeros(N))
    cases = [
        (lambda x, s: xp.tanh(matrix @ x), matrix, draw(N, N)),
        (lambda x, s: x[index] * x, index, np.arange(N)[::-1]),
        (lambda x, s: mask * x[::-1] + s * xp.roll(x, 1) + x, mask, np.ones(N)),
    ]
    for f, handle, new in cases:
        compiled, x = nb.compile(jacobian(f)), draw(N)
        compiled(x, 0.0)
        handle[...] = new
        close(np.asarray(compiled(x, 2.0)), nb.jacfwd(f)(x, 2.0))
        assert compiled.stats.misses == 1


def test_constants_shape_the_pattern():
    edges = np.random.default_rng(0).integers(0, 200, (2, 150))
    band = np.eye(N) + np.eye(N, k=3)
    spring = lambda x: xp.sum(xp.cosh(x[edges[0]] - x[edges[1]]))
    assert passes(nb.hessian(spring), x := draw(200)) < 16
    close(nb.compile(nb.hessian(spring))(x), nb.hessian(spring)(x))
    assert nb.sparse_jacobian(lambda x: xp.tanh(band @ x))(draw(N)).nnz == np.count_nonzero(band)

    @nb.compile
    def with_indices_made_outside(x):
        index = (xp.arange(N) * 5) % N
        return nb.sparse_jacobian(lambda x: x[index] ** 2)(x)

    assert with_indices_made_outside(draw(N)).nnz == N


def test_under_vmap_and_grad():
    xs, weights = draw(3, N), draw(N, N, seed=1)
    batched = nb.vmap(nb.hessian(rosenbrock))
    third = nb.grad(lambda x: xp.sum(weights * nb.hessian(rosenbrock)(x)))
    assert passes(batched, xs) == passes(third, xs[0]) == 3
    close(nb.compile(batched)(xs), np.stack([scipy.optimize.rosen_hess(x) for x in xs]))
    close(nb.compile(third)(xs[0]), third(xs[0]))
    matrices = nb.vmap(nb.sparse_hessian(rosenbrock))(xs)
    close(nb.vmap(lambda m: m.to_dense())(matrices), batched(xs))
    with pytest.raises(ValueError, match="needs one matrix"):
        matrices.to_scipy()
    through = lambda x: xp.sum(weights * nb.sparse_hessian(rosenbrock)(x).to_dense())
    close(nb.grad(through)(xs[0]), third(xs[0]))


def test_a_matrix_being_differentiated_is_no_constant():
    f = lambda a: xp.sum(nb.sparse_jacobian(lambda x: a @ x)(draw(N)).data)
    close(nb.grad(f)(np.eye(N)), np.ones((N, N)))


@pytest.mark.parametrize("transform", [nb.jacfwd, nb.jacrev, nb.sparse_jacobian])
def test_all_passes_share_one_draw(transform):
    f = lambda x: nb.uniform((N - 1,)) * (x[1:] + x[:-1])
    nb.seed(3)
    noise, after = np.asarray(nb.uniform((N - 1,))), np.asarray(nb.uniform((2,)))
    nb.seed(3)
    found = np.asarray(nb.compile(transform(f))(draw(N)))
    close(found, noise[:, None] * (np.eye(N - 1, N) + np.eye(N - 1, N, 1)))
    close(nb.uniform((2,)), after)


def test_custom_rules_decide_the_pattern():
    @nb.custom_jvp
    def f(x):
        return x

    f.defjvp(lambda primals, tangents: (primals[0], tangents[0][::-1]))

    @nb.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (g / xp.maximum(xp.sum(g), 1),))
    close(nb.compile(nb.jacfwd(f))(draw(N)), np.eye(N)[::-1])
    close(nb.compile(nb.jacrev(clipped))(draw(N)), np.eye(N))


def test_a_full_column_behind_a_backward_rule_that_is_not_linear():
    @nb.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (xp.where(g > 0.5, 0.5, g),))
    jacobian, x = nb.jacrev(lambda x: clipped(x[1:] * x[0])), draw(N)
    close(nb.compile(jacobian)(x), jacobian(x))


def test_a_symbolic_size_stays_symbolic_unless_a_pattern_is_demanded():
    options = {"dynamic_dims": {0: {0: "n"}}}
    f = lambda x: xp.sum(x**3)
    dense, sparse = (nb.compile(t(f), **options) for t in (nb.hessian, nb.sparse_hessian))
    for n in (40, 50):
        close(dense(x := draw(n)), np.diag(6 * x))
        close(sparse(x).data, 6 * x)
    assert (dense.stats.misses, sparse.stats.misses) == (1, 2)


def test_an_infinite_slope_stays_in_its_entry():
    x = np.arange(N, dtype=float)
    assert np.isnan(nb.jacfwd(xp.sqrt)(x)[0, 1].item())
    assert np.asarray(nb.compile(nb.jacfwd(xp.sqrt))(x))[0].tolist() == [np.inf] + [0] * (N - 1)


def test_a_dense_hessian_goes_in_chunks():
    data = draw(300, 260) / 16
    f = lambda w: xp.sum(xp.exp(xp.sin(data[:, :8, None] * (data[:8] @ w))))
    w = draw(260, seed=1)
    assert p.scan in [e.primitive for e in nb.trace(nb.hessian(f), w).equations]
    close(nb.compile(nb.hessian(f))(w) @ w, nb.hvp(f, w, w))


def test_the_dense_matrix_is_never_built():
    x = draw(50_000)
    tracemalloc.start()
    matrix = nb.compile(nb.sparse_hessian(rosenbrock))(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * len(x)
    close(matrix @ x, scipy.optimize.rosen_hess_prod(x, x))


def test_refusals():
    with pytest.raises(ValueError, match=r"sparse_hessian\(<lambda>\): the matrix is not sparse"):
        nb.sparse_hessian(lambda x: xp.sum(x) ** 2)(draw(50_000))
    with pytest.raises(TypeError, match=r"must return a scalar, not shape \(3,\)"):
        nb.sparse_hessian(xp.sin)(draw(3))
    with pytest.raises(ValueError, match=r"shape \(3, 3\) by shape \(4,\)"):
        nb.sparse_jacobian(xp.sin)(draw(3)) @ draw(4)


def test_sparse_matrix():
    f = lambda x: x[2:] * x[:-2]
    matrix, dense = nb.sparse_jacobian(f)(x := draw(7)), np.asarray(nb.jacfwd(f)(x))
    assert isinstance(matrix.to_scipy(), scipy.sparse.csr_array)
    close(dense[matrix.rows, matrix.columns], matrix.data)
    close(matrix @ draw(7, 2), dense @ draw(7, 2))
    close(matrix.T.to_scipy().toarray(), dense.T)
    close(matrix.rmatvec(draw(5)), dense.T @ draw(5))
    product = nb.compile(lambda m, v: m @ v)
    for point in (x, 2 * x):
        close(product(nb.sparse_jacobian(f)(point), x), nb.jacfwd(f)(point) @ x)
    assert product.stats.misses == 1
    assert nb.sparse_hessian(xp.sum)(x).to_scipy().nnz == 0
    assert nb.sparse_jacobian(f)(np.zeros(0)).to_scipy().shape == (0, 0)
    assert nb.sparse_jacobian(f)(x.astype("float16")).to_scipy().dtype == np.float32


@pytest.mark.parametrize("seed", range(5))
def test_no_row_has_a_colour_twice(seed):
    matrix = np.random.default_rng(seed).random((60, 80)) < 0.01 + 0.03 * seed
    colors = color_columns(Pattern(matrix.shape, *np.nonzero(matrix)))
    assert all(len(set(colors[row])) == row.sum() for row in matrix)
    assert colors.max() < 3 * matrix.sum(1).max()


def test_stacked_products_on_the_numpy_backend():
    orders = itertools.permutations
    for own, other, out in itertools.product(orders((1, 2)), orders((2, 3)), orders((1, 3))):
        for names in [((0, *own), other, (0, *out)), (other, (0, *own), (0, *out))]:
            x, y = (draw(*[(3, 8, 9, 10)[k] for k in group]) for group in names[:2])
            program = stage_closed(lambda *xs: [p.dot(*xs, labels=names)], [type_of(x), type_of(y)])  # noqa: B023
            close(generate(program)(x, y), [np.einsum(x, names[0], y, names[1], names[2])])


def test_detection_does_not_import_scipy():
    code = (
        "import sys, nabla as nb\n"
        "f = lambda x: nb.sum(x[1:] * x[:-1] ** 2)\n"
        "nb.compile(lambda x: (nb.hessian(f)(x), nb.sparse_hessian(f)(x)))(nb.ones((64,)))\n"
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
