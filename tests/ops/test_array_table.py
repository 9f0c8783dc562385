"""Every array function against NumPy, finite differences and a loop, eager and compiled."""

import numpy as np
import pytest
from array_table import CONCRETE, REFERENCE, ROUGH, SMOOTH, function, inputs

import nabla as nb
import nabla.numpy as xp

VALUES, OTHERS, SINGLE = inputs(0), inputs(1), inputs(0, "float32")


def reference(case, values):
    names, f = function(case, REFERENCE)
    with np.errstate(all="ignore"):
        return [np.asarray(x) for x in f(*(values[name] for name in names))]


def prepared(case, values):
    names, f = function(case, xp)
    return f, [nb.asarray(values[name]) for name in names]


def agree(case, results, values):
    """Floats have the dtype of the float inputs, or float32; the rest is as in NumPy."""
    floats = [x.dtype for x in prepared(case, values)[1] if x.dtype.kind == "f"] or ["float32"]
    tolerance = 1e-11 if floats[0] == "float64" else 3e-5
    for actual, expected in zip(results, reference(case, values), strict=True):
        assert isinstance(actual, nb.Tensor) and actual.shape == expected.shape, case
        assert actual.dtype == (floats[0] if expected.dtype.kind == "f" else expected.dtype), case
        np.testing.assert_allclose(actual.to_numpy(), expected, tolerance, tolerance, err_msg=case)


@pytest.mark.parametrize("case", SMOOTH + ROUGH)
def test_eager_compiled_and_batched(case):
    f, args = prepared(case, SINGLE)
    agree(case, f(*args), SINGLE)
    f, args = prepared(case, VALUES)
    agree(case, f(*args), VALUES)
    agree(case, nb.compile(f, backend="numpy", fullgraph=True)(*args), VALUES)
    if args:
        both = nb.vmap(f)(*map(xp.stack, zip(args, prepared(case, OTHERS)[1])))
        for lane, values in enumerate([VALUES, OTHERS]):
            agree(case, [x[lane] for x in both], values)


@pytest.mark.parametrize("case", SMOOTH)
def test_derivatives_to_second_order(case):
    f, args = prepared(case, VALUES)
    rng, step = np.random.default_rng(2), 1e-6
    weights = [rng.normal(size=x.shape) for x in f(*args)]
    start = {k: x for k, x in enumerate(args) if x.dtype == xp.float64}
    direction = {k: nb.asarray(np.asarray(rng.normal(size=x.shape))) for k, x in start.items()}

    def loss(floats):
        outs = f(*[floats.get(k, x) for k, x in enumerate(args)])
        return sum(xp.sum(xp.sin(out + nb.asarray(np.asarray(w)))) for out, w in zip(outs, weights))

    def slope(floats):
        return sum(xp.vdot(g, direction[k]) for k, g in nb.grad(loss)(floats).items())

    for g in (loss, slope):
        ahead, behind = ({k: x + h * direction[k] for k, x in start.items()} for h in (step, -step))
        expected = pytest.approx(float(g(ahead) - g(behind)) / (2 * step), rel=1e-5, abs=1e-6)
        assert float(nb.jvp(g, (start,), (direction,))[1]) == expected
        assert (
            float(sum(xp.vdot(d, direction[k]) for k, d in nb.grad(g)(start).items())) == expected
        )


@pytest.mark.parametrize("case", CONCRETE)
def test_shapes_that_depend_on_values(case):
    f, args = prepared(case, VALUES)
    agree(case, f(*args), VALUES)
    with pytest.raises(nb.errors.ConcretizationError, match="shape that depends on the values"):
        nb.compile(f, fullgraph=True)(*args)


@pytest.mark.max
def test_every_case_on_max():
    cases = SMOOTH + ROUGH

    def everything(values):
        pairs = (function(case, xp) for case in cases)
        return [f(*(values[name] for name in names)) for names, f in pairs]

    compiled = nb.compile(everything, backend="max", fullgraph=True)
    for case, results in zip(cases, compiled(nb.tree_map(nb.asarray, VALUES)), strict=True):
        agree(case, results, VALUES)
