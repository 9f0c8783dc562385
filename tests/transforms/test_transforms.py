"""The calling conventions of the derivatives and of vmap, and their agreement with JAX."""

import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nabla as nb
from nabla.errors import NablaWarning
from nabla.testing import check_grads

RNG = np.random.default_rng(0)
PARAMS = {"b": RNG.normal(size=3), "w": [RNG.normal(size=(2, 3)), RNG.normal(size=3)]}
XS = RNG.normal(size=(4, 2))


def everything(lib, xp):
    def loss(params, x):
        return (xp.tanh(x @ params["w"][0] + params["b"]) @ params["w"][1] - 1) ** 2

    def results(params, xs):
        orders = itertools.product([lib.jacfwd, lib.jacrev], repeat=2)
        return {
            "grad of compiled": lib.grad(lib.jit(loss), (0, 1))(params, xs[0]),
            "hessians": [outer(inner(loss))(params, xs[0]) for outer, inner in orders],
            "per example": lib.jit(lib.vmap(lib.grad(loss), (None, 0)))(params, xs),
        }

    return results


@pytest.fixture(scope="module")
def from_jax():
    import jax
    from jax_reference import enable_x64

    with enable_x64():
        return jax.device_get(jax.jit(everything(jax, jax.numpy))(PARAMS, XS))


@pytest.mark.parametrize("backend", [None, "numpy", pytest.param("max", marks=pytest.mark.max)])
def test_the_three_jobs_agree_with_jax(from_jax, backend):
    f = everything(nb, nb)
    got = (nb.compile(f, backend=backend) if backend else f)(PARAMS, XS)
    nb.tree_map(lambda a, b: assert_allclose(a, b, atol=1e-12, strict=True), got, from_jax)


def test_argnums_aux_and_leaves_that_are_not_floats():
    def f(x, options, *, power):
        return x**power * options["scale"], {"label": options["label"], "x": x}

    options = {"scale": 3.0, "label": "a", "count": nb.asarray(1), "unused": 1.0}
    (value, aux), (dx, doptions) = nb.value_and_grad(f, [0, -1], has_aux=True)(
        2.0, options, power=2
    )
    assert (value.item(), aux["label"], aux["x"].item(), dx.item()) == (12, "a", 2, 12)
    assert nb.tree_map(float, doptions) == {"scale": 4, "label": None, "count": None, "unused": 0}
    for jacobian in (nb.jacfwd, nb.jacrev, nb.hessian):
        slope, aux = jacobian(f, has_aux=True)(nb.asarray([2.0, 1.0]), options, power=1)
        assert aux["x"].tolist() == [2, 1] and slope.sum().item() == (
            0 if jacobian is nb.hessian else 6
        )


def test_an_output_with_several_elements_is_summed_with_one_warning():
    g = nb.grad(lambda x: x * x)
    with pytest.warns(NablaWarning, match="sum") as caught:
        assert g(nb.ones(2)).tolist() == g(nb.ones(2)).tolist() == [2, 2]
    assert [w.filename for w in caught] == [__file__]


def test_jvp_vjp_linearize_and_hvp_against_a_closed_form():
    a, x, v = RNG.normal(size=(2, 2)), XS[0], XS[1]
    f, jacobian = (lambda x: nb.sin(a @ x)), np.cos(a @ x)[:, None] * a
    assert_allclose(nb.jvp(f, (x,), (v,))[1], jacobian @ v)
    assert_allclose(nb.vmap(nb.linearize(f, x)[1])(XS), XS @ jacobian.T)
    assert_allclose(nb.vjp(f, x)[1](v)[0], v @ jacobian)
    assert_allclose(nb.hvp(lambda x: f(x).sum(), (x,), (v,)), -a.T @ (np.sin(a @ x) * (a @ v)))
    assert nb.grad(lambda x: x * nb.stop_gradient({"x": x})["x"])(3.0).item() == 3


