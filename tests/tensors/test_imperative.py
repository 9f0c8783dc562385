"""`backward` against `grad` and closed forms, and the rules of recording."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla import nn

V = np.array([0.5, -1.0, 2.0])


def leaf(value=V):
    return nb.asarray(value).requires_grad_()


@nb.custom_vjp
def doubled_slope(x):
    return x


doubled_slope.defvjp(lambda x: (x, None), lambda _, ct: (2 * ct,))


def written(x):
    y = +x
    y[0] = x[1] * x[2]
    return y * x


def constant_part(x):
    with nb.no_grad():
        c = nb.sin(x)
    return c * x


FUNCTIONS = {
    "shared": (lambda x: (y := nb.sin(x)) * y + y, np.sin(2 * V) + np.cos(V)),
    "where": (lambda x: nb.where(x > 0, nb.sqrt(x), 0), [0.5**0.5, 0, 0.125**0.5]),
    "gather": (lambda x: x[nb.asarray([0, 0, 2])], [2, 0, 1]),
    "detach": (lambda x: x * x.detach() + nb.stop_gradient(x), V),
    "no_grad": (constant_part, np.sin(V)),
    "compiled no_grad": (nb.compile(constant_part), np.sin(V)),
    "compile": (nb.compile(lambda x: x**3), 3 * V**2),
    "vmap": (nb.vmap(nb.exp), np.exp(V)),
    "grad": (nb.grad(lambda x: (x**3).sum()), 6 * V),
    "scan": (lambda x: nb.scan(lambda c, v: (c * v, None), x[0], x[1:])[0], V.prod() / V),
    "cond": (lambda x: nb.cond(x[0] > 0, nb.sin, nb.cos, x), np.cos(V)),
    "checkpoint": (nb.checkpoint(nb.sin), np.cos(V)),
    "custom": (doubled_slope, [2, 2, 2]),
    "write": (written, V.prod() / V + [0, -2, 4]),
    "flat": (lambda x: nb.sin(nb.floor(x)), [0, 0, 0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_backward_and_grad_give_the_closed_form(name):
    (function, expected), x = FUNCTIONS[name], leaf()
    function(x).sum().backward()
    assert_allclose(x.grad, expected, atol=1e-12)
    assert not x.grad.requires_grad
    assert_allclose(nb.grad(lambda x: function(x).sum())(V), expected, atol=1e-12)


def test_gradients_are_overwritten_and_history_is_freed():
    x = leaf()
    y = (x * x).sum()
    assert x.is_leaf and not y.is_leaf and x.grad is None
    y.backward(retain_graph=True)
    y.backward()
    assert_array_equal(x.grad, 2 * V)
    with pytest.raises(RuntimeError, match="test_imperative.py.*retain_graph"):
        y.backward()
    nb.backward([x * x, x.sum()], [V, None])
    assert_array_equal(x.grad, 2 * V * V + 1)


def test_create_graph_gives_second_derivatives():
    x = leaf()
    nb.exp(x * x).sum().backward(create_graph=True)
    x.grad.sum().backward()
    assert_allclose(x.grad, (2 + 4 * V * V) * np.exp(V * V))


def test_a_long_history_needs_no_recursion():
    x = y = leaf(1.0)
    for _ in range(1500):
        y = y + x
    y.backward()
    assert x.grad.item() == 1501


def test_updates_under_no_grad_keep_the_leaf():
    x = same = leaf()
    for _ in range(2):
        (x * x).sum().backward()
        with nb.no_grad():
            x -= 0.25 * x.grad
    assert x is same and x.is_leaf and x.requires_grad
    assert_array_equal(x, V / 4)
    x += 1
    assert x is not same and not x.is_leaf


def test_no_grad_is_for_one_thread_and_a_tape_overrides_it():
    x, seen = leaf(), []
    with nb.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        with nb.Tape() as tape:
            y = x * x
        assert seen == [True] and not (x * 2).requires_grad
    tape.backward(grads={y: V})
    assert_array_equal(x.grad, 2 * V * V)
    tape.zero()
    assert x.grad is None


def test_a_penalty_on_a_gradient_trains_the_captured_module():
    layer = nn.Linear(3, 1)
    (nb.grad(lambda x: layer(x).sum())(nb.ones(3)) ** 2).sum().backward()
    assert_allclose(layer.weight.grad, 2 * layer.weight, rtol=1e-6)


@pytest.mark.parametrize("transform", [nb.compile, nb.grad, nb.vmap])
def test_an_imperative_step_under_a_transform_is_refused(transform):
    w = leaf()
    optimizer = nn.optim.SGD([w], lr=0.1)
    (w * w).sum().backward()
    for step in [lambda x: (w * x).sum().backward(), lambda x: optimizer.step()]:
        with pytest.raises(RuntimeError, match="cannot run under.*value_and_grad"):
            transform(step)(V)
    assert_array_equal(w, V)


def test_mistakes_are_named():
    w = leaf()
    with pytest.raises(RuntimeError, match="reading .grad cannot run under compile"):
        nb.compile(lambda: w.grad)()
    with pytest.raises(ValueError, match=r"shape \(3,\) needs a gradient"):
        (w * 2).backward()
    with pytest.raises(ValueError, match=r"shape \(3,\), but has \(2,\)"):
        (w * 2).backward([1.0, 2.0])
    with pytest.raises(RuntimeError, match="no history"):
        nb.ones(()).backward()
    with pytest.raises(TypeError, match="floating-point"):
        nb.zeros(2, int, requires_grad=True)
    with pytest.raises(RuntimeError, match="detach"):
        (w * 2).requires_grad = False


def test_gradients_accumulate_on_request():
    w = nb.ones(2, requires_grad=True)
    for k in (1, 2):
        (k * w).sum().backward(accumulate=True)
    with nb.Tape() as tape:
        loss = (4 * w).sum()
    tape.backward(loss, accumulate=True)
    assert w.grad.tolist() == [7, 7] and not w.grad.requires_grad
    w.sum().backward()
    assert w.grad.tolist() == [1, 1]
