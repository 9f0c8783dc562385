"""Checks a function of float64 arrays under each transform, by finite differences and a loop."""

import numpy as np
import pytest

import nabla as nb


def assert_close(found, expected, rtol=1e-9, atol=0.0):
    found, expected = nb.tree_leaves(found), nb.tree_leaves(expected)
    for x, y in zip(found, expected, strict=True):
        assert x.shape == np.shape(y)
        np.testing.assert_allclose(np.asarray(x), np.asarray(y), rtol, atol)


def check_batched_and_compiled(f, args, rtol=1e-9):
    args = [nb.asarray(x) for x in args]
    other = [x * 0.97 if x.dtype.kind == "f" else x for x in args]
    mapped = nb.compile(nb.vmap(f), backend="numpy", fullgraph=True)
    expected = nb.tree_map(lambda *xs: np.stack(xs), f(*args), f(*other))
    assert_close(mapped(*map(nb.stack, zip(args, other))), expected, rtol, 1e-12)


def check_second_order(f, args, step=1e-6, rel=1e-5):
    """Forward and reverse mode, on the function and on its reverse-mode slope."""
    rng = np.random.default_rng(0)
    args = [nb.asarray(x) for x in args]
    start = {k: x for k, x in enumerate(args) if x.dtype.kind == "f"}
    direction = {k: nb.asarray(np.asarray(rng.normal(size=x.shape))) for k, x in start.items()}
    along = lambda gradient: sum(nb.vdot(g, direction[k]) for k, g in gradient.items())

    def loss(floats):
        outs = nb.tree_leaves(f(*[floats.get(k, x) for k, x in enumerate(args)]))
        return sum(nb.sum(nb.asinh(x) * np.cos(np.arange(x.size)).reshape(x.shape)) for x in outs)

    both = nb.value_and_grad(loss)
    ahead, behind = (
        both({k: x + h * direction[k] for k, x in start.items()}) for h in (step, -step)
    )
    slope, curvature = (
        pytest.approx(float(a - b) / (2 * step), rel=rel, abs=rel / 10)
        for a, b in [(ahead[0], behind[0]), (along(ahead[1]), along(behind[1]))]
    )
    (_, gradient), (forward, change) = nb.jvp(both, (start,), (direction,))
    assert float(along(gradient)) == slope and float(forward) == slope
    assert float(along(change)) == curvature
    assert float(along(nb.grad(lambda x: along(both(x)[1]))(start))) == curvature
