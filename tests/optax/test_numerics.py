"""Every optimizer on hard values: zeros under a derivative, 16 bits, and extreme scales."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimizer_table import BACKENDS, STEPPERS, on

import nabla as nb
from nabla import optax
from nabla.nn import optim

RNG = np.random.default_rng(0)
# Rounded, so that each dtype holds the same numbers.
START, GRADS = RNG.integers(-16, 16, (3, 2)) / 16, RNG.integers(1, 64, (3, 3, 2)) / 16 - 2.03125
everywhere = pytest.mark.parametrize("backend", BACKENDS)
every_optimizer = pytest.mark.parametrize("name", STEPPERS)


def travel(name, run, dtype, scale):
    params = nb.asarray(START, dtype)
    state = STEPPERS[name][0](params)
    for grad in GRADS:
        params, state = run(params, nb.asarray(grad * scale, dtype), state)
    assert params.dtype == dtype
    assert all(x.dtype.itemsize > 2 for x in nb.tensor_leaves(state))
    return np.asarray(params.astype("float64"))


# In float16 the squares of 2 ** 9 and of 2 ** -14 do not exist, and in float32 those of the others.
HARD = [
    ("float16", 2.0**9, 2e-3),
    ("float16", 2.0**-14, 2e-3),
    ("bfloat16", 1.0, 2e-2),
    ("float32", 2.0**64, 1e-5),
    ("float32", 2.0**-90, 1e-5),
]


@everywhere
@every_optimizer
def test_narrow_dtypes_and_extreme_scales_agree_with_float64(name, backend):
    step = STEPPERS[name][1]
    run = on(backend, step)
    for dtype, scale, tolerance in HARD:
        keeps_whole_squares = name.startswith(("adagrad", "adafactor"))
        if scale == 2.0**64 and keeps_whole_squares:  # their state could not hold them
            scale = 2.0**60
        if name.startswith("lbfgs") and dtype != "float32":  # it takes differences of parameters
            continue
        expected = travel(name, step, np.dtype("float64"), scale)
        found = travel(name, run, nb.asarray(0.0, dtype).dtype, scale)
        assert_allclose(found, expected, atol=tolerance * abs(expected).max(), err_msg=dtype)


@everywhere
@every_optimizer
def test_a_step_has_a_derivative_where_a_gradient_is_zero(name, backend):
    init, step = STEPPERS[name]

    def total(params):
        state = init(params)
        grads = {
            "some": params["some"] * nb.asarray([[1, 0], [0.5, 0]]),
            "none": 0 * params["none"],
        }
        return sum((x**2).sum() for x in step(params, grads, state)[0].values())

    flat, unravel = nb.ravel({"some": np.array([[1.0, 2], [-3, 4]]), "none": np.ones(2)})
    line = lambda t: total(unravel(flat + t * nb.arange(1.0, 7.0, dtype="float64")))
    zero, one, h = nb.asarray(0.0, "float64"), nb.asarray(1.0, "float64"), 1e-4

    def derivatives(t):
        return *nb.jvp(nb.grad(line), (t,), (one,)), nb.jvp(line, (t,), (one,))[1]

    reverse, second, forward = on(backend, derivatives)(zero)
    below, here, above = (float(line(zero + t)) for t in (-h, 0, h))
    assert_allclose([reverse, forward], (above - below) / (2 * h), rtol=1e-5)
    assert_allclose(second, (above - 2 * here + below) / h**2, rtol=1e-3)


@everywhere
@pytest.mark.parametrize("name", ["adam", "optim.adam", "optim.rmsprop", "optim.clipped"])
def test_float32_slopes_at_zero(name, backend):
    init, step = STEPPERS[name]
    slope = on(backend, nb.grad(lambda p, mask: step(p, p * mask, init(p))[0].sum()))
    for mask in ([1.0, 0.0], [0.0, 0.0]):
        found = slope(nb.ones(2), nb.asarray(mask))
        assert found[1] == 1 and np.isfinite(found[0].item())


@everywhere
@pytest.mark.parametrize("count", [lambda: 0, lambda: nb.asarray(0), lambda: nb.zeros(())])
def test_the_bias_correction_does_not_cancel(count, backend):
    """With a constant gradient each step is -lr, whatever the decays."""

    def step(params, state, beta1, beta2):
        return optim.adam_update(params, nb.full(2, 3.0), state, lr=0.1, beta1=beta1, beta2=beta2)

    near, at_run_time = 1 - 1e-8, on(backend, step)
    for beta1, beta2 in [(0.9, near), (near, 0.9), (0.0, 0.0), (0.9, nb.asarray(near, "float64"))]:
        betas = {"beta1": beta1, "beta2": beta2}
        for run in (partial(at_run_time, **betas), on(backend, partial(step, **betas))):
            carry = nb.zeros(2), optim.adam_init(nb.zeros(2)) | {"step": count()}
            assert_allclose(run(*run(*carry))[0], -0.2, rtol=1e-6)


@everywhere
def test_no_other_correction_cancels(backend):
    def first_steps(decay):
        row = [
            optax.scale_by_adam(b2=decay),
            optax.scale_by_rms(decay, bias_correction=True),
            optax.ema(decay),
            optax.inject_hyperparams(optax.scale_by_adam, (), "float64")(b2=decay),
        ]
        return [tx.update(nb.ones(()), tx.init(nb.ones(())))[0] for tx in row]

    steps = on(backend, first_steps)(1 - 1e-8)
    assert_allclose(steps, 1, rtol=1e-6)
    assert {x.dtype for x in steps} == {nb.float32}


@everywhere
@pytest.mark.parametrize(
    "dtype, scale",
    [("float32", s) for s in (1e-40, 1e-25, 1.0, 1e20, 6e37)]
    + [("float64", 1e-200), ("float64", 1e200), ("float16", 1e3), ("bfloat16", 2.0**100)],
)
def test_norms_and_clipping_at_any_scale(dtype, scale, backend):
    def measure(tree, bound):
        tx = optax.clip_by_global_norm(bound)
        clipped = optim.clip_by_global_norm(tree, bound), tx.update(tree, tx.init(tree))[0]
        return optim.global_norm(tree), nb.grad(optax.global_norm)(tree), clipped

    tree = [nb.asarray(np.array([3 * scale, 0]), dtype), nb.asarray(np.array(-4 * scale), dtype)]
    flat = lambda tree: np.asarray(nb.ravel(tree)[0].astype("float64"))
    tolerance = {"float16": 1e-3, "bfloat16": 1e-2}.get(dtype, 1e-4 if scale == 1e-40 else 1e-6)
    run = on(backend, measure)
    for bound in (scale, 1e-3):
        norm, slope, clipped = run(tree, bound)
        assert_allclose(float(norm), 5 * scale, rtol=tolerance)
        assert_allclose(flat(slope), [0.6, 0, -0.8], rtol=tolerance)
        for result in clipped:
            expected = np.array([0.6, 0, -0.8]) * min(bound, 5 * scale)
            assert_allclose(flat(result), expected, rtol=tolerance)


@everywhere
def test_clipping_where_the_norm_itself_does_not_fit(backend):
    clip = on(backend, nb.vmap(lambda g: optim.clip_by_global_norm(g, 1e-3)))
    grads = nb.asarray([[3e38] * 4, [0] * 4, [1] * 4, [np.nan, 1, 1, 1], [np.inf, 1, 1, 1]])
    assert_allclose(clip(grads)[:, 0], [5e-4, 0, 5e-4, np.nan, np.nan], rtol=1e-6)


def test_single_steps_widen_16_bits():
    p, g, zero = nb.ones(1, "float16"), nb.full(1, 1e-4, "float16"), nb.zeros(1, "float16")
    new, m, v = optim.adamw_step(p, g, zero, zero, nb.asarray(1), lr=0.25)
    assert (new.item(), new.dtype, m.dtype) == (0.75, nb.float16, nb.float32) and v.item() > 0
    new, buffer = optim.sgd_step(p, 6e4 * p, 6e4 * p, lr=1e-5, momentum=0.5)
    assert (new.dtype, buffer.item()) == (nb.float16, 9e4) and abs(new.item() - 0.1) < 1e-4


def test_losses_in_16_bits_and_with_impossible_classes():
    assert optax.l2_loss(nb.full((), 300, "float16")).item() == np.float16(45000)
    assert optax.huber_loss(nb.full((), 6e4, "float16"), -6e4, delta=0.25).item() == 30000
    logits = nb.asarray([0, -np.inf, 0])
    value, slope = nb.value_and_grad(optax.softmax_cross_entropy)(logits, nb.asarray([1.0, 0, 0]))
    assert_allclose([value, *slope], [np.log(2), -0.5, 0, 0.5], rtol=1e-6)
    assert optax.sigmoid_binary_cross_entropy(nb.asarray(np.inf), 1).item() == 0
    assert np.isnan(optax.softmax_cross_entropy_with_integer_labels(logits, 3).item())
