"""Roots, linear solves and ODEs, whose derivatives come from their equations."""

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from second_order import assert_close, check_batched_and_compiled, check_second_order

import nabla as nb
from nabla.errors import NotDifferentiableError
from nabla.experimental.ode import odeint
from nabla.lax import custom_linear_solve, custom_root

rng = np.random.default_rng(0)
A, B = rng.normal(size=(3, 3)) / 3 + 2 * np.eye(3), rng.normal(size=3)
TIMES, TIGHT = np.array([0.1, 0.3, 0.4]), {"rtol": 1e-10, "atol": 1e-10}


def richardson(matvec, b):
    unfinished = lambda x: abs(b - matvec(x)).max() > 1e-13 * abs(b).max()
    return nb.while_loop(unfinished, lambda x: x + (b - matvec(x)) / 2, 0 * b)


def newton(f, x):
    step = lambda x: x - nb.linalg.solve(nb.jacfwd(f)(x), f(x))
    return nb.while_loop(lambda x: abs(f(x)).max() > 1e-13, step, x)


def dense(g, y):
    return nb.linalg.solve(nb.jacfwd(g)(y), y)


def iterative(g, y):
    return custom_linear_solve(g, y, richardson, richardson)


def cube_root(a):
    """The solver closes over `a` too, which must not count twice."""
    f = lambda x: {"x": x["x"] ** 3 - a}
    solve = lambda f, _: ({"x": nb.cbrt(a)}, 2 * a)
    tangent_solve = lambda g, y: {"x": y["x"] / g({"x": nb.ones_like(a)})["x"]}
    return custom_root(f, {"x": a}, solve, tangent_solve, has_aux=True)[0]["x"]


def pendulum(y, t, g):
    return y[1], t - g * nb.sin(y[0])


def swing(y0, t, g):
    f = lambda y, t: [y[1], t - g * np.sin(y[0])]
    return scipy.integrate.odeint(f, y0, t, rtol=1e-12, atol=1e-12)


def fixed(a, b):
    return scipy.optimize.fsolve(lambda x: a @ x + np.sin(x) / 4 - b, b, xtol=1e-12)


