"""Kinds of fault that array libraries are known to have had, each with its right value."""

import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nabla as nb
from nabla import numpy as xp

CASES = {}
MODES = [nb.jacfwd, nb.jacrev]


def case(*args, right):
    """Registers a function whose results for these arguments must be those listed in `right`."""

    def register(function):
        CASES[function.__name__] = function, [nb.asarray(x) for x in args], right

    return register


def second_derivatives(f, first=0, second=0):
    return [outer(inner(f, first), second) for outer, inner in itertools.product(MODES, MODES)]


@case(4.0, 0.0, right=[0.25] * 8)
def mixed_partials_of_a_power_at_exponent_zero(x, y):
    return [d(x, y) for order in [(0, 1), (1, 0)] for d in second_derivatives(xp.pow, *order)]


@case(5.0, right=[720 / 5**7])
def sixth_derivative_of_a_reciprocal(x):
    return [functools.reduce(lambda f, _: nb.grad(f), range(6), lambda x: 1 / x)(x)]


@case([0.0, 1000, -1000], right=[[0.5, 1, 0], [0.25, 0, 0]])
def logaddexp_is_smooth(t):
    slope = nb.grad(lambda t: xp.logaddexp(0.0, t))
    return [nb.vmap(slope)(t), nb.vmap(nb.grad(slope))(t)]


@case([5.0, 0, 2], [0.0, 0, 7], right=[[0, 10, 0], [[0, 7, 0], [7, 0, 0], [0, 0, 0]]])
def products_with_zeros(one_zero, two_zeros):
    return [nb.grad(xp.prod)(one_zero), nb.hessian(xp.prod)(two_zeros)]


@case([2.0, 2, 1], right=[[0.5, 0.5, 0], 1])
def ties_share_the_gradient(x):
    return [nb.grad(xp.max)(x), nb.grad(lambda t: xp.maximum(t, t))(x[0])]


@case(0.0, right=[0, 0])
def the_branch_not_taken_gives_no_nan(x):
    return [d(lambda x: xp.where(x > 1, xp.sqrt(x), 1.0))(x) for d in MODES]


@case([0.0, 0], right=[[0, 0], *[True] * 4])
def a_squared_norm_at_zero(x):
    f = lambda x: nb.linalg.norm(x) ** 2
    hessians = [d(x) for d in second_derivatives(f)]
    return [nb.grad(f)(x), *((xp.isnan(h) | (h == 2 * xp.eye(2))).all() for h in hessians)]


@case(2.0, 3.0, right=[12, 9 * math.log(3)])
def only_some_inputs_have_a_tangent(two, three):
    _, cubic = nb.jvp(lambda t: xp.where(t < 0, 7.0, t**3), (two,), (1.0,))
    return [cubic, nb.jvp(xp.pow, (three, two), (0.0, 1.0))[1]]


@case(2.0, right=[24] * 4)
def nested_derivatives_keep_their_perturbations_apart(x):
    pairs = itertools.product(MODES, MODES)
    return [outer(lambda x, d=d: x * d(lambda y: x * y * y)(x))(x) for outer, d in pairs]


@case([1.0, 2], right=[[[12, 0], [0, 48]]] * 4)
def second_derivatives_in_every_order(x):
    return [d(x) for d in second_derivatives(lambda x: (x**4).sum())]


@case(2.0, right=[12] * 4)
def a_custom_rule_is_differentiated(x):
    cube = nb.custom_jvp(lambda x: x**3)
    cube.defjvp(lambda xs, dxs: (cube(*xs), 3 * xs[0] * xs[0] * dxs[0]))
    return [d(x) for d in second_derivatives(cube)]


@case([3.0, 4, 5], [1, 1, 2], [0, 0], right=[[0, 2, 1], [0, 1]] * 2)
def repeated_indices(x, reads, writes):
    def gradients(reads, writes):
        written = lambda v: xp.zeros(2).at[writes].set(v).sum()
        return [nb.grad(lambda x: x[reads].sum())(x), nb.grad(written)(x[:2])]

    return gradients(reads, writes) + gradients([1, 1, 2], [0, 0])


