"""A reordered sum has about the error of the code as written. NABLA_TEST_SEEDS picks the seeds."""

import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hard_programs import BY_ELEMENT, hard_program
from runners import everywhere

import nabla as nb
from nabla import numpy as xp
from nabla import primitives as p
from nabla.interpreters.eval import eval_program
from nabla.passes import optimize
from nabla.passes.cost import is_fallback, program_cost

SEEDS = range(*map(int, os.environ.get("NABLA_TEST_SEEDS", "14").split(":")))
DTYPES = ["float32", "float64", "float16", ml_dtypes.bfloat16]
SMALL_FACTOR = 32


@pytest.fixture(params=["numpy", pytest.param("max", marks=pytest.mark.max)])
def backend(request):
    return request.param


@pytest.fixture
def rewritten(backend):
    """Runs a function compiled, having checked that there is a rewrite to test."""

    def run(function, *args):
        assert any(map(is_fallback, optimize(nb.trace(function, *args)).walk()))
        return nb.tree_map(np.asarray, nb.compile(function, backend=backend)(*args))

    return run


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def norm(tree):
    return np.sqrt(sum((np.asarray(x, np.longdouble) ** 2).sum() for x in nb.tree_leaves(tree)))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_random_programs_on_hard_values(dtype, backend):
    info, first = ml_dtypes.finfo(dtype), 1000 * DTYPES.index(dtype)
    for seed in SEEDS:
        program = hard_program(first + seed, dtype)
        function, true = program.function(xp), program.judged()
        arguments = nb.tree_map(nb.asarray, program.arguments)
        eager, compiled = (
            np.asarray(f(arguments)).astype(true.dtype)
            for f in (function, nb.compile(function, backend=backend))
        )
        special = ~np.isfinite(true) & ~np.isfinite(eager)
        np.testing.assert_array_equal(compiled[special], eager[special], f"{seed}: {program}")
        usual = np.isfinite(eager) & (abs(true) < float(info.max) / 2)
        true, eager, compiled = true[usual], eager[usual], compiled[usual]
        rounding = float(info.eps) * abs(true) + float(info.smallest_subnormal)
        allowed = np.maximum(abs(eager - true), rounding)
        allowed = allowed if program.reduction in BY_ELEMENT else allowed.max(initial=0)
        assert (abs(compiled - true) <= SMALL_FACTOR * allowed).all(), (seed, program)


@pytest.mark.parametrize("dtype, noise", [("float64", 1e-8), ("float32", 1e-4)])
def test_a_small_residual_and_its_gradient(dtype, noise, backend, rewritten):
    u, v, du, dm = normal((300, 4), (300, 4), (300, 4), (300, 300), dtype=dtype)
    m, near = u @ v.T + noise * dm, u + noise * du
    residual = nb.compile(lambda u, v, m: nb.linalg.norm(u @ v.T - m), backend=backend)
    assert float(residual(u, v, m)) == pytest.approx(noise * norm(dm), rel=1e-3)

    distance = lambda u, near, v: xp.sqrt(((u @ v.T - near @ v.T) ** 2).sum())
    difference = (u - near).astype(float) @ v.T
    value, slope = rewritten(nb.value_and_grad(distance), u, near, v)
    assert value == pytest.approx(norm(difference), rel=1e-3)
    assert norm(slope - difference @ v / norm(difference)) < 1e-3 * norm(slope)


def test_large_elements_that_are_tied_leave_the_small_ones(rewritten):
    u, v, w = normal(400, 400, 400)
    v[0] = w[0] = 1e10
    found = rewritten(lambda u, v, w: ((xp.outer(u, v) - xp.outer(u, w)) ** 2).sum(), u, v, w)
    assert found == pytest.approx((norm(u) * norm(v - w)) ** 2, rel=1e-5)


def test_a_division_does_not_move_into_an_overflow(rewritten):
    u, v = (1 + x**2 for x in normal(500, 500))
    u, v, w = u * np.float32(1e-20), v * np.float32(1e-19), np.full(500, 1e-39, np.float32)
    found = rewritten(lambda u, v, w: (xp.outer(u, v) / w).sum(0), u, v, w)
    np.testing.assert_allclose(found, u.astype(float).sum() * v / w, rtol=1e-5)


