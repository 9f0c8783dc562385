"""Branches and loops, against the same computation written as Python, and against JAX."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from runners import everywhere

import nabla as nb
from nabla.errors import NotDifferentiableError
from nabla.ir import check_program

RNG = np.random.default_rng(0)
W, XS = RNG.normal(size=(3, 3)) / 2, RNG.normal(size=(4, 3))


class Python:
    """The control-flow functions as plain Python, which only eager derivatives can go through."""

    checkpoint = staticmethod(lambda f: f)
    cond = staticmethod(lambda pred, yes, no, *xs: yes(*xs) if pred else no(*xs))
    switch = staticmethod(lambda i, branches, *xs: branches[int(i)](*xs))

    @staticmethod
    def scan(f, carry, xs, length=None, reverse=False):
        ys = {}
        for i in range(length or len(xs))[:: -1 if reverse else 1]:
            carry, ys[i] = f(carry, None if xs is None else xs[i])
        return carry, nb.tree_map(lambda *y: nb.stack(y), *(ys[i] for i in sorted(ys)))

    @staticmethod
    def while_loop(test, body, carry, max_steps=None):
        while test(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def fori_loop(lower, upper, body, carry, max_steps=None):
        for i in range(int(lower), int(upper)):
            carry = body(i, carry)
        return carry


def recurrent(lib, x):
    def step(carry, u):
        h = nb.tanh(carry["h"] @ (W * x) + u)
        return {"n": carry["n"] + 1, "h": h}, (h * carry["n"], x)

    carry, (ys, same) = lib.scan(step, {"h": x, "n": 0}, nb.asarray(XS), reverse=True)
    return (carry["h"] * ys * same).sum()


def late_tangent(lib, x):
    """The derivative reaches the second and third carries only after one and two steps."""
    init = x, nb.ones(3, "float64"), nb.ones(3, "float64")
    (a, b, c), _ = lib.scan(
        lambda s, _: ((s[0], nb.sin(s[0]) * s[1], s[1] * s[2]), None), init, None, 4
    )
    return (a * c).sum()


def branching(lib, x):
    y = lib.cond(x[0] > 0, lambda v: nb.sqrt(x[0]) * v, lambda v: nb.log(-x[0]) + v**2, x)
    which = (x[1] > 0).astype("int32") + (x[2] > 0)
    return lib.switch(which, [lambda: y.sum(), lambda: 2.0, lambda: nb.exp(y @ x / 9)])


def doubling(lib, x):
    return lib.while_loop(
        lambda v: (v * v).sum() < 20, lambda v: v * 1.5 + nb.sin(x) / 9, x, max_steps=20
    ).sum()


def nested(lib, x):
    def outer(h, u):
        inner = lambda i, v: lib.cond(v[i] > 0, nb.sin, lambda t: t * x, v + u)
        return lib.checkpoint(lambda h: lib.fori_loop(0, 2, inner, h))(h), h[0]

    h, ys = lib.scan(outer, x, nb.asarray(XS[:2]))
    return h.sum() * ys.sum()


def traced_bound(lib, x):
    steps = (x > 0).sum()
    return lib.fori_loop(0, steps, lambda i, c: nb.cos(c) * x[i], x, max_steps=3).sum()


FUNCTIONS = [recurrent, late_tangent, branching, doubling, nested, traced_bound]
POINTS = np.array([[0.7, -0.4, 1.1], [-0.5, 0.9, 0.3], [0.2, -1.3, -0.6]])


@pytest.mark.parametrize("fun", FUNCTIONS)
def test_every_transform_agrees_with_python(fun):
    f, plain = (lambda x: fun(nb, x)), (lambda x: nb.asarray(fun(Python, nb.asarray(x)), "float64"))
    values, grads, hessians = (
        np.array([t(x) for x in POINTS]) for t in (plain, nb.grad(plain), nb.hessian(plain))
    )
    summed = lambda xs: nb.vmap(f)(xs).sum()
    for wrap in (lambda t: t, nb.compile):
        assert_allclose(wrap(nb.vmap(f))(POINTS), values)
        assert_allclose(wrap(nb.jacfwd(f))(POINTS[0]), grads[0], atol=1e-12)
        assert_allclose(wrap(nb.vmap(nb.grad(f)))(POINTS), grads, atol=1e-12)
        assert_allclose(wrap(nb.grad(summed))(POINTS), grads, atol=1e-12)
    assert_allclose(nb.vmap(nb.hessian(nb.compile(f)))(POINTS), hessians, atol=1e-12)
    assert_allclose(nb.compile(nb.jacrev(nb.jacrev(f)))(POINTS[1]), hessians[1], atol=1e-12)
    assert_allclose(nb.jacrev(nb.jacfwd(f))(POINTS[2]), hessians[2], atol=1e-12)
    check_program(nb.trace(nb.vmap(nb.grad(f)), POINTS))


def test_a_long_loop_is_as_small_as_a_short_one():
    def size(steps):
        f = lambda x: nb.fori_loop(0, steps, lambda i, c: nb.sin(c) * x, x)
        return len(list(nb.trace(nb.vmap(nb.grad(nb.grad(f))), POINTS[0]).walk()))

    assert size(10) == size(10_000)


def test_unbounded_while_has_forward_mode_and_explains_reverse():
    f = lambda x: nb.while_loop(lambda v: v < 10, lambda v: v * x, x)
    assert nb.jvp(f, (2.0,), (1.0,))[1].item() == 32 == nb.linearize(f, 2.0)[1](1.0).item()
    assert nb.vmap(nb.jacfwd(nb.jacfwd(f)))(nb.asarray([2.0, 4.0])).tolist() == [48, 2]
    with pytest.raises(NotDifferentiableError, match="max_steps"):
        nb.grad(f)(2.0)
    assert nb.grad(lambda x: x * f(nb.stop_gradient(x)))(2.0).item() == 16


@pytest.mark.parametrize("wrap", [lambda f: f, nb.compile])
def test_running_out_of_steps_is_an_error(wrap):
    f = wrap(lambda x: nb.while_loop(lambda v: v < 8, lambda v: v * 2, x, max_steps=3))
    assert f(nb.asarray(1.0)).item() == 8
    with pytest.raises(RuntimeError, match="max_steps=3"):
        f(nb.asarray(0.5))


def test_inactive_lanes_do_nothing_of_their_own():
    table = nb.asarray([10.0, 20.0])
    lookup = lambda i: nb.cond(i < 2, lambda: table[i], lambda: -1.0)
    assert nb.vmap(lookup)(nb.asarray([5, 1, 0])).tolist() == [-1, 20, 10]
    endless_at_zero = lambda x: nb.while_loop(lambda v: v < 4, lambda v: v * 2, x)
    guarded = lambda x: nb.cond(x > 0, endless_at_zero, lambda v: v, x)
    assert nb.vmap(guarded)(nb.asarray([0.0, 1.0])).tolist() == [0, 4]
    shared = lambda w, xs: nb.vmap(lambda x: nb.cond(x > 0, lambda: w * nb.log(x), lambda: w))(
        xs
    ).sum()
    assert_allclose(nb.grad(shared)(1.0, nb.asarray([-1.0, 0.0, np.e])), 3, rtol=1e-6)
    assert nb.vmap(lookup)(nb.zeros(0, "int64")).shape == (0,)


def test_python_numbers_adapt_and_dicts_pair_by_key():
    total, _ = nb.scan(lambda c, x: (c + x, None), 0, POINTS[0])
    assert total.dtype == np.float64
    assert_allclose(total, POINTS[0].sum())
    out = nb.cond(
        True, lambda: {"b": 1, "a": POINTS[0, :1]}, lambda: {"a": POINTS[1, :1], "b": 2.5}
    )
    assert out["b"].item() == 1 and out["a"].tolist() == [0.7]
    assert nb.scan(lambda c, x: (c + x, c), 1.0, nb.zeros(0))[1].shape == (0,)
    assert [nb.switch(i, [lambda: 1, lambda: 2]).item() for i in (-3, 9)] == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nb.cond(nb.ones(2) > 0, abs, abs, 1.0), r"scalar.*\(2,\)"),
        (
            lambda: nb.cond(True, lambda: {"a": nb.ones(2)}, lambda: {"a": nb.ones(3)}),
            r'\["a"\] is f32\[3\]',
        ),
        (lambda: nb.cond(True, lambda: [1], lambda: [1, 2]), "list of 2"),
        (
            lambda: nb.scan(lambda c, x: ({"h": nb.ones(2)}, x), {"h": 0.0}, nb.ones(2)),
            r'carry\["h"\] should be f32\[\]',
        ),
        (lambda: nb.scan(lambda c, x: c, 0.0, nb.ones(2)), r"\(carry, y\)"),
        (lambda: nb.scan(lambda c, x: (c, x), 0.0, [nb.ones(2), nb.ones(3)]), r"xs\[1\]': 3"),
        (lambda: nb.scan(lambda c, x: (c, x), 0.0), "number of steps"),
        (lambda: nb.scan(lambda h, x: (h if x > 0 else -h, x), 0.0, nb.ones(2)), "argument x"),
        (lambda: nb.while_loop(lambda c: c, lambda c: c, 1.0), "must return a bool"),
        (lambda: nb.fori_loop(0, 2.5, lambda i, c: c, 1.0), "integers"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def peak_memory(f, *args):
    tracemalloc.start()
    try:
        return f(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [lambda f: f, nb.compile])
def test_checkpoint_keeps_fewer_residuals(wrap):
    def block(x):
        for _ in range(8):
            x = nb.sin(x)
        return x

    def loss(x, block):
        for _ in range(8):
            x = block(x)
        return x.sum()

    x = nb.asarray(np.linspace(0, 1, 40_000))
    (plain, high), (saving, low) = (
        peak_memory(wrap(nb.grad(loss)), x, b) for b in (block, nb.checkpoint(block))
    )
    assert_allclose(saving, plain)
    assert low < high / 2


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 5])
def test_chunks_give_the_whole_answer(chunk_size):
    f = lambda x: {"y": nb.tanh(x @ W), "z": x.sum()}
    same = lambda a, b: nb.tree_map(lambda u, v: assert_allclose(u, v, atol=1e-14), a, b)
    same(nb.vmap(f, chunk_size=chunk_size)(XS), nb.vmap(f)(XS))
    for transform in (nb.jacfwd, nb.jacrev, nb.hessian):
        same(transform(f, chunk_size=chunk_size)(XS[0]), transform(f)(XS[0]))
    loss = lambda xs, **options: nb.vmap(f, **options)(xs)["y"].prod()
    same(nb.grad(loss)(XS, chunk_size=chunk_size), nb.grad(loss)(XS))


def test_chunks_bound_memory():
    data = nb.asarray(RNG.normal(size=(2000, 100)))
    f = lambda w: nb.tanh(data @ w).sum()
    w = nb.zeros(100, "float64") + 0.1
    assert peak_memory(nb.hessian(f, chunk_size=3), w)[1] < peak_memory(nb.hessian(f), w)[1] / 5


def rnn_gradients(lib, scan, tanh):
    def loss(params, xs):
        step = lambda h, x: (tanh(h @ params["w"] + x @ params["u"]), h[0])
        h, ys = scan(step, xs[0] @ params["u"], xs)
        return (h * h).sum() + ys.mean()

    return lib.vmap(lib.grad(loss), (None, 0))


def pendulum_hessian(lib, scan, sin, stack):
    def miss(theta):
        slope = lambda s: stack([s[1], -theta[0] * sin(s[0]) - theta[1] * s[1]])
        midpoint = lambda s, _: (s + 0.01 * slope(s + 0.005 * slope(s)), None)
        return ((scan(midpoint, theta[2:], None, length=300)[0] - 0.5) ** 2).sum()

    return lib.hessian(miss)


@pytest.fixture(scope="module")
def long_loops():
    import jax
    from jax_reference import enable_x64

    rng = np.random.default_rng(1)
    params = {"u": rng.normal(size=(2, 5)), "w": rng.normal(size=(5, 5)) / 4}
    args = params, rng.normal(size=(3, 1000, 2)), np.array([9.8, 0.3, 1.0, 0.0])
    with enable_x64():
        rnn, ode = (
            rnn_gradients(jax, jax.lax.scan, jax.numpy.tanh),
            pendulum_hessian(jax, jax.lax.scan, jax.numpy.sin, jax.numpy.stack),
        )
        return args, jax.device_get(jax.jit(lambda p, xs, t: (rnn(p, xs), ode(t)))(*args))


@pytest.mark.parametrize("backend", [None, "numpy", pytest.param("max", marks=pytest.mark.max)])
def test_rnn_and_ode_match_jax(long_loops, backend):
    args, expected = long_loops
    f = lambda p, xs, t: (
        rnn_gradients(nb, nb.scan, nb.tanh)(p, xs),
        pendulum_hessian(nb, nb.scan, nb.sin, nb.stack)(t),
    )
    got = (nb.compile(f, backend=backend) if backend else f)(*args)
    nb.tree_map(lambda a, b: assert_allclose(a, b, rtol=1e-9, atol=1e-12), got, expected)


def _recomputing(x):
    return nb.grad(lambda x: nb.checkpoint(lambda x: nb.sin(nb.sin(x[::-1])))(x) @ XS[0])(x)


@everywhere
@pytest.mark.parametrize(
    "idle, busy",
    [
        (lambda a, b: b, lambda a, b: _recomputing(a)),
        (lambda a, b: a, lambda a, b: _recomputing(a)[::-1]),
        (lambda a, b: (a, b), lambda a, b: (_recomputing(b), a)),
        (lambda a, b: np.float64(0), lambda a, b: _recomputing(a).sum()),
    ],
)
def test_a_branch_that_does_nothing_beside_one_that_recomputes(run, idle, busy):
    def f(cond, is_idle, x):
        out = cond(is_idle, idle, busy, x @ W, nb.exp(x))
        return nb.cos(x) + 1, nb.tree_map(lambda y: y * 2, out)

    x = nb.asarray(XS[1])
    for is_idle in (True, False):
        found = run(lambda *args: f(nb.cond, *args))(nb.asarray(is_idle), x)
        nb.tree_map(assert_allclose, found, f(Python.cond, is_idle, x))
