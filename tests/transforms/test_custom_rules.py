"""custom_jvp and custom_vjp. The rules here are wrong on purpose, so that their use shows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nabla as nb
from nabla.errors import NotDifferentiableError

X = np.array([0.3, -1.2, 2.0])


def with_jvp(value, slope):
    f = nb.custom_jvp(value)
    f.defjvp(lambda xs, dxs: (f(*xs), slope(f, *xs) * dxs[0]))
    return f


def with_vjp(value, slope):
    f = nb.custom_vjp(value)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (slope(f, x) * g,))
    return f


both = pytest.mark.parametrize("define", [with_jvp, with_vjp])
CONTEXTS = {
    "plain": lambda f: f,
    "compile": nb.compile,
    "checkpoint": nb.checkpoint,
    "vmap": lambda f: lambda x: nb.vmap(f)(nb.stack([x, x]))[1],
    "scan": lambda f: lambda x: nb.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: nb.cond(x < 9, f, lambda v: v, x),
}
contexts = pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)


def forward(f):
    return lambda x: nb.jvp(f, (x,), (1.0,))[1]


@both
@contexts
def test_a_recursive_rule_holds_at_every_order(define, context):
    f = context(define(nb.sin, lambda f, x: 2 * f(x)))
    for order, derivative in enumerate(
        [f, nb.grad(f), nb.grad(nb.grad(f)), forward(nb.grad(nb.grad(f)))]
    ):
        assert_allclose(nb.vmap(derivative)(X), 2**order * np.sin(X))
    assert_allclose(nb.compile(nb.grad(forward(f)))(X[:1].reshape(())), 4 * np.sin(X[0]))


@both
@contexts
def test_a_rule_may_close_over_what_the_function_does_not(define, context):
    def fun(pair):
        return define(nb.sin, lambda f, x: pair[1] * f(x))(pair[0])

    f = lambda x, c: context(lambda v: fun((v, c * nb.ones_like(v))))(x)
    second = nb.vmap(nb.grad(nb.grad(f)))(X, X + 3)
    assert_allclose(second, (X + 3) ** 2 * np.sin(X))
    assert_allclose(nb.grad(lambda x: nb.vmap(f, (None, 0))(x, X).sum())(X[2]), X.sum() * np.sin(2))


@both
def test_closed_over_values_are_differentiated_through_the_body(define):
    f = lambda x, w: define(lambda v: v * w * w, lambda f, v: 7.0)(x)
    for wrap in (lambda f: f, nb.compile):
        assert [g.item() for g in nb.grad(wrap(f), (0, 1))(2.0, 3.0)] == [7, 12]


@both
def test_a_rule_outlasts_an_inner_derivative_in_a_closed_over_value(define):
    f = lambda w, x: define(lambda v: v * w * w, lambda f, v: 7.0)(x)
    value = lambda x, f: nb.value_and_grad(f)(3.0, x)[0]
    assert [nb.grad(value)(2.0, g).item() for g in (f, nb.compile(f))] == [7, 7]


@both
def test_a_late_rule_sees_captured_tensors_and_numbers_as_they_are_now(define):
    gain = nb.asarray(2.0)
    f = nb.compile(lambda x, k: define(nb.sin, lambda f, x: (k + 1) * gain * f(x))(x))
    for value, k in [(2.0, 1), (3.0, 4)]:
        gain[...] = value
        assert_allclose(nb.grad(nb.grad(f))(1.0, k), ((k + 1) * value) ** 2 * np.sin(1), rtol=1e-6)


def test_pytrees_keywords_and_nondiff_arguments():
    def fun(act, params, n, shift=1.0):
        return {"y": act(params["a"] * params["b"]) + shift, "n": n + 1}

    by_jvp, by_vjp = (
        nb.custom_jvp(fun, nondiff_argnums=(0,)),
        nb.custom_vjp(fun, nondiff_argnums=(0,)),
    )
    by_jvp.defjvp(lambda act, xs, ts: (by_jvp(act, *xs), {"n": None, "y": 5 * ts[0]["a"]}))
    by_vjp.defvjp(
        lambda *xs: (fun(*xs), None), lambda act, _, g: ({"b": None, "a": 5 * g["y"]}, None, None)
    )
    for f in (by_jvp, by_vjp):
        grads = nb.grad(lambda p, f=f: f(nb.sin, p, n=nb.asarray(2))["y"])({"a": 1.0, "b": 2.0})
        assert (grads["a"].item(), grads["b"].item()) == (5, 0)


def test_defjvps():
    f = nb.custom_jvp(lambda x, y: x * y)
    f.defjvps(lambda dx, out, x, y: dx * out, None)
    assert [g.item() for g in nb.grad(f, (0, 1))(2.0, 3.0)] == [6, 0]


def test_a_nonlinear_backward_rule_clips_each_example():
    clip = nb.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (nb.minimum(g, 1.0),))
    loss = lambda w, x: clip(w) * x
    assert_allclose(nb.vmap(nb.grad(loss), (None, 0))(X[0], X), np.minimum(X, 1))
    total = lambda w: nb.vmap(lambda x: clip(w * x) * x)(X).sum()
    assert_allclose(nb.grad(nb.compile(total))(X[0]), (np.minimum(X, 1) * X).sum())
    with pytest.raises(NotDifferentiableError, match="forward mode"):
        forward(clip)(1.0)


def test_eager_rules_may_use_numpy_and_python():
    f = nb.custom_vjp(lambda x: nb.asarray(np.cbrt(np.asarray(x))))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (np.asarray(g) / (3 * np.cbrt(np.asarray(x)) ** 2),))
    assert_allclose(nb.jacrev(f)(X), np.diag(1 / (3 * np.cbrt(X) ** 2)))
    g = with_jvp(lambda x: x if x > 0 else -x, lambda f, x: x if x > 0 else 0.0)
    assert nb.grad(nb.grad(g))(2.0).item() == 1


def test_faulty_rules_are_explained():
    f = nb.custom_vjp(nb.sin)
    assert_allclose(nb.vmap(f)(X), np.sin(X))
    with pytest.raises(NotDifferentiableError, match="defvjp"):
        nb.grad(f)(1.0)
    f.defvjp(lambda x: (x, None), lambda _, g: g)
    with pytest.raises(TypeError, match="must return a tuple"):
        nb.grad(f)(1.0)
    f.defvjp(lambda x: (x, None), lambda _, g: (nb.ones(2),))
    with pytest.raises(TypeError, match=r"bwd\[0\] should be f32\[\], but is f32\[2\]"):
        nb.grad(f)(1.0)
    g = nb.custom_jvp(nb.sin)
    g.defjvp(lambda xs, ts: (xs[0], nb.exp(ts[0])))
    with pytest.raises(NotDifferentiableError, match="linear in its tangents"):
        nb.grad(g)(1.0)