@case(np.zeros((2, 3, 4), "f"), [[1.0, 2, 3], [10, 20, 30]], right=[[[11, 22, 33]] * 4, 0])
def a_scatter_batched_on_the_last_axis(x, updates):
    out = nb.vmap(lambda a: a.at[[0, 0]].add(updates), 2, 2)(x)
    return [out[0].T, abs(out[1]).max()]


@case([3.0, 4, 5], right=[[1, 0, 0], [0, 0, 1]])
def a_stride_that_picks_one_element(x):
    return [nb.grad(lambda x, k=k: x[::k].sum())(x) for k in (3, -3)]


@case([3.0, 4, 5], np.zeros(0, "f"), right=[[0, 0, 0], 1, 0])
def arrays_of_no_elements(x, nothing):
    return [nb.grad(lambda x: x[2:2:3].sum())(x), *nb.jvp(xp.prod, (nothing,), (nothing,))]


@case([1.0, 2, 3, 4, 5], [10.0, 1], right=[[10, 1, 10, 1, 0], [4, 6]])
def a_convolution_that_leaves_input_unused(x, w):
    total = lambda x, w: nb.conv1d(x[:, None], w[:, None, None], stride=2).sum()
    return list(nb.grad(total, (0, 1))(x, w))


@case([1.0, 2], right=[[[1, 0], [2, 0]]])
def batched_beside_unbatched(x):
    return [nb.vmap(lambda t: xp.stack([t, 0.0]))(x)]


@case([3.0, 5], [2.0, 4], right=[[[4, 4], [6, 8]]])
def a_loop_under_two_vmaps(limits, steps):
    climb = lambda limit, step: nb.while_loop(lambda c: c < limit, lambda c: c + step, 0)
    return [nb.vmap(nb.vmap(climb, (None, 0)), (0, None))(limits, steps)]


@case(np.ones(1024, nb.DType.bfloat16), right=[1024, 1024])
def sums_of_16_bit_floats(x):
    return [x.sum(), x @ x]


@case(right=[1] * 12)
def equal_arguments_of_different_types_stay_apart():
    results = []
    for static in [(0,), ()]:
        f = nb.compile(lambda k: nb.asarray(k), static_argnums=static)
        results += [f(k) for k in (1, 1.0, True) * 2]
    assert "".join(x.dtype.kind for x in results) == "ifb" * 4
    return results


@case(1.0, 2.0, right=[[1, 2]] * 3)
def dicts_keep_their_order_and_may_mix_keys(x, y):
    values = nb.jit(lambda d: xp.stack(list(d.values())))
    return [values(dict(zip(keys, [x, y]))) for keys in ["za", "az", (0, "w")]]


@case([-1.0, 3], right=[[2, 6]] * 4)
def custom_rules_that_branch_under_vmap(x):
    scaled = lambda x, dx: nb.cond(x > 0, lambda: 2 * x * dx, lambda: 2 * dx)
    by_jvp, by_vjp = nb.custom_jvp(lambda x: x), nb.custom_vjp(lambda x: x)
    by_jvp.defjvp(lambda xs, dxs: (xs[0], scaled(*xs, *dxs)))
    by_vjp.defvjp(lambda x: (x, x), lambda x, ct: (scaled(x, ct),))
    return [d(lambda x, f=f: nb.vmap(f)(x).sum())(x) for f in (by_jvp, by_vjp) for d in MODES]


def run_all(arguments):
    return {name: CASES[name][0](*args) for name, args in arguments.items()}


@pytest.fixture(scope="module")
def on_max():
    compiled = nb.compile(run_all, backend="max", fullgraph=True)
    results = compiled({name: args for name, (_, args, _) in CASES.items()})
    assert compiled.backend == "max"
    return results


