import numpy as np
import pytest

import nabla as nb

X = nb.asarray([1.0, 2.0])


def noisy(x):
    nb.debug.print("x={:.1f}", x)
    return nb.sin(x)


def bounded(x, step=noisy):
    body = lambda c: step(c) * 0 + c + 1
    return nb.while_loop(lambda c: c < 3, body, x[0], max_steps=5000)


def total(x):
    return nb.vmap(noisy)(x).sum()


@pytest.mark.parametrize(
    "f",
    [
        total,
        nb.grad(total),
        nb.hessian(total),
        nb.compile(nb.grad(total)),
        nb.grad(nb.compile(total)),
        nb.grad(nb.checkpoint(total)),
        nb.grad(nb.checkpoint(nb.compile(total))),
        nb.grad(bounded),
        nb.compile(nb.grad(lambda x: bounded(x, nb.compile(noisy)))),
        nb.vmap(nb.grad(noisy), chunk_size=1),
        nb.compile(lambda x: [total(x), 0][1]),
        nb.compile(nb.grad(lambda x: nb.scan(lambda c, v: (c * noisy(v), None), 1.0, x)[0])),
        lambda x: nb.vmap(lambda v: nb.cond(v > 0, noisy, nb.sin, v))(nb.concatenate([-x, x])),
        lambda x: nb.vmap(
            lambda v: nb.while_loop(lambda c: c < 3, lambda c: noisy(c) * 0 + c + 1, v)
        )(x * 2 - 1),
        lambda x: nb.linearize(
            lambda v: nb.while_loop(lambda c: c < 3, lambda c: noisy(c) * 0 + c + 1, v), x[0]
        )[1](1.0),
    ],
)
def test_print_happens_once_for_each_example_in_order(f, capsys):
    f(X), f(X)
    assert capsys.readouterr().out == "x=1.0\nx=2.0\n" * 2


def test_print_formats(capsys):
    nb.compile(
        lambda x, lr: nb.debug.print("{name!r} {{}} {0} {1}", {"w": x, "n": "a"}, lr, name="z")
    )(X, 0.1)
    assert capsys.readouterr().out == "'z' {} {'w': [1. 2.], 'n': 'a'} 0.1\n"
    with pytest.raises(ValueError, match="format"):
        nb.debug.print("{:q}", X)


def fragile(x):
    shifted = x - 1
    root = nb.sqrt(shifted)
    return (root * root).sum()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        nb.compile,
        nb.checkpoint,
        lambda f: lambda x: nb.scan(lambda c, v: (c + f(v), None), 0.0, x)[0],
    ],
)
@pytest.mark.parametrize(("x", "fault"), [(0.0, "value"), (1.0, "derivative")])
def test_nans_names_the_line_and_what_was_at_fault(wrap, x, fault):
    line = fragile.__code__.co_firstlineno + 2
    g, bad = nb.grad(wrap(fragile)), nb.asarray([2.0, x])
    with nb.debug.nans():
        g(X + 1)
        with pytest.raises(FloatingPointError, match=f"the {fault} of .*test_debug.py:{line} "):
            g(bad)
    assert np.isnan(g(bad).to_numpy()[1])


def test_nans_lets_a_masked_slope_pass():
    with nb.debug.nans():
        assert nb.grad(lambda x: nb.where(x > 1, nb.sqrt(x), 1.0))(0.0).item() == 0


def test_profile_charges_each_line_for_what_it_writes():
    def loss(w, xs):
        def step(total, x):
            hidden = x @ w
            return total + nb.sum(hidden), None

        return nb.scan(step, 0.0, xs)[0]

    w, xs = nb.normal((8, 16)), nb.normal((5, 4, 8))
    first = loss.__code__.co_firstlineno
    report = nb.profile(nb.compile(nb.value_and_grad(loss)), w, xs)
    costs = {(c.line.number - first, c.line.derivative): c for c in report.lines}
    assert costs[2, False].bytes == 5 * 4 * 16 * 4 and "dot" in costs[2, True].primitives
    assert f"test_debug.py:{first + 2} (dot)  hidden = x @ w" in repr(report)
