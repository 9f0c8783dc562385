"""`compile(exact=True)` takes each sum in eager code's order, however the function is reached."""

import copy

import numpy as np
import pytest

import nabla as nb

rng = np.random.default_rng(0)
Q, K, V = (nb.asarray(rng.standard_normal((400, 8), np.float32)) for _ in range(3))


def attend(q, k, v):
    return (q @ k.T) @ v


def saved(function, path):
    nb.export(function, Q, K, V).save(path / "f.nabla")
    return nb.load(path / "f.nabla")


def looped(f):
    return lambda q, k, v: nb.fori_loop(0, 2, lambda _, q: f(q, k, v), q)


def batched(f):
    return lambda q, k, v: nb.vmap(f, in_axes=(0, None, None))(nb.stack([q, v]), k, v)


def squares(f):
    return nb.grad(lambda q, k, v: (f(q, k, v) ** 2).sum())


# Each is a use of a function, and then the same use with nothing compiled.
USES = {
    "called": lambda f, path: (f, attend),
    "copied": lambda f, path: (copy.copy(f), attend),
    "inside another": lambda f, path: (nb.compile(lambda *xs: f(*xs)), attend),
    "around another": lambda f, path: (nb.compile(nb.compile(attend), exact=f._exact), attend),
    "in a loop": lambda f, path: (nb.compile(looped(f)), looped(attend)),
    "differentiated": lambda f, path: (squares(f), squares(attend)),
    "differentiated inside": lambda f, path: (nb.compile(squares(f)), squares(attend)),
    "batched": lambda f, path: (batched(f), batched(attend)),
    "with a dynamic size": lambda f, path: (nb.compile(f, dynamic_dims={0: {0: "n"}}), attend),
    "exported": lambda f, path: (saved(f, path), attend),
    "exported, inside": lambda f, path: (nb.compile(saved(lambda *xs: f(*xs), path)), attend),
}


@pytest.mark.parametrize("use", USES)
def test_it_gives_eager_bits(use, tmp_path):
    def agrees(exact):
        compiled, eager = USES[use](nb.compile(attend, backend="numpy", exact=exact), tmp_path)
        return np.array_equal(compiled(Q, K, V), eager(Q, K, V))

    assert agrees(exact=True) and not agrees(exact=False)


def test_a_long_batch_is_not_cut():
    x, w = (nb.asarray(rng.standard_normal(s, np.float32)) for s in [(20000, 32), (32, 32)])
    f = lambda x, w: x.T @ nb.tanh(nb.tanh(x @ w) * 2)
    assert np.array_equal(nb.compile(f, exact=True)(x, w), f(x, w))
    assert not np.array_equal(nb.compile(f)(x, w), f(x, w))


def test_a_jacobian_is_not_coloured():
    jacobian, x = nb.jacfwd(nb.sin), nb.ones(300)

    def is_dense(exact):
        program = nb.trace(nb.compile(jacobian, exact=exact), x)
        return any(
            e.primitive.name == "mul" and e.outputs[0].type.size > 300 for e in program.walk()
        )

    assert is_dense(exact=True) and not is_dense(exact=False)


def test_a_rule_that_is_traced_too_late_raises():
    def with_slope(slope):
        f = nb.custom_jvp(lambda x: nb.sin(x))
        f.defjvp(lambda xs, dxs: (nb.sin(xs[0]), slope(xs[0]) * dxs[0]))
        return f

    f = with_slope(with_slope(with_slope(nb.compile(lambda x: nb.cos(x), exact=True))))
    third = lambda exact: nb.grad(nb.grad(nb.grad(nb.compile(f, exact=exact))))(nb.zeros(()))
    assert float(third(True)) == 1
    with pytest.raises(RuntimeError, match="give that function exact=True too"):
        third(False)
