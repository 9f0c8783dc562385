"""Products leave a `scan`, so the per-example gradients of its weights are never built."""

import numpy as np
import pytest
from runners import everywhere

import nabla as nb
from nabla import nn
from nabla.ir import check_program
from nabla.passes import optimize
from nabla.passes.cost import is_fallback

B, T, D = 12, 3, 96
rng = np.random.default_rng(0)
normal = lambda *shape: nb.asarray(0.2 * rng.standard_normal(shape))
W, X = normal(D, D), normal(B, T, D)


def sizes(program):
    for equation in program.equations:
        if not equation.primitive.view and not is_fallback(equation):
            yield from (v.type.size for v in equation.outputs)
            yield from sizes(equation.params["body"]) if "body" in equation.params else ()


def optimized(fun, *args):
    program = optimize(nb.trace(fun, *args))
    check_program(program)
    return program


def recurrent(cell, **options):
    def loss(w, xs):
        step = lambda h, x: (nb.tanh(cell(w, h + x)), None)
        return nb.scan(step, nb.ones(D, xs.dtype), xs, **options)[0].sum()

    return loss


def stacked(ws, xs):
    return nb.scan(lambda h, w: (nb.tanh(h @ w), None), xs, ws)[0].sum()


def looked_up(w, ids):
    return nb.scan(lambda h, i: (nb.tanh(h + w[i]), None), nb.ones(D, w.dtype), ids)[0].sum()


def layer(kind, lengths=None, **options):
    model = kind(D, D, dtype="float64", key=nb.random.key(0), **options)
    return lambda model, xs: model(xs, lengths=lengths)[0].sum(), model, X


plain = recurrent(lambda w, h: h @ w)
twice = lambda w, h: nb.scan(lambda h, _: (nb.sin(h @ w), None), h, None, length=2)[0]
CASES = {
    "plain": (plain, W, X),
    "reversed": (recurrent(lambda w, h: h @ w, reverse=True), W, X),
    "tied": (recurrent(lambda w, h: nb.sin(h @ w) @ w.T), W, X),
    "sliced": (recurrent(lambda w, h: (h @ w[:, :D]) * (h @ w[:, D:])), normal(D, 2 * D), X),
    "scaled": (recurrent(lambda w, h: h @ (w / 2)), W, X),
    "recomputed": (recurrent(nb.checkpoint(lambda w, h: nb.sin(h @ w))), W, X),
    "nested": (recurrent(twice), W, X),
    "stacked": (stacked, normal(2, D, D), X),
    "stacked recurrent": (
        lambda ws, xs: nb.scan(lambda s, w: (s + plain(w, xs * s), None), xs.sum(), ws)[0],
        normal(2, D, D),
        X,
    ),
    "embedding": (looked_up, normal(300, D), nb.asarray(rng.integers(4, size=(B, T)))),
    "gru": layer(nn.GRU, lengths=2),
    "lstm": layer(nn.LSTM, num_layers=2),
}


def clipped_by_hand(loss, params, xs, bound):
    grads = np.stack([nb.ravel(nb.grad(loss)(params, x))[0] for x in xs])
    return np.minimum(1, bound / np.linalg.norm(grads, axis=1)) @ grads


@pytest.mark.parametrize("name", CASES)
def test_clipping_builds_no_gradients(name):
    loss, params, xs = CASES[name]
    clipped = nb.clipped_grad(loss, 2.0)
    assert max(sizes(optimized(clipped, params, xs))) < B * D * D / 1.4
    found = nb.ravel(nb.compile(clipped, backend="numpy")(params, xs))[0]
    np.testing.assert_allclose(found, clipped_by_hand(loss, params, xs, 2.0), atol=1e-12)


@everywhere
def test_a_masked_nan_and_a_symbolic_batch_and_length(run):
    xs, mask = X.at[1].set(np.nan).at[2, 0].set(1e200), np.arange(B) != 1
    fun = lambda w, xs, mask: nb.clipped_grad(plain, 2.0)(w, xs, mask=mask)
    dims = {"xs": {0: "b", 1: "t"}, "mask": {0: "b"}}
    for found in (
        run(fun)(W, xs, mask),
        nb.compile(fun, dynamic_dims=dims, backend="numpy")(W, xs, mask),
    ):
        np.testing.assert_allclose(
            found.ravel(), clipped_by_hand(plain, W, xs[mask], 2.0), atol=1e-12
        )


STEPS = {
    "a start and a constant": (True, lambda g, x, c: g + (x[:, None] @ x[None] - c)),
    "subtracted": (True, lambda g, x, c: g - c * (x[:, None] @ nb.sin(x)[None])),
    "negated at each step": (False, lambda g, x, c: x[:, None] @ x[None] - g),
    "decaying": (False, lambda g, x, c: g * c + x[:, None] @ x[None]),
    "transposed at each step": (False, lambda g, x, c: g.T + x[:, None] @ nb.sin(x)[None]),
    "read by its step": (False, lambda g, x, c: g + (g @ x)[:, None] @ x[None]),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_only_a_plain_sum_leaves_its_loop(name, steps):
    leaves, step = STEPS[name]
    fun = lambda g, xs, c: nb.scan(lambda g, x: (step(g, x, c), None), g, xs)[0]
    args = W, X[0, :steps], W.T
    expected = W
    for x in args[1]:
        expected = step(expected, x, W.T)
    np.testing.assert_allclose(nb.compile(fun, backend="numpy")(*args), expected, atol=1e-14)
    scans = [e for e in optimized(fun, *args).equations if e.primitive.name == "scan"]
    assert any(e.params["carries"] for e in scans) == (not leaves or not steps)


def test_a_long_loop_keeps_its_small_sum():
    program = optimized(nb.grad(recurrent(lambda w, h: nb.sin(h @ w))), W, normal(30_000, D))
    assert [e.primitive.name for e in program.equations].count("dot") == 0


@pytest.mark.parametrize("steps, leaves", [(50, True), (50_000, False)])
def test_small_sums_leave_a_loop_whose_stacks_stay_in_cache(steps, leaves):
    def loss(params, xs):
        w, bias = params
        return nb.scan(lambda h, x: (nb.tanh((h + x) @ w + bias), None), xs[0], xs)[0].sum()

    params, xs = (normal(16, 16), normal(16)), nb.ones((steps, 4, 16), "float64")
    *_, backward = (e for e in optimized(nb.grad(loss), params, xs).walk() if "carries" in e.params)
    assert backward.params["carries"] == (1 if leaves else 3)
    if leaves:
        found = nb.compile(nb.grad(loss), backend="numpy")(params, xs)
        np.testing.assert_allclose(nb.ravel(found)[0], nb.ravel(nb.grad(loss)(params, xs))[0])


def test_a_wide_sum_of_narrow_products_stays_wide():
    xs = nb.ones((40, 256), "float16") * 16
    step = lambda g, x: (g + (x[:, None] @ (x * 16)[None]).astype("float32"), None)
    total = nb.compile(lambda xs: nb.scan(step, nb.zeros((256, 256)), xs)[0], backend="numpy")(xs)
    np.testing.assert_array_equal(total, 40 * 4096)