def test_each_position_may_have_a_scale_of_its_own(rewritten):
    x, c = normal((8, 2, 200), (8, 2, 200))
    x, c = x * np.float32([[1e10], [1e-15]]), c * np.float32([[1e-24], [1]])
    squares = lambda x, c: ((x.swapaxes(1, 2) @ c) ** 2).sum((1, 2))
    np.testing.assert_allclose(rewritten(squares, x, c), squares(x.astype(float), c), rtol=1e-5)


ZEROS = {
    "padding": lambda u: xp.pad(xp.outer(u, u), ((0, 100), (0, 0))),
    "rows with no update": lambda u: xp.zeros((500, 400)).at[np.arange(3)].add(u),
}


@pytest.mark.parametrize("zeros", ZEROS)
def test_a_zero_that_is_never_built_times_infinity_is_nan(zeros, rewritten):
    u, w = normal(400, 500)
    weighted = lambda u, w: (ZEROS[zeros](u) * w[:, None]).sum(0)
    assert np.isfinite(rewritten(weighted, u, w)).all()
    w[-1] = np.inf
    assert np.isnan(rewritten(weighted, u, w)).all()


def siamese(params, a, b):
    w, u = params
    return nb.softplus((nb.tanh(b @ w) - nb.tanh(a @ w)) @ u).sum()


def decayed(params, a, b):
    return siamese(params, a, b) + 1e-9 * (params[0] ** 2).sum()


def by_hand(loss, bound, spell=lambda g: g * g):
    def example(params, *batch):
        grads = nb.grad(loss)(params, *batch)
        size = xp.sqrt(sum(spell(g).sum() for g in grads))
        return [g * xp.minimum(1, bound / size) for g in grads]

    return lambda params, *batch: [
        g.sum(0) for g in nb.vmap(lambda *xs: example(params, *xs))(*batch)
    ]


CLIPPERS = {
    "clipped_grad": nb.clipped_grad,
    "by hand": by_hand,
    "spelled apart": lambda loss, bound: by_hand(loss, bound, lambda g: (3 * g) * (g / 3)),
}


@pytest.mark.parametrize("clipper", CLIPPERS)
@pytest.mark.parametrize("loss, shape", [(siamese, ()), (siamese, (3,)), (decayed, ())])
def test_an_example_whose_uses_cancel_adds_just_the_bound(loss, shape, clipper, backend):
    w, u, a, noise = normal((256, 256), 256, *[(8, *shape, 256)] * 2)
    a[1:] = noise[1:] = 0  # so that the sum is what the first example adds
    params, bound = [w / 16, u], 1e-6
    clipped = nb.compile(CLIPPERS[clipper](loss, bound), backend=backend)
    others = 7 * nb.grad(loss)(params, a[1], a[1])[0] if loss is decayed else 0
    for gap in 1, 0.3, 0.1, 1e-2, 3e-4, 1e-6:
        total = clipped(params, a, a + np.float32(gap) * noise)
        assert norm([total[0] - others, total[1]]) / bound == pytest.approx(1, abs=3e-6), gap


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("run", ["eager", "numpy", pytest.param("max", marks=pytest.mark.max)])
def test_clipped_grad_at_extreme_scales(dtype, run):
    w, x, c = normal((200, 200), (8, 2, 200), (8, 2, 200), dtype=dtype)
    loss, mask = lambda w, x, c: ((x @ w) * c).sum(), np.arange(8) == 3
    clipped = lambda x, c, bound: nb.clipped_grad(loss, bound, return_norms=True)(
        w, x, c, mask=mask
    )
    clipped = clipped if run == "eager" else nb.compile(clipped, backend=run)
    big = np.finfo(dtype).max ** 0.3
    for of_x, of_c, bound in [
        (big**2, big**-2, 1),
        (big**-2, big**2, 1),
        (big, big, 1),
        (1, big, 1 / big),
        (1 / big, 1 / big, big**-2.2),
    ]:
        total, norms = clipped(x * of_x, c * of_c, np.array(bound, dtype))
        assert norm(total) / bound == pytest.approx(1, abs=2e-6)
        assert float(norms[3]) / of_x / of_c == pytest.approx(norm(x[3].T @ c[3]), rel=1e-5)


def fallbacks(function, *args):
    """For each guarded result, which of its rows are computed again."""
    program = optimize(nb.trace(function, *args))
    sound = [e.inputs[2] for e in program.equations if e.primitive is p.cond]
    return [~x for x in eval_program(program.pruned(sound), args)]


