"""Eager calls, and those with `compile` inside, get the rewrites and keep eager code's ways."""

import gc
import tracemalloc

import numpy as np
import pytest

import nabla as nb
from nabla.derivatives import deferred, matrix

B, D = 64, 256
rng = np.random.default_rng(0)
W, X = (0.1 * rng.standard_normal(shape) for shape in [(D, D), (B, D)])
on_numpy = nb.compile(backend="numpy")
INSIDE = [lambda f: f, on_numpy, lambda f: nb.compile(f, dynamic_dims={"x": {0: "n"}})]


def loss(w, x, decay=0.01):
    return nb.tanh(x @ w).sum() + decay * (w * w).sum()


def clipped_by_hand(w, xs, decay=0.01):
    grads = (np.outer(x, c) + 2 * decay * w for x, c in zip(xs, 1 - np.tanh(xs @ w) ** 2))
    return sum(g / max((g * g).sum() ** 0.5, 1) for g in grads)


def with_peak(fun, *args):
    fun(*args)
    tracemalloc.start()
    try:
        return fun(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def in_a_loop(w, xs):
    return nb.scan(lambda w, xs: (nb.clipped_grad(loss, 1.0)(w, xs), None), w, xs[None])[0]


@pytest.mark.parametrize(
    "clipped", [nb.clipped_grad(loss, 1.0), nb.clipped_grad(on_numpy(loss), 1.0), in_a_loop]
)
def test_clipping_builds_no_gradients(clipped):
    total, peak = with_peak(clipped, W, X)
    np.testing.assert_allclose(total, clipped_by_hand(W, X), atol=1e-12)
    assert peak < B * W.nbytes / 4


@pytest.mark.max
def test_a_compiled_function_inside_keeps_its_backend():
    compiled = nb.compile(loss, backend="max")
    total = nb.clipped_grad(compiled, 1.0)(W, X)
    np.testing.assert_allclose(total, clipped_by_hand(W, X), atol=1e-12)
    assert compiled.backend == "max"


def test_an_exact_function_inside_is_not_rewritten():
    _, peak = with_peak(nb.clipped_grad(nb.compile(loss, exact=True), 1.0), W, X)
    assert peak > B * W.nbytes


def test_the_loss_runs_once_on_real_parameters(capsys):
    kept = []

    def chatty(w, x):
        kept.append(nb.ones(2) * w[0, 0].item())
        nb.debug.print("{}", (x[0] > 9).astype(int))
        print("after")
        return loss(w, x, 0.5 if w.sum() > 0 else 0.25)

    for w in W, -W:
        expected = clipped_by_hand(w, X, 0.5 if w.sum() > 0 else 0.25)
        np.testing.assert_allclose(nb.clipped_grad(chatty, 1.0)(w, X), expected, atol=1e-12)
        np.testing.assert_allclose(kept.pop(), w[0, 0], rtol=1e-6)
        assert not kept and capsys.readouterr().out.split() == ["0"] * B + ["after"]


def test_a_changing_number_reuses_the_rewrite():
    call = lambda decay: nb.clipped_grad(lambda w, x: loss(w, x, decay), 1.0)(W, X)
    call(0.3)
    misses = deferred._callee.cache_info().misses
    np.testing.assert_allclose(call(0.7), clipped_by_hand(W, X, 0.7), atol=1e-12)
    assert deferred._callee.cache_info().misses == misses


def test_a_call_holds_on_to_no_memory():
    custom = lambda w, x: nb.nn.softplus(x @ w).sum() + nb.logsumexp(w @ x)
    tracemalloc.start()
    try:
        nb.clipped_grad(custom, 1.0)(W, X)
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        held = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    finally:
        tracemalloc.stop()
    assert sum(block.size for block in held) < X.nbytes


def test_an_index_out_of_range_still_raises():
    with pytest.raises(IndexError):
        nb.clipped_grad(lambda w, i: loss(w, w[i]), 1.0)(W, np.full(B, D))


def test_clipping_under_an_eager_derivative():
    _, slope = nb.jvp(lambda w: nb.clipped_grad(loss, 1.0)(w, X), W, W.T)
    ahead, behind = (clipped_by_hand(W + h * W.T, X) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-7)


@pytest.fixture
def passes(monkeypatch):
    """How many passes each plan took."""
    counts, evaluate = [], matrix.Plan.evaluate
    monkeypatch.setattr(
        matrix.Plan, "evaluate", lambda plan, n: counts.append(plan.passes) or evaluate(plan, n)
    )
    return counts


N = 600
LINE = np.linspace(0, 1, N)


@pytest.mark.parametrize("inside", INSIDE)
def test_a_banded_hessian_takes_a_few_passes(inside, passes):
    found = nb.hessian(inside(lambda x: (x[1:] * x[:-1] ** 2).sum()))(LINE)
    beside = np.diag(2 * LINE[:-1], 1)
    np.testing.assert_allclose(found, np.diag([*2 * LINE[1:], 0]) + beside + beside.T)
    assert passes and max(passes) <= 3


@pytest.mark.parametrize("jacobian", [nb.jacfwd, nb.jacrev])
def test_a_jacobian_may_branch_on_the_result_of_a_loop(jacobian, passes, capsys):
    def step(x, _):
        nb.debug.print("step")
        return x * x, None

    def fun(x):
        y, _ = nb.scan(step, x, None, length=2)
        return y if y.sum() > 0 else -y

    np.testing.assert_allclose(jacobian(fun)(LINE), np.diag(4 * LINE**3))
    assert passes == [1] and capsys.readouterr().out.count("step") == 2


def test_a_loop_that_only_prints(capsys):
    def fun(x):
        nb.scan(lambda *_: (nb.debug.print("step"), None), None, x[:2])
        return 2 * x

    np.testing.assert_array_equal(nb.jacfwd(fun)(LINE), 2 * np.eye(N))
    assert capsys.readouterr().out.count("step") == 2


def test_a_zero_does_not_hide_an_infinite_slope():
    assert np.isnan(nb.jacfwd(lambda x: nb.sqrt(x) ** 2)(LINE)[0, 0])


def test_a_slope_that_is_zero_here_still_has_a_derivative():
    trace = lambda x: nb.jacfwd(lambda x: x**2)(x).sum()
    np.testing.assert_allclose(nb.grad(trace)(LINE), 2)