def test_vmap_axes():
    x, y = RNG.normal(size=(2, 3, 4)), RNG.normal(size=(4, 2))
    f = lambda d, scale, shift: {"sum": d["x"] * scale + d["y"][:, None] + shift, "same": scale}
    out = nb.vmap(f, ({"y": 0, "x": -1}, None), {"sum": -2, "same": None})(
        {"x": x, "y": y}, 2.0, shift=y[:, 0]
    )
    assert_allclose(
        out["sum"], np.stack([x[..., i] * 2 + y[i][:, None] + y[i, 0] for i in range(4)], 1)
    )
    assert out["same"].shape == ()
    assert nb.vmap(axis_size=3)(lambda: 1.0)().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nb.grad(nb.sin)(1), "floating-point arguments"),
        (lambda: nb.grad(nb.sin, 1)(1.0), "argnums=1"),
        (lambda: nb.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: nb.grad(lambda x: None)(1.0), "one floating-point tensor"),
        (lambda: nb.grad(nb.sin, has_aux=True)(1.0), r"\(output, aux\)"),
        (lambda: nb.grad(3.0), "needs a function"),
        (lambda: nb.jvp(nb.sin, (XS,), (XS[0],)), r"tangents\[0\] should be f64\[4,2\]"),
        (lambda: nb.vjp(lambda x: {"y": x}, XS)[1]({"y": XS.T}), r'cotangent\["y"\]'),
        (lambda: nb.vmap(lambda params, x: x)(PARAMS, XS), r'params\["b"\] has 3.*x has 4'),
        (lambda: nb.vmap(lambda x: x, 2)(XS), "axis 2 of x"),
        (lambda: nb.vmap(lambda x, y: x, (0,))(XS, XS), "in_axes"),
        (lambda: nb.vmap(lambda x: x, None)(XS), "axis_size"),
        (lambda: nb.vmap(lambda x: [x], 0, None)(XS), r"output\[0\]"),
        (lambda: nb.vmap(lambda x: x, chunk_size=0)(XS), "chunk_size"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_transforms_keep_the_signature():
    def f(x, scale=2.0):
        """Doc."""

    for transform in (nb.grad, nb.value_and_grad, nb.vmap, nb.hessian, nb.compile, nb.checkpoint):
        g = transform(f)
        assert (g.__name__, g.__doc__, inspect.signature(g)) == ("f", "Doc.", inspect.signature(f))


ROOTS = {
    "direct": lambda x: nb.sqrt(x),
    "chain": lambda x: nb.exp(nb.log(x) / 2),
    "moved": lambda x: nb.concatenate([nb.sqrt(x)[:1], nb.sqrt(x)[1:]]).reshape(3, 1).T[0],
    "broadcast": lambda x: (nb.sqrt(x)[:, None] * nb.ones(2)).mean(1),
    "gathered": lambda x: nb.sqrt(x)[np.array([2, 1, 0])][::-1],
    "shared": lambda x: (lambda y: nb.where(x > 2, y, 2 * y - y))(nb.sqrt(x)),
    "compiled": nb.compile(nb.sqrt),
    "checkpoint": nb.checkpoint(nb.sqrt),
}


@pytest.mark.parametrize("root", ROOTS.values(), ids=ROOTS)
def test_the_branch_not_taken_gives_no_nan(root):
    x = np.array([-1.0, 0.0, 4.0])
    pick = lambda x, y: nb.where(x > 1, y, 1.0).sum()
    for f in (lambda x: pick(x, root(x)), lambda x: nb.compile(pick)(x, root(x))):
        assert_allclose(nb.grad(f)(x), [0, 0, 1 / 4])
        assert_allclose(nb.compile(nb.vmap(nb.grad(f)))(np.stack([x, x]))[1], [0, 0, 1 / 4])
        for outer, inner in itertools.product([nb.jacfwd, nb.jacrev], repeat=2):
            assert_allclose(outer(inner(f))(x), np.diag([0, 0, -1 / 32]))


def test_the_branch_taken_keeps_its_true_slope():
    assert nb.grad(lambda x: nb.where(x < 1, nb.sqrt(x), 1.0))(0.0).item() == np.inf
    assert np.isnan(nb.grad(lambda x: nb.sqrt(x) ** 2)(0.0).item())


def test_check_grads_finds_a_wrong_rule_at_its_order():
    def cube(slope):
        f = nb.custom_jvp(lambda x: x**3)
        f.defjvps(lambda dx, out, x: dx * slope(x))
        return f

    check_grads(cube(lambda x: 3 * x * x), (XS,), order=3)
    check_grads(lambda d, n: {"y": nb.sin(d["x"]) * n, "n": n}, ({"x": 0.5}, 2))
    frozen = cube(lambda x: 3 * nb.stop_gradient(x * x))
    check_grads(frozen, (XS,), order=1)
    with pytest.raises(AssertionError, match="order 2"):
        check_grads(frozen, (XS,))
    for mode in ("fwd", "rev"):
        with pytest.raises(AssertionError, match=f"order 1, in the modes {mode}"):
            check_grads(cube(lambda x: 3.01 * x * x), (XS,), modes=[mode])