@pytest.mark.parametrize(
    "reduce",
    [
        lambda g: nb.linalg.norm(g, axis=(1, 2)),
        lambda g: nb.linalg.norm(g, axis=0),
        lambda g: g.std(0),
    ],
)
def test_zeros_do_not_send_a_norm_to_the_fallback(reduce, rewritten):
    x, c = normal((64, 200), (64, 100))
    x[50:], x[:, 0] = 0, 0  # padding, and a dead unit
    statistic = lambda x, c: reduce(x[:, :, None] * c[:, None, :])
    assert not any(rows.any() for rows in fallbacks(statistic, x, c))
    x[3], x[:, 1] = x[3] * 1e-30, x[:, 1] * 1e-30  # whose squares are zeros too
    for scale in (1, 1e25):
        args = nb.asarray(x), nb.asarray(c * scale)
        np.testing.assert_allclose(rewritten(statistic, *args), statistic(*args), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_norm_of_joined_layers_does_not_fall_back_at_ordinary_scales(scale):
    def norms(x, c, d):
        layers = [(x[:, :, None] * v[:, None, :]).reshape(64, -1) for v in (c, d)]
        return nb.linalg.norm(nb.concatenate(layers, 1), axis=1)

    x, c, d = normal((64, 200), (64, 100), (64, 100))
    found = fallbacks(norms, x * scale, c, d)
    assert found and not any(rows.any() for rows in found)


def test_only_the_example_that_cancels_falls_back():
    w, u, a, b = normal((256, 256), 256, (8, 256), (8, 256))
    w /= 16
    clipped = lambda w, u, a, b, mask: nb.clipped_grad(siamese, 1.0)([w, u], a, b, mask=mask)
    a[0], a[1], b[1], mask = np.nan, 0, 0, np.arange(8) > 0
    assert not any(x.any() for x in fallbacks(clipped, w, u, a, b, mask))
    b[5] = a[5] + 1e-3 * b[5]
    assert np.flatnonzero(fallbacks(clipped, w, u, a, b, mask)[0]).tolist() == [5]


@pytest.mark.parametrize("dynamic_dims", [None, {0: {0: "n"}}])
def test_a_fallback_takes_little_memory(dynamic_dims):
    u, v = normal((3001, 2), (3000, 2))
    distance = lambda u, v: ((u @ v.T - (u * 1.001) @ v.T) ** 2).sum()
    u, v = u.astype(float), v.astype(float)
    assert fallbacks(distance, u, v) == [True]
    compiled = nb.compile(distance, backend="numpy", dynamic_dims=dynamic_dims)
    tracemalloc.start()
    found = float(compiled(u, v))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 10
    assert found == pytest.approx(1e-6 * np.vdot(u.T @ u, v.T @ v), rel=1e-10)


def test_a_fallback_does_not_make_a_function_look_slow():
    u, v = normal((3000, 2), (3000, 2))
    program = optimize(nb.trace(lambda u, v: ((u @ v.T) ** 2).sum(), u, v))
    assert program_cost(program, {}) < 3000**2


def test_the_fallback_of_one_ravelled_layer_builds_no_other():
    def clipped(params, xs):
        def example(x):
            loss = lambda params: sum(nb.tanh(x @ w).sum() for w in params)
            vector, unravel = nb.ravel(nb.grad(loss)(params))
            return unravel(vector / xp.sqrt(vector @ vector))

        return [g.sum(0) for g in nb.vmap(example)(xs)]

    *params, xs = normal(*[(256, 256)] * 4, (16, 256))
    last = optimize(nb.trace(clipped, params, xs)).equations[-1]
    assert [e.primitive for e in last.params["branches"][0].walk()].count(p.dot) == 1


@everywhere
def test_a_fallback_in_a_loop_changes_only_the_steps_that_need_it(run):
    """The second step's scale is beyond what factors may have, and the third's is not."""
    x, c = np.random.default_rng(0).normal(size=(2, 32, 300)).astype(np.float32)
    scales = np.float32([1, 1e30, 2])

    def step(_, scale):
        products = (x * scale)[:, :, None] * (c / scale)[:, None]
        return None, (products * nb.abs(x[:, :1, None] * scale / scale)).sum(0)

    found = run(lambda scales: nb.scan(step, None, scales)[1])(scales)
    np.testing.assert_allclose(found, [(x * abs(x[:, :1])).T @ c] * 3, atol=1e-4)
