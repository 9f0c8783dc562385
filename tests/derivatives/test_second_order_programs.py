"""Random programs: the sparse paths and the Laplacian give what plain dense derivatives give."""

import numpy as np
import pytest

import nabla as nb
from nabla import numpy as xp

N = 36


@nb.custom_vjp
def shifted_product(x):
    return x * xp.roll(x, 1)


shifted_product.defvjp(
    lambda x: (shifted_product(x), x), lambda x, g: (g * xp.roll(x, 1) + xp.roll(g * x, -1),)
)


def steps(rng):
    """Functions from two vectors and a run-time index to a vector, with constants drawn here."""
    index, mask, k = rng.integers(0, N, N), rng.random(N) < 0.5, int(rng.integers(1, 5))
    band = np.eye(N) * rng.normal(size=N) + np.eye(N, k=k)
    small, taps = rng.normal(size=(2, 2)), rng.normal(size=(3, 1, 1))
    holes = rng.normal(size=(3, 3)) * (rng.random((3, 3)) < 0.4)
    pairs = lambda x: x.reshape(-1, 2)
    cell = lambda c, x: (xp.sin(x[0]) * x[1], c * x)
    return {
        "product": lambda a, b, i: a * b,
        "quotient": lambda a, b, i: a / (2 + b**2),
        "power": lambda a, b, i: (1.5 + xp.sin(a)) ** xp.cos(b),
        "logaddexp": lambda a, b, i: xp.logaddexp(a, b),
        "maximum": lambda a, b, i: xp.maximum(a, b * b),
        "roll": lambda a, b, i: xp.roll(a, k) - b,
        "flip": lambda a, b, i: a[::-1] * b,
        "transpose": lambda a, b, i: a.reshape(4, -1).T.reshape(-1),
        "pad": lambda a, b, i: xp.pad(a[::2], (k, N // 2 - k)) + b,
        "concatenate": lambda a, b, i: xp.concatenate([a[k:], b[:k]]),
        "gather": lambda a, b, i: a[index] * b,
        "add at": lambda a, b, i: a.at[index].add(b),
        "set at": lambda a, b, i: a.at[index].set(b),
        "multiply at": lambda a, b, i: a.at[index].multiply(b),
        "run-time gather": lambda a, b, i: a.reshape(3, -1)[i].reshape(-1),
        "run-time scatter": lambda a, b, i: a.reshape(3, -1).at[i].add(b.reshape(3, -1)).ravel(),
        "mask": lambda a, b, i: mask * a + xp.where(mask, 1.0, b),
        "where": lambda a, b, i: xp.where(a > 0, b, xp.roll(a, 1)),
        "band": lambda a, b, i: band @ a,
        "blocks": lambda a, b, i: (pairs(a) @ small).ravel(),
        "holes": lambda a, b, i: xp.einsum("ij,bjk->kib", holes, a.reshape(2, 3, 6)).ravel(),
        "bilinear": lambda a, b, i: (a.reshape(-1, 2, 2) @ b.reshape(-1, 2, 2)).ravel(),
        "reductions": lambda a, b, i: xp.concatenate([pairs(a).max(1), xp.prod(pairs(b), 1)]),
        "softmax": lambda a, b, i: nb.softmax(pairs(a), axis=1).ravel(),
        "cumsum": lambda a, b, i: xp.cumsum(a.reshape(-1, 3), axis=1).ravel(),
        "sort": lambda a, b, i: xp.sort(pairs(a), axis=1).ravel(),
        "one for all": lambda a, b, i: a * b[k],
        "all for one": lambda a, b, i: a.at[k].set(xp.mean(b * b)),
        "convolution": lambda a, b, i: nb.conv1d(a[:, None], taps, padding=1).ravel(),
        "stopped": lambda a, b, i: a * nb.stop_gradient(b),
        "custom": lambda a, b, i: shifted_product(a),
        "checkpoint": lambda a, b, i: nb.checkpoint(lambda a: a * a[::-1])(a),
        "compiled": lambda a, b, i: nb.compile(lambda a, b: xp.sin(a) * b)(a, b),
        "cond": lambda a, b, i: nb.cond(i[0] > 0, lambda: a * b, lambda: xp.roll(a, 2)),
        "scan": lambda a, b, i: nb.scan(cell, b[0], a.reshape(4, -1), reverse=k > 2)[1].ravel(),
    }


def random_program(seed):
    """Two kinds of step in turn, so that the first seeds meet them all, and one that is drawn."""
    rng = np.random.default_rng(seed)
    table = list(steps(rng).values())
    picks = rng.permutation([2 * seed, 2 * seed + 1, rng.integers(len(table))]) % len(table)
    partners = [rng.integers(0, n + 1) for n in range(len(picks))]

    def program(x, index):
        values = [x]
        for pick, partner in zip(picks, partners):
            values.append(xp.tanh(table[pick](values[-1], values[partner], index)))
        return values[-1]

    return program, rng.normal(size=N)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
@pytest.mark.parametrize("seed", range((len(steps(np.random.default_rng(0))) + 1) // 2))
def test_random_program(seed, backend):
    f, x = random_program(seed)
    total = lambda x, index: xp.sum(f(x, index) ** 2)

    @nb.compile(backend=backend, fullgraph=True)
    def structured(*args):
        jacobians = [t(f)(*args) for t in (nb.jacfwd, nb.jacrev, nb.sparse_jacobian)]
        second = (nb.hessian, nb.sparse_hessian, nb.hessian_diagonal, nb.laplacian)
        return jacobians + [t(total)(*args) for t in second]

    structured(np.zeros(N), np.zeros(3, int))  # a pattern must not remember these
    args = x, np.array([2, 0, 2])
    jacobian, hessian = np.asarray(nb.jacfwd(f)(*args)), np.asarray(nb.hessian(total)(*args))
    expected = [jacobian] * 3 + [hessian, hessian, np.diag(hessian), np.trace(hessian)]
    for found, wanted in zip(structured(*args), expected, strict=True):
        np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-8, atol=1e-10)
    assert structured.stats.misses == 1
    eager = nb.sparse_jacobian(f)(*args)  # here the index is a constant, and calls stay calls
    np.testing.assert_allclose(np.asarray(eager), jacobian, rtol=1e-8, atol=1e-10)