CASES = {
    "solve": (lambda a, b: iterative(lambda x: a @ x, b), np.linalg.solve, A, B),
    "symmetric solve": (
        lambda a, b: custom_linear_solve(lambda x: (a + a.T) @ x / 2, b, dense, symmetric=True),
        lambda a, b: np.linalg.solve((a + a.T) / 2, b),
        A,
        B,
    ),
    "conjugate_gradient": (
        lambda a, b: nb.conjugate_gradient(a @ a.T, b, b, rtol=1e-13).x,
        lambda a, b: np.linalg.solve(a @ a.T, b),
        A,
        B,
    ),
    "root": (
        lambda a, b: custom_root(lambda x: a @ x + nb.sin(x) / 4 - b, b, newton, iterative),
        fixed,
        A,
        B,
    ),
    "root of a pytree": (cube_root, np.cbrt, B),
    "odeint": (
        lambda y0, t, g: odeint(pendulum, y0, t, g, **TIGHT),
        swing,
        B[:2],
        TIMES,
        np.array(1.5),
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


@every_case
def test_value_under_each_transform(case):
    f, reference, *args = CASES[case]
    assert_close(f(*map(nb.asarray, args)), reference(*args), 1e-8)
    check_batched_and_compiled(f, args)
    check_second_order(f, args, step=1e-4)


@every_case
def test_forward_and_reverse_jacobians_agree_when_compiled(case):
    f, _, *args = CASES[case]
    jacobians = lambda *xs: [mode(f, len(xs) - 1)(*xs) for mode in (nb.jacfwd, nb.jacrev)]
    assert_close(*nb.compile(jacobians, fullgraph=True)(*map(nb.asarray, args)), 1e-7, 1e-9)


@pytest.mark.max
def test_gradients_on_max():
    def everything(inputs):
        losses = {k: lambda xs, f=CASES[k][0]: nb.sin(f(*xs)).sum() for k in CASES}
        return {k: nb.value_and_grad(losses[k])(inputs[k]) for k in CASES}

    inputs = {k: [nb.asarray(x) for x in case[2:]] for k, case in CASES.items()}
    found = nb.compile(everything, backend="max", fullgraph=True)(inputs)
    assert_close(found, everything(inputs), 1e-7, 1e-9)


def test_third_derivatives():
    third = lambda f: nb.grad(nb.jacfwd(nb.grad(f)))(nb.asarray(np.array(8.0)))
    assert_close(third(cube_root), 10 / 27 * 8 ** (-8 / 3))
    divide = lambda g, y: y / g(nb.ones_like(y))
    reciprocal = lambda a: custom_linear_solve(lambda x: a * x, a**0, divide, divide)
    assert_close(third(reciprocal), -6 / 8**4)


def test_aux_is_a_constant_and_backward_works():
    solve = lambda g, y: (dense(g, y), {"size": y.sum()})
    b = nb.array(B, dtype="float64", requires_grad=True)
    x, aux = custom_linear_solve(lambda x: A @ x, b, solve, solve, has_aux=True)
    (x.sum() + aux["size"]).backward()
    assert_close([aux["size"].detach(), b.grad], [B.sum(), np.linalg.solve(A.T, np.ones(3))])


def test_a_solve_reports_mistakes():
    forward_only = lambda b: custom_linear_solve(lambda x: A @ x, b, dense).sum()
    assert_close(nb.jacfwd(forward_only)(B), np.linalg.solve(A.T, np.ones(3)))
    with pytest.raises(NotDifferentiableError, match="needs transpose_solve"):
        nb.grad(forward_only)(B)
    with pytest.raises(TypeError, match=r"the result of matvec should be f64\[3\]"):
        custom_linear_solve(lambda x: x[1:], B, dense)
    with pytest.raises(TypeError, match="initial_guess must hold floats"):
        custom_root(lambda x: x, 1, newton, dense)
    with pytest.raises(TypeError, match=r"must return \(solution, aux\)"):
        custom_root(lambda x: x, B, newton, dense, has_aux=True)


def decay(rate, times=(0.0, 1.0), **options):
    return odeint(lambda y, t: {"y": -rate * y["y"]}, {"y": 1.0}, times, **options)["y"][-1]


def test_odeint_in_float32_and_at_rest():
    assert decay(2.0).dtype == nb.float32
    assert_close(nb.grad(lambda k: 1e-20 * decay(k))(2.0), -1e-20 * np.exp(-2), 1e-5)
    # The solution needs no steps to speak of, but its derivative does.
    at_rest = lambda y0: odeint(lambda y, t: -3 * nb.sin(y), y0, [0.0, 1.0])[1]
    assert_close([nb.grad(at_rest)(0.0), nb.jacfwd(at_rest)(0.0)], [np.exp(-3)] * 2, 1e-5)
    assert decay(2.0, [3.0]) == decay(2.0, [3.0, 3.0]) == 1


def test_hmax_finds_a_short_pulse():
    pulse = lambda y, t: nb.exp(-(((t - 0.7) / 0.005) ** 2))
    assert_close(odeint(pulse, 0.0, [0.0, 1.0], hmax=0.02)[1], 0.005 * np.pi**0.5, 1e-4)


def test_odeint_never_gives_a_wrong_number():
    for run in (decay, nb.compile(decay), nb.grad(decay)):
        with pytest.raises(RuntimeError, match="mxstep=3 steps"):
            run(2.0, mxstep=3)
    blown = odeint(lambda y, t: y * y, 1.0, [0.0, 0.5, 2.0, 3.0], rtol=1e-4)
    assert_close(blown, np.array([1, 2, np.nan, np.nan]), 1e-3)
    settle = lambda k: odeint(lambda y, t: k * (1 - y), 0.0, [0.0, 1.0], rtol=1e-4)[1]
    with pytest.raises(RuntimeError, match=r"cannot retrace the solution back to t\[0\]"):
        nb.grad(settle)(30.0)
    with pytest.raises(ValueError, match=r"must increase, but t\[2\]"):
        decay(1.0, [0.0, 1.0, 0.5])
    with pytest.raises(ValueError, match="hmax and one of rtol"):
        decay(1.0, hmax=0.0)
    with pytest.raises(ValueError, match="as many numbers as y0 has, 3, but returned 2"):
        odeint(lambda y, t: y[1:], B, TIMES)


def test_complex_unknowns_and_parameters():
    rate = nb.asarray(np.array(-0.5 + 2j))
    flow = lambda k: odeint(lambda y, t: k * y, k**0, TIMES)[-1]
    divide = lambda g, y: y / g(nb.ones_like(y))
    root = lambda k: custom_root(lambda x: x * x - k, k, lambda *_: nb.sqrt(k), divide)
    for f, exact in [(flow, lambda k: nb.exp(0.3 * k)), (root, nb.sqrt)]:
        assert_close(*(nb.value_and_grad(g, holomorphic=True)(rate) for g in (f, exact)), 1e-7)