ON_MAX = pytest.param("max", marks=pytest.mark.max)
both_backends = pytest.mark.parametrize("backend", ["numpy", ON_MAX])


@pytest.mark.parametrize("backend", ["eager", "numpy", ON_MAX])
@pytest.mark.parametrize("name", CASES)
def test_case(name, backend, request):
    function, args, right = CASES[name]
    if backend == "numpy":
        function = nb.compile(function, backend="numpy", fullgraph=True)
    results = request.getfixturevalue("on_max")[name] if backend == "max" else function(*args)
    for found, expected in zip(results, right, strict=True):
        found, expected = np.asarray(found, float), np.asarray(expected, float)
        np.testing.assert_allclose(found, expected, rtol=2e-6, strict=True)


def test_python_may_branch_on_a_value_under_grad():
    slope = nb.grad(lambda x: (x * x).sum() if (x > 0).all() else x.sum())
    assert slope(nb.asarray([1.0, 2])).tolist() == [2, 4]
    with pytest.warns(nb.errors.NablaWarning):
        assert nb.compile(slope, backend="numpy")(nb.asarray([1.0, 2])).tolist() == [2, 4]
    with pytest.raises(nb.errors.ConcretizationError):  # "max" never falls back
        nb.compile(slope, backend="max")(nb.asarray([1.0, 2]))


@both_backends
def test_closures_over_different_values_share_no_answer(backend):
    answer = lambda k: nb.jit(lambda x: x + (k + 0.5), backend=backend)(nb.asarray(-0.5)).item()
    assert list(map(answer, range(200))) == list(range(200))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(200))) == list(range(200))


@both_backends
def test_a_later_call_leaves_an_earlier_result_alone(backend):
    f = nb.jit(lambda x, n: x + n, backend=backend)
    results = [f(nb.zeros(()), n) for n in range(5)]
    assert [x.item() for x in results] == [0, 1, 2, 3, 4]


def partial_function(x):
    return xp.where(x > 0, xp.sqrt(x) ** 3, x)


def picked(positive, x):
    return xp.where(x > 0, positive, x)


def looped(step, xs):
    return nb.scan(lambda carry, x: (carry, step(x)), 0.0, xs)[1]


def chosen(branch, x):
    return nb.cond(x[0] < 0, branch, lambda x: x, x)


# Each is `partial_function`, with the NaN and the `where` on various sides of a boundary.
ACROSS_BOUNDARIES = {
    "in a scan": lambda x: looped(partial_function, x),
    "closed over by a scan": lambda x: looped(lambda k: k * partial_function(x), xp.ones(2)) / 2,
    "before a scan": lambda x: looped(
        lambda r: xp.where(r[0] > 0, r[1], r[0]), (x, xp.sqrt(x) ** 3)
    ),
    "after a scan": lambda x: xp.where(x > 0, looped(xp.sqrt, x) ** 3, x),
    "in a cond": lambda x: chosen(partial_function, x),
    "before a cond": lambda x: chosen(functools.partial(picked, xp.sqrt(x) ** 3), x),
    "after a cond": lambda x: xp.where(x > 0, chosen(xp.sqrt, x) ** 3, x),
    "in a bounded while": lambda x: nb.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, partial_function(c[1])), (0, x), max_steps=2
    )[1],
    "in a checkpoint": nb.checkpoint(partial_function),
    "in a compiled function": nb.jit(partial_function),
}


@pytest.mark.parametrize("name", ACROSS_BOUNDARIES)
def test_the_branch_not_taken_gives_no_nan_across_control_flow(name):
    f, x = lambda x: ACROSS_BOUNDARIES[name](x).sum(), nb.asarray([-1.0, 4.0])
    np.testing.assert_allclose(nb.grad(f)(x), [1, 3], rtol=1e-6)
    for hessian in second_derivatives(f):
        np.testing.assert_allclose(hessian(x), [[0, 0], [0, 0.375]], atol=1e-6)
