"""The array table on complex inputs: each case gives NumPy's answer, or refuses."""

import re
import warnings

import numpy as np
import pytest
from array_table import COMPLEX, CONCRETE, REFERENCE, ROUGH, SMOOTH, function, inputs

import nabla as nb
import nabla.numpy as xp

# What needs an order, or is defined for real values only.
REAL_ONLY = re.compile(
    r"""\b(erf\w*|relu|gelu|silu|soft\w+|log_s\w+|logsumexp|logaddexp|sigmoid|\w+gamma|xlogy|cbrt
    |deg2rad|rad2deg|atan2|hypot|copysign|heaviside|nextafter|signbit|is(pos|neg)inf|floor|ceil|trunc
    |remainder|fmod|\w*(max|min)(imum)?|ptp|clip(?=\()|median|quantile|percentile|top_k|interp
    |less\w*|greater\w*|searchsorted|digitize|histogram|astype)\b|\ >\ |//""",
    re.VERBOSE,
)
# NumPy refuses complex weights in the first, and leaves out a conjugate in the second. In the third
# a part is infinite, and NumPy's assertion then allows the other no rounding.
DIFFERENT = "bincount(j[0], v)", "cov=True", "log2(n)"


def complex_inputs(seed, dtype="complex128"):
    values, others = inputs(seed), inputs(seed + 10)
    for name, x in values.items():
        if x.dtype.kind == "f":
            values[name] = z = x.astype(dtype)
            z.imag = others[name] / 2
    return values


VALUES, OTHERS, SINGLE = complex_inputs(0), complex_inputs(1), complex_inputs(0, "complex64")


def is_complex(case):
    names = function(case, xp)[0]
    return any(VALUES[k].dtype.kind == "c" for k in names) and not any(s in case for s in DIFFERENT)


def taken(cases):
    return [case for case in cases if is_complex(case) and not REAL_ONLY.search(case)]


def prepared(case, values):
    names, f = function(case, xp)
    return f, [nb.asarray(values[name]) for name in names]


def agree(case, results, values):
    names, f = function(case, REFERENCE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = [np.asarray(x) for x in f(*(values[name] for name in names))]
    single = values is SINGLE
    for x, y in zip(results, expected, strict=True):
        kind = "c" if "linalg.eig(" in case else y.dtype.kind  # NumPy's depends on the values
        kind = "f" if "linalg.cond(" in case else kind  # and NumPy 2.2's is complex
        assert (x.shape, x.dtype.kind) == (y.shape, kind), case
        assert kind not in "fc" or xp.finfo(x).bits == (32 if single else 64), case
        if "+ 1e-4" not in case or not single:
            tolerance = 1e-4 if single else 1e-10
            np.testing.assert_allclose(x.to_numpy(), y, tolerance, tolerance, err_msg=case)


@pytest.mark.filterwarnings("error")  # as NumPy's for a dropped imaginary part
@pytest.mark.parametrize("case", taken(SMOOTH + ROUGH + COMPLEX))
def test_eager_compiled_and_batched(case):
    f, args = prepared(case, SINGLE)
    agree(case, f(*args), SINGLE)
    f, args = prepared(case, VALUES)
    batched = nb.compile(nb.vmap(f), backend="numpy", fullgraph=True)
    both = batched(*map(xp.stack, zip(args, prepared(case, OTHERS)[1])))
    for lane, values in enumerate([VALUES, OTHERS]):
        agree(case, [x[lane] for x in both], values)


def test_shapes_that_depend_on_values():
    for case in taken(CONCRETE):
        f, args = prepared(case, VALUES)
        agree(case, f(*args), VALUES)


def test_the_rest_refuse():
    for case in filter(REAL_ONLY.search, filter(is_complex, SMOOTH + ROUGH)):
        f, args = prepared(case, VALUES)
        with pytest.raises(TypeError, match=r"complex128.*\.real"):
            f(*args)
            pytest.fail(case)


@pytest.mark.parametrize("case", taken(SMOOTH + COMPLEX))
def test_derivatives_to_second_order(case):
    f, args = prepared(case, VALUES)
    rng, step = np.random.default_rng(2), 1e-6
    draw = lambda x: nb.asarray(rng.normal(size=(*x.shape, 2)).view(complex)[..., 0])
    weights = [draw(x) for x in f(*args)]
    start = {k: x for k, x in enumerate(args) if x.dtype == xp.complex128}
    direction = {k: draw(x) for k, x in start.items()}

    def loss(zs):
        outs = f(*[zs.get(k, x) for k, x in enumerate(args)])
        return sum(xp.sin((out * w).real + 1).sum() for out, w in zip(outs, weights))

    def slope(zs):
        return sum((g * direction[k]).real.sum() for k, g in nb.grad(loss)(zs).items())

    for g in (loss, slope):
        ahead, behind = ({k: x + h * direction[k] for k, x in start.items()} for h in (step, -step))
        expected = pytest.approx(float(g(ahead) - g(behind)) / (2 * step), rel=1e-5, abs=1e-6)
        found = slope(start) if g is loss else nb.jvp(g, (start,), (direction,))[1]
        assert float(found) == expected


@pytest.mark.max
def test_every_case_on_max():
    cases = taken(SMOOTH + ROUGH + COMPLEX)

    def everything(values):
        pairs = (function(case, xp) for case in cases)
        return [f(*(values[name] for name in names)) for names, f in pairs]

    compiled = nb.compile(everything, backend="max", fullgraph=True)
    for case, results in zip(cases, compiled(nb.tree_map(nb.asarray, VALUES)), strict=True):
        agree(case, results, VALUES)
